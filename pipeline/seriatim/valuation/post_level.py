"""VM-20 Section 9.D.6: no term policy may count a profit from after its level period. Losses stay."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs import limits

Floats = NDArray[np.float64]
PresentValues = Callable[[pl.DataFrame, Floats], Floats]
"""Of each of some rows, at these discount factors by month."""

_KEEP_PROFIT, _INTEREST, _SHOCK_LAPSE = (
    f"post_level.{key}" for key in ("keep_profit", "interest", "shock_lapse")
)
_LEVEL_MONTHS_LEFT = 12 * pl.col("post_level.level_years") - pl.col("_duration")


def without_post_level_profit(values: pl.DataFrame, present_values: PresentValues) -> pl.DataFrame:
    """The rows, of which those that would make a profit all lapse when the level period ends.

    One that is past that already lapses on the valuation date. Each row's test is its own, and on one policy.
    """
    if _KEEP_PROFIT not in values.columns:
        return values
    profits = np.zeros(len(values))
    tested = values.with_row_index("_tested").with_columns(policy_count=1.0)
    tested = tested.filter(pl.col(_KEEP_PROFIT) == 0, pl.col("_end_month") > _LEVEL_MONTHS_LEFT)
    for (interest,), rows in tested.group_by(_INTEREST):
        discount = (1 + interest) ** (-np.arange(limits.MONTHS + 1) / 12)
        profits[rows["_tested"]] = present_values(rows, discount)
        level = rows.with_columns(_end_month=_LEVEL_MONTHS_LEFT, _stop_month=_LEVEL_MONTHS_LEFT)
        if len(level := level.filter(pl.col("_end_month") > 0)):
            profits[level["_tested"]] -= present_values(level, discount)

    gains = pl.lit(pl.Series(profits > 0))
    return values.with_columns(
        pl.when(gains).then(1.0).otherwise(_SHOCK_LAPSE).alias(_SHOCK_LAPSE),
        policy_count=pl.when(gains & (_LEVEL_MONTHS_LEFT < 0)).then(0.0).otherwise("policy_count"),
    )
