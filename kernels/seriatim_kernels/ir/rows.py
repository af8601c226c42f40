"""One product's rows and their assumptions, as the arrays that a kernel reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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

FIRST_YEAR = 1900  # A named table's calendar years start here.

IN_TABLE = 2.0**52
"""An input that is a number holds this plus a table's position, where the row takes it from that table."""


class Lookup(NamedTuple):
    """The tables from which rows read one input. The cell at either end of an axis holds beyond it too."""

    rates: Floats  # The axes are table, attained age, policy year from 0 and calendar year.
    first_calendar_year: int = 0

    def at(self, table: Any, age: Any, year: Any, calendar_year: Any) -> Any:
        cell = table, age, year, calendar_year - self.first_calendar_year
        return self.rates.take(np.ravel_multi_index(cell, self.rates.shape, mode="clip"))

    def for_compounding(self) -> "Lookup":
        """Return the lookup from FIRST_YEAR, with three rows by calendar year in place of each one.

        They are the rates; each log(1 - rate) less the last year's; and the sum of those over later years.
        The last two are 0 once the rates are level, so other tables cannot change a row's bits.
        """
        rates, first = self
        if rates.shape[3] > 1 and first > FIRST_YEAR:
            years = np.arange(FIRST_YEAR - first, rates.shape[3])
            rates, first = rates.take(years, axis=3, mode="clip"), FIRST_YEAR
        with np.errstate(all="ignore"):
            logs = np.log1p(-rates)
            excess = np.nan_to_num(logs - logs[..., -1:])
        later = np.zeros_like(excess)
        later[..., :-1] = np.cumsum(excess[..., :0:-1], axis=3)[..., ::-1]
        return Lookup(np.stack([rates, excess, later], axis=3), first)


SHAPE = ("start", "per_table", "per_age", "per_year", "oldest", "last_year", "earliest", "latest")
"""These numbers place a lookup in the packed rates: its offset, its strides and the ends of its axes."""


@dataclass(frozen=True)
class Layout:
    """Which arrays a product's kernel reads, and how often each of its nodes changes."""

    columns: list[str]  # Each of these inputs has a column. A table or a fund is held as its position.
    schedules: list[str]  # These numbers may change from year to year.
    compounded: list[str]  # These age tables are compounded over calendar years.
    varies: list[Varies]
    scenario_balances: list[str]  # These balances differ by scenario.

    @property
    def reads_scenarios(self) -> bool:
        """Whether anything differs by scenario. If nothing does, the product is projected only once."""
        return Varies.BY_SCENARIO in self.varies


def layout_of(formulas: Formulas) -> Layout:
    inputs = formulas.inputs
    columns = [key for key, rule in inputs.items() if key != "issue_date" and rule.kind != "yield"]
    schedules = [key for key in columns if inputs[key].by_policy_year]
    compounded = [node.name for node in formulas.nodes if node.operation == "compounded"]
    return Layout(columns, schedules, compounded, *variation(formulas))


@dataclass(frozen=True)
class Rows:
    """The arrays for some rows of one product. A column that is the same on every row may be one number."""

    count: int
    cover: Mapping[str, Floats]  # There is a column for each name in COVER.
    inputs: Sequence[Floats]  # These are the layout's columns.
    tables: Mapping[str, Lookup]  # There is one for each input that any row reads from a table.
    series: Sequence[Floats]  # The formulas' series come before the funds. Each is by month and scenario.
    use_cache: bool = True  # The kernel may come from the compile cache.

    @property
    def months(self) -> int:
        return int(self.cover["stop_month"].max())

    @property
    def shared(self) -> tuple[float | None, ...]:
        """This has each input's value if it is one number for all the rows, and otherwise None."""
        return tuple(None if column.ndim else column.item() for column in self.inputs)

    def take(self, rows: Indices) -> "Rows":
        """Return only the rows at these positions."""
        cover = {name: column[rows] if column.ndim else column for name, column in self.cover.items()}
        inputs = [column[rows] if column.ndim else column for column in self.inputs]
        return replace(self, count=len(rows), cover=cover, inputs=inputs)

    def on_scenarios(self, positions: Indices) -> "Rows":
        """Return the rows with only the scenarios at these positions."""
        return replace(self, series=[series[:, positions] for series in self.series])

    def by_age(self, layout: Layout) -> list[str]:
        """Return the inputs that are numbers, and that a table gives by attained age."""
        return [key for key in layout.schedules if key in self.tables and self.tables[key].rates.shape[1] > 1]

    def packed(self, layout: Layout) -> tuple[Floats, NDArray[np.int64], Floats, Floats, bool]:
        """Return the arguments of a kernel.

        They are the cover and the inputs in one array, with each column's offset and stride in it; all the
        tables in another, with each input's SHAPE; and whether any table changes with the calendar year.
        """
        columns = [*(self.cover[name] for name in COVER), *self.inputs]
        starts = np.cumsum([0, *(column.size for column in columns[:-1])])
        places = np.column_stack([starts, [column.ndim for column in columns]])
        rates, shapes = [np.zeros(1)], np.zeros((len(layout.columns), len(SHAPE)))
        for key, lookup in self.tables.items():
            table, first = lookup.for_compounding() if key in layout.compounded else lookup
            _, ages, years, *_, calendar_years = table.shape
            per_year = table[0, 0, 0].size
            strides = ages * years * per_year, years * per_year, per_year
            ends = ages - 1, years - 1, first, first + calendar_years - 1
            shapes[layout.columns.index(key)] = sum(map(len, rates)), *strides, *ends
            rates.append(table.ravel())
        numbers = np.concatenate(columns, axis=None, dtype=np.float64)
        by_calendar_year = any(table.shape[3] > 1 for table, _ in self.tables.values())
        return numbers, places, np.concatenate(rates), shapes, by_calendar_year

    def check_bounds(self, formulas: Formulas, layout: Layout) -> None:
        """Raise an IndexError if a row would read outside an array, which compiled code does not check.

        This is a last defence: the checks of the in-force refuse such a row first.
        """
        _, duration, issue_age, _, first, end, stop, _ = (self.cover[name] for name in COVER)
        tests = [np.isfinite(duration), issue_age >= 0, first >= 0, first < stop, end <= stop]
        tests += [stop <= len(series) for series in self.series[: len(formulas.series)]]
        for name, position in zip(layout.columns, self.inputs, strict=True):
            kind, after = formulas.inputs[name].kind, formulas.inputs[name].after_years
            tests.append(np.array(position.shape in ((), (self.count,))))
            if after:
                tests.append(np.isfinite(self.inputs[layout.columns.index(after)]))
            tables = len(self.tables[name].rates) if name in self.tables else 0
            if kind in ("table", "age table", "fund"):
                tests += [position >= 0, position < (len(self.series) if kind == "fund" else tables)]
            elif name in layout.schedules:
                tests.append(position < IN_TABLE + tables)
            if kind == "fund" and tests[-2].all() and tests[-1].all():
                tests.append(end < np.array([len(series) for series in self.series])[position.astype(int)])
        for passed in tests:
            if not passed.all():
                raise IndexError(f"row {np.argmin(passed)} lies outside its table or scenarios")
