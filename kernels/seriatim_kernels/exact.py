"""Sums that do not depend on the order of their terms.

Each amount is rounded once, to a multiple of 2^-48, and is held in two integers, or limbs. Adding integers is
exact, so totals are the same however the rows are divided among chunks and workers.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

COARSE_BITS = 4
FINE_BITS = 48

AMOUNT_LIMIT = 2.0**47
"""A single amount must be smaller than this in size."""

COARSE, FINE = (1.5 * 2.0 ** (52 - bits) for bits in (COARSE_BITS, FINE_BITS))
"""A kernel adds COARSE to round an amount to a multiple of 2^-4, and FINE to round the rest to one of 2^-48.

The bits of each sum are then that multiple plus the constant's own bits.
"""

AMOUNTS_AT_ONCE = 2048
"""The sum of the coarse limbs of this many amounts of the largest size still fits in 63 bits."""

_CARRY_BITS = FINE_BITS - COARSE_BITS
_LARGEST = 2**62  # Adding two totals below this cannot overflow.


@dataclass(frozen=True)
class ExactSums:
    """Totals by period and scenario, as coarse / 2^4 + fine / 2^48. One column fits all scenarios."""

    coarse: NDArray[np.int64]
    fine: NDArray[np.int64]

    @classmethod
    def zeros(cls, periods: int, scenarios: int = 1) -> "ExactSums":
        return cls(np.zeros((periods, scenarios), np.int64), np.zeros((periods, scenarios), np.int64))

    @classmethod
    def of(cls, fine_units: int) -> "ExactSums":
        """Return a single total, which is given in multiples of 2^-48."""
        return cls.carried(*(np.full((1, 1), limb, np.int64) for limb in divmod(fine_units, 2**_CARRY_BITS)))

    @classmethod
    def rounded(cls, amounts: NDArray[np.float64]) -> "ExactSums":
        """Return these amounts, each rounded to the nearest multiple of 2^-48."""
        coarse = np.rint(amounts * 2**COARSE_BITS)
        fine = np.rint((amounts - coarse / 2**COARSE_BITS) * 2**FINE_BITS)
        return cls.carried(coarse.astype(np.int64), fine.astype(np.int64))

    @classmethod
    def carried(cls, coarse: NDArray[np.int64], fine: NDArray[np.int64]) -> "ExactSums":
        """Return these totals in their canonical form, in which 0 <= fine < 2^44."""
        coarse = coarse + (fine >> _CARRY_BITS)
        require_exact(coarse)
        return cls(coarse, fine & (2**_CARRY_BITS - 1))

    def __add__(self, other: "ExactSums") -> "ExactSums":
        periods = max(len(self.coarse), len(other.coarse))
        one, two = self.over(periods), other.over(periods)
        return ExactSums.carried(one.coarse + two.coarse, one.fine + two.fine)

    def over(self, periods: int) -> "ExactSums":
        """Return the same totals, padded with zeros to this many periods."""
        if periods == len(self.coarse):
            return self
        later = ((0, periods - len(self.coarse)), (0, 0))
        return ExactSums(np.pad(self.coarse, later), np.pad(self.fine, later))

    def floats(self) -> NDArray[np.float64]:
        return self.coarse / 2.0**COARSE_BITS + self.fine / 2.0**FINE_BITS


def require_exact(coarse: NDArray[np.int64] | NDArray[np.float64]) -> None:
    """Raise an OverflowError if totals with these coarse limbs are too large to be added up exactly."""
    if coarse.size and not (coarse.min() > -_LARGEST and coarse.max() < _LARGEST):
        raise OverflowError(f"a total passed {_LARGEST >> COARSE_BITS:.1e}, the most that is summed exactly")
