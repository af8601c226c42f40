"""A table of age, policy_year and q. Age is attained age, and a blank policy year marks the ultimate rate."""

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.mortality.table import (
    CLOSING_AGE,
    OLDEST_AGE,
    MortalityTable,
    Select,
    Ultimate,
    missing_ages,
)
from seriatim.inputs.reading import FileFormat, Kind, Source, read_table

_OTHER_NAMES = {
    "policy_year": r"(^|_)dur(ation)?s?(_|$)|^select_(year|period)|^pol(icy)?_?y(ea)?r|^years_since"
}
_BY_ATTAINED_AGE = "List each rate under its attained age, which is the issue age plus policy_year less 1"


def read_plain_table(source: Source, name: str, format: FileFormat) -> MortalityTable:
    return MortalityTable.from_rates(name, name, *read_plain_rates(source, name, format, "q"))


def read_plain_rates(source: Source, name: str, format: FileFormat, column: str) -> tuple[Ultimate, Select]:
    """Only a column called q must hold probabilities."""
    faults = Faults()
    kinds = dict.fromkeys(["age", "attained_age", "policy_year", column], Kind.NUMBER)
    rows = read_table(
        source, kinds, label=name, required=[column], faults=faults, format=format, other_names=_OTHER_NAMES
    )
    faults.raise_if_any()  # or an unreadable policy year would pass for a blank one
    if said_attained := "attained_age" in rows.columns:
        rows = rows.with_columns(age="attained_age")
    elif "age" not in rows.columns:
        raise InputError(f"{name}: has no column age. {_BY_ATTAINED_AGE}")
    if rows.is_empty():
        raise InputError(f"{name}: has no rates")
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
        raise InputError(f"{name}: has no rate for ages {gaps}; give a row for every single age")
    if gaps := missing_ages(set(ultimate)):
        raise InputError(f"{name}: has no ultimate rate for ages {gaps}; add rows with a blank policy_year")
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
    if meets_ultimate and max(last_rates) >= CLOSING_AGE:  # these are too old to be issue ages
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
    rules = [
        ("age", age.is_null(), "is blank; give the attained age"),
        ("age", ~_is_whole(age, 0), f"is not a whole age from 0 to {OLDEST_AGE}"),
        ("policy_year", ~_is_whole(year, 1), "is not a policy year counted from 1, or blank for ultimate"),
        (rate, q.is_null(), "is blank; give the rate, or remove the row"),
        ("q", q < 0, "is negative; give a probability from 0 to 1"),
        ("q", q > 1, "is above 1; give probabilities, so divide rates per 1,000 by 1,000, percents by 100"),
        (
            "age",
            age.is_not_null() & pl.struct(age, year).is_duplicated(),
            "has more than one rate; keep one row for each age and policy_year, "
            "and give each sex or class a table of its own",
        ),
    ]
    for column, broken, problem in (rule for rule in rules if rule[0] in rows.columns):
        faults.add(
            rows.filter(broken).select(
                file="_file",
                row="_row",
                id=None,
                column=pl.lit(column),
                value=pl.col(column).cast(pl.String).str.strip_suffix(".0"),
                problem=pl.lit(problem),
            )
        )
    faults.raise_if_any()


def _is_whole(number: pl.Expr, least: int) -> pl.Expr:
    return (number == number.floor()) & number.is_between(least, OLDEST_AGE)
