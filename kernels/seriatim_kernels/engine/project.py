"""Running a product over rows and scenarios: for totals by month, for a figure by row, or for a trace."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine import sinks
from seriatim_kernels.engine.arrangement import Arrangement
from seriatim_kernels.engine.bounds import bounds
from seriatim_kernels.engine.bundles import bundled
from seriatim_kernels.engine.cache import compiled
from seriatim_kernels.engine.layout import Varies
from seriatim_kernels.engine.loops import totals_of, write_kernel
from seriatim_kernels.engine.rows import Rows
from seriatim_kernels.engine.summing import COARSE_BIAS, FINE_BIAS, is_flagged
from seriatim_kernels.engine.vectors import WIDTH
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

Floats = NDArray[np.float64]
Pause = Callable[[], None]
"""Called every second or so; it may raise, to stop the work."""

ROWS_AT_ONCE = 2048  # no more amounts of the largest size than fit in 63 bits
CELLS_AT_ONCE = 10**8
FEW_SCENARIOS = WIDTH // 2
"""Up to this many, more lanes are put to use by policies than by scenarios."""


class NotFiniteError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    """Totals over the rows, by period and scenario: the monthly `measures`, and what reserves need."""
    kernel = _Kernel(*_arranged(formulas, rows, scenarios <= FEW_SCENARIOS), rows, measures, sinks.TOTALS)
    width, blocks = kernel.lanes, []
    for block, market in kernel.blocks(np.arange(scenarios)):
        lanes = len(block)
        sums = ExactSums.zeros(kernel.periods, lanes)
        for units in kernel.slices(lanes, pause):
            limbs, counts = (
                _aligned((kernel.periods, 2 * width), np.int64),
                np.zeros(kernel.periods, np.int64),
            )
            kernel.run(units, market, lanes, limbs, counts)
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
    # These sums are of floats, so their order over scenarios must not depend on how many rows there are.
    arrangement, units = _arranged(formulas, rows, few_scenarios=False)
    kernel = _Kernel(arrangement, units, rows, measures, sinks.WEIGHTED)
    found = np.zeros((len(rows.cover) + 1, len(kernel.places)))  # the last is for lanes that are left over
    for block, market in kernel.blocks(scenarios):
        by_period = _aligned((kernel.periods, kernel.lanes), np.float64)
        for name, weight in weights.items():
            place = by_period[kernel.places[name]][: len(weight)]
            lanes = weight[:, block] if kernel.lanes > 1 else weight.sum(axis=1, keepdims=True)
            place[:, : len(block)] = lanes[: len(place)]
        for units in kernel.slices(len(block), pause):
            sums = np.zeros((len(units), len(kernel.places), arrangement.width))
            kernel.run(units, market, len(block), by_period, sums)
            by_row = sums if arrangement.by_policy else sums.sum(axis=2, keepdims=True)
            found[units.astype(np.intp)] += by_row.swapaxes(1, 2)
    if not (finite := np.isfinite(found[:-1]).all(axis=1)).all():
        raise NotFiniteError(int(np.argmin(finite)))
    return {name: found[:-1, column] for column, name in enumerate(kernel.places) if name in weights}


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    """Every named quantity of one row on one scenario, by month; NaN in a month that does not have it."""
    phases = [phase for phase in (formulas.monthly, formulas.maturity) if phase]
    names = list(dict.fromkeys(name for phase in phases for name in formulas.named(phase)))
    units = np.zeros((1, 1))
    kernel = _Kernel(Arrangement.alone(formulas), units, row, names, sinks.TRACED)
    by_period = np.full((kernel.periods, 1), np.nan)
    for _, market in kernel.blocks(np.array([scenario])):
        kernel.run(units, market, 1, by_period, np.zeros(0, np.int64))
    return {name: by_period[kernel.places[name], 0] for name in names}


def _arranged(formulas: Formulas, rows: Rows, few_scenarios: bool) -> tuple[Arrangement, Floats]:
    """The quickest arrangement for these rows, and the rows of each unit."""
    usual = Arrangement.of_scenarios(formulas)
    if (few_scenarios or not usual.by_scenario) and (bundles := bundled(rows, usual.layout)):
        arrangement = Arrangement.of_policies(formulas, bundles.differing)
        if _shares_its_fits(arrangement):
            return arrangement, bundles.units
    return usual, np.arange(len(rows.cover), dtype=np.float64)[:, None]


def _shares_its_fits(arrangement: Arrangement) -> bool:
    """A vector takes one polynomial for a twelfth root, so its policies must have the same bounds."""
    formulas, layout = arrangement.formulas, arrangement.layout
    return not any(
        layout.varies[bound] < Varies.BY_SCENARIO and bound in arrangement.vectors
        for step, varies in zip(formulas.steps, layout.varies, strict=True)
        if step.operation == "monthly" and varies == Varies.BY_SCENARIO
        for bound in bounds(step.operands[0], formulas, layout)
    )


def _aligned(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no register's worth lies across two."""
    spare: NDArray[Any] = np.zeros(math.prod(shape) + 8, dtype)
    return spare[-spare.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)


class _Kernel:
    def __init__(
        self, arrangement: Arrangement, units: Floats, rows: Rows, measures: Sequence[str], sink: sinks.Sink
    ) -> None:
        rows.check_bounds(arrangement.formulas, arrangement.layout)
        self._run = compiled(write_kernel(arrangement, measures, sink), sink)
        self._arrangement, self._units, self._rows, self.lanes = arrangement, units, rows, arrangement.lanes
        self._scratch = _aligned((len(arrangement.vector_balances) * self.lanes,), np.float64)

        names, self._months = totals_of(measures), rows.months
        lengths = {YEAR_END_ACCOUNT: (self._months + 11) // 12, CASH_VALUE: 1}
        self.places: dict[str, slice] = {}
        """Where each total's periods are."""
        start = 0
        for name in names:
            self.places[name] = slice(start, start := start + lengths.get(name, self._months))
        self.periods = start + 1  # the cash values of future issues go to the last, and are not read
        self._starts = np.array([place.start for place in self.places.values()])

    def blocks(self, scenarios: NDArray[np.intp]) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Positions among the scenarios that are projected together, and their series."""
        for first in range(0, len(scenarios) if self._arrangement.layout.lanes > 1 else 1, self.lanes):
            block = np.arange(first, min(first + self.lanes, len(scenarios)))
            # Lanes that are left over repeat a scenario, so that they fail only if it does.
            filled = np.pad(scenarios[block], (0, self.lanes - len(block)), "edge")
            series = self._rows.market(filled, self.lanes)
            market = _aligned(series.shape, np.float64)
            market[:] = series
            yield block, market

    def slices(self, lanes: int, pause: Pause) -> Iterator[Floats]:
        rows = min(ROWS_AT_ONCE, max(64, CELLS_AT_ONCE // (self._months * lanes)))
        at_once = rows // self._units.shape[1]
        for first in range(0, len(self._units), at_once):
            pause()
            yield self._units[first : first + at_once]

    def run(
        self, units: Floats, market: Floats, lanes: int, by_period: NDArray[Any], tally: NDArray[Any]
    ) -> None:
        rows, flags = self._rows, np.zeros((len(units), self._arrangement.width), np.uint16)
        given = units, rows.cover, rows.inputs, rows.schedules, rows.tables, market
        self._run(*given, lanes, self._scratch, self._starts, by_period, tally, flags)
        if (failed := is_flagged(flags)).any():
            raise NotFiniteError(int(np.broadcast_to(units, failed.shape)[failed].min()))
