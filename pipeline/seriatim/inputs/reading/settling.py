"""Decide from the whole of a file what 1,234 and 01/02/2015 mean in it, or else ask."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.reading import dates, numbers
from seriatim.inputs.reading.failures import reading
from seriatim.inputs.reading.format import DETECT, DateOrder, DecimalMark, FileFormat
from seriatim.inputs.reading.part import ROW, Part
from seriatim.inputs.reading.reader import Kind, Reader, as_text, is_text

_BATCH_ROWS = 500_000


class _Cell(NamedTuple):
    row: int
    column: str
    text: str

    def __str__(self) -> str:
        return f'"{self.text}" (row {self.row}, column {self.column})'


Clues = dict[str, _Cell]
"""The first cell that shows each convention, or each doubt."""


def settle(parts: Iterable[Part], kinds: Mapping[str, Kind], format: FileFormat = DETECT) -> list[Reader]:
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


def _decimal(clues: Clues, separator: str | None, doubts: list[str]) -> DecimalMark:
    mend = 'set decimal = "." or decimal = "," under [format]'
    point, comma = clues.get("point"), clues.get("comma")
    # One mistyped 1,5 must not turn every 1.025 of a comma-separated file into a thousand and more.
    if separator == "," and comma:
        point = point or clues.get("1.234")
    if separator == ";" and point:
        comma = comma or clues.get("1,234")
    if point and comma:
        doubts.append(
            f"{point} seems to have a decimal point, but {comma} a decimal comma; "
            f"use one mark, or {mend} to list the cells that differ"
        )
    if point or comma:
        return "." if point else ","
    # Those who write decimal commas do not separate cells with commas.
    doubt = clues.get("1,234") or clues.get("12,345") or clues.get("1.234")
    if separator == ",":
        doubt = None if "12,345" in clues else clues.get("1,234")
    if doubt:
        doubts.append(f"the mark in {doubt} could set off decimals or thousands; {mend}")
    return "."


def _date_order(clues: Clues, doubts: list[str]) -> DateOrder | None:
    mend = 'set date_order = "day-first" or date_order = "month-first" under [format]'
    if "day-first" in clues and "month-first" in clues:
        doubts.append(
            f"{clues['day-first']} is day-first, but {clues['month-first']} is month-first; "
            f"use one order, or {mend} to list the cells that cannot be in it"
        )
    if "day-first" in clues or "month-first" in clues:
        return "day-first" if "day-first" in clues else "month-first"
    if "either order" in clues:
        doubts.append(
            f"every date, such as {clues['either order']}, fits both day-first and month-first; {mend}"
        )
    return None


def _gather(part: Part, kinds: Mapping[str, Kind], settings: FileFormat) -> Clues:
    schema = part.scan().collect_schema()
    texts = [name for name in kinds if name in schema and is_text(schema[name])]
    amounts = [name for name in texts if kinds[name] == Kind.NUMBER and not settings.decimal]
    days = [name for name in texts if kinds[name] in (Kind.DATE, Kind.TIMESTAMP)]
    clues: Clues = {}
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
        bare.str.contains(numbers.number_pattern(".")),
        bare.str.contains(numbers.number_pattern(",")),
    )
    dollars = text.str.contains(r"^[-(]?[$£]") & bare.str.contains(",")
    return _first_of_each(
        marked.with_columns(bare=numbers.undress(text)),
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
    first, second = (day.str.extract(dates.IN_FIGURES, group).cast(pl.Int8) for group in (1, 2))
    return _first_of_each(
        unusual.with_columns(day=dates.without_clock(text)),
        {
            "day-first": first.is_between(13, 31) & second.is_between(1, 12),
            "month-first": first.is_between(1, 12) & second.is_between(13, 31),
            "either order": first.is_between(1, 12) & second.is_between(1, 12) & (first != second),
            "short year": dates.year_first(day, None).str.contains(dates.SHORT_YEAR),
        },
    )


def _first_of_each(cells: pl.DataFrame, tests: dict[str, pl.Expr]) -> dict[str, tuple[int, str]]:
    if cells.is_empty():
        return {}
    firsts = cells.lazy().select(**{clue: test.arg_true().first() for clue, test in tests.items()}).collect()
    found = firsts.row(0, named=True)
    return {clue: (cells[ROW][at], cells["text"][at]) for clue, at in found.items() if at is not None}
