"""One product's rows and their assumptions, as the arrays that a kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine.layout import Layout
from seriatim_kernels.formulas.graph import Formulas

COVER = ("plan", "duration", "issue_age", "last_age", "first_month", "end_month", "stop_month", "calendar")
"""A row is in force from its first month until before its end month, in which it matures unless it stops.

`calendar` is the valuation date, in months since the year 0.
"""

_ROWS_IN_CACHE = 4096

Number = TypeVar("Number", np.int64, np.float64)


def by_row(columns: Sequence[NDArray[np.float64]], rows: int, dtype: type[Number]) -> NDArray[Number]:
    """Columns side by side. One that is a single number has it on every row.

    Writing down a column is slow, so it is done in the cache, a block of rows at a time.
    """
    matrix = np.empty((rows, len(columns)), dtype)
    block = np.empty_like(matrix[:_ROWS_IN_CACHE])
    block[:] = [0 if column.ndim else column for column in columns]
    for first in range(0, rows, _ROWS_IN_CACHE):
        count = min(_ROWS_IN_CACHE, rows - first)
        for place, column in enumerate(columns):
            if column.ndim:
                block[:count, place] = column[first : first + count]
        matrix[first : first + count] = block[:count]
    return matrix


@dataclass(frozen=True)
class Rows:
    cover: NDArray[np.int64]
    """By row and COVER."""
    inputs: NDArray[np.float64]
    """By row and the layout's column; NaN where the plan's schedule applies."""
    schedules: NDArray[np.float64]
    """By plan, the layout's schedule and policy year."""
    tables: NDArray[np.float64]
    """By table, attained age and policy year, the last of which is the ultimate rate."""
    series: Sequence[NDArray[np.float64]]
    """Each by month and scenario: those that the formulas name, in their order, and then the funds."""

    @property
    def months(self) -> int:
        return int(self.cover[:, COVER.index("stop_month")].max())

    def market(self, scenarios: NDArray[np.intp], width: int) -> NDArray[np.float64]:
        """Some scenarios' series, side by side in `width` lanes."""
        market = np.zeros((len(self.series), self.months + 1, width))
        for position, series in enumerate(self.series):
            market[position, : len(series), : len(scenarios)] = series[: self.months + 1, scenarios]
        return market

    def check_bounds(self, formulas: Formulas, layout: Layout) -> None:
        """Compiled code would read other memory without a word. The input checks leave nothing for this."""
        plan, _, issue_age, _, first, end, stop = self.cover.T[:7]
        sound = (plan >= 0) & (plan < len(self.schedules)) & (issue_age >= 0) & (first >= 0) & (first < stop)
        for column, name in enumerate(layout.columns):
            kind, position = formulas.inputs[name].kind, self.inputs[:, column]
            if kind in ("table", "age table", "fund"):
                sound &= (position >= 0) & (position < len(self.series if kind == "fund" else self.tables))
            if kind == "fund" and sound.all():
                sound &= end < np.array([len(series) for series in self.series])[position.astype(int)]
        for series in self.series[: len(formulas.series)]:
            sound &= stop <= len(series)
        if not sound.all():
            raise IndexError(f"row {np.argmin(sound)} lies outside its plan, table or scenarios")
