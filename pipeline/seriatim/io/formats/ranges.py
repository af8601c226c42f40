"""Parse a range of cells in a spreadsheet's A1 notation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_AREA = re.compile(
    r"\s*(?:(?:'(?P<quoted>(?:[^']|'')+)'|(?P<sheet>[^'!,]+))!)?"
    r"\$?(?P<left>[A-Za-z]{1,3})\$?(?P<top>[1-9]\d{0,8})?:\$?(?P<right>[A-Za-z]{1,3})\$?(?P<bottom>[1-9]\d{0,8})?"
    r"\s*(?:,(?!\s*$)|$)"
)


class CellRange(NamedTuple):
    columns: Sequence[int]  # These are positions from 0, which is column A.
    first_row: int = 1
    last_row: int | None = None
    sheet: str | None = None

    def cut(self, cells: Sequence[str]) -> list[str]:
        """Return those of a row's cells that lie in the range's columns."""
        return [cells[position] for position in self.columns if position < len(cells)]


def parse_range(text: str) -> CellRange | None:
    """Return the range that is written as B4:F60, B4:F, B:F or Lapse!$B$4:$F$60, or else None.

    Areas on the same rows may be joined, as in B4:B60,J4:J60.
    """
    areas = list(_AREA.finditer(text))
    places = {(area["top"], area["bottom"], area["quoted"] or area["sheet"]) for area in areas}
    if len(places) != 1 or "".join(area[0] for area in areas) != text:
        return None
    [(top, bottom, sheet)] = places
    spans = [range(column_number(area["left"]) - 1, column_number(area["right"])) for area in areas]
    if not all(spans) or (bottom and int(bottom) < int(top or 1)):
        return None
    columns = sorted({position for span in spans for position in span})
    return CellRange(
        columns, int(top or 1), int(bottom) if bottom else None, sheet and sheet.replace("''", "'")
    )


def column_number(letters: str) -> int:
    """Return 1 for column A, and 27 for AA."""
    return sum(int(26**power) * (ord(letter) - 64) for power, letter in enumerate(reversed(letters.upper())))
