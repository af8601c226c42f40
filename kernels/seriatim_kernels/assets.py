"""The general account: cash that earns, or borrows at, the 1-year Treasury yield plus a spread."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def monthly_growth(ust_1y: Floats, spread: float) -> Floats:
    """Yields are bond-equivalent: half is earned in each six months."""
    return (1 + (ust_1y + spread) / 2) ** (1 / 6)


@dataclass(frozen=True)
class GeneralAccount:
    earning: Floats
    """Growth by month and scenario."""
    borrowing: Floats

    def roll_forward(self, starting_assets: float, net_cashflow: Floats) -> tuple[Floats, Floats]:
        """The balance at each year end from year 0, and each month's growth. Cash comes at its start."""
        balance = np.full(self.earning.shape[1], starting_assets)
        year_ends, growth = [balance], self.earning.copy()
        for month, cash in enumerate(net_cashflow):
            balance = balance + cash
            np.copyto(growth[month], self.borrowing[month], where=balance < 0)
            balance *= growth[month]
            if month % 12 == 11:
                year_ends.append(balance)
        return np.array(year_ends), growth
