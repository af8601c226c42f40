"""The standard workloads: the demo's plans, on policies that all stay for the whole projection."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
from numpy.random import Generator

from seriatim.examples import synthetic
from seriatim.inputs.valuation import Valuation

ROWS_PER_FILE = 500_000
_SECOND_PASSES = ("post_level", "quota_share", "npr")  # left out, so that each cell is projected once


@dataclass(frozen=True)
class StandardBlock:
    plan: str
    """It is the name of one of the demo's plans."""
    policies: Callable[[int, Generator], pl.DataFrame]
    rows: int
    years: int


WORKLOADS = {
    "annuity": StandardBlock("annuity", synthetic.annuity_policies, rows=20_000, years=10),
    "withdrawal": StandardBlock("income", synthetic.income_policies, rows=5_000, years=30),
    "life": StandardBlock("vul", synthetic.variable_life_policies, rows=10_000, years=30),
    "universal": StandardBlock("ul", synthetic.universal_life_policies, rows=5_000, years=30),
    "term": StandardBlock("term", synthetic.term_policies, rows=1_000_000, years=30),
}


def valuation_of(workload: StandardBlock, rows: int, scenarios: int, years: int, folder: Path) -> Valuation:
    """Write a workload's in-force to a folder, a file at a time to save memory, and return its valuation."""
    demo = Valuation.read(str(files("seriatim.examples") / "valuation.toml"))
    random = np.random.default_rng(1)
    folder.mkdir(parents=True)
    for first in range(0, rows, ROWS_PER_FILE):
        policies = workload.policies(min(ROWS_PER_FILE, rows - first), random)
        policies = policies.drop("post_level_level_years", strict=False).with_columns(
            policy_id=(pl.row_index().cast(pl.Int64) + first).cast(pl.String), term_years=999
        )
        policies.write_parquet(folder / f"inforce_{first:012d}.parquet", row_group_size=50_000)
    plan = {key: value for key, value in demo.plans[workload.plan].items() if key not in _SECOND_PASSES}
    return demo.replace(
        inforce=folder,
        projection_years=years,
        scenarios=demo.scenarios.model_copy(update={"count": scenarios, "years": years}),
        plans={workload.plan: plan},
        segments={},
    )
