"""The general account: what any model of it must do, and the plainest model, a cash account."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def monthly_growth(bond_equivalent_yield: Floats, spread: float | Floats) -> Floats:
    """Half of the yield is earned in each six months."""
    return (1 + (bond_equivalent_yield + spread) / 2) ** (1 / 6)


def discount_factors(growth: Floats) -> Floats:
    """From each period's growth to the value now of 1 at each period's start, and at the last one's end."""
    return np.vstack([np.ones(growth.shape[1]), 1 / np.cumprod(growth, axis=0)])


class GeneralAccount(Protocol):
    """Arrays are by period and scenario. Each month's net cash flow comes at its start."""

    @property
    def closing_year(self) -> int | NDArray[np.intp]:
        """The year at whose end the account is wound up, in all scenarios or in each."""

    def backing(self, net_cashflow: Floats) -> Self:
        """Return the account as it is run for these cash flows: each month's, then one at the very end."""

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Return the statement value from year 0. Bonds add a last row: the last year's, after their sale."""

    def earned(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Each month's growth at the net asset earned rate."""

    def discount(self, prescribed: Floats | None = None) -> Floats:
        """Return the discount factor of each row of `year_ends`.

        Unless factors by year are prescribed, they follow additional assets that have no liabilities to pay.
        """

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Monthly growth and a gain, such that the statement value at each scenario's `year` is the
        starting assets and cash flows accumulated at that growth, plus the gain."""


@dataclass(frozen=True)
class CashAccount:
    """Earns, or borrows at, a rate that is set anew each month."""

    earning: Floats
    """Growth by month and scenario."""
    borrowing: Floats

    @classmethod
    def at(cls, ust_1y: Floats, spread: float, borrowing_spread: float) -> "CashAccount":
        earning = monthly_growth(ust_1y, spread)
        return cls(
            earning, earning if borrowing_spread == spread else monthly_growth(ust_1y, borrowing_spread)
        )

    @property
    def closing_year(self) -> int:
        return len(self.earning) // 12

    def backing(self, net_cashflow: Floats) -> Self:
        return self

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        return self._roll_forward(starting_assets, net_cashflow)[0]

    def earned(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        return self._roll_forward(starting_assets, net_cashflow)[1]

    def discount(self, prescribed: Floats | None = None) -> Floats:
        return discount_factors(self.earning)[::12] if prescribed is None else prescribed

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        return self.earned(starting_assets, net_cashflow), np.zeros(len(year))

    def _roll_forward(self, starting_assets: float | Floats, net_cashflow: Floats) -> tuple[Floats, Floats]:
        balance = np.full(self.earning.shape[1], starting_assets)
        year_ends, growth = [balance], self.earning.copy()
        for month, cash in enumerate(net_cashflow):
            balance = balance + cash
            np.copyto(growth[month], self.borrowing[month], where=balance < 0)
            balance *= growth[month]
            if month % 12 == 11:
                year_ends.append(balance)
        return np.array(year_ends), growth
