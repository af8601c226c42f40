"""Joint lives and refunds, against closed forms and sums over the month of each death."""

from datetime import date

import numpy as np
import pytest

import seriatim
from products.tracing import traces
from support import flat_table, one_plan, scenario_frame

PLAN = {"lapse_rate": None, "term_years": 999, "payment": 100, "payment_mode": "annual"}
ROW = {"issue_date": date(2027, 1, 1), "issue_age": 90, "policy_count": 3}
JOINT = {"issue_age": 85, "mortality_table": "hers", "survivor_share": 0.6}
TABLES = {"table": flat_table(0.2, range(60, 101)), "hers": flat_table(0.1, range(60, 106))}
YEARS = np.arange(21)
HIS, HERS = 0.8**YEARS * (YEARS <= 10), 0.9**YEARS  # His table ends after 10 years, and hers after 20.


def annuity(plan, row=None, **settings):
    settings |= {"mortality_tables": TABLES, "scenarios": scenario_frame(360, ust_1y=0), "new_business": True}
    return one_plan("payout_annuity", [ROW | (row or {})], PLAN | plan, **settings)


def traced(plan, row=None, **settings):
    return traces(annuity(plan, row, **settings))["P1"]


def test_a_joint_annuity_is_worth_the_first_lifes_and_a_share_of_the_reversion():
    def annuity_due(survival, years):
        return (1 - (survival / 1.05) ** (years + 1)) / (1 - survival / 1.05)

    segment = {"standard": "pv", "spread": 2 * (1.05**0.5 - 1)}
    run = seriatim.value(annuity({"joint": JOINT}, segments={"payout_annuity": segment}), progress=False)
    expected = annuity_due(0.8, 10) + 0.6 * (annuity_due(0.9, 20) - annuity_due(0.72, 10))
    assert run.stochastic_reserve == pytest.approx(300 * expected, rel=1e-12)


@pytest.mark.parametrize(
    ("alive", "his", "hers"), [("both", HIS, HERS), ("first", HIS, 0), ("second", 0, HERS)]
)
@pytest.mark.parametrize("certain", [0, 15])
def test_payments_and_expenses_follow_who_is_alive(alive, his, hers, certain):
    found = traced(
        {"joint": JOINT, "certain_years": certain, "maintenance_expense": 12}, {"joint_alive": alive}
    )
    paid, either = his + 0.6 * hers * (1 - his), 1 - (1 - his) * (1 - hers)
    assert found["annuity_payments"][::12] == pytest.approx(300 * np.where(certain > YEARS, 1, paid))
    assert found["expenses"][::12] == pytest.approx(3 * np.where(certain > YEARS, 1, either))
    assert found["policies"][::12] == pytest.approx(3 * either)
    assert found["deaths"].sum() == pytest.approx(3)


@pytest.mark.parametrize(
    ("own", "fall", "margin"), [({}, 0.01, 0.1), ({"scale": "her_scale", "margin": "her_margin"}, 0.03, -0.2)]
)
def test_each_life_has_its_own_improvement_margin_and_rating(own, fall, margin):
    plan = {
        "joint": JOINT | own | {"rating": 1.5},
        "mortality_multiplier": 0.9,
        "rating": 2,
        "improvement": {"scale": "scale", "table_year": 2012},
        "mortality_margin": {"table": "margin"},
    }
    tables = {"scale": {0: 0.01, 90: 0.02}, "margin": {0: 0.1, 90: 0.05}}
    found = traced(plan, age_tables=tables | {"her_scale": {0: 0.03}, "her_margin": {0: -0.2}})
    his = np.cumprod(1 - 0.2 * 0.9 * 2 * 0.98 ** (15 + YEARS[:5]) * 1.05)
    hers = np.cumprod(1 - 0.1 * 0.9 * 1.5 * (1 - fall) ** (15 + YEARS[:5]) * (1 + margin))
    assert found["annuity_payments"][12:61:12] == pytest.approx(300 * (his + 0.6 * hers * (1 - his)))
    assert found["policies_at_end"][-1] == 0


def monthly_survival(annual, years):
    return np.append(annual ** (np.arange(12 * years + 1) / 12), 0)


@pytest.mark.parametrize("kind", ["cash", "instalment"])
@pytest.mark.parametrize("joint", [None, JOINT])
@pytest.mark.parametrize(
    ("price", "deferral", "in_arrears"), [(730, 0, False), (730, 2, True), (9000, 0, False)]
)
def test_a_refund_agrees_with_a_sum_over_the_months_of_death(kind, joint, price, deferral, in_arrears):
    plan = {"joint": joint, "deferral_years": deferral, "in_arrears": in_arrears, "payment_increase": 0.03}
    found = traced(plan | {"refund": {"kind": kind, "amount": price}})
    months = np.arange(241 if joint else 121)
    years = months // 12 - deferral - in_arrears
    due = 100 * 1.03**years * (months % 12 == 0) * (years >= 0)
    left = np.maximum(price - due.cumsum(), 0)
    refunding = -np.diff(left, prepend=price)
    expected = np.zeros(len(months))
    for his_death, his_chance in enumerate(-np.diff(monthly_survival(0.8, 10))):
        for her_death, her_chance in enumerate(-np.diff(monthly_survival(0.9, 20)) if joint else [1]):
            last = max(his_death, her_death)
            paid = np.where(months <= his_death, due, np.maximum(0.6 * due, refunding) * (months <= last))
            if kind == "cash" or last < 12 * deferral:
                paid[last] += left[last]
            else:
                paid += refunding * (months > last)
                paid[-1] += left[-1]
            assert paid.sum() >= price - 1e-9
            expected += 3 * his_chance * her_chance * paid
    assert -found["net_cashflow"] == pytest.approx(expected, abs=1e-9)


def test_later_premiums_add_to_the_refund():
    plan = {"premium": 50, "premium_mode": "annual", "premium_years": 3, "deferral_years": 4}
    found = traced(plan | {"refund": {"kind": "cash", "amount": 50}})
    assert found["refund_at_end"][:61:12].tolist() == [50, 100, 150, 150, 50, 0]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"refund": {"kind": "cash", "amount": 500}, "certain_years": 5}, "either certain_years or a refund"),
        ({"refund": {"kind": "cash", "amount": 500}, "term_years": 5}, "refund is for life"),
        ({"refund": {"kind": "cash"}}, "add the column refund_amount"),
        ({"joint": JOINT | {"scale": "scale"}}, "joint.scale"),
        ({"joint": JOINT | {"issue_age": 50}}, "table hers has no rate"),
    ],
)
def test_an_unsound_annuity_is_refused(plan, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.value(annuity(plan, age_tables={"scale": {0: 0.01}}), progress=False)
