"""A row's tables must have a rate at every age that it will read them at."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.breach import Breach
from seriatim.inputs.inforce.coded import Floats, Mask, coded, filled
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.mortality import is_closed
from seriatim.inputs.plans import range_of


def table_breaches(
    policies: Policies, key: str, covered: Mask, basis: Basis, rates: Rates
) -> Iterator[Breach]:
    values, rule = policies.numbers, policies.formulas.inputs[key]
    covered = covered & ~np.isnan(values[key])
    if not covered.any():
        return

    def whole(name: str) -> NDArray[np.int32]:
        """Whatever is not a fair number is on a row that is not covered, or has a fault of its own."""
        return np.asarray(filled(values[name], 0).clip(-(2**20), 2**20).astype(np.int32))

    issue_age, duration = whole("issue_age"), whole("_duration")
    first_year, last_year = duration.clip(0) // 12, (duration + whole("_end_month") - 1) // 12
    if rule.after_years:
        first_year = np.maximum(first_year, whole(rule.after_years))
    if rule.from_age:
        first_year = np.maximum(first_year, whole(rule.from_age) - issue_age)

    prefix = "" if rule.kind == "table" else AGE_TABLES
    used = coded(basis.names(rule.kind).__getitem__, whole(key))
    tables = [rates.get(prefix + name) for name in used.values]
    gap = _first_years_without_rate(tables, used.codes, issue_age, first_year)
    outside = covered & (gap <= last_year)
    if rule.not_below:
        pairs = used.beside(coded(basis.names(rule.kind).__getitem__, whole(rule.not_below)))
        kept = [_unless_below(*(rates.get(prefix + name) for name in pair)) for pair in pairs.values]
        below = _first_years_without_rate(kept, pairs.codes, issue_age, first_year) <= last_year
        known = pairs.where(lambda pair: all(prefix + name in rates for name in pair))
        compared = covered & ~outside & known & ~np.isnan(values[rule.not_below])
        yield Breach(key, compared & below, f"cannot be below {rule.not_below}", policies.words[key])
    for code, (name, table) in enumerate(zip(used.values, tables, strict=True)):
        if table is None:
            continue
        if outside.any():
            ages = np.flatnonzero(~np.isnan(table).all(axis=1))
            span = (
                f"runs from age {ages[0]} to {ages[-1]}"
                if rule.kind == "table"
                else f"starts at age {ages[0]}"
            )
            problem = f"reaches an age for which table {name} has no rate; it {span}"
            age = coded("age {}".format, np.where(outside, issue_age + gap, 0))
            rows = outside & (used.codes == code)
            if rule.kind == "table" and not is_closed(table):
                outlives = rows & (issue_age + gap >= len(table))
                mend = (
                    "Use a table that covers the later ages or, if everyone is to die at "
                    f'{ages[-1]}, write close_tables = ["{name}"]'
                )
                yield Breach("issue_age", outlives, f"{problem}. {mend}", age)
                rows = rows & ~outlives
            yield Breach("issue_age", rows, problem, age)
        if rule.kind == "age table" and len(wild := table[(table < rule.low) | (table > rule.high)]):
            problem = f"holds {wild[0]:g}, but each of its rates must be {range_of(rule)}"
            yield Breach(key, covered & (used.codes == code), problem, policies.words[key])


def _unless_below(table: Floats | None, least: Floats | None) -> Floats | None:
    """Return the age table without its rates that are below the other's."""
    if table is None or least is None:
        return None
    years = np.arange(max(table.shape[1], least.shape[1]))
    table, least = (each.take(years, axis=1, mode="clip") for each in (table, least))
    return np.where(table < least, np.nan, table)


def _first_years_without_rate(
    tables: Sequence[Floats | None],
    table: NDArray[np.intp],
    issue_age: NDArray[np.int32],
    year: NDArray[np.int32],
) -> NDArray[np.int32]:
    """For each row, the first policy year index from `year` on for which its table has no rate."""
    size = max((len(rates) for rates in tables if rates is not None), default=0) + 1
    gaps = np.zeros((len(tables), size, size), np.int32)
    ages, years = np.ogrid[:size, :size]
    for position, rates in enumerate(tables):
        if rates is not None:
            padded = np.vstack([np.isnan(rates), np.ones((2 * size, rates.shape[1]), bool)])
            missing = padded[ages + years, np.minimum(years, rates.shape[1] - 1)]
            gaps[position] = np.minimum.accumulate(np.where(missing, years, size)[:, ::-1], axis=1)[:, ::-1]
    place = (table * size + issue_age.clip(0, size - 1)) * size + year.clip(0, size - 1)
    return np.asarray(np.maximum(gaps.take(place), year))
