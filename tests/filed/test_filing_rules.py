"""A filed figure is given only on inputs that the Manual accepts, and on no default that lowers it."""

from datetime import date

import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN, by_month, owing
from seriatim import InputError
from support import one_plan, scenario_frame

NPR = {"npr": {"mortality_table": "table", "interest": 0.04}}
POST_LEVEL = {
    "level_years": 2,
    "premium_rates": "rates",
    "shock_lapse": 0.8,
    "lapse_rate": 0.1,
    "deterioration": 2,
}
GUARANTEED = POST_LEVEL | {"guaranteed_premium_rates": "rates"}
CREDITED = {"credited_rate": 0, "guaranteed_rate": 0, "account_value": 0}
UNIVERSAL = CREDITED | {"coi_table": "table", "coi_multiplier": 0}
SHADOW = {"shadow": {"account": 1, "interest": 0, "coi_multiplier": 0, "lapse_rate": 0}}
AGGREGATE = {"additional_standard_projection_amount": 0}
LADDER = {"ladder": [{"years": 1, "share": 1}], "default_cost": 0, "investment_expense": 0}
SOUND = {
    "term": (NPR, {"reserving_category": "term"}),
    "universal_life": (UNIVERSAL | SHADOW, {"reserving_category": "ulsg", "net_premium_reserve": 5}),
    "indexed_universal_life": (
        UNIVERSAL | {"credited_rate": None, "index": {"series": "us", "option_budget": 0, "growth": 1}},
        {"reserving_category": "other", "net_premium_reserve": 5},
    ),
    "variable_life": (
        {"coi_table": "table", "coi_multiplier": 1, "fund_expense": 0},
        {"reserving_category": "other", "net_premium_reserve": 1000},
    ),
    "variable_annuity": ({"fund_expense": 0}, AGGREGATE),
}


def filing(product, plan=None, segment=None, rows=None, **settings):
    """A sound filing of one plan, unless these change it. None leaves a key out."""
    keys, own = SOUND[product]
    segment = {key: value for key, value in (own | (segment or {})).items() if value is not None}
    defaults = {
        "segments": {product: segment},
        "age_tables": {"rates": {0: 0.05}},
        "scenarios": scenario_frame(1000, ust_1y=0, us=0),
    }
    if "reserving_category" in segment:
        defaults["deterministic_scenarios"] = defaults["scenarios"].with_columns(
            scenario=pl.lit(12, pl.Int64)
        )
    return one_plan(product, rows, WRITTEN | keys | (plan or {}), **(defaults | settings))


def problems_of(valuation):
    with pytest.raises(InputError) as raised:
        seriatim.check(valuation)
    return str(raised.value)


@pytest.mark.parametrize(
    ("product", "keys", "segment"),
    [
        ("term", {"lapse_rate": [0.1, 0.85, 0.1], "post_level": POST_LEVEL}, {"bonds": LADDER}),
        ("universal_life", {"coi_table": None}, {}),
        ("variable_life", {"coi_table": None, "fund_expense": None}, {}),
        ("variable_annuity", {"fund_expense": None}, {}),
    ],
)
def test_every_key_to_write_is_listed_at_once_and_an_exploratory_run_needs_none(product, keys, segment):
    plan = dict.fromkeys(WRITTEN) | keys
    expected = [key for key, value in plan.items() if value is None]
    if product == "term":
        expected += ["lapse_timing", "post_level.guaranteed_premium_rates", "long_term_spread"]
    problems = problems_of(valuation := filing(product, plan, segment))
    assert all(f"{key} is required for a filed reserve" in problems for key in expected)
    assert problems.count("is required") == len(expected)
    seriatim.check(valuation.replace(segments={}))


@pytest.mark.parametrize(
    ("product", "plan", "rows"),
    [
        *((product, {}, None) for product in SOUND),
        ("term", {"lapse_rate": 0.3, "post_level": GUARANTEED}, None),
        ("term", {"lapse_rate": 0.85, "lapse_timing": "monthly"}, None),
        (
            "term",
            {"lapse_rate": [0.85], "expense_inflation": None},
            [{"expense_inflation": 0.02, "lapse_rate": 0.1}],
        ),
        ("term", {"mortality_margin": {"table": "vm20_industry"}}, None),
        ("variable_annuity", {"lapse_rate": [0.02, 0.5]}, None),
    ],
)
def test_written_zeros_columns_and_ordinary_rates_are_accepted(product, plan, rows):
    assert "sound" in str(seriatim.check(filing(product, plan, rows=rows)))


GLWB = {"glwb": {"start_age": 70, "withdrawal_rates": "rates"}, "term_years": 999}
GIVEN = {"net_premium_reserve": 5}
BOTH_EXCLUSIONS = {"stochastic_exclusion": "documented", "deterministic_exclusion": True}


@pytest.mark.parametrize(
    ("product", "changes", "message"),
    [
        ("term", {"plan": {"post_level": GUARANTEED | {"keep_profit": True}}}, "keep_profit must be false"),
        (
            "term",
            {"plan": {"post_level": GUARANTEED}, "rows": [{"post_level_keep_profit": True}]},
            "keep_profit",
        ),
        ("term", {"rows": [{"lapse_rate": 0.1}, {"lapse_rate": 0.5}]}, "lapse_timing is required"),
        ("term", {"plan": {"expense_inflation": -0.01}}, "cannot be negative"),
        (
            "term",
            {"plan": {"mortality_margin": {"table": "rates"}}, "age_tables": {"rates": {0: -0.05}}},
            "must raise mortality",
        ),
        ("term", {"segment": {"spread": 0.01, "borrowing_spread": 0}}, "write at least 0.01"),
        ("variable_annuity", {"segment": {"borrowing_spread": -0.01}}, "write at least 0"),
        ("variable_annuity", {"projection_years": 2}, "remove projection_years"),
        ("variable_annuity", {"plan": GLWB}, "improvement is required"),
        ("variable_annuity", {"plan": GLWB, "rows": [{"issue_date": date(2024, 1, 1)}]}, "glwb.base is req"),
        ("variable_annuity", {"plan": GLWB, "rows": [{"issue_age": 70}]}, "glwb.locked_rate is required"),
        (
            "variable_annuity",
            {"plan": {"ratchet": {"to_age": 80}}, "rows": [{"issue_date": date(2024, 1, 1)}]},
            "ratchet.base is required",
        ),
        ("term", {"plan": {"npr": None}, "segment": GIVEN | {"reserving_category": "other"}}, "must be term"),
        ("term", {"plan": {"npr": None}, "segment": GIVEN | {"reserving_category": "ulsg"}}, "must be term"),
        ("term", {"plan": {"npr": None, "term_years": 999}, "segment": GIVEN}, "must be other"),
        (
            "term",
            {"plan": {"npr": None, "premium": 1, "premium_mode": "monthly"}, "segment": GIVEN},
            "due_and_deferred_premium is required",
        ),
        (
            "term",
            {"segment": AGGREGATE | {"standard": "vm21", "reserving_category": None}},
            "aggregate reserve does not apply to term",
        ),
        ("universal_life", {"segment": {"reserving_category": "other"}}, "must be ulsg"),
        ("universal_life", {"segment": BOTH_EXCLUSIONS}, "not open to a secondary guarantee"),
        ("universal_life", {"policy_reserves": True}, "add the in-force column net_premium_reserve"),
        ("universal_life", {"rows": [{"net_premium_reserve": 50}]}, "add up to 50.00"),
        (
            "universal_life",
            {"segment": {"net_premium_reserve": None}, "rows": [GIVEN, {"net_premium_reserve": None}]},
            "is blank, but the minimum reserve",
        ),
        (
            "universal_life",
            {"segment": {"net_premium_reserve": None}, "rows": [{"net_premium_reserve": -1}]},
            "must be from 0",
        ),
        ("variable_life", {"segment": {"reserving_category": "term"}}, "must be other"),
    ],
)
def test_what_the_manual_does_not_accept_is_refused_before_projecting(product, changes, message):
    assert message in problems_of(filing(product, **changes))


def test_no_other_business_is_netted_with_a_secondary_guarantee():
    valuation = filing("universal_life", rows=[{"plan": "plan"}, {"plan": "plain"}])
    plain = {key: value for key, value in valuation.plans["plan"].items() if key != "shadow"}
    problems = problems_of(valuation.replace(plans=valuation.plans | {"plain": plain}))
    assert "plans.plain has no secondary guarantee" in problems


def test_a_secondary_guarantee_is_allocated_by_each_policys_net_premium_reserve():
    # No one dies, lapses or earns interest, so 4 policies cost 12 a year for 59 months, and one is owed 1.
    rows = [
        {"net_premium_reserve": 10.0, "account_value": 0.0, "policy_count": 1},
        {"net_premium_reserve": 10.0, "account_value": 1.0, "policy_count": 1},
        {"net_premium_reserve": 30.0, "account_value": 0.0, "policy_count": 2},
    ]
    segment, plan = {"net_premium_reserve": None}, {"maintenance_expense": 12}
    run = seriatim.value(filing("universal_life", plan, segment, rows, policy_reserves=True))
    assert (run.filed.net_premium_reserve, run.filed.minimum_reserve) == pytest.approx((80, 4 * 59 + 1))
    assert run.policy_reserves["reserve"].to_list() == pytest.approx([237 / 8, 237 / 8, 237 * 6 / 8])
    with_total = filing("universal_life", plan, {"net_premium_reserve": 80}, rows, policy_reserves=True)
    assert seriatim.value(with_total).policy_reserves.equals(run.policy_reserves)


def excluded(segment, rows):
    segment = {"reserving_category": "other"} | BOTH_EXCLUSIONS | segment
    rows = [{"issue_date": date(2026, 12, 1), "cash": 100} | row for row in rows]
    return owing(by_month(1, {}), {"ust_1y": 0}, segment, rows)


@pytest.mark.parametrize(
    ("segment", "rows", "message"),
    [
        ({"net_premium_reserve": 43}, [{}], "net_premium_reserve is 43.00, .* cash value of 100.00"),
        (
            {"net_premium_reserve": 50, "gross_net_premium_reserve": 60},
            [{"quota_share": 0.5}],
            "gross_net_premium_reserve is 60.00, .* cash value of 100.00",
        ),
        ({}, [{"net_premium_reserve": 500}, {"net_premium_reserve": 99}], "policy P2: .* 99.00, .* 100.00"),
    ],
)
def test_a_given_net_premium_reserve_below_the_cash_value_is_refused(segment, rows, message):
    with pytest.raises(InputError, match=message):
        seriatim.value(excluded(segment, rows))


def test_a_given_reserve_is_for_one_policy_before_reinsurance():
    run = seriatim.value(excluded({}, [{"net_premium_reserve": 100, "policy_count": 3, "quota_share": 0.25}]))
    assert (run.filed.minimum_reserve, run.gross.minimum_reserve) == pytest.approx((225, 300))


def owing_100(**segment):
    """A claim of 100 falls due in eleven months, and the 1-year yield is 0."""
    return owing(by_month(1, {11: 100}), {"ust_1y": 0}, {"standard": "vm21"} | AGGREGATE | segment)


@pytest.mark.parametrize("assets", [0, 97, 103])
def test_assets_outside_the_collar_give_no_summary_and_keep_the_checkpoints(assets, tmp_path):
    with pytest.raises(InputError, match="within the collar"):
        seriatim.value(owing_100(starting_assets=assets), tmp_path)
    assert not (tmp_path / "summary.json").exists()
    run = seriatim.value(owing_100(starting_assets=101), tmp_path, overwrite=True)
    assert (run.filed.aggregate_reserve, run.chunks["computed"]) == (pytest.approx(100), 0)


def test_assets_that_drive_the_reserve_to_zero_are_refused():
    segment = {
        "reserving_category": "other",
        "net_premium_reserve": 0,
        "spread": 0.05,
        "starting_assets": 1e6,
    }
    claims = by_month(1, {11: 100})
    twelve = scenario_frame(12, claims=claims, ust_1y=0).with_columns(scenario=pl.lit(12, pl.Int64))
    with pytest.raises(InputError, match="stochastic reserve of 0"):
        seriatim.value(owing(claims, {"ust_1y": 0}, segment, deterministic_scenarios=twelve))


@pytest.mark.parametrize(
    ("assets", "message"),
    [({"starting_assets": 500}, "within the collar"), ({"spread": 0.02}, "cannot borrow for less")],
)
def test_other_assets_are_held_to_the_same_rules(assets, message):
    run = seriatim.value(owing_100(borrowing_spread=0.01))
    with pytest.raises(InputError, match=message):
        run.with_assets(**assets)


def test_a_vm22_run_on_the_generator_is_called_illustrative():
    curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.03, 0.04]})
    scenarios = {"generator": "academy", "count": 2, "years": 5, "seed": 1, "curve": curve}
    run = seriatim.value(one_plan("fixed_annuity", plan=CREDITED, scenarios=scenarios))
    assert run.summary()["illustrative"] and "ILLUSTRATIVE" in repr(run)


def test_indexed_life_must_give_its_option_budget_and_the_segment_under_way():
    index = {"series": "us", "method": "monthly_average"}
    problems = problems_of(filing("indexed_universal_life", {"index": index}))
    assert all(f"index.{key} is required" in problems for key in ("option_budget", "growth", "sum_so_far"))
    index |= {"option_budget": 0.04, "growth": 1, "sum_so_far": 0}
    seriatim.check(filing("indexed_universal_life", {"index": index}))
