"""The NAIC's Generator of Economic Scenarios (GOES), by the header of Conning's 2022 field-test files."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.scenarios.grid import Batch, Grid, batches
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import (
    MAX_YEARS,
    Floats,
    Scenarios,
    ScenarioSource,
    check_units,
    impossible_values,
)
from seriatim.io.cells import Kind, infer_format
from seriatim.io.faults import Faults
from seriatim.io.files import locate
from seriatim.io.format import FileFormat
from seriatim.io.parts import Part
from seriatim.io.scratch import scratch_folder
from seriatim.io.tables import open_parts
from seriatim_kernels.esg.rates import TENORS, is_generated

KEYS = ("scenario", "month")

WEIGHT = re.compile(r"((scenario|scen|path)_)?(weight|wt|wgt|prob|probability|likelihood|count)s?")

INCOME = re.compile(r"(.+?)_(income|div|dividends?)(_yield|_return)?")


Columns = dict[str, tuple[str, ...]]
"""For each key and series, the columns that add up to it."""


class ScenarioTable(ScenarioSource):
    def __init__(self, name: str, settings: ScenarioSettings, format: FileFormat, columns: Columns) -> None:
        super().__init__(
            name, tuple(series for series in columns if series not in KEYS), bool(settings.extend)
        )
        self._settings, self._format, self._columns = settings, format, columns

    def files(self) -> list[str]:
        source = self._settings.path
        return [file.location for file in locate(source)] if isinstance(source, str) else []

    def _check_step(self, last_month: int) -> None:
        """A column called month can be taken at its word."""

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        keys = [self._columns[key][0] for key in KEYS]
        columns = list(dict.fromkeys([*keys, *(column for name in needs for column in self._columns[name])]))
        unread = [name for name in self.series if name not in columns and name not in needs]
        weights = list(filter(WEIGHT.fullmatch, unread))
        tenors = {name: self._columns[name][0] for name in TENORS if name in self.series}
        tenors = dict(list(tenors.items())[-3:])  # the longest are the least often at the generator's floor
        faults, grid = Faults(), Grid(self.name, *keys)
        self._check_income(unread, funds, faults)
        with scratch_folder() as staging:
            parts = self._open(columns, [*weights, *tenors.values()], staging)
            self._check_weights(parts, weights, faults)
            generated = len(tenors) == 3 and self._is_generated(parts, tenors)
            readers = infer_format(parts, dict.fromkeys(columns, Kind.NUMBER), self._format)
            for part, reader in zip(parts, readers, strict=True):
                for batch in batches(part, reader, keys, faults):
                    grid.survey(batch)
            faults.raise_if_any()
            self._check_step(grid.last_month)

            series = {
                name: np.zeros((min(month, grid.last_month) + 1, len(grid.ids)))
                for name, month in needs.items()
            }
            opening_returns = {name: np.full(len(grid.ids), np.nan) for name in needs if name in funds}
            for part, reader in zip(parts, readers, strict=True):
                for batch in batches(part, reader, columns, faults):
                    months, positions = grid.place(batch)
                    for name, path in series.items():
                        wanted = (months >= int(name in funds)) & (months < len(path))
                        values = self._values(batch.where(wanted), name, name in funds)
                        path[months[wanted], positions[wanted]] = values
                    for name, returns in opening_returns.items():
                        opening = replace(batch.where(months == 0), faults=Faults())  # they may be blank
                        returns[positions[months == 0]] = sum(map(opening.numbers, self._columns[name]))

        grid.check_gaps(first_month=int(all(name in funds for name in needs)), faults=faults)
        faults.raise_if_any()
        for name, path in series.items():
            check_units(
                f"{self.name}, column {' + '.join(self._columns[name])}", name, name in funds, path, faults
            )
        for name, returns in opening_returns.items():
            if len(np.unique(returns[~np.isnan(returns)])) > 1:
                faults.note(
                    f"{self.name}, column {' + '.join(self._columns[name])}: the returns of month 0 differ "
                    "between scenarios, but month 0 is the valuation date. Put each return in the row of the "
                    "month that it ends, so that the first is in month 1, and leave month 0 blank or 0."
                )
        faults.raise_if_any()
        return Scenarios(grid.ids, series, illustrative=generated)

    def _check_income(self, unread: list[str], funds: Collection[str], faults: Faults) -> None:
        for match in filter(None, map(INCOME.fullmatch, unread)):
            if (fund := match[1]) in funds and fund not in self._settings.series:
                faults.note(
                    f"{self.name}: column {match[0]} is not read, and a fund needs its total return. Under "
                    f'[scenarios.series], write {fund} = ["{fund}", "{match[0]}"] to add it, or '
                    f'{fund} = "{fund}" if it is already included.'
                )

    def _check_weights(self, parts: list[Part], weights: list[str], faults: Faults) -> None:
        for name in weights:
            found: set[float] = set()
            for [values] in self._glance(parts, [name]):
                found.update(np.unique(values[~np.isnan(values)]))
            if len(found) > 1:
                faults.note(
                    f"{self.name}: column {name} differs between rows, but scenarios are taken as equally "
                    "likely. Give a set in which they are, or remove the column if it holds something else."
                )

    def _is_generated(self, parts: list[Part], tenors: Mapping[str, str]) -> bool:
        for months, *yields in self._glance(parts, [self._columns["month"][0], *tenors.values()]):
            if (verdict := is_generated(months, dict(zip(tenors, yields, strict=True)))) is not None:
                return verdict
        return False

    def _glance(self, parts: list[Part], columns: list[str]) -> Iterator[list[Floats]]:
        """Yield batches of columns that the valuation may not need, so that a bad cell is only NaN."""
        distinct = list(dict.fromkeys(columns))
        for part in parts:
            if set(columns) <= set(part.columns):
                [reader] = infer_format([part], dict.fromkeys(distinct, Kind.NUMBER), self._format)
                for batch in batches(part, reader, distinct, Faults()):
                    yield [batch.numbers(column) for column in columns]

    def _open(self, columns: list[str], others: list[str], staging: Path) -> list[Part]:
        expected = {column for sources in self._columns.values() for column in sources}
        parts = open_parts(
            self._settings.path,
            label=self.name,
            staging=staging,
            expect=expected,
            format=self._format,
            keep={*columns, *others},
        )
        if problems := [
            f"{part.name}: has no column {', '.join(absent)}; give every scenario file the same columns"
            for part in parts
            if (absent := [column for column in columns if column not in part.columns])
        ]:
            raise InputError(*problems[:20])
        if not any(part.rows for part in parts):
            raise InputError(f"{self.name}: has no rows, so no scenarios")
        return parts

    def _values(self, batch: Batch, name: str, is_fund: bool) -> Floats:
        first, *others = map(batch.numbers, self._columns[name])
        values: Floats = sum(others, start=first)
        for broken, problem in impossible_values(name, is_fund, values):
            batch.report(" + ".join(self._columns[name]), values, broken, problem)
        return values


GOES_KEYS: Columns = {"scenario": ("scen",), "month": ("time",)}

PAR_YIELD = re.compile(r"us_treasury_(\d+)_(m|y)(?:onth|ear)_yield_coupon")


# So that one in-force file serves for GOES and for the Academy generator.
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


def goes_columns(header: list[str]) -> Columns:
    """Yields are the par ("Coupon") yields. A fund's return is its price return plus its income."""
    columns = dict(GOES_KEYS)
    for column in header:
        if tenor := PAR_YIELD.fullmatch(column):
            columns[f"ust_{tenor[1]}{tenor[2]}"] = (column,)
        elif column.endswith("_price") and f"{(fund := column.removesuffix('_price'))}_income" in header:
            columns[fund] = (column, f"{fund}_income")
    return columns | {short: columns[fund] for short, fund in ACADEMY_NAMES.items() if fund in columns}


class GoesTable(ScenarioTable):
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
