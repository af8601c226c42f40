"""VM-20's deterministic reserve, exclusion ratio and minimum reserve, against sums done by hand."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import OWING, by_month, claim, issued, owing, term
from seriatim import InputError
from seriatim_kernels.esg.paths import sixteen_shocks
from support import flat_table, one_plan, scenario_frame

YIELDS = np.linspace(0.01, 0.04, 16)[:, None]
CURVE = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.03, 0.04]})


def sixteen(claims, ust_1y=0.0, years=1):
    """Each scenario's claims fall due at once, unless they are given by month."""
    claims = [each if isinstance(each, dict) else {0: each} for each in np.broadcast_to(claims, 16)]
    return scenario_frame(12 * years, claims=by_month(years, *claims), ust_1y=ust_1y)


def filed(stochastic, deterministic, **segment):
    claims = by_month(1, {0: stochastic})
    valuation = owing(claims, {"ust_1y": 0}, segment, deterministic_scenarios=sixteen(deterministic))
    return seriatim.value(valuation)


@pytest.mark.parametrize("premium", [30, 300])
def test_the_deterministic_reserve_is_scenario_12s_present_value_less_the_pimr(premium):
    scenarios = sixteen({0: -premium, 24: 100}, YIELDS, years=3)
    segment = {"spread": 0.01, "pimr": 7}
    run = seriatim.value(owing(by_month(3, {}), {"ust_1y": 0}, segment, deterministic_scenarios=scenarios))
    benefits = 100 / (1 + (YIELDS[:, 0] + 0.01) / 2) ** 4
    figures = run.filed.segments["block"]
    assert run.filed.deterministic_reserve == pytest.approx(benefits[11] - premium - 7, rel=1e-12)
    assert run.filed.adjusted_reserves["reserve"].to_numpy() == pytest.approx(benefits - premium - 7)
    assert figures.present_value_of_benefits == pytest.approx(benefits[8])
    assert figures.exclusion_ratio == pytest.approx(benefits[0] / benefits[8] - 1)
    assert run.filed.minimum_reserve is None


def test_it_is_discounted_at_the_cost_of_borrowing_while_assets_are_negative():
    scenarios = sixteen({0: 100, 12: -50}, 0.02, years=2).filter(scenario=12)
    valuation = owing(
        by_month(2, {}), {"ust_1y": 0}, {"borrowing_spread": 0.06}, deterministic_scenarios=scenarios
    )
    figures = seriatim.value(valuation).filed.segments["block"]
    assert figures.deterministic_reserve == pytest.approx(100 - 50 / 1.04**2)
    assert figures.exclusion_ratio is None


def test_bonds_keep_their_yield_in_the_deterministic_reserve():
    falling = np.where(np.arange(25) == 0, 0.06, 0.0)
    scenarios = sixteen({12: 100}, falling, years=2)
    bonds = {"ladder": [{"years": 1, "share": 1}], "default_cost": 0, "investment_expense": 0}
    run = seriatim.value(
        owing(by_month(2, {}), {"ust_1y": 0}, {"bonds": bonds}, deterministic_scenarios=scenarios)
    )
    expected = 100 / (1 + 12 * (1.03 ** (1 / 6) - 1))
    assert run.filed.deterministic_reserve == pytest.approx(expected)
    assert run.filed.segments["block"].present_value_of_benefits == pytest.approx(expected)


@pytest.mark.parametrize("years", [None, 2])
def test_it_takes_in_the_separate_account(years):
    # No fee, death or interest: the account of 1,000 is paid out in the end, and 12 a year is spent.
    plan = {"coi_multiplier": 1, "maintenance_expense": 12, "term_years": 5}
    scenarios = scenario_frame(120, ust_1y=np.zeros((16, 1)), us=0.01)
    valuation = one_plan(
        "variable_life",
        [{"issue_date": date(2026, 1, 1)}],
        plan,
        deterministic_scenarios=scenarios,
        projection_years=years,
    )
    assert seriatim.value(valuation).filed.deterministic_reserve == pytest.approx(1000 + 12 * (years or 4))


@pytest.mark.parametrize(
    ("others", "worst", "ratio", "reserve"),
    [(10, 105.9, 0.059, 80), (10, 106, 0.06, 500), (10, 90, -0.1, 80)],
)
def test_only_a_signed_ratio_under_six_percent_excludes(others, worst, ratio, reserve):
    deterministic = [worst, *[others] * 7, 100, others, others, 80, *[others] * 4]
    keys = {"reserving_category": "other", "net_premium_reserve": 0, "stochastic_exclusion": "ratio_test"}
    run = filed(500, deterministic, **keys)
    assert run.filed.segments["block"].exclusion_ratio == pytest.approx(ratio)
    assert run.filed.minimum_reserve == pytest.approx(reserve)
    assert ("is not excluded" in repr(run)) == (reserve == 500)


@pytest.mark.parametrize(
    ("stochastic", "deterministic", "keys", "reserve"),
    [
        (50, 60, {}, 100),
        (150, 120, {}, 150),
        (150, 170, {}, 170),
        (95, 60, {"due_and_deferred_premium": 8}, 103),
        (150, 120, {"unmodelled_risks": 5, "pimr": 20}, 135),
        (150, 120, {"stochastic_exclusion": "documented"}, 120),
        (150, 120, {"stochastic_exclusion": "documented", "deterministic_exclusion": True}, 100),
    ],
)
def test_the_minimum_reserve(stochastic, deterministic, keys, reserve):
    run = filed(stochastic, deterministic, reserving_category="other", net_premium_reserve=100, **keys)
    assert run.summary()["minimum_reserve"] == pytest.approx(reserve)
    assert run.summary()["categories"]["other"]["minimum_reserve"] == pytest.approx(reserve)
    assert not run.summary()["illustrative"]


@pytest.mark.parametrize(("second", "expected"), [("ulsg", [120, 130]), ("other", [150, 130])])
def test_a_margin_offsets_an_excess_only_within_its_category(second, expected):
    segments = {
        "a": {"reserving_category": "ulsg", "net_premium_reserve": 100},
        "b": {"reserving_category": second, "net_premium_reserve": 130},
    }
    rows = [{"segment": "a", "share": 1.5}, {"segment": "b", "share": 1.0}]
    valuation = owing(
        by_month(1, {0: 100}),
        {"ust_1y": 0},
        rows=rows,
        segments=segments,
        deterministic_scenarios=sixteen(10),
    )
    figures = seriatim.value(valuation).filed
    assert [each.minimum_reserve for each in figures.segments.values()] == pytest.approx(expected)


def test_the_collar_admits_assets_up_to_the_net_premium_reserve():
    keys = {"reserving_category": "other", "net_premium_reserve": 200}
    assert filed(100, 50, starting_assets=200, **keys).filed.minimum_reserve == 200
    with pytest.raises(InputError, match="within the collar"):
        filed(100, 50, starting_assets=201, **keys)


def test_generated_paths_follow_the_manuals_patterns_and_are_called_illustrative():
    long_rate, _, equity = sixteen_shocks(360)
    percentile = long_rate.cumsum(axis=0) / np.sqrt(np.arange(1, 361))[:, None]
    assert percentile[:, [0, 1, 2, 3]] == pytest.approx(np.tile([1.282, 1.282, -1.282, -1.282], (360, 1)))
    assert percentile[[59, 119], 4] == pytest.approx([1.282, 0])
    assert percentile[239, 11] == pytest.approx(-1)
    assert percentile[[119, 239, 359], 12] == pytest.approx([0, 1.282, 1.282])
    assert not long_rate[:, 8:11].any() and not equity[:, 8:10].any()

    generated = {"generator": "academy", "years": 20, "curve": CURVE}
    run = seriatim.value(term([issued(5)], {"premium": 0}, deterministic_scenarios=generated))
    reserves = run.filed.segments["term"].adjusted_reserves
    assert reserves["3"] > reserves["12"] > reserves["9"] > reserves["1"] == reserves["2"]
    assert run.summary()["illustrative"] and "ILLUSTRATIVE: the deterministic scenarios" in repr(run)


@pytest.mark.parametrize(
    ("segment", "scenarios", "message"),
    [
        ({"reserving_category": "ulsg"}, sixteen(1), "needs a net premium reserve for its block policies"),
        ({"reserving_category": "ulsg", "net_premium_reserve": 1}, None, "needs the deterministic reserve"),
        ({"net_premium_reserve": 1}, None, "used only with reserving_category"),
        ({"standard": "vm21", "reserving_category": "term"}, None, "is for vm20"),
        ({"additional_standard_projection_amount": 0}, None, "is for vm21"),
        ({"reserving_category": "term", "deterministic_exclusion": True}, None, "not open to term"),
        ({"standard": "vm21"}, sixteen(1), "only vm20 segments and VM-22's tests use them"),
        ({}, sixteen(1).filter(pl.col("scenario") < 16), "has 15 numbered from 1 to 15"),
        ({}, sixteen(1).drop("ust_1y"), "deterministic_scenarios: .* no series ust_1y"),
        ({"stochastic_exclusion": "ratio_test"}, sixteen(1).filter(scenario=12), "needs all 16"),
        ({}, {"generator": "academy", "years": 1, "curve": CURVE, "seed": 1}, "remove seed"),
    ],
)
def test_a_figure_that_would_be_partial_is_refused(segment, scenarios, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(owing(by_month(1, {}), {"ust_1y": 0}, segment, deterministic_scenarios=scenarios))


def test_a_total_cannot_leave_out_a_segment_or_count_a_reserve_twice():
    settings = {"mortality_tables": {"table": flat_table(0), "cso": flat_table(0)}}
    segments = {"a": {"reserving_category": "term", "net_premium_reserve": 5}}
    with pytest.raises(InputError) as raised:
        seriatim.check(term([{"segment": "a"}, {"segment": "b"}], segments=segments, **settings))
    assert "segments.b.reserving_category is required" in str(raised.value)
    assert "segments.a.net_premium_reserve is given, but its plans have npr" in str(raised.value)


def test_a_minimum_reserve_needs_the_whole_projection_and_the_right_category():
    segments = {"term": {"reserving_category": "other"}}
    with pytest.raises(InputError) as raised:
        seriatim.check(term([{}], segments=segments, projection_years=1, deterministic_scenarios=sixteen(1)))
    assert "remove projection_years" in str(raised.value)
    assert "reserving_category must be term" in str(raised.value)


def test_a_minimum_reserve_with_future_issues_is_called_pro_forma():
    run = filed(1, 1, reserving_category="other", net_premium_reserve=0)
    assert "PRO FORMA" in repr(run) and run.summary()["pro_forma"] is True


class Sharing(seriatim.State):
    dividends: float = seriatim.cash_flow("paid to owners", "out", role="survival benefit")
    taxes: float = seriatim.cash_flow("paid to the state", "out", role="expense")


def pay_dividends_and_taxes(policy, month, state):
    state.dividends = state.policies * 2
    state.taxes = state.policies * 5


def test_the_exclusion_ratio_counts_a_products_own_benefits_but_not_its_expenses():
    valuation = owing(by_month(1, {}), {"ust_1y": 0}, deterministic_scenarios=sixteen([112] + [100] * 15))
    product = OWING.replace(claim, with_=[claim, pay_dividends_and_taxes], state=Sharing)
    plans = {name: plan | {"product": product} for name, plan in valuation.plans.items()}
    figures = seriatim.value(valuation.replace(plans=plans)).filed.segments["block"]
    assert figures.deterministic_reserve == pytest.approx(100 + 12 * (2 + 5))
    assert figures.exclusion_ratio == pytest.approx(12 / (100 + 12 * 2))
