"""Read the generator's starting curve: a plain table, or one day of the Treasury's or FRED's daily yields."""

import os
import re
from datetime import date, timedelta

import polars as pl

from seriatim.errors import InputError, listed
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.files import locate
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.parsers import shifted
from seriatim.io.tables import Source, read_header, read_table
from seriatim_kernels.esg.rates import TENORS, Points

LABEL = "the curve"
LOWEST_YIELD, HIGHEST_YIELD = -0.05, 0.25
FIRST_YEAR = 1962  # The daily series start in this year.

PLAIN_COLUMNS = ("tenor_years", "yield")
DATE_COLUMNS = ("date", "observation_date", "time_period", "new_date", "column_1")
NO_QUOTE = (".", "ND", "NA", "N/A")  # FRED, the Federal Reserve and the Treasury write these.

# These match the headers of the Treasury (1.5 Month), FRED (DGS3MO, DGS10) and H.15 (RIFLGFCY10_N.B).
_TENOR_HEADERS = (
    r"(?:(?:cmt|ust|bc)[_ ]?)?(?P<length>\d+(?:\.\d+)?)[-_ ]?(?:(?P<months>m|mos?|months?)|y|yrs?|years?)",
    r"dgs(?P<length>\d+)(?P<months>mo)?",
    r"riflgfc(?:(?P<months>m)|y)(?P<length>\d+)_n\.b",
)
_OTHER_SERIES = {
    r"discount|^dtb\d|^w?tb\d|^rifsgfs": "a bill's rate on a discount basis, which is below its yield",
    r"^[dw]?fii\d|_xii_": "a real yield",
    r"^w?gs\d|^riflgfc.*\.(m|wf|a)$": "an average over a week or more",
}
_WHERE_TO_FIND = "the Treasury's Daily Treasury Par Yield Curve Rates, or FRED's series DGS3MO to DGS30"

_TENOR, _YIELD, _DATE = pl.col("tenor_years"), pl.col("yield"), pl.col("date")
_IS_IMPOSSIBLE = ~_YIELD.is_between(LOWEST_YIELD, HIGHEST_YIELD)
_PLAIN_RULES = [
    ("tenor_years", _TENOR.is_null(), "is blank; give the tenor"),
    ("tenor_years", ~_TENOR.is_between(0, 100, "right"), "is not a tenor in years, such as 0.25 or 30"),
    ("tenor_years", _TENOR.is_not_null() & _TENOR.is_duplicated(), "is given more than once; keep one"),
    ("yield", _YIELD.is_null(), "is blank; give the yield, or remove the row"),
    ("yield", _IS_IMPOSSIBLE, "looks like a percent; write 4.25% as 0.0425 or with its %"),
]


def read_curve(source: Source, format: FileFormat, on: date | None) -> tuple[Points, list[str]]:
    """Return the curve's tenors and yields, and notes on what was assumed.

    Of daily yields, those of the day `on` are taken, or of the last business day before it.
    """
    files = locate(source) if isinstance(source, str | os.PathLike) else []
    name = files[0].name.partition("/")[0] if files else LABEL
    if set(PLAIN_COLUMNS) & set(_header(source, format)):
        rows, notes = _read_plain(source, name, format), []
    else:
        sources: dict[str, Source] = {file.name: file.location for file in files}
        quotes = pl.concat(
            _read_daily(each, file, format) for file, each in (sources or {LABEL: source}).items()
        )
        day = _choose_day(quotes, name, on)
        rows = _yields_on(day, quotes, name)
        notes = [f"The curve is that of {day} in {name}, read as par yields on a bond-equivalent basis."]

    points = tuple(rows.sort("tenor_years").select(PLAIN_COLUMNS).rows())
    if absent := [f"{tenor:g}" for tenor in TENORS.values() if tenor not in dict(points)]:
        notes.append(
            f"The curve has no yield at {', '.join(absent)} years: "
            "it is taken as straight between its tenors, and flat beyond them."
        )
    return points, notes


def curve_frame(points: Points) -> pl.DataFrame:
    return pl.DataFrame(list(points), dict.fromkeys(PLAIN_COLUMNS, pl.Float64), orient="row")


def _header(source: Source, format: FileFormat) -> list[str]:
    expect = [*PLAIN_COLUMNS, *DATE_COLUMNS]
    return read_header(source, label=LABEL, expect=expect, format=format, verbatim=True)


def _read_plain(source: Source, name: str, format: FileFormat) -> pl.DataFrame:
    faults, kinds = Faults(), dict.fromkeys(PLAIN_COLUMNS, Kind.NUMBER)
    rows = read_table(source, kinds, label=LABEL, required=kinds, faults=faults, format=format)
    faults.raise_if_any()
    if rows.is_empty():
        raise InputError(f"{name} has no rows; give a tenor_years and a yield in each")
    faults.require(rows, _PLAIN_RULES)
    return rows


def _read_daily(source: Source, name: str, format: FileFormat) -> pl.DataFrame:
    """Return a row for each day and tenor of one file, with its cell as `text` and as a `number`."""
    header = _header(source, format)
    tenors = {column_name(each): tenor for each in header if (tenor := _tenor_of(each))}
    dates = next((each for each in DATE_COLUMNS if each in header), None)
    if not tenors or not dates:
        causes = (
            f"its column {each} is {meaning}"
            for each in header
            for pattern, meaning in _OTHER_SERIES.items()
            if re.search(pattern, each.lower())
        )
        cause = next(causes, f"its columns are {listed((each[:40] for each in header), 8)}")
        raise InputError(
            f"{name} is not a Treasury curve: {cause}. "
            f"Give the columns tenor_years and yield, or download {_WHERE_TO_FIND}"
        )
    format = format.model_copy(update={"two_digit_years_from": format.two_digit_years_from or FIRST_YEAR})

    def read(kinds: dict[str, Kind], faults: Faults) -> pl.DataFrame:
        kinds = {dates: Kind.TEXT} | kinds
        return read_table(source, kinds, label=name, required=(), faults=faults, format=format, keep=header)

    # Only the chosen day's yields are judged, so faults in the others are dropped.
    texts = read(dict.fromkeys(tenors, Kind.TEXT), Faults())
    numbers = read({dates: Kind.DATE} | dict.fromkeys(tenors, Kind.NUMBER), Faults())
    rule = (dates, pl.col("_date").is_null(), "is not a date; write one such as 2015-03-31")
    Faults().require(texts.with_columns(_date=numbers[dates]), [rule])
    return pl.concat(
        numbers.select("_file", "_row", date=dates, tenor_years=tenor, number=column, text=texts[column])
        for column, tenor in tenors.items()
    )


def _tenor_of(header: str) -> float | None:
    matches = (re.fullmatch(pattern, header.lower()) for pattern in _TENOR_HEADERS)
    match = next(filter(None, matches), None)
    return float(match["length"]) / (12 if match["months"] else 1) if match else None


def _choose_day(quotes: pl.DataFrame, name: str, on: date | None) -> date:
    days: list[date] = quotes.drop_nulls("number")["date"].unique().sort().to_list()
    if not days:
        raise InputError(f"{name} has no yields")
    if len(days) > 2 and all(day.day == 1 for day in days):
        raise InputError(f"{name} is dated the first of each month, as averages are; download daily yields")
    if on is None and len(days) > 1:
        raise InputError(
            f"{name} has yields from {days[0]} to {days[-1]}; "
            f"choose the day with --date {days[-1]} or, from Python, with curve_date"
        )
    if on is None or on in days:
        return on or days[0]
    if on < days[0]:
        raise InputError(f"{name} starts on {days[0]}, after {on}; download the yields of that day")
    latest = max(day for day in days if day < on)
    if latest < (business_day := _last_business_day(on)):
        raise InputError(
            f"{name} has no yields for {business_day}, which was a business day; download them or, to use "
            f"the last before it, set curve_date = {latest} beside the curve"
        )
    return latest


def _last_business_day(day: date) -> date:
    """Return the last day, up to this one, on which the US bond market was open."""
    import holidays

    closed = holidays.financial_holidays("XSIF")  # These are the closings that SIFMA recommends.
    while day.weekday() > 4 or day in closed:
        day -= timedelta(1)
    return day


def _yields_on(day: date, quotes: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return one day's yields as decimals."""
    ends = quotes.group_by("tenor_years", maintain_order=True).agg(pl.col("_file").last(), _DATE.max())
    for _, file, end in ends.filter(_DATE.lt(day)).head(1).rows():
        raise InputError(f"{file} ends on {end}, before the other yields of {day}; download it again")
    rows = quotes.filter(_DATE.eq(day), ~pl.col("text").is_in(NO_QUOTE))
    # A long Treasury yield has never been as low as 0.25%, so the highest shows the unit of them all.
    is_bare = ~pl.col("text").str.contains("%")
    in_percent = rows.filter(is_bare, pl.col("number") > HIGHEST_YIELD).height > 0
    decimals = pl.when(is_bare & in_percent).then(shifted(pl.col("number"), 2)).otherwise("number")
    rows = rows.with_columns(decimals.alias("yield")).unique(PLAIN_COLUMNS, maintain_order=True)
    faults = Faults()
    for broken, problem in [
        (_YIELD.is_null(), "is not a number"),
        (_IS_IMPOSSIBLE, f"is not a yield from {LOWEST_YIELD:.0%} to {HIGHEST_YIELD:.0%}"),
        (_TENOR.is_duplicated(), f"is one of two different yields for its tenor on {day}; keep one"),
    ]:
        faults.add(faulty_cells(rows.filter(broken), "yield", problem, value=pl.col("text")))
    faults.raise_if_any()
    tenors = rows["tenor_years"].to_list()
    if min(tenors) > 1 or max(tenors) < 20:
        raise InputError(
            f"{name} has yields from {min(tenors):g} to {max(tenors):g} years on {day}, but the generator "
            f"needs them from 1 to 20, which real yields and bill rates are not; download {_WHERE_TO_FIND}"
        )
    return rows
