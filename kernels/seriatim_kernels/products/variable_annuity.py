"""The variable annuity: an account in funds, with optional guarantees on death, for life and at maturity."""

from seriatim_kernels.dsl.functions import clamp
from seriatim_kernels.dsl.inputs import flag, group, number
from seriatim_kernels.dsl.product import Month, Product
from seriatim_kernels.products.features import account, funds, life, riders
from seriatim_kernels.products.features.riders import RiderPolicy, RiderState


class DynamicLapse:
    slope: float = number("fall in the factor per unit of guarantee over account", low=-1000, high=1000)
    threshold: float = number("guarantee over account at which the factor is 1", high=1000)
    floor: float = number("least factor", high=1000)
    cap: float = number("greatest factor", high=1000, not_below="floor")


class VariableAnnuityPolicy(RiderPolicy):
    premium: float = number("amount of each premium", default=0)
    gmdb: bool = flag("whether the death benefit is at least the face amount")
    gmab: bool = flag("whether the maturity benefit is at least the face amount")
    dynamic_lapse: DynamicLapse | None = group(DynamicLapse)


class VariableAnnuityState(RiderState):
    """The state of a variable annuity, which is that of its account and its riders."""


def charge_fee(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    funds.pay_fund_manager(policy, state)
    state.account *= 1 - funds.monthly_fee(policy)


def pay_death_benefit(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    bases = [getattr(state, base) for base in riders.death_bases(policy)]
    guarantee = state.guarantee if policy.gmdb else 0
    state.death_benefits = state.deaths * max(guarantee, *bases, state.account_mid_month)


def lapse_dynamically(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Set the lapse rate, which falls as the greatest guarantee rises against the account."""
    rule = policy.dynamic_lapse
    if not rule:
        factor = 1.0
    elif state.account_mid_month > 0:
        guarantee = max(getattr(state, base) for base in ["guarantee", *riders.riders_of(policy)])
        intercept = 1 + rule.slope * rule.threshold
        factor = clamp(intercept - rule.slope * guarantee / state.account_mid_month, rule.floor, rule.cap)
    else:
        factor = rule.floor
    state.lapse_rate = life.lapsing_share(policy, month, policy.lapse_rate * factor)


def pay_maturity_benefit(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    guarantee = state.guarantee if policy.gmab else 0
    state.maturity_benefits = state.policies * max(guarantee, state.account)


variable_annuity = Product(
    name="variable_annuity",
    standard="vm21",
    policy=VariableAnnuityPolicy,
    state=VariableAnnuityState,
    opening=[life.set_price_level, account.open_account, funds.set_opening_mix, riders.open_bases],
    monthly=[
        riders.step_up,
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        riders.add_premium_to_bases,
        riders.withdraw_for_life,
        riders.withdraw_in_part,
        charge_fee,
        riders.charge_rider_fees,
        funds.rebalance,
        funds.earn_returns,
        life.set_mortality_rate,
        life.die,
        pay_death_benefit,
        lapse_dynamically,
        riders.keep_if_spent,
        life.lapse,
        account.pay_surrenders,
        funds.count_fund_income,
        riders.roll_up,
    ],
    maturity=[pay_maturity_benefit],
)
