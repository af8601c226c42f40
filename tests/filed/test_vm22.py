"""VM-22's categories, tests, aggregate reserve and allocation."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN, by_month, owing
from reserves.test_naic_tables import table
from seriatim import InputError
from seriatim.standards.vm22 import ratio
from support import flat_table, one_plan, scenario_frame

ISSUED = {"issue_date": date(2026, 12, 1)}
Q, PAYMENT = 0.05, 100.0
CURVE = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.03, 0.04]})


def test_the_ratios_take_the_highest_reserve_less_the_unshifted_baseline():
    reserves = [{str(n): 1000 + 5 * (n - 9) + 20 * shift for n in range(1, 17)} for shift in (0, 1, -1)]
    assert ratio(reserves, 1100) == pytest.approx(0.05)
    assert ratio(reserves[:1], 1100) == pytest.approx(0.0318, abs=5e-5)
    assert ratio(reserves, 0) is None


def allocated(category, cash_values, present_values, claims, **segment):
    rows = [
        ISSUED | {"cash": float(cash), "share": value / sum(present_values)}
        for cash, value in zip(cash_values, present_values, strict=True)
    ]
    segment |= {"standard": "vm22", "annuity_category": category}
    scenarios = by_month(1, *({0: amount} for amount in claims))
    run = seriatim.value(owing(scenarios, {"ust_1y": 0}, segment, rows, policy_reserves=True))
    assert set(run.policy_reserves["part_of"]) == {"aggregate_reserve"}
    return run.policy_reserves["reserve"].to_list()


CLAIMS = [370, 380, 385, 390, 395, 400, 401, 404, 411, 415]
"""CTE70 is 410, and the nearest scenario below it has the Manual's present values, which add up to 404."""


def test_the_manuals_example_of_allocation_to_contracts_with_accounts():
    shares = allocated("accumulation", [95, 92, 90, 88], [91, 98, 104, 111], CLAIMS)
    assert shares == pytest.approx([95.0, 98.3, 104.7, 112.1], abs=0.05)


def test_the_manuals_example_of_allocation_to_payout_annuities():
    shares = allocated("payout", [0] * 4, [91, 111, 98, 104], CLAIMS)
    assert shares == pytest.approx([92.4, 112.6, 99.5, 105.5], abs=0.05)


def test_netted_segments_allocate_their_shares_of_the_groups_reserve():
    # Together the scenarios need 30, 20, 10 and 0, and their CTE is 28.33. Alone, b needs nothing in any.
    rows = [("a", 2.0), ("b", -1.0), ("a", 1.0), ("a", -1.0)]
    rows = [ISSUED | {"segment": name, "share": share} for name, share in rows]
    segment = {"standard": "vm22", "annuity_category": "accumulation", "netting_group": "both"}
    claims, segments = by_month(1, {0: 30}, {0: 20}, {0: 10}, {0: 0}), {"a": segment, "b": segment}
    run = seriatim.value(owing(claims, {"ust_1y": 0}, rows=rows, segments=segments, statutory=True))
    assert run.statutory_reserve == pytest.approx(85 / 3)
    assert run.policy_reserves["reserve"].to_list() == pytest.approx([170 / 9, 0, 85 / 9, 0])


def test_a_shortfall_takes_no_contract_below_its_cash_value():
    assert allocated("payout", [120, 0], [100, 100], [200]) == pytest.approx([120, 80])


def payouts(segment=None, rows=None, plan=None, **settings):
    keys = WRITTEN | {"lapse_rate": None, "improvement": False, "term_years": 5}
    keys |= {"payment": PAYMENT, "payment_mode": "monthly", "in_arrears": False}
    defaults = {
        "statutory": True,
        "mortality_tables": {"table": flat_table(Q)},
        "scenarios": scenario_frame(132, ust_1y=0.03),
        "segments": {"payout_annuity": segment or {}},
    }
    return one_plan("payout_annuity", rows, keys | (plan or {}), **(defaults | settings))


def with_tests(formula_reserve=9000.0, **segment):
    scenarios = {"generator": "academy", "years": 11, "curve": CURVE}
    rows = [{"formula_reserve": formula_reserve * ("stochastic_exclusion" in segment), "quota_share": 0.5}]
    return payouts(segment, rows, deterministic_scenarios=scenarios)


def annuity(yields, shift=0.0):
    """Return the present value of the 59 payments that are left, with mortality by calendar year."""
    months = np.arange(58)
    survival = (1 - Q * (1 - shift) ** (months // 12 + 0.5)) ** (1 / 12)
    return PAYMENT * (1 + np.cumprod(survival / (1 + yields[:58] / 2) ** (1 / 6)).sum())


@pytest.fixture(scope="module")
def excluded(tmp_path_factory):
    valuation = with_tests(stochastic_exclusion="ratio_test", materiality=0.06)
    return seriatim.value(valuation, tmp_path_factory.mktemp("vm22") / "run")


def test_the_exclusion_ratio_is_over_16_scenarios_and_three_levels_of_mortality(excluded):
    yields, figures = (
        excluded.record.deterministic_scenarios.series["ust_1y"].T,
        excluded.gross.segments["payout_annuity"],
    )
    expected = {shift: [annuity(path, shift) for path in yields] for shift in (0, 0.01, -0.01)}
    assert list(figures.adjusted_reserves.values()) == pytest.approx(expected[0])
    assert list(figures.shifted_reserves["more_improvement"].values()) == pytest.approx(expected[0.01])
    assert list(figures.shifted_reserves["less_improvement"].values()) == pytest.approx(expected[-0.01])
    assert figures.present_value_of_benefits == pytest.approx(expected[0][8], rel=1e-4)
    assert figures.exclusion_ratio == pytest.approx(max(expected[0.01]) / expected[0][8] - 1, rel=1e-4)


def test_a_segment_that_passes_holds_its_formula_reserves(excluded):
    assert (excluded.statutory_reserve, excluded.gross.statutory_reserve) == (4500, 9000)
    assert excluded.filed.segments["payout_annuity"].governing == "formula"
    assert excluded.policy_reserves.select("part_of", "reserve", "gross_reserve").row(0) == (
        "formula_reserve",
        4500,
        9000,
    )
    assert "which passes the test of under 6%" in repr(excluded)
    assert seriatim.verify(str(excluded.record.folder)).largest_gap == 0


def test_each_test_that_is_failed_gives_way_to_the_next(excluded):
    first = excluded.filed.segments["payout_annuity"]
    unshifted = max(first.adjusted_reserves.values()) / first.adjusted_reserves["9"] - 1
    both = {"stochastic_exclusion": "ratio_test", "single_scenario": "ratio_test"}
    run = seriatim.value(with_tests(**both, materiality=(unshifted + first.exclusion_ratio) / 2))
    twelfth = annuity(run.record.deterministic_scenarios.series["ust_1y"][:, 11])
    assert run.filed.segments["payout_annuity"].governing == "deterministic"
    assert run.statutory_reserve == pytest.approx(twelfth / 2)
    assert run.policy_reserves["gross_reserve"].item() == pytest.approx(twelfth)

    run = seriatim.value(with_tests(**both, materiality=unshifted / 2))
    assert run.filed.segments["payout_annuity"].governing == "stochastic"
    assert run.statutory_reserve == pytest.approx(annuity(np.full(120, 0.03)) / 2)


def test_the_deterministic_reserve_and_its_allocation_follow_the_guardrail():
    bonds = {"ladder": [{"years": 1, "share": 1, "pbr_rating": 12}], "investment_expense": 0}
    # The company would earn 3% over Treasuries. The guardrail earns nothing over them, nearly as cash does.
    spreads = table(lambda rating, life: 400 * (rating > 6))
    tables = {"default_costs": table(lambda rating, life: 100 * (rating > 6), 10), "current_spreads": spreads}
    valuation = with_tests(single_scenario="documented", bonds=bonds)
    rows = pl.concat([valuation.inforce] * 2).with_columns(policy_id=pl.Series(["A", "B"]))
    rows = rows.with_columns(certain_years=pl.Series([5, 0]))
    run = seriatim.value(valuation.replace(inforce=rows, naic_tables=tables | {"long_term_spreads": spreads}))
    yields = run.record.deterministic_scenarios.series["ust_1y"][:, 11]
    certain = PAYMENT * (1 + np.cumprod((1 + yields[:58] / 2) ** (-1 / 6)).sum())
    assert run.filed.segments["payout_annuity"].deterministic_strategy == "guardrail"
    assert run.policy_reserves["gross_reserve"].to_list() == pytest.approx(
        [certain, annuity(yields)], rel=5e-3
    )


def test_a_shortfall_spares_the_payments_that_are_certain():
    rows = [{"certain_years": 5}, {"certain_years": 0}]
    run = seriatim.value(payouts({"pimr": 500}, rows))
    certain = PAYMENT * np.sum(1.015 ** (-np.arange(59) / 6))
    assert run.policy_reserves["reserve"].to_list() == pytest.approx(
        [certain, annuity(np.full(120, 0.03)) - 500]
    )
    assert run.record.segments["payout_annuity"].annuity_category == "payout"


@pytest.mark.parametrize(
    ("valuation", "problem"),
    [
        (payouts({"annuity_category": "accumulation"}), "annuity_category must be payout for payout_annuity"),
        (payouts({"single_scenario": "documented"}), "single_scenario needs the NAIC's 16 scenarios"),
        (payouts(plan={"improvement": None}), "improvement is required for a filed reserve"),
        (payouts(projection_years=5), "statutory asks for a filed reserve"),
        (with_tests(stochastic_exclusion="ratio_test"), "materiality is required"),
        (
            with_tests(np.nan, stochastic_exclusion="ratio_test").replace(inforce=payouts().inforce),
            "if it passes",
        ),
        (
            with_tests(single_scenario="documented", annuity_category="combined"),
            'needs annuity_category = "payout"',
        ),
        (
            owing(by_month(1, {}), {"ust_1y": 0}, {"standard": "vm22"}, statutory=True),
            "annuity_category is required",
        ),
        (
            one_plan("variable_annuity", segments={"variable_annuity": {"standard": "vm22"}}, statutory=True),
            "does not apply to variable_annuity",
        ),
        (
            one_plan(
                "indexed_annuity",
                plan={"account_value": 1, "index": {"series": "us", "hedge_margin": 0.01}},
                statutory=True,
            ),
            "index.hedge_margin must be at least 0.015",
        ),
    ],
)
def test_what_vm22_does_not_allow_is_refused(valuation, problem):
    with pytest.raises(InputError, match=problem):
        seriatim.check(valuation)
