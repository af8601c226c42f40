"""Black-Scholes prices of one-year calls on an index that starts at 1, from which caps are renewed."""

import math
from typing import NamedTuple

from seriatim_kernels import normal_cdf

NEWTON_STEPS = 4
LEAST_PRICE = 1e-5
"""A call that is worth less than this is not worth selling, and its strike is too far out to solve for."""


class Market(NamedTuple):
    forward: float
    volatility: float
    discount: float


def call_price(market: Market, strike: float) -> float:
    index_leg, strike_leg = _legs(market, math.log(strike / market.forward))
    return index_leg - strike_leg


def strike_at_price(market: Market, price: float, lowest: float) -> float:
    """Return the strike of the call that has this price, searching up from a lower strike.

    The log of the price is concave in the log of the strike, so Newton's method converges from any start.
    """
    position = math.log(lowest / market.forward)
    for _ in range(NEWTON_STEPS):
        position = min(position, 5 * market.volatility)
        index_leg, strike_leg = _legs(market, position)
        found = index_leg - strike_leg
        position += math.log(found / max(price, LEAST_PRICE)) * found / strike_leg
    return market.forward * math.exp(position)


def _legs(market: Market, position: float) -> tuple[float, float]:
    """Return the values of what a call receives and pays. `position` is the log of strike over forward."""
    forward, volatility, discount = market
    d1 = volatility / 2 - position / volatility
    value = discount * forward
    return value * normal_cdf(d1), value * math.exp(position) * normal_cdf(d1 - volatility)
