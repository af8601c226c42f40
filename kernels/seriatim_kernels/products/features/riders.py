"""The riders of a variable annuity: ratchet and roll-up death benefits, and lifetime withdrawals (GLWB)."""

from seriatim_kernels.dsl.functions import monthly, monthly_growth
from seriatim_kernels.dsl.inputs import AgeTable, age_table, choice, flag, group, number, rate, whole
from seriatim_kernels.dsl.product import Month
from seriatim_kernels.dsl.state import balance, output
from seriatim_kernels.products.features import account
from seriatim_kernels.products.features.account import PartialWithdrawals, is_anniversary
from seriatim_kernels.products.features.funds import FundPolicy, FundState
from seriatim_kernels.products.features.life import MONTHS_BETWEEN_PAYMENTS


class Rider:
    base: float = number("opening benefit base, per policy", same_as="face_amount", role="benefit base")
    fee: float = rate("annual share of the base", default=0, high=0.1, percent_from=0.05)


class Ratchet(Rider):
    to_age: float = whole("attained age of the last anniversary that counts")


class Rollup(Rider):
    to_age: float = whole("attained age at which growth stops")
    rate: float = rate("annual growth of the base", high=0.2)


class LifetimeWithdrawals(Rider):
    base: float = number("opening benefit base, per policy", same_as="face_amount", role="lifetime income")
    start_age: float = whole("attained age at which withdrawals begin", high=150, cover="for life")
    withdrawal_rates: AgeTable = age_table("annual share of the base", high=0.25, from_age="start_age")
    locked_rate: float = rate("the rate if withdrawals have begun, or else 0", default=0, high=0.25)
    mode: float = choice("how often withdrawals are taken", MONTHS_BETWEEN_PAYMENTS, "monthly")
    bonus: float = rate("growth of the base in a year of waiting", default=0, high=0.2, by_policy_year=True)
    step_up: bool = flag("whether the base rises to the account on anniversaries")


class RiderPolicy(FundPolicy):
    partial_withdrawals: PartialWithdrawals | None = group(PartialWithdrawals)
    ratchet: Ratchet | None = group(Ratchet)
    rollup: Rollup | None = group(Rollup)
    glwb: LifetimeWithdrawals | None = group(LifetimeWithdrawals)


class RiderState(FundState):
    """The state of a policy with riders. Its balances and intermediate amounts are per policy."""

    guarantee: float = balance("the face amount, less what withdrawals have taken off it")
    ratchet_base: float = balance()
    rollup_base: float = balance()
    glwb_base: float = balance()
    glwb_rate: float = balance("the rate of withdrawal, or 0 until the first one fixes it")
    glwb_withdrawal: float
    """The account pays this part of the month's guaranteed withdrawal."""
    glwb_claim: float
    """The insurer pays the rest."""
    rider_fees: float
    guaranteed_withdrawals: float = output("lifetime withdrawals, whether the account or the insurer pays")
    guaranteed_withdrawal_claims: float = output("the insurer's part; it counts among maturity_benefits")


def riders_of(
    policy: RiderPolicy, names: tuple[str, ...] = ("ratchet", "rollup", "glwb")
) -> dict[str, Rider]:
    """Return the riders that the plan has, keyed by the name of each one's base in the state."""
    return {f"{name}_base": rider for name in names if (rider := getattr(policy, name))}


def death_bases(policy: RiderPolicy) -> list[str]:
    return list(riders_of(policy, ("ratchet", "rollup")))


def withdraw(state: RiderState, amount: float, bases: list[str]) -> None:
    """Withdraw an amount, and reduce the guarantee and these bases in the same proportion as the account."""
    kept = 1 - amount / state.account if state.account > 0 else 1
    for base in ["guarantee", *bases]:
        setattr(state, base, getattr(state, base) * kept)
    account.withdraw(state, amount)


def open_bases(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    state.guarantee = policy.face_amount
    for base, rider in riders_of(policy).items():
        setattr(state, base, rider.base)
    if policy.glwb:
        state.glwb_rate = policy.glwb.locked_rate


def step_up(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    """On an anniversary, raise the ratchet's base and a stepping GLWB's base to the account."""
    if policy.ratchet and is_anniversary(month) and month.age <= policy.ratchet.to_age:
        state.ratchet_base = max(state.ratchet_base, state.account)
    if policy.glwb and is_anniversary(month) and policy.glwb.step_up:
        state.glwb_base = max(state.glwb_base, state.account)


def add_premium_to_bases(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    """Add later premiums to the bases. The base that the in-force gives already counts the first."""
    for base in riders_of(policy):
        setattr(state, base, getattr(state, base) + (state.premium if month.policy_month > 0 else 0))


def withdraw_for_life(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    """Take the guaranteed withdrawal from the account. The insurer pays what the account cannot."""
    if glwb := policy.glwb:
        due = month.policy_month % glwb.mode == 0
        if due and state.glwb_rate == 0 and month.age >= glwb.start_age:
            state.glwb_rate = month.at_age(glwb.withdrawal_rates)
        amount = state.glwb_base * state.glwb_rate * (glwb.mode / 12 * due)
        state.glwb_withdrawal = min(amount, state.account)
        state.glwb_claim = amount - state.glwb_withdrawal
        state.guaranteed_withdrawals = state.policies * amount
        state.guaranteed_withdrawal_claims = state.policies * state.glwb_claim
        state.maturity_benefits += state.guaranteed_withdrawal_claims
        withdraw(state, state.glwb_withdrawal, death_bases(policy))


def withdraw_in_part(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    if policy.partial_withdrawals:
        state.partial_withdrawal = state.account * monthly(policy.partial_withdrawals.rate)
        withdraw(state, state.partial_withdrawal, list(riders_of(policy)))


def charge_rider_fees(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    if riders := riders_of(policy):
        due = sum(getattr(state, base) * (rider.fee / 12) for base, rider in riders.items())
        state.rider_fees = min(due, state.account)
        state.account -= state.rider_fees


def keep_if_spent(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    """Stop lapses once the account is spent, since an owner would give up a lifetime income for nothing."""
    if policy.glwb and state.account <= 0:
        state.lapse_rate = 0


def roll_up(policy: RiderPolicy, month: Month, state: RiderState) -> None:
    """Grow the roll-up's base and, at the end of a year without withdrawals, add the GLWB's bonus."""
    if policy.rollup:
        state.rollup_base *= monthly_growth(policy.rollup.rate) if month.age < policy.rollup.to_age else 1
    if policy.glwb and month.policy_month % 12 == 11 and state.glwb_rate == 0:
        state.glwb_base *= 1 + policy.glwb.bonus
