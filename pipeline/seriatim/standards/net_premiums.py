"""Each policy's net premium reserve on the valuation date (VM-20 section 3), from its in-force row."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import (
    Policies,
    policies_by_product,
    policy_month_of,
    with_plan_and_segment,
)
from seriatim.inputs.net_premium_rules import given_reserves, valued_as
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.projection.model import Model
from seriatim.projection.totals import GROSS, NET
from seriatim.standards.guaranteed_terms import GuaranteedTerms
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.ir.rows import Indices
from seriatim_kernels.ir.treaties import retained_share, yrt_treaties
from seriatim_kernels.products import term, universal_life, whole_life
from seriatim_kernels.products.features.life import SINGLE
from seriatim_kernels.products.term import MONTHS_OF_ARREARS
from seriatim_kernels.reserves import net_premium as npr
from seriatim_kernels.reserves import secondary_guarantee as ulsg

NET_PREMIUM_RESERVE, DEFERRED_PREMIUM = "net_premium_reserve", "due_and_deferred_premium"
YRT_CREDIT = "yrt_credit"
ROWS_AT_ONCE = 4096
_COLUMNS = ("policy_count", "face_amount", NET_PREMIUM_RESERVE, DEFERRED_PREMIUM, YRT_CREDIT)


class _Reserves(NamedTuple):
    """These amounts are for one policy, before reinsurance."""

    reserve: Floats
    deferred_premium: Floats
    amount_at_risk: Floats
    cost_of_insurance: Floats  # This is for a year, per unit at risk.


def net_premium_reserves(model: Model, frame: pl.DataFrame, filed: Collection[str]) -> pl.DataFrame:
    """Return the rows of `net_premium_reserves_by_basis` that are net of reinsurance."""
    return net_premium_reserves_by_basis(model, frame, filed)[NET]


def net_premium_reserves_by_basis(
    model: Model, frame: pl.DataFrame, filed: Collection[str]
) -> dict[str, pl.DataFrame]:
    """Return each row's segment, count, face amount, reserve and deferred premium, net and gross.

    The reserve is null unless the row's plan has `npr`, or its segment is one of those that are `filed`.
    `yrt_credit` is what the treaties that are not projected have taken off it, if the row has any.
    """
    net, gross = np.full((2, len(_COLUMNS), len(frame)), np.nan)
    _, _, net_reserve, _, net_credit = net  # These are views, in the order of `_COLUMNS`.
    for policies in policies_by_product(frame, model.basis, model.rates):
        rows, values, inputs = policies.positions, policies.numbers, policies.formulas.inputs
        one, count = _gross_reserves(model, policies, filed), values["policy_count"]
        face = fill_nan(values["face_amount"], 0)
        per_policy = np.array(np.broadcast_arrays(1, face, one.reserve, one.deferred_premium, np.nan))
        gross[:, rows], net[:, rows] = count * per_policy, count * retained_share(inputs, values) * per_policy
        if yrt_treaties(inputs):
            value_of = partial(opening_value, policies)
            found = npr.yrt_credits(inputs, value_of, one.reserve, one.amount_at_risk, one.cost_of_insurance)
            whole, unprojected = (count * (values["_duration"] > 0) * each for each in found)
            net_reserve[rows] = np.maximum(net_reserve[rows] - whole, 0)
            net_credit[rows] = np.where(unprojected > 0, unprojected, np.nan)
    segments = with_plan_and_segment(frame, model.basis)["_segment"]
    return {
        basis: pl.DataFrame({"segment": segments, **dict(zip(_COLUMNS, each, strict=True))}, nan_to_null=True)
        for basis, each in {NET: net, GROSS: gross}.items()
    }


def net_premium_schedule(model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the workings of one policy's reserve, before reinsurance and any floor.

    They are by policy year, except for universal life, whose two reserves have a row each.
    """
    [policy] = policies_by_product(frame, model.basis, model.rates)
    if NPR_INTEREST not in policy.numbers or not np.isnan(given_reserves(policy)).all():
        raise InputError(f"Policy {frame['policy_id'][0]} has no net premium reserve that npr works out.")
    terms, product = GuaranteedTerms(model, policy), valued_as(policy.formulas)
    if product is universal_life:
        if policy.numbers["_duration"] <= 0:
            raise InputError(f"Policy {frame['policy_id'][0]} has no net premium reserve until it is issued.")
        workings = _both_guarantees(terms, *terms.universal_life(), terms.q(terms.cover))
        rows = pl.concat(map(pl.DataFrame, workings), how="diagonal").fill_nan(None)
        rows = rows.insert_column(0, pl.Series("guarantee", ["primary", "secondary"]))
        return rows.select(pl.exclude("reserve"), "reserve").drop_nulls("reserve")

    basis = terms.whole_life_basis() if product is whole_life else terms.term_basis()
    per_unit = {
        "gross_premium": basis.gross_premium,
        "net_premium": basis.net_premium,
        "terminal_reserve": basis.terminal_reserve[1:],
    }
    if isinstance(basis, npr.CommissionersBasis):
        per_unit |= {
            "modified_net_premium": basis.modified_net_premium,
            "deficiency_reserve": (basis.terminal_reserve - basis.basic_reserve)[1:],
        }
    elif product is not term:
        per_unit["cash_value"] = basis.cash_value
    by_year = {"q": basis.q, "lapse_rate": basis.lapse_rate}
    by_year |= {name: terms["face_amount"] * amounts for name, amounts in per_unit.items()}
    schedule = pl.DataFrame({name: values[:, 0] for name, values in by_year.items()})
    return schedule.with_row_index("policy_year", 1).head(int(terms.cover[0]))


def valued_by_formula(model: Model, policies: Policies) -> Iterator[tuple[Indices, GuaranteedTerms]]:
    """Yield the rows whose reserves `npr` works out, a few thousand at a time, after their positions."""
    values = policies.numbers
    # A row in its last days of cover is in force, although it has no month left to project.
    is_in_force = (values["_duration"] > 0) & (values["policy_count"] > 0)
    rows = policies.where(is_in_force & np.isnan(given_reserves(policies)))
    # A batch's arrays are as long as its longest cover, so similar covers go together.
    cover = np.broadcast_to(np.minimum(values["term_years"], 120 - values["issue_age"]), len(policies))
    rows = rows[np.argsort(cover[rows], kind="stable")]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = np.sort(rows[start : start + ROWS_AT_ONCE])
        yield some, GuaranteedTerms(model, policies.take(some))


def _gross_reserves(model: Model, policies: Policies, filed: Collection[str]) -> _Reserves:
    """Return the amounts that `npr` works out or the rows give. What neither does is NaN."""
    found, given = _Reserves(*np.full((4, len(policies)), np.nan)), given_reserves(policies)
    if NPR_INTEREST not in policies.numbers:
        is_filed = policies.classification.where(lambda row: row.segment in filed)
        found.reserve[:] = np.where(is_filed, given, np.nan)
        return found
    found.reserve[:], found.deferred_premium[:] = fill_nan(given, 0), 0
    value = _universal_life if valued_as(policies.formulas) is universal_life else _fixed_premiums
    for rows, terms in valued_by_formula(model, policies):
        for whole, part in zip(found, value(terms), strict=True):
            whole[rows] = part
    if len(failed := policies.where(~np.isfinite(found.reserve))):  # A total would skip it.
        policy = policies.frame["policy_id"][int(failed[0])]
        raise RunError(f"The net premium reserve of policy {policy} is not a number; check its charges.")
    return found


def _fixed_premiums(terms: GuaranteedTerms) -> _Reserves:
    """Value term or whole life, with the floors of section 3.D.1."""
    product, years, face = valued_as(terms.policies.formulas), terms.years_since_issue, terms["face_amount"]
    basis = terms.whole_life_basis() if product is whole_life else terms.term_basis()
    # Extracts often mark a paid-up policy by a date far past its expiry.
    paid_to = np.minimum(_next_due(terms, 0) / 12, np.ceil(years) if product is whole_life else terms.cover)
    reserve, at_risk = face * basis.reserve(years, paid_to), face
    additions = terms.policies.numbers.get("paid_up_additions.face_amount")
    if isinstance(basis, npr.CommissionersBasis) and additions is not None:
        reserve, at_risk = reserve + additions * basis.value_at(years, basis.single_premium), face + additions
    if product is not term:
        cash_value = terms.cash_value()
        reserve = np.maximum(reserve, cash_value)
        at_risk = at_risk - cash_value * (product is whole_life)
    deferred = face * _deferred_premium(basis.net_premium, terms)
    return _Reserves(reserve, deferred, at_risk, npr.in_year(basis.claims, years))


def _universal_life(terms: GuaranteedTerms) -> _Reserves:
    """Take the greater of the two reserves, with the floors of section 3.D.2. No premium is ever due."""
    (contract, now), q = terms.universal_life(), terms.q(terms.cover)
    primary, secondary = _both_guarantees(terms, contract, now, q)
    at_risk = npr.in_year(ulsg.death_benefit(contract, now.account), now.years) - now.account
    rate = npr.in_year(q, now.years)
    floor = np.maximum(terms.cash_value(), rate * at_risk * (now.month / 12 - now.years))
    guaranteed = np.where(now.years < contract.guarantee_years, secondary["reserve"], 0)
    reserve = np.maximum.reduce([primary["reserve"], guaranteed, floor])
    return _Reserves(reserve, 0 * reserve, at_risk, rate * npr.continuous_annuity(terms[NPR_INTEREST], 1.0))


def _both_guarantees(
    terms: GuaranteedTerms, contract: ulsg.Contract, now: ulsg.Position, q: Floats
) -> tuple[ulsg.Workings, ulsg.Workings]:
    primary = ulsg.primary_reserve(contract, now, q, terms[NPR_INTEREST])
    raised = fill_nan(terms["npr.secondary_interest"], npr.raised_interest(terms[NPR_INTEREST]))
    funded, materiality = primary["funding_ratio"], terms["npr.materiality"]
    return primary, ulsg.secondary_reserve(contract, now, q, raised, funded, materiality)


def _next_due(terms: GuaranteedTerms, months_overdue: int) -> Floats:
    """Return the policy month of the first unpaid premium that is at most `months_overdue` in arrears."""
    earliest, mode = np.maximum(terms["_duration"] - months_overdue, 0), terms["premium_mode"]
    months = np.maximum(policy_month_of("premiums_paid_to", terms.policies.numbers), earliest)
    apart = np.where(np.isnan(mode) | (mode == SINGLE), 12, mode)
    return np.asarray(np.ceil(months / apart) * apart)


def _deferred_premium(net_premium: Floats, terms: GuaranteedTerms) -> Floats:
    """Return the unpaid part of the net premiums, which the reserve takes as paid when a year begins."""
    first_unpaid, this_year = _next_due(terms, MONTHS_OF_ARREARS), (terms["_duration"] - 1) // 12
    unpaid = np.zeros(len(first_unpaid))
    for year in (this_year - 1, this_year):
        months = np.clip(12 * (year + 1) - first_unpaid, 0, 12)
        unpaid += npr.in_year(net_premium, year) * months / 12
    return unpaid
