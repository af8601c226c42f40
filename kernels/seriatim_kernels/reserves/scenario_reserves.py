"""A segment's reserve on each scenario, and the weights that share its CTE among the policies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, GeneralAccount, discount_factors
from seriatim_kernels.assets.hedges import Futures
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.reserves.blend import Blend
from seriatim_kernels.reserves.cte import EQUALLY_LIKELY, Sample, tail, tail_shares
from seriatim_kernels.reserves.standards import STANDARDS

TOLERANCE = 1e-13


@dataclass(frozen=True)
class Liabilities:
    """Each of a segment's totals has a column for each scenario, or one that stands for all of them."""

    net_cashflow: Floats  # The rows are months.
    separate_account: Floats  # The rows are the valuation date and each year-end.
    cash_value: Floats

    @property
    def opening_account(self) -> float:
        return float(self.separate_account[0, 0])

    @property
    def monthly_flows(self) -> Floats:
        """This is the net cash flow, padded or cut to whole projection years."""
        months = 12 * (len(self.separate_account) - 1)
        return np.pad(self.net_cashflow[:months], ((0, max(months - len(self.net_cashflow), 0)), (0, 0)))

    @property
    def flows_with_residual(self) -> Floats:
        """These are the monthly flows, followed by what the last separate account leaves to the insurer."""
        flows, left = self.monthly_flows, self.separate_account[-1]
        whole = np.empty((len(flows) + 1, max(flows.shape[1], len(left))))
        whole[:-1], whole[-1] = flows, left
        return whole


@dataclass(frozen=True)
class Pool:
    """A pool is a segment's liabilities and their account, with a standard's discount and floor."""

    liabilities: Liabilities
    net_cashflow: Floats
    account: GeneralAccount
    discount: Floats
    floor: Floats
    pimr: float

    @classmethod
    def of(
        cls,
        standard: Standard,
        liabilities: Liabilities,
        account: GeneralAccount,
        ust_1y: Floats,
        pimr: float,
    ) -> Self:
        account = account.for_liabilities(liabilities.flows_with_residual)
        multiple = STANDARDS[standard].discount_multiple
        discount = account.discount(
            None if multiple is None else discount_factors(1 + multiple * ust_1y[::12])
        )
        floor = liabilities.cash_value if STANDARDS[standard].cash_value_floor else np.zeros(1) - pimr
        return cls(liabilities, liabilities.monthly_flows, account, discount, floor, pimr)

    def deficiencies(self, starting_assets: float) -> Floats:
        """Return the present value of the negative of both accounts, on each date of `year_ends`."""
        general = self.account.year_ends(starting_assets, self.net_cashflow)
        separate = self.liabilities.separate_account.take(np.arange(len(general)), axis=0, mode="clip")
        return -self.discount * (general + separate)


@dataclass(frozen=True)
class ScenarioReserves(Blend):
    """This is a segment's reserve on each scenario, with the workings that `tail_weights` needs."""

    by_scenario: Floats
    unfloored: Floats
    starting_assets: float
    growth: Floats  # Cash grew by this each month until the worst year, or a present value discounted by it.
    discount: Floats  # This factor discounts each scenario's greatest deficiency.
    through_year: NDArray[np.intp] | None  # That is measured here: after the worst year if bonds were sold.
    worst_year: NDArray[np.intp] | None  # A present value has none.
    floored: NDArray[np.bool_]
    adjustment: Floats  # This part of each reserve is due to the starting portfolio's yield, and to the PIMR.
    pimr: float = 0.0
    adjusted: "ScenarioReserves | None" = None
    error_factor: float = 1.0
    programme: Mapping[str, Futures] | None = None  # These are a best-efforts run's futures, by target.
    sample: Sample = EQUALLY_LIKELY
    strategy: str | None = None  # If the guardrail was tested, this investment strategy gave the most.
    pool: Pool | None = None  # A trace rolls this forward again. A present value has none.

    @property
    def outcomes(self) -> Floats:
        return self.by_scenario


def present_value(
    liabilities: Liabilities, growth: Floats, assets: float | None, level: float, sample: Sample
) -> ScenarioReserves:
    """Return the present value of the net outgo on each scenario, for a standard that holds no assets."""
    months = len(liabilities.net_cashflow)
    outgo = 0.0 - np.sum(discount_factors(growth)[:months] * liabilities.net_cashflow, axis=0)
    assets = tail(outgo, level, sample).cte - liabilities.opening_account if assets is None else assets
    none = np.zeros(len(outgo))
    return ScenarioReserves(
        outgo, outgo, assets, growth, none, None, None, none.astype(bool), none, sample=sample
    )


def scenario_reserves(
    standard: Standard,
    liabilities: Liabilities,
    account: GeneralAccount,
    ust_1y: Floats,
    starting_assets: float | None,
    pimr: float,
    sample: Sample = EQUALLY_LIKELY,
) -> ScenarioReserves:
    """Return each scenario's starting assets plus its greatest discounted deficiency, less the PIMR.

    This is the scenario reserve of VM-20 section 5.B, and of section 4.B.1 in VM-21 and VM-22. Starting
    assets that are None are solved for, so that with the separate account and less the PIMR they are the CTE.
    """
    pool, opening_account = Pool.of(standard, liabilities, account, ust_1y, pimr), liabilities.opening_account
    net_cashflow, account, discount, floor = pool.net_cashflow, pool.account, pool.discount, pool.floor
    years = np.minimum(np.arange(len(discount)), len(liabilities.separate_account) - 1)

    @lru_cache(maxsize=1)  # The search ends on the assets that are then held.
    def needed_on(general_account: float) -> tuple[Floats, NDArray[np.intp]]:
        deficiency = pool.deficiencies(general_account)
        return deficiency.max(axis=0) - deficiency[0], deficiency.argmax(axis=0)

    def shortfall_on(total: Floats) -> Floats:
        needed = np.maximum(needed_on(total[0] - opening_account)[0], floor + pimr)
        return tail(needed, STANDARDS[standard].level, sample).cte - total

    if starting_assets is None:
        starting_assets = float(find_root(shortfall_on)[0]) - opening_account
    needed, worst = needed_on(starting_assets)
    growth, gain = account.growth_until(worst, starting_assets, net_cashflow)
    floored, at_worst = needed - pimr < floor, discount[worst, np.arange(len(gain))]
    return ScenarioReserves(
        by_scenario=np.maximum(needed - pimr, floor),
        unfloored=needed - pimr,
        starting_assets=starting_assets,
        growth=growth,
        discount=at_worst,
        through_year=years[worst],
        worst_year=np.minimum(worst, account.closing_year),
        floored=floored,
        adjustment=np.where(floored, 0, -gain * at_worst - pimr),
        pimr=pimr,
        sample=sample,
        pool=pool,
    )


def deterministic_reserves(
    liabilities: Liabilities, benefits: Floats, account: GeneralAccount, pimr: float
) -> tuple[Floats, Floats]:
    """Return each scenario's deterministic reserve, and the present value of its benefits.

    The reserve is the assets that run off to exactly nothing, less the PIMR (VM-20 section 4.B). The benefits
    are discounted at the rates that those assets earn.
    """
    account = account.for_liabilities(liabilities.flows_with_residual)
    net_cashflow, discount = liabilities.monthly_flows, account.discount()[-1]

    def shortfall_on(general_account: Floats) -> Floats:
        left = account.year_ends(general_account, net_cashflow)[-1] + liabilities.separate_account[-1]
        return np.asarray(-discount * left)

    needed = find_root(shortfall_on, len(discount))
    paid = discount_factors(account.earned_growth(needed, net_cashflow))[: len(benefits)] * benefits
    return needed + liabilities.opening_account - pimr, paid.sum(axis=0)


def tail_weights(
    reserves: ScenarioReserves, level: float, assets_are_solved: bool
) -> tuple[NDArray[np.intp], dict[str, Floats], float]:
    """Return the tail's scenarios, each measure's weights in the CTE, and the part due to assets and PIMR.

    With the tail's scenarios, their worst years and the growth of assets all held fixed, the CTE is linear in
    the cash flows. A policy's share is then its own cash flows under the same weights.
    """
    scenarios, shares = tail_shares(reserves.by_scenario, level, reserves.sample)
    columns = np.arange(len(scenarios))
    accumulated = np.cumprod(np.vstack([np.ones(len(scenarios)), reserves.growth[:, scenarios]]), axis=0)
    separate_account = np.zeros_like(accumulated[::12])
    if reserves.through_year is None:
        none = separate_account[:1]
        return scenarios, {NET_CASHFLOW: -shares / accumulated, YEAR_END_ACCOUNT: none, CASH_VALUE: none}, 0.0

    floored, year = reserves.floored[scenarios], reserves.through_year[scenarios]
    shares, floor_shares = shares * ~floored, shares * floored
    discounted = shares * reserves.discount[scenarios]
    at_worst = discounted * accumulated[12 * year, columns]
    net_cashflow = -at_worst / accumulated * (np.arange(len(accumulated))[:, None] < 12 * year)
    separate_account[0] += shares
    separate_account[year, columns] -= discounted
    weights = {NET_CASHFLOW: net_cashflow, YEAR_END_ACCOUNT: separate_account, CASH_VALUE: floor_shares[None]}

    per_unit_of_assets = float(np.sum(shares - at_worst))
    adjustment = float(np.sum(shares * reserves.adjustment[scenarios]))
    if not assets_are_solved or per_unit_of_assets > 0.99:
        return scenarios, weights, per_unit_of_assets * reserves.starting_assets + adjustment
    # Solved assets are the reserve less the separate account, so each policy brings its own part of them.
    separate_account[0, 0] -= per_unit_of_assets
    scale = 1 / (1 - per_unit_of_assets)
    from_assets = scale * (adjustment + per_unit_of_assets * reserves.pimr)
    return scenarios, {measure: scale * each for measure, each in weights.items()}, from_assets


def find_root(shortfall_on: Callable[[Floats], Floats], count: int = 1) -> Floats:
    """Return the amount, such as of assets, that leaves no shortfall, for `count` separate problems at once.

    A shortfall falls by about 1 for each 1 that the amount rises, which suits the Illinois form of
    false position. The first loop brackets the root, and the second closes in on it.
    """
    other = np.zeros(count)
    latest = other_shortfall = shortfall_on(other)
    shortfall = shortfall_on(latest)
    while (farther := shortfall * np.sign(latest) > TOLERANCE * abs(latest)).any():
        other, other_shortfall = np.where(farther, [latest, shortfall], [other, other_shortfall])
        latest = np.where(farther, 2 * latest, latest)
        shortfall = shortfall_on(latest)
    while True:
        middle = (latest + other) / 2
        unsolved = (abs(shortfall) > TOLERANCE * abs(latest)) & (middle != latest) & (middle != other)
        if not unsolved.any():
            return latest
        guess = latest - shortfall * (latest - other) / np.where(unsolved, shortfall - other_shortfall, 1)
        between = (np.minimum(latest, other) < guess) & (guess < np.maximum(latest, other))
        guess = np.where(unsolved, np.where(between, guess, middle), latest)
        found = shortfall_on(guess)
        same_side = (found > 0) == (shortfall > 0)
        other, other_shortfall = np.where(same_side, [other, other_shortfall / 2], [latest, shortfall])
        latest, shortfall = guess, found
