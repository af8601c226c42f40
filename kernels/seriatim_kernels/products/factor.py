"""The factor product, which is the smallest: one payment on the valuation date, scaled by the scenario."""

from seriatim_kernels import Month, Policy, Product, State, rate


class FactorPolicy(Policy):
    lapse_rate: float = rate("share of the policies that are not paid", by_policy_year=True, percent_from=1)


def pay_factor(policy: FactorPolicy, month: Month, state: State) -> None:
    payable = state.policies * policy.face_amount * (1 - policy.lapse_rate)
    state.maturity_benefits = payable * month.series("factor")


factor = Product(name="factor", standard="pv", policy=FactorPolicy, maturity=[pay_factor])
