"""Kernels against the reference interpreter, and the interpreter against Python's own arithmetic."""

import math
import operator
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import seriatim
from interface.snippets import checked_rows
from seriatim import Policy, Product
from seriatim_kernels.backends.cpu.kernel import project, trace
from seriatim_kernels.ir.graph import Node, Phase
from seriatim_kernels.ir.interpreter import interpret
from seriatim_kernels.ir.operations import OPERATIONS
from seriatim_kernels.products import BUILT_IN
from support import one_plan, scenario_frame, small_demo

IN_PYTHON = {
    "negate": operator.neg,
    "absolute": abs,
    "floor": math.floor,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "monthly": lambda rate: 1 - (1 - min(rate, 1)) ** (1 / 12),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "floor_divide": operator.floordiv,
    "modulo": operator.mod,
    "quotient": lambda a, b: math.floor(a / b),
    "remainder": lambda a, b: a - b * math.floor(a / b),
    "larger": max,
    "smaller": min,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "unequal": operator.ne,
    "choose": lambda condition, a, b: a if condition else b,
    "multiply_add": lambda a, b, c: a * b + c,
}


def read(policy, month, state):
    state.maturity_benefits = state.policies * (month.series("a") + month.series("b") + month.series("c"))


def test_each_operation_is_pythons_in_the_interpreter_and_in_the_kernel():
    # Tenths make ties, and quotients that round to whole numbers.
    a, b, c = np.random.default_rng(1).integers(-30, 31, (3, 400, 1)) / 10
    b[b == 0] = 0.1
    product = Product(name="read", standard="pv", policy=Policy, maturity=[read])
    plan = dict.fromkeys(["lapse_rate", "premium", "term_years", "mortality_table"])
    valuation = one_plan(
        "factor", plan=plan | {"product": product}, scenarios=scenario_frame(0, a=a, b=b, c=c)
    )
    [(formulas, rows)] = checked_rows(valuation)

    steps = list(formulas.steps)
    given = [steps.index(Node("series", name=name)) for name in "abc"]
    steps.append(Node("absolute", (given[1],)))
    positive, results = len(steps) - 1, {}
    for name, operation in OPERATIONS.items():
        operands = [positive, given[0]] if name in ("log", "sqrt", "power") else given
        results[name] = len(steps)
        steps.append(Node(name, tuple(operands[: operation.operands])))
    formulas = replace(formulas, steps=tuple(steps), maturity=Phase(formulas.maturity.state, results))

    *_, (_, _, interpreted) = interpret(formulas, rows, 0, np.arange(len(a)))
    compiled = project(formulas, rows, len(a), list(results))
    for name, step in results.items():
        operands = zip(*(interpreted[each].tolist() for each in steps[step].operands), strict=True)
        expected = pytest.approx([float(IN_PYTHON[name](*each)) for each in operands], rel=1e-12, abs=1e-13)
        assert interpreted[step].tolist() == expected, name
        assert compiled[name].floats()[0].tolist() == expected, name


def test_the_demos_products_agree_in_python_in_the_interpreter_and_in_the_kernel(tmp_path):
    def as_own(product):
        return replace(product, opening=[*product.opening, lambda policy, month, state: None])

    demo = seriatim.Valuation.read(small_demo(tmp_path, scenarios=2))
    plans = {name: plan | {"product": as_own(BUILT_IN[plan["product"]])} for name, plan in demo.plans.items()}
    inforce = pl.read_parquet(demo.inforce).unique("plan", keep="first", maintain_order=True)
    for formulas, rows in checked_rows(demo.replace(plans=plans, inforce=inforce)):
        compiled = trace(formulas, replace(rows, count=1), 1)
        for month, phase, values in interpret(formulas, rows, 0, np.array([1])):
            if phase is not formulas.opening:
                named = {name: values[step].item() for name, step in formulas.named(phase).items()}
                found = {name: compiled[name][month] for name in named}
                assert found == pytest.approx(named, rel=1e-9, abs=1e-7)
