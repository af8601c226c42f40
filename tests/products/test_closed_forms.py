import math
from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import seriatim
from support import flat_table, one_plan, scenario_frame


def flows(valuation):
    return seriatim.value(valuation, detail=True).cashflows


def test_the_maturity_guarantee_is_worth_a_black_scholes_put():
    rate, volatility, fee, years, count = 0.03, 0.2, 0.015, 2, 20_000
    # Only the last value matters, so evenly spaced quantiles stand in for sampling.
    shocks = norm.ppf((np.arange(count) + 0.5) / count)[:, None]
    growth = np.exp((rate - volatility**2 / 2) / 12 + volatility * math.sqrt(years) * shocks / (12 * years))
    valuation = one_plan(
        "variable_annuity",
        rows=[{"issue_date": date(2027, 1, 1), "face_amount": 110.0}],
        plan={
            "term_years": years,
            "gmab": True,
            "account_value": 0,
            "premium": 100,
            "premium_mode": "single",
            "account_fee": fee,
        },
        scenarios=scenario_frame(24, ust_1y=2 * math.expm1(rate / 2), us=growth - 1),
        segments={"variable_annuity": {"standard": "pv"}},
        new_business=True,
    )
    at_maturity = seriatim.value(valuation).cashflows.filter(month=24)

    spot, spread = 100 * (1 - fee / 12) ** 24, volatility * math.sqrt(years)
    d1 = (math.log(spot / 110) + rate * years) / spread + spread / 2
    put = 110 * math.exp(-rate * years) * norm.cdf(spread - d1) - spot * norm.cdf(-d1)
    assert -at_maturity["net_cashflow"].mean() * math.exp(-rate * years) == pytest.approx(put, rel=2e-5)


def test_term_on_constant_rates_is_a_geometric_series():
    valuation = one_plan(
        plan={"lapse_rate": 0.1, "premium": 3, "premium_mode": "monthly"},
        mortality_tables={"table": flat_table(0.02)},
        scenarios=scenario_frame(60, ust_1y=0.04),
        segments={"term": {"standard": "pv"}},
    )
    ratio = (0.98 * 0.9) ** (1 / 12) / 1.02 ** (1 / 6)
    monthly_outgo = 1000 * (1 - 0.98 ** (1 / 12)) - 3
    expected = monthly_outgo * (1 - ratio**59) / (1 - ratio)
    assert seriatim.value(valuation).stochastic_reserve == pytest.approx(expected, rel=1e-12)


def test_factor_pays_once_and_takes_a_vector_of_factors():
    rows = [{"face_amount": 100.0, "policy_count": 2}, {"face_amount": 50.0, "policy_count": 1}]
    run = seriatim.value(one_plan("factor", rows, {"lapse_rate": 0.2}, scenarios=np.arange(1.0, 11.0)))
    assert run.scenario_reserves["reserve"].to_list() == pytest.approx([200 * k for k in range(1, 11)])
    assert run.stochastic_reserve == pytest.approx(200 * 9)


@pytest.mark.parametrize("multiplier", [1, 0.5])
def test_cover_for_life_pays_the_whole_face_on_a_table_that_ends_below_one(multiplier):
    valuation = one_plan(
        rows=[{"issue_age": 118}],
        plan={"term_years": 999, "mortality_multiplier": multiplier},
        mortality_tables={"table": "soa:2581"},
    )
    paid = flows(valuation)["death_benefits"]
    assert len(paid) == 24  # months 1 to 24 of the policy; the last is its first at age 120
    assert paid.sum() == pytest.approx(1000, abs=1e-9)


def test_select_rates_give_way_to_ultimate_ones():
    valuation = one_plan(
        rows=[{"issue_age": 45}],
        plan={"term_years": 30},
        mortality_tables={"table": "soa:3265"},
        scenarios=scenario_frame(360, ust_1y=0),
    )
    monthly = flows(valuation).select(pl.col("death_benefits") / pl.col("policies") / 1000).to_series()
    annual = [1 - (1 - monthly[12 * (year - 1)]) ** 12 for year in (1, 25, 26)]
    assert annual == pytest.approx([0.00035, 0.01021, 0.01147], rel=1e-9)


@pytest.mark.parametrize(
    ("issued", "on", "months_to_anniversary"),
    [
        (date(2024, 1, 31), date(2024, 1, 31), 11),
        (date(2024, 1, 31), date(2024, 2, 28), 11),
        (date(2024, 1, 31), date(2024, 2, 29), 10),
        (date(2024, 1, 31), date(2024, 4, 30), 8),
        (date(2020, 2, 29), date(2023, 2, 27), 0),
        (date(2020, 2, 29), date(2023, 2, 28), 11),
        (date(2020, 2, 29), date(2024, 2, 28), 0),
    ],
)
def test_month_ends_and_leap_days_give_one_anniversary_a_year(issued, on, months_to_anniversary):
    plan = {"premium": 10, "premium_mode": "annual", "term_years": 8}
    due = flows(one_plan(rows=[{"issue_date": issued}], plan=plan, valuation_date=on)).filter(premiums=10)
    assert due["month"].to_list()[:3] == [months_to_anniversary + 12 * year for year in range(3)]


def test_an_exhausted_account_pays_that_months_deaths_and_lapses_without_value():
    plan = {"account_value": 0.5, "coi_multiplier": 1}
    found = flows(one_plan("variable_life", plan=plan, mortality_tables={"table": flat_table(0.1)}))
    deaths = 1 - 0.9 ** (1 / 12)
    assert found["death_benefits"].to_list()[:2] == pytest.approx([1000 * deaths, 0])
    assert found["policies"].to_list()[:2] == [1, 0]
    assert found["surrender_benefits"].sum() == 0
    assert found["net_cashflow"][0] == pytest.approx(0.5 - 1000 * deaths)


def test_an_empty_account_lapses_at_the_dynamic_floor():
    rule = {"slope": 0, "threshold": 1, "floor": 0.25, "cap": 2}
    plan = {"account_value": 0, "lapse_rate": 0.4, "dynamic_lapse": rule}
    assert flows(one_plan("variable_annuity", plan=plan))["policies"][12] == pytest.approx(0.9)


@pytest.mark.parametrize("cap", [0.03, 0.031, 0.1, 0.101, 0.2, 0.201, 0.4, 0.401, 0.6, 0.601, 2])
def test_the_monthly_lapse_rate_is_right_for_every_annual_rate(cap):
    # The factor is 1 - slope * (face / account - threshold), which here is 1.5 - 1 / account growth.
    annual = np.concatenate([np.linspace(0, 1.2, 1201), np.nextafter([0.2, 0.2, 0.6, 0.6], [0, 1, 0, 1])])
    mid_month = 1 / (1.9 - annual)
    plan = {"lapse_rate": [1], "term_years": 1, "face_amount": 1, "account_value": 1}
    valuation = one_plan(
        "variable_annuity",
        rows=[{"issue_date": date(2026, 3, 1), "face_amount": 1.0, "policy_count": 1e6}],
        plan=plan | {"dynamic_lapse": {"slope": 1, "threshold": 0.9, "floor": 0, "cap": cap}},
        scenarios=scenario_frame(12, ust_1y=0, us=2 * (mid_month[:, None] - 1) * (np.arange(13) == 1)),
    )
    lapsed = 1 - flows(valuation).filter(month=1)["policies"].to_numpy() / 1e6
    annual = np.minimum(annual, cap)
    near_one = abs(annual - 1) < 1e-9  # there, the last bit of the annual rate moves the root by 5%
    expected = 1 - (1 - np.minimum(annual, 1)) ** (1 / 12)
    assert lapsed[~near_one] == pytest.approx(expected[~near_one], abs=2e-14)
    assert (lapsed[annual > 1.001] == 1).all()


def test_policies_left_at_the_end_of_a_shortened_projection_mature():
    valuation = one_plan(
        "variable_annuity",
        rows=[{"term_years": 20}, {"term_years": 1, "face_amount": 3000.0, "account_value": 3000}],
        plan={"gmab": True, "account_value": 700},
        scenarios=scenario_frame(24, ust_1y=0, us=0),
        projection_years=2,
    )
    run = seriatim.value(valuation, detail=True)
    assert run.cashflows.filter(pl.col("maturity_benefits") > 0)["month", "maturity_benefits"].rows() == [
        (11, 3000),
        (24, 1000),
    ]
    assert run.stochastic_reserve == pytest.approx(4000)
    assert "1 rows have cover past projection_years (50.0% of policies, 25.0% of face amount" in repr(run)
