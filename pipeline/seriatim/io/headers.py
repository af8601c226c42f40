"""Find a table's header under any title rows, spell its names one way, and notice near misses."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import multimode
from typing import NamedTuple

from seriatim.errors import InputError
from seriatim.io.format import COLUMNS, TITLE_ROWS, FileFormat

CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]"
"""No name may hold one of these, since a terminal would act on it and a workbook cannot store it."""

FirstRows = dict[int, list[str]]  # The cells of a table's first rows that are not empty, by row number.

_UNITS = {"percent", "pct", "bp", "bps", "000", "000s", "thousands", "k", "usd"}
_DISTINCT_WORDS = ({"date", "rate"}, {"date", "age"}, {"mode", "code"}, {"rate", "state"})
_SHORT_FORMS = {"no": "id", "num": "id", "number": "id", "nbr": "id", "dt": "date", "rt": "rate"}


def column_name(header: object) -> str:
    """Return a header in snake case: `Policy ID`, `PolicyID` and ` policy-id ` all give `policy_id`."""
    # A percent sign changes what the numbers mean, so `Lapse rate (%)` must not pass for `lapse_rate`.
    text = unicodedata.normalize("NFKC", str(header)).replace("%", " percent ")
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


@lru_cache(maxsize=4096, typed=True)
def comparable_name(header: object) -> str:
    """Return the form in which names are compared, which has no separators except between digits."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", column_name(header))


@dataclass(frozen=True)
class ColumnRequest:
    """What a caller knows of a table and wants from it. `open_parts` describes the fields."""

    expect: Collection[str]
    format: FileFormat
    header: bool
    keep: Collection[str] | None = None
    keep_like: str | None = None
    verbatim: bool = False
    sample_rows: int = 50  # This many rows past the titles are read to find the header.

    @property
    def rows_to_search(self) -> int:
        return (self.format.header_row or TITLE_ROWS) + self.sample_rows

    def wants(self, name: str) -> bool:
        is_named = self.keep is None or name in self.keep
        return is_named or bool(self.keep_like and re.search(self.keep_like, name))

    def names(self, file: str, headers: Sequence[str]) -> list[str]:
        """Return each header's name, spelt as the caller spells it. A blank third header gives `column_3`."""
        if len(headers) > COLUMNS:
            raise InputError(f"{file} has {len(headers):,} columns; the limit is {COLUMNS:,}")
        spellings = {comparable_name(name): name for name in [*(self.keep or ()), *self.expect]}
        renames = {}
        for name, header in (self.format.columns or {}).items():
            known = spellings.get(comparable_name(name)) or column_name(name)
            renames[comparable_name(header)] = known
        seen: dict[str, str] = {}
        names = []
        for position, header in enumerate(headers, 1):
            own = header.strip() if self.verbatim else column_name(header)
            name = spellings.get(comparable_name(header)) or own or f"column_{position}"
            # A header that has a mapped column's name, but is not the one mapped, holds something else.
            name = renames.get(
                comparable_name(header), f"column_{position}" if name in renames.values() else name
            )
            if name in seen and self.wants(name):
                both = f'"{seen[name]}" and "{header}"'
                remedy = "rename or remove one, or set a range that leaves it out"
                raise InputError(f"{file}: the headers {both} both mean {name}; {remedy}")
            seen[name] = header
            names.append(name)
        return names


class Header(NamedTuple):
    row: int  # It is 0 for a table without a header.
    cells: list[str]
    matches: int  # This many of the expected names are among the cells.


def find_header(rows: FirstRows, request: ColumnRequest) -> Header:
    """Return the row with the most expected names, or else the first that is as wide as the table."""
    if not rows:
        return Header(0, [], 0)
    if not request.header:
        return Header(0, [""] * max(map(_width, rows.values())), 0)
    expected = set(map(comparable_name, [*request.expect, *(request.format.columns or {}).values()]))

    def header_at(row: int) -> Header:
        cells = [cell.strip() for cell in rows.get(row, [])]
        return Header(row, cells[: _width(cells)], len(expected.intersection(map(comparable_name, cells))))

    if request.format.header_row:
        return header_at(request.format.header_row)
    usual_width = max(multimode(map(_width, rows.values())))
    candidates = [header_at(row) for row in rows]
    # A title such as "Plan, T20" holds an expected name too, but is narrower than the table.
    plausible = [header for header in candidates if header.matches > 1 or len(header.cells) >= usual_width]
    return max(plausible, key=lambda header: header.matches)


def check_header(file: str, rows: FirstRows, header: Header, request: ColumnRequest) -> None:
    """Raise InputError if the table is empty, or if anything but titles lies above its header."""
    if not rows:
        raise InputError(f"{file} is empty")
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
    """Return a character for each cell: 9 if it has a digit, a if it has only words, or else a space."""
    return "".join("9" if re.search(r"\d", cell) else "a" if cell.strip() else " " for cell in cells).rstrip()


def near_miss(
    name: str, known: Collection[str], keep: Collection[str] = (), synonyms: Mapping[str, str] | None = None
) -> str | None:
    """Return the known column of which an unread column's name is a typo, abbreviation or synonym, if any.

    `synonyms` holds a regular expression for each known column's other names. A name in `keep` is no miss.
    """
    if comparable_name(name) in map(comparable_name, [*known, *keep]):
        return None
    name = column_name(name)
    for test in (_is_typo, _is_rewording):
        for candidate in sorted(known):
            if test(name, column_name(candidate)):
                return candidate
    patterns = (synonyms or {}).items()
    return next((meant for meant, pattern in patterns if meant in known and re.search(pattern, name)), None)


def _is_typo(name: str, known: str) -> bool:
    """Return whether one letter is wrong, missing, extra or swapped. A long name may have two such errors."""
    from rapidfuzz.distance import OSA

    typed, meant = comparable_name(name), comparable_name(known)
    if re.findall(r"\d+[my]?", typed) != re.findall(r"\d+[my]?", meant):
        return False  # fund2 and ust_1m are columns in their own right.
    words = zip(name.split("_"), known.split("_"), strict=False)
    if any(pair in _DISTINCT_WORDS for pair in map(set, words)):
        return False  # lapse_date is one letter from lapse_rate, but is no typo.
    if len(meant) <= 4:
        # Short names have innocent neighbours (gmwb and gmdb), so only a swap or a plural counts.
        return typed == meant + "s" or (len(meant) > 2 and sorted(typed) == sorted(meant))
    return OSA.distance(typed, meant) <= (2 if len(meant) >= 12 else 1)


def _is_rewording(name: str, known: str) -> bool:
    """Return whether a name has the known one's words, abbreviated, reordered or followed by a unit."""
    typed, meant = name.split("_"), known.split("_")
    if typed[-1] in _UNITS and typed[:-1] in (meant, meant[:-1] if meant[-1] == "rate" else None):
        return True
    if len(typed) != len(meant) or len(meant) < 2:
        return False
    return sorted(typed) == sorted(meant) or all(map(_abbreviates, typed, meant))


def _abbreviates(short: str, word: str) -> bool:
    if short == word or _SHORT_FORMS.get(short) == word:
        return True
    return len(short) > 1 and (short + word).isalpha() and re.match(".*".join(short), word) is not None
