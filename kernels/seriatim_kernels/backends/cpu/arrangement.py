"""What fills the lanes of a kernel's vectors.

Usually the lanes hold scenarios. Where there are few scenarios or none, they hold policies instead, in
bundles that share a plan and a duration. The choice decides the speed, and never changes the result.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.backends.cpu.arithmetic import WIDTH
from seriatim_kernels.ir.graph import Formulas, Node, reached
from seriatim_kernels.ir.operations import Varies
from seriatim_kernels.ir.rows import LANES, Floats, Indices, Layout, Rows, layout_of

FEWEST_ROWS = 1000
"""A kernel with policies in its lanes is worth compiling only for at least this many rows."""

FEWEST_IN_A_VECTOR = 4
"""Policies go in the lanes only if a vector would hold this many on average."""

USUALLY_DIFFER = ("issue_age", "face_amount", "policy_count")
"""These inputs always get a value in each lane, so that a chunk where they are equal needs no new kernel."""

_SHARED = ("plan", "duration", "first_month", "calendar")


@dataclass(frozen=True)
class Arrangement:
    """A product's formulas, and which of their values are vectors. It is the CPU's `Storage`."""

    formulas: Formulas
    layout: Layout
    vectors: Collection[int] = ()
    vector_balances: Sequence[str] = ()
    lanes: int = 1  # This many scenarios are projected together.
    differing: frozenset[str] | None = None  # With policies in the lanes, these inputs may differ among them.

    @classmethod
    def of_scenarios(cls, formulas: Formulas) -> "Arrangement":
        layout = layout_of(formulas)
        vectors = {index for index, varies in enumerate(layout.varies) if varies == Varies.BY_SCENARIO}
        return cls(formulas, layout, vectors, layout.scenario_balances, LANES if vectors else 1)

    @classmethod
    def of_policies(cls, formulas: Formulas, differing: frozenset[str]) -> "Arrangement":
        def differs(node: Node) -> bool:
            keys = {node.name, formulas.inputs[node.name].after_years} if node.source.names_input else set()
            return node.source.by_age or not differing.isdisjoint(keys)

        return cls(formulas, layout_of(formulas), *reached(formulas, differs), differing=differing)

    @property
    def by_scenario(self) -> bool:
        return self.lanes == LANES

    @property
    def by_policy(self) -> bool:
        return self.differing is not None

    @property
    def rows(self) -> int:
        return WIDTH if self.by_policy else 1

    @property
    def width(self) -> int:
        return WIDTH if self.by_scenario or self.by_policy else 1

    def input(self, key: str) -> str:
        return f"input{self.layout.columns.index(key)}"

    def age_for(self, key: str) -> str:
        # An input that is by age always counts as differing, so one that all lanes share needs no age.
        return "age" if self.differing is None or key in self.differing else "0.0"

    def balance(self, name: str) -> str:
        offset = self.scratch_offset(name)
        return f"load(scratch, {offset})" if offset else f"balance{self.formulas.balances.index(name)}"

    def market(self, series: str, month: str) -> str:
        if self.by_scenario:
            return f"load(market, (int({series}) * months + {month}) * {LANES} + lane)"
        return f"look_up(market, multiply_add({series}, double(months), double({month})))"

    def scratch_offset(self, balance: str) -> str | None:
        """Return where a balance that differs by scenario is kept. Any other is a variable, and has None."""
        if self.by_scenario and balance in self.vector_balances:
            return f"{self.vector_balances.index(balance) * LANES} + lane"
        return None


def bundled(rows: Rows, layout: Layout) -> tuple[Rows, Indices, frozenset[str]] | None:
    """Sort and pad the rows so that each vector's share a plan and a duration, if enough of them are alike.

    Return the rows, their original positions (-1 for a spare lane), and the inputs that differ in a vector.
    """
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

    # Spare lanes repeat a row, so that they look up nothing that it does not.
    repeats = np.ones(rows.count, np.intp)
    repeats[firsts + sizes - 1] += spare
    positions = order.repeat(repeats)
    is_spare = np.diff(positions, prepend=-1) == 0

    def in_order(column: Floats, in_lanes: bool) -> Floats:
        if column.ndim:
            return column.take(positions)
        return np.full(len(positions), column) if in_lanes else column

    cover = {name: in_order(column, name not in _SHARED) for name, column in cover.items()}
    cover["end_month"][is_spare] = cover["stop_month"][is_spare] = 0  # A spare lane is never in force.
    in_lanes, columns = {*USUALLY_DIFFER, *rows.by_age(layout)}, zip(layout.columns, rows.inputs, strict=True)
    inputs = {name: in_order(column, name in in_lanes) for name, column in columns}
    differing = frozenset(name for name in inputs if name in in_lanes or _differs(inputs[name]))
    rows = replace(rows, count=len(positions), cover=cover, inputs=list(inputs.values()))
    return rows, np.where(is_spare, -1, positions), differing


def _differs(column: Floats) -> bool:
    if not column.ndim:
        return False
    bits = column.view(np.int64).reshape(-1, WIDTH)  # As bits, a NaN equals itself.
    return bool((bits != bits[:, :1]).any())


def _small(key: Floats) -> NDArray[np.integer]:
    """Return a sort key in the smallest integer type, since NumPy sorts 16-bit numbers much faster."""
    small: NDArray[np.integer] = (key - key.min()).astype(np.min_scalar_type(int(np.ptp(key))))
    return small
