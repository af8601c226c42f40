"""Net the deficiencies of several segments by date (VM-20 section 5.B.2, VM-22 section 3.F.5.a)."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, Sample, tail
from seriatim_kernels.reserves.scenario_reserves import Pool, find_root


class NettedShare(NamedTuple):
    """This is a segment's share of its group's scenario reserves. The last three fields are the group's."""

    by_scenario: Floats
    unfloored: Floats
    starting_assets: float
    group_reserves: Floats
    worst_year: NDArray[np.intp]
    floored: NDArray[np.bool_]


def netted_reserves(
    pools: Sequence[Pool], given_assets: Sequence[float | None], stand_alone: Sequence[float], sample: Sample
) -> list[NettedShare]:
    """Return each segment's share of the group's reserve.

    A share is the segment's own floor, and a fixed part of the group's excess over the floors, in proportion
    to the excess of its `stand_alone` reserve. So the shares' CTEs add up to the group's at every level.
    Assets that are not given are solved for, so that they are the CTE of the segment's share.
    """
    floors = np.array([pool.floor.min() for pool in pools])
    excesses = np.maximum(np.array(stand_alone) - floors, 0)
    parts = excesses / excesses.sum() if excesses.any() else np.full(len(pools), 1 / len(pools))
    floor, pimr = sum(pool.floor for pool in pools), sum(pool.pimr for pool in pools)

    def assets_for(excess: float) -> list[float]:
        return [
            float(share + pool.pimr - pool.liabilities.opening_account) if given is None else given
            for pool, given, share in zip(pools, given_assets, floors + parts * excess, strict=True)
        ]

    def needed_on(assets: Sequence[float]) -> tuple[Floats, NDArray[np.intp]]:
        # A segment that has ended keeps the present value of its last deficiency or surplus.
        dates = np.arange(max(len(pool.discount) for pool in pools))
        deficiency = np.zeros((len(dates), pools[0].discount.shape[1]))
        for pool, own in zip(pools, assets, strict=True):
            deficiency += pool.deficiencies(own).take(dates, axis=0, mode="clip")
        return deficiency.max(axis=0) - deficiency[0] - pimr, deficiency.argmax(axis=0)

    def shortfall_on(excess: Floats) -> Floats:
        needed, _ = needed_on(assets_for(excess[0]))
        return tail(np.maximum(needed, floor) - floors.sum(), RESERVE_LEVEL, sample).cte - excess

    assets = assets_for(find_root(shortfall_on)[0] if None in given_assets else 0)
    needed, worst = needed_on(assets)
    held, last_year = np.maximum(needed, floor), reduce(np.maximum, (p.account.closing_year for p in pools))
    group = held, np.minimum(worst, last_year), needed < floor
    return [
        NettedShare(own + part * (held - floors.sum()), own + part * (needed - floors.sum()), funded, *group)
        for own, part, funded in zip(floors, parts, assets, strict=True)
    ]
