"""Find a run's headline figures again under other conditions, by the same steps as a valuation takes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import polars as pl

from seriatim.analysis.staging import plan_staged, stats_of
from seriatim.inputs.scenarios import Scenarios
from seriatim.projection.chunks import Chunk, ResourceEstimate, RowSource
from seriatim.projection.model import Model
from seriatim.projection.passes import ModelTotals, Pass, Result, sum_pass
from seriatim.projection.totals import NET, PRESCRIBED, TotalsByBasis, add_bases_into
from seriatim.runs.run import Run
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Figures, SegmentFigures
from seriatim.standards.filing import net_figures, total_for_filing
from seriatim.standards.reserves import Reserves, Segments, reserve_segments


@dataclass(frozen=True)
class Conditions:
    """Conditions are all that a reserve depends on but the rows. With totals, they are a `ProjectedBlock`."""

    model: Model
    segments: Segments
    scenarios: Scenarios
    deterministic_scenarios: Scenarios | None = None
    totals_by_basis: TotalsByBasis = field(default_factory=dict)
    filed_totals: TotalsByBasis = field(default_factory=dict)
    chunks: Sequence[Chunk] = ()

    @classmethod
    def of(cls, run: Run) -> Self:
        record = run.record
        given = record.model, record.segments, record.scenarios, record.deterministic_scenarios
        return cls(*given, record.totals_by_basis, record.filed_totals, run.manifest.chunks)

    @property
    def is_statutory(self) -> bool:
        return any(segment.statutory for segment in self.segments.values())


class Revaluation(NamedTuple):
    """The segments' stochastic reserves and figures, net of reinsurance, and the totals behind them."""

    reserves: Reserves
    figures: Figures
    conditions: Conditions


async def revalue(
    executor: Executor,
    conditions: Conditions,
    sources: Sequence[RowSource] = (),
    *,
    stale: Collection[str] = (),
    refiled: Collection[str] = (),
    chunks: Sequence[Chunk] | None = None,
) -> Revaluation:
    """Project the segments whose totals are not known, and return every segment's reserve and figures.

    Only what the headline needs is found: nothing gross, and no filed figure unless the run is statutory.

    Args:
        sources: The rows, which are a run's extracts, perhaps with a change, or staged rows.
        stale: The segments whose rows or model have changed, which take every pass again.
        refiled: Further segments that take the filing passes, as all must if any scenario has changed.
        chunks: The run's own chunks, if the sources are its extracts. Staged rows are planned here.
    """
    found = await with_totals(executor, conditions, sources, stale=stale, refiled=refiled, chunks=chunks)
    return await to_daemon_thread(_reserved, found)


async def with_totals(
    executor: Executor,
    conditions: Conditions,
    sources: Sequence[RowSource],
    *,
    stale: Collection[str] = (),
    refiled: Collection[str] = (),
    chunks: Sequence[Chunk] | None = None,
) -> Conditions:
    """Return the conditions with the totals that `revalue` needs. The arguments are the same as its own."""
    refiled = {*stale, *refiled} if conditions.is_statutory else ()
    model, segments = conditions.model, conditions.segments
    totals, filed = _without(stale, conditions.totals_by_basis), _without(refiled, conditions.filed_totals)
    if sources and (stale or refiled):
        if not conditions.is_statutory:
            model = replace(model, basis=replace(model.basis, prescribed_segments=()))
        measures = model.measures(detail=False)
        function = partial(_totals_in, ModelTotals(model, measures), list(stale))
        job = Pass("revalue", function, sources, ResourceEstimate.of(model, segments, len(measures)))
        if chunks is None:
            stats = await to_daemon_thread(stats_of, model, sources)
            chunks = await plan_staged(executor, job, model, stats)
        if stale:
            add_bases_into(totals, _without((), await sum_pass(executor, job, chunks)))
        if own := {name: each for name, each in segments.items() if name in refiled}:
            block = replace(conditions, segments=own, totals_by_basis=totals, chunks=chunks)
            add_bases_into(filed, await total_for_filing(executor, block, sources))
    return replace(conditions, totals_by_basis=totals, filed_totals=_without((), filed))


def are_statutory(*runs: Run) -> bool:
    return all(run.statutory_reserve is not None for run in runs)


def headline_figures(run: Run, statutory: bool = True) -> Figures:
    """Return figures whose headline is a run's statutory reserve, if it is there and wanted."""
    return run.filed if statutory and are_statutory(run) else _stochastic_figures(run.segments)


def headline_name(*runs: Run) -> str:
    """Return the name of the headline that all these runs have."""
    return "statutory reserve" if are_statutory(*runs) else runs[0].figure_name


def _reserved(conditions: Conditions) -> Revaluation:
    reserves = reserve_segments(conditions.segments, conditions.totals_by_basis[NET], conditions.scenarios)
    figures = net_figures(conditions, reserves) if conditions.is_statutory else _stochastic_figures(reserves)
    return Revaluation(reserves, figures, conditions)


def _stochastic_figures(reserves: Reserves) -> Figures:
    return Figures({name: SegmentFigures(each.stochastic_reserve) for name, each in reserves.items()})


def _totals_in(function: ModelTotals, segments: Collection[str], rows: pl.DataFrame) -> Result:
    return function(function.model.in_segments(rows, segments))


def _without(segments: Collection[str], totals: TotalsByBasis) -> TotalsByBasis:
    """Return the totals that are net of reinsurance, other than those of these segments."""
    return {
        basis: {key: sums for key, sums in totals.get(basis, {}).items() if key[0] not in segments}
        for basis in (NET, PRESCRIBED)
    }
