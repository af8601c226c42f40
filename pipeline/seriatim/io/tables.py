"""Read any table, whether it is a file, a folder, a URL or a frame.

`read_table` reads a small table whole, such as a mortality table, a curve or a day's claims. `open_parts`
opens a large one as Parquet parts that can be read in batches, and converts the files that are not Parquet.
"""

import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator

from seriatim.errors import InputError, RunError, listed
from seriatim.io import storage
from seriatim.io.cells import Kind, infer_format
from seriatim.io.derived import headers_named, read_derived
from seriatim.io.faults import Faults
from seriatim.io.files import File, damaged, locate, reading
from seriatim.io.format import CELL_CHARACTERS, DETECT, FileFormat
from seriatim.io.formats.delimited import DelimitedText
from seriatim.io.formats.workbook import Workbook
from seriatim.io.frames import Frame, as_polars, is_frame
from seriatim.io.headers import ColumnRequest, FirstRows, column_name, near_miss
from seriatim.io.parts import ROW, Part, open_parquet
from seriatim.io.writing import is_disk_full, scratch_folder

ROW_GROUP = 50_000

Source = str | os.PathLike[str] | Frame


def is_source(given: object) -> bool:
    return isinstance(given, str | os.PathLike) or is_frame(given)


def _require_source(given: object) -> object:
    if not is_source(given):
        raise ValueError("must be a file or a frame")
    return given


SourceSetting = Annotated[Any, AfterValidator(_require_source)]
"""A setting of this type names a file or holds a frame."""


def read_table(
    source: Source,
    kinds: Mapping[str, Kind],
    *,
    label: str,
    required: Collection[str],
    faults: Faults,
    format: FileFormat = DETECT,
    id_column: str | None = None,
    other_names: Mapping[str, str] | None = None,
    unmodelled: Mapping[str, str] = {},
    keep: Collection[str] = (),
) -> pl.DataFrame:
    """Return those columns of `kinds` that the source has, with each row's `_file` and `_row`.

    A cell that cannot be read is null, and is added to `faults`. A file is refused if it lacks a `required`
    column, or if one of its unread columns is a `near_miss` of one that it lacks. `other_names` and `keep`
    are passed to `near_miss`, and `label` is what messages call a frame. An unread column that is not kept
    is a fault if a pattern in `unmodelled` finds its name, and that pattern's text says what is assumed.
    """
    with scratch_folder() as staging:
        names = [*headers_named(format), *kinds]
        parts = open_parts(source, label=label, staging=staging, expect=names, format=format, keep=names)
        parts = [read_derived(part, format, kinds, staging, faults) for part in parts]
        problems: list[str] = []
        for part in parts:
            absent = [name for name in kinds if name not in part.columns]
            unread = [name for name in part.source_columns if name not in kinds]
            misses = {name: meant for name in unread if (meant := near_miss(name, absent, keep, other_names))}
            problems += _header_problems(part, required, misses)
            for name, (pattern, assumed) in product(unread, unmodelled.items()):
                if re.search(pattern, name) and name not in map(column_name, keep):
                    faults.note(
                        f"{part.name}: column {name} is not read. {assumed}. Correct the file where that is "
                        f'not so, and then add "{name}" to keep_columns in the table that names the file.'
                    )
        if problems:
            raise InputError(*problems)
        present = {name: kind for name, kind in kinds.items() if any(name in part.columns for part in parts)}
        tables = []
        for part, reader in zip(parts, infer_format(parts, present, format), strict=True):
            with reading(part.name):
                raw = part.read(present)
                typed = reader.typed(raw)
            faults.add(reader.unreadable(raw, typed, id_column or ""))
            tables.append(typed.select(*present, pl.lit(part.name).alias("_file"), ROW))
    return pl.concat(tables)


def read_header(
    source: Source,
    *,
    label: str = "the frame",
    expect: Collection[str] = (),
    format: FileFormat = DETECT,
    header: bool = True,
    verbatim: bool = False,
) -> list[str]:
    """Return the column names of a frame, or of a source's first file, without converting it.

    The arguments are those of `open_parts`. Only `verbatim` names may repeat.
    """
    request = ColumnRequest(expect, format, header, keep=() if verbatim else None, verbatim=verbatim)
    if not isinstance(source, str | os.PathLike):
        return request.names(label, as_polars(source).collect_schema().names())
    file = locate(source)[0]
    request = replace(request, format=format.for_file(file.location))
    with reading(file.name):
        columns = _open(file, request).source_columns
    return [*columns, *_partition(file, request, columns)]


def read_rows(source: storage.Location, format: FileFormat, count: int) -> FirstRows:
    """Return the text of about `count` first rows, whatever their layout. Parquet gives none."""
    file = locate(source)[0]
    request = ColumnRequest((), format.for_file(file.location), header=False, sample_rows=count)
    with reading(file.name):
        table = _open(file, request)
        return {} if isinstance(table, Part) else table.first_rows()


def open_parts(
    source: Source,
    *,
    label: str,
    staging: Path,
    expect: Collection[str] = (),
    format: FileFormat = DETECT,
    header: bool = True,
    keep: Collection[str] | None = None,
    keep_like: str | None = None,
    verbatim: bool = False,
) -> list[Part]:
    """Return a part for each of the source's files, in the order of their names.

    Text, workbooks and frames are written to `staging` as Parquet. `label` is what messages call a frame.
    The names in `expect` locate the header and the sheet. `keep` limits the columns that are read to those
    that it names and those that the regular expression `keep_like` finds. With `verbatim`, any other
    header keeps its own spelling, as a grid's "25+" must.
    """
    general = ColumnRequest(expect, format, header, keep, keep_like, verbatim)
    if not isinstance(source, str | os.PathLike):
        return [_convert_frame(source, label, staging, general)]

    def open_part(file: File) -> Part:
        request = replace(general, format=format.for_file(file.location))
        with reading(file.name):
            table = _open(file, request)
            part = table if isinstance(table, Part) else _convert_file(table, staging)
        partition = _partition(file, request, part.source_columns)
        columns, source_columns = (*part.columns, *partition), (*part.source_columns, *partition)
        return replace(part, columns=columns, source_columns=source_columns, partition=partition)

    # Many footers can be fetched at once, but converting a file takes much memory.
    files = locate(source)
    at_once = 32 if all(file.name.lower().endswith(".parquet") for file in files) else 1
    return list(storage.map_files(open_part, files, source, at_once))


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

    with reading(part.name):
        path, count = _stage(batches(), stored, staging)
    return replace(narrowed, path=path, rows=count, converted=True, headers={}, needs_arrow=False)


def _open(file: File, request: ColumnRequest) -> Part | Workbook | DelimitedText:
    """Open a file as what its first bytes say that it is, whatever its name."""
    with storage.open_binary(file.location, cache_type="none") as stream:
        magic = stream.read(4)
    if not magic:
        raise InputError(f"{file.name} is empty")
    if magic == b"PAR1":
        _refuse_range(file.name, request.format)
        return open_parquet(file, request)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return Workbook(file, request)
    if file.name.lower().endswith(".parquet"):
        raise damaged(file.name, "it does not begin as Parquet does")
    return DelimitedText(file, request)


def _refuse_range(name: str, format: FileFormat) -> None:
    if format.range:
        raise InputError(f"{name} is neither a workbook nor text, so it has no range {format.range}")


def _partition(file: File, request: ColumnRequest, columns: Collection[str]) -> dict[str, str | None]:
    """Return the values that the file's folders give to columns that the file itself lacks."""
    values = zip(request.names(file.name, list(file.partition)), file.partition.values(), strict=True)
    return {name: value for name, value in values if name not in columns}


def _convert_file(table: Workbook | DelimitedText, staging: Path) -> Part:
    file = table.file
    batches = (_check_lengths(file.name, batch) for batch in table.batches())
    path, rows = _stage(batches, table.columns, staging)
    columns, source_columns = tuple(table.columns), tuple(table.source_columns)
    part = Part(file.name, path, rows, columns, source_columns, converted=True, origin=file.location)
    return replace(part, separator=table.separator, dates_from_1904=table.dates_from_1904)


def _check_lengths(file: str, batch: pl.DataFrame) -> pl.DataFrame:
    for column in batch.select(pl.col(pl.String)):
        is_suspect = (column.str.len_bytes() > CELL_CHARACTERS).any()  # Bytes are far quicker to count.
        if is_suspect and (too_long := column.str.len_chars() > CELL_CHARACTERS).any():
            raise InputError(
                f"{file}, row {batch[ROW].filter(too_long)[0]}, column {column.name}: "
                f"the cell is over the limit of {CELL_CHARACTERS:,} characters; shorten it"
            )
    return batch


def _convert_frame(source: Source, label: str, staging: Path, request: ColumnRequest) -> Part:
    _refuse_range(label, request.format)
    frame = as_polars(source)
    schema = frame.collect_schema()
    names = request.names(label, schema.names())
    kept = {name: position for position, name in enumerate(names) if request.wants(name)}
    if objects := [name for name, position in kept.items() if schema.dtypes()[position] == pl.Object]:
        raise InputError(f"{label}: column {objects[0]} holds Python objects; make it text, numbers or dates")
    if not names:
        raise InputError(f"{label} is empty")
    columns = [pl.nth(position + 1).alias(name) for name, position in kept.items()]
    frame = frame.with_row_index("_seriatim_row", 1).select(pl.first().cast(pl.Int64).alias(ROW), *columns)
    with _staged_file(staging) as path:
        frame.sink_parquet(path, row_group_size=ROW_GROUP)
    rows = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(pl.len()).collect().item()
    return Part(label, path, rows, tuple(kept), tuple(names), converted=True, origin=None)


def _stage(batches: Iterable[pl.DataFrame], columns: list[str], staging: Path) -> tuple[str, int]:
    """Write batches to a new Parquet file, and return its path and its number of rows."""
    import pyarrow.parquet as pq

    as_arrow = partial(pl.DataFrame.to_arrow, compat_level=pl.CompatLevel.newest())  # It copies no text.
    batches, rows = iter(batches), 0
    first = next(batches, pl.DataFrame(schema={ROW: pl.Int64} | dict.fromkeys(columns, pl.String)))
    schema = as_arrow(first.head(0)).schema
    quick = partial(pq.ParquetWriter, write_statistics=False, use_dictionary=False)
    with _staged_file(staging) as path, quick(path, schema) as writer:
        for batch in chain([first], batches):
            writer.write_table(as_arrow(batch), ROW_GROUP)
            rows += batch.height
    return path, rows


@contextmanager
def _staged_file(staging: Path) -> Iterator[str]:
    """Yield the path for a new Parquet file. A full disk must not be blamed on the input being read."""
    staging.mkdir(parents=True, exist_ok=True)
    try:
        yield storage.absolute(staging / f"{uuid.uuid4().hex}.parquet")
    except (OSError, pl.exceptions.PolarsError) as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"The temporary folder {staging.parent} filled up while an input was being converted. "
            "Free some space, or set TMPDIR to another folder."
        ) from None


def _header_problems(part: Part, required: Collection[str], misses: Mapping[str, str]) -> Iterator[str]:
    for name, meant in misses.items():
        yield (
            f"{part.name}: column {name} is not known; did you mean {meant}? "
            f"Rename it {meant} or, if it holds something else, remove it or add a column {meant}"
        )
    if missing := [name for name in required if name not in part.columns and name not in misses.values()]:
        found = listed((name[:40] for name in part.source_columns), 20)
        yield f"{part.name} has no column {', '.join(missing)}; its columns are {found}"
