"""Variable universal life: an account that pays for its own insurance, and lapses when it cannot."""

from seriatim_kernels import Month, Product, monthly, number
from seriatim_kernels.products import account, life
from seriatim_kernels.products.account import AccountPolicy, AccountState


class VariableLifePolicy(AccountPolicy):
    coi_multiplier: float = number("cost of insurance, as a multiple of table mortality", high=40)


class VariableLifeState(AccountState):
    charges: float
    """Per policy, due at the start of the month: the fee and the cost of insurance."""
    exhausted: bool
    """Whether the account fell short of the charges."""


def take_charges(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    amount_at_risk = max(policy.face_amount - state.account, 0)
    cost_of_insurance = policy.coi_multiplier * monthly(month.q(policy.mortality_table)) * amount_at_risk
    state.charges = state.account * (policy.account_fee / 12) + cost_of_insurance
    state.exhausted = state.charges > state.account
    state.account = max(state.account - state.charges, 0)


def pay_death_benefit(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    state.death_benefits = state.deaths * max(policy.face_amount, state.account_mid_month)


def lapse_all_if_exhausted(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    if state.exhausted:
        state.lapse_rate = 1


def pay_account(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    state.maturity_benefits = state.policies * state.account


variable_life = Product(
    name="variable_life",
    standard="vm20",
    policy=VariableLifePolicy,
    state=VariableLifeState,
    opening=[life.set_price_level, account.open_account],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        take_charges,
        account.earn_interest,
        life.die,
        pay_death_benefit,
        life.set_lapse_rate,
        lapse_all_if_exhausted,
        life.lapse,
        account.pay_surrenders,
        account.count_fund_income,
    ],
    maturity=[pay_account],
)
