"""The projection months in which each row is in force, by its contract's terms."""

import calendar

import polars as pl

from seriatim.inputs.basis import Basis, Rates
from seriatim_kernels.formulas.graph import Formulas


def cover_of(inputs: pl.DataFrame, formulas: Formulas, basis: Basis, rates: Rates) -> pl.DataFrame:
    """Adds `_duration`, `_last_age`, `_first_month`, `_end_month`, `_stop_month` and `_cut_short`.

    A row is in force from its first month until before its end month. It stops a month later if it matures.
    """
    rows = inputs.lazy().with_columns(_duration=_duration(basis))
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


def _duration(basis: Basis) -> pl.Expr:
    """Policy months begun on or before the valuation date."""
    on = basis.valuation_date
    issue = pl.col("issue_date").cast(pl.Int32).cast(pl.Date).dt
    months = 12 * (on.year - issue.year().cast(pl.Float64)) + on.month - issue.month()
    day_this_month = issue.day().clip(upper_bound=calendar.monthrange(on.year, on.month)[1])
    return months + (day_this_month <= on.day)
