"""A product's compiled kernel, made ready for some rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine.arrangement import Arrangement
from seriatim_kernels.engine.bounds import bounds
from seriatim_kernels.engine.bundles import bundled
from seriatim_kernels.engine.cache import compiled
from seriatim_kernels.engine.layout import Varies, layout_of
from seriatim_kernels.engine.loops import totals_of, write_kernel
from seriatim_kernels.engine.rows import Floats, Rows
from seriatim_kernels.engine.sinks import TRACED, Sink
from seriatim_kernels.engine.summing import is_flagged
from seriatim_kernels.formulas.folding import without_idle_adjustments
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

Pause = Callable[[], None]
"""Called every second or so; it may raise, to stop the work."""

ROWS_AT_ONCE = 2048  # no more amounts of the largest size than fit in 63 bits
CELLS_AT_ONCE = 10**8


class NotFiniteError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


class Kernel:
    def __init__(
        self, formulas: Formulas, rows: Rows, measures: Sequence[str], sink: Sink, few_scenarios: bool = False
    ) -> None:
        columns = dict(zip(layout_of(formulas).columns, rows.inputs, strict=True))
        formulas = without_idle_adjustments(formulas, columns)
        self.arrangement = (
            Arrangement.alone(formulas) if sink is TRACED else Arrangement.of_scenarios(formulas)
        )
        layout, self._months = self.arrangement.layout, rows.months
        rows.check_bounds(formulas, layout)
        self.positions = np.arange(rows.count)
        """The rows in the order of their projection; -1 for a lane that is left over."""
        if (few_scenarios or not layout.reads_scenarios) and (bundles := bundled(rows, layout)):
            of_policies = Arrangement.of_policies(formulas, bundles.differing)
            if _shares_its_fits(of_policies):
                self.arrangement, rows, self.positions = of_policies, bundles.rows, bundles.positions
        self._run = compiled(write_kernel(self.arrangement, measures, sink), sink, rows.use_cache)
        self._rows, self._packed, self.lanes = rows, rows.packed(), self.arrangement.lanes
        self._scratch = aligned((len(self.arrangement.vector_balances) * self.lanes,), np.float64)

        lengths = {YEAR_END_ACCOUNT: (self._months + 11) // 12, CASH_VALUE: 1}
        self.places: dict[str, slice] = {}
        """Where each total's periods are."""
        start = 0
        for name in totals_of(measures):
            self.places[name] = slice(start, start := start + lengths.get(name, self._months))
        self.periods = start + 1  # the cash values of future issues go to the last, and are not read
        self._starts = np.array([place.start for place in self.places.values()])

    def blocks(self, scenarios: NDArray[np.intp]) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Positions among the scenarios that are projected together, and their series side by side."""
        for first in range(0, len(scenarios) if self.arrangement.layout.reads_scenarios else 1, self.lanes):
            block = np.arange(first, min(first + self.lanes, len(scenarios)))
            # Lanes that are left over repeat a scenario, so that they fail only if it does.
            filled = scenarios[block].take(np.arange(self.lanes), mode="clip")
            market = aligned((len(self._rows.series), self._months + 1, self.lanes), np.float64)
            for position, series in enumerate(self._rows.series):
                market[position, : len(series)] = series[: self._months + 1, filled]
            yield block, market

    def slices(self, lanes: int, pause: Pause) -> Iterator[slice]:
        """Of `positions`, in whole vectors."""
        at_once = 64 * max(1, min(ROWS_AT_ONCE, CELLS_AT_ONCE // (self._months * lanes)) // 64)
        for first in range(0, len(self.positions), at_once):
            pause()
            yield slice(first, first + at_once)

    def run(
        self, some: slice, market: Floats, lanes: int, by_period: NDArray[Any], tally: NDArray[Any]
    ) -> None:
        units = self.positions[some].reshape(-1, self.arrangement.rows)
        flags = np.zeros((len(units), self.arrangement.width), np.uint16)
        given = some.start, len(units), *self._packed, self._rows.schedules, self._rows.tables, market
        self._run(*given, lanes, self._scratch, self._starts, by_period, tally, flags)
        if (failed := is_flagged(flags)).any():
            raise NotFiniteError(int(np.broadcast_to(units, failed.shape)[failed].min()))


def _shares_its_fits(arrangement: Arrangement) -> bool:
    """A vector takes one polynomial for a twelfth root, so its policies must have the same bounds."""
    formulas, layout = arrangement.formulas, arrangement.layout
    return not any(
        layout.varies[bound] < Varies.BY_SCENARIO and bound in arrangement.vectors
        for step, varies in zip(formulas.steps, layout.varies, strict=True)
        if step.operation == "monthly" and varies == Varies.BY_SCENARIO
        for bound in bounds(step.operands[0], formulas, layout)
    )


def aligned(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no register's worth lies across two."""
    spare: NDArray[Any] = np.zeros(math.prod(shape) + 8, dtype)
    return spare[-spare.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)
