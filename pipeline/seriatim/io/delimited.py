"""Read CSV and other delimited text, a block at a time and with every cell as text.

CleverCSV detects the separator, and chardet the encoding. The text means what Python's strict `csv` reader
makes of it. That reader is slow, so Arrow reads the blocks in which every line is one well-formed row.
"""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any

import polars as pl

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.files import File, encoding_of
from seriatim.io.format import CELL_CHARACTERS, LINE_CHARACTERS
from seriatim.io.headers import ColumnRequest, FirstRows, check_header, find_header
from seriatim.io.parts import ROW

SEPARATORS = ",;\t|"
BLOCK_CHARACTERS = 1 << 22
_ENCODING_SAMPLE_BYTES = 1 << 18
_SEPARATOR_SAMPLE_CHARACTERS = 1 << 15
_CTRL_Z = "\x1a"  # Old Windows programs end a file with it.


class DelimitedText:
    """A text file whose header has been read. `batches` reads its rows."""

    dates_from_1904 = False

    def __init__(self, file: File, request: ColumnRequest) -> None:
        self.file, self.request = file, request
        with self._open() as stream:
            encoding = request.format.encoding or encoding_of(stream.read(_ENCODING_SAMPLE_BYTES))
            stream.seek(0)
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            lines = list(islice(self._lines(text), request.rows_to_search))
        if any("\0" in line for line in lines):
            raise InputError(f"{file.name} is not text, Parquet or a workbook; export it as one of those")

        self.separator = request.format.separator or self._detect_separator(lines)
        rows = self._first_rows(lines)
        self._header = find_header(rows, request)
        check_header(file.name, rows, self._header, request)

        # A column with neither a header nor values is only a margin.
        body = [cells for row, cells in rows.items() if row > self._header.row]
        used = {position for cells in body for position, cell in enumerate(cells) if cell.strip()}
        names = request.names(file.name, self._header.cells)
        self._names = {i: name for i, name in enumerate(names) if self._header.cells[i] or i in used}
        self._wanted = {i: name for i, name in self._names.items() if request.wants(name)}
        self._width = max(len(names), len(body[0]) if body else 0)
        self.source_columns, self.columns = list(self._names.values()), list(self._wanted.values())

    def batches(self) -> Iterator[pl.DataFrame]:
        """Yield the wanted columns of the rows that are not empty, with the line on which each row starts."""
        encoding = self.request.format.encoding or self._detect_encoding()
        with self._open() as stream:
            text = io.TextIOWrapper(stream, encoding)
            lines = self._lines(text)
            done = self._skip_header(lines)
            while block := text.read(BLOCK_CHARACTERS):
                block = (block + next(lines, "")).removesuffix("\n") + "\n"
                block = block if done else block.removeprefix("\ufeff")
                count = block.count("\n")
                batch = self._read_regular_block(block, done, count)
                if batch is None:
                    batch, count = self._read_rows(chain(io.StringIO(block), lines), done, count)
                done += count
                yield batch

    def _detect_separator(self, lines: list[str]) -> str:
        """Return the separator. The header must hold it, which rules out the | of a list in the cells."""
        words = {row: re.split(f"[{SEPARATORS}]", line) for row, line in enumerate(lines, 1)}
        filled = {row: cells for row, cells in words.items() if "".join(cells).strip()}
        row = find_header(filled, self.request).row
        table = lines[max(row - 1, 0) :]
        header = "".join(table[:1] if row else table)
        present = [separator for separator in SEPARATORS if separator in header]
        if len(present) < 2:  # There is no choice to make, and CleverCSV takes 0.1 s to import.
            return "".join(present) or ","
        from clevercsv import Detector

        sample = "".join(table)[:_SEPARATOR_SAMPLE_CHARACTERS]
        dialect = Detector().detect(sample.rpartition("\n")[0] or sample, present, method="consistency")
        if dialect is None or not dialect.delimiter:
            raise InputError(
                f"{self.file.name} could be separated by {' or '.join(map(repr, present))}; "
                f'set separator = "{present[0]}", or the right one, under [format]'
            )
        return dialect.delimiter

    def _detect_encoding(self) -> str:
        """Return the encoding of the first block that is not ASCII, which may be a million rows in."""
        with self._open() as stream:
            blocks = iter(lambda: stream.read(_ENCODING_SAMPLE_BYTES), b"")
            sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
            return encoding_of(sample + stream.read(1024))

    def _first_rows(self, lines: list[str]) -> FirstRows:
        records, rows, row = self._records(lines), {}, 1
        with suppress(csv.Error):  # `batches` meets the same error, and names its line.
            for cells in records:
                if "".join(cells).strip():
                    rows[row] = cells
                row = records.line_num + 1
        return rows

    def _skip_header(self, lines: Iterator[str]) -> int:
        """Consume the titles and the header, and return how many lines they take."""
        if not self._header.row:
            return 0
        titles = sum(1 for _ in islice(lines, self._header.row - 1))
        next(records := self._records(lines))
        return titles + int(records.line_num)

    def _read_rows(self, lines: Iterator[str], done: int, count: int) -> tuple[pl.DataFrame, int]:
        """Return the rows that start in the `count` lines after line `done`, and how many lines they take."""
        records, rows = self._records(lines, strict=True), []
        while records.line_num < count:
            row = done + records.line_num + 1
            try:
                cells = next(records)
            except csv.Error as error:
                raise InputError(
                    f"{self.file.name}, row {row}: a quotation mark is stray or unclosed, or a cell is "
                    f"over the limit of {CELL_CHARACTERS:,} characters ({error}); correct the row"
                ) from None
            if "".join(cells).replace(_CTRL_Z, "").strip():
                self._check_row(row, cells, spans_lines=done + records.line_num > row)
                rows.append([row, *(cells[position] for position in self._wanted)])
        schema = {ROW: pl.Int64} | dict.fromkeys(self.columns, pl.String)
        return pl.DataFrame(rows, schema, orient="row"), records.line_num

    def _check_row(self, row: int, cells: list[str], spans_lines: bool) -> None:
        is_short = len(cells) < len(self._header.cells)
        if is_short or any(cell.strip() for i, cell in enumerate(cells) if i not in self._names):
            remedy = (
                "if it is a note or a total, remove it; otherwise, supply the cells that are missing"
                if is_short
                else f"quote any value that holds {self.separator!r}, and give every column a header"
            )
            raise InputError(
                f"{self.file.name}, row {row} has {len(cells)} cell{'s' * (len(cells) > 1)} "
                f"for {len(self._names)} columns ({self.separator.join(cells)[:60]!r}); {remedy}"
            )
        lines = self.separator.join(cells).split("\n") if spans_lines else []
        if lines and all(line.count(self.separator) == len(cells) - 1 for line in lines):
            problem = f"a stray quotation mark joins {len(lines)} rows into one; remove it"
            raise InputError(f"{self.file.name}, row {row}: {problem}")

    def _read_regular_block(self, block: str, done: int, count: int) -> pl.DataFrame | None:
        """Return what `_read_rows` would, or None unless each line is one row of the usual width."""
        import pyarrow as pa
        import pyarrow.csv

        if _CTRL_Z in block or ('"' in block and not _is_plainly_quoted(block, self.separator)):
            return None
        positions = [str(position) for position in range(self._width)]
        margins = [position for position in positions if int(position) not in self._names]
        wanted = {str(position): name for position, name in self._wanted.items()}
        strings = dict.fromkeys(positions, pa.string())
        read = pyarrow.csv.ReadOptions(column_names=positions, block_size=1 << 26, use_threads=False)
        parse = pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False)
        convert = pyarrow.csv.ConvertOptions(column_types=strings, include_columns=[*wanted, *margins])
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(block.encode()), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        cells = pl.DataFrame(table)
        if cells.height != count or any((cells[margin].str.strip_chars() != "").any() for margin in margins):
            return None
        rows = pl.int_range(done + 1, done + count + 1).alias(ROW)
        batch = cells.select(rows, *(pl.col(position).alias(name) for position, name in wanted.items()))
        # A row is empty only if the columns that are not wanted are empty too.
        if all((column.str.strip_chars() == "").any() for column in cells):
            filler = f' \t\xa0"{self.separator}'
            batch = batch.filter(pl.Series(block.split("\n")[:-1]).str.strip_chars(filler) != "")
        return batch

    def _records(self, lines: Iterable[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def _lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(LINE_CHARACTERS):
            if len(line) == LINE_CHARACTERS:
                raise InputError(f"{self.file.name}: a line is over the limit of {len(line):,} characters")
            yield line.removeprefix("\ufeff")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with storage.open_binary(self.file.location) as stream:
            is_zipped = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if is_zipped else stream  # type: ignore[misc]


def _is_plainly_quoted(block: str, separator: str) -> bool:
    """Return whether each quoted cell is quoted from end to end, on one line. Arrow would let others pass."""
    end = rf"\x{ord(separator):02x}\n"
    cell = rf'"(?:[^"\n]|"")*"| *(?:[^ "{end}][^{end}]*)?'
    return bool(pl.Series([block]).str.contains(rf"\A(?:(?:{cell})[{end}])*\z").item())
