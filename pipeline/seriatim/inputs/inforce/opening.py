"""Open the in-force: match its columns, then hash each file, apply `where` to it and infer its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.columns import Columns
from seriatim.inputs.inforce.control_totals import left_out_totals
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.tasks import FileHash, Runner, Task, as_tasks
from seriatim.inputs.inforce.unread import INDICATOR_HEADERS, unread_indicators
from seriatim.inputs.inforce.where import Condition
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.derived import DerivedColumn, plan_derived, source_kinds
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.formats.percent_cells import require_plain_numbers
from seriatim.io.parts import Part
from seriatim.io.tables import is_source, open_parts, subset


def open_inforce(
    valuation: Valuation, basis: Basis, columns: Columns, scratch: Path, faults: Faults, runner: Runner
) -> tuple[list[Extract], list[FileHash]]:
    """Return an extract of the rows that `where` keeps in each file, and the file's hash, or else raise."""
    if not is_source(valuation.inforce):
        raise InputError(f"inforce must be a file, folder, glob, URL or frame, not {valuation.inforce!r:.60}")
    parts = open_parts(
        valuation.inforce,
        label="inforce",
        staging=scratch,
        expect=columns.expected,
        format=columns.format,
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
    for part, header in product(parts, percents):
        require_plain_numbers(part, header, "percent_columns")
    used = {*headers.values(), *columns.kept, *columns.in_where.values()}
    on, sql = valuation.valuation_date, valuation.where
    opener = _Opener(
        parts,
        [plan_derived(part, columns.format_of(part), kinds, on) for part in parts],
        settings_for_workers(valuation),
        basis,
        headers,
        kinds,
        codes,
        percents,
        used,
        None if sql is None else Condition(sql, columns.in_where, kinds, on),
        scratch,
    )
    tasks = as_tasks([[(position, 0, part.rows)] for position, part in enumerate(parts)])
    extracts, hashes = [], []
    for opened in runner.map("open", opener.open_files, tasks, parts):
        extracts += opened.extracts
        hashes += opened.hashes
        problems += opened.problems
        faults.merge(opened.faults)
    if problems:
        raise InputError(*problems)
    if not any(extract.rows for extract in extracts):
        raise InputError(f"where: none of the in-force's {rows:,} rows meets it.")
    return extracts, hashes


def settings_for_workers(valuation: Valuation) -> Valuation:
    """Return the valuation without what may hold frames or users' code, which workers are not sent."""
    left_out = ("inforce", "scenarios", "deterministic_scenarios", "plans", "mortality_tables", "age_tables")
    segments = {name: each.model_copy(update={"bonds": None}) for name, each in valuation.segments.items()}
    return valuation.model_copy(update={**dict.fromkeys(left_out), "segments": segments})


@dataclass(frozen=True)
class _Opened:
    extracts: list[Extract]
    hashes: list[FileHash]
    problems: list[str]  # These leave a file without an extract.
    faults: Faults


@dataclass(frozen=True)
class _Opener:
    """An opener holds what a worker needs to turn any of the in-force's files into an extract."""

    parts: Sequence[Part]
    derived: Sequence[tuple[DerivedColumn, ...]]  # Each part has its own.
    valuation: Valuation
    basis: Basis
    headers: dict[str, str]
    kinds: dict[str, Kind]
    codes: dict[str, dict[str, str | bool | float]]
    percents: tuple[str, ...]
    used: set[str]
    condition: Condition | None
    scratch: Path

    def open_files(self, task: Task) -> _Opened:
        opened = _Opened([], [], [], Faults())
        for position, _, _ in task:
            self._open(self.parts[position], self.derived[position], opened)
        return opened

    def _open(self, whole: Part, derived: tuple[DerivedColumn, ...], opened: _Opened) -> None:
        opened.hashes.append(FileHash.of(whole.origin or whole.path))
        valuation, kept, left_out = self.valuation, whole, None
        kinds = source_kinds(derived, self.kinds)
        if self.condition:
            is_kept = self.condition.rows_kept(whole, valuation.format, opened.faults)
            kept, left_out = self._filtered(whole, is_kept), self._filtered(whole, ~is_kept)
        opened.faults.note(*unread_indicators(kept, self.used, "policy_count" in self.headers, valuation))
        try:
            reader = _infer_reader(whole, kept, kinds, valuation.format)
        except InputError as error:
            opened.problems.extend(error.problems)
            return
        part = subset(kept, {*self.used, *kinds}, self.scratch)
        extract = Extract(
            part, replace(reader, kinds=self.kinds), self.headers, self.codes, self.percents, derived
        )
        if left_out:
            extract = replace(extract, left_out=left_out_totals(replace(extract, part=left_out), self.basis))
        opened.extracts.append(extract)

    def _filtered(self, part: Part, rows: pl.Series) -> Part:
        """Return the flagged rows. A user's Parquet is not copied, so that workers can still read it."""
        return subset(part, part.columns, self.scratch, rows) if part.converted else part.filtered(rows)


def _infer_reader(whole: Part, kept: Part, kinds: Mapping[str, Kind], format: FileFormat) -> Reader:
    """Infer how a file writes dates and numbers. Rows that are left out may help, but are never at fault."""
    try:
        return infer_format([whole], kinds, format)[0]
    except InputError:
        if kept is whole:
            raise
        return infer_format([kept], kinds, format)[0]
