"""The projection months in which each row is in force, by its contract's terms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.coded import Floats, Mask, filled
from seriatim.inputs.mortality import is_closed
from seriatim.inputs.plans import EPOCH
from seriatim_kernels.formulas.graph import Formulas


@np.errstate(over="ignore", invalid="ignore")  # the inputs may not have been checked yet
def cover_of(inputs: Mapping[str, Floats], formulas: Formulas, basis: Basis, rates: Rates) -> dict[str, Any]:
    """`_duration`, `_last_age`, `_first_month`, `_end_month`, `_stop_month` and `_cut_short`.

    A row is in force from its first month until before its end month. It stops a month later if it matures.
    """
    duration = _months_begun(inputs["issue_date"], np.array(float((basis.valuation_date - EPOCH).days)))
    if not formulas.has_cover:
        months = {"_last_age": -1.0, "_first_month": 0.0, "_end_month": 0.0, "_stop_month": 1.0}
        cover = {name: np.array(month) for name, month in months.items()}
        return {"_duration": duration, **cover, "_cut_short": np.array(False)}

    last_ages = np.array(
        [*(_last_age(rates[name]) if name in rates else math.nan for name in basis.tables), math.nan]
    )
    last_age = last_ages.take(filled(inputs["mortality_table"], -1).astype(np.intp))
    term = 12 * inputs["term_years"]
    first_month_at_last_age = np.fmax(np.fmax(12 * (last_age - inputs["issue_age"]), duration), 0)
    first, end = np.maximum(-duration, 0), np.fmin(term, first_month_at_last_age + 1) - duration

    horizon = 12 * basis.projection_years if basis.projection_years else math.inf
    cut_short, end = end > horizon, np.minimum(end, horizon)
    # The policies left when the projection ends mature then, if they have been issued.
    matures = ((term <= first_month_at_last_age) | cut_short) & (first < horizon)
    return {
        "_duration": duration,
        "_last_age": last_age,
        "_first_month": first,
        "_end_month": end,
        "_stop_month": end + matures if formulas.maturity else end,
        "_cut_short": cut_short,
    }


def _last_age(table: Floats) -> int:
    """Return the age at which the table ends all cover.

    An open table ends none. Its age lies past the first that has no rate, so cover for life is refused there.
    """
    return len(table) - 1 if is_closed(table) else len(table) + 1


def is_projected(numbers: Mapping[str, Floats]) -> Mask:
    return (numbers["policy_count"] > 0) & (numbers["_first_month"] < numbers["_stop_month"])


def policy_month_of(key: str, numbers: Mapping[str, Floats]) -> Floats:
    """The first policy month that starts on or after a date; for a blank, the first that is projected."""
    if np.isnan(numbers[key]).all():
        return numbers["_duration"]
    return filled(_months_begun(numbers["issue_date"], numbers[key] - 1), numbers["_duration"])


def _months_begun(issued: Floats, on: Floats) -> Floats:
    """Policy months begun on or before a date. Dates are day numbers, and NaN if they are missing."""
    if not on.ndim and (latest := issued.max()) - (earliest := issued.min()) < issued.size - 1:
        # There are fewer days than policies.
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
