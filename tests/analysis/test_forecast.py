"""A forecast's reserves and profits, against sums that can be done by hand."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from support import one_plan, scenario_frame

CURVE = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.04, 0.05]})
GENERATED = {"generator": "academy", "count": 10, "years": 6, "seed": 1, "curve": CURVE}
RISING = np.interp(np.arange(37), [0, 12, 24, 36], [0.04, 0.05, 0.06, 0.07])
PATH = scenario_frame(36, ust_1y=RISING, ust_20y=0.05)
SOLD = date(2028, 1, 1)


@pytest.fixture(scope="module")
def valuation():
    """No one dies, half lapse in a year, and each policy costs 10 a month. A second is sold after a year."""
    plan = {"maintenance_expense": 120, "premium": 4, "premium_mode": "monthly", "lapse_rate": 0.5}
    rows = [{"policy_count": 100.0}, {"policy_count": 40.0, "issue_date": SOLD}]
    return one_plan(
        rows=rows, plan=plan, scenarios=GENERATED, new_business=True, segments={"term": {"spread": 0.01}}
    )


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("plan")


@pytest.fixture(scope="module")
def plan(valuation, out):
    return seriatim.forecast(valuation, years=2, path=PATH, out=out)


def test_each_reserve_is_that_of_the_survivors_on_that_dates_curve(valuation, plan):
    survivors = valuation.inforce.with_columns(policy_count=pl.Series([25.0, 20.0]))
    curve = CURVE.with_columns(pl.Series("yield", [0.06, 0.05]))
    later = valuation.replace(
        {"scenarios.curve": curve}, valuation_date=date(2028, 12, 31), inforce=survivors
    )
    today = valuation.replace(inforce=valuation.inforce.head(1))
    expected = [seriatim.value(each).stochastic_reserve for each in (today, later)]
    assert plan.table["reserve"].gather([0, 2]).to_list() == pytest.approx(expected, rel=1e-9)
    assert [run.manifest.policies for run in plan.runs.values()] == [1, 1, 2]


def test_profit_is_what_the_opening_reserve_and_the_cash_grow_to_less_the_closing_reserve(plan):
    _, before, year = plan.table.to_dicts()
    policies = (50 + 40) * 0.5 ** (np.arange(12) / 12)
    assets = before["reserve"]
    for count, rate in zip(policies, RISING[12:24], strict=True):
        assets = (assets - 6 * count) * (1 + (rate + 0.01) / 2) ** (1 / 6)
    assert (year["premiums"], year["expenses"]) == pytest.approx((4 * policies.sum(), 10 * policies.sum()))
    assert year["profit"] == pytest.approx(assets - year["reserve"])
    assert year["investment_income"] == pytest.approx(assets - before["reserve"] + 6 * policies.sum())
    assert plan.chart().to_dict()["concat"]


def test_the_opening_reserve_is_on_the_valuations_own_curve_whatever_the_path(valuation, plan):
    shocked = seriatim.forecast(valuation, years=1, path=scenario_frame(12, ust_1y=0.08, ust_20y=0.09))
    today = seriatim.value(valuation.replace(inforce=valuation.inforce.head(1)))
    assert shocked.table["reserve"][0] == today.stochastic_reserve
    assert shocked.table["reserve"][1] < plan.table["reserve"][1]


def test_a_forecast_resumes_from_its_folder(valuation, out, plan):
    (out / "year_2" / "summary.json").unlink()
    again = seriatim.forecast(valuation, years=2, path=PATH, out=out)
    assert again.table.equals(plan.table)
    assert again.runs[2].chunks["computed"] == 0


def test_what_belongs_to_one_date_is_refused(valuation):
    for changes, options, message in [
        ({"segments.term.pimr": 5.0}, {"scenario": 1}, "pimr is for the valuation date"),
        ({"scenarios": PATH}, {"scenario": 1}, "name a generator"),
        ({"segments.term.starting_assets": 0.0}, {"scenario": 1}, "starting_assets is for"),
        ({}, {}, "which path"),
        ({}, {"path": PATH.drop("ust_20y"), "years": 1}, "needs at least ust_1y and ust_20y"),
        ({}, {"path": PATH, "years": 4}, "ends at month 36"),
    ]:
        with pytest.raises(seriatim.InputError, match=message):
            seriatim.forecast(valuation.replace(changes), **options)
