"""Running a product over rows and scenarios, for exact totals by month."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine.arithmetic import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.engine.cache import compiled
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.engine.loops import CASH_VALUE, YEAR_END_ACCOUNT, totals_of, write_kernel
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.formulas.graph import Formulas

COVER = ("plan", "duration", "issue_age", "last_age", "first_month", "end_month", "stop_month")
"""A row is in force from its first month until before its end month, in which it matures unless it stops."""

ROWS_AT_ONCE = 2048  # no more amounts of the largest size than fit in 63 bits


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


class NotFiniteError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


class Kernel:
    def __init__(self, formulas: Formulas, measures: Sequence[str]) -> None:
        self.formulas, self.layout, self.totals = formulas, layout_of(formulas), totals_of(measures)
        source, self._scratch_size = write_kernel(formulas, self.layout, measures)
        self._run = compiled(source)

    def project(
        self, rows: Rows, scenarios: int, pause: Callable[[], None] = lambda: None
    ) -> dict[str, ExactSums]:
        """Totals by period and scenario. `pause` is called every so often, and may raise to stop the work."""
        self._check_bounds(rows)
        months = int(rows.cover[:, -1].max())
        # Cash values at the valuation date are in period 0, and those of future issues in period 1.
        periods = {YEAR_END_ACCOUNT: (months + 11) // 12, CASH_VALUE: 2}
        ends = np.cumsum([periods.get(name, months) for name in self.totals])
        starts = np.concatenate([[0], ends[:-1]])
        width = self.layout.lanes
        columns = scenarios if width > 1 else 1

        blocks = []
        for first in range(0, columns, width):
            lanes = min(width, columns - first)
            market = np.zeros((len(rows.series), months + 1, width))
            for position, series in enumerate(rows.series):
                market[position, : len(series), :lanes] = series[: months + 1, first : first + lanes]
            blocks.append(self._project_block(rows, market, lanes, starts, int(ends[-1]), pause))
        coarse, fine = np.hstack([b.coarse for b in blocks]), np.hstack([b.fine for b in blocks])
        ends[-1] -= 1
        return {
            name: ExactSums(coarse[start:end], fine[start:end])
            for name, start, end in zip(self.totals, starts, ends, strict=True)
        }

    def _project_block(
        self,
        rows: Rows,
        market: NDArray[np.float64],
        lanes: int,
        starts: NDArray[np.int64],
        periods: int,
        pause: Callable[[], None],
    ) -> ExactSums:
        width, scratch = self.layout.lanes, np.zeros(self._scratch_size)
        at_once = min(ROWS_AT_ONCE, max(64, 10**8 // (market.shape[1] * lanes)))
        block = ExactSums.zeros(periods, lanes)
        for first in range(0, len(rows.cover), at_once):
            pause()
            totals, counts = np.zeros((periods, 2 * width), np.int64), np.zeros(periods, np.int64)
            cover, inputs = rows.cover[first : first + at_once], rows.inputs[first : first + at_once]
            failed = self._run(
                cover, inputs, rows.schedules, rows.tables, market, lanes, scratch, totals, counts, starts
            )
            if failed >= 0:
                raise NotFiniteError(first + failed)
            coarse = totals[:, :lanes] - counts[:, None] * COARSE_BIAS
            block += ExactSums(coarse, totals[:, width : width + lanes] - counts[:, None] * FINE_BIAS)
        return block

    def _check_bounds(self, rows: Rows) -> None:
        """Compiled code would read other memory without a word. The input checks should leave nothing here."""
        plan, _, issue_age, _, first, end, stop = rows.cover.T
        sound = (plan >= 0) & (plan < len(rows.schedules)) & (issue_age >= 0) & (first >= 0) & (first < stop)
        for column, name in enumerate(self.layout.columns):
            kind, position = self.formulas.inputs[name].kind, rows.inputs[:, column]
            if kind in ("table", "fund"):
                sound &= (position >= 0) & (position < len(rows.tables if kind == "table" else rows.series))
            if kind == "fund" and sound.all():
                sound &= end < np.array([len(series) for series in rows.series])[position.astype(int)]
        for series in rows.series[: len(self.formulas.series)]:
            sound &= stop <= len(series)
        if not sound.all():
            raise IndexError(f"row {np.argmin(sound)} lies outside its plan, table or scenarios")
