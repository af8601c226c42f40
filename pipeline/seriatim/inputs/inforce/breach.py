"""A rule, and the rows that break it."""

from typing import NamedTuple

import polars as pl


class Breach(NamedTuple):
    column: str
    rows: pl.Series
    """True where the rule is broken. Null, as where an input is missing, is another rule's business."""
    problem: str | pl.Expr
    shown: pl.Series | None = None
    """What to show as the value, if not the cell."""
