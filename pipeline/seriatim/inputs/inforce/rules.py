"""What a row must satisfy to be projected. Each rule gives the rows that break it."""

from collections.abc import Iterator
from typing import cast

import polars as pl

from seriatim.errors import suggestion
from seriatim.inputs import limits
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.breach import Breach
from seriatim.inputs.inforce.policies import WORDS, Policies
from seriatim.inputs.inforce.table_rules import table_breaches
from seriatim.inputs.plans import EPOCH, column_of, is_share, range_of
from seriatim_kernels.interface.inputs import LARGEST_AMOUNT, Input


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
        if rule.kind in ("table", "age table"):
            yield from table_breaches(policies, key, covered, basis, rates)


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
