"""From a segment's total cash flows to its scenario reserves.

Cash flows are summed over policies first, because the greatest deficiency of a sum is not the sum of
the greatest deficiencies.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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


def reserve(
    standard: Standard,
    liabilities: Liabilities,
    ust_1y: Floats,
    starting_assets: float | None,
    spread: float,
    borrowing_spread: float,
) -> tuple[Floats, float]:
    """Scenario reserves, and the general account's starting assets: as given, or else solved for."""
    if standard == "pv":
        reserves = present_value_of_outgo(liabilities.net_cashflow, ust_1y, spread)
        solved = tail(reserves).cte - liabilities.opening_account
        return reserves, solved if starting_assets is None else starting_assets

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

    def scenario_reserves(general_account: float) -> Floats:
        assets = account.year_ends(general_account, net_cashflow) + liabilities.separate_account
        greatest_deficiency = np.max(-discount * assets, axis=0)
        reserves: Floats = np.maximum(assets[0] + greatest_deficiency, floor)
        return reserves

    if starting_assets is None:
        held = liabilities.opening_account
        total = _fixed_point(lambda assets: tail(scenario_reserves(assets - held)).cte)
        starting_assets = total - held
    return scenario_reserves(starting_assets), starting_assets


def present_value_of_outgo(net_cashflow: Floats, ust_1y: Floats, spread: float) -> Floats:
    months = len(net_cashflow)
    discount = _discount(monthly_growth(ust_1y[: max(months - 1, 0)], spread))[:months]
    present_value: Floats = 0.0 - np.sum(discount * net_cashflow, axis=0)
    return present_value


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
