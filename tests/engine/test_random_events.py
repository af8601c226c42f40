"""Seeded random events, compiled, against the same Python run on plain numbers.

The engine hoists, splits, skips and merges an event's work, and none of that may change what it means.
"""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

import seriatim.products
from seriatim.products import Array, InsuredPolicy, Product, State, balance
from support import one_plan, scenario_frame

MONTHS, SCENARIOS = 23, 5
SHARED = ["month.index / 7", "month.policy_year", "policy.face_amount / 900", "state.counter", "0.3", "2"]
VARYING = ['month.series("x")', "state.a", "state.b", "held"]
FORMS = [
    *["{} + {}", "{} - {}", "{} * {}", "{} + {} / 2", "{} / (1 + abs({}))", "min({}, {})", "max({}, {})"],
    "monthly(clamp({} - {}, -0.3, 0.9))",
    "monthly(0.1 * clamp({} * {}, 0.5, 1.5))",
    "math.exp(min({}, {}, 1))",
    "np.where(({} > 0.11) & ({} < 0.93), normal_cdf({}), math.erf(held))",
    "np.interp({}, np.linspace(-2, 2, 19), np.arange(19) % 3) * np.log1p(abs({}))",
    "(state.past[month.index % 3] + interp({}, [0, 1], [{}, 1]))",
    "({} if month.index % 3 == 0 else {})",
]
FUNCTIONS = ["monthly", "clamp", "interp", "normal_cdf"]
CONDITIONS = [
    "month.policy_month % 12 == 0",
    "month.index % 5 < 2",
    "month.index > 4",
    'month.series("x") > 0',
]


class Balances(State):
    a: float = balance()
    b: float = balance()
    counter: float = balance()
    past: Array = balance(size=3)


def random_event(seed):
    pick = random.Random(seed)

    def formula(depth):
        if depth == 0:
            return pick.choice(pick.choice([SHARED, VARYING]))
        return (
            f"({pick.choice(FORMS).format(formula(depth - 1), formula(pick.randrange(depth)), formula(0))})"
        )

    def statement():
        target = pick.choice(["state.a", "state.b", "held", "state.past[month.policy_month % 3]"])
        return f"{target} = clamp({formula(2)}, -3, 3)"

    lines = ["held = state.a", statement()]
    for _ in range(2):
        lines += [
            f"if {pick.choice(CONDITIONS)} and {pick.choice(CONDITIONS)}:",
            f"    {statement()}",
            f"    {statement()}",
        ]
        lines += ["else:", f"    {statement()}"] * pick.randrange(2)
    lines += ["state.counter += 0.1", f"paid = held + state.a - state.b + {formula(1)}"]
    lines += ["state.expenses = state.policies * paid"]
    names = {"math": math, "np": np} | {name: getattr(seriatim.products, name) for name in FUNCTIONS}
    exec("\n    ".join(["def event(policy, month, state):", *lines]), names)
    return names["event"]


@pytest.mark.parametrize("seed", range(16))
def test_a_compiled_event_means_what_its_python_means(seed):
    event, x = random_event(seed), np.random.default_rng(seed).normal(size=(SCENARIOS, MONTHS + 2))
    expected = []
    for path in x:
        state = SimpleNamespace(policies=1.0, a=0.0, b=0.0, counter=0.0, past=[0.0] * 3)
        for t in range(MONTHS):
            clock = {"index": t, "policy_month": t + 1, "policy_year": (t + 1) // 12 + 1}
            event(
                SimpleNamespace(face_amount=1000), SimpleNamespace(series={"x": path[t]}.get, **clock), state
            )
            expected.append(-state.expenses)

    valuation = one_plan(
        Product(name="random", standard="pv", policy=InsuredPolicy, state=Balances, monthly=[event]),
        plan={"lapse_rate": None, "premium": None, "term_years": 2},
        scenarios=scenario_frame(MONTHS + 1, ust_1y=0, x=x),
    )
    assert seriatim.value(valuation).cashflows["net_cashflow"].to_list() == pytest.approx(expected, abs=1e-10)
