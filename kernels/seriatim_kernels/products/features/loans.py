"""Policy loans, which the general account holds as assets and recovers from the policy's benefits.

Benefits and cash values stay gross of the loan, and so does the reserve.
"""

from seriatim_kernels import Month, balance, cash_flow, group, monthly, monthly_growth, number, rate
from seriatim_kernels.products.features.life import LifePolicy, LifeState


class Loan:
    balance: float = number("per policy, with accrued interest", zero_before_issue=True)
    interest: float = rate("annual effective rate that is charged", high=0.2, by_policy_year=True)
    repayment_rate: float = rate("annual share of the loan that is repaid", 0, by_policy_year=True)
    borrowing_rate: float = rate("annual share of the unloaned cash value", 0, by_policy_year=True)


class LoanPolicy(LifePolicy):
    loan: Loan | None = group(Loan, adjustment=True)


class LoanState(LifeState):
    loan: float = balance("per policy, with accrued interest", asset=True)
    loan_advances: float = cash_flow("lent to owners, including the loans on the valuation date", "out")
    loan_repayments: float = cash_flow("repaid in cash, or kept from benefits", "in")


def fund_opening_loan(policy: LoanPolicy, month: Month, state: LoanState) -> None:
    """Pay for the loans in force out of the starting assets, which VM-20 takes to include them."""
    if policy.loan and month.index == 0:
        state.loan = policy.loan.balance
        state.loan_advances = state.policies * state.loan


def borrow_and_repay(loan: Loan, state: LoanState, cash_value: float) -> None:
    borrowed = max(cash_value - state.loan, 0) * monthly(loan.borrowing_rate)
    repaid = state.loan * monthly(loan.repayment_rate)
    state.loan_advances += state.policies * borrowed
    state.loan_repayments += state.policies * repaid
    state.loan += borrowed - repaid


def recover_and_accrue(loan: Loan, state: LoanState, death_benefit: float, surrender_value: float) -> None:
    """Keep the loan, with half a month's interest, from each benefit as far as that goes. Then accrue."""
    interest = state.loan * (monthly_growth(loan.interest) - 1)
    owed = state.loan + interest / 2
    state.loan_repayments += state.deaths * min(owed, death_benefit)
    state.loan_repayments += state.lapses * min(owed, surrender_value)
    state.loan += interest


def recover_at_maturity(policy: LoanPolicy, month: Month, state: LoanState) -> None:
    if policy.loan:
        state.loan_repayments = min(state.policies * state.loan, state.maturity_benefits)
