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
from seriatim.standards.assets import first_months, general_account, strategies
from seriatim.standards.hedging import programme_of, target_weights, with_hedges, without_future_hedging
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.reserves.blend import Blend
from seriatim_kernels.reserves.cte import EQUALLY_LIKELY, Sample, tail
from seriatim_kernels.reserves.netting import NettedShare, netted_reserves
from seriatim_kernels.reserves.scenario_reserves import (
    Liabilities,
    Pool,
    ScenarioReserves,
    present_value,
    scenario_reserves,
    tail_weights,
)
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

COLLAR = 0.02  # Starting assets must be this near the reserve: VM-20 section 7.D.3.

Segments = Mapping[str, SegmentBasis]
Reserves = Mapping[str, "SegmentReserve"]


@dataclass(frozen=True, eq=False)
class SegmentReserve(Blend):
    """A segment's stochastic reserve is the CTE of its scenario reserves at its standard's level."""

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
    strategy: str | None = None
    """If the guardrail was tested, the `company` or the `guardrail` strategy gave the reserve."""
    stand_alone_reserve: float | None = None
    """A segment whose reserve is a share of its netting group's would have this reserve by itself."""
    netted: NettedShare | None = field(default=None, repr=False)
    """The workings of a netted segment's share are not stored, so read them through `netted_shares`."""
    unfloored: Floats = field(default_factory=lambda: np.empty(0), repr=False)
    """A run does not store these scenario reserves, which are those before the cash value floor."""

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
    for group in filter(None, dict.fromkeys(segment.netting_group for segment in segments.values())):
        members = {name: segment for name, segment in segments.items() if segment.netting_group == group}
        # Every segment of a group takes the same strategy. One that holds cash has only its own.
        tested = next(filter(any, map(strategies, members.values())), [None])
        netted = [_netted(members, each, reserves, totals, scenarios) for each in tested]
        reserves |= max(netted, key=lambda shares: sum(each.stochastic_reserve for each in shares.values()))
    return reserves


def netted_shares(segments: Segments, totals: Totals, scenarios: Scenarios) -> dict[str, NettedShare]:
    """Return the workings of each segment that is netted. `reserves_of` would describe it standing alone."""
    members = {name: segment for name, segment in segments.items() if segment.netting_group}
    reserves = reserve_segments(members, totals, scenarios)
    return {name: each.netted for name, each in reserves.items() if each.netted}


def _netted(
    members: Segments, strategy: str | None, alone: Reserves, totals: Totals, scenarios: Scenarios
) -> dict[str, SegmentReserve]:
    """Return each segment's share of its netting group's reserve, under one investment strategy."""
    pools, reserves = [], {}
    for name, segment in members.items():
        account = general_account(strategies(segment).get(strategy, segment), scenarios)
        ust_1y = first_months(scenarios, ONE_YEAR_YIELD, segment.last_yield_month + 1)
        liabilities = liabilities_of(name, segment, totals)
        pools.append(Pool.of(segment.standard, liabilities, account, ust_1y, segment.pimr))
    given = [segment.starting_assets for segment in members.values()]
    stand_alone = [alone[name].stochastic_reserve for name in members]
    shares = netted_reserves(pools, given, stand_alone, scenarios.sample)
    for name, share in zip(members, shares, strict=True):
        own, (cte, error) = alone[name], tail(share.by_scenario, sample=scenarios.sample)
        reserves[name] = replace(
            own,
            stochastic_reserve=cte,
            standard_error=error,
            starting_assets=share.starting_assets,
            scenario_reserves=share.by_scenario,
            unfloored=share.unfloored,
            strategy=own.strategy and strategy,
            stand_alone_reserve=own.stochastic_reserve,
            netted=share,
        )
    return reserves


def _summarised(name: str, standard: Standard, found: ScenarioReserves, account: float) -> SegmentReserve:
    if not np.isfinite(found.by_scenario).all():
        raise RunError(f"A reserve of segment {name} is not a number; check its yields and spreads.")
    adjusted = _summarised(name, standard, found.adjusted, account) if found.adjusted else None
    own = found.starting_assets
    assets = own + sum(share * (run.starting_assets - own) for share, run in found.runs())
    cte, standard_error = found.tail(STANDARDS[standard].level)
    return SegmentReserve(
        standard=standard,
        stochastic_reserve=cte,
        standard_error=standard_error,
        starting_assets=assets,
        separate_account=account,
        scenario_reserves=found.by_scenario,
        unfloored=found.unfloored,
        pimr=found.pimr,
        adjusted=adjusted,
        error_factor=found.error_factor,
        sample=found.sample,
        strategy=found.strategy,
    )


def reserves_of(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> ScenarioReserves:
    """Return a segment's own reserve on each scenario, with the workings, before any netting with others."""
    found = (
        replace(_on_strategy(name, each, totals, scenarios), strategy=strategy)
        for strategy, each in strategies(segment).items()
    )
    return max(found, key=lambda reserves: reserves.tail(segment.facts.level).cte)


def _on_strategy(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> ScenarioReserves:
    liabilities, assets = liabilities_of(name, segment, totals), segment.starting_assets
    ust_1y = first_months(scenarios, ONE_YEAR_YIELD, segment.last_yield_month + 1)
    if not segment.facts.holds_assets:
        growth = bond_equivalent_growth(ust_1y, segment.spread)
        if segment.facts.uses_deflators:
            deflators = first_months(scenarios, DEFLATOR, segment.months)
            growth = deflators[:-1] / deflators[1:] * (growth / bond_equivalent_growth(ust_1y, 0))[:-1]
        return present_value(liabilities, growth, assets, segment.facts.level, scenarios.sample)
    programme = programme_of(name, segment, totals, scenarios)
    account = with_hedges(general_account(segment, scenarios), segment, scenarios, programme)
    found = scenario_reserves(
        segment.standard, liabilities, account, ust_1y, assets, segment.pimr, scenarios.sample
    )
    if segment.hedging and programme:
        adjusted = _on_strategy(name, without_future_hedging(segment), totals, scenarios)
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
        figures = np.array([found.stochastic_reserve, found.standard_error, found.starting_assets])
        digest.update(repr((name, found.standard)).encode())
        for values in (figures, found.scenario_reserves, flows.net_cashflow, flows.separate_account):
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
