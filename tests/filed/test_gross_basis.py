"""The gross basis is the same block as if nothing were ceded, whatever else the run holds."""

from datetime import date

import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN
from filed.test_vm22 import with_tests
from support import one_plan

YEAR_OLD = {"issue_date": date(2025, 12, 1), "issue_age": 40, "face_amount": 1000.0}
TERM = WRITTEN | {
    "product": "term",
    "mortality_table": "table",
    "term_years": 3,
    "lapse_rate": 0,
    "premium": 0,
}


def test_a_single_scenario_reserve_is_allocated_as_if_nothing_were_ceded():
    ladder = [{"years": 1, "share": 1, "spread": 0.02, "long_term_spread": 0}]
    bonds = {"ladder": ladder, "default_cost": 0, "investment_expense": 0}
    payouts = with_tests(annuity_category="payout", single_scenario="documented", bonds=bonds)
    rows = [
        YEAR_OLD | {"policy_id": "short", "plan": "plan", "term_years": 3, "quota_share": 0.0},
        YEAR_OLD | {"policy_id": "long", "plan": "plan", "term_years": 9, "quota_share": 1.0},
        YEAR_OLD | {"policy_id": "life", "plan": "term", "quota_share": 0.5, "net_premium_reserve": 8.0},
    ]
    block = payouts.replace(
        plans=payouts.plans | {"term": TERM},
        # This amount has no gross form, which leaves VM-20's gross figures unknown, but not VM-22's.
        segments=payouts.segments | {"term": {"reserving_category": "term", "due_and_deferred_premium": 0}},
        inforce=pl.DataFrame(rows),
        statutory=False,
        policy_reserves=True,
    )
    ceded = seriatim.value(block)
    whole = seriatim.value(block.replace(inforce=block.inforce.with_columns(quota_share=0.0)))
    assert ceded.gross.minimum_reserve is None
    assert ceded.gross.segments["payout_annuity"].excluded == ["stochastic"]
    expected = whole.policy_reserves["reserve"].to_list()[:2]
    assert ceded.policy_reserves["gross_reserve"].to_list()[:2] == pytest.approx(expected, rel=1e-12)


def test_a_policy_in_its_last_days_has_its_gross_reserve_though_no_month_is_projected():
    last_days = {"issue_date": date(2024, 1, 20), "quota_share": 0.4, "net_premium_reserve": 10.0}
    payouts = with_tests()
    settings = {key: getattr(payouts, key) for key in ("scenarios", "deterministic_scenarios")}
    segments = {"term": {"reserving_category": "term"}}
    run = seriatim.value(one_plan("term", [last_days], TERM, segments=segments, statutory=True, **settings))
    assert (run.statutory_reserve, run.gross.statutory_reserve) == pytest.approx((6, 10))
    assert run.policy_reserves["gross_reserve"].item() == pytest.approx(10)
