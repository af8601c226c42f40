"""The rules that a row of the in-force must satisfy before it is projected.

A missing input is NaN, which fails every comparison, so only the rule about missing inputs reports it.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce, wraps
from typing import NamedTuple, ParamSpec

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import suggestion
from seriatim.inputs.basis import AGE_TABLES, EPOCH, MAX_MONTHS, Basis, Rates, is_closed
from seriatim.inputs.inforce.categoricals import Categorical, Floats, Mask, fill_nan
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.extract import Extract, has_percent_sign
from seriatim.inputs.inforce.policies import (
    CATEGORICAL_KINDS,
    FUTURE_YEARS,
    PLAN_LIST,
    Classification,
    Classified,
    Names,
    Policies,
    Unclassified,
    improvement_limit,
)
from seriatim.inputs.plans import describe_range, is_share
from seriatim.io.headers import CONTROL_CHARACTER
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT, Input
from seriatim_kernels.reserves.standards import STANDARDS

Parameters = ParamSpec("Parameters")
Integers = NDArray[np.int32]

_MULTIPLIER = "mortality_multiplier"
_TABLE_RATING = re.compile(r"rating|rated|rtg|sub_?(standard|std)|table|tbl|extra")
_UNPRINTABLE = "holds a control character; remove it"
_NO_DEATHS = (
    "would mean that no one dies. A standard life is 1, and table 2 is usually 1.5; "
    "say what each table rating stands for under [codes]"
)


class Violation(NamedTuple):
    """A violation marks the rows that break one rule, and says what is wrong with their cell in `column`."""

    column: str
    rows: Mask
    problem: str | Names
    value: Floats | Names | None = None  # A message shows this value or, by default, the cell.

    def to_frame(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Return the cells of the rows at fault, with the columns `_value` and `_problem` added."""
        if isinstance(self.value, Categorical):
            value = self.value.column(pl.String)
        elif self.value is None:
            value = pl.lit(cells.get_column(self.column, default=None))
        else:
            value = pl.lit(pl.Series(np.broadcast_to(self.value, len(cells)), nan_to_null=True))
            value = value.cast(pl.Int32).cast(pl.Date) if self.column == "issue_date" else value
        problem = pl.lit(self.problem) if isinstance(self.problem, str) else self.problem.column(pl.String)
        marked = cells.with_columns(_value=value, _problem=problem)
        return marked.filter(np.broadcast_to(self.rows, len(cells)))


def rows_at_fault(violations: Iterable[Violation]) -> Mask:
    return reduce(np.logical_or, (violation.rows for violation in violations), np.array(False))


def list_broken(rules: Callable[Parameters, Iterator[Violation]]) -> Callable[Parameters, list[Violation]]:
    """Make a generator of rules return a list of those that at least one row breaks."""

    @wraps(rules)
    def broken(*args: Parameters.args, **kwargs: Parameters.kwargs) -> list[Violation]:
        with np.errstate(over="ignore", invalid="ignore"):  # A cell may hold any number at all.
            return [violation for violation in rules(*args, **kwargs) if violation.rows.any()]

    return broken


@list_broken
def identity_violations(cells: pl.DataFrame, classified: Classified, basis: Basis) -> Iterator[Violation]:
    """Check each row's id, plan, product, segment and valuation date."""
    ids = cells["policy_id"]
    yield Violation("policy_id", ids.is_null().to_numpy(), "is blank; every row needs an id of its own")
    unprintable = ids.str.contains(CONTROL_CHARACTER).fill_null(False).to_numpy()
    yield Violation("policy_id", unprintable, _UNPRINTABLE)
    segments = classified.map(lambda row: row.segment if isinstance(row, Classification) else "")
    unprintable = segments.where(lambda name: bool(re.search(CONTROL_CHARACTER, name)))
    yield Violation("segment", unprintable, _UNPRINTABLE)

    culprits = classified.map(lambda row: row.column if isinstance(row, Unclassified) else None)
    if any(culprits.values):
        plans = classified.map(lambda row: None if row.plan is None else basis.plans[row.plan].name)
        products = ", ".join(dict.fromkeys(product.name.casefold() for product in basis.products))
        problems: dict[str, str | Names] = {
            "plan": f"is not one of the plans; {suggestion('', [plan.name for plan in basis.plans])}",
            "product": f"is not a product; choose from {products}, "
            'or write keep_columns = ["product"] if it means something else',
            "segment": plans.map("is blank, and plan {} has none to fall back on".format),
        }
        for column, problem in problems.items():
            yield Violation(column, culprits.where({column}.__contains__), problem)
    if "valuation_date" in cells.columns:
        differs = cells["valuation_date"].ne_missing(basis.valuation_date).to_numpy()
        yield Violation("valuation_date", differs, f"is not the valuation's date, {basis.valuation_date}")


@list_broken
def ambiguous_cells(
    extract: Extract, raw: pl.DataFrame, cells: pl.DataFrame, basis: Basis
) -> Iterator[Violation]:
    """Check for numbers that are in range, but are more likely to be percents or table ratings."""
    for key, header in extract.names.items():
        rules = [product.inputs[key] for product in basis.products if key in product.inputs]
        least = max((rule.percent_from or math.inf for rule in rules), default=math.inf)
        if least == math.inf or header in extract.percents or header in extract.codes:
            continue
        # A larger number is out of range, which has its own message.
        if (large := cells[key].abs().is_between(least, max(rule.high for rule in rules))).any():
            problem = (
                f"means {least:.0%} or more, which is unlikely. If the column is in percent, write "
                f'percent_columns = ["{column_of(key)}"]; if the rate is meant, write it as text, with %'
            )
            unsigned = large & ~has_percent_sign(raw, header)
            yield Violation(key, unsigned.fill_null(False).to_numpy(), problem)
    if _MULTIPLIER in cells.columns:
        multipliers = cells[_MULTIPLIER].to_numpy()
        is_in_plan = any(plan.values.get(_MULTIPLIER, 1.0) != 1.0 for plan in basis.plans)
        if is_in_plan and _TABLE_RATING.search(extract.names[_MULTIPLIER]):
            problem = (
                f"seems to be a table rating, but would replace the plan's {_MULTIPLIER}. "
                "Map the column to rating, which multiplies it"
            )
            yield Violation(_MULTIPLIER, ~np.isnan(multipliers), problem)
        else:
            yield Violation(_MULTIPLIER, multipliers == 0, _NO_DEATHS)


@list_broken
def input_violations(policies: Policies, basis: Basis, funds_known: bool) -> Iterator[Violation]:
    """Check that each input is present and keeps the rules that its product declares."""
    values, formulas = policies.numbers, policies.formulas
    for key, rule in formulas.inputs.items():
        if rule.optional:
            continue
        if np.isnan(value := values[key]).any():
            yield from _missing_input(policies, key, basis, funds_known)
        if rule.kind in ("number", "whole"):
            yield from _range_violations(key, rule, value, values["policy_count"])
        if rule.zero_before_issue and basis.new_business:
            funded = (values["_duration"] <= 0) & (abs(value) > 0)
            yield Violation(key, funded, "must be 0 for a policy that has not been issued", value)
        if rule.not_below and rule.kind not in CATEGORICAL_KINDS:
            below = (value < values[rule.not_below]) & (values[rule.not_below] != PLAN_LIST)
            yield Violation(key, below, f"cannot be below {rule.not_below}", value)
        if rule.adjustment and (given := abs(value - rule.default_number) > 0).any():
            problem = f"would change nothing, since no event of product {formulas.name} reads it"
            unused, shown = given & (key not in formulas.inputs_read), policies.categoricals.get(key, value)
            yield Violation(key, unused, f"{problem}; use it, or remove it", shown)
    if FUTURE_YEARS in values:
        limits = policies.classification.numbers(lambda row: improvement_limit(row, basis))
        for name, standard in STANDARDS.items():
            if limit := standard.improvement_limit:
                too_long = (limits == limit) & (values[FUTURE_YEARS] > limit)
                problem = f"must be at most {limit} in a {name} segment (VM-20 section 9.C.7.f)"
                yield Violation(FUTURE_YEARS, too_long, problem, values[FUTURE_YEARS])
    if "rating" in values and formulas.inputs["rating"].adjustment:
        yield Violation("rating", values["rating"] == 0, _NO_DEATHS, values["rating"])
    for total in dict.fromkeys(rule.part_of for rule in formulas.inputs.values() if rule.part_of):
        yield _parts_exceed_total(total, values, formulas.inputs)


@list_broken
def coverage_violations(policies: Policies, basis: Basis, rates: Rates) -> Iterator[Violation]:
    """Check that each row is in force, and that its tables have rates for the whole of its coverage."""
    values, inputs = policies.numbers, policies.formulas.inputs
    issued = values["issue_date"]
    if not basis.new_business:
        problem = "is after the valuation date; write new_business = true to admit it"
        yield Violation("issue_date", issued > (basis.valuation_date - EPOCH).days, problem, issued)
    if not policies.formulas.has_cover:
        return
    valid = ~np.isnan(values["_duration"] + values["issue_age"] + values["term_years"])
    for key in ("issue_age", "term_years"):
        valid = valid & ~_is_out_of_range(values[key], inputs[key])
    months_left = 12 * values["term_years"] - values["_duration"]
    problem = "the term ended before the valuation date; remove the row"
    yield Violation("issue_date", valid & (months_left < 0), problem, issued)

    valid = valid & ~np.isnan(values["_last_age"])
    too_long = valid & (values["_end_month"] > MAX_MONTHS)
    problem = f"cover runs past the limit of {MAX_MONTHS:,} months of projection"
    yield Violation("issue_date", too_long, problem, issued)

    covered = valid & (months_left > 0) & ~too_long & (values["_first_month"] < values["_end_month"])
    for key, rule in inputs.items():
        if rule.cover != "any":
            yield _term_too_short(key, rule, values, valid)
        if rule.kind in ("table", "age table") and (rows := covered & ~np.isnan(values[key])).any():
            yield from _table_violations(policies, key, rows, basis, rates)


def _missing_input(policies: Policies, key: str, basis: Basis, funds_known: bool) -> Iterator[Violation]:
    """Yield the rows on which an input has no value, and those on which it names nothing that exists."""
    inputs, missing = policies.formulas.inputs, np.isnan(policies.numbers[key])
    if names := policies.categoricals.get(key):
        kind, is_named = inputs[key].kind, names.where(lambda name: name is not None)
        if kind != "fund" or funds_known:
            hint = suggestion("", inputs[key].choices or basis.names(kind))
            yield Violation(key, missing & is_named, f"is not a known {kind}; {hint}", names)
        missing = missing & ~is_named
    if needed_with := inputs[key].needed_with:
        missing = missing & (abs(policies.numbers[needed_with]) > 0)
    alternatives = [key, *(other for other, rule in inputs.items() if rule.instead_of == key)]
    if blank := [column for column in alternatives if column in policies.batch.columns]:
        column, problem = blank[0], "is blank, and plan {} has no value to fall back on"
    else:
        named = f" {' or '.join(map(column_of, alternatives))}" if "." in key else ""
        column, problem = key, f"is required; add the column{named}, or write it in plan {{}}"
    plans = policies.classification.map(lambda row: basis.plans[row.plan].name)
    yield Violation(column, missing, plans.map(problem.format))


def _range_violations(key: str, rule: Input, value: Floats, policy_count: Floats) -> Iterator[Violation]:
    problem = f"must be {describe_range(rule)}"
    if is_share(rule):
        problem += f'; if the column is in percent, write percent_columns = ["{column_of(key)}"]'
    yield Violation(key, _is_out_of_range(value, rule), problem, value)
    is_amount = rule.high == LARGEST_AMOUNT and key != "policy_count"
    if is_amount and (too_large := value * policy_count > LARGEST_AMOUNT).any():
        problem = f"times policy_count is over the limit of {LARGEST_AMOUNT:g} for a row; split the row"
        yield Violation(key, too_large & (value <= rule.high), problem, value)


def _is_out_of_range(value: Floats, rule: Input) -> Mask:
    outside: Mask = (value < rule.low) | ((value > rule.high) & (value != PLAN_LIST))
    return outside | (np.floor(value) < value) if rule.kind == "whole" else outside


def _parts_exceed_total(total: str, values: Mapping[str, Floats], inputs: Mapping[str, Input]) -> Violation:
    """Mark the rows whose parts, such as the funds of an account, add up to more than their total."""
    parts = {key: rule for key, rule in inputs.items() if rule.part_of == total}
    shares = sum((values[key] for key in parts if is_share(parts[key])), 0 * values[total])
    amounts = sum((values[key] for key in parts if not is_share(parts[key])), shares * values[total])
    rounding = 0.005 * len(parts)  # Each part may have been rounded to the cent.
    exceeds = (shares > 1 + 1e-9) | (amounts > values[total] * (1 + 1e-9) + rounding)
    tables = ", ".join(dict.fromkeys(key.partition(".")[0] for key in parts))
    problem = f"is less than its parts add up to: {tables}"
    return Violation(total, exceeds | (values[total] == PLAN_LIST), problem, values[total])


def _term_too_short(key: str, rule: Input, values: Mapping[str, Floats], valid: Mask) -> Violation:
    term, to_last_age = values["term_years"], values["_last_age"] - values["issue_age"]
    if rule.cover == "for life":
        problem = f"ends the cover, but {key.partition('.')[0]} is for life; write 999"
        return Violation("term_years", valid & (term < to_last_age), problem, term)
    years = values[key] + (values[rule.after_years] if rule.after_years else 0)
    beyond = valid & (values[key] > 0) & ((years > term) | (years > to_last_age))
    return Violation(key, beyond, "runs past term_years, or past the mortality table's last age", values[key])


def _table_violations(
    policies: Policies, key: str, covered: Mask, basis: Basis, rates: Rates
) -> Iterator[Violation]:
    """Check that the table which an input names has a valid rate for each year in which a row reads it."""
    values, rule, names = policies.numbers, policies.formulas.inputs[key], policies.categoricals[key]
    prefix = "" if rule.kind == "table" else AGE_TABLES

    def integers(name: str) -> Integers:
        # A missing or huge number is on a row that is not covered, or that has a fault of its own.
        return np.asarray(fill_nan(values[name], 0).clip(-(2**20), 2**20).astype(np.int32))

    def tables_named_by(name: str) -> Categorical[str]:
        return Categorical.from_codes(integers(name), basis.names(rule.kind).__getitem__)

    issue_age, duration = integers("issue_age"), integers("_duration")
    first_year, last_year = duration.clip(0) // 12, (duration + integers("_end_month") - 1) // 12
    if rule.after_years:
        first_year = np.maximum(first_year, integers(rule.after_years))
    if rule.from_age:
        first_year = np.maximum(first_year, integers(rule.from_age) - issue_age)

    used = tables_named_by(key)
    tables = [rates.get(prefix + name) for name in used.values]
    gap_year = _first_gap(tables, used.codes, issue_age, first_year)
    has_gap = covered & (gap_year <= last_year)
    if rule.not_below:
        pairs = used.zip(tables_named_by(rule.not_below))
        masked = [_mask_below(*(rates.get(prefix + name) for name in pair)) for pair in pairs.values]
        below = _first_gap(masked, pairs.codes, issue_age, first_year) <= last_year
        loaded = pairs.where(lambda pair: all(prefix + name in rates for name in pair))
        comparable = covered & ~has_gap & loaded & ~np.isnan(values[rule.not_below])
        yield Violation(key, comparable & below, f"cannot be below {rule.not_below}", names)
    for code, (name, table) in enumerate(zip(used.values, tables, strict=True)):
        if table is None:
            continue
        if (rows := has_gap & (used.codes == code)).any():
            yield from _age_violations(rule, name, table, rows, issue_age + gap_year)
        if rule.kind == "age table" and len(invalid := table[(table < rule.low) | (table > rule.high)]):
            problem = f"holds {invalid[0]:g}, but each of its rates must be {describe_range(rule)}"
            yield Violation(key, covered & (used.codes == code), problem, names)


def _age_violations(rule: Input, name: str, table: Floats, rows: Mask, age: Integers) -> Iterator[Violation]:
    first, last = np.flatnonzero(~np.isnan(table).all(axis=1))[[0, -1]]
    extent = f"runs from age {first} to {last}" if rule.kind == "table" else f"starts at age {first}"
    problem = f"reaches an age for which table {name} has no rate; it {extent}"
    ages = Categorical.from_codes(np.where(rows, age, 0), "age {}".format)
    outlives = rows & (age >= len(table)) & (rule.kind == "table" and not is_closed(table))
    close = f'close_tables = ["{name}"]'
    hint = f"Use a table that covers the later ages or, if everyone is to die at {last}, write {close}"
    yield Violation("issue_age", outlives, f"{problem}. {hint}", ages)
    yield Violation("issue_age", rows & ~outlives, problem, ages)


def _mask_below(table: Floats | None, floor: Floats | None) -> Floats | None:
    if table is None or floor is None:
        return None
    years = np.arange(max(table.shape[1], floor.shape[1]))
    table, floor = (each.take(years, axis=1, mode="clip") for each in (table, floor))
    return np.where(table < floor, np.nan, table)


def _first_gap(
    tables: Sequence[Floats | None], table_codes: NDArray[np.intp], issue_age: Integers, from_year: Integers
) -> Integers:
    """Return each row's first year, from `from_year` on, in which its table has no rate. Issue is year 0.

    The answer is tabulated for every table, issue age and year, so that a row costs one look-up.
    """
    size = max((len(rates) for rates in tables if rates is not None), default=0) + 1
    gaps = np.zeros((len(tables), size, size), np.int32)
    ages, years = np.ogrid[:size, :size]
    for position, rates in enumerate(tables):
        if rates is not None:
            padded = np.vstack([np.isnan(rates), np.ones((2 * size, rates.shape[1]), bool)])
            missing = padded[ages + years, np.minimum(years, rates.shape[1] - 1)]
            gaps[position] = np.minimum.accumulate(np.where(missing, years, size)[:, ::-1], axis=1)[:, ::-1]
    index = (table_codes * size + issue_age.clip(0, size - 1)) * size + from_year.clip(0, size - 1)
    return np.asarray(np.maximum(gaps.take(index), from_year))
