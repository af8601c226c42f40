"""Universal life insurance: a credited account pays for the cover, and a shadow account may guarantee it."""

from seriatim_kernels import Month, Product, balance, monthly, monthly_growth
from seriatim_kernels.dsl.inputs import Table, choice, number, rate, table, whole
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import account, crediting, insurance, life, loans
from seriatim_kernels.products.features.account import Corridor, corridor_minimum
from seriatim_kernels.products.features.crediting import CreditedPolicy, CreditedState
from seriatim_kernels.products.features.insurance import InsurancePolicy, InsuranceState
from seriatim_kernels.products.features.loans import Loan, LoanPolicy, LoanState
from seriatim_kernels.products.term import NetPremiumBasis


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


class AccountLoan(Loan):
    credited_rate: float = rate("annual effective rate on the loaned account", high=0.2, by_policy_year=True)


class Grace:
    months: float = whole("months of cover in which the charges are not met", default=2, low=1, high=12)
    months_used: float = whole("of those, by the valuation date", 0, high=12, zero_before_issue=True)
    unpaid_charges: float = number("per policy, on the valuation date", 0, zero_before_issue=True)


class GuaranteedBasis(NetPremiumBasis):
    """The net premium reserve reads these rates, and the most that the contract may charge. No event does."""

    secondary_interest: float = number("in place of the prescribed raised rate", high=0.2, optional=True)
    materiality: float = rate("share of face by which a shorter guarantee must raise the reserve", default=0)
    premium_years: float = whole("policy years in which the contract accepts premiums", default=999, low=1)
    guaranteed_coi_table: Table = table("the rates of the highest cost of insurance", same_as="coi_table")
    guaranteed_coi_multiplier: float = number(
        "multiple of that table", high=40, by_policy_year=True, same_as="coi_multiplier"
    )
    guaranteed_premium_load: float = rate(
        "share of premium", by_policy_year=True, same_as="premium_load", percent_from=1
    )
    guaranteed_policy_charge: float = number("a month", by_policy_year=True, same_as="policy_charge")
    guaranteed_unit_charge: float = number(
        "a month, per 1,000 of face", high=100, by_policy_year=True, same_as="unit_charge"
    )


class UniversalLifePolicy(CreditedPolicy, InsurancePolicy, LoanPolicy):
    death_benefit_option: float = choice("A pays the face, and B the account too", {"A": 0, "B": 1}, "A")
    premium_persistency: float = rate("share of the premium that is paid", default=1, by_policy_year=True)
    coi_table: Table = table("the rates that the cost of insurance is based on", same_as="mortality_table")
    coi_multiplier: float = number("multiple of the cost-of-insurance table", high=40, by_policy_year=True)
    policy_charge: float = number("a month", default=0, by_policy_year=True)
    unit_charge: float = number("a month, per 1,000 of face", default=0, high=100, by_policy_year=True)
    unit_surrender_charge: float = number("per 1,000 of face", default=0, high=1000, by_policy_year=True)
    corridor: Corridor = group(Corridor, always=True)
    shadow: Shadow | None = group(Shadow)
    loan: AccountLoan | None = group(AccountLoan, adjustment=True)
    grace: Grace | None = group(Grace, adjustment=True)
    npr: GuaranteedBasis | None = group(GuaranteedBasis, adjustment=True)


class UniversalLifeState(CreditedState, InsuranceState, LoanState):
    charges: float
    """Each account is charged this at the start of the month."""
    exhausted: bool
    """This is true if the account fell short of the charges."""
    shadow_account: float = balance("per policy; it is never paid out, and may be negative")
    guaranteed: bool
    """This is true if the shadow account keeps the policy in force this month."""
    collateral: float
    """This part of the account secures the loan. It pays no charges, and earns a rate of its own."""
    unpaid_charges: float = balance("per policy, in the grace period")
    months_in_grace: float = balance("the months in a row in which the charges have not been met")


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
    if policy.grace:
        state.months_in_grace, state.unpaid_charges = policy.grace.months_used, policy.grace.unpaid_charges


def collect_premium(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.premium = life.premium_due(policy, month.policy_month) * policy.premium_persistency
    state.premiums = state.policies * state.premium


def set_aside_collateral(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if policy.loan:
        loans.borrow_and_repay(policy.loan, state, surrender_value(policy, state.account))
        state.collateral = min(state.loan, state.account)
        state.account -= state.collateral


def take_charges(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    """Take the charges, on a death benefit that is discounted for a month as policy forms prescribe."""
    discount = 1 / monthly_growth(policy.guaranteed_rate)
    whole_account = state.account + state.collateral if policy.loan else state.account
    discounted = death_benefit(policy, month, whole_account) * discount
    state.charges = charges_on(policy, month, policy, discounted - whole_account)
    state.charges += insurance.extra_premium(policy, month, state) / 12
    if policy.grace:
        state.charges += state.unpaid_charges
        state.unpaid_charges = max(state.charges - state.account, 0)
    state.exhausted = state.charges > state.account
    state.account = max(state.account - state.charges, 0)


def roll_shadow_account(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if shadow := policy.shadow:
        growth = monthly_growth(shadow.interest)
        funded = state.shadow_account + state.premium * (1 - shadow.premium_load)
        insured = policy.face_amount + policy.death_benefit_option * max(funded, 0)
        left = funded - charges_on(policy, month, shadow, insured / growth - max(funded, 0))
        left -= insurance.extra_premium(policy, month, state) / 12
        state.guaranteed = left >= (state.loan if policy.loan else 0) and month.age < shadow.to_age
        state.shadow_account = left * growth


def count_grace(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    """Count the months of grace. They end when a premium meets the charges, or the guarantee waives them."""
    if policy.grace:
        state.months_in_grace += 1
        if not state.exhausted or (policy.shadow and state.guaranteed):
            state.months_in_grace = state.unpaid_charges = 0


def credit_collateral(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    """Return the collateral to the account, with its month's interest."""
    if policy.loan:
        interest = state.collateral * (monthly_growth(policy.loan.credited_rate) - 1)
        state.interest += interest
        state.account_mid_month += state.collateral + interest / 2
        state.account += state.collateral + interest


def death_claim(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> float:
    benefit = death_benefit(policy, month, state.account_mid_month)
    return max(benefit - state.unpaid_charges, 0) if policy.grace else benefit


def pay_death_benefit(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.death_benefits = state.deaths * death_claim(policy, month, state)


def lapse_if_exhausted(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if state.exhausted:
        if policy.shadow and state.guaranteed:
            state.lapse_rate = life.lapsing_share(policy, month, policy.shadow.lapse_rate)
        elif not policy.grace or state.months_in_grace >= policy.grace.months:
            state.lapse_rate = 1


def pay_surrenders(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    state.surrender_benefits += state.lapses * surrender_value(policy, state.account_mid_month)


def settle_loans(policy: UniversalLifePolicy, month: Month, state: UniversalLifeState) -> None:
    if policy.loan:
        on_lapse = surrender_value(policy, state.account_mid_month)
        loans.recover_and_accrue(policy.loan, state, death_claim(policy, month, state), on_lapse)


universal_life = Product(
    name="universal_life",
    standard="vm20",
    policy=UniversalLifePolicy,
    state=UniversalLifeState,
    separate_account=False,
    opening=[life.set_price_level, open_accounts, crediting.open_rate],
    monthly=[
        loans.fund_opening_loan,
        collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        set_aside_collateral,
        take_charges,
        roll_shadow_account,
        count_grace,
        crediting.declare_rate,
        crediting.credit_interest,
        credit_collateral,
        life.set_mortality_rate,
        insurance.add_flat_extra,
        life.die,
        pay_death_benefit,
        insurance.pay_riders,
        life.pay_claim_expenses,
        life.set_lapse_rate,
        lapse_if_exhausted,
        life.lapse,
        pay_surrenders,
        settle_loans,
    ],
    maturity=[loans.fund_opening_loan, account.pay_account, loans.recover_at_maturity],
)
