"""Each policy's net premium reserve on the valuation date, from its row of the in-force."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.categoricals import filled
from seriatim.inputs.inforce.policies import Policies, policies_by_product, policy_month_of, with_membership
from seriatim.inputs.net_premium_rules import NPR_INTEREST, NPR_TABLE, given_reserves
from seriatim.projection.model import Model, retained_count
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.products.features.life import SINGLE
from seriatim_kernels.products.term import MONTHS_OF_ARREARS
from seriatim_kernels.reserves.net_premium import (
    NetPremiumBasis,
    annual_premiums,
    net_premium_basis,
    not_fixed_at_issue,
    premium_formulas,
)

NET_PREMIUM_RESERVE, DEFERRED_PREMIUM = "net_premium_reserve", "due_and_deferred_premium"

ROWS_AT_ONCE = 4096


_GUARANTEED_RATES = "post_level.guaranteed_premium_rates"

_MONTHS_APART = pl.col("premium_mode").fill_null(12).replace(SINGLE, 12)


def net_premium_reserves(projection: Model, cells: pl.DataFrame, filed: Collection[str]) -> pl.DataFrame:
    """Return each row's reserve, net of reinsurance, or null where it is not asked for.

    A row's own amount counts if its plan has `npr`, or its segment is one of those that are `filed`.
    """
    members = with_membership(cells, projection.basis)
    count, face, reserve, deferred = np.full((4, len(cells)), np.nan)
    for policies in policies_by_product(cells, projection.basis, projection.rates):
        rows, values, given = policies.positions, policies.numbers, given_reserves(policies)
        count[rows] = retained_count(policies)
        face[rows] = count[rows] * filled(values["face_amount"], 0)
        if NPR_INTEREST not in values:
            is_filed = policies.members.where(lambda member: member.segment in filed)
            reserve[rows] = count[rows] * np.where(is_filed, given, np.nan)
            continue
        reserve[rows], deferred[rows] = count[rows] * filled(given, 0), 0
        # Rows in their last days of cover are among these, though they have no month left to project.
        by_formula = policies.where(
            np.isnan(given) & (values["_duration"] > 0) & (values["policy_count"] > 0)
        )
        for start in range(0, len(by_formula), ROWS_AT_ONCE):
            some = policies.take(by_formula[start : start + ROWS_AT_ONCE])
            rows, issued, basis = some.positions, some.values, _basis_of(projection, some)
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


def net_premium_schedule(projection: Model, cells: pl.DataFrame) -> pl.DataFrame:
    """Of one row, by policy year: for one policy, before reinsurance and before any floor."""
    [policy] = policies_by_product(cells, projection.basis, projection.rates)
    if NPR_INTEREST not in policy.numbers or not np.isnan(given_reserves(policy)).all():
        raise InputError(f"Policy {cells['policy_id'][0]} has no net premium reserve that npr works out.")
    basis, row = _basis_of(projection, policy), policy.values
    face = row["face_amount"][0]
    by_year = {
        "q": basis.q,
        "lapse_rate": basis.lapse_rate,
        "gross_premium": face * basis.gross_premium,
        "net_premium": face * basis.net_premium,
        "terminal_reserve": face * basis.terminal_reserve[1:],
    }
    schedule = pl.DataFrame({name: values[:, 0] for name, values in by_year.items()})
    return schedule.with_row_index("policy_year", 1).head(_years_of_cover(projection, row)[0])


def _basis_of(projection: Model, policies: Policies) -> NetPremiumBasis:
    """Return the basis over every year of cover from issue, whatever `projection_years` is."""
    rows, tables = policies.values, [projection.rates[name] for name in projection.basis.tables]
    positions, issue_age = _whole(rows[NPR_TABLE]), _whole(rows["issue_age"])
    cover = _years_of_cover(projection, rows)
    year = np.arange(max(cover.max(), _whole(rows["_duration"]).max() // 12) + 1)[:, None]

    q = np.where(year < cover, _look_up(tables, positions, issue_age, year), 0)
    premium = _guaranteed_premiums(projection, policies, cover)
    premium = np.pad(premium, ((0, len(year) - len(premium)), (0, 0)))
    if len(gaps := np.argwhere(~np.isfinite(q + premium).T)):
        row, first = gaps[0].tolist()
        lacking = f"rate in {NPR_TABLE}" if np.isnan(q[first, row]) else "premium"
        raise RunError(
            f"policy {policies.frame['policy_id'][row]}: its net premium reserve needs every year since "
            f"issue, but there is no {lacking} for age {issue_age[row] + first}"
        )
    face = rows["face_amount"].to_numpy()
    return net_premium_basis(q, premium / np.where(face > 0, face, 1), rows[NPR_INTEREST].to_numpy())


def _years_of_cover(projection: Model, rows: pl.DataFrame) -> NDArray[np.int64]:
    ages = np.array([len(projection.rates[name]) for name in projection.basis.tables])
    ages_left = ages[_whole(rows[NPR_TABLE])] - _whole(rows["issue_age"])
    return np.asarray(np.minimum(_whole(rows["term_years"]), ages_left))


def _guaranteed_premiums(projection: Model, policies: Policies, cover: NDArray[np.int64]) -> Floats:
    """Return the premiums that the product collects from issue, by policy year, at its guaranteed rates."""
    formulas, values = premium_formulas(policies.formulas), policies.numbers
    if source := not_fixed_at_issue(formulas):
        raise RunError(
            f"The premiums of product {formulas.name} depend on {source}, so npr cannot value them."
        )
    numbers = {key: each for key, each in values.items() if key in formulas.inputs or key.startswith("_")}
    if _GUARANTEED_RATES in values:
        numbers["post_level.premium_rates"] = values[_GUARANTEED_RATES]
    at_issue, months = np.array(0.0), 12 * cover.astype(np.float64)
    from_issue = replace(policies, formulas=formulas, numbers=numbers).changed(
        premiums_paid_to=np.array(np.nan),
        _duration=at_issue,
        _first_month=at_issue,
        _end_month=months,
        _stop_month=months,
    )
    return annual_premiums(formulas, projection.rows(from_issue))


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
