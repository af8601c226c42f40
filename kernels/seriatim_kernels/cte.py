"""The conditional tail expectation: the mean of the worst outcomes."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESERVE_LEVEL = 0.7


class Tail(NamedTuple):
    cte: float
    standard_error: float
    """0 when the tail is one scenario or less, which shows no spread."""


def tail(outcomes: ArrayLike, level: float = RESERVE_LEVEL) -> Tail:
    """The mean of the highest 1 - `level` of the outcomes, the last of them weighted by its fraction.

    The standard error is that of Manistre and Hancock (2005), and takes the scenarios to be independent.
    """
    if not 0 <= level < 1:
        raise ValueError(f"a CTE level is at least 0 and below 1, such as 0.7 for CTE70, not {level}")
    worst_first = np.sort(np.asarray(outcomes, np.float64))[::-1]
    exact_size = (1 - Fraction(str(level))) * len(worst_first)  # in floats, (1 - 0.7) * 1000 is above 300
    worst = worst_first[: math.ceil(exact_size)]
    weights = np.ones(len(worst))
    weights[-1] = float(exact_size - (len(worst) - 1))

    size = float(exact_size)
    # Measured from the boundary, a tail of equal outcomes gives exactly that outcome.
    cte = float(worst[-1]) + math.fsum(weights * (worst - worst[-1])) / size
    if exact_size <= 1:
        return Tail(cte, 0.0)
    value_at_risk = float(worst_first[min(math.floor(exact_size), len(worst_first) - 1)])
    variance = math.fsum(weights * (worst - cte) ** 2) / (size - 1)
    return Tail(cte, math.sqrt((variance + level * (cte - value_at_risk) ** 2) / size))
