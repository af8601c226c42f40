"""Net the deficiencies of several segments by date (VM-20 section 5.B.2, VM-22 section 3.F.5.a)."""

from collections.abc import Sequence

import numpy as np

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, Sample, tail
from seriatim_kernels.reserves.scenario_reserves import Pool, find_root


def netted_reserves(
    pools: Sequence[Pool], given_assets: Sequence[float | None], stand_alone: Sequence[float], sample: Sample
) -> tuple[Floats, list[float]]:
    """Return each segment's share of the group's reserve on each scenario, and its starting assets.

    A share is the segment's own floor, and a fixed part of the group's excess over the floors, in proportion
    to the excess of its `stand_alone` reserve. So the shares' CTEs add up to the group's at every level.
    Assets that are not given are solved for, so that they are the CTE of the segment's share.
    """
    floors = np.array([pool.floor.min() for pool in pools])
    excesses = np.maximum(np.array(stand_alone) - floors, 0)
    parts = excesses / excesses.sum() if excesses.any() else np.full(len(pools), 1 / len(pools))

    def assets_for(excess: float) -> list[float]:
        return [
            float(share + pool.pimr - pool.liabilities.opening_account) if given is None else given
            for pool, given, share in zip(pools, given_assets, floors + parts * excess, strict=True)
        ]

    def excess_on(assets: Sequence[float]) -> Floats:
        # A segment that has ended keeps the present value of its last deficiency or surplus.
        dates = np.arange(max(len(pool.discount) for pool in pools))
        deficiency = np.zeros((len(dates), pools[0].discount.shape[1]))
        for pool, own in zip(pools, assets, strict=True):
            deficiency += pool.deficiencies(own).take(dates, axis=0, mode="clip")
        needed = deficiency.max(axis=0) - deficiency[0] - sum(pool.pimr for pool in pools)
        return np.asarray(np.maximum(needed, sum(pool.floor for pool in pools)) - floors.sum())

    def shortfall_on(excess: Floats) -> Floats:
        return tail(excess_on(assets_for(excess[0])), RESERVE_LEVEL, sample).cte - excess

    assets = assets_for(find_root(shortfall_on)[0] if None in given_assets else 0)
    return floors[:, None] + parts[:, None] * excess_on(assets), assets
