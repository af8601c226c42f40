"""Read a sheet of a workbook, with its numbers exact and its error cells kept as errors."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal
from xml.etree import ElementTree

import polars as pl

from seriatim.errors import InputError, listed
from seriatim.io import storage
from seriatim.io.files import File, damaged
from seriatim.io.format import SHEET_CELLS, WORKBOOK_BYTES
from seriatim.io.formats.ranges import CellRange, column_number, parse_range
from seriatim.io.headers import ColumnRequest, FirstRows, check_header, find_header
from seriatim.io.parts import ROW

if TYPE_CHECKING:
    from fastexcel import ExcelSheet

UNCALCULATED = "#UNCALCULATED "  # A formula with no result is replaced with this and the cell's address.

# Some programs put a namespace before each tag, as in <x:c>.
_FORMULA_CELL = re.compile(
    rb"<(?P<space>(?:\w+:)?)c(?P<attributes>\s[^>]*)?>\s*<(?P=space)f\b[^>]*?(?:/>|>[^<]*</(?P=space)f>)\s*"
    rb"(?:<(?P=space)v\s*/>|<(?P=space)v>(?P<value>[^<]*)</(?P=space)v>)?\s*</(?P=space)c>"
)

_FROM_1904 = {
    "xl/workbook.xml": rb"""\bdate1904=["'](1|true)""",
    "content.xml": rb'null-date[^>]*"1904-01-01',
}
_ERRORS = {"Div0": "DIV/0!", "NA": "N/A", "Name": "NAME?", "Null": "NULL!", "Num": "NUM!", "Ref": "REF!"}


class Workbook:
    """A workbook whose sheet and header have been found. `batches` reads its rows."""

    separator = None

    def __init__(self, file: File, request: ColumnRequest) -> None:
        import fastexcel

        self.file, self.request = file, request
        with storage.open_binary(file.location) as stream:
            content = _prepare(file.name, stream.read(WORKBOOK_BYTES + 1))
        self.dates_from_1904 = _counts_from_1904(content)
        try:
            self.book = fastexcel.read_excel(content)
            self.range = self._find_range(request.format.range, content) if request.format.range else None
            self.sheet, self.text, rows = self._choose_sheet()
        except fastexcel.FastExcelError as error:
            raise damaged(file.name, f"it may also have a password: {error}") from None
        if place := "!".join(filter(None, [request.format.sheet, request.format.range])):
            self.file = file = replace(file, name=f"{file.name} ({place})")
        self.header = find_header(rows, request)
        check_header(file.name, rows, self.header, request)

        headers = self.header.cells + [""] * (self.text.width - len(self.header.cells))
        self.start = self.header.row or min(rows) - 1
        body = self.text[self.start :]
        self._refuse_uncalculated(pl.Series(headers))
        names = {
            position: name
            for position, name in enumerate(request.names(file.name, headers))
            if headers[position] or _is_filled(body.to_series(position)).any()
        }
        self.names = {position: name for position, name in names.items() if request.wants(name)}
        self.source_columns, self.columns = list(names.values()), list(self.names.values())

    def batches(self) -> Iterator[pl.DataFrame]:
        """Yield the wanted columns of the rows that are not empty, with their row numbers."""
        # fastexcel rounds a number that it reads as text. Only a true number can be read as a flag.
        start = self.start
        text = self.text[start:]
        for position in self.names:
            self._refuse_uncalculated(text.to_series(position))
        numbers = self._cells(self.sheet, "float")[start:]
        flags = self._cells(self.sheet, "boolean")[start:]
        rows = pl.int_range(start + 1, self.text.height + 1, eager=True).alias(ROW)
        columns = [
            _column(text.to_series(i), numbers.to_series(i), flags.to_series(i)).alias(name)
            for i, name in self.names.items()
        ]
        filled = pl.DataFrame(map(_is_filled, text)).select(pl.any_horizontal(pl.all())).to_series()
        yield pl.DataFrame([rows, *columns]).filter(filled)

    def first_rows(self) -> FirstRows:
        rows = next(self.batches()).head(self.request.rows_to_search).cast(pl.String).fill_null("")
        return {int(row): cells for row, *cells in rows.iter_rows()}

    def _refuse_uncalculated(self, cells: pl.Series) -> None:
        if len(formulas := cells.filter(cells.str.starts_with(UNCALCULATED))):
            raise InputError(
                f"{self.file.name}: the formula in {formulas[0].removeprefix(UNCALCULATED)} has never been "
                "calculated; open the workbook in Excel and save it"
            )

    def _find_range(self, written: str, content: bytes) -> CellRange:
        """Return the cells that A1 notation, a defined name or the name of an Excel table stands for."""
        if cells := parse_range(written):
            return cells
        wanted, sheet = written.strip().casefold(), self.request.format.sheet
        defined = [each for each in self.book.defined_names() if not each.name.startswith("_xl")]
        formulas = [each.formula for each in defined if each.name.casefold() == wanted]
        found = [parse_range(formula) for formula in formulas]
        if len(found) > 1 and sheet:  # Each sheet may define the name for itself.
            found = [cells for cells in found if cells and _is_named(cells.sheet or "", sheet)]
        if len(found) == 1 and found[0]:
            return found[0]
        if formulas:
            raise InputError(
                f"{self.file.name}: {written} stands for {listed(formulas, 5)}, which is not one block of "
                'cells; give its sheet, or write the cells as in range = "B4:F60"'
            )
        tables = _tables(content)
        for name, cells in tables.items():
            if _is_named(name, written):
                return cells._replace(sheet=self.book.load_table(name).sheet_name)
        names = listed([*(each.name for each in defined), *tables], 20)
        raise InputError(
            f'{self.file.name} has no range {written}; write its cells, as in "B4:F60", or a name that the '
            f"workbook defines ({names or 'it has none'})"
        )

    def _choose_sheet(self) -> tuple[str, pl.DataFrame, FirstRows]:
        """Return the name, cells and first rows of the sheet that is named or that looks like the table."""
        names, wanted = self.book.sheet_names, self.request.format.sheet
        if self.range and (own := self.range.sheet):
            if wanted and not _is_named(own, wanted):
                problem = f'range {self.request.format.range} is on sheet "{own}", not "{wanted}"'
                raise InputError(f"{self.file.name}: {problem}; remove the sheet, or correct the range")
            wanted = own
        if wanted is not None:
            names = [name for name in names if _is_named(name, wanted)]
            if not names:
                sheets = ", ".join(self.book.sheet_names)
                raise InputError(f'{self.file.name} has no sheet "{wanted}"; its sheets are {sheets}')
        texts = {name: self._cells(name, "string") for name in names}
        first, count = self.range.first_row if self.range else 1, self.request.rows_to_search
        rows = {name: _first_rows(text, first, count) for name, text in texts.items()}
        matches = {name: find_header(rows[name], self.request).matches for name in names if rows[name]}
        if not matches:
            place = self.request.format.range or wanted
            raise InputError(f"{self.file.name} is empty{f' in {place}' if place else ''}")
        best = max(matches.values())
        candidates = [name for name in matches if matches[name] == best or 2 * matches[name] > best]
        if len(candidates) > 1:
            raise InputError(
                f"{self.file.name}: the table could be on any of the sheets {', '.join(candidates)}; "
                f'set sheet = "{candidates[0]}" beside the file in the table\'s settings, '
                f'or under [format."{self.file.name}"]'
            )
        return candidates[0], texts[candidates[0]], rows[candidates[0]]

    def _cells(self, name: str, dtype: Literal["string", "float", "boolean"]) -> pl.DataFrame:
        """Return a sheet's cells from its first row, within any range's columns and last row."""
        sheet = self.book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)
        cells = _text(sheet) if dtype == "string" else sheet.to_polars()
        if not self.range:
            return cells
        wanted = set(self.range.columns)
        columns = [column.index for column in sheet.selected_columns if column.absolute_index in wanted]
        return cells[: self.range.last_row, columns]


def _is_named(sheet: str, name: str) -> bool:
    return sheet.strip().casefold() == name.strip().casefold()


def _tables(content: bytes) -> dict[str, CellRange]:
    """Return the cells of each Excel table, without its row of totals. fastexcel does not give their rows."""
    if not content.startswith(b"PK"):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = filter(re.compile(r"xl/tables/[^/]+\.xml").fullmatch, archive.namelist())
        tables = [ElementTree.fromstring(archive.read(member)).attrib for member in members]
    return {
        table["displayName"]: cells._replace(last_row=cells.last_row - int(table.get("totalsRowCount", 0)))
        for table in tables
        if (cells := parse_range(table["ref"])) and cells.last_row
    }


def _text(sheet: "ExcelSheet") -> pl.DataFrame:
    """Return every cell as text, with the errors such as #REF! that fastexcel leaves blank."""
    if not sheet.width:
        return pl.DataFrame()
    batch, failures = sheet.to_arrow_with_errors()
    columns = pl.DataFrame(batch).get_columns()
    errors: dict[int, dict[int, str]] = {}
    for failure in failures.errors if failures else ():
        row, column = failure.offset_position
        kind = re.search(r"Error\((\w+)\)", failure.detail)
        errors.setdefault(column, {})[row] = "#" + _ERRORS.get(kind[1] if kind else "", "VALUE!")
    for column, cells in errors.items():
        columns[column] = columns[column].scatter(list(cells), list(cells.values()))
    return pl.DataFrame(columns)


def _first_rows(text: pl.DataFrame, first: int, count: int) -> FirstRows:
    rows = enumerate(text.slice(first - 1, count).fill_null("").iter_rows(), first)
    return {row: list(cells) for row, cells in rows if "".join(cells).strip()}


def _is_filled(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().fill_null("") != ""


def _column(text: pl.Series, number: pl.Series, flag: pl.Series) -> pl.Series:
    """Return a column as numbers if every cell is one, and otherwise as text."""
    is_number = flag.is_not_null() & text.cast(pl.Float64, strict=False).is_not_null()
    if (is_number == _is_filled(text)).all():
        return number
    # A fourth decimal place keeps the number 1.234 from being taken for a thousand and more.
    exact = number.cast(pl.String).str.replace(r"\.0$", "").str.replace(r"^(-?[1-9]\d{0,2}\.\d{3})$", "${1}0")
    return exact.zip_with(is_number, text)


def _prepare(name: str, content: bytes) -> bytes:
    """Refuse a workbook that is too large, and return it with error cells and uncalculated ones as text."""
    too_large = f"{name} is over the limit for a workbook, {{}}; save the sheet as CSV"
    if len(content) > WORKBOOK_BYTES:
        raise InputError(too_large.format(f"{WORKBOOK_BYTES // 10**6:,} MB"))
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.namelist()
        if "content.xml" not in members and not any(member.startswith("xl/") for member in members):
            raise InputError(f"{name} is a zip archive and not a workbook; unzip it first")
        if sum(member.file_size for member in archive.infolist()) > WORKBOOK_BYTES:
            raise InputError(too_large.format(f"{WORKBOOK_BYTES // 10**6:,} MB unzipped"))
        # A program that cannot calculate stores 0 for each formula, and asks Excel to calculate on opening.
        zero_is_unknown = _member_matches(archive, "xl/workbook.xml", rb"""\bfullCalcOnLoad=["'](1|true)""")
        changed = {}
        for member in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, members):
            xml = archive.read(member)
            extent = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', xml[:4096])
            if extent and column_number(extent[1].decode()) * int(extent[2]) > SHEET_CELLS:
                corner = (extent[1] + extent[2]).decode()
                raise InputError(too_large.format(f"{SHEET_CELLS:,} cells (it reaches {corner})"))
            marked = xml.replace(b' t="e"', b' t="str"')  # fastexcel fails on newer errors, such as #SPILL!
            if re.search(rb"[<:]f[\s/>]", xml):
                marked = _FORMULA_CELL.sub(partial(_mark_if_uncalculated, zero_is_unknown), marked)
            if marked != xml:
                changed[member] = marked
        if not changed:
            return content
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
            for member in dict.fromkeys(members):
                copy.writestr(member, changed.get(member) or archive.read(member))
        return stream.getvalue()


def _counts_from_1904(content: bytes) -> bool:
    """Return whether a workbook's day numbers start in 1904, as those of early Macs did."""
    if not content.startswith(b"PK"):
        return b"\x22\x00\x02\x00\x01\x00\x0e\x00\x02\x00" in content  # .xls has a Date1904 record.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.bin" in archive.namelist():  # In .xlsb, it is the first flag of BrtWbProp.
            flags = re.search(rb"(?s)\x99\x01[\x0c-\x7f](.)", archive.read("xl/workbook.bin"))
            return bool(flags and flags[1][0] & 1)
        return any(_member_matches(archive, member, pattern) for member, pattern in _FROM_1904.items())


def _member_matches(archive: zipfile.ZipFile, member: str, pattern: bytes) -> bool:
    return member in archive.namelist() and re.search(pattern, archive.read(member)) is not None


def _mark_if_uncalculated(zero_is_unknown: bool, cell: re.Match[bytes]) -> bytes:
    attributes, value, space = cell["attributes"] or b"", cell["value"], cell["space"]
    is_empty_text = b'"str"' in attributes and re.search(rb"[<:]v\s*/?>", cell[0])
    if (value or is_empty_text) and not (zero_is_unknown and value in (b"0", b"0.0")):
        return cell[0]
    address = re.search(rb"""\sr=["'](\w+)["']""", attributes)
    text = UNCALCULATED.encode() + (b"cell " + address[1] if address else b"one of its cells")
    position = address[0] if address else b""
    return b'<%bc%b t="str"><%bv>%b</%bv></%bc>' % (space, position, space, text, space, space)
