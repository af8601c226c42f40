"""The rules of differentiation against differences, and which branches count as jumps."""

import numpy as np
import pytest

from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.derivatives import JUMPS, Term, differentiated, tangent_name
from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase
from seriatim_kernels.ir.interpreter import evaluate
from seriatim_kernels.ir.operations import OPERATIONS

NAMES = "abc"


def tangents_of(formula, moving=NAMES):
    """Return formulas that pay `formula` of the inputs a, b and c, with tangents for the `moving` ones."""
    graph = Graph()
    paid = formula(*(Term(graph, graph.add("input", name=name)) for name in NAMES))
    opening, monthly = Phase({}, {"cash_value": graph.constant(0)}), Phase({}, {"paid": paid.index})
    inputs = dict.fromkeys(NAMES, Input("number", ""))
    formulas = Formulas("test", "pv", {}, (), inputs, (), tuple(graph.nodes), opening, monthly, None)
    return differentiated(formulas, [{Node("input", (), name) for name in moving}], ["paid"])


def found(formulas, measure, values, tangents=(0, 0, 0)):
    names = [*NAMES, *(tangent_name(0, name) for name in NAMES)]
    sources = {
        Node("input", (), name): np.asarray(each, float)
        for name, each in zip(names, [*values, *tangents], strict=True)
    }
    return evaluate(formulas, sources, {})[formulas.monthly.measures[measure]]


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"element", "piece"}))
def test_each_rule_gives_the_slope_of_its_operation(name):
    random = np.random.default_rng(1)
    values, tangents = random.uniform(0.1, 0.9, (3, 50)), random.normal(size=(3, 50))
    formulas = tangents_of(lambda a, *others: a.apply(name, *others[: OPERATIONS[name].arity - 1]))
    up, down = (found(formulas, "paid", values + step * tangents) for step in (1e-6, -1e-6))
    slopes = found(formulas, "d0/paid", values, tangents)
    np.testing.assert_allclose(slopes + 0 * up, (up - down) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "values", "tangents", "expected"),
    [
        ("larger", (1, 1), (2, -3), 2),
        ("larger", (1, 1), (-3, 2), 2),
        ("smaller", (1, 1), (2, -3), -3),
        ("absolute", (0, 0), (-2, 0), 2),
        ("monthly", (1, 0), (1, 0), 0),
        ("sqrt", (0, 0), (0, 1), 0),
        ("power", (0, 0.5), (0, 1), 0),
    ],
)
def test_at_a_kink_the_derivative_is_the_one_from_above(name, values, tangents, expected):
    formulas = tangents_of(lambda a, b, c: a.apply(name, *[b][: OPERATIONS[name].arity - 1]))
    assert found(formulas, "d0/paid", (*values, 0), (*tangents, 0)) == expected


def test_tangents_of_zero_fold_away():
    formulas = tangents_of(lambda a, b, c: a + (b * c).apply("exp").apply("larger", c), moving="a")
    assert formulas.nodes[formulas.monthly.measures["d0/paid"]] == Node("input", (), "d0/a")
    assert tangent_name(0, JUMPS) not in formulas.monthly.measures


@pytest.mark.parametrize(
    ("formula", "a", "jumps"),
    [
        (lambda a, b, c: (a < b).choose(c, 0), 0.98, True),
        (lambda a, b, c: (a < b).choose(c, 0), 1.02, True),
        (lambda a, b, c: (a < b).choose(c, 0), 0.9, False),
        (lambda a, b, c: (a < b) * c, 0.98, True),
        (lambda a, b, c: (a < b) + c, 0.98, True),
        (lambda a, b, c: (a < b).choose(c > 0, 0).choose(c, 1), 0.98, True),
        (lambda a, b, c: (a < b).choose(c < 0, 0).choose(c, 1), 0.98, False),
        (lambda a, b, c: (a < b).choose(c > 0, 0).choose(b - a, 0), 0.98, False),
        (lambda a, b, c: (c < 0).choose(1, a < b).choose(b - a, 0), 0.98, False),
        (lambda a, b, c: (c < 0).choose(1, a < b).choose(c, 0), 0.98, True),
        (lambda a, b, c: (a < b).choose(a > 0.97, 0).choose(b - a, 0), 0.98, True),
        (lambda a, b, c: b.apply("at_most", a).apply("piece"), 1, False),
        (lambda a, b, c: b.apply("at_most", 1 / a).apply("piece"), 0.98, False),
        (lambda a, b, c: b.apply("at_most", 1 / a).apply("piece"), 1, True),
        (lambda a, b, c: (c < 0).choose(a < b, a), 0.98, False),
        (lambda a, b, c: (a < b).choose(c * (b - a), 0), 0.98, False),
        (lambda a, b, c: (a < b).choose(c * (b - a) + 0.05, 0), 0.98, True),
        (lambda a, b, c: (a > b) * (a * a - b), 1.02, False),
        (lambda a, b, c: (a > b).choose(c, -c) * (a - b).apply("power", 2), 0.98, False),
        (lambda a, b, c: (a > b).choose(c, -c) * a, 0.98, True),
        (lambda a, b, c: (a > 2) * (a < b), 0.98, False),
        (lambda a, b, c: (a < 2) * (a < b), 0.98, True),
        (lambda a, b, c: (a > 0).choose(c / a, 1), 1e-9, False),
        (lambda a, b, c: (a > 0).choose(c / a, 1), 0, False),
        (lambda a, b, c: (100 * a).apply("rint"), 0.5, True),
    ],
)
def test_a_jump_is_a_branch_within_reach_whose_sides_do_not_meet(formula, a, jumps):
    formulas = tangents_of(formula, moving="a")
    assert (found(formulas, tangent_name(0, JUMPS), (a, 1, 3), (0.05 * a, 0, 0)) > 0) == jumps
