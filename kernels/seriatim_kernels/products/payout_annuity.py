"""The payout annuity: an income for life, for a period certain, or for the longer of the two."""

from seriatim_kernels import Month, Product, balance, choice, flag, number, output, rate, whole
from seriatim_kernels.products.features import life
from seriatim_kernels.products.features.life import MONTHS_BETWEEN_PAYMENTS, CoveredPolicy, LifeState


class PayoutAnnuityPolicy(CoveredPolicy):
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


class PayoutAnnuityState(LifeState):
    payment: float = balance("the next payment, per policy")
    vested: float = balance("the policies that lived to the first period, and so get the payments certain")
    annuity_payments: float = output("paid to annuitants and heirs; they count among maturity_benefits")
    payees: float
    """The living annuitants are paid and, in the period certain, so are the heirs of the others."""


def open_payments(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    state.payment = policy.payment
    state.vested = state.policies


def payees_for(policy: PayoutAnnuityPolicy, state: PayoutAnnuityState, months_since_start: float) -> float:
    """Return how many are paid for a period: the living or, within the period certain, all who vested."""
    return state.vested if 0 <= months_since_start < 12 * policy.certain_years else state.policies


def pay_annuity(policy: PayoutAnnuityPolicy, month: Month, state: PayoutAnnuityState) -> None:
    since_start = month.policy_month - 12 * policy.deferral_years
    if since_start <= 0:
        state.vested = state.policies
    state.payees = payees_for(policy, state, since_start)
    period_start = since_start - policy.payment_mode if policy.in_arrears else since_start
    if period_start >= 0 and period_start % policy.payment_mode == 0:
        state.annuity_payments = payees_for(policy, state, period_start) * state.payment
        state.maturity_benefits = state.annuity_payments
        if (period_start + policy.payment_mode) % 12 == 0:
            state.payment *= 1 + policy.payment_increase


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
    opening=[life.set_price_level, open_payments],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        pay_annuity,
        pay_expenses,
        life.set_mortality_rate,
        life.die,
    ],
    maturity=[pay_last_period],
)
