"""The conditional tail expectation: the mean of the worst outcomes."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seriatim_kernels.assets.accounts import Floats

RESERVE_LEVEL = 0.7


class Tail(NamedTuple):
    """A CTE and its standard error, which is 0 if the tail holds one scenario or less."""

    cte: float
    standard_error: float


def tail(outcomes: ArrayLike, level: float = RESERVE_LEVEL) -> Tail:
    """Return the mean of the highest 1 - `level` of the outcomes. The last counts by its fraction.

    The standard error is that of Manistre and Hancock (2005), and takes the scenarios to be independent.
    """
    values = np.asarray(outcomes, np.float64)
    worst_first, weights, exact_size = _ranked(values, level)
    worst = values[worst_first[: len(weights)]]
    size = float(exact_size)
    # Measured from the boundary, a tail of equal outcomes gives exactly that outcome.
    cte = float(worst[-1]) + math.fsum(weights * (worst - worst[-1])) / size
    if exact_size <= 1:
        return Tail(cte, 0.0)
    value_at_risk = float(values[worst_first[min(math.floor(exact_size), len(values) - 1)]])
    variance = math.fsum(weights * (worst - cte) ** 2) / (size - 1)
    return Tail(cte, math.sqrt((variance + level * (cte - value_at_risk) ** 2) / size))


def tail_shares(outcomes: ArrayLike, level: float) -> tuple[NDArray[np.intp], Floats]:
    """Return the positions of the outcomes in the tail, worst first, and each one's share of its mean."""
    worst_first, weights, exact_size = _ranked(np.asarray(outcomes, np.float64), level)
    return worst_first[: len(weights)], weights / float(exact_size)


def _ranked(outcomes: Floats, level: float) -> tuple[NDArray[np.intp], Floats, Fraction]:
    """Return all positions from the worst, the weights of those in the tail, and the tail's exact size."""
    if not 0 <= level < 1:
        raise ValueError(f"A CTE level is at least 0 and below 1, such as 0.7 for CTE70, not {level}.")
    size = (1 - Fraction(str(level))) * len(outcomes)  # In floats, (1 - 0.7) * 1000 is above 300.
    weights = np.ones(math.ceil(size))
    weights[-1] = float(size - (len(weights) - 1))
    return np.argsort(-outcomes, kind="stable"), weights, size
