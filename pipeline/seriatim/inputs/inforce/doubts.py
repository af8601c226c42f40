"""Finds cells that are in range, but most likely mean something other than the number that they hold.

These rules look at how a cell was written, so they apply when a file is checked and never to a stored run.
"""

import math
import re
from collections.abc import Iterator

import polars as pl

from seriatim.inputs.basis import Basis
from seriatim.inputs.faults import FAULT_SCHEMA
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.rules import NO_DEATHS
from seriatim.inputs.plans import column_of
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.reading.reader import as_text

_MULTIPLIER = "mortality_multiplier"
_TABLE_RATING = re.compile(r"rating|rated|rtg|sub_?(standard|std)|table|tbl|extra")

Doubt = tuple[str, pl.Series, str]
"""An input, the rows on which it is in doubt, and the problem."""


def doubtful_cells(extract: Extract, raw: pl.DataFrame, cells: pl.DataFrame, basis: Basis) -> pl.DataFrame:
    """Return a fault for each such cell, with the columns under our names."""
    faults = [
        cells.filter(rows).select(
            file=pl.lit(extract.part.name),
            row=ROW,
            id="policy_id",
            column=pl.lit(key),
            value=as_text(key, cells.schema[key]),
            problem=pl.lit(problem),
        )
        for key, rows, problem in [*_percents(extract, raw, cells, basis), *_ratings(extract, cells, basis)]
        if rows.any()
    ]
    return pl.concat([FAULT_SCHEMA.to_frame(), *faults])


def _percents(extract: Extract, raw: pl.DataFrame, cells: pl.DataFrame, basis: Basis) -> Iterator[Doubt]:
    for key, theirs in extract.names.items():
        rules = [product.inputs[key] for product in basis.products if key in product.inputs]
        least = max((rule.percent_from or math.inf for rule in rules), default=math.inf)
        if least == math.inf or theirs in extract.percents or theirs in extract.codes:
            continue
        # A larger number is out of range, which has its own message.
        if (large := cells[key].abs().is_between(least, max(rule.high for rule in rules))).any():
            signed = raw.select(as_text(theirs, raw.schema[theirs]).str.contains("%")).to_series()
            problem = (
                f"means {least:.0%} or more, which is unlikely. If the column is in percent, write "
                f'percent_columns = ["{column_of(key)}"]; if the rate is meant, write it as text, with %'
            )
            yield key, large & ~signed, problem


def _ratings(extract: Extract, cells: pl.DataFrame, basis: Basis) -> Iterator[Doubt]:
    if _MULTIPLIER not in cells.columns:
        return
    multipliers = cells[_MULTIPLIER]
    assumed = any(plan.values.get(_MULTIPLIER, 1.0) != 1.0 for plan in basis.plans)
    if assumed and _TABLE_RATING.search(extract.names[_MULTIPLIER]):
        problem = (
            f"seems to be a table rating, but would replace the plan's {_MULTIPLIER}. "
            "Map the column to rating, which multiplies it"
        )
        yield _MULTIPLIER, multipliers.is_not_null(), problem
    else:
        yield _MULTIPLIER, multipliers == 0, NO_DEATHS
