"""Whole valuations that use a second life, repeated groups, an index and a plan's own look-up table."""

import math
from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy import stats

import seriatim
from seriatim import InputError, ProductError, Shock
from seriatim.products import (
    Array,
    InsuredPolicy,
    Product,
    State,
    balance,
    group,
    index_series,
    interp,
    life,
    monthly,
    normal_cdf,
    number,
    number_list,
    rate,
    repeated,
)
from seriatim_kernels.backends.cpu import arrangement
from seriatim_kernels.ir.record import record
from support import flat_table, one_plan, random_scenarios, scenario_frame

NO_TERM_KEYS = {"lapse_rate": None, "premium": None}


class Joint(life.SecondLife):
    survivor_share = rate("share of the payment while only the second life lives")


class JointPolicy(InsuredPolicy):
    joint = group(Joint)


class JointState(State):
    first = balance()
    second = balance()


def open_lives(policy, month, state):
    state.first = state.second = 1


def pay_while_either_lives(policy, month, state):
    share = state.first + policy.joint.survivor_share * state.second * (1 - state.first)
    state.maturity_benefits = state.policies * share
    state.first *= 1 - monthly(1 if month.at_last_age else month.q(policy.mortality_table) / 2)
    state.second *= 1 - monthly(month.q(policy.joint.mortality_table))


JOINT = Product(
    name="joint",
    standard="pv",
    policy=JointPolicy,
    state=JointState,
    opening=[open_lives],
    monthly=[pay_while_either_lives],
)
HERS = pl.DataFrame({"age": range(50, 111), "q": np.linspace(0.01, 0.31, 61)})


def joint_valuation(first_age, second_age, hers=HERS):
    row = {"issue_date": date(2027, 1, 1), "issue_age": first_age, "joint_issue_age": second_age}
    plan = NO_TERM_KEYS | {"term_years": 999, "joint": {"mortality_table": "hers", "survivor_share": 0.6}}
    tables = {"table": flat_table(0.2, range(60, 101)), "hers": hers}
    scenarios = scenario_frame(720, ust_1y=0)
    return one_plan(JOINT, [row], plan, new_business=True, mortality_tables=tables, scenarios=scenarios)


def survival(annual_rates):
    """Return the chance of being alive at the start of each month. All die in the month after the rates."""
    alive = np.cumprod([1, *np.repeat((1 - np.asarray(annual_rates)) ** (1 / 12), 12)])
    return np.pad(alive, (0, 1000 - len(alive)))


@pytest.mark.parametrize(("first_age", "second_age"), [(95, 55), (62, 104), (100, 110)])
def test_a_second_life_has_its_own_age_and_table_and_cover_lasts_until_both_end(first_age, second_age):
    first, second = survival([0.1] * (100 - first_age)), survival(HERS["q"][second_age - 50 : -1])
    expected = np.trim_zeros(first + 0.6 * second * (1 - first), "b")
    run = seriatim.value(joint_valuation(first_age, second_age), detail=True)
    assert np.trim_zeros(run.cashflows["maturity_benefits"].to_numpy(), "b") == pytest.approx(expected)


def test_a_stored_run_keeps_its_second_life(tmp_path):
    run = seriatim.value(joint_valuation(95, 55), tmp_path / "run")
    assert seriatim.verify(tmp_path / "run", recompute=True).digest == run.digest


@pytest.mark.parametrize(
    ("ages", "hers", "message"),
    [
        ((70, 49), HERS, "joint.issue_age.*table hers has no rate"),
        ((70, 111), HERS, "joint.issue_age.*table hers has no rate"),
        ((70, 60), HERS.head(30), "joint.issue_age.*close_tables"),
        ((101, 60), HERS, "issue_age.*table table has no rate"),
        ((70, 60.5), HERS, "joint.issue_age.*whole number"),
    ],
)
def test_each_life_must_be_within_its_own_table(ages, hers, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        seriatim.check(joint_valuation(*ages, hers))


def test_a_plan_holds_many_funds_whose_columns_an_equity_shock_moves():
    returns = {f"f{n}": n / 1000 for n in range(2, 14)}
    tables = {f"fund_{n}": {"name": f"f{n}"} for n in range(2, 14)}
    row = {f"fund_{n}_value": 5.0 * n for n in range(2, 14)}
    scenarios = scenario_frame(60, ust_1y=0, us=0, **returns)
    valuation = one_plan("variable_annuity", [row], tables | {"gmab": True}, scenarios=scenarios)
    run = seriatim.value(valuation.replace(segments={"variable_annuity": {"standard": "pv"}}))
    left = sum(5 * n * (1 + n / 1000) ** 59 for n in (12, 13))

    # All but the last two funds are wiped out, and the guarantee pays for the shortfall.
    shock = Shock("equity", times=0, funds=dict.fromkeys(["us", *returns], 1) | {"f12": 0, "f13": 0})
    found = seriatim.sensitivities(run, {"fall": shock}, progress=False).table["reserve"].item()
    assert found == pytest.approx(1000 - left, rel=1e-10)


class Segment:
    growth = number("the index now over its level when the segment opened", 1, invested_in="series")


class IndexedPolicy(InsuredPolicy):
    series = index_series("the index")
    segments = repeated(Segment, "segment", last=3, always=True)
    gains = number_list("growth of the index", high=3)
    credits = number_list("the credit at each", np.linspace(0, 0.09, 10).tolist())


class IndexedState(State):
    growth: Array = balance(per="segments")


def open_segments(policy, month, state):
    state.growth = [segment.growth for segment in policy.segments]


def credit(policy, month, state):
    state.growth *= 1 + month.total_return(policy.series)
    maturing = month.policy_month % 3
    paid = interp(state.growth[maturing], policy.gains, policy.credits)
    for band in range(7):
        if (state.growth[0] > 0.9 + band / 40) & (policy.face_amount > 125 * band):
            paid += normal_cdf(math.log1p(band * state.growth[1]) - 2) / 100
    state.maturity_benefits = state.policies * paid * policy.face_amount
    state.growth[maturing] = 1


INDEXED = Product(
    name="indexed",
    standard="pv",
    policy=IndexedPolicy,
    state=IndexedState,
    opening=[open_segments],
    monthly=[credit],
)
GAINS = np.geomspace(0.95, 1.1, 10).tolist()
SCENARIOS = random_scenarios(3, 24).with_columns(ust_1y=0.0)


def indexed_valuation(**plan):
    rows = [{"face_amount": 300.0 * n, "segment_2_growth": 1 + n / 50} for n in range(1, 4)]
    plan = NO_TERM_KEYS | {"term_years": 2, "series": "intl", "gains": GAINS} | plan
    return one_plan(INDEXED, rows, plan, scenarios=SCENARIOS)


def indexed_reserves(shock):
    totals, bands = np.zeros(3), np.arange(7)
    for scenario, n in np.ndindex(3, 3):
        growth, face = shock * np.array([1, 1 + (n + 1) / 50, 1]), 300 * (n + 1)
        for month, earned in enumerate(SCENARIOS.filter(scenario=scenario + 1)["intl"][1:24], 1):
            growth *= 1 + earned
            counted = bands[(growth[0] > 0.9 + bands / 40) & (face > 125 * bands)]
            bonus = stats.norm.cdf(np.log1p(counted * growth[1]) - 2).sum() / 100
            totals[scenario] += face * (np.interp(growth[month % 3], GAINS, np.arange(10) / 100) + bonus)
            growth[month % 3] = 1
    return totals


def test_an_indexed_product_agrees_with_numpy_in_every_arrangement(tmp_path, monkeypatch):
    run = seriatim.value(indexed_valuation(), tmp_path / "run")
    assert run.scenario_reserves["reserve"].to_numpy() == pytest.approx(indexed_reserves(1), rel=1e-12)

    stored = seriatim.open_run(tmp_path / "run")
    fall = seriatim.sensitivities(stored, {"fall": Shock("equity", times=0.9)}, progress=False)
    assert fall.table["reserve"].item() == pytest.approx(indexed_reserves(0.9).max(), rel=1e-12)

    monkeypatch.setattr(arrangement, "FEWEST_ROWS", 1)
    monkeypatch.setattr(arrangement, "FEWEST_IN_A_VECTOR", 0)
    assert seriatim.value(indexed_valuation()).digest == run.digest


@pytest.mark.parametrize(
    ("gains", "message"),
    [
        (None, "gains is required"),
        (1.0, "gains: must be a list of numbers"),
        ([1, 95], "gains: must be a number from 0 to 3"),
        ([1, 2], "2 keys, but 10 values"),
        (GAINS[::-1], "each greater than the one before"),
    ],
)
def test_a_plans_list_of_numbers_is_checked(gains, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(indexed_valuation(gains=gains))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"a": balance(per="funds")}, "per funds, which is not a repeated"),
        ({"a": balance(size=2), "a_1": balance()}, "rename state.a_1"),
    ],
)
def test_an_array_that_cannot_be_laid_out_is_refused(declared, message):
    with pytest.raises(ProductError, match=message):
        record(Product(name="own", standard="pv", policy=InsuredPolicy, state=type("S", (State,), declared)))
