"""Read a small input whole: a mortality table, a curve, a roster or a day's claims."""

import hashlib
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.io import storage
from seriatim.io.cells import Kind, infer_format
from seriatim.io.delimited import DelimitedText
from seriatim.io.faults import Faults
from seriatim.io.files import File, damaged, locate, reading
from seriatim.io.format import CELL_CHARACTERS, DETECT, FileFormat
from seriatim.io.headers import Request, near_miss
from seriatim.io.parts import ROW, Part, as_polars, has_offset_zone
from seriatim.io.scratch import is_disk_full, scratch_folder
from seriatim.io.workbook import Workbook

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
    keep_like: str | None = None,
) -> list[Part]:
    """One part for each file, in a fixed order.

    `expect` holds the names that the caller knows: they locate the header and the sheet. `keep` limits
    the columns to those, and any that the pattern `keep_like` finds. `label` names a frame.
    Conversions are written to `staging`.
    """
    if not isinstance(source, str | os.PathLike):
        return [_convert_frame(source, label, staging, Request(expect, format, header, keep, keep_like))]
    parts = []
    for file in locate(source):
        request = Request(expect, format.for_file(file.location), header, keep, keep_like)
        with reading(file.name):
            table = _open(file, request)
            part = table if isinstance(table, Part) else _convert(table, label, staging)
        partition = _partition(file, request, part.source_columns)
        columns, source_columns = (*part.columns, *partition), (*part.source_columns, *partition)
        parts.append(replace(part, columns=columns, source_columns=source_columns, partition=partition))
    return parts


def subset(part: Part, columns: Collection[str], staging: Path, rows: pl.Series | None = None) -> Part:
    """Return a part with only these columns and the rows flagged in `rows`, which keep their numbers."""
    stored = [name for name in part.columns if name in columns and name not in part.partition]
    narrowed = replace(part, columns=(*stored, *part.partition))
    if rows is None and (narrowed.columns == part.columns or not part.converted):
        return narrowed

    def batches() -> Iterator[pl.DataFrame]:
        for offset in range(0, max(part.rows, 1), 2 * ROW_GROUP):
            batch = part.scan(offset, 2 * ROW_GROUP).select(ROW, *stored).collect()
            yield batch if rows is None else batch.filter(rows.slice(offset, len(batch)))

    path = _staged(staging, uuid.uuid4())
    with reading(part.name), _atomically(path) as draft:
        count = _write(batches(), stored, draft)
    return replace(narrowed, path=str(path), rows=count, converted=True, headers={}, needs_arrow=False)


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
        # Spark's INT96 timestamps overflow in Polars after 2262, and 9999-12-31 is a common end date.
        needs_arrow = any(column.physical_type == "INT96" for column in footer.schema) or any(
            map(has_offset_zone, footer.schema_arrow.types)
        )
    names = request.names(file.name, stored)
    headers = {name: header for name, header in zip(names, stored, strict=True) if request.wants(name)}
    renamed = {name: header for name, header in headers.items() if name != header}
    return Part(
        file.name,
        file.location,
        rows,
        False,
        file.location,
        tuple(headers),
        renamed,
        source_columns=tuple(names),
        needs_arrow=needs_arrow,
    )


def _partition(file: File, request: Request, columns: Collection[str]) -> dict[str, str | None]:
    values = zip(request.names(file.name, list(file.partition)), file.partition.values(), strict=True)
    return {name: value for name, value in values if name not in columns}


def _convert(table: Workbook | DelimitedText, label: str, staging: Path) -> Part:
    file = table.file
    path = _staged(staging, label, file.location, table.columns, table.request.format.sheet)
    with _atomically(path) as draft:
        rows = _write(_without_long_cells(file.name, table.batches()), table.columns, draft)
    return Part(
        file.name,
        str(path),
        rows,
        True,
        file.location,
        tuple(table.columns),
        separator=table.separator,
        source_columns=tuple(table.source_columns),
        dates_from_1904=table.dates_from_1904,
    )


def _write(batches: Iterable[pl.DataFrame], columns: list[str], path: Path) -> int:
    import pyarrow.parquet as pq

    batches = iter(batches)
    first = next(batches, pl.DataFrame(schema={ROW: pl.Int64} | dict.fromkeys(columns, pl.String)))
    rows = 0
    with pq.ParquetWriter(path, first.to_arrow().schema, write_statistics=False) as writer:
        for batch in chain([first], batches):
            writer.write_table(batch.to_arrow(), ROW_GROUP)
            rows += batch.height
    return rows


def _without_long_cells(name: str, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    for batch in batches:
        for column in batch.select(pl.col(pl.String)):
            if (too_long := column.str.len_chars() > CELL_CHARACTERS).any():
                raise InputError(
                    f"{name}, row {batch[ROW].filter(too_long)[0]}, column {column.name}: "
                    f"the cell is over the limit of {CELL_CHARACTERS:,} characters; shorten it"
                )
        yield batch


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
    return Part(label, str(path), rows, True, None, tuple(kept), source_columns=tuple(names))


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
    except (OSError, pl.exceptions.PolarsError) as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"The temporary folder {path.parent.parent} filled up while an input was being converted. "
            "Free some space, or set TMPDIR to another folder."
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def read_table(
    source: Source,
    kinds: Mapping[str, Kind],
    *,
    label: str,
    required: Collection[str],
    faults: Faults,
    format: FileFormat = DETECT,
    id_column: str | None = None,
    keep: Collection[str] = (),
    other_names: Mapping[str, str] | None = None,
) -> pl.DataFrame:
    """The columns of `kinds` that the source has, with `_file` and `_row`.

    An unreadable cell is null, and goes to `faults`. A file that lacks a column is refused if one of its
    unread columns plausibly holds that input: see `near_miss` for `other_names`. Columns in `keep` never do.
    """
    with scratch_folder() as staging:
        parts = open_parts(source, label=label, staging=staging, expect=kinds, format=format, keep=kinds)
        if problems := [
            problem
            for part in parts
            for problem in _header_problems(part, kinds, required, keep, other_names)
        ]:
            raise InputError(*problems)
        present = {name: kind for name, kind in kinds.items() if any(name in part.columns for part in parts)}
        tables = []
        for part, reader in zip(parts, infer_format(parts, present, format), strict=True):
            with reading(part.name):
                raw = part.scan().select(ROW, *(name for name in present if name in part.columns)).collect()
                typed = reader.typed(raw)
            faults.add(reader.unreadable(raw, typed, id_column))
            tables.append(typed.select(*present, pl.lit(part.name).alias("_file"), ROW))
    return pl.concat(tables)


def _header_problems(
    part: Part,
    known: Collection[str],
    required: Collection[str],
    keep: Collection[str],
    other_names: Mapping[str, str] | None,
) -> list[str]:
    absent = [name for name in known if name not in part.columns]
    others = [name for name in part.source_columns if name not in known]
    slips = {name: meant for name in others if (meant := near_miss(name, absent, keep, other_names))}
    problems = [
        f"{part.name}: column {name} is not known; did you mean {meant}? "
        f"Rename it {meant} or, if it holds something else, remove it or add a column {meant}"
        for name, meant in slips.items()
    ]
    if missing := [name for name in required if name not in part.columns and name not in slips.values()]:
        found = ", ".join(name[:40] for name in part.source_columns[:20]) + (
            ", ..." if len(part.source_columns) > 20 else ""
        )
        problems.append(f"{part.name}: has no column {', '.join(missing)}; its columns are {found}")
    return problems
