"""The standard workloads: the demo's plans, on policies that all have the same years left to run."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
from numpy.random import Generator

from seriatim.examples import synthetic
from seriatim.inputs.valuation import Valuation

ROWS_A_FILE = 500_000


@dataclass(frozen=True)
class Workload:
    plan: str
    """Of the demo."""
    policies: Callable[[int, Generator], pl.DataFrame]
    rows: int
    years: int


WORKLOADS = {
    "annuity": Workload("annuity", synthetic.annuity_policies, rows=20_000, years=10),
    "life": Workload("vul", synthetic.variable_life_policies, rows=10_000, years=30),
    "term": Workload("term", synthetic.term_policies, rows=1_000_000, years=30),
}


def valuation_of(workload: Workload, rows: int, scenarios: int, years: int, folder: Path) -> Valuation:
    """Its in-force is written to `folder`, a file at a time, so that making it takes little memory."""
    demo = Valuation.read(str(files("seriatim.examples") / "valuation.toml"))
    random, issue_year = np.random.default_rng(1), pl.col("issue_date").dt.year()
    folder.mkdir(parents=True)
    for first in range(0, rows, ROWS_A_FILE):
        policies = workload.policies(min(ROWS_A_FILE, rows - first), random).with_columns(
            policy_id=(pl.row_index().cast(pl.Int64) + first).cast(pl.String),
            # January issues have a whole number of years behind them on 31 December.
            issue_date=pl.date(issue_year, 1, 15),
            term_years=demo.valuation_date.year + 1 - issue_year + years,
        )
        policies.write_parquet(folder / f"inforce_{first:012d}.parquet", row_group_size=50_000)
    return demo.replace(
        inforce=folder,
        scenarios=demo.scenarios.model_copy(update={"count": scenarios, "years": years + 1}),
        plans={workload.plan: demo.plans[workload.plan]},
        segments={},
    )
