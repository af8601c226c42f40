"""The stand-in for a number while an event is recorded."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.formulas.branches import Branches

Operator = Callable[["Quantity", Any], "Quantity"]


def _both_ways(operation: str) -> tuple[Operator, Operator]:
    return (
        lambda self, other: self.apply(operation, other),
        lambda self, other: self.of(other).apply(operation, self),
    )


class Quantity:
    """Notes the arithmetic done on it. Truth is 1 or 0."""

    __slots__ = ("branches", "step")

    def __init__(self, branches: Branches, step: int) -> None:
        self.branches = branches
        self.step = step

    def of(self, value: object) -> "Quantity":
        """Any number as a quantity of the same recording."""
        if isinstance(value, Quantity):
            if value.branches is not self.branches:
                raise TypeError("a value was kept from an earlier run; keep what carries on in the state")
            return value
        if not isinstance(value, Real | np.bool_):
            raise TypeError(f"{value!r} is not a number")
        return Quantity(self.branches, self.branches.graph.constant(float(value)))

    def apply(self, operation: str, *others: object) -> "Quantity":
        operands = [self.of(operand).step for operand in (self, *others)]
        return Quantity(self.branches, self.branches.graph.add(operation, *operands))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("quotient")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("at_most")

    def __eq__(self, other: object) -> "Quantity":  # type: ignore[override]
        return self.apply("equal", other)

    def __ne__(self, other: object) -> "Quantity":  # type: ignore[override]
        return self.apply("unequal", other)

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

    # NumPy's functions call the methods of the same name.
    def exp(self) -> "Quantity":
        return self.apply("exp")

    def log(self) -> "Quantity":
        return self.apply("log")

    def sqrt(self) -> "Quantity":
        return self.apply("sqrt")

    def __bool__(self) -> bool:
        return self.branches.decide(self.step)

    def __index__(self) -> NoReturn:
        raise TypeError(
            "this value differs by policy, month or scenario, so it cannot index a list, count a loop "
            "or go to a function other than min, max, abs, exp, log, sqrt, floor and ceil; "
            "for a list by policy year, declare an input with by_policy_year=True"
        )

    __hash__ = __float__ = __index__

    def __round__(self, digits: int = 0) -> NoReturn:
        raise TypeError("round is not available in an event; use math.floor(x + 0.5)")

    def __repr__(self) -> str:
        return "<a value that is known only when the projection runs>"
