"""A categorical is a column with few distinct values, such as plans, on each of which Python runs only once.

An array of no dimensions stands for the same value on every row, here and in the rest of this package.
An input that a plan gives therefore costs nothing for each row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

Value = TypeVar("Value", covariant=True)
Other = TypeVar("Other")

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_ONLY_CODE = np.zeros((), np.intp)
_FEW_VALUES = 6  # Up to this many, comparing a column with each value in turn is quicker than hashing it.


@dataclass(frozen=True)
class Categorical(Generic[Value]):
    """Each row has a code, which is a position in `values`. Every value is on at least one row."""

    values: Sequence[Value]
    codes: NDArray[np.intp]

    @staticmethod
    def constant(value: Other) -> "Categorical[Other]":
        return Categorical([value], _ONLY_CODE)

    @staticmethod
    def from_codes(codes: NDArray[Any], decode: Callable[[int], Other]) -> "Categorical[Other]":
        """Build a categorical from whole numbers of 0 or more. Only those that occur are decoded."""
        if (highest := int(codes.max())) == codes.min():
            return Categorical.constant(decode(highest))
        codes = codes.astype(np.intp, copy=False)
        if highest > len(codes):
            used, codes = np.unique(codes, return_inverse=True)
        elif len(used := np.flatnonzero(counts := np.bincount(codes))) < len(counts):
            codes = (np.cumsum(counts > 0) - 1).take(codes)
        return Categorical([decode(code) for code in used.tolist()], codes)

    @staticmethod
    def from_column(cells: pl.DataFrame, name: str) -> "Categorical[str | None]":
        """Build a categorical from a column of text. A blank cell, or a missing column, gives None."""
        column = cells.get_column(name, default=None)
        if column is None or column.is_empty():
            return Categorical.constant(None)
        values, codes, unmatched = [], np.zeros(len(column), np.uint8), np.ones(len(column), np.bool_)
        for _ in range(_FEW_VALUES):
            values.append(column[int(unmatched.argmax())])
            unmatched &= column.ne_missing(values[-1]).to_numpy()
            if not unmatched.any():
                return Categorical(values, codes.astype(np.intp) if len(values) > 1 else _ONLY_CODE)
            codes += unmatched
        distinct = column.unique(maintain_order=True)
        positions = column.replace_strict(distinct, pl.Series(np.arange(len(distinct))))
        return Categorical(distinct.to_list(), positions.to_numpy())

    def map(self, function: Callable[[Value], Other]) -> "Categorical[Other]":
        values = [function(value) for value in self.values]
        is_constant = values.count(values[0]) == len(values)
        return Categorical.constant(values[0]) if is_constant else Categorical(values, self.codes)

    def numbers(self, function: Callable[[Value], float | None]) -> Floats:
        """Return the function's number for each row, with NaN in place of None."""
        numbers = self.map(function)
        return np.asarray(np.array(numbers.values, np.float64).take(numbers.codes))

    def where(self, test: Callable[[Value], bool]) -> Mask:
        """Return whether each row's value passes the test."""
        passed = self.map(test)
        return np.asarray(np.array(passed.values, np.bool_).take(passed.codes))

    def take(self, rows: NDArray[np.intp]) -> "Categorical[Value]":
        """Return the rows at these positions, which must be ascending and not empty."""
        if not self.codes.ndim or len(rows) == len(self.codes):
            return self
        return Categorical.from_codes(self.codes.take(rows), self.values.__getitem__)

    def zip(self, other: "Categorical[Other]") -> "Categorical[tuple[Value, Other]]":
        width = len(other.values)

        def pair(code: int) -> tuple[Value, Other]:
            return self.values[code // width], other.values[code % width]

        if self.codes.ndim and other.codes.ndim:
            return Categorical.from_codes(self.codes * width + other.codes, pair)
        codes = self.codes if self.codes.ndim else other.codes
        return Categorical([pair(code) for code in range(len(self.values) * width)], codes)

    def sums(self, numbers: Floats, rows: int) -> Iterator[tuple[Value, float]]:
        """Yield each value with the sum of the numbers on its rows, of which there are `rows` in all."""
        if self.codes.ndim:
            sums = np.bincount(self.codes, np.broadcast_to(numbers, rows)).tolist()
        else:
            sums = [float(numbers.sum() if numbers.ndim else numbers * rows)]
        return zip(self.values, sums, strict=True)

    def maxima(self, numbers: Floats) -> Iterator[tuple[Value, float]]:
        """Yield each value with the largest of the numbers on its rows."""
        if self.codes.ndim and numbers.ndim:
            np.maximum.at(maxima := np.full(len(self.values), -np.inf), self.codes, numbers)
        else:
            maxima = np.full(len(self.values), numbers.max())
        return zip(self.values, maxima.tolist(), strict=True)

    def column(self, dtype: type[pl.DataType]) -> pl.Expr:
        if not self.codes.ndim:
            return pl.lit(self.values[0], dtype)
        return pl.lit(pl.Series(self.values, dtype=dtype).gather(self.codes))


def fill_nan(numbers: Floats, otherwise: Floats | float) -> Floats:
    missing = np.isnan(numbers)
    return np.where(missing, otherwise, numbers) if missing.any() else numbers
