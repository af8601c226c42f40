"""Return-of-premium term insurance: term that refunds its premiums to those who outlive a period."""

from seriatim_kernels import Month, Product, balance, number, rate, whole
from seriatim_kernels.products.features import life
from seriatim_kernels.products.term import TermPolicy, TermState, collect_premium, find_arrears, term


class ReturnOfPremiumPolicy(TermPolicy):
    refundable_premiums: float = number("paid by the valuation date, per policy", zero_before_issue=True)
    refund_years: float = whole("policy years until the refund", low=1, cover="as long")
    surrender_share: float = rate("share of premiums that a lapse returns", by_policy_year=True)


class ReturnOfPremiumState(TermState):
    refundable: float = balance("the base policy's premiums so far, per policy")
    surrender_value: float = balance("per policy, at the end of the month")


def refund_after(policy: ReturnOfPremiumPolicy, state: ReturnOfPremiumState, months: float) -> float:
    """Return the refund to an owner who leaves after this many policy months."""
    return state.refundable * (policy.surrender_share if months < 12 * policy.refund_years else 1)


def open_refund(policy: ReturnOfPremiumPolicy, month: Month, state: ReturnOfPremiumState) -> None:
    state.refundable = policy.refundable_premiums * (month.policy_month <= 12 * policy.refund_years)
    state.cash_value = state.surrender_value = refund_after(policy, state, month.policy_month)


def pay_refund(policy: ReturnOfPremiumPolicy, month: Month, state: ReturnOfPremiumState) -> None:
    if month.policy_month == 12 * policy.refund_years:
        state.maturity_benefits = state.policies * state.refundable
        state.refundable = 0


def add_to_refund(policy: ReturnOfPremiumPolicy, month: Month, state: ReturnOfPremiumState) -> None:
    state.refundable += state.premium * (month.policy_year <= policy.refund_years)


def pay_surrenders(policy: ReturnOfPremiumPolicy, month: Month, state: ReturnOfPremiumState) -> None:
    state.surrender_value = refund_after(policy, state, month.policy_month + 1)
    leaving = state.lapses + state.shock_lapses if policy.post_level else state.lapses
    state.surrender_benefits = leaving * state.surrender_value


def pay_survivors(policy: ReturnOfPremiumPolicy, month: Month, state: ReturnOfPremiumState) -> None:
    state.maturity_benefits = state.policies * state.surrender_value


_billing = term.replace(collect_premium, with_=[collect_premium, add_to_refund])
return_of_premium_term = Product(
    name="return_of_premium_term",
    standard="vm20",
    policy=ReturnOfPremiumPolicy,
    state=ReturnOfPremiumState,
    opening=[life.set_price_level, find_arrears, open_refund],
    monthly=[pay_refund, *_billing.monthly, pay_surrenders],
    maturity=[pay_survivors],
)
