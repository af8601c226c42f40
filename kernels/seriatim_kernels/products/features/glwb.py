"""The guaranteed lifetime withdrawal benefit (GLWB), a rider that pays an income even from a spent account.

Each function does nothing for a plan without the rider. The product takes the withdrawal and the fee out of
its own account, since only it knows what else they reduce.
"""

from seriatim_kernels import Month, balance, output, where
from seriatim_kernels.dsl.inputs import AgeTable, age_table, choice, flag, number, rate, whole
from seriatim_kernels.dsl.policy import group, repeated
from seriatim_kernels.products.features import account, life
from seriatim_kernels.products.features.account import AccountPolicy, AccountState


class Rider:
    base: float = number("opening benefit base, per policy", same_as="face_amount", role="benefit base")
    fee: float = rate("annual share of the base", default=0, high=0.1, percent_from=0.05)


class LifetimeWithdrawals(Rider):
    start_age: float = whole("attained age at which withdrawals begin", high=150, cover="for life")
    withdrawal_rates: AgeTable = age_table(
        "annual share of the base", high=0.25, from_age="start_age", role="lifetime income"
    )
    locked_rate: float = rate("the rate if withdrawals have begun, or else 0", default=0, high=0.25)
    mode: float = choice("how often withdrawals are taken", life.MONTHS_BETWEEN_PAYMENTS, "monthly")
    bonus: float = rate("growth of the base in a year of waiting", default=0, high=0.2, by_policy_year=True)
    step_up: bool = flag("whether the base rises to the account on anniversaries")


class Cohort:
    """A share of the policies that waits longer than `glwb.start_age`, at which the rest begin."""

    start_age: float = whole("attained age at which withdrawals begin, or 999 for never")
    share: float = rate("share of the policies at issue", part_of="policy_count")


class GlwbPolicy(AccountPolicy):
    glwb: LifetimeWithdrawals | None = group(LifetimeWithdrawals)
    cohorts: tuple[Cohort, ...] = repeated(Cohort, "cohort")


class GlwbState(AccountState):
    glwb_base: float = balance("the benefit base, per policy")
    glwb_rate: float = balance("the rate of withdrawal, or 0 until the first one fixes it")
    glwb_withdrawal: float
    """Each account pays this part of the month's guaranteed withdrawal."""
    glwb_claim: float
    """The insurer pays the rest."""
    guaranteed_withdrawals: float = output("lifetime withdrawals, whether the account or the insurer pays")
    guaranteed_withdrawal_claims: float = output("the insurer's part; it counts among maturity_benefits")


def open_rider(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    if policy.glwb:
        state.glwb_base = policy.glwb.base
        state.glwb_rate = policy.glwb.locked_rate
    elif policy.cohorts:
        raise ValueError("cohorts say when lifetime withdrawals begin, so the plan needs glwb too")


def step_up(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    if policy.glwb and account.is_anniversary(month) and policy.glwb.step_up:
        state.glwb_base = max(state.glwb_base, state.account)


def add_premium_to_base(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    """Add later premiums to the base. The base that the in-force gives already counts the first."""
    if policy.glwb:
        state.glwb_base += state.premium if month.policy_month > 0 else 0


def chooses_income(policy: GlwbPolicy, month: Month, state: GlwbState) -> bool:
    """Return whether the owner's cohort has stopped waiting. No one waits once the account is spent."""
    # The model projects a row once for each cohort, and puts that cohort's age in the first place.
    return not policy.cohorts or month.age >= policy.cohorts[0].start_age or state.account <= 0


def claim_income(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    """Start the income once the owner chooses to, and pay all of it."""
    if policy.glwb:
        start_income(policy, month, state, chooses_income(policy, month, state))
        pay_income(policy, month, state)


def start_income(policy: GlwbPolicy, month: Month, state: GlwbState, is_chosen: bool) -> None:
    """Fix the rate of withdrawal, if the owner may take a first payment now and chooses to."""
    if glwb := policy.glwb:
        due = month.policy_month % glwb.mode == 0
        if due and month.age >= glwb.start_age:
            first_rate = where(is_chosen, month.at_age(glwb.withdrawal_rates), 0)
            state.glwb_rate = where(state.glwb_rate > 0, state.glwb_rate, first_rate)


def pay_income(policy: GlwbPolicy, month: Month, state: GlwbState, share: float | None = None) -> None:
    """Pay the part of the income that the account cannot. The product then withdraws `glwb_withdrawal`.

    The owner takes the most that is guaranteed, or else this `share` of it.
    """
    if glwb := policy.glwb:
        due = month.policy_month % glwb.mode == 0
        amount = state.glwb_base * state.glwb_rate * (glwb.mode / 12 * due)
        amount = amount if share is None else amount * share
        state.glwb_withdrawal = min(amount, state.account)
        state.glwb_claim = amount - state.glwb_withdrawal
        state.guaranteed_withdrawals = state.policies * amount
        state.guaranteed_withdrawal_claims = state.policies * state.glwb_claim
        state.maturity_benefits += state.guaranteed_withdrawal_claims


def keep_if_spent(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    """Stop lapses once the account is spent, since an owner would give up a lifetime income for nothing."""
    if policy.glwb and state.account <= 0:
        state.lapse_rate = 0


def add_bonus(policy: GlwbPolicy, month: Month, state: GlwbState) -> None:
    if policy.glwb and month.policy_month % 12 == 11:
        state.glwb_base *= where(state.glwb_rate > 0, 1, 1 + policy.glwb.bonus)
