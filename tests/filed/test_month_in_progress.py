"""The allowance for the policy month in progress, against projections that go day by day."""

import calendar
from datetime import date, timedelta

import pytest

import seriatim
from filed.blocks import OWING, WRITTEN, by_month, owing
from seriatim import State, cash_flow
from support import ON, flat_table, one_plan, scenario_frame

YIELD, Q, EXPENSE = 0.04, 0.03, 120.0


def monthiversary(issued, months):
    year, month = divmod(12 * issued.year + issued.month - 1 + months, 12)
    return date(year, month + 1, min(issued.day, calendar.monthrange(year, month + 1)[1]))


def day_by_day(issued, years, on_death, due, q=Q, on=ON):
    """Return the present value of a policy's outgo. `due` gives what is paid as each policy month starts.

    As in the model, a month's claims and expenses fall at its start, or at once for the month in progress.
    """
    value, alive, discount = 0.0, 1.0, 1.0
    for month in range(12 * years):
        start, end = monthiversary(issued, month), monthiversary(issued, month + 1)
        days, at_start = (end - start).days, discount
        value += discount * alive * due(month) * (start > on)
        paying = alive
        for _ in (day for day in range(days) if start + timedelta(day) > on):
            deaths = alive * (1 - (1 - q) ** (1 / 12 / days))
            value += at_start * (deaths * on_death + paying * EXPENSE / 12 / days)
            alive, discount = alive - deaths, discount / (1 + YIELD / 2) ** (1 / 6 / days)
    return value


def valued(product, rows, plan, segment, **settings):
    scenarios = scenario_frame(120, ust_1y=YIELD)
    valuation = one_plan(
        product,
        rows,
        WRITTEN | {"maintenance_expense": EXPENSE} | plan,
        scenarios=scenarios,
        mortality_tables={"table": flat_table(Q)},
        segments=dict.fromkeys({row.get("segment", product) for row in rows}, segment),
        deterministic_scenarios=scenarios.with_columns(scenario=12) if product == "term" else None,
        **settings,
    )
    return seriatim.value(valuation)


TERM = {
    "last year": date(2022, 7, 28),
    "last days": date(2022, 1, 20),
    "anniversary ahead": date(2024, 1, 15),
    "last days, ceded": date(2022, 1, 20),
    "just issued": date(2026, 12, 31),
    "on the first": date(2024, 3, 1),
}
CEDED = {"last year": 0.25, "last days, ceded": 0.4, "just issued": 0.5}


@pytest.fixture(scope="module")
def term():
    rows = [{"segment": name, "issue_date": day, "face_amount": 1e5} for name, day in TERM.items()]
    rows = [row | {"quota_share": CEDED.get(row["segment"], 0.0)} for row in rows]
    plan = {"premium": 150, "premium_mode": "monthly", "commission_rate": 0.5, "acquisition_expense": 900}
    return valued("term", rows, plan, {})


@pytest.mark.parametrize("name", TERM)
def test_terms_deterministic_reserve_counts_every_day_of_cover(term, name):
    expected = day_by_day(TERM[name], 5, 1e5, lambda _: -75)
    assert term.gross.segments[name].deterministic_reserve == pytest.approx(expected, rel=1.5e-3)
    expected *= 1 - CEDED.get(name, 0)
    assert term.filed.segments[name].deterministic_reserve == pytest.approx(expected, rel=1.5e-3)


def test_a_stochastic_reserve_that_is_not_filed_has_no_allowance(term):
    assert term.filed.segments["last days"].stochastic_reserve == 0
    assert term.filed.segments["last year"].month_in_progress is None


@pytest.mark.parametrize("on", [ON, date(2027, 2, 26)])
def test_an_annuitys_payments_are_put_off_and_fewer_live_to_receive_those_that_are_not_certain(on):
    issued, certain_years = date(2026, 2, 25), {"for life": 0, "certain": 5}
    rows = [{"issue_date": issued, "segment": name, "certain_years": n} for name, n in certain_years.items()]
    plan = {"payment": 1000, "payment_mode": "quarterly", "in_arrears": False, "improvement": False}
    segment = {"annuity_category": "payout"}
    run = valued("payout_annuity", rows, plan | {"lapse_rate": None}, segment, valuation_date=on)
    for name, q in {"for life": Q, "certain": 0}.items():
        expected = day_by_day(issued, 5, 0, lambda month: 1000 * (month % 3 == 0), q, on)
        assert run.filed.segments[name].aggregate_reserve == pytest.approx(expected, rel=5e-5)
        assert run.segments[name].stochastic_reserve > 1.002 * expected
    assert "Filed reserves add the policy month in progress to each CTE70: certain -" in repr(run)


def test_an_account_is_credited_at_its_own_rate_until_its_next_month():
    # A policy issued on the 1st skips no days. It has the account that the other will have on 28 January.
    share = 27 / 31
    late, early = 1e5, 1e5 * 1.07 ** (share / 12)
    rows = [
        {"segment": "late", "issue_date": date(2022, 6, 28), "account_value": late},
        {"segment": "early", "issue_date": date(2022, 6, 1), "account_value": early},
    ]
    plan = {"credited_rate": 0.07, "guaranteed_rate": 0.01}
    reserves = valued("fixed_annuity", rows, plan, {"annuity_category": "accumulation"}).filed.segments
    alive, discount = (1 - Q) ** (share / 12), (1 + YIELD / 2) ** (-share / 6)
    later = alive * discount * reserves["early"].aggregate_reserve
    expected = (1 - alive) * late + share * EXPENSE / 12 + later
    assert reserves["late"].aggregate_reserve == pytest.approx(expected, rel=1e-4)
    assert reserves["late"].stochastic_reserve < 0.999 * expected


class Coupons(State):
    coupons: float = cash_flow("paid as each month ends", "out", timing="end")


def pay_coupon(policy, month, state):
    state.coupons = state.policies * 10


@pytest.mark.parametrize(("cash", "reserve"), [(0, 120), (115, 120), (130, 130)])
def test_what_falls_at_the_months_end_is_owed_in_full_unless_the_floor_covers_it(cash, reserve):
    product = OWING.replace("claim", with_=pay_coupon, state=Coupons)
    segment = {"standard": "vm22", "annuity_category": "accumulation"}
    valuation = owing(
        by_month(2, {}), {"ust_1y": 0}, segment, [{"issue_date": date(2026, 12, 10), "cash": cash}]
    )
    run = seriatim.value(valuation.replace({"plans.plan.product": product, "plans.plan.term_years": 1}))
    assert run.stochastic_reserve == pytest.approx(max(110, cash))
    assert run.filed.aggregate_reserve == pytest.approx(reserve)
