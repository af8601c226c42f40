"""One pass over the in-force that finds every fault, and surveys what there is to project."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.filing_rules import FilingRules
from seriatim.inputs.inforce.categoricals import Categorical
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.inputs.inforce.policies import Member, Outsider, membership_of, policies_by_product
from seriatim.inputs.inforce.rules import (
    NO_DEATHS,
    Violation,
    cover_violations,
    identity_violations,
    input_violations,
    rows_at_fault,
)
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.inforce.unknown_columns import IDENTIFYING
from seriatim.inputs.plans import column_of
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import as_text
from seriatim.io.faults import FAULT_SCHEMA, Faults
from seriatim.io.files import reading
from seriatim.io.headers import CONTROL_CHARACTER
from seriatim.io.parts import ROW

HASHES_AT_ONCE = 1_000_000


class IdHashes:
    """Ids' hashes, dealt into files small enough to sort one at a time."""

    def __init__(self, rows: int, folder: Path) -> None:
        self._files = [folder / f"ids_{pile}" for pile in range(rows // HASHES_AT_ONCE + 1)]
        for file in self._files:
            file.write_bytes(b"")

    def add(self, ids: pl.Series) -> None:
        hashes = ids.drop_nulls().hash().to_numpy()
        piles = (((hashes >> 32) * len(self._files)) >> 32).astype(np.min_scalar_type(len(self._files)))
        order = np.argsort(piles, kind="stable")
        bounds = np.searchsorted(piles.take(order), np.arange(1, len(self._files), dtype=piles.dtype))
        for file, pile in zip(self._files, np.split(hashes.take(order), bounds), strict=True):
            with file.open("ab") as stream:
                stream.write(pile.data)

    def repeated(self) -> Iterator[pl.Series]:
        """Groups of hashes that occur more than once. Two ids can share a hash, so look at the ids too."""
        found = np.empty(0, np.uint64)
        for file in self._files:
            hashes = np.fromfile(file, np.uint64)
            # Half of each hash sorts in a third of the time, and leaves few to compare in full.
            halves = hashes.astype(np.uint32)
            suspects = hashes[pl.Series(halves).is_in(pl.Series(_repeats(halves)).implode()).to_numpy()]
            found = np.concatenate([found, _repeats(suspects)])
            if len(found) > HASHES_AT_ONCE or (len(found) and file is self._files[-1]):
                yield pl.Series(found)
                found = found[:0]


def _repeats(numbers: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(numbers)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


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
        found = [_faults(cells, violation) for violation in identity_violations(cells, members, basis)]
        found += [_faults(cells, violation) for violation in _unprintable_names(cells, members)]
        # What is in a column that the row's product does not read is no fault.
        read = [unreadable.filter(~pl.col("column").is_in(every_input))] if len(unreadable) else []
        for policies in policies_by_product(cells, basis, rates, members):
            if len(unreadable):
                rows = policies.frame.select(file="_file", row=ROW)
                inputs = unreadable.filter(pl.col("column").is_in(list(policies.formulas.inputs)))
                read.append(inputs.join(rows, on=["file", "row"], how="semi"))
            violations = input_violations(policies, basis, funds_known) + cover_violations(
                policies, basis, rates
            )
            violations += filing.violations(policies)
            found += [_faults(policies.frame, violation) for violation in violations]
            survey.add(policies, rows_at_fault(violations))
        survey.end_batch(len(cells))
        if found or read:
            unread, broken = (pl.concat([FAULT_SCHEMA.to_frame(), *each]) for each in (read, found))
            broken = broken.join(unread, on=_CELL, how="anti")
            faults.add(pl.concat([unread, broken]).sort(_CELL, maintain_order=True).with_columns(theirs))
    for hashes in ids.repeated():
        faults.add(_repeated_ids(extracts, hashes).with_columns(theirs))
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


def _unprintable_names(cells: pl.DataFrame, members: Categorical[Member | Outsider]) -> Iterator[Violation]:
    """Messages and tables show ids and segments as they are."""
    ids = cells["policy_id"].str.contains(CONTROL_CHARACTER).fill_null(False).to_numpy()
    for column, rows in (("policy_id", ids), ("segment", members.where(_has_unprintable_segment))):
        if rows.any():
            yield Violation(column, rows, "holds a control character; remove it")


def _has_unprintable_segment(member: Member | Outsider) -> bool:
    return isinstance(member, Member) and re.search(CONTROL_CHARACTER, member.segment) is not None


def _faults(cells: pl.DataFrame, violation: Violation) -> pl.DataFrame:
    return violation.told(cells).select(
        file="_file",
        row=ROW,
        id="policy_id",
        column=pl.lit(violation.column),
        value="_value",
        problem="_problem",
    )


def _repeated_ids(extracts: Sequence[Extract], hashes: pl.Series) -> pl.DataFrame:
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
