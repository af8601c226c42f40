"""Take a Polars, pandas or Dask frame, or an Arrow table, as a Polars lazy frame."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import polars as pl
from polars.io.plugins import register_io_source


class PandasFrame(Protocol):
    """A pandas frame, or a Dask frame of them."""

    @property
    def iloc(self) -> Any: ...


class ArrowTable(Protocol):
    @property
    def column_names(self) -> Any: ...


Frame = pl.DataFrame | pl.LazyFrame | PandasFrame | ArrowTable


def is_frame(given: object) -> bool:
    return isinstance(given, pl.DataFrame | pl.LazyFrame) or hasattr(given, "iloc") or _is_arrow(given)


def is_lazy(frame: object) -> bool:
    """Return whether even counting a frame's rows would compute it."""
    return isinstance(frame, pl.LazyFrame) or hasattr(frame, "npartitions")


def as_polars(frame: Any) -> pl.LazyFrame:
    """Return a frame as a lazy frame. A named pandas index becomes a column."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy()
    if _is_arrow(frame):
        return from_arrow(frame.rename_columns(_distinct(frame.column_names))).lazy()
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        expected = "a path, a Polars, pandas or Dask frame, or an Arrow table"
        raise TypeError(f"expected {expected}, not {type(frame).__name__}")
    return _scan_partitions(frame) if is_lazy(frame) else _from_pandas(frame).lazy()


def has_offset_zone(arrow_type: Any) -> bool:
    """Return whether a timestamp's zone is an offset such as +05:30, which Polars cannot hold."""
    zone = getattr(arrow_type, "tz", None) or ""
    return zone.startswith(("+", "-")) and not zone.endswith("00")


def from_arrow(table: Any) -> pl.DataFrame:
    """Convert a table. Timestamps with an offset zone become text, which keeps the day and the moment."""
    import pyarrow as pa

    fields = [each.with_type(pa.string()) if has_offset_zone(each.type) else each for each in table.schema]
    return pl.DataFrame(table.cast(pa.schema(fields)))


def _is_arrow(given: object) -> bool:
    return hasattr(given, "column_names") and hasattr(given, "__arrow_c_stream__")


def _distinct(headers: Iterable[object]) -> list[str]:
    """Keep repeated headers apart with zero-width spaces, until they can be refused by name."""
    texts = list(map(str, headers))
    return [text + "\u200b" * texts[:i].count(text) for i, text in enumerate(texts)]


def _from_pandas(frame: Any) -> pl.DataFrame:
    if index := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index)
    names = _distinct(frame.columns)
    return pl.DataFrame([_from_pandas_column(frame.iloc[:, i]).alias(name) for i, name in enumerate(names)])


def _from_pandas_column(column: Any) -> pl.Series:
    import pyarrow as pa

    try:
        cells = pa.array(column, from_pandas=True)
        return pl.Series(cells.cast(pa.string()) if has_offset_zone(cells.type) else cells)
    except (pa.ArrowException, OverflowError):  # read_excel mixes numbers and text in one column.
        texts = [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in column]
        return pl.Series(texts, dtype=pl.String).scatter(column.isna().to_numpy().nonzero()[0], None)


def _scan_partitions(frame: Any) -> pl.LazyFrame:
    """Return a scan that computes one partition of a Dask frame at a time."""
    from dask.dataframe.dispatch import make_meta

    # Dask knows only what it has inferred. Any partition may hold a fraction in a column of whole numbers,
    # or anything at all in one of objects, so those are taken as text, which loses nothing.
    inferred = _from_pandas(make_meta(frame)).schema
    as_text = (pl.Null, pl.Categorical)
    schema = {
        name: pl.String() if each.is_integer() or each in as_text else each for name, each in inferred.items()
    }

    def partitions(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        for partition in frame.to_delayed():
            rows = _from_pandas(partition.compute()).select(columns or list(schema))
            rows = rows.select(
                pl.col(name).cast(schema[name]).str.strip_suffix(".0")
                if dtype.is_float() and schema[name] == pl.String
                else pl.col(name).cast(schema[name])
                for name, dtype in rows.schema.items()
            )
            yield rows if predicate is None else rows.filter(predicate)

    return register_io_source(partitions, schema=schema)
