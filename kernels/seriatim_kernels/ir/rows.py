"""One product's rows and their assumptions, as the arrays that a kernel reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.ir.graph import Formulas, reached, reads_scenario

LANES = 256
"""Scenarios projected together. Their state stays in the first cache, and their totals in the second."""


class Varies(IntEnum):
    BY_POLICY = 0
    BY_YEAR = 1
    BY_MONTH = 2
    BY_SCENARIO = 3


@dataclass(frozen=True)
class Layout:
    columns: list[str]
    """Of the rows' inputs. A table or a fund is held as its position among the tables or the series."""
    schedules: list[str]
    """The inputs that a plan may give by policy year."""
    varies: list[Varies]
    """For each step."""
    scenario_balances: list[str]

    @property
    def reads_scenarios(self) -> bool:
        """A product that reads none is projected once."""
        return Varies.BY_SCENARIO in self.varies


def layout_of(formulas: Formulas) -> Layout:
    by_scenario, balances = reached(formulas, reads_scenario)
    varies: list[Varies] = []
    for number, (operation, operands, name) in enumerate(formulas.steps):
        if number in by_scenario:
            varies.append(Varies.BY_SCENARIO)
        elif operation == "balance" or (operation == "clock" and name in ("index", "policy_month")):
            varies.append(Varies.BY_MONTH)
        elif operation in ("clock", "q", "at_age", "at_previous_age") or (
            operation == "input" and formulas.inputs[name].by_policy_year
        ):
            varies.append(Varies.BY_YEAR)
        else:
            varies.append(max((varies[operand] for operand in operands), default=Varies.BY_POLICY))
    columns = [
        name for name, rule in formulas.inputs.items() if name != "issue_date" and rule.kind != "yield"
    ]
    schedules = [name for name in columns if formulas.inputs[name].by_policy_year]
    return Layout(columns, schedules, varies, balances)


Floats = NDArray[np.float64]


COVER = ("plan", "duration", "issue_age", "last_age", "first_month", "end_month", "stop_month", "calendar")
"""A row is in force from its first month until before its end month, in which it matures unless it stops.

`calendar` is the valuation date, in months since the year 0.
"""


@dataclass(frozen=True)
class Rows:
    """A column that is the same on every row may be that one number."""

    count: int
    cover: Mapping[str, Floats]
    """A column for each of COVER."""
    inputs: Sequence[Floats]
    """The layout's columns; NaN where the plan's schedule applies."""
    schedules: Floats
    """By plan, the layout's schedule and policy year."""
    tables: Floats
    """By table, attained age and policy year, the last of which is the ultimate rate."""
    series: Sequence[Floats]
    """Each by month and scenario: those that the formulas name, in their order, and then the funds."""
    use_cache: bool = True
    """Whether the kernel that projects them may come from the compile cache."""

    @property
    def months(self) -> int:
        return int(self.cover["stop_month"].max())

    def packed(self) -> tuple[Floats, NDArray[np.int64]]:
        """The cover and the inputs end to end; and where each column starts, and its step from row to row."""
        columns = [*(self.cover[name] for name in COVER), *self.inputs]
        starts = np.cumsum([0, *(column.size for column in columns[:-1])])
        places = np.column_stack([starts, [column.ndim for column in columns]])
        return np.concatenate(columns, axis=None, dtype=np.float64), places

    def check_bounds(self, formulas: Formulas, layout: Layout) -> None:
        """Compiled code would read other memory without a word. The input checks leave nothing for this."""
        plan, duration, issue_age, _, first, end, stop, _ = (self.cover[name] for name in COVER)
        tests = [plan >= 0, plan < len(self.schedules), np.isfinite(duration), issue_age >= 0]
        tests += [first >= 0, first < stop, end <= stop]
        tests += [stop <= len(series) for series in self.series[: len(formulas.series)]]
        for name, position in zip(layout.columns, self.inputs, strict=True):
            kind, after = formulas.inputs[name].kind, formulas.inputs[name].after_years
            tests.append(np.array(position.shape in ((), (self.count,))))
            if after:
                tests.append(np.isfinite(self.inputs[layout.columns.index(after)]))
            if kind in ("table", "age table", "fund"):
                tests += [position >= 0, position < len(self.series if kind == "fund" else self.tables)]
            if kind == "fund" and tests[-2].all() and tests[-1].all():
                tests.append(end < np.array([len(series) for series in self.series])[position.astype(int)])
        for sound in tests:
            if not sound.all():
                raise IndexError(f"row {np.argmin(sound)} lies outside its plan, table or scenarios")
