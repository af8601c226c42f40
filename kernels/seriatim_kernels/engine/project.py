"""Running a product over rows and scenarios: for totals by month, for a figure by row, or for a trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine import sinks
from seriatim_kernels.engine.arithmetic import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.engine.cache import compiled
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.engine.loops import totals_of, write_kernel
from seriatim_kernels.engine.rows import Rows
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

Floats = NDArray[np.float64]
Pause = Callable[[], None]
"""Called every second or so; it may raise, to stop the work."""

ROWS_AT_ONCE = 2048  # no more amounts of the largest size than fit in 63 bits
CELLS_AT_ONCE = 10**8


class NotFiniteError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    """Totals over the rows, by period and scenario: the monthly `measures`, and what reserves need."""
    kernel = _Kernel(formulas, rows, measures, sinks.TOTALS)
    width, blocks = kernel.width, []
    for block, market in kernel.blocks(np.arange(scenarios)):
        lanes = len(block)
        sums = ExactSums.zeros(kernel.periods, lanes)
        for some in kernel.slices(lanes, pause):
            limbs, counts = (
                np.zeros((kernel.periods, 2 * width), np.int64),
                np.zeros(kernel.periods, np.int64),
            )
            kernel.run(some, market, lanes, limbs, counts)
            coarse = limbs[:, :lanes] - counts[:, None] * COARSE_BIAS
            sums += ExactSums(coarse, limbs[:, width : width + lanes] - counts[:, None] * FINE_BIAS)
        blocks.append(sums)
    coarse, fine = np.hstack([sums.coarse for sums in blocks]), np.hstack([sums.fine for sums in blocks])
    return {name: ExactSums(coarse[periods], fine[periods]) for name, periods in kernel.places.items()}


def weigh(
    formulas: Formulas,
    rows: Rows,
    scenarios: NDArray[np.intp],
    weights: Mapping[str, Floats],
    pause: Pause = lambda: None,
) -> dict[str, Floats]:
    """For each row, its share of some totals, times `weights` by period and each of `scenarios`, summed."""
    measures = [name for name in weights if name not in (CASH_VALUE, YEAR_END_ACCOUNT)] or ["net_cashflow"]
    kernel = _Kernel(formulas, rows, measures, sinks.WEIGHTED)
    found = np.zeros((len(rows.cover), len(kernel.places)))
    for block, market in kernel.blocks(scenarios):
        by_period = np.zeros((kernel.periods, kernel.width))
        for name, weight in weights.items():
            place = by_period[kernel.places[name]][: len(weight)]
            lanes = weight[:, block] if kernel.width > 1 else weight.sum(axis=1, keepdims=True)
            place[:, : len(block)] = lanes[: len(place)]
        for some in kernel.slices(len(block), pause):
            sums = np.zeros_like(found[some])
            kernel.run(some, market, len(block), by_period, sums)
            found[some] += sums
    if not (finite := np.isfinite(found).all(axis=1)).all():
        raise NotFiniteError(int(np.argmin(finite)))
    return {name: found[:, column] for column, name in enumerate(kernel.places) if name in weights}


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    """Every named quantity of one row on one scenario, by month; NaN in a month that does not have it."""
    phases = [phase for phase in (formulas.monthly, formulas.maturity) if phase]
    names = list(dict.fromkeys(name for phase in phases for name in formulas.named(phase)))
    kernel = _Kernel(formulas, row, names, sinks.TRACED)
    by_period = np.full((kernel.periods, kernel.width), np.nan)
    for _, market in kernel.blocks(np.array([scenario])):
        kernel.run(slice(0, 1), market, 1, by_period, np.zeros(0, np.int64))
    return {name: by_period[kernel.places[name], 0] for name in names}


class _Kernel:
    def __init__(self, formulas: Formulas, rows: Rows, measures: Sequence[str], sink: sinks.Sink) -> None:
        layout = layout_of(formulas)
        rows.check_bounds(formulas, layout)
        source, scratch_size = write_kernel(formulas, layout, measures, sink)
        self._run, self._scratch = compiled(source, sink), np.zeros(scratch_size)
        self._rows, self.width = rows, layout.lanes

        names, months = totals_of(measures), rows.months
        lengths = {YEAR_END_ACCOUNT: (months + 11) // 12, CASH_VALUE: 1}
        self.places: dict[str, slice] = {}
        """Where each total's periods are. Those before the first are the sink's to use."""
        start = len(names)
        for name in names:
            self.places[name] = slice(start, start := start + lengths.get(name, months))
        self.periods = start + 1  # the cash values of future issues go to the last, and are not read
        self._starts = np.array([place.start for place in self.places.values()])

    def blocks(self, scenarios: NDArray[np.intp]) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Positions among the scenarios that are projected together, and their series."""
        for first in range(0, len(scenarios) if self.width > 1 else 1, self.width):
            block = np.arange(first, min(first + self.width, len(scenarios)))
            yield block, self._rows.market(scenarios[block], self.width)

    def slices(self, lanes: int, pause: Pause) -> Iterator[slice]:
        at_once = min(ROWS_AT_ONCE, max(64, CELLS_AT_ONCE // (self._rows.months * lanes)))
        for first in range(0, len(self._rows.cover), at_once):
            pause()
            yield slice(first, first + at_once)

    def run(
        self, some: slice, market: Floats, lanes: int, by_period: NDArray[Any], tally: NDArray[Any]
    ) -> None:
        rows = self._rows
        given = rows.cover[some], rows.inputs[some], rows.schedules, rows.tables, market
        if (failed := self._run(*given, lanes, self._scratch, self._starts, by_period, tally)) >= 0:
            raise NotFiniteError(some.start + failed)
