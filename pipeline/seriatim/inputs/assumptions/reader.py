"""Read a table of rates or amounts, whether long or a grid, as one row for each value and its keys."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import polars as pl
from pydantic import BaseModel, ValidationError, field_validator

from seriatim.errors import InputError, listed
from seriatim.inputs.assumptions.labels import band_of, comparable_label, is_ultimate, parse_band
from seriatim.io.cells import Kind, as_text, infer_format
from seriatim.io.faults import Faults, Rule, validation_problems
from seriatim.io.files import reading
from seriatim.io.format import DETECT, DecimalMark, FileFormat
from seriatim.io.formats.percent_cells import has_percent_cells
from seriatim.io.headers import column_name
from seriatim.io.parsers import shifted
from seriatim.io.parts import ROW, Part
from seriatim.io.tables import SourceSetting, open_parts, read_rows
from seriatim.io.writing import scratch_folder

Unit = Literal["decimal", "percent", "per 1000", "basis points"]
Label = str | bool | float

DECIMAL_PLACES = {"decimal": 0, "percent": 2, "per 1000": 3, "basis points": 4}
"""Each unit moves the decimal point this many places."""

_ENDS = {"first": ("from", "min"), "last": ("to", "max"), "after": ("below",)}
_NAMES_A_UNIT = r"(^|_)(percent|pct|bps?|basis_points|per_?(1_?000|thousand|mille))(_|$)"
_A_FIGURE = r"(?i)\d\s*(%|percent|bps?|basis points)"  # A title's "100% of the table" names no unit.
_HINTS = {"where": 'write where = { basis = "best estimate" }', "by": 'write by = ["risk", "policy_year"]'}


class TableReference(BaseModel, frozen=True, extra="forbid"):
    """Where a table is, and how it is laid out. docs/assumptions.md describes the settings."""

    file: SourceSetting
    by: tuple[str, ...] = ()
    column: str | None = None
    across: str | None = None
    columns: dict[str, str] = {}
    where: dict[str, Label | list[Label]] = {}
    unit: Unit | None = None
    sheet: str | None = None
    range: str | None = None
    ultimate_age: Literal["after select", "own"] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            reference = cls.model_validate(given)
        except ValidationError as error:
            raise InputError(*validation_problems(error, cls, _HINTS)) from None
        if len(set(reference.by)) < len(reference.by):
            raise InputError(f"by names a key twice: {', '.join(reference.by)}")
        for key in filter(None, [reference.across, *reference.columns]):
            if key not in reference.by:
                raise InputError(f"{key} is not one of the table's keys; add it to by = [...]")
        if reference.across and reference.column:
            raise InputError("a grid has a column for each label of its key, so give column or across")
        return reference

    @field_validator("by", "across", "columns", mode="before")
    @classmethod
    def _spell_keys(cls, given: Any, field: Any) -> Any:
        if isinstance(given, str):
            return [column_name(given)] if field.field_name == "by" else column_name(given)
        if isinstance(given, Mapping):
            return {column_name(key): header for key, header in given.items()}
        return list(map(column_name, given)) if isinstance(given, list | tuple) else given

    @field_validator("unit", mode="before")
    @classmethod
    def _spell_unit(cls, given: Any) -> Any:
        spelt = column_name(given).replace("_000", "000").replace("_", " ")
        return {"per thousand": "per 1000", "bp": "basis points", "bps": "basis points"}.get(
            spelt, given and spelt
        )


def read_keyed(reference: TableReference, name: str, format: FileFormat = DETECT) -> pl.DataFrame:
    """Return a row for each of a table's values, which are in the column `name` unless the reference says.

    The frame has `_file`, `_row`, `value` in decimals, and `_is_percent` for a cell with a percent sign. Each
    key `k` has its label as written, and the band that the label stands for in `k_low` and `k_high`. A blank
    cell, or a label that is no band, gives null. Keys are not checked.
    """
    format, faults = format.at(reference.sheet, reference.range), Faults()
    headers = [reference.columns.get(key, key) for key in reference.by if key != reference.across]
    ends = [name for header in headers for names in _end_names(header).values() for name in names]
    expect = [*headers, *ends, *reference.where, reference.column or name]
    with scratch_folder() as staging:
        label = f"the frame of {name}"
        parts = open_parts(
            reference.file, label=label, staging=staging, expect=expect, format=format, verbatim=True
        )
        rows = pl.concat(_read_part(part, reference, name, format, faults) for part in parts)
    faults.raise_if_any()
    if rows["value"].is_null().all():
        chosen = " in the rows that where chooses" if reference.where else ""
        raise InputError(f"{parts[0].name} has no values{chosen}")
    is_percent, places = pl.col("_is_percent"), DECIMAL_PLACES[reference.unit or "decimal"]
    if rows["_is_percent"].any() and not reference.unit:
        # Among cells such as 5%, 0.04 is a decimal, but 0.5 has probably lost its sign.
        size, problem = (
            pl.col("value").abs(),
            'has no percent sign, though other cells do; add it, or write unit = "decimal"',
        )
        faults.require(rows, [("value", size > 5 * size.filter(is_percent).max(), problem)])
    elif reference.unit not in ("percent", "decimal"):
        faults.require(rows, [("value", is_percent, f"has a percent sign, but the unit is {reference.unit}")])
    return rows.with_columns(pl.when(is_percent).then("value").otherwise(shifted(pl.col("value"), places)))


def _read_part(
    part: Part, reference: TableReference, name: str, format: FileFormat, faults: Faults
) -> pl.DataFrame:
    labelled, banded, across, values = _find_columns(part, reference, name)
    numbers = [*values, *(header for ends in banded.values() for header in ends.values())]
    kinds = dict.fromkeys([*labelled.values(), *reference.where], Kind.TEXT) | dict.fromkeys(
        numbers, Kind.NUMBER
    )
    [reader] = infer_format([part], kinds, format)
    with reading(part.name):
        raw = part.read(kinds)
    for header, wanted in reference.where.items():
        raw = raw.filter(_matching(part.name, reader.typed(raw)[header], wanted))
    cells = reader.typed(raw)
    faults.add(reader.unreadable(raw, cells))

    keys = [cells[ROW]]
    for key, header in labelled.items():
        # A number that the file holds as one has a decimal point, whatever its text has.
        keys += _labels(key, cells[header], "." if raw.schema[header].is_numeric() else reader.decimal)
    for key, ends in banded.items():
        keys += _bands_from_ends(key, cells.select(**{end: pl.col(header) for end, header in ends.items()}))
    signs = raw.select(as_text(each, raw.schema[each]).str.contains("%").fill_null(False) for each in values)
    tops = pl.DataFrame(_labels(across, pl.Series(values), reader.decimal) if across else [])
    positions = pl.int_range(len(raw) * len(values), eager=True)
    rows = pl.DataFrame(keys)[positions % len(raw)].with_columns(
        *(tops[positions // len(raw)] if across else ()),
        value=pl.concat(cells[header] for header in values),
        _is_percent=pl.concat(signs.get_columns()),
    )
    names = [f"{key}{suffix}" for key in reference.by for suffix in ("", "_low", "_high")]
    rows = rows.select(pl.lit(part.name).alias("_file"), ROW, "value", "_is_percent", *names)

    mark = None if format.for_file(part.origin or part.name).decimal else reader.decimal
    for key in filter(None, [*labelled, across]):
        for rule in _doubtful_labels(key, rows[key], across and labelled.get(key), mark):
            Faults().require(rows.unique([ROW, key], maintain_order=True), [rule])
    _refuse_doubtful_unit(part, rows, reference, [] if across or values == [name] else values, format)
    return rows.sort(ROW, maintain_order=True)


def _doubtful_labels(key: str, labels: pl.Series, header: str | None, mark: str | None) -> Iterator[Rule]:
    """Refuse a grid's `header` where it comes again, and a band whose `mark` may set off thousands."""
    distinct = labels.drop_nulls().unique()
    if header and (repeats := [label for label in distinct if column_name(label) == column_name(header)]):
        yield key, pl.col(key).is_in(repeats), "starts a second table; choose one with range"
    pattern = rf"(^|[^\d.,])[1-9]\d{{0,2}}[{mark}]\d{{3}}($|[^\d%])"
    if mark and len(marked := distinct.filter(distinct.str.contains(pattern))):
        is_band = pl.col(f"{key}_high") - pl.col(f"{key}_low") > 1e-6
        problem = (
            'has a mark that could set off decimals or thousands; set decimal = "." or "," under [format]'
        )
        yield key, is_band & pl.col(key).is_in(marked.implode()), problem


def _refuse_doubtful_unit(
    part: Part, rows: pl.DataFrame, reference: TableReference, headers: list[str], format: FileFormat
) -> None:
    """Refuse a table whose header, title or cell formats tell of another unit than its reference does."""

    def is_formatted() -> bool:
        unsigned = rows.filter(~pl.col("_is_percent"), pl.col("value") != 0).select(ROW, "value")
        return bool(part.origin and has_percent_cells(part.origin, set(unsigned.iter_rows())))

    if reference.unit == "percent" and is_formatted():
        raise InputError(
            f"{part.name}: the cells seem to be formatted as percents, so the workbook holds them as "
            'decimals already, with 5% as 0.05; remove unit = "percent"'
        )
    if reference.unit or rows["_is_percent"].any():
        return
    texts = {f"the header {header}": header for header in headers}
    if part.origin and part.rows and (first := part.read([], 0, 1)[ROW][0]) > 2:
        above = [cells for row, cells in read_rows(part.origin, format, first).items() if row < first]
        texts |= {
            f"the title {cell.strip()[:80]!r}": re.sub(_A_FIGURE, "", cell)
            for cells in above[:-1]
            for cell in cells
        }
    for place, text in texts.items():
        if re.search(_NAMES_A_UNIT, column_name(text)) and not is_formatted():
            units = ", ".join(f'unit = "{unit}"' for unit in DECIMAL_PLACES)
            raise InputError(f"{part.name}: {place} names a unit, so write one of {units}")


def _find_columns(
    part: Part, reference: TableReference, name: str
) -> tuple[dict[str, str], dict[str, dict[str, str]], str | None, list[str]]:
    """Return the header of each key's labels or of its bands' ends, a grid's key, and the values' headers."""
    labelled, banded, absent = {}, {}, []
    for key in (key for key in reference.by if key != reference.across):
        header = reference.columns.get(key, key)
        ends = {
            end: each for end, names in _end_names(header).items() for each in names if each in part.columns
        }
        if header in part.columns:
            labelled[key] = header
        elif "first" in ends and len(ends) == 2:
            banded[key] = ends
        else:
            absent.append(key)
    used = {
        *labelled.values(),
        *reference.where,
        *(each for ends in banded.values() for each in ends.values()),
    }
    others = [header for header in part.columns if header not in used]
    found = f"its columns are {listed((header[:40] for header in part.columns), 20)}"

    across, column = reference.across, reference.column or name
    if (
        across
        and len(absent) == 1
        and others
        and re.search(r"^column_\d+$|[a-zA-Z] ?[\\/] ?[a-zA-Z]", others[0])
    ):
        labelled[absent.pop()] = others.pop(0)  # A grid's corner is blank, or names both keys.
    elif (
        not across
        and len(absent) == 1
        and not reference.column
        and len(others) > 1
        and all(parse_band(header) or is_ultimate(header) for header in others)
    ):
        across = absent.pop()
    if absent:
        grid = "" if across else f', or write across = "{absent[-1]}" if it runs across the top of a grid'
        raise InputError(
            f"{part.name} has no column {', '.join(absent)}; name its header, as in columns = "
            f'{{ {absent[0]} = "..." }}{grid}. Check that the first row is the header: {found}'
        )
    for header in (*reference.where, *([] if across else [column])):
        if header not in part.columns:
            hint = '; name the values\' header with column = "..."' if header == column else ""
            raise InputError(f"{part.name} has no column {header}{hint}; {found}")
    if across and (not others or any(re.fullmatch(r"column_\d+", header) for header in others)):
        raise InputError(f"{part.name}: each column of the grid needs a {across} above it; {found}")
    return labelled, banded, across, others if across else [column]


def _end_names(header: str) -> dict[str, list[str]]:
    """Return the headers that each end of a band may have, such as `issue_age_from` and `min_issue_age`."""
    return {
        end: [f(word, header) for word in words for f in ("{1}_{0}".format, "{0}_{1}".format)]
        for end, words in _ENDS.items()
    }


def _matching(file: str, cells: pl.Series, wanted: Label | Sequence[Label]) -> pl.Series:
    """Return whether each cell has one of the labels. A blank may be merged with the cell above it."""
    labels = {cell: comparable_label(cell) for cell in cells.drop_nulls().unique(maintain_order=True)}
    if cells.has_nulls():
        raise InputError(
            f"{file}: column {cells.name} has blank cells, so where cannot tell which rows to choose; "
            "unmerge and fill them in, or leave them out with range"
        )
    chosen = {comparable_label(str(each)) for each in (wanted if isinstance(wanted, list) else [wanted])}
    if unknown := sorted(chosen - set(labels.values())):
        raise InputError(
            f"{file}: no row has {unknown[0]} in column {cells.name}; it has {listed(labels, 20)}"
        )
    return cells.is_in([cell for cell, label in labels.items() if label in chosen])


def _labels(key: str, labels: pl.Series, decimal: DecimalMark) -> list[pl.Series]:
    """Return the key's labels, and the ends of the bands that they stand for."""
    bands = {label: band for label in labels.drop_nulls().unique() if (band := parse_band(label, decimal))}
    ends = [
        labels.replace_strict(
            {label: band[i] for label, band in bands.items()}, default=None, return_dtype=pl.Float64
        )
        .cast(pl.Float64)
        .alias(f"{key}_{end}")
        for i, end in enumerate(("low", "high"))
    ]
    return [labels.alias(key), *ends]


def _bands_from_ends(key: str, ends: pl.DataFrame) -> list[pl.Series]:
    """Return labels and bands from two columns of ends. A band without an upper end is open."""
    rows: list[tuple[str | None, float | None, float | None]] = []
    between = " to under " if "after" in ends.columns else "-"
    for first, last in ends.iter_rows():
        if first is None:
            rows.append((None, None, None))
            continue
        band = band_of(first=first, **{ends.columns[1]: math.inf if last is None else last})
        label = f"{first:.15g}+" if last is None else f"{first:.15g}{between}{last:.15g}"
        rows.append((label, *band) if band.low < band.high else (label, None, None))
    schema = {key: pl.String, f"{key}_low": pl.Float64, f"{key}_high": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row").get_columns()
