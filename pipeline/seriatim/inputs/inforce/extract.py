"""An extract is one file of the in-force, which it reads as typed cells under the model's column names."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import polars as pl

from seriatim.inputs.inforce.tasks import Batch, Runner, Source, Task, as_tasks
from seriatim.io.cells import Reader, as_text
from seriatim.io.derived import DerivedColumn, derive, derived_faults, source_kinds
from seriatim.io.files import reading
from seriatim.io.parsers import shifted
from seriatim.io.parts import ROW, Part

BATCH_ROWS = 100_000


@dataclass(frozen=True)
class Extract:
    """Raw cells are as the file holds them. Typed cells are parsed, decoded and renamed for the model."""

    part: Part
    reader: Reader
    names: dict[str, str]  # Each key that the model reads maps to its header.
    codes: dict[str, dict[str, str | bool | float]]  # Each header's codes are in lower case.
    percents: tuple[str, ...]  # Under these headers, 5 means 5%.
    derived: tuple[DerivedColumn, ...] = ()
    left_out: dict[str, float] = field(default_factory=dict)  # The rows that `where` left out total this.

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def rows(self) -> int:
        return self.part.rows

    @property
    def shared_location(self) -> str | None:
        return self.part.shared_location

    def read(self, offset: int, length: int) -> pl.DataFrame:
        """Return the typed cells of some rows. A blank or unreadable cell is null."""
        return self.typed(self.raw(offset, length))

    def raw(self, offset: int, length: int) -> pl.DataFrame:
        """Return the raw cells of some rows, with their derived columns."""
        stored = self.part.read(source_kinds(self.derived, self.reader.kinds), offset, length)
        return derive(stored, self.derived, self.reader)

    def typed(self, raw: pl.DataFrame) -> pl.DataFrame:
        cells = self.reader.typed(raw)
        for header in set(self.percents) & set(raw.columns):
            value = pl.when(has_percent_sign(raw, header)).then(header).otherwise(shifted(pl.col(header), 2))
            cells = cells.with_columns(value)
        for header, codes in self.codes.items():
            if header in raw.columns:
                code = raw.select(as_text(header, raw.schema[header]).str.to_lowercase()).to_series()
                decoded = code.replace_strict(codes, default=None, return_dtype=cells.schema[header])
                cells = cells.with_columns(decoded.fill_null(cells[header]).alias(header))
        return pl.DataFrame([cells[ROW], *(cells[header].alias(key) for key, header in self.names.items())])

    def unreadable(self, raw: pl.DataFrame, typed: pl.DataFrame) -> pl.DataFrame:
        """Return a fault for each cell that is not blank but could not be parsed, under the model's names."""
        keys = {header: key for key, header in self.names.items()}
        cells = pl.DataFrame([typed[ROW], *(typed[key].alias(header) for header, key in keys.items())])
        faults = self.reader.unreadable(raw, cells, self.names["policy_id"])
        if self.derived:
            faults = pl.concat([faults, derived_faults(raw, list(keys), self.name, typed["policy_id"])])
        return faults.with_columns(pl.col("column").replace(keys)) if len(faults) else faults


def typed_batches(extracts: Sequence[Extract]) -> Iterator[pl.DataFrame]:
    """Yield the typed cells of the whole in-force, a batch at a time."""
    for extract in extracts:
        with reading(extract.name):
            yield from (extract.read(offset, BATCH_ROWS) for offset in range(0, extract.rows, BATCH_ROWS))


def content_hash(typed: pl.DataFrame) -> str:
    """Return the SHA-256 of typed cells, which depends on neither the file's format nor any library."""
    digest = hashlib.sha256()
    for name in sorted(set(typed.columns) - {ROW}):
        column = typed[name]
        digest.update(f"{name}\0{len(column)}\0".encode())
        if column.dtype == pl.String:
            texts = column.fill_null("") if column.has_nulls() else column
            digest.update(texts.str.join("\0").cast(pl.Binary).item())
        else:
            # Readable cells are finite, so infinity can stand for a blank.
            numbers = column.cast(pl.Float64)
            numbers = numbers.fill_null(math.inf) if numbers.has_nulls() else numbers
            digest.update(np.ascontiguousarray(numbers.to_numpy(), "<f8").data)
    return digest.hexdigest()


def content_hashes(sources: Sequence[Source], batches: Sequence[Batch], runner: Runner) -> dict[Batch, str]:
    """Return the content hash of each of these batches of the sources' rows."""
    tasks = as_tasks([[batch] for batch in batches])
    hashes = runner.map("hash", partial(_hash_batches, sources), tasks, sources)
    return dict(zip(batches, chain.from_iterable(hashes), strict=True))


def _hash_batches(sources: Sequence[Any], task: Task) -> list[str]:
    """Small batches are read several at a time, as each read has a fixed cost."""
    hashes = []
    for (position, _), neighbours in groupby(task, lambda batch: (batch[0], batch[1] // BATCH_ROWS)):
        ranges = [(offset, offset + rows) for _, offset, rows in neighbours]
        first, last = ranges[0][0], ranges[-1][1]
        with reading(sources[position].name):
            cells = sources[position].read(first, last - first)
        hashes += [content_hash(cells[start - first : stop - first]) for start, stop in ranges]
    return hashes


def has_percent_sign(raw: pl.DataFrame, header: str) -> pl.Series:
    return raw.select(as_text(header, raw.schema[header]).str.contains("%")).to_series()
