"""VM-22, for annuities that are not variable: the aggregate reserve, its two tests, and its allocation.

This module holds sections 3.A (aggregate reserve), 7.C (exclusion ratio), 7.E (single scenario test and
reserve) and 13 (allocation). Scenario reserves are floored and discounted as VM-21's are (4.B.1 to 4.B.3).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from seriatim.inputs.deterministic import BASELINE_SCENARIO, SIXTEEN, VALUATION_SCENARIO
from seriatim.inputs.inforce.policies import Policies, policies_by_product
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.statutory_rules import is_payout
from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import CASH_VALUE_TODAY, Model, PolicyFigures, Weights
from seriatim.projection.totals import NET, Totals, TotalsByBasis, floats_of
from seriatim.runtime.executor import Executor
from seriatim.standards.assets import general_account, strategies
from seriatim.standards.figures import EXCLUSION_LIMIT, Method, ProjectedBlock, SegmentFigures, Weigher
from seriatim.standards.formula import Formula
from seriatim.standards.month_in_progress import with_month_in_progress
from seriatim.standards.reinsurance import total_net_and_gross, totals_on
from seriatim.standards.reserves import Reserves, Segments, liabilities_of, reserve_segments, reserves_of
from seriatim.standards.vm21 import VM21
from seriatim_kernels.assets.accounts import Floats, discount_factors
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.measures import CASH_VALUE, FOR_RESERVES, NET_CASHFLOW, YEAR_END_ACCOUNT, benefits_of
from seriatim_kernels.ir.rows import Lookup, Rows
from seriatim_kernels.reserves.scenario_reserves import ScenarioReserves

SHIFTS = {"more_improvement": 1, "less_improvement": -1}
"""The ratio test adds the segment's `improvement_shift` to future improvement, and takes it away."""
PRESENT_VALUE = "present_value"


class VM22(Method):
    async def project(
        self, executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
    ) -> TotalsByBasis:
        """Total the cash flows on the deterministic scenarios, for the segments that take a test."""
        tested = {name: segment for name, segment in block.segments.items() if segment.takes_vm22_test}
        if not (tested and (scenarios := block.deterministic_scenarios)):
            return {}
        model = ShiftedModel.of(block.model.basis, block.model.rates, scenarios, block.model.use_cache)
        estimate = ResourceEstimate.of(model, tested, 2 * (4 + len(benefits_of(model.basis.products))))
        function = partial(_project_rows, model, tested)
        return await total_net_and_gross(executor, block, sources, tested, function, estimate)

    def add_segment_figures(
        self, name: str, segment: SegmentBasis, figures: SegmentFigures, totals: Totals, block: ProjectedBlock
    ) -> SegmentFigures:
        """Add the formula reserve, or else the deterministic, if its test is passed, or the stochastic."""
        if not segment.annuity_category:
            return figures
        scenarios = block.deterministic_scenarios
        if scenarios and "ratio_test" in (segment.stochastic_exclusion, segment.single_scenario):
            figures = _with_ratios(name, segment, figures, totals, scenarios, block.model)
        if segment.stochastic_exclusion and figures.passes(figures.exclusion_ratio):
            figures = replace(figures, excluded=["stochastic", "deterministic"])
            return Formula().add_segment_figures(name, segment, figures, totals, block)
        if scenarios and segment.single_scenario:
            alone = reserve_on(VALUATION_SCENARIO, name, segment, with_month_in_progress(totals), scenarios)
            reserve = alone.by_scenario.item()
            figures = replace(figures, deterministic_reserve=reserve, deterministic_strategy=alone.strategy)
            if segment.single_scenario == "documented" or figures.passes(figures.single_scenario_ratio):
                return replace(figures, excluded=["stochastic"], aggregate_reserve=reserve)
        return replace(figures, aggregate_reserve=figures.filed_stochastic_reserve)

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Allocate a stochastic reserve that is not filed as VM-21 does."""
        return VM21().base_and_weight(segment)

    def weighers(
        self, segments: Segments, figures: Mapping[str, SegmentFigures], basis: str, block: ProjectedBlock
    ) -> dict[str, Weigher]:
        """Allocate an aggregate reserve by each contract's present value on one scenario (section 13.B)."""
        found = Formula().weighers(segments, figures, basis, block)
        filed = {name: each for name, each in segments.items() if figures[name].aggregate_reserve is not None}
        if not filed:
            return found
        stochastic = {name: each for name, each in filed.items() if not figures[name].excluded}
        totals = totals_on(basis, block.totals_by_basis)
        reserves = reserve_segments(stochastic, totals, block.scenarios)
        for name, segment in filed.items():
            model, scenarios, sums = block.model, block.scenarios, totals
            if figures[name].excluded and (deterministic := block.deterministic_scenarios):
                model = Model.of(model.basis, model.rates, scenarios := deterministic, model.use_cache)
                at, sums = scenarios.ids.tolist().index(VALUATION_SCENARIO), block.filed_totals[basis]
                strategy = figures[name].deterministic_strategy
            else:
                at, strategy = _closest_scenario(name, stochastic, reserves), reserves[name].strategy
            discount = _discount(name, on_strategy_alone(strategy, segment), sums, scenarios)[:, [at]]
            weights = Weights(np.array([at]), {NET_CASHFLOW: -discount, YEAR_END_ACCOUNT: np.ones((1, 1))})
            wanted = {PRESENT_VALUE: {name: weights}, CASH_VALUE: {name: CASH_VALUE_TODAY}}
            found[name] = partial(_weigh, model, wanted, segment.annuity_category)
        return found


@dataclass(frozen=True)
class ShiftedModel(Model):
    """This model's assumed mortality falls by a further `shift` in each year after the valuation date."""

    shift: float = 0.0

    def contract_rows(self, policies: Policies) -> Rows:
        rows, inputs = super().contract_rows(policies), policies.formulas.inputs
        today, tables = float(policies.numbers["_calendar"]) / 12, dict(rows.tables)
        years = np.arange(int(today), int(today + rows.months / 12) + 1)
        factors = (1 - self.shift) ** np.maximum(years + 0.5 - today, 0)
        for key in (key for key, rule in inputs.items() if key == "mortality_table" or rule.is_second_life):
            q = tables[key].rates.take(years - tables[key].first_calendar_year, axis=3, mode="clip")
            # A rate of 1 marks a table's last age, so no shift may make or remove one.
            tables[key] = Lookup(np.where(q < 1, np.minimum(q * factors, 1 - 1e-12), q), int(today))
        return replace(rows, tables=tables)


def ratio(reserves: Sequence[Mapping[str, float]], present_value_of_benefits: float) -> float | None:
    """Return the ratio of section 7.C.1, from each level of mortality's reserves, the unshifted first."""
    highest, baseline = max(max(each.values()) for each in reserves), reserves[0][str(BASELINE_SCENARIO)]
    return (highest - baseline) / present_value_of_benefits if present_value_of_benefits > 0 else None


def allocation_weights(contracts: pl.DataFrame) -> pl.DataFrame:
    """Return each contract's minimum allocation value as its base (13.C), and its weights (13.D)."""
    value, cash_value = pl.col(PRESENT_VALUE), pl.col(CASH_VALUE)
    minimum = pl.when("is_payout").then(pl.max_horizontal(value, cash_value)).otherwise(cash_value)
    return contracts.select(
        base=minimum,
        weight=(value - minimum).clip(0),
        second_weight=minimum,
        relief=(minimum - cash_value) * pl.col("is_life_contingent"),
        second_relief=minimum - cash_value,
    )


def _project_rows(model: ShiftedModel, segments: Segments, frame: pl.DataFrame) -> Totals:
    """Return the rows' totals. Those under a shift of improvement have its name before their measure's."""
    measures = (NET_CASHFLOW, *benefits_of(model.basis.products))
    totals = model.totals(frame, measures)[NET]
    for name, segment in segments.items():
        for level, sign in SHIFTS.items() if segment.stochastic_exclusion else ():
            shifted = replace(model, shift=sign * segment.improvement_shift)
            found = shifted.totals(model.in_segments(frame, [name]), measures)[NET]
            totals |= {(name, f"{level}_{key}"): found[name, key] for _, key in found if key in FOR_RESERVES}
    return totals


def _with_ratios(
    name: str,
    segment: SegmentBasis,
    figures: SegmentFigures,
    totals: Totals,
    scenarios: Scenarios,
    model: Model,
) -> SegmentFigures:
    """Add the adjusted reserves, all from the assets that the baseline needs, and the ratios of the tests."""
    baseline = reserve_on(BASELINE_SCENARIO, name, segment, with_month_in_progress(totals), scenarios)
    funded = replace(on_strategy_alone(baseline.strategy, segment), starting_assets=baseline.starting_assets)

    def adjusted(prefix: str = "") -> dict[str, float]:
        own = {(name, key): totals[name, prefix + key] for key in FOR_RESERVES if (name, key) in totals}
        reserves = reserves_of(name, funded, with_month_in_progress(totals | own), scenarios)
        return dict(zip(map(str, SIXTEEN), reserves.by_scenario.tolist(), strict=True))

    benefits = sum(floats_of(totals, name, key, segment.months) for key in benefits_of(model.basis.products))
    paid = benefits * _discount(name, funded, totals, scenarios)[: segment.months]
    value, unshifted = float(paid[:, SIXTEEN.index(BASELINE_SCENARIO)].sum()), adjusted()
    shifted = {level: adjusted(f"{level}_") for level in SHIFTS if segment.stochastic_exclusion}
    return replace(
        figures,
        adjusted_reserves=unshifted,
        shifted_reserves=shifted or None,
        present_value_of_benefits=value,
        exclusion_limit=min(EXCLUSION_LIMIT, segment.materiality or EXCLUSION_LIMIT),
        exclusion_ratio=ratio([unshifted, *shifted.values()], value) if shifted else None,
        single_scenario_ratio=ratio([unshifted], value) if segment.single_scenario == "ratio_test" else None,
    )


def reserve_on(
    scenario: int, name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios
) -> ScenarioReserves:
    """Return the reserve on one scenario alone, with starting assets that are equal to it."""
    at = [scenarios.ids.tolist().index(scenario)]
    # A total with one column stands for every scenario.
    own = {
        key: ExactSums(*(limb.take(at, axis=1, mode="clip") for limb in (sums.coarse, sums.fine)))
        for key, sums in totals.items()
    }
    alone = Scenarios(scenarios.ids[at], {key: path[:, at] for key, path in scenarios.series.items()})
    return reserves_of(name, replace(segment, starting_assets=None), own, alone)


def _closest_scenario(name: str, segments: Segments, reserves: Reserves) -> int:
    """Return the position of the highest reserve that is at most the CTE, in a segment or its group."""
    group = segments[name].netting_group
    peers = [key for key, each in segments.items() if each.netting_group == group] if group else [name]
    by_scenario = np.sum([reserves[key].scenario_reserves for key in peers], axis=0)
    limit = sum(reserves[key].stochastic_reserve for key in peers) * (1 + 1e-12)  # A tie counts.
    return int(np.argmax(np.where(by_scenario <= limit, by_scenario, -np.inf)))


def on_strategy_alone(strategy: str | None, segment: SegmentBasis) -> SegmentBasis:
    """Return the segment under the investment strategy that governs, and no other (section 4.B.3.b)."""
    bonds = strategies(segment)[strategy].bonds
    return replace(segment, bonds=bonds and replace(bonds, guardrail=()))


def _discount(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> Floats:
    """Return discount factors by month and scenario, at each year's earned rate on additional assets."""
    flows = liabilities_of(name, segment, totals).flows_with_residual
    by_year = general_account(segment, scenarios).for_liabilities(flows).discount()[: segment.years + 1]
    return discount_factors(np.repeat((by_year[:-1] / by_year[1:]) ** (1 / 12), 12, axis=0))


def _weigh(model: Model, figures: PolicyFigures, category: str | None, rows: pl.DataFrame) -> pl.DataFrame:
    payout, certain = np.zeros((2, len(rows)), bool)
    for policies in policies_by_product(rows, model.basis, model.rates):
        values, at = policies.numbers, policies.positions
        payout[at] = is_payout(policies.formulas) if category == "combined" else category == "payout"
        if {"certain_years", "deferral_years"} <= values.keys():
            has_vested = values["_duration"] >= 12 * values["deferral_years"]
            is_all_certain = values["deferral_years"] + values["certain_years"] >= values["term_years"]
            certain[at] = has_vested & is_all_certain
    kinds = pl.DataFrame({"is_payout": payout, "is_life_contingent": ~certain})
    return allocation_weights(model.policy_figures(rows, figures).hstack(kinds))
