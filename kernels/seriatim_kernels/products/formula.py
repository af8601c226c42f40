"""The formula product, for a policy that is not modelled: the in-force gives its reserve."""

from seriatim_kernels import Month, Policy, Product, State, number


class FormulaPolicy(Policy):
    face_amount: float = number("used only in control totals", default=0)
    account_value: float = number("used only in control totals", default=0)
    formula_reserve: float = number("per policy, before reinsurance", optional=True)


def pay_nothing(policy: FormulaPolicy, month: Month, state: State) -> None:
    """Leave the policy out of every modelled cash flow."""


formula = Product(name="formula", standard="formula", policy=FormulaPolicy, maturity=[pay_nothing])
