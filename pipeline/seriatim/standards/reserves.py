"""Each segment's stochastic reserve, from its exact totals, with its cash flows' table and digest."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import RunError
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.model import Weights
from seriatim.projection.totals import Totals, floats_of
from seriatim.standards.hedging import programme_of, target_weights, with_hedges, without_future_hedging
from seriatim_kernels.assets.accounts import CashAccount, Floats, GeneralAccount, bond_equivalent_growth
from seriatim_kernels.assets.bonds import BondAccount, Purchase
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.reserves.blend import Blend
from seriatim_kernels.reserves.cte import EQUALLY_LIKELY, Sample
from seriatim_kernels.reserves.scenario_reserves import (
    Liabilities,
    ScenarioReserves,
    present_value,
    scenario_reserves,
    tail_weights,
)
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

COLLAR = 0.02  # Starting assets must be this near the reserve: VM-20 section 7.D.3.
GRADING_YEARS = 3  # Spreads grade from current to long-term values: VM-20 section 7.E.1.d.

Segments = Mapping[str, SegmentBasis]
Reserves = Mapping[str, "SegmentReserve"]


@dataclass(frozen=True, eq=False)
class SegmentReserve(Blend):
    """One segment's stochastic reserve, which is the CTE of its scenario reserves at its standard's level."""

    standard: Standard
    stochastic_reserve: float
    standard_error: float
    starting_assets: float
    """This is the general account on the valuation date, whether given or solved for."""
    separate_account: float
    scenario_reserves: Floats = field(repr=False)
    pimr: float = 0.0
    adjusted: "SegmentReserve | None" = None
    """With a future hedging strategy, this is the run without it, and `scenario_reserves` are with it."""
    error_factor: float = 1.0
    sample: Sample = field(default=EQUALLY_LIKELY, repr=False)

    @property
    def outcomes(self) -> Floats:
        return self.scenario_reserves

    @property
    def facts(self) -> StandardFacts:
        return STANDARDS[self.standard]

    @property
    def assets(self) -> float:
        """The collar applies to these assets: both accounts, less the PIMR."""
        return self.starting_assets + self.separate_account - self.pimr


def reserve_segments(segments: Segments, totals: Totals, scenarios: Scenarios) -> dict[str, SegmentReserve]:
    reserves = {}
    for name, segment in segments.items():
        found = reserves_of(name, segment, totals, scenarios)
        account = float(floats_of(totals, name, YEAR_END_ACCOUNT, segment.years + 1)[0, 0])
        reserves[name] = _summarised(name, segment.standard, found, account)
    return reserves


def _summarised(name: str, standard: Standard, found: ScenarioReserves, account: float) -> SegmentReserve:
    if not np.isfinite(found.by_scenario).all():
        raise RunError(f"A reserve of segment {name} is not a number; check its yields and spreads.")
    adjusted = _summarised(name, standard, found.adjusted, account) if found.adjusted else None
    own = found.starting_assets
    assets = own + sum(share * (run.starting_assets - own) for share, run in found.runs())
    headline, blend = found.tail(STANDARDS[standard].level), (adjusted, found.error_factor)
    return SegmentReserve(
        standard, *headline, assets, account, found.by_scenario, found.pimr, *blend, sample=found.sample
    )


def reserves_of(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> ScenarioReserves:
    """Return a segment's reserve on each scenario, with the workings."""
    liabilities, assets = liabilities_of(name, segment, totals), segment.starting_assets
    ust_1y = _yields(scenarios, ONE_YEAR_YIELD, segment.last_yield_month + 1)
    if not segment.facts.holds_assets:
        growth = bond_equivalent_growth(ust_1y, segment.spread)
        if segment.facts.uses_deflators:
            deflators = _yields(scenarios, DEFLATOR, segment.months)
            growth = deflators[:-1] / deflators[1:] * (growth / bond_equivalent_growth(ust_1y, 0))[:-1]
        return present_value(liabilities, growth, assets, segment.facts.level, scenarios.sample)
    programme = programme_of(name, segment, totals, scenarios)
    account = with_hedges(general_account(segment, scenarios), segment, scenarios, programme)
    found = scenario_reserves(
        segment.standard, liabilities, account, ust_1y, assets, segment.pimr, scenarios.sample
    )
    if segment.hedging and programme:
        adjusted = reserves_of(name, without_future_hedging(segment), totals, scenarios)
        return replace(
            found, adjusted=adjusted, error_factor=segment.hedging.error_factor, programme=programme
        )
    return found


def liabilities_of(name: str, segment: SegmentBasis, totals: Totals) -> Liabilities:
    net_cashflow = floats_of(totals, name, NET_CASHFLOW, segment.months)
    separate_account = floats_of(totals, name, YEAR_END_ACCOUNT, segment.years + 1)
    if segment.is_cut_short:
        # What is left once the last policies have matured counts as an asset.
        separate_account[-1] = net_cashflow[-1]
    return Liabilities(net_cashflow, separate_account, floats_of(totals, name, CASH_VALUE, 1)[0])


def general_account(segment: SegmentBasis, scenarios: Scenarios) -> GeneralAccount:
    months, bonds = 12 * segment.years, segment.bonds
    ust_1y = _yields(scenarios, ONE_YEAR_YIELD, months)
    borrowing_spread = segment.spread if segment.borrowing_spread is None else segment.borrowing_spread
    if bonds is None:
        return CashAccount.at(ust_1y, segment.spread, borrowing_spread)
    graded = np.minimum(np.arange(months)[:, None] // 12 / GRADING_YEARS, 1)
    ladder = []
    for rung in bonds.ladder:
        current = segment.spread if rung.spread is None else rung.spread
        long_term = current if rung.long_term_spread is None else rung.long_term_spread
        spread = current + graded * (long_term - current)
        growth = bond_equivalent_growth(_yields(scenarios, rung.treasury, months), spread)
        ladder.append(Purchase(12 * rung.years, rung.share, growth - 1 - bonds.costs / 12))
    borrowing = bond_equivalent_growth(ust_1y, borrowing_spread)
    return BondAccount.of(ladder, borrowing, bonds.portfolio_value, bonds.portfolio_income)


def share_of_tail(segment: SegmentBasis, reserves: ScenarioReserves, level: float) -> tuple[Weights, float]:
    """Return weights under which a segment's policies add up to its CTE, and the part due to given assets.

    A scenario that is in the tails of both runs of a blend is listed twice.
    """
    parts = [(share, *_share_of_run(segment, run, level)) for share, run in reserves.runs(level)]
    by_measure = {
        measure: np.hstack([share * each.of(measure, len(first)) for share, each, _ in parts])
        for measure, first in parts[0][1].by_measure.items()
    }
    scenarios = np.concatenate([each.scenarios for _, each, _ in parts])
    return Weights(scenarios, by_measure), sum(share * from_assets for share, _, from_assets in parts)


def _share_of_run(segment: SegmentBasis, reserves: ScenarioReserves, level: float) -> tuple[Weights, float]:
    scenarios, weights, from_assets = tail_weights(reserves, level, segment.starting_assets is None)
    if reserves.programme:  # Its result is due to the policies whose targets it meets, and not to the assets.
        on_targets, from_targets = target_weights(reserves.programme, scenarios, weights)
        weights, from_assets = weights | on_targets, from_assets - from_targets
    if segment.is_cut_short and segment.facts.holds_assets:
        # The last year's assets hold what the maturities left, in place of the separate account.
        accounts = weights[YEAR_END_ACCOUNT]
        weights[NET_CASHFLOW][-1], weights[YEAR_END_ACCOUNT] = accounts[-1], accounts[:-1]
    return Weights(scenarios, weights), from_assets


def digest_of(segments: Segments, reserves: Reserves, totals: Totals, scenarios: Scenarios) -> str:
    """Return the SHA-256 of the stochastic reserves, and of the cash flows behind them."""
    digest = hashlib.sha256(scenarios.ids.astype("<i8").tobytes())
    for name, found in reserves.items():
        flows = liabilities_of(name, segments[name], totals)
        headline = np.array([found.stochastic_reserve, found.standard_error, found.starting_assets])
        digest.update(repr((name, found.standard)).encode())
        for values in (headline, found.scenario_reserves, flows.net_cashflow, flows.separate_account):
            digest.update(np.ascontiguousarray(values, "<f8").data)
        if found.adjusted:
            digest.update(np.ascontiguousarray(found.adjusted.scenario_reserves, "<f8").data)
    return digest.hexdigest()


def cashflows_frame(
    segments: Segments, totals: Totals, ids: NDArray[np.int64], measures: Sequence[str]
) -> pl.DataFrame:
    """Return these measures for each `segment`, `scenario` and `month`."""
    frames = []
    for name, segment in segments.items():
        months = segment.months
        keys = {"scenario": np.repeat(ids, months), "month": np.tile(np.arange(months), len(ids))}
        amounts = {measure: floats_of(totals, name, measure, months) for measure in measures}
        columns = {key: np.broadcast_to(each, (months, len(ids))).T.ravel() for key, each in amounts.items()}
        frames.append(pl.DataFrame({**keys, **columns}).select(pl.lit(name).alias("segment"), pl.all()))
    return pl.concat(frames)


def _yields(scenarios: Scenarios, name: str, months: int) -> Floats:
    """Return a yield's first months. A segment that needs no months may not have had the yield loaded."""
    return scenarios.series[name][:months] if months > 0 else np.empty((0, len(scenarios.ids)))
