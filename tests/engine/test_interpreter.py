"""Every back end against the reference interpreter, and the table of operations against Python itself."""

import itertools
import math
import operator
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import Phase as Search
from hypothesis import strategies as st
from scipy import special, stats

import seriatim
from interface.snippets import checked_rows
from seriatim_kernels.backends import NotFiniteError, get_backend
from seriatim_kernels.backends.cpu import arrangement
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir import interpreter
from seriatim_kernels.ir.graph import Formulas, Graph, Phase
from seriatim_kernels.ir.operations import CLOCKS, MIXED, OPERATIONS, SOURCES, Interval, Unit
from seriatim_kernels.ir.rows import IN_TABLE, Lookup, Rows
from seriatim_kernels.products import BUILT_IN
from support import small_demo

BACKENDS = {"cpu": get_backend(), "reference": interpreter}
COMPILED = [name for name, backend in BACKENDS.items() if backend is not interpreter]

# Run folders store these names, so none may be removed or change its meaning.
IN_PYTHON = {
    "negate": operator.neg,
    "absolute": abs,
    "floor": math.floor,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "rint": round,
    "piece": operator.pos,
    "expm1": math.expm1,
    "log1p": math.log1p,
    "log10": math.log10,
    "tanh": math.tanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "normal_cdf": stats.norm.cdf,
    "normal_pdf": stats.norm.pdf,
    "element": lambda array, position: array[int(min(max(position, 0), len(array) - 1))],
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
POSITIVE_FIRST = ("log", "log1p", "log10", "sqrt", "power")
DIVIDING = ("divide", "floor_divide", "modulo", "quotient", "remainder")
INEXACT = ("exp", "expm1", "log", "log1p", "log10", "tanh", "erf", "erfc", "normal_cdf", "normal_pdf")
INEXACT += ("power", "monthly", "multiply_add", "modulo")
"""Back ends may differ in the last bits of these."""

MONTHS = 27
INPUTS = {
    "face_amount": Input("number", ""),
    "wait": Input("whole", ""),
    "load": Input("number", "", by_policy_year=True, after_years="wait"),
    "extra": Input("number", "", 0.0, adjustment=True),
    "deaths": Input("table", ""),
    "charges": Input("age table", ""),
    "fund": Input("fund", ""),
    "spouses": Input("table", "", issue_age="wait"),
}
ARRAY = "0.5 -1.0 3.0"
READ = {
    "constant": ["0.0", "0.5", "1.0", "-2.0"],
    "input": ["face_amount", "load", "extra"],
    "balance": ["a", "b"],
    "q": ["deaths", "spouses"],
    "at_age": ["charges"],
    "at_previous_age": ["charges"],
    "series": ["x"],
    "total_return": ["fund"],
    "clock": list(CLOCKS),
}


def formulas_of(graph, opening, monthly, maturity=None):
    balances = tuple(opening.state)
    return Formulas("random", "pv", {}, (), INPUTS, balances, tuple(graph.nodes), opening, monthly, maturity)


def paying(graph, **measures):
    """Return formulas that have these monthly measures and no state."""
    zero = graph.constant(0)
    monthly = Phase({}, measures | {"separate_account": zero})
    return formulas_of(graph, Phase({}, {"cash_value": zero}), monthly)


def random_rows(seed, scenarios, count=12):
    """Return rows that are in force or issued later, that mature or stop, and that pass their tables' end."""
    rng = np.random.default_rng(seed)
    duration = rng.choice([-3, 0, 11, 30], count)
    first = np.maximum(-duration, 0)
    end = rng.integers(first + 1, MONTHS)
    cover = {
        "plan": rng.integers(2, size=count),
        "duration": duration,
        "issue_age": rng.integers(4, size=count),
        "last_age": rng.integers(3, 6, count),
        "first_month": first,
        "end_month": end,
        "stop_month": end + rng.integers(2, size=count),
        "calendar": np.array(18),
    }
    inputs = [
        rng.uniform(0, 3, count),
        rng.integers(2, size=count),
        rng.choice([IN_TABLE, IN_TABLE + 1, 0.3], count),
        rng.uniform(0, 1, count) if seed % 2 else np.array(0),
        rng.integers(2, size=count),
        np.array(1),
        rng.integers(3, size=count),
        rng.integers(2, size=count),
    ]
    return Rows(
        count,
        {name: column.astype(float) for name, column in cover.items()},
        [column.astype(float) for column in inputs],
        tables={
            "load": Lookup(rng.uniform(size=(2, 1 + 3 * (seed % 2), 3, 1 + seed % 3)), first_calendar_year=2),
            "deaths": Lookup(rng.uniform(size=(2, 6, 2, 1))),
            "spouses": Lookup(rng.uniform(size=(2, 4, 2, 1))),
            "charges": Lookup(rng.uniform(size=(2, 5, 3, 1))),
        },
        series=list(rng.normal(size=(3, MONTHS + 1, scenarios)).round(1)),
    )


def random_formulas(random, reads_scenarios):
    """Return formulas that use every operation and every source, in a random order and on random operands."""
    graph = Graph()
    add, constant = graph.add, graph.constant

    def clamped(value, low, high):
        return add("smaller", add("larger", value, constant(low)), constant(high))

    left_out = () if reads_scenarios else ("series", "total_return")
    sources = [add(source, name=name) for source in READ if source not in left_out for name in READ[source]]
    values, unused = list(sources), list(sources)
    at_opening = [index for index in sources if not graph.nodes[index].balance]

    # This comes first, so that later nodes read the old value of `a` after the new one is stored.
    driver = add("series", name="x") if reads_scenarios else add("input", name="face_amount")
    next_a = clamped(add("subtract", driver, random.choice(at_opening)), -8, 8)

    def operand():
        return (
            unused.pop(random.randrange(len(unused)))
            if unused and random.random() < 0.6
            else random.choice(values)
        )

    names = [*OPERATIONS, "choose", "choose", "monthly", "multiply"]
    for name in random.sample(names, len(names)):
        operands = [operand() for _ in range(OPERATIONS[name].arity)]
        if name in (*POSITIVE_FIRST, *DIVIDING):
            at = int(name in DIVIDING)
            operands[at] = add("add", add("absolute", operands[at]), constant(0.25))
        if name == "element":
            operands[0] = add("array", name=ARRAY)
        if name == "monthly":
            scaled = add("multiply", operands[0], constant(0.1))
            operands = [clamped(scaled, random.choice([-1, 0]), random.choice([0.03, 0.4, 2]))]
        if name == "choose" and random.random() < 0.5:  # All the lanes share this condition.
            operands[0] = add("remainder", add("clock", name="index"), constant(2))
        result = clamped(add(name, *operands), -8, 8)
        if name in INEXACT:  # Rounding keeps a last bit from tipping a later comparison.
            result = add("floor", add("add", add("multiply", result, constant(1024)), constant(0.37)))
            result = add("divide", result, constant(1024))
        values.append(result)
        unused.append(result)

    def phase():
        # `cash_value` is also the name of a total, with which a trace must not confuse it.
        state = {"a": next_a, "b": operand(), "cash_value": operand()}
        return Phase(state, {"premiums": operand(), "separate_account": operand()})

    opening = Phase(
        {name: random.choice(at_opening) for name in "ab"}, {"cash_value": random.choice(at_opening)}
    )
    monthly, maturity = phase(), phase()
    monthly.measures["net_cashflow"] = reduce(partial(add, "add"), unused, constant(1))
    maturity.measures["net_cashflow"] = random.choice(values)
    return formulas_of(graph, opening, monthly, random.choice([maturity, maturity, None]))


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize(("scenarios", "reads_scenarios"), [(260, True), (2, True), (2, False)])
@settings(
    max_examples=3,  # Each example compiles four kernels, which also makes shrinking too slow.
    phases=[Search.generate],
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(random=st.randoms(use_true_random=True), seed=st.integers(0, 1000))
def test_a_back_end_agrees_with_the_interpreter(monkeypatch, name, scenarios, reads_scenarios, random, seed):
    backend, formulas = BACKENDS[name], random_formulas(random, reads_scenarios)
    rows, rng = random_rows(seed, scenarios), np.random.default_rng(seed)

    def both(function, *arguments):
        return (getattr(each, function)(formulas, *arguments) for each in (backend, interpreter))

    np.testing.assert_equal(*both("trace", random_rows(seed, scenarios, count=1), scenarios - 1))

    monkeypatch.setattr(arrangement, "FEWEST_ROWS", 2)  # With few scenarios, the lanes then hold policies.
    monkeypatch.setattr(arrangement, "FEWEST_IN_A_VECTOR", 0)
    found, expected = both("project", rows, scenarios, ["net_cashflow", "premiums"])
    assert found.keys() == expected.keys()
    for measure, sums in expected.items():
        assert np.array_equal(found[measure].coarse, sums.coarse), measure
        assert np.array_equal(found[measure].fine, sums.fine), measure

    chosen = rng.permutation(scenarios)[:258]
    weights = {measure: rng.normal(size=(rng.integers(1, 40), len(chosen))) for measure in expected}
    found, expected = both("weighted_sums", rows, chosen, weights)
    assert found == {measure: pytest.approx(sums, abs=1e-9) for measure, sums in expected.items()}

    np.testing.assert_equal(*both("sums_by_policy_year", rows, "net_cashflow"))


@pytest.mark.parametrize("name", BACKENDS)
def test_a_back_end_names_the_first_row_that_cannot_be_summed(name):
    graph = Graph()
    formulas = paying(graph, net_cashflow=graph.add("sqrt", graph.add("input", name="face_amount")))
    rows = random_rows(0, 1)
    rows.inputs[0][[4, 7]] = -1
    for call in (
        lambda: BACKENDS[name].project(formulas, rows, 1, ["net_cashflow"]),
        lambda: BACKENDS[name].weighted_sums(formulas, rows, np.arange(1), {"cash_value": np.ones((1, 1))}),
    ):
        with pytest.raises(NotFiniteError) as raised:
            call()
        assert raised.value.row == 4


@pytest.mark.parametrize("name", BACKENDS)
def test_each_operation_is_pythons_in_every_back_end(name):
    assert_each_operation_is_pythons(BACKENDS[name])


def assert_each_operation_is_pythons(backend):
    # Tenths make ties, and quotients that round to whole numbers.
    series = np.random.default_rng(1).integers(-30, 31, (3, 1, 400)) / 10
    series[1][series[1] == 0] = 0.1
    graph, results, expected = Graph(), {}, {}
    a, b, c = (graph.add("series", name=each) for each in "abc")
    positive = graph.add("absolute", b)
    values = dict(zip((a, b, c, positive), [*series[:, 0].tolist(), abs(series[1, 0]).tolist()], strict=True))
    values[array := graph.add("array", name=ARRAY)] = [[0.5, -1.0, 3.0]] * 400
    for operation, rules in OPERATIONS.items():
        first = array if operation == "element" else positive if operation in POSITIVE_FIRST else a
        operands = [first, b if first == a else a, c][: rules.arity]
        results[operation] = graph.add(operation, *operands)
        expected[operation] = list(map(float, map(IN_PYTHON[operation], *map(values.get, operands))))

    row = random_rows(0, 400, count=1)
    one_month = {"first_month": np.array(0.0), "end_month": np.array(1.0), "stop_month": np.array(1.0)}
    row = replace(row, cover=row.cover | one_month, series=list(series.repeat(2, axis=1)))
    found = backend.project(paying(graph, **results), row, 400, list(results))
    for operation in OPERATIONS:
        assert found[operation].floats()[0] == pytest.approx(expected[operation], rel=1e-12, abs=1e-13), (
            operation
        )


@pytest.mark.parametrize("name", COMPILED)
def test_the_normal_distribution_keeps_its_precision_in_the_tails(name):
    graph, x = Graph(), np.append(np.linspace(-37, 37, 1481), [-np.inf, -50, 50, np.inf, np.nan])
    results = {each: graph.add(each, graph.add("series", name="x")) for each in ("normal_cdf", "normal_pdf")}
    months = {"first_month": 0, "end_month": len(x), "stop_month": len(x)}
    row = random_rows(0, 1, count=1)
    cover = row.cover | {key: np.array(float(month)) for key, month in months.items()}
    row = replace(row, cover=cover, series=[np.append(x, 0)[:, None]] * 3)
    found = BACKENDS[name].trace(paying(graph, **results), row, 0)
    # SciPy's own error in the far tails is about x squared times the last bit.
    np.testing.assert_allclose(found["normal_cdf"], stats.norm.cdf(x), rtol=5e-13)
    np.testing.assert_allclose(found["normal_pdf"], stats.norm.pdf(x), rtol=5e-13)
    np.testing.assert_allclose(found["normal_cdf"][660:820], stats.norm.cdf(x[660:820]), rtol=6e-15)


def test_the_tests_cover_the_whole_table():
    assert OPERATIONS.keys() == IN_PYTHON.keys()
    assert READ.keys() == {*SOURCES, "clock"} - {"array", "compounded"}  # These two have their own tests.


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_entrys_rules_agree_with_its_evaluation(name):
    rules, numbers = OPERATIONS[name], [-2.0, 0.0, 0.5, 1.0, 3.0]

    def evaluate(operation, *operands):
        with np.errstate(all="ignore"):
            return OPERATIONS[operation].evaluate(*map(np.float64, operands))

    for operands in itertools.product(numbers, repeat=rules.arity):
        result = evaluate(name, *operands)
        assert rules.result is float or result in (0, 1)
        for known in itertools.product(*((each, None) for each in operands)):
            if rules.linear and (slopes := rules.linear(*known)):
                assert result == np.dot(slopes, operands)
            if rules.is_zero and rules.is_zero(*known):
                assert result == 0
            if rules.equals and (position := rules.equals(*known)) is not None:
                assert result == operands[position]
        for widths in itertools.product([0, 2], repeat=rules.arity):
            intervals = [Interval(x - w, x + w / 2, not w) for x, w in zip(operands, widths, strict=True)]
            if rules.bounds and (bounds := rules.bounds(evaluate, *intervals)):
                assert bounds[0] <= result <= bounds[1]
        for degrees in itertools.product([0, 1], repeat=rules.arity):
            if (degree := rules.degree(*map(Unit, degrees))) != MIXED:
                scaled = evaluate(name, *(x * 4**d for x, d in zip(operands, degrees, strict=True)))
                np.testing.assert_equal(scaled, result * 4**degree)
        for position in range(rules.arity if rules.is_polynomial else 0):
            assert np.isnan(evaluate(name, *operands[:position], np.nan, *operands[position + 1 :]))


def test_the_demos_products_agree_in_python_and_in_every_back_end(tmp_path):
    def as_own(product):
        return replace(product, opening=[*product.opening, lambda policy, month, state: None])

    demo = seriatim.Valuation.read(small_demo(tmp_path, scenarios=2))
    plans = {name: plan | {"product": as_own(BUILT_IN[plan["product"]])} for name, plan in demo.plans.items()}
    inforce = pl.read_parquet(demo.inforce).unique("plan", keep="first", maintain_order=True)
    for formulas, rows in checked_rows(demo.replace(plans=plans, inforce=inforce)):
        expected = interpreter.trace(formulas, replace(rows, count=1), 1)
        for name in COMPILED:
            found = BACKENDS[name].trace(formulas, replace(rows, count=1), 1)
            assert found == {
                key: pytest.approx(expected[key], rel=1e-9, abs=1e-7, nan_ok=True) for key in expected
            }
