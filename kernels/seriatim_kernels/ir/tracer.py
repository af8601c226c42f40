"""The policy, month and state that an event is handed while it is recorded."""

import functools
import math
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.branches import Branches, Place, Refusal, current_place, is_library, note_text

Operator = Callable[["Tracer", Any], "Tracer"]


FUNCTIONS = "min, max, abs, exp, log, sqrt, pow, floor and ceil"

TYPE_TEST = "this value's type cannot be tested; in the projection, every value is a number"


def _both_ways(operation: str | Operator) -> tuple[Operator, Operator]:
    def apply(one: "Tracer", other: "Tracer") -> "Tracer":
        return one.apply(operation, other) if isinstance(operation, str) else operation(one, other)

    return lambda self, other: apply(self, self.of(other)), lambda self, other: apply(self.of(other), self)


def _dividing(operation: str, by_whole_number: str) -> Operator:
    def divide(dividend: "Tracer", divisor: "Tracer") -> "Tracer":
        branches, constant = divisor.branches, divisor.constant
        if not branches.in_users_code():
            return dividend.apply(by_whole_number, divisor)
        if not (constant or branches.is_known((divisor > 0).step)):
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


class Tracer:
    """Notes the arithmetic done on it. Truth is 1 or 0."""

    __slots__ = ("branches", "step")

    def __init__(self, branches: Branches, step: int) -> None:
        self.branches = branches
        self.step = step

    @property
    def constant(self) -> float | None:
        return self.branches.graph.value_of(self.step)

    def of(self, value: object) -> "Tracer":
        """Any number as a quantity of the same recording."""
        if type(value) is np.ndarray and not value.ndim:  # as np.where gives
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
        operands = [self.of(operand).step for operand in (self, *others)]
        return Tracer(self.branches, self.branches.graph.add(operation, *operands))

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


Read = Callable[[str, str], Any]
"""It gives the quantity, or the plain number, for an operation without operands and its name."""


CLOCKS = ("index", "policy_month", "policy_year", "age", "at_last_age", "anniversary_time")


def _unknown(owner: str, name: str, known: Collection[str]) -> AttributeError:
    nearest = get_close_matches(name, known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"it has {', '.join(known)}"
    return AttributeError(f"{owner} has no {name}; {hint}")


class _ReadOnly:
    def __init__(self, owner: str, members: Mapping[str, Any]) -> None:
        vars(self).update(_owner=owner, _members=members, **members)

    def __getattr__(self, name: str) -> Any:
        raise _unknown(self._owner, name, self._members)

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"{self._owner} cannot be changed; keep what changes in the state")


class _Named:
    """A table or a fund. Not a plain name, which an event could compare and silently get wrong."""

    def __init__(self, key: str, kind: str) -> None:
        self.key, self.kind = key, kind

    def __eq__(self, other: object) -> NoReturn:
        raise Refusal(f"a {self.kind.split()[-1]} cannot be compared; declare a flag or a choice instead")

    def __hash__(self) -> NoReturn:
        self.__eq__(None)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(str, name):
            self.__eq__(None)
        raise AttributeError(f"a {self.kind} has no {name}")

    def __repr__(self) -> str:
        note_text()
        return f"the {self.kind} policy.{self.key}"


def policy_proxy(
    inputs: Mapping[str, Input], features: Mapping[str, str], left_out: Collection[str], read: Read
) -> Any:
    members: dict[str, Any] = dict.fromkeys(left_out)
    groups: dict[str, dict[str, Any]] = {name: {} for name, series in features.items() if not series}
    for key, rule in inputs.items():
        group, _, name = key.rpartition(".")
        owner = groups.setdefault(group, {}) if group else members
        if rule.kind == "yield":
            owner[name] = features.get(key, rule.default)
        elif rule.kind in ("table", "age table", "fund"):
            owner[name] = _Named(key, rule.kind)
        elif key != "issue_date":
            owner[name] = read("input", key)
    return _ReadOnly("policy", members | {name: _ReadOnly(name, group) for name, group in groups.items()})


def month_proxy(has_cover: bool, earns: bool, read: Read) -> Any:
    def reading(operation: str, kind: str) -> Callable[[object], Any]:
        def of(named: object) -> Any:
            if not (type(named) is _Named and named.kind == kind):
                declared = kind.replace(" ", "_")
                raise Refusal(f"{named!r} is not one of the policy's inputs declared with {declared}()")
            return read(operation, named.key)

        return of

    def series(name: object) -> Any:
        if not issubclass(type(name), str):
            raise Refusal(f"{name!r} is not a scenario column's name, or an input declared with treasury()")
        return read("series", str(name))

    members: dict[str, Any] = {clock: read("clock", clock) for clock in ("index", "valuation_time")}
    members["series"] = series
    if has_cover:
        members |= {clock: read("clock", clock) for clock in CLOCKS}
        members["q"] = reading("q", "table")
        members |= {name: reading(name, "age table") for name in ("at_age", "at_previous_age")}
    if earns:
        members["total_return"] = reading("total_return", "fund")
    return _ReadOnly("month" if earns else "month, at opening or maturity,", members)


class StateProxy:
    """Refuses a name that was never declared, as a misspelt one would quietly change nothing."""

    def __init__(
        self, declared: Collection[str], values: dict[str, Tracer], places: dict[str, Place | None] | None
    ) -> None:
        """The line that last sets each quantity is put in `places`, if that is given."""
        vars(self).update(_declared=declared, _values=values, _places=places)

    def __getattr__(self, name: str) -> Any:
        if name not in self._declared:
            raise _unknown("state", name, self._declared)
        if name not in self._values:
            raise Refusal(
                f"state.{name} has not been set this month, or not on every branch; "
                "set it in an earlier event, or declare it a balance() if it carries on"
            )
        return self._values[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._declared:
            raise Refusal(str(_unknown("state", name, self._declared)))
        self._values[name] = self._values["policies"].of(value)
        if self._places is not None:
            self._places[name] = current_place()
