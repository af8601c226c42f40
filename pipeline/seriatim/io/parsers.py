"""Parse numbers, dates and times as people write them, with Polars expressions.

A number may be written as $1,234.50, (12) or 5.1%, and a date as 2015-03-31, 31MAR2015, 3/31/2015 or 42094.
"""

from datetime import datetime

import polars as pl

from seriatim.io.format import DateOrder, DecimalMark

_CURRENCY = r"(?:US\$|USD|CAD|EUR|GBP|CHF|[$€£¥])"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:3]: str(number) for number, name in enumerate(_MONTHS, 1)}
_MONTH = "(" + "|".join([*_MONTHS, "sept", *_MONTH_NUMBERS]) + ")"
_DAY = r"([0-9]{1,2})(?:st|nd|rd|th)?"
_YEAR = r"([0-9]{4}|[0-9]{2})"
_TIME_OF_DAY = (
    r"(?:t|:|,?\s+)(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9](?:\.[0-9]+)?))?"
    r"\s*(?<half>am|pm)?\s*(?<zone>z|utc|gmt|(?<hours>[-+][01][0-9])(?::?(?<minutes>[0-5][0-9]))?)?$"
)
_ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
NUMERIC_DATE = rf"^([0-9]{{1,2}})[-/.] ?([0-9]{{1,2}})[-/.] ?{_YEAR}$"
SHORT_YEAR = r"^[0-9]{2}-"
# Smaller numbers are as likely to be SAS or Unix day counts, which start in other years.
_FIRST_SERIAL, _LAST_SERIAL = 25_569, 73_050  # These are 1970 and the end of 2099.
_DAYS_TO_1904 = 1462


def plain_number(text: pl.Expr, decimal: DecimalMark) -> pl.Expr:
    """Return a number that has only a sign, digits, the decimal mark and an exponent, or else null."""
    if decimal == ".":
        return text.cast(pl.Float64, strict=False)
    number = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.when(~text.str.contains(".", literal=True)).then(number)


def parse_number(text: pl.Expr, decimal: DecimalMark) -> pl.Expr:
    """Return the float that is nearest to what is written, or null."""
    plain = plain_number(text, decimal)
    bare = strip_currency(pl.when(plain.is_null()).then(text))
    # Moving the exponent, where dividing by 100 would round twice, makes 5.1% the very same float as 0.051.
    formatted = (
        bare.str.extract(f"({number_pattern(decimal)})")
        .str.replace_all(_grouping(decimal), "")
        .str.replace(",", ".", literal=True)
        .str.replace("%", "e-2", literal=True)
    )
    return pl.coalesce(plain, formatted.cast(pl.Float64, strict=False))


def strip_currency(text: pl.Expr) -> pl.Expr:
    """Drop the currency, and put any minus sign in front."""
    return (
        text.str.replace(rf"^{_CURRENCY}\s*-$|^-\s*{_CURRENCY}$", "0")  # Accountants write zero as $ -.
        .str.replace(rf"^([-+(\u2212]?)\s*{_CURRENCY}\s*", "${1}")
        .str.replace(rf"\s*{_CURRENCY}(\)?)$", "${1}")
        .str.replace(r"^(?:\((.*)\)|(.*)-|\u2212(.*))$", "-${1}${2}${3}")
        .str.replace(r"\s+%$", "%")
    )


def number_pattern(decimal: DecimalMark) -> str:
    """Return the pattern of a number without currency. Groups have three digits, so 1,5 is never fifteen."""
    group = _grouping(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return rf"^[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+|%)?$"


def _grouping(decimal: DecimalMark) -> str:
    return rf"[{',' if decimal == '.' else '.'}'\u2019 \u00a0\u2009\u202f]"


def parse_date(text: pl.Expr, order: DateOrder | None, years_from: int | None, from_1904: bool) -> pl.Expr:
    """Return the day that is written, whatever time and zone follow it, or null."""
    is_iso = text.str.contains(_ISO_DATE)
    other = pl.when(~is_iso).then(text)
    spelt = year_first(strip_time(other), order)
    if years_from is not None:
        years = range(years_from, years_from + 100)
        spelt = ("^" + spelt).str.replace_many({f"^{year % 100:02}-": f"{year}-" for year in years})
        spelt = spelt.str.strip_prefix("^")
    written = pl.when(is_iso).then(text).otherwise(spelt.str.extract(r"^([0-9]{4}-[0-9]+-[0-9]+)$"))
    day = written.str.to_date("%Y-%m-%d", strict=False)
    return pl.coalesce(pl.when(day.dt.year() >= 1800).then(day), _from_serial(other, from_1904).dt.date())


def parse_timestamp(
    text: pl.Expr, order: DateOrder | None, years_from: int | None, from_1904: bool
) -> pl.Expr:
    """Return the moment in UTC, or null. A time without a zone is taken as it stands."""
    clock = text.str.to_lowercase().str.extract_groups(_TIME_OF_DAY).struct
    hour, half = clock["hour"].cast(pl.Int64), clock["half"]
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm").cast(pl.Int64))
    zone_minutes = (clock["hours"].str.head(1) + clock["minutes"]).cast(pl.Int64)
    time = pl.duration(
        hours=hour.fill_null(0) - clock["hours"].cast(pl.Int64).fill_null(0),
        minutes=clock["minute"].cast(pl.Int64).fill_null(0) - zone_minutes.fill_null(0),
        microseconds=(clock["second"].cast(pl.Float64).fill_null(0) * 1e6).round().cast(pl.Int64),
    )
    midnight = parse_date(text, order, years_from, from_1904).cast(pl.Datetime("us"))
    return pl.coalesce(_from_serial(text, from_1904), midnight + time)


def strip_time(text: pl.Expr) -> pl.Expr:
    """Return a date in lower case, without its weekday and its time of day."""
    lower = text.str.to_lowercase().str.replace(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]?\s+", "")
    return lower.str.replace(_TIME_OF_DAY, "")


def year_first(day: pl.Expr, order: DateOrder | None) -> pl.Expr:
    """Return a date as year-month-day. A leading = marks a match, so that no later pattern changes it."""
    numeric = "=${3}-${2}-${1}" if order == "day-first" else "=${3}-${1}-${2}"
    return (
        day.str.replace(r"^([0-9]{4})([0-9]{2})([0-9]{2})(?:\.0)?$", "=${1}-${2}-${3}")
        .str.replace(r"^([0-9]{4})[-/. ]([0-9]{1,2}|[a-z]{3})[-/. ]([0-9]{1,2})$", "=${1}-${2}-${3}")
        .str.replace(NUMERIC_DATE, numeric)
        .str.replace(rf"^{_DAY}[-/. ]*{_MONTH}[-/., ]*{_YEAR}$", "=${3}-${2}-${1}")
        .str.replace(rf"^{_MONTH}[-/. ]*{_DAY}[-/., ]+{_YEAR}$", "=${3}-${1}-${2}")
        .str.extract("^=(.*)")
        .str.replace("([a-z]{3})[a-z]*", "${1}")
        .str.replace_many(_MONTH_NUMBERS)
    )


def _from_serial(text: pl.Expr, from_1904: bool) -> pl.Expr:
    """Return the moment of an Excel day number, which counts from 30 December 1899 or 1 January 1904."""
    days = text.str.replace(",", ".", literal=True).str.extract(r"^([0-9]{5}(?:\.[0-9]+)?)$").cast(pl.Float64)
    days += _DAYS_TO_1904 * from_1904
    seconds = pl.when(days.is_between(_FIRST_SERIAL, _LAST_SERIAL)).then(days * 86_400).round().cast(pl.Int64)
    return pl.lit(datetime(1899, 12, 30)) + pl.duration(seconds=seconds)


def shifted(number: pl.Expr, places: int) -> pl.Expr:
    """Move the decimal point to the left, so that 5.1 percent is the very float that 0.051 is."""
    written = number.cast(pl.String) + f"e{-places}"
    return written.cast(pl.Float64, strict=False).fill_null(number / 10**places)
