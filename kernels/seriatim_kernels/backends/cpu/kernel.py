"""The CPU's implementation of `Backend`, which compiles a kernel for the formulas and feeds it the rows.

All four results come from the same generated loops. Only the `Sink`, which receives each amount, differs.
"""

import math
import pickle
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.backends.cpu import codegen
from seriatim_kernels.backends.cpu.arithmetic import COARSE_BIAS, FINE_BIAS, FLAGGED, WIDTH
from seriatim_kernels.backends.cpu.arrangement import Arrangement, bundled
from seriatim_kernels.backends.cpu.cache import compiled
from seriatim_kernels.backends.cpu.codegen import Sink, shares_its_fits, write_kernel
from seriatim_kernels.exact import AMOUNTS_AT_ONCE, ExactSums
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.interpreter import Pause, Weights, explain_failure, policy_years, weighted_measures
from seriatim_kernels.ir.measures import periods_of
from seriatim_kernels.ir.rows import Floats, Indices, Rows
from seriatim_kernels.ir.simplify import without_idle_adjustments

FEW_SCENARIOS = WIDTH // 2
"""Policies fill a vector's lanes better than scenarios do when there are at most this many scenarios."""

CELLS_AT_ONCE = 10**8
"""One call of a kernel covers at most about this many rows times months times scenarios."""


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    kernel = _Kernel(formulas, rows, measures, codegen.TOTALS, few_scenarios=scenarios <= FEW_SCENARIOS)
    width, blocks = kernel.lanes, []
    for block, market in kernel.blocks(np.arange(scenarios)):
        lanes = len(block)
        sums = ExactSums.zeros(kernel.periods, lanes)
        for some in kernel.slices(lanes, pause):
            limbs = _aligned((kernel.periods, 2 * width), np.int64)
            counts = np.zeros(kernel.periods, np.int64)
            if (failed := kernel.run(some, market, lanes, limbs, counts)) is not None:
                raise explain_failure(formulas, rows, failed, block)
            coarse = limbs[:, :lanes] - counts[:, None] * COARSE_BIAS
            sums += ExactSums(coarse, limbs[:, width : width + lanes] - counts[:, None] * FINE_BIAS)
        blocks.append(sums)
    coarse, fine = np.hstack([sums.coarse for sums in blocks]), np.hstack([sums.fine for sums in blocks])
    return {name: ExactSums(coarse[periods], fine[periods]) for name, periods in kernel.places.items()}


def weighted_sums(
    formulas: Formulas, rows: Rows, scenarios: Indices, weights: Weights, pause: Pause = lambda: None
) -> dict[str, Floats]:
    # These sums are of floats, so their order over scenarios must not depend on how many rows there are.
    kernel = _Kernel(formulas, rows, weighted_measures(weights), codegen.WEIGHTED, few_scenarios=False)
    found = np.zeros((rows.count, len(kernel.places)))
    for block, market in kernel.blocks(scenarios):
        by_period = _aligned((kernel.periods, kernel.lanes), np.float64)
        for name, weight in weights.items():
            place = by_period[kernel.places[name]][: len(weight)]
            lanes = weight[:, block] if kernel.lanes > 1 else weight.sum(axis=1, keepdims=True)
            place[:, : len(block)] = lanes[: len(place)]
        found += kernel.sums_by_row(market, len(block), by_period, len(kernel.places), pause)
    if not (finite := np.isfinite(found).all(axis=1)).all():
        raise explain_failure(formulas, rows, int(np.argmin(finite)), scenarios)
    return {name: found[:, column] for column, name in enumerate(kernel.places) if name in weights}


def sums_by_policy_year(formulas: Formulas, rows: Rows, measure: str) -> Floats:
    kernel = _Kernel(formulas, rows, [measure], codegen.BY_POLICY_YEAR)
    [(_, market)] = kernel.blocks(np.arange(1))
    return kernel.sums_by_row(market, 1, np.zeros((1, 1)), policy_years(rows), lambda: None).T


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    kernel = _Kernel(formulas, row, formulas.traced, codegen.TRACED)
    by_period = np.full((kernel.periods, 1), np.nan)
    [(_, market)] = kernel.blocks(np.array([scenario]))
    kernel.run(slice(0, 1), market, 1, by_period, np.zeros(0, np.int64))
    return {name: by_period[periods, 0] for name, periods in kernel.places.items()}


class _Kernel:
    """A compiled kernel, with the rows arranged for it. `positions` holds each arranged row's origin."""

    def __init__(
        self, formulas: Formulas, rows: Rows, measures: Sequence[str], sink: Sink, few_scenarios: bool = False
    ) -> None:
        written = partial(_written, pickle.dumps(formulas), rows.shared, tuple(measures), sink)
        self.arrangement, source = written(None)
        layout, self._months, self._count = self.arrangement.layout, rows.months, rows.count
        rows.check_bounds(self.arrangement.formulas, layout)
        self.positions = np.arange(rows.count)
        if (few_scenarios or not layout.reads_scenarios) and (bundles := bundled(rows, layout)):
            self.arrangement, source = written(bundles[2])
            if self.arrangement.by_policy:
                rows, self.positions, _ = bundles
        self._run = compiled(source, sink, rows.use_cache)
        self._rows, self._packed, self.lanes = rows, rows.packed(layout), self.arrangement.lanes
        self._scratch = _aligned((len(self.arrangement.vector_balances) * self.lanes,), np.float64)

        lengths = dict.fromkeys(measures, self._months)
        if sink.for_reserves:
            lengths = periods_of(formulas, measures, self._months)
        self.places: dict[str, slice] = {}
        """The periods of all the totals lie end to end in one array. This says where each total's are."""
        start = 0
        for name, length in lengths.items():
            self.places[name] = slice(start, start := start + length)
            start += name in formulas.opening.measures  # The cash values of future issues go here, unread.
        self.periods = start
        self._starts = np.array([place.start for place in self.places.values()])

    def blocks(self, scenarios: Indices) -> Iterator[tuple[Indices, Floats]]:
        """Yield the positions of the scenarios that are projected together, and their series side by side."""
        for first in range(0, len(scenarios) if self.arrangement.layout.reads_scenarios else 1, self.lanes):
            block = np.arange(first, min(first + self.lanes, len(scenarios)))
            # Spare lanes repeat a scenario, so that they fail only if it does.
            filled = scenarios[block].take(np.arange(self.lanes), mode="clip")
            market = _aligned((len(self._rows.series), self._months + 1, self.lanes), np.float64)
            for position, series in enumerate(self._rows.series):
                market[position, : len(series)] = series[: self._months + 1, filled]
            yield block, market

    def slices(self, lanes: int, pause: Pause) -> Iterator[slice]:
        """Yield the slices of `positions` for one call each, in whole vectors, and pause before each."""
        at_once = 64 * max(1, min(AMOUNTS_AT_ONCE, CELLS_AT_ONCE // (self._months * lanes)) // 64)
        for first in range(0, len(self.positions), at_once):
            pause()
            yield slice(first, first + at_once)

    def run(
        self, some: slice, market: Floats, lanes: int, by_period: NDArray[Any], tally: NDArray[Any]
    ) -> int | None:
        """Project some rows into the sink's two arrays. Return the first that it flagged, if there is one."""
        units = self.positions[some].reshape(-1, self.arrangement.rows)
        flags = np.zeros((len(units), self.arrangement.width), np.uint16)
        given = some.start, len(units), *self._packed, market
        self._run(*given, lanes, self._scratch, self._starts, by_period, tally, flags)
        failed = flags >= FLAGGED
        return int(np.broadcast_to(units, failed.shape)[failed].min()) if failed.any() else None

    def sums_by_row(self, market: Floats, lanes: int, by_period: Floats, sums: int, pause: Pause) -> Floats:
        """Project all the rows into a sink that keeps this many sums for each, and return those by row."""
        arrangement = self.arrangement
        found = np.zeros((self._count + 1, sums))  # The last row receives the spare lanes.
        for some in self.slices(lanes, pause):
            units = self.positions[some].reshape(-1, arrangement.rows)
            tally = np.zeros((len(units), sums, arrangement.width))
            self.run(some, market, lanes, by_period, tally)
            by_row = tally if arrangement.by_policy else tally.sum(axis=2, keepdims=True)
            found[units] = by_row.swapaxes(1, 2)
        return found[:-1]


@lru_cache(maxsize=64)
def _written(
    pickled: bytes,
    shared: tuple[float | None, ...],
    measures: tuple[str, ...],
    sink: Sink,
    differing: frozenset[str] | None,
) -> tuple[Arrangement, str]:
    """Return an arrangement and its kernel's source, which would otherwise be written for each chunk.

    The formulas are pickled so that they can be a key. Given the inputs that differ in a bundle, policies go
    in the lanes if they can.
    """
    formulas = without_idle_adjustments(pickle.loads(pickled), shared)
    if differing is None or not shares_its_fits(arrangement := Arrangement.of_policies(formulas, differing)):
        arrangement = Arrangement.of_scenarios(formulas)
        if not sink.for_reserves:
            arrangement = Arrangement(formulas, arrangement.layout)
    return arrangement, write_kernel(arrangement, measures, sink)


def _aligned(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Return zeros that start on a cache line, so that no load of a register spans two lines."""
    spare: NDArray[Any] = np.zeros(math.prod(shape) + 8, dtype)
    return spare[-spare.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)
