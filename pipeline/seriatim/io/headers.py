"""Find the header of a text file or sheet, under any title rows."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import multimode

from seriatim.errors import InputError
from seriatim.io.format import COLUMNS, TITLE_ROWS, FileFormat

CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]"
"""What no name may hold, since a terminal would act on it and a chart or workbook cannot store it."""


_UNITS = {"percent", "pct", "bp", "bps", "000", "000s", "thousands", "k", "usd"}

_OTHER_WORDS = ({"date", "rate"}, {"date", "age"}, {"mode", "code"}, {"rate", "state"})

_SHORT_FORMS = {"no": "id", "num": "id", "number": "id", "nbr": "id", "dt": "date", "rt": "rate"}


def column_name(header: object) -> str:
    """`Policy ID`, `PolicyID` and ` policy-id ` all give `policy_id`."""
    # A percent sign changes what the numbers mean, so `Lapse rate (%)` must not pass for `lapse_rate`.
    text = unicodedata.normalize("NFKC", str(header)).replace("%", " percent ")
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def letters(header: object) -> str:
    """A name without its separators, but for those between digits: 1.0 is not 10."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", column_name(header))


def name_columns(
    file: str, headers: Sequence[str], expect: Collection[str], wanted: Callable[[str], bool]
) -> list[str]:
    """Each header's name, spelt as expected where it matches. A blank header gives `column_3` and so on."""
    spellings = {letters(name): name for name in expect}
    seen: dict[str, str] = {}
    names = []
    for position, header in enumerate(headers, 1):
        name = spellings.get(letters(header)) or column_name(header) or f"column_{position}"
        if name in seen and wanted(name):
            raise InputError(
                f'{file}: the headers "{seen[name]}" and "{header}" both mean {name}; rename or remove one'
            )
        seen[name] = header
        names.append(name)
    return names


def near_miss(
    name: str,
    known: Collection[str],
    keep: Collection[str] = (),
    other_names: Mapping[str, str] | None = None,
) -> str | None:
    """Return the known input that an unread column plausibly holds, if there is one.

    The column's name may be a slip or an abbreviation of the input's, or one of its `other_names`: a
    regular expression for each input, which is searched for in the name as `column_name` writes it.
    """
    if letters(name) in {letters(other) for other in [*known, *keep]}:
        return None
    name = column_name(name)
    for test in (_is_slip, _is_rewording):
        for candidate in sorted(known):
            if test(name, column_name(candidate)):
                return candidate
    for candidate, pattern in (other_names or {}).items():
        if candidate in known and re.search(pattern, name):
            return candidate
    return None


def _is_slip(name: str, known: str) -> bool:
    """A letter wrong, missing, extra or swapped; or two, in a long name."""
    typed, meant = letters(name), letters(known)
    if re.findall(r"\d+[my]?", typed) != re.findall(r"\d+[my]?", meant):
        return False  # fund2 and ust_1m are columns in their own right
    words = zip(name.split("_"), known.split("_"), strict=False)
    if any(pair in _OTHER_WORDS for pair in map(set, words)):
        return False  # lapse_date is one letter from lapse_rate, and no slip
    if len(meant) <= 4:
        # Short names have innocent neighbours (gmwb and gmdb), so only a swap or a plural counts.
        return typed == meant + "s" or (len(meant) > 2 and sorted(typed) == sorted(meant))
    allowed = 2 if len(meant) >= 12 else 1
    return abs(len(typed) - len(meant)) <= allowed and _edits(typed, meant) <= allowed


def _is_rewording(name: str, known: str) -> bool:
    """The same words, abbreviated, in another order or followed by a unit."""
    typed, meant = name.split("_"), known.split("_")
    if typed[-1] in _UNITS and typed[:-1] in (meant, meant[:-1] if meant[-1] == "rate" else None):
        return True
    if len(typed) != len(meant) or len(meant) < 2:
        return False
    return sorted(typed) == sorted(meant) or all(map(_abbreviates, typed, meant))


def _abbreviates(short: str, word: str) -> bool:
    if short == word or _SHORT_FORMS.get(short) == word:
        return True
    if len(short) < 2 or not (short + word).isalpha():
        return False
    return re.match(".*".join(short), word) is not None


def _edits(a: str, b: str) -> int:
    """The edit distance, with a swap of neighbours as one edit."""
    swaps_a, swaps_b = list(pairwise(" " + a)), list(pairwise(" " + b))
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (x != y))
            if i > 1 and j > 1 and swaps_a[i - 1] == swaps_b[j - 1][::-1]:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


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
        return (self.format.header_row or TITLE_ROWS) + 50

    def wants(self, name: str) -> bool:
        return (
            self.keep is None or name in self.keep or bool(self.keep_like and re.search(self.keep_like, name))
        )

    def names(self, file: str, headers: Sequence[str]) -> list[str]:
        if len(headers) > COLUMNS:
            raise InputError(f"{file}: has {len(headers):,} columns; the limit is {COLUMNS:,}")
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
