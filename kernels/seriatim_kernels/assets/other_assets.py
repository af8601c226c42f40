"""Assets whose cash flows and values are known on each scenario, such as hedges and supplied projections."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, GeneralAccount


@dataclass(frozen=True)
class WithOtherAssets:
    """This general account also holds assets which it neither buys nor sells.

    Their opening value is a part of the starting assets, and `account` holds the rest. Whatever value they
    have at the end of the projection is realised. They change neither the discount rates nor the date on
    which bonds are sold. Each array has a column for each scenario, or one that stands for all of them.
    """

    account: GeneralAccount
    cash_flow: Floats  # This is received at the start of each month of the account's whole years.
    value: Floats  # The rows are the valuation date and each year-end, just before that day's cash flow.
    is_divisible: bool = False  # Starting assets below their opening value hold a pro rata slice of them.

    @property
    def closing_year(self) -> int | NDArray[np.intp]:
        return self.account.closing_year

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        return replace(self, account=self.account.for_liabilities(net_cashflow))

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        rest = self.account.year_ends(*self._rest(starting_assets, net_cashflow))
        return rest + self._share(starting_assets) * self.value.take(
            np.arange(len(rest)), axis=0, mode="clip"
        )

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        return self.account.earned_growth(*self._rest(starting_assets, net_cashflow))

    def workings(self, starting_assets: float | Floats, net_cashflow: Floats) -> dict[str, Floats]:
        found = self.account.workings(*self._rest(starting_assets, net_cashflow))
        received = found.get("other_assets_cashflow", 0) + self._share(starting_assets) * self.cash_flow
        return found | {"other_assets_cashflow": received}

    def discount(self, prescribed: Floats | None = None) -> Floats:
        return self.account.discount(prescribed)

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Add to the gain what these assets bring beyond as much cash."""
        rest, flows = self._rest(starting_assets, net_cashflow)
        growth, gain = self.account.growth_until(year, float(rest), flows)
        brought = np.full(len(year), -self.value[0, 0])
        for month, cash in enumerate(self.cash_flow):
            np.copyto(brought, (brought + cash) * growth[month], where=month < 12 * year)
        held = np.take_along_axis(self.value, np.minimum(year, len(self.value) - 1)[None], axis=0)[0]
        return growth, gain + self._share(starting_assets) * (brought + held)

    def _share(self, starting_assets: float | Floats) -> Floats:
        is_sliced = self.is_divisible and self.value[0, 0] > 0
        return np.asarray(np.clip(starting_assets / self.value[0, 0], 0, 1) if is_sliced else 1.0)

    def _rest(self, starting_assets: float | Floats, net_cashflow: Floats) -> tuple[Floats, Floats]:
        """Return the starting assets and the cash flows of `account`."""
        share = self._share(starting_assets)
        return starting_assets - share * self.value[0, 0], net_cashflow + share * self.cash_flow


@dataclass(frozen=True)
class WithLoans(WithOtherAssets):
    """This account's first month of outgo pays for the policy loans in force.

    That much of the starting assets is set aside, so that it does not go to a portfolio and leave a debt.
    """

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        outgo = np.zeros((len(net_cashflow), 1))
        outgo[0] = max(-net_cashflow[0].min(), 0)
        return replace(super().for_liabilities(net_cashflow), cash_flow=outgo[:-1], value=outgo[::12])
