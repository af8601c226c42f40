"""Read CSV and other delimited text, a batch at a time and with every cell as text.

CleverCSV detects the separator, chardet detects the encoding, and Python's strict `csv` reader parses the
rows. Faster parsers either swallow the rows after a stray quotation mark or cannot name their lines.
"""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, compress, islice
from statistics import mode
from typing import IO, Any

import polars as pl

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.files import File, encoding_of
from seriatim.io.format import CELL_CHARACTERS, LINE_CHARACTERS
from seriatim.io.formats.prophet import unmarked
from seriatim.io.formats.ranges import parse_range
from seriatim.io.headers import ColumnRequest, FirstRows, check_header, find_header
from seriatim.io.parts import ROW

SEPARATORS = ",;\t|"
BLOCK_CHARACTERS = 1 << 20
BATCH_CELLS = 1 << 19
_ENCODING_SAMPLE_BYTES = 1 << 18
_SEPARATOR_SAMPLE_CHARACTERS = 1 << 15
_CONTENT = r"[^\s\x00\x1a]"  # Old Windows programs end a file with Ctrl-Z, which is 1a.
_SEPARATOR = re.compile(r"[;\t|]|(?<!\d),|,(?!\d)")  # A comma between digits may be part of a number.


class DelimitedText:
    """A text file whose header has been read. `batches` reads its rows."""

    dates_from_1904 = False

    def __init__(self, file: File, request: ColumnRequest) -> None:
        self.file, self.request = file, request
        self._range = parse_range(request.format.range or "")
        if request.format.range and (self._range is None or self._range.sheet):
            problem = f'it has no range {request.format.range}; write its cells, as in "B4:F60"'
            raise InputError(f"{file.name} is text and not a workbook, so {problem}")
        with self._open() as stream:
            encoding = request.format.encoding or encoding_of(stream.read(_ENCODING_SAMPLE_BYTES))
            stream.seek(0)
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            lines = list(islice(self._lines(text), self._first_row - 1 + request.rows_to_search))

        self.separator = request.format.separator or self._detect_separator(lines)
        self._rows = rows = self._parse_sample(lines)
        self._header = find_header(rows, request)
        check_header(file.name, rows, self._header, request)

        # A column with neither a header nor values is only a margin.
        body = [cells for row, cells in rows.items() if row > self._header.row]
        used = {position for cells in body for position, cell in enumerate(cells) if cell.strip()}
        names = request.names(file.name, self._header.cells)
        self._names = {i: name for i, name in enumerate(names) if self._header.cells[i] or i in used}
        self._wanted = {i: name for i, name in self._names.items() if request.wants(name)}
        self.source_columns, self.columns = list(self._names.values()), list(self._wanted.values())

    @property
    def _first_row(self) -> int:
        return self._range.first_row if self._range else 1

    def first_rows(self) -> FirstRows:
        return self._rows

    def batches(self) -> Iterator[pl.DataFrame]:
        """Yield the wanted columns of the rows that are not empty, with the line on which each row starts."""
        encoding = self.request.format.encoding or self._detect_encoding()
        with self._open() as stream:
            lines = self._lines(io.TextIOWrapper(stream, encoding))
            done = self._skip_header(lines)
            # A batch holds each row as one string, joined by NUL, since lists would cost twice the time.
            cells = self._records(lines, strict=True)
            records = map("\0".join, map(self._range.cut, cells) if self._range else cells)
            while rows := self._next_rows(records, done):
                text = pl.Series(rows)
                breaks = text.str.count_matches("\n", literal=True).cast(pl.Int64)
                last_lines = done + (breaks + 1).cum_sum()
                batch = pl.DataFrame({ROW: last_lines - breaks, "text": text, "breaks": breaks})
                yield self._wanted_cells(batch.filter(text.str.contains(_CONTENT)))
                done = last_lines[-1]

    def _detect_separator(self, lines: list[str]) -> str:
        """Return the separator. The header must hold it, which rules out the | of a list in the cells."""
        if _is_aligned(lines):
            return " "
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

    def _parse_sample(self, lines: list[str]) -> FirstRows:
        records, rows, row = self._records(lines), {}, 1
        with suppress(csv.Error):  # `batches` meets the same error, and names its line.
            for cells in records:
                if "".join(cells).strip():
                    rows[row] = cells
                row = records.line_num + 1
        if self.separator == " " and rows:  # One space joins the words of a title or a header.
            width = mode(len(lines[row - 1].split()) for row in reversed(rows))
            spaced = {row: re.split(r"\s{2,}", lines[row - 1].strip()) for row in rows}
            rows |= {row: cells for row, cells in spaced.items() if len(lines[row - 1].split()) != width}
        if self._range:
            rows = {row: self._range.cut(cells) for row, cells in rows.items() if row >= self._first_row}
        return {row: cells for row, cells in rows.items() if "".join(cells).strip()}

    def _skip_header(self, lines: Iterator[str]) -> int:
        """Consume the titles and the header, and return how many lines they take."""
        if not self._header.row:
            return sum(1 for _ in islice(lines, self._first_row - 1))
        titles = sum(1 for _ in islice(lines, self._header.row - 1))
        next(records := self._records(lines))
        return titles + int(records.line_num)

    def _next_rows(self, records: Iterator[str], done: int) -> list[str]:
        """Return the next batch of rows, which follows line `done`."""
        rows: list[str] = []
        try:
            rows.extend(islice(records, BATCH_CELLS // (len(self._header.cells) + 1) + 1))
        except csv.Error as error:
            row = done + sum(text.count("\n") + 1 for text in rows) + 1
            raise InputError(
                f"{self.file.name}, row {row}: a quotation mark is stray or unclosed, or a cell is "
                f"over the limit of {CELL_CHARACTERS:,} characters ({error}); correct the row"
            ) from None
        return rows

    def _wanted_cells(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Split the rows into their columns, or refuse the first that does not fit the header."""
        width = len(self._header.cells)
        rows = rows.hstack(rows["text"].str.splitn("\0", width + 1).struct.unnest())
        cells = [pl.col(f"field_{position}") for position in range(width + 1)]
        margins = (cell.str.contains(_CONTENT) for i, cell in enumerate(cells) if i not in self._names)
        is_suspect = pl.any_horizontal(cells[width - 1].is_null(), pl.col("breaks") > 0, *margins)
        for row, text in rows.filter(is_suspect).select(ROW, "text").iter_rows():
            self._check_row(row, text.split("\0"))
        return rows.select(ROW, *(cells[position].alias(name) for position, name in self._wanted.items()))

    def _check_row(self, row: int, cells: list[str]) -> None:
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
        lines = self.separator.join(cells).split("\n")
        if len(lines) > 1 and all(line.count(self.separator) == len(cells) - 1 for line in lines):
            problem = f"a stray quotation mark joins {len(lines)} rows into one; remove it"
            raise InputError(f"{self.file.name}, row {row}: {problem}")

    def _records(self, lines: Iterable[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def _lines(self, text: IO[str]) -> Iterator[str]:
        lines = chain.from_iterable(map(io.StringIO, unmarked(self._blocks(text), self.file.name)))
        return islice(lines, self._range.last_row) if self._range else lines

    def _blocks(self, text: IO[str]) -> Iterator[str]:
        """Yield whole lines, many at a time, once it is clear that they are text."""
        while block := text.read(BLOCK_CHARACTERS):
            block += text.readline(LINE_CHARACTERS)
            if "\0" in block:
                problem = "is not text, Parquet or a workbook; export it as one of those"
                raise InputError(f"{self.file.name} {problem}")
            if len(block.removesuffix("\n").rpartition("\n")[2]) >= LINE_CHARACTERS:
                problem = f"a line is over the limit of {LINE_CHARACTERS:,} characters"
                raise InputError(f"{self.file.name}: {problem}")
            yield block.replace("\ufeff", "")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with storage.open_binary(self.file.location) as stream:
            is_zipped = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if is_zipped else stream  # type: ignore[misc]


def _is_aligned(lines: list[str]) -> bool:
    """Return whether a table's rows end in numbers with spaces between them, and have no other separator."""
    filled = [line for line in lines if line.strip()]
    fits = list(map(_ends_in_spaced_numbers, filled))
    if not fits or 2 * sum(fits[len(fits) // 2 :]) <= len(fits[len(fits) // 2 :]):
        return False
    # A comma within the numbers sets off decimals or thousands only if the header has none.
    above = filled[max(fits.index(True) - 1, 0)]
    return "," not in above or not any("," in line for line in compress(filled, fits))


def _ends_in_spaced_numbers(line: str) -> bool:
    words = line.rsplit(maxsplit=2)[-2:]
    return len(words) == 2 and all(re.search(r"\d", word) for word in words) and not _SEPARATOR.search(line)
