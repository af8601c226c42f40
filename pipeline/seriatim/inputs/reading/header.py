"""Find the header of a text file or sheet, under any title rows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import multimode

from seriatim.errors import InputError
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.format import FileFormat
from seriatim.inputs.reading.names import letters, name_columns

Rows = dict[int, list[str]]
"""The first rows that are not empty, by row number."""


@dataclass(frozen=True)
class Request:
    """What the caller knows of a table, and wants from it."""

    expect: Collection[str]
    format: FileFormat
    header: bool
    keep: Collection[str] | None
    keep_like: str | None = None

    @property
    def rows_to_search(self) -> int:
        return (self.format.header_row or limits.TITLE_ROWS) + 50

    def wants(self, name: str) -> bool:
        return (
            self.keep is None or name in self.keep or bool(self.keep_like and re.search(self.keep_like, name))
        )

    def names(self, file: str, headers: Sequence[str]) -> list[str]:
        if len(headers) > limits.COLUMNS:
            raise InputError(f"{file}: has {len(headers):,} columns; the limit is {limits.COLUMNS:,}")
        return name_columns(file, headers, [*(self.keep or ()), *self.expect], self.wants)


@dataclass(frozen=True)
class Header:
    row: int
    """0 for a table without a header."""
    cells: list[str]
    matches: int
    """How many of the expected names it holds."""


def find_header(rows: Rows, request: Request) -> Header:
    """The row with the most expected names, or else the first that is as wide as the table."""
    if not rows:
        return Header(0, [], 0)
    if not request.header:
        return Header(0, [""] * max(map(_width, rows.values())), 0)
    expected = set(map(letters, request.expect))

    def header_at(row: int) -> Header:
        cells = [cell.strip() for cell in rows.get(row, [])]
        return Header(row, cells[: _width(cells)], len(expected.intersection(map(letters, cells))))

    if request.format.header_row:
        return header_at(request.format.header_row)
    usual_width = max(multimode(map(_width, rows.values())))
    candidates = [header_at(row) for row in rows]
    # A title such as "Plan, T20" holds an expected name too, but is narrower than the table.
    plausible = [header for header in candidates if header.matches > 1 or len(header.cells) >= usual_width]
    return max(plausible, key=lambda header: header.matches)


def check_header(file: str, rows: Rows, header: Header, request: Request) -> None:
    """Refuse to pass over anything but titles."""
    if not rows:
        raise InputError(f"{file}: is empty")
    if not header.cells:
        raise InputError(f"{file}: row {header.row} is empty, so it is not the header; correct header_row")
    if request.format.header_row:
        return
    # A sort can leave the header among the data, and the rows above it would then pass for titles.
    shapes = [_shape(cells) for row, cells in rows.items() if row > header.row]
    for row, cells in rows.items():
        filled = [cell for cell in cells if cell.strip()]
        like_data = _shape(cells) in shapes or (not shapes and len(filled) == len(header.cells))
        if row < header.row and like_data and len(filled) > 1 and "9" in _shape(cells):
            raise InputError(
                f"{file}: row {row} looks like data, but lies above the header in row {header.row}; move the "
                f"header to the top, or set header_row = {header.row} under [format] to skip all above it"
            )


def _width(cells: Sequence[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _shape(cells: Sequence[str]) -> str:
    """Which cells are blank, which hold digits, and which only words."""
    return "".join("9" if re.search(r"\d", cell) else "a" if cell.strip() else " " for cell in cells).rstrip()
