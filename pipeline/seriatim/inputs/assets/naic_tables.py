"""Read the NAIC's default costs and spreads, by PBR credit rating and weighted average life (VM-20 9.F).

The NAIC publishes workbooks with title rows. Table A has its ratings down the side, and Tables F to I have
theirs across the top, two tables to a sheet. Both name each rating as Moody's does, so that is looked for.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from pydantic import BaseModel, field_validator

from seriatim.errors import InputError, listed
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.files import locate
from seriatim.io.format import FileFormat
from seriatim.io.headers import comparable_name
from seriatim.io.tables import Source, SourceSetting, read_rows, read_table
from seriatim_kernels.assets.accounts import Floats

TREASURY, THRESHOLD_RATING, WORST_RATING = 0, 9, 21
MOODYS = ["Aaa", *(grade + notch for grade in ("Aa", "A", "Baa", "Ba", "B", "Caa") for notch in "123"), "Ca"]
LONGEST_LIFE, LONGEST_DEFAULT_LIFE = 30, 10  # Default costs are level beyond 10 years: Appendix 2.B.
THRESHOLD_EXPENSE = 0.001
COLUMNS = dict.fromkeys(["pbr_rating", "wal", "basis_points"], Kind.NUMBER)
MOST_ROWS = 2000
TABLES = ("default_costs", "current_spreads", "long_term_spreads")  # This is the order of `Prescribed`.
# Current spreads are published monthly, and long-term ones quarterly, of which the latest may be used.
OLDEST_DAYS, NEWEST_DAYS = {"current_spreads": 27, "long_term_spreads": 95}, 3

_OTHER_TITLES = {
    "default_costs": r"benchmark\s+spreads",
    "current_spreads": r"long.?term\s+benchmark|default\s+costs",
    "long_term_spreads": r"current\s+(market\s+)?benchmark|default\s+costs",
}


class TableFile(BaseModel, frozen=True, extra="forbid"):
    file: SourceSetting
    sheet: str | None = None
    range: str | None = None


class NaicSettings(BaseModel, frozen=True, extra="forbid"):
    default_costs: TableFile  # Table A
    current_spreads: TableFile  # Tables F and G
    long_term_spreads: TableFile  # Tables H and I
    as_of: date | None = None  # The spreads are deliberately those of this date, and not the valuation's.

    @field_validator(*TABLES, mode="before")
    @classmethod
    def _may_be_a_file_alone(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | TableFile) else {"file": given}


class Prescribed(NamedTuple):
    """These are the prescribed annual rates of some bonds, as decimals."""

    default_cost: Floats
    spread: Floats
    long_term_spread: Floats

    @property
    def spread_related_factor(self) -> Floats:
        """This is added to the first year's default cost (section 9.F.1.b)."""
        return np.clip((self.spread - self.long_term_spread) / 4, -self.default_cost, 2 * self.default_cost)


@dataclass(frozen=True)
class NaicTables:
    """Each table is by rating and whole years of life. A rating that it lacks has NaN."""

    tables: Mapping[str, Floats]

    def at(self, rating: ArrayLike, life: ArrayLike) -> Prescribed:
        """Return the rates at the nearest whole year of each weighted average life (section 9.F.2.c)."""
        ratings = np.asarray(rating, np.intp)
        years = np.clip(np.floor(np.asarray(life) + 0.5), 1, LONGEST_LIFE).astype(np.intp)
        for key, table in self.tables.items():
            if lacking := sorted(set(ratings[np.isnan(table[ratings, 1])].tolist())):
                raise InputError(
                    f"naic_tables.{key} has no PBR credit rating {listed(map(str, lacking), 21)}"
                )
        return Prescribed(*(table[ratings, years] for table in self.tables.values()))

    def lowest_net_spread(self, blend: Mapping[int, float], life: int) -> float:
        """Return the least that new bonds of these ratings, by weight, earn after defaults in any year."""
        rates = self.at(list(blend), life)
        spreads = np.array([rates.spread - rates.spread_related_factor, rates.long_term_spread])
        return float(np.average(spreads - rates.default_cost, axis=1, weights=list(blend.values())).min())

    def net_spread_adjustment(self, value: Floats, life: Floats, net_spread: Floats) -> float:
        """Return the first year's cost that brings bonds' net spreads down to a Baa2 bond's (9.F.1.c)."""
        if not len(value):
            return 0.0
        threshold = self.at(THRESHOLD_RATING, np.average(life, weights=value))
        most = threshold.spread - threshold.default_cost - threshold.spread_related_factor - THRESHOLD_EXPENSE
        return max(float(np.average(net_spread, weights=value * np.minimum(life, 3)) - most), 0.0)


def read_naic_tables(settings: NaicSettings, on: date, format: FileFormat) -> NaicTables:
    faults, tables, on = Faults(), {}, settings.as_of or on
    for key in TABLES:
        table = getattr(settings, key)
        with faults.collecting(f"naic_tables.{key}: "):
            rows = _read_rates(key, table.file, on, format.at(table.sheet, table.range))
            tables[key] = _as_array(rows, LONGEST_DEFAULT_LIFE if key == "default_costs" else LONGEST_LIFE)
    faults.raise_if_any()
    return NaicTables(tables)


def _read_rates(key: str, source: Source, on: date, format: FileFormat) -> pl.DataFrame:
    """Return `COLUMNS`, from the NAIC's own layouts or from a table that has those columns."""
    files = locate(source) if isinstance(source, str | os.PathLike) else []
    cells = [cell for file in files for cell in _published_cells(key, file.location, on, format)]
    if cells:
        # Only the numbers are read here. `_as_array` names one that is not, by its rating and life.
        frame, decimal = pl.DataFrame(cells, list(COLUMNS), orient="row"), format.for_file(files[0].location)
        plain = FileFormat(decimal=decimal.decimal)
        return read_table(frame, COLUMNS, label=files[0].name, required=(), faults=Faults(), format=plain)
    faults = Faults()
    rows = read_table(source, COLUMNS, label="the frame", required=COLUMNS, faults=faults, format=format)
    faults.raise_if_any()
    return rows


def _published_cells(key: str, location: str, on: date, format: FileFormat) -> list[tuple[int, int, str]]:
    """Return each rating, life and rate of a sheet that is laid out as the NAIC's are. Another has none."""
    grid = [[cell.strip() for cell in row] for row in read_rows(location, format, MOST_ROWS).values()]
    if any({"wal", "basispoints"} <= set(map(comparable_name, row)) for row in grid):
        return []
    columns = [list(column) for column in zip_longest(*grid, fillvalue="")]
    cells = [*_cells_under_ratings(grid), *_cells_under_ratings(columns)]
    text = " ".join(cell for row in grid for cell in row)
    if cells and (title := re.search(_OTHER_TITLES[key], text, re.IGNORECASE)):
        raise InputError(f'it has "{title[0]}" in a title, so it is another table; check the file and sheet')
    if cells and not re.search(r"\b(bps?|basis\s+points?)\b", text, re.IGNORECASE):
        raise InputError('no title gives the units; if they are basis points, add "in bps" above the table')
    if cells and key in OLDEST_DAYS:
        for title_date in _title_dates(grid):
            if not -NEWEST_DAYS <= (on - title_date).days <= OLDEST_DAYS[key]:
                raise InputError(f"its title is dated {title_date}; choose the sheet for {on}, or set as_of")
    return cells


def _title_dates(grid: list[list[str]]) -> list[date]:
    """Return the dates of titles such as "Table F (12/31/2026) Current Benchmark Spreads"."""
    titles = pl.Series([cell for row in grid for cell in row], dtype=pl.String)
    dates = titles.str.extract(r"(?s)^Table\b.*?\b(\d\d?/\d\d?/\d{4})\b")
    return dates.str.to_date("%m/%d/%Y", strict=False).drop_nulls().to_list()


def _cells_under_ratings(grid: list[list[str]]) -> Iterator[tuple[int, int, str]]:
    ratings: dict[int, int] = {}
    for row in grid:
        names = {position: cell.split("/")[0].strip() for position, cell in enumerate(row)}
        if len(found := {at: MOODYS.index(name) + 1 for at, name in names.items() if name in MOODYS}) > 1:
            ratings = found
        elif ratings:
            lives = (re.fullmatch(r"(\d+)([.,]0*)?\+?", cell) for cell in reversed(row[: min(ratings)]))
            if life := next(filter(None, lives), None):
                for position, rating in ratings.items():
                    yield rating, int(life[1]), row[position] if position < len(row) else ""


def _as_array(rows: pl.DataFrame, longest: int) -> Floats:
    """Return the rates as decimals. Each rating must have every life up to `longest`, which serves beyond."""
    table, problems = np.full((WORST_RATING + 1, LONGEST_LIFE + 1), np.nan), []
    for rating, life, rate in rows.select(*COLUMNS).iter_rows():
        place = f"rating {rating or 0:g} at a life of {life or 0:g}"
        if rating not in range(1, WORST_RATING + 1) or life not in range(1, LONGEST_LIFE + 1):
            problems.append(f"{place} is out of range; ratings are 1 to 21, and lives are 1 to 30 years")
        elif rate is None or not -100 <= rate <= 10_000:
            problems.append(f"{place} is blank, or is not a number of basis points")
        elif not np.isnan(table[int(rating), int(life)]):
            problems.append(f"{place} is given twice; set a sheet or range that holds one date's table")
        else:
            table[int(rating), int(life)] = rate / 10_000
    lacking = np.isnan(table[:, 1 : longest + 1]) & ~np.isnan(table).all(axis=1, keepdims=True)
    gaps = [f"rating {rating} has no life of {life + 1}" for rating, life in np.argwhere(lacking)]
    if problems := problems or gaps:
        raise InputError(listed(problems, 3))
    # A Baa2 bond has never had a spread or a default cost of under 5 basis points at ten years.
    if not table[THRESHOLD_RATING, LONGEST_DEFAULT_LIFE] >= 0.0005:
        raise InputError("rating 9 must be given, and in basis points: write 1.25% as 125")
    table[:, longest:], table[TREASURY] = table[:, [longest]], 0
    return table
