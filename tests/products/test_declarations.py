"""A product's own cash flows, outputs and roles reach the reserves, the detail, traces and charts."""

import dataclasses
from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from products.tracing import traces
from seriatim import Fund, ProductError, balance, cash_flow, flag, fund, group, number, output
from seriatim.products import (
    PayoutAnnuityState,
    TermPolicy,
    VariableAnnuityPolicy,
    fixed_annuity,
    payout_annuity,
    term,
    variable_annuity,
)
from seriatim_kernels.ir.measures import equity_exposure
from seriatim_kernels.ir.record import record
from seriatim_kernels.products.term import PostLevel
from support import flat_table, one_plan, scenario_frame

DOCUMENTED = [
    *("segment", "scenario", "month", "policies", "premiums", "death_benefits", "surrender_benefits"),
    *("maturity_benefits", "expenses", "commissions", "net_cashflow", "separate_account"),
]


class ClubState(seriatim.State):
    fees: float = cash_flow("paid by members", "in")
    dividends: float = cash_flow("paid to members", "out", timing="end", role="survival benefit")
    statements: float = output("letters sent")
    refunds: float = cash_flow("never paid", "out")


def run_club(policy, month, state):
    state.fees = state.policies * 2
    state.dividends = state.policies * (10 + month.index)
    state.statements = state.policies * 1000


CLUB = seriatim.Product(
    name="club", standard="pv", policy=seriatim.InsuredPolicy, state=ClubState, monthly=[run_club]
)


def club(product=CLUB, rows=({"policy_count": 3},), **settings):
    """Each policy was issued this month for a year, so it has 11 months left."""
    return one_plan(product, rows, {"lapse_rate": None, "premium": None, "term_years": 1}, **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("club") / "run"
    seriatim.value(club(scenarios=scenario_frame(24, ust_1y=0.06)), folder, detail=True)
    return folder


def test_declared_cash_flows_count_in_the_reserve_with_their_sign_and_timing(run):
    v = 1.03 ** (-1 / 6)
    expected = 3 * sum((10 + t) * v ** (t + 1) - 2 * v**t for t in range(11))
    assert seriatim.open_run(run).stochastic_reserve == pytest.approx(expected, rel=1e-12)


def test_they_are_read_by_name_in_the_detail_and_in_a_trace(run):
    detail = pl.read_parquet(run / "cashflows.parquet")
    assert detail.columns == [*DOCUMENTED, "dividends", "fees", "statements"]
    for table in (detail, seriatim.open_run(run).cashflows, seriatim.trace(run, "P1", scenario=1)):
        assert table["fees"].to_list() == [6] * 11 + [0]
        assert table["dividends"].to_list() == [0, *range(30, 61, 3)]
        assert table["statements"].to_list() == [3000] * 11 + [0]
        assert table["net_cashflow"].to_list() == (table["fees"] - table["dividends"]).to_list()


def test_they_are_charted_by_name(run):
    chart = seriatim.cashflow_chart(run, measure="dividends").to_json()
    assert f"{sum(range(30, 61, 3))}.0" in chart


def test_a_run_that_has_them_verifies_and_has_the_same_digest_without_detail(run):
    seriatim.verify(run, recompute=True)
    plain = seriatim.value(club(scenarios=scenario_frame(24, ust_1y=0.06)))
    assert plain.digest == seriatim.open_run(run).digest


def test_nothing_that_falls_at_the_end_of_a_month_is_lost_where_cover_stops_early():
    # The table closes at 100, an age that the second policy reaches after three months.
    table = flat_table(0, range(101))
    old = {"issue_age": 99, "issue_date": date(2026, 4, 1), "term_years": 999}
    found = traces(club(rows=[{"term_years": 5}, old], mortality_tables={"table": table}, projection_years=1))
    assert found["P1"]["dividends"].tolist() == [0, *range(10, 22)]
    assert found["P2"]["dividends"][:4].tolist() == [0, 10, 11, 12 + 13]


def test_the_timing_of_a_common_cash_flow_can_be_changed():
    class LateClaims(term.state):
        death_benefits: float = cash_flow("paid on death", "out", timing="end", role="death benefit")

    settings = {"mortality_tables": {"table": flat_table(0.1)}}
    usual = traces(one_plan(term, **settings))["P1"]["death_benefits"]
    late = traces(one_plan(dataclasses.replace(term, state=LateClaims), **settings))["P1"]["death_benefits"]
    assert usual.min() > 0 and late.tolist() == [0, *usual]


def test_a_claim_of_the_last_level_month_is_no_post_level_loss():
    class LateClaims(term.state):
        death_benefits: float = cash_flow("paid on death", "out", timing="end", role="death benefit")

    # A year's claims cost 100 and its premium is 104, so the profit is less than one month's claims.
    post_level = {"level_years": 1, "premium_rates": "rates", "lapse_rate": 0, "deterioration": 1}
    plan = {"term_years": 2, "post_level": post_level | {"shock_lapse": 0, "interest": 0}}
    settings = {"mortality_tables": {"table": flat_table(0.1)}, "age_tables": {"rates": {0: 104}}}
    found = traces(one_plan(dataclasses.replace(term, state=LateClaims), plan=plan, **settings))["P1"]
    assert found["premiums"].sum() == 0 and found["death_benefits"][11] > 7


def test_annuity_payments_have_their_own_name_and_stay_among_the_maturity_benefits():
    plan = {"lapse_rate": None, "payment": 70, "payment_mode": "annual", "term_years": 3}
    found = traces(one_plan(payout_annuity, plan=plan))["P1"]
    expected = [70 * (month in (11, 23)) for month in range(36)]
    assert found["annuity_payments"].tolist() == found["maturity_benefits"].tolist() == expected


def test_guaranteed_withdrawals_have_their_own_name_whoever_pays_them():
    glwb = {"start_age": 40, "withdrawal_rates": "income", "mode": "annual"}
    rates = pl.DataFrame({"age": [40], "rate": [0.1]})
    plan = {"account_value": 130, "term_years": 999, "glwb": glwb}
    found = traces(one_plan(variable_annuity, plan=plan, age_tables={"income": rates}, projection_years=3))[
        "P1"
    ]
    due = np.array([11, 23, 35])
    assert found["guaranteed_withdrawals"][due] == pytest.approx([100, 100, 100])
    assert found["surrender_benefits"][due] == pytest.approx([100, 30, 0])
    assert found["guaranteed_withdrawal_claims"][due] == pytest.approx([0, 70, 100])
    assert found["maturity_benefits"][due] == pytest.approx([0, 70, 100])


def test_a_feature_that_is_left_out_adds_no_column():
    assert record(variable_annuity)[0].outputs == ()


@pytest.mark.parametrize(
    ("base", "declared", "message"),
    [
        (ClubState, {"month": output("")}, "uses that name"),
        (ClubState, {"net_cashflow": cash_flow("", "in")}, "uses that name"),
        (ClubState, {"dividends_due": balance()}, "rename state.dividends_due"),
        (ClubState, {"expenses": cash_flow("", "in")}, "inherits as something else"),
    ],
)
def test_a_name_that_would_mean_two_things_is_refused(base, declared, message):
    with pytest.raises(ProductError, match=message):
        record(dataclasses.replace(CLUB, state=type("State", (base,), declared)))


def test_a_quantity_that_a_built_in_event_sets_cannot_change_its_kind():
    state = type("State", (PayoutAnnuityState,), {"annuity_payments": balance()})
    with pytest.raises(ProductError, match="inherits as something else"):
        record(dataclasses.replace(payout_annuity, state=state))


@pytest.mark.parametrize(
    "arguments",
    [{"direction": "outgo"}, {"timing": "middle"}, {"role": "benefit"}, {"role": "gross premium"}],
    ids=str,
)
def test_a_misspelt_declaration_is_refused(arguments):
    with pytest.raises(ValueError, match=repr(*arguments.values())):
        cash_flow("paid", **{"direction": "out"} | arguments)


def test_a_declared_cash_flow_must_be_in_proportion_to_the_policies():
    def flat_fee(policy, month, state):
        state.fees = 2

    with pytest.raises(ProductError, match="fees is not in proportion"):
        record(CLUB.replace(run_club, with_=flat_fee))


def test_two_products_cannot_give_one_name_two_meanings():
    class OtherState(seriatim.State):
        fees: float = cash_flow("paid to a manager", "out")

    def pay_fees(policy, month, state):
        state.fees = state.policies

    valuation = club(rows=[{"plan": "plan"}, {"plan": "other"}])
    other = valuation.plans["plan"] | {"product": CLUB.replace(run_club, with_=pay_fees, state=OtherState)}
    with pytest.raises(seriatim.InputError, match="Two products declare fees"):
        seriatim.check(valuation.replace(plans={**valuation.plans, "other": other}))


def test_an_input_that_is_declared_again_keeps_its_role():
    class Cautious(PostLevel):
        keep_profit: bool = flag("whether a profit after the level period counts", default=None)

    class CautiousPolicy(TermPolicy):
        post_level = group(Cautious)

    formulas, _ = record(dataclasses.replace(term, policy=CautiousPolicy), {"post_level": ""})
    assert formulas.with_role("keep post-level profit") == ["post_level.keep_profit"]


def test_the_roles_of_the_post_level_test_come_together():
    class Partial(seriatim.InsuredPolicy):
        level: float = seriatim.whole("years", role="level period")

    with pytest.raises(ProductError, match="needs one input in each role"):
        record(dataclasses.replace(CLUB, policy=Partial))


def exposure_of(opening, **inputs):
    policy = type("Linked", (seriatim.InsuredPolicy,), inputs)
    return equity_exposure(record(dataclasses.replace(CLUB, policy=policy, opening=[opening]))[0])


def test_equity_exposure_is_what_the_product_marks_or_what_is_obvious():
    def open_one(policy, month, state):
        state.account = policy.a

    def open_both(policy, month, state):
        state.account = policy.a + policy.b

    funds = {"first": fund(""), "second": fund("")}
    marked = {"a": number("", invested_in="first"), "b": number("", invested_in="second")}
    assert exposure_of(open_both, **funds, **marked) == {"a": "first", "b": "second"}
    assert exposure_of(open_one, a=number(""), first=fund("")) == {"a": "first"}
    assert exposure_of(open_one, a=number(""), **funds) is None
    assert exposure_of(open_both, a=marked["a"], b=number(""), first=fund("")) is None


def test_equity_exposure_of_the_built_in_products():
    class Indexed(VariableAnnuityPolicy):
        index: Fund = fund("it may or may not be held")

    assert equity_exposure(record(variable_annuity, {"fund_2": ""})[0]) == {
        "account_value": "fund",
        "fund_2.share": "fund_2.name",
        "fund_2.value": "fund_2.name",
    }
    assert equity_exposure(record(fixed_annuity)[0]) == {}
    assert equity_exposure(record(dataclasses.replace(variable_annuity, policy=Indexed))[0]) is None


@pytest.mark.parametrize("rule", [{"role": "lapse_rate"}, {"cover": "life"}])
def test_a_misspelt_rule_of_an_input_is_refused(rule):
    [(name, word)] = rule.items()
    with pytest.raises(ValueError, match=f"An input's {name} is one of .*, not '{word}'"):
        number("annual", **rule)
