"""VM-20 Section 9.D.6: no term policy may count a profit from after its level period. Losses stay."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs import limits
from seriatim.inputs.inforce.policies import Policies

Floats = NDArray[np.float64]
PresentValues = Callable[[Policies, Floats], Floats]
"""Of each of some rows, at these discount factors by month."""

_KEEP_PROFIT, _INTEREST, _SHOCK_LAPSE, _LEVEL_YEARS = (
    f"post_level.{key}" for key in ("keep_profit", "interest", "shock_lapse", "level_years")
)


def without_post_level_profit(policies: Policies, present_values: PresentValues) -> Policies:
    """The rows, of which those that would make a profit all lapse when the level period ends.

    One that is past that already lapses on the valuation date. Each row's test is its own, and on one policy.
    """
    values = policies.numbers
    if _KEEP_PROFIT not in values:
        return policies
    level_months_left = 12 * values[_LEVEL_YEARS] - values["_duration"]
    tested = (values[_KEEP_PROFIT] == 0) & (values["_end_month"] > level_months_left)
    whole = policies.changed(policy_count=np.array(1.0))
    level = whole.changed(_end_month=level_months_left, _stop_month=level_months_left)

    profits = np.zeros(len(policies))
    for interest in np.unique(values[_INTEREST]):
        discount = (1 + interest) ** (-np.arange(limits.MONTHS + 1) / 12)
        chosen = tested & (values[_INTEREST] == interest)
        if len(rows := policies.where(chosen)):
            profits[rows] = present_values(whole.take(rows), discount)
        if len(rows := policies.where(chosen & (level_months_left > 0))):
            profits[rows] -= present_values(level.take(rows), discount)

    gains = profits > 0
    return policies.changed(
        **{_SHOCK_LAPSE: np.where(gains, 1.0, values[_SHOCK_LAPSE])},
        policy_count=np.where(gains & (level_months_left < 0), 0.0, values["policy_count"]),
    )
