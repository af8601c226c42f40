"""Seeded blocks that mix every product and reach the edges: the engine against the manual's formulas."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import seriatim
from products.reference import MODES, project
from support import scenario_frame

ON = date(2026, 11, 15)
Q_BY_AGE = np.minimum(0.002 * 1.25 ** np.arange(31), 0.9)
MONTHS = 12 * 33


def random_block(seed, rows=60, scenarios=3):
    random = np.random.default_rng(seed)

    def by_year(high):
        return (
            random.uniform(0, high, random.integers(1, 6)).tolist()
            if random.random() < 0.7
            else random.uniform(0, high)
        )

    plans = {}
    for name, product in enumerate(["term", "variable_life", "variable_annuity"] * 2):
        plan = plans[f"plan{name}"] = {
            "product": product,
            "mortality_table": "table",
            "premium_mode": str(random.choice(["single", *MODES])),
            "premium_years": int(random.integers(0, 12)),
            "lapse_rate": by_year(random.choice([0.15, 1])),
            "mortality_multiplier": by_year(3),
            "commission_rate": by_year(1),
            "acquisition_expense": random.uniform(0, 300),
            "maintenance_expense": random.uniform(0, 90),
            "expense_inflation": random.uniform(-0.02, 0.06),
        }
        if product != "term":
            plan |= {
                "fund": "us",
                "premium_load": random.uniform(0, 0.1),
                "account_fee": random.uniform(0, 0.03),
            }
            plan |= {"surrender_charge": by_year(0.2)}
        if product == "variable_life":
            plan |= {"coi_multiplier": random.uniform(0, 2)}
        if product == "variable_annuity":
            plan |= {"gmdb": bool(random.integers(2)), "gmab": bool(random.integers(2))}
    plans["plan2"]["dynamic_lapse"] = {"slope": 2.0, "threshold": 0.9, "floor": 0.2, "cap": 3.0}

    policies = []
    for row in range(rows):
        term = int(random.choice([1, 5, 10, 999]))
        issued = ON - timedelta(days=int(random.integers(-400, 365 * min(term, 8))))
        policies.append(
            {
                "policy_id": f"{row:04d}",
                "plan": str(random.choice(list(plans))),
                "issue_date": issued,
                "issue_age": int(random.integers(0, 23)),
                "term_years": term,
                "policy_count": float(random.choice([0, 1, 2.5, 40])),
                "face_amount": random.uniform(1, 1e6),
                "premium": random.uniform(0, 4e3),
                "account_value": 0.0
                if issued > ON
                else random.choice([0, 300, 4e5]) * random.uniform(0.5, 2),
                "lapse_rate": random.uniform(0, 0.5) if random.random() < 0.2 else None,
            }
        )
    returns = random.normal(0.004, 0.06, (scenarios, MONTHS + 1))
    valuation = seriatim.Valuation(
        valuation_date=ON,
        new_business=True,
        inforce=pl.DataFrame(policies, schema_overrides={"lapse_rate": pl.Float64}),
        scenarios=scenario_frame(MONTHS, ust_1y=random.uniform(-0.01, 0.08, returns.shape), us=returns),
        mortality_tables={
            "table": {"file": pl.DataFrame({"age": range(31), "q": Q_BY_AGE}), "unit": "decimal"}
        },
        close_tables=["table"],
        plans=plans,
    )
    return valuation, policies, returns


@pytest.mark.parametrize("seed", range(6))
def test_cash_flows_follow_the_manual(seed):
    valuation, policies, returns = random_block(seed, scenarios=3 if seed else 300)
    cashflows = seriatim.value(valuation, detail=True).cashflows

    for (segment,), ours in cashflows.group_by("segment"):
        expected = {measure: np.zeros((len(returns), MONTHS)) for measure in ours.columns[3:]}
        last_month = 0
        for row in policies:
            policy = valuation.plans[row["plan"]] | {
                key: value for key, value in row.items() if value is not None
            }
            if policy["product"] == segment and policy["policy_count"]:
                policy["account_value"] *= segment != "term"
                for month, amounts in project(policy, ON, Q_BY_AGE, returns).items():
                    last_month = max(last_month, month)
                    for measure, amount in amounts.items():
                        expected[measure][:, month] += amount
        assert ours["month"].max() == last_month
        for measure, amounts in expected.items():
            wanted = amounts[:, : last_month + 1].ravel()
            assert np.abs(ours[measure].to_numpy() - wanted).max() <= 1e-11 * np.abs(wanted).max(), measure


@pytest.mark.parametrize("seed", range(5))
def test_the_digest_ignores_order_chunks_threads_files_and_detail(seed, tmp_path):
    valuation, _, _ = random_block(seed, rows=120)
    random = np.random.default_rng(seed)
    shuffled = valuation.inforce.sample(fraction=1, shuffle=True, seed=seed)
    for part, rows in enumerate(shuffled.iter_slices(int(random.integers(20, 70)))):
        rows.select(random.permutation(rows.columns).tolist()).write_parquet(tmp_path / f"part{part}.parquet")
    rearranged = valuation.replace(
        inforce=tmp_path, scenarios=valuation.scenarios.path.sample(fraction=1, shuffle=True, seed=seed)
    )

    other = seriatim.value(rearranged, chunk_rows=int(random.integers(5, 30)), workers=3, detail=True)
    assert other.chunks["total"] > 3
    assert other.digest == seriatim.value(valuation, workers=1).digest
