"""The arithmetic behind VM-21's prescribed behaviour: present values of guarantees, and cohorts' weights.

Every array has a row for each policy year from issue, and a column for each kind of contract. Sums run in
the order of the years, so that no column's bits depend on the others.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats

Mask = NDArray[np.bool_]

YEARS = np.arange(121)[:, None]
COHORT_INTEREST = 0.03  # section 6.C.5.a.ii


def gapv_mortality(basic: Floats, scale_g2: Floats) -> Floats:
    """Return the 2012 IAM Basic table improved for the five years to 31 December 2017 (section 6.C.3.h)."""
    kept = 1 - scale_g2
    return basic * kept * kept * kept * kept * kept


@dataclass(frozen=True)
class Gapv:
    """This is the guarantee actuarial present value (section 6.C.3) of 1 at each policy year's start."""

    mortality: Floats
    interest: float

    @property
    def surviving(self) -> Floats:
        """This is the value of 1 that is paid in a year's time to a survivor."""
        return (1 - self.mortality) / (1 + self.interest)

    def annuity(self) -> Floats:
        """Return the value of an income for life, paid yearly in advance."""
        return _backwards(np.ones_like(self.mortality), self.surviving)

    def death_benefit(self, growth: Floats | float = 0.0) -> Floats:
        """Return the value of cover that never expires, paid at the end of the year of death."""
        return _backwards(self.mortality / (1 + self.interest) * (1 + growth), self.surviving * (1 + growth))

    def maturity_benefit(self, term: Floats) -> Floats:
        return _backwards(self.surviving * (term == YEARS + 1), self.surviving)

    def first_income(self, rates: Floats, bonus: Floats, allowed: Mask) -> Floats:
        """Return the value of a benefit base whose income begins in the first year in which it is allowed."""
        return _backwards(allowed * rates * self.annuity(), ~allowed * self.surviving * (1 + bonus))


def cohort_weights(
    mortality: Floats,
    ages: Floats,
    rates: Floats,
    bonus: Floats,
    allowed: Mask,
    qualified: Mask,
    rmd_age: Floats,
) -> Floats:
    """Return the weight at issue of each year of first withdrawal (section 6.C.5). The rest never start."""
    at_issue = Gapv(mortality, COHORT_INTEREST)
    waiting = np.cumprod(_a_year_before(at_issue.surviving * (1 + bonus), 1.0), axis=0)
    gapv = waiting * allowed * rates * at_issue.annuity()  # a
    weights = gapv * gapv * np.where(ages < 60, 0.5, 1)  # b
    weights *= np.where(qualified, 0.95, 0.8) / np.maximum(_total(weights), np.finfo(float).tiny)  # c, d

    growth_ends = (_a_year_before(bonus, 0.0) > 0) & (bonus == 0)
    # If growth ends before withdrawals are allowed, the first age after it is the first that is allowed.
    growth_ends |= (allowed.argmax(axis=0) == YEARS) & (growth_ends & ~allowed).any(axis=0)
    best_end = np.argmax(growth_ends * gapv, axis=0) == YEARS
    weights = _bring_forward(weights, best_end & growth_ends & allowed, 0.35)  # g, h
    return _bring_forward(weights, qualified & (ages == rmd_age) & allowed, 0.5)  # i, j


def _bring_forward(weights: Floats, year: Mask, share: float) -> Floats:
    """Move a share of the weight of all later years to the marked year, in each column that has one."""
    is_later = np.logical_or.accumulate(year, axis=0) & ~year
    moved = weights * is_later * share
    return weights - moved + year * _total(moved)


def _backwards(now: Floats, factor: Floats) -> Floats:
    """Return the values that are each `now`, plus `factor` times the next year's value."""
    values = now.copy()
    for year in reversed(range(len(values) - 1)):
        values[year] += factor[year] * values[year + 1]
    return values


def _a_year_before(values: Floats, first: float) -> Floats:
    return np.insert(values[:-1], 0, first, axis=0)


def _total(values: Floats) -> Floats:
    return np.asarray(np.cumsum(values, axis=0)[-1])
