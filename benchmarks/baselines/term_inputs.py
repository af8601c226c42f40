"""BasicTerm_ME's rows and lapse rates, as its baselines take them."""

from pathlib import Path

import numpy as np
import polars as pl

LAPSE_RATE = np.array([0.1, 0.08, 0.06, 0.04, 0.02])


def read_rows(inforce: Path) -> pl.DataFrame:
    issue = pl.col("issue_date").dt
    rows = pl.read_parquet(
        inforce, columns=["issue_date", "issue_age", "term_years", "face_amount", "policy_count", "premium"]
    )
    return rows.select(
        pl.col("issue_age", "term_years").cast(pl.Int32),
        pl.col("face_amount", "policy_count", "premium").cast(pl.Float64),
        duration=(12 * (2026 - issue.year()) + 13 - issue.month()).cast(pl.Int32),
    )
