"""The fixed indexed annuity: a deferred annuity that earns index credits, with an optional income rider."""

from collections.abc import Mapping
from typing import Any

from seriatim_kernels import Month, Product, group, number, rate
from seriatim_kernels.products.features import account, crediting, glwb, indexing, life
from seriatim_kernels.products.fixed_annuity import (
    FixedAnnuityPolicy,
    FixedAnnuityState,
    adjust_for_market,
    annual_lapse_rate,
    open_account,
    pay_death_benefit,
    pay_maturity_benefit,
    pay_surrenders,
    roll_minimum_value,
    withdraw_in_part,
)


class IncomeRider(glwb.LifetimeWithdrawals):
    base: float = number("opening benefit base, per policy")


class IndexedAnnuityPolicy(glwb.GlwbPolicy, indexing.IndexedPolicy, FixedAnnuityPolicy):
    premium_bonus: float = rate("share of premium added", 0, high=0.5, by_policy_year=True, adjustment=True)
    glwb: IncomeRider | None = group(IncomeRider)
    dynamic_lapse: account.DynamicLapse | None = group(account.DynamicLapse)


class IndexedAnnuityState(glwb.GlwbState, indexing.IndexedState, FixedAnnuityState):
    rider_fees: float

    @staticmethod
    def derived_totals(start: Mapping[str, Any], end: Mapping[str, Any], matures: bool) -> dict[str, Any]:
        return {"guarantee_claims": end["guaranteed_withdrawal_claims"]}


def add_premium_bonus(policy: IndexedAnnuityPolicy, month: Month, state: IndexedAnnuityState) -> None:
    state.account += state.premium * policy.premium_bonus


def withdraw_for_life(policy: IndexedAnnuityPolicy, month: Month, state: IndexedAnnuityState) -> None:
    if policy.glwb:
        glwb.claim_income(policy, month, state)
        account.withdraw(state, state.glwb_withdrawal)
        if policy.nonforfeiture:
            state.minimum_value -= state.glwb_withdrawal


def reduce_base(policy: IndexedAnnuityPolicy, month: Month, state: IndexedAnnuityState) -> None:
    """Reduce the benefit base in the proportion that a partial withdrawal has reduced the account."""
    if policy.glwb and policy.partial_withdrawals and state.partial_withdrawal > 0:
        state.glwb_base *= state.account / (state.account + state.partial_withdrawal)


def charge_rider_fee(policy: IndexedAnnuityPolicy, month: Month, state: IndexedAnnuityState) -> None:
    if policy.glwb:
        state.rider_fees = min(state.glwb_base * (policy.glwb.fee / 12), state.account)
        state.account -= state.rider_fees


def lapse_dynamically(policy: IndexedAnnuityPolicy, month: Month, state: IndexedAnnuityState) -> None:
    """Set the lapse rate. Owners compare the market with the options' price, and weigh the income's base."""
    indexed = indexing.indexed_share(policy)
    offered = indexed * state.option_price[0] + (1 - indexed) * state.credited_rate
    annual = annual_lapse_rate(policy, month, state, offered)
    if policy.dynamic_lapse:
        guarantee = state.glwb_base if policy.glwb else 0
        annual *= account.lapse_factor(policy.dynamic_lapse, guarantee, state.account_mid_month)
    state.lapse_rate = life.lapsing_share(policy, month, annual)


indexed_annuity = Product(
    name="indexed_annuity",
    standard="vm22",
    policy=IndexedAnnuityPolicy,
    state=IndexedAnnuityState,
    separate_account=False,
    opening=[
        life.set_price_level,
        open_account,
        crediting.open_fixed_rate,
        glwb.open_rider,
        indexing.open_segments,
        indexing.set_credit_rate,
        indexing.settle_opening_segment,
    ],
    monthly=[
        indexing.settle_options,
        glwb.step_up,
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        add_premium_bonus,
        glwb.add_premium_to_base,
        withdraw_for_life,
        withdraw_in_part,
        reduce_base,
        charge_rider_fee,
        roll_minimum_value,
        *indexing.INVESTING,
        crediting.declare_fixed_rate,
        indexing.credit_fixed_account,
        indexing.follow_index,
        indexing.set_credit_rate,
        indexing.credit_segment,
        life.set_mortality_rate,
        life.die,
        pay_death_benefit,
        life.pay_claim_expenses,
        adjust_for_market,
        lapse_dynamically,
        glwb.keep_if_spent,
        life.lapse,
        pay_surrenders,
        glwb.add_bonus,
    ],
    maturity=[indexing.settle_options, pay_maturity_benefit],
)
