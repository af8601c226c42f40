"""The variable annuity: an account in funds, with optional guarantees on death, for life and at maturity."""

import math
from collections.abc import Mapping
from typing import Any

from seriatim_kernels import Month, Product, balance, clamp, monthly, monthly_growth, where
from seriatim_kernels.dsl.inputs import choice, flag, number, rate, whole
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import account, delta_hedge, fixed_account, funds, glwb, life
from seriatim_kernels.products.features.glwb import Rider

PROPORTIONAL, DOLLAR_FOR_DOLLAR = range(2)
ADJUSTMENTS = {"proportional": PROPORTIONAL, "dollar_for_dollar": DOLLAR_FOR_DOLLAR}


class DeathRider(Rider):
    adjustment: float = choice(
        "how withdrawals reduce the base",
        ADJUSTMENTS,
        "proportional",
        same_as="withdrawal_adjustment",
        adjustment=True,
    )


class Ratchet(DeathRider):
    to_age: float = whole("attained age of the last anniversary that counts")


class Rollup(DeathRider):
    to_age: float = whole("attained age at which growth stops")
    rate: float = rate("annual growth of the base", high=0.2)


class VariableAnnuityPolicy(delta_hedge.HedgedPolicy):
    withdrawal_adjustment: float = choice(
        "how withdrawals reduce the guarantee", ADJUSTMENTS, "proportional", adjustment=True
    )
    partial_withdrawals: account.PartialWithdrawals | None = group(account.PartialWithdrawals)
    ratchet: Ratchet | None = group(Ratchet)
    rollup: Rollup | None = group(Rollup)
    premium: float = number("amount of each premium", default=0)
    gmdb: bool = flag("whether the death benefit is at least the face amount")
    gmab: bool = flag("whether the maturity benefit is at least the face amount")
    dynamic_lapse: account.DynamicLapse | None = group(account.DynamicLapse)


class VariableAnnuityState(delta_hedge.HedgedState):
    """The balances and the intermediate amounts are per policy."""

    guarantee: float = balance("the face amount, less what withdrawals have taken off it")
    ratchet_base: float = balance()
    rollup_base: float = balance()
    rider_fees: float

    @staticmethod
    def derived_totals(start: Mapping[str, Any], end: Mapping[str, Any], matures: bool) -> dict[str, Any]:
        """Return the claims on the guarantees, which are what the benefits pay beyond the accounts."""
        if matures:
            name, claims = "gmab_claims", end["maturity_benefits"] - start["policies"] * start["account"]
        else:
            released = end.get("deaths", math.nan) * end.get("account_mid_month", end["account"])
            name, claims = "gmdb_claims", end["death_benefits"] - released
        claims = where(claims < 0, 0, claims)
        return {name: claims, "guarantee_claims": claims + end["guaranteed_withdrawal_claims"]}


def riders_of(policy: VariableAnnuityPolicy) -> dict[str, Rider]:
    """Return the riders that the plan has, keyed by the name of each one's base in the state."""
    names = ("ratchet", "rollup", "glwb")
    return {f"{name}_base": rider for name in names if (rider := getattr(policy, name))}


def death_riders(policy: VariableAnnuityPolicy) -> dict[str, DeathRider]:
    return {f"{name}_base": rider for name in ("ratchet", "rollup") if (rider := getattr(policy, name))}


def kept_after(state: VariableAnnuityState, withdrawal: float) -> float:
    return 1 - withdrawal / state.account if state.account > 0 else 1


def withdraw(
    policy: VariableAnnuityPolicy, state: VariableAnnuityState, amount: float, claim: float = 0
) -> None:
    """Withdraw an amount, and reduce the guarantee and the death benefit bases.

    Dollar for dollar, they also lose the `claim` that the insurer pays on top.
    """
    kept = kept_after(state, amount)
    riders = {base: rider.adjustment for base, rider in death_riders(policy).items()}
    for base, adjustment in {"guarantee": policy.withdrawal_adjustment, **riders}.items():
        before = getattr(state, base)
        setattr(
            state,
            base,
            where(adjustment == DOLLAR_FOR_DOLLAR, max(before - amount - claim, 0), before * kept),
        )
    account.withdraw(state, amount)


def open_bases(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    state.guarantee = policy.face_amount
    for base, rider in death_riders(policy).items():
        setattr(state, base, rider.base)
    glwb.open_rider(policy, month, state)


def step_up(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if policy.ratchet and account.is_anniversary(month) and month.age <= policy.ratchet.to_age:
        state.ratchet_base = max(state.ratchet_base, state.account)
    glwb.step_up(policy, month, state)


def add_premium_to_bases(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Add later premiums to the bases. The base that the in-force gives already counts the first."""
    for base in riders_of(policy):
        setattr(state, base, getattr(state, base) + (state.premium if month.policy_month > 0 else 0))


def withdraw_for_life(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Take the guaranteed withdrawal from the account. The insurer pays what the account cannot."""
    if policy.glwb:
        glwb.claim_income(policy, month, state)
        withdraw(policy, state, state.glwb_withdrawal, state.glwb_claim)


def withdraw_in_part(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if policy.partial_withdrawals:
        state.partial_withdrawal = state.account * monthly(policy.partial_withdrawals.rate)
        if policy.glwb:
            state.glwb_base *= kept_after(state, state.partial_withdrawal)
        withdraw(policy, state, state.partial_withdrawal)


def charge_fee(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    funds.pay_fund_manager(policy, state)
    state.account *= 1 - funds.monthly_fee(policy)


def charge_rider_fees(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if riders := riders_of(policy):
        due = sum(getattr(state, base) * (rider.fee / 12) for base, rider in riders.items())
        state.rider_fees = min(due, state.account)
        state.account -= state.rider_fees
        if policy.fixed_account:  # It pays what the funds cannot.
            rest = min(due - state.rider_fees, state.fixed_value)
            state.fixed_value -= rest
            state.rider_fees += rest


def set_hedge_target(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Hedge each guarantee as a put. Those who die within the term are taken to die at the median time."""
    if rule := policy.delta_hedge:
        survival = delta_hedge.survival(policy, month)
        delta = delta_hedge.income_delta(rule, policy, month, state)
        if policy.gmab:
            years = delta_hedge.years_left(policy, month)
            delta += survival * delta_hedge.put_delta(rule, policy, month, state, state.guarantee, years)
        if death_riders(policy) or policy.gmdb:
            years = delta_hedge.years_until(policy, month, (1 + survival) / 2)
            strike = max(where(policy.gmdb, state.guarantee, 0), state.ratchet_base)
            if rollup := policy.rollup:
                growth = (1 + rollup.rate) ** clamp(rollup.to_age - month.age, 0, years)
                strike = max(strike, state.rollup_base * growth)
            delta += (1 - survival) * delta_hedge.put_delta(rule, policy, month, state, strike, years)
        state.hedge_target = state.policies * (rule.share * rule.beta) * max(delta, -state.account)


def pay_death_benefit(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    bases = [getattr(state, base) for base in death_riders(policy)]
    guarantee = state.guarantee if policy.gmdb else 0
    state.death_benefits = state.deaths * max(guarantee, *bases, state.account_mid_month)


def lapse_dynamically(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Set the lapse rate, which falls as the greatest guarantee rises against the account."""
    factor = 1.0
    if rule := policy.dynamic_lapse:
        guarantee = max(getattr(state, base) for base in ["guarantee", *riders_of(policy)])
        factor = account.lapse_factor(rule, guarantee, state.account_mid_month)
    state.lapse_rate = life.lapsing_share(policy, month, policy.lapse_rate * factor)


def roll_up(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if policy.rollup:
        state.rollup_base *= monthly_growth(policy.rollup.rate) if month.age < policy.rollup.to_age else 1
    glwb.add_bonus(policy, month, state)


def pay_maturity_benefit(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    guarantee = state.guarantee if policy.gmab else 0
    state.maturity_benefits = state.policies * max(guarantee, state.account)


variable_annuity = Product(
    name="variable_annuity",
    standard="vm21",
    policy=VariableAnnuityPolicy,
    state=VariableAnnuityState,
    opening=[
        life.set_price_level,
        account.open_account,
        funds.set_opening_mix,
        fixed_account.open_fixed_account,
        open_bases,
    ],
    monthly=[
        step_up,
        life.collect_premium,
        life.pay_commissions,
        funds.pay_trail_commission,
        life.pay_expenses,
        account.invest_premium,
        add_premium_to_bases,
        withdraw_for_life,
        withdraw_in_part,
        fixed_account.set_aside,
        charge_fee,
        charge_rider_fees,
        funds.rebalance,
        set_hedge_target,
        funds.earn_returns,
        fixed_account.credit_interest,
        life.set_mortality_rate,
        life.die,
        life.pay_claim_expenses,
        pay_death_benefit,
        lapse_dynamically,
        glwb.keep_if_spent,
        life.lapse,
        account.pay_surrenders,
        funds.count_fund_income,
        roll_up,
    ],
    maturity=[pay_maturity_benefit],
)
