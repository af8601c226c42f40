"""A part is one file or frame of an input, as Parquet from which any worker can read a range of rows."""

import base64
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars.io.plugins import register_io_source

from seriatim.io import storage
from seriatim.io.files import File, damaged, reading
from seriatim.io.frames import from_arrow, has_offset_zone
from seriatim.io.headers import ColumnRequest

ROW = "_row"
"""The column of the number by which the user knows a row: its line, its row or its position."""

_MASK_ROWS = 100_000  # Stored runs depend on this number.


@dataclass(frozen=True)
class Part:
    """A part is the user's own Parquet file, or a Parquet copy of their text, workbook or frame."""

    name: str  # as messages give it
    path: str  # the absolute path or URL of the Parquet
    rows: int
    columns: tuple[str, ...]
    source_columns: tuple[str, ...]  # all of the file's columns, whether or not they are read
    converted: bool
    origin: str | None  # the location of the user's file, or None for a frame
    headers: dict[str, str] = field(default_factory=dict, hash=False)
    """The Parquet's own name for each column that it spells differently."""
    partition: dict[str, str | None] = field(default_factory=dict, hash=False)
    """These columns take their one value from a folder's name, such as plan=T20."""
    separator: str | None = None
    dates_from_1904: bool = False
    needs_arrow: bool = False  # The Parquet has timestamps that Polars misreads or cannot open.
    mask: tuple[tuple[int, str], ...] = ()
    """If only some of the file's rows count, each 100,000 have the number that do and a compressed bitmap."""

    @property
    def shared_location(self) -> str | None:
        """Where workers read the file, or None if it was converted and so is only on the client."""
        return None if self.converted else self.path

    def filtered(self, rows: pl.Series) -> "Part":
        """Return the flagged rows of a user's Parquet file, which stay in it and keep their numbers."""
        mask = []
        for offset in range(0, 0 if rows.all() else len(rows), _MASK_ROWS):
            flags = rows.slice(offset, _MASK_ROWS).to_numpy()
            mask.append((int(flags.sum()), base64.b64encode(zlib.compress(np.packbits(flags).data)).decode()))
        return replace(self, rows=int(rows.sum()), mask=tuple(mask))

    def scan(self, offset: int = 0, length: int | None = None) -> pl.LazyFrame:
        """Return a range of rows, with `_row` and the cells as they are stored."""
        stop = self.rows if length is None else min(offset + length, self.rows)
        if not self.mask or offset >= stop:
            return self._scan_file(offset, max(stop - offset, 0))
        first, last = self._position_in_file(offset), self._position_in_file(stop - 1)
        is_kept = pl.col(ROW).map_batches(self._is_kept, pl.Boolean, is_elementwise=True)
        return self._scan_file(first, last + 1 - first).filter(is_kept)

    def _scan_file(self, offset: int, length: int) -> pl.LazyFrame:
        if self.needs_arrow or storage.is_remote(self.path):
            stored = _scan_with_arrow(self.path, offset, offset + length)
        else:
            stored = pl.scan_parquet(self.path, glob=False, hive_partitioning=False).slice(offset, length)
        row = ROW if self.converted else "_seriatim_row"
        if not self.converted:
            stored = stored.with_row_index(row, offset + 1)
        return stored.select(pl.col(row).cast(pl.Int64).alias(ROW), *map(self._column, self.columns))

    def read(self, columns: Collection[str], offset: int = 0, length: int | None = None) -> pl.DataFrame:
        """Return a range of rows, with `_row` and those of the columns that the part has."""
        present = [name for name in columns if name in self.columns]
        rows = self.scan(offset, length).select(ROW, *present)
        # Under a mask, a few rows may be spread over much of the file.
        return rows.collect(engine="streaming" if self.mask else "in-memory").rechunk()

    def batches(self, columns: Collection[str], size: int) -> Iterator[pl.DataFrame]:
        for offset in range(0, self.rows, size):
            with reading(self.name):
                yield self.read(columns, offset, size)

    def _flags(self, block: int) -> NDArray[np.bool_]:
        bitmap = np.frombuffer(zlib.decompress(base64.b64decode(self.mask[block][1])), np.uint8)
        return np.unpackbits(bitmap).view(np.bool_)

    def _position_in_file(self, row: int) -> int:
        ends = np.cumsum([count for count, _ in self.mask])
        block = int(np.searchsorted(ends, row, side="right"))
        return block * _MASK_ROWS + int(np.flatnonzero(self._flags(block))[row - ends[block]])

    def _is_kept(self, numbers: pl.Series) -> pl.Series:
        if not len(positions := numbers.to_numpy() - 1):
            return pl.Series(dtype=pl.Boolean)
        first, last = positions.min() // _MASK_ROWS, positions.max() // _MASK_ROWS
        flags = np.concatenate([self._flags(block) for block in range(first, last + 1)])
        return pl.Series(flags.take(positions - first * _MASK_ROWS))

    def _column(self, name: str) -> pl.Expr:
        if name in self.partition:
            return pl.lit(self.partition[name], pl.String).alias(name)
        return pl.col(self.headers.get(name, name)).alias(name)


def open_parquet(file: File, request: ColumnRequest) -> Part:
    """Return a part that reads a user's Parquet file in place."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with storage.open_binary(file.location, cache_type="none") as stream:
        try:
            footer = pq.ParquetFile(stream)
        except pa.ArrowException as error:
            raise damaged(file.name, error) from None
    # Spark's INT96 timestamps overflow in Polars after 2262, and 9999-12-31 is a common end date.
    has_int96 = any(column.physical_type == "INT96" for column in footer.schema)
    stored = footer.schema_arrow
    names = request.names(file.name, stored.names)
    headers = {name: header for name, header in zip(names, stored.names, strict=True) if request.wants(name)}
    rows, path = footer.metadata.num_rows, file.location
    part = Part(file.name, path, rows, tuple(headers), tuple(names), converted=False, origin=path)
    respelt = {name: header for name, header in headers.items() if name != header}
    return replace(part, headers=respelt, needs_arrow=has_int96 or any(map(has_offset_zone, stored.types)))


def _scan_with_arrow(url: str, start: int, stop: int) -> pl.LazyFrame:
    """Return a scan that fetches only the row groups and columns that a query needs."""
    import pyarrow.parquet as pq

    open_file = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")
    with storage.open_binary(url, cache_type="none") as stream:
        footer = open_file(stream)
        metadata, schema = footer.metadata, from_arrow(footer.schema_arrow.empty_table()).schema

    def row_groups(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        end = stop if limit is None else min(stop, start + limit)
        if columns == []:
            columns = schema.names()[:1]  # Without a column, the rows could not be counted.
        with storage.open_binary(url, cache_type="none") as stream:
            file = open_file(stream, metadata=metadata, pre_buffer=False)
            last = 0
            for group in range(metadata.num_row_groups):
                first, last = last, last + metadata.row_group(group).num_rows
                if max(first, start) < min(last, end):
                    rows = from_arrow(file.read_row_group(group, columns, use_threads=False))
                    rows = rows[max(start - first, 0) : end - first]
                    yield rows if predicate is None else rows.filter(predicate)

    return register_io_source(row_groups, schema=schema)
