"""Whole life, endowments and return-of-premium term, against closed forms and published values."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from pytest import approx

import seriatim
from products.tracing import traces
from support import flat_table, one_plan, scenario_frame

ADDITIONS = {"face_amount": 100, "single_premium": 250, "cash_value": 274, "dividend_scale": 10}
REFUND = {"premium": 100, "premium_mode": "annual", "refundable_premiums": 100, "refund_years": 5}
POST_LEVEL = {"level_years": 5, "premium_rates": "r", "shock_lapse": 0.5, "lapse_rate": 0, "deterioration": 1}


def whole_life(plan, issued=date(2026, 12, 1), q=0.0, **settings):
    settings = {"mortality_tables": {"table": flat_table(q)}} | settings
    return one_plan("whole_life", [{"issue_date": issued}], {"cash_value": 0} | plan, **settings)


def refunding(plan, issued=date(2026, 12, 1), **settings):
    plan = REFUND | {"surrender_share": [0.1, 0.5]} | plan
    return one_plan("return_of_premium_term", [{"issue_date": issued}], plan, **settings)


def trace(valuation):
    return traces(valuation)["P1"]


def test_cover_is_for_life_unless_a_term_is_given():
    found = trace(whole_life({"term_years": None}, q=0.01, scenarios=scenario_frame(1000, ust_1y=0)))
    assert found["death_benefits"].sum() == approx(1000) and not found["maturity_benefits"].any()


def test_an_endowment_has_the_value_that_makehams_law_gives():
    def survival(age, years):
        return np.exp(-0.00022 * years - 2.7e-6 * 1.124**age * (1.124**years - 1) / np.log(1.124))

    ages, years = np.arange(20, 131), np.arange(20)
    q, annuity_due = 1 - survival(ages, 1), survival(40, years) @ 1.05**-years
    values = {"file": pl.DataFrame({"policy_year": range(1, 21), "cash_value": 0}), "by": ["policy_year"]}
    settings = {"mortality_tables": {"table": pl.DataFrame({"age": ages, "q": q})}, "new_business": True}
    settings["scenarios"] = scenario_frame(260, ust_1y=0)
    found = trace(whole_life({"term_years": 20, "cash_value": values}, date(2027, 1, 1), **settings))
    pure = found["maturity_benefits"][240] * 1.05**-20
    deaths = found["death_benefits"] @ 1.05 ** -(np.arange(241) // 12 + 1.0)
    assert pure == approx(1000 * survival(40, 20) * 1.05**-20, rel=1e-12)
    assert pure + deaths == approx(1000 * (1 - 0.05 / 1.05 * annuity_due), rel=1e-12)


def test_cash_values_are_level_within_a_year_unless_its_start_is_given():
    plan = {"cash_value": [12, 36], "lapse_rate": 0.1}
    level, sloped = trace(whole_life(plan)), trace(whole_life(plan | {"cash_value_at_start": [0, 12]}))
    assert (level["surrender_benefits"] / level["lapses"][0])[[0, 11]] == approx([12, 36 * 0.9 ** (11 / 12)])
    assert sloped["surrender_value_at_end"][[0, 10, 11, 22]] == approx([2, 12, 14, 36])


def test_a_projection_that_ends_early_pays_the_cash_value_and_not_the_face():
    found = trace(whole_life({"cash_value": [10, 20, 30, 40]}, projection_years=2))
    assert found["maturity_benefits"][24] == approx(30)


def test_dividends_buy_additions_which_earn_dividends():
    found = trace(whole_life({"dividends": {"scale": 10}, "paid_up_additions": ADDITIONS}))
    # Each dividend is 1% of all the cover, and buys four times its amount.
    assert found["additions_at_end"][[10, 11, 23]] == approx([100, 1100 * 1.04 - 1000, 1100 * 1.04**2 - 1000])
    assert found["surrender_value_at_end"][4] == approx(26.2)
    assert found["net_cashflow"] == approx([*[0] * 59, -1100 * 1.04**4 * 1.01])


def test_the_dividend_of_an_anniversary_in_the_first_month_is_paid():
    plan = {
        "dividends": {"scale": [5, 6, 7], "prior_scale": [0, 5, 6]},
        "paid_up_additions": ADDITIONS | {"share": 0},
    }
    found = trace(whole_life(plan, date(2026, 1, 15)))
    assert found["dividends"][[0, 12, 24]] == approx([6, 7, 8]) and found["dividends"].sum() == approx(29)


@pytest.mark.parametrize(("spread", "dividends"), [(0.09, [30, 40]), (0, [0, 0])])
def test_dividends_follow_the_market_but_are_never_negative(spread, dividends):
    interest = {"scale_rate": 0.05, "reference_yield": "ust_1y", "spread": spread, "speed": 0.5}
    found = trace(whole_life({"cash_value": 1000, "dividends": {"scale": 10}, "dividend_interest": interest}))
    assert found["dividends"][[11, 23]] == approx(dividends)


def test_a_policy_lapses_for_nothing_when_its_loan_outgrows_its_cash_value():
    found = trace(whole_life({"cash_value": 100, "loan": {"balance": 90, "interest": 0.08}}))
    last = int(np.ceil(12 * np.log(100 / 90) / np.log(1.08)))
    assert np.flatnonzero(found["policies"])[-1] == last
    assert found["loan_repayments"][last] == approx(100) and found["net_cashflow"].sum() == approx(-90)


def test_a_policy_that_only_matures_is_reserved_gross_of_its_loan():
    plan = {"loan": {"balance": 300, "interest": 0.08}, "dividends": {"scale": 10}}
    assert trace(whole_life(plan, date(2022, 1, 15)))["net_cashflow"] == approx([-1010])


def test_premiums_are_returned_to_survivors_and_in_part_on_lapse():
    found = trace(refunding({"lapse_rate": 0.1, "lapse_timing": "year_end"}))
    leaving = 0.1 * 0.9 ** np.arange(5)
    assert found["surrender_benefits"][10::12] == approx(leaving * [10, 100, 150, 200, 500])
    assert found["maturity_benefits"][59] == approx(500 * 0.9**5)
    assert trace(refunding({"refundable_premiums": 500}, date(2022, 1, 15)))["net_cashflow"] == approx([-500])


@pytest.mark.parametrize("issued", [date(2022, 1, 15), date(2022, 3, 15)])
def test_the_refund_does_not_hide_a_post_level_profit(issued):
    plan = {"term_years": 7, "refundable_premiums": 500, "post_level": POST_LEVEL}
    assert trace(refunding(plan, issued, age_tables={"r": {0: 50}}))["net_cashflow"].sum() == approx(-500)


@pytest.mark.parametrize(
    ("valuation", "wrong", "right"), [(whole_life, "term", "other"), (refunding, "other", "term")]
)
def test_each_product_has_its_reserving_category(valuation, wrong, right):
    with pytest.raises(seriatim.InputError, match=f"reserving_category must be {right}"):
        seriatim.check(valuation({"segment": "all"}, segments={"all": {"reserving_category": wrong}}))


def test_a_term_block_may_still_carry_columns_that_whole_life_reads():
    rows = [{"cash_value": "n/a", "dividends": "none", "refund_years": "-"}]
    assert trace(one_plan(rows=rows))["policies"][0] == 1
