"""Build a segment's general account on a set of scenarios, under each investment strategy that it needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.assets.bonds import Reinvestment
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis
from seriatim_kernels.assets.accounts import CashAccount, Floats, GeneralAccount, bond_equivalent_growth
from seriatim_kernels.assets.bonds import BondAccount, Purchase, ungraded
from seriatim_kernels.assets.other_assets import WithLoans, WithOtherAssets


def strategies(segment: SegmentBasis) -> dict[str | None, SegmentBasis]:
    """Return the segment under each strategy whose reserve is found. The highest is held.

    The guardrail changes only what is bought (VM-20 section 7.E.1.g, VM-21 4.D.4.b, VM-22 4.D.3.b). Without
    the NAIC's tables there is nothing to compare, and the one strategy has no name.
    """
    if not (bonds := segment.bonds) or not bonds.guardrail:
        return {None: segment}
    return {"company": segment, "guardrail": replace(segment, bonds=replace(bonds, ladder=bonds.guardrail))}


def general_account(segment: SegmentBasis, scenarios: Scenarios) -> GeneralAccount:
    """Return the account whose starting assets go first to loans, then to other assets, and then to bonds."""
    account, months = _managed_account(segment, scenarios), 12 * segment.years
    if not set(segment.other_assets) <= scenarios.series.keys():
        raise InputError("other_assets were projected on the run's own scenarios, and are unknown on these.")
    if segment.other_assets:
        # A walk may project a segment for longer than its run did.
        cash, value = (np.pad(scenarios.series[name], ((0, months), (0, 0))) for name in segment.other_assets)
        account = WithOtherAssets(account, cash[:months], value[: segment.years + 1], is_divisible=True)
    if segment.has_loans and (segment.other_assets or (segment.bonds and segment.bonds.portfolio_value)):
        account = WithLoans(account, np.zeros((months, 1)), np.zeros((1, 1)))
    return account


def first_months(scenarios: Scenarios, name: str, months: int) -> Floats:
    """Return a series' first months. A segment that needs no months may not have had the series loaded."""
    return scenarios.series[name][:months] if months > 0 else np.empty((0, len(scenarios.ids)))


def _managed_account(segment: SegmentBasis, scenarios: Scenarios) -> GeneralAccount:
    months = 12 * segment.years
    ust_1y = first_months(scenarios, ONE_YEAR_YIELD, months)
    borrowing_spread = segment.spread if segment.borrowing_spread is None else segment.borrowing_spread
    if (bonds := segment.bonds) is None:
        return CashAccount.at(ust_1y, segment.spread, borrowing_spread)

    def on_offer(rungs: Sequence[Reinvestment]) -> list[Purchase]:
        purchases = []
        for rung in rungs:
            current = segment.spread if rung.spread is None else rung.spread
            long_term = current if rung.long_term_spread is None else rung.long_term_spread
            spread = long_term + ungraded(np.arange(months)[:, None]) * (current - long_term)
            growth = bond_equivalent_growth(first_months(scenarios, rung.treasury, months), spread)
            coupon = growth - 1 - (bonds.costs + rung.default_cost) / 12
            purchases.append(Purchase(12 * rung.years, rung.share, coupon, rung.spread_related_factor / 12))
        return purchases

    borrowing = bond_equivalent_growth(ust_1y, borrowing_spread)
    account = BondAccount.of(on_offer(bonds.ladder), borrowing, bonds.portfolio_value, bonds.portfolio_income)
    return replace(account, sells=bonds.sells, portfolio_curve=on_offer(bonds.portfolio_curve))
