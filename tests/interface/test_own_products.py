import functools
import importlib
import math
import sys
from dataclasses import replace

import numpy as np
import pytest

import seriatim
from seriatim import InsuredPolicy, Product, State, balance, clamp, monthly, number
from seriatim.products import life, term, variable_annuity
from support import flat_table, one_plan, scenario_frame

FEE = 1.0


def paying(event, **settings):
    product = Product(name="own", standard="pv", policy=InsuredPolicy, monthly=[event])
    plan = {"lapse_rate": None, "premium": None, "term_years": 1}
    return one_plan(
        replace(product, **settings), plan=plan, scenarios=scenario_frame(12, ust_1y=0, x=X[:, None])
    )


X = np.array([-2.5, -1, 0, 0.3, 1, 2, 7])


def helper(x, *, least=0.5):
    if x < 0:
        return -x
    return max(x, least)


FORMULAS = [
    lambda x: 3 - x * 2 + x / 4 - (-x) ** 2,
    lambda x: x // 2 + x % 2 + math.floor(x) * math.ceil(x),
    lambda x: min(x, 1, 2 * x) + max([x, 0]) + abs(x) + clamp(x, -1, 0.5),
    lambda x: math.exp(x) + np.exp(x) + math.sqrt(abs(x)) + math.log(x + 3) + 1.5**x,
    lambda x: 1 / x if x != 0 else 9,
    lambda x: (0 < x <= 1 or not x >= -1) + (x in (2, 7)) * 10,
    lambda x: sum(helper(x + k, least=k) for k in range(3)),
    lambda x: monthly(x / 5),
    lambda x: np.float64(2) * x + functools.reduce(max, [x, 1]),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_compiled_events_agree_with_plain_python(formula):
    def pay(policy, month, state):
        state.expenses = state.policies * formula(month.series("x"))

    first_month = seriatim.value(paying(pay)).cashflows.filter(month=0)["net_cashflow"]
    assert (-first_month).to_list() == pytest.approx([formula(float(x)) for x in X], abs=1e-12)


def test_a_balance_carries_from_month_to_month_on_each_scenario():
    class Shadowed(State):
        shadow: float = balance()

    def accumulate(policy, month, state):
        state.shadow = max(state.shadow + month.series("x"), 0)

    def pay_out(policy, month, state):
        state.maturity_benefits = state.policies * state.shadow

    run = seriatim.value(paying(accumulate, state=Shadowed, maturity=[pay_out]))
    assert run.scenario_reserves["reserve"].to_list() == pytest.approx(11 * np.maximum(X, 0))


def test_one_rule_of_a_built_in_is_replaced_beside_the_original():
    class Policy(variable_annuity.policy):
        flat_lapses: float = number("a month")

    def lapse_flatly(policy, month, state):
        state.lapses = policy.policy_count * policy.flat_lapses
        state.policies -= state.lapses

    own = variable_annuity.replace(life.lapse, with_=lapse_flatly, policy=Policy)
    valuation = one_plan("variable_annuity", rows=[{"plan": "plan"}, {"plan": "own"}])
    plan = valuation.plans["plan"]
    valuation = valuation.replace(plans={"plan": plan, "own": plan | {"product": own, "flat_lapses": 0.01}})
    run = seriatim.value(valuation, detail=True)
    assert run.cashflows["policies"][10] == pytest.approx(1.9)
    assert "def lapse_flatly" in run.manifest.products["variable_annuity (2)"]["source"]


def test_a_changed_constant_is_never_stale(monkeypatch):
    def pay(policy, month, state):
        state.expenses = state.policies * FEE

    valuation = paying(pay)
    first = seriatim.value(valuation)
    monkeypatch.setitem(globals(), "FEE", 2.0)
    second = seriatim.value(valuation)
    assert (first.stochastic_reserve, second.stochastic_reserve) == (11, 22)
    assert first.manifest.identity != second.manifest.identity


def test_an_edited_helper_in_another_file_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_fees.py").write_text("def fee(x):\n    return max(x, 1)\n")
    fees = importlib.import_module("own_fees")

    def pay(policy, month, state):
        state.expenses = state.policies * fees.fee(month.series("x"))

    assert seriatim.value(paying(pay), tmp_path / "run").cte(0.9) == 77
    (tmp_path / "own_fees.py").write_text("def fee(x):\n    return max(x, 10)\n")
    importlib.reload(fees)
    with pytest.raises(seriatim.InputError, match="differs in product code"):
        seriatim.value(paying(pay), tmp_path / "run")
    again = seriatim.value(paying(pay), tmp_path / "run", overwrite=True)
    assert (again.cte(0.9), again.chunks["reused"]) == (110, 0)


def test_raised_mortality_is_never_stale():
    def reserve(multiplier):
        plan = {"mortality_multiplier": multiplier, "term_years": 1}
        return seriatim.value(
            one_plan(plan=plan, mortality_tables={"table": flat_table(0.1)})
        ).stochastic_reserve

    assert [reserve(1), reserve(1.1)] == pytest.approx([1000 * (1 - p ** (11 / 12)) for p in (0.9, 0.89)])


def test_an_event_without_source_runs():
    names = {}
    exec("def pay(policy, month, state):\n    state.expenses = state.policies * max(month.index, 9)", names)
    assert seriatim.value(paying(names["pay"])).stochastic_reserve == 100


def misspelt_state(policy, month, state):
    state.expense = 1


def misspelt_input(policy, month, state):
    state.expenses = policy.face_amont


def read_too_soon(policy, month, state):
    state.expenses = state.cash_value


def indexing(policy, month, state):
    state.expenses = [1, 2][month.policy_year]


def endless(policy, month, state):
    while state.policies > 0:
        state.policies -= 1


def comparing_names(policy, month, state):
    state.expenses = policy.mortality_table == "male"


def changing_the_policy(policy, month, state):
    policy.face_amount = 0


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (misspelt_state, "state has no expense; did you mean expenses?"),
        (misspelt_input, "policy has no face_amont; did you mean face_amount?"),
        (read_too_soon, "state.cash_value has not been set"),
        (indexing, "index an Array([...]), use look_up"),
        (endless, "too many ways"),
        (comparing_names, "a table cannot be compared"),
        (changing_the_policy, "policy cannot be changed"),
    ],
)
def test_a_mistake_gets_a_short_message_that_points_at_its_line(event, message):
    with pytest.raises(seriatim.InputError) as raised:
        seriatim.value(paying(event))
    assert message in str(raised.value)
    assert f"{__file__}, line {event.__code__.co_firstlineno + 1}" in str(raised.value)
    assert len(str(raised.value).splitlines()) == 3


def is_true(policy, month, state):
    state.expenses = 1 if (month.index > 3) is True else 0


def is_float(policy, month, state):
    state.expenses = 1 if isinstance(month.index, float) else 0


@pytest.mark.parametrize("event", [is_true, is_float])
def test_a_test_that_would_quietly_be_false_is_refused(event):
    with pytest.raises(seriatim.InputError, match=f"line {event.__code__.co_firstlineno + 1}"):
        seriatim.check(paying(event))


def test_replacing_an_event_that_is_not_there_is_an_error():
    with pytest.raises(seriatim.ProductError, match="indexing is not an event of term"):
        term.replace(indexing, with_=endless)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("formula", [lambda x: np.exp(1000 * x), lambda x: np.log(x), lambda x: np.sqrt(x)])
def test_nan_and_infinity_never_reach_a_result(formula):
    def pay(policy, month, state):
        state.expenses = state.policies * formula(month.series("x"))

    with pytest.raises(seriatim.RunError, match=r"policy P1 of product own: an amount is not a number"):
        seriatim.value(paying(pay))
