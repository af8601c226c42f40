"""Death benefit costs against Tables 8-6 and 8-7 of the Academy's C-3 Phase II report (June 2005).

Run this file with `python` to print the figures in the manual.
"""

import tempfile
from datetime import date
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim.inputs.block import check_block
from seriatim.projection.model import Model

# Each policy has just had an anniversary, so that it spends a whole year at its published age.
CONTRACT = {
    "product": "variable_annuity",
    "mortality_table": "mgdb",
    "issue_date": date(2026, 1, 1),
    "term_years": 31,
    "face_amount": 1,
    "account_value": 1,
    "account_fee": 0.01,
    "fund_expense": 0.015,
}
ROLL_UP = {
    "fund": "us",
    "issue_age": 59,
    "rollup": {"rate": 0.05, "to_age": 75},  # It reaches the report's cap of 2.5 premiums at age 75.3.
    "lapse_rate": 0.1,
    "dynamic_lapse": {"slope": 1.25, "threshold": 1.1, "floor": 0.5, "cap": 1},
}
RETURN_OF_PREMIUM = {
    "fund": "balanced",
    "gmdb": True,
    "partial_withdrawals": {"rate": 0.08},
    "withdrawal_adjustment": "dollar_for_dollar",
    "lapse_rate": 0.02,
}
PLANS = {"roll_up": ROLL_UP} | {
    f"at_{age}": RETURN_OF_PREMIUM | {"issue_age": age - 1} for age in (55, 60, 65)
}


def cost_factors():
    """Return each plan's cost after tax, over the tenth of scenarios with the worst margin less cost."""
    curve = str(files("seriatim.examples") / "curve.csv")
    valuation = seriatim.Valuation(
        valuation_date=date(2026, 12, 31),
        inforce=pl.DataFrame({"policy_id": list(PLANS), "plan": list(PLANS)}),
        plans={name: CONTRACT | plan | {"segment": name} for name, plan in PLANS.items()},
        mortality_tables={"mgdb": "soa:883"},
        scenarios={"generator": "academy", "count": 10_000, "years": 31, "seed": 1, "curve": curve},
    )
    with tempfile.TemporaryDirectory() as scratch:
        block = check_block(valuation, Path(scratch))
        rows = block.extracts[0].read(0, len(PLANS))
    model = Model.of(block.basis, block.rates, block.scenarios)
    totals = model.totals(rows, ["net_cashflow", "separate_account"])["net"]
    discount, factors = 0.65 * 1.0374 ** (-np.arange(360) / 12), {}
    for name, plan in PLANS.items():
        net, held = (
            discount @ totals[name, key].floats()[:360] for key in ("net_cashflow", "separate_account")
        )
        margin = held * 0.01 / 12 * (0.92 ** (1 / 12) if "partial_withdrawals" in plan else 1)
        factors[name] = (margin - net)[np.argsort(net)[:1000]].mean()
    return factors


def test_death_benefits_cost_about_what_the_academy_published():
    factors = cost_factors()
    assert factors.pop("roll_up") == pytest.approx(0.10263, rel=0.04)
    assert list(factors.values()) == pytest.approx([0.01073, 0.01619, 0.02286], rel=0.1)


if __name__ == "__main__":
    for name, factor in cost_factors().items():
        print(f"{name}: {factor:.5f}")
