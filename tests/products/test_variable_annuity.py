"""The variable annuity's funds, fixed account, withdrawal adjustments and cohorts."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from products.tracing import traces
from support import flat_table, one_plan, scenario_frame

FUNDS = ["us", *(f"f{n}" for n in range(2, 13))]
RETURNS = np.random.default_rng(1).normal(0.002, 0.05, (12, 61))
FIXED = {"value": 300, "credited_rate": 0.04, "guaranteed_rate": 0.025}


def with_funds(plan):
    plan = plan | {f"fund_{n}": {"name": f"f{n}"} for n in range(2, 13)}
    row = {"policy_count": 2} | {f"fund_{n}_value": 5.0 * n for n in range(2, 13)}
    series = dict(zip(FUNDS, RETURNS, strict=True)) | {"ust_1y": np.linspace(0.06, 0, 61)}
    settings = {"scenarios": scenario_frame(60, **series), "mortality_tables": {"table": flat_table(0.03)}}
    return one_plan("variable_annuity", [row], plan, **settings)


@pytest.mark.parametrize("rider_fee", [0.01, 0.1])  # The greater one exhausts the funds, and then the rest.
def test_twelve_funds_and_a_fixed_account_agree_with_a_ledger_of_amounts(rider_fee):
    plan = {
        "fixed_account": FIXED,
        "crediting": {"reference_yield": "ust_1y", "spread": -0.005},
        "ratchet": {"to_age": 0, "base": 3000, "fee": f"{rider_fee:%}"},
        "account_fee": 0.012,
        "fund_expense": 0.009,
        "revenue_sharing": 0.003,
        "trail_commission": [0, 0.01],
        "lapse_rate": 0.1,
        "surrender_charge": 0.05,
    }
    found = traces(with_funds(plan))["P1"]
    funds = np.array([700 - 5 * 77, *(5.0 * np.arange(2, 13))])
    fixed, rate, lives = 300, 0.04, 2
    for month in range(59):
        assert found["separate_account"][month] == pytest.approx(lives * funds.sum(), abs=1e-9)
        trail = 0.01 / 12 * (funds.sum() + fixed) * (month >= 11)
        fees = (0.012 + 0.003) / 12 * funds.sum()
        funds *= 1 - (0.012 + 0.009) / 12
        from_funds = min(3000 * rider_fee / 12, funds.sum())
        funds *= 1 - from_funds / (funds.sum() or 1)
        fixed -= min(3000 * rider_fee / 12 - from_funds, fixed)
        if month % 12 == 11:
            rate = max((1 + 0.03 * (1 - month / 60)) ** 2 - 1 - 0.005, 0.025)
        growth, interest = RETURNS[:, month + 1], fixed * ((1 + rate) ** (1 / 12) - 1)
        released = funds @ (1 + growth / 2)
        deaths = lives * (1 - 0.97 ** (1 / 12))
        lapses = (lives - deaths) * (1 - 0.9 ** (1 / 12))
        # The general account receives the fees and the leavers' funds, and pays the whole of each benefit.
        net = lives * (fees + from_funds - trail) + deaths * (released - 3000)
        net += lapses * (released - 0.95 * (released + fixed + interest / 2))
        assert found["net_cashflow"][month] == pytest.approx(net, abs=1e-9)
        funds, fixed, lives = funds * (1 + growth), fixed + interest, lives - deaths - lapses
    assert found["net_cashflow"][59] == pytest.approx(-lives * fixed, abs=1e-9)


def test_an_equity_shock_leaves_the_fixed_account_alone():
    def valued(account, **held):
        fixed = {"credited_rate": 0.04, "guaranteed_rate": 0} | held
        plan = {"fixed_account": fixed, "account_value": account, "gmab": True, "account_fee": 0.01}
        return seriatim.value(one_plan("variable_annuity", plan=plan), progress=False)

    expected = valued(300 + 0.5 * 700, value=300).stochastic_reserve
    for run in (valued(1000, value=300), valued(1000, share=0.3)):
        assert run.segments["variable_annuity"].separate_account == pytest.approx(700)
        found = seriatim.sensitivities(run, {"fall": seriatim.Shock("equity", times=0.5)}, progress=False)
        assert found.table["reserve"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("rollup", "kept"), [({}, 2000 - 50), ({"adjustment": "proportional"}, 2000 * 0.95)])
def test_withdrawals_reduce_each_base_dollar_for_dollar_or_in_proportion(rollup, kept):
    plan = {
        "withdrawal_adjustment": "dollar_for_dollar",
        "partial_withdrawals": {"rate": 0.05},
        "rollup": {"base": 2000, "rate": 0, "to_age": 80} | rollup,
    }
    found = traces(one_plan("variable_annuity", [{"face_amount": 1500.0}], plan))["P1"]
    ends = [found[f"{name}_at_end"][11] for name in ("account", "guarantee", "rollup_base")]
    assert ends == pytest.approx([950, 1450, kept])


def income(rows, plan=None):
    glwb = {"start_age": 60, "withdrawal_rates": "rates", "fee": 0.01, "bonus": [0.05] * 10 + [0]}
    keys = {"glwb": glwb, "term_years": 999, "account_fee": 0.01, "lapse_rate": 0.03} | (plan or {})
    return one_plan(
        "variable_annuity",
        [{"issue_date": date(2020, 6, 1), "glwb_locked_rate": 0.0} | row for row in rows],
        keys,
        scenarios=scenario_frame(600, ust_1y=0.02, us=np.array([[0.004], [-0.01]])),
        mortality_tables={"table": flat_table(0.03, range(101))},
        age_tables={"rates": {60: 0.04, 65: 0.05, 70: 0.06}},
    )


COHORTS = {
    "cohort_1": {"start_age": 65, "share": 0.3},
    "cohort_2": {"start_age": 70, "share": 0.4},
    "cohort_3": {"start_age": 999, "share": 0.1},
}


def test_cohorts_are_conditioned_on_who_is_still_waiting():
    rows = [{"issue_age": age} for age in (50, 59, 60, 68, 72)] + [
        {"issue_age": 60, "glwb_locked_rate": 0.05}
    ]
    run = seriatim.value(income(rows, COHORTS), detail=True, progress=False)
    expected = [
        {60: 0.2, 65: 0.3, 70: 0.4, 999: 0.1},
        {65: 3 / 8, 70: 4 / 8, 999: 1 / 8},
        {70: 0.8, 999: 0.2},
    ]
    expected += [{999: 1}, {999: 1}, {60: 1}]
    each = [seriatim.trace(run, f"P{number}", scenario=1) for number in range(1, 7)]
    for trace, shares in zip(each, expected, strict=True):
        assert dict(trace.filter(month=0)["start_age", "policies"].rows()) == pytest.approx(shares)
    paid = run.cashflows.filter(scenario=1)["guaranteed_withdrawals"].sum()
    assert pl.concat(each)["guaranteed_withdrawals"].sum() == pytest.approx(paid)
    assert seriatim.contributions(run, "plan")["contribution"].sum() == pytest.approx(run.stochastic_reserve)

    # Those who never withdraw still claim the income once the account is spent.
    assert not each[3]["guaranteed_withdrawals"].sum()
    never = seriatim.trace(run, "P4", scenario=2)
    assert never["guaranteed_withdrawals"].sum() == never["guaranteed_withdrawal_claims"].sum() > 0


def test_cohorts_give_the_cash_flows_of_a_row_that_is_split_by_hand():
    cohorts = {"cohort_1": COHORTS["cohort_1"], "cohort_2": COHORTS["cohort_2"]}
    mixed = income(
        [{"issue_age": 50}, {"issue_age": 66, "issue_date": date(2026, 6, 1)}, {"issue_age": 68}], cohorts
    )
    splits = [
        (50, 2020, 60, 0.3),
        (50, 2020, 65, 0.3),
        (50, 2020, 70, 0.4),
        (66, 2026, 66, 0.6),
        (66, 2026, 70, 0.4),
        (68, 2020, 60, 1.0),
    ]
    by_hand = income(
        {"issue_age": age, "issue_date": date(year, 6, 1), "glwb_start_age": start, "policy_count": count}
        for age, year, start, count in splits
    )
    one, other = (seriatim.value(each, detail=True, progress=False).cashflows for each in (mixed, by_hand))
    assert one["net_cashflow"].to_numpy() == pytest.approx(other["net_cashflow"].to_numpy(), abs=1e-9)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"fund_expense": 0.002, "revenue_sharing": 0.003}, "cannot be below revenue_sharing"),
        ({"fixed_account": FIXED, "fund_2": {"name": "us", "share": 0.8}}, "less than its parts add up to"),
        ({"crediting": {"reference_yield": "ust_1y", "spread": 0}}, "needs fixed_account"),
        (COHORTS | {"glwb": None}, "needs glwb"),
        (COHORTS | {"cohort_4": {"start_age": 75, "share": 0.3}}, "cohort_3, cohort_4"),
        (COHORTS, "withdrawals may have begun"),
    ],
)
def test_an_unsound_plan_is_refused(plan, message):
    valuation = income([{"issue_age": 60}], plan)
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(valuation.replace(inforce=valuation.inforce.drop("glwb_locked_rate")))
