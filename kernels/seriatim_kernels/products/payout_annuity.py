"""The payout annuity: an income on one life or two, with a period certain or a refund."""

from seriatim_kernels import Month, Product, balance, choice, flag, group, number, output, rate, whole
from seriatim_kernels.products.features import joint, life
from seriatim_kernels.products.features.life import MONTHS_BETWEEN_PAYMENTS

CASH, INSTALMENT = range(2)


class Refund:
    kind: float = choice(
        "how heirs are paid", {"cash": CASH, "instalment": INSTALMENT, "installment": INSTALMENT}
    )
    amount: float = number("the part of the price not yet paid back, per policy", cover="for life")


class PayoutAnnuityPolicy(joint.JointPolicy):
    face_amount: float = number("used only in control totals", default=0)
    premium: float = number("amount of each premium", default=0)
    payment: float = number("the next payment due, per policy", role="lifetime income")
    payment_mode: float = choice("how often the annuity is paid", MONTHS_BETWEEN_PAYMENTS)
    in_arrears: bool = flag("whether each period is paid at its end")
    payment_increase: float = rate("growth after each year of payments", default=0, high=0.2)
    deferral_years: float = whole("policy years before the first period", default=0, high=150)
    certain_years: float = whole(
        "years paid even after death", default=0, high=150, cover="as long", after_years="deferral_years"
    )
    refund: Refund | None = group(Refund)


class PayoutAnnuityState(joint.JointState):
    payment: float = balance("the next payment, per policy")
    vested: float = balance("the policies that lived to the first period, and so get the payments certain")
    refund: float = balance("the part of the price not yet paid back, per policy")
    annuity_payments: float = output("paid to annuitants and heirs; they count among maturity_benefits")
    payees: float
    """The living annuitants are paid and, in the period certain, so are the heirs of the others."""


def open_payments(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    state.payment = policy.payment
    state.vested = state.policies
    if policy.refund:
        if policy.certain_years > 0 and policy.refund.amount > 0:
            raise ValueError("an annuity has either certain_years or a refund.amount, so one must be 0")
        state.refund = policy.refund.amount


def payees_for(policy: PayoutAnnuityPolicy, state: PayoutAnnuityState, months_since_start: float) -> float:
    """Return how many are paid for a period: the living or, within the period certain, all who vested."""
    return state.vested if 0 <= months_since_start < 12 * policy.certain_years else state.policies


def payments_for(policy: PayoutAnnuityPolicy, state: PayoutAnnuityState, months_since_start: float) -> float:
    """Return what is paid for a period. No death reduces a payment that is certain, or a refund's part."""
    paid = payees_for(policy, state, months_since_start) * state.payment
    owed = min(state.payment, state.refund) if policy.refund else 0
    if policy.joint and months_since_start >= 12 * policy.certain_years:
        to_survivor = max(policy.joint.survivor_share * state.payment, owed)
        paid -= state.policies * state.second_only * (state.payment - to_survivor)
    if policy.refund and policy.refund.kind == INSTALMENT:
        paid += (state.vested - state.policies) * owed
    return paid


def add_premium_to_refund(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    """Add later premiums to the refund. The amount that the in-force gives already counts the first."""
    if policy.refund and month.policy_month > 0:
        state.refund += state.premium


def pay_annuity(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    since_start = month.policy_month - 12 * policy.deferral_years
    if since_start <= 0:
        state.vested = state.policies
    state.payees = payees_for(policy, state, since_start)
    if policy.refund and policy.refund.kind == INSTALMENT and state.refund > 0:
        state.payees = state.vested
    period_start = since_start - policy.payment_mode if policy.in_arrears else since_start
    if period_start >= 0 and period_start % policy.payment_mode == 0:
        state.annuity_payments = payments_for(policy, state, period_start)
        state.maturity_benefits = state.annuity_payments
        if policy.refund:
            state.refund = max(state.refund - state.payment, 0)
        if (period_start + policy.payment_mode) % 12 == 0:
            state.payment *= 1 + policy.payment_increase


def pay_refund(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    """Pay a cash refund on death. Instalments are paid at once before the first period and as cover ends."""
    if refund := policy.refund:
        if refund.kind == CASH or month.policy_month < 12 * policy.deferral_years:
            state.death_benefits = state.deaths * state.refund
        elif joint.is_last_month(policy, month):
            state.death_benefits = state.vested * state.refund


def pay_expenses(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    """Pay expenses on the heirs too, since they cost as much to pay as annuitants do."""
    heirs = (state.payees - state.policies) * policy.maintenance_expense / 12 * state.price_level
    life.pay_expenses(policy, month, state)
    state.expenses += heirs


def pay_last_period(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    if policy.in_arrears:
        pay_annuity(policy, month, state)


payout_annuity = Product(
    name="payout_annuity",
    standard="vm22",
    policy=PayoutAnnuityPolicy,
    state=PayoutAnnuityState,
    opening=[life.set_price_level, open_payments, joint.open_lives],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        add_premium_to_refund,
        pay_annuity,
        pay_expenses,
        life.set_mortality_rate,
        life.die,
        joint.wait_for_last_death,
        life.pay_claim_expenses,
        pay_refund,
    ],
    maturity=[pay_last_period],
)
