"""The table of operations: everything that the engine knows about each kind of node in a graph.

To add an operation, add one entry to OPERATIONS. Simplification, the unit checks, the interpreter and the
back ends all read their rules from it. Run folders store the names, so a name never changes its meaning.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Family(Enum):
    """What an operation does with its operands, for the passes that look for patterns in a graph."""

    KEEPS_PERIOD = auto()
    """An annual rate is still annual afterwards, as it is after addition."""
    LIMIT = auto()
    PRODUCT = auto()
    RATIO = auto()
    REMAINDER = auto()
    TWELFTH_ROOT = auto()
    ORDER = auto()
    EQUALITY = auto()
    BRANCH = auto()
    """The first operand is a condition, which picks the second or the third."""
    OTHER = auto()


@dataclass(frozen=True)
class Operation:
    """An operation on earlier nodes. An optional rule that is left out only forgoes an optimisation."""

    arity: int
    family: Family
    evaluate: Callable[..., Any]
    """The reference result, from NumPy arrays. It is NaN or infinite where Python would raise."""
    code: Mapping[str, str]
    """The code for each compiled back end, in which {0}, {1} and {2} stand for the operands.

    For the CPU, it is the name of an LLVM intrinsic or an expression over backends/cpu/arithmetic.py.
    """
    degree: Callable[..., "Degree"]
    """The unit rule, which gives the result's degree from a `Unit` for each operand."""
    result: type[float] | type[bool] = float
    """Every value is held as a float, so a bool is 1 or 0."""
    bounds: Callable[..., tuple[Any, Any] | None] | None = None
    """This gives the result's lowest and highest value from an `Interval` for each operand.

    Its first argument applies an operation by name, so that the same rule can give numbers or code.
    """
    is_polynomial: bool = False
    """Whether it only adds and multiplies, so that a NaN in any operand always reaches the result."""
    linear: Callable[..., Sequence[float] | None] | None = None
    """Where the result is linear, this gives its derivative by each operand.

    Like the next two rules, it takes each operand's value, or None for one that is not a known constant.
    """
    is_zero: Callable[..., object] | None = None
    """This says whether the known operands make the result 0."""
    equals: Callable[..., int | None] | None = None
    """This gives the position of an operand that the result equals, if the known operands decide that."""


class Interval(NamedTuple):
    low: Any
    high: Any
    is_point: bool = False
    """Whether the two ends are known to be the same."""


def _monotonic(operation: str, apply: Callable[..., Any], a: Interval, b: Interval) -> tuple[Any, Any]:
    return apply(operation, a.low, b.low), apply(operation, a.high, b.high)


def _scaled(apply: Callable[..., Any], a: Interval, b: Interval) -> tuple[Any, Any] | None:
    if not (a.is_point or b.is_point):
        return None
    ends = _monotonic("multiply", apply, a, b)
    return apply("smaller", *ends), apply("larger", *ends)


Degree = float | None
"""A value has degree d if k times the policies make it k ** d times as large. Zero fits any, and has None."""

MIXED = math.inf
"""The degree of a value that has no single degree, such as a total plus an amount per policy."""


class Unit(NamedTuple):
    degree: Degree
    constant: float = math.nan
    """The operand's value, if it is a constant."""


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


def _comparison(name: str, family: Family, holds: Callable[..., Any]) -> Operation:
    return Operation(
        2,
        family,
        lambda a, b: 1.0 * holds(a, b),
        {"cpu": name + "({0}, {1})"},
        degree=lambda a, b: MIXED if _alike(a, b) == MIXED else 0,
        result=bool,
    )


# A quotient may round up to a whole number. The remainder, which multiply_add finds exactly, then shows it.
_REST = "multiply_add(negate(floor(divide({0}, {1}))), {1}, {0})"
_OVERSHOT = "less(multiply(" + _REST + ", {1}), 0.0)"

OPERATIONS = {
    "negate": Operation(
        1,
        Family.KEEPS_PERIOD,
        np.negative,
        {"cpu": "negate({0})"},
        _alike,
        is_polynomial=True,
        linear=lambda a: (-1,),
    ),
    "add": Operation(
        2,
        Family.KEEPS_PERIOD,
        np.add,
        {"cpu": "add({0}, {1})"},
        _alike,
        is_polynomial=True,
        linear=lambda a, b: (1, 1),
        equals=lambda a, b: 0 if b == 0 else 1 if a == 0 else None,
    ),
    "subtract": Operation(
        2,
        Family.KEEPS_PERIOD,
        np.subtract,
        {"cpu": "subtract({0}, {1})"},
        _alike,
        is_polynomial=True,
        linear=lambda a, b: (1, -1),
        equals=lambda a, b: 0 if b == 0 else None,
    ),
    "multiply": Operation(
        2,
        Family.PRODUCT,
        np.multiply,
        {"cpu": "multiply({0}, {1})"},
        _times,
        bounds=_scaled,
        is_polynomial=True,
        is_zero=lambda a, b: 0 in (a, b),
        equals=lambda a, b: 0 if b == 1 else 1 if a == 1 else None,
    ),
    # A back end may round this once or twice. Only a half counts as linear, since halving is exact.
    "multiply_add": Operation(
        3,
        Family.KEEPS_PERIOD,
        lambda a, b, c: a * b + c,
        {"cpu": "llvm.fma"},
        lambda a, b, c: _alike(Unit(_times(a, b)), c),
        is_polynomial=True,
        linear=lambda a, b, c: (0.5, 0, 1) if b == 0.5 else None,
        equals=lambda a, b, c: 2 if 0 in (a, b) else None,
    ),
    "divide": Operation(
        2,
        Family.RATIO,
        np.divide,
        {"cpu": "divide({0}, {1})"},
        partial(_times, power=-1),
        is_zero=lambda a, b: a == 0 and b,
    ),
    "floor_divide": Operation(
        2,
        Family.OTHER,
        np.floor_divide,
        {"cpu": "subtract(floor(divide({0}, {1})), " + _OVERSHOT + ")"},
        _unitless,
    ),
    "modulo": Operation(
        2, Family.REMAINDER, np.mod, {"cpu": f"multiply_add({_OVERSHOT}, {{1}}, {_REST})"}, _unitless
    ),
    # These are faster forms of the last two, and equal them if the divisor is a whole number.
    "quotient": Operation(
        2, Family.OTHER, lambda a, b: np.floor(a / b), {"cpu": "floor(divide({0}, {1}))"}, _unitless
    ),
    "remainder": Operation(
        2,
        Family.REMAINDER,
        lambda a, b: a - b * np.floor(a / b),
        {"cpu": "subtract({0}, multiply({1}, floor(divide({0}, {1}))))"},
        _unitless,
    ),
    "absolute": Operation(1, Family.KEEPS_PERIOD, np.abs, {"cpu": "llvm.fabs"}, _alike),
    "floor": Operation(1, Family.OTHER, np.floor, {"cpu": "llvm.floor"}, _unitless),
    "exp": Operation(1, Family.KEEPS_PERIOD, np.exp, {"cpu": "llvm.exp"}, _unitless),
    "log": Operation(1, Family.KEEPS_PERIOD, np.log, {"cpu": "llvm.log"}, _unitless),
    "sqrt": Operation(1, Family.OTHER, np.sqrt, {"cpu": "llvm.sqrt"}, partial(_times, Unit(0), power=0.5)),
    "power": Operation(
        2,
        Family.OTHER,
        np.power,
        {"cpu": "llvm.pow"},
        lambda a, b: _times(Unit(0), a, b.constant) if b.constant > 0 else _unitless(a, b),
    ),
    "monthly": Operation(
        1,
        Family.TWELFTH_ROOT,
        lambda rate: 1 - (1 - np.minimum(rate, 1)) ** (1 / 12),
        {"cpu": "monthly({0})"},
        _unitless,
    ),
    # Unlike Python's max and min, these two pass a NaN on, so that it is caught.
    "larger": Operation(
        2, Family.LIMIT, np.maximum, {"cpu": "llvm.maximum"}, _alike, bounds=partial(_monotonic, "larger")
    ),
    "smaller": Operation(
        2, Family.LIMIT, np.minimum, {"cpu": "llvm.minimum"}, _alike, bounds=partial(_monotonic, "smaller")
    ),
    "less": _comparison("less", Family.ORDER, np.less),
    "at_most": _comparison("at_most", Family.ORDER, np.less_equal),
    "equal": _comparison("equal", Family.EQUALITY, np.equal),
    "unequal": _comparison("unequal", Family.EQUALITY, np.not_equal),
    "choose": Operation(
        3,
        Family.BRANCH,
        lambda condition, a, b: np.where(condition != 0, a, b),
        {"cpu": "choose({0}, {1}, {2})"},
        lambda condition, a, b: MIXED if condition.degree == MIXED else _alike(a, b),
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
    """Whether it depends on the insured's age."""
    names_input: bool = False
    """Whether the node's name is the key of one of the product's inputs."""
    result: type[float] | type[bool] = float


SOURCES = {
    "constant": Source(Varies.BY_POLICY),
    "input": Source(Varies.BY_POLICY, names_input=True),
    "balance": Source(Varies.BY_MONTH),
    "q": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "at_age": Source(Varies.BY_YEAR, by_age=True, names_input=True),
    "at_previous_age": Source(Varies.BY_YEAR, by_age=True, names_input=True),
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
