"""Compute Treasury yields from a long rate with stochastic volatility, a slope, and a curve through both.

The parameters are those of the Academy's interest rate generator, version 7.1. Each is monthly, and its
comment gives the Academy's symbol. Paths are indexed [month, scenario].
"""

import math
from collections.abc import Mapping

import numpy as np

from seriatim_kernels.assets.accounts import Floats

Curve = Mapping[str, float]
Points = tuple[tuple[float, float], ...]  # Each is a term in years and its par yield, from the shortest.

# The values are terms in years.
TENORS = {"ust_3m": 0.25, "ust_6m": 0.5} | {f"ust_{n}y": float(n) for n in (1, 2, 3, 5, 7, 10, 20, 30)}

MEAN_REVERSION_POINT = 0.035  # tau1; the NAIC reset it each January, so this is only a default
LONG_RATE_REVERSION = 0.00509  # beta1
SLOPE_EFFECT_ON_LONG_RATE = 0.25164  # psi
LONG_RATE_BOUNDS = (0.0115, 0.18)  # They apply before the month's shock.

SLOPE_TARGET = 0.01  # tau2
SLOPE_REVERSION = 0.02685  # beta2
SLOPE_VOLATILITY = 0.04148  # sigma2
LONG_RATE_EFFECT_ON_SLOPE = 0.0002  # phi
SLOPE_CORRELATION = -0.19197  # rho, with the long rate's shock

VOLATILITY_TARGET = 0.0287  # tau3, and the starting volatility
VOLATILITY_REVERSION = 0.04001  # beta3
VOLATILITY_OF_VOLATILITY = 0.11489  # sigma3

CURVE_DECAY = 0.4
YIELD_FLOOR = 0.0001
FADING_MONTHS = 12
FIT_TOLERANCE = 2e-8  # Single precision meets this, and the six decimals of the Academy's files do not.


def at_tenors(points: Points) -> dict[str, float]:
    """Return the yield at each of TENORS. It is straight between the points, and flat beyond them."""
    terms, yields = zip(*points, strict=True)
    return {name: float(np.interp(tenor, terms, yields)) for name, tenor in TENORS.items()}


def long_rate_volatility(shocks: Floats) -> Floats:
    """Return each month's volatility. It moves first, and the long rate is shocked by the new value."""
    target = math.log(VOLATILITY_TARGET)
    level = np.full(shocks.shape[1], target)
    levels = VOLATILITY_OF_VOLATILITY * shocks
    for row in levels:
        level = np.add(level + VOLATILITY_REVERSION * (target - level), row, out=row)
    volatility: Floats = np.exp(levels)
    return volatility


def long_rate_and_slope(curve: Curve, shocks: Floats, mean_reversion_point: float) -> tuple[Floats, Floats]:
    """Return the 20-year yield and its excess over the 1-year yield, from three normals a month."""
    long_shocks, independent_shocks, volatility_shocks = shocks
    slope_shocks = SLOPE_CORRELATION * long_shocks + math.sqrt(1 - SLOPE_CORRELATION**2) * independent_shocks
    moves = long_rate_volatility(volatility_shocks) * long_shocks
    target = math.log(mean_reversion_point)
    lowest, highest = map(math.log, LONG_RATE_BOUNDS)

    months, scenarios = long_shocks.shape
    long_rate, slope = np.empty((2, months + 1, scenarios))
    long_rate[0] = curve["ust_20y"]
    slope[0] = curve["ust_20y"] - curve["ust_1y"]
    for month in range(months):
        level = np.log(long_rate[month])
        flatness = SLOPE_TARGET - slope[month]
        drifted = level + LONG_RATE_REVERSION * (target - level) + SLOPE_EFFECT_ON_LONG_RATE * flatness
        long_rate[month + 1] = np.exp(np.minimum(np.maximum(drifted, lowest), highest) + moves[month])
        reverted = slope[month] + SLOPE_REVERSION * flatness + LONG_RATE_EFFECT_ON_SLOPE * (level - target)
        slope[month + 1] = reverted + SLOPE_VOLATILITY * long_rate[month] * slope_shocks[month]
    return long_rate, slope


def treasury_yields(tenor: float, starting_yield: float, long_rate: Floats, slope: Floats) -> Floats:
    """Return one tenor of the Nelson-Siegel curve, whose misfit to the starting curve fades over a year."""
    share_of_slope = (_loading(tenor) - _loading(20)) / (_loading(20) - _loading(1))
    fitted = long_rate + slope * share_of_slope
    fading = np.maximum(0, 1 - np.arange(len(fitted)) / FADING_MONTHS)
    yields: Floats = fitted + fading[:, None] * (starting_yield - fitted[0])
    yields[0] = starting_yield  # The line above leaves a rounding error.
    return np.maximum(yields, YIELD_FLOOR)


def is_generated(months: Floats, yields: Mapping[str, Floats]) -> bool | None:
    """Return whether these rows of three tenors' yields come from this model, or None if they cannot tell.

    After the first year, any two of the model's yields give a third exactly. Other generators' curves have
    another shape, and the Academy's own files are too rounded to fit so closely.
    """
    first, second, third = (_loading(TENORS[name]) for name in yields)
    rows = np.array(list(yields.values()))
    is_above_floor, is_sloped = rows.min(axis=0) > 1.01 * YIELD_FLOOR, np.ptp(rows, 0) > 1e-5
    informative = (months >= FADING_MONTHS) & is_above_floor & is_sloped
    if not informative.any():
        return None
    misfit = rows[1] - rows[0] - (rows[2] - rows[0]) * (second - first) / (third - first)
    return bool(np.median(abs(misfit[informative])) < FIT_TOLERANCE)


def _loading(tenor: float) -> float:
    return (1 - math.exp(-CURVE_DECAY * tenor)) / (CURVE_DECAY * tenor)
