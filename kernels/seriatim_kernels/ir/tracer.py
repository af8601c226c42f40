"""The tracer, which stands for a number while an event is recorded and adds its arithmetic to the graph.

Where Python would raise an exception, such as on division by zero, the tracer records the condition too.
"""

import dis
import functools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.dsl.arrays import apply_function, apply_ufunc
from seriatim_kernels.dsl.functions import Recorded, first_recorded, where
from seriatim_kernels.ir.branches import Branches, Refusal, is_library, note_text
from seriatim_kernels.ir.operations import Family

FUNCTIONS = "min, max, abs, round, exp, log, log1p, sqrt, erf, normal_cdf, where, interp or look_up"

_FEW_VALUES, MOST_VALUES = 8, 100_000
"""Up to the first, constants are quicker to choose among than to load. Numba holds no more than the last."""

_VARIES = "this value differs by policy, month or scenario"

TYPE_TEST = "this value's type cannot be tested; in the projection, every value is a number"

Operator = Callable[["Tracer", Any], "Tracer"]


def _operators(operation: str | Operator) -> tuple[Operator, Operator]:
    """Return an operator's method and its reflected method, such as `__sub__` and `__rsub__`."""

    def apply(self: "Tracer", other: Any, reflected: bool = False) -> Any:
        if issubclass(type(other), np.ndarray) and other.ndim:
            return NotImplemented  # The array then applies the operator to each of its elements.
        one, other = (self.of(other), self) if reflected else (self, self.of(other))
        return one.apply(operation, other) if isinstance(operation, str) else operation(one, other)

    return lambda self, other: apply(self, other), lambda self, other: apply(self, other, reflected=True)


def _dividing(operation: str, by_whole_number: str) -> Operator:
    """Return an operator that divides. It records the second, faster operation where that is as good."""

    def divide(dividend: "Tracer", divisor: "Tracer") -> "Tracer":
        branches, constant = divisor.branches, divisor.constant
        if not branches.in_users_code():
            return dividend.apply(by_whole_number, divisor)
        if not (constant or branches.known((divisor > 0).node)):
            (divisor == 0).raises(ZeroDivisionError("division by zero"))
        return dividend.apply(by_whole_number if constant and constant.is_integer() else operation, divisor)

    return divide


def power(base: "Tracer", exponent: "Tracer", invalid: Exception | None = None) -> "Tracer":
    """Record `**`, or `math.pow`, which raises `invalid` where there is no real result."""
    result, positive_base = base.apply("power", exponent), (base.constant or 0) > 0
    if not base.branches.in_users_code():
        return result
    if not positive_base and (exponent.constant is None or exponent.constant < 0):
        ((base == 0) * (exponent < 0)).raises(invalid or ZeroDivisionError("0 has no negative power"))
    if not positive_base and (exponent.constant is None or not exponent.constant.is_integer()):
        # Python's ** gives a complex number here, so there is no exception for an event to catch.
        error = invalid or ValueError("a negative number has no fractional power")
        ((base < 0) * (exponent != exponent.apply("floor"))).raises(error, catchable=bool(invalid))
    if exponent.constant is None:
        (abs(result) == math.inf).raises(OverflowError("a power is too large"))
    return result


def _checked(operation: str, is_invalid: Callable[[Any], Any], error: Exception) -> Callable[..., Any]:
    """Return a function of `math`, which raises an error for some values."""

    def function(value: "Tracer") -> "Tracer":
        is_invalid(value).raises(type(error)(*error.args))
        return value.apply(operation)

    return function


def _log(value: "Tracer", base: "Tracer | None" = None) -> "Tracer":
    if (value.constant or 0) <= 0:
        (value <= 0).raises(ValueError(*_DOMAIN.args))
    return value.apply("log") if base is None else value.apply("log") / _log(base)


def _logical(symbol: str, combine: Callable[..., "Tracer"]) -> Callable[..., "Tracer"]:
    """Return an operator on conditions. On other numbers, Python's would work on bits or raise an error."""

    def operator(*operands: "Tracer") -> "Tracer":
        if not all(each.is_condition for each in operands):
            raise Refusal(
                f"{symbol} takes only comparisons and flags; put each comparison in brackets, as in "
                "(x > 0) & (y < 1), and test a number with `!= 0`"
            )
        return combine(*operands)

    return operator


def extreme(operation: str, *values: "Tracer") -> "Tracer":
    """Record `min` or `max`. Python's result for a NaN depends on the order, so a NaN stops the run."""
    result = functools.reduce(lambda one, other: one.apply(operation, other), values)
    if result.branches.may_hold_nan:
        error = ValueError("min or max was given a value that is not a number")
        result.apply("unequal", result).raises(error, catchable=False)
    return result


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise Refusal(message)

    return refuse


def unavailable(name: str) -> Callable[..., NoReturn]:
    return _refusing(f"{name} is not available in an event; write it with arithmetic, {FUNCTIONS}")


def _applying(operation: str, may_give_nan: bool = False) -> Callable[..., "Tracer"]:
    def function(first: "Tracer", *others: "Tracer") -> "Tracer":
        first.branches.may_hold_nan |= may_give_nan
        return first.apply(operation, *others)

    return function


_DOMAIN, _RANGE = ValueError("math domain error"), OverflowError("math range error")
_LARGEST_EXPONENT = math.log(sys.float_info.max)

_SHARED: dict[str, Callable[..., Any]] = {
    **{name: _applying(name) for name in ("erf", "erfc", "tanh")},
    "fabs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}

MATH = _SHARED | {
    "exp": _checked("exp", lambda x: x > _LARGEST_EXPONENT, _RANGE),
    "expm1": _checked("expm1", lambda x: x > _LARGEST_EXPONENT, _RANGE),
    "log": _log,
    "log1p": _checked("log1p", lambda x: x <= -1, _DOMAIN),
    "log10": _checked("log10", lambda x: x <= 0, _DOMAIN),
    "sqrt": _checked("sqrt", lambda x: x < 0, _DOMAIN),
    "pow": lambda a, b: power(a, b, ValueError(*_DOMAIN.args)),
}
"""Each function of `math` has a replacement that records it."""

_UFUNCS: dict[str, Callable[..., Any]] = _SHARED | {
    **{name: _applying(name) for name in ("exp", "expm1", "rint")},
    **{name: _applying(name, may_give_nan=True) for name in ("log", "log1p", "log10", "sqrt")},
    "maximum": _applying("larger"),
    "minimum": _applying("smaller"),
    "fmax": lambda a, b: where((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: where((a <= b) | (b != b), a, b),
    "square": lambda x: x * x,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "logical_not": lambda x: x == 0,
    "invert": lambda x: ~x,
    "ndtr": _applying("normal_cdf"),
    "expit": lambda x: x.of(1).apply("divide", 1 + (-x).apply("exp")),
}
"""These record the ufuncs of NumPy and SciPy that are not operators. Unlike `math`'s, they never raise."""


class Tracer(Recorded):
    """A node of the graph that behaves like a float. A comparison gives a tracer whose value is 1 or 0."""

    __slots__ = ("branches", "node")

    def __init__(self, branches: Branches, node: int) -> None:
        self.branches = branches
        self.node = node

    @property
    def constant(self) -> float | None:
        return self.branches.graph.nodes[self.node].constant

    @property
    def is_condition(self) -> bool:
        """Whether the value is a bool in plain Python."""
        node = self.branches.graph.nodes[self.node]
        if node.family is Family.BRANCH:
            return all(Tracer(self.branches, side).is_condition for side in node.operands[1:])
        is_bool = (node.rules if node.operands else node.source).result is bool
        return is_bool or node.constant in (0, 1) or self.node in self.branches.flags

    def of(self, value: object) -> "Tracer":
        """Return a number, or another tracer, as a tracer of the same graph."""
        if type(value) is np.ndarray and not value.ndim:  # This is what np.where returns.
            value = value.item()
        if isinstance(value, Tracer):
            if value.branches is not self.branches:
                raise Refusal("a value was kept from an earlier run; keep what carries on in the state")
            return value
        if not isinstance(value, Real | np.bool_):
            hint = "; events see a choice as its number" if isinstance(value, str) else ""
            raise Refusal(f"{value!r} is not a number{hint}")
        return Tracer(self.branches, self.branches.graph.constant(float(value)))

    def apply(self, operation: str, *others: object) -> "Tracer":
        operands = [self.of(operand).node for operand in (self, *others)]
        return Tracer(self.branches, self.branches.graph.add(operation, *operands))

    def take(self, values: Sequence[Any]) -> "Tracer":
        """Return the value at this position."""
        if len(values) > MOST_VALUES:
            raise Refusal(f"a table in an event holds at most {MOST_VALUES:,} values")
        if len(values) > _FEW_VALUES and first_recorded(values) is None:
            name = " ".join(repr(float(value)) for value in values)
            return Tracer(self.branches, self.branches.graph.add("array", name=name)).apply("element", self)
        found = self.of(values[-1])
        for position in reversed(range(len(values) - 1)):
            found = (self == position).apply("choose", values[position], found)
        return found

    def ufunc(self, name: str, *others: "Tracer") -> "Tracer":
        return self.of(_UFUNCS.get(name, unavailable(name))(self, *others))

    def raises(self, error: Exception, catchable: bool = True) -> None:
        """Record that Python raises this error wherever this condition holds."""
        if self.branches.in_users_code():
            self.branches.fail_if(self.node, error, catchable)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators(_dividing("divide", "divide"))
    __floordiv__, __rfloordiv__ = _operators(_dividing("floor_divide", "quotient"))
    __mod__, __rmod__ = _operators(_dividing("modulo", "remainder"))
    __pow__, __rpow__ = _operators(power)
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("at_most")

    __eq__, __ne__ = _operators("equal")[0], _operators("unequal")[0]  # type: ignore[assignment]
    __and__, __rand__ = _operators(_logical("&", lambda a, b: a.apply("choose", b, 0)))
    __or__, __ror__ = _operators(_logical("|", lambda a, b: a.apply("choose", 1, b)))
    __xor__, __rxor__ = _operators(_logical("^", lambda a, b: a != b))
    __invert__ = _logical("~", lambda a: a.apply("choose", 0, 1))
    __array_ufunc__ = apply_ufunc
    __array_function__ = apply_function

    def __divmod__(self, other: object) -> tuple["Tracer", "Tracer"]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple["Tracer", "Tracer"]:
        return divmod(self.of(other), self)

    def __neg__(self) -> "Tracer":
        return self.apply("negate")

    def __pos__(self) -> "Tracer":
        return self

    def __abs__(self) -> "Tracer":
        return self.apply("absolute")

    def __floor__(self) -> "Tracer":
        return self.apply("floor")

    def __ceil__(self) -> "Tracer":
        return -(-self).apply("floor")

    def __trunc__(self) -> "Tracer":
        return (self < 0).apply("choose", math.ceil(self), math.floor(self))

    def __round__(self, digits: int | None = None) -> "Tracer":
        if digits:  # Python rounds the decimal digits exactly, which no formula can.
            raise Refusal(f"round(x, {digits}) is not available in an event; write np.round(x, {digits})")
        return self.apply("rint")

    def __bool__(self) -> bool:
        return self.branches.decide(self.node)

    def __index__(self) -> int:
        """Return a whole number that `if`s have chosen among constants. Refuse any other value."""
        nodes = self.branches.graph.nodes
        node = nodes[self.node]
        while node.family is Family.BRANCH:
            node = nodes[node.operands[1 if self.branches.decide(node.operands[0]) else 2]]
        if node is nodes[self.node] or node.constant is None or not node.constant.is_integer():
            raise Refusal(
                f"{_VARIES}, so it cannot index a list or count a loop; index an Array([...]), "
                "use look_up(x, keys, values), or loop a fixed number of times with an `if` inside"
            )
        return int(node.constant)

    __hash__ = _refusing(
        f"{_VARIES}, so it cannot be a key of a dictionary or a set; use look_up(x, keys, values)"
    )
    __int__ = _refusing(f"{_VARIES}, so int() cannot take it; write math.trunc(x) or math.floor(x)")
    __float__ = _refusing(
        f"{_VARIES}, so neither float() nor a library that needs a real number can take it; leave out "
        f"float(), keep several values in a list or an Array, and compute with arithmetic, {FUNCTIONS}"
    )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A library's `isinstance` is told that this is a float. An event's own is refused."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        asking = next(frame for frame in frames if frame.f_globals.get("__name__") != "abc")
        # NumPy's compiled code asks too, from the event's own frame.
        is_written = {"isinstance", "__class__"}.intersection(asking.f_code.co_names) or (
            dis.opname[asking.f_code.co_code[asking.f_lasti]] == "MATCH_CLASS"
        )
        if not is_written or is_library(str(asking.f_globals.get("__name__"))):
            return float
        raise Refusal(TYPE_TEST)

    def __getattr__(self, name: str) -> Any:
        """Return a ufunc as a method, which is how NumPy calls it on an array of objects."""
        if name in _UFUNCS:
            return functools.partial(_UFUNCS[name], self)
        if not name.startswith("_") and (hasattr(float, name) or isinstance(vars(np).get(name), np.ufunc)):
            unavailable(name)()
        raise AttributeError(f"a number has no {name}")

    def __format__(self, _: str) -> str:
        """Return a placeholder, which is replaced by the value if it appears in the message of a failure."""
        note_text()
        return f"<step {self.node}>"  # Run folders store this form, in the messages of checks.

    def __repr__(self) -> str:
        return format(self)
