"""A sheet of a workbook, with its numbers to the last bit and its error cells kept as errors."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import polars as pl

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.failures import damaged
from seriatim.inputs.reading.header import Request, Rows, check_header, find_header
from seriatim.inputs.reading.locating import File
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.reading.workbook_archive import UNCALCULATED, counts_from_1904, prepared

if TYPE_CHECKING:
    from fastexcel import ExcelSheet

_ERRORS = {
    "Div0": "#DIV/0!",
    "NA": "#N/A",
    "Name": "#NAME?",
    "Null": "#NULL!",
    "Num": "#NUM!",
    "Ref": "#REF!",
}


class Workbook:
    separator = None

    def __init__(self, file: File, request: Request) -> None:
        import fastexcel

        self.file, self.request = file, request
        with storage.open_binary(file.location) as stream:
            content = stream.read(limits.WORKBOOK_BYTES + 1)
        content = prepared(file.name, content)
        self.dates_from_1904 = counts_from_1904(content)
        try:
            self.book = fastexcel.read_excel(content)
            self.sheet, self.text, rows = self._choose_sheet()
        except fastexcel.FastExcelError as error:
            raise damaged(file.name, f"or has a password: {error}") from None
        self.header = find_header(rows, request)
        check_header(file.name, rows, self.header, request)

        headers = self.header.cells + [""] * (self.text.width - len(self.header.cells))
        body = self.text[self.header.row :]
        self._refuse_uncalculated(pl.Series(headers))
        names = {
            position: name
            for position, name in enumerate(request.names(file.name, headers))
            if headers[position] or _is_filled(body.to_series(position)).any()
        }
        self.names = {position: name for position, name in names.items() if request.wants(name)}
        self.source_columns, self.columns = list(names.values()), list(self.names.values())

    def batches(self) -> Iterator[pl.DataFrame]:
        # As text, the library rounds a number to nine places; as a flag, it tells numbers from text.
        start = self.header.row
        text = self.text[start:]
        for position in self.names:
            self._refuse_uncalculated(text.to_series(position))
        numbers = self._load(self.sheet, "float").to_polars()[start:]
        flags = self._load(self.sheet, "boolean").to_polars()[start:]
        rows = pl.int_range(start + 1, self.text.height + 1, eager=True).alias(ROW)
        columns = [
            _column(text.to_series(i), numbers.to_series(i), flags.to_series(i)).alias(name)
            for i, name in self.names.items()
        ]
        filled = pl.DataFrame(map(_is_filled, text)).select(pl.any_horizontal(pl.all())).to_series()
        yield pl.DataFrame([rows, *columns]).filter(filled)

    def _refuse_uncalculated(self, cells: pl.Series) -> None:
        if len(formulas := cells.filter(cells.str.starts_with(UNCALCULATED))):
            raise InputError(
                f"{self.file.name}: the formula in {formulas[0].removeprefix(UNCALCULATED)} has never been "
                "calculated; open the workbook in Excel and save it"
            )

    def _choose_sheet(self) -> tuple[str, pl.DataFrame, Rows]:
        """The sheet that the settings name, or else the only one that looks like the table."""
        names, wanted = self.book.sheet_names, self.request.format.sheet
        if wanted is not None:
            names = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
            if not names:
                sheets = ", ".join(self.book.sheet_names)
                raise InputError(f'{self.file.name}: has no sheet "{wanted}"; its sheets are {sheets}')
        texts = {name: _text(self._load(name, "string")) for name in names}
        rows = {name: _first_rows(text, self.request.rows_to_search) for name, text in texts.items()}
        matches = {name: find_header(rows[name], self.request).matches for name in names if rows[name]}
        if not matches:
            raise InputError(f"{self.file.name}: is empty")
        best = max(matches.values())
        rivals = [name for name in matches if matches[name] == best or 2 * matches[name] > best]
        if len(rivals) > 1:
            raise InputError(
                f"{self.file.name}: the table could be on any of the sheets {', '.join(rivals)}; "
                f'set sheet = "{rivals[0]}" under [format."{self.file.name}"], or save each as its own file'
            )
        return rivals[0], texts[rivals[0]], rows[rivals[0]]

    def _load(self, sheet: str, dtype: Literal["string", "float", "boolean"]) -> "ExcelSheet":
        return self.book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype)


def _text(sheet: "ExcelSheet") -> pl.DataFrame:
    """Every cell as text. The library leaves an error such as #REF! blank, so we put it back."""
    if not sheet.width:
        return pl.DataFrame()
    batch, failures = sheet.to_arrow_with_errors()
    columns = pl.DataFrame(batch).get_columns()
    errors: dict[int, dict[int, str]] = {}
    for failure in failures.errors if failures else ():
        row, column = failure.offset_position
        kind = re.search(r"Error\((\w+)\)", failure.detail)
        errors.setdefault(column, {})[row] = _ERRORS.get(kind[1] if kind else "", "#VALUE!")
    for column, cells in errors.items():
        columns[column] = columns[column].scatter(list(cells), list(cells.values()))
    return pl.DataFrame(columns)


def _first_rows(text: pl.DataFrame, count: int) -> Rows:
    rows = enumerate(text.head(count).fill_null("").iter_rows(), 1)
    return {row: list(cells) for row, cells in rows if "".join(cells).strip()}


def _is_filled(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().fill_null("") != ""


def _column(text: pl.Series, number: pl.Series, flag: pl.Series) -> pl.Series:
    """Numbers if every cell is one, and otherwise text."""
    is_number = flag.is_not_null() & text.cast(pl.Float64, strict=False).is_not_null()
    if (is_number == _is_filled(text)).all():
        return number
    # A fourth decimal place keeps the number 1.234 from being taken for a thousand and more.
    exact = number.cast(pl.String).str.replace(r"\.0$", "").str.replace(r"^(-?[1-9]\d{0,2}\.\d{3})$", "${1}0")
    return exact.zip_with(is_number, text)
