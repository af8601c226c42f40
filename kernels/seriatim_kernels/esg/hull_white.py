"""Build risk-neutral paths: Hull-White rates that are fitted to a curve, and lognormal funds that earn them.

The short rate is x(t) plus a function of time, where dx = -a x dt + sigma dW and x(0) = 0. Each month draws x
and its integral from their joint normal distribution, so the paths have no error from the size of the step.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.esg.paths import correlate, draw_normals
from seriatim_kernels.esg.rates import TENORS, Points

DEFLATOR = "deflator"
MONTH = 1 / 12
COUPON_MONTHS = 6
LONGEST_TENOR = round(12 * max(TENORS.values()))


def zero_coupon_prices(curve: Points, months: int) -> Floats:
    """Return today's price of 1 that is paid in each month from 0, stripped from semiannual par yields.

    Par yields are straight between the curve's tenors and flat beyond them. The forward rate is level from
    one coupon date to the next. A price is NaN once the par yields imply one that is not positive.
    """
    tenors, yields = zip(*curve, strict=True)
    bills, coupons = np.arange(COUPON_MONTHS), np.arange(COUPON_MONTHS, months + COUPON_MONTHS, COUPON_MONTHS)
    prices, annuity = list((1 + np.interp(bills / 12, tenors, yields) / 2) ** (-bills / COUPON_MONTHS)), 0.0
    for coupon in np.interp(coupons / 12, tenors, yields) / 2:
        price = (1 - coupon * annuity) / (1 + coupon)
        prices.append(price if price > 0 else math.nan)
        annuity += prices[-1]
    return np.exp(np.interp(np.arange(months + 1), [*bills, *coupons], np.log(prices)))


@dataclass(frozen=True)
class HullWhite:
    """The risk-neutral generator. Volatilities are annual."""

    curve: Points
    seed: int
    mean_reversion: float
    rate_volatility: float
    funds: tuple[tuple[str, float], ...]  # Each fund has a name and a volatility.
    correlations: tuple[tuple[float, ...], ...]  # The short rate comes first, and then the funds.
    antithetic: bool

    def draw_of(self, scenario: int) -> int:
        """Return the number of a scenario's stream. An even scenario is the mirror of the one before it."""
        return (scenario + 1) // 2 if self.antithetic else scenario

    def paths(self, scenarios: Sequence[int], months: int, series: Iterable[str]) -> dict[str, Floats]:
        """Return each series by [month from 0, scenario]. No path depends on what else is asked for."""
        normals = draw_normals([*map(self.draw_of, scenarios)], months, self.seed, 1 + len(self.correlations))
        if self.antithetic:
            normals *= np.where(np.array(scenarios) % 2, 1, -1)
        x, integral = self._factor(normals[0], normals[1])
        prices = zero_coupon_prices(self.curve, months + LONGEST_TENOR)
        # This is the logarithm of the deflator, apart from its random part.
        fitted = np.log(prices) - self._variance(np.arange(len(prices), dtype=np.float64) * MONTH) / 2
        log_deflator = fitted[: months + 1, None] - integral

        def path(name: str) -> Floats:
            if name == DEFLATOR:
                return np.exp(log_deflator)
            if name in TENORS:
                return self._par_yields(round(12 * TENORS[name]), x, fitted)
            row, volatility = next((i, each) for i, (fund, each) in enumerate(self.funds, 1) if fund == name)
            shock = correlate(np.array(self.correlations), row, normals[1:])
            excess = volatility * math.sqrt(MONTH) * shock - volatility**2 * MONTH / 2
            return np.vstack([np.zeros(len(scenarios)), np.expm1(excess - np.diff(log_deflator, axis=0))])

        return {name: path(name) for name in series}

    def _factor(self, within_month: Floats, shocks: Floats) -> tuple[Floats, Floats]:
        """Return x and its integral from the valuation date, given two normals for each month."""
        a, sigma, duration = self.mean_reversion, self.rate_volatility, float(self._duration(MONTH))
        loading = sigma * (MONTH - duration) / a / math.sqrt(MONTH)  # The integral has this on the shock.
        added = loading * shocks + math.sqrt(float(self._variance(MONTH)) - loading**2) * within_month
        moves = sigma * math.sqrt(MONTH) * shocks - a * added
        x, integral = np.zeros((2, len(shocks) + 1, shocks.shape[1]))
        for month, move in enumerate(moves):
            x[month + 1] = math.exp(-a * MONTH) * x[month] + move
        integral[1:] = np.cumsum(duration * x[:-1] + added, axis=0)
        return x, integral

    def _par_yields(self, tenor: int, x: Floats, fitted: Floats) -> Floats:
        """Return the bond-equivalent par yield for this many months, from the model's prices of bonds."""

        def price(term: int) -> Floats:
            forward = fitted[term : term + len(x)] - fitted[: len(x)] + self._variance(term * MONTH) / 2
            return np.asarray(np.exp(forward[:, None] - self._duration(term * MONTH) * x))

        if tenor < COUPON_MONTHS:
            return 2 * (price(tenor) ** (-COUPON_MONTHS / tenor) - 1)
        annuity = sum(map(price, range(COUPON_MONTHS, tenor + 1, COUPON_MONTHS)))
        return 2 * (1 - price(tenor)) / annuity

    def _duration(self, years: float | Floats) -> Floats:
        """Return the fall in the logarithm of a bond's price for each unit that the short rate rises."""
        return -np.expm1(-self.mean_reversion * years) / self.mean_reversion

    def _variance(self, years: float | Floats) -> Floats:
        """Return the variance of the integral of x over this term."""
        a, duration = self.mean_reversion, self._duration(years)
        return (self.rate_volatility / a) ** 2 * (years - duration - a * duration**2 / 2)
