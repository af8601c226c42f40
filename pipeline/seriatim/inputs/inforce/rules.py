"""What a row must satisfy to be projected. Each rule gives the rows that break it."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import suggestion
from seriatim.inputs import limits
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.policies import WORDS, Policies
from seriatim.inputs.plans import EPOCH, column_of, is_share, range_of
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
    cells, values, inputs = policies.cells, policies.values, policies.formulas.inputs
    plan = pl.lit(pl.Series([plan.name for plan in basis.plans])).gather(pl.col("_plan"))
    for key, rule in inputs.items():
        given = policies.words.get(key, values[key])
        missing = given.is_null() & values[key].is_null()
        if rule.optional:
            continue
        if rule.needed_with:
            missing &= values[rule.needed_with] != 0
        columns = [key, *(other for other, its in inputs.items() if its.instead_of == key)]
        if blank := [column for column in columns if column in cells.columns]:
            yield Breach(
                blank[0], missing, pl.format("is blank, and plan {} has no value to fall back on", plan)
            )
        else:
            named = f" {' or '.join(map(column_of, columns))}" if "." in key else ""
            yield Breach(
                key, missing, pl.format(f"is required; add the column{named}, or write it in plan {{}}", plan)
            )

        if rule.kind in WORDS and (rule.kind != "fund" or funds_known):
            names = list(rule.choices or basis.names(rule.kind))
            unknown = given.is_not_null() & values[key].is_null()
            yield Breach(key, unknown, f"is not a known {rule.kind}; {suggestion('', names)}", given)
        elif rule.kind in ("number", "whole"):
            problem = f"must be {range_of(rule)}"
            if is_share(rule):
                problem += f'; if the column is in percent, write percent_columns = ["{column_of(key)}"]'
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
        if rule.not_below:
            below = (values[key] < values[rule.not_below]) & values[rule.not_below].is_not_nan()
            yield Breach(key, below, f"cannot be below {rule.not_below}", values[key])
    for whole in dict.fromkeys(rule.part_of for rule in inputs.values() if rule.part_of):
        yield _parts_over(whole, values, inputs)


def _parts_over(whole: str, values: pl.DataFrame, inputs: dict[str, Input]) -> Breach:
    parts = {key: is_share(rule) for key, rule in inputs.items() if rule.part_of == whole}
    shares = sum((values[key] for key in parts if parts[key]), 0 * values[whole])
    amounts = sum((values[key] for key in parts if not parts[key]), shares * values[whole])
    over = (shares > 1 + 1e-9) | (amounts > values[whole] * (1 + 1e-9) + 0.005 * len(parts))  # cents round
    tables = ", ".join(dict.fromkeys(key.partition(".")[0] for key in parts))
    return Breach(whole, over, f"is less than its parts add up to: {tables}", values[whole])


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
    for key, rule in rules.items():
        if rule.cover != "any":
            yield _too_little_cover(key, rule, values, sound)
        if rule.kind not in ("table", "age table"):
            continue
        for position in values[key].filter(covered).drop_nulls().unique().sort():
            name = basis.names(rule.kind)[int(position)]
            table = rates.get(name if rule.kind == "table" else AGE_TABLES + name)
            rows = covered & (values[key] == position).fill_null(False)
            if table is not None:
                yield _outside_table(values, rows, rule, name, table)
            if table is not None and rule.kind == "age table":
                outside = table[(table < rule.low) | (table > rule.high)]
                if len(outside):
                    problem = f"holds {outside[0]:g}, but each of its rates must be {range_of(rule)}"
                    yield Breach(key, rows, problem, policies.words[key])


def _too_little_cover(key: str, rule: Input, values: pl.DataFrame, sound: pl.Series) -> Breach:
    to_last_age = values["_last_age"] - values["issue_age"]
    if rule.cover == "for life":
        problem = f"ends the cover, but {key.partition('.')[0]} is for life; write 999"
        return Breach(
            "term_years", sound & (values["term_years"] < to_last_age), problem, values["term_years"]
        )
    years = values[key] + (values[rule.after_years] if rule.after_years else 0)
    beyond = sound & (values[key] > 0) & ((years > values["term_years"]) | (years > to_last_age))
    return Breach(key, beyond, "runs past term_years, or past the mortality table's last age", values[key])


def _out_of_range(value: pl.Series, rule: Input) -> pl.Series:
    least, most = cast(float | None, value.min()), cast(float | None, value.max())
    if least is None or most is None or rule.low <= least <= most <= rule.high:
        outside = pl.zeros(len(value), pl.Boolean, eager=True)
    else:
        outside = value.is_not_nan() & ((value < rule.low) | (value > rule.high))
    return outside | (value != value.floor()) if rule.kind == "whole" else outside


def _outside_table(
    values: pl.DataFrame, rows: pl.Series, rule: Input, name: str, rates: NDArray[np.float64]
) -> Breach:
    def where_covered(column: pl.Series) -> NDArray[np.int64]:
        return np.where(rows.to_numpy(), column.fill_null(0).to_numpy(), 0).astype(np.int64)

    issue_age = where_covered(values["issue_age"])
    first_year = where_covered(values["_duration"].clip(0) // 12)
    if rule.after_years:
        first_year = np.maximum(first_year, where_covered(values[rule.after_years]))
    if rule.from_age:
        first_year = np.maximum(first_year, where_covered(values[rule.from_age]) - issue_age)
    last_year = where_covered((values["_duration"] + values["_end_month"] - 1) // 12)
    gaps = _first_year_without_rate(rates)
    gap = gaps[np.minimum(issue_age, len(gaps) - 1), np.minimum(first_year, len(gaps) - 1)].clip(first_year)
    outside = pl.Series(gap <= last_year) & rows
    ages = np.flatnonzero(~np.isnan(rates).all(axis=1))
    span = f"runs from age {ages[0]} to {ages[-1]}" if rule.kind == "table" else f"starts at age {ages[0]}"
    problem = f"reaches an age for which table {name} has no rate; it {span}"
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
