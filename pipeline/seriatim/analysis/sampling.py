"""Drawing a stratified sample of policies, with each one's chance in proportion to its size."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.inputs.inforce.policies import WORDS
from seriatim_kernels.assets import Floats
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.interface.inputs import LARGEST_AMOUNT

MOST_LEVELS = 8
"""Of an input that is a word, the commonest that get a trait of their own."""
RIDGE = 1e-3
ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Draw:
    """Two draws from each stratum. A row may be drawn more than once, and a very large one always is."""

    rows: NDArray[np.intp]
    weights: Floats

    def variance(self, figures: Floats) -> float:
        """Of the weighted total of a figure, given for each draw."""
        first, second = (self.weights * figures).reshape(-1, 2).T
        return math.fsum((first - second) ** 2)


def draw(sizes: Floats, order: Floats, count: int, random: Generator) -> Draw:
    """Lay the rows end to end in `order`, cut the line into equal strata, and pick two points in each."""
    strata, ranked = count // 2, np.argsort(order, kind="stable")
    ends = np.cumsum(sizes[ranked])
    points = (np.repeat(np.arange(strata), 2) + random.random(2 * strata)) * (ends[-1] / strata)
    rows = ranked[np.searchsorted(ends, points).clip(max=len(ends) - 1)]
    return Draw(rows, ends[-1] / (2 * strata) / sizes[rows])


class Population:
    """One product's rows in one segment, described by whatever inputs the product declares."""

    def __init__(self, segment: str, formulas: Formulas, values: pl.DataFrame) -> None:
        self.segment, self.formulas, self.values = segment, formulas, values
        self.reads_scenarios = layout_of(formulas).reads_scenarios
        self._amounts = [
            key
            for key, rule in formulas.inputs.items()
            if rule.kind == "number" and rule.high == LARGEST_AMOUNT and key != "policy_count"
        ]
        largest = values.select(pl.max_horizontal(pl.col(self._amounts).fill_nan(0).fill_null(0).abs()))
        each = largest.to_series().to_numpy()
        # A policy with nothing insured still has expenses, and must have a chance of being drawn.
        self._scale = each + 0.02 * (each.mean() or 1)
        self.sizes: Floats = values["policy_count"].to_numpy() * self._scale

    def __len__(self) -> int:
        return len(self.values)

    def forecast(self, pilot: Draw, figures: Floats) -> Floats:
        """Each row's figure per unit of size, as a quadratic in its traits that is fitted to a pilot.

        It only puts like rows side by side. A poor fit widens the interval, but cannot bias the estimate.
        """
        traits = self._traits()
        one, other = np.triu_indices(traits.shape[1])
        terms = (traits[pilot.rows][:, one] * traits[pilot.rows][:, other]).astype(np.float64)
        fitted = np.linalg.solve(
            terms.T @ terms + RIDGE * len(terms) * np.eye(len(one)),
            terms.T @ (figures / self.sizes[pilot.rows]),
        )
        form = np.zeros((traits.shape[1],) * 2, np.float32)
        form[one, other] = fitted
        some = np.array_split(traits, -(-len(traits) // ROWS_AT_ONCE))
        return np.concatenate([np.einsum("ij,ij->i", rows @ form, rows) for rows in some]).astype(np.float64)

    def _traits(self) -> NDArray[np.float32]:
        months = pl.col("_stop_month") - pl.col("_first_month")
        traits = [months.sqrt(), months.log(), pl.col("_duration")]
        words = ["_plan"]
        for key, rule in self.formulas.inputs.items():
            if rule.kind in WORDS:
                words.append(key)
            elif key in self._amounts:
                traits.append(pl.col(key) / pl.Series(self._scale))
            elif rule.kind != "date" and key != "policy_count":
                traits.append(pl.col(key))
        for key in words:
            levels = self.values[key].value_counts().sort("count", key, descending=True)[key]
            traits += [pl.col(key) == level for level in levels.drop_nulls()[1:MOST_LEVELS]]

        columns = [np.ones(len(self.values), np.float32)]
        for trait in traits:
            column = (
                self.values.select(trait.cast(pl.Float32).fill_nan(0).fill_null(0)).to_series().to_numpy()
            )
            if column.min() < column.max():
                columns.append(((column - column.mean()) / column.std()).clip(-4, 4))
        return np.array(columns).T
