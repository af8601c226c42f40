"""The Academy's growth factors and longer steps, as monthly returns and yields by [month, scenario]."""

import numpy as np

from seriatim.inputs.faults import Faults
from seriatim.inputs.scenarios.source import Floats

MONTHS_IN_STEP = {"monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}


def monthly_yields(yields: Floats, step: int) -> Floats:
    """A straight line from each yield to the next."""
    share = (np.arange(step) / step)[:, None]
    between = yields[:-1, None] + share * np.diff(yields, axis=0)[:, None]
    return np.vstack([between.reshape(-1, yields.shape[1]), yields[-1]])


def monthly_returns(factors: Floats, step: int, cumulative: bool) -> Floats:
    """Even growth within each step, under a row 0 of zeros."""
    growth = factors[1:] / factors[:-1] if cumulative else factors[1:]
    return np.vstack([np.zeros(factors.shape[1]), np.repeat(growth ** (1 / step) - 1, step, axis=0)])


def check_factors(file: str, factors: Floats, cumulative: bool, faults: Faults) -> None:
    """Catch a wrong `fund_values`: monthly factors jump around 1, and cumulative ones wander from it."""
    if len(factors) < 9 or factors.size < 60:
        return
    levels = np.log(np.maximum(factors[1:], 0.01))
    movement, distance = np.mean(np.diff(levels, axis=0) ** 2), np.mean(levels**2)
    if cumulative and movement > distance:
        faults.note(f'{file}: these factors look monthly, not cumulative; set fund_values = "monthly"')
    if not cumulative and 0 < movement < 0.4 * distance and distance > 0.03**2:
        faults.note(f'{file}: these factors look cumulative, not monthly; set fund_values = "cumulative"')
