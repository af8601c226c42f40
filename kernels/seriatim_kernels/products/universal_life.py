"""Universal life insurance: a credited account pays for the cover, and a shadow account may guarantee it."""

from seriatim_kernels import Month, Product, balance, monthly, monthly_growth
from seriatim_kernels.dsl.inputs import Table, choice, group, number, rate, table, whole
from seriatim_kernels.products.features import account, crediting, life
from seriatim_kernels.products.features.account import Corridor, corridor_minimum
from seriatim_kernels.products.features.crediting import CreditedPolicy, CreditedState


class Shadow:
    """The secondary guarantee, which keeps the policy in force while its shadow account is not negative."""

    account: float = number("per policy", low=-1e12, zero_before_issue=True, role="secondary guarantee")
    interest: float = rate("annual rate that it earns", high=0.2, by_policy_year=True)
    coi_multiplier: float = number("multiple of the cost-of-insurance table", high=40, by_policy_year=True)
    premium_load: float = rate("share of premium kept from it", default=0, percent_from=1)
    policy_charge: float = number("a month", default=0, by_policy_year=True)
    unit_charge: float = number("a month, per 1,000 of face", default=0, high=100, by_policy_year=True)
    to_age: float = whole("attained age at which the guarantee ends", default=999)
    lapse_rate: float = rate(
        "annual, once the real account is exhausted",
        by_policy_year=True,
        percent_from=0.25,
        role="lapse rate",
    )


class UniversalLifePolicy(CreditedPolicy):
    death_benefit_option: float = choice("A pays the face, and B the account too", {"A": 0, "B": 1}, "A")
    premium_persistency: float = rate("share of the premium that is paid", default=1, by_policy_year=True)
    coi_table: Table = table("the rates that the cost of insurance is based on", same_as="mortality_table")
    coi_multiplier: float = number("multiple of the cost-of-insurance table", high=40, by_policy_year=True)
    policy_charge: float = number("a month", default=0, by_policy_year=True)
    unit_charge: float = number("a month, per 1,000 of face", default=0, high=100, by_policy_year=True)
    unit_surrender_charge: float = number("per 1,000 of face", default=0, high=1000, by_policy_year=True)
    corridor: Corridor = group(Corridor, always=True)
    shadow: Shadow | None = group(Shadow)


class UniversalLifeState(CreditedState):
    charges: float
    """Each account is charged this at the start of the month."""
    exhausted: bool
    """This is true if the account fell short of the charges."""
    shadow_account: float = balance("per policy; it is never paid out, and may be negative")
    guaranteed: bool
    """This is true if the shadow account keeps the policy in force this month."""


def death_benefit(policy: UniversalLifePolicy, month: Month, account: float) -> float:
    insured = policy.face_amount + policy.death_benefit_option * account
    return max(insured, corridor_minimum(policy.corridor, month, account))


def surrender_value(policy: UniversalLifePolicy, account: float) -> float:
    on_face = policy.unit_surrender_charge * policy.face_amount / 1000
    return max(account * (1 - policy.surrender_charge) - on_face, 0)


def charges_on(
    policy: UniversalLifePolicy, month: Month, terms: UniversalLifePolicy | Shadow, at_risk: float
) -> float:
    """Return a month's charges per policy, on the terms of the real account or of the shadow account."""
    cost_of_insurance = terms.coi_multiplier * monthly(month.q(policy.coi_table)) * max(at_risk, 0)
    return terms.policy_charge + terms.unit_charge * policy.face_amount / 1000 + cost_of_insurance


def open_accounts(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.account = policy.account_value
    state.cash_value = surrender_value(policy, state.account)
    if policy.shadow:
        state.shadow_account = policy.shadow.account


def collect_premium(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.premium = life.premium_due(policy, month.policy_month) * policy.premium_persistency
    state.premiums = state.policies * state.premium


def take_charges(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    """Take the charges, on a death benefit that is discounted for a month as policy forms prescribe."""
    discount = 1 / monthly_growth(policy.guaranteed_rate)
    discounted = death_benefit(policy, month, state.account) * discount
    state.charges = charges_on(policy, month, policy, discounted - state.account)
    state.exhausted = state.charges > state.account
    state.account = max(state.account - state.charges, 0)


def roll_shadow_account(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if shadow := policy.shadow:
        growth = monthly_growth(shadow.interest)
        funded = state.shadow_account + state.premium * (1 - shadow.premium_load)
        insured = policy.face_amount + policy.death_benefit_option * max(funded, 0)
        left = funded - charges_on(policy, month, shadow, insured / growth - max(funded, 0))
        state.guaranteed = left >= 0 and month.age < shadow.to_age
        state.shadow_account = left * growth


def pay_death_benefit(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.death_benefits = state.deaths * death_benefit(policy, month, state.account_mid_month)


def lapse_if_exhausted(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if state.exhausted:
        if policy.shadow and state.guaranteed:
            state.lapse_rate = life.lapsing_share(policy, month, policy.shadow.lapse_rate)
        else:
            state.lapse_rate = 1


def pay_surrenders(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.surrender_benefits += state.lapses * surrender_value(policy, state.account_mid_month)


universal_life = Product(
    name="universal_life",
    standard="vm20",
    policy=UniversalLifePolicy,
    state=UniversalLifeState,
    separate_account=False,
    opening=[life.set_price_level, open_accounts, crediting.open_rate],
    monthly=[
        collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        take_charges,
        roll_shadow_account,
        crediting.declare_rate,
        crediting.credit_interest,
        life.set_mortality_rate,
        life.die,
        pay_death_benefit,
        life.set_lapse_rate,
        lapse_if_exhausted,
        life.lapse,
        pay_surrenders,
    ],
    maturity=[account.pay_account],
)
