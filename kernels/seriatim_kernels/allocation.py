"""A segment's reserve as a weighted sum of its cash flows, so that it can be shared among its policies.

With the tail scenarios, each one's worst year and the growth that assets had on it all held fixed, the
reserve is linear in the cash flows. A policy's share is then its own cash flows under the same weights.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets import Floats
from seriatim_kernels.cte import tail_shares
from seriatim_kernels.reserves import Reserves


@dataclass(frozen=True)
class TailWeights:
    scenarios: NDArray[np.intp]
    """Positions of those in the tail, worst first. Each array has a column for each."""
    net_cashflow: Floats
    separate_account: Floats
    cash_value: Floats
    starting_assets: float
    """The part that is due to given assets earning more or less than the discount rate, and to the PIMR."""


def tail_weights(reserves: Reserves, level: float, assets_are_solved: bool) -> TailWeights:
    scenarios, shares = tail_shares(reserves.by_scenario, level)
    columns = np.arange(len(scenarios))
    accumulated = np.cumprod(np.vstack([np.ones(len(scenarios)), reserves.growth[:, scenarios]]), axis=0)
    separate_account = np.zeros_like(accumulated[::12])
    if reserves.through_year is None:
        return TailWeights(scenarios, -shares / accumulated, separate_account[:1], separate_account[:1], 0.0)

    floored, year = reserves.floored[scenarios], reserves.through_year[scenarios]
    shares, floor_shares = shares * ~floored, shares * floored
    discounted = shares * reserves.discount[scenarios]
    at_worst = discounted * accumulated[12 * year, columns]
    net_cashflow = -at_worst / accumulated * (np.arange(len(accumulated))[:, None] < 12 * year)
    separate_account[0] += shares
    separate_account[year, columns] -= discounted

    per_unit_of_assets = float(np.sum(shares - at_worst))
    adjustment = float(np.sum(shares * reserves.adjustment[scenarios]))
    if not assets_are_solved or per_unit_of_assets > 0.99:
        from_assets = per_unit_of_assets * reserves.starting_assets + adjustment
        return TailWeights(scenarios, net_cashflow, separate_account, floor_shares[None], from_assets)
    # Solved assets are the reserve less the separate account, so each policy brings its own part of them.
    separate_account[0, 0] -= per_unit_of_assets
    scale = 1 / (1 - per_unit_of_assets)
    from_assets = scale * (adjustment + per_unit_of_assets * reserves.pimr)
    return TailWeights(
        scenarios, scale * net_cashflow, scale * separate_account, scale * floor_shares[None], from_assets
    )
