"""Putting policies in the lanes: bundling rows that share a plan and a duration, a vector at a time."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine.layout import Layout
from seriatim_kernels.engine.rows import Floats, Rows
from seriatim_kernels.engine.vectors import WIDTH

FEWEST_ROWS = 1000
"""For fewer, a second kernel is not worth compiling."""
FEWEST_IN_A_VECTOR = 4
USUALLY_DIFFER = ("issue_age", "face_amount", "policy_count")
"""Always taken to, so that a chunk in which they happen not to needs no kernel of its own."""

_SHARED = ("plan", "duration", "first_month", "calendar")


@dataclass(frozen=True)
class Bundles:
    rows: Rows
    """In each bundle, those that stop last come first. A lane that is left over is never in force."""
    positions: NDArray[np.intp]
    """Of each among the rows as they were given; -1 for a lane that is left over."""
    differing: frozenset[str]
    """The inputs that are not the same throughout every bundle."""


def bundled(rows: Rows, layout: Layout) -> Bundles | None:
    """None unless there are enough rows alike."""
    if rows.count < FEWEST_ROWS:
        return None
    cover = rows.cover
    shared = [_small(cover[name]) for name in _SHARED if cover[name].ndim]
    latest_first = np.broadcast_to(_small(-(cover["end_month"] + cover["stop_month"])), rows.count)
    order = np.lexsort([latest_first, *shared])
    is_first = np.arange(rows.count) == 0
    for key in shared:
        is_first[1:] |= np.diff(key.take(order)) != 0
    firsts = np.flatnonzero(is_first)
    sizes = np.diff(firsts, append=rows.count)
    spare = -sizes % WIDTH
    if FEWEST_IN_A_VECTOR * (rows.count + spare.sum()) > WIDTH * rows.count:
        return None

    # Lanes that are left over repeat a row, so that they look up nothing that it does not.
    repeats = np.ones(rows.count, np.intp)
    repeats[firsts + sizes - 1] += spare
    positions = order.repeat(repeats)
    is_spare = np.diff(positions, prepend=-1) == 0

    def in_order(column: Floats, in_lanes: bool) -> Floats:
        if column.ndim:
            return column.take(positions)
        return np.full(len(positions), column) if in_lanes else column

    cover = {name: in_order(column, name not in _SHARED) for name, column in cover.items()}
    cover["end_month"][is_spare] = cover["stop_month"][is_spare] = 0
    inputs = {
        name: in_order(column, name in USUALLY_DIFFER)
        for name, column in zip(layout.columns, rows.inputs, strict=True)
    }
    differing = frozenset(name for name in inputs if name in USUALLY_DIFFER or _differs(inputs[name]))
    rows = replace(rows, count=len(positions), cover=cover, inputs=list(inputs.values()))
    return Bundles(rows, np.where(is_spare, -1, positions), differing)


def _differs(column: Floats) -> bool:
    if not column.ndim:
        return False
    bits = column.view(np.int64).reshape(-1, WIDTH)  # so that NaN equals itself
    return bool((bits != bits[:, :1]).any())


def _small(key: Floats) -> NDArray[np.integer]:
    """NumPy sorts 16-bit numbers ten times as fast."""
    small: NDArray[np.integer] = (key - key.min()).astype(np.min_scalar_type(int(np.ptp(key))))
    return small
