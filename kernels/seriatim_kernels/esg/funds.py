"""Compute the monthly total returns of four equity funds, three bond funds and two blends.

The parameters are from Tables 2, 4 to 6 and 9 of the Academy's supplement on its pre-packaged C-3 Phase II
scenarios (2005). Returns are indexed [month, scenario]; row 0 is the valuation date, and holds 0.
"""

import math
from typing import NamedTuple

import numpy as np

from seriatim_kernels.assets.accounts import Floats


class EquityFund(NamedTuple):
    """A fund's annual drift is 5.5% + reward * volatility + drag * volatility^2. Volatilities are annual."""

    target_volatility: float
    reversion: float
    volatility_of_volatility: float
    reward: float
    drag: float
    starting_volatility: float
    minimum_volatility: float
    maximum_volatility_before_shock: float
    maximum_volatility: float


class BondFund(NamedTuple):
    """A bond fund earns a benchmark yield and a spread, and loses by its duration when that yield rises."""

    benchmark: str
    spread: float
    duration: float
    volatility: float


BASE_DRIFT = 0.055

EQUITY_FUNDS = {
    "us": EquityFund(0.12515, 0.35229, 0.32645, 0.56, -0.9, 0.1476, 0.0305, 0.30, 0.7988),
    "intl": EquityFund(0.14506, 0.41676, 0.32634, 0.466, -0.9, 0.1688, 0.0354, 0.30, 0.4519),
    "small": EquityFund(0.16341, 0.3632, 0.35789, 0.67, -0.95, 0.2049, 0.0403, 0.40, 0.9463),
    "aggr": EquityFund(0.20201, 0.35277, 0.34302, 0.715, -1.0, 0.2496, 0.0492, 0.55, 1.1387),
}

BOND_FUNDS = {
    "money": BondFund("ust_3m", -0.00445, -0.07148, 0.0037),
    "itgvt": BondFund("ust_7y", -0.00153, 3.65043, 0.05239),
    "ltcorp": BondFund("ust_10y", 0.00704, 5.81293, 0.08282),
}

BLENDS = {"fixed": {"itgvt": 0.65, "ltcorp": 0.35}, "balanced": {"us": 0.60, "fixed": 0.40}}

FUNDS = (*EQUITY_FUNDS, *BOND_FUNDS, *BLENDS)

# Each row holds a shock's correlations with the shocks above it.
CORRELATIONS = {
    "us volatility": (),
    "us": (-0.249,),
    "intl volatility": (0.318, -0.046),
    "intl": (-0.082, 0.630, -0.157),
    "small volatility": (0.625, -0.123, 0.259, -0.063),
    "small": (-0.169, 0.829, -0.050, 0.515, -0.276),
    "aggr volatility": (0.309, -0.136, 0.236, -0.098, 0.377, -0.142),
    "aggr": (-0.183, 0.665, -0.074, 0.558, -0.180, 0.649, -0.284),
    "money": (0.023, -0.120, -0.066, -0.105, 0.034, -0.106, 0.026, 0.034),
    "itgvt": (0.075, 0.192, 0.034, 0.130, 0.028, 0.067, 0.006, -0.091, 0.047),
    "ltcorp": (0.080, 0.393, 0.044, 0.234, 0.054, 0.267, 0.045, -0.002, -0.028, 0.697),
}


def correlation_matrix() -> Floats:
    """Return the lower triangle of the eleven shocks' correlations."""
    lower_triangle = np.eye(len(CORRELATIONS))
    for row, correlations in enumerate(CORRELATIONS.values()):
        lower_triangle[row, :row] = correlations
    return lower_triangle


def equity_returns(
    fund: EquityFund, volatility_shocks: Floats, return_shocks: Floats, multiplier: float = 1
) -> Floats:
    """Return lognormal returns whose log volatility reverts to its target.

    The `multiplier` scales the volatility, and leaves the expected return as it is.
    """
    months, scenarios = return_shocks.shape
    returns = np.zeros((months + 1, scenarios))
    target, ceiling = math.log(fund.target_volatility), math.log(fund.maximum_volatility_before_shock)
    lowest, highest = math.log(fund.minimum_volatility), math.log(fund.maximum_volatility)
    level = np.full(scenarios, math.log(fund.starting_volatility))
    levels = fund.volatility_of_volatility * volatility_shocks
    for row in levels:  # This loop holds the GIL, so it does only what depends on the month before.
        reverted = np.minimum((1 - fund.reversion) * level + fund.reversion * target, ceiling)
        level = np.minimum(np.maximum(reverted + row, lowest), highest, out=row)
    volatility = np.exp(levels)
    drift = BASE_DRIFT + fund.reward * volatility + fund.drag * volatility * volatility
    drift += (1 - multiplier**2) * volatility**2 / 2
    returns[1:] = np.exp(drift / 12 + multiplier * volatility / math.sqrt(12) * return_shocks) - 1
    return returns


def bond_returns(fund: BondFund, yields: Floats, shocks: Floats) -> Floats:
    """Return a bond fund's returns. Income accrues on the opening yield, as in the Academy's workbook."""
    opening, closing = yields[:-1], yields[1:]
    income, price_loss = (opening + fund.spread) / 12, fund.duration * (closing - opening)
    returns = np.zeros_like(yields)
    returns[1:] = income - price_loss + fund.volatility * np.sqrt(opening) * shocks
    return returns
