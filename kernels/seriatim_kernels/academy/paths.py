"""Whole scenarios: each one's own random numbers, turned into the series that are asked for."""

from collections.abc import Iterable, Sequence

import numpy as np

from seriatim_kernels.academy.funds import (
    BLENDS,
    BOND_FUNDS,
    CORRELATIONS,
    EQUITY_FUNDS,
    FUNDS,
    bond_returns,
    correlated_shock,
    equity_returns,
)
from seriatim_kernels.academy.rates import (
    MEAN_REVERSION_POINT,
    TENORS,
    Floats,
    long_rate_and_slope,
    treasury_yields,
)

SERIES = (*TENORS, *FUNDS)
RATE_SHOCKS = 3


def generate_paths(
    curve: dict[str, float],
    scenarios: Sequence[int],
    months: int,
    seed: int,
    mean_reversion_point: float = MEAN_REVERSION_POINT,
    series: Iterable[str] = SERIES,
) -> dict[str, Floats]:
    """Each series by [month from 0, scenario], starting from the curve's yield at each of TENORS.

    A path depends on its seed and number, but not on the other scenarios, months or series asked for.
    """
    normals = draw_normals(scenarios, months, seed)
    long_rate, slope = long_rate_and_slope(curve, normals[:RATE_SHOCKS], mean_reversion_point)
    return {name: _path(name, curve, long_rate, slope, normals[RATE_SHOCKS:]) for name in series}


def _path(name: str, curve: dict[str, float], long_rate: Floats, slope: Floats, normals: Floats) -> Floats:
    if name in TENORS:
        return treasury_yields(TENORS[name], curve[name], long_rate, slope)
    if name in EQUITY_FUNDS:
        volatility_shocks = correlated_shock(f"{name} volatility", normals)
        return equity_returns(EQUITY_FUNDS[name], volatility_shocks, correlated_shock(name, normals))
    if name in BOND_FUNDS:
        yields = _path(BOND_FUNDS[name].benchmark, curve, long_rate, slope, normals)
        return bond_returns(BOND_FUNDS[name], yields, correlated_shock(name, normals))
    first, second = (
        weight * _path(fund, curve, long_rate, slope, normals) for fund, weight in BLENDS[name].items()
    )
    return first + second


def draw_normals(scenarios: Sequence[int], months: int, seed: int) -> Floats:
    """Normals by [shock, month, scenario]. Each scenario has its own stream, drawn month by month."""
    shocks = RATE_SHOCKS + len(CORRELATIONS)
    normals = np.empty((len(scenarios), months, shocks))
    for draws, scenario in zip(normals, scenarios, strict=True):
        stream = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(scenario,)))
        np.random.Generator(stream).standard_normal(out=draws)
    return np.ascontiguousarray(normals.T)
