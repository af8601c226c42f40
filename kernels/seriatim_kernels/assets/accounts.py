"""The protocol of a general account, and its simplest model, a cash account."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def bond_equivalent_growth(annual_yield: Floats, spread: float | Floats) -> Floats:
    """Return a month's growth at a yield plus a spread, half of which is earned in each six months."""
    return (1 + (annual_yield + spread) / 2) ** (1 / 6)


def discount_factors(growth: Floats) -> Floats:
    """Return the present value of 1 at the start of each period, and at the end of the last."""
    return 1 / accumulate(np.multiply, np.vstack([np.ones(growth.shape[1]), growth]))


def accumulate(operation: np.ufunc, by_period: Floats) -> Floats:
    """Accumulate over the periods in place. NumPy's own goes down each column, which is much slower."""
    for before, this in pairwise(by_period):
        operation(before, this, out=this)
    return by_period


class GeneralAccount(Protocol):
    """This holds a segment's assets. Arrays are by period and scenario, and cash comes at a month's start."""

    @property
    def closing_year(self) -> int | NDArray[np.intp]:
        """The account is wound up at the end of this year, which may differ by scenario."""

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        """Return the account as it is run for these cash flows: each month's, then one at the very end."""

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Return the statement value at each year-end from 0. Bonds add a last row, after their sale."""

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Return each month's growth at the net asset earned rate."""

    def workings(self, starting_assets: float | Floats, net_cashflow: Floats) -> dict[str, Floats]:
        """Return the roll-forward by month, for a trace. `invested` also has the last rows of `year_ends`."""

    def discount(self, prescribed: Floats | None = None) -> Floats:
        """Return the discount factor of each row of `year_ends`.

        Unless factors by year are prescribed, they follow additional assets that have no liabilities to pay.
        """

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Return monthly growth and a gain that explain the statement value at each scenario's `year`.

        That value is the starting assets and the cash flows accumulated at the growth, plus the gain.
        """


@dataclass(frozen=True)
class CashAccount:
    """The balance grows by `earning` in each month, or by `borrowing` while it is negative."""

    earning: Floats
    borrowing: Floats

    @classmethod
    def at(cls, ust_1y: Floats, spread: float, borrowing_spread: float) -> Self:
        earning = bond_equivalent_growth(ust_1y, spread)
        is_same = borrowing_spread == spread
        return cls(earning, earning if is_same else bond_equivalent_growth(ust_1y, borrowing_spread))

    @property
    def closing_year(self) -> int:
        return len(self.earning) // 12

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        return self

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        return np.array(list(islice(self._balances(starting_assets, net_cashflow), 0, None, 12)))

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        growth, balances = self.earning.copy(), self._balances(starting_assets, net_cashflow)
        for month, (cash, balance) in enumerate(zip(net_cashflow, balances, strict=False)):
            np.copyto(growth[month], self.borrowing[month], where=balance + cash < 0)
        return growth

    def workings(self, starting_assets: float | Floats, net_cashflow: Floats) -> dict[str, Floats]:
        invested = np.array(list(self._balances(starting_assets, net_cashflow)))
        growth = self.earned_growth(starting_assets, net_cashflow)
        return {"invested": invested, "investment_income": (invested[:-1] + net_cashflow) * (growth - 1)}

    def discount(self, prescribed: Floats | None = None) -> Floats:
        return discount_factors(self.earning)[::12] if prescribed is None else prescribed

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        return self.earned_growth(starting_assets, net_cashflow), np.zeros(len(year))

    def _balances(self, starting_assets: float | Floats, net_cashflow: Floats) -> Iterator[Floats]:
        """Yield the opening balance, and then the balance at the end of each month."""
        yield (balance := np.full(self.earning.shape[1], starting_assets))
        for month, cash in enumerate(net_cashflow):
            balance = balance + cash
            balance *= np.where(balance < 0, self.borrowing[month], self.earning[month])
            yield balance
