"""Running a product over rows and scenarios: for totals by month, for a figure by row, or for a trace."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.engine import sinks
from seriatim_kernels.engine.interpreter import first_failure
from seriatim_kernels.engine.kernel import Kernel, NotFiniteError, Pause, aligned
from seriatim_kernels.engine.rows import Floats, Rows
from seriatim_kernels.engine.summing import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.engine.vectors import WIDTH
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

FEW_SCENARIOS = WIDTH // 2
"""Up to this many, more lanes are put to use by policies than by scenarios."""


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    """Totals over the rows, by period and scenario: the monthly `measures`, and what reserves need."""
    kernel = Kernel(formulas, rows, measures, sinks.TOTALS, few_scenarios=scenarios <= FEW_SCENARIOS)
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
    kernel = Kernel(formulas, rows, measures, sinks.WEIGHTED, few_scenarios=False)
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
    kernel = Kernel(formulas, row, names, sinks.TRACED)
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
