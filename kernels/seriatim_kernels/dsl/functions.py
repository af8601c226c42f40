"""Functions for events, beside Python's own `min`, `max`, `abs` and `math`."""

from typing import Any, cast

from seriatim_kernels.ir.tracer import Tracer


def monthly(annual_rate: float) -> float:
    """The monthly decrement that compounds to an annual one. An annual rate above 1 counts as 1."""
    rate: Any = annual_rate
    if isinstance(rate, Tracer):
        return cast(float, rate.apply("monthly"))
    return float(1 - (1 - min(rate, 1)) ** (1 / 12))


def monthly_growth(annual_rate: float) -> float:
    """(1 + rate) ** (1 / 12), in a form that is several times quicker where the rate differs by scenario."""
    return 1 / (1 - monthly(annual_rate / (1 + annual_rate)))


def clamp(value: float, floor: float, cap: float) -> float:
    return min(max(value, floor), cap)
