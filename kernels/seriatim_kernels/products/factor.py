"""The factor product, which is the smallest: one payment on the valuation date, scaled by the scenario."""

from seriatim_kernels.dsl.inputs import Policy, rate
from seriatim_kernels.dsl.product import Month, Product
from seriatim_kernels.dsl.state import State


class FactorPolicy(Policy):
    lapse_rate: float = rate("share of the policies that are not paid", by_policy_year=True, percent_from=1)


def pay_factor(policy: FactorPolicy, month: Month, state: State) -> None:
    state.maturity_benefits = (
        state.policies * policy.face_amount * (1 - policy.lapse_rate) * month.series("factor")
    )


factor = Product(name="factor", standard="pv", policy=FactorPolicy, maturity=[pay_factor])
