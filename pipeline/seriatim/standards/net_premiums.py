"""Each policy's net premium reserve on the valuation date (VM-20 section 3), from its in-force row."""

from collections.abc import Collection
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.policies import (
    Policies,
    policies_by_product,
    policy_month_of,
    with_plan_and_segment,
)
from seriatim.inputs.net_premium_rules import NPR_TABLE, given_reserves
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.projection.model import Model, naming_the_policy
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir.treaties import retained_share
from seriatim_kernels.products.features.life import SINGLE
from seriatim_kernels.products.term import MONTHS_OF_ARREARS
from seriatim_kernels.reserves import net_premium as npr

Integers = NDArray[np.int64]

NET_PREMIUM_RESERVE, DEFERRED_PREMIUM = "net_premium_reserve", "due_and_deferred_premium"
ROWS_AT_ONCE = 4096
_MONTHS_APART = pl.col("premium_mode").fill_null(12).replace(SINGLE, 12)


def net_premium_reserves(model: Model, frame: pl.DataFrame, filed: Collection[str]) -> pl.DataFrame:
    """Return each row's segment, count, face amount, reserve and deferred premium, net of reinsurance.

    The reserve is null unless the row's plan has `npr`, or its segment is one of those that are `filed`.
    """
    segments = with_plan_and_segment(frame, model.basis)["_segment"]
    count, face, reserve, deferred = np.full((4, len(frame)), np.nan)
    for policies in policies_by_product(frame, model.basis, model.rates):
        rows, values, given = policies.positions, policies.numbers, given_reserves(policies)
        count[rows] = values["policy_count"] * retained_share(policies.formulas.inputs, values)
        face[rows] = count[rows] * fill_nan(values["face_amount"], 0)
        if NPR_INTEREST not in values:
            is_filed = policies.classification.where(lambda row: row.segment in filed)
            reserve[rows] = count[rows] * np.where(is_filed, given, np.nan)
            continue
        reserve[rows], deferred[rows] = count[rows] * fill_nan(given, 0), 0
        # A row in its last days of cover is in force, although it has no month left to project.
        is_in_force = (values["_duration"] > 0) & (values["policy_count"] > 0)
        by_formula = policies.where(is_in_force & np.isnan(given))
        for start in range(0, len(by_formula), ROWS_AT_ONCE):
            some = policies.take(by_formula[start : start + ROWS_AT_ONCE])
            rows, issued, basis = some.positions, some.values, _net_premium_basis(model, some)
            years = _years_since_issue(issued, model.basis.valuation_date)
            # Extracts often mark a paid-up policy by a date far past its expiry.
            paid_to = np.minimum(_next_due(issued, 0) / 12, _years_of_cover(model, issued))
            reserve[rows] = face[rows] * basis.reserve(years, paid_to)
            deferred[rows] = face[rows] * _deferred_premium(basis.net_premium, issued)
    amounts = {"policy_count": count, "face_amount": face, NET_PREMIUM_RESERVE: reserve}
    return pl.DataFrame({"segment": segments, **amounts, DEFERRED_PREMIUM: deferred}, nan_to_null=True)


def net_premium_schedule(model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the workings of one policy's reserve by policy year, before reinsurance and any floor."""
    [policy] = policies_by_product(frame, model.basis, model.rates)
    if NPR_INTEREST not in policy.numbers or not np.isnan(given_reserves(policy)).all():
        raise InputError(f"Policy {frame['policy_id'][0]} has no net premium reserve that npr works out.")
    basis, row = _net_premium_basis(model, policy), policy.values
    face = row["face_amount"][0]
    by_year = {
        "q": basis.q,
        "lapse_rate": basis.lapse_rate,
        "gross_premium": face * basis.gross_premium,
        "net_premium": face * basis.net_premium,
        "terminal_reserve": face * basis.terminal_reserve[1:],
    }
    schedule = pl.DataFrame({name: values[:, 0] for name, values in by_year.items()})
    return schedule.with_row_index("policy_year", 1).head(_years_of_cover(model, row)[0])


def _net_premium_basis(model: Model, policies: Policies) -> npr.NetPremiumBasis:
    """Return the basis over every year of cover from issue, whatever `projection_years` is."""
    rows, cover = policies.values, _years_of_cover(model, policies.values)
    positions, issue_age = _integers(rows[NPR_TABLE]), _integers(rows["issue_age"])
    year = np.arange(max(cover.max(), _integers(rows["_duration"]).max() // 12) + 1)[:, None]

    q = np.empty((len(year), len(rows)))
    for position in np.unique(positions):
        table, own = model.rates[model.basis.tables[position]], positions == position
        ages = np.minimum(issue_age[own] + year, len(table) - 1)
        q[:, own] = np.where(year < cover[own], table[ages, np.minimum(year, table.shape[1] - 1)], 0)
    premium = _guaranteed_premiums(model, policies, cover)
    premium = np.pad(premium, ((0, len(year) - len(premium)), (0, 0)))
    if len(gaps := np.argwhere(~np.isfinite(q + premium).T)):
        row, first = gaps[0].tolist()
        lacking = f"rate in {NPR_TABLE}" if np.isnan(q[first, row]) else "premium"
        raise RunError(
            f"policy {policies.frame['policy_id'][row]}: its net premium reserve needs every year since "
            f"issue, but there is no {lacking} for age {issue_age[row] + first}"
        )
    face = rows["face_amount"].to_numpy()
    return npr.net_premium_basis(q, premium / np.where(face > 0, face, 1), rows[NPR_INTEREST].to_numpy())


def _years_of_cover(model: Model, rows: pl.DataFrame) -> Integers:
    ages = np.array([len(model.rates[name]) for name in model.basis.tables])
    ages_left = ages[_integers(rows[NPR_TABLE])] - _integers(rows["issue_age"])
    return np.asarray(np.minimum(_integers(rows["term_years"]), ages_left))


def _guaranteed_premiums(model: Model, policies: Policies, cover: Integers) -> Floats:
    """Return the premiums that the product collects from issue, by policy year, at its guaranteed rates."""
    formulas, values = npr.premium_formulas(policies.formulas), policies.numbers
    if source := npr.not_fixed_at_issue(formulas):
        raise RunError(f"npr cannot value product {formulas.name}, whose premiums depend on {source}.")
    numbers = {key: each for key, each in values.items() if key in formulas.inputs or key.startswith("_")}
    for guaranteed in policies.formulas.with_role("guaranteed premium rates"):
        numbers |= dict.fromkeys(policies.formulas.with_role("current premium rates"), values[guaranteed])
    at_issue, months = np.array(0.0), 12 * cover.astype(np.float64)
    from_issue = replace(policies, formulas=formulas, numbers=numbers).with_numbers(
        premiums_paid_to=np.array(np.nan),
        _calendar=values["_calendar"] - values["_duration"],
        _duration=at_issue,
        _first_month=at_issue,
        _end_month=months,
        _stop_month=months,
    )
    rows = model.rows(from_issue)
    with naming_the_policy(from_issue):
        return get_backend().sums_by_policy_year(formulas, rows, "premiums")


def _years_since_issue(rows: pl.DataFrame, on: date) -> Floats:
    """Return the time from issue to the end of the valuation date, counting the days of the last month."""
    issued, duration = pl.col("issue_date").cast(pl.Int32).cast(pl.Date), pl.col("_duration").cast(pl.Int64)
    start, end = (issued.dt.offset_by(pl.format("{}mo", months)) for months in (duration - 1, duration))
    unexpired = ((end - on).dt.total_days() - 1) / (end - start).dt.total_days()
    # Polars divides by a constant inexactly, which could move an anniversary into the year before it.
    return np.asarray(rows.select(duration - unexpired).to_series().to_numpy() / 12)


def _next_due(rows: pl.DataFrame, months_overdue: int) -> Floats:
    """Return the policy month of the first unpaid premium that is at most `months_overdue` in arrears."""
    dates = {key: rows[key].to_numpy() for key in ("premiums_paid_to", "issue_date", "_duration")}
    earliest = np.maximum(dates["_duration"] - months_overdue, 0)
    months = np.maximum(policy_month_of("premiums_paid_to", dates), earliest)
    apart = rows.select(_MONTHS_APART).to_series().to_numpy()
    return np.asarray(np.ceil(months / apart) * apart)


def _deferred_premium(net_premium: Floats, rows: pl.DataFrame) -> Floats:
    """Return the unpaid part of the net premiums, which the reserve takes as paid when a year begins."""
    first_unpaid, this_year = _next_due(rows, MONTHS_OF_ARREARS), (_integers(rows["_duration"]) - 1) // 12
    unpaid = np.zeros(len(rows))
    for year in (this_year - 1, this_year):
        months = np.clip(12 * (year + 1) - first_unpaid, 0, 12)
        unpaid += net_premium[np.maximum(year, 0), np.arange(len(rows))] * months / 12
    return unpaid


def _integers(column: pl.Series) -> Integers:
    return column.cast(pl.Int64).to_numpy()
