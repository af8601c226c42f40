"""A second, short pass over the in-force, for deterministic cash flows and net premium reserves."""

import asyncio
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from seriatim.errors import InputError
from seriatim.execution.task import begin_phase
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.net_premium_rules import given_reserves
from seriatim.inputs.scenarios import Scenarios
from seriatim.valuation.by_policy import Weights, weighed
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
from seriatim_kernels.formulas.measures import CASH_VALUE, CEDED, OUTGO

BENEFITS = tuple(measure for measure in OUTGO if measure not in ("expenses", "commissions"))


MEASURES = ("net_cashflow", *BENEFITS)
MOST_PROBLEMS, _PROBLEMS = 20, "problems"


@dataclass(frozen=True)
class FilingJob(ChunkJob):
    """Its projection is on the deterministic scenarios."""

    projected: Sequence[str]
    ceded: Sequence[str]
    filed: Sequence[str] = ()
    """The segments that have a minimum reserve."""

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        totals = self._totals(cells)
        gross = self._totals(unceded(self._of(self.ceded, cells)))
        totals |= {(segment, GROSS + measure): sums for (segment, measure), sums in gross.items()}
        problems = self._below_cash_value(self._of(self.filed, cells))
        begin_phase("checkpoint")
        return to_parquet(totals, {_PROBLEMS: json.dumps(problems)})

    def _totals(self, cells: pl.DataFrame) -> Totals:
        projected = self._of(self.projected, cells)
        totals = timed(self.projection).totals(projected, MEASURES, between_slices)
        kept = {key: sums for key, sums in totals.items() if key[1] not in CEDED.values()}
        reserves = net_premium_reserves(self.projection, cells, self.filed)
        return kept | exact_totals(reserves, (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM))

    def _below_cash_value(self, cells: pl.DataFrame) -> list[str]:
        """Return a problem for each of the first few rows that give a reserve below their cash value."""
        given, count = np.full((2, len(cells)), np.nan)
        for policies in policies_by_product(cells, self.projection.basis, self.projection.rates):
            given[policies.positions] = given_reserves(policies)
            count[policies.positions] = policies.numbers["policy_count"]
        if not (rows := ~np.isnan(given) & (count > 0)).any():
            return []
        today = dict.fromkeys(self.filed, Weights(np.zeros(1, np.intp), {CASH_VALUE: np.ones((1, 1))}))
        found = weighed(
            timed(self.projection), unceded(cells.filter(rows)), {CASH_VALUE: today}, between_slices
        )
        found = found.select("policy_id", pl.col(CASH_VALUE) / count[rows], given=given[rows])
        short = found.filter(pl.col("given") < pl.col(CASH_VALUE) - 0.01).head(MOST_PROBLEMS)
        return [
            f"policy {policy}: {NET_PREMIUM_RESERVE} is {reserve:,.2f}, but cannot be below its cash "
            f"value of {cash_value:,.2f} (VM-20 section 3.D)"
            for policy, cash_value, reserve in short.iter_rows()
        ]

    def _of(self, segments: Sequence[str], cells: pl.DataFrame) -> pl.DataFrame:
        return cells.filter(with_membership(cells, self.projection.basis)["_segment"].is_in(segments))


async def total_for_filing(record: Record, extracts: Sequence[Extract], options: ClusterOptions) -> Totals:
    scenarios, manifest = record.deterministic_scenarios, record.manifest
    projected = [name for name, each in manifest.segments.items() if scenarios and each.standard == "vm20"]
    basis, rates = record.projection.basis, record.projection.rates
    # Without deterministic scenarios only cash values are projected, which any one scenario gives.
    first = {name: series[:, :1] for name, series in record.scenarios.series.items()}
    scenarios = scenarios or Scenarios(np.ones(1, np.int64), first)
    projection = Projection.of(basis, rates, scenarios, record.projection.use_cache)
    filed = [name for name, each in manifest.segments.items() if each.reserving_category]
    job = FilingJob(projection, extracts, projected, ceded_segments(record.totals), filed)

    months = sum(manifest.segments[name].months for name in projected)
    result_bytes = 4096 + 2 * 16 * projection.scenarios * (len(MEASURES) + 1) * months
    footprint = Footprint(PROCESS_BYTES, manifest.execution["chunk_bytes"] + 5 * result_bytes, result_bytes)
    totals: Totals = {}
    problems: dict[int, list[str]] = {}

    def read(chunk: Chunk, content: bytes) -> Totals:
        problems[chunk.index] = json.loads(pl.read_parquet_metadata(io.BytesIO(content))[_PROBLEMS])
        return from_parquet(content)

    async def add(_: Chunk, more: Totals | None) -> None:
        await asyncio.to_thread(add_into, totals, more or {})

    async with dispatcher(options) as cluster:
        await cluster.run(
            job,
            manifest.chunks,
            footprint,
            read,
            add,
            event="chunk filed",
        )
    if found := [problem for index in sorted(problems) for problem in problems[index]]:
        raise InputError(*found[:MOST_PROBLEMS])
    return totals
