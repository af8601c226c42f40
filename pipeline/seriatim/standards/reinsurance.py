"""The gross basis: the same block as if nothing had been ceded (VM-20 section 8.D, VM-21 section 5)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, Result, sum_pass
from seriatim.projection.totals import CEDED, GROSS, NET, Totals, TotalsByBasis, add_into
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import ProjectedBlock
from seriatim.standards.reserves import Segments
from seriatim_kernels.ir.treaties import treaties_of

GIVEN_AMOUNTS = [each.name.removeprefix("gross_") for each in fields(SegmentBasis) if "gross_" in each.name]
"""A segment gives these amounts net of reinsurance, and may give each gross as well."""


def ceded_segments(segments: Segments, totals: TotalsByBasis) -> list[str]:
    """Return those of the segments that cede. A run of format 1 shows them only by its totals."""
    with_totals = {name for name, _ in totals.get(CEDED, ())}
    return sorted(name for name, segment in segments.items() if segment.cedes or name in with_totals)


def rows_on(basis: str, model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return rows of the in-force as they are valued on the net or the gross basis."""
    shares = {key: 0.0 for each in model.basis.products for key in treaties_of(each.inputs).values()}
    return frame.with_columns(**shares) if basis == GROSS else frame  # A column overrides the plan.


async def total_net_and_gross(
    executor: Executor,
    block: ProjectedBlock,
    sources: Sequence[RowSource],
    segments: Collection[str],
    function: Callable[[pl.DataFrame], Totals],
    estimate: ResourceEstimate | None = None,
) -> TotalsByBasis:
    """Run a pass that totals these segments' rows, net of reinsurance and, where they cede, gross."""
    if not segments:
        return {}
    ceding = ceded_segments(block.segments, block.totals_by_basis)
    bases = {NET: list(segments), GROSS: [name for name in ceding if name in segments]}
    on_bases = partial(_on_bases, replace(block.model, series={}), bases, function)
    job = Pass("file", on_bases, sources, estimate or ResourceEstimate.of(block.model, {}))
    return {NET: {}} | await sum_pass(executor, job, block.chunks)


def _on_bases(
    model: Model,
    bases: Mapping[str, Collection[str]],
    function: Callable[[pl.DataFrame], Totals],
    frame: pl.DataFrame,
) -> Result:
    own = {basis: model.in_segments(frame, segments) for basis, segments in bases.items()}
    return Result({basis: function(rows_on(basis, model, rows)) for basis, rows in own.items() if len(rows)})


def totals_on(basis: str, totals: TotalsByBasis) -> Totals:
    """Return the net totals or, on the gross basis, those with the ceded part added back."""
    if basis != GROSS:
        return totals[NET]
    add_into(gross := dict(totals[NET]), totals.get(CEDED, {}))
    return gross


def gross_segments(segments: Segments, totals: TotalsByBasis) -> dict[str, SegmentBasis]:
    """Return the gross settings of the segments that cede, and of any that are netted with them.

    Their starting assets are solved for, since given assets back only what is retained.
    """
    gross = {}
    for name in ceded_segments(segments, totals):
        amounts = {key: getattr(segments[name], f"gross_{key}") for key in GIVEN_AMOUNTS}
        gross[name] = replace(segments[name], starting_assets=None, **amounts)
    groups = {segment.netting_group for segment in gross.values()} - {None}
    peers = {name: each for name, each in segments.items() if each.netting_group in groups}
    return {name: replace(each, starting_assets=None) for name, each in peers.items()} | gross
