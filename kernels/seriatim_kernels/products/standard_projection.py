"""The variable annuity on the assumptions that VM-21 section 6.C prescribes for its standard projection.

These events replace or overrule those that apply the company's assumptions. The contract's own events stay.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from seriatim_kernels import Month, Policy, Product, balance, clamp, monthly, where
from seriatim_kernels.dsl.functions import take
from seriatim_kernels.dsl.inputs import Input, choice, flag, number
from seriatim_kernels.dsl.product import PHASES, Event
from seriatim_kernels.dsl.state import quantities_of
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products.features import fixed_account, funds, glwb, life
from seriatim_kernels.products.features import prescribed_tables as tables
from seriatim_kernels.products.variable_annuity import (
    VariableAnnuityPolicy,
    VariableAnnuityState,
    charge_fee,
    charge_rider_fees,
    death_riders,
    lapse_dynamically,
    set_hedge_target,
    variable_annuity,
    withdraw,
    withdraw_for_life,
    withdraw_in_part,
)

MALE, FEMALE = range(2)
SAMPLED, EVERY_AGE = range(2)
SEXES: dict[str, float] = {"m": MALE, "f": FEMALE, "male": MALE, "female": FEMALE}
SCENARIO_DRAW = "scenario draw"  # This series gives each scenario a number from 0 to 1.

_AGES = list(tables.MORTALITY_FACTORS)
_FACTORS = [factor / 100 for row in tables.MORTALITY_FACTORS.values() for factor in row]
_BANDS = range(0, 201, 25)  # With bands of one width, a division finds the row.
_ROWS = [tables.SURRENDER_RATES[band if band >= 50 else 0] for band in _BANDS]
_SURRENDERS = [
    multiple * row[period] / 100
    for multiple in (1, 0.6)  # The second is for years with a lifetime withdrawal.
    for period in range(3)
    for row in _ROWS
]
_MONTHLY_SURRENDERS = list(map(monthly, _SURRENDERS))


class StandardProjectionPolicy(VariableAnnuityPolicy):
    """A plan or a row gives these inputs, which are read only if a segment asks for the projection."""

    sex: float = replace(choice("the owner's sex", SEXES), optional=True)
    tax_qualified: bool = replace(flag("whether the contract is tax-qualified", None), optional=True)
    rmd_age: float = number("age of the first required minimum distribution", optional=True)
    earliest_withdrawal_age: float = number("first age at which an income is allowed", optional=True)
    automatic_withdrawals: bool = flag("whether the owner has elected the withdrawals that are under way")
    administered: bool = flag("whether the company administers the contract", True)
    withdrawal_cohorts: float = choice(
        "which to project", {"sampled": SAMPLED, "every_age": EVERY_AGE}, "sampled"
    )


GIVEN_KEYS = [key for key, rule in vars(StandardProjectionPolicy).items() if isinstance(rule, Input)]


class PrescribedPolicy(StandardProjectionPolicy):
    """The engine works these inputs out. Each factor is the GAPV of 1, as at the attained age."""

    valuation_year: float = number("the calendar year of the valuation date")
    basic_mortality: float = number("the 2012 IAM Basic table's rate", by_policy_year=True)
    scale_g2: float = number("Projection Scale G2's rate", by_policy_year=True)
    surrender_period: float = number("the column of Table 6.3", by_policy_year=True)
    level_death_factor: float = number("paid on death", by_policy_year=True)
    rollup_death_factor: float = number("rolled up, and paid on death", by_policy_year=True)
    maturity_factor: float = number("paid at maturity", by_policy_year=True)
    annuity_factor: float = number("paid each year for life", by_policy_year=True)
    first_income_factor: float = number("benefit base, drawn on as soon as allowed", by_policy_year=True)
    cohorts_started: float = number("the weight of the cohorts up to this age", by_policy_year=True)
    draw_from: float = number("the least cumulative weight that this copy of the contract stands for")
    draw_width: float = number("the weight from which it draws its cohort, or 0 if that is fixed")
    draw_offset: float = number("the contract's own number from 0 to 1")


class PrescribedState(VariableAnnuityState):
    cohort_draw: float = balance("withdrawals begin once the weight of the cohorts so far is above this")
    death_gapv: float
    maturity_gapv: float
    income_gapv: float
    weighted_gapv: float
    """This is the greatest of the three, each at the multiple at which it counts."""
    in_the_moneyness: float
    annual_surrender_rate: float


def has_income(policy: PrescribedPolicy) -> bool:
    return policy.glwb is not None and (policy.glwb.base > 0 or policy.glwb.step_up)


def has_living_benefit(policy: PrescribedPolicy) -> bool:
    return has_income(policy) or (policy.gmab and policy.face_amount > 0)


def has_guaranteed_growth(policy: PrescribedPolicy) -> bool:
    return policy.rollup is not None and policy.rollup.base * policy.rollup.rate > 0


def mid_month_time(month: Month) -> float:
    """Return the date in years. It is not found from `month.index`, which runs on in a rolled valuation."""
    return month.anniversary_time + (month.policy_month % 12 + 0.5) / 12


def draw_cohort(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Draw the withdrawal delay cohort, which differs by contract and by scenario (6.C.5.k)."""
    if policy.glwb:
        uniform = (policy.draw_offset + month.series(SCENARIO_DRAW)) % 1
        state.cohort_draw = policy.draw_from + policy.draw_width * uniform


def collect_first_premium(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Assume no future deposits (6.C.8.b), other than the one with which a new contract is bought."""
    state.premium = life.premium_due(policy, 0) if month.policy_month == 0 else 0
    state.premiums = state.policies * state.premium


def pay_prescribed_expenses(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Pay the prescribed maintenance expenses (6.C.2). Those of a sale are still the company's."""
    years_projected = math.floor(mid_month_time(month) - month.valuation_time)
    inflation = 1.025 ** (policy.valuation_year - 2015 + years_projected)
    per_contract, of_account = where(policy.administered, 100, 35), 0.0007 * policy.administered
    at_issue = policy.acquisition_expense + policy.unit_acquisition_expense * policy.face_amount / 1000
    of_sale = (at_issue if month.policy_month == 0 else 0) + state.premium * policy.premium_expense
    state.expenses = state.policies * (of_sale + per_contract / 12 * inflation)
    state.expenses += state.policies * state.account * (of_account / 12)


def withdrawal_rate(policy: PrescribedPolicy) -> float:
    """Return the annual share of the account that is withdrawn, apart from a lifetime income (6.C.4)."""
    if has_income(policy):
        return 0
    if policy.partial_withdrawals and policy.automatic_withdrawals:
        return policy.partial_withdrawals.rate
    return 0.02 if has_living_benefit(policy) or has_guaranteed_growth(policy) else 0.035


def withdraw_as_prescribed(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Take 90% of a lifetime income from the cohort's age, and all of it from a spent account (6.C.4.f-h)."""
    state.partial_withdrawal = state.account * monthly(withdrawal_rate(policy))
    if policy.glwb:
        has_funds = state.account > 0
        if policy.glwb.locked_rate == 0:
            started = where(has_funds, policy.cohorts_started, math.inf)  # No one waits on a spent account.
            glwb.start_income(policy, month, state, started > state.cohort_draw)
        share = 1 if policy.automatic_withdrawals and policy.glwb.locked_rate > 0 else 0.9
        glwb.pay_income(policy, month, state, where(has_funds, share, 1))
        withdraw(policy, state, state.partial_withdrawal + state.glwb_withdrawal, state.glwb_claim)
    else:
        withdraw(policy, state, state.partial_withdrawal)


def set_prescribed_mortality(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Improve the 2012 IAM Basic table to the calendar year, and apply Table 6.9's factor (6.C.9)."""
    kind = tables.ROLLUP_DEATH_BENEFIT if has_guaranteed_growth(policy) else tables.ALL_OTHER
    kind = tables.LIVING_BENEFIT if has_living_benefit(policy) else kind
    row = clamp(month.age, _AGES[0], _AGES[-1]) - _AGES[0]
    factor = take(_FACTORS, 6 * row + 2 * kind + policy.sex)
    year = math.floor(mid_month_time(month))
    state.mortality_rate = policy.basic_mortality * (1 - policy.scale_g2) ** (year - 2012) * factor


def value_guarantees(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Set the guarantee actuarial present values (6.C.3), and the in-the-moneyness (6.C.6.a-c).

    The surrender rates fall as a guarantee goes into the money, so the greatest gives the lowest rate.
    """
    on_death, at_maturity = policy.gmdb * policy.level_death_factor, policy.gmab * policy.maturity_factor
    state.death_gapv, state.maturity_gapv = state.guarantee * on_death, state.guarantee * at_maturity
    # Factors are the same on all scenarios, so it is quicker to weigh and compare them than the values.
    state.weighted_gapv = state.guarantee * max(0.75 * on_death, 1.5 * at_maturity)
    factors = {"ratchet_base": policy.level_death_factor, "rollup_base": policy.rollup_death_factor}
    for base in death_riders(policy):
        state.death_gapv = max(state.death_gapv, getattr(state, base) * factors[base])
        state.weighted_gapv = max(state.weighted_gapv, getattr(state, base) * (0.75 * factors[base]))
    state.income_gapv = 0
    if policy.glwb:
        begun = state.glwb_rate * policy.annuity_factor
        state.income_gapv = state.glwb_base * where(state.glwb_rate > 0, begun, policy.first_income_factor)
        state.weighted_gapv = max(state.weighted_gapv, state.income_gapv)
    state.in_the_moneyness = state.weighted_gapv / max(state.account_mid_month, 1e-9)


def set_prescribed_surrenders(policy: PrescribedPolicy, month: Month, state: PrescribedState) -> None:
    """Read Table 6.3 (6.C.6). A spent contract stays in force only if it has a guarantee (6.C.10)."""
    first_cell = len(_BANDS) * policy.surrender_period
    if policy.glwb:
        first_cell = where(state.glwb_rate > 0, first_cell + 3 * len(_BANDS) * has_income(policy), first_cell)
    cell = first_cell + min(math.floor(4 * state.in_the_moneyness), len(_BANDS) - 1)
    state.annual_surrender_rate = take(_SURRENDERS, cell)
    lapsing = take(_MONTHLY_SURRENDERS, cell)  # This spares each scenario a twelfth root.
    if policy.lapse_timing != life.MONTHLY:
        lapsing = life.lapsing_share(policy, month, state.annual_surrender_rate)
    state.lapse_rate = where(state.account > 0, lapsing, state.weighted_gapv <= 0)


_IN_PLACE_OF: dict[Event, list[Event]] = {
    life.set_price_level: [life.set_price_level, draw_cohort],
    life.collect_premium: [collect_first_premium],
    life.pay_expenses: [life.pay_expenses, pay_prescribed_expenses],
    withdraw_for_life: [withdraw_as_prescribed],
    withdraw_in_part: [],
    set_hedge_target: [],  # The standard projection has no future hedging (6.B.5).
    life.die: [set_prescribed_mortality, life.die],
    life.pay_claim_expenses: [],
    life.lapse: [value_guarantees, set_prescribed_surrenders, life.lapse],
}
"""The company's rates are overruled just before they are used, so a variation may set them in any way."""

_FEES = (charge_fee, charge_rider_fees)
_OPTIONAL = (
    *(life.set_mortality_rate, lapse_dynamically, glwb.keep_if_spent, set_hedge_target),
    *(life.pay_commissions, funds.pay_trail_commission, *_FEES),
)
_HARMLESS = ("lapse_rate", "mortality_rate", "hedge_target", "commissions", "fund_manager_fees", "rider_fees")


_extended: Callable[[type, type], Any] = cache(
    lambda declared, by: type(declared.__name__, (by, declared), {})
)
"""Return a subclass that has the declarations of both classes, and the same one every time."""


def policy_with_given_keys(product: Product) -> type[Policy]:
    """Return a product's policy class, with the inputs of the standard projection if it can take them."""
    fits = issubclass(product.policy, VariableAnnuityPolicy) and not _clashing_names(product)
    return _extended(product.policy, StandardProjectionPolicy) if fits else product.policy


def record_both_bases(product: Product, features: Mapping[str, str]) -> Recording:
    """Record a product. Its formulas hold the prescribed ones too, unless it has a `departure`."""
    company = Recording(replace(product, policy=policy_with_given_keys(product)), features)
    if not departure(company):
        changes: dict[str, Any] = {
            phase: [new for old in getattr(product, phase) for new in _IN_PLACE_OF.get(old, [old])]
            for phase in PHASES
        }
        policy, state = _extended(product.policy, PrescribedPolicy), _extended(product.state, PrescribedState)
        prescribed = Recording(replace(product, policy=policy, state=state, **changes), features)
        company.formulas = replace(company.formulas, prescribed=prescribed.formulas)
    return company


def departure(company: Recording) -> str | None:
    """Return how a product departs from the variable annuity, if the prescribed events might misjudge it.

    A variation is safe if it changes only what they overrule, or fees and commissions.
    """
    product = company.product
    is_variation = issubclass(product.policy, VariableAnnuityPolicy) and product.separate_account
    if not (is_variation and issubclass(product.state, VariableAnnuityState)):
        return "is not a variable annuity"
    if not issubclass(product.policy, StandardProjectionPolicy):
        return f"has its own {_clashing_names(product)[0]}, a name that the standard projection needs"
    for phase in PHASES:
        required = [event for event in getattr(variable_annuity, phase) if event not in _OPTIONAL]
        if (kept := [event for event in getattr(product, phase) if event in required]) != required:
            missing = next((event for event in required if event not in kept), None)
            return f"does without {missing.__name__}" if missing else f"reorders the {phase} events"

    built_in, monthly_events = quantities_of(VariableAnnuityState), list(product.monthly)
    charging = monthly_events[
        monthly_events.index(fixed_account.set_aside) : monthly_events.index(funds.rebalance)
    ]
    own_fees = [] if all(event in monthly_events for event in _FEES) else charging
    arrays = {element: name for name, elements in company.layout.arrays.items() for element in elements}
    for recorded in (each for phase in company.events.values() for each in phase):
        if recorded.event not in variable_annuity.events:
            allowed = (*_HARMLESS, *["account", "fixed_value"] * (recorded.event in own_fees))
            for name, node in recorded.after.items():
                quantity = company.quantities[name]
                matters = arrays.get(name, name) in built_in or quantity.cash_flow or quantity.is_asset
                if matters and name not in allowed and node != recorded.before.get(name):
                    return (
                        f"sets state.{name} in {getattr(recorded.event, '__name__', 'an event of its own')}"
                    )
    return None


def _clashing_names(product: Product) -> list[str]:
    inputs = [*GIVEN_KEYS, *PrescribedPolicy.__annotations__]
    own_state = [name for name in PrescribedState.__annotations__ if name in quantities_of(product.state)]
    return [key for key in inputs if hasattr(product.policy, key)] + own_state
