"""Hedges on equity indices: the options and futures that are held, and a programme that trades futures.

Arrays are by month and scenario. Row t of a cash flow falls at the start of month t, and row t of a return
is earned over the month before. Every hedge is closed in the last row, when the liabilities end.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth

Instrument = Literal["put", "call", "future"]
VOLATILITIES = (0.02, 1.0)  # A price that implies a volatility outside this range is a mistake.


@dataclass(frozen=True)
class Position:
    """A position is a European option or a future on a price index, held on the valuation date."""

    instrument: Instrument
    index: str  # This scenario column has the index's total returns.
    units: float  # A short position is negative.
    index_level: float
    dividend_yield: float
    months: int
    strike: float
    market_value: float
    volatility: float = 0.0  # `calibrated` finds it. Values then follow from it, and not from `market_value`.

    def priced(self, level: Floats, ust_1y: Floats, month: NDArray[np.intp]) -> tuple[Floats, Floats]:
        """Return the whole position's price, and the holding of the index that moves as it does.

        An option has its Black-Scholes value, and a future its forward price.
        """
        years = (self.months - month[:, None]) / 12
        discount = (1 + ust_1y / 2) ** (-2 * years)
        forward = level * np.exp(-self.dividend_yield * years) / discount
        if self.instrument == "future":
            return self.units * forward, self.units * forward
        side = 1 if self.instrument == "call" else -1
        deviation = np.maximum(self.volatility * np.sqrt(years), 1e-12)  # At expiry, this gives the payoff.
        d1 = np.log(np.maximum(forward / self.strike, 1e-300)) / deviation + deviation / 2
        amount = side * self.units * discount
        exposure = amount * forward * _normal_cdf()(side * d1)
        return exposure - amount * self.strike * _normal_cdf()(side * (d1 - deviation)), exposure

    def calibrated(self, ust_1y: float) -> Self | None:
        """Return the position with the volatility that gives its market value, or None if none does."""

        def excess(volatility: float) -> float:
            today = np.array([[self.index_level]]), np.array([[ust_1y]]), np.arange(1)
            value, _ = replace(self, volatility=volatility).priced(*today)
            return (value.item() - self.market_value) / self.units

        if self.instrument == "future":
            return self
        low, high = VOLATILITIES
        # A market value that is rounded to the cent may fall just short of the least.
        if excess(low) > 0.01 / abs(self.units) or excess(high) < 0:
            return None
        while low < (middle := (low + high) / 2) < high:
            low, high = (middle, high) if excess(middle) < 0 else (low, middle)
        return replace(self, volatility=high)


@dataclass(frozen=True)
class Market:
    """A market has the indices' total returns and the 1-year yield, through the month when hedges close."""

    returns: Mapping[str, Floats]
    ust_1y: Floats

    def levels(self, position: Position) -> Floats:
        """Return the price index, which leaves out dividends, until the position expires or is closed."""
        growth = (1 + self.returns[position.index][1 : position.months + 1]) * math.exp(
            -position.dividend_yield / 12
        )
        return np.cumprod(np.vstack([np.full(growth.shape[1], position.index_level), growth]), axis=0)

    def run_off(self, positions: Iterable[Position]) -> tuple[Floats, Floats]:
        """Return the positions' cash flows, and their value at each year end after that day's cash flow."""
        cash, value = np.zeros_like(self.ust_1y), np.zeros_like(self.ust_1y[::12])
        for position in positions:
            last = len(levels := self.levels(position)) - 1
            is_future = position.instrument == "future"
            months = np.arange(last + 1) if is_future else np.append(np.arange(0, last, 12), last)
            prices, _ = position.priced(levels[months], self.ust_1y[months], months)
            if is_future:  # Variation margin settles each month's change.
                cash[1 : last + 1] += np.diff(prices, axis=0)
            else:
                cash[last] += prices[-1]
                value[: len(prices) - 1] += prices[:-1]
        return cash, value

    def exposure(self, positions: Iterable[Position]) -> Floats:
        """Return the holding of their index that moves as the positions do, in each month."""
        total = np.zeros_like(self.ust_1y)
        for position in positions:
            months = np.arange(len(levels := self.levels(position)[:-1]))
            total[months] += position.priced(levels, self.ust_1y[months], months)[1]
        return total


@dataclass(frozen=True)
class Futures:
    """Each month, a delta programme trades futures on one index until all its hedges meet the target.

    A future earns the index's total return less the 1-year yield, so a short one pays the risk premium.
    """

    target: Floats
    held: Floats  # The hedges that were held on the valuation date give this much of the target.
    returns: Floats
    ust_1y: Floats
    trading_cost: float
    holding_cost: float

    @property
    def position(self) -> Floats:
        position = self.target - self.held
        position[-1] = 0
        return position

    @property
    def gains(self) -> Floats:
        return _lagged(self.position[:-1] * self._excess_returns)

    @property
    def costs(self) -> Floats:
        return self.trading_cost * abs(self._trades) + self.holding_cost / 12 * abs(self.position)

    def target_weights(self, on_cash: Floats, scenarios: NDArray[np.intp]) -> Floats:
        """Return the weights on each month's target that come to these weights on the programme's cash.

        With the direction of every trade held fixed, gains and costs are linear in the target.
        """
        on_trades = -self.trading_cost * np.sign(self._trades[:, scenarios]) * on_cash
        weights = on_trades - self.holding_cost / 12 * np.sign(self.position[:, scenarios]) * on_cash
        weights[:-1] += on_cash[1:] * self._excess_returns[:, scenarios]
        weights[:-1] -= on_trades[1:] * (1 + self.returns[1:, scenarios])
        weights[-1] = 0
        return weights

    @property
    def _excess_returns(self) -> Floats:
        return 1 + self.returns[1:] - bond_equivalent_growth(self.ust_1y[:-1], 0)

    @property
    def _trades(self) -> Floats:
        """A position drifts with the index, and only the rest of its change is traded."""
        return self.position - _lagged(self.position[:-1] * (1 + self.returns[1:]))


def _lagged(at_month_ends: Floats) -> Floats:
    return np.pad(at_month_ends, ((1, 0), (0, 0)))


@cache
def _normal_cdf() -> Any:
    """Return the normal distribution function for arrays, which NumPy lacks."""
    from numba import vectorize

    return vectorize(["f8(f8)"])(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
