"""Events written as a few lines of Python, and what plain Python and the recorded formulas make of them."""

import linecache
import tempfile
import textwrap
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from seriatim.products import Array, InsuredPolicy, Product, State, balance, choice, flag, fund, number
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim_kernels.ir.interpreter import EventError, explain_failure, interpret
from support import flat_table, one_plan, scenario_frame

IMPORTS = """\
import bisect, collections, contextlib, dataclasses, datetime, decimal, enum, functools, itertools, json
import math, numbers, operator, random, statistics, sys, time, types
import numpy as np
import scipy.special, scipy.stats
from scipy.stats import norm
from seriatim.products import *
"""
MONTHS = 35
X = np.random.default_rng(1).normal(0.005, 0.05, (2, MONTHS + 1)).round(3)
X[:, 5], X[:, 6] = 0, 0.07
ROWS = [
    {"face_amount": 1000.0, "issue_age": 40, "smoker": True, "band": "low", "policy_count": 1.0},
    {"face_amount": 250000.0, "issue_age": 64, "smoker": False, "band": "high", "policy_count": 3.0},
]
BANDS = {"low": 1, "high": 2}


class Policy(InsuredPolicy):
    smoker: bool = flag("whether the insured smokes")
    band: float = choice("the size band", BANDS)
    fund: str = fund("what it earns")
    load: float = number("by policy year", by_policy_year=True)


class Memory(State):
    last: float = balance()
    past: Array = balance(size=4)
    scratch: float


def event_of(snippet):
    """Lines above `---` stand outside the event. One line alone is what each policy is paid."""
    outside, _, inside = textwrap.dedent(snippet).strip().rpartition("---\n")
    if "\n" not in inside and " = " not in inside:
        inside = f"paid = {inside}"
    given = "x, year, face = month.series('x'), month.policy_year, policy.face_amount"
    body = textwrap.indent(f"{given}\n{inside}\nstate.expenses = state.policies * paid", "    ")
    source, names = f"{IMPORTS}{outside}\ndef pay(policy, month, state):\n{body}\n", {"__name__": "snippet"}
    linecache.cache["snippet.py"] = (len(source), None, source.splitlines(keepends=True), "snippet.py")
    exec(compile(source, "snippet.py", "exec"), names)
    return names["pay"]


def valuation_of(event, rows=ROWS):
    return one_plan(
        Product(name="own", standard="pv", policy=Policy, state=Memory, monthly=[event]),
        [row | {"issue_date": date(2026, 12, 1)} for row in rows],
        {"lapse_rate": None, "premium": None, "term_years": 3, "fund": "us", "load": [3, 2, 1]},
        scenarios=scenario_frame(MONTHS, ust_1y=0, x=X, us=X),
        mortality_tables={"table": flat_table(0.01)},
    )


def in_python(event):
    """Return the expenses by row, month and scenario, with no part of Seriatim involved."""
    found = np.zeros((len(ROWS), MONTHS, len(X)))
    for row, scenario in np.ndindex(len(ROWS), len(X)):
        path = X[scenario].tolist()
        state = SimpleNamespace(policies=ROWS[row]["policy_count"], last=0.0, past=np.zeros(4))
        for t in range(MONTHS):
            years = (t + 1) // 12
            inputs = {
                "band": BANDS[ROWS[row]["band"]],
                "load": 3.0 - years,
                "fund": "us",
                "mortality_table": "",
            }
            month = SimpleNamespace(
                index=t,
                policy_month=t + 1,
                policy_year=years + 1,
                age=ROWS[row]["issue_age"] + years,
                series={"x": path[t]}.get,
                total_return={"us": path[t + 1]}.get,
                q={"": 0.01}.get,
            )
            event(SimpleNamespace(**ROWS[row] | inputs), month, state)
            found[row, t, scenario] = state.expenses
    return found


def checked_rows(valuation):
    with tempfile.TemporaryDirectory() as scratch:
        block = checked_block(valuation, Path(scratch))
        cells = block.extracts[0].read(0, block.stats.rows)
    projection = Model.of(block.basis, block.rates, block.scenarios)
    return [(each.formulas, projection.contract_rows(each)) for each in projection.groups(cells)]


def as_recorded(event):
    """Return the same as `in_python`, from the formulas, once they have passed the checks before a run."""
    [(formulas, rows)], scenarios = checked_rows(valuation_of(event)), np.arange(len(X))
    assert not any(
        isinstance(explain_failure(formulas, rows, row, scenarios), EventError) for row in range(rows.count)
    )
    return np.array(
        [
            [
                np.broadcast_to(values[phase.state["expenses"]], len(X))
                for _, phase, values in interpret(formulas, rows, row, scenarios)
                if phase is formulas.monthly
            ]
            for row in range(rows.count)
        ]
    )
