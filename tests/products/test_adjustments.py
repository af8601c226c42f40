"""Ratings, the timing of lapses, fund expenses and improvement, against figures worked by hand."""

import dataclasses
from datetime import date

import polars as pl
import pytest

import seriatim
from products.tracing import traces
from seriatim.errors import InputError
from seriatim.products import balance, flag, life, monthly, number, term, universal_life, variable_annuity
from support import flat_table, one_plan, random_scenarios, scenario_frame

NEW = {"issue_date": date(2027, 1, 1)}
CREDITED = {"account_value": 1000, "credited_rate": 0, "guaranteed_rate": 0}
ACCOUNT_PLANS = {
    "variable_annuity": {"dynamic_lapse": {"slope": 0, "threshold": 1, "floor": 0, "cap": 1}},
    "variable_life": {"coi_multiplier": 1},
    "fixed_annuity": CREDITED,
    "universal_life": CREDITED | {"coi_multiplier": 1},
}


def flows(valuation):
    return seriatim.value(valuation, detail=True).cashflows


def test_a_rating_multiplies_the_plans_graded_mortality():
    valuation = one_plan(
        rows=[{"rating": 1.5}, {"rating": 1.0}],
        plan={"mortality_multiplier": [0.5, 2]},
        mortality_tables={"table": flat_table(0.02)},
    )
    found = traces(valuation)
    assert found["P1"]["mortality_rate"][[0, 12]] == pytest.approx([0.015, 0.06])
    assert found["P2"]["mortality_rate"][[0, 12]] == pytest.approx([0.01, 0.04])


@pytest.mark.parametrize("column", ["rating", "mortality_multiplier"])
def test_a_column_that_would_mean_no_deaths_is_refused(column):
    with pytest.raises(InputError, match=f"{column}: would mean that no one dies.*P2"):
        seriatim.value(one_plan(rows=[{column: 2}, {column: 0}]))


def test_a_table_rating_does_not_replace_the_plans_multiplier():
    valuation = one_plan(
        rows=[{"Table Rating": 0}, {"Table Rating": 2}],
        plan={"mortality_multiplier": [0.5, 2]},
        mortality_tables={"table": flat_table(0.02)},
    )
    with pytest.raises(InputError, match="Map the column to rating"):
        seriatim.value(valuation.replace(columns={"mortality_multiplier": "Table Rating"}))
    coded = valuation.replace(columns={"rating": "Table Rating"}, codes={"rating": {"0": 1.0, "2": 1.5}})
    assert [each["mortality_rate"][0] for each in traces(coded).values()] == pytest.approx([0.01, 0.015])


@pytest.mark.parametrize(
    ("timing", "mode", "months"),
    [
        ("monthly", "annual", 1),
        ("year_end", "monthly", 12),
        ("premium_due", "monthly", 1),
        ("premium_due", "quarterly", 3),
        ("premium_due", "annual", 12),
        ("premium_due", "single", 12),
    ],
)
def test_lapses_happen_at_the_end_of_each_period(timing, mode, months):
    plan = {"lapse_rate": [0.85, 0], "lapse_timing": timing, "premium": 1, "premium_mode": mode}
    in_force = flows(one_plan(rows=[NEW], plan=plan, new_business=True))["policies"].to_list()
    assert in_force[:13] == pytest.approx([0.15 ** (month // months * months / 12) for month in range(13)])


def test_a_shock_lapse_at_the_year_end_leaves_the_years_claims_whole():
    plan = {"lapse_rate": [1.0], "lapse_timing": "year_end"}
    valuation = one_plan(
        rows=[NEW], plan=plan, new_business=True, mortality_tables={"table": flat_table(0.01)}
    )
    assert flows(valuation)["death_benefits"].sum() == pytest.approx(10)


@pytest.mark.parametrize("product", ACCOUNT_PLANS)
def test_every_product_times_its_lapses(product):
    plan = ACCOUNT_PLANS[product] | {"lapse_rate": 0.2, "lapse_timing": "year_end"}
    paid = flows(one_plan(product, plan=plan))["surrender_benefits"].to_list()
    assert paid[:23] == pytest.approx([0] * 10 + [200] + [0] * 11 + [160])


def test_post_level_lapses_are_timed_too():
    after = {"level_years": 1, "premium_rates": "rates", "shock_lapse": 0.5, "lapse_rate": 0.2}
    plan = {"lapse_timing": "year_end", "post_level": after | {"deterioration": 1}}
    in_force = flows(one_plan(plan=plan, age_tables={"rates": {0: 0}}))["policies"]
    assert in_force[[12, 22, 23]].to_list() == pytest.approx([0.5, 0.5, 0.4])


def test_an_exhausted_account_does_not_wait_for_the_year_end():
    plan = {"account_value": 0.5, "coi_multiplier": 1, "lapse_timing": "year_end"}
    found = flows(one_plan("variable_life", plan=plan, mortality_tables={"table": flat_table(0.1)}))
    assert found["policies"].to_list()[:2] == [1, 0]


@pytest.mark.parametrize("product", ["variable_annuity", "variable_life"])
def test_the_fund_expense_leaves_the_account_and_is_not_the_insurers(product):
    plan = ACCOUNT_PLANS[product] | {"account_fee": 0.012, "fund_expense": 0.009, "lapse_rate": 0.1}
    found = flows(one_plan(product, plan=plan, scenarios=scenario_frame(120, ust_1y=0, us=0.01)))
    held = [1000 * (0.9 ** (1 / 12) * (1 - 0.021 / 12) * 1.01) ** month for month in range(24)]
    assert found["separate_account"].to_list()[:24] == pytest.approx(held, rel=1e-12)
    assert found["net_cashflow"].to_list()[:24] == pytest.approx([0.001 * each for each in held], rel=1e-9)


def test_defaults_give_the_same_bits_in_a_column_as_left_out():
    plan = {"account_fee": 0.01, "lapse_rate": 0.1, "gmdb": True} | ACCOUNT_PLANS["variable_annuity"]
    settings = {"scenarios": random_scenarios(20, 60), "mortality_tables": {"table": flat_table(0.02)}}
    row = {"rating": 1.0, "fund_expense": 0.0, "lapse_timing": "monthly"}
    plain, written = (one_plan("variable_annuity", [each, each], plan, **settings) for each in ({}, row))
    assert seriatim.value(plain).digest == seriatim.value(written).digest


def test_an_adjustment_that_no_event_reads_is_refused():
    def lapse_monthly(policy, month, state):
        state.lapse_rate = monthly(policy.lapse_rate)

    product = variable_annuity.replace("lapse_dynamically", with_=lapse_monthly)
    assert flows(one_plan(product, plan={"lapse_rate": 0.2}))["policies"][12] == pytest.approx(0.8)
    with pytest.raises(InputError, match="lapse_timing: would change nothing"):
        seriatim.value(one_plan(product, plan={"lapse_timing": "year_end"}))


def test_variable_lifes_charges_stay_on_their_own_table():
    plan = {"account_value": 400, "coi_multiplier": 1, "coi_table": "contract", "rating": 2}
    tables = {"table": flat_table(0.05), "contract": flat_table(0.01)}
    charges = traces(one_plan("variable_life", plan=plan, mortality_tables=tables))["P1"]["charges"]
    assert charges[0] == pytest.approx(600 * (1 - 0.99 ** (1 / 12)))


def test_the_projection_collects_current_premiums_and_not_guaranteed_ones():
    after = {"level_years": 1, "shock_lapse": 0, "lapse_rate": 0, "deterioration": 1, "keep_profit": True}
    after |= {"premium_rates": "current", "guaranteed_premium_rates": "guaranteed"}
    valuation = one_plan(plan={"post_level": after}, age_tables={"current": {0: 4}, "guaranteed": {0: 9}})
    assert flows(valuation)["premiums"][11] == pytest.approx(4)

    def with_guaranteed(rates):
        return valuation.replace(age_tables={"current": {0: 4}, "guaranteed": rates})

    assert flows(with_guaranteed({0: 1, 41: 4, 45: 1}))["premiums"][11] == pytest.approx(4)
    with pytest.raises(
        InputError, match=r"guaranteed_premium_rates: cannot be below post_level\.premium_rates"
    ):
        flows(with_guaranteed({0: 9, 44: 3}))


def improving(product="term", segments=None, rows=({},), **improvement):
    plan = {"term_years": 40, "improvement": {"scale": "scale", "table_year": 2027} | improvement}
    return one_plan(
        product,
        rows=[NEW | row for row in rows],
        plan=plan | ({"account_value": 0} if product != "term" else {}),
        mortality_tables={"table": flat_table(0.01)},
        age_tables={"scale": {0: 0}, "future": {0: 0.02}},
        scenarios=scenario_frame(492, ust_1y=0, us=0),
        segments=segments or {},
        new_business=True,
    )


@pytest.mark.parametrize(
    ("product", "standard", "years"),
    [
        ("term", None, 20),
        ("term", "pv", 30.5),
        ("variable_annuity", None, 30.5),
        ("variable_annuity", "vm20", 20),
    ],
)
def test_improvement_stops_after_twenty_years_in_a_vm20_segment(product, standard, years):
    valuation = improving(product, {product: {"standard": standard}}, future_scale="future")
    assert traces(valuation)["P1"]["mortality_rate"][360] == pytest.approx(0.01 * 0.98**years)


def test_each_rows_own_segment_limits_its_improvement():
    rows = [{"segment": "statutory"}, {"segment": "Pricing"}]
    found = traces(improving("term", {"pricing": {"standard": "pv"}}, rows, future_scale="future"))
    rates = [found[policy]["mortality_rate"][360] for policy in ("P1", "P2")]
    assert rates == pytest.approx([0.01 * 0.98**20, 0.01 * 0.98**30.5])


def test_longer_improvement_is_refused_under_vm20():
    with pytest.raises(InputError, match=r"future_years: must be at most 20"):
        seriatim.value(improving(future_years=21))


def test_a_margin_and_improvement_may_be_declined():
    valuation = one_plan(
        plan={"mortality_margin": False, "improvement": False}, mortality_tables={"table": flat_table(0.02)}
    )
    assert traces(valuation)["P1"]["mortality_rate"][0] == 0.02


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("account_fee", 0.35),
        ("fund_expense", 0.2),
        ("premium_expense", 1),
        ("premium_expense", 0.5),
        ("lapse_rate", 1),
        ("surrender_charge", 1),
        ("commission_rate", 2),
    ],
)
def test_a_rate_that_reads_as_a_percent_is_refused_unless_it_is_marked(key, typed):
    def first_month(rows=None, plan=None, **settings):
        plan = {"premium": 10, "premium_mode": "monthly", "lapse_rate": 0.1} | (plan or {})
        return flows(one_plan("variable_annuity", rows, plan, **settings)).row(0)

    with pytest.raises(InputError, match=f"{key}: {typed} means {100 * typed:g}%"):
        first_month(plan={key: typed})
    with pytest.raises(InputError, match=f"{key}: means .* or more.*percent_columns"):
        first_month([{key: typed}])

    meant = first_month(plan={key: [typed]})
    assert first_month(plan={key: f"{100 * typed:g}%"}) == meant
    assert first_month([{key: f"{100 * typed:g}%"}]) == meant
    assert first_month([{key: typed}], percent_columns=[key]) == first_month(plan={key: typed / 100}) != meant


def test_a_doubtful_rate_is_no_fault_on_a_row_that_does_not_read_it():
    plans = one_plan().plans | {"annuity": one_plan("variable_annuity").plans["plan"]}
    rows = [{"plan": "plan", "account_fee": 0.35}, {"plan": "annuity", "account_fee": 0.012}]
    found = flows(one_plan(rows=rows, plans=plans)).filter(pl.col("segment") == "variable_annuity")
    assert found["net_cashflow"][0] == pytest.approx(1)


class OwnRating:
    rating: float = number("the table number", default=0)


def test_an_adjustment_that_is_declared_again_and_never_read_is_refused():
    class Rated(term.policy):
        rating: float = number("the table number", default=0)

    class RatedByMixin(OwnRating, term.policy):
        pass

    for policy in (Rated, RatedByMixin):
        with pytest.raises(InputError, match="declares rating, which the built-in set_mortality_rate"):
            seriatim.check(one_plan(dataclasses.replace(term, policy=policy)))


def test_a_helper_that_applies_a_redeclared_adjustment_is_found():
    class Timed(term.policy):
        lapse_timing: float = number("the month of lapse", default=0)

    with pytest.raises(InputError, match="declares lapse_timing, which the built-in lapsing_share"):
        seriatim.check(one_plan(dataclasses.replace(term, policy=Timed)))


def test_a_product_may_declare_an_adjustment_that_only_its_own_events_apply():
    class Rated(OwnRating, term.policy):
        pass

    def rate_by_table(policy, month, state):
        state.mortality_rate = month.q(policy.mortality_table) * (1 + 0.25 * policy.rating)

    product = term.replace("set_mortality_rate", with_=rate_by_table, policy=Rated)
    tables = {"table": flat_table(0.1)}
    found = flows(one_plan(product, [{"rating": 0}, {"rating": 4}], mortality_tables=tables))
    assert found["policies"][12] == pytest.approx(0.9 + 0.8)


class OwnNames(universal_life.policy):
    flat_extra: float = number("extra deaths per 100", default=0)
    claim_expense: float = number("share of each claim")
    loan: float = number("per policy")
    grace: bool = flag("whether there is one")
    riders: float = number("their total face amount")
    coinsurance: float = number("share of each claim that is recovered")


class OwnQuantities(universal_life.state):
    loan: float
    rider_benefits: float
    loan_repayments: float = balance()


def pay_own_claims(policy, month, state):
    life.pay_claim_expenses(policy, month, state)
    state.loan = policy.loan * policy.grace
    state.loan_repayments += 1
    state.rider_benefits = state.deaths * policy.riders * policy.flat_extra
    claims = state.deaths * (policy.face_amount - state.loan) + state.rider_benefits
    state.death_benefits = claims * (1 + policy.claim_expense) * (1 - policy.coinsurance)


def test_a_product_keeps_its_own_meaning_of_a_name_that_a_built_in_feature_has():
    own = {"policy": OwnNames, "state": OwnQuantities}
    product = universal_life.replace("pay_death_benefit", with_=pay_own_claims, **own)
    plan = {
        "flat_extra": 3,
        "claim_expense": 0.1,
        "loan": 200,
        "grace": True,
        "riders": 50,
        "coinsurance": 0.5,
    }
    tables = {"table": flat_table(0.1)}
    found = flows(one_plan(product, plan=plan | CREDITED | {"coi_multiplier": 0}, mortality_tables=tables))
    assert found["net_cashflow"][:12].sum() == pytest.approx(-0.1 * (800 + 150) * 1.1 * 0.5)


def test_the_fund_expense_is_not_the_insurers_when_a_user_counts_the_fund_income():
    def count_income(policy, month, state):
        state.fund_income = state.policies * state.interest

    product = variable_annuity.replace("count_fund_income", with_=count_income)
    plan = {"account_fee": 0.012, "fund_expense": 0.009}
    found = flows(one_plan(product, plan=plan, scenarios=scenario_frame(120, ust_1y=0, us=0.01)))
    assert found["net_cashflow"][0] == pytest.approx(1000 * 0.012 / 12)
