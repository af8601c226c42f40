"""Decide from the whole of a file what 1,234 and 01/02/2015 mean in it, or else ask."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import polars as pl

from seriatim.errors import InputError
from seriatim.io.faults import FAULT_SCHEMA
from seriatim.io.files import reading
from seriatim.io.format import CELL_CHARACTERS, DETECT, DateOrder, DecimalMark, FileFormat
from seriatim.io.parsers import (
    IN_FIGURES,
    SHORT_YEAR,
    number_pattern,
    parse_date,
    parse_number,
    parse_timestamp,
    plain_number,
    strip_currency,
    without_clock,
    year_first,
)
from seriatim.io.parts import ROW, Part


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
    if (lengths > CELL_CHARACTERS).any() or any(mark in characters for mark in _SPREADSHEET_MARKS):
        text = pl.col(cells.name)
        sound = ~text.str.contains(_SPOILT) & (text.str.len_chars() <= CELL_CHARACTERS)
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


_BATCH_ROWS = 500_000


class _Cell(NamedTuple):
    row: int
    column: str
    text: str

    def __str__(self) -> str:
        return f'"{self.text}" (row {self.row}, column {self.column})'


Evidence = dict[str, _Cell]
"""The first cell that shows each convention, or each doubt."""


def infer_format(
    parts: Iterable[Part], kinds: Mapping[str, Kind], format: FileFormat = DETECT
) -> list[Reader]:
    """A reader for each part. Files are judged one by one, as they may come from different systems."""
    readers, problems = [], []
    for part in parts:
        settings = format.for_file(part.origin or part.name)
        with reading(part.name):
            clues = _gather(part, kinds, settings)
        doubts: list[str] = []
        decimal = settings.decimal or _decimal(clues, part.separator, doubts)
        order = settings.date_order or _date_order(clues, doubts)
        if "short year" in clues and settings.two_digit_years_from is None:
            doubts.append(
                f"{clues['short year']} does not give its century; write years in four figures, "
                "or set two_digit_years_from = 1950 under [format] to mean 1950 to 2049"
            )
        problems += [f"{part.name}: {doubt}" for doubt in doubts]
        readers.append(
            Reader(
                part.name, dict(kinds), decimal, order, settings.two_digit_years_from, part.dates_from_1904
            )
        )
    if problems:
        raise InputError(*problems[:50])
    return readers


def _decimal(clues: Evidence, separator: str | None, doubts: list[str]) -> DecimalMark:
    hint = 'set decimal = "." or decimal = "," under [format]'
    point, comma = clues.get("point"), clues.get("comma")
    # One mistyped 1,5 must not turn every 1.025 of a comma-separated file into a thousand and more.
    if separator == "," and comma:
        point = point or clues.get("1.234")
    if separator == ";" and point:
        comma = comma or clues.get("1,234")
    if point and comma:
        doubts.append(
            f"{point} seems to have a decimal point, but {comma} a decimal comma; "
            f"use one mark, or {hint} to list the cells that differ"
        )
    if point or comma:
        return "." if point else ","
    # Those who write decimal commas do not separate cells with commas.
    doubt = clues.get("1,234") or clues.get("12,345") or clues.get("1.234")
    if separator == ",":
        doubt = None if "12,345" in clues else clues.get("1,234")
    if doubt:
        doubts.append(f"the mark in {doubt} could set off decimals or thousands; {hint}")
    return "."


def _date_order(clues: Evidence, doubts: list[str]) -> DateOrder | None:
    hint = 'set date_order = "day-first" or date_order = "month-first" under [format]'
    if "day-first" in clues and "month-first" in clues:
        doubts.append(
            f"{clues['day-first']} is day-first, but {clues['month-first']} is month-first; "
            f"use one order, or {hint} to list the cells that cannot be in it"
        )
    if "day-first" in clues or "month-first" in clues:
        return "day-first" if "day-first" in clues else "month-first"
    if "either order" in clues:
        doubts.append(
            f"every date, such as {clues['either order']}, fits both day-first and month-first; {hint}"
        )
    return None


def _gather(part: Part, kinds: Mapping[str, Kind], settings: FileFormat) -> Evidence:
    schema = part.scan().collect_schema()
    texts = [name for name in kinds if name in schema and is_text(schema[name])]
    amounts = [name for name in texts if kinds[name] == Kind.NUMBER and not settings.decimal]
    days = [name for name in texts if kinds[name] in (Kind.DATE, Kind.TIMESTAMP)]
    clues: Evidence = {}
    if not amounts and not days:
        return clues
    step = max(_BATCH_ROWS * 4 // max(len(amounts + days), 4), 1)
    for offset in range(0, part.rows, step):
        batch = part.scan(offset, step).select(ROW, *(as_text(name, schema[name]) for name in amounts + days))
        cells = batch.collect()
        for name in amounts + days:
            column = cells.select(ROW, text=name)
            found = _number_clues(column, "point" in clues) if name in amounts else _date_clues(column)
            for clue, (row, text) in found.items():
                clues.setdefault(clue, _Cell(row, name, text))
    return clues


def _number_clues(cells: pl.DataFrame, point_seen: bool) -> dict[str, tuple[int, str]]:
    text, bare = pl.col("text"), pl.col("bare")
    # Once a point has been seen, only a comma can tell us anything new.
    marked = cells.filter(text.str.contains("," if point_seen else "[.,]")).unique(
        "text", keep="first", maintain_order=True
    )
    point, comma = (
        bare.str.contains(number_pattern(".")),
        bare.str.contains(number_pattern(",")),
    )
    dollars = text.str.contains(r"^[-(]?[$£]") & bare.str.contains(",")
    return _first_of_each(
        marked.with_columns(bare=strip_currency(text)),
        {
            "point": point & (~comma | dollars),
            "comma": comma & ~point,
            "1.234": point & comma & bare.str.contains(r"\."),
            "1,234": point & comma & bare.str.contains(r"^[-+]?[0-9],"),
            "12,345": point & comma & bare.str.contains(r"[0-9]{2},"),
        },
    )


def _date_clues(cells: pl.DataFrame) -> dict[str, tuple[int, str]]:
    text, day = pl.col("text"), pl.col("day")
    unusual = cells.filter(~text.str.contains(r"^[0-9]{4}")).unique("text", keep="first", maintain_order=True)
    first, second = (day.str.extract(IN_FIGURES, group).cast(pl.Int8) for group in (1, 2))
    return _first_of_each(
        unusual.with_columns(day=without_clock(text)),
        {
            "day-first": first.is_between(13, 31) & second.is_between(1, 12),
            "month-first": first.is_between(1, 12) & second.is_between(13, 31),
            "either order": first.is_between(1, 12) & second.is_between(1, 12) & (first != second),
            "short year": year_first(day, None).str.contains(SHORT_YEAR),
        },
    )


def _first_of_each(cells: pl.DataFrame, tests: dict[str, pl.Expr]) -> dict[str, tuple[int, str]]:
    if cells.is_empty():
        return {}
    firsts = cells.lazy().select(**{clue: test.arg_true().first() for clue, test in tests.items()}).collect()
    found = firsts.row(0, named=True)
    return {clue: (cells[ROW][at], cells["text"][at]) for clue, at in found.items() if at is not None}
