"""What all cover on a life has in common: premiums, expenses, deaths and lapses."""

from seriatim_kernels import InsuredPolicy, Month, State, balance, choice, monthly, number, rate, whole

SINGLE = 0
MONTHS_BETWEEN_PREMIUMS = {"single": SINGLE, "monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}


class LifePolicy(InsuredPolicy):
    lapse_rate: float = rate("annual", by_policy_year=True)
    mortality_multiplier: float = number("multiple of table rates", default=1, high=40, by_policy_year=True)
    premium: float = number("amount of each payment")
    premium_mode: float = choice("how often it is paid", MONTHS_BETWEEN_PREMIUMS, needed_with="premium")
    premium_years: float = whole("policy years in which premiums are paid", default=999)
    commission_rate: float = rate("share of premium", default=0, high=2.5, by_policy_year=True)
    acquisition_expense: float = number("per policy, at issue", default=0)
    maintenance_expense: float = number("per policy, a year", default=0)
    expense_inflation: float = number("annual, from the valuation date", default=0, low=-0.5, high=0.5)


class LifeState(State):
    price_level: float = balance()
    """At the start of the month; 1 on the valuation date."""
    premium: float
    """Per policy, due at the start of the month."""
    deaths: float
    """Of the policies in force at the start of the month."""
    lapse_rate: float
    """This month's share of the survivors."""
    lapses: float
    """After the month's deaths."""


def set_price_level(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.price_level = (1 + policy.expense_inflation) ** (month.index / 12)


def collect_premium(policy: LifePolicy, month: Month, state: LifeState) -> None:
    if policy.premium_mode == SINGLE:
        due = month.policy_month == 0
    else:
        due = month.policy_month % policy.premium_mode == 0
    state.premium = policy.premium if due and month.policy_year <= policy.premium_years else 0
    state.premiums = state.policies * state.premium


def pay_commissions(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.commissions = state.policies * (state.premium * policy.commission_rate)


def pay_expenses(policy: LifePolicy, month: Month, state: LifeState) -> None:
    acquisition = policy.acquisition_expense if month.policy_month == 0 else 0
    maintenance = policy.maintenance_expense / 12 * state.price_level
    state.expenses = state.policies * (acquisition + maintenance)
    state.price_level *= (1 + policy.expense_inflation) ** (1 / 12)


def die(policy: LifePolicy, month: Month, state: LifeState) -> None:
    q = 1 if month.at_last_age else month.q(policy.mortality_table) * policy.mortality_multiplier
    state.deaths = state.policies * monthly(q)
    state.policies -= state.deaths


def set_lapse_rate(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.lapse_rate = monthly(policy.lapse_rate)


def lapse(policy: LifePolicy, month: Month, state: LifeState) -> None:
    state.lapses = state.policies * state.lapse_rate
    state.policies -= state.lapses
