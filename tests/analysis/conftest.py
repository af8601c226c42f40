from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim.runtime.executor import Executor
from support import ON, flat_table, random_scenarios


@pytest.fixture(scope="session")
def block():
    """Term and annuities, with a lapse rate from a list, a plan and a column, and multipliers by default."""
    random, rows = np.random.default_rng(3), 12
    inforce = pl.DataFrame(
        {
            "policy_id": [f"{i:03}" for i in range(rows)],
            "plan": ["T", "A"] * (rows // 2),
            "issue_date": [date(2023 + i % 3, 1 + i, 10) for i in range(rows)],
            "issue_age": random.integers(40, 70, rows),
            "face_amount": random.integers(8, 15, rows) * 1e4,
            "account_value": [None, 9e4] * (rows // 2),
            "fund": [None, "us", None, "intl"] * (rows // 4),
            "lapse_rate": [0.9, 0.02, *[None] * (rows - 2)],
            "Sales Region": ["north", "south", "west"] * (rows // 3),
        }
    )
    shared = {"mortality_table": "table", "term_years": 8, "maintenance_expense": 60}
    term = {
        "product": "term",
        "premium": 40,
        "premium_mode": "monthly",
        "lapse_rate": [0.1, 0.08, 0.06, 0.04],
    }
    annuity = {"product": "variable_annuity", "gmab": True, "account_fee": 0.01, "lapse_rate": 0.05}
    return seriatim.Valuation(
        valuation_date=ON,
        inforce=inforce,
        scenarios=random_scenarios(30, 120),
        mortality_tables={"table": flat_table(0.01)},
        plans={"T": shared | term, "A": shared | annuity | {"surrender_charge": 0.02}},
        segments={"variable_annuity": {"spread": 0.005, "borrowing_spread": 0.02}},
    )


@pytest.fixture(scope="session")
def run(block, tmp_path_factory):
    return seriatim.value(block, tmp_path_factory.mktemp("run"), detail=True, progress=False)


@pytest.fixture(scope="session")
def with_plans():
    def changed(valuation, **changes):
        plans = {name: plan | changes.get(name, {}) for name, plan in valuation.plans.items()}
        return valuation.replace(
            plans={name: {k: v for k, v in plan.items() if v is not None} for name, plan in plans.items()}
        )

    return changed


@pytest.fixture
def no_projecting(monkeypatch):
    """Fail any analysis that starts a pass. A valuation may still run."""
    original = Executor.map

    def only_valuing(executor, job, items):
        assert job.name == "value", "an analysis projected"
        return original(executor, job, items)

    monkeypatch.setattr(Executor, "map", only_valuing)
