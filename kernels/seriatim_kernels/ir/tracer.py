"""The tracer, which stands for a number while an event is recorded and adds its arithmetic to the graph.

Where Python would raise an exception, such as on division by zero, the tracer records the condition too.
"""

import functools
import math
import sys
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.ir.branches import Branches, Refusal, is_library, note_text

FUNCTIONS = "min, max, abs, exp, log, sqrt, pow, floor and ceil"

TYPE_TEST = "this value's type cannot be tested; in the projection, every value is a number"

Operator = Callable[["Tracer", Any], "Tracer"]


def _operators(operation: str | Operator) -> tuple[Operator, Operator]:
    """Return an operator's method and its reflected method, such as `__sub__` and `__rsub__`."""

    def apply(one: "Tracer", other: "Tracer") -> "Tracer":
        return one.apply(operation, other) if isinstance(operation, str) else operation(one, other)

    return lambda self, other: apply(self, self.of(other)), lambda self, other: apply(self.of(other), self)


def _dividing(operation: str, by_whole_number: str) -> Operator:
    """Return an operator that divides. It records the second, faster operation where that is as good."""

    def divide(dividend: "Tracer", divisor: "Tracer") -> "Tracer":
        branches, constant = divisor.branches, divisor.constant
        if not branches.in_users_code():
            return dividend.apply(by_whole_number, divisor)
        if not (constant or branches.holds_on_this_path((divisor > 0).node)):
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


def exp(value: "Tracer") -> "Tracer":
    (value > math.log(sys.float_info.max)).raises(OverflowError("math range error"))
    return value.exp()


def log(value: "Tracer", base: "Tracer | None" = None) -> "Tracer":
    if (value.constant or 0) <= 0:
        (value <= 0).raises(ValueError("math domain error"))
    return value.apply("log") if base is None else value.apply("log") / log(base)


def sqrt(value: "Tracer") -> "Tracer":
    (value < 0).raises(ValueError("math domain error"))
    return value.apply("sqrt")


def extreme(operation: str, *values: "Tracer") -> "Tracer":
    """Record `min` or `max`. Python's result for a NaN depends on the order, so a NaN stops the run."""
    result = functools.reduce(lambda one, other: one.apply(operation, other), values)
    if result.branches.may_hold_nan:
        error = ValueError("min or max was given a value that is not a number")
        result.apply("unequal", result).raises(error, catchable=False)
    return result


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Refusal(message)

    return refuse


class Tracer:
    """A node of the graph that behaves like a float. A comparison gives a tracer whose value is 1 or 0."""

    __slots__ = ("branches", "node")

    def __init__(self, branches: Branches, node: int) -> None:
        self.branches = branches
        self.node = node

    @property
    def constant(self) -> float | None:
        return self.branches.graph.nodes[self.node].constant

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

    def __eq__(self, other: object) -> "Tracer":  # type: ignore[override]
        return self.apply("equal", other)

    def __ne__(self, other: object) -> "Tracer":  # type: ignore[override]
        return self.apply("unequal", other)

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

    def __monthly__(self) -> "Tracer":
        return self.apply("monthly")

    # NumPy's functions call the methods of the same name. Unlike those of `math`, they never raise.
    def exp(self) -> "Tracer":
        return self.apply("exp")

    def log(self) -> "Tracer":
        self.branches.may_hold_nan = True
        return self.apply("log")

    def sqrt(self) -> "Tracer":
        self.branches.may_hold_nan = True
        return self.apply("sqrt")

    def __bool__(self) -> bool:
        return self.branches.decide(self.node)

    __index__ = __hash__ = __float__ = __trunc__ = _refusing(
        "this value differs by policy, month or scenario, so it cannot index a list, be looked up in a "
        f"dictionary or a set, count a loop or go to a function other than {FUNCTIONS}; "
        "for a list by policy year, declare an input with by_policy_year=True"
    )
    __round__ = _refusing("round is not available in an event; use math.floor(x + 0.5)")
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refusing(
        "&, |, ^ and ~ are not available in an event; write `and`, `or`, `!=` or `not`"
    )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A library's `isinstance` is told that this is a float. An event's own is refused."""
        modules = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(sys._getframe(1)))
        if is_library(next(module for module in modules if module != "abc")):
            return float
        raise Refusal(TYPE_TEST)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and (hasattr(float, name) or isinstance(vars(np).get(name), np.ufunc)):
            raise Refusal(f"{name} is not available in an event; use arithmetic, {FUNCTIONS}")
        raise AttributeError(f"a number has no {name}")

    def __format__(self, _: str) -> str:
        """Return a placeholder, which is replaced by the value if it appears in the message of a failure."""
        note_text()
        return f"<step {self.node}>"  # Run folders store this form, in the messages of checks.

    def __repr__(self) -> str:
        return format(self)
