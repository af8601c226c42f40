"""A column with few distinct values, such as plans or table names, so that each is worked on only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

Value = TypeVar("Value", covariant=True)

Other = TypeVar("Other")


Floats = NDArray[np.float64]
"""A number for each row, or a single one that stands for all of them."""

Mask = NDArray[np.bool_]
"""A flag for each row, or a single one that stands for all of them."""


_FEW_WORDS = 6  # up to this many, comparing a column with each in turn is quicker than hashing it


@dataclass(frozen=True)
class Categorical(Generic[Value]):
    values: Sequence[Value]
    """Each is on at least one row."""
    codes: NDArray[np.intp]
    """Each row's position among the values; a single 0 if there is only one."""

    def map(self, change: Callable[[Value], Other]) -> "Categorical[Other]":
        values = [change(value) for value in self.values]
        return (
            constant(values[0]) if values.count(values[0]) == len(values) else Categorical(values, self.codes)
        )

    def numbers(self, number: Callable[[Value], float | None]) -> Floats:
        """None gives NaN."""
        numbers = self.map(number)
        return np.asarray(np.array(numbers.values, np.float64).take(numbers.codes))

    def where(self, test: Callable[[Value], bool]) -> Mask:
        passed = self.map(test)
        return np.asarray(np.array(passed.values, np.bool_).take(passed.codes))

    def take(self, rows: NDArray[np.intp]) -> "Categorical[Value]":
        """Some of the rows: at least one, in their order."""
        if not self.codes.ndim or len(rows) == len(self.codes):
            return self
        return categorical(self.values.__getitem__, self.codes.take(rows))

    def beside(self, other: "Categorical[Other]") -> "Categorical[tuple[Value, Other]]":
        """The pair of values on each row."""
        width = len(other.values)

        def pair(code: int) -> tuple[Value, Other]:
            return self.values[code // width], other.values[code % width]

        if self.codes.ndim and other.codes.ndim:
            return categorical(pair, self.codes * width + other.codes)
        codes = self.codes if self.codes.ndim else other.codes
        return Categorical([pair(code) for code in range(len(self.values) * width)], codes)

    def totals(self, numbers: Floats, rows: int) -> Iterator[tuple[Value, float]]:
        """Each value, with the sum of the numbers on its rows."""
        if not self.codes.ndim:
            return zip(self.values, [float(numbers.sum() if numbers.ndim else numbers * rows)], strict=True)
        sums = np.bincount(self.codes, np.broadcast_to(numbers, rows))
        return zip(self.values, sums.tolist(), strict=True)

    def largest(self, numbers: Floats) -> Iterator[tuple[Value, float]]:
        """Each value, with the largest of the numbers on its rows."""
        if self.codes.ndim and numbers.ndim:
            np.maximum.at(most := np.full(len(self.values), -np.inf), self.codes, numbers)
        else:
            most = np.full(len(self.values), numbers.max())
        return zip(self.values, most.tolist(), strict=True)

    def column(self, dtype: type[pl.DataType]) -> pl.Expr:
        if not self.codes.ndim:
            return pl.lit(self.values[0], dtype)
        return pl.lit(pl.Series(self.values, dtype=dtype).gather(self.codes))


def filled(numbers: Floats, otherwise: Floats | float) -> Floats:
    """With something in place of each NaN."""
    missing = np.isnan(numbers)
    return np.where(missing, otherwise, numbers) if missing.any() else numbers


def constant(value: Other) -> Categorical[Other]:
    return Categorical([value], np.zeros((), np.intp))


def categorical(meaning: Callable[[int], Other], codes: NDArray[Any]) -> Categorical[Other]:
    """From whole numbers of 0 or more, not all of which need occur."""
    if (highest := int(codes.max())) == codes.min():
        return constant(meaning(highest))
    codes = codes.astype(np.intp, copy=False)
    if highest > len(codes):
        used, codes = np.unique(codes, return_inverse=True)
    elif len(used := np.flatnonzero(counts := np.bincount(codes))) < len(counts):
        codes = (np.cumsum(counts > 0) - 1).take(codes)
    return Categorical([meaning(code) for code in used.tolist()], codes)


def categorical_column(cells: pl.DataFrame, name: str) -> Categorical[str | None]:
    """None where the cell is blank, or there is no such column."""
    column = cells.get_column(name, default=None)
    if column is None or column.is_empty():
        return constant(None)
    words, codes, left = [], np.zeros(len(column), np.uint8), np.ones(len(column), np.bool_)
    for _ in range(_FEW_WORDS):
        words.append(column[int(left.argmax())])
        left &= column.ne_missing(words[-1]).to_numpy()
        if not left.any():
            return Categorical(words, codes.astype(np.intp)) if len(words) > 1 else constant(words[0])
        codes += left
    distinct = column.unique(maintain_order=True)
    positions = column.replace_strict(distinct, pl.Series(np.arange(len(distinct))))
    return Categorical(distinct.to_list(), positions.to_numpy())
