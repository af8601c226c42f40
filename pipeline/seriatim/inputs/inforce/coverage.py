"""Work out the months of the projection in which each row of the in-force is covered."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs.basis import EPOCH, Basis, Rates, is_closed
from seriatim.inputs.inforce.categoricals import Floats, fill_nan
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas
from seriatim_kernels.ir.rows import IN_TABLE


@np.errstate(over="ignore", invalid="ignore")  # The inputs may not have been checked yet.
def coverage(inputs: Mapping[str, Floats], formulas: Formulas, basis: Basis, rates: Rates) -> dict[str, Any]:
    """Return the months of the projection in which each row is in force.

    `_duration` counts the policy months begun by the valuation date. A row is in force from `_first_month`
    until before `_end_month`, and `_stop_month` is one later if it then matures. Coverage ends with the
    term, at the `_last_age` of the last life's table, or at `projection_years`, which sets `_cut_short`.
    """
    duration = months_begun(inputs["issue_date"], np.array(float((basis.valuation_date - EPOCH).days)))
    on = basis.valuation_date
    calendar = 12.0 * on.year + on.month - (on.day <= 15)
    if not formulas.has_cover:
        months = {"_last_age": -1.0, "_first_month": 0.0, "_end_month": 0.0, "_stop_month": 1.0}
        months["_calendar"] = calendar
        constants = {name: np.array(month) for name, month in months.items()}
        return {"_duration": duration, **constants, "_cut_short": np.array(False)}

    last_age = last_ages(inputs["mortality_table"], basis, rates)
    for key, rule in formulas.inputs.items():
        if rule.is_second_life:
            older_by = inputs["issue_age"] - inputs[str(rule.issue_age)]
            last_age = np.maximum(last_age, last_ages(inputs[key], basis, rates) + older_by)
    term = 12 * inputs["term_years"]
    first_month_at_last_age = np.fmax(np.fmax(12 * (last_age - inputs["issue_age"]), duration), 0)
    first, end = np.maximum(-duration, 0), np.fmin(term, first_month_at_last_age + 1) - duration

    horizon: Any = 12 * basis.projection_years if basis.projection_years else math.inf
    if basis.projection_years and ROLLED_MONTHS in inputs:  # A rolled row has used part of a year.
        horizon = horizon - fill_nan(inputs[ROLLED_MONTHS], 0) % 12
    cut_short, end = end > horizon, np.minimum(end, horizon)
    # The policies that are left when the projection ends mature then, if they have been issued.
    matures = ((term <= first_month_at_last_age) | cut_short) & (first < horizon)
    return {
        "_duration": duration,
        "_calendar": np.array(calendar),
        "_last_age": last_age,
        "_first_month": first,
        "_end_month": end,
        "_stop_month": end + matures if formulas.maturity else end,
        "_cut_short": cut_short,
    }


def last_ages(tables: Floats, basis: Basis, rates: Rates) -> Floats:
    """Return the age at which each row's closed table ends all cover, or an age past an open one's end."""
    ages = [
        len(rates[name]) + (-1 if is_closed(rates[name]) else 1) if name in rates else math.nan
        for name in basis.tables
    ]
    if (tables >= IN_TABLE).any():
        own, positions = basis.assumptions_at(tables)
        tables = fill_nan(positions + len(ages), tables)
        ages += np.concatenate([table.last_ages for table in own]).tolist()
    return np.asarray(np.array([*ages, math.nan]).take(fill_nan(tables, -1).astype(np.intp)))


def months_begun(issued: Floats, on: Floats) -> Floats:
    """Return how many policy months have begun by a date. Dates are day numbers, or NaN if missing."""
    if not on.ndim and (latest := issued.max()) - (earliest := issued.min()) < issued.size - 1:
        # There are fewer days than policies, so it is quicker to work out each day once.
        by_day = _months_between(np.arange(earliest, latest + 1), on)
        return np.asarray(by_day.take((issued - earliest).astype(np.intp)))
    return _months_between(issued, on)


def _months_between(issued: Floats, on: Floats) -> Floats:
    (issue_month, issue_day), (month, day) = _month_and_day(issued), _month_and_day(on)
    is_month_end = _month_and_day(on + 1)[0] > month
    return np.asarray((month - issue_month) / np.timedelta64(1, "M") + ((issue_day <= day) | is_month_end))


def _month_and_day(days: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    return months, dates - months
