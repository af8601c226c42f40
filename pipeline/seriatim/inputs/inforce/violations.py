"""A violation marks the rows of the in-force that break one rule."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce, wraps
from typing import NamedTuple, ParamSpec

import numpy as np
import polars as pl

from seriatim.inputs.inforce.categoricals import Categorical, Floats, Mask
from seriatim.inputs.inforce.policies import Names

Parameters = ParamSpec("Parameters")


class Violation(NamedTuple):
    """The rows that break one rule, and what is wrong with their cell in `column`."""

    column: str
    rows: Mask
    problem: str | Names
    value: Floats | Names | None = None  # A message shows this value or, by default, the cell.

    def to_frame(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Return the cells of the rows at fault, with the columns `_value` and `_problem` added."""
        if isinstance(self.value, Categorical):
            value = self.value.column(pl.String)
        elif self.value is None:
            value = pl.lit(cells.get_column(self.column, default=None))
        else:
            value = pl.lit(pl.Series(np.broadcast_to(self.value, len(cells)), nan_to_null=True))
            value = value.cast(pl.Int32).cast(pl.Date) if self.column == "issue_date" else value
        problem = pl.lit(self.problem) if isinstance(self.problem, str) else self.problem.column(pl.String)
        marked = cells.with_columns(_value=value, _problem=problem)
        return marked.filter(np.broadcast_to(self.rows, len(cells)))


def rows_at_fault(violations: Iterable[Violation]) -> Mask:
    return reduce(np.logical_or, (violation.rows for violation in violations), np.array(False))


def list_broken(rules: Callable[Parameters, Iterator[Violation]]) -> Callable[Parameters, list[Violation]]:
    """Make a generator of rules return a list of those that at least one row breaks."""

    @wraps(rules)
    def broken(*args: Parameters.args, **kwargs: Parameters.kwargs) -> list[Violation]:
        with np.errstate(over="ignore", invalid="ignore"):  # A cell may hold any number at all.
            return [violation for violation in rules(*args, **kwargs) if violation.rows.any()]

    return broken
