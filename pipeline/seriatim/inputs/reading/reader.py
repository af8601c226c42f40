"""Raw cells into typed values, by the conventions settled for their file."""

from dataclasses import dataclass, field
from enum import StrEnum

import polars as pl

from seriatim.inputs.faults import FAULT_SCHEMA
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.dates import parse_date, parse_timestamp
from seriatim.inputs.reading.format import DateOrder, DecimalMark
from seriatim.inputs.reading.numbers import parse_number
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
_SPOILT = r"^(?:#(?:N/A|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?|##+)|[0-9][.,][0-9]+[Ee]\+[0-9]{2})$"
_TOTAL = r"(?i)^(?:grand |sub[- ]?)?totals?:?$"
_PADDING = " \t\r\n\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class Reader:
    file: str
    kinds: dict[str, Kind] = field(hash=False)
    decimal: DecimalMark = "."
    date_order: DateOrder | None = None
    """None when no date in the file depends on it."""
    two_digit_years_from: int | None = None

    def typed(self, raw: pl.LazyFrame) -> pl.LazyFrame:
        """`_row` and every column of `kinds`, null where it is blank, unreadable or absent."""
        schema = raw.collect_schema()
        texts = [name for name in self.kinds if name in schema and is_text(schema[name])]
        return raw.with_columns(as_text(name, schema[name]) for name in texts).select(
            ROW,
            *(
                self._value(name, Kind(kind), pl.String() if name in texts else schema.get(name))
                .cast(_DTYPES[kind])
                .alias(name)
                for name, kind in self.kinds.items()
            ),
        )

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
        if id_column is not None and typed.schema.get(id_column) == pl.String:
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

    def _value(self, name: str, kind: Kind, dtype: pl.DataType | None) -> pl.Expr:
        if dtype is None or dtype.is_nested() or dtype == pl.Null:
            return pl.lit(None)
        cell = pl.col(name)
        text = cell if dtype == pl.String else as_text(name, dtype)
        match kind:
            case Kind.TEXT:
                return _text(cell, text, dtype)
            case Kind.NUMBER:
                number = parse_number(text, self.decimal) if dtype == pl.String else _number(cell, dtype)
                return pl.when(number.is_finite()).then(number)
            case Kind.FLAG if dtype == pl.Boolean:
                return cell
            case Kind.FLAG:
                return text.str.to_lowercase().replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
            case Kind.DATE | Kind.TIMESTAMP if dtype == pl.Date:
                return cell
            case Kind.DATE if isinstance(dtype, pl.Datetime):
                # 23:00 UTC is most likely midnight somewhere else, on another day.
                whole_day = pl.lit(dtype.time_zone is None) | (cell.dt.time() == pl.time(0))
                return pl.when(whole_day).then(cell.dt.date())
            case Kind.TIMESTAMP if isinstance(dtype, pl.Datetime):
                return cell.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            case Kind.DATE:
                return parse_date(text, self.date_order, self.two_digit_years_from)
            case Kind.TIMESTAMP:
                return parse_timestamp(text, self.date_order, self.two_digit_years_from)


def is_text(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary)


def as_text(name: str, dtype: pl.DataType) -> pl.Expr:
    """A cell as trimmed text, or null if it is blank. The number 7.0 gives 7."""
    cell = pl.col(name)
    if dtype.is_nested() or dtype == pl.Duration:
        return pl.when(cell.is_not_null()).then(pl.lit(str(dtype))).alias(name)
    if dtype.is_float() or dtype.is_decimal():
        return cell.cast(pl.String).str.replace(r"\.0+$", "")
    text = cell.cast(pl.String).str.strip_chars(_PADDING)
    return pl.when(text != "").then(text)


def _text(cell: pl.Expr, text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_float():
        exact_below = 2**24 if dtype == pl.Float32 else 10**15
        return pl.when(cell.is_finite() & (cell.abs() < exact_below)).then(text)
    if dtype != pl.String:
        return text
    sound = ~text.str.contains(_SPOILT) & (text.str.len_chars() <= limits.CELL_CHARACTERS)
    guarded = pl.when(text.str.starts_with('="')).then(text)  # ="007" guards an id from Excel
    return pl.when(sound).then(pl.coalesce(guarded.str.extract(r'^="([^"]+)"$'), text))


def _number(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_integer() or dtype == pl.Float64:
        return cell.cast(pl.Float64)
    if dtype.is_numeric():
        # By way of its digits, a Float32 or Decimal 0.051 becomes the double 0.051, not 0.05099999905.
        return cell.cast(pl.String).cast(pl.Float64)
    return pl.lit(None, pl.Float64)
