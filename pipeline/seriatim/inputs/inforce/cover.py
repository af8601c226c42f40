"""The projection months in which each row is in force, by its contract's terms."""

import polars as pl

from seriatim.inputs.basis import Basis, Rates
from seriatim_kernels.formulas.graph import Formulas


def cover_of(inputs: pl.DataFrame, formulas: Formulas, basis: Basis, rates: Rates) -> pl.DataFrame:
    """Adds `_duration`, `_last_age`, `_first_month`, `_end_month`, `_stop_month` and `_cut_short`.

    A row is in force from its first month until before its end month. It stops a month later if it matures.
    """
    rows = inputs.lazy().with_columns(_duration=_months_begun(pl.lit(basis.valuation_date)))
    duration = pl.col("_duration")
    if not formulas.has_cover:
        rows = rows.with_columns(_last_age=-1, _first_month=0, _end_month=0, _stop_month=1, _cut_short=False)
        return rows.collect(engine="in-memory")

    last_ages = {float(i): len(rates[name]) - 1.0 for i, name in enumerate(basis.tables) if name in rates}
    last_age = pl.col("mortality_table").replace_strict(last_ages, default=None, return_dtype=pl.Float64)
    term = 12 * pl.col("term_years")
    first_month_at_last_age = pl.max_horizontal(12 * (pl.col("_last_age") - pl.col("issue_age")), duration, 0)
    rows = rows.with_columns(_last_age=last_age).with_columns(
        _first_month=(-duration).clip(0),
        _end_month=pl.min_horizontal(term, first_month_at_last_age + 1) - duration,
        _matures=term <= first_month_at_last_age,
    )

    horizon = 12 * basis.projection_years if basis.projection_years else float("inf")
    cut_short = pl.col("_end_month") > horizon
    end = pl.col("_end_month").clip(upper_bound=horizon)
    # The policies left when the projection ends mature then, if they have been issued.
    matures = (pl.col("_matures") | cut_short) & (pl.col("_first_month") < horizon) & bool(formulas.maturity)
    rows = rows.with_columns(_end_month=end, _stop_month=end + matures, _cut_short=cut_short)
    return rows.collect(engine="in-memory")


def is_projected() -> pl.Expr:
    return (pl.col("policy_count") > 0) & (pl.col("_first_month") < pl.col("_stop_month"))


def policy_month_of(key: str) -> pl.Expr:
    """The first policy month that starts on or after a date; for a blank, the first that is projected."""
    eve = (pl.col(key) - 1).cast(pl.Int32).cast(pl.Date)
    return _months_begun(eve).fill_null(pl.col("_duration"))


def _months_begun(on: pl.Expr) -> pl.Expr:
    """Policy months begun on or before a date."""
    issue = pl.col("issue_date").cast(pl.Int32).cast(pl.Date).dt
    months = 12 * (on.dt.year() - issue.year().cast(pl.Float64)) + on.dt.month() - issue.month()
    day_this_month = pl.min_horizontal(issue.day(), on.dt.month_end().dt.day())
    return months + (day_this_month <= on.dt.day())
