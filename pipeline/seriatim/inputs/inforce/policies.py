"""One product's rows with every input resolved: the cell, else the plan's value, else the default."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.coded import Coded, Floats, Mask, constant, filled, words_in
from seriatim.inputs.inforce.cover import cover_of
from seriatim.inputs.inforce.membership import Member, Outsider, membership_of
from seriatim.inputs.inforce.words import Words, first_word, numbers_for, planned_word
from seriatim.inputs.plans import Plan
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.interface.inputs import Input
from seriatim_kernels.products.mortality import VM20_FUTURE_YEARS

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
    members: Coded[Member]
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
    def cells(self) -> pl.DataFrame:
        return self.batch if len(self) == len(self.batch) else self.batch[self.positions]

    @cached_property
    def values(self) -> pl.DataFrame:
        """The numbers, `_plan` and `_segment` on every row. Null is missing; NaN is the plan's list."""
        columns = {key: self._column(key) for key in self.numbers}
        columns["_plan"] = self.members.map(lambda member: member.plan).column(pl.Int64)
        columns["_segment"] = self.members.map(lambda member: member.segment).column(pl.String)
        return self.cells.with_columns(**columns).select(list(columns))

    def _column(self, key: str) -> pl.Expr:
        numbers = self.numbers[key]
        column = pl.Series(np.atleast_1d(numbers), nan_to_null=True)
        if key in self.formulas.inputs and self.formulas.inputs[key].by_policy_year:
            column = column.set(column == LISTED, math.nan)
        return pl.lit(column) if numbers.ndim else pl.lit(column.item(), column.dtype)


def policies_by_product(
    cells: pl.DataFrame, basis: Basis, rates: Rates, members: Coded[Member | Outsider] | None = None
) -> Iterator[Policies]:
    """Rows that belong to no product are left out."""
    if cells.is_empty():
        return
    members = members or membership_of(cells, basis)
    products = members.numbers(lambda member: member.product if isinstance(member, Member) else None)
    for product in sorted({member.product for member in members.values if isinstance(member, Member)}):
        rows = np.flatnonzero(products == product) if products.ndim else np.arange(len(cells))
        yield _resolved(product, cells, rows, cast(Coded[Member], members.take(rows)), basis, rates)


def is_under_vm20(member: Member, basis: Basis) -> bool:
    """Return whether the row's segment has the standard that limits mortality improvement."""
    usual = basis.products[member.product].standard
    return basis.standards is not None and basis.standards.get(member.segment, usual) == "vm20"


def _resolved(
    product: int,
    batch: pl.DataFrame,
    rows: NDArray[np.intp],
    members: Coded[Member],
    basis: Basis,
    rates: Rates,
) -> Policies:
    formulas, plans = basis.products[product], members.map(lambda member: basis.plans[member.plan])
    cells = batch if len(rows) == len(batch) else batch[rows]
    columns, words_of = set(cells.columns), cache(partial(words_in, cells))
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


def _planned_number(plans: Coded[Plan], key: str, rule: Input) -> Floats:
    def number(plan: Plan) -> float | None:
        if isinstance(value := plan.values.get(key), tuple):
            return LISTED if rule.by_policy_year else None
        return value if isinstance(value, float) else None

    return plans.numbers(number)
