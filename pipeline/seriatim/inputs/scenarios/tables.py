"""Read tables that have a row for each scenario and month, in Seriatim's layout or in that of GOES.

GOES is the NAIC's Generator of Economic Scenarios. Its layout follows Conning's 2022 field-test files.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, listed, suggestion
from seriatim.inputs.scenarios import source
from seriatim.inputs.scenarios.measure import OF_SAMPLE, role_of
from seriatim.inputs.scenarios.settings import MAX_MONTHS, MAX_SCENARIOS, MAX_YEARS, ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, RawRows, Scenarios, ScenarioSource, read_batches
from seriatim.io.cells import Kind, infer_format
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.parts import Part
from seriatim.io.tables import open_parts, read_header
from seriatim.io.writing import scratch_folder
from seriatim_kernels.esg.paths import SERIES
from seriatim_kernels.esg.rates import TENORS, is_generated

KEYS = ("scenario", "month")
LARGEST_ID = 10**15
INCOME = re.compile(r"(.+?)_(income|div|dividends?)(_yield|_return)?")
PAR_YIELD = re.compile(r"us_treasury_(\d+)_(m|y)(?:onth|ear)_yield_coupon")

Columns = dict[str, tuple[str, ...]]  # Each key and series is the sum of these columns.

# With these names, one in-force file serves for both GOES and the Academy generator.
ACADEMY_NAMES = {
    "us": "large_cap",
    "intl": "international_diversified_equity",
    "small": "small_cap",
    "aggr": "aggressive_equity",
    "money": "money_market",
    "itgvt": "int_govt_bonds",
    "ltcorp": "long_inv_corp_bonds",
    "fixed": "diversified_fixed_income",
    "balanced": "diversified_balanced_allocation",
}


def open_table(name: str, settings: ScenarioSettings, format: FileFormat) -> "ScenarioTable":
    """Return the source for a table, with its layout and its series found from its header."""
    mapped = {series: tuple(map(column_name, places)) for series, places in settings.series.items()}
    expected = [*KEYS, "scen", "time", *SERIES, *(column for places in mapped.values() for column in places)]
    header = read_header(settings.path, label=name, expect=expected, format=format)
    is_goes = settings.layout == "goes" or (settings.layout is None and {"scen", "time"} <= set(header))
    columns = (_goes_columns(header) if is_goes else {each: (each,) for each in (*KEYS, *header)}) | mapped

    problems = [
        f"scenarios.series.{series}: {name} has no column {column}; {suggestion(column, header)}"
        for series, places in mapped.items()
        for column in places
        if column not in header
    ]
    problems += [f"scenarios.series.{key} must name one column" for key in KEYS if len(columns[key]) > 1]
    if absent := [columns[key][0] for key in KEYS if key not in mapped and columns[key][0] not in header]:
        problems.append(
            f"{name} has no column {' or '.join(absent)}, among {listed(header, 8)}. "
            "Give one row for each scenario and month, and rename "
            'those columns or map them under [scenarios.series]; for Academy files, set layout = "academy"'
        )
    if settings.fund_values:
        problems.append(f"scenarios.fund_values is for Academy folders, and {name} holds returns: remove it")
    if settings.step not in (None, "monthly"):
        problems.append(f"scenarios.step: only Academy folders may be {settings.step}; give monthly rows")
    if problems:
        raise InputError(*problems)
    return (GoesTable if is_goes else ScenarioTable)(name, settings, format, columns)


class ScenarioTable(ScenarioSource):
    """A table of scenarios. Its rows may be in any order, so it is read for its size and then its values."""

    def __init__(self, name: str, settings: ScenarioSettings, format: FileFormat, columns: Columns) -> None:
        super().__init__(name, tuple(series for series in columns if series not in KEYS), settings)
        self._format, self._columns = format, columns

    def _check_step(self, last_month: int) -> None:
        """Refuse a table whose steps might not be months. A column called month leaves no doubt."""

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        keys = [self._columns[key][0] for key in KEYS]
        columns = list(dict.fromkeys([*keys, *(column for name in needs for column in self._columns[name])]))
        unread = [name for name in self.series if name not in columns and name not in needs]
        tenors = {name: self._columns[name][0] for name in TENORS if name in self.series}
        tenors = dict(list(tenors.items())[-3:])  # The longest are the least often at the generator's floor.
        faults, grid = Faults(), _Grid(self.name, *keys)
        self._check_income(unread, funds, faults)
        with scratch_folder() as staging:
            parts = self._open(columns, [*tenors.values()], staging)
            generated = len(tenors) == 3 and self._is_generated(parts, tenors)
            readers = infer_format(parts, dict.fromkeys(columns, Kind.NUMBER), self._format)
            files = list(zip(parts, readers, strict=True))
            for part, reader in files:
                for batch in read_batches(part, reader, keys, faults):
                    grid.measure(batch)
            faults.raise_if_any()
            self._check_step(grid.last_month)

            rows = (batch for each in files for batch in read_batches(*each, columns, faults))
            series, opening_returns = self._fill(grid, rows, needs, funds)

        dated = [name for name in needs if role_of(name) not in OF_SAMPLE]
        grid.check_gaps(first_month=int(all(name in funds for name in dated)), faults=faults)
        faults.raise_if_any()
        where = {name: f"{self.name}, column {' + '.join(self._columns[name])}" for name in needs}
        for name, path in series.items():
            source.check_units(where[name], name, name in funds, path, faults)
        for name, returns in opening_returns.items():
            if len(np.unique(returns[~np.isnan(returns)])) > 1:
                faults.note(
                    f"{where[name]}: the returns of month 0 differ "
                    "between scenarios, but month 0 is the valuation date. Put each return in the row of the "
                    "month that it ends, so that the first is in month 1, and leave month 0 blank or 0."
                )
        faults.raise_if_any()
        return Scenarios(grid.ids, series, illustrative=generated)

    def _fill(
        self, grid: "_Grid", rows: Iterable[RawRows], needs: Mapping[str, int], funds: Collection[str]
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return each series by [month, scenario], and each fund's unused returns of month 0."""
        count = len(grid.ids)
        series = {name: np.zeros((min(month, grid.last_month) + 1, count)) for name, month in needs.items()}
        for name in (name for name in needs if role_of(name) in OF_SAMPLE):
            series[name][:] = np.nan
        opening_returns = {name: np.full(count, np.nan) for name in needs if name in funds}
        for batch in rows:
            months, positions = grid.place(batch)
            for name, path in series.items():
                wanted = (months >= int(name in funds)) & (months < len(path))
                values = self._values(batch.where(wanted), name, name in funds)
                path[months[wanted], positions[wanted]] = values
            for name, returns in opening_returns.items():
                opening = replace(batch.where(months == 0), faults=Faults())  # They may be blank.
                returns[positions[months == 0]] = sum(map(opening.numbers, self._columns[name]))
        return series, opening_returns

    def _check_income(self, unread: list[str], funds: Collection[str], faults: Faults) -> None:
        for match in filter(None, map(INCOME.fullmatch, unread)):
            if (fund := match[1]) in funds and fund not in self._settings.series:
                faults.note(
                    f"{self.name}: column {match[0]} is not read, and a fund needs its total return. Under "
                    f'[scenarios.series], write {fund} = ["{fund}", "{match[0]}"] to add it, or '
                    f'{fund} = "{fund}" if it is already included.'
                )

    def _is_generated(self, parts: list[Part], tenors: Mapping[str, str]) -> bool:
        for months, *yields in self._read_unchecked(parts, [self._columns["month"][0], *tenors.values()]):
            if (verdict := is_generated(months, dict(zip(tenors, yields, strict=True)))) is not None:
                return verdict
        return False

    def _read_unchecked(self, parts: list[Part], columns: list[str]) -> Iterator[list[Floats]]:
        """Yield batches of columns that the valuation may not need, so that a bad cell is only NaN."""
        distinct = list(dict.fromkeys(columns))
        for part in parts:
            if set(columns) <= set(part.columns):
                [reader] = infer_format([part], dict.fromkeys(distinct, Kind.NUMBER), self._format)
                for batch in read_batches(part, reader, distinct, Faults()):
                    yield [batch.numbers(column) for column in columns]

    def _open(self, columns: list[str], others: list[str], staging: Path) -> list[Part]:
        expect = {column for summed in self._columns.values() for column in summed}
        path, keep, format = self._settings.path, {*columns, *others}, self._format
        parts = open_parts(path, label=self.name, staging=staging, expect=expect, format=format, keep=keep)
        if problems := [
            f"{part.name} has no column {', '.join(absent)}; give every scenario file the same columns"
            for part in parts
            if (absent := [column for column in columns if column not in part.columns])
        ]:
            raise InputError(*problems[:20])
        if not any(part.rows for part in parts):
            raise InputError(f"{self.name} has no rows, so no scenarios")
        return parts

    def _values(self, batch: RawRows, name: str, is_fund: bool) -> Floats:
        may_be_blank = role_of(name) in OF_SAMPLE  # One row is enough to give a scenario's weight.
        first, *others = (batch.numbers(column, may_be_blank) for column in self._columns[name])
        values: Floats = sum(others, start=first)
        for broken, problem in source.impossible_values(name, is_fund, values):
            batch.report(" + ".join(self._columns[name]), values, broken, problem)
        return values


class GoesTable(ScenarioTable):
    """A table from GOES, which states neither its units nor whether TIME counts months."""

    def _check_step(self, last_month: int) -> None:
        if 0 < last_month <= MAX_YEARS and self._settings.step is None:
            raise InputError(
                f"{self.name}: TIME ends at {last_month}, so it could count years or months. "
                'If it counts months, set step = "monthly" under [scenarios]; if not, use the monthly file'
            )

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        read_as = "".join(f" {name} is {' + '.join(self._columns[name])}." for name in needs)
        note = (
            "The units of GOES files are unconfirmed: yields are read as bond-equivalent decimals, "
            f"and returns as decimals for the month.{read_as}"
        )
        return replace(super()._read(needs, funds), notes=(note,))


def _goes_columns(header: list[str]) -> Columns:
    """Return the columns of each series: the par ("Coupon") yields, and each fund's price plus its income."""
    columns: Columns = {"scenario": ("scen",), "month": ("time",)}
    for column in header:
        if tenor := PAR_YIELD.fullmatch(column):
            columns[f"ust_{tenor[1]}{tenor[2]}"] = (column,)
        elif column.endswith("_price") and f"{(fund := column.removesuffix('_price'))}_income" in header:
            columns[fund] = (column, f"{fund}_income")
        elif role_of(column):
            columns[column] = (column,)
    return columns | {short: columns[fund] for short, fund in ACADEMY_NAMES.items() if fund in columns}


class _Grid:
    """The scenarios and months of a table. Call `measure` on every row, then `place`, then `check_gaps`."""

    def __init__(self, name: str, scenario_column: str, month_column: str) -> None:
        self._name, self._scenario_column, self._month_column = name, scenario_column, month_column
        self.ids = np.empty(0, np.int64)
        self.last_month = 0
        self._seen = np.empty((0, 0), np.bool_)

    def measure(self, batch: RawRows) -> None:
        ids, months = batch.numbers(self._scenario_column), batch.numbers(self._month_column)
        bad_id = (ids % 1 > 0) | (abs(ids) > LARGEST_ID)
        bad_month = (months % 1 > 0) | (months < 0) | (months > MAX_MONTHS)
        batch.report(self._scenario_column, ids, bad_id, "is not a whole number of up to 15 digits")
        problem = f"is not a whole month from 0, the valuation date, to the limit of {MAX_MONTHS:,}"
        batch.report(self._month_column, months, bad_month, problem)
        if batch.faults:
            return
        self.ids = np.union1d(self.ids, ids.astype(np.int64))
        self.last_month = max(self.last_month, int(months.max()))
        if len(self.ids) > MAX_SCENARIOS:
            raise InputError(f"{self._name} has more than the limit of {MAX_SCENARIOS:,} scenarios")

    def place(self, batch: RawRows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each row's month and its scenario's position among the ids, and report repeated rows."""
        if not self._seen.size:
            self._seen = np.zeros((self.last_month + 1, len(self.ids)), np.bool_)
        ids = batch.numbers(self._scenario_column).astype(np.int64)
        months = batch.numbers(self._month_column).astype(np.int64)
        positions = np.searchsorted(self.ids, ids)
        first_in_batch = pl.Series(months * len(self.ids) + positions).is_first_distinct().to_numpy()
        repeated = self._seen[months, positions] | ~first_in_batch
        self._seen[months, positions] = True
        if repeated.any():
            keys = "scenario " + pl.Series(ids).cast(str) + ", month " + pl.Series(months).cast(str)
            problem = "is a duplicate of an earlier row; keep one row for each scenario and month"
            batch.report(self._month_column, keys, repeated, problem)
        return months, positions

    def check_gaps(self, first_month: int, faults: Faults) -> None:
        """Report missing rows, even in months that are not needed, since whole scenarios may be lost too."""
        seen = self._seen[first_month:]
        if seen.all():
            return
        incomplete = np.flatnonzero(~seen.all(axis=0))
        first_gaps = {self.ids[i]: seen[:, i].argmin() + first_month for i in incomplete[:3]}
        examples = [f"scenario {scenario} month {month}" for scenario, month in first_gaps.items()]
        missing = seen.size - np.count_nonzero(seen)
        more = ", ..." if missing > len(examples) else ""
        faults.note(
            f"{self._name}: {missing:,} row{'s are' if missing > 1 else ' is'} missing, in "
            f"{len(incomplete):,} of {len(self.ids):,} scenarios ({', '.join(examples)}{more}); leave no "
            f"gaps: give each scenario every month from 0, the valuation date, to {self.last_month:,}"
        )
