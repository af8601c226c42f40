"""From exact totals to each segment's reserve, and the digest of them all."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from seriatim.errors import RunError
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.model import Weights
from seriatim.projection.totals import Totals, floats_of
from seriatim_kernels.assets.accounts import CashAccount, Floats, GeneralAccount, monthly_growth
from seriatim_kernels.assets.bonds import BondAccount, Purchase
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.ir.measures import CASH_VALUE, MEASURES, YEAR_END_ACCOUNT
from seriatim_kernels.reserves.cte import tail
from seriatim_kernels.reserves.scenario_reserves import (
    Liabilities,
    Reserves,
    present_value,
    scenario_reserves,
    tail_weights,
)
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

COLLAR = 0.02  # VM-20 section 7.D.3

GRADING_YEARS = 3  # from current to long-term spreads: VM-20 section 7.E.1.d


@dataclass(frozen=True, eq=False)
class SegmentReserve:
    standard: Standard
    stochastic_reserve: float
    standard_error: float
    starting_assets: float
    """The general account."""
    separate_account: float
    """On the valuation date."""
    scenario_reserves: Floats
    pimr: float = 0.0

    @property
    def facts(self) -> StandardFacts:
        return STANDARDS[self.standard]

    @property
    def assets(self) -> float:
        """What the collar measures."""
        return self.starting_assets + self.separate_account - self.pimr

    @property
    def outside_collar(self) -> bool:
        gap = abs(self.assets - self.stochastic_reserve)
        return (
            self.standard != "pv" and self.stochastic_reserve > 0 and gap > COLLAR * self.stochastic_reserve
        )


def reserve_segments(
    segments: Mapping[str, SegmentBasis], totals: Totals, scenarios: Scenarios
) -> dict[str, SegmentReserve]:
    reserves = {}
    for name, segment in segments.items():
        found = reserves_of(name, segment, totals, scenarios)
        if not np.isfinite(found.by_scenario).all():
            raise RunError(
                f"Segment {name} has a reserve that is not a number; look at its yields and spreads."
            )
        account = float(floats_of(totals, name, YEAR_END_ACCOUNT, segment.years + 1)[0, 0])
        reserves[name] = SegmentReserve(
            segment.standard,
            *tail(found.by_scenario),
            found.starting_assets,
            account,
            found.by_scenario,
            found.pimr,
        )
    return reserves


def reserves_of(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> Reserves:
    ust_1y = scenarios.series.get(ONE_YEAR_YIELD, np.empty((0, len(scenarios.ids))))
    liabilities, months = liabilities_of(name, segment, totals), max(segment.last_yield_month + 1, 0)
    if segment.standard == "pv":
        growth = monthly_growth(ust_1y[:months], segment.spread)
        return present_value(liabilities, growth, segment.starting_assets)
    account = account_of(segment, scenarios)
    return scenario_reserves(
        segment.standard, liabilities, account, ust_1y[:months], segment.starting_assets, segment.pimr
    )


def account_of(segment: SegmentBasis, scenarios: Scenarios) -> GeneralAccount:
    months, bonds = 12 * segment.years, segment.bonds

    def treasury(name: str) -> Floats:
        return scenarios.series[name][:months] if months else np.empty((0, len(scenarios.ids)))

    borrowing_spread = segment.spread if segment.borrowing_spread is None else segment.borrowing_spread
    if bonds is None:
        return CashAccount.at(treasury(ONE_YEAR_YIELD), segment.spread, borrowing_spread)
    graded = np.minimum(np.arange(months)[:, None] // 12 / GRADING_YEARS, 1)
    ladder = []
    for rung in bonds.ladder:
        current = segment.spread if rung.spread is None else rung.spread
        long_term = current if rung.long_term_spread is None else rung.long_term_spread
        growth = monthly_growth(treasury(rung.treasury), current + graded * (long_term - current))
        ladder.append(Purchase(12 * rung.years, rung.share, growth - 1 - bonds.costs / 12))
    borrowing = monthly_growth(treasury(ONE_YEAR_YIELD), borrowing_spread)
    return BondAccount.of(ladder, borrowing, bonds.portfolio_value, bonds.portfolio_income)


def liabilities_of(name: str, segment: SegmentBasis, totals: Totals) -> Liabilities:
    net_cashflow = floats_of(totals, name, "net_cashflow", segment.months)
    separate_account = floats_of(totals, name, YEAR_END_ACCOUNT, segment.years + 1)
    if segment.months > 12 * segment.years:
        # The projection was cut short. What is left once the last policies have matured counts as an asset.
        separate_account[-1] = net_cashflow[-1]
    return Liabilities(net_cashflow, separate_account, floats_of(totals, name, CASH_VALUE, 1)[0])


def digest_of(
    segments: Mapping[str, SegmentBasis],
    reserves: Mapping[str, SegmentReserve],
    totals: Totals,
    scenarios: Scenarios,
) -> str:
    digest = hashlib.sha256(scenarios.ids.astype("<i8").tobytes())
    for name, found in reserves.items():
        liabilities = liabilities_of(name, segments[name], totals)
        headline = np.array([found.stochastic_reserve, found.standard_error, found.starting_assets])
        digest.update(repr((name, found.standard)).encode())
        for values in (
            headline,
            found.scenario_reserves,
            liabilities.net_cashflow,
            liabilities.separate_account,
        ):
            digest.update(np.ascontiguousarray(values, "<f8").data)
    return digest.hexdigest()


def reserves_frame(reserves: Mapping[str, SegmentReserve], ids: np.ndarray) -> pl.DataFrame:
    return pl.concat(
        pl.DataFrame({"segment": name, "scenario": ids, "reserve": found.scenario_reserves})
        for name, found in reserves.items()
    )


def cashflows_frame(
    segments: Mapping[str, SegmentBasis],
    totals: Totals,
    ids: np.ndarray,
    measures: tuple[str, ...] = MEASURES,
) -> pl.DataFrame:
    frames = []
    for name, segment in segments.items():
        shape = (segment.months, len(ids))
        columns = {
            "scenario": np.repeat(ids, segment.months),
            "month": np.tile(np.arange(segment.months), len(ids)),
            **{
                m: np.broadcast_to(floats_of(totals, name, m, segment.months), shape).T.ravel()
                for m in measures
            },
        }
        frames.append(pl.DataFrame(columns).select(pl.lit(name).alias("segment"), pl.all()))
    return pl.concat(frames)


def share_of_tail(segment: SegmentBasis, reserves: Reserves, level: float) -> tuple[Weights, float]:
    """Return weights under which a segment's policies add up to its CTE, and the part due to given assets."""
    found = tail_weights(reserves, level, assets_are_solved=segment.starting_assets is None)
    net_cashflow, accounts = found.net_cashflow, found.separate_account
    if segment.months > 12 * segment.years and segment.standard != "pv":
        # The projection was cut short, so the last year's assets hold what the maturities left.
        net_cashflow[-1], accounts = accounts[-1], accounts[:-1]
    by_measure = {"net_cashflow": net_cashflow, YEAR_END_ACCOUNT: accounts, CASH_VALUE: found.cash_value}
    return Weights(found.scenarios, by_measure), found.starting_assets
