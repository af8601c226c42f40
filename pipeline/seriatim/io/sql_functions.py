"""The functions that expressions have beside Polars' own, and the kinds of value that functions take."""

from collections.abc import Callable

import polars as pl

from seriatim.io.cells import Kind
from seriatim.io.parts import ROW

FILE = "_file"


def make_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    """Return the date, or null if there is none. Polars' own function would round 2.5 and accept year 15."""
    numbers = [part.cast(pl.String).str.strip_suffix(".0") for part in (year, month, day)]
    written = pl.when(year >= 1800).then(pl.concat_str(numbers, separator="-"))
    return written.str.to_date("%Y-%m-%d", strict=False)


def issue_date_from_duration(valuation_date: pl.Expr, months: pl.Expr) -> pl.Expr:
    """Return the first of the month from which this many policy months have begun by the valuation date."""
    month = _month_number(valuation_date) + 1 - months
    return make_date((month / 12).floor(), month % 12 + 1, pl.lit(1))


def _month_number(day: pl.Expr) -> pl.Expr:
    return 12 * day.dt.year() + day.dt.month() - 1


def _age(birth: pl.Expr, on: pl.Expr, months_ahead: int) -> pl.Expr:
    """Return the whole years of age some months after a day. A month's last day completes the month."""
    is_short_of_a_month = (on.dt.day() < birth.dt.day()) & (on != on.dt.month_end())
    months = _month_number(on) - _month_number(birth) - is_short_of_a_month.cast(pl.Int32)
    return pl.when(on >= birth).then((months + months_ahead) // 12).cast(pl.Float64)


def _round(number: pl.Expr, places: pl.Expr | int = 0) -> pl.Expr:
    """Round a half away from zero, as spreadsheets and databases do. Polars would round 2.5 to 2."""
    scale = pl.lit(10.0).pow(places)
    return (number * scale).round(9).round(mode="half_away_from_zero") / scale


OWN_FUNCTIONS: dict[str, Callable[..., pl.Expr]] = {
    "make_date": make_date,
    "issue_date_from_duration": issue_date_from_duration,
    "age_last_birthday": lambda birth, on: _age(birth, on, 0),
    "age_nearest_birthday": lambda birth, on: _age(birth, on, 6),
    "age_next_birthday": lambda birth, on: _age(birth, on, 12),
    "round": _round,
    "row_number": lambda: pl.col(ROW),
    "file_name": lambda: pl.col(FILE).str.replace(r"^.*[/\\]", "").str.replace(r"\.\w+(\.gz)?$", ""),
}

_FUNCTIONS = {
    (Kind.TEXT, Kind.TEXT): "lower upper initcap trim ltrim rtrim replace reverse concat concat_ws file_name",
    (Kind.TEXT, Kind.TEXT, Kind.NUMBER, Kind.TEXT): "lpad rpad left right",
    (Kind.TEXT, Kind.TEXT, Kind.NUMBER): "substr substring",
    (Kind.TEXT, Kind.TEXT, Kind.TEXT, Kind.NUMBER): "split_part",
    (Kind.TEXT, Kind.DATE, Kind.TEXT): "strftime",
    (Kind.NUMBER, Kind.TEXT): "length char_length strpos",
    (Kind.NUMBER, Kind.NUMBER): "round floor ceil abs sign sqrt exp ln log pow power mod div row_number",
    (Kind.NUMBER, Kind.DATE): "year month day extract date_part datediff "
    "age_last_birthday age_nearest_birthday age_next_birthday",
    (Kind.DATE, Kind.NUMBER): "make_date issue_date_from_duration",
    (Kind.DATE, Kind.TEXT): "strptime",
    (Kind.FLAG, Kind.TEXT): "starts_with ends_with regexp_like",
}
SIGNATURES = {name: kinds for kinds, names in _FUNCTIONS.items() for name in names.split()}
"""A signature is the kind of a function's result, and then of each argument. The last kind carries on."""
