"""The formula product, for a policy that is not modelled: the in-force gives its reserve."""

from seriatim_kernels import Month, Policy, Product, State, group, number, repeated
from seriatim_kernels.dsl.policy import YearlyRenewableTerm


class CreditedTreaty:
    """This is yearly renewable term that is not projected, and whose credit is given."""

    retention: float = number("used only in control totals", default=0)
    share: float = YearlyRenewableTerm.share
    limit: float = YearlyRenewableTerm.limit
    guaranteed: bool = YearlyRenewableTerm.guaranteed
    reserve_credit: float = YearlyRenewableTerm.reserve_credit


class FormulaPolicy(Policy):
    face_amount: float = number("used only in control totals", default=0)
    account_value: float = number("used only in control totals", default=0)
    formula_reserve: float = number("per policy, before reinsurance", optional=True)
    yrt: CreditedTreaty | None = group(CreditedTreaty)
    further_yrt: tuple[CreditedTreaty, ...] = repeated(CreditedTreaty, "yrt", last=9)


def pay_nothing(policy: FormulaPolicy, month: Month, state: State) -> None:
    """Leave the policy out of every modelled cash flow."""


formula = Product(name="formula", standard="formula", policy=FormulaPolicy, maturity=[pay_nothing])
