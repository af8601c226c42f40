"""CSV and its kin, read a block at a time with every cell as text."""

import csv
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO

import polars as pl

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.files import File, encoding_of
from seriatim.io.format import CELL_CHARACTERS, LINE_CHARACTERS
from seriatim.io.headers import Request, Rows, check_header, find_header
from seriatim.io.parts import ROW

BLOCK_CHARACTERS = 1 << 22

_SAMPLE_BYTES = 1 << 18

_SEPARATORS = "\t;|,"  # the comma loses a tie, as it may be a decimal mark


class DelimitedText:
    dates_from_1904 = False

    def __init__(self, file: File, request: Request) -> None:
        self.file, self.request = file, request
        with self._bytes() as stream:
            sample = stream.read(_SAMPLE_BYTES)
            encoding = request.format.encoding or encoding_of(sample)
        with self._bytes() as stream:
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            lines = list(islice(self._lines(text), request.rows_to_search))
        if any("\0" in line for line in lines):
            raise InputError(f"{file.name}: is not text, Parquet or a workbook; export it as one of those")

        splits = {mark: _first_rows(lines, mark) for mark in request.format.separator or _SEPARATORS}
        self.separator = max(splits, key=lambda mark: _fit(splits[mark], mark, request))
        rows = splits[self.separator]
        self.header = find_header(rows, request)
        check_header(file.name, rows, self.header, request)

        # A column with neither header nor values is only a margin.
        body = [cells for row, cells in rows.items() if row > self.header.row]
        used = {position for cells in body for position, cell in enumerate(cells) if cell.strip()}
        names = request.names(file.name, self.header.cells)
        self.names = {i: name for i, name in enumerate(names) if self.header.cells[i] or i in used}
        self.source_columns = list(self.names.values())
        self.columns = [name for name in self.source_columns if request.wants(name)]
        self.width = max(len(names), len(body[0]) if body else 0)

    def batches(self) -> Iterator[pl.DataFrame]:
        encoding = self.request.format.encoding or self._encoding()
        with self._bytes() as stream:
            text = io.TextIOWrapper(stream, encoding)
            lines = self._lines(text)
            done = self._skip_header(lines)
            while block := text.read(BLOCK_CHARACTERS):
                block = (block + next(lines, "")).removesuffix("\n") + "\n"
                block = block if done else block.removeprefix("\ufeff")
                count = block.count("\n")
                batch = self._parse_plain(block, done, count)
                if batch is None:
                    batch, count = self._parse_with_care(chain(io.StringIO(block), lines), done, count)
                done += count
                yield batch

    def _parse_plain(self, block: str, done: int, count: int) -> pl.DataFrame | None:
        """The quick way, for a block in which each line is one whole row."""
        import pyarrow as pa
        import pyarrow.csv

        if block.count('"') % 2 or f'{self.separator} "' in block or "\x1a" in block:
            return None
        names = [str(position) for position in range(self.width)]
        margins = [name for name in names if int(name) not in self.names]
        wanted = {str(i): name for i, name in self.names.items() if self.request.wants(name)}
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block.encode()),
                pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 26, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=[*wanted, *margins]
                ),
            )
        except pa.ArrowInvalid:
            return None
        cells = pl.DataFrame(table)
        if cells.height != count or any((cells[name].str.strip_chars() != "").any() for name in margins):
            return None
        batch = cells.select(
            pl.int_range(done + 1, done + count + 1).alias(ROW), *(pl.col(i).alias(wanted[i]) for i in wanted)
        )
        # A row is empty only if the columns that we leave behind are empty too.
        if cells.select(pl.all_horizontal(pl.all().str.strip_chars() == "").any()).item():
            filler = f' \t\xa0"{self.separator}'
            batch = batch.filter(pl.Series(block.split("\n")[:-1]).str.strip_chars(filler) != "")
        return batch

    def _parse_with_care(self, lines: Iterator[str], done: int, count: int) -> tuple[pl.DataFrame, int]:
        """Row by row: this takes cells of several lines, and names the line at fault."""
        records = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        wanted = [position for position, name in self.names.items() if self.request.wants(name)]
        rows = []
        while records.line_num < count:
            row = done + records.line_num + 1
            try:
                cells = next(records)
            except csv.Error as error:
                raise InputError(
                    f"{self.file.name}, row {row}: a quotation mark is stray or unclosed, or a cell is "
                    f"over the limit of {CELL_CHARACTERS:,} characters ({error}); mend the row"
                ) from None
            if "".join(cells).replace("\x1a", "").strip():  # old Windows programs end a file with Ctrl-Z
                self._check_row(row, cells, spans_lines=done + records.line_num > row)
                rows.append([row, *(cells[position] for position in wanted)])
        schema = {ROW: pl.Int64} | dict.fromkeys(self.columns, pl.String)
        return pl.DataFrame(rows, schema, orient="row"), records.line_num

    def _check_row(self, row: int, cells: list[str], spans_lines: bool) -> None:
        width = len(self.header.cells)
        if len(cells) < width or any(cell.strip() for i, cell in enumerate(cells) if i not in self.names):
            start = self.separator.join(cells)[:60]
            cause = (
                "if it is a note or a total, remove it; otherwise, supply the cells that are missing"
                if len(cells) < width
                else f"quote any value that holds {self.separator!r}, and give every column a header"
            )
            raise InputError(
                f"{self.file.name}, row {row}: has {len(cells)} cell{'s' * (len(cells) > 1)} "
                f"for {len(self.names)} columns ({start!r}); {cause}"
            )
        lines = self.separator.join(cells).split("\n") if spans_lines else []
        if lines and all(line.count(self.separator) == len(cells) - 1 for line in lines):
            raise InputError(
                f"{self.file.name}, row {row}: a stray quotation mark joins {len(lines)} rows into one; "
                "remove it"
            )

    def _skip_header(self, lines: Iterator[str]) -> int:
        if not self.header.row:
            return 0
        titles = sum(1 for _ in islice(lines, self.header.row - 1))
        records = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        next(records)
        return titles + records.line_num

    def _encoding(self) -> str:
        """The first accent may come a million rows in, so judge by the block that holds it."""
        with self._bytes() as stream:
            blocks = iter(lambda: stream.read(_SAMPLE_BYTES), b"")
            telling = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
            return encoding_of(telling + stream.read(1024))

    def _lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(LINE_CHARACTERS):
            if len(line) == LINE_CHARACTERS:
                raise InputError(
                    f"{self.file.name}: a line is over the limit of {LINE_CHARACTERS:,} characters"
                )
            yield line.removeprefix("\ufeff")

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with storage.open_binary(self.file.location) as stream:
            zipped = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if zipped else stream  # type: ignore[misc]


def _first_rows(lines: list[str], separator: str) -> Rows:
    records = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, row = {}, 1
    with suppress(csv.Error):  # reading the rows in earnest will name the line
        for cells in records:
            if "".join(cells).strip():
                rows[row] = cells
            row = records.line_num + 1
    return rows


def _fit(rows: Rows, separator: str, request: Request) -> tuple[int, bool, bool, bool]:
    """The right separator reveals the expected names, or failing that splits the rows evenly."""
    header = find_header(rows, request)
    widths = [len(cells) for row, cells in rows.items() if row >= header.row]
    several = len(header.cells) > 1
    even = len(set(widths)) == 1
    return header.matches, several and even, several, not several and even and separator == ","
