"""Polars and pandas frames."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from seriatim.io import storage

ROW = "_row"


@dataclass(frozen=True)
class Part:
    name: str
    """The file as the user knows it."""
    path: str
    """Where the Parquet is: an absolute path or a URL."""
    rows: int
    converted: bool
    """Whether we wrote the Parquet, from text, a workbook or a frame."""
    origin: str | None
    """Where the user's own file is. A frame has none."""
    columns: tuple[str, ...]
    headers: dict[str, str] = field(default_factory=dict, hash=False)
    """What a column is called in the Parquet, where that differs from its name."""
    partition: dict[str, str | None] = field(default_factory=dict, hash=False)
    """Columns whose one value comes from a folder's name, such as plan=T20."""
    separator: str | None = None
    """What separated the cells, if the user's file was text."""
    source_columns: tuple[str, ...] = ()
    """Every column of the user's file, of which `columns` may be only some."""
    dates_from_1904: bool = False
    """Whether it is a workbook that counts days from 1904."""
    needs_arrow: bool = False
    """Whether the Parquet has timestamps that Polars misreads or cannot open."""

    def scan(self, offset: int = 0, length: int | None = None) -> pl.LazyFrame:
        """Raw values under their names, and `_row`: the row number that the user sees."""
        if self.needs_arrow or storage.is_remote(self.path):
            stored = _scan_with_arrow(self.path, offset, self.rows if length is None else offset + length)
        else:
            stored = pl.scan_parquet(self.path, glob=False, hive_partitioning=False).slice(offset, length)
        row = ROW if self.converted else "_seriatim_row"
        if not self.converted:
            stored = stored.with_row_index(row, offset + 1)
        return stored.select(pl.col(row).cast(pl.Int64).alias(ROW), *map(self._column, self.columns))

    def _column(self, name: str) -> pl.Expr:
        if name in self.partition:
            return pl.lit(self.partition[name], pl.String).alias(name)
        return pl.col(self.headers.get(name, name)).alias(name)


def _scan_with_arrow(url: str, start: int, stop: int) -> pl.LazyFrame:
    """Fetch only the row groups and columns that a query needs."""
    import pyarrow.parquet as pq

    with storage.open_binary(url, cache_type="none") as stream:
        footer = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        metadata, schema = footer.metadata, _from_arrow(footer.schema_arrow.empty_table()).schema

    def row_groups(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        end = stop if limit is None else min(stop, start + limit)
        if columns == []:
            columns = schema.names()[:1]  # without a column, the rows could not be counted
        with storage.open_binary(url, cache_type="none") as stream:
            file = pq.ParquetFile(
                stream, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            last = 0
            for group in range(metadata.num_row_groups):
                first, last = last, last + metadata.row_group(group).num_rows
                if max(first, start) < min(last, end):
                    rows = _from_arrow(file.read_row_group(group, columns, use_threads=False))
                    rows = rows[max(start - first, 0) : end - first]
                    yield rows if predicate is None else rows.filter(predicate)

    return register_io_source(row_groups, schema=schema)


def has_offset_zone(arrow_type: Any) -> bool:
    """Return whether a timestamp's zone is an offset such as +05:30, which Polars cannot hold."""
    zone = getattr(arrow_type, "tz", None) or ""
    return zone.startswith(("+", "-")) and not zone.endswith("00")


def _from_arrow(table: Any) -> pl.DataFrame:
    """Timestamps with such a zone become text, which keeps both the local day and the moment."""
    import pyarrow as pa

    fields = [each.with_type(pa.string()) if has_offset_zone(each.type) else each for each in table.schema]
    return pl.DataFrame(table.cast(pa.schema(fields)))


def as_polars(frame: Any) -> pl.LazyFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy()
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise TypeError(f"expected a path, or a Polars or pandas frame, not {type(frame).__name__}")
    if index := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index)
    # Zero-width spaces keep repeated headers apart until they can be refused by name.
    headers = [str(header) for header in frame.columns]
    return pl.LazyFrame(
        [
            _from_pandas(frame.iloc[:, i]).alias(header + "\u200b" * headers[:i].count(header))
            for i, header in enumerate(headers)
        ]
    )


def _from_pandas(column: Any) -> pl.Series:
    import pyarrow as pa

    try:
        cells = pa.array(column, from_pandas=True)
        return pl.Series(cells.cast(pa.string()) if has_offset_zone(cells.type) else cells)
    except (pa.ArrowException, OverflowError):  # numbers and text in one column, as read_excel leaves them
        cells = zip(column, column.isna(), strict=True)
        return pl.Series([None if blank else _as_text(cell) for cell, blank in cells], dtype=pl.String)


def _as_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
