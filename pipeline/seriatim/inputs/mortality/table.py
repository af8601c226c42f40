"""Define the mortality table, and the arrays that hold it and other rates by age."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError, listed
from seriatim_kernels.ir.rows import FIRST_YEAR

OLDEST_AGE = 200
LAST_YEAR = 2200
CLOSING_AGE = 100  # A table that reaches this age covers the whole of life, even if its last rate is below 1.

Ultimate = dict[int, float]  # Ultimate rates are keyed by attained age.
Select = dict[tuple[int, int], float]  # Select rates are keyed by attained age and policy year, from 1.
ByCalendarYear = dict[tuple[int, int], float]  # These rates are keyed by attained age and calendar year.


@dataclass(frozen=True, eq=False, repr=False)
class MortalityTable:
    """Annual rates of death, as `load_mortality_table` returns them.

    Attributes:
        source: The table's id or file name.
        title: The table's own name, if it has one.
        first_age: The youngest age that has a rate.
        last_age: The oldest age that has a rate. If the table is closed, every rate at this age is 1.
        rates: The rates by [attained age from 0, policy year from 0], with the ultimate rates in the last
            column. Where the table has no select rate, this holds the ultimate rate or, failing that, NaN.
    """

    source: str
    title: str
    first_age: int
    last_age: int
    rates: NDArray[np.float64]

    @classmethod
    def from_rates(cls, source: str, title: str, ultimate: Ultimate, select: Select) -> Self:
        """Return a table of these rates, closed if its last rate is 1 or it reaches CLOSING_AGE."""
        rates = to_array(ultimate, select)
        table = cls(source, title, min([*ultimate, *(age for age, _ in select)]), len(rates) - 1, rates)
        last_rate = rates[-1][~np.isnan(rates[-1])][-1]
        return table.closed() if last_rate == 1 or table.last_age >= CLOSING_AGE else table

    def closed(self) -> Self:
        """Return the table with certain death at its last age."""
        return replace(self, rates=np.vstack([self.rates[:-1], np.ones_like(self.rates[-1])]))

    @property
    def select_years(self) -> int:
        return int(self.rates.shape[1]) - 1

    def q(self, issue_age: int, policy_year: int = 1) -> float:
        """Return the probability of death in a policy year, counted from 1, or raise InputError."""
        age = issue_age + policy_year - 1
        no_rate = f"no rate for issue age {issue_age} in policy year {policy_year}"
        if issue_age < 0 or policy_year < 1:
            raise InputError(f"{self.source} has {no_rate}; ages start at 0 and policy years at 1")
        if not self.first_age <= age <= self.last_age:
            raise InputError(
                f"{self.source} covers ages {self.first_age} to {self.last_age}, "
                f"but issue age {issue_age} is age {age} in policy year {policy_year}"
            )
        rate = float(self.rates[age, min(policy_year - 1, self.select_years)])
        if np.isnan(rate):
            raise InputError(f"{self.source} has {no_rate}")
        return rate

    def __repr__(self) -> str:
        name = self.source if self.title == self.source else f"{self.source}, {self.title}"
        form = f"{self.select_years}-year select and ultimate" if self.select_years else "ultimate"
        return f"<MortalityTable {name}: ages {self.first_age} to {self.last_age}, {form}>"


def to_array(ultimate: Ultimate, select: Select) -> NDArray[np.float64]:
    last_age = max([*ultimate, *(age for age, _ in select)])
    select_years = max((policy_year for _, policy_year in select), default=0)
    rates = np.full((last_age + 1, select_years + 1), np.nan)
    for age, rate in ultimate.items():
        rates[age] = rate
    for (age, policy_year), rate in select.items():
        rates[age, policy_year - 1] = rate
    return rates


def missing_ages(ages: set[int]) -> str:
    """Return a list of the ages that are skipped, for a message. It is empty if none is."""
    missing = [str(age) for age in range(min(ages, default=0), max(ages, default=0)) if age not in ages]
    return ", ".join(missing[:8]) + (f" and {len(missing) - 8} more" if len(missing) > 8 else "")


def to_calendar_array(source: str, rates: ByCalendarYear) -> NDArray[np.float64]:
    """Return rates by [attained age, policy year, calendar year from FIRST_YEAR], NaN where none is."""
    ages, years = ({cell[axis] for cell in rates} for axis in (0, 1))
    if min(years, default=0) < FIRST_YEAR:
        raise InputError(f"{source} needs rates for calendar years from {FIRST_YEAR} on")
    cells = product(range(min(ages), max(ages) + 1), range(min(years), max(years) + 1))
    if missing := [f"age {age} in {year}" for age, year in cells if (age, year) not in rates]:
        raise InputError(f"{source} has no rate for {listed(missing, 4)}; give every single age and year")
    array = np.full((max(ages) + 1, 1, max(years) + 1 - FIRST_YEAR), np.nan)
    for (age, year), rate in rates.items():
        array[age, 0, year - FIRST_YEAR] = rate
    return array
