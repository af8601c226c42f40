"""A second, short pass over the in-force, for deterministic cash flows and net premium reserves."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from seriatim.execution.task import begin_phase
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.scenarios import Scenarios
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.dispatch import dispatcher
from seriatim.valuation.filing.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim.valuation.filing.reinsurance import GROSS, ceded_segments, unceded
from seriatim.valuation.job import ChunkJob, between_slices, timed
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.projection import Projection
from seriatim.valuation.record import Record
from seriatim.valuation.sizing import PROCESS_BYTES, Footprint
from seriatim.valuation.totals import Totals, add_into, exact_totals, from_parquet, to_parquet
from seriatim_kernels.formulas.measures import CEDED, OUTGO

BENEFITS = tuple(measure for measure in OUTGO if measure not in ("expenses", "commissions"))


MEASURES = ("net_cashflow", *BENEFITS)


@dataclass(frozen=True)
class FilingJob(ChunkJob):
    """Its projection is on the deterministic scenarios."""

    projected: Sequence[str]
    ceded: Sequence[str]

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        totals = self._totals(cells)
        gross = self._totals(unceded(self._of(self.ceded, cells)))
        totals |= {(segment, GROSS + measure): sums for (segment, measure), sums in gross.items()}
        begin_phase("checkpoint")
        return to_parquet(totals, {})

    def _totals(self, cells: pl.DataFrame) -> Totals:
        projected = self._of(self.projected, cells)
        totals = timed(self.projection).totals(projected, MEASURES, between_slices)
        kept = {key: sums for key, sums in totals.items() if key[1] not in CEDED.values()}
        reserves = net_premium_reserves(self.projection, cells)
        return kept | exact_totals(reserves, (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM))

    def _of(self, segments: Sequence[str], cells: pl.DataFrame) -> pl.DataFrame:
        return cells.filter(with_membership(cells, self.projection.basis)["_segment"].is_in(segments))


async def total_for_filing(record: Record, extracts: Sequence[Extract], options: ClusterOptions) -> Totals:
    scenarios, manifest = record.deterministic_scenarios, record.manifest
    projected = [name for name, each in manifest.segments.items() if scenarios and each.standard == "vm20"]
    basis, rates = record.projection.basis, record.projection.rates
    projection = Projection.of(basis, rates, scenarios or Scenarios(np.ones(1, np.int64), {}))
    job = FilingJob(projection, extracts, projected, ceded_segments(record.totals))

    months = sum(manifest.segments[name].months for name in projected)
    result_bytes = 4096 + 2 * 16 * projection.scenarios * (len(MEASURES) + 1) * months
    footprint = Footprint(PROCESS_BYTES, manifest.execution["chunk_bytes"] + 5 * result_bytes, result_bytes)
    totals: Totals = {}

    async def add(_: Chunk, more: Totals | None) -> None:
        await asyncio.to_thread(add_into, totals, more or {})

    async with dispatcher(options) as cluster:
        await cluster.run(
            job,
            manifest.chunks,
            footprint,
            lambda _, content: from_parquet(content),
            add,
            event="chunk filed",
        )
    return totals
