"""VM-20, for life insurance: the minimum reserve, and the reserves and tests that go into it.

This module holds sections 2.A and 2.C (minimum reserve and its allocation), 3.D (cash value floor), 4.B
(deterministic reserve), 6.A and 6.B (exclusions) and 7.D.3 (collar). Beside it, `net_premiums` holds 3.B
and 3.C, and `reserves` holds 5. The rules on assumptions are checked first, in `inputs.filing_rules`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.inputs.deterministic import BASELINE_SCENARIO, SIXTEEN, VALUATION_SCENARIO
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.net_premium_rules import given_reserves
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import ResourceEstimate, RowSource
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
from seriatim.standards.assets import general_account, strategies
from seriatim.standards.deterministic_exclusion import premium_test_sums, premium_test_totals
from seriatim.standards.figures import FiguresBySegment, Method, ProjectedBlock, SegmentFigures
from seriatim.standards.month_in_progress import with_month_in_progress
from seriatim.standards.net_premiums import (
    DEFERRED_PREMIUM,
    NET_PREMIUM_RESERVE,
    YRT_CREDIT,
    net_premium_reserves_by_basis,
)
from seriatim.standards.reinsurance import ceded_segments, rows_on, totals_on
from seriatim.standards.reserves import COLLAR, Segments, liabilities_of
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, benefits_of
from seriatim_kernels.reserves.scenario_reserves import deterministic_reserves

MOST_PROBLEMS = 20
SEGMENT_ROUNDING, POLICY_ROUNDING = 0.5, 0.01  # Amounts may be given to the dollar, and to the cent.
_MINIMUM_RESERVE_FIGURES = (DEFERRED_PREMIUM, "reserving_category", "excluded", "minimum_reserve")


class VM20(Method):
    figures_needing: Mapping[str, Sequence[str]] = {
        NET_PREMIUM_RESERVE: (NET_PREMIUM_RESERVE, *_MINIMUM_RESERVE_FIGURES),
        DEFERRED_PREMIUM: _MINIMUM_RESERVE_FIGURES,
    }

    async def project(
        self, executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
    ) -> TotalsByBasis:
        """Total the net premium reserves and the cash flows on the deterministic scenarios, if asked for."""
        segments, scenarios = block.segments, block.deterministic_scenarios
        if scenarios is None and not any(each.has_npr for each in segments.values()):
            return {}
        modelled = [name for name in segments if scenarios and segments[name].facts.has_deterministic_reserve]
        filed = [name for name, each in segments.items() if each.reserving_category]
        tested = [name for name in filed if segments[name].deterministic_exclusion == "net_premium_test"]
        # Without deterministic scenarios only cash values are projected, which any one scenario gives.
        model = block.model
        first = Scenarios(np.ones(1, np.int64), {name: path[:, :1] for name, path in model.series.items()})
        model = Model.of(model.basis, model.rates, scenarios or first, model.use_cache)
        bases = {NET: list(segments), GROSS: ceded_segments(segments, block.totals_by_basis)}
        measures = len(bases) * (1 + len(benefits_of(model.basis.products)))
        estimate = ResourceEstimate.of(model, {name: segments[name] for name in modelled}, measures)
        job = Pass("file", partial(_project_chunk, model, bases, modelled, filed, tested), sources, estimate)

        totals: TotalsByBasis = {}
        problems: list[str] = []
        async with run_pass(executor, job, block.chunks) as results:
            async for result in results:
                add_bases_into(totals, result.totals())
                too_low = result.policies().head(MOST_PROBLEMS - len(problems))
                problems += [
                    f"policy {policy}: {NET_PREMIUM_RESERVE} is {reserve:,.2f}, but cannot be below its cash "
                    f"value of {cash_value:,.2f} (VM-20 section 3.D)"
                    for policy, cash_value, reserve in too_low.rows()
                ]
        if problems:
            raise InputError(*problems)
        return totals

    def add_segment_figures(
        self, name: str, segment: SegmentBasis, figures: SegmentFigures, totals: Totals, block: ProjectedBlock
    ) -> SegmentFigures:
        """Add the deterministic reserve (section 4.B) and, on 16 scenarios, the exclusion ratio (6.A.2)."""
        if (scenarios := block.deterministic_scenarios) is None:
            return figures
        if (name, YRT_CREDIT) in totals:
            figures = replace(figures, yrt_credit=floats_of(totals, name, YRT_CREDIT, 1).item())
        if segment.deterministic_exclusion == "net_premium_test":
            net, gross = premium_test_sums(totals, name)
            figures = replace(figures, future_net_premiums=net, future_gross_premiums=gross)
        benefits = np.zeros((segment.months, len(scenarios.ids)))
        for measure in benefits_of(block.model.basis.products):
            benefits += floats_of(totals, name, measure, segment.months)
        liabilities = liabilities_of(name, segment, with_month_in_progress(totals))
        found = {
            strategy: deterministic_reserves(
                liabilities, benefits, general_account(each, scenarios), each.pimr
            )
            for strategy, each in strategies(segment).items()
        }
        strategy = max(found, key=lambda each: found[each][0][scenarios.ids == VALUATION_SCENARIO].item())
        reserves, benefit_values = found[strategy]
        if not np.isfinite(reserves).all():
            raise RunError(f"The deterministic reserve of segment {name} is not a number; check its yields.")
        by_scenario = dict(zip(scenarios.ids.tolist(), reserves.tolist(), strict=True))
        figures = replace(
            figures, deterministic_reserve=by_scenario[VALUATION_SCENARIO], deterministic_strategy=strategy
        )
        if list(by_scenario) != SIXTEEN:
            return figures

        highest = max(amount for number, amount in by_scenario.items() if number != BASELINE_SCENARIO)
        value = float(benefit_values[SIXTEEN.index(BASELINE_SCENARIO)])
        return replace(
            figures,
            adjusted_reserves={str(number): amount for number, amount in by_scenario.items()},
            present_value_of_benefits=value,
            exclusion_ratio=(highest - by_scenario[BASELINE_SCENARIO]) / value if value > 0 else None,
        )

    def add_group_figures(self, segments: Segments, figures: FiguresBySegment) -> FiguresBySegment:
        """Add the minimum reserve: the net premium reserve, plus any excess of the modelled reserve over it.

        The segments of a category that exclude the same reserves form one group (section 2.A). The group's
        excess is shared in proportion to the excess that each segment has alone (2.C).
        """
        groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
        for name, segment in segments.items():
            if segment.reserving_category:
                groups[segment.reserving_category, _excluded_reserves(segment, figures[name])].append(name)

        found = dict(figures)
        for (_, excluded), names in groups.items():
            group = [(segments[name], figures[name]) for name in names]
            excess, modelled = _excess(group, excluded)
            own_excesses = [_excess([each], excluded)[0] for each in group]
            for name, own in zip(names, own_excesses, strict=True):
                share = excess * (own / math.fsum(own_excesses)) if own else 0.0
                governing = modelled if share else "net premium"
                found[name] = replace(
                    figures[name],
                    reserving_category=segments[name].reserving_category,
                    excluded=list(excluded),
                    minimum_reserve=(figures[name].net_premium_reserve or 0.0) + share,
                    governing=governing if segments[name].statutory else None,
                )
        return found

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Allocate a minimum reserve in proportion to the policies' net premium reserves (section 2.C)."""
        if not segment.reserving_category:
            return super().base_and_weight(segment)
        if not segment.has_npr and segment.net_premium_reserve is not None:
            # Only a run of format 1 lacks its policies' own reserves. It shared the total by cash value.
            return pl.lit(0.0), pl.col(CASH_VALUE)
        own = pl.col(NET_PREMIUM_RESERVE).fill_null(0)
        return own, own


def cash_value_problems(name: str, segment: SegmentBasis, totals: TotalsByBasis) -> Iterator[str]:
    """Yield a problem if a segment's given net premium reserve is below the cash value (section 3.D)."""
    for basis, key in {NET: NET_PREMIUM_RESERVE, GROSS: f"gross_{NET_PREMIUM_RESERVE}"}.items():
        if (given := getattr(segment, key)) is None:
            continue
        cash_value = floats_of(totals_on(basis, totals), name, CASH_VALUE, 1).max()
        if given < cash_value - SEGMENT_ROUNDING:
            yield (
                f"{key} is {given:,.2f}, but cannot be below the policies' cash value of "
                f"{cash_value:,.2f} (VM-20 section 3.D)"
            )


def collar_admits(figures: SegmentFigures, assets: float, unmodelled_risks: float = 0.0) -> bool:
    """Return whether the starting assets of a minimum reserve are within the collar of section 7.D.3."""
    if figures.minimum_reserve is None:
        return False
    modelled = max(figures.stochastic_reserve + unmodelled_risks, figures.deterministic_reserve or 0)
    net_premium = (figures.net_premium_reserve or 0) - (figures.due_and_deferred_premium or 0)
    return (1 - COLLAR) * modelled <= assets <= max((1 + COLLAR) * modelled, net_premium)


def _excluded_reserves(segment: SegmentBasis, figures: SegmentFigures) -> tuple[str, ...]:
    """Return the reserves that section 6 excludes. A segment that needs the stochastic needs both (6.B.1)."""
    failed = segment.stochastic_exclusion == "ratio_test" and not figures.passes_ratio_test
    if segment.stochastic_exclusion is None or failed:
        return ()
    passed = segment.deterministic_exclusion is True or figures.passes_net_premium_test
    return ("stochastic", "deterministic") if passed else ("stochastic",)


def _excess(
    group: Sequence[tuple[SegmentBasis, SegmentFigures]], excluded: Collection[str]
) -> tuple[float, str]:
    """Return the excess of a group's higher modelled reserve over its net premium reserve.

    The second value says which reserve is the higher, such as "stochastic".
    """

    def total(name: str) -> float:
        return math.fsum(getattr(figures, name) for _, figures in group)

    if "deterministic" in excluded:
        return 0.0, "net premium"
    modelled = {"deterministic": total("deterministic_reserve")}
    if "stochastic" not in excluded:
        unmodelled_risks = math.fsum(segment.unmodelled_risks for segment, _ in group)
        modelled["stochastic"] = total("filed_stochastic_reserve") + unmodelled_risks
    higher = max(modelled, key=modelled.__getitem__)
    reserve = modelled[higher] - math.fsum(figures.yrt_credit or 0 for _, figures in group)
    # The net premium reserve counts the deferred premiums as paid, and the modelled reserves do not.
    return max(reserve - (total(NET_PREMIUM_RESERVE) - total(DEFERRED_PREMIUM)), 0.0), higher


def _project_chunk(
    model: Model,
    bases: dict[str, list[str]],
    modelled: list[str],
    filed: list[str],
    tested: list[str],
    frame: pl.DataFrame,
) -> Result:
    """Return a chunk's totals for the segments of each basis, and its policies that break section 3.D.

    The `modelled` segments have a deterministic reserve, and the `filed` ones have a minimum reserve. The
    `tested` ones take the deterministic exclusion test.
    """
    totals, measures = {}, (NET_CASHFLOW, *benefits_of(model.basis.products))
    frame = model.in_segments(frame, bases[NET])
    reserves = net_premium_reserves_by_basis(model, frame, filed)
    premium_test = premium_test_totals(model, model.in_segments(frame, tested)) if tested else {}
    for basis, segments in bases.items():
        rows = rows_on(basis, model, model.in_segments(frame, set(segments) & set(modelled)))
        sums = sum_policies(reserves[basis], (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM, YRT_CREDIT))
        own = {key: each for key, each in (sums | premium_test).items() if key[0] in segments}
        totals[basis] = model.totals(rows, measures)[NET] | own
    return Result(totals, _below_cash_value(model, model.in_segments(frame, filed), filed))


def _below_cash_value(model: Model, frame: pl.DataFrame, segments: Collection[str]) -> pl.DataFrame:
    """Return the id, cash value and given reserve of the first few policies that give too little."""
    given, count = np.full((2, len(frame)), np.nan)
    for policies in policies_by_product(frame, model.basis, model.rates):
        given[policies.positions] = given_reserves(policies)
        count[policies.positions] = policies.numbers["policy_count"]
    if not (rows := ~np.isnan(given) & (count > 0)).any():
        return pl.DataFrame()
    cash_values = {CASH_VALUE: dict.fromkeys(segments, CASH_VALUE_TODAY)}
    found = model.policy_figures(rows_on(GROSS, model, frame.filter(rows)), cash_values)
    found = found.select("policy_id", pl.col(CASH_VALUE) / count[rows], given=given[rows])
    return found.filter(pl.col("given") < pl.col(CASH_VALUE) - POLICY_ROUNDING).head(MOST_PROBLEMS)
