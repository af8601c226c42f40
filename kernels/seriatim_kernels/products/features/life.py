"""The inputs and events that all cover on a life shares: premiums, expenses, deaths and lapses."""

from seriatim_kernels import AgeTable, InsuredPolicy, Month, State, Table, balance, monthly
from seriatim_kernels.dsl.inputs import age_table, choice, number, rate, table, whole
from seriatim_kernels.dsl.policy import group

SINGLE = 0
MONTHS_BETWEEN_PAYMENTS = {"monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}
MONTHS_BETWEEN_PREMIUMS = {"single": SINGLE, **MONTHS_BETWEEN_PAYMENTS}

MONTHLY, PREMIUM_DUE, YEAR_END = range(3)
LAPSE_TIMINGS = {"monthly": MONTHLY, "premium_due": PREMIUM_DUE, "year_end": YEAR_END}


class Improvement:
    scale: AgeTable = age_table("annual fall in mortality", since="table_year", low=-0.1, high=0.1)
    table_year: float = number("calendar year of the table's rates", low=1900, high=2200)
    future_scale: AgeTable = age_table(
        "after the valuation date", same_as="scale", for_years="future_years", low=-0.1, high=0.1
    )
    future_years: float = number("years from the valuation date at which it stops", default=999, high=999)


class Margin:
    table: AgeTable = age_table("share added to mortality", low=-0.9, high=2)


class SecondLife:
    """A group with these inputs covers a second life, and cover then lasts until the later table ends."""

    issue_age: float = whole("the second life's age at issue", high=150)
    mortality_table: Table = table("the second life's death rates", issue_age="issue_age")


class CoveredPolicy(InsuredPolicy):
    """The inputs of a policy that pays premiums, bears expenses and ends on death."""

    mortality_multiplier: float = number("multiple of table rates", default=1, high=40, by_policy_year=True)
    rating: float = number("mortality multiple for a rated life", default=1, high=40, adjustment=True)
    improvement: Improvement | None = group(Improvement)
    mortality_margin: Margin | None = group(Margin)
    premium: float = number("amount of each premium")
    premium_mode: float = choice("how often it is paid", MONTHS_BETWEEN_PREMIUMS, needed_with="premium")
    premium_years: float = whole("policy years in which premiums are paid", default=999)
    commission_rate: float = rate(
        "share of premium", default=0, high=2.5, by_policy_year=True, percent_from=1
    )
    premium_expense: float = rate(
        "share of premium, such as its tax", default=0, by_policy_year=True, percent_from=0.25
    )
    acquisition_expense: float = number("per policy, at issue", default=0)
    maintenance_expense: float = number("per policy, a year", default=0)
    unit_acquisition_expense: float = number("per 1,000 of face, at issue", 0, high=1000, adjustment=True)
    unit_maintenance_expense: float = number("per 1,000 of face, a year", 0, high=100, adjustment=True)
    claim_expense: float = number("per death", default=0, adjustment=True)
    account_expense: float = rate(
        "annual share of the account", default=0, high=0.5, percent_from=0.05, adjustment=True
    )
    expense_inflation: float = number(
        "annual growth from the valuation date", default=0, low=-0.5, high=0.5, percent_from=0.25
    )


class LifePolicy(CoveredPolicy):
    lapse_rate: float = rate("annual", by_policy_year=True, percent_from=1, role="lapse rate")
    lapse_timing: float = choice("when in the year lapses happen", LAPSE_TIMINGS, "monthly", adjustment=True)


class LifeState(State):
    price_level: float = balance("at the start of the month; 1 on the valuation date")
    premium: float
    """Each policy pays this at the start of the month."""
    mortality_rate: float
    """This is the annual rate, which `die` makes monthly."""
    deaths: float
    lapse_rate: float
    """This share of the month's survivors lapse. It is not an annual rate."""
    lapses: float


def set_price_level(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    state.price_level = (1 + policy.expense_inflation) ** (month.index / 12)


def premium_due(policy: CoveredPolicy, policy_month: float) -> float:
    due = policy_month == 0 if policy.premium_mode == SINGLE else policy_month % policy.premium_mode == 0
    return policy.premium * (due * (policy_month < 12 * policy.premium_years))


def collect_premium(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    state.premium = premium_due(policy, month.policy_month)
    state.premiums = state.policies * state.premium


def pay_commissions(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    state.commissions = state.policies * (state.premium * policy.commission_rate)


def pay_expenses(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    """Pay the month's expenses, and then move the price level on to the next month."""
    units = policy.face_amount / 1000
    at_issue = policy.acquisition_expense + policy.unit_acquisition_expense * units
    acquisition = at_issue if month.policy_month == 0 else 0
    annual = policy.maintenance_expense + policy.unit_maintenance_expense * units
    maintenance = annual / 12 * state.price_level
    state.expenses = state.policies * (acquisition + maintenance + state.premium * policy.premium_expense)
    state.expenses += state.policies * (policy.account_expense / 12) * state.account
    state.price_level *= (1 + policy.expense_inflation) ** (1 / 12)


def improvement_factor(rule: Improvement, month: Month) -> float:
    """Return the factor for improvement from the middle of the table's year to that of this policy year."""
    return month.compounded(rule.scale) * month.compounded(rule.future_scale)


def set_mortality_rate(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    state.mortality_rate = month.q(policy.mortality_table) * policy.mortality_multiplier * policy.rating
    if policy.improvement:
        state.mortality_rate *= improvement_factor(policy.improvement, month)
    if policy.mortality_margin:
        state.mortality_rate *= 1 + month.at_age(policy.mortality_margin.table)


def die(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    """Take the month's deaths out of the policies in force. At the table's last age, everyone dies."""
    state.deaths = state.policies * monthly(1 if month.at_last_age else state.mortality_rate)
    state.policies -= state.deaths


def pay_claim_expenses(policy: CoveredPolicy, month: Month, state: LifeState) -> None:
    price_level = (1 + policy.expense_inflation) ** (month.index / 12)
    state.expenses += state.deaths * (policy.claim_expense * price_level)


def lapsing_share(policy: LifePolicy, month: Month, annual_rate: float) -> float:
    """Return the share of survivors who lapse at the end of this month, under the policy's `lapse_timing`.

    Args:
        policy: The event's policy.
        month: The event's month.
        annual_rate: The share who would lapse in a year.

    Examples:
        >>> def lapse_twice_as_fast(policy, month, state):
        ...     state.lapse_rate = lapsing_share(policy, month, 2 * policy.lapse_rate)
    """
    if policy.lapse_timing != MONTHLY:
        by_premium = (policy.lapse_timing == PREMIUM_DUE) * (policy.premium_mode != SINGLE)
        months = policy.premium_mode if by_premium else 12
        ends_period = (month.policy_month + 1) % months == 0
        share: float = (1 - (1 - min(annual_rate, 1)) ** (months / 12)) * ends_period
        return share
    return monthly(annual_rate)


def set_lapse_rate(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.lapse_rate = lapsing_share(policy, month, policy.lapse_rate)


def lapse(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.lapses = state.policies * state.lapse_rate
    state.policies -= state.lapses
