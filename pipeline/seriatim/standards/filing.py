"""From a run's exact totals to the figures of its filing."""

import asyncio
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.execution.task import begin_phase
from seriatim.inputs.deterministic import BASELINE_SCENARIO, SIXTEEN, VALUATION_SCENARIO
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.policies import policies_by_product, with_membership
from seriatim.inputs.net_premium_rules import given_reserves
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import PROCESS_BYTES, Chunk, Footprint
from seriatim.projection.model import Model
from seriatim.projection.passes import (
    ChunkJob,
    ClusterOptions,
    Weights,
    between_slices,
    dispatcher,
    timed,
    weighed,
)
from seriatim.projection.totals import Totals, add_into, exact_totals, from_parquet, to_parquet
from seriatim.runs.record import Record
from seriatim.standards.figures import Figures, SegmentFigures, with_minimum_reserves
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim.standards.reinsurance import (
    GROSS,
    ceded_segments,
    gross_part,
    gross_segments,
    gross_totals,
    not_given_gross,
    unceded,
)
from seriatim.standards.reserves import (
    SegmentReserve,
    account_of,
    floats_of,
    liabilities_of,
    reserve_segments,
)
from seriatim_kernels.ir.measures import CASH_VALUE, CEDED, OUTGO
from seriatim_kernels.reserves.scenario_reserves import deterministic_reserves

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
    projection = Model.of(basis, rates, scenarios, record.projection.use_cache)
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


_MINIMUM = ("due_and_deferred_premium", "reserving_category", "excluded", "minimum_reserve")

_DEPENDING_ON = {
    "net_premium_reserve": ("net_premium_reserve", *_MINIMUM),
    "due_and_deferred_premium": _MINIMUM,
    "additional_standard_projection_amount": ("aggregate_reserve",),
}


def net_and_gross(
    segments: Mapping[str, SegmentBasis], reserves: Mapping[str, SegmentReserve], record: Record
) -> tuple[Figures, Figures | None]:
    """There are gross figures only if something is ceded."""
    totals, scenarios = record.filed_totals, record.deterministic_scenarios
    net = {name: _figures(name, segments[name], reserves[name], totals, scenarios) for name in segments}
    filed = Figures(with_minimum_reserves(net, segments))
    if not (ceded := ceded_segments(record.totals)):
        return filed, None

    before = gross_segments({name: segments[name] for name in ceded})
    reserves = reserve_segments(before, gross_totals(record.totals), record.scenarios)
    gross = net | {
        name: _figures(name, before[name], reserves[name], gross_part(totals), scenarios) for name in ceded
    }
    gross = with_minimum_reserves(gross, {**segments, **before})
    # A total that lacks one segment's part is no total, so every segment goes without.
    for key in not_given_gross(segments[name] for name in ceded):
        unknown: dict[str, Any] = dict.fromkeys(_DEPENDING_ON[key])
        gross = {name: replace(figures, **unknown) for name, figures in gross.items()}
    return filed, Figures(gross)


def _figures(
    name: str, segment: SegmentBasis, reserve: SegmentReserve, totals: Totals, scenarios: Scenarios | None
) -> SegmentFigures:
    def amount(given: float | None, measure: str) -> float | None:
        if given is None and ((name, measure) in totals or segment.reserving_category):
            return float(floats_of(totals, name, measure, 1)[0, 0])
        return given

    additional = segment.additional_standard_projection_amount
    figures = SegmentFigures(
        reserve.stochastic_reserve,
        net_premium_reserve=amount(segment.net_premium_reserve, NET_PREMIUM_RESERVE),
        due_and_deferred_premium=amount(segment.due_and_deferred_premium, DEFERRED_PREMIUM),
        aggregate_reserve=None if additional is None else reserve.stochastic_reserve + additional,
    )
    if segment.standard != "vm20" or scenarios is None:
        return figures

    benefits = np.zeros((segment.months, len(scenarios.ids)))
    for measure in BENEFITS:
        benefits += floats_of(totals, name, measure, segment.months)
    liabilities, account = liabilities_of(name, segment, totals), account_of(segment, scenarios)
    needed, benefit_values = deterministic_reserves(liabilities, benefits, account, segment.pimr)
    if not np.isfinite(needed).all():
        raise RunError(
            f"Segment {name} has a deterministic reserve that is not a number; look at its yields."
        )
    by_scenario = dict(zip(scenarios.ids.tolist(), needed.tolist(), strict=True))
    figures = replace(figures, deterministic_reserve=by_scenario[VALUATION_SCENARIO])
    if list(by_scenario) != SIXTEEN:
        return figures

    worst_other = max(amount for number, amount in by_scenario.items() if number != BASELINE_SCENARIO)
    value = float(benefit_values[SIXTEEN.index(BASELINE_SCENARIO)])
    return replace(
        figures,
        adjusted_reserves={str(number): amount for number, amount in by_scenario.items()},
        present_value_of_benefits=value,
        exclusion_ratio=(worst_other - by_scenario[BASELINE_SCENARIO]) / value if value > 0 else None,
    )
