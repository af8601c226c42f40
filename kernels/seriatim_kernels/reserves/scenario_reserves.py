"""A segment's reserve as a weighted sum of its cash flows, so that it can be shared among its policies.

With the tail scenarios, each one's worst year and the growth that assets had on it all held fixed, the
reserve is linear in the cash flows. A policy's share is then its own cash flows under the same weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, GeneralAccount, discount_factors
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.reserves.cte import tail, tail_shares

SOLVED_TO = 1e-13


def solve_assets(shortfall_on: Callable[[Floats], Floats], count: int = 1) -> Floats:
    """Solves `count` separate problems at once. A shortfall is a present value, and falls as assets rise.

    It is nearly straight, which suits false position (in its Illinois form).
    """
    other = np.zeros(count)
    latest = other_shortfall = shortfall_on(other)
    shortfall = shortfall_on(latest)
    while (farther := shortfall * np.sign(latest) > SOLVED_TO * abs(latest)).any():
        other, other_shortfall = np.where(farther, [latest, shortfall], [other, other_shortfall])
        latest = np.where(farther, 2 * latest, latest)
        shortfall = shortfall_on(latest)
    while True:
        middle = (latest + other) / 2
        unsolved = (abs(shortfall) > SOLVED_TO * abs(latest)) & (middle != latest) & (middle != other)
        if not unsolved.any():
            return latest
        guess = latest - shortfall * (latest - other) / np.where(unsolved, shortfall - other_shortfall, 1)
        between = (np.minimum(latest, other) < guess) & (guess < np.maximum(latest, other))
        guess = np.where(unsolved, np.where(between, guess, middle), latest)
        found = shortfall_on(guess)
        same_side = (found > 0) == (shortfall > 0)
        other, other_shortfall = np.where(same_side, [other, other_shortfall / 2], [latest, shortfall])
        latest, shortfall = guess, found


VM20_DISCOUNT_MULTIPLE = 1.05  # of the 1-year Treasury yield: VM-20 section 7.H.4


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

    @property
    def whole_years(self) -> Floats:
        """The net cash flow of every month of every projection year."""
        months = 12 * (len(self.separate_account) - 1)
        return np.pad(self.net_cashflow[:months], ((0, max(months - len(self.net_cashflow), 0)), (0, 0)))

    @property
    def to_the_end(self) -> Floats:
        """The same, and then whatever the last year-end's separate account leaves to the insurer."""
        flows, left = self.whole_years, self.separate_account[-1]
        whole = np.empty((len(flows) + 1, max(flows.shape[1], len(left))))
        whole[:-1], whole[-1] = flows, left
        return whole


@dataclass(frozen=True)
class Reserves:
    by_scenario: Floats
    starting_assets: float
    """The general account."""
    growth: Floats
    """By month and scenario: what cash earned until the worst year, or a present value was discounted at."""
    discount: Floats
    """Of each scenario's greatest deficiency."""
    through_year: NDArray[np.intp] | None
    """The year-end at which that is measured. It is after the worst year if bonds were sold in that year."""
    worst_year: NDArray[np.intp] | None
    """When each scenario's discounted deficiency is greatest. A present value has none."""
    floored: NDArray[np.bool_]
    """Where the reserve is the cash value."""
    adjustment: Floats
    """The part of each reserve that is due to the starting portfolio's own yield, and to the PIMR."""
    pimr: float = 0.0


def present_value(liabilities: Liabilities, growth: Floats, starting_assets: float | None) -> Reserves:
    """The `pv` standard, which holds no assets."""
    months = len(liabilities.net_cashflow)
    outgo = 0.0 - np.sum(discount_factors(growth)[:months] * liabilities.net_cashflow, axis=0)
    if starting_assets is None:
        starting_assets = tail(outgo).cte - liabilities.opening_account
    none = np.zeros(len(outgo))
    return Reserves(outgo, starting_assets, growth, none, None, None, none.astype(bool), none)


def scenario_reserves(
    standard: Standard,
    liabilities: Liabilities,
    account: GeneralAccount,
    ust_1y: Floats,
    starting_assets: float | None,
    pimr: float,
) -> Reserves:
    """On starting assets that are given or else solved for. VM-22's rule is VM-21's."""
    net_cashflow, held = liabilities.whole_years, liabilities.opening_account
    account = account.backing(liabilities.to_the_end)
    if standard == "vm20":
        prescribed = discount_factors(1 + VM20_DISCOUNT_MULTIPLE * ust_1y[::12])
        discount, floor = account.discount(prescribed), np.zeros(1) - pimr
    else:
        discount, floor = account.discount(), liabilities.cash_value
    years = np.minimum(np.arange(len(discount)), len(liabilities.separate_account) - 1)
    separate_account = liabilities.separate_account[years]

    def needed_on(general_account: float) -> tuple[Floats, NDArray[np.intp]]:
        assets = account.year_ends(general_account, net_cashflow) + separate_account
        deficiency = -discount * assets
        return assets[0] + deficiency.max(axis=0), deficiency.argmax(axis=0)

    def shortfall_on(total: Floats) -> Floats:
        return tail(np.maximum(needed_on(total[0] - held)[0], floor + pimr)).cte - total

    if starting_assets is None:
        starting_assets = float(solve_assets(shortfall_on)[0]) - held
    needed, worst = needed_on(starting_assets)
    growth, gain = account.growth_until(worst, starting_assets, net_cashflow)
    floored, at_worst = needed - pimr < floor, discount[worst, np.arange(len(gain))]
    return Reserves(
        by_scenario=np.maximum(needed - pimr, floor),
        starting_assets=starting_assets,
        growth=growth,
        discount=at_worst,
        through_year=years[worst],
        worst_year=np.minimum(worst, account.closing_year),
        floored=floored,
        adjustment=np.where(floored, 0, -gain * at_worst - pimr),
        pimr=pimr,
    )


def deterministic_reserves(
    liabilities: Liabilities, benefits: Floats, account: GeneralAccount, pimr: float
) -> tuple[Floats, Floats]:
    """For each scenario, the assets that run off to exactly nothing, less the PIMR (VM-20 section 4.B);
    and the present value of the benefits at the rates that those assets earn."""
    account = account.backing(liabilities.to_the_end)
    net_cashflow, discount = liabilities.whole_years, account.discount()[-1]

    def shortfall_on(general_account: Floats) -> Floats:
        left = account.year_ends(general_account, net_cashflow)[-1] + liabilities.separate_account[-1]
        return np.asarray(-discount * left)

    needed = solve_assets(shortfall_on, len(discount))
    paid = discount_factors(account.earned(needed, net_cashflow))[: len(benefits)] * benefits
    return needed + liabilities.opening_account - pimr, paid.sum(axis=0)


@dataclass(frozen=True)
class TailWeights:
    scenarios: NDArray[np.intp]
    """Positions of those in the tail, worst first. Each array has a column for each."""
    net_cashflow: Floats
    separate_account: Floats
    cash_value: Floats
    starting_assets: float
    """The part that is due to given assets earning more or less than the discount rate, and to the PIMR."""


def tail_weights(reserves: Reserves, level: float, assets_are_solved: bool) -> TailWeights:
    scenarios, shares = tail_shares(reserves.by_scenario, level)
    columns = np.arange(len(scenarios))
    accumulated = np.cumprod(np.vstack([np.ones(len(scenarios)), reserves.growth[:, scenarios]]), axis=0)
    separate_account = np.zeros_like(accumulated[::12])
    if reserves.through_year is None:
        return TailWeights(scenarios, -shares / accumulated, separate_account[:1], separate_account[:1], 0.0)

    floored, year = reserves.floored[scenarios], reserves.through_year[scenarios]
    shares, floor_shares = shares * ~floored, shares * floored
    discounted = shares * reserves.discount[scenarios]
    at_worst = discounted * accumulated[12 * year, columns]
    net_cashflow = -at_worst / accumulated * (np.arange(len(accumulated))[:, None] < 12 * year)
    separate_account[0] += shares
    separate_account[year, columns] -= discounted

    per_unit_of_assets = float(np.sum(shares - at_worst))
    adjustment = float(np.sum(shares * reserves.adjustment[scenarios]))
    if not assets_are_solved or per_unit_of_assets > 0.99:
        from_assets = per_unit_of_assets * reserves.starting_assets + adjustment
        return TailWeights(scenarios, net_cashflow, separate_account, floor_shares[None], from_assets)
    # Solved assets are the reserve less the separate account, so each policy brings its own part of them.
    separate_account[0, 0] -= per_unit_of_assets
    scale = 1 / (1 - per_unit_of_assets)
    from_assets = scale * (adjustment + per_unit_of_assets * reserves.pimr)
    return TailWeights(
        scenarios, scale * net_cashflow, scale * separate_account, scale * floor_shares[None], from_assets
    )
