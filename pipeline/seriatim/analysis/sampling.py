"""Quick mode's sample: stratified, with chances in proportion to size, and drawn a batch at a time.

The rows' inputs wait on disk in single precision, which is enough since they only guide the draw.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.analysis.inforce import StagedRows, partitions, scan, stage
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import WORDS
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas

POSITION = "_position"
"""This column holds a row's position in the whole in-force."""
MOST_LEVELS = 8
"""Among the values of an input that is a word, this many of the commonest are told apart."""
RIDGE = 1e-3

Singles = NDArray[np.float32]


@dataclass(frozen=True)
class Draw:
    """Two draws from each stratum. A row may be drawn more than once, and a very large one always is."""

    positions: NDArray[np.int64]
    weights: Floats

    def variance(self, figures: Floats) -> float:
        """Return the variance of the weighted total of a figure that is given for each draw."""
        first, second = (self.weights * figures).reshape(-1, 2).T
        return math.fsum((first - second) ** 2)


def draw(batches: Iterable[pl.DataFrame], total: float, count: int, random: Generator) -> Draw:
    """Lay rows end to end by their `size`, cut the line into equal strata, and pick two points in each."""
    strata = count // 2
    points = (np.repeat(np.arange(strata), 2) + random.random(2 * strata)) * (total / strata)
    positions, sizes, reached = np.zeros(len(points), np.int64), np.zeros(len(points)), 0.0
    for rows in filter(len, batches):
        ends, ahead = np.cumsum(np.r_[reached, rows["size"].to_numpy()])[1:], points >= reached
        picked = rows[np.searchsorted(ends, points[ahead]).clip(max=len(rows) - 1)]
        positions[ahead], sizes[ahead], reached = picked[POSITION], picked["size"], ends[-1]
    return Draw(positions, total / (2 * strata) / sizes)


def rows_at(batches: Iterable[pl.DataFrame], positions: NDArray[np.int64]) -> pl.DataFrame:
    """Return the rows that have these positions, in that order, from batches that are in the in-force's."""
    wanted = pl.col(POSITION).is_in(pl.Series(positions).implode())
    found = pl.concat(batch.filter(wanted) for batch in batches)
    return found[found[POSITION].search_sorted(positions)]


class Population:
    """One product's rows in one segment, described by whatever inputs the product declares."""

    def __init__(
        self, segment: str, formulas: Formulas, sources: Sequence[StagedRows], scratch: Path
    ) -> None:
        self.segment, self.formulas, self._scratch = segment, formulas, scratch
        self.values, self.rows = scan(sources), sum(source.rows for source in sources)
        self._amounts = [
            key
            for key, rule in formulas.inputs.items()
            if rule.kind == "number" and rule.high == LARGEST_AMOUNT and key != "policy_count"
        ]
        largest = pl.max_horizontal(pl.col(self._amounts).fill_nan(0).fill_null(0).abs())
        [mean] = self._mean(self.values.select(largest), lambda values: values)
        # A policy with nothing insured still has expenses, and must have a chance of being drawn.
        self._scale = largest + pl.lit(0.02 * (mean or 1), pl.Float32)
        self._sizes = self.values.select(POSITION, size=pl.col("policy_count") * self._scale)

    def draw_at_random(self, count: int, random: Generator) -> Draw:
        """Return a draw from strata that are formed at random."""
        ranks = (random.random(len(rows)) for rows in self._batches(self._sizes))
        return self._draw(ranks, count, random)

    def draw_by_forecast(self, pilot: Draw, figures: Floats, count: int, random: Generator) -> Draw:
        """Return a draw from strata of like rows, judged by a quadratic that is fitted to a pilot's figures.

        A poor fit widens the interval, but cannot bias the estimate.
        """
        raw = self.values.select(POSITION, *self._predictors())
        mean = self._mean(raw.drop(POSITION), lambda values: values)
        deviation = np.sqrt(self._mean(raw.drop(POSITION), lambda values: (values - mean) ** 2))

        def standardized(rows: pl.DataFrame) -> Singles:
            scores = ((rows.drop(POSITION).to_numpy() - mean) / deviation).clip(-4, 4)
            return np.vstack([np.ones(len(rows), np.float32), scores.T]).T

        predictors = standardized(rows_at(self._batches(raw), pilot.positions))
        sizes = rows_at(self._batches(self._sizes), pilot.positions)["size"].to_numpy()
        one, other = np.triu_indices(predictors.shape[1])
        terms = (predictors[:, one] * predictors[:, other]).astype(np.float64)
        form = np.zeros((predictors.shape[1],) * 2, np.float32)
        form[one, other] = np.linalg.solve(
            terms.T @ terms + RIDGE * len(terms) * np.eye(len(one)), terms.T @ (figures / sizes)
        )
        forecasts = (
            np.einsum("ij,ij->i", rows @ form, rows) for rows in map(standardized, self._batches(raw))
        )
        return self._draw(forecasts, count, random)

    def counts(self, drawn: Draw | None) -> pl.DataFrame:
        """Return the position of each row drawn, or of every row, and the policies that it stands for."""
        counts = self.values.select(POSITION, "policy_count")
        if drawn is None:
            return counts.collect()
        positions, repeats = np.unique(drawn.positions, return_inverse=True)
        rows = rows_at(self._batches(counts), positions)
        return rows.with_columns(pl.col("policy_count") * np.bincount(repeats, drawn.weights))

    def _draw(self, ranks: Iterable[NDArray[Any]], count: int, random: Generator) -> Draw:
        """Sort the rows by rank, in partitions that are cut at every hundredth row's quantiles, and draw."""
        pairs = zip(self._batches(self._sizes), ranks, strict=True)
        ranked = scan(stage((rows.with_columns(rank=rank) for rows, rank in pairs), self._scratch))
        key, total = pl.struct("rank", POSITION), 0.0
        some = []
        for rows in self._batches(ranked):
            total += float(rows["size"].sum())
            some.append(rows.gather_every(100).select(key).to_series())
        cuts = pl.concat(some).sort()[BATCH_ROWS // 100 :: BATCH_ROWS // 100]
        parts = partitions(
            self._batches(ranked), pl.lit(cuts).search_sorted(key), len(cuts) + 1, self._scratch
        )
        return draw((rows.sort("rank", maintain_order=True) for rows in parts), total, count, random)

    def _predictors(self) -> list[pl.Expr]:
        """Return an expression for each number that tells some rows from others."""
        months = pl.col("_stop_month") - pl.col("_first_month")
        found, words = [months.sqrt(), months.log(), pl.col("_duration")], ["_plan"]
        for key, rule in self.formulas.inputs.items():
            if rule.kind in WORDS:
                words.append(key)
            elif key in self._amounts:
                found.append(pl.col(key) / self._scale)
            elif rule.kind != "date" and key != "policy_count":
                found.append(pl.col(key))
        for key in words:
            counts = self.values.group_by(key).len("_count").collect(engine="streaming")
            levels = counts.sort("_count", key, descending=True)[key].drop_nulls()
            found += [pl.col(key) == level for level in levels[1:MOST_LEVELS]]
        found = [each.cast(pl.Float32).fill_nan(0).fill_null(0).alias(str(i)) for i, each in enumerate(found)]
        varies = self.values.select(found).select(pl.all().min() < pl.all().max()).collect(engine="streaming")
        return [each for each, is_varied in zip(found, varies.row(0), strict=True) if is_varied]

    def _mean(self, columns: pl.LazyFrame, function: Callable[[Singles], Singles]) -> Singles:
        """Return the mean of a function of each column. Adding by halves keeps single precision accurate."""

        def total(start: int, length: int) -> Any:
            if length <= BATCH_ROWS:
                return function(columns.slice(start, length).collect().to_numpy()).sum(axis=0)
            half = length // 16 * 8  # NumPy halves here too, so the size of a batch makes no difference
            return total(start, half) + total(start + half, length - half)

        return np.asarray(total(0, self.rows) / self.rows)

    def _batches(self, columns: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        return (columns.slice(start, BATCH_ROWS).collect() for start in range(0, self.rows, BATCH_ROWS))
