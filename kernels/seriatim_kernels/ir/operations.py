"""The table of operations, which holds everything that the engine knows about each kind of node.

To add an operation, add one entry to OPERATIONS. Simplification, differentiation, the unit checks, the
interpreter and the back ends all read their rules from it. Run folders store the names, so a name never
changes its meaning.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Degree = float | None
"""A value has degree d if k times the policies make it k ** d times as large. Zero fits any, and has None."""

MIXED = math.inf
"""This is the degree of a value that has no single one, such as a total plus an amount per policy."""


class Family(Enum):
    """What an operation does with its operands, for the passes that look for patterns in a graph."""

    KEEPS_PERIOD = auto()  # An annual rate is still annual afterwards, as it is after addition.
    LIMIT = auto()
    PRODUCT = auto()
    RATIO = auto()
    REMAINDER = auto()
    TWELFTH_ROOT = auto()
    ORDER = auto()
    EQUALITY = auto()
    BRANCH = auto()  # The first operand is a condition, which picks the second or the third.
    PIECE = auto()  # This picks a piece of a continuous function, so a step in it is no jump.
    OTHER = auto()


class Operation(NamedTuple):
    """An operation on earlier nodes. Leaving out one of the last four rules only forgoes an optimisation."""

    arity: int
    evaluate: Callable[..., Any]
    """This is the reference, on NumPy arrays. It gives NaN or infinity where Python would raise."""
    code: str
    """This names a function of LLVM, libm or the back ends, or is an expression in {0}, {1} and {2}."""
    degree: Callable[..., Degree]
    """The unit rule gives the result's degree from a `Unit` for each operand."""
    family: Family = Family.OTHER
    result: type[float] | type[bool] = float  # Every value is held as a float, so a bool is 1 or 0.
    derivative: Callable[..., Any] | None = None
    """This gives the result's tangent from the result, the operands and then their tangents, each a `Term`
    of derivatives.py. An operation without it is a step function."""
    bounds: Callable[..., tuple[Any, Any] | None] | None = None
    """This bounds the result, given a function that applies an operation and each operand's `Interval`."""
    # These three take each operand's value, or None for one that is not a known constant.
    linear: Callable[..., Sequence[float] | None] | None = None
    """Where the result is linear, this gives its derivative by each operand."""
    is_zero: Callable[..., object] | None = None
    equals: Callable[..., int | None] | None = None
    """This gives the position of an operand that the result equals."""

    @property
    def is_polynomial(self) -> bool:
        """Whether it only adds and multiplies, so that a NaN in any operand reaches the result."""
        return self.linear is not None or self.family is Family.PRODUCT


class Interval(NamedTuple):
    low: Any
    high: Any
    is_point: bool = False


class Unit(NamedTuple):
    degree: Degree
    constant: float = math.nan


def _monotonic(operation: str, apply: Callable[..., Any], a: Interval, b: Interval) -> tuple[Any, Any]:
    return apply(operation, a.low, b.low), apply(operation, a.high, b.high)


def _scaled(apply: Callable[..., Any], a: Interval, b: Interval) -> tuple[Any, Any] | None:
    if not (a.is_point or b.is_point):
        return None
    ends = _monotonic("multiply", apply, a, b)
    return apply("smaller", *ends), apply("larger", *ends)


def common_degree(degrees: Iterable[Degree]) -> Degree:
    found = set(degrees) - {None}
    return MIXED if len(found) > 1 else next(iter(found), None)


def _alike(*terms: Unit) -> Degree:
    # A tiny constant, as in `max(state.policies, 1e-9)`, only keeps a division defined.
    return common_degree(None if abs(term.constant) <= 1e-6 else term.degree for term in terms)


def _unitless(*operands: Unit) -> Degree:
    return common_degree([0, *(operand.degree for operand in operands)])


def _times(a: Unit, b: Unit, power: float = 1) -> Degree:
    if a.degree is None or b.degree is None:
        return None
    return MIXED if MIXED in (a.degree, b.degree) else a.degree + power * b.degree


def _sum(code: str, evaluate: Callable[..., Any], *signs: int, **rules: Any) -> Operation:
    rules |= {"linear": lambda *_: signs, "derivative": lambda _, *terms: evaluate(*terms[len(signs) :])}
    return Operation(len(signs), evaluate, code, _alike, Family.KEEPS_PERIOD, **rules)


def _limit(name: str, evaluate: Callable[..., Any], code: str, wins: Callable[..., Any]) -> Operation:
    def derivative(_: Any, a: Any, b: Any, da: Any, db: Any) -> Any:
        # In a tie, the tangents decide which operand is about to win.
        return wins(a, b).choose(da, wins(b, a).choose(db, da.apply(name, db)))

    return Operation(2, evaluate, code, _alike, Family.LIMIT, float, derivative, partial(_monotonic, name))


def _comparison(code: str, holds: Callable[..., Any], family: Family) -> Operation:
    def degree(a: Unit, b: Unit) -> Degree:
        return MIXED if _alike(a, b) == MIXED else 0

    return Operation(2, lambda a, b: 1.0 * holds(a, b), code, degree, family, bool)


def _function(
    code: str, evaluate: Callable[..., Any], slope: Callable[..., Any] | None, family: Family = Family.OTHER
) -> Operation:
    """Return a function y of one operand x, whose `slope` is given in terms of x and y."""
    derivative = slope and (lambda y, x, dx: slope(x, y) * dx)
    return Operation(1, evaluate, code, _unitless, family, derivative=derivative)


def _power_derivative(y: Any, a: Any, b: Any, da: Any, db: Any) -> Any:
    # At a base of 0 a slope may be infinite, and must then not spoil a tangent of 0.
    return da.choose(b * a.apply("power", b - 1) * da, 0) + y.choose(y * a.apply("log"), 0) * db


def _erf_slope(x: Any, _: Any) -> Any:
    return 2 / math.sqrt(math.pi) * (-x * x).apply("exp")


def _element(array: Any, position: Any) -> Any:
    found = np.take(array, np.nan_to_num(position).clip(0, np.size(array) - 1).astype(int))
    return np.where(np.isnan(position), np.nan, found)


_erf, _erfc = (np.vectorize(each, otypes=[float]) for each in (math.erf, math.erfc))

# Compiled code does not check bounds, so the position is clipped, and a NaN reads the first element.
_CLIPPED = "choose(less(0.0, {1}), smaller({1}, {0}.size - 1.0), 0.0)"

_QUOTIENT = "floor(divide({0}, {1}))"
# A quotient may round up to a whole number. The remainder, which multiply_add finds exactly, then shows it.
_REST = f"multiply_add(negate({_QUOTIENT}), {{1}}, {{0}})"
_OVERSHOT = f"less(multiply({_REST}, {{1}}), 0.0)"

OPERATIONS = {
    "negate": _sum("negate", operator.neg, -1),
    "add": _sum("add", operator.add, 1, 1, equals=lambda a, b: 0 if b == 0 else 1 if a == 0 else None),
    "subtract": _sum("subtract", operator.sub, 1, -1, equals=lambda a, b: 0 if b == 0 else None),
    "multiply": Operation(
        2,
        np.multiply,
        "multiply",
        _times,
        Family.PRODUCT,
        derivative=lambda _, a, b, da, db: da * b + a * db,
        bounds=_scaled,
        is_zero=lambda a, b: 0 in (a, b),
        equals=lambda a, b: 0 if b == 1 else 1 if a == 1 else None,
    ),
    # A back end may round this once or twice. Only a half counts as linear, since halving is exact.
    "multiply_add": Operation(
        3,
        lambda a, b, c: a * b + c,
        "llvm.fma",
        lambda a, b, c: _alike(Unit(_times(a, b)), c),
        Family.KEEPS_PERIOD,
        derivative=lambda _, a, b, c, da, db, dc: da * b + (a * db + dc),
        linear=lambda a, b, c: (0.5, 0, 1) if b == 0.5 else None,
        equals=lambda a, b, c: 2 if 0 in (a, b) else None,
    ),
    "divide": Operation(
        2,
        np.divide,
        "divide",
        partial(_times, power=-1),
        Family.RATIO,
        derivative=lambda y, a, b, da, db: (da - y * db) * (1 / b),  # All the tangents share one division.
        is_zero=lambda a, b: a == 0 and b,
    ),
    "floor_divide": Operation(2, np.floor_divide, f"subtract({_QUOTIENT}, {_OVERSHOT})", _unitless),
    "modulo": Operation(
        2,
        np.mod,
        f"multiply_add({_OVERSHOT}, {{1}}, {_REST})",
        _unitless,
        Family.REMAINDER,
        derivative=lambda _, a, b, da, db: da - a.apply("floor_divide", b) * db,
    ),
    # These are faster forms of the last two, and equal them if the divisor is a whole number.
    "quotient": Operation(2, lambda a, b: np.floor(a / b), _QUOTIENT, _unitless),
    "remainder": Operation(
        2,
        lambda a, b: a - b * np.floor(a / b),
        f"subtract({{0}}, multiply({{1}}, {_QUOTIENT}))",
        _unitless,
        Family.REMAINDER,
        derivative=lambda _, a, b, da, db: da - a.apply("quotient", b) * db,
    ),
    "absolute": Operation(
        1,
        np.abs,
        "llvm.fabs",
        _alike,
        Family.KEEPS_PERIOD,
        derivative=lambda _, x, dx: (x > 0).choose(dx, (x < 0).choose(-dx, abs(dx))),
    ),
    "floor": _function("llvm.floor", np.floor, None),
    "rint": _function("llvm.rint", np.rint, None),
    "exp": _function("llvm.exp", np.exp, lambda x, y: y, Family.KEEPS_PERIOD),
    "expm1": _function("libm.expm1", np.expm1, lambda x, y: y + 1, Family.KEEPS_PERIOD),
    "log": _function("llvm.log", np.log, lambda x, y: 1 / x, Family.KEEPS_PERIOD),
    "log1p": _function("libm.log1p", np.log1p, lambda x, y: 1 / (1 + x), Family.KEEPS_PERIOD),
    "log10": _function("llvm.log10", np.log10, lambda x, y: 1 / math.log(10) / x),
    "tanh": _function("libm.tanh", np.tanh, lambda x, y: 1 - y * y),
    "erf": _function("libm.erf", _erf, _erf_slope),
    "erfc": _function("libm.erfc", _erfc, lambda x, y: -_erf_slope(x, y)),
    "normal_cdf": _function(
        "normal_cdf", lambda x: _erfc(-x / math.sqrt(2)) / 2, lambda x, y: x.apply("normal_pdf")
    ),
    "normal_pdf": _function(
        "normal_pdf", lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi), lambda x, y: -x * y
    ),
    # The first operand is always an "array" node, and nothing else reads one.
    "element": Operation(
        2, _element, f"choose(equal({{1}}, {{1}}), look_up({{0}}, {_CLIPPED}), NAN)", _unitless
    ),
    "piece": Operation(1, np.positive, "{0}", _unitless, Family.PIECE),
    "sqrt": Operation(
        1,
        np.sqrt,
        "llvm.sqrt",
        partial(_times, Unit(0), power=0.5),
        derivative=lambda y, _, dx: dx.choose(0.5 / y * dx, 0),
    ),
    "power": Operation(
        2,
        np.power,
        "llvm.pow",
        lambda a, b: _times(Unit(0), a, b.constant) if b.constant > 0 else _unitless(a, b),
        derivative=_power_derivative,
    ),
    "monthly": _function(
        "monthly",
        lambda q: 1 - (1 - np.minimum(q, 1)) ** (1 / 12),
        lambda q, y: (q < 1).choose((1 - y) / (12 - 12 * q), 0),
        Family.TWELFTH_ROOT,
    ),
    # Unlike Python's max and min, these two pass a NaN on, so that it is caught.
    "larger": _limit("larger", np.maximum, "llvm.maximum", operator.gt),
    "smaller": _limit("smaller", np.minimum, "llvm.minimum", operator.lt),
    "less": _comparison("less", np.less, Family.ORDER),
    "at_most": _comparison("at_most", np.less_equal, Family.ORDER),
    "equal": _comparison("equal", np.equal, Family.EQUALITY),
    "unequal": _comparison("unequal", np.not_equal, Family.EQUALITY),
    "choose": Operation(
        3,
        lambda condition, a, b: np.where(condition != 0, a, b),
        "choose",
        lambda condition, a, b: MIXED if condition.degree == MIXED else _alike(a, b),
        Family.BRANCH,
        derivative=lambda _, condition, a, b, __, da, db: condition.choose(da, db),
        bounds=lambda apply, _, a, b: (apply("smaller", a.low, b.low), apply("larger", a.high, b.high)),
        equals=lambda condition, a, b: None if condition is None else 1 if condition else 2,
    ),
}


class Varies(IntEnum):
    """How often a value changes, which decides the loop in which a kernel computes it."""

    BY_POLICY = 0
    BY_YEAR = 1
    BY_MONTH = 2
    BY_SCENARIO = 3


class Source(NamedTuple):
    """A kind of node that has no operands. It reads the data that the node's `name` identifies."""

    varies: Varies
    """This is the least that it varies: an input may be by policy year, and a balance by scenario."""
    by_age: bool = False
    names_input: bool = False  # The node's name is then the key of one of the product's inputs.
    result: type[float] | type[bool] = float


SOURCES = {
    "constant": Source(Varies.BY_POLICY),
    "array": Source(Varies.BY_POLICY),  # Its name is its constants, with spaces between them.
    "input": Source(Varies.BY_POLICY, names_input=True),
    "balance": Source(Varies.BY_MONTH),
    "q": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "at_age": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "at_previous_age": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "compounded": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "series": Source(Varies.BY_SCENARIO),
    "total_return": Source(Varies.BY_SCENARIO, names_input=True),
}
"""Each back end reads these in its own way, since it lays out the data. A "clock" node is in CLOCKS."""

CLOCKS = {
    "index": Source(Varies.BY_MONTH),
    "valuation_time": Source(Varies.BY_YEAR),
    "policy_month": Source(Varies.BY_MONTH),
    "policy_year": Source(Varies.BY_YEAR),
    "age": Source(Varies.BY_YEAR, by_age=True),
    "at_last_age": Source(Varies.BY_YEAR, by_age=True, result=bool),
    "anniversary_time": Source(Varies.BY_YEAR),
}
"""The names that a "clock" node may have. `Month` says what each means."""
