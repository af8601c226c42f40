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

    def year_ends(self, starting_assets: float, net_cashflow: Floats) -> Floats:
        """The balance by year and scenario, from year 0. A month's cash arrives at its start."""
        balance = np.full(self.earning.shape[1], starting_assets)
        balances = [balance]
        for month, (cash, earning, borrowing) in enumerate(
            zip(net_cashflow, self.earning, self.borrowing, strict=True), start=1
        ):
            balance = balance + cash
            balance *= np.where(balance < 0, borrowing, earning)
            if month % 12 == 0:
                balances.append(balance)
        return np.array(balances)
