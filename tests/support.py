"""Small valuations for tests, and the command line."""

import subprocess
import sys
from datetime import date

import numpy as np
import polars as pl

from seriatim import Valuation
from seriatim.examples.demo import write_demo

ON = date(2026, 12, 31)
SERIATIM = [sys.executable, "-m", "seriatim"]


def run_command(*arguments, **options):
    return subprocess.run([*SERIATIM, *map(str, arguments)], capture_output=True, text=True, **options)


def flat_table(q, ages=range(121)):
    return pl.DataFrame({"age": list(ages), "q": float(q)})


def scenario_frame(months, **series):
    """Each series is a number, or an array that broadcasts to [scenario, month 0 to `months`]."""
    shape = np.broadcast_shapes((1, months + 1), *(np.shape(values) for values in series.values()))
    scenario, month = np.indices(shape)
    columns = {name: np.broadcast_to(values, shape).astype(float).ravel() for name, values in series.items()}
    for fund in columns.keys() & {"us", "intl"}:
        columns[fund][month.ravel() == 0] = 0  # no return is earned by the valuation date
    return pl.DataFrame({"scenario": scenario.ravel() + 1, "month": month.ravel(), **columns})


def random_scenarios(count, months, seed=1):
    random = np.random.default_rng(seed)
    yields = np.clip(0.03 + random.normal(0, 0.002, (count, months + 1)).cumsum(axis=1), -0.01, 0.15)
    funds = {name: random.normal(0.005, 0.04, (count, months + 1)) for name in ("us", "intl")}
    return scenario_frame(months, ust_1y=yields, **funds)


def one_plan(product="term", rows=None, plan=None, **settings):
    """A policy issued this month, with no premium, lapse, death or interest, unless these say otherwise."""
    row = {"issue_date": date(2026, 12, 1), "face_amount": 1000.0}
    keys = {"product": product, "lapse_rate": 0}
    if product != "factor":
        row |= {"issue_age": 40}
        keys |= {"mortality_table": "table", "term_years": 5, "premium": 0}
    if getattr(product, "name", product).startswith("variable"):
        keys |= {"fund": "us", "account_value": 1000}
    rows = [{"policy_id": f"P{i}"} | row | given for i, given in enumerate(rows or [{}], 1)]
    defaults = {
        "valuation_date": ON,
        "inforce": pl.DataFrame(rows, infer_schema_length=None),
        "scenarios": scenario_frame(120, ust_1y=0, us=0),
        "mortality_tables": {"table": flat_table(0)},
        "plans": {"plan": {key: value for key, value in (keys | (plan or {})).items() if value is not None}},
    }
    return Valuation(**(defaults | settings))


def small_demo(folder, scale=0.002, scenarios=20):
    """The demo's mixed block, cut down, as files. Gives the path of its valuation.toml."""
    valuation = write_demo(folder, scale)
    valuation.write_text(valuation.read_text().replace("count = 1000", f"count = {scenarios}"))
    return valuation
