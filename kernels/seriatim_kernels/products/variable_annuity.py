"""The variable annuity: an account in funds, with optional guarantees on death, for life and at maturity."""

from seriatim_kernels import Month, Product, balance, clamp, monthly, monthly_growth
from seriatim_kernels.dsl.inputs import flag, group, number, rate, whole
from seriatim_kernels.products.features import account, funds, glwb, life
from seriatim_kernels.products.features.glwb import Rider


class Ratchet(Rider):
    to_age: float = whole("attained age of the last anniversary that counts")


class Rollup(Rider):
    to_age: float = whole("attained age at which growth stops")
    rate: float = rate("annual growth of the base", high=0.2)


class DynamicLapse:
    slope: float = number("fall in the factor per unit of guarantee over account", low=-1000, high=1000)
    threshold: float = number("guarantee over account at which the factor is 1", high=1000)
    floor: float = number("least factor", high=1000)
    cap: float = number("greatest factor", high=1000, not_below="floor")


class VariableAnnuityPolicy(glwb.GlwbPolicy, funds.FundPolicy):
    partial_withdrawals: account.PartialWithdrawals | None = group(account.PartialWithdrawals)
    ratchet: Ratchet | None = group(Ratchet)
    rollup: Rollup | None = group(Rollup)
    premium: float = number("amount of each premium", default=0)
    gmdb: bool = flag("whether the death benefit is at least the face amount")
    gmab: bool = flag("whether the maturity benefit is at least the face amount")
    dynamic_lapse: DynamicLapse | None = group(DynamicLapse)


class VariableAnnuityState(glwb.GlwbState, funds.FundState):
    """The balances and the intermediate amounts are per policy."""

    guarantee: float = balance("the face amount, less what withdrawals have taken off it")
    ratchet_base: float = balance()
    rollup_base: float = balance()
    rider_fees: float


def riders_of(policy: VariableAnnuityPolicy) -> dict[str, Rider]:
    """Return the riders that the plan has, keyed by the name of each one's base in the state."""
    names = ("ratchet", "rollup", "glwb")
    return {f"{name}_base": rider for name in names if (rider := getattr(policy, name))}


def death_bases(policy: VariableAnnuityPolicy) -> list[str]:
    return [base for base in riders_of(policy) if base != "glwb_base"]


def withdraw(state: VariableAnnuityState, amount: float, bases: list[str]) -> None:
    """Withdraw an amount, and reduce the guarantee and these bases in the same proportion as the account."""
    kept = 1 - amount / state.account if state.account > 0 else 1
    for base in ["guarantee", *bases]:
        setattr(state, base, getattr(state, base) * kept)
    account.withdraw(state, amount)


def open_bases(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    state.guarantee = policy.face_amount
    for base in death_bases(policy):
        setattr(state, base, riders_of(policy)[base].base)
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
        withdraw(state, state.glwb_withdrawal, death_bases(policy))


def withdraw_in_part(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if policy.partial_withdrawals:
        state.partial_withdrawal = state.account * monthly(policy.partial_withdrawals.rate)
        withdraw(state, state.partial_withdrawal, list(riders_of(policy)))


def charge_fee(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    funds.pay_fund_manager(policy, state)
    state.account *= 1 - funds.monthly_fee(policy)


def charge_rider_fees(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    if riders := riders_of(policy):
        due = sum(getattr(state, base) * (rider.fee / 12) for base, rider in riders.items())
        state.rider_fees = min(due, state.account)
        state.account -= state.rider_fees


def pay_death_benefit(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    bases = [getattr(state, base) for base in death_bases(policy)]
    guarantee = state.guarantee if policy.gmdb else 0
    state.death_benefits = state.deaths * max(guarantee, *bases, state.account_mid_month)


def lapse_dynamically(policy: VariableAnnuityPolicy, month: Month, state: VariableAnnuityState) -> None:
    """Set the lapse rate, which falls as the greatest guarantee rises against the account."""
    rule = policy.dynamic_lapse
    if not rule:
        factor = 1.0
    elif state.account_mid_month > 0:
        guarantee = max(getattr(state, base) for base in ["guarantee", *riders_of(policy)])
        intercept = 1 + rule.slope * rule.threshold
        factor = clamp(intercept - rule.slope * guarantee / state.account_mid_month, rule.floor, rule.cap)
    else:
        factor = rule.floor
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
    opening=[life.set_price_level, account.open_account, funds.set_opening_mix, open_bases],
    monthly=[
        step_up,
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        add_premium_to_bases,
        withdraw_for_life,
        withdraw_in_part,
        charge_fee,
        charge_rider_fees,
        funds.rebalance,
        funds.earn_returns,
        life.set_mortality_rate,
        life.die,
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
