"""An amount per policy is not taken for a total, nor an annual rate for a month's."""

import linecache
import math
import textwrap
from dataclasses import replace

import pytest

import seriatim
from seriatim import InputError, ProductError, balance, clamp, monthly, monthly_growth, number, rate
from seriatim.products import fixed_annuity, life, term, variable_annuity
from seriatim_kernels.dsl.policy import groups_of, inputs_of
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products import BUILT_IN
from support import one_plan

ANNUITY_EVENTS = {"charge_fee": variable_annuity, "credit_interest": fixed_annuity}


def record(instead_of, lines):
    """Record a built-in product with these lines in place of one event."""
    product = ANNUITY_EVENTS.get(instead_of, term)

    class Policy(product.policy):
        skew: float = number("share of a year's lapses that fall in a month", default=0.1)
        disability: float = rate("annual decrement by disability", default=0)

    class State(product.state):
        counter: float = balance()

    source = f"def mine(policy, month, state):\n{textwrap.indent(lines, '    ')}\n"
    linecache.cache["mine.py"] = (len(source), None, source.splitlines(keepends=True), "mine.py")
    names = {"math": math, "monthly": monthly, "monthly_growth": monthly_growth, "clamp": clamp}
    exec(compile(source, "mine.py", "exec"), names)
    return Recording(product.replace(instead_of, with_=names["mine"], policy=Policy, state=State), {})


COUNT, ANNUAL, TWICE = "not in proportion to state.policies", "is annual", "monthly twice"
Q, DIE = "month.q(policy.mortality_table)", "\nstate.policies -= state.deaths"


@pytest.mark.parametrize(
    ("instead_of", "lines", "reason"),
    [
        ("pay_expenses", "state.expenses = 5", COUNT),
        ("pay_expenses", "state.expenses = state.policies * 5 + 1", COUNT),
        ("pay_expenses", "state.expenses = 5 if policy.face_amount == 77 else state.policies", COUNT),
        ("pay_expenses", "state.expenses = min(state.policies * 5, 1000)", COUNT),
        ("pay_expenses", "state.expenses = state.policies * (4 if state.policies > 100 else 5)", COUNT),
        (
            "pay_expenses",
            "state.expenses = state.policies * state.counter\nstate.counter += state.policies",
            COUNT,
        ),
        (
            "pay_face_amount",
            "state.death_benefits = state.policies * state.deaths * policy.face_amount",
            COUNT,
        ),
        (
            "pay_face_amount",
            "state.death_benefits = monthly(state.mortality_rate) * policy.face_amount",
            COUNT,
        ),
        ("die", "state.deaths = monthly(state.mortality_rate)", COUNT),
        ("lapse", "state.policies -= 0.01", COUNT),
        ("charge_fee", "state.account -= state.policies * 2", "state.account is an amount per policy"),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate", ANNUAL),
        ("set_lapse_rate", "state.lapse_rate = min(policy.lapse_rate * 1.5 + 0.01, 1)", ANNUAL),
        (
            "set_lapse_rate",
            "state.lapse_rate = policy.lapse_rate * (2 if month.series('x') > 0 else 1)",
            ANNUAL,
        ),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate if month.policy_year < 5 else 0", ANNUAL),
        ("set_lapse_rate", "state.lapse_rate = monthly(policy.lapse_rate) + policy.disability", ANNUAL),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate if month.policy_month >= 12 else 0", ANNUAL),
        (
            "lapse",
            "state.policies *= 1 - policy.lapse_rate * (month.index < 12 * policy.premium_years)",
            ANNUAL,
        ),
        ("lapse", "state.policies *= 1 - policy.lapse_rate * (0.2 if month.series('x') > 0 else 1)", ANNUAL),
        ("lapse", "state.policies *= 1 - policy.lapse_rate", ANNUAL),
        ("die", f"state.deaths = state.policies * state.mortality_rate{DIE}", ANNUAL),
        ("die", f"state.deaths = state.policies * (1 - math.exp(-{Q})){DIE}", ANNUAL),
        ("pay_face_amount", f"state.death_benefits = state.policies * {Q} * policy.face_amount", ANNUAL),
        (
            "pay_expenses",
            "state.expenses = state.policies * policy.maintenance_expense * state.price_level",
            ANNUAL,
        ),
        ("charge_fee", "state.account *= 1 - policy.account_fee", ANNUAL),
        ("credit_interest", "state.account *= 1 + state.credited_rate\nstate.account_mid_month = 0", ANNUAL),
        ("set_mortality_rate", f"state.mortality_rate = monthly({Q})", TWICE),
        ("set_mortality_rate", f"state.mortality_rate = 1.1 * {Q} / 12", TWICE),
    ],
)
def test_wrong_units_are_refused_at_their_line(instead_of, lines, reason):
    with pytest.raises(ProductError, match=rf"^mine of product \w+: .*{reason}.*\n  mine.py, line \d"):
        record(instead_of, lines)


@pytest.mark.parametrize(
    ("instead_of", "lines"),
    [
        ("pay_expenses", "state.expenses = 5\nstate.expenses *= state.policies"),
        (
            "pay_expenses",
            "state.expenses = policy.policy_count * 5 + max(state.premiums - state.commissions, 0)",
        ),
        ("pay_expenses", "state.expenses = state.premiums / max(state.policies, 1e-9) * state.policies"),
        ("pay_expenses", "state.expenses = state.policies * (state.policies / policy.policy_count) ** 0.5"),
        (
            "pay_expenses",
            "if state.policies > 0:\n    state.expenses = state.counter\nstate.counter = state.premiums",
        ),
        ("pay_expenses", "state.expenses = state.policies / 12 * policy.maintenance_expense"),
        ("pay_face_amount", "state.expenses += state.deaths * policy.maintenance_expense"),
        (
            "pay_expenses",
            "state.expenses = state.policies * policy.maintenance_expense * (month.index % 12 == 0)",
        ),
        ("set_lapse_rate", "state.lapse_rate = 10 * policy.lapse_rate / 12"),
        ("set_lapse_rate", "state.lapse_rate = 1 - (1 - policy.lapse_rate) ** (1 / 12)"),
        ("set_lapse_rate", "state.lapse_rate = 1 - math.exp(math.log(1 - policy.lapse_rate) * 0.0833)"),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate if month.policy_month % 12 == 11 else 0"),
        ("set_lapse_rate", "state.lapse_rate = 0 if (month.policy_month + 1) % 12 else policy.lapse_rate"),
        (
            "set_lapse_rate",
            "state.lapse_rate = policy.lapse_rate * (0.45 if month.index % 12 == 0 else 0.05)",
        ),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate * policy.skew"),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate if 11 <= month.policy_month < 12 else 0"),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate * (month.policy_month % 12 + 1 >= 12)"),
        ("set_lapse_rate", "state.lapse_rate = policy.lapse_rate * (1 / 12 if month.index >= 12 else 0)"),
        (
            "set_lapse_rate",
            "state.lapse_rate = 0.004 + 0.5 * max(month.series('x') - policy.expense_inflation, 0)",
        ),
        (
            "set_lapse_rate",
            "state.counter += 1\nstate.lapse_rate = policy.lapse_rate * (state.counter == 12)",
        ),
        ("die", f"state.deaths = state.policies * {Q} / (12 - month.policy_month % 12 * {Q}){DIE}"),
        ("set_mortality_rate", f"state.mortality_rate = 12 * monthly({Q})"),
        ("set_mortality_rate", f"state.mortality_rate = 0.1 * {Q}"),
        ("charge_fee", "state.account -= state.account / 12 * policy.account_fee"),
        (
            "charge_fee",
            "if (state.account > 0) & (month.index % 12 == 0):\n    state.account *= 1 - policy.account_fee",
        ),
        ("charge_fee", "if month.policy_month % 12 == 0:\n    state.account *= 1 - policy.account_fee"),
        (
            "credit_interest",
            "state.account *= monthly_growth(state.credited_rate)\nstate.account_mid_month = 0",
        ),
    ],
)
def test_right_units_are_accepted(instead_of, lines):
    assert record(instead_of, lines).has_own_events


@pytest.mark.parametrize("product", BUILT_IN.values(), ids=list(BUILT_IN))
def test_the_built_in_events_pass_beside_a_users_own(product):
    own = replace(product, opening=[*product.opening, lambda policy, month, state: None])
    yields = {key: "ust_5y" for key, rule in inputs_of(product.policy).items() if rule.kind == "yield"}
    for features in ({}, dict.fromkeys(groups_of(product.policy), "") | yields):
        assert Recording(own, features).formulas == Recording(product, features).formulas


def test_wrong_units_stop_a_valuation():
    def lapse_annually(policy, month, state):
        state.lapse_rate = policy.lapse_rate

    with pytest.raises(InputError, match=r"policy.lapse_rate is annual.*write monthly\(rate\)"):
        seriatim.check(one_plan(term.replace(life.set_lapse_rate, with_=lapse_annually)))
