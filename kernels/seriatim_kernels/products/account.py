"""The separate account that variable life and variable annuities both keep."""

from seriatim_kernels import Fund, Month, fund, number, rate
from seriatim_kernels.products.life import LifePolicy, LifeState


class AccountPolicy(LifePolicy):
    account_value: float = number("per policy, on the valuation date", zero_before_issue=True)
    fund: Fund = fund("the scenario column that the account earns")
    premium_load: float = rate("share of premium kept from the account", default=0)
    account_fee: float = rate("annual share of the account", default=0, high=0.5)
    surrender_charge: float = rate("share of the account", default=0, by_policy_year=True)


class AccountState(LifeState):
    interest: float
    """Per policy, for the whole month, on the account after charges."""
    account_mid_month: float
    """Per policy: what those who die or lapse have in their account."""


def open_account(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.account = policy.account_value
    state.cash_value = state.account * (1 - policy.surrender_charge)


def invest_premium(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.account += state.premium * (1 - policy.premium_load)


def earn_interest(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.interest = state.account * month.total_return(policy.fund)
    state.account_mid_month = state.account + state.interest / 2
    state.account += state.interest


def pay_surrenders(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    state.surrender_benefits = state.lapses * state.account_mid_month * (1 - policy.surrender_charge)


def count_fund_income(policy: AccountPolicy, month: Month, state: AccountState) -> None:
    """Those who stay earn the month's interest, and those who left earned half of it."""
    state.fund_income = state.interest * (state.policies + (state.deaths + state.lapses) / 2)
