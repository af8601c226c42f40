"""A mortality table, whatever it was read from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError

OLDEST_AGE = 200
CLOSING_AGE = 100
"""A table that reaches this age covers the whole of life, even if its last rate is below 1."""

Ultimate = dict[int, float]
"""By attained age."""
Select = dict[tuple[int, int], float]
"""By attained age and policy year from 1."""


@dataclass(frozen=True, eq=False, repr=False)
class MortalityTable:
    """Annual rates of death by [attained age from 0, policy year from 0]; the last column is ultimate.

    A select rate that the table lacks is the ultimate rate of the same attained age. NaN marks no rate at
    all. If the table is closed, every rate at `last_age` is 1.
    """

    source: str
    title: str
    first_age: int
    last_age: int
    rates: NDArray[np.float64]

    @classmethod
    def from_rates(cls, source: str, title: str, ultimate: Ultimate, select: Select) -> Self:
        rates = joined(ultimate, select)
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
        """The rate of death in a policy year, counted from 1."""
        if issue_age < 0 or policy_year < 1:
            raise InputError(
                f"{self.source}: issue ages start at 0 and policy years at 1, "
                f"so there is no rate for issue age {issue_age} in policy year {policy_year}"
            )
        age = issue_age + policy_year - 1
        if not self.first_age <= age <= self.last_age:
            raise InputError(
                f"{self.source} covers ages {self.first_age} to {self.last_age}, "
                f"but issue age {issue_age} is age {age} in policy year {policy_year}"
            )
        rate = float(self.rates[age, min(policy_year - 1, self.select_years)])
        if np.isnan(rate):
            raise InputError(
                f"{self.source} has no rate for issue age {issue_age} in policy year {policy_year}"
            )
        return rate

    def __repr__(self) -> str:
        name = self.source if self.title == self.source else f"{self.source}, {self.title}"
        form = f"{self.select_years}-year select and ultimate" if self.select_years else "ultimate"
        return f"<MortalityTable {name}: ages {self.first_age} to {self.last_age}, {form}>"


def is_closed(rates: NDArray[np.float64]) -> bool:
    """Return whether no one outlives the table. An open table says nothing of the ages after its last."""
    return bool((rates[-1] == 1).all())


def joined(ultimate: Ultimate, select: Select) -> NDArray[np.float64]:
    """By attained age from 0 and policy year from 0, with the ultimate rates last and NaN for no rate."""
    last_age = max([*ultimate, *(age for age, _ in select)])
    select_years = max((policy_year for _, policy_year in select), default=0)
    rates = np.full((last_age + 1, select_years + 1), np.nan)
    for age, rate in ultimate.items():
        rates[age] = rate
    for (age, policy_year), rate in select.items():
        rates[age, policy_year - 1] = rate
    return rates


def missing_ages(ages: set[int]) -> str:
    """The ages skipped between the first and the last, for a message; empty if there are none."""
    missing = [str(age) for age in range(min(ages, default=0), max(ages, default=0)) if age not in ages]
    return ", ".join(missing[:8]) + (f" and {len(missing) - 8} more" if len(missing) > 8 else "")
