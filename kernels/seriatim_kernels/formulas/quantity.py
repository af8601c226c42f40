"""The stand-in for a number while an event is recorded. It does what a float does, or refuses."""

import functools
import math
import sys
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.formulas.branches import Branches, Refusal, note_text
from seriatim_kernels.formulas.places import is_library

Operator = Callable[["Quantity", Any], "Quantity"]

FUNCTIONS = "min, max, abs, exp, log, sqrt, pow, floor and ceil"
TYPE_TEST = "this value's type cannot be tested; in the projection, every value is a number"


def _both_ways(operation: str | Operator) -> tuple[Operator, Operator]:
    def apply(one: "Quantity", other: "Quantity") -> "Quantity":
        return one.apply(operation, other) if isinstance(operation, str) else operation(one, other)

    return lambda self, other: apply(self, self.of(other)), lambda self, other: apply(self.of(other), self)


def _dividing(operation: str, by_whole_number: str) -> Operator:
    def divide(dividend: "Quantity", divisor: "Quantity") -> "Quantity":
        branches, constant = divisor.branches, divisor.constant
        if not branches.in_users_code():
            return dividend.apply(by_whole_number, divisor)
        if not (constant or branches.is_known((divisor > 0).step)):
            (divisor == 0).raises(ZeroDivisionError("division by zero"))
        return dividend.apply(by_whole_number if constant and constant.is_integer() else operation, divisor)

    return divide


def power(base: "Quantity", exponent: "Quantity", invalid: Exception | None = None) -> "Quantity":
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


def exp(value: "Quantity") -> "Quantity":
    (value > math.log(sys.float_info.max)).raises(OverflowError("math range error"))
    return value.exp()


def log(value: "Quantity", base: "Quantity | None" = None) -> "Quantity":
    if (value.constant or 0) <= 0:
        (value <= 0).raises(ValueError("math domain error"))
    return value.apply("log") if base is None else value.apply("log") / log(base)


def sqrt(value: "Quantity") -> "Quantity":
    (value < 0).raises(ValueError("math domain error"))
    return value.apply("sqrt")


def extreme(operation: str, *values: "Quantity") -> "Quantity":
    """Record `min` or `max`. Python's result for a NaN depends on the order, so that stops the run."""
    result = functools.reduce(lambda one, other: one.apply(operation, other), values)
    if result.branches.may_hold_nan:
        error = ValueError("min or max was given a value that is not a number")
        result.apply("unequal", result).raises(error, catchable=False)
    return result


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Refusal(message)

    return refuse


class Quantity:
    """Notes the arithmetic done on it. Truth is 1 or 0."""

    __slots__ = ("branches", "step")

    def __init__(self, branches: Branches, step: int) -> None:
        self.branches = branches
        self.step = step

    @property
    def constant(self) -> float | None:
        return self.branches.graph.value_of(self.step)

    def of(self, value: object) -> "Quantity":
        """Any number as a quantity of the same recording."""
        if type(value) is np.ndarray and not value.ndim:  # as np.where gives
            value = value.item()
        if isinstance(value, Quantity):
            if value.branches is not self.branches:
                raise Refusal("a value was kept from an earlier run; keep what carries on in the state")
            return value
        if not isinstance(value, Real | np.bool_):
            mend = "; events see a choice as its number" if isinstance(value, str) else ""
            raise Refusal(f"{value!r} is not a number{mend}")
        return Quantity(self.branches, self.branches.graph.constant(float(value)))

    def apply(self, operation: str, *others: object) -> "Quantity":
        operands = [self.of(operand).step for operand in (self, *others)]
        return Quantity(self.branches, self.branches.graph.add(operation, *operands))

    def raises(self, error: Exception, catchable: bool = True) -> None:
        """Record that Python raises this error wherever this condition holds."""
        if self.branches.in_users_code():
            self.branches.fail_if(self.step, error, catchable)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways(_dividing("divide", "divide"))
    __floordiv__, __rfloordiv__ = _both_ways(_dividing("floor_divide", "quotient"))
    __mod__, __rmod__ = _both_ways(_dividing("modulo", "remainder"))
    __pow__, __rpow__ = _both_ways(power)
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("at_most")

    def __eq__(self, other: object) -> "Quantity":  # type: ignore[override]
        return self.apply("equal", other)

    def __ne__(self, other: object) -> "Quantity":  # type: ignore[override]
        return self.apply("unequal", other)

    def __divmod__(self, other: object) -> tuple["Quantity", "Quantity"]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple["Quantity", "Quantity"]:
        return divmod(self.of(other), self)

    def __neg__(self) -> "Quantity":
        return self.apply("negate")

    def __pos__(self) -> "Quantity":
        return self

    def __abs__(self) -> "Quantity":
        return self.apply("absolute")

    def __floor__(self) -> "Quantity":
        return self.apply("floor")

    def __ceil__(self) -> "Quantity":
        return -(-self).apply("floor")

    # NumPy's functions call the methods of the same name. Unlike those of `math`, they never raise.
    def exp(self) -> "Quantity":
        return self.apply("exp")

    def log(self) -> "Quantity":
        self.branches.may_hold_nan = True
        return self.apply("log")

    def sqrt(self) -> "Quantity":
        self.branches.may_hold_nan = True
        return self.apply("sqrt")

    def __bool__(self) -> bool:
        return self.branches.decide(self.step)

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
        """Tell a library's `isinstance` that this is a number, and refuse an event's."""
        modules = (
            str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1))
        )
        if is_library(next(module for module in modules if module != "abc")):
            return float
        raise Refusal(TYPE_TEST)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and (hasattr(float, name) or isinstance(vars(np).get(name), np.ufunc)):
            raise Refusal(f"{name} is not available in an event; use arithmetic, {FUNCTIONS}")
        raise AttributeError(f"a number has no {name}")

    def __format__(self, _: str) -> str:
        """Return a placeholder. If it is in the message of a failure, the value is filled in then."""
        note_text()
        return f"<step {self.step}>"

    def __repr__(self) -> str:
        return format(self)
