"""What a row must satisfy to be projected. Each rule gives the rows that break it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import suggestion
from seriatim.inputs import limits
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.policies import WORDS, Policies
from seriatim.inputs.plans import EPOCH, is_share, range_of
from seriatim_kernels.interface.inputs import LARGEST_AMOUNT, Input


class Breach(NamedTuple):
    column: str
    rows: pl.Series
    """True where the rule is broken. Null, as where an input is missing, is another rule's business."""
    problem: str | pl.Expr
    shown: pl.Series | None = None
    """What to show as the value, if not the cell."""


def identity_breaches(cells: pl.DataFrame, basis: Basis) -> Iterator[Breach]:
    yield Breach("policy_id", cells["policy_id"].is_null(), "is blank; every row needs an id of its own")
    for column in cells["_column"].drop_nulls().unique().sort():
        yield Breach(column, cells["_column"] == column, pl.col("_problem"))
    if "valuation_date" in cells.columns:
        differs = cells["valuation_date"].ne_missing(basis.valuation_date)
        yield Breach("valuation_date", differs, f"is not the valuation's date, {basis.valuation_date}")


def input_breaches(policies: Policies, basis: Basis, funds_known: bool) -> Iterator[Breach]:
    cells, values = policies.cells, policies.values
    plan = pl.lit(pl.Series([plan.name for plan in basis.plans])).gather(pl.col("_plan"))
    for key, rule in policies.formulas.inputs.items():
        given = policies.words.get(key, values[key])
        missing = given.is_null() & values[key].is_null()
        if rule.needed_with:
            missing &= values[rule.needed_with] != 0
        if key in cells.columns:
            yield Breach(key, missing, pl.format("is blank, and plan {} has no value to fall back on", plan))
        else:
            yield Breach(key, missing, pl.format("is required; add the column, or write it in plan {}", plan))

        if rule.kind in WORDS and (rule.kind != "fund" or funds_known):
            names = {"choice": list(rule.choices), "table": basis.tables, "fund": basis.funds}[rule.kind]
            unknown = given.is_not_null() & values[key].is_null()
            yield Breach(key, unknown, f"is not a known {rule.kind}; {suggestion('', names)}", given)
        elif rule.kind in ("number", "whole"):
            problem = f"must be {range_of(rule)}"
            if is_share(rule):
                problem += f'; if the column is in percent, write percent_columns = ["{key}"]'
            yield Breach(key, _out_of_range(values[key], rule), problem, values[key])
            if rule.high == LARGEST_AMOUNT and key != "policy_count":
                large = (values[key] <= rule.high) & (values[key] * values["policy_count"] > LARGEST_AMOUNT)
                problem = (
                    f"times policy_count is over the limit of {LARGEST_AMOUNT:g} for a row; split the row"
                )
                yield Breach(key, large & values[key].is_not_nan(), problem, values[key])
        if rule.zero_before_issue:
            funded = (values["_duration"] <= 0) & (values[key] != 0) & basis.new_business
            yield Breach(key, funded, "must be 0 for a policy that has not been issued", values[key])


def cover_breaches(policies: Policies, basis: Basis, rates: Rates) -> Iterator[Breach]:
    values = policies.values
    issued = values["issue_date"].cast(pl.Int32).cast(pl.Date)
    if not basis.new_business:
        later = values["issue_date"] > (basis.valuation_date - EPOCH).days
        yield Breach(
            "issue_date", later, "is after the valuation date; write new_business = true to admit it", issued
        )
    if not policies.formulas.has_cover:
        return
    rules = policies.formulas.inputs
    sound = values["_duration"].is_not_null()
    for key in ("issue_age", "term_years"):
        sound &= ~_out_of_range(values[key], rules[key]).fill_null(True)
    remaining = 12 * values["term_years"] - values["_duration"]
    yield Breach(
        "issue_date",
        sound & (remaining < 0),
        "the term ended before the valuation date; remove the row",
        issued,
    )
    sound &= values["_last_age"].is_not_null()
    far = sound & (values["_end_month"] > limits.MONTHS)
    yield Breach(
        "issue_date", far, f"cover runs past the limit of {limits.MONTHS:,} months of projection", issued
    )

    covered = sound & (remaining > 0) & ~far & (values["_first_month"] < values["_end_month"])
    for key in (key for key, rule in rules.items() if rule.kind == "table"):
        for position in values[key].filter(covered).drop_nulls().unique().sort():
            if (name := basis.tables[int(position)]) in rates:
                yield _outside_table(
                    values, covered & (values[key] == position).fill_null(False), name, rates[name]
                )


def _out_of_range(value: pl.Series, rule: Input) -> pl.Series:
    outside = value.is_not_nan() & ((value < rule.low) | (value > rule.high))
    return outside | (value != value.floor()) if rule.kind == "whole" else outside


def _outside_table(values: pl.DataFrame, rows: pl.Series, name: str, rates: NDArray[np.float64]) -> Breach:
    def where_covered(column: pl.Series) -> NDArray[np.int64]:
        return np.where(rows.to_numpy(), column.fill_null(0).to_numpy(), 0).astype(np.int64)

    issue_age = where_covered(values["issue_age"])
    first_year = where_covered(values["_duration"].clip(0) // 12)
    last_year = where_covered((values["_duration"] + values["_end_month"] - 1) // 12)
    gaps = _first_year_without_rate(rates)
    gap = gaps[np.minimum(issue_age, len(gaps) - 1), np.minimum(first_year, len(gaps) - 1)].clip(first_year)
    outside = pl.Series(gap <= last_year) & rows
    ages = np.flatnonzero(~np.isnan(rates).all(axis=1))
    problem = f"reaches an age for which table {name} has no rate; it runs from age {ages[0]} to {ages[-1]}"
    return Breach(
        "issue_age",
        outside,
        problem,
        "age " + pl.Series(issue_age + gap).cast(pl.String) if outside.any() else None,
    )


def _first_year_without_rate(rates: NDArray[np.float64]) -> NDArray[np.int64]:
    """By issue age and policy year index, the first year from then on for which the table has no rate."""
    size = len(rates) + 1
    issue_age, year = np.ogrid[:size, :size]
    padded = np.vstack([rates, np.full((size + 1, rates.shape[1]), np.nan)])
    missing = np.isnan(padded[issue_age + year, np.minimum(year, rates.shape[1] - 1)])
    return np.minimum.accumulate(np.where(missing, year, size)[:, ::-1], axis=1)[:, ::-1]
