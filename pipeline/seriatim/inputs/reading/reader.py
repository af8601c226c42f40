"""Raw cells into typed values, by the conventions settled for their file."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

import polars as pl

from seriatim.inputs.faults import FAULT_SCHEMA
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.dates import parse_date, parse_timestamp
from seriatim.inputs.reading.format import DateOrder, DecimalMark
from seriatim.inputs.reading.numbers import parse_number, plain_number
from seriatim.inputs.reading.part import ROW


class Kind(StrEnum):
    TEXT = "text"
    NUMBER = "number"
    DATE = "date"
    TIMESTAMP = "timestamp"
    FLAG = "flag"


_DTYPES: dict[Kind, pl.DataType] = {
    Kind.TEXT: pl.String(),
    Kind.NUMBER: pl.Float64(),
    Kind.DATE: pl.Date(),
    Kind.TIMESTAMP: pl.Datetime("us"),
    Kind.FLAG: pl.Boolean(),
}
_PROBLEMS = {
    Kind.TEXT: "is a spreadsheet error, has lost digits or is too long; export the column as text",
    Kind.NUMBER: "is not a number; write one such as 1234{0}5 or 5%",
    Kind.DATE: "is not a date; write one such as 2015-03-31",
    Kind.TIMESTAMP: "is not a date and time; write one such as 2015-03-31 16:30",
    Kind.FLAG: "is not a flag; write true or false",
}
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0", "0.0"], False
)
# What a spreadsheet leaves in place of text: an error, or a long id cut down to 1.23457E+11.
_SPOILT = r"^(?:#(?:N/A|[A-Z/0]{3,}!|NAME\?|GETTING_DATA|##+)|[0-9][.,][0-9]+[Ee]\+[0-9]{2})$"
_SPREADSHEET_MARKS = "#+="  # spoilt text holds one of these, and so does ="007"
_TOTAL = r"(?i)^(?:grand |sub[- ]?)?totals?:?$"
_FURTHEST_DAY = 95_000_000  # from 1970; Polars can name no year much further
_PADDING = " \t\r\n\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class Reader:
    file: str
    kinds: dict[str, Kind] = field(hash=False)
    decimal: DecimalMark = "."
    date_order: DateOrder | None = None
    """None when no date in the file depends on it."""
    two_digit_years_from: int | None = None
    dates_from_1904: bool = False

    def typed(self, raw: pl.DataFrame) -> pl.DataFrame:
        """`_row` and every column of `kinds`, null where it is blank, unreadable or absent."""
        blank = _blanks(len(raw))
        columns = [
            self._values(raw.get_column(name, default=blank), Kind(kind)).cast(_DTYPES[kind]).alias(name)
            for name, kind in self.kinds.items()
        ]
        return pl.DataFrame([raw[ROW], *columns])

    def unreadable(
        self, raw: pl.DataFrame, typed: pl.DataFrame, id_column: str | None = None
    ) -> pl.DataFrame:
        """A fault for each cell that holds something, but nothing that we could read, and for totals."""
        faults = [FAULT_SCHEMA.to_frame()]
        for name, kind in self.kinds.items():
            if name not in raw.columns or typed[name].null_count() == raw[name].null_count():
                continue
            cells = raw.select(
                file=pl.lit(self.file),
                row=ROW,
                id=typed[id_column].cast(pl.String)
                if id_column in typed.columns
                else pl.lit(None, pl.String),
                column=pl.lit(name),
                value=as_text(name, raw.schema[name]).str.head(1000),
                problem=pl.lit(_PROBLEMS[kind].format(self.decimal)),
            )
            faults.append(cells.filter(typed[name].is_null(), pl.col("value").is_not_null()))
        if id_column and typed.schema.get(id_column) == pl.String and _may_hold_totals(typed[id_column]):
            totals = typed.filter(pl.col(id_column).str.contains(_TOTAL)).select(
                file=pl.lit(self.file),
                row=ROW,
                id=pl.lit(None, pl.String),
                column=pl.lit(id_column),
                value=id_column,
                problem=pl.lit("is a row of totals; remove it"),
            )
            faults.append(totals)
        return pl.concat(faults)

    def _values(self, cells: pl.Series, kind: Kind) -> pl.Series:
        dtype = cells.dtype
        if dtype.is_nested() or dtype == pl.Null:
            return _blanks(len(cells))
        cell = pl.col(cells.name)
        match kind:
            case Kind.TEXT if is_text(dtype):
                return _words(cells.cast(pl.String))
            case Kind.TEXT if dtype.is_float():
                exact_below = 2**24 if dtype == pl.Float32 else 10**15
                return _each(
                    cells,
                    pl.when(cell.is_finite() & (cell.abs() < exact_below)).then(as_text(cells.name, dtype)),
                )
            case Kind.TEXT:
                return _trimmed(cells)
            case Kind.NUMBER:
                return _finite(self._written_numbers(cells) if is_text(dtype) else _numbers(cells))
            case Kind.FLAG if dtype == pl.Boolean:
                return cells
            case Kind.FLAG:
                flags = _trimmed(cells).str.to_lowercase()
                return flags.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
            case Kind.DATE | Kind.TIMESTAMP if dtype == pl.Date:
                days = cells.cast(pl.Int32)
                is_wild = (days < -_FURTHEST_DAY).any() or (days > _FURTHEST_DAY).any()
                return _each(cells, _on_calendar(cell)) if is_wild else cells
            case Kind.DATE if isinstance(dtype, pl.Datetime):
                # 23:00 UTC is most likely midnight somewhere else, on another day.
                whole_day = pl.lit(dtype.time_zone is None) | (cell.dt.time() == pl.time(0))
                return _each(cells, pl.when(whole_day).then(_on_calendar(cell).dt.date()))
            case Kind.TIMESTAMP if isinstance(dtype, pl.Datetime):
                return cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            case Kind.DATE | Kind.TIMESTAMP:
                parse = parse_date if kind == Kind.DATE else parse_timestamp
                # Days repeat, so each is parsed once.
                written = _trimmed(cells)
                distinct = written.unique()
                days = _each(
                    distinct, parse(cell, self.date_order, self.two_digit_years_from, self.dates_from_1904)
                )
                return written.replace_strict(distinct, days, return_dtype=days.dtype)

    def _written_numbers(self, cells: pl.Series) -> pl.Series:
        cells = cells.cast(pl.String)
        plain = _each(cells, plain_number(pl.col(cells.name), self.decimal))
        if plain.null_count() == cells.null_count():
            return plain
        return _each(_trimmed(cells), parse_number(pl.col(cells.name), self.decimal))


def is_text(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary)


def as_text(name: str, dtype: pl.DataType) -> pl.Expr:
    """A cell as trimmed text, or null if it is blank. The number 7.0 gives 7."""
    cell = pl.col(name)
    if dtype.is_nested() or dtype == pl.Duration:
        return pl.when(cell.is_not_null()).then(pl.lit(str(dtype))).alias(name)
    if dtype.is_float() or dtype.is_decimal():
        return cell.cast(pl.String).str.replace(r"\.0+$", "")
    if dtype in (pl.Date, pl.Datetime):
        return pl.coalesce(_on_calendar(cell).cast(pl.String), cell.to_physical().cast(pl.String))
    text = cell.cast(pl.String).str.strip_chars(_PADDING)
    return pl.when(text != "").then(text)


def _on_calendar(moment: pl.Expr) -> pl.Expr:
    """Databases write an infinite date as a day number that no calendar reaches."""
    return pl.when(moment.cast(pl.Date).to_physical().is_between(-_FURTHEST_DAY, _FURTHEST_DAY)).then(moment)


def _blanks(rows: int) -> pl.Series:
    return pl.Series([None]).new_from_index(0, rows)


def _each(cells: pl.Series, value: pl.Expr) -> pl.Series:
    return cells.to_frame().lazy().select(value.alias(cells.name)).collect(engine="in-memory").to_series()


def _trimmed(cells: pl.Series) -> pl.Series:
    return _each(cells, as_text(cells.name, cells.dtype))


def _run_together(cells: pl.Series) -> str:
    """One search of this is far quicker than one of each cell, and mostly shows that no cell needs one."""
    return cells.str.join("").item() or ""


def _words(cells: pl.Series) -> pl.Series:
    characters, lengths = _run_together(cells), cells.str.len_bytes()
    if lengths.min() == 0 or any(blank in characters for blank in _PADDING):
        cells = _trimmed(cells)
    if (lengths > limits.CELL_CHARACTERS).any() or any(mark in characters for mark in _SPREADSHEET_MARKS):
        text = pl.col(cells.name)
        sound = ~text.str.contains(_SPOILT) & (text.str.len_chars() <= limits.CELL_CHARACTERS)
        guarded = pl.when(text.str.starts_with('="')).then(text)  # ="007" guards an id from Excel
        cells = _each(cells, pl.when(sound).then(pl.coalesce(guarded.str.extract(r'^="([^"]+)"$'), text)))
    return cells


def _may_hold_totals(ids: pl.Series) -> bool:
    characters = _run_together(ids)
    return all(letter in characters or letter.upper() in characters for letter in "total")


def _numbers(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_integer() or cells.dtype == pl.Float64:
        return cells.cast(pl.Float64)
    if cells.dtype.is_numeric():
        # By way of its digits, a Float32 or Decimal 0.051 becomes the double 0.051, not 0.05099999905.
        return cells.cast(pl.String).cast(pl.Float64)
    return _blanks(len(cells)).cast(pl.Float64)


def _finite(numbers: pl.Series) -> pl.Series:
    """The sum is finite only if each number is."""
    return numbers if math.isfinite(numbers.sum()) else numbers.set(~numbers.is_finite(), None)
