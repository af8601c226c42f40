"""Open any source as Parquet parts, converting what is not Parquet already."""

import hashlib
import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.delimited import DelimitedText
from seriatim.inputs.reading.failures import damaged, reading
from seriatim.inputs.reading.format import DETECT, FileFormat
from seriatim.inputs.reading.frames import as_polars
from seriatim.inputs.reading.header import Request
from seriatim.inputs.reading.locating import File, locate
from seriatim.inputs.reading.part import ROW, Part
from seriatim.inputs.reading.workbook import Workbook

ROW_GROUP = 50_000


class PandasFrame(Protocol):
    @property
    def iloc(self) -> Any: ...


Source = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame


def is_source(given: object) -> bool:
    return isinstance(given, str | os.PathLike | pl.DataFrame | pl.LazyFrame) or hasattr(given, "iloc")


def open_parts(
    source: Source,
    *,
    label: str,
    staging: Path,
    expect: Collection[str],
    format: FileFormat = DETECT,
    header: bool = True,
    keep: Collection[str] | None = None,
) -> list[Part]:
    """One part for each file, in a fixed order.

    `expect` holds the names that the caller knows: they locate the header and the sheet. `keep` limits
    the columns, and `label` names a frame. Conversions are written to `staging`.
    """
    if not isinstance(source, str | os.PathLike):
        return [_convert_frame(source, label, staging, Request(expect, format, header, keep))]
    parts = []
    for file in locate(source):
        request = Request(expect, format.for_file(file.location), header, keep)
        with reading(file.name):
            table = _open(file, request)
            part = table if isinstance(table, Part) else _convert(table, label, staging)
        partition = _partition(file, request, part.columns)
        parts.append(replace(part, columns=(*part.columns, *partition), partition=partition))
    return parts


def read_header(
    source: Source,
    *,
    label: str = "the frame",
    expect: Collection[str] = (),
    format: FileFormat = DETECT,
    header: bool = True,
) -> list[str]:
    """The column names of a frame, or of a source's first file, without converting it."""
    if not isinstance(source, str | os.PathLike):
        return Request(expect, format, header, None).names(label, as_polars(source).collect_schema().names())
    file = locate(source)[0]
    request = Request(expect, format.for_file(file.location), header, None)
    with reading(file.name):
        columns = _open(file, request).columns
    return [*columns, *_partition(file, request, columns)]


def _open(file: File, request: Request) -> Part | Workbook | DelimitedText:
    """A file's first bytes say what it is, whatever it is called."""
    with storage.open_binary(file.location, cache_type="none") as stream:
        magic = stream.read(4)
    if not magic:
        raise InputError(f"{file.name}: is empty")
    if magic == b"PAR1":
        return _open_parquet(file, request)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return Workbook(file, request)
    if file.name.lower().endswith(".parquet"):
        raise damaged(file.name, "it does not begin as Parquet does")
    return DelimitedText(file, request)


def _open_parquet(file: File, request: Request) -> Part:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with storage.open_binary(file.location, cache_type="none") as stream:
        try:
            footer = pq.ParquetFile(stream)
        except pa.ArrowException as error:
            raise damaged(file.name, error) from None
        stored, rows = footer.schema_arrow.names, footer.metadata.num_rows
    names = request.names(file.name, stored)
    headers = {name: header for name, header in zip(names, stored, strict=True) if request.wants(name)}
    renamed = {name: header for name, header in headers.items() if name != header}
    return Part(file.name, file.location, rows, False, file.location, tuple(headers), renamed)


def _partition(file: File, request: Request, columns: Collection[str]) -> dict[str, str | None]:
    values = zip(request.names(file.name, list(file.partition)), file.partition.values(), strict=True)
    return {name: value for name, value in values if name not in columns and request.wants(name)}


def _convert(table: Workbook | DelimitedText, label: str, staging: Path) -> Part:
    file = table.file
    path = _staged(staging, label, file.location, table.columns, table.request.format.sheet)
    with _atomically(path) as draft:
        rows = _write(file.name, table.batches(), table.columns, draft)
    return Part(
        file.name, str(path), rows, True, file.location, tuple(table.columns), separator=table.separator
    )


def _write(name: str, batches: Iterable[pl.DataFrame], columns: list[str], path: Path) -> int:
    import pyarrow.parquet as pq

    batches = iter(batches)
    first = next(batches, pl.DataFrame(schema={ROW: pl.Int64} | dict.fromkeys(columns, pl.String)))
    rows = 0
    with pq.ParquetWriter(path, first.to_arrow().schema, write_statistics=False) as writer:
        for batch in chain([first], batches):
            _refuse_long_cells(name, batch)
            writer.write_table(batch.to_arrow(), ROW_GROUP)
            rows += batch.height
    return rows


def _refuse_long_cells(name: str, batch: pl.DataFrame) -> None:
    for column in batch.select(pl.col(pl.String)):
        if (too_long := column.str.len_chars() > limits.CELL_CHARACTERS).any():
            raise InputError(
                f"{name}, row {batch[ROW].filter(too_long)[0]}, column {column.name}: "
                f"the cell is over the limit of {limits.CELL_CHARACTERS:,} characters; shorten it"
            )


def _convert_frame(source: Source, label: str, staging: Path, request: Request) -> Part:
    frame = as_polars(source)
    schema = frame.collect_schema()
    names = request.names(label, schema.names())
    kept = {name: position for position, name in enumerate(names) if request.wants(name)}
    if objects := [name for name, position in kept.items() if schema.dtypes()[position] == pl.Object]:
        raise InputError(f"{label}: column {objects[0]} holds Python objects; make it text, numbers or dates")
    if not names:
        raise InputError(f"{label}: is empty")
    frame = frame.with_row_index("_seriatim_row", 1).select(
        pl.first().cast(pl.Int64).alias(ROW), *(pl.nth(i + 1).alias(name) for name, i in kept.items())
    )
    path = _staged(staging, label, list(kept))
    with _atomically(path) as draft:
        frame.sink_parquet(draft, row_group_size=ROW_GROUP)
    rows = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(pl.len()).collect().item()
    return Part(label, str(path), rows, True, None, tuple(kept))


def _staged(staging: Path, *identity: object) -> Path:
    """The same input gets the same name, so that a resumed run leaves no second copy."""
    return Path(
        storage.absolute(staging), hashlib.sha256(repr(identity).encode()).hexdigest()[:16] + ".parquet"
    )


@contextmanager
def _atomically(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
