"""One pass over the in-force that finds every fault, and surveys what there is to project."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.faults import FAULT_SCHEMA, Faults
from seriatim.inputs.filing_rules import FilingRules
from seriatim.inputs.inforce.breach import Breach, rows_at_fault
from seriatim.inputs.inforce.coded import Coded
from seriatim.inputs.inforce.doubts import doubtful_cells
from seriatim.inputs.inforce.duplicates import IdHashes
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.inputs.inforce.membership import Member, Outsider, membership_of
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.rules import cover_breaches, identity_breaches, input_breaches
from seriatim.inputs.inforce.strays import IDENTIFYING
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.reading import reading
from seriatim.inputs.reading.names import CONTROL_CHARACTER
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.valuation import Valuation

_CELL = ["file", "row", "column"]


def check_inforce(
    extracts: Sequence[Extract],
    valuation: Valuation,
    basis: Basis,
    rates: Rates,
    funds_known: bool,
    scratch: Path,
    faults: Faults,
) -> Survey:
    survey, filing = Survey(basis), FilingRules(valuation, basis, rates)
    ids = IdHashes(sum(extract.part.rows for extract in extracts), scratch)
    theirs = pl.col("column").replace(extracts[0].names)
    every_input = {key for product in basis.products for key in product.inputs} - IDENTIFYING.keys()
    for cells, unreadable in _batches(extracts, survey):
        ids.add(cells["policy_id"])
        members = membership_of(cells, basis)
        found = [_faults(cells, breach) for breach in identity_breaches(cells, members, basis)]
        found += [_faults(cells, breach) for breach in _unprintable_names(cells, members)]
        # What is in a column that the row's product does not read is no fault.
        read = [unreadable.filter(~pl.col("column").is_in(every_input))] if len(unreadable) else []
        for policies in policies_by_product(cells, basis, rates, members):
            if len(unreadable):
                rows = policies.cells.select(file="_file", row=ROW)
                inputs = unreadable.filter(pl.col("column").is_in(list(policies.formulas.inputs)))
                read.append(inputs.join(rows, on=["file", "row"], how="semi"))
            breaches = input_breaches(policies, basis, funds_known) + cover_breaches(policies, basis, rates)
            breaches += filing.breaches(policies)
            found += [_faults(policies.cells, breach) for breach in breaches]
            survey.add(policies, rows_at_fault(breaches))
        survey.end_batch(len(cells))
        if found or read:
            unread, broken = (pl.concat([FAULT_SCHEMA.to_frame(), *each]) for each in (read, found))
            broken = broken.join(unread, on=_CELL, how="anti")
            faults.add(pl.concat([unread, broken]).sort(_CELL, maintain_order=True).with_columns(theirs))
    for hashes in ids.repeated():
        faults.add(_repeats(extracts, hashes).with_columns(theirs))
    for problem in filing.problems():
        faults.note(problem)
    return survey


def _batches(extracts: Sequence[Extract], survey: Survey) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Typed cells and their unreadable ones. Small files are put together, as each batch has a fixed cost."""
    typed: list[pl.DataFrame] = []
    unreadable: list[pl.DataFrame] = []
    for part, extract in enumerate(extracts):
        with reading(extract.part.name):
            for batch, raw in enumerate(extract.batches()):
                cells = extract.typed(raw)
                survey.hashes[part, batch * BATCH_ROWS, len(cells)] = content_hash(cells)
                typed.append(cells.with_columns(_file=pl.lit(extract.part.name)))
                unreadable.append(extract.unreadable(raw, cells))
                unreadable.append(doubtful_cells(extract, raw, cells, survey.basis))
                if sum(map(len, typed)) >= BATCH_ROWS:
                    yield pl.concat(typed), pl.concat(unreadable)
                    typed, unreadable = [], []
    if typed:
        yield pl.concat(typed), pl.concat(unreadable)


def _unprintable_names(cells: pl.DataFrame, members: Coded[Member | Outsider]) -> Iterator[Breach]:
    """Messages and tables show ids and segments as they are."""
    ids = cells["policy_id"].str.contains(CONTROL_CHARACTER).fill_null(False).to_numpy()
    for column, rows in (("policy_id", ids), ("segment", members.where(_has_unprintable_segment))):
        if rows.any():
            yield Breach(column, rows, "holds a control character; remove it")


def _has_unprintable_segment(member: Member | Outsider) -> bool:
    return isinstance(member, Member) and re.search(CONTROL_CHARACTER, member.segment) is not None


def _faults(cells: pl.DataFrame, breach: Breach) -> pl.DataFrame:
    return breach.told(cells).select(
        file="_file",
        row=ROW,
        id="policy_id",
        column=pl.lit(breach.column),
        value="_value",
        problem="_problem",
    )


def _repeats(extracts: Sequence[Extract], hashes: pl.Series) -> pl.DataFrame:
    suspects = []
    for extract in extracts:
        with reading(extract.part.name):
            for cells in map(extract.typed, extract.batches()):
                ids = cells.select(file=pl.lit(extract.part.name), row=ROW, id="policy_id")
                suspects.append(ids.filter(pl.col("id").hash().is_in(hashes.implode())))
    repeats = pl.concat(suspects).filter(pl.col("id").is_duplicated() & pl.col("id").is_not_null())
    return repeats.with_columns(
        column=pl.lit("policy_id"), value=None, problem=pl.lit("is on more than one row; ids must be unique")
    )
