"""A table ends all cover only if it is closed, and never by stopping early."""

from datetime import date

import polars as pl
import pytest

import seriatim
from seriatim.errors import InputError
from support import flat_table, one_plan, scenario_frame

ANNUITY = {"lapse_rate": None, "payment": 100, "payment_mode": "annual"}
INCOME = {"glwb": {"start_age": 70, "withdrawal_rates": "income"}}


def last_two_years(table, term_years, product="term", plan=None, **settings):
    """One policy, issued tomorrow, a year before the table's last age."""
    return one_plan(
        product,
        rows=[{"issue_date": date(2027, 1, 1), "issue_age": table["age"].max() - 1}],
        plan={"term_years": term_years} | (plan or {}),
        mortality_tables={"table": table},
        new_business=True,
        **settings,
    )


def claims(valuation):
    return seriatim.value(valuation, detail=True).cashflows["death_benefits"].sum()


@pytest.mark.parametrize(
    ("product", "plan", "term_years"),
    [
        ("term", {}, 999),
        ("term", {}, 3),
        ("payout_annuity", ANNUITY, 999),
        ("variable_annuity", INCOME | {"account_value": 0}, 999),
    ],
)
def test_cover_that_outlasts_an_open_table_is_refused(product, plan, term_years):
    table = flat_table(0.1, range(81))
    valuation = last_two_years(table, term_years, product, plan, age_tables={"income": {0: 0.05}})
    with pytest.raises(InputError, match=r'age 0 to 80.*close_tables = \["table"\].*age 81'):
        seriatim.value(valuation)


def test_an_income_for_life_cannot_stop_where_an_open_table_does():
    plan = INCOME | {"account_value": 0}
    valuation = last_two_years(flat_table(0.1, range(81)), 2, "variable_annuity", plan)
    with pytest.raises(InputError, match="glwb is for life"):
        seriatim.value(valuation.replace(age_tables={"income": {0: 0.05}}))


def test_temporary_cover_uses_an_open_tables_own_last_rate():
    assert claims(last_two_years(flat_table(0.1, range(81)), 2)) == pytest.approx(1000 * (1 - 0.9**2))


def test_a_projection_that_stops_inside_an_open_table_needs_no_later_rate():
    valuation = last_two_years(flat_table(0.1, range(81)), 999, projection_years=2)
    assert claims(valuation) == pytest.approx(1000 * (1 - 0.9**2))


@pytest.mark.parametrize(
    ("table", "close_tables"),
    [
        (flat_table(0.1, range(101)), []),
        (pl.DataFrame({"age": [79, 80], "q": [0.1, 1]}), []),
        (flat_table(0.1, range(81)), ["Table"]),
    ],
)
def test_everyone_dies_under_a_closed_table(table, close_tables):
    assert claims(last_two_years(table, 999, close_tables=close_tables)) == pytest.approx(1000)


def test_only_a_known_table_can_be_closed():
    with pytest.raises(InputError, match="close_tables: there is no table tabel"):
        seriatim.value(one_plan(close_tables=["tabel"], scenarios=scenario_frame(60, ust_1y=0)))
