"""Assets whose cash flows and values are known on each scenario, such as hedges and supplied projections."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, GeneralAccount


@dataclass(frozen=True)
class WithOtherAssets:
    """A general account that also holds assets which it neither buys nor sells.

    Their opening value is a part of the starting assets, and `account` holds the rest. Whatever value they
    have at the end of the projection is realised. They change neither the discount rates nor the date on
    which bonds are sold. Each array has a column for each scenario, or one that stands for all of them.
    """

    account: GeneralAccount
    cash_flow: Floats  # This is received at the start of each month of the account's whole years.
    value: Floats  # The rows are the valuation date and each year-end, just before that day's cash flow.

    @property
    def closing_year(self) -> int | NDArray[np.intp]:
        return self.account.closing_year

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        return replace(self, account=self.account.for_liabilities(net_cashflow))

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        rest = self.account.year_ends(starting_assets - self._opening_value, net_cashflow + self.cash_flow)
        return rest + self.value.take(np.arange(len(rest)), axis=0, mode="clip")

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        return self.account.earned_growth(
            starting_assets - self._opening_value, net_cashflow + self.cash_flow
        )

    def discount(self, prescribed: Floats | None = None) -> Floats:
        return self.account.discount(prescribed)

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Add to the gain what these assets bring beyond as much cash."""
        rest, flows = starting_assets - self._opening_value, net_cashflow + self.cash_flow
        growth, gain = self.account.growth_until(year, rest, flows)
        brought = np.full(len(year), -self._opening_value)
        for month, cash in enumerate(self.cash_flow):
            np.copyto(brought, (brought + cash) * growth[month], where=month < 12 * year)
        held = np.take_along_axis(self.value, np.minimum(year, len(self.value) - 1)[None], axis=0)[0]
        return growth, gain + brought + held

    @property
    def _opening_value(self) -> float:
        return float(self.value[0, 0])
