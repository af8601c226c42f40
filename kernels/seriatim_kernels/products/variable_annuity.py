"""A variable annuity: an account, with optional guarantees on death and at maturity."""

from seriatim_kernels import Month, Product, clamp, flag, group, monthly, number
from seriatim_kernels.products import account, life
from seriatim_kernels.products.account import AccountPolicy, AccountState


class DynamicLapse:
    slope: float = number("fall in the factor per unit of guarantee over account", low=-1000, high=1000)
    threshold: float = number("guarantee over account at which the factor is 1", high=40)
    floor: float = number("least factor", high=40)
    cap: float = number("greatest factor", high=40, not_below="floor")


class AnnuityPolicy(AccountPolicy):
    premium: float = number("amount of each payment", default=0)
    gmdb: bool = flag("whether the death benefit is at least the face amount")
    gmab: bool = flag("whether the maturity benefit is at least the face amount")
    dynamic_lapse: DynamicLapse = group(DynamicLapse, slope=0, threshold=1, floor=1, cap=1)


def charge_fee(policy: AnnuityPolicy, month: Month, state: AccountState) -> None:
    state.account *= 1 - policy.account_fee / 12


def pay_death_benefit(policy: AnnuityPolicy, month: Month, state: AccountState) -> None:
    guarantee = policy.face_amount if policy.gmdb else 0
    state.death_benefits = state.deaths * max(guarantee, state.account_mid_month)


def lapse_dynamically(policy: AnnuityPolicy, month: Month, state: AccountState) -> None:
    """The more the guarantee is worth against the account, the fewer give it up."""
    rule = policy.dynamic_lapse
    if state.account_mid_month > 0:
        moneyness = policy.face_amount / state.account_mid_month
        factor = clamp(1 - rule.slope * (moneyness - rule.threshold), rule.floor, rule.cap)
    else:
        factor = rule.floor
    state.lapse_rate = monthly(policy.lapse_rate * factor)


def pay_maturity_benefit(policy: AnnuityPolicy, month: Month, state: AccountState) -> None:
    guarantee = policy.face_amount if policy.gmab else 0
    state.maturity_benefits = state.policies * max(guarantee, state.account)


variable_annuity = Product(
    name="variable_annuity",
    standard="vm21",
    policy=AnnuityPolicy,
    state=AccountState,
    opening=[life.set_price_level, account.open_account],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        charge_fee,
        account.earn_interest,
        life.die,
        pay_death_benefit,
        lapse_dynamically,
        life.lapse,
        account.pay_surrenders,
        account.count_fund_income,
    ],
    maturity=[pay_maturity_benefit],
)
