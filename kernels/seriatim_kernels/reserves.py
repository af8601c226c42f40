"""From a segment's total cash flows to its scenario reserves.

Cash flows are summed over policies first, because the greatest deficiency of a sum is not the sum of
the greatest deficiencies.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets import Floats, GeneralAccount, monthly_growth
from seriatim_kernels.cte import tail
from seriatim_kernels.interface.product import Standard

VM20_DISCOUNT_MULTIPLE = 1.05  # of the 1-year Treasury yield: VM-20 section 7.H.4
SOLVED_TO = 1e-13


@dataclass(frozen=True)
class Liabilities:
    """A segment's totals. Arrays have a column for each scenario, or one that stands for all."""

    net_cashflow: Floats
    """By month."""
    separate_account: Floats
    """At the valuation date and at the end of each projection year."""
    cash_value: Floats
    """At the valuation date."""

    @property
    def opening_account(self) -> float:
        return float(self.separate_account[0, 0])


@dataclass(frozen=True)
class Reserves:
    by_scenario: Floats
    starting_assets: float
    """The general account."""
    growth: Floats
    """By month and scenario: what the general account earned, or a present value was discounted at."""
    discount: Floats
    """By year and scenario, of a deficiency."""
    worst_year: NDArray[np.intp] | None
    """When each scenario's discounted deficiency is greatest. A present value has none."""
    floored: NDArray[np.bool_]
    """Where the reserve is the cash value."""


def reserve(
    standard: Standard,
    liabilities: Liabilities,
    ust_1y: Floats,
    starting_assets: float | None,
    spread: float,
    borrowing_spread: float,
) -> Reserves:
    """Scenario reserves, on starting assets that are given or else solved for."""
    if standard == "pv":
        months = len(liabilities.net_cashflow)
        growth = monthly_growth(ust_1y[: max(months - 1, 0)], spread)
        outgo = 0.0 - np.sum(_discount(growth)[:months] * liabilities.net_cashflow, axis=0)
        if starting_assets is None:
            starting_assets = tail(outgo).cte - liabilities.opening_account
        return Reserves(outgo, starting_assets, growth, growth[:0], None, np.zeros(len(outgo), bool))

    months = 12 * (len(liabilities.separate_account) - 1)
    ust_1y, net_cashflow = ust_1y[:months], liabilities.net_cashflow[:months]
    net_cashflow = np.pad(net_cashflow, ((0, months - len(net_cashflow)), (0, 0)))
    earning = monthly_growth(ust_1y, spread)
    account = GeneralAccount(
        earning, earning if borrowing_spread == spread else monthly_growth(ust_1y, borrowing_spread)
    )
    if standard == "vm20":
        discount, floor = _discount(1 + VM20_DISCOUNT_MULTIPLE * ust_1y[::12]), np.zeros(1)
    else:
        discount, floor = _discount(earning)[::12], liabilities.cash_value

    def reserves_on(general_account: float) -> Reserves:
        year_ends, growth = account.roll_forward(general_account, net_cashflow)
        assets = year_ends + liabilities.separate_account
        deficiency = -discount * assets
        needed = assets[0] + deficiency.max(axis=0)
        worst_year, floored = deficiency.argmax(axis=0), needed < floor
        return Reserves(np.maximum(needed, floor), general_account, growth, discount, worst_year, floored)

    if starting_assets is None:
        held = liabilities.opening_account
        starting_assets = _fixed_point(lambda total: tail(reserves_on(total - held).by_scenario).cte) - held
    return reserves_on(starting_assets)


def _discount(growth: Floats) -> Floats:
    """From each period's growth to the value now of 1 at each period's start, and at the last one's end."""
    return np.vstack([np.ones(growth.shape[1]), 1 / np.cumprod(growth, axis=0)])


def _fixed_point(reserve_on: Callable[[float], float]) -> float:
    """The total assets that equal the reserve computed on them.

    The reserve is never negative, and its excess over the assets falls as they rise, so there is one
    answer. The excess is nearly straight, which suits false position (in its Illinois form).
    """
    low, low_excess = 0.0, reserve_on(0.0)
    high = low_excess
    while (high_excess := reserve_on(high) - high) > SOLVED_TO * high:
        low, low_excess, high = high, high_excess, 2 * high
    latest, excess, other, other_excess = high, high_excess, low, low_excess
    while abs(excess) > SOLVED_TO * latest:
        guess = latest - excess * (latest - other) / (excess - other_excess)
        if not min(latest, other) < guess < max(latest, other):
            guess = (latest + other) / 2
            if guess in (latest, other):  # no number lies between them
                break
        guess_excess = reserve_on(guess) - guess
        if (guess_excess > 0) == (excess > 0):
            other_excess /= 2
        else:
            other, other_excess = latest, excess
        latest, excess = guess, guess_excess
    return latest
