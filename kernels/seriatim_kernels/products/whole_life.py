"""Whole life and endowment insurance: guaranteed cash values, and perhaps dividends that buy more cover."""

from seriatim_kernels import Month, Product, balance, cash_flow, flag, group, number, rate, treasury, whole
from seriatim_kernels.products.features import insurance, life, loans
from seriatim_kernels.products.features.account import is_anniversary
from seriatim_kernels.products.features.crediting import annual_yield
from seriatim_kernels.products.features.loans import LoanPolicy, LoanState
from seriatim_kernels.products.term import (
    FixedPremiumPolicy,
    NetPremiumBasis,
    TermState,
    collect_premium,
    find_arrears,
)


class Dividends:
    scale: float = number("per 1,000 of face, at the policy year's end", high=1000, by_policy_year=True)
    prior_scale: float = number("the year before's", high=1000, by_policy_year=True, same_as="scale")


class DividendInterest:
    """The dividend moves with the gap between the rate that follows the market and the scale's own."""

    scale_rate: float = rate("the annual interest rate that the scale assumes", high=0.2)
    reference_yield: str = treasury("the yield that the dividend's rate follows")
    spread: float = rate("added to the yield", low=-0.1, high=0.1, percent_from=0.1)
    speed: float = rate("share of the way to its target that the rate moves each year")


class PaidUpAdditions:
    face_amount: float = number("per policy, on the valuation date", zero_before_issue=True)
    single_premium: float = number("per 1,000, at the year's start", low=1, high=1000, by_policy_year=True)
    cash_value: float = number("per 1,000, at the policy year's end", high=1000, by_policy_year=True)
    dividend_scale: float = number("per 1,000, at the policy year's end", high=1000, by_policy_year=True)
    share: float = rate("share of each dividend that buys additions; the rest is cash", default=1)


class CommissionersMethod(NetPremiumBasis):
    deficiency_reserve: bool = flag("whether net premiums are limited to the gross premiums", default=True)


class WholeLifePolicy(FixedPremiumPolicy, LoanPolicy):
    term_years: float = whole("years from issue after which the face amount is paid", default=999, low=1)
    cash_value: float = number("per 1,000 of face, at the policy year's end", high=1000, by_policy_year=True)
    cash_value_at_start: float = number(
        "per 1,000 of face, at the policy year's start", high=1000, by_policy_year=True, same_as="cash_value"
    )
    dividends: Dividends | None = group(Dividends)
    dividend_interest: DividendInterest | None = group(DividendInterest)
    paid_up_additions: PaidUpAdditions | None = group(PaidUpAdditions)
    npr: CommissionersMethod | None = group(CommissionersMethod)


class WholeLifeState(TermState, LoanState):
    additions: float = balance("the face amount of paid-up additions, per policy")
    dividend_due: float = balance("per policy; it is declared at a year's end, and used on the anniversary")
    excess_interest: float = balance("the dividend's interest rate, less the scale's")
    dividends: float = cash_flow("paid in cash", "out", role="survival benefit")
    surrender_value: float = balance("per policy, at the end of the month, with any dividend then due")
    amount_at_risk: float
    """This is the death benefit less the cash value, which a treaty may cede."""


def cash_value(policy: WholeLifePolicy, state: WholeLifeState, months_into_year: float) -> float:
    """Return the value of the policy and its additions, each on a straight line between anniversaries."""

    def per_unit(start: float, end: float) -> float:
        return (start + (end - start) * months_into_year / 12) / 1000

    value = policy.face_amount * per_unit(policy.cash_value_at_start, policy.cash_value)
    if additions := policy.paid_up_additions:
        value += state.additions * per_unit(additions.single_premium, additions.cash_value)
    return value


def participates(policy: WholeLifePolicy) -> bool:
    return bool(policy.dividends or policy.dividend_interest or policy.paid_up_additions)


def scale_dividend(policy: WholeLifePolicy, state: WholeLifeState, scale: float) -> float:
    on_additions = policy.paid_up_additions.dividend_scale if policy.paid_up_additions else 0
    return (scale * policy.face_amount + on_additions * state.additions) / 1000


def open_policy(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if policy.paid_up_additions:
        state.additions = policy.paid_up_additions.face_amount
    if participates(policy) and is_anniversary(month):
        scale = policy.dividends.prior_scale if policy.dividends else 0
        state.dividend_due = scale_dividend(policy, state, scale)
    state.cash_value = cash_value(policy, state, month.policy_month % 12)
    if month.policy_year > policy.term_years:
        state.cash_value = policy.face_amount + state.additions


def use_dividend(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if participates(policy):
        if additions := policy.paid_up_additions:
            state.additions += state.dividend_due * additions.share * 1000 / additions.single_premium
            state.dividend_due *= 1 - additions.share
        state.dividends = state.policies * state.dividend_due
        state.dividend_due = 0


def borrow_and_repay(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if policy.loan:
        loans.borrow_and_repay(policy.loan, state, cash_value(policy, state, month.policy_month % 12))


def pay_death_benefit(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    benefit = policy.face_amount + state.additions
    state.death_benefits = state.deaths * benefit
    state.surrender_value = cash_value(policy, state, month.policy_month % 12 + 1)
    state.amount_at_risk = max(benefit - state.surrender_value, 0)


def declare_dividend(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if participates(policy) and month.policy_month % 12 == 11:
        dividend = scale_dividend(policy, state, policy.dividends.scale if policy.dividends else 0)
        if rule := policy.dividend_interest:
            target = annual_yield(month, rule.reference_yield) + rule.spread - rule.scale_rate
            state.excess_interest += rule.speed * (target - state.excess_interest)
            dividend = max(dividend + state.excess_interest * state.surrender_value, 0)
        state.dividend_due = dividend
        state.surrender_value += dividend


def lapse_if_overloaned(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if policy.loan and state.loan > state.surrender_value:
        state.lapse_rate = 1


def pay_surrenders(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    state.surrender_benefits = state.lapses * state.surrender_value


def settle_loans(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    if policy.loan:
        on_death = policy.face_amount + state.additions
        loans.recover_and_accrue(policy.loan, state, on_death, state.surrender_value)


def pay_endowment(policy: WholeLifePolicy, month: Month, state: WholeLifeState) -> None:
    """Pay the face amount or, if the projection ends before the term does, the cash value."""
    endowment = policy.face_amount + state.additions + state.dividend_due
    has_matured = month.policy_year > policy.term_years
    state.maturity_benefits = state.policies * (endowment if has_matured else state.surrender_value)


whole_life = Product(
    name="whole_life",
    standard="vm20",
    policy=WholeLifePolicy,
    state=WholeLifeState,
    opening=[life.set_price_level, find_arrears, open_policy],
    monthly=[
        loans.fund_opening_loan,
        use_dividend,
        collect_premium,
        insurance.collect_extra_premium,
        life.pay_commissions,
        life.pay_expenses,
        borrow_and_repay,
        life.set_mortality_rate,
        insurance.add_flat_extra,
        life.die,
        pay_death_benefit,
        insurance.pay_riders,
        life.pay_claim_expenses,
        declare_dividend,
        life.set_lapse_rate,
        lapse_if_overloaned,
        life.lapse,
        pay_surrenders,
        settle_loans,
    ],
    maturity=[loans.fund_opening_loan, pay_endowment, loans.recover_at_maturity],
)
