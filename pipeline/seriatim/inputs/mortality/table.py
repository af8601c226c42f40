"""Define the mortality table, and read plain tables of age, policy_year and rate."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_table

OLDEST_AGE = 200
CLOSING_AGE = 100  # A table that reaches this age covers the whole of life, even if its last rate is below 1.

Ultimate = dict[int, float]  # Ultimate rates are keyed by attained age.
Select = dict[tuple[int, int], float]  # Select rates are keyed by attained age and policy year, from 1.

_OTHER_NAMES = {
    "policy_year": r"(^|_)dur(ation)?s?(_|$)|^select_(year|period)|^pol(icy)?_?y(ea)?r|^years_since"
}

_BY_ATTAINED_AGE = "List each rate under its attained age, which is the issue age plus policy_year less 1"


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


def read_rates(source: Source, name: str, format: FileFormat, column: str) -> tuple[Ultimate, Select]:
    """Return the ultimate and select rates in a table's column, which must be probabilities if it is q."""
    faults = Faults()
    kinds = dict.fromkeys(["age", "attained_age", "policy_year", column], Kind.NUMBER)
    rows = read_table(
        source, kinds, label=name, required=[column], faults=faults, format=format, other_names=_OTHER_NAMES
    )
    faults.raise_if_any()  # Otherwise, an unreadable policy year would pass for a blank one.
    if said_attained := "attained_age" in rows.columns:
        rows = rows.with_columns(age="attained_age")
    elif "age" not in rows.columns:
        raise InputError(f"{name} has no column age. {_BY_ATTAINED_AGE}")
    if rows.is_empty():
        raise InputError(f"{name} has no rates")
    if "policy_year" not in rows.columns:
        rows = rows.with_columns(policy_year=pl.lit(None, pl.Float64))
    _check_rows(rows, column, faults)

    rates = rows.select(pl.col("age", "policy_year").cast(pl.Int64), column).rows()
    ultimate = {age: q for age, year, q in rates if year is None}
    select = {(age, year): q for age, year, q in rates if year is not None}
    if not said_attained and (sign := _sign_of_issue_ages(ultimate, select)):
        raise InputError(
            f"{name}: age must be the attained age, but the rates seem to be listed by issue age, "
            f"since {sign}. {_BY_ATTAINED_AGE}. "
            "If they are by attained age already, head the column attained_age"
        )
    if gaps := missing_ages({age for age, _, _ in rates}):
        raise InputError(f"{name} has no rate for ages {gaps}; give a row for every single age")
    if gaps := missing_ages(set(ultimate)):
        raise InputError(f"{name} has no ultimate rate for ages {gaps}; add rows with a blank policy_year")
    return ultimate, select


def _sign_of_issue_ages(ultimate: Ultimate, select: Select) -> str | None:
    """Return the reason to think that the ages of the select rates are issue ages, if there is one."""
    if not select:
        return None
    first_year, last_year = min(year for _, year in select), max(year for _, year in select)
    last_rates = {age: rate for (age, year), rate in select.items() if year == last_year}
    # A grid by attained age may be filled in at every age. Its rates then run into that age's ultimate rate.
    above = [rate > ultimate[age] for age, rate in last_rates.items() if age in ultimate]
    rises = sum(rate > select.get((age, first_year), rate) for age, rate in last_rates.items())
    meets_ultimate = bool(above) and not (2 * sum(above) > len(above) and 2 * rises > len(last_rates))
    if meets_ultimate and max(last_rates) >= CLOSING_AGE:  # These are too old to be issue ages.
        return None
    age, year = min(select, key=lambda cell: cell[0] - cell[1])
    if age < year - 1:
        return f"no one is aged {age} in policy year {year}"
    # Unless it was filled in, each policy year's rates start a year of age later.
    if first_year == last_year or min(last_rates) > min(age for age, _ in select):
        return None
    return f"policy years {first_year} and {last_year} both start at age {min(last_rates)}"


def _check_rows(rows: pl.DataFrame, rate: str, faults: Faults) -> None:
    age, year, q = pl.col("age"), pl.col("policy_year"), pl.col(rate)
    is_repeated = age.is_not_null() & pl.struct(age, year).is_duplicated()
    repeated = "has more than one rate; keep one row for each age and policy_year"
    rules = [
        ("age", age.is_null(), "is blank; give the attained age"),
        ("age", ~_is_whole(age, 0), f"is not a whole age from 0 to {OLDEST_AGE}"),
        ("policy_year", ~_is_whole(year, 1), "is not a policy year counted from 1, or blank for ultimate"),
        (rate, q.is_null(), "is blank; give the rate, or remove the row"),
        ("q", q < 0, "is negative; give a probability from 0 to 1"),
        ("q", q > 1, "is above 1; give probabilities, so divide rates per 1,000 by 1,000, percents by 100"),
        ("age", is_repeated, f"{repeated}, and give each sex or class a table of its own"),
    ]
    faults.require(rows, [rule for rule in rules if rule[0] in rows.columns])


def _is_whole(number: pl.Expr, least: int) -> pl.Expr:
    return (number == number.floor()) & number.is_between(least, OLDEST_AGE)
