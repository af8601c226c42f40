"""Sums that do not depend on the order of their terms.

Each amount is rounded once, to a multiple of 2^-48, and held in two integers, whose addition is exact.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

COARSE_BITS = 4
FINE_BITS = 48
_CARRY_BITS = FINE_BITS - COARSE_BITS
_LARGEST = 2**62  # so that adding two totals cannot wrap round


@dataclass(frozen=True)
class ExactSums:
    """Totals by period and scenario: coarse / 2^4 + fine / 2^48. One column stands for every scenario."""

    coarse: NDArray[np.int64]
    fine: NDArray[np.int64]

    @classmethod
    def zeros(cls, periods: int, scenarios: int = 1) -> "ExactSums":
        return cls(np.zeros((periods, scenarios), np.int64), np.zeros((periods, scenarios), np.int64))

    @classmethod
    def of(cls, fine_units: int) -> "ExactSums":
        """A single total, in multiples of 2^-48."""
        return cls.carried(*(np.full((1, 1), limb, np.int64) for limb in divmod(fine_units, 2**_CARRY_BITS)))

    @classmethod
    def carried(cls, coarse: NDArray[np.int64], fine: NDArray[np.int64]) -> "ExactSums":
        """The one way of writing these totals, with 0 <= fine < 2^44."""
        coarse = coarse + (fine >> _CARRY_BITS)
        if coarse.size and not (coarse.min() > -_LARGEST and coarse.max() < _LARGEST):
            raise OverflowError(
                f"a total passed {_LARGEST >> COARSE_BITS:.1e}, the most that is summed exactly"
            )
        return cls(coarse, fine & (2**_CARRY_BITS - 1))

    def __add__(self, other: "ExactSums") -> "ExactSums":
        periods = max(len(self.coarse), len(other.coarse))
        one, two = self.over(periods), other.over(periods)
        return ExactSums.carried(one.coarse + two.coarse, one.fine + two.fine)

    def over(self, periods: int) -> "ExactSums":
        """The same totals, with zeros for the later periods."""
        if periods == len(self.coarse):
            return self
        later = ((0, periods - len(self.coarse)), (0, 0))
        return ExactSums(np.pad(self.coarse, later), np.pad(self.fine, later))

    def floats(self) -> NDArray[np.float64]:
        return self.coarse / 2.0**COARSE_BITS + self.fine / 2.0**FINE_BITS
