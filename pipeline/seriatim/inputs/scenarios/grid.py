"""The Academy's growth factors and longer steps, as monthly returns and yields by [month, scenario]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.scenarios.source import MAX_MONTHS, MAX_SCENARIOS, Floats
from seriatim.io.cells import Kind, Reader
from seriatim.io.faults import Faults
from seriatim.io.files import reading
from seriatim.io.parts import ROW, Part

BATCH_CELLS = 1_000_000


Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batch:
    reader: Reader
    cells: pl.DataFrame
    faults: Faults

    def where(self, wanted: Mask) -> Self:
        return replace(self, cells=self.cells.filter(wanted))

    def numbers(self, column: str) -> Floats:
        """A column, with NaN and a fault for each cell that is blank or no number."""
        reader = replace(self.reader, kinds={column: Kind.NUMBER})
        raw = self.cells.select(ROW, column)
        typed = reader.typed(raw)
        values: Floats = typed[column].to_numpy()
        if typed[column].has_nulls():
            unreadable = reader.unreadable(raw, typed)
            self.faults.add(unreadable)
            blank = np.isnan(values) & ~np.isin(raw[ROW].to_numpy(), unreadable["row"].to_numpy())
            self.report(column, values, blank, "is blank; give a number")
        return values

    def report(self, column: str, values: Floats | pl.Series, broken: Mask, problem: str) -> None:
        if not broken.any():
            return
        shown = pl.Series(values, nan_to_null=True).filter(broken).cast(pl.String).str.strip_suffix(".0")
        self.faults.add(
            pl.select(
                file=pl.lit(self.reader.file),
                row=self.cells[ROW].filter(broken),
                id=None,
                column=pl.lit(column),
                value=shown,
                problem=pl.lit(problem),
            )
        )


def batches(part: Part, reader: Reader, columns: Sequence[str], faults: Faults) -> Iterator[Batch]:
    size = max(BATCH_CELLS // len(columns), 50_000)
    for offset in range(0, part.rows, size):
        with reading(part.name):
            cells = part.scan(offset, size).select(ROW, *columns).collect()
        yield Batch(reader, cells, faults)


LARGEST_ID = 10**15


Positions = NDArray[np.int64]


class Grid:
    """First `survey` every row, then `place` every row, then look for gaps."""

    def __init__(self, name: str, scenario_column: str, month_column: str) -> None:
        self._name, self._scenario_column, self._month_column = name, scenario_column, month_column
        self.ids = np.empty(0, np.int64)
        self.last_month = 0
        self._seen = np.empty((0, 0), np.bool_)

    def survey(self, batch: Batch) -> None:
        ids, months = batch.numbers(self._scenario_column), batch.numbers(self._month_column)
        bad_id = (ids % 1 > 0) | (abs(ids) > LARGEST_ID)
        bad_month = (months % 1 > 0) | (months < 0) | (months > MAX_MONTHS)
        batch.report(self._scenario_column, ids, bad_id, "is not a whole number of up to 15 digits")
        batch.report(
            self._month_column,
            months,
            bad_month,
            f"is not a whole month from 0, the valuation date, to the limit of {MAX_MONTHS:,}",
        )
        if batch.faults:
            return
        self.ids = np.union1d(self.ids, ids.astype(np.int64))
        self.last_month = max(self.last_month, int(months.max()))
        if len(self.ids) > MAX_SCENARIOS:
            raise InputError(f"{self._name}: has more than the limit of {MAX_SCENARIOS:,} scenarios")

    def place(self, batch: Batch) -> tuple[Positions, Positions]:
        """Each row's month, and its scenario's position among the ids."""
        if not self._seen.size:
            self._seen = np.zeros((self.last_month + 1, len(self.ids)), np.bool_)
        ids = batch.numbers(self._scenario_column).astype(np.int64)
        months = batch.numbers(self._month_column).astype(np.int64)
        positions = np.searchsorted(self.ids, ids)
        first_in_batch = pl.Series(months * len(self.ids) + positions).is_first_distinct().to_numpy()
        repeated = self._seen[months, positions] | ~first_in_batch
        self._seen[months, positions] = True
        if repeated.any():
            keys = pl.select(
                pl.format("scenario {}, month {}", pl.Series(ids), pl.Series(months))
            ).to_series()
            problem = "is a duplicate of an earlier row; keep one row for each scenario and month"
            batch.report(self._month_column, keys, repeated, problem)
        return months, positions

    def check_gaps(self, first_month: int, faults: Faults) -> None:
        """Months that the valuation does not reach count too, as a file cut short has lost scenarios."""
        seen = self._seen[first_month:]
        if seen.all():
            return
        incomplete = np.flatnonzero(~seen.all(axis=0))
        examples = [
            f"scenario {self.ids[i]} month {seen[:, i].argmin() + first_month}" for i in incomplete[:3]
        ]
        missing = seen.size - np.count_nonzero(seen)
        more = ", ..." if missing > len(examples) else ""
        faults.note(
            f"{self._name}: {missing:,} row{'s are' if missing > 1 else ' is'} missing, in "
            f"{len(incomplete):,} of {len(self.ids):,} scenarios ({', '.join(examples)}{more}); leave no "
            f"gaps: give each scenario every month from 0, the valuation date, to {self.last_month:,}"
        )


MONTHS_IN_STEP = {"monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}


def monthly_yields(yields: Floats, step: int) -> Floats:
    """A straight line from each yield to the next."""
    share = (np.arange(step) / step)[:, None]
    between = yields[:-1, None] + share * np.diff(yields, axis=0)[:, None]
    return np.vstack([between.reshape(-1, yields.shape[1]), yields[-1]])


def monthly_returns(factors: Floats, step: int, cumulative: bool) -> Floats:
    """Even growth within each step, under a row 0 of zeros."""
    growth = factors[1:] / factors[:-1] if cumulative else factors[1:]
    return np.vstack([np.zeros(factors.shape[1]), np.repeat(growth ** (1 / step) - 1, step, axis=0)])


def check_factors(file: str, factors: Floats, cumulative: bool, faults: Faults) -> None:
    """Catch a wrong `fund_values`: monthly factors jump around 1, and cumulative ones wander from it."""
    if len(factors) < 9 or factors.size < 60:
        return
    levels = np.log(np.maximum(factors[1:], 0.01))
    movement, distance = np.mean(np.diff(levels, axis=0) ** 2), np.mean(levels**2)
    if cumulative and movement > distance:
        faults.note(f'{file}: these factors look monthly, not cumulative; set fund_values = "monthly"')
    if not cumulative and 0 < movement < 0.4 * distance and distance > 0.03**2:
        faults.note(f'{file}: these factors look cumulative, not monthly; set fund_values = "cumulative"')
