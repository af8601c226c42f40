"""Catch values in the wrong units, while letting through any stress that someone might mean."""

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs.faults import Faults
from seriatim.inputs.scenarios.source import Floats, is_yield

YIELD_RANGE = (-0.5, 1.0)  # for any one month, exclusive
USUAL_YIELD_RANGE = (-0.2, 0.3)  # for the median
HIGHEST_RETURN = 3.0
HIGHEST_USUAL_RETURN = 0.2


def impossible_values(name: str, is_fund: bool, values: Floats) -> list[tuple[NDArray[np.bool_], str]]:
    """The values that break each rule, and what to tell the user."""
    if is_fund:
        mend = "give the month's total return as a decimal, such as 0.012 for 1.2%"
        return [
            (values < -1, f"is a return below -100%, so perhaps a percent; {mend}"),
            (values > HIGHEST_RETURN, f"is a return above 300%, so perhaps a percent or an index; {mend}"),
        ]
    if is_yield(name):
        outside = (values <= YIELD_RANGE[0]) | (values >= YIELD_RANGE[1])
        return [(outside, "looks like a percent; give yields as decimals, such as 0.0425 for 4.25%")]
    return []


def check_units(where: str, name: str, is_fund: bool, path: Floats, faults: Faults) -> None:
    """Judge a series as a whole, since 0.9 could be one month's return but not every month's."""
    sample = path[:, :1000]
    if is_fund:
        returns = sample[1:]
        enough = len(returns) >= 6 or len(np.unique(returns)) >= 10
        if enough and np.mean(returns > HIGHEST_USUAL_RETURN) > 0.75:
            faults.note(
                f"{where}: a typical monthly return is {np.median(returns):.4g}, so these look like growth "
                "factors or percents; give returns as decimals, such as 0.012 for 1.2% or a factor of 1.012"
            )
    elif is_yield(name) and not USUAL_YIELD_RANGE[0] <= np.median(sample) <= USUAL_YIELD_RANGE[1]:
        faults.note(
            f"{where}: a typical yield is {np.median(sample):.4g}, so these look like percents; "
            "give yields as decimals, such as 0.0425 for 4.25%"
        )
