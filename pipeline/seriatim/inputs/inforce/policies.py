"""One product's rows with every input resolved: the cell, else the plan's value, else the default."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from string import Formatter
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import suggestion
from seriatim.inputs.basis import Basis, Rates, name_key
from seriatim.inputs.inforce.categoricals import (
    Categorical,
    Floats,
    Mask,
    categorical_column,
    constant,
    filled,
)
from seriatim.inputs.mortality import is_closed
from seriatim.inputs.plans import EPOCH, Plan, fields_in
from seriatim.io.headers import column_name
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.products.features.mortality import VM20_FUTURE_YEARS


class Member(NamedTuple):
    plan: int
    product: int
    segment: str


class Outsider(NamedTuple):
    """A row that belongs nowhere."""

    plan: int | None
    column: str | None = None
    problem: str | None = None
    """None if the fault is its plan's, and has been told."""


def with_membership(cells: pl.DataFrame, basis: Basis) -> pl.DataFrame:
    """Adds `_plan` and `_segment`."""
    members = membership_of(cells, basis)
    segments = members.map(lambda member: member.segment if isinstance(member, Member) else None)
    return cells.with_columns(
        _plan=members.map(lambda member: member.plan).column(pl.Int64), _segment=segments.column(pl.String)
    )


def membership_of(cells: pl.DataFrame, basis: Basis) -> Categorical[Member | Outsider]:
    plans = {plan.name.strip().casefold(): position for position, plan in enumerate(basis.plans)}
    variants: dict[str, list[int]] = {}
    for position, formulas in enumerate(basis.products):
        variants.setdefault(formulas.name.casefold(), []).append(position)
    segments = {name.casefold(): name for name in basis.segments}
    plan_names, product_names = [plan.name for plan in basis.plans], ", ".join(variants)
    columns = set(cells.columns)

    def with_features(name: str, plan: Plan) -> int | None:
        """The product as it was recorded with all of the plan's features that it has."""
        features = {position: basis.products[position].features for position in variants.get(name, ())}
        fitting = [position for position in features if features[position].items() <= plan.features.items()]
        return max(reversed(fitting), key=lambda position: len(features[position]), default=None)

    def membership(plan_name: str | None, product_name: str | None, segment: str | None) -> Member | Outsider:
        position = plans.get((plan_name or "").casefold()) if "plan" in columns else 0
        if position is None:
            return Outsider(None, "plan", f"is not one of the plans; {suggestion('', plan_names)}")
        plan = basis.plans[position]
        product = plan.product
        named = (product_name or "").casefold()
        if named and (product is None or named != basis.products[product].name.casefold()):
            product = with_features(named, plan)
        if not plan.sound:
            return Outsider(position)
        if product is None:
            hint = (
                f'choose from {product_names}, or write keep_columns = ["product"] if it means something else'
            )
            return Outsider(position, "product", f"is not a product; {hint}")
        segment = segment or plan.segment
        if segment is None and "segment" in columns:
            return Outsider(position, "segment", f"is blank, and plan {plan.name} has none to fall back on")
        segment = segment or basis.products[product].name
        return Member(position, product, segments.get(segment.casefold(), segment))

    written = (
        categorical_column(cells, "plan")
        .beside(categorical_column(cells, "product"))
        .beside(categorical_column(cells, "segment"))
    )
    return written.map(lambda words: membership(*words[0], words[1]))


Words = Categorical[str | None]


def planned_word(plans: Categorical[Plan], key: str, words_of: Callable[[str], Words]) -> Words:
    """A name such as vbt_{sex}_{smoker} is spelt out from each row's cells."""
    templates = plans.map(lambda plan: value if isinstance(value := plan.values.get(key), str) else None)
    fields = list(dict.fromkeys(field for each in templates.values for field in fields_in(each or "")))
    cells: Categorical[tuple[str | None, ...]] = constant(())
    for field in fields:
        cells = cells.beside(words_of(field)).map(lambda words: (*words[0], words[1]))

    def spelt(template: str | None, words: tuple[str | None, ...]) -> str | None:
        if not template or not fields_in(template):
            return template
        # A blank must not happen to spell another table's name.
        return "".join(
            text if field is None else text + (words[fields.index(column_name(field))] or f"<blank {field}>")
            for text, field, _, _ in Formatter().parse(template)
        )

    return templates.beside(cells).map(lambda pair: spelt(*pair))


def first_word(given: Words, otherwise: Words) -> Words:
    if None not in given.values:
        return given
    return given.beside(otherwise).map(lambda words: words[1] if words[0] is None else words[0])


def numbers_for(words: Words, rule: Input, basis: Basis) -> Floats:
    numbers = rule.choices or {name: float(i) for i, name in enumerate(basis.names(rule.kind))}
    known = {name_key(rule.kind, name): number for name, number in numbers.items()}
    return words.numbers(lambda word: None if word is None else known.get(name_key(rule.kind, word)))


@np.errstate(over="ignore", invalid="ignore")  # the inputs may not have been checked yet
def cover_of(inputs: Mapping[str, Floats], formulas: Formulas, basis: Basis, rates: Rates) -> dict[str, Any]:
    """`_duration`, `_last_age`, `_first_month`, `_end_month`, `_stop_month` and `_cut_short`.

    A row is in force from its first month until before its end month. It stops a month later if it matures.
    """
    duration = _months_begun(inputs["issue_date"], np.array(float((basis.valuation_date - EPOCH).days)))
    if not formulas.has_cover:
        months = {"_last_age": -1.0, "_first_month": 0.0, "_end_month": 0.0, "_stop_month": 1.0}
        cover = {name: np.array(month) for name, month in months.items()}
        return {"_duration": duration, **cover, "_cut_short": np.array(False)}

    last_ages = np.array(
        [*(_last_age(rates[name]) if name in rates else math.nan for name in basis.tables), math.nan]
    )
    last_age = last_ages.take(filled(inputs["mortality_table"], -1).astype(np.intp))
    term = 12 * inputs["term_years"]
    first_month_at_last_age = np.fmax(np.fmax(12 * (last_age - inputs["issue_age"]), duration), 0)
    first, end = np.maximum(-duration, 0), np.fmin(term, first_month_at_last_age + 1) - duration

    horizon = 12 * basis.projection_years if basis.projection_years else math.inf
    cut_short, end = end > horizon, np.minimum(end, horizon)
    # The policies left when the projection ends mature then, if they have been issued.
    matures = ((term <= first_month_at_last_age) | cut_short) & (first < horizon)
    return {
        "_duration": duration,
        "_last_age": last_age,
        "_first_month": first,
        "_end_month": end,
        "_stop_month": end + matures if formulas.maturity else end,
        "_cut_short": cut_short,
    }


def _last_age(table: Floats) -> int:
    """Return the age at which the table ends all cover.

    An open table ends none. Its age lies past the first that has no rate, so cover for life is refused there.
    """
    return len(table) - 1 if is_closed(table) else len(table) + 1


def is_projected(numbers: Mapping[str, Floats]) -> Mask:
    return (numbers["policy_count"] > 0) & (numbers["_first_month"] < numbers["_stop_month"])


def policy_month_of(key: str, numbers: Mapping[str, Floats]) -> Floats:
    """The first policy month that starts on or after a date; for a blank, the first that is projected."""
    if np.isnan(numbers[key]).all():
        return numbers["_duration"]
    return filled(_months_begun(numbers["issue_date"], numbers[key] - 1), numbers["_duration"])


def _months_begun(issued: Floats, on: Floats) -> Floats:
    """Policy months begun on or before a date. Dates are day numbers, and NaN if they are missing."""
    if not on.ndim and (latest := issued.max()) - (earliest := issued.min()) < issued.size - 1:
        # There are fewer days than policies.
        by_day = _months_between(np.arange(earliest, latest + 1), on)
        return np.asarray(by_day.take((issued - earliest).astype(np.intp)))
    return _months_between(issued, on)


def _months_between(issued: Floats, on: Floats) -> Floats:
    (issue_month, issue_day), (month, day) = _month_and_day(issued), _month_and_day(on)
    is_month_end = _month_and_day(on + 1)[0] > month
    return np.asarray((month - issue_month) / np.timedelta64(1, "M") + ((issue_day <= day) | is_month_end))


def _month_and_day(days: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    return months, dates - months


WORDS = ("choice", "table", "age table", "fund")

FUTURE_YEARS = "improvement.future_years"

LISTED = math.inf
"""Stands for the plan's list. No cell can hold it."""


@dataclass(frozen=True)
class Policies:
    product: int
    formulas: Formulas
    batch: pl.DataFrame
    """Cells as they were read, of these rows and perhaps of others."""
    positions: NDArray[np.intp]
    """In the batch."""
    members: Categorical[Member]
    words: dict[str, Words]
    """For an input that is a word, the word."""
    numbers: dict[str, Floats]
    """Each input as a number, and the cover; held only once if the plans give every row the same.

    NaN is missing, so that it fails every comparison, and LISTED stands for the plan's list.
    """

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def segment(self) -> str:
        """Of rows that all have the same."""
        return self.members.values[0].segment

    def where(self, chosen: Mask) -> NDArray[np.intp]:
        """Rows to `take`."""
        return np.flatnonzero(np.broadcast_to(chosen, len(self)))

    def take(self, rows: NDArray[np.intp]) -> "Policies":
        """Some of the rows: at least one, in their order."""
        if len(rows) == len(self):
            return self
        return replace(
            self,
            positions=self.positions.take(rows),
            members=self.members.take(rows),
            words={key: each.take(rows) for key, each in self.words.items()},
            numbers={key: each.take(rows) if each.ndim else each for key, each in self.numbers.items()},
        )

    def changed(self, **numbers: Floats) -> "Policies":
        return replace(self, numbers=self.numbers | numbers)

    @cached_property
    def frame(self) -> pl.DataFrame:
        return self.batch if len(self) == len(self.batch) else self.batch[self.positions]

    @cached_property
    def values(self) -> pl.DataFrame:
        """The numbers, `_plan` and `_segment` on every row. Null is missing; NaN is the plan's list."""
        columns = {key: self._column(key) for key in self.numbers}
        columns["_plan"] = self.members.map(lambda member: member.plan).column(pl.Int64)
        columns["_segment"] = self.members.map(lambda member: member.segment).column(pl.String)
        return self.frame.with_columns(**columns).select(list(columns))

    def _column(self, key: str) -> pl.Expr:
        numbers = self.numbers[key]
        column = pl.Series(np.atleast_1d(numbers), nan_to_null=True)
        if key in self.formulas.inputs and self.formulas.inputs[key].by_policy_year:
            column = column.set(column == LISTED, math.nan)
        return pl.lit(column) if numbers.ndim else pl.lit(column.item(), column.dtype)


def policies_by_product(
    cells: pl.DataFrame, basis: Basis, rates: Rates, members: Categorical[Member | Outsider] | None = None
) -> Iterator[Policies]:
    """Rows that belong to no product are left out."""
    if cells.is_empty():
        return
    members = members or membership_of(cells, basis)
    products = members.numbers(lambda member: member.product if isinstance(member, Member) else None)
    for product in sorted({member.product for member in members.values if isinstance(member, Member)}):
        rows = np.flatnonzero(products == product) if products.ndim else np.arange(len(cells))
        yield _resolved(product, cells, rows, cast(Categorical[Member], members.take(rows)), basis, rates)


def is_under_vm20(member: Member, basis: Basis) -> bool:
    """Return whether the row's segment has the standard that limits mortality improvement."""
    usual = basis.products[member.product].standard
    return basis.standards is not None and basis.standards.get(member.segment, usual) == "vm20"


def _resolved(
    product: int,
    batch: pl.DataFrame,
    rows: NDArray[np.intp],
    members: Categorical[Member],
    basis: Basis,
    rates: Rates,
) -> Policies:
    formulas, plans = basis.products[product], members.map(lambda member: basis.plans[member.plan])
    cells = batch if len(rows) == len(batch) else batch[rows]
    columns, words_of = set(cells.columns), cache(partial(categorical_column, cells))
    words: dict[str, Words] = {}
    numbers: dict[str, Floats] = {}
    for key, rule in formulas.inputs.items():
        # A blank cell never takes a default.
        if rule.kind in WORDS:
            planned = planned_word(plans, key, words_of)
            if key in columns:
                words[key] = first_word(words_of(key), planned)
            else:
                default = words[rule.same_as] if rule.same_as else constant(cast(str | None, rule.default))
                words[key] = first_word(planned, default)
            numbers[key] = numbers_for(words[key], rule, basis)
        elif rule.kind == "yield":  # it is in the formulas
            numbers[key] = np.array(0.0)
        elif key in columns:
            numbers[key] = cells[key].cast(pl.Float64).to_numpy()
            if cells[key].has_nulls():
                numbers[key] = filled(numbers[key], _planned_number(plans, key, rule))
        else:
            usual = numbers[rule.same_as] if rule.same_as else np.array(rule.default, np.float64)
            if key == FUTURE_YEARS:
                usual = np.where(members.where(partial(is_under_vm20, basis=basis)), VM20_FUTURE_YEARS, usual)
            numbers[key] = filled(_planned_number(plans, key, rule), usual)
    for key, rule in formulas.inputs.items():
        if other := rule.instead_of:
            numbers[other] = np.where(np.isnan(numbers[key]), numbers[other], 0.0)
            numbers[key] = filled(numbers[key], 0.0)

    cover = cover_of(numbers, formulas, basis, rates)
    return Policies(product, formulas, batch, rows, members, words, numbers | cover)


def _planned_number(plans: Categorical[Plan], key: str, rule: Input) -> Floats:
    def number(plan: Plan) -> float | None:
        if isinstance(value := plan.values.get(key), tuple):
            return LISTED if rule.by_policy_year else None
        return value if isinstance(value, float) else None

    return plans.numbers(number)
