"""The in-force is checked in two steps: `open_inforce` checks its columns, and `check_inforce` its rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.filing_rules import FilingRules
from seriatim.inputs.inforce import rules
from seriatim.inputs.inforce.columns import IDENTIFYING, INDICATOR_HEADERS, Columns, unread_indicators
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash, typed_batches
from seriatim.inputs.inforce.policies import classify, policies_by_product
from seriatim.inputs.inforce.stats import InforceStats, left_out_totals
from seriatim.inputs.inforce.where import Condition
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.faults import FAULT_SCHEMA, Faults, faulty_cells
from seriatim.io.files import reading
from seriatim.io.format import FileFormat
from seriatim.io.parts import ROW, Part
from seriatim.io.tables import is_source, open_parts, subset

HASHES_AT_ONCE = 1_000_000


def open_inforce(
    valuation: Valuation, basis: Basis, columns: Columns, scratch: Path, faults: Faults
) -> list[Extract]:
    """Return an extract of the rows that `where` keeps in each file, or raise if they cannot be read."""
    if not is_source(valuation.inforce):
        raise InputError(f"inforce must be a file, folder, glob, URL or frame, not {valuation.inforce!r:.60}")
    parts = open_parts(
        valuation.inforce,
        label="inforce",
        staging=scratch,
        expect=columns.expected,
        format=valuation.format,
        keep=set(columns.expected),  # Other columns may hold personal data, so they are never copied.
        keep_like=INDICATOR_HEADERS,
    )
    headers, kinds = columns.match(parts)
    faults.note(*columns.misnamed(parts, basis.products))
    problems = list(columns.problems(parts, headers))
    if not (rows := sum(part.rows for part in parts)):
        problems.append(f"{parts[0].name}: the in-force has no rows")
    if problems:
        raise InputError(*problems)

    codes = {
        columns.mapped.get(name, name): {code.strip().lower(): value for code, value in table.items()}
        for name, table in valuation.codes.items()
    }
    percents = tuple(columns.mapped.get(name, name) for name in valuation.percent_columns)
    used = {*headers.values(), *columns.kept, *columns.in_where.values()}
    condition = None if valuation.where is None else Condition(valuation.where, columns.in_where, kinds)
    extracts = []
    for whole in parts:
        kept, left_out = whole, None
        if condition:
            is_kept = condition.rows_kept(whole, valuation.format, faults)
            kept = subset(whole, whole.columns, scratch, is_kept)
            left_out = subset(whole, kinds, scratch, ~is_kept)
        faults.note(*unread_indicators(kept, used, "policy_count" in headers, valuation))
        try:
            reader = _infer_reader(whole, kept, kinds, valuation.format)
        except InputError as error:
            problems += error.problems
            continue
        extract = Extract(subset(kept, used, scratch), reader, headers, codes, percents)
        if left_out:
            extract = replace(extract, left_out=left_out_totals(replace(extract, part=left_out), basis))
        extracts.append(extract)
    if problems:
        raise InputError(*problems)
    if not any(extract.rows for extract in extracts):
        raise InputError(f"where: none of the in-force's {rows:,} rows meets it.")
    return extracts


def check_inforce(
    extracts: Sequence[Extract],
    valuation: Valuation,
    basis: Basis,
    rates: Rates,
    funds_known: bool,
    scratch: Path,
    faults: Faults,
) -> InforceStats:
    """Read the in-force once, add every faulty cell to `faults`, and return what the rows add up to."""
    stats, filing = InforceStats(basis), FilingRules(valuation, basis, rates)
    ids = _IdHashes(sum(extract.rows for extract in extracts), scratch)
    as_header = pl.col("column").replace(extracts[0].names)
    every_input = {key for product in basis.products for key in product.inputs} - IDENTIFYING.keys()
    for cells, unreadable in _read_batches(extracts, stats):
        ids.add(cells["policy_id"])
        classified = classify(cells, basis)
        broken = [_faults(cells, each) for each in rules.identity_violations(cells, classified, basis)]
        # An unreadable input is a fault only on the rows whose product reads it.
        needed = [unreadable.filter(~pl.col("column").is_in(every_input))] if len(unreadable) else []
        for policies in policies_by_product(cells, basis, rates, classified):
            if len(unreadable):
                rows = policies.frame.select(file="_file", row=ROW)
                inputs = unreadable.filter(pl.col("column").is_in(list(policies.formulas.inputs)))
                needed.append(inputs.join(rows, on=["file", "row"], how="semi"))
            violations = rules.input_violations(policies, basis, funds_known)
            violations += rules.coverage_violations(policies, basis, rates)
            violations += filing.violations(policies)
            broken += [_faults(policies.frame, violation) for violation in violations]
            stats.add(policies, rules.rows_at_fault(violations))
        stats.end_batch(len(cells))
        if needed or broken:
            faults.add(_merge_faults(needed, broken).with_columns(as_header))
    for hashes in ids.repeated():
        faults.add(_repeated_ids(extracts, hashes).with_columns(as_header))
    faults.note(*filing.problems())
    return stats


def _infer_reader(whole: Part, kept: Part, kinds: Mapping[str, Kind], format: FileFormat) -> Reader:
    """Infer how a file writes dates and numbers. Rows that are left out may help, but are never at fault."""
    try:
        return infer_format([whole], kinds, format)[0]
    except InputError:
        if kept is whole:
            raise
        return infer_format([kept], kinds, format)[0]


def _read_batches(extracts: Sequence[Extract], stats: InforceStats) -> Iterator[tuple[pl.DataFrame, ...]]:
    """Yield typed cells with the faults of parsing them. Small files share a batch, and its fixed cost."""
    typed: list[pl.DataFrame] = []
    unreadable: list[pl.DataFrame] = []
    for position, extract in enumerate(extracts):
        with reading(extract.name):
            for number, raw in enumerate(extract.batches()):
                cells = extract.typed(raw)
                stats.hashes[position, number * BATCH_ROWS, len(cells)] = content_hash(cells)
                unreadable.append(extract.unreadable(raw, cells))
                typed.append(cells := cells.with_columns(_file=pl.lit(extract.name)))
                ambiguous = rules.ambiguous_cells(extract, raw, cells, stats.basis)
                unreadable += [_faults(cells, violation) for violation in ambiguous]
                if sum(map(len, typed)) >= BATCH_ROWS:
                    yield pl.concat(typed), pl.concat(unreadable)
                    typed, unreadable = [], []
    if typed:
        yield pl.concat(typed), pl.concat(unreadable)


def _faults(cells: pl.DataFrame, violation: rules.Violation) -> pl.DataFrame:
    rows, problem, value = violation.to_frame(cells), pl.col("_problem"), pl.col("_value")
    return faulty_cells(rows, violation.column, problem, value=value, id_column="policy_id")


def _merge_faults(unreadable: list[pl.DataFrame], broken: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the faults in the order of the rows. An unreadable cell is not also reported as missing."""
    cell = ["file", "row", "column"]
    first, second = (pl.concat([FAULT_SCHEMA.to_frame(), *each]) for each in (unreadable, broken))
    return pl.concat([first, second.join(first, on=cell, how="anti")]).sort(cell, maintain_order=True)


class _IdHashes:
    """The ids' hashes are partitioned into files, each of which is small enough to sort in memory."""

    def __init__(self, rows: int, folder: Path) -> None:
        self._files = [folder / f"ids_{number}" for number in range(rows // HASHES_AT_ONCE + 1)]
        for file in self._files:
            file.write_bytes(b"")

    def add(self, ids: pl.Series) -> None:
        hashes, count = ids.drop_nulls().hash().to_numpy(), len(self._files)
        partitions = (((hashes >> 32) * count) >> 32).astype(np.min_scalar_type(count))
        order = np.argsort(partitions, kind="stable")
        bounds = np.searchsorted(partitions.take(order), np.arange(1, count, dtype=partitions.dtype))
        for file, partition in zip(self._files, np.split(hashes.take(order), bounds), strict=True):
            with file.open("ab") as stream:
                stream.write(partition.data)

    def repeated(self) -> Iterator[pl.Series]:
        found = np.empty(0, np.uint64)
        for file in self._files:
            hashes = np.fromfile(file, np.uint64)
            # Half of each hash sorts in a third of the time, and leaves few to compare in full.
            halves = hashes.astype(np.uint32)
            suspects = hashes[pl.Series(halves).is_in(pl.Series(_duplicates(halves)).implode()).to_numpy()]
            found = np.concatenate([found, _duplicates(suspects)])
            if len(found) > HASHES_AT_ONCE or (len(found) and file is self._files[-1]):
                yield pl.Series(found)
                found = found[:0]


def _duplicates(numbers: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(numbers)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def _repeated_ids(extracts: Sequence[Extract], hashes: pl.Series) -> pl.DataFrame:
    """Return a fault for each repeated id with one of these hashes, which two different ids may share."""
    ids = pl.col("policy_id")
    suspects = pl.concat(
        cells.filter(ids.hash().is_in(hashes.implode())).select(ROW, ids, _file=pl.lit(extract.name))
        for extract in extracts
        for cells in typed_batches([extract])
    )
    repeats = suspects.filter(ids.is_duplicated() & ids.is_not_null())
    problem = "is on more than one row; ids must be unique"
    return faulty_cells(repeats, "policy_id", problem, value=pl.lit(None), id_column="policy_id")
