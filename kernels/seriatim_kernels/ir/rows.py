"""One product's rows and their assumptions, as the arrays that a kernel reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.ir.graph import Formulas, variation
from seriatim_kernels.ir.operations import Varies

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

LANES = 256
"""This many scenarios are projected together. Their state fits the L1 cache, and their totals the L2."""

COVER = ("plan", "duration", "issue_age", "last_age", "first_month", "end_month", "stop_month", "calendar")
"""These columns say when a row is in force: from its first month until before its end month.

The row matures in its end month if its stop month is later. `calendar` is the valuation date, in months
since the year 0.
"""


@dataclass(frozen=True)
class Layout:
    """Which arrays a product's kernel reads, and how often each of its nodes changes."""

    columns: list[str]  # Each of these inputs has a column. A table or a fund is held as its position.
    schedules: list[str]  # A plan may give these inputs as lists by policy year.
    varies: list[Varies]
    scenario_balances: list[str]  # These balances differ by scenario.

    @property
    def reads_scenarios(self) -> bool:
        """Whether anything differs by scenario. If nothing does, the product is projected only once."""
        return Varies.BY_SCENARIO in self.varies


def layout_of(formulas: Formulas) -> Layout:
    inputs = formulas.inputs
    columns = [key for key, rule in inputs.items() if key != "issue_date" and rule.kind != "yield"]
    return Layout(columns, [key for key in columns if inputs[key].by_policy_year], *variation(formulas))


@dataclass(frozen=True)
class Rows:
    """The arrays for some rows of one product. A column that is the same on every row may be one number."""

    count: int
    cover: Mapping[str, Floats]  # There is a column for each name in COVER.
    inputs: Sequence[Floats]  # The layout's columns hold NaN where the plan's schedule applies.
    schedules: Floats  # The axes are plan, the layout's schedule and policy year.
    tables: Floats  # The axes are table, attained age and policy year. The last year is the ultimate rate.
    series: Sequence[Floats]  # The formulas' series come before the funds. Each is by month and scenario.
    use_cache: bool = True  # The kernel may come from the compile cache.

    @property
    def months(self) -> int:
        return int(self.cover["stop_month"].max())

    def packed(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the cover and the inputs in one array, and each column's offset and stride in it."""
        columns = [*(self.cover[name] for name in COVER), *self.inputs]
        starts = np.cumsum([0, *(column.size for column in columns[:-1])])
        places = np.column_stack([starts, [column.ndim for column in columns]])
        return np.concatenate(columns, axis=None, dtype=np.float64), places

    def check_bounds(self, formulas: Formulas, layout: Layout) -> None:
        """Raise an IndexError if a row would read outside an array, which compiled code does not check.

        This is a last defence: the checks of the in-force refuse such a row first.
        """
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
        for passed in tests:
            if not passed.all():
                raise IndexError(f"row {np.argmin(passed)} lies outside its plan, table or scenarios")
