"""Each term policy's net premium reserve on the valuation date, from its row of the in-force."""

from collections.abc import Sequence
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, RunError
from seriatim.inputs.basis import AGE_TABLES
from seriatim.inputs.inforce.cover import policy_month_of
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.inforce.policies import Policies, policies_by_product
from seriatim.inputs.inforce.survey import OLD_AGE
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.valuation.projection import Projection, retained_count
from seriatim_kernels.assets import Floats
from seriatim_kernels.net_premium import NetPremiumBasis, net_premium_basis
from seriatim_kernels.products.life import SINGLE
from seriatim_kernels.products.term import MONTHS_OF_ARREARS

NET_PREMIUM_RESERVE, DEFERRED_PREMIUM = "net_premium_reserve", "due_and_deferred_premium"
ROWS_AT_ONCE = 4096

_MONTHS_APART = pl.col("premium_mode").fill_null(12).replace(SINGLE, 12)


def net_premium_reserves(projection: Projection, cells: pl.DataFrame) -> pl.DataFrame:
    """For every row in its order, net of reinsurance. The reserve is null where it is not asked for."""
    members = with_membership(cells, projection.basis)
    count, face, reserve, deferred = np.full((4, len(cells)), np.nan)
    for policies in policies_by_product(cells, projection.basis, projection.rates):
        rows, values = policies.positions, _values_of(policies)
        count[rows] = retained_count(policies)
        face[rows] = count[rows] * values["face_amount"].fill_null(0).to_numpy()
        if NPR_INTEREST not in values.columns:
            continue
        reserve[rows] = deferred[rows] = 0
        for issued in values.filter(pl.col("_duration") > 0, pl.col("policy_count") > 0).iter_slices(
            ROWS_AT_ONCE
        ):
            rows, basis = issued["_position"].to_numpy(), _basis_of(projection, issued)
            years = _years_since_issue(issued, projection.basis.valuation_date)
            # Extracts often mark a paid-up policy by a date far past its expiry.
            paid_to = np.minimum(_next_due(issued, 0) / 12, _years_of_cover(projection, issued))
            reserve[rows] = face[rows] * basis.reserve(years, paid_to)
            deferred[rows] = face[rows] * _unpaid(basis.net_premium, issued)
    amounts = {
        "policy_count": count,
        "face_amount": face,
        NET_PREMIUM_RESERVE: reserve,
        DEFERRED_PREMIUM: deferred,
    }
    return pl.DataFrame({"segment": members["_segment"], **amounts}, nan_to_null=True)


def net_premium_schedule(projection: Projection, cells: pl.DataFrame) -> pl.DataFrame:
    """Of one row, by policy year: for one policy, before reinsurance and before any floor."""
    [row] = map(_values_of, policies_by_product(cells, projection.basis, projection.rates))
    if NPR_INTEREST not in row.columns:
        raise InputError(f"Policy {row['policy_id'][0]} has no net premium reserve, as its plan has no npr.")
    basis, face = _basis_of(projection, row), row["face_amount"][0]
    by_year = {
        "q": basis.q,
        "lapse_rate": basis.lapse_rate,
        "gross_premium": face * basis.gross_premium,
        "net_premium": face * basis.net_premium,
        "terminal_reserve": face * basis.terminal_reserve[1:],
    }
    schedule = pl.DataFrame({name: values[:, 0] for name, values in by_year.items()})
    return schedule.with_row_index("policy_year", 1).head(_years_of_cover(projection, row)[0])


def _values_of(policies: Policies) -> pl.DataFrame:
    """Rows in their last days of cover are among them, though they have no month left to project."""
    return policies.values.with_columns(policies.cells["policy_id"], _position=policies.positions)


def _basis_of(projection: Projection, rows: pl.DataFrame) -> NetPremiumBasis:
    """Over every year of cover from issue, whatever `projection_years` is."""
    tables = [projection.rates[name] for name in projection.basis.tables]
    positions, issue_age = _whole(rows["npr.mortality_table"]), _whole(rows["issue_age"])
    cover = _years_of_cover(projection, rows)
    year = np.arange(max(cover.max(), _whole(rows["_duration"]).max() // 12) + 1)[:, None]

    q = np.where(year < cover, _look_up(tables, positions, issue_age, year), 0)
    premium = np.where(year < cover, _annual_premiums(projection, rows, year), 0)
    if len(gaps := np.argwhere(np.isnan(q + premium).T)):
        row, first = gaps[0].tolist()
        table = "npr.mortality_table" if np.isnan(q[first, row]) else "post_level.premium_rates"
        raise RunError(
            f"policy {rows['policy_id'][row]}: its net premium reserve needs every rate since issue, "
            f"but {table} has none for age {issue_age[row] + first}"
        )
    face = rows["face_amount"].to_numpy()
    return net_premium_basis(q, premium / np.where(face > 0, face, 1), rows[NPR_INTEREST].to_numpy())


def _years_of_cover(projection: Projection, rows: pl.DataFrame) -> NDArray[np.int64]:
    ages = np.array([len(projection.rates[name]) for name in projection.basis.tables])
    ages_left = ages[_whole(rows["npr.mortality_table"])] - _whole(rows["issue_age"])
    last_age, term = _whole(rows["issue_age"]) + ages_left - 1, _whole(rows["term_years"])
    # Everyone dies at a table's last age, which must not befall lives that the projection carries on.
    if (too_short := (term >= ages_left) & (last_age < np.minimum(_whole(rows["_last_age"]), OLD_AGE))).any():
        row = int(too_short.argmax())
        raise RunError(
            f"policy {rows['policy_id'][row]}: its cover reaches age {last_age[row]}, where "
            "npr.mortality_table ends and q would be taken as 1; give a table that runs past the cover"
        )
    return np.asarray(np.minimum(term, ages_left))


def _annual_premiums(projection: Projection, rows: pl.DataFrame, year: NDArray[np.int64]) -> Floats:
    """A modal loading is left in: it scales every year alike, which changes no net premium."""
    annual, years = rows.select(
        pl.col("premium") * 12 / _MONTHS_APART,
        years=pl.when(premium_mode=SINGLE)
        .then(pl.col("premium_years").clip(0, 1))
        .otherwise("premium_years"),
    )
    level = np.where(year < years.to_numpy(), annual.to_numpy(), 0)
    if "post_level.level_years" not in rows.columns:
        return level
    rule = {
        key: rows[f"post_level.{key}"].to_numpy() for key in ("level_years", "policy_fee", "modal_loading")
    }
    tables = [projection.rates[AGE_TABLES + name] for name in projection.basis.age_tables]
    rates = _look_up(tables, _whole(rows["post_level.premium_rates"]), _whole(rows["issue_age"]), year)
    later = (rates * rows["face_amount"].to_numpy() / 1000 + rule["policy_fee"]) * (1 + rule["modal_loading"])
    return np.where(year < rule["level_years"], level, later)


def _look_up(
    tables: Sequence[Floats],
    positions: NDArray[np.int64],
    issue_age: NDArray[np.int64],
    year: NDArray[np.int64],
) -> Floats:
    rates = np.empty((len(year), len(positions)))
    for position in np.unique(positions):
        table, rows = tables[position], positions == position
        ages = np.minimum(issue_age[rows] + year, len(table) - 1)
        rates[:, rows] = table[ages, np.minimum(year, table.shape[1] - 1)]
    return rates


def _years_since_issue(rows: pl.DataFrame, on: date) -> Floats:
    """To the end of the valuation date: the policy months begun, less the unexpired days of the last."""
    issued, duration = pl.col("issue_date").cast(pl.Int32).cast(pl.Date), pl.col("_duration").cast(pl.Int64)
    start, end = (issued.dt.offset_by(pl.format("{}mo", months)) for months in (duration - 1, duration))
    unexpired = ((end - on).dt.total_days() - 1) / (end - start).dt.total_days()
    # Polars divides by a constant inexactly, which could move an anniversary into the year before it.
    return np.asarray(rows.select(duration - unexpired).to_series().to_numpy() / 12)


def _next_due(rows: pl.DataFrame, months_overdue: int) -> Floats:
    """The policy month of the first unpaid premium, no more than so many months ago."""
    dates = {key: rows[key].to_numpy() for key in ("premiums_paid_to", "issue_date", "_duration")}
    earliest = np.maximum(dates["_duration"] - months_overdue, 0)
    months = np.maximum(policy_month_of("premiums_paid_to", dates), earliest)
    apart = rows.select(_MONTHS_APART).to_series().to_numpy()
    return np.asarray(np.ceil(months / apart) * apart)


def _unpaid(net_premium: Floats, rows: pl.DataFrame) -> Floats:
    """The reserve takes each year's net premium as paid when the year began. This much of it is not."""
    first_unpaid, this_year = _next_due(rows, MONTHS_OF_ARREARS), (_whole(rows["_duration"]) - 1) // 12
    unpaid = np.zeros(len(rows))
    for year in (this_year - 1, this_year):
        months = np.clip(12 * (year + 1) - first_unpaid, 0, 12)
        unpaid += net_premium[np.maximum(year, 0), np.arange(len(rows))] * months / 12
    return unpaid


def _whole(column: pl.Series) -> NDArray[np.int64]:
    return column.cast(pl.Int64).to_numpy()
