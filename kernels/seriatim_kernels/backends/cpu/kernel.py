"""Running a product over rows and scenarios: for totals by month, for a figure by row, or for a trace."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.backends.cpu.arithmetic import COARSE_BIAS, FINE_BIAS, is_flagged
from seriatim_kernels.backends.cpu.arrangement import Arrangement, bounds, bundled
from seriatim_kernels.backends.cpu.cache import compiled
from seriatim_kernels.backends.cpu.loops import TOTALS, TRACED, WEIGHTED, Sink, totals_of, write_kernel
from seriatim_kernels.backends.cpu.vectors import WIDTH
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.interpreter import first_failure
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import Floats, Rows, Varies, layout_of
from seriatim_kernels.ir.simplify import without_idle_adjustments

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


FEW_SCENARIOS = WIDTH // 2
"""Up to this many, more lanes are put to use by policies than by scenarios."""


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    """Totals over the rows, by period and scenario: the monthly `measures`, and what reserves need."""
    kernel = Kernel(formulas, rows, measures, TOTALS, few_scenarios=scenarios <= FEW_SCENARIOS)
    width, blocks = kernel.lanes, []
    for block, market in kernel.blocks(np.arange(scenarios)):
        lanes = len(block)
        sums = ExactSums.zeros(kernel.periods, lanes)
        for some in kernel.slices(lanes, pause):
            limbs, counts = (
                aligned((kernel.periods, 2 * width), np.int64),
                np.zeros(kernel.periods, np.int64),
            )
            with _explaining(formulas, rows, block):
                kernel.run(some, market, lanes, limbs, counts)
            coarse = limbs[:, :lanes] - counts[:, None] * COARSE_BIAS
            sums += ExactSums(coarse, limbs[:, width : width + lanes] - counts[:, None] * FINE_BIAS)
        blocks.append(sums)
    coarse, fine = np.hstack([sums.coarse for sums in blocks]), np.hstack([sums.fine for sums in blocks])
    return {name: ExactSums(coarse[periods], fine[periods]) for name, periods in kernel.places.items()}


def weighted_sums(
    formulas: Formulas,
    rows: Rows,
    scenarios: NDArray[np.intp],
    weights: Mapping[str, Floats],
    pause: Pause = lambda: None,
) -> dict[str, Floats]:
    """For each row, its share of some totals, times `weights` by period and each of `scenarios`, summed."""
    measures = [name for name in weights if name not in (CASH_VALUE, YEAR_END_ACCOUNT)] or ["net_cashflow"]
    # These sums are of floats, so their order over scenarios must not depend on how many rows there are.
    kernel = Kernel(formulas, rows, measures, WEIGHTED, few_scenarios=False)
    arrangement = kernel.arrangement
    found = np.zeros((rows.count + 1, len(kernel.places)))  # the last is for lanes that are left over
    for block, market in kernel.blocks(scenarios):
        by_period = aligned((kernel.periods, kernel.lanes), np.float64)
        for name, weight in weights.items():
            place = by_period[kernel.places[name]][: len(weight)]
            lanes = weight[:, block] if kernel.lanes > 1 else weight.sum(axis=1, keepdims=True)
            place[:, : len(block)] = lanes[: len(place)]
        for some in kernel.slices(len(block), pause):
            units = kernel.positions[some].reshape(-1, arrangement.rows)
            sums = np.zeros((len(units), len(kernel.places), arrangement.width))
            kernel.run(some, market, len(block), by_period, sums)
            by_row = sums if arrangement.by_policy else sums.sum(axis=2, keepdims=True)
            found[units] += by_row.swapaxes(1, 2)
    if not (finite := np.isfinite(found[:-1]).all(axis=1)).all():
        with _explaining(formulas, rows, scenarios):
            raise NotFiniteError(int(np.argmin(finite)))
    return {name: found[:-1, column] for column, name in enumerate(kernel.places) if name in weights}


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    """Every named quantity of one row on one scenario, by month; NaN in a month that does not have it."""
    phases = [phase for phase in (formulas.monthly, formulas.maturity) if phase]
    names = list(dict.fromkeys(name for phase in phases for name in formulas.named(phase)))
    kernel = Kernel(formulas, row, names, TRACED)
    by_period = np.full((kernel.periods, 1), np.nan)
    for _, market in kernel.blocks(np.array([scenario])):
        kernel.run(slice(0, 1), market, 1, by_period, np.zeros(0, np.int64))
    return {name: by_period[kernel.places[name], 0] for name in names}


@contextmanager
def _explaining(formulas: Formulas, rows: Rows, scenarios: NDArray[np.intp]) -> Iterator[None]:
    """A kernel only knows which row failed. The interpreter finds the exception, if an event raised one."""
    try:
        yield
    except NotFiniteError as error:
        if any(phase and phase.checks for phase in (formulas.opening, formulas.monthly, formulas.maturity)):
            raise first_failure(formulas, rows, error.row, scenarios) or error from None
        raise
