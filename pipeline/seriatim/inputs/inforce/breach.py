"""A rule, and the rows that break it."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce, wraps
from typing import NamedTuple, ParamSpec

import numpy as np
import polars as pl

from seriatim.inputs.inforce.coded import Coded, Floats, Mask

Given = ParamSpec("Given")


class Breach(NamedTuple):
    column: str
    rows: Mask
    """True where the rule is broken. Where an input is missing, that is another rule's business."""
    problem: str | Coded[str | None]
    shown: Floats | Coded[str | None] | None = None
    """What to show as the value, if not the cell."""

    def told(self, cells: pl.DataFrame) -> pl.DataFrame:
        """The cells of the rows at fault, with their `_value` and `_problem` as text."""
        problem = pl.lit(self.problem) if isinstance(self.problem, str) else self.problem.column(pl.String)
        told = cells.with_columns(_value=self._value(cells), _problem=problem)
        return told.filter(np.broadcast_to(self.rows, len(cells)))

    def _value(self, cells: pl.DataFrame) -> pl.Expr:
        if isinstance(self.shown, Coded):
            return self.shown.column(pl.String)
        if self.shown is None:
            value = cells.get_column(self.column, default=None)
        else:
            value = pl.Series(np.broadcast_to(self.shown, len(cells)), nan_to_null=True)
            if self.column == "issue_date":
                value = value.cast(pl.Int32).cast(pl.Date)
        text = pl.lit(value).cast(pl.String)
        return text.str.strip_suffix(".0") if value is not None and value.dtype.is_float() else text


def rows_at_fault(breaches: Iterable[Breach]) -> Mask:
    return reduce(np.logical_or, (breach.rows for breach in breaches), np.array(False))


def only_broken(rules: Callable[Given, Iterator[Breach]]) -> Callable[Given, list[Breach]]:
    """Leaves out the rules that every row keeps."""

    @wraps(rules)
    def broken(*arguments: Given.args, **named: Given.kwargs) -> list[Breach]:
        with np.errstate(over="ignore", invalid="ignore"):  # a cell may hold any number at all
            return [breach for breach in rules(*arguments, **named) if breach.rows.any()]

    return broken
