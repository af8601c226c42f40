"""Paths in the patterns of the 16 exclusion test scenarios (VM-20 Appendix 1.E), on the Academy's model.

They are illustrative: a filing needs the paths that the NAIC publishes.
"""

import math
from collections.abc import Iterable

import numpy as np

from seriatim_kernels.academy.funds import EQUITY_FUNDS
from seriatim_kernels.academy.paths import path_of
from seriatim_kernels.academy.rates import Floats, long_rate_and_slope

NINETIETH_PERCENTILE = 1.282


def sixteen_shocks(months: int) -> tuple[Floats, Floats, Floats]:
    """The long rate's, the slope's and equities' normal shocks, each by month and scenario."""
    month = np.arange(months)

    def pop(since: int = 0) -> Floats:
        """Keeps the sum of the shocks at its 90th percentile."""
        return NINETIETH_PERCENTILE * np.diff(np.sqrt(np.maximum(np.arange(months + 1) - since, 0)))

    def flipping(every: int) -> Floats:
        return np.where(month // every % 2, -1.0, 1.0)

    none, up = np.zeros(months), pop()
    wave = NINETIETH_PERCENTILE / math.sqrt(60) * flipping(60)
    delayed = np.where(month < 240, math.sqrt(2) * pop(120), up)
    adverse = np.where(month < 240, -1 / math.sqrt(240), 0)
    volatile = -flipping(24) / math.sqrt(12)
    rates = [up, up, -up, -up, wave, wave, -wave, -wave, none, none, none, adverse]
    long_rate = np.column_stack([*rates, delayed, delayed, -delayed, -delayed])
    equity = np.column_stack([*[up, -up] * 4, none, none, volatile, adverse, *[up, -up] * 2])
    slope = -long_rate
    slope[:, 9] = -2 / math.sqrt(24) * flipping(36)
    return long_rate, slope, equity


def sixteen_paths(
    curve: dict[str, float], months: int, mean_reversion_point: float, series: Iterable[str]
) -> dict[str, Floats]:
    long_shocks, slope_shocks, equity = sixteen_shocks(months)
    none = np.zeros_like(equity)
    long_rate, slope = long_rate_and_slope(
        curve, np.array([long_shocks, slope_shocks, none]), mean_reversion_point
    )
    return {
        name: path_of(name, curve, long_rate, slope, lambda fund: equity if fund in EQUITY_FUNDS else none)
        for name in series
    }
