"""An assumption table as the projection reads it. Workers use this module, so checkpoints depend on it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.ir.rows import FIRST_YEAR, Floats, Lookup

NEVER = 10_000
"""No projection lasts this many years, and no one reaches this age."""


class Key(NamedTuple):
    """A key whose value is fixed for each row of the in-force. Level 0 is for a value that it lacks."""

    column: str
    labels: dict[str, int]  # Each comparable label has a level.
    edges: tuple[float, ...] = ()  # A number's level is the count of these that it reaches.

    @property
    def size(self) -> int:
        return len(self.edges or self.labels) + 1


@dataclass(frozen=True, eq=False, repr=False)
class Assumption:
    """Rates by a combination of keys, and by time. Lists and named tables take this form too.

    Attributes:
        rates: The rates by combination, attained age, policy year from 0 and calendar year, with NaN where
            there is none. The cell at either end of an axis holds beyond it too.
        first_calendar_year: The year in which the last axis starts.
        keys: The keys other than those of time.
        combinations: The position in `rates` for each level of each key, or -1 if there is none.
        source: What messages call the table. It is no part of the table's identity.
    """

    rates: Floats
    first_calendar_year: int = 0
    keys: tuple[Key, ...] = ()
    combinations: NDArray[np.int32] = field(default_factory=lambda: np.zeros((), np.int32))
    source: str = ""

    @classmethod
    def of_list(cls, by_policy_year: Sequence[float]) -> "Assumption":
        return cls(np.array(by_policy_year, np.float64).reshape(1, 1, -1, 1))

    @classmethod
    def of_named(cls, rates: Floats) -> "Assumption":
        """Return a named table, whose third axis, if it has one, is the calendar year."""
        return cls(np.atleast_3d(rates)[None], FIRST_YEAR)

    @cached_property
    def digest(self) -> str:
        layout = self.rates.shape, self.first_calendar_year, self.keys
        digest = hashlib.sha256(repr(layout).encode())
        digest.update(self.combinations.astype("<i4").tobytes())
        digest.update(np.nan_to_num(self.rates, nan=np.inf).astype("<f8").tobytes())  # NaNs differ in bits.
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Assumption) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"assumption table {self.digest}"

    @property
    def is_by_time(self) -> bool:
        return self.rates.size > len(self.rates)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.rates).any())

    @cached_property
    def years_to_gap(self) -> NDArray[np.int16]:
        """For each cell, the years until a life that passes through it meets a cell without a rate."""
        years, step = np.where(np.isnan(self.rates), 0, NEVER).astype(np.int16), 1
        while step < max(years.shape[1:]):
            later = np.ix_(*(np.minimum(np.arange(size) + step, size - 1) for size in years.shape[1:]))
            years, step = np.minimum(years, years[:, *later] + step), 2 * step
        return years

    @cached_property
    def last_ages(self) -> Floats:
        """For each combination of a mortality table, the age from which death is certain."""
        is_certain = (self.rates == 1).all(axis=(2, 3))
        certain_ages = np.logical_and.accumulate(is_certain[:, ::-1], axis=1).sum(axis=1)
        return np.where(certain_ages > 0, is_certain.shape[1] - certain_ages, float(NEVER))


def stack(tables: Sequence[Assumption], cells: str = "rates") -> Lookup:
    """Return one attribute of the tables, one table after another, on axes that cover them all."""
    if len(tables) == 1:
        return Lookup(getattr(tables[0], cells), tables[0].first_calendar_year)
    ages, years = (max(table.rates.shape[axis] for table in tables) for axis in (1, 2))
    dated = [table for table in tables if table.rates.shape[3] > 1] or tables[:1]
    first = min(table.first_calendar_year for table in dated)
    stop = max(table.first_calendar_year + table.rates.shape[3] for table in dated)

    def padded(table: Assumption) -> Floats:
        found: Floats = getattr(table, cells)
        wanted = (
            range(ages),
            range(years),
            range(first - table.first_calendar_year, stop - table.first_calendar_year),
        )
        for axis, positions in enumerate(wanted, 1):
            if len(positions) > found.shape[axis]:
                found = found.take(np.arange(positions.start, positions.stop), axis, mode="clip")
        return found

    return Lookup(np.concatenate([padded(table) for table in tables]), first)
