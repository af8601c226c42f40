"""Turn a file's raw cells into text, numbers, dates and flags.

`infer_format` decides from the whole of a file what 1,234 and 01/02/2015 mean in it, and returns a `Reader`
that converts any batch of its rows accordingly.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise

import polars as pl

from seriatim.errors import InputError
from seriatim.io import parsers
from seriatim.io.faults import FAULT_SCHEMA, faulty_cells
from seriatim.io.files import reading
from seriatim.io.format import CELL_CHARACTERS, DETECT, DateOrder, DecimalMark, FileFormat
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

_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)

# A spreadsheet can replace text with an error, or cut a long id down to 1.23457E+11.
_DAMAGED_TEXT = r"^(?:#(?:N/A|[A-Z/0]{3,}!|NAME\?|GETTING_DATA|##+)|[0-9][.,][0-9]+[Ee]\+[0-9]{2})$"
_SPREADSHEET_MARKS = "#+="  # Damaged text holds one of these, and so does ="007".
TOTAL_LABEL = r"(?i)^(?:grand |sub[- ]?)?totals?:?$"
_FURTHEST_DAY = 95_000_000  # Polars can name no day much further from 1970.
_BATCH_CELLS = 2_000_000
_PADDING = " \t\r\n\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"

Evidence = dict[str, str]  # The first cell that shows each convention or ambiguity, described for a message.


@dataclass(frozen=True)
class Reader:
    """A reader converts the raw cells of one file, by the conventions that were inferred for it."""

    file: str
    kinds: dict[str, Kind] = field(hash=False)
    decimal: DecimalMark = "."
    date_order: DateOrder | None = None  # This is None if no date in the file depends on it.
    two_digit_years_from: int | None = None
    dates_from_1904: bool = False

    def typed(self, raw: pl.DataFrame) -> pl.DataFrame:
        """Return `_row` and every column of `kinds`. A cell that is blank, unreadable or absent is null."""
        blank = _blanks(len(raw))
        columns = [
            self._convert(raw.get_column(name, default=blank), Kind(kind)).cast(_DTYPES[kind]).alias(name)
            for name, kind in self.kinds.items()
        ]
        return pl.DataFrame([raw[ROW], *columns])

    def unreadable(self, raw: pl.DataFrame, typed: pl.DataFrame, id_column: str = "") -> pl.DataFrame:
        """Return a fault for each cell that is neither blank nor readable, and for each row of totals."""
        faults = [FAULT_SCHEMA.to_frame()]
        for name, kind in self.kinds.items():
            if name not in raw.columns or typed[name].null_count() == raw[name].null_count():
                continue
            ids = typed[id_column] if id_column in typed.columns else None
            cells = raw.select(ROW, as_text(name, raw.schema[name]).str.head(1000), _id=ids)
            cells = cells.filter(typed[name].is_null(), pl.col(name).is_not_null())
            problem = _PROBLEMS[kind].format(self.decimal)
            faults.append(faulty_cells(cells, name, problem, file=self.file, id_column="_id"))
        if typed.schema.get(id_column) == pl.String and _may_hold_totals(typed[id_column]):
            totals = typed.filter(pl.col(id_column).str.contains(TOTAL_LABEL))
            faults.append(faulty_cells(totals, id_column, "is a row of totals; remove it", file=self.file))
        return pl.concat(faults)

    def _convert(self, cells: pl.Series, kind: Kind) -> pl.Series:
        dtype = cells.dtype
        if dtype.is_nested() or dtype == pl.Null:
            return _blanks(len(cells))
        cell = pl.col(cells.name)
        match kind:
            case Kind.TEXT if _is_text(dtype):
                return _clean_text(cells.cast(pl.String))
            case Kind.TEXT if dtype.is_float():
                is_exact = cell.is_finite() & (cell.abs() < (2**24 if dtype == pl.Float32 else 10**15))
                return _evaluate(cells, pl.when(is_exact).then(as_text(cells.name, dtype)))
            case Kind.TEXT:
                return _trimmed(cells)
            case Kind.NUMBER:
                return _finite(self._parse_numbers(cells) if _is_text(dtype) else _numbers(cells))
            case Kind.FLAG if dtype == pl.Boolean:
                return cells
            case Kind.FLAG:
                flags = _trimmed(cells).str.to_lowercase()
                return flags.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
            case Kind.DATE | Kind.TIMESTAMP if dtype == pl.Date:
                days = cells.cast(pl.Int32)
                is_out_of_range = (days < -_FURTHEST_DAY).any() or (days > _FURTHEST_DAY).any()
                return _evaluate(cells, _on_calendar(cell)) if is_out_of_range else cells
            case Kind.DATE if isinstance(dtype, pl.Datetime):
                # 23:00 UTC is most likely midnight somewhere else, on another day.
                whole_day = pl.lit(dtype.time_zone is None) | (cell.dt.time() == pl.time(0))
                return _evaluate(cells, pl.when(whole_day).then(_on_calendar(cell).dt.date()))
            case Kind.TIMESTAMP if isinstance(dtype, pl.Datetime):
                return cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            case Kind.DATE | Kind.TIMESTAMP:
                parse = parsers.parse_date if kind == Kind.DATE else parsers.parse_timestamp
                parsed = parse(cell, self.date_order, self.two_digit_years_from, self.dates_from_1904)
                written = _trimmed(cells)
                days = _evaluate(distinct := written.unique(), parsed)  # Days repeat, so each is parsed once.
                return written.replace_strict(distinct, days, return_dtype=days.dtype)

    def _parse_numbers(self, cells: pl.Series) -> pl.Series:
        cells = cells.cast(pl.String)
        plain = _evaluate(cells, parsers.plain_number(pl.col(cells.name), self.decimal))
        if plain.null_count() == cells.null_count():
            return plain
        return _evaluate(_trimmed(cells), parsers.parse_number(pl.col(cells.name), self.decimal))


def _is_text(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary)


def as_text(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return a column as trimmed text, with null for a blank. The number 7.0 gives 7."""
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
    """Return null for a day that no calendar reaches, which is how databases write an infinite date."""
    return pl.when(moment.cast(pl.Date).to_physical().is_between(-_FURTHEST_DAY, _FURTHEST_DAY)).then(moment)


def _blanks(rows: int) -> pl.Series:
    return pl.Series([None]).new_from_index(0, rows)


def _evaluate(cells: pl.Series, value: pl.Expr) -> pl.Series:
    return cells.to_frame().lazy().select(value.alias(cells.name)).collect(engine="in-memory").to_series()


def _trimmed(cells: pl.Series) -> pl.Series:
    return _evaluate(cells, as_text(cells.name, cells.dtype))


def _concatenated(cells: pl.Series) -> str:
    """Return the cells as one string. Searching it is far quicker than searching each cell."""
    return cells.str.join("").item() or ""


def _clean_text(cells: pl.Series) -> pl.Series:
    distinct = cells.unique() if cells.head(200).n_unique() < 100 else cells  # Classes and plans repeat.
    characters, lengths = _concatenated(distinct), distinct.str.len_bytes()
    may_be_padded = lengths.min() == 0 or any(blank in characters for blank in _PADDING)
    if may_be_padded and (distinct is cells or not _trimmed(distinct).equals(distinct)):
        cells = _trimmed(cells)
    if (lengths > CELL_CHARACTERS).any() or any(mark in characters for mark in _SPREADSHEET_MARKS):
        text = pl.col(cells.name)
        intact = ~text.str.contains(_DAMAGED_TEXT) & (text.str.len_chars() <= CELL_CHARACTERS)
        guarded = pl.when(text.str.starts_with('="')).then(text)  # ="007" keeps Excel from dropping zeros.
        unwrapped = guarded.str.extract(r'^="([^"]+)"$').fill_null(text)
        cells = _evaluate(cells, pl.when(intact).then(unwrapped))
    return cells


def _may_hold_totals(ids: pl.Series) -> bool:
    """Return False, quickly, if the ids lack a letter of the word "total"."""
    characters = _concatenated(ids)
    return all(letter in characters or letter.upper() in characters for letter in "total")


def _numbers(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_integer() or cells.dtype == pl.Float64:
        return cells.cast(pl.Float64)
    if cells.dtype.is_numeric():
        # By way of its digits, a Float32 or Decimal 0.051 becomes the double 0.051, not 0.05099999905.
        return cells.cast(pl.String).cast(pl.Float64)
    return _blanks(len(cells)).cast(pl.Float64)


def _finite(numbers: pl.Series) -> pl.Series:
    """Return the numbers with null for NaN and infinity. Their sum shows quickly that there is none."""
    return numbers if math.isfinite(numbers.sum()) else numbers.set(~numbers.is_finite(), None)


def infer_format(parts: list[Part], kinds: Mapping[str, Kind], format: FileFormat = DETECT) -> list[Reader]:
    """Return a reader for each part. Each is judged alone, since files may come from different systems."""
    readers, refusals = [], []
    for part in parts:
        settings = format.for_file(part.origin or part.name)
        with reading(part.name):
            evidence = _gather_evidence(part, kinds, settings)
        problems: list[str] = []
        decimal = settings.decimal or _infer_decimal(evidence, part.separator, problems)
        order = settings.date_order or _infer_date_order(evidence, problems)
        century = settings.two_digit_years_from
        if "short year" in evidence and century is None:
            problems.append(
                f"{evidence['short year']} does not give its century; write years in four digits, "
                "or set two_digit_years_from = 1950 under [format] to mean 1950 to 2049"
            )
        refusals += [f"{part.name}: {problem}" for problem in problems]
        readers.append(Reader(part.name, dict(kinds), decimal, order, century, part.dates_from_1904))
    if refusals:
        raise InputError(*refusals[:50])
    return readers


def _infer_decimal(evidence: Evidence, separator: str | None, problems: list[str]) -> DecimalMark:
    hint = 'set decimal = "." or decimal = "," under [format]'
    point, comma = evidence.get("point"), evidence.get("comma")
    # One mistyped 1,5 must not turn every 1.025 of a comma-separated file into a thousand and more.
    if separator == "," and comma:
        point = point or evidence.get("1.234")
    if separator == ";" and point:
        comma = comma or evidence.get("1,234")
    if point and comma:
        problems.append(
            f"{point} seems to have a decimal point, but {comma} a decimal comma; "
            f"use one mark, or {hint} to list the cells that differ"
        )
    if point or comma:
        return "." if point else ","
    # Those who write decimal commas do not separate cells with commas.
    ambiguous = evidence.get("1,234") or evidence.get("12,345") or evidence.get("1.234")
    if separator == ",":
        ambiguous = None if "12,345" in evidence else evidence.get("1,234")
    if ambiguous:
        problems.append(f"the mark in {ambiguous} could set off decimals or thousands; {hint}")
    return "."


def _infer_date_order(evidence: Evidence, problems: list[str]) -> DateOrder | None:
    hint = 'set date_order = "day-first" or date_order = "month-first" under [format]'
    day_first, month_first = evidence.get("day-first"), evidence.get("month-first")
    if day_first and month_first:
        problems.append(
            f"{day_first} is day-first, but {month_first} is month-first; "
            f"use one order, or {hint} to list the cells that cannot be in it"
        )
    if day_first or month_first:
        return "day-first" if day_first else "month-first"
    if ambiguous := evidence.get("either order"):
        problems.append(f"every date, such as {ambiguous}, fits both day-first and month-first; {hint}")
    return None


def _gather_evidence(part: Part, kinds: Mapping[str, Kind], settings: FileFormat) -> Evidence:
    schema = part.scan().collect_schema()
    texts = [name for name in kinds if name in schema and _is_text(schema[name])]
    numbers = [name for name in texts if kinds[name] == Kind.NUMBER and not settings.decimal]
    names = numbers + [name for name in texts if kinds[name] in (Kind.DATE, Kind.TIMESTAMP)]
    evidence: Evidence = {}
    step = _BATCH_CELLS // max(len(names), 4)
    # A few rows usually show a decimal point, after which most cells can be passed over.
    for start, stop in pairwise([0, *range(1000, part.rows, step), part.rows] if names else []):
        batch = part.scan(start, stop - start).select(ROW, pl.col(names).cast(pl.String)).collect()
        for name in names:
            cells = batch.select(ROW, text=name, column=pl.lit(name))
            found = _number_evidence(cells, "point" in evidence) if name in numbers else _date_evidence(cells)
            evidence = found | evidence
    return evidence


def _number_evidence(cells: pl.DataFrame, point_seen: bool) -> Evidence:
    """Find cells that need a decimal point or comma, and the three shapes that could have either."""
    text, bare = pl.col("text"), pl.col("bare")
    point, comma = (bare.str.contains(parsers.number_pattern(mark)) for mark in (".", ","))
    dollars = text.str.contains(r"^[-(]?[$£]") & bare.str.contains(",")
    tests = {
        "point": point & (~comma | dollars),
        "comma": comma & ~point,
        "1.234": point & comma & bare.str.contains(r"\."),
        "1,234": point & comma & bare.str.contains(r"^[-+]?[0-9],"),
        "12,345": point & comma & bare.str.contains(r"[0-9]{2},"),
    }
    # Once a point has been seen, only a comma can tell us anything new.
    marked = cells.filter(text.str.contains("," if point_seen else "[.,]"))
    return _first_matches(marked, parsers.strip_currency(text), tests)


def _date_evidence(cells: pl.DataFrame) -> Evidence:
    text, bare = pl.col("text"), pl.col("bare")
    first, second = (bare.str.extract(parsers.NUMERIC_DATE, group).cast(pl.Int8) for group in (1, 2))
    tests = {
        "day-first": first.is_between(13, 31) & second.is_between(1, 12),
        "month-first": first.is_between(1, 12) & second.is_between(13, 31),
        "either order": first.is_between(1, 12) & second.is_between(1, 12) & (first != second),
        "short year": parsers.year_first(bare, None).str.contains(parsers.SHORT_YEAR),
    }
    return _first_matches(
        cells.filter(~text.str.contains(rf"^[{_PADDING}]*[0-9]{{4}}")), parsers.strip_time(text), tests
    )


def _first_matches(cells: pl.DataFrame, bare: pl.Expr, tests: dict[str, pl.Expr]) -> Evidence:
    if cells.is_empty():
        return {}
    cells = cells.unique("text", keep="first", maintain_order=True)
    cells = cells.with_columns(as_text("text", pl.String())).with_columns(bare=bare)
    firsts = cells.lazy().select(test.arg_true().first().alias(key) for key, test in tests.items()).collect()
    found = {name: cells.row(at) for name, at in firsts.row(0, named=True).items() if at is not None}
    return {name: f'"{text}" (row {row}, column {column})' for name, (row, text, column, _) in found.items()}
