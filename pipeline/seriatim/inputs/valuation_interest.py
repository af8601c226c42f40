"""The interest rates of the net premium reserve, which the year of issue fixes (VM-20 section 3.C.2)."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from seriatim.errors import InputError
from seriatim_kernels.reserves.net_premium import raised_interest

QUARTER, HALF = Fraction(1, 400), Fraction(1, 2)


class ValuationInterest(NamedTuple):
    """The two rates for a year of issue and a guarantee duration."""

    base: float
    """Whole life uses this rate, and so does universal life without its secondary guarantee."""
    raised: float
    """Term and the secondary guarantee use this one."""


def valuation_interest(reference_rate: float, guarantee_years: float, prior_rate: float) -> ValuationInterest:
    """Return the net premium reserve's interest rates for the policies that are issued in one year.

    Args:
        reference_rate: The lesser of the 12-month and 36-month averages of Moody's yield on seasoned
            corporate bonds, to 30 June of the year before issue.
        guarantee_years: The longest that the cover can last on guaranteed terms, even by conversion.
        prior_rate: The year before's base rate for that duration, which stands unless it moves by 0.5%.

    Examples:
        >>> seriatim.valuation_interest(reference_rate=0.047, guarantee_years=30, prior_rate=0.03)
        ValuationInterest(base=0.035, raised=0.045)
    """
    if not (0 <= reference_rate < 1 and 0 <= prior_rate < 1):
        raise InputError("reference_rate and prior_rate must be decimals, such as 0.047 for 4.7%.")
    reference, prior, low, high = (_exact(rate) for rate in (reference_rate, prior_rate, 0.03, 0.09))
    weight = _exact(0.5 if guarantee_years <= 10 else 0.45 if guarantee_years <= 20 else 0.35)
    rate = low + weight * (min(reference, high) - low) + weight / 2 * (max(reference, high) - high)
    rate = math.ceil(rate / QUARTER - HALF) * QUARTER  # A tie is rounded down.
    base = float(prior if abs(rate - prior) < 2 * QUARTER else rate)
    return ValuationInterest(base, raised_interest(np.array(base)).item())


def _exact(rate: float) -> Fraction:
    """Return the decimal that a float stands for, so that its error cannot break a tie."""
    return Fraction(f"{rate:.12f}")
