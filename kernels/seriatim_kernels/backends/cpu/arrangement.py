"""Putting policies in the lanes: bundling rows that share a plan and a duration, a vector at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.backends.cpu.vectors import WIDTH
from seriatim_kernels.ir.graph import Formulas, Node, reached
from seriatim_kernels.ir.rows import LANES, Floats, Layout, Rows, Varies, layout_of


@dataclass(frozen=True)
class Arrangement:
    formulas: Formulas
    layout: Layout
    lanes: int
    """How many scenarios are projected together."""
    differing: frozenset[str] | None
    """With policies in the lanes, the inputs that they need not share."""
    vectors: set[int]
    """The steps that differ by lane."""
    vector_balances: list[str]

    @classmethod
    def alone(cls, formulas: Formulas) -> "Arrangement":
        return cls(formulas, layout_of(formulas), 1, None, set(), [])

    @classmethod
    def of_scenarios(cls, formulas: Formulas) -> "Arrangement":
        layout = layout_of(formulas)
        vectors = {step for step, varies in enumerate(layout.varies) if varies == Varies.BY_SCENARIO}
        return cls(
            formulas, layout, LANES if layout.reads_scenarios else 1, None, vectors, layout.scenario_balances
        )

    @classmethod
    def of_policies(cls, formulas: Formulas, differing: frozenset[str]) -> "Arrangement":
        """Those in a vector share a plan and a duration, and so their calendar and most assumptions."""
        vectors = reached(formulas, partial(_reads_any, differing, formulas))
        return cls(formulas, layout_of(formulas), 1, differing, *vectors)

    @property
    def by_scenario(self) -> bool:
        return self.lanes == LANES

    @property
    def by_policy(self) -> bool:
        return self.differing is not None

    @property
    def rows(self) -> int:
        """How many are projected together."""
        return WIDTH if self.by_policy else 1

    @property
    def width(self) -> int:
        return WIDTH if self.by_scenario or self.by_policy else 1


def _reads_any(names: frozenset[str], formulas: Formulas, step: Node) -> bool:
    match step.operation:
        case "q" | "at_age" | "at_previous_age":
            return True
        case "clock":
            return step.name in ("age", "at_last_age")
        case "input" | "total_return":
            return step.name in names or formulas.inputs[step.name].after_years in names
    return False


def conditions(steps: Sequence[int], results: Sequence[int], arrangement: Arrangement) -> dict[int, int]:
    """For each step that matters only under one `if` that all lanes share, that `if`'s condition."""
    only_if: dict[int, int | None] = dict.fromkeys(results)
    for step in reversed(steps):
        operation, operands, _ = arrangement.formulas.steps[step]
        is_shared_if = operation == "choose" and operands[0] not in arrangement.vectors
        for position, operand in enumerate(operands):
            condition = only_if[step]
            if condition is None and is_shared_if and position == 1:
                condition = operands[0]
            only_if[operand] = condition if only_if.get(operand, condition) == condition else None
    return {
        step: condition
        for step, condition in only_if.items()
        # A balance may have been overwritten by the time that the `if` is reached.
        if condition is not None and arrangement.formulas.steps[step].operation != "balance"
    }


def bounds(step: int, formulas: Formulas, layout: Layout) -> dict[int, str]:
    """By step, lines that set `low<step>` and `high<step>`. A bound that is NaN promises nothing."""
    lines: dict[int, str] = {}

    def is_shared(step: int) -> bool:
        return layout.varies[step] < Varies.BY_SCENARIO

    def bound(step: int) -> None:
        operation, operands, _ = formulas.steps[step]
        operands, low, high = operands[-2:], "-math.inf", "math.inf"
        if is_shared(step):
            operands, low, high = (), f"v{step}", f"v{step}"
        elif operation in ("larger", "smaller"):
            low, high = (f"{operation}({end}{operands[0]}, {end}{operands[1]})" for end in ("low", "high"))
        elif operation == "choose":
            low, high = "smaller(low{}, low{})".format(*operands), "larger(high{}, high{})".format(*operands)
        elif operation == "multiply" and any(map(is_shared, operands)):
            ends = "multiply(low{0}, low{1}), multiply(high{0}, high{1})".format(*operands)
            low, high = f"smaller({ends})", f"larger({ends})"
        else:
            operands = ()
        for operand in operands:
            if operand not in lines:
                bound(operand)
        lines[step] = f"low{step}, high{step} = {low}, {high}"

    bound(step)
    return lines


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
