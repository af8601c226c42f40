"""Putting policies in the lanes: bundling rows that share a plan and a duration, a vector at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine.layout import Layout
from seriatim_kernels.engine.rows import Rows
from seriatim_kernels.engine.vectors import WIDTH

FEWEST_ROWS = 1000
"""For fewer, a second kernel is not worth compiling."""
FEWEST_IN_A_VECTOR = 4
USUALLY_DIFFER = frozenset({"face_amount", "policy_count"})
"""Always taken to, so that a chunk in which they happen not to needs no kernel of its own."""


@dataclass(frozen=True)
class Bundles:
    units: NDArray[np.float64]
    """Rows by bundle and lane, those that stop last first; -1 for a lane that is left over."""
    differing: frozenset[str]
    """The inputs that are not the same throughout every bundle."""


def bundled(rows: Rows, layout: Layout) -> Bundles | None:
    """None unless there are enough rows alike."""
    if len(rows.cover) < FEWEST_ROWS:
        return None
    plan, duration, _, _, first, end, stop, calendar = rows.cover.T
    order = np.lexsort([_small(key) for key in (-(end + stop), duration, plan)])
    changes = np.zeros(len(order), bool)
    for shared in (plan, duration, first, calendar):
        shared = shared[order]
        changes[1:] |= shared[1:] != shared[:-1]
    changes[0] = True
    starts = np.flatnonzero(changes)
    sizes = np.diff(starts, append=len(order))
    places = -(-sizes // WIDTH) * WIDTH
    if FEWEST_IN_A_VECTOR * places.sum() > WIDTH * len(order):
        return None
    units = np.full(places.sum(), -1.0)
    units[np.arange(len(order)) + np.repeat(np.cumsum(places) - places - starts, sizes)] = order

    leaders = np.empty_like(order)
    leaders[order] = np.repeat(order[starts], sizes)
    bits = rows.inputs.view(np.int64)  # so that NaN equals itself
    differs = (bits != bits[leaders]).any(axis=0)
    names = {name for name, found in zip(layout.columns, differs, strict=True) if found}
    return Bundles(units.reshape(-1, WIDTH), USUALLY_DIFFER | names)


def _small(key: NDArray[np.int64]) -> NDArray[np.integer]:
    """NumPy sorts 16-bit numbers ten times as fast."""
    small: NDArray[np.integer] = (key - key.min()).astype(np.min_scalar_type(np.ptp(key)))
    return small
