"""Expenses, flat extras, riders, loans and grace, against closed forms."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from pytest import approx

import seriatim
from products.tracing import traces
from support import flat_table, one_plan

UNIVERSAL = {"account_value": 500, "credited_rate": 0, "guaranteed_rate": 0, "coi_multiplier": 0}
LOAN = {"balance": 200, "interest": 0.06, "credited_rate": 0.04}
T = np.arange(60)


def from_issue(product, plan, q=0.0):
    rows, tables = [{"issue_date": date(2027, 1, 1)}], {"table": flat_table(q)}
    return traces(one_plan(product, rows, plan, mortality_tables=tables, new_business=True))["P1"]


def universal(plan, q=0.0, **settings):
    return one_plan(
        "universal_life", None, UNIVERSAL | plan, mortality_tables={"table": flat_table(q)}, **settings
    )


def test_expenses_per_1000_and_per_claim():
    plan = {"unit_acquisition_expense": 3, "unit_maintenance_expense": 1.2, "claim_expense": 200}
    found = from_issue("term", plan | {"expense_inflation": 0.03}, q=0.1)
    alive, dying = 0.9 ** (T / 12), 1 - 0.9 ** (1 / 12)
    assert found["expenses"] == approx(3 * (T == 0) + alive * (0.1 + 200 * dying) * 1.03 ** (T / 12))


def test_an_expense_on_the_account_is_the_insurers():
    found = traces(universal({"account_expense": 0.012, "credited_rate": 0.05}))["P1"]
    assert found["net_cashflow"][:59] == approx(-0.5 * 1.05 ** (T[:59] / 12))


def test_a_flat_extra_adds_premium_and_deaths_while_it_lasts():
    plan = {"premium": 10, "premium_mode": "quarterly", "flat_extra": 20, "flat_extra_years": 2}
    found = from_issue("term", plan, q=0.01)
    alive = 0.97 ** (np.minimum(T, 24) / 12) * 0.99 ** (np.maximum(T - 24, 0) / 12)
    assert found["policies"] == approx(alive)
    assert found["premiums"] == approx(alive * (10 + 5 * (T < 24)) * (T % 3 == 0))


def test_riders_end_with_their_term_their_claim_or_the_base_policy():
    accident = {"face_amount": 500, "premium": 12, "term_years": 2, "death_share": 0.1}
    spouse = {"face_amount": 300, "premium": 24, "term_years": 99, "death_share": 0, "claim_rate": 0.05}
    plan = {
        "premium": 10,
        "premium_mode": "monthly",
        "lapse_rate": 0.2,
        "rider_1": accident,
        "rider_2": spouse,
    }
    found = from_issue("term", plan, q=0.1)
    in_force, married = (0.9 * 0.8) ** (T / 12), 0.95 ** (T / 12)
    claims = 50 * (1 - 0.9 ** (1 / 12)) * (T < 24) + 300 * married * (1 - 0.95 ** (1 / 12))
    assert found["rider_benefits"] == approx(in_force * claims)
    assert found["premiums"] == approx(in_force * (10 + (T < 24) + 2 * married))
    assert found["net_cashflow"] == approx(found["premiums"] - found["death_benefits"] - in_force * claims)


@pytest.mark.parametrize("product", ["universal_life", "variable_life"])
def test_a_rider_is_charged_to_the_account_and_ends_when_that_is_spent(product):
    rider = {"face_amount": 100, "premium": 1200, "term_years": 99}
    own = UNIVERSAL if product == "universal_life" else {"coi_multiplier": 0}
    plan = own | {"account_value": 350, "rider_1": rider, "flat_extra": 12}
    found = traces(one_plan(product, plan=plan))["P1"]
    assert found["account_at_end"][:4] == approx([249, 148, 47, 0])
    assert list(np.flatnonzero(found["rider_benefits"])) == [0, 1, 2, 3]


def test_cover_lasts_through_the_grace_period_less_the_unpaid_charges():
    found = traces(universal({"policy_charge": 200, "grace": {"months": 3}}, q=0.1))["P1"]
    assert found["death_benefits"][:5] / found["deaths"][:5] == approx([1000, 1000, 900, 700, 500])
    assert found["policies"][4] > 0 and found["policies"][5] == 0


def test_a_premium_in_the_grace_period_pays_the_charges_and_ends_it():
    plan = {"account_value": 10, "policy_charge": 10, "premium": 30, "premium_mode": "quarterly"}
    found = traces(universal(plan | {"grace": {}}))["P1"]
    assert found["unpaid_charges_at_end"][:6] == approx([0, 10, 0, 0, 10, 0])
    assert found["policies"][:59] == approx(1)
    assert traces(universal(plan))["P1"]["policies"][2] == 0


def test_a_loan_grows_at_its_rate_and_its_collateral_at_another():
    found = traces(universal({"loan": LOAN, "credited_rate": 0.04}))["P1"]
    assert found["account_at_end"][:59] == approx(500 * 1.04 ** (T[1:] / 12))
    assert found["loan_at_end"][:59] == approx(200 * 1.06 ** (T[1:] / 12))
    paid = 500 * 1.04 ** (59 / 12) - 200 * 1.06 ** (59 / 12)
    assert found["net_cashflow"] == approx([-200, *[0] * 58, -paid])
    alone = traces(universal({"loan": LOAN}))["P1"]
    assert alone["interest"][0] == approx(200 * (1.04 ** (1 / 12) - 1))


def test_a_loan_at_the_earned_rate_leaves_the_reserve_as_it_is():
    plan, segments = {"lapse_rate": 0.1}, {"universal_life": {"standard": "pv"}}
    loan = {"balance": 200, "interest": 0, "credited_rate": 0, "borrowing_rate": 0.3, "repayment_rate": 0.1}
    found = traces(universal(plan | {"loan": loan}, q=0.1))["P1"]
    assert found["loan_at_end"][0] == approx(200 * 0.9 ** (1 / 12) + 300 * (1 - 0.7 ** (1 / 12)))
    reserve = seriatim.value(universal(plan | {"loan": loan}, q=0.1, segments=segments)).stochastic_reserve
    assert reserve == approx(-traces(universal(plan, q=0.1))["P1"]["net_cashflow"].sum())


def test_loans_count_among_the_assets_at_each_year_end():
    """Three premiums of 300 are to come, so the endowment needs only 100, however much has been lent."""
    plan = {"cash_value": 1000, "premium": 300, "premium_mode": "annual", "term_years": 4}
    plan |= {"loan": {"balance": 400, "interest": 0}, "coinsurance": {"share": 0.25}}
    valuation = one_plan("whole_life", [{"issue_date": date(2026, 1, 15)}], plan | {"premium_years": 4})
    run = seriatim.value(valuation.replace(policy_reserves=True))
    assert (run.gross.stochastic_reserve, run.stochastic_reserve) == approx((1000 - 3 * 300, 75))
    assert run.policy_reserves["gross_reserve"].to_list() == approx([100])


def test_solved_assets_pay_for_the_loans_before_they_go_to_a_portfolio():
    """Loans earn nothing here and bonds earn 5%, so borrowing for the loans at 15% would cost far more."""
    held = pl.DataFrame({"book_value": [5000], "coupon_rate": 0, "maturity_date": date(2027, 11, 30)})
    held = held.with_columns(par_value=5000 * 1.025 ** (11 / 6))
    bonds = {"ladder": [{"years": 1, "share": 1}], "default_cost": 0, "investment_expense": 0}
    segment = {"spread": 0.05, "borrowing_spread": 0.15, "bonds": bonds | {"portfolio": held}}
    plan = {"cash_value": 1000, "term_years": 1, "loan": {"balance": 400, "interest": 0}}
    plan |= {"coinsurance": {"share": 0.25}}
    rows, segments = [{"issue_date": date(2026, 12, 31)}], {"whole_life": segment}
    run = seriatim.value(one_plan("whole_life", rows, plan, segments=segments))
    gross = 400 + 600 / 1.025 ** (11 / 6)
    assert (run.gross.stochastic_reserve, run.stochastic_reserve) == approx((gross, 0.75 * gross))


def test_a_grace_period_under_way_is_not_started_again():
    plan = {"account_value": 0, "policy_charge": 10, "grace": {"months_used": 1, "unpaid_charges": 7}}
    found = traces(universal(plan, q=0.1))["P1"]
    assert (
        found["death_benefits"][0] == approx(found["deaths"][0] * (1000 - 17)) and found["policies"][1] == 0
    )


@pytest.mark.parametrize(("shadow_account", "last_month"), [(150, 2), (250, 58)])
def test_only_the_unloaned_accounts_keep_the_policy_in_force(shadow_account, last_month):
    shadow = {"account": shadow_account, "interest": 0, "coi_multiplier": 0, "lapse_rate": 0}
    loan = LOAN | {"interest": 0, "credited_rate": 0}
    found = traces(universal({"loan": loan, "policy_charge": 110, "shadow": shadow}))["P1"]
    assert np.flatnonzero(found["policies"])[-1] == last_month
    assert found["loan_repayments"].sum() == approx(200)
    assert found["net_cashflow"][1:] == approx(0)
