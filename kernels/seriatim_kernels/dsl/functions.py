"""The functions that events may call, beside Python's own `min`, `max`, `abs` and `math`."""


def monthly(annual_rate: float) -> float:
    """Return the monthly decrement that compounds to an annual one: 1 - (1 - rate) ** (1 / 12).

    Args:
        annual_rate: The share that leaves in a year. A rate above 1 counts as 1.

    Examples:
        >>> round(seriatim.monthly(0.12), 6)
        0.010596
    """
    # A value that is being recorded supplies the method, as a number supplies `__floor__` to `math.floor`.
    if record := getattr(annual_rate, "__monthly__", None):
        return record()  # type: ignore[no-any-return]
    return float(1 - (1 - min(annual_rate, 1)) ** (1 / 12))


def monthly_growth(annual_rate: float) -> float:
    """Return the factor by which an amount grows in a month: (1 + rate) ** (1 / 12).

    This is several times faster than the power itself where the rate differs by scenario.

    Args:
        annual_rate: The annual effective rate of growth.

    Examples:
        >>> round(seriatim.monthly_growth(0.05), 6)
        1.004074
    """
    return 1 / (1 - monthly(annual_rate / (1 + annual_rate)))


def clamp(value: float, floor: float, cap: float) -> float:
    """Return the value, held between a floor and a cap.

    Args:
        value: The number to limit.
        floor: The least result.
        cap: The greatest result. It wins if it is below the floor.

    Examples:
        >>> seriatim.clamp(0.12, 0.0, 0.08)
        0.08
    """
    return min(max(value, floor), cap)
