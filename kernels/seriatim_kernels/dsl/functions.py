"""The functions that events may call, beside Python's own, `math`'s and NumPy's.

Each takes ordinary numbers too, so an event can be run and tested as plain Python.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["clamp", "monthly", "monthly_growth", "normal_cdf", "normal_pdf", "where"]
__all__ += ["interp", "interp2d", "look_up", "look_up2d"]

Numbers = Sequence[float] | NDArray[Any]
Grid = Sequence[Sequence[float]] | NDArray[Any]

_FEW_KEYS = 16
"""Up to this many keys are each compared with the value. More are searched by halves."""


class Recorded:
    """A value whose arithmetic is being recorded. The tracer implements these methods."""

    __slots__ = ()

    of: Callable[..., Any]
    apply: Callable[..., Any]
    take: Callable[..., Any]
    ufunc: Callable[..., Any]
    raises: Callable[..., None]


def monthly(annual_rate: float) -> float:
    """Return the monthly decrement that compounds to an annual one: 1 - (1 - rate) ** (1 / 12).

    Args:
        annual_rate: The share that leaves in a year. A rate above 1 counts as 1.

    Examples:
        >>> round(seriatim.monthly(0.12), 6)
        0.010596
    """
    return _apply("monthly", lambda rate: float(1 - (1 - min(rate, 1)) ** (1 / 12)), annual_rate)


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


def where(condition: bool | float, if_true: float, if_false: float) -> float:
    """Return one of two values. Unlike an `if`, this computes both, so neither may raise an exception.

    Examples:
        >>> seriatim.where(3 > 2, 0.05, 0.0)
        0.05
    """
    if isinstance(condition, Recorded):
        return condition.apply("choose", if_true, if_false)  # type: ignore[no-any-return]
    return if_true if condition else if_false


def normal_cdf(x: float) -> float:
    """Return the probability that a standard normal variable is at most x.

    Where x differs by scenario, this is faster than a formula in `math.erf`.

    Examples:
        >>> round(seriatim.normal_cdf(1.96), 4)
        0.975
    """
    return _apply("normal_cdf", lambda x: math.erfc(-x / math.sqrt(2)) / 2, x)


def normal_pdf(x: float) -> float:
    """Return the density of the standard normal distribution at x.

    Examples:
        >>> round(seriatim.normal_pdf(0), 4)
        0.3989
    """
    return _apply("normal_pdf", lambda x: math.exp(-x * x / 2) / math.sqrt(2 * math.pi), x)


def look_up(x: float, keys: Numbers, values: Numbers) -> float:
    """Return the value of the band that holds x. Each band runs from its key up to the next one.

    Args:
        x: The number to look up. Below the first key it is an error; a key of `-math.inf` admits any.
        keys: The start of each band, in ascending order.
        values: One value for each key.

    Examples:
        >>> seriatim.look_up(250_000, [0, 100_000, 1_000_000], [1.2, 1.0, 0.9])
        1.0
    """
    return take(_values(values, keys), _band(x, keys))


def look_up2d(x: float, y: float, x_keys: Numbers, y_keys: Numbers, values: Grid) -> float:
    """Return the value in the band of x and the band of y, each found as `look_up` finds it.

    `values` has a row for each of `x_keys`, and a column for each of `y_keys`.

    Examples:
        >>> seriatim.look_up2d(67, 4, [0, 65], [1, 3, 5], [[1, 2, 3], [4, 5, 6]])
        5
    """
    return take(_cells(values, x_keys, y_keys), _band(x, x_keys) * len(y_keys) + _band(y, y_keys))


def interp(x: float, keys: Numbers, values: Numbers) -> float:
    """Return the value at x on straight lines between points, and the end value beyond either end.

    Args:
        x: The number at which to interpolate.
        keys: Two or more points, in ascending order.
        values: The value at each point.

    Examples:
        >>> seriatim.interp(1.25, [0.5, 1.0, 1.5], [2.0, 1.0, 0.5])
        0.75
    """
    return _between(_values(values, keys), *_segment(x, keys))


def interp2d(x: float, y: float, x_keys: Numbers, y_keys: Numbers, values: Grid) -> float:
    """Return the bilinear interpolation of a grid at x and y. Beyond the grid, its edge applies.

    `values` has a row for each of `x_keys`, and a column for each of `y_keys`.

    Examples:
        >>> seriatim.interp2d(0.5, 15, [0, 1], [10, 20], [[1, 2], [3, 4]])
        2.5
    """
    cells, columns = _cells(values, x_keys, y_keys), len(y_keys)
    (row, down), (column, across) = _segment(x, x_keys), _segment(y, y_keys)
    above, below = (_between(each, row * columns + column, across) for each in (cells, cells[columns:]))
    return above + down * (below - above)


def take(values: Sequence[float], position: Any) -> float:
    """Return the value at a position that is known to be whole and within the values."""
    return position.take(values) if isinstance(position, Recorded) else values[int(position)]


def keys_reached(keys: Sequence[float], x: float) -> Any:
    """Return how many of some ascending keys are at most x."""
    if len(keys) <= _FEW_KEYS or first_recorded(keys) is not None:
        return sum(key <= x for key in keys)
    count, padded = 0, [*keys, *[math.nan] * len(keys)]
    for step in (2**power for power in reversed(range(len(keys).bit_length()))):
        count += step * (take(padded, count + (step - 1)) <= x)
    return count


def require(condition: Any, error: Exception) -> None:
    """Raise an error wherever a condition does not hold."""
    if isinstance(condition, Recorded):
        condition.apply("equal", 0).raises(error)
    elif not condition:
        raise error


def first_recorded(values: Sequence[object]) -> Any:
    return next((value for value in values if isinstance(value, Recorded)), None)


def _apply(operation: str, plain: Callable[..., float], *operands: float) -> float:
    if (recorded := first_recorded(operands)) is None:
        return plain(*operands)
    return recorded.of(operands[0]).apply(operation, *operands[1:])  # type: ignore[no-any-return]


def _values(values: Any, keys: Numbers) -> list[Any]:
    if len(values) != len(keys):
        raise ValueError(f"there are {len(keys)} keys, but {len(values)} values or rows for them")
    return _listed(values)


def _cells(values: Grid, x_keys: Numbers, y_keys: Numbers) -> list[float]:
    return [cell for row in _values(values, x_keys) for cell in _values(row, y_keys)]


def _listed(numbers: Numbers) -> list[Any]:
    return list(numbers.tolist() if isinstance(numbers, np.ndarray) else numbers)


def _ascending(keys: Numbers, fewest: int) -> list[float]:
    problem = f"there must be {fewest} or more keys, each greater than the one before"
    if len(listed := _listed(keys)) < fewest:
        raise ValueError(problem)
    for before, key in pairwise(listed):
        require(before < key, ValueError(problem))
    return listed


def _band(x: float, keys: Numbers) -> Any:
    first, *others = _ascending(keys, fewest=1)
    require(first <= x, ValueError("the value to look up is below the first key, or is not a number"))
    return keys_reached(others, x)


def _segment(x: float, keys: Numbers) -> tuple[Any, float]:
    """Return the position of the point before x, and the share of the way from there to the next one."""
    points = _ascending(keys, fewest=2)
    position = _apply("piece", int, keys_reached(points[1:-1], x))
    start, end = take(points[:-1], position), take(points[1:], position)
    share = _apply("divide", lambda part, whole: part / whole, x - start, end - start)
    return position, _apply("smaller", min, _apply("larger", max, share, 0), 1)


def _between(values: Sequence[float], position: Any, share: float) -> float:
    start = take(values[:-1], position)
    return start + share * (take(values[1:], position) - start)
