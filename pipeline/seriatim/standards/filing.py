"""The figures of a filing: the pass that finds their totals, and what follows from those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.inputs.deterministic import BASELINE_SCENARIO, SIXTEEN, VALUATION_SCENARIO
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.net_premium_rules import given_reserves
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import Chunk, ResourceEstimate, RowSource
from seriatim.projection.model import CASH_VALUE_TODAY, Model
from seriatim.projection.passes import Pass, Result, run_pass
from seriatim.projection.totals import (
    GROSS,
    NET,
    Totals,
    TotalsByBasis,
    add_bases_into,
    floats_of,
    sum_policies,
)
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Figures, SegmentFigures, with_minimum_reserves
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim.standards.reinsurance import (
    ceded_segments,
    gross_segments,
    gross_totals,
    not_given_gross,
    without_reinsurance,
)
from seriatim.standards.reserves import SegmentReserve, account_of, liabilities_of, reserve_segments
from seriatim_kernels.ir.measures import CASH_VALUE, OUTGO
from seriatim_kernels.reserves.scenario_reserves import deterministic_reserves

BENEFITS = tuple(measure for measure in OUTGO if measure not in ("expenses", "commissions"))
MEASURES = ("net_cashflow", *BENEFITS)
MOST_PROBLEMS = 20


class ProjectedBlock(Protocol):
    """What the standards need to know of a run whose stochastic projection is done."""

    @property
    def model(self) -> Model: ...
    @property
    def segments(self) -> Mapping[str, SegmentBasis]: ...
    @property
    def chunks(self) -> Sequence[Chunk]: ...
    @property
    def scenarios(self) -> Scenarios: ...
    @property
    def deterministic_scenarios(self) -> Scenarios | None: ...
    @property
    def totals_by_basis(self) -> TotalsByBasis: ...
    @property
    def filed_totals(self) -> TotalsByBasis: ...


async def total_for_filing(
    executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
) -> TotalsByBasis:
    """Return the cash flows on the deterministic scenarios and the net premium reserves, net and gross."""
    model, scenarios = block.model, block.deterministic_scenarios
    projected = {name: each for name, each in block.segments.items() if scenarios and each.standard == "vm20"}
    # Without deterministic scenarios only cash values are projected, which any one scenario gives.
    first = Scenarios(np.ones(1, np.int64), {name: series[:, :1] for name, series in model.series.items()})
    model = Model.of(model.basis, model.rates, scenarios or first, model.use_cache)
    filed = [name for name, each in block.segments.items() if each.reserving_category]
    function = _FilingTotals(model, list(projected), ceded_segments(block.totals_by_basis), filed)
    job = Pass("file", function, sources, ResourceEstimate.of(model, projected, 2 * len(MEASURES)))

    totals: TotalsByBasis = {}
    problems: list[str] = []
    async with run_pass(executor, job, block.chunks) as results:
        async for result in results:
            add_bases_into(totals, result.totals())
            problems += [
                f"policy {policy}: {NET_PREMIUM_RESERVE} is {reserve:,.2f}, but cannot be below its cash "
                f"value of {cash_value:,.2f} (VM-20 section 3.D)"
                for policy, cash_value, reserve in result.policies()
                .head(MOST_PROBLEMS - len(problems))
                .rows()
            ]
    if problems:
        raise InputError(*problems)
    return totals


@dataclass(frozen=True)
class _FilingTotals:
    """The function of the filing's pass. Its model is on the deterministic scenarios."""

    model: Model
    projected: Sequence[str]
    ceded: Sequence[str]
    filed: Sequence[str]
    """The segments that have a minimum reserve."""

    def __call__(self, frame: pl.DataFrame) -> Result:
        bases = {NET: frame, GROSS: without_reinsurance(self.model.in_segments(frame, self.ceded))}
        totals = {basis: self._totals(rows) for basis, rows in bases.items()}
        return Result(totals, self._below_cash_value(self.model.in_segments(frame, self.filed)))

    def _totals(self, frame: pl.DataFrame) -> Totals:
        cash_flows = self.model.totals(self.model.in_segments(frame, self.projected), MEASURES)[NET]
        reserves = net_premium_reserves(self.model, frame, self.filed)
        return cash_flows | sum_policies(reserves, (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM))

    def _below_cash_value(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the first few rows that give a net premium reserve below their cash value."""
        given, count = np.full((2, len(frame)), np.nan)
        for policies in policies_by_product(frame, self.model.basis, self.model.rates):
            given[policies.positions] = given_reserves(policies)
            count[policies.positions] = policies.numbers["policy_count"]
        if not (rows := ~np.isnan(given) & (count > 0)).any():
            return pl.DataFrame()
        figures = {CASH_VALUE: dict.fromkeys(self.filed, CASH_VALUE_TODAY)}
        found = self.model.policy_figures(without_reinsurance(frame.filter(rows)), figures)
        found = found.select("policy_id", pl.col(CASH_VALUE) / count[rows], given=given[rows])
        return found.filter(pl.col("given") < pl.col(CASH_VALUE) - 0.01).head(MOST_PROBLEMS)


_MINIMUM = ("due_and_deferred_premium", "reserving_category", "excluded", "minimum_reserve")

_DEPENDING_ON = {
    "net_premium_reserve": ("net_premium_reserve", *_MINIMUM),
    "due_and_deferred_premium": _MINIMUM,
    "additional_standard_projection_amount": ("aggregate_reserve",),
}


def net_and_gross(
    segments: Mapping[str, SegmentBasis], reserves: Mapping[str, SegmentReserve], block: ProjectedBlock
) -> tuple[Figures, Figures | None]:
    """Return the figures net of reinsurance and, if anything is ceded, the gross ones."""
    totals, scenarios = block.filed_totals, block.deterministic_scenarios
    net = {name: _figures(name, segments[name], reserves[name], totals[NET], scenarios) for name in segments}
    filed = Figures(with_minimum_reserves(net, segments))
    if not (ceded := ceded_segments(block.totals_by_basis)):
        return filed, None

    before = gross_segments({name: segments[name] for name in ceded})
    reserves = reserve_segments(before, gross_totals(block.totals_by_basis), block.scenarios)
    gross = net | {
        name: _figures(name, before[name], reserves[name], totals.get(GROSS, {}), scenarios) for name in ceded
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
