"""Derived columns, which SQL expressions work out from a file's other cells, a batch of rows at a time."""

import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import polars as pl

from seriatim.errors import InputError, suggestion
from seriatim.io.cells import Kind, Reader, as_text, infer_format
from seriatim.io.faults import FAULT_SCHEMA, Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.formats.percent_cells import require_plain_numbers
from seriatim.io.headers import column_name, comparable_name
from seriatim.io.parts import ROW, Part
from seriatim.io.sql import BLANK_AS, Expression, columns_named

_BLANK_AS_LARGE = {Kind.TEXT: "", Kind.NUMBER: 1e9, Kind.FLAG: True, Kind.DATE: date(1800, 1, 1)}
_HUNDREDTH = r'"[ )]*(/ 100(\.0*)?|\* 0?\.01)( |$)'
# What the file shows of its conventions does not hold for text that an expression has made.
_AMBIGUOUS_TEXT = {
    Kind.DATE: (r"^\d\d?[-/.] ?\d", "its text does not start with the year; use make_date(year, month, day)"),
    Kind.NUMBER: (
        r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$",
        "its text has an ambiguous mark; make the result a number",
    ),
}


@dataclass(frozen=True)
class DerivedColumn:
    name: str
    kind: Kind | None  # The model or another derived column reads it as this kind.
    expression: Expression


def source_names(derived: Mapping[str, str] | None) -> list[str]:
    """Return the columns that these expressions name, which may themselves be derived."""
    named = (columns_named(f"derived.{name}", sql) for name, sql in (derived or {}).items())
    return list(dict.fromkeys(column_name(each) for names in named for each in names))


def headers_named(format: FileFormat) -> list[str]:
    """Return the columns that any file's derived columns name."""
    return [name for each in (format, *format.files.values()) for name in source_names(each.derived)]


def unknown_names(format: FileFormat, known: Collection[str], prefix: str = "") -> Iterator[str]:
    """Yield a problem for each column that is mapped or derived, but that nothing would read."""
    comparable = set(map(comparable_name, known))
    for table, written in {"columns": format.columns, "derived": format.derived}.items():
        for name in (name for name in written or () if comparable_name(name) not in comparable):
            yield f"{prefix}{table}.{name} is not a name that is read; {suggestion(name, known)}"


def plan_derived(
    part: Part, format: FileFormat, kinds: Mapping[str, Kind], valuation_date: date | None = None
) -> tuple[DerivedColumn, ...]:
    """Check a file's own settings against its columns, and return its derived columns in working order.

    In an expression, a name means the derived column if there is one. In that column's own expression, it
    means the file's column, so that `face_amount = "face_amount * 1000"` changes a unit.
    """
    problems = [
        f"columns.{name}: {part.name} has no column {header}; {suggestion(header, part.source_columns)}"
        for name, header in (format.columns or {}).items()
        if comparable_name(name) not in map(comparable_name, part.source_columns)
    ]
    spellings = {comparable_name(name): name for name in [*part.columns, *kinds]}
    written = {
        spellings.get(comparable_name(name), name): sql for name, sql in (format.derived or {}).items()
    }
    headers: dict[str, dict[str, str]] = {name: {} for name in written}
    for name, sql in written.items():
        available = {comparable_name(each): each for each in [*part.columns, *written.keys() - {name}]}
        for named in columns_named(f"derived.{name}", sql):
            if header := available.get(comparable_name(named)):
                headers[name][named] = header
            else:
                hint = f"{suggestion(named, part.source_columns)} (text goes in 'single quotes')"
                problems.append(f"derived.{name}: {part.name} has no column {named}; {hint}")
    if problems:
        raise InputError(*problems)
    try:
        needs = {name: sorted({*headers[name].values()} & written.keys() - {name}) for name in written}
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise InputError(f"derived: {' and '.join(error.args[1][1:])} depend on each other.") from None
    columns, kinds = [], dict(kinds)
    for name in reversed(order):
        kind = kinds.get(name)
        expression = Expression.parse(
            f"derived.{name}", written[name], headers[name], kind, kinds, valuation_date
        )
        for header in _taken_as_percents(expression):
            require_plain_numbers(part, header, expression.key)
        columns.append(DerivedColumn(name, kind, expression))
        kinds = source_kinds(columns[-1:], kinds)
    return tuple(reversed(columns))


def source_kinds(derived: Sequence[DerivedColumn], kinds: Mapping[str, Kind]) -> dict[str, Kind]:
    """Return `kinds` with the columns that the derived ones read. Any other kind wins over text."""
    read = [(each.column, each.kind) for column in derived for each in column.expression.operands.values()]
    return dict(kinds) | dict(sorted([*read, *kinds.items()], key=lambda pair: pair[1] != Kind.TEXT))


def read_derived(
    part: Part, format: FileFormat, kinds: Mapping[str, Kind], staging: Path, faults: Faults
) -> Part:
    """Return a small table with its derived columns in place of their sources, which count as read."""
    settings = format.for_file(part.origin or part.name)
    sources = source_names(settings.derived)
    if problems := list(unknown_names(settings, [*kinds, *sources], f"{part.name}: ")):
        raise InputError(*problems)
    if not (derived := plan_derived(part, settings, kinds)):
        return part
    [reader] = infer_format([part], source_kinds(derived, kinds), format)
    raw, names = derive(part.read(part.columns), derived, reader), [column.name for column in derived]
    faults.add(derived_faults(raw, [name for name in names if name in kinds], part.name, None))
    columns = tuple(name for name in kinds if name in raw.columns)
    raw.select(ROW, *columns).write_parquet(path := str(staging / f"{uuid.uuid4().hex}.parquet"))
    unread = (name for name in part.source_columns if name not in raw.columns)
    return replace(
        part,
        path=path,
        columns=columns,
        source_columns=(*columns, *unread),
        converted=True,
        headers={},
        partition={},
        needs_arrow=False,
    )


def derive(raw: pl.DataFrame, derived: Sequence[DerivedColumn], reader: Reader) -> pl.DataFrame:
    """Return the raw cells with the derived ones. One at fault is null, and `derived_faults` lists it."""
    for column in derived:
        cells = column.expression.read(raw, lambda _: reader)
        value = column.expression.evaluate(cells).alias(column.name)
        if problems := list(_problems(column, raw, cells, value)):
            raw = raw.with_columns(pl.coalesce(problems).alias(_problem_of(column.name)))
            value = pl.select(pl.when(raw[_problem_of(column.name)].is_null()).then(value)).to_series()
        raw = raw.with_columns(value)
    return raw


def derived_faults(raw: pl.DataFrame, names: Sequence[str], file: str, ids: pl.Series | None) -> pl.DataFrame:
    """Return a fault for each cell of these columns that `derive` could not work out."""
    faults = [FAULT_SCHEMA.to_frame()]
    for name in (name for name in names if _problem_of(name) in raw.columns):
        rows = raw.select(ROW, fault=_problem_of(name), _id=ids).drop_nulls("fault").unnest("fault")
        faults.append(
            faulty_cells(rows, name, pl.col("why"), value=pl.col("cell"), file=file, id_column="_id")
        )
    return pl.concat(faults)


def _taken_as_percents(expression: Expression) -> list[str]:
    """Return the columns that an expression divides by 100."""
    return [
        each.column
        for alias, each in expression.operands.items()
        if re.search(re.escape(alias) + _HUNDREDTH, expression.sql)
    ]


def _problem_of(name: str) -> str:
    return f"problem of {name}"


def _problems(
    column: DerivedColumn, raw: pl.DataFrame, cells: pl.DataFrame, value: pl.Series
) -> Iterator[pl.Expr]:
    """Yield why rows have no value that can be trusted. Left null, they would silently take the plan's."""

    def problem(rows: pl.Expr | pl.Series, why: str, cell: pl.Expr | None = None) -> pl.Expr:
        shown = pl.lit(None, pl.String) if cell is None else cell.str.head(1000)
        return pl.when(rows).then(pl.struct(why=pl.lit(f"cannot be derived, since {why}"), cell=shown))

    expression = column.expression
    gaps = {alias: operand for alias, operand in expression.operands.items() if cells[alias].has_nulls()}
    for alias, operand in gaps.items():
        if _problem_of(operand.column) in raw.columns:
            yield pl.col(_problem_of(operand.column))
        text = as_text(operand.column, raw.schema[operand.column])
        unreadable = pl.lit(cells[alias].is_null()) & ~text.is_in(expression.literals)
        kind = "intact text" if operand.kind == Kind.TEXT else f"a {operand.kind}"
        yield problem(unreadable, f"{operand.column} is not {kind}", text)

    for name, spelt in expression.respelt(cells, value).items():
        why = f"{name} is spelt otherwise in the expression; name this spelling too, or compare lower({name})"
        yield problem(spelt.is_not_null(), why, pl.lit(spelt))
    for name in (name for name in _taken_as_percents(expression) if raw.schema[name] == pl.String):
        why = f"{name} has a percent sign, and so is a decimal before it is divided by 100"
        yield problem(raw[name].str.contains("%"), why, pl.col(name))

    if gaps or value.has_nulls():
        blanks = [pl.lit(cells[alias].is_null()) for alias in expression.operands] or [pl.lit(False)]
        # A value that comes from nothing but blanks is itself a blank.
        is_blank = cells.with_columns(_is=pl.all_horizontal(blanks))["_is"] & value.is_null()
        expected = {each.column for each in expression.operands.values() if each.expects_blanks}
        for name in dict.fromkeys(each.column for each in gaps.values() if each.column not in expected):
            why = f"{name} is blank; say what a blank means, as COALESCE({name}, ...) or {name} IS NULL does"
            yield problem(_depends_on_blanks(expression, name, cells, value, ~is_blank), why)
        if not expression.words & {"null", "nullif"}:
            why = "its expression gives no value; correct the row, or write ELSE NULL if a blank is meant"
            yield problem(value.is_null() & ~is_blank, why)
    if value.dtype == pl.String and column.kind in _AMBIGUOUS_TEXT:
        pattern, why = _AMBIGUOUS_TEXT[column.kind]
        yield problem(value.str.contains(pattern), why, pl.lit(value))


def _depends_on_blanks(
    expression: Expression, column: str, cells: pl.DataFrame, value: pl.Series, rows: pl.Series
) -> pl.Series:
    """Return those of the rows whose value would change if their blank in a column were small or large."""
    kinds = {alias: each.kind for alias, each in expression.operands.items() if each.column == column}
    rows = rows & cells.select(pl.any_horizontal(pl.col(*kinds).is_null())).to_series()
    suspects, was = cells.filter(rows), value.filter(rows)
    with suppress(InputError):  # If the expression fails on such a value, it depends on it.
        small, large = (
            expression.evaluate(suspects.with_columns(pl.col(x).fill_null(fill[kinds[x]]) for x in kinds))
            for fill in (BLANK_AS, _BLANK_AS_LARGE)
        )
        return rows.scatter(rows.arg_true(), was.ne_missing(small) | was.ne_missing(large))
    return rows
