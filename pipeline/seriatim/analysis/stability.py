"""The population stability index: how far one distribution has moved from another."""

import numpy as np
import polars as pl

DECILES = np.arange(1, 10) / 10
SMALLEST_SHARE = 1e-4  # stands for an empty bin, whose logarithm would be infinite


def stability_index(
    prior: pl.Series,
    current: pl.Series,
    prior_weights: pl.Series | None = None,
    current_weights: pl.Series | None = None,
) -> float:
    """The sum over bins of (current share - prior share) times the logarithm of their ratio.

    Numbers and dates are binned at the prior deciles, and words by themselves. Blanks are a bin too.
    """
    then, now = _weighted(prior, prior_weights), _weighted(current, current_weights)
    value = pl.col("value")
    if pl.String in (prior.dtype, current.dtype):
        bins = value.cast(pl.String).str.to_lowercase()
    else:
        value = value.to_physical().cast(pl.Float64)
        bins = pl.when(value.is_not_null()).then(_decile(value, then.with_columns(value).drop_nulls()))
    shares = [
        rows.group_by(bin=bins).agg(pl.sum("weight")).with_columns(pl.col("weight") / pl.sum("weight"))
        for rows in (then, now)
    ]
    both = shares[0].join(shares[1], on="bin", how="full", nulls_equal=True, coalesce=True).sort("bin")
    before, after = both.drop("bin").fill_null(0).to_numpy().clip(SMALLEST_SHARE).T
    return float(np.sum((after - before) * np.log(after / before)))


def _weighted(values: pl.Series, weights: pl.Series | None) -> pl.DataFrame:
    rows = values.to_frame("value").with_columns(weight=pl.lit(1.0 if weights is None else weights))
    return rows.with_columns(pl.col("weight").fill_null(1)).filter(pl.col("weight") > 0)


def _decile(value: pl.Expr, prior: pl.DataFrame) -> pl.Expr:
    if prior.is_empty():
        return pl.lit(0, pl.UInt32)
    values, weights = prior["value"].to_numpy(), prior["weight"].to_numpy()
    edges, repeats = np.unique(
        np.quantile(values, DECILES, weights=weights, method="inverted_cdf"), return_counts=True
    )
    # A value that fills a decile by itself, such as 0, gets its own bin, so that a move either way shows.
    above = [*(value > edge for edge in edges), *(value >= edge for edge in edges[repeats > 1])]
    return pl.sum_horizontal(above).cast(pl.UInt32)
