"""The inputs and events of a policyholder's account, whether it is in funds or is credited with interest."""

from seriatim_kernels import AgeTable, Month, age_table, clamp, number, rate
from seriatim_kernels.products.features.life import LifePolicy, LifeState


class Corridor:
    factors: AgeTable = age_table("least death benefit over account", default="irc_7702", low=1, high=50)


class PartialWithdrawals:
    rate: float = rate("annual share of the account, free of charge", by_policy_year=True, percent_from=0.5)


class DynamicLapse:
    slope: float = number("fall in the factor per unit of guarantee over account", low=-1000, high=1000)
    threshold: float = number("guarantee over account at which the factor is 1", high=1000)
    floor: float = number("least factor", high=1000)
    cap: float = number("greatest factor", high=1000, not_below="floor")


class AccountPolicy(LifePolicy):
    account_value: float = number("per policy, on the valuation date", zero_before_issue=True)
    premium_load: float = rate("share of premium kept from the account", default=0, percent_from=1)
    surrender_charge: float = rate("share of the account", default=0, by_policy_year=True, percent_from=1)


class AccountState(LifeState):
    interest: float
    """Each account earns this over the whole month, after its charges."""
    account_mid_month: float
    """Those who die or lapse in the month have this in their account."""
    partial_withdrawal: float
    """Each policy withdraws this at the start of the month."""


def open_account(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.account = policy.account_value
    state.cash_value = state.account * (1 - policy.surrender_charge)


def invest_premium(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.account += state.premium * (1 - policy.premium_load)


def withdraw(state: AccountState, amount: float) -> None:
    """Pay an amount per policy out of the account. It counts among the surrender benefits."""
    state.account -= amount
    state.surrender_benefits += state.policies * amount


def grow(state: AccountState, monthly_return: float) -> None:
    earn(state, state.account * monthly_return)


def earn(state: AccountState, interest: float) -> None:
    """Credit the month's interest to the account. Those who leave in the month earn half of it."""
    state.interest = interest
    state.account_mid_month = state.account + state.interest / 2
    state.account += state.interest


def lapse_factor(rule: DynamicLapse, guarantee: float, account: float) -> float:
    """Return the multiple of the lapse rate, which falls as a guarantee rises against the account."""
    if account > 0:
        intercept = 1 + rule.slope * rule.threshold
        return clamp(intercept - rule.slope * guarantee / account, rule.floor, rule.cap)
    return rule.floor


def pay_surrenders(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.surrender_benefits += state.lapses * state.account_mid_month * (1 - policy.surrender_charge)


def pay_account(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.maturity_benefits = state.policies * state.account


def is_anniversary(month: Month) -> bool:
    return month.policy_month % 12 == 0 and month.policy_month > 0


def corridor_minimum(corridor: Corridor | None, month: Month, account: float) -> float:
    """Return the least death benefit with which an account counts as life insurance for tax."""
    return account * month.at_age(corridor.factors) if corridor else account
