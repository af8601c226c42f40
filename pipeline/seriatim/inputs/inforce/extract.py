"""One file of the in-force, read under our names and codes."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from seriatim.inputs.reading import Part, Reader
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.reading.reader import as_text

BATCH_ROWS = 100_000


@dataclass(frozen=True)
class Extract:
    part: Part
    reader: Reader
    names: dict[str, str]
    """The columns that the model reads: our name, and the file's."""
    codes: dict[str, dict[str, str | bool | float]]
    percents: tuple[str, ...]
    left_out: dict[str, float] = field(default_factory=dict)
    """The control totals of the file's rows that `where` left out, which `part` does not hold."""

    def read(self, offset: int, length: int) -> pl.DataFrame:
        """Typed cells under our names. A blank or unreadable one is null."""
        return self.typed(self.raw(offset, length))

    def batches(self) -> Iterator[pl.DataFrame]:
        """Raw cells, a batch at a time."""
        return (self.raw(offset, BATCH_ROWS) for offset in range(0, self.part.rows, BATCH_ROWS))

    def raw(self, offset: int, length: int) -> pl.DataFrame:
        present = [name for name in self.reader.kinds if name in self.part.columns]
        return self.part.scan(offset, length).select(ROW, *present).collect(engine="in-memory").rechunk()

    def typed(self, raw: pl.DataFrame) -> pl.DataFrame:
        cells = self._decoded(raw)
        return pl.DataFrame([cells[ROW], *(cells[theirs].alias(ours) for ours, theirs in self.names.items())])

    def unreadable(self, raw: pl.DataFrame, typed: pl.DataFrame) -> pl.DataFrame:
        """Faults for the cells that hold something unreadable, with the columns under our names."""
        ours = {theirs: ours for ours, theirs in self.names.items()}
        cells = pl.DataFrame([typed[ROW], *(typed[name].alias(theirs) for theirs, name in ours.items())])
        faults = self.reader.unreadable(raw, cells, self.names["policy_id"])
        return faults.with_columns(pl.col("column").replace(ours)) if len(faults) else faults

    def _decoded(self, raw: pl.DataFrame) -> pl.DataFrame:
        cells = self.reader.typed(raw)
        for column in set(self.percents) & set(raw.columns):
            marked = raw.select(as_text(column, raw.schema[column]).str.contains("%")).to_series()
            cells = cells.with_columns(pl.when(marked).then(column).otherwise(_hundredths(pl.col(column))))
        for column, codes in self.codes.items():
            if column in raw.columns:
                code = raw.select(as_text(column, raw.schema[column]).str.to_lowercase()).to_series()
                meaning = code.replace_strict(codes, default=None, return_dtype=cells.schema[column])
                cells = cells.with_columns(meaning.fill_null(cells[column]).alias(column))
        return cells


def _hundredths(number: pl.Expr) -> pl.Expr:
    """By its digits, so that 5.1 gives the very float that 0.051 does."""
    return (number.cast(pl.String) + "e-2").cast(pl.Float64, strict=False).fill_null(number / 100)


def content_hash(typed: pl.DataFrame) -> str:
    """SHA-256 of the cells as read, which does not depend on the file's format or a library's version."""
    digest = hashlib.sha256()
    for name in sorted(set(typed.columns) - {ROW}):
        column = typed[name]
        digest.update(f"{name}\0{len(column)}\0".encode())
        if column.dtype == pl.String:
            words = column.fill_null("") if column.has_nulls() else column
            digest.update(words.str.join("\0").cast(pl.Binary).item())
        else:
            # Blanks become a number that no cell can hold, as readable cells are finite.
            numbers = column.cast(pl.Float64)
            numbers = numbers.fill_null(math.inf) if numbers.has_nulls() else numbers
            digest.update(np.ascontiguousarray(numbers.to_numpy(), "<f8").data)
    return digest.hexdigest()
