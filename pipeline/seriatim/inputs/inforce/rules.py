"""What a row must satisfy to be projected. Each rule gives the rows that break it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce, wraps
from typing import NamedTuple, ParamSpec

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import suggestion
from seriatim.inputs import limits
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.categoricals import Categorical, Floats, Mask, categorical, filled
from seriatim.inputs.inforce.policies import (
    FUTURE_YEARS,
    LISTED,
    WORDS,
    Member,
    Outsider,
    Policies,
    is_under_vm20,
)
from seriatim.inputs.mortality import is_closed
from seriatim.inputs.plans import EPOCH, column_of, is_share, range_of
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT, Input
from seriatim_kernels.ir.graph import Formulas, Node
from seriatim_kernels.products.features.mortality import VM20_FUTURE_YEARS

Given = ParamSpec("Given")


class Violation(NamedTuple):
    column: str
    rows: Mask
    """True where the rule is broken. Where an input is missing, that is another rule's business."""
    problem: str | Categorical[str | None]
    shown: Floats | Categorical[str | None] | None = None
    """What to show as the value, if not the cell."""

    def told(self, cells: pl.DataFrame) -> pl.DataFrame:
        """The cells of the rows at fault, with their `_value` and `_problem` as text."""
        problem = pl.lit(self.problem) if isinstance(self.problem, str) else self.problem.column(pl.String)
        told = cells.with_columns(_value=self._value(cells), _problem=problem)
        return told.filter(np.broadcast_to(self.rows, len(cells)))

    def _value(self, cells: pl.DataFrame) -> pl.Expr:
        if isinstance(self.shown, Categorical):
            return self.shown.column(pl.String)
        if self.shown is None:
            value = cells.get_column(self.column, default=None)
        else:
            value = pl.Series(np.broadcast_to(self.shown, len(cells)), nan_to_null=True)
            if self.column == "issue_date":
                value = value.cast(pl.Int32).cast(pl.Date)
        text = pl.lit(value).cast(pl.String)
        return text.str.strip_suffix(".0") if value is not None and value.dtype.is_float() else text


def rows_at_fault(violations: Iterable[Violation]) -> Mask:
    return reduce(np.logical_or, (violation.rows for violation in violations), np.array(False))


def only_broken(rules: Callable[Given, Iterator[Violation]]) -> Callable[Given, list[Violation]]:
    """Leaves out the rules that every row keeps."""

    @wraps(rules)
    def broken(*arguments: Given.args, **named: Given.kwargs) -> list[Violation]:
        with np.errstate(over="ignore", invalid="ignore"):  # a cell may hold any number at all
            return [violation for violation in rules(*arguments, **named) if violation.rows.any()]

    return broken


def table_violations(
    policies: Policies, key: str, covered: Mask, basis: Basis, rates: Rates
) -> Iterator[Violation]:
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
    used = categorical(basis.names(rule.kind).__getitem__, whole(key))
    tables = [rates.get(prefix + name) for name in used.values]
    gap = _first_years_without_rate(tables, used.codes, issue_age, first_year)
    outside = covered & (gap <= last_year)
    if rule.not_below:
        pairs = used.beside(categorical(basis.names(rule.kind).__getitem__, whole(rule.not_below)))
        kept = [_unless_below(*(rates.get(prefix + name) for name in pair)) for pair in pairs.values]
        below = _first_years_without_rate(kept, pairs.codes, issue_age, first_year) <= last_year
        known = pairs.where(lambda pair: all(prefix + name in rates for name in pair))
        compared = covered & ~outside & known & ~np.isnan(values[rule.not_below])
        yield Violation(key, compared & below, f"cannot be below {rule.not_below}", policies.words[key])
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
            age = categorical("age {}".format, np.where(outside, issue_age + gap, 0))
            rows = outside & (used.codes == code)
            if rule.kind == "table" and not is_closed(table):
                outlives = rows & (issue_age + gap >= len(table))
                hint = (
                    "Use a table that covers the later ages or, if everyone is to die at "
                    f'{ages[-1]}, write close_tables = ["{name}"]'
                )
                yield Violation("issue_age", outlives, f"{problem}. {hint}", age)
                rows = rows & ~outlives
            yield Violation("issue_age", rows, problem, age)
        if rule.kind == "age table" and len(wild := table[(table < rule.low) | (table > rule.high)]):
            problem = f"holds {wild[0]:g}, but each of its rates must be {range_of(rule)}"
            yield Violation(key, covered & (used.codes == code), problem, policies.words[key])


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


NO_DEATHS = (
    "would mean that no one dies. A standard life is 1, and table 2 is usually 1.5; "
    "say what each table rating stands for under [codes]"
)


@only_broken
def identity_violations(
    cells: pl.DataFrame, members: Categorical[Member | Outsider], basis: Basis
) -> Iterator[Violation]:
    if cells["policy_id"].has_nulls():
        blank = cells["policy_id"].is_null().to_numpy()
        yield Violation("policy_id", blank, "is blank; every row needs an id of its own")
    outsiders = members.map(lambda member: member if isinstance(member, Outsider) else Outsider(None))
    for column in sorted({outsider.column for outsider in outsiders.values if outsider.column}):
        yield _outside_for(column, outsiders)
    if "valuation_date" in cells.columns:
        differs = cells["valuation_date"].ne_missing(basis.valuation_date).to_numpy()
        yield Violation("valuation_date", differs, f"is not the valuation's date, {basis.valuation_date}")


def _outside_for(column: str, outsiders: Categorical[Outsider]) -> Violation:
    rows = outsiders.where(lambda outsider: outsider.column == column)
    return Violation(column, rows, outsiders.map(lambda outsider: outsider.problem))


@only_broken
def input_violations(policies: Policies, basis: Basis, funds_known: bool) -> Iterator[Violation]:
    values, inputs = policies.numbers, policies.formulas.inputs
    for key, rule in inputs.items():
        if rule.optional:
            continue
        if (unread := np.isnan(values[key])).any():
            written = policies.words[key].where(_is_written) if rule.kind in WORDS else np.array(False)
            yield _missing(policies, key, unread & ~written, basis)
            if rule.kind in WORDS and (rule.kind != "fund" or funds_known):
                names = list(rule.choices or basis.names(rule.kind))
                problem = f"is not a known {rule.kind}; {suggestion('', names)}"
                yield Violation(key, unread & written, problem, policies.words[key])

        if rule.kind in ("number", "whole"):
            problem = f"must be {range_of(rule)}"
            if is_share(rule):
                problem += f'; if the column is in percent, write percent_columns = ["{column_of(key)}"]'
            yield Violation(key, _out_of_range(values[key], rule), problem, values[key])
            is_amount = rule.high == LARGEST_AMOUNT and key != "policy_count"
            if is_amount and (large := values[key] * values["policy_count"] > LARGEST_AMOUNT).any():
                problem = (
                    f"times policy_count is over the limit of {LARGEST_AMOUNT:g} for a row; split the row"
                )
                yield Violation(key, large & (values[key] <= rule.high), problem, values[key])
        if rule.zero_before_issue and basis.new_business:
            funded = (values["_duration"] <= 0) & (abs(values[key]) > 0)
            yield Violation(key, funded, "must be 0 for a policy that has not been issued", values[key])
        if rule.not_below and rule.kind not in WORDS:
            below = (values[key] < values[rule.not_below]) & (values[rule.not_below] != LISTED)
            yield Violation(key, below, f"cannot be below {rule.not_below}", values[key])
        if rule.adjustment and (given := abs(values[key] - rule.default_number) > 0).any():
            name = policies.formulas.name
            problem = f"would change nothing, since no event of product {name} reads it; use it, or remove it"
            unused = given & (not _is_read(key, policies.formulas))
            yield Violation(key, unused, problem, policies.words.get(key, values[key]))
    if FUTURE_YEARS in inputs:
        limited = policies.members.where(lambda member: is_under_vm20(member, basis))
        too_long = limited & (values[FUTURE_YEARS] > VM20_FUTURE_YEARS)
        problem = f"must be at most {VM20_FUTURE_YEARS} in a vm20 segment (VM-20 section 9.C.7.f)"
        yield Violation(FUTURE_YEARS, too_long, problem, values[FUTURE_YEARS])
    if "rating" in inputs and inputs["rating"].adjustment:
        yield Violation("rating", values["rating"] == 0, NO_DEATHS, values["rating"])
    for whole in dict.fromkeys(rule.part_of for rule in inputs.values() if rule.part_of):
        yield _parts_over(whole, values, inputs)


def _is_read(key: str, formulas: Formulas) -> bool:
    operands = (operand for step in formulas.steps for operand in step.operands)
    return any(formulas.steps[operand] == Node("input", name=key) for operand in operands)


def _is_written(word: str | None) -> bool:
    return word is not None


def _missing(policies: Policies, key: str, missing: Mask, basis: Basis) -> Violation:
    inputs = policies.formulas.inputs
    if needed_with := inputs[key].needed_with:
        missing = missing & (abs(policies.numbers[needed_with]) > 0)
    plans = policies.members.map(lambda member: basis.plans[member.plan].name)
    columns = [key, *(other for other, its in inputs.items() if its.instead_of == key)]
    if blank := [column for column in columns if column in policies.batch.columns]:
        return Violation(
            blank[0], missing, plans.map("is blank, and plan {} has no value to fall back on".format)
        )
    named = f" {' or '.join(map(column_of, columns))}" if "." in key else ""
    return Violation(
        key, missing, plans.map(f"is required; add the column{named}, or write it in plan {{}}".format)
    )


def _parts_over(whole: str, values: Mapping[str, Floats], inputs: dict[str, Input]) -> Violation:
    parts = {key: is_share(rule) for key, rule in inputs.items() if rule.part_of == whole}
    shares = sum((values[key] for key in parts if parts[key]), 0 * values[whole])
    amounts = sum((values[key] for key in parts if not parts[key]), shares * values[whole])
    over = (shares > 1 + 1e-9) | (amounts > values[whole] * (1 + 1e-9) + 0.005 * len(parts))  # cents round
    tables = ", ".join(dict.fromkeys(key.partition(".")[0] for key in parts))
    problem = f"is less than its parts add up to: {tables}"
    return Violation(whole, over | (values[whole] == LISTED), problem, values[whole])


@only_broken
def cover_violations(policies: Policies, basis: Basis, rates: Rates) -> Iterator[Violation]:
    values = policies.numbers
    issued = values["issue_date"]
    if not basis.new_business:
        later = issued > (basis.valuation_date - EPOCH).days
        yield Violation(
            "issue_date", later, "is after the valuation date; write new_business = true to admit it", issued
        )
    if not policies.formulas.has_cover:
        return
    rules = policies.formulas.inputs
    sound = ~np.isnan(values["_duration"] + values["issue_age"] + values["term_years"])
    for key in ("issue_age", "term_years"):
        sound = sound & ~_out_of_range(values[key], rules[key])
    remaining = 12 * values["term_years"] - values["_duration"]
    yield Violation(
        "issue_date",
        sound & (remaining < 0),
        "the term ended before the valuation date; remove the row",
        issued,
    )
    sound = sound & ~np.isnan(values["_last_age"])
    far = sound & (values["_end_month"] > limits.MONTHS)
    yield Violation(
        "issue_date", far, f"cover runs past the limit of {limits.MONTHS:,} months of projection", issued
    )

    covered = sound & (remaining > 0) & ~far & (values["_first_month"] < values["_end_month"])
    for key, rule in rules.items():
        if rule.cover != "any":
            yield _too_little_cover(key, rule, values, sound)
        if rule.kind in ("table", "age table"):
            yield from table_violations(policies, key, covered, basis, rates)


def _too_little_cover(key: str, rule: Input, values: Mapping[str, Floats], sound: Mask) -> Violation:
    to_last_age = values["_last_age"] - values["issue_age"]
    if rule.cover == "for life":
        problem = f"ends the cover, but {key.partition('.')[0]} is for life; write 999"
        return Violation(
            "term_years", sound & (values["term_years"] < to_last_age), problem, values["term_years"]
        )
    years = values[key] + (values[rule.after_years] if rule.after_years else 0)
    beyond = sound & (values[key] > 0) & ((years > values["term_years"]) | (years > to_last_age))
    return Violation(key, beyond, "runs past term_years, or past the mortality table's last age", values[key])


def _out_of_range(value: Floats, rule: Input) -> Mask:
    outside: Mask = (value < rule.low) | ((value > rule.high) & (value != LISTED))
    return outside | (np.floor(value) < value) if rule.kind == "whole" else outside
