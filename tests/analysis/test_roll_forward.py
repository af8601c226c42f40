"""A rolled valuation gives the rest of its run's cash flows, for every product and feature.

The reference interpreter projects these blocks, since compiling a kernel for each plan would take minutes.
"""

import gc
import pickle
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import seriatim
from filed.blocks import WRITTEN
from seriatim import Shock
from seriatim.products import term
from seriatim_kernels.backends.cpu import kernel
from seriatim_kernels.ir import interpreter
from support import ON, flat_table, one_plan, scenario_frame

MONTHS = 14
LATER = date(2028, 2, 29)


class CountingState(term.state):
    paid: float = seriatim.balance("premiums so far, for the whole row")
    late_claims: float = seriatim.cash_flow("paid a month on", "out", timing="end", role="death benefit")


def pay_late(policy, month, state):
    state.paid += state.premiums
    state.late_claims = state.deaths * policy.face_amount * (2 if month.index < 20 else 1)
    state.expenses += state.paid / 1000 + policy.policy_count


OWN = term.replace("pay_face_amount", with_=pay_late, name="own", state=CountingState)
EVERY = {"mortality_table": "table", "term_years": 999, "maintenance_expense": 60, "expense_inflation": 0.04}
LAPSING = EVERY | {"lapse_rate": [0.1, 0.05], "premium": 900, "premium_mode": "quarterly"}
CREDITING = {"reference_yield": "ust_1y", "spread": 0.002, "speed": 0.5}
FIXED = {"credited_rate": 0.03, "guaranteed_rate": 0.01}
GLWB = {"start_age": 62, "withdrawal_rates": "rates", "fee": 0.01, "bonus": 0.05, "step_up": True}
INDEX = {"series": "us", "cap": 0.3, "floor": 0.01, "option_budget": 0.04, "growth": 1.04}
YRT = {"retention": 20_000, "mortality_table": "table", "premium_multiplier": 1.1}
LOAN = {"balance": 2000, "interest": 0.06, "borrowing_rate": 0.1}
BANDS = pl.DataFrame({"account_value": ["0-50000", "50001+"], "account_fee": [0.02, 0.01]})
PLANS = {
    "term": LAPSING
    | {
        "product": "term",
        "term_years": 10,
        "claim_expense": 100,
        "premiums_paid_to": date(2026, 11, 1),
        "improvement": {"scale": "scale", "table_year": 2015, "future_scale": "rates", "future_years": 1.5},
        "rider_1": {"face_amount": 5000, "premium": 45, "term_years": 9, "claim_rate": 0.05},
        "post_level": {
            "level_years": 2,
            "premium_rates": "renewal",
            "shock_lapse": 0.5,
            "lapse_rate": 0.1,
            "deterioration": [30, 1],
        },
    },
    "own": LAPSING | {"product": OWN, "yrt": YRT},
    "refund": LAPSING
    | {
        "product": "return_of_premium_term",
        "refundable_premiums": 4000,
        "refund_years": 3,
        "surrender_share": 0.5,
    },
    "whole": LAPSING
    | {
        "product": "whole_life",
        "cash_value": [50, 100, 150, 200],
        "dividends": {"scale": [1, 2, 3]},
        "dividend_interest": {"scale_rate": 0.02, "reference_yield": "ust_1y", "spread": 0, "speed": 0.3},
        "paid_up_additions": {
            "face_amount": 100,
            "single_premium": 450,
            "cash_value": 460,
            "dividend_scale": 8,
        },
        "loan": LOAN,
        "quota_share": 0.3,
    },
    "universal": LAPSING
    | FIXED
    | {
        "product": "universal_life",
        "account_value": 500,
        "coi_multiplier": 3,
        "crediting": CREDITING,
        "shadow": {"account": 600, "interest": 0.05, "coi_multiplier": 2.7, "lapse_rate": 0.01},
        "grace": {"months": 4},
    },
    "indexed life": LAPSING
    | {
        "product": "indexed_universal_life",
        "coi_multiplier": 1,
        "index": INDEX | {"method": "monthly_sum"},
        "loan": LOAN | {"credited_rate": 0.04},
    },
    "variable life": LAPSING
    | {
        "product": "variable_life",
        "fund": "us",
        "coi_multiplier": 1,
        "fund_2": {"name": "itgvt", "value": 10_000},
        "rebalancing": {"months": 5},
    },
    "annuity": LAPSING
    | {
        "product": "variable_annuity",
        "fund": "us",
        "gmdb": True,
        "account_fee": {"file": BANDS, "by": ["account_value"]},
        "unit_maintenance_expense": 1,
        "surrender_charge": [0.07, 0.06, 0.05, 0.04],
        "fund_2": {"name": "itgvt", "share": 0.3},
        "fixed_account": FIXED | {"share": 0.2},
        "crediting": CREDITING,
        "partial_withdrawals": {"rate": 0.1},
        "ratchet": {"to_age": 80},
        "rollup": {"to_age": 80, "rate": 0.05},
        "glwb": GLWB | {"locked_rate": 0},
        "cohort_1": {"start_age": 64, "share": 0.4},
    },
    "fixed": LAPSING
    | FIXED
    | {
        "product": "fixed_annuity",
        "crediting": CREDITING,
        "nonforfeiture": {"value": 45_000, "interest": 0.01},
    },
    "indexed": LAPSING
    | {
        "product": "indexed_annuity",
        "index": INDEX,
        "fixed_account": FIXED | {"share": 0.2},
        "glwb": GLWB | {"base": 60_000},
    },
    "segments": LAPSING
    | {
        "product": "indexed_annuity",
        "index": INDEX,
        "segments": {f"{key}_{n}": x for n in range(1, 13) for key, x in [("value", 4000), ("growth", 1.02)]},
    },
    "payout": EVERY
    | {
        "product": "payout_annuity",
        "payment": 500,
        "payment_mode": "monthly",
        "payment_increase": 0.02,
        "certain_years": 5,
        "joint": {"issue_age": 58, "mortality_table": "table", "survivor_share": 0.5},
    },
}


@pytest.fixture(scope="module", autouse=True)
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("project", "weighted_sums", "sums_by_policy_year", "trace"):
            patch.setattr(kernel, name, getattr(interpreter, name))
        yield


def scenarios(months=60):
    random = np.random.default_rng(3)
    funds = {
        name: random.normal(0.01, 0.04, (2, months + 1)) * (np.arange(months + 1) > 0)
        for name in ("us", "itgvt")
    }
    return scenario_frame(months, ust_1y=random.uniform(0.01, 0.06, (2, months + 1)), **funds)


def row(plan, issued=date(2025, 8, 10), **cells):
    account = 500 if plan == "universal" else 49_000
    given = {"plan": plan, "issue_date": issued, "issue_age": 60, "policy_count": 10.0, "region": plan[0]}
    return given | {"face_amount": 50_000.0, "account_value": account} | cells


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    on_anniversary, unissued = date(2026, 3, 5), {"account_value": 0}
    rows = [
        *map(row, PLANS),
        *(row(plan, on_anniversary) for plan in ("term", "whole", "indexed", "indexed life")),
    ]
    rows += [
        row("annuity", day, **unissued) for day in (date(2027, 6, 1), date(2028, 3, 1), date(2028, 9, 1))
    ]
    rows += [row("term", date(2018, 1, 1)), row("payout", policy_count=0.0)]
    valuation = seriatim.Valuation(
        valuation_date=ON,
        inforce=pl.DataFrame(rows).with_row_index("policy_id"),
        scenarios=scenarios(),
        plans={name: plan | {"segment": name} for name, plan in PLANS.items()},
        mortality_tables={"table": flat_table(0.03)},
        age_tables={"scale": {0: 0.02}, "rates": {0: 0.05}, "renewal": {0: 80}},
        new_business=True,
        projection_years=3,
        keep_columns=["region"],
    )
    folder = tmp_path_factory.mktemp("run")
    seriatim.value(valuation, folder, detail=True)
    return seriatim.open_run(folder)


@pytest.fixture(scope="module")
def rolled(run):
    return seriatim.roll_forward(run, months=MONTHS, scenario=2)


@pytest.fixture(scope="module")
def later(rolled):
    return seriatim.value(rolled, detail=True)


def assert_gives_the_rest(run, later, months, scenario=2):
    rest = run.cashflows.filter(pl.col("month") >= months, scenario=scenario)
    rest = rest.with_columns(pl.col("month") - months).filter(pl.col("segment").is_in(list(later.segments)))
    assert_frame_equal(later.cashflows, rest, rel_tol=1e-9, abs_tol=1e-7)


def test_every_product_gives_the_rest_of_its_cash_flows(run, rolled, later):
    assert rolled.valuation_date == LATER
    assert later.segments.keys() == PLANS.keys()
    assert_gives_the_rest(run, later, MONTHS)


def test_a_rolled_run_rolls_again(run, later):
    again = seriatim.value(seriatim.roll_forward(later, months=11, scenario=2), detail=True)
    assert_gives_the_rest(run, again, MONTHS + 11)


@pytest.mark.parametrize(
    ("plan", "column", "traced"),
    [
        ("term", "policy_count", "policies"),
        ("whole", "paid_up_additions_face_amount", "additions"),
        ("whole", "loan_balance", "loan"),
        ("refund", "refundable_premiums", "refundable"),
        ("universal", "shadow_account", "shadow_account"),
        ("fixed", "credited_rate", "credited_rate"),
        ("indexed", "account_value", "account"),
        ("indexed", "index_growth", "index_growth_0"),
        ("segments", "segments_value_3", "segment_value_2"),
        ("payout", "payment", "payment"),
    ],
)
def test_the_usual_columns_hold_the_later_values(run, rolled, plan, column, traced):
    policy = str(list(PLANS).index(plan))
    [cells] = rolled.inforce.filter(policy_id=policy).collect().to_dicts()
    expected = seriatim.trace(run, policy, scenario=2)[f"{traced}_at_end"][MONTHS - 1]
    assert cells[column] == pytest.approx(expected, rel=1e-12)
    assert cells["region"] == plan[0]


def test_only_the_survivors_are_left_and_each_cohort_is_a_row(rolled):
    ids = rolled.inforce.collect()["policy_id"].to_list()
    assert {"7", "7/2"} < set(ids) and not {"19", "20"} & set(ids)


def test_an_equity_shock_moves_what_is_now_in_equities(run, later):
    """The fund mixes have drifted, and an index segment that has just been credited no longer moves."""
    found = seriatim.sensitivities(later, {"fall": Shock("equity", times=0.8, only=["variable life"])})
    [moved] = found.by_segment.filter(segment="variable life").to_dicts()
    then = seriatim.trace(run, "6", scenario=2).row(MONTHS - 1, named=True)
    in_equities = then["policies_at_end"] * then["account_at_end"] * (1 - then["share_2_at_end"])
    assert moved["change"] - moved["general_account_change"] == pytest.approx(-0.2 * in_equities)


def test_shares_are_of_the_whole_account_and_a_credited_segment_shows_no_growth(rolled):
    rows = rolled.inforce.collect()
    residuals = rows.filter(plan="annuity").select("carried_share_2", "carried_general_account_share")
    assert np.abs(residuals.to_numpy()).max() < 1e-9
    assert rows["carried_account"].abs().max() < 1e-9
    credited = rows.filter(pl.col("plan").str.starts_with("indexed"), issue_date=date(2026, 3, 5))
    assert credited.select("index_growth", "index_sum_so_far", "carried_account").rows() == [(1, 0, 0)] * 2


@pytest.mark.parametrize(("plan", "months"), [("indexed", 5), ("indexed", 7), ("whole", 5)])
def test_loans_and_options_count_in_the_reserve_as_in_a_new_extract(plan, months):
    keys = PLANS[plan] | {"term_years": 3, "expense_inflation": 0, "glwb": None, "dividend_interest": None}
    keys |= {"fixed_account": None, "paid_up_additions": None, "premium": 0, "quota_share": None}
    valuation = one_plan(keys["product"], [row(plan) | {"plan": "plan"}], keys, scenarios=scenarios())
    rolled = seriatim.roll_forward(seriatim.value(valuation), months=months, scenario=1)
    extract = rolled.inforce.drop(pl.selectors.matches("^(carried|before_roll|rolled)_"))
    settings = {"valuation_date": rolled.valuation_date, "scenarios": rolled.scenarios}
    fresh = seriatim.value(valuation.replace(inforce=extract, **settings))
    assert seriatim.value(rolled).stochastic_reserve == pytest.approx(fresh.stochastic_reserve, rel=1e-9)
    with pytest.raises(seriatim.InputError, match="rolled forward"):
        seriatim.check(valuation.replace(inforce=rolled.inforce, **settings))


def test_default_costs_stay_apart_from_investment_expenses():
    """A shock to either one would otherwise move a wrong amount in the rolled run."""
    bonds = {"ladder": [{"years": 1, "share": 1.0}], "default_cost": 0.004, "investment_expense": 0.001}
    valuation = one_plan(plan={"term_years": 3}, scenarios=scenarios(), segments={"term": {"bonds": bonds}})
    rolled = seriatim.roll_forward(seriatim.value(valuation), months=5, scenario=1).segments["term"].bonds
    assert (rolled.default_cost, rolled.investment_expense) == pytest.approx((0.004, 0.001))


def filed_term(*others, **row):
    plan = WRITTEN | {"term_years": 3, "premium": 30, "premium_mode": "annual", "lapse_rate": 0.05}
    plan |= {
        "npr": {"mortality_table": "table", "interest": 0.04},
        "yrt": YRT | {"retention": 400, "guaranteed": False},
    }
    generated = {
        "generator": "academy",
        "years": 4,
        "curve": pl.DataFrame({"tenor_years": [1], "yield": [0.04]}),
    }
    return one_plan(
        rows=[row, *others],
        plan=plan,
        mortality_tables={"table": flat_table(0.03)},
        scenarios=generated | {"count": 2, "seed": 1},
        deterministic_scenarios=generated,
        segments={"term": {"reserving_category": "term"}},
        statutory=True,
    )


def test_a_filed_run_keeps_its_cash_flows_but_not_its_given_reserves():
    valuation = filed_term(mortality_multiplier=2.0, net_premium_reserve=5.0, yrt_reserve_credit=0.0)
    run = seriatim.value(valuation, detail=True)
    later = seriatim.value(seriatim.roll_forward(run, months=MONTHS, scenario=2), detail=True)
    assert_gives_the_rest(run, later, MONTHS)
    assert later.statutory_reserve is None and later.filed.net_premium_reserve is None
    assert "The roll left out net_premium_reserve, yrt.reserve_credit, and so" in repr(later)
    with pytest.raises(seriatim.InputError, match="net_premium_reserve is given for the valuation date"):
        seriatim.forecast(valuation, scenario=1)


def test_what_a_roll_leaves_out_is_disclosed_and_never_missing_from_a_statutory_total():
    older = {"issue_date": date(2016, 1, 1), "term_years": 20, "formula_reserve": 700.0}
    older["yrt_reserve_credit"] = 0.0
    valuation = filed_term(older).replace({"segments.term.pimr": 5.0})
    run = seriatim.value(valuation)
    for months in (0, 1):  # The second roll must remember what the first left out.
        rolled = pickle.loads(pickle.dumps(seriatim.roll_forward(run, months=months, scenario=1)))
        run = seriatim.value(rolled)
        assert run.manifest.policies == 1
        for shown in (repr(rolled), repr(run)):
            assert "given for 2026-12-31: segments.term.pimr" in shown and "hold formula reserves" in shown
    filing = {key: getattr(valuation, key) for key in ("segments", "scenarios", "deterministic_scenarios")}
    with pytest.raises(seriatim.InputError, match="the total would be too low"):
        seriatim.check(rolled.replace(statutory=True, **filing))


def test_a_rolled_net_premium_reserve_is_that_of_a_new_extract():
    valuation = filed_term(premiums_paid_to=date(2027, 12, 1))
    rolled = seriatim.roll_forward(seriatim.value(valuation), months=MONTHS, scenario=1)
    survivors = valuation.inforce.drop("premiums_paid_to").with_columns(
        policy_count=(0.97 * 0.95) ** (MONTHS / 12)
    )
    fresh = seriatim.value(valuation.replace(valuation_date=LATER, inforce=survivors))
    assert seriatim.value(rolled).filed.net_premium_reserve == pytest.approx(fresh.filed.net_premium_reserve)


def test_a_forecast_opens_at_the_statutory_reserve():
    valuation = filed_term()  # A column of credits that is blank gives none.
    valuation = valuation.replace(
        inforce=valuation.inforce.with_columns(yrt_reserve_credit=pl.lit(None, float))
    )
    plan = seriatim.forecast(valuation, years=1, scenario=1)
    assert plan.table["reserve"][0] == pytest.approx(seriatim.value(valuation).statutory_reserve, rel=1e-12)
    assert plan.table["reserve"][1] == plan.runs[1].filed.minimum_reserve


def test_the_rows_outlive_the_valuation_and_take_new_ones_beside_them(monkeypatch):
    monkeypatch.setitem(seriatim.roll_forward.__globals__, "BATCH_ROWS", 0)  # The rows go to a file.
    valuation = one_plan(rows=[{"policy_count": 8.0}], plan={"lapse_rate": 0.5, "maintenance_expense": 12})
    rolled = seriatim.roll_forward(seriatim.value(valuation), months=12, scenario=1)
    sold = pl.LazyFrame(
        {"policy_id": "new", "issue_date": date(2027, 12, 1), "issue_age": 40.0, "face_amount": 1.0}
    )
    sold = sold.with_columns(policy_count=1.0, valuation_date=rolled.valuation_date)
    rolled = rolled.replace(
        {"plans.plan.lapse_rate": 0}, inforce=pl.concat([rolled.inforce, sold], how="diagonal")
    )
    gc.collect()
    assert seriatim.value(rolled).stochastic_reserve == pytest.approx(4 * 47 + 59)


def test_what_cannot_be_rolled_is_refused():
    valuation = one_plan(rows=[{"issue_date": date(2026, 10, 31)}], valuation_date=date(2026, 12, 30))
    run = seriatim.value(valuation)
    for options, message in [
        ({"months": -1, "scenario": 1}, "whole number"),
        ({"months": 1, "scenario": 2}, "no scenario 2"),
        ({"months": 72, "scenario": 1}, "No policy is left"),
        ({"months": 2, "scenario": 1}, "only one of them ends a month"),
    ]:
        with pytest.raises(seriatim.InputError, match=message):
            seriatim.roll_forward(run, **options)
    rolled = seriatim.roll_forward(run, months=1, scenario=1)
    with pytest.raises(seriatim.InputError, match="keeps its run's products"):
        seriatim.check(rolled.replace({"plans.plan.product": "term"}))
