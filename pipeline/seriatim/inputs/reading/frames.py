"""Polars and pandas frames."""

from typing import Any

import polars as pl

from seriatim.inputs.reading.part import has_offset_zone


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
