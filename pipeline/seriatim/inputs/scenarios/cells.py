"""The numbers in a scenario file, a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import Kind, Part, Reader, reading
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.scenarios.source import Floats

BATCH_CELLS = 1_000_000

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batch:
    reader: Reader
    cells: pl.DataFrame
    faults: Faults

    def where(self, wanted: Mask) -> Self:
        return replace(self, cells=self.cells.filter(wanted))

    def numbers(self, column: str) -> Floats:
        """A column, with NaN and a fault for each cell that is blank or no number."""
        reader = replace(self.reader, kinds={column: Kind.NUMBER})
        raw = self.cells.select(ROW, column)
        typed = reader.typed(raw)
        values: Floats = typed[column].to_numpy()
        if typed[column].has_nulls():
            unreadable = reader.unreadable(raw, typed)
            self.faults.add(unreadable)
            blank = np.isnan(values) & ~np.isin(raw[ROW].to_numpy(), unreadable["row"].to_numpy())
            self.report(column, values, blank, "is blank; give a number")
        return values

    def report(self, column: str, values: Floats | pl.Series, broken: Mask, problem: str) -> None:
        if not broken.any():
            return
        shown = pl.Series(values, nan_to_null=True).filter(broken).cast(pl.String).str.strip_suffix(".0")
        self.faults.add(
            pl.select(
                file=pl.lit(self.reader.file),
                row=self.cells[ROW].filter(broken),
                id=None,
                column=pl.lit(column),
                value=shown,
                problem=pl.lit(problem),
            )
        )


def batches(part: Part, reader: Reader, columns: Sequence[str], faults: Faults) -> Iterator[Batch]:
    size = max(BATCH_CELLS // len(columns), 50_000)
    for offset in range(0, part.rows, size):
        with reading(part.name):
            cells = part.scan(offset, size).select(ROW, *columns).collect()
        yield Batch(reader, cells, faults)
