"""CRVM, and the deterministic exclusion test and the credit for yearly renewable term on top of it."""

import math
from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN, issued, term, unprojected
from seriatim.standards.deterministic_exclusion import premium_test_sums, premium_test_totals
from seriatim.standards.net_premiums import net_premium_reserves, net_premium_schedule
from seriatim_kernels.reserves.net_premium import commissioners_basis
from support import flat_table, scenario_frame

Q, V = 0.01, 1 / 1.04
AT_ONCE = 0.04 / math.log(1.04)
YRT = {"retention": 400, "mortality_table": "table", "premium_multiplier": 0.5}


def per_thousand(q, interest, paying=999, cover=None, gross=1.0):
    """The basis, and the factor that takes its amounts to those of claims paid at the year's end."""
    q, years = np.append(q, 0)[:, None], np.arange(len(q) + 1)[:, None]
    cover = cover or len(q) - 1
    premiums = gross * (years < min(paying, cover))
    basis = commissioners_basis(q, np.array([cover]), premiums, np.array([interest]), True)
    return basis, 1000 * math.log1p(interest) / interest


def ultimate(table, age):
    return seriatim.load_mortality_table(table).rates[age:, -1]


def test_the_published_reserves_on_the_1980_cso():
    # SOA, Mechanics of Dividends (2022), Table 1: a male nonsmoker of 35, at 4.5%.
    basis, curtate = per_thousand(ultimate("soa:58", 35), 0.045)
    assert curtate * basis.net_premium[1, 0] == pytest.approx(10.8959, abs=5e-5)
    expected = [0, 9.63, 99.51, 246.51, 425.83]
    assert curtate * basis.terminal_reserve[[1, 2, 10, 20, 30], 0] == pytest.approx(expected, abs=5e-3)


def test_the_published_preliminary_term_reserve_of_an_endowment():
    # SOA sample question 7.13 for exam FAM-L, on the Standard Ultimate Life Table. Its answer is rounded, and
    # a cap that does not bind leaves CRVM equal to it.
    ages = np.arange(40, 130)
    q = 1 - np.exp(-0.00022 - 2.7e-6 * 1.124**ages * 0.124 / math.log(1.124))
    uncapped = np.append(q[:30], 1)  # Certain death after the term raises the cap, and nothing else.
    basis, _ = per_thousand(uncapped, 0.05, cover=30)
    assert 1000 * basis.terminal_reserve[10, 0] == pytest.approx(180, abs=0.5)
    assert (
        per_thousand(np.append(q, 1), 0.05, cover=30)[0].terminal_reserve[10, 0]
        > basis.terminal_reserve[10, 0]
    )


def test_nineteen_pay_life_caps_the_allowance():
    basis, curtate = per_thousand(ultimate("soa:3291", 45), 0.035, paying=10)
    found = [basis.net_premium[1, 0], *basis.terminal_reserve[[1, 5], 0]]
    assert curtate * np.array(found) == pytest.approx([35.4946, 14.9839, 164.4569], abs=5e-5)


def insurance(years, q=Q):
    """The value of an endowment of 1,000 when mortality is level."""
    return 1000 * (q * V * AT_ONCE * annuity(years, q) + (V * (1 - q)) ** years)


def annuity(years, q=Q):
    return sum((V * (1 - q)) ** year for year in range(years))


def modified_premium(q=Q):
    """That of the 20-year endowment from 45, whose allowance is capped by whole life to 120."""
    for_life = 1000 * V * AT_ONCE * (q * annuity(74, q) + (V * (1 - q)) ** 74)
    return (insurance(20, q) + for_life / annuity(19, q) - 1000 * q * V * AT_ONCE) / annuity(20, q)


def reserve(t, premium=None, q=Q):
    return insurance(20 - t, q) - (premium or modified_premium(q)) * annuity(20 - t, q)


def endowment(rows, plan=None, **settings):
    keys = {
        "product": "whole_life",
        "premium": 50,
        "cash_value": 0,
        "npr": {"mortality_table": "cso", "interest": 0.04},
    }
    tables = {"table": flat_table(0.002), "cso": flat_table(Q)}
    return term(rows, keys | (plan or {}), mortality_tables=tables, **settings)


def test_reserves_with_a_deficiency_a_cash_value_a_rating_and_instalments(tmp_path):
    usual = issued(8) | {"premium": 50.0, "cash_value": 0.0, "rating": 1.0, "premium_mode": "annual"}
    usual |= {"npr_deficiency_reserve": True}
    rows = [
        {},
        {"premium": 30.0},
        {"premium": 30.0, "npr_deficiency_reserve": False},
        {"cash_value": 600.0},
        {"rating": 2.0},
        issued(1) | {"premiums_paid_to": date(9999, 1, 1)},
        issued(20),
        {"issue_date": date(2058, 10, 1), "premium_mode": "quarterly", "premium": 12.5},
    ]
    model, frame = unprojected(endowment([usual | row for row in rows]), tmp_path)
    found = net_premium_reserves(model, frame, [])
    claims = 1000 * Q * (1 - V**0.75) / math.log(1.04)
    between = (claims + (1 - Q) * V**0.75 * reserve(9)) / (1 - Q / 4)
    expected = [reserve(8), reserve(8, 30), reserve(8), 600, reserve(8, q=2 * Q), reserve(1), 1000, between]
    assert found["net_premium_reserve"].to_list() == pytest.approx(expected)
    assert found["due_and_deferred_premium"].to_list() == pytest.approx([0] * 7 + [0.75 * modified_premium()])
    year_8 = net_premium_schedule(model, frame[1]).row(7, named=True)
    assert (year_8["net_premium"], year_8["modified_net_premium"]) == pytest.approx((30, modified_premium()))
    assert year_8["deficiency_reserve"] == pytest.approx((modified_premium() - 30) * annuity(12))


def test_paid_up_additions_hold_their_single_premium(tmp_path):
    additions = {"face_amount": 500, "single_premium": 1, "cash_value": 1, "dividend_scale": 0}
    model, frame = unprojected(endowment([issued(8)], {"paid_up_additions": additions}), tmp_path)
    expected = reserve(8) + insurance(12) / 2
    assert net_premium_reserves(model, frame, [])["net_premium_reserve"][0] == pytest.approx(expected)


@pytest.mark.parametrize(("assumed", "q"), [(0.4 * Q, Q), (Q, 2 * Q)])
def test_the_exclusion_test_takes_the_heavier_mortality(tmp_path, assumed, q):
    plan = {"mortality_margin": {"table": "double"}}
    valuation = endowment([issued(8) | {"policy_count": 3}], plan, age_tables={"double": {0: 1.0}})
    valuation = valuation.replace({"mortality_tables.table": flat_table(assumed)})
    sums = premium_test_sums(premium_test_totals(*unprojected(valuation, tmp_path)), "whole_life")
    assert sums == pytest.approx((3 * 12 * modified_premium(q), 3 * 12 * 50))


def filing(rows, plan=None, **segment):
    scenarios = scenario_frame(240, ust_1y=0.0)
    return endowment(
        rows,
        WRITTEN | (plan or {}),
        scenarios=scenarios,
        deterministic_scenarios=scenarios.with_columns(scenario=pl.lit(12, pl.Int64)),
        segments={"whole_life": {"reserving_category": "other"} | segment},
    )


def test_a_filing_that_cedes_and_takes_the_exclusion_test(tmp_path):
    tested = {"stochastic_exclusion": "documented", "deterministic_exclusion": "net_premium_test"}
    credit = 600 * Q * V * AT_ONCE / 2
    passes = seriatim.value(filing([issued(8)], {"yrt": YRT}, **tested))
    assert passes.filed.segments["whole_life"].excluded == ["stochastic", "deterministic"]
    assert (passes.gross.minimum_reserve, passes.filed.minimum_reserve) == pytest.approx(
        (reserve(8), reserve(8) - credit)
    )
    assert "passes the deterministic exclusion test" in repr(passes)

    # Without interest, the deterministic reserve is the face amount less the premiums to come.
    valuation = filing([issued(8)], {"yrt": YRT, "premium": 30}, **tested)
    fails = seriatim.value(valuation, out=tmp_path / "run")
    modelled = 1000 - 30 * sum(0.998**year for year in range(12))
    assert fails.filed.segments["whole_life"].excluded == ["stochastic"]
    assert (fails.gross.minimum_reserve, fails.filed.minimum_reserve) == pytest.approx(
        (modelled, modelled - credit)
    )
    assert seriatim.open_run(tmp_path / "run").filed.segments == fails.filed.segments
    assert seriatim.verify(tmp_path / "run", recompute=True).digest == fails.digest

    guaranteed = seriatim.value(valuation.replace({"plans.plan.yrt.guaranteed": True}))
    ceded_deaths = 1 - 0.998**12  # The treaty charges half of what it pays.
    assert guaranteed.filed.minimum_reserve == pytest.approx(modelled - 600 * ceded_deaths / 2)
    assert guaranteed.filed.segments["whole_life"].yrt_credit is None


def test_a_block_that_is_rolled_forward_keeps_its_formula(tmp_path):
    later = seriatim.roll_forward(seriatim.value(filing([issued(8)])), months=12, scenario=1)
    found = net_premium_reserves(*unprojected(later, tmp_path), [])["net_premium_reserve"][0]
    assert found == pytest.approx(0.998 * reserve(9))


def test_credits_follow_the_order_of_the_treaties(tmp_path):
    plan = {"yrt": YRT, "coinsurance": {"share": 0.25}, "yrt_1": YRT | {"retention": 100}}
    rows = [issued(8) | {"cash_value": cash_value} for cash_value in (0.0, 500.0)]
    found = net_premium_reserves(*unprojected(endowment(rows, plan), tmp_path), [])["net_premium_reserve"]
    half_year = Q * V * AT_ONCE / 2
    after_first = [reserve(8) - 600 * half_year, 500 - 100 * half_year]
    assert found.to_list() == pytest.approx([0.75 * each - 200 * half_year for each in after_first])


def test_a_given_reserve_needs_a_given_credit_which_cannot_exceed_it(tmp_path):
    rows = [
        issued(8) | {"net_premium_reserve": 20.0, "yrt_reserve_credit": each} for each in (4.0, 99.0, None)
    ]
    without_npr = {"yrt": YRT, "npr": None}
    with pytest.raises(seriatim.InputError, match=r"reserve_credit: is required.*1 row"):
        seriatim.check(filing(rows, without_npr))
    model, frame = unprojected(filing(rows[:2], without_npr, net_premium_reserve=16), tmp_path)
    found = net_premium_reserves(model, frame, ["whole_life"])
    assert found.select("net_premium_reserve", "yrt_credit").rows() == [(16, 4), (0, 20)]


@pytest.mark.parametrize(
    ("plan", "segment", "message"),
    [
        (
            {
                "premium": {
                    "file": pl.DataFrame({"policy_year": ["1", "2+"], "premium": [90, 50]}),
                    "by": ["policy_year"],
                }
            },
            {},
            "with level premiums",
        ),
        (
            {"npr": None},
            {
                "net_premium_reserve": 1,
                "stochastic_exclusion": "documented",
                "deterministic_exclusion": "net_premium_test",
            },
            "needs every policy's net premiums",
        ),
    ],
)
def test_what_the_formulas_do_not_cover_is_refused(plan, segment, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(filing([issued(8)], plan, **segment))
