"""Whole scenarios: each one's own random numbers, turned into the series that are asked for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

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
TURNED_AT_ONCE = 32  # scenarios: few enough that their draws are still in the processor's cache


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
    shock = partial(correlated_shock, normals=normals[RATE_SHOCKS:])
    return {name: path_of(name, curve, long_rate, slope, shock) for name in series}


def path_of(
    name: str, curve: dict[str, float], long_rate: Floats, slope: Floats, shock: Callable[[str], Floats]
) -> Floats:
    """One series. `shock` gives any of the funds' shocks by name."""
    if name in TENORS:
        return treasury_yields(TENORS[name], curve[name], long_rate, slope)
    if name in EQUITY_FUNDS:
        return equity_returns(EQUITY_FUNDS[name], shock(f"{name} volatility"), shock(name))
    if name in BOND_FUNDS:
        yields = path_of(BOND_FUNDS[name].benchmark, curve, long_rate, slope, shock)
        return bond_returns(BOND_FUNDS[name], yields, shock(name))
    first, second = (
        weight * path_of(fund, curve, long_rate, slope, shock) for fund, weight in BLENDS[name].items()
    )
    return first + second


def draw_normals(scenarios: Sequence[int], months: int, seed: int) -> Floats:
    """Normals by [shock, month, scenario]. Each scenario has its own stream, drawn month by month."""
    shocks = RATE_SHOCKS + len(CORRELATIONS)
    normals, draws = np.empty((shocks, months, len(scenarios))), np.empty((TURNED_AT_ONCE, months, shocks))
    for first in range(0, len(scenarios), TURNED_AT_ONCE):
        some = scenarios[first : first + TURNED_AT_ONCE]
        for own, scenario in zip(draws, some, strict=False):
            stream = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(scenario,)))
            np.random.Generator(stream).standard_normal(out=own)
        normals[:, :, first : first + len(some)] = draws[: len(some)].T
    return normals
