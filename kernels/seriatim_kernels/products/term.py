"""Term life: the face amount on death, and nothing else."""

from seriatim_kernels import Month, Product
from seriatim_kernels.products import life
from seriatim_kernels.products.life import LifePolicy, LifeState


def pay_face_amount(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.death_benefits = state.deaths * policy.face_amount


term = Product(
    name="term",
    standard="vm20",
    policy=LifePolicy,
    state=LifeState,
    opening=[life.set_price_level],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        life.die,
        pay_face_amount,
        life.set_lapse_rate,
        life.lapse,
    ],
)
