"""A row's tables must have a rate at every age that it will read them at."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.breach import Breach
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.plans import range_of


def table_breaches(
    policies: Policies, key: str, covered: pl.Series, basis: Basis, rates: Rates
) -> Iterator[Breach]:
    values, rule = policies.values, policies.formulas.inputs[key]
    is_covered = (covered & values[key].is_not_null()).fill_null(False).to_numpy()

    def whole(name: str) -> NDArray[np.int32]:
        return (
            np.where(is_covered, values[name].fill_null(0).to_numpy(), 0)
            .clip(-(2**20), 2**20)
            .astype(np.int32)
        )

    issue_age, duration, positions = whole("issue_age"), whole("_duration"), whole(key)
    first_year, last_year = duration.clip(0) // 12, (duration + whole("_end_month") - 1) // 12
    if rule.after_years:
        first_year = np.maximum(first_year, whole(rule.after_years))
    if rule.from_age:
        first_year = np.maximum(first_year, whole(rule.from_age) - issue_age)

    for position in np.flatnonzero(np.bincount(positions[is_covered])):
        name = basis.names(rule.kind)[position]
        if (table := rates.get(name if rule.kind == "table" else AGE_TABLES + name)) is None:
            continue
        rows, gaps = np.flatnonzero(is_covered & (positions == position)), _first_year_without_rate(table)
        gap = gaps[issue_age[rows].clip(0, len(table)), first_year[rows].clip(0, len(table))].clip(
            first_year[rows]
        )
        if (outside := gap <= last_year[rows]).any():
            ages = np.flatnonzero(~np.isnan(table).all(axis=1))
            span = (
                f"runs from age {ages[0]} to {ages[-1]}"
                if rule.kind == "table"
                else f"starts at age {ages[0]}"
            )
            age = np.full(len(values), -1)
            age[rows[outside]] = (issue_age[rows] + gap)[outside]
            problem = f"reaches an age for which table {name} has no rate; it {span}"
            yield Breach("issue_age", pl.Series(age >= 0), problem, "age " + pl.Series(age).cast(pl.String))
        if rule.kind == "age table" and len(wild := table[(table < rule.low) | (table > rule.high)]):
            problem = f"holds {wild[0]:g}, but each of its rates must be {range_of(rule)}"
            yield Breach(key, pl.Series(is_covered & (positions == position)), problem, policies.words[key])


def _first_year_without_rate(rates: NDArray[np.float64]) -> NDArray[np.int64]:
    """By issue age and policy year index, the first year from then on for which the table has no rate."""
    size = len(rates) + 1
    issue_age, year = np.ogrid[:size, :size]
    padded = np.vstack([rates, np.full((size + 1, rates.shape[1]), np.nan)])
    missing = np.isnan(padded[issue_age + year, np.minimum(year, rates.shape[1] - 1)])
    return np.minimum.accumulate(np.where(missing, year, size)[:, ::-1], axis=1)[:, ::-1]
