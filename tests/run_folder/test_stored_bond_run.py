"""A run that was stored before bonds were sold at the end keeps its figures, and says how they would move.

Commit b75e43c wrote stored_bond_run, and later code cannot write it again, so never regenerate it.

Policy 001 is a fixed annuity of 100,000 that earns 4% and matures in two years, with no decrements. It is
backed by 10-year bonds. Yields are 4% for a year, and then 2%, 4% or 7% in scenarios 1 to 3. Policy 002 is
term, with mortality of 1%, on a user's product that declares its own `rating` of 2.
"""

import re
import shutil
from pathlib import Path

import polars as pl
import pytest

import seriatim
from seriatim.errors import RunError

STORED = Path(__file__).with_name("stored_bond_run")
RECORDED_ANNUITY, RECORDED_TERM = 102_638.02, 3_831.16


def reserve_when_bonds_are_sold():
    """Return the assets that pay the annuity in scenario 3, which is the whole of the tail."""
    before, after = 1.02 ** (1 / 6) - 1, 1.035 ** (1 / 6) - 1
    bonds = [(1.0, before, 120)]  # par, monthly coupon and month of maturity
    for month in range(1, 25):
        income = sum(par * coupon for par, coupon, _ in bonds)
        bonds.append((income, before if month < 12 else after, month + 120))
    proceeds = 0
    for par, coupon, maturity in bonds:
        discount = (1 + after) ** (24 - maturity)
        proceeds += par * (coupon * (1 - discount) / after + discount)
    return 100_000 * 1.04**2 / proceeds


def test_it_opens_with_its_recorded_figures():
    run = seriatim.open_run(STORED)
    recorded = [RECORDED_ANNUITY, RECORDED_TERM]
    assert [each.stochastic_reserve for each in run.segments.values()] == pytest.approx(recorded, abs=0.005)
    assert run.policy_reserves["reserve"].to_list() == pytest.approx(recorded, abs=0.005)


def test_it_verifies_and_says_how_far_the_method_has_moved_it():
    verified = seriatim.verify(STORED, recompute=True, progress=False)
    assert verified.recomputed == verified.chunks == 2
    assert verified.stochastic_reserve == pytest.approx(RECORDED_ANNUITY + RECORDED_TERM, abs=0.01)
    now, said = reserve_when_bonds_are_sold(), repr(verified)
    assert "is as it was recorded, but the method has changed since" in said
    assert (
        f"segments.fixed_annuity.stochastic_reserve: recorded {RECORDED_ANNUITY:,.2f}, now {now:,.2f} "
        f"({now - RECORDED_ANNUITY:+,.2f}, {now / RECORDED_ANNUITY - 1:+.2%})"
    ) in said
    assert "segments.term" not in said


def test_the_change_of_method_does_not_excuse_an_edited_reserve(tmp_path):
    summary = shutil.copytree(STORED, tmp_path / "run") / "summary.json"
    summary.write_text(re.sub(r'(?<="stochastic_reserve": )102638', "92638", summary.read_text()))
    with pytest.raises(RunError, match=r"summary\.json"):
        seriatim.verify(summary.parent, progress=False)


@pytest.mark.parametrize(("segment", "policy"), [("fixed_annuity", "001"), ("term", "002")])
def test_its_traces_give_its_cash_flows(segment, policy):
    traced = seriatim.trace(STORED, policy, scenario=3)
    written = pl.read_parquet(STORED / "cashflows.parquet").filter(segment=segment, scenario=3)
    assert traced["net_cashflow"].to_list() == pytest.approx(written["net_cashflow"].to_list(), abs=1e-6)


def test_its_products_own_rating_is_applied_once():
    assert seriatim.trace(STORED, "002", scenario=3)["policies"][12] == pytest.approx(0.98)
