"""Variable universal life insurance: an account in funds pays for the cover, which lapses when it cannot."""

from seriatim_kernels import Month, Product, Table, group, monthly, number, table
from seriatim_kernels.products.features import account, funds, insurance, life
from seriatim_kernels.products.features.account import Corridor, corridor_minimum
from seriatim_kernels.products.features.funds import FundPolicy, FundState
from seriatim_kernels.products.features.insurance import InsurancePolicy, InsuranceState


class VariableLifePolicy(FundPolicy, InsurancePolicy):
    coi_table: Table = table("the rates that the cost of insurance is based on", same_as="mortality_table")
    coi_multiplier: float = number("multiple of the cost-of-insurance table", high=40)
    corridor: Corridor | None = group(Corridor)


class VariableLifeState(FundState, InsuranceState):
    charges: float
    """Each account pays these fees and this cost of insurance at the start of the month."""
    exhausted: bool
    """This is true if the account fell short of the charges."""


def death_benefit(policy: VariableLifePolicy, month: Month, account: float) -> float:
    return max(policy.face_amount, corridor_minimum(policy.corridor, month, account))


def take_charges(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    amount_at_risk = death_benefit(policy, month, state.account) - state.account
    cost_of_insurance = policy.coi_multiplier * monthly(month.q(policy.coi_table)) * amount_at_risk
    cost_of_insurance += insurance.extra_premium(policy, month, state) / 12
    funds.pay_fund_manager(policy, state)
    state.charges = state.account * funds.monthly_fee(policy) + cost_of_insurance
    state.exhausted = state.charges > state.account
    state.account = max(state.account - state.charges, 0)


def pay_death_benefit(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    state.death_benefits = state.deaths * death_benefit(policy, month, state.account_mid_month)


def lapse_all_if_exhausted(policy: VariableLifePolicy, month: Month, state: VariableLifeState) -> None:
    if state.exhausted:
        state.lapse_rate = 1


variable_life = Product(
    name="variable_life",
    standard="vm20",
    policy=VariableLifePolicy,
    state=VariableLifeState,
    opening=[life.set_price_level, account.open_account, funds.set_opening_mix],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        funds.pay_trail_commission,
        life.pay_expenses,
        account.invest_premium,
        take_charges,
        funds.rebalance,
        funds.earn_returns,
        life.set_mortality_rate,
        insurance.add_flat_extra,
        life.die,
        pay_death_benefit,
        insurance.pay_riders,
        life.pay_claim_expenses,
        life.set_lapse_rate,
        lapse_all_if_exhausted,
        life.lapse,
        account.pay_surrenders,
        funds.count_fund_income,
    ],
    maturity=[account.pay_account],
)
