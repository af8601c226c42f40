"""One pass over the in-force that finds every fault, and surveys what there is to project."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.faults import FAULT_SCHEMA, Faults
from seriatim.inputs.inforce.breach import Breach
from seriatim.inputs.inforce.duplicates import IdHashes
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.rules import cover_breaches, identity_breaches, input_breaches
from seriatim.inputs.inforce.strays import IDENTIFYING
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.reading import reading
from seriatim.inputs.reading.part import ROW

_CELL = ["file", "row", "column"]


def check_inforce(
    extracts: Sequence[Extract], basis: Basis, rates: Rates, funds_known: bool, scratch: Path, faults: Faults
) -> Survey:
    survey = Survey(basis)
    ids = IdHashes(sum(extract.part.rows for extract in extracts), scratch)
    theirs = pl.col("column").replace(extracts[0].names)
    every_input = {key for product in basis.products for key in product.inputs} - IDENTIFYING.keys()
    for typed, unreadable in _batches(extracts):
        ids.add(typed["policy_id"])
        cells = with_membership(typed, basis).with_row_index("_position")
        found = [_faults(cells, identity_breaches(cells, basis))]
        # What is in a column that the row's product does not read is no fault.
        read = [unreadable.filter(~pl.col("column").is_in(every_input))]
        for policies in policies_by_product(cells, basis, rates):
            rows = policies.cells.select(file="_file", row=ROW)
            inputs = unreadable.filter(pl.col("column").is_in(list(policies.formulas.inputs)))
            read.append(inputs.join(rows, on=["file", "row"], how="semi") if len(inputs) else inputs)
            breaches = [
                *input_breaches(policies, basis, funds_known),
                *cover_breaches(policies, basis, rates),
            ]
            found.append(_faults(policies.cells, breaches))
            survey.add(policies, sound=~policies.cells["_position"].is_in(found[-1]["_position"].implode()))
        survey.end_batch(cells)
        unread = pl.concat(read)
        broken = pl.concat(found).drop("_position").join(unread, on=_CELL, how="anti")
        faults.add(pl.concat([unread, broken]).sort(_CELL, maintain_order=True).with_columns(theirs))
    for hashes in ids.repeated():
        faults.add(_repeats(extracts, hashes).with_columns(theirs))
    return survey


def _batches(extracts: Sequence[Extract]) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Typed cells and their unreadable ones. Small files are put together, as each batch has a fixed cost."""
    typed: list[pl.DataFrame] = []
    unreadable: list[pl.DataFrame] = []
    for extract in extracts:
        with reading(extract.part.name):
            for raw in extract.batches():
                typed.append(extract.typed(raw).with_columns(_file=pl.lit(extract.part.name)))
                unreadable.append(extract.unreadable(raw, typed[-1]))
                if sum(map(len, typed)) >= BATCH_ROWS:
                    yield pl.concat(typed), pl.concat(unreadable)
                    typed, unreadable = [], []
    if typed:
        yield pl.concat(typed), pl.concat(unreadable)


def _faults(cells: pl.DataFrame, breaches: Iterable[Breach]) -> pl.DataFrame:
    found = [FAULT_SCHEMA.to_frame().with_columns(_position=pl.lit(0, cells["_position"].dtype))]
    for column, rows, problem, shown in breaches:
        if rows.any():
            value = shown if shown is not None else cells.get_column(column, default=None)
            text = pl.lit(value).cast(pl.String)
            faults = cells.select(
                file="_file",
                row=ROW,
                id="policy_id",
                column=pl.lit(column),
                value=text.str.strip_suffix(".0") if value is not None and value.dtype.is_float() else text,
                problem=pl.lit(problem) if isinstance(problem, str) else problem,
                _position="_position",
            )
            found.append(faults.filter(rows))
    return pl.concat(found)


def _repeats(extracts: Sequence[Extract], hashes: pl.Series) -> pl.DataFrame:
    suspects = [
        typed.select(file="_file", row=ROW, id="policy_id").filter(
            pl.col("id").hash().is_in(hashes.implode())
        )
        for typed, _ in _batches(extracts)
    ]
    repeats = pl.concat(suspects).filter(pl.col("id").is_duplicated() & pl.col("id").is_not_null())
    return repeats.with_columns(
        column=pl.lit("policy_id"), value=None, problem=pl.lit("is on more than one row; ids must be unique")
    )
