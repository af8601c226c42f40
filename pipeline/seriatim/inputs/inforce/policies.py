"""One product's rows with every input resolved: the cell, else the plan's value, else the default."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import Formatter

import polars as pl

from seriatim.inputs.basis import Basis, Rates, name_key
from seriatim.inputs.inforce.cover import cover_of
from seriatim.inputs.plans import Value, fields_in
from seriatim.inputs.reading import column_name
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.interface.inputs import Input

WORDS = ("choice", "table", "age table", "fund")


@dataclass(frozen=True)
class Policies:
    product: int
    formulas: Formulas
    cells: pl.DataFrame
    """As they were read, with their membership."""
    words: dict[str, pl.Series]
    """For an input that is a word, the word."""
    values: pl.DataFrame
    """Each input as a number, and the cover. Null is missing; NaN stands for the plan's list."""


def policies_by_product(cells: pl.DataFrame, basis: Basis, rates: Rates) -> Iterator[Policies]:
    for product in cells["_product"].drop_nulls().unique().sort():
        rows, formulas = cells.filter(pl.col("_product") == product), basis.products[product]
        words: dict[str, pl.Series] = {}
        values: dict[str, pl.Series] = {}
        for key, rule in formulas.inputs.items():
            if rule.kind in WORDS:
                words[key] = _or_default(_word(rows, key, basis), key in rows.columns, rule, words)
                values[key] = _positions(words[key], rule, basis)
            elif rule.kind == "yield":  # it is in the formulas
                values[key] = pl.zeros(len(rows), eager=True)
            else:
                values[key] = _or_default(_number(rows, key, rule, basis), key in rows.columns, rule, values)
        for key, rule in formulas.inputs.items():
            if other := rule.instead_of:
                given = values[key].is_not_null()
                values[other], values[key] = values[other].set(given, 0), values[key].fill_null(0)
        inputs = pl.DataFrame(values).with_columns(rows["_plan"], rows["_segment"])
        yield Policies(product, formulas, rows, words, cover_of(inputs, formulas, basis, rates))


def _or_default(given: pl.Series, is_column: bool, rule: Input, earlier: dict[str, pl.Series]) -> pl.Series:
    """A blank cell never takes a default."""
    default = earlier[rule.same_as] if rule.same_as else rule.default
    return given if is_column or default is None else given.fill_null(default)


def _number(rows: pl.DataFrame, key: str, rule: Input, basis: Basis) -> pl.Series:
    def number(value: Value | None) -> float | None:
        if isinstance(value, tuple):
            return math.nan if rule.by_policy_year else None
        return value if isinstance(value, float) else None

    planned = _by_plan([number(plan.values.get(key)) for plan in basis.plans], pl.Float64(), rows)
    return rows[key].to_physical().cast(pl.Float64).fill_null(planned) if key in rows.columns else planned


def _word(rows: pl.DataFrame, key: str, basis: Basis) -> pl.Series:
    written = [value if isinstance(value := plan.values.get(key), str) else None for plan in basis.plans]
    planned = _by_plan(written, pl.String(), rows)
    for template in dict.fromkeys(written[plan] for plan in rows["_plan"].unique()):
        if template and fields_in(template):
            planned = rows.select(
                pl.when(planned == template).then(_filled(template)).otherwise(planned)
            ).to_series()
    return rows[key].fill_null(planned) if key in rows.columns else planned


def _by_plan(values: Sequence[float | str | None], dtype: pl.DataType, rows: pl.DataFrame) -> pl.Series:
    plans = rows["_plan"]
    if plans.min() == plans.max():  # as is usual, and then a repeated value costs next to nothing
        return pl.Series([values[plans[0]]], dtype=dtype).new_from_index(0, len(rows))
    return pl.Series(values, dtype=dtype).gather(plans)


def _filled(template: str) -> pl.Expr:
    pieces = []
    for text, field, _, _ in Formatter().parse(template):
        pieces.append(pl.lit(text))
        if field is not None:
            # A blank must not happen to spell another table's name.
            pieces.append(pl.col(column_name(field)).fill_null(f"<blank {field}>"))
    return pl.concat_str(pieces)


def _positions(words: pl.Series, rule: Input, basis: Basis) -> pl.Series:
    numbers = rule.choices or {name: float(i) for i, name in enumerate(basis.names(rule.kind))}
    known = {name_key(rule.kind, name): float(number) for name, number in numbers.items()}
    distinct = words.unique().drop_nulls()
    found = pl.Series([known.get(name_key(rule.kind, word)) for word in distinct], dtype=pl.Float64)
    return words.replace_strict(distinct, found, default=None, return_dtype=pl.Float64)
