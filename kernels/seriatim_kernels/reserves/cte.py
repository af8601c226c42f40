"""The conditional tail expectation: the mean of the worst outcomes. At level 0, it is the mean of all."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seriatim_kernels.assets.accounts import Floats

RESERVE_LEVEL = 0.7


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample says how scenarios were drawn. By default, they are equally likely and independent."""

    weights: Floats | None = None  # Each scenario's probability is in proportion to its weight.
    pairs: Floats | None = None  # Antithetic scenarios share a number, and count as one draw.

    def probabilities(self, count: int) -> Floats:
        return np.full(count, 1 / count) if self.weights is None else self.weights / math.fsum(self.weights)

    def mean(self, values: Floats) -> float:
        return math.fsum(self.probabilities(len(values)) * values)

    def deviations(self, values: Floats) -> Floats:
        """Return each independent draw's weighted deviation from the mean of a value on each scenario."""
        draws = self.probabilities(len(values)) * (values - self.mean(values))
        if self.pairs is None:
            return draws
        return np.bincount(np.unique(self.pairs, return_inverse=True)[1], draws).astype(np.float64)

    def standard_error(self, values: Floats) -> float:
        """Return the standard error of the mean of a value on each scenario, or 0 if there is one draw."""
        draws = self.deviations(values)
        return math.sqrt(math.fsum(draws**2) * len(draws) / (len(draws) - 1)) if len(draws) > 1 else 0.0

    def influence(self, outcomes: Floats, level: float) -> Floats:
        """Return each scenario's influence on a CTE, whose standard error is that of their mean."""
        value_at_risk = np.quantile(outcomes, level, method="inverted_cdf", weights=self.weights)
        influences: Floats = np.maximum(outcomes - value_at_risk, 0) / (1 - level)
        return influences


EQUALLY_LIKELY = Sample()


class Tail(NamedTuple):
    """A tail has a CTE and its standard error, which is 0 if the tail holds one scenario or less."""

    cte: float
    standard_error: float


def tail(outcomes: ArrayLike, level: float = RESERVE_LEVEL, sample: Sample = EQUALLY_LIKELY) -> Tail:
    """Return the mean of the highest 1 - `level` of the outcomes. The last counts by its fraction.

    The standard error is that of Manistre and Hancock (2005), or its like for weights and pairs.
    """
    values = np.asarray(outcomes, np.float64)
    worst_first, weights, exact_size = _ranked(values, level, sample)
    worst = values[worst_first[: len(weights)]]
    size = float(exact_size)
    # Measured from the boundary, a tail of equal outcomes gives exactly that outcome.
    cte = float(worst[-1]) + math.fsum(weights * (worst - worst[-1])) / size
    if len(weights) == 1:
        return Tail(cte, 0.0)
    if sample.weights is not None or sample.pairs is not None:
        return Tail(cte, sample.standard_error(sample.influence(values, level)))
    value_at_risk = float(values[worst_first[min(math.floor(exact_size), len(values) - 1)]])
    variance = math.fsum(weights * (worst - cte) ** 2) / (size - 1)
    return Tail(cte, math.sqrt((variance + level * (cte - value_at_risk) ** 2) / size))


def tail_shares(
    outcomes: ArrayLike, level: float, sample: Sample = EQUALLY_LIKELY
) -> tuple[NDArray[np.intp], Floats]:
    """Return the positions of the outcomes in the tail, worst first, and each one's share of its mean."""
    worst_first, weights, exact_size = _ranked(np.asarray(outcomes, np.float64), level, sample)
    return worst_first[: len(weights)], weights / float(exact_size)


def cte_name(level: float) -> str:
    return f"CTE{100 * level:g}" if level else "mean"


def _ranked(outcomes: Floats, level: float, sample: Sample) -> tuple[NDArray[np.intp], Floats, Fraction]:
    """Return the positions from the worst, the weights of those in the tail, and the tail's exact size."""
    if not 0 <= level < 1:
        raise ValueError(f"A CTE level is at least 0 and below 1, such as 0.7 for CTE70, not {level}.")
    share = 1 - Fraction(str(level))  # In floats, (1 - 0.7) * 1000 is above 300.
    worst_first, weights = np.argsort(-outcomes, kind="stable"), np.ones(len(outcomes))
    if sample.weights is not None:
        worst_first = worst_first[sample.weights[worst_first] > 0]
        weights = sample.weights[worst_first]
    reached = np.cumsum(weights)
    size = share * Fraction(reached[-1])
    last = int(np.searchsorted(reached, float(size) * (1 - 1e-14)))  # Rounding must not add a scenario.
    rest = size - Fraction(reached[last - 1] if last else 0)
    return worst_first, np.append(weights[:last], float(rest)), size
