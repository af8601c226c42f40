"""Build paths of yields and fund returns, from random shocks or from those of VM-20's 16 scenarios.

The 16 follow the patterns of VM-20 Appendix 1.E. They are illustrative: a filing needs the NAIC's own paths.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.esg import funds, rates
from seriatim_kernels.esg.funds import BLENDS, BOND_FUNDS, CORRELATIONS, EQUITY_FUNDS, FUNDS
from seriatim_kernels.esg.rates import TENORS, Curve, Points, at_tenors, long_rate_and_slope, treasury_yields

ShockByName = Callable[[str], Floats]

SERIES = (*TENORS, *FUNDS)
RATE_SHOCKS = 3
NINETIETH_PERCENTILE = 1.282
SCENARIOS_PER_TRANSPOSE = 32  # The draws of this many scenarios fit in the processor's cache.


@dataclass(frozen=True)
class Academy:
    """The Academy's generator. The multipliers scale the volatility of funds' returns and of yields."""

    curve: Points
    seed: int
    mean_reversion_point: float = rates.MEAN_REVERSION_POINT
    fund_multiplier: float = 1.0
    rate_multiplier: float = 1.0

    def paths(
        self, scenarios: Sequence[int], months: int, series: Iterable[str] = SERIES
    ) -> dict[str, Floats]:
        """Return each series by [month from 0, scenario].

        A path depends on its seed and number, but not on the other scenarios, months or series asked for.
        """
        normals = draw_normals(scenarios, months, self.seed, RATE_SHOCKS + len(CORRELATIONS))
        normals[:2] *= self.rate_multiplier  # The third shock is to the volatility itself.

        def shock(name: str) -> Floats:
            return correlate(
                funds.correlation_matrix(), list(CORRELATIONS).index(name), normals[RATE_SHOCKS:]
            )

        return self._paths(series, normals[:RATE_SHOCKS], shock)

    def sixteen_paths(self, months: int, series: Iterable[str]) -> dict[str, Floats]:
        """Return each series of the 16 deterministic scenarios, by [month from 0, scenario]."""
        long_shocks, slope_shocks, equity = sixteen_shocks(months)
        none = np.zeros_like(equity)
        shocks = np.array([long_shocks, slope_shocks, none])
        return self._paths(series, shocks, lambda fund: equity if fund in EQUITY_FUNDS else none)

    def _paths(self, series: Iterable[str], rate_shocks: Floats, shock: ShockByName) -> dict[str, Floats]:
        curve = at_tenors(self.curve)
        path = partial(self._path, curve, *long_rate_and_slope(curve, rate_shocks, self.mean_reversion_point))
        known: dict[str, Floats] = {}
        return {name: path(shock, known, name) for name in series}

    def _path(
        self,
        curve: Curve,
        long_rate: Floats,
        slope: Floats,
        shock: ShockByName,
        known: dict[str, Floats],
        name: str,
    ) -> Floats:
        """Return a series, and keep it among those `known`, as blends and bond funds are made of others."""
        path, scale = partial(self._path, curve, long_rate, slope, shock, known), self.fund_multiplier
        if name in known:
            return known[name]
        if name in TENORS:
            known[name] = treasury_yields(TENORS[name], curve[name], long_rate, slope)
        elif equity := EQUITY_FUNDS.get(name):
            known[name] = funds.equity_returns(equity, shock(f"{name} volatility"), shock(name), scale)
        elif bonds := BOND_FUNDS.get(name):
            known[name] = funds.bond_returns(bonds, path(bonds.benchmark), scale * shock(name))
        else:
            first, second = (weight * path(fund) for fund, weight in BLENDS[name].items())
            known[name] = first + second
        return known[name]


def correlate(correlations: Floats, row: int, normals: Floats) -> Floats:
    """Return the shock of one row of a correlation matrix, from normals by [shock, month, scenario]."""
    # The last bits of a matrix product would depend on the number of scenarios and months.
    shock = np.zeros(normals.shape[1:])
    for weight, normal in zip(np.linalg.cholesky(correlations)[row, : row + 1], normals, strict=False):
        shock += weight * normal
    return shock


def draw_normals(scenarios: Sequence[int], months: int, seed: int, shocks: int) -> Floats:
    """Return normals by [shock, month, scenario]. Each scenario has its own stream, drawn month by month."""
    normals = np.empty((months, shocks, len(scenarios)))  # In the draws' own order, they are copied faster.
    draws = np.empty((SCENARIOS_PER_TRANSPOSE, months, shocks))
    for first in range(0, len(scenarios), SCENARIOS_PER_TRANSPOSE):
        batch = scenarios[first : first + SCENARIOS_PER_TRANSPOSE]
        for draw, scenario in zip(draws, batch, strict=False):
            stream = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(scenario,)))
            np.random.Generator(stream).standard_normal(out=draw)
        normals[:, :, first : first + len(batch)] = draws[: len(batch)].transpose(1, 2, 0)
    return normals.swapaxes(0, 1)


def sixteen_shocks(months: int) -> tuple[Floats, Floats, Floats]:
    """Return the 16 scenarios' shocks to the long rate, the slope and equities, each by [month, scenario]."""
    month = np.arange(months)

    def pop(since: int = 0) -> Floats:
        """Return VM-20's pop-up shocks, which keep their sum at its 90th percentile."""
        return NINETIETH_PERCENTILE * np.diff(np.sqrt(np.maximum(np.arange(months + 1) - since, 0)))

    def flipping(every: int) -> Floats:
        return np.where(month // every % 2, -1.0, 1.0)

    none, up = np.zeros(months), pop()
    wave = NINETIETH_PERCENTILE / math.sqrt(60) * flipping(60)
    delayed = np.where(month < 240, math.sqrt(2) * pop(120), up)
    adverse = np.where(month < 240, -1 / math.sqrt(240), 0)
    volatile = -flipping(24) / math.sqrt(12)
    first_twelve = [up, up, -up, -up, wave, wave, -wave, -wave, none, none, none, adverse]
    long_rate = np.column_stack([*first_twelve, delayed, delayed, -delayed, -delayed])
    equity = np.column_stack([*[up, -up] * 4, none, none, volatile, adverse, *[up, -up] * 2])
    slope = -long_rate
    slope[:, 9] = -2 / math.sqrt(24) * flipping(36)
    return long_rate, slope, equity
