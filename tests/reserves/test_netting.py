"""Netting across segments, against one merged segment and against sums done by hand."""

import numpy as np
import pytest

import seriatim
from filed.blocks import by_month, owing
from reserves.test_naic_tables import TABLES
from seriatim import InputError
from support import ON

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

CLAIMS = np.random.default_rng(3).normal(2, 30, (10, 49))
YIELDS = {"ust_1y": np.linspace(0.01, 0.06, 10)[:, None]}
ROWS = [{"segment": "a", "share": 1.0, "cash": 20.0}, {"segment": "b", "share": -0.4, "cash": 5.0}]
ROWS = [row | {"issue_date": ON} for row in ROWS]  # A policy that is not yet issued has no cash value.


def netted(a, b=None, claims=CLAIMS, yields=YIELDS, rows=ROWS, **settings):
    segments = {name: {"netting_group": "life"} | keys for name, keys in {"a": a, "b": b or a}.items()}
    return owing(claims, yields, rows=rows, segments=segments, **settings)


@pytest.mark.parametrize("keys", [{"standard": "vm20", "spread": 0.02}, {"standard": "vm22"}])
def test_segments_with_the_same_assets_net_to_the_reserve_of_one_segment(keys):
    run = seriatim.value(netted(keys | {"pimr": 3}, policy_reserves=True))
    rows = [row | {"segment": "block"} for row in ROWS]
    merged = seriatim.value(owing(CLAIMS, YIELDS, keys | {"pimr": 6}, rows))
    a, b = run.segments.values()
    assert a.scenario_reserves + b.scenario_reserves == pytest.approx(
        merged.segments["block"].scenario_reserves
    )
    assert [run.cte(), run.cte(0.9)] == pytest.approx([merged.cte(), merged.cte(0.9)])
    assert run.stochastic_reserve < 0.8 * (a.stand_alone_reserve + b.stand_alone_reserve)
    assert (a.assets, b.assets) == pytest.approx((a.stochastic_reserve, b.stochastic_reserve))
    assert run.policy_reserves["reserve"].to_list() == pytest.approx([a.assets, b.assets])


def test_deficiencies_are_added_by_date_and_the_excess_is_shared_over_each_floor(tmp_path):
    """Alone, a owes 100 after a year and b owes 40 after two. Together they owe 60 after a year."""
    valuation = netted({"standard": "vm22"}, claims=by_month(2, {0: 100, 12: -200}), yields={"ust_1y": 0})
    seriatim.value(valuation, tmp_path / "run")
    a, b = (run := seriatim.open_run(tmp_path / "run")).segments.values()
    assert (a.stand_alone_reserve, b.stand_alone_reserve) == pytest.approx((100, 40))
    assert [a.stochastic_reserve, b.stochastic_reserve] == pytest.approx(
        [20 + 35 * 80 / 115, 5 + 35 * 35 / 115]
    )
    assert "Segment b is netted in life. Its own CTE70 is 40.00." in repr(run)
    assert seriatim.verify(tmp_path / "run").largest_gap == 0
    worst = seriatim.tail_scenarios(run)
    assert (worst["reserve"].sum(), worst["worst_year"].to_list()) == (pytest.approx(60), [1, 1])


def test_a_shock_beneath_the_floor_is_measured_on_the_netted_reserve():
    """Together they owe 0.6 * 10 after a year, which is below their cash value. Alone, a owes 10."""
    rows = [row | {"cash": 20.0} for row in ROWS]
    run = seriatim.value(netted({"standard": "vm22"}, None, by_month(1, {0: 10}), {"ust_1y": 0}, rows))
    found = seriatim.sensitivities(run, {"up": seriatim.Shock("share", times=2)}).by_segment
    assert (found["change"].sum(), found["unfloored_change"].sum()) == pytest.approx((0, 6))


def test_a_segment_that_ends_sooner_keeps_the_present_value_of_its_surplus():
    rows = [{"segment": "a", "share": 1.0, "term_years": 3}, {"segment": "b", "share": -2.0, "term_years": 1}]
    claims = by_month(3, {0: 10, 24: 100})
    valuation = netted({"starting_assets": 0}, claims=claims, yields={"ust_1y": 0.04}, rows=rows)
    owed = (10 * 1.02**6 + 100 * 1.02**2) / 1.042**3, (10 * 1.02**2) / 1.042
    expected = owed[0] - 2 * owed[1]
    assert seriatim.value(valuation).stochastic_reserve == pytest.approx(expected)


def test_the_gross_reserve_is_netted_with_the_segments_that_cede_nothing():
    rows = [ROWS[0] | {"quota_share": 0.5}, ROWS[1] | {"quota_share": 0.0}]
    keys = {"standard": "vm22", "annuity_category": "accumulation"}
    run, whole = (seriatim.value(netted(keys, rows=each, statutory=True)) for each in (rows, ROWS))
    assert run.gross.statutory_reserve == pytest.approx(whole.statutory_reserve)
    assert run.policy_reserves["gross_reserve"].sum() == pytest.approx(whole.statutory_reserve)
    assert whole.statutory_reserve < 0.9 * sum(each.stand_alone_reserve for each in whole.segments.values())


def test_a_group_holds_the_higher_of_its_two_strategies():
    def on(rating):
        ladder = [{"years": 1, "share": 0.5, "pbr_rating": each} for each in rating]
        keys = {"standard": "vm20", "bonds": {"ladder": ladder, "investment_expense": 0}}
        return seriatim.value(
            netted(
                {},
                keys,
                abs(CLAIMS),
                rows=[ROWS[1] | {"segment": "a"}, ROWS[0] | {"segment": "b"}],
                naic_tables=TABLES,
            )
        )

    risky, blend = on([12, 12]), on([3, 6])
    assert [each.strategy for each in risky.segments.values()] == [None, "guardrail"]
    assert risky.stochastic_reserve == pytest.approx(blend.stochastic_reserve, rel=1e-5)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"standard": "vm21"}, None, "is for vm20 or vm22"),
        ({"standard": "vm20"}, {"standard": "vm22"}, "whose standard is different"),
        ({"reserving_category": "term"}, {"reserving_category": "other"}, "whose reserving_category is"),
        ({"reserving_category": "term", "stochastic_exclusion": "documented"}, None, "cannot stand beside"),
        ({}, {"netting_group": "lfe"}, "no other segment"),
    ],
)
def test_netting_that_the_manual_bars_is_refused(a, b, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(netted(a, b))
