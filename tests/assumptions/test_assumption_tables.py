"""Assumption tables give what the same rates give as lists and columns, or are refused by name."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim import Shock
from support import flat_table, one_plan, random_scenarios

LAPSES = {"preferred": [0.10, 0.08, 0.05], "smoker": [0.20, 0.15, 0.12]}
LAPSE_CSV = "Risk,1,2,3+\nPreferred,10,8,5\nSMOKER ,20,15,12\n"
PAYING = {"premium": 0.25, "premium_mode": "monthly"}
DYING = {"mortality_tables": {"table": flat_table(0.01)}}


def table(by, *rows, column="lapse_rate", **settings):
    frame = pl.DataFrame([[str(cell) for cell in row] for row in rows], [*by, column], orient="row")
    return {"file": frame, "by": by, "column": column} | settings


def lapse_table(scale=1):
    rows = [
        (risk, year, scale * rate)
        for risk in LAPSES
        for year, rate in zip([1, 2, "3+"], LAPSES[risk], strict=True)
    ]
    return table(["risk", "policy_year"], *rows)


def two_risks(plan, count=6, **settings):
    rows = [
        {"risk": [*LAPSES][i % 2], "issue_age": 38 + i % 5, "issue_date": date(2026 - i % 3, 6, 1)}
        for i in range(count)
    ]
    return one_plan("term", rows, PAYING | plan, **DYING | settings)


def with_a_plan_for_each(valuation, column, values_of):
    """The same block as a company had to write it without tables."""
    inforce = valuation.inforce.with_columns(plan=pl.col(column).cast(pl.String))
    plans = {name: valuation.plans["plan"] | values_of(name) for name in inforce["plan"].unique()}
    return valuation.replace(inforce=inforce, plans=plans)


def valued(valuation, **options):
    return seriatim.value(valuation, progress=False, **options)


def reserve(valuation):
    found = valued(valuation).stochastic_reserve
    assert found > 0
    return found


def refusal(valuation):
    with pytest.raises(seriatim.InputError) as raised:
        seriatim.check(valuation)
    return str(raised.value)


@pytest.mark.parametrize("count", [6, 1200])  # The larger block has policies in the lanes.
def test_tables_by_class_and_age_equal_a_plan_for_each(count):
    by_age = table(["attained_age"], ("<41", 1), ("41-42", 2), ("43+", 3))
    block = two_risks({"lapse_rate": lapse_table(), "mortality_multiplier": by_age}, count)
    inforce = block.inforce.with_columns(cell=pl.format("{} {}", "risk", "issue_age"))

    def lists(cell):
        risk, age = cell.split()
        ages = range(int(age), int(age) + 5)
        return {"lapse_rate": LAPSES[risk], "mortality_multiplier": [1 + (a > 40) + (a > 42) for a in ages]}

    assert reserve(block) == reserve(with_a_plan_for_each(block.replace(inforce=inforce), "cell", lists))


def test_an_amount_changes_in_january_and_on_anniversaries():
    cells = [(2027, 1, 120), (2027, "2+", 240), ("2028+", "1-2", 360), ("2028+", "3+", 480)]
    plan = {"maintenance_expense": table(["calendar_year", "policy_year"], *cells), "term_years": 3}
    run = valued(one_plan("term", [{"issue_date": date(2026, 4, 10)}], plan), detail=True)
    assert run.cashflows["expenses"].to_list()[:27] == [10] * 3 + [20] * 9 + [30] * 3 + [40] * 12


def test_bands_of_any_column_choose_one_value_and_a_cell_wins():
    bands = table(["units", "issue_age"], ("<100", "0+", 12), ("100+", "0-39", 24), ("100+", "40+", 48))
    rows = [
        {"units": 99.5, "maintenance_expense": None},
        {"units": 100.0, "issue_age": 39},
        {"units": 1e6, "issue_age": 40},
        {"units": None, "maintenance_expense": 96.0},
    ]
    run = valued(one_plan("term", rows, {"maintenance_expense": bands}), detail=True)
    assert run.cashflows["expenses"][0] == 1 + 2 + 4 + 8
    assert run.manifest.unread_columns == []


@pytest.mark.parametrize(
    ("labels", "cells", "settings"),
    [
        (["1", "2"], ["01", "02"], {}),
        (["01", "02"], [1, 2], {"keep_columns": ["key"]}),
        (["Non  Smoker", "smoker"], ["NON SMOKER", " Smoker"], {}),
        (["s\u00e9lect", "b"], ["se\u0301lect", "b"], {}),
        (["0-39", "40+"], ["0-39", "40+"], {}),
        (["0-999", "1,000+"], ["$999", "$12,000.50"], {}),
        (["n", "s"], ["1", "2"], {"codes": {"key": {"1": "n", "2": "s"}}}),
        (["0-1", "2+"], None, {"derived": {"key": "number * 2"}}),
    ],
)
def test_keys_match_as_people_type_them(labels, cells, settings):
    rows = [{"key": cell} for cell in cells] if cells else [{"number": 0}, {"number": 1}]
    premiums = table(["key"], *zip(labels, [1, 10], strict=True))
    block = one_plan("term", rows, {"premium": premiums, "premium_mode": "annual"}, **settings)
    assert seriatim.check(block).control_totals["premium"][0] == 11


def test_a_table_may_be_by_an_input_that_another_table_gives():
    plan = {
        "premium": table(["term_years"], (5, 1), (10, 7)),
        "term_years": table(["code"], ("a", 5), ("b", 10)),
    }
    block = one_plan("term", [{"code": "a"}, {"code": "b"}], plan | {"premium_mode": "annual"})
    assert seriatim.check(block).control_totals["premium"][0] == 8


def test_mortality_may_be_a_table_in_the_plan():
    rates = {"m": 0.2, "f": 0.1}
    cells = [(sex, age, 1000 * q) for sex, q in rates.items() for age in range(95, 101)]
    own = {"mortality_table": table(["sex", "attained_age"], *cells, unit="per 1000"), "term_years": 999}
    block = one_plan("term", [{"sex": sex, "issue_age": 97} for sex in rates], own)
    named = with_a_plan_for_each(block, "sex", lambda sex: {"mortality_table": sex})
    tables = {sex: flat_table(q, range(95, 101)) for sex, q in rates.items()}
    assert reserve(block) == reserve(named.replace(mortality_tables=tables)) == pytest.approx(2000)


def test_a_features_rates_may_be_tables():
    def block(fee, rates):
        plan = {"term_years": 999, "glwb": {"start_age": 42, "fee": fee, "withdrawal_rates": rates}}
        settings = {
            "projection_years": 5,
            "scenarios": random_scenarios(2, 60),
            "age_tables": {"w": {42: 0.2}},
        }
        return one_plan("variable_annuity", [{"band": "b"}], plan, **settings)

    fee = table(["attained_age"], ("40-44", 100), ("45+", 200), unit="basis points")
    rates = table(["band", "attained_age"], ("a", "42+", 0.1), ("b", "42+", 0.2))
    assert reserve(block(fee, rates)) == pytest.approx(reserve(block(0.01, "w")), rel=1e-12)


def test_an_own_products_input_may_vary_by_year_and_its_follower_with_it():
    class Charged(seriatim.InsuredPolicy):
        cost: float = seriatim.number("a month, per 1,000 of face")
        billed: float = seriatim.number("a month, per 1,000 of face", same_as="cost")

    def pay(policy, month, state):
        state.expenses = state.policies * (policy.cost + 10 * policy.billed)

    product = seriatim.Product(name="charged", standard="pv", policy=Charged, monthly=[pay])
    cost = table(["calendar_year"], (2027, 1), ("2028+", 2), unit="per 1000")
    rows, plan = [{"issue_date": date(2026, 7, 1)}], {"lapse_rate": None, "premium": None, "term_years": 2}
    assert reserve(one_plan(product, rows, plan | {"cost": cost})) == 11 * (12 * 1 + 6 * 2)


def test_a_run_keeps_its_tables_for_verifying_tracing_shocks_and_walks(tmp_path):
    (file := tmp_path / "lapse.csv").write_text(LAPSE_CSV)
    block = two_risks({"lapse_rate": {"file": file, "by": ["risk", "policy_year"], "unit": "percent"}})
    first = valued(block, out=tmp_path / "run")
    file.write_text(LAPSE_CSV.replace("12", "13"))
    with pytest.raises(seriatim.InputError, match="lapse_rate"):
        valued(block, out=tmp_path / "run")
    file.unlink()

    run, halved = seriatim.open_run(tmp_path / "run"), valued(two_risks({"lapse_rate": lapse_table(0.5)}))
    assert seriatim.verify(tmp_path / "run", recompute=True, progress=False).largest_gap == 0
    monthly = seriatim.trace(tmp_path / "run", "P2", 1)["lapse_rate"].to_numpy()
    np.testing.assert_allclose(1 - (1 - monthly[[0, 12]]) ** 12, [0.15, 0.12])
    shocked = seriatim.sensitivities(run, {"half": Shock("lapse_rate", times=0.5)}, progress=False)
    assert shocked.table["reserve"].item() == pytest.approx(halved.stochastic_reserve, rel=1e-12)
    steps = seriatim.walk(run, halved, progress=False).table[1:-1].filter(pl.col("amount") != 0)
    assert steps["step"].to_list() == ["assumptions"]
    assert run.digest == first.digest


def test_quick_mode_reads_tables():
    block = two_risks({"lapse_rate": lapse_table()})
    assert seriatim.estimate(block, progress=False).estimated_reserve == pytest.approx(reserve(block))


YEARS = ["policy_year"]
POST_LEVEL = {"level_years": 2, "shock_lapse": 0.5, "deterioration": 1, "lapse_rate": 0.1}
RENEWALS = table(["attained_age"], ("0-42", 5), ("43+", 9))


@pytest.mark.parametrize(
    ("plan", "problem"),
    [
        ({"lapse_rate": table(["risk"], ("smoker", 0.1))}, '3 rows: row 1 (id P1, "risk preferred")'),
        ({"lapse_rate": table(YEARS, ("1-4", 0.1))}, '6 rows: row 1 (id P1, "policy_year 5")'),
        ({"lapse_rate": table(YEARS, (1, 0.1), ("3+", 0.1))}, '4 rows: row 1 (id P1, "policy_year 2")'),
        ({"lapse_rate": table(["attained_age"], ("39+", 0.1))}, '1 row: row 1 (id P1, "attained_age 38")'),
        (
            {"lapse_rate": table(["calendar_year"], ("2027-2030", 0))},
            '2 rows: row 1 (id P1, "calendar_year 2031',
        ),
        ({"lapse_rate": table(["calendar_year"], ("2028+", 0))}, '6 rows: row 1 (id P1, "calendar_year 2027'),
        ({"lapse_rate": table(["issue_age"], ("0-40", 0), ("40+", 0))}, "more than one value has the same"),
        ({"lapse_rate": table(["risk"], ("01", 0), ("1", 0))}, '2 rows: row 1 ("01"), row 2 ("1")'),
        ({"lapse_rate": table(["risk", *YEARS], ("a", 1, 0), ("", "2+", 0))}, "unmerge any merged cells"),
        ({"lapse_rate": table(YEARS, ("1+", 0), ("Total", 0))}, "remove any totals"),
        ({"lapse_rate": table(YEARS, (0, 0), ("1+", 0))}, "counted from 1"),
        ({"lapse_rate": table(YEARS, ("1+", 5))}, 'write unit = "percent"'),
        ({"expense_inflation": table(["risk"], ("smoker", 0.3))}, "0.3 means 30%"),
        ({"lapse_rate": table(["age"], ("1+", 0))}, "age could be either age"),
        ({"lapse_rate": table(["channel"], ("web", 0))}, "has no column channel"),
        (
            {"lapse_rate": table(["issue_age"], *[(i, 0) for i in range(2)], ("2+", 0)) | {"by": []}},
            "policy_year",
        ),
        ({"term_years": table(YEARS, ("1+", 5))}, "term_years: has one value for the life of a policy"),
        ({"npr": {"mortality_table": "table", "interest": table(YEARS, (1, 0), ("2+", 0))}}, "is read once"),
        ({"post_level": POST_LEVEL | {"lapse_rate": table(YEARS, ("1+", 0))}}, "key it by year_after"),
        (
            {
                "post_level": POST_LEVEL
                | {"premium_rates": RENEWALS, "lapse_rate": table(["year_after"], ("1-2", 0))}
            },
            '6 rows: row 1 (id P1, "year_after 3")',
        ),
        (
            {
                "post_level": POST_LEVEL
                | {
                    "premium_rates": RENEWALS,
                    "guaranteed_premium_rates": table(["risk"], ("smoker", 8), ("preferred", 9)),
                }
            },
            "cannot be below post_level.premium_rates. 2 rows",
        ),
    ],
)
def test_a_table_that_does_not_fit_is_refused(plan, problem):
    assert problem in refusal(two_risks(plan))


def test_an_opening_balance_cannot_vary_over_time():
    plan = {"rollup": {"base": table(YEARS, (1, 5), ("2+", 6)), "rate": 0.05, "to_age": 80}}
    assert "rollup.base: is read once" in refusal(one_plan("variable_annuity", plan=plan))


def test_a_flag_and_the_plan_are_keys():
    fees = table(["plan", "gmdb"], ("Plan", "Yes", 3), ("Plan", "No", 1), ("other", "No", 9))
    plan = {"premium": fees, "premium_mode": "annual"}
    block = one_plan("variable_annuity", [{"gmdb": True}, {"gmdb": False}], plan)
    assert seriatim.check(block).control_totals["premium"][0] == 4


@pytest.mark.parametrize(
    ("row", "key", "problem"),
    [
        ({"issue_date": date(2027, 6, 1)}, "expense_inflation", "a policy that has not been issued"),
        (
            {"issue_date": date(2025, 12, 1), "premiums_paid_to": date(2026, 11, 1)},
            "premium",
            "overdue premium",
        ),
    ],
)
def test_a_change_before_the_first_month_is_refused(row, key, problem):
    plan = PAYING | {key: table(YEARS, (1, 0.01), ("2+", 0.02))}
    assert problem in refusal(one_plan("term", [row], plan, new_business=True))


def test_a_plan_extends_another():
    full = two_risks({"post_level": POST_LEVEL | {"premium_rates": RENEWALS}})
    shared = {key: value for key, value in full.plans["plan"].items() if key != "product"}
    plans = {
        "shared": shared,
        "a": {"extends": "SHARED", "product": "term", "post_level": {"shock_lapse": 0.9}},
        "b": {"extends": "a", "post_level": False, "lapse_rate": [0.2]},
    }
    written_out = {
        "a": full.plans["plan"] | {"post_level": shared["post_level"] | {"shock_lapse": 0.9}},
        "b": two_risks({"lapse_rate": [0.2]}).plans["plan"],
    }
    block = full.replace(inforce=full.inforce.with_columns(plan=pl.Series(["a", "b"] * 3)))
    assert reserve(block.replace(plans=plans)) == reserve(block.replace(plans=written_out))
    assert "there is no plan sharde" in refusal(block.replace(plans=plans | {"a": {"extends": "sharde"}}))
    assert "a extends b extends a" in refusal(block.replace(plans=plans | {"a": {"extends": "b"}}))


def test_a_net_premium_reserve_reads_tables_from_issue():
    def gross_premiums(premium, guaranteed):
        after = POST_LEVEL | {
            "level_years": 4,
            "premium_rates": RENEWALS,
            "guaranteed_premium_rates": guaranteed,
        }
        plan = {"npr": {"mortality_table": "table", "interest": 0.04}, "post_level": after, "term_years": 9}
        rows, plan = [{"issue_date": date(2024, 1, 1)}], plan | PAYING | {"premium": premium}
        rising = {"table": flat_table(0).with_columns(q=pl.col("age") ** 4 / 3e8)}
        run = valued(one_plan("term", rows, plan, mortality_tables=rising, age_tables={"top": {0: 20}}))
        return run.net_premiums("P1")["gross_premium"].to_list()

    by_calendar = table(["calendar_year"], (2024, 1), ("2025+", 2))
    expected = pytest.approx([12, 24, 24, 24, 20, 20, 20, 20, 20])
    assert gross_premiums(by_calendar, table(["issue_age"], ("0+", 20))) == expected
