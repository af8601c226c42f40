"""VM-20's term net premium reserve, against values worked out apart from this code."""

import dataclasses
import math
from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import issued, term, unprojected
from seriatim import balance, cash_flow
from seriatim.standards.net_premiums import net_premium_reserves, net_premium_schedule
from seriatim_kernels.products.term import TermState, collect_premium, pay_face_amount
from seriatim_kernels.products.term import term as TERM
from seriatim_kernels.reserves.net_premium import net_premium_basis, prescribed_lapses
from support import flat_table, scenario_frame

LEVEL = [2.0] * 20
RISING = [1.5] * 10 + list(range(15, 35, 2))
POST_LEVEL = {
    "level_years": 10,
    "premium_rates": "rates",
    "shock_lapse": 0.8,
    "lapse_rate": 0.1,
    "deterioration": 2,
    "keep_profit": False,
}
RATES = {"rates": pl.DataFrame({"age": range(55, 65), "rate": RISING[10:]})}


def basis_for(premiums):
    cso = seriatim.load_mortality_table("soa:3291")
    q = np.array([[cso.q(45, year)] for year in range(1, 21)])
    return net_premium_basis(q, np.array(premiums)[:, None] / 1000, np.array([0.045]))


def by_policy(valuation):
    run = seriatim.value(valuation.replace(policy_reserves=True))
    reserves = run.policy_reserves["net_premium_reserve"]
    assert run.summary()["net_premium_reserve"] == pytest.approx(reserves.sum())
    return reserves.to_list()


@pytest.mark.parametrize(
    ("premiums", "before", "after", "terminal"),
    [
        (LEVEL, 1.142382, 1.142382, [-2.5, -3.2374, 1.8483, 9.1182, 12.2045]),
        (RISING, 1.055650, 0.221844, [-2.5, -3.2374, -1.4721, -6.8621, -3.9495]),
    ],
)
def test_net_premiums_and_terminal_reserves_per_thousand(premiums, before, after, terminal):
    basis = basis_for(premiums)
    shares = [0, *[0.9 * before] * 4, *[before] * 5, *[after] * 10]
    assert 1000 * basis.net_premium[:, 0] / premiums == pytest.approx(shares, abs=5e-7)
    assert 1000 * basis.terminal_reserve[[0, 1, 5, 10, 15], 0] == pytest.approx(terminal, abs=5e-5)


@pytest.mark.parametrize(
    ("premiums", "lapses"),
    [
        ([1] * 5 + [2, 3], [6] * 4 + [50, 10, 0]),
        ([1] * 2 + [2] * 6, [10, 25] + [10] * 5 + [0]),
        ([1] * 6 + [4.99, 6], [6] * 5 + [70, 10, 0]),
        ([0.07] * 10 + [0.35, 6], [6] * 9 + [80, 10, 0]),
        ([1] * 10 + [2] * 5, [6] * 9 + [50] + [6] * 4 + [0]),
        ([1] * 10 + [2] * 6, [6] * 9 + [25] + [6] * 5 + [0]),
        ([1] * 11 + [2, 3], [6] * 10 + [70, 10, 0]),
        ([1] * 11 + [9, 10], [6] * 10 + [80, 10, 0]),
        ([1] * 11 + [2] * 2, [6] * 10 + [70, 10, 0]),
        ([1] * 11 + [2] * 6, [6] * 10 + [50] + [6] * 5 + [0]),
        ([1, 2, 3], [10, 10, 0]),
        ([1] * 5 + [0] * 3, [6] * 4 + [0] * 4),
    ],
)
def test_the_prescribed_lapse_table(premiums, lapses):
    assert 100 * prescribed_lapses(np.array(premiums, float)[:, None])[:, 0] == pytest.approx(lapses)


def test_npr_alone_gives_the_floored_reserve_of_each_policy():
    rows = [issued(years) | {"policy_count": 2} for years in (1, 5, 10, 15, 20, 0)]
    expected = [0, 2 * 1.8483, 2 * 9.1182, 2 * 12.2045, 0, 0]
    assert by_policy(term(rows, new_business=True)) == pytest.approx(expected, abs=1e-4)
    run = seriatim.value(term(rows, new_business=True, projection_years=2))
    assert run.filed.net_premium_reserve == pytest.approx(sum(expected), abs=3e-4)
    assert run.filed.minimum_reserve is None
    assert "net premium reserve covers only" in repr(run) and "minimum" not in repr(run)


def test_npr_alone_with_a_column_of_plans():
    assert by_policy(term([issued(10) | {"plan": "plan"}])) == pytest.approx([9.1182], abs=1e-4)


def test_premiums_after_the_level_period_come_from_the_plan():
    plan = {"premium": 1.5, "post_level": POST_LEVEL}
    mid_year = [{"issue_date": date(2067 - years, 7, 1)} for years in range(1, 21)]
    basis = basis_for(RISING)
    expected = [1000 * basis.reserve(np.array([year + 0.5]), np.array([year + 1.0]))[0] for year in range(20)]
    assert by_policy(term(mid_year, plan, age_tables=RATES)) == pytest.approx(expected)
    run = seriatim.value(term(mid_year, plan, age_tables=RATES))
    workings = run.net_premiums("P7")
    assert workings["gross_premium"].to_list() == pytest.approx(RISING)
    assert workings.filter(policy_year=10).row(0)[2::3] == pytest.approx((0.8, -6.8621), abs=5e-5)
    with pytest.raises(seriatim.InputError, match="no policy P99"):
        run.net_premiums("P99")


def test_between_anniversaries_it_is_the_value_of_each_remaining_day():
    # Ten years and 14.5 weeks in: 3 months, and 12 of the 31 days from 20 December.
    gone, q = (3 + 12 / 31) / 12, seriatim.load_mortality_table("soa:3291").q(45, 11)
    moments = (np.arange(10_000) + 0.5) / 10_000 * (1 - gone)
    claims = q * (1 - gone) * np.mean(1.045**-moments)
    year_end = (1 - q) * 0.94 * basis_for(LEVEL).terminal_reserve[11, 0] * 1.045 ** (gone - 1)
    expected = 1000 * (claims + year_end) / (1 - gone * q)
    assert by_policy(term([{"issue_date": date(2056, 9, 20)}])) == pytest.approx([expected], rel=1e-9)


def test_the_floor_is_the_cost_of_insurance_to_the_premiums_paid_to():
    rows = [
        {"issue_date": date(2066, 11, 1), "premium_mode": mode, "premiums_paid_to": paid_to}
        for mode, paid_to in [
            ("annual", None),
            ("quarterly", None),
            ("monthly", None),
            ("monthly", date(2067, 4, 1)),
        ]
    ]
    assert by_policy(term(rows)) == pytest.approx([0.42 * months / 12 for months in (10, 1, 0, 3)])


def test_no_insurance_is_paid_for_past_the_end_of_cover():
    rows = [issued(12) | {"premiums_paid_to": date(year, 1, 1)} for year in (2075, 9999)]
    at_expiry, long_after = by_policy(term(rows, {"premium_years": 10}))
    assert long_after == at_expiry == pytest.approx(30.3870, abs=1e-4)  # the value of eight years' claims


def test_a_policy_in_its_last_days_still_has_a_reserve():
    q = seriatim.load_mortality_table("soa:3291").q(45, 20)
    valuation = term([{"issue_date": date(2046, 12, 16)}, issued(3)], valuation_date=date(2066, 12, 1))
    assert by_policy(valuation)[0] == pytest.approx(1000 * q * 14 / 30 / 12, rel=0.01)


def test_a_single_premium_leaves_the_value_of_the_benefits():
    tables = {"table": flat_table(0.01), "cso": flat_table(0.01)}
    expected = sum(10 * 0.99**k * 1.045 ** -(k + 1) * 0.045 / math.log(1.045) for k in range(15))
    valuation = term([issued(5)], {"premium_mode": "single"}, mortality_tables=tables)
    assert by_policy(valuation) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("row", "months"),
    [
        ({"premium_mode": "annual"}, 0),
        ({"premium_mode": "quarterly"}, 6),
        ({"premium_mode": "monthly"}, 8),
        ({"premium_mode": "monthly", "premiums_paid_to": date(2066, 11, 1)}, 10),
        ({"premium_mode": "monthly", "issue_date": date(2066, 9, 1)}, 0),
    ],
)
def test_the_years_unpaid_net_premium_is_due_and_deferred(row, months):
    run = seriatim.value(term([{"issue_date": date(2056, 9, 1)} | row]))
    expected = 1.142382 * 2 * months / 12
    assert run.filed.segments["term"].due_and_deferred_premium == pytest.approx(expected, abs=1e-6)


def test_a_table_that_starts_after_the_issue_age_is_named():
    with pytest.raises(seriatim.InputError, match=r"(?s)npr.mortality_table has no rate.*16"):
        seriatim.check(term([issued(5) | {"issue_age": 16}]))


@pytest.mark.parametrize(("last_age", "years"), [(63, None), (60, 2)])
def test_a_valuation_table_that_ends_within_the_cover_is_named(last_age, years):
    tables = {"table": flat_table(0.002), "cso": flat_table(0.003, range(last_age + 1))}
    with pytest.raises(seriatim.InputError, match="has no rate"):
        seriatim.check(term([issued(12)], mortality_tables=tables, projection_years=years))


def test_every_anniversary_gives_exactly_its_terminal_reserve():
    rows = [issued(years) | {"issue_age": 20} for years in range(1, 40)]
    run = seriatim.value(term(rows, {"term_years": 40}, policy_reserves=True))
    terminal = run.net_premiums("P1")["terminal_reserve"].clip(0).head(39)
    assert run.policy_reserves["net_premium_reserve"].to_list() == terminal.to_list()


def test_the_guaranteed_premiums_are_used_and_not_the_current_ones():
    tables = RATES | {"current": {55: 4.0}}
    rule = POST_LEVEL | {"premium_rates": "current", "guaranteed_premium_rates": "rates"}
    run = seriatim.value(term([issued(3)], {"premium": 1.5, "post_level": rule}, age_tables=tables))
    workings = run.net_premiums("P1")
    assert workings["gross_premium"].to_list() == pytest.approx(RISING)
    assert workings["terminal_reserve"][9] == pytest.approx(-6.8621, abs=5e-5)


def rise_after_ten_years(policy, month, state):
    annual = policy.premium if month.policy_year <= 10 else 15 + 2 * (month.policy_year - 11)
    state.premium = annual * (month.policy_month % 12 == 0)
    state.premiums = state.policies * state.premium


def test_it_follows_a_replaced_premium_event():
    plan = {"product": TERM.replace(collect_premium, with_=rise_after_ten_years), "premium": 1.5}
    workings = seriatim.value(term([issued(3)], plan | {"lapse_rate": 0.2})).net_premiums("P1")
    assert workings["gross_premium"].to_list() == pytest.approx(RISING)
    assert workings["terminal_reserve"].gather([4, 9, 14]).to_list() == pytest.approx(
        [-1.4721, -6.8621, -3.9495], abs=5e-5
    )


def test_many_policies_each_get_their_own_premiums():
    # There are enough rows for several to be projected at once, with different terms and faces.
    rows = [
        issued(5 + 5 * (i % 2)) | {"face_amount": 1000.0 + i, "term_years": 20 if i % 3 else 11}
        for i in range(1203)
    ]
    found = by_policy(term(rows, {"premium_mode": "monthly"}))
    expected = [(1 + i / 1000) * (9.1182 if i % 2 else 1.8483) for i in range(1203) if i % 3]
    assert [each for i, each in enumerate(found) if i % 3] == pytest.approx(expected, abs=2e-4)


class Stepped(TermState):
    step: float = balance()


def premium_from_a_balance(policy, month, state):
    state.step += 1
    state.premium = state.step
    state.premiums = state.policies * state.premium


def premium_from_the_scenario(policy, month, state):
    state.premium = 100 * month.series("ust_1y")
    state.premiums = state.policies * state.premium


def hold_cash_value(policy, month, state):
    state.cash_value = 0.1 * policy.face_amount


def return_premiums(policy, month, state):
    state.maturity_benefits = state.policies * 20 * policy.premium


class Declared(TermState):
    rider_premiums: float = cash_flow("for a rider", "in", role="gross premium")
    dividends: float = cash_flow("paid to owners", "out", role="survival benefit")
    extras: float = cash_flow("paid for no stated reason", "out")
    accident_benefits: float = cash_flow("paid on accidental death", "out", role="death benefit")


class PaidAtMonthEnd(TermState):
    death_benefits: float = cash_flow("paid on death", "out", timing="end", role="death benefit")


def collect_rider_premium(policy, month, state):
    state.rider_premiums = state.policies * 0.25


def pay_dividends(policy, month, state):
    state.dividends = state.policies * 0.25


def pay_extras(policy, month, state):
    state.extras = state.policies * 0.25


def pay_accidents(policy, month, state):
    state.accident_benefits = state.deaths * 100


def declaring(event):
    return TERM.replace("pay_face_amount", with_=[pay_face_amount, event], state=Declared)


def test_every_cash_flow_marked_as_a_gross_premium_counts():
    workings = seriatim.value(term([issued(3)], {"product": declaring(collect_rider_premium)})).net_premiums(
        "P1"
    )
    assert workings["gross_premium"].to_list() == pytest.approx([2 + 12 * 0.25] * 20)


def test_claims_paid_at_the_months_end_leave_the_prescribed_reserve_as_it_is():
    product = dataclasses.replace(TERM, state=PaidAtMonthEnd)
    assert by_policy(term([issued(10)], {"product": product})) == pytest.approx([9.1182], abs=1e-4)


def pay_less_each_year(policy, month, state):
    state.death_benefits = state.deaths * policy.face_amount / month.policy_year


@pytest.mark.parametrize(
    ("product", "message"),
    [
        (TERM.replace(collect_premium, with_=premium_from_a_balance, state=Stepped), "state.step"),
        (TERM.replace(collect_premium, with_=premium_from_the_scenario), "depend on the scenario"),
        (TERM.replace("find_arrears", with_=hold_cash_value), "has cash values"),
        (TERM.replace("find_arrears", with_=[], maturity=[return_premiums]), "on surrender or survival"),
        (TERM.replace("pay_face_amount", with_=pay_less_each_year), "has a death benefit other than"),
        (declaring(pay_accidents), "has a death benefit other than"),
        (declaring(pay_dividends), "on surrender or survival"),
        (declaring(pay_extras), "pays extras, which has no role"),
    ],
)
def test_a_product_that_is_not_plain_term_is_refused(product, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(term([issued(3)], {"product": product}))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"term_years": 999}, "is cover for life"),
        ({"term_years": 55}, "is cover for life"),
        ({"mortality_multiplier": 2.5}, "marks a rated life"),
        ({"issue_date": date(2016, 12, 31), "term_years": 54}, "is before 2017"),
    ],
)
def test_a_policy_outside_terms_formula_must_give_its_own_reserve(row, message):
    usual = issued(10) | {"term_years": 20, "rating": 1.0, "mortality_multiplier": 1.0}
    settings = {"scenarios": scenario_frame(900, ust_1y=0.04)}
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(term([usual, usual | row], **settings))
    given = usual | row | {"net_premium_reserve": 70.0, "policy_count": 2}
    assert by_policy(term([usual | {"policy_count": 1}, given], **settings)) == pytest.approx(
        [9.1182, 140], abs=1e-4
    )


def test_a_multiplier_that_stays_below_the_valuation_table_is_no_rating():
    tables = {"table": flat_table(0.0005), "cso": "soa:3291"}
    valuation = term([issued(10)], {"mortality_multiplier": 1.5}, mortality_tables=tables)
    assert by_policy(valuation) == pytest.approx([9.1182], abs=1e-4)


def test_a_column_never_silently_replaces_a_reserve_that_npr_works_out():
    with pytest.raises(seriatim.InputError, match="is given, but npr works it out"):
        seriatim.check(term([issued(10) | {"net_premium_reserve": 1.0}]))


def year_by_year(q, gross, lapses, on_lapse, on_survival):
    """The terminal reserves per 1,000 at 4.5%, where no shock lapse limits the net premiums."""

    def value(amounts, start):
        persisting = np.cumprod([1, *((1 - q[y]) * (1 - lapses[y]) / 1.045 for y in range(start, len(q)))])
        return np.dot(persisting[:-1], amounts[start:])

    q, lapses = np.array(q), np.array(lapses)
    outgo = (1000 * q * 0.045 / math.log(1.045) + (1 - q) * (lapses * on_lapse + on_survival)) / 1.045
    adjusted = np.array(gross) * [0, *[0.9] * 4, *[1] * (len(q) - 5)]
    share = (value(outgo, 0) + 2.5) / value(adjusted, 0)
    return [value(outgo, year) - share * value(adjusted, year) for year in range(len(q))]


def cso(years):
    return np.array([seriatim.load_mortality_table("soa:3291").q(45, year + 1) for year in range(years)])


def test_a_rated_life_has_more_deaths_and_the_lapses_of_its_level_premium(tmp_path):
    row = issued(2) | {"rating": 2.0, "flat_extra": 5.0, "flat_extra_years": 3}
    workings = net_premium_schedule(*unprojected(term([row]), tmp_path))
    extra = np.array([5] * 3 + [0] * 17)
    expected = year_by_year(2 * cso(20) + extra / 1000, 2 + extra, [0.06] * 19 + [0], 0, 0)
    assert workings["terminal_reserve"].to_list() == pytest.approx([*expected[1:], 0])


def test_return_of_premium_has_its_own_lapses_benefits_and_floor(tmp_path):
    shares = [0] * 5 + [0.05 * year for year in range(1, 11)]
    plan = {
        "product": "return_of_premium_term",
        "term_years": 15,
        "refund_years": 15,
        "surrender_share": shares,
    }
    rows = [issued(years) | {"refundable_premiums": paid} for years, paid in [(9, 54), (9, 999), (15, 90)]]
    model, frame = unprojected(term(rows, plan | {"premium": 6}), tmp_path)
    lapses, paid = [0.06] * 7 + [0] * 8, 6 * np.arange(1, 16)
    expected = year_by_year(cso(15), [6] * 15, lapses, paid * shares, paid * (paid == 90))
    workings = net_premium_schedule(model, frame[0])
    assert workings["lapse_rate"].to_list() == lapses
    assert workings["terminal_reserve"].to_list() == pytest.approx([*expected[1:], 90])
    found = net_premium_reserves(model, frame, [])["net_premium_reserve"]
    assert found.to_list() == pytest.approx([expected[9], 999 * 0.25, 90])


def test_the_credit_for_yearly_renewable_term_is_half_a_years_cost_of_insurance(tmp_path):
    table = pl.DataFrame(
        {"age": range(18, 121), "q": seriatim.load_mortality_table("soa:3291").rates[18:, -1]}
    )
    plan = {"npr": {"mortality_table": "cso", "interest": 0.035}, "term_years": 30}
    plan["yrt"] = {"retention": 250_000, "mortality_table": "table", "premium_multiplier": 1}
    rows = [issued(20) | {"face_amount": 750_000, "yrt_share": share} for share in (0, 1)]
    valuation = term(rows, plan, mortality_tables={"table": flat_table(0.002), "cso": table})
    gross, net = net_premium_reserves(*unprojected(valuation, tmp_path), [])["net_premium_reserve"]
    assert gross - net == pytest.approx(1956.16, abs=0.005)


def test_the_rate_of_interest_comes_from_a_table_by_year_of_issue(tmp_path):
    rates = pl.DataFrame({"issue_year": ["2050-2056", "2057"], "interest": [0.03, 0.045]})
    plan = {"npr": {"mortality_table": "cso", "interest": {"file": rates, "by": ["issue_year"]}}}
    found = net_premium_reserves(*unprojected(term([issued(10)], plan), tmp_path), [])
    assert found["net_premium_reserve"][0] == pytest.approx(9.1182, abs=1e-4)
    with pytest.raises(seriatim.InputError, match=r"no value for the policy's issue_year.*issue_year 2058"):
        seriatim.check(term([issued(10), issued(9)], plan))


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ((0.047, 30, 0.03), (0.035, 0.045)),
        ((0.054, 30, 0.035), (0.035, 0.045)),
        ((0.0475, 10, 0.03), (0.0375, 0.0475)),
        ((0.13, 20, 0.03), (0.065, 0.08)),
        ((0.03, 30, 0.035), (0.03, 0.0375)),
    ],
)
def test_the_formula_for_the_rates_of_interest(given, rates):
    assert seriatim.valuation_interest(*given) == rates
