"""Which scenarios and months a table has. Every scenario must have every month, once."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.scenarios.cells import Batch
from seriatim.inputs.scenarios.source import MAX_MONTHS, MAX_SCENARIOS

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
