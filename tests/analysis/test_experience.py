"""The walk's first steps, against valuations of in-forces that are worked out by hand."""

from datetime import date
from itertools import pairwise

import polars as pl
import pytest

import seriatim
from filed.test_statutory import with_carried
from support import flat_table, one_plan, scenario_frame

MARCH, COUNT, ACCOUNT = date(2027, 3, 31), pl.col("policy_count"), pl.col("account_value")
LIVES, STAYS = 0.99**0.25, 0.95**0.25
GROWTH = ((1 - 0.01 / 12) * 1.005) ** 3
UP = seriatim.Shock("spread", plus=0.01)


def amounts(*runs, **options):
    return dict(seriatim.walk(*runs, **options).table.select("step", "amount").rows())


@pytest.fixture(scope="module")
def steady(block, with_plans):
    """Funds earn 0.5% a month on average, 1% die in a year, and 5% lapse."""
    returns = [[-0.01], [0.02]]
    return with_plans(block, T={"lapse_rate": 0.05}).replace(
        inforce=block.inforce.drop("lapse_rate").with_columns(policy_count=100.0),
        scenarios=scenario_frame(120, ust_1y=0.03, us=returns, intl=returns),
    )


@pytest.fixture(scope="module")
def december(steady):
    return seriatim.value(steady)


@pytest.fixture(scope="module")
def expected(steady):
    rows = steady.inforce.with_columns(COUNT * LIVES * STAYS, ACCOUNT * GROWTH)
    return steady.replace(valuation_date=MARCH, inforce=rows)


def test_each_cause_is_the_difference_of_two_valuations(december, expected, tmp_path):
    def counts(others, **own):
        by_id = {key[1:]: count for key, count in own.items()}
        return pl.col("policy_id").replace_strict(by_id, default=others, return_dtype=pl.Float64)

    after_deaths = counts(100, _000=0, _001=98) * STAYS
    after_lapses, after_exits = (
        counts(100, _000=0, _001=95, _003=0),
        counts(100, _000=0, _001=95, _003=0, _004=0),
    )
    fall = ACCOUNT * pl.when(fund="us").then(0.8).otherwise(0.9)
    deposit = ACCOUNT + pl.when(policy_id="005").then(5000).otherwise(0)
    changes = [{"policy_count": each} for each in (after_deaths, after_lapses, after_exits)]
    rows, runs = expected.inforce, [december, seriatim.value(expected)]
    for change in (*changes, {"account_value": fall}, {"account_value": deposit}):
        rows = rows.with_columns(**change)
        runs.append(seriatim.value(expected.replace(inforce=rows.filter(COUNT > 0))))
    (exits := tmp_path / "exits.csv").write_text(
        "Policy ID,Reason,policy_count\n000,Death,\n001,death,2\n001,lapse,3\n003,surrender,\n999,lapse,\n"
    )

    moved = seriatim.walk(december, runs[-1], exits=exits)
    table, reserves = moved.table[1:7], [run.stochastic_reserve for run in runs]
    assert table["step"].to_list() == [
        "time",
        "deaths",
        "lapses",
        "exits",
        "equity markets",
        "continuing policies",
    ]
    differences = [after - before for before, after in pairwise(reserves)]
    # The hand's deaths leave out that a few of those who would have died lapse first.
    assert table["amount"].to_list() == pytest.approx(differences, abs=2e-5 * reserves[0])
    assert table["amount"][0] == pytest.approx(differences[0], rel=1e-9)
    assert table["amount"][3:].to_list() == pytest.approx(differences[3:], rel=1e-9)
    assert table["rows"].drop_nulls().to_list() == [-1, -1, -1]
    assert "1 of the 4 listed exits did not leave" in str(moved)
    assert amounts(december, runs[-1])["exits"] == pytest.approx(sum(differences[1:4]), rel=1e-9)


@pytest.mark.parametrize(
    ("reasons", "problem"), [(["D"], "must be one of death"), (["death", "lapse"], "only reason")]
)
def test_unclear_reasons_are_refused(december, reasons, problem):
    with pytest.raises(seriatim.InputError, match=problem):
        seriatim.walk(december, december, exits=pl.DataFrame({"policy_id": "000", "reason": reasons}))


def test_a_quarter_that_goes_as_expected_is_all_time_even_if_it_is_not_whole_months(december, expected):
    moved = seriatim.walk(december, seriatim.value(expected.replace(valuation_date=date(2027, 4, 9))))
    assert "3 whole months" in str(moved)
    assert moved.table.filter(pl.col("amount").abs() > 1e-4)["step"].to_list()[1:-1] == ["time"]


def test_an_annuity_that_outlasts_a_death_is_expected_to():
    def valued(on, *rows):
        joint = {"issue_age": 85, "mortality_table": "hers", "survivor_share": 0.6}
        plan = {
            "lapse_rate": None,
            "payment": 100,
            "payment_mode": "annual",
            "certain_years": 4,
            "joint": joint,
        }
        own = {"issue_date": date(2025, 6, 1), "issue_age": 90}
        rows = [
            own | dict(zip(("joint_alive", "term_years", "policy_count"), row, strict=True)) for row in rows
        ]
        tables = {"table": flat_table(0.2, range(101)), "hers": flat_table(0.1, range(101))}
        settings = {"mortality_tables": tables, "scenarios": scenario_frame(240, ust_1y=0)}
        return seriatim.value(one_plan("payout_annuity", rows, plan, valuation_date=on, **settings))

    his, hers = 0.8**0.25, 0.9**0.25
    prior = valued(date(2026, 12, 31), ("both", 999, 1), ("first", 999, 1))
    expected = valued(
        MARCH,
        ("both", 999, his * hers),
        ("first", 999, his * (1 - hers) + his),
        ("second", 999, hers * (1 - his)),
        ("first", 4, (1 - his) * (1 - hers) + 1 - his),
    )
    current = valued(MARCH, ("second", 999, 1), ("first", 4, 1))
    steps = amounts(prior, current, exits=pl.DataFrame({"policy_id": ["P1", "P2"], "reason": "death"}))
    assert steps["time"] == pytest.approx(expected.stochastic_reserve - prior.stochastic_reserve, abs=1e-6)
    assert steps["deaths"] == pytest.approx(current.stochastic_reserve - expected.stochastic_reserve)


@pytest.fixture(scope="module")
def statutory():
    return seriatim.value(with_carried())


def test_a_statutory_walk_moves_the_booked_figure(statutory):
    valuation = with_carried()
    falls = pl.col("account_value", "net_premium_reserve") * 0.8
    rows = valuation.inforce.with_columns(falls)
    fallen = seriatim.value(valuation.replace(inforce=rows))
    rows = rows.with_columns(pl.col("formula_reserve") + 10)
    lighter = {"mortality_multiplier": 0.01, "premium_mode": "annual"}
    plans = valuation.plans | {"term": valuation.plans["term"] | lighter}
    current = seriatim.value(valuation.replace(inforce=rows[:-1], plans=plans))

    moved = seriatim.walk(statutory, current)
    steps = dict(moved.table.select("step", "amount").rows())
    assert moved.title.startswith("Walk of the statutory reserve")
    assert steps["prior reserve"] == statutory.statutory_reserve
    assert steps["current reserve"] == current.statutory_reserve
    assert steps["exits"] == -70
    # A given net premium reserve keeps its excess over the cash value, which is 3% of the account.
    kept = pl.when(plan="life").then(0.03 * 0.2 * ACCOUNT * COUNT * (1 - pl.col("quota_share")))
    excess = valuation.inforce.select(kept.sum()).item()
    change = fallen.statutory_reserve - statutory.statutory_reserve
    assert steps["equity markets"] == pytest.approx(change + excess)
    assert steps["given reserves"] == pytest.approx(25 - excess)
    assert [steps[step] for step in ("time", "continuing policies", "rates", "model", "assets")] == [0] * 5
    assert "governs term is stochastic, then net premium from the step for assumptions" in str(moved)
    checks = seriatim.compare(current, statutory, max_fall=0).table
    assert checks.filter(of="(all)")["value"].item() == round(
        current.statutory_reserve / statutory.statutory_reserve - 1, 4
    )
    assert checks.filter(result="warning")["check"].to_list() == [
        "governed by net premium, and before by stochastic"
    ]


def test_new_business_is_taken_out_of_the_filed_totals_exactly(statutory):
    valuation = with_carried()
    steps = amounts(seriatim.value(valuation.replace(inforce=valuation.inforce[9:-1])), statutory)
    assert [step for step in steps if steps[step]][1:-1] == ["new business"]


def test_figures_of_the_cte_do_not_pass_for_the_booked_one(statutory, december):
    assert set(seriatim.greeks(statutory, {"up": UP})["of"]) == {"stochastic CTE"}
    assert set(seriatim.contributions(statutory, "plan")["of"]) == {"stochastic CTE"}
    assert "of" not in seriatim.greeks(december, {"up": UP})


def test_only_one_run_is_statutory(statutory):
    valuation = with_carried()
    other = seriatim.value(valuation.replace(statutory=False, inforce=valuation.inforce[:-3]))
    gap = statutory.statutory_reserve - other.stochastic_reserve
    for runs, sign in [((other, statutory), 1), ((statutory, other), -1)]:
        steps = {step: amount for step, amount in amounts(*runs).items() if amount}
        assert list(steps) == ["prior reserve", "statutory basis", "current reserve"]
        assert steps["statutory basis"] == pytest.approx(sign * gap)
    assert seriatim.compare(statutory, other, max_rise=0, max_fall=0).passed
