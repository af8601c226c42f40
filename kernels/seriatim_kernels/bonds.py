"""A general account of bonds, held to maturity at book value.

Each month's spare cash buys a ladder of bonds at par. A shortfall is borrowed, and repaid before anything
more is bought. Coupons and maturities come at the end of the month.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets import Floats


class Purchase(NamedTuple):
    months: int
    share: float
    coupon: Floats
    """Monthly, after defaults and expenses, by month of purchase and scenario."""


class _Month(NamedTuple):
    debt: Floats
    bonds: Floats
    """Both during the month."""
    income: Floats
    closing_value: Floats


@dataclass(frozen=True)
class BondAccount:
    ladder: Sequence[Purchase]
    borrowing: Floats
    """Growth by month and scenario."""
    portfolio_value: Floats
    """The starting portfolio's book value at the start of each month, and at the end of the last."""
    portfolio_income: Floats

    @classmethod
    def of(
        cls, ladder: Sequence[Purchase], borrowing: Floats, value: Sequence[float], income: Sequence[float]
    ) -> "BondAccount":
        """Borrowing never costs less than new money earns: VM-20 section 7.E.2."""
        months = len(borrowing)
        new_money = sum(purchase.share * purchase.coupon for purchase in ladder)
        padded = [np.pad(np.array(monthly, float), (0, months + 1)) for monthly in (value, income)]
        return cls(ladder, np.maximum(borrowing, 1 + new_money), padded[0][: months + 1], padded[1][:months])

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        months = enumerate(self._roll_forward(starting_assets, net_cashflow), 1)
        opening = np.full(self.borrowing.shape[1], starting_assets)
        return np.array([opening, *(month.closing_value for count, month in months if count % 12 == 0)])

    def earned(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """The rates on bonds and debt are averaged by size, as their net amount may be next to nothing."""
        growth = self.borrowing.copy()
        for rate, month in zip(growth, self._roll_forward(starting_assets, net_cashflow), strict=True):
            size = month.bonds + month.debt
            np.divide(month.bonds + month.income + month.debt * rate, size, out=rate, where=size > 1e-6)
        return growth

    def discount(self) -> Floats:
        cash_only = BondAccount(
            self.ladder, self.borrowing, 0 * self.portfolio_value, 0 * self.portfolio_income
        )
        return 1 / cash_only.year_ends(1.0, np.zeros((len(self.borrowing), 1)))

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Follows each month's cash, through the bonds that it buys or the debt that it repays, to `year`.

        The gain is what the starting portfolio brings beyond as much cash.
        """
        months, horizon = len(self.borrowing), 12 * year
        in_debt = [month.debt > 0 for month in self._roll_forward(starting_assets, net_cashflow)]
        worth = np.ones((months + 1, len(year)))  # at the horizon, of 1 at the start of each month
        annuity = np.zeros_like(worth)  # of 1 at the end of each month from that one to the horizon
        for month in reversed(range(months)):
            annuity[month] = np.where(month < horizon, annuity[month + 1] + worth[month + 1], 0)
            invested = np.zeros(len(year))
            for term, share, coupon in self.ladder:
                end = min(month + term, months)
                invested += share * (coupon[month] * (annuity[month] - annuity[end]) + worth[end])
            repaid = self.borrowing[month] * worth[month + 1]
            np.copyto(worth[month], np.where(in_debt[month], repaid, invested), where=month < horizon)

        value = self.portfolio_value
        gain = value[horizon] - value[0] * worth[0]
        for month, proceeds in enumerate(self.portfolio_income - np.diff(value)):
            gain += proceeds * worth[month + 1] * (month < horizon)
        return worth[:-1] / worth[1:], self._portfolio_share(starting_assets) * gain

    def _portfolio_share(self, starting_assets: float | Floats) -> Floats:
        """Starting assets are a slice of the portfolio, or all of it and cash."""
        return np.asarray(np.clip(starting_assets / (self.portfolio_value[0] or np.inf), 0, 1))

    def _roll_forward(self, starting_assets: float | Floats, net_cashflow: Floats) -> Iterator[_Month]:
        scenarios, longest = self.borrowing.shape[1], max(purchase.months for purchase in self.ladder)
        share, value = self._portfolio_share(starting_assets), self.portfolio_value
        cash = np.full(scenarios, starting_assets - share * value[0])
        bought, coupons = np.zeros((2, scenarios))
        maturing, last_coupons = np.zeros((2, longest, scenarios))  # by month, wrapping round
        for month, flow in enumerate(net_cashflow):
            cash += flow
            spare, debt = np.maximum(cash, 0), np.maximum(-cash, 0)
            for term, part, coupon in self.ladder:
                par = part * spare
                income = par * coupon[month]
                maturing[(month + term - 1) % longest] += par
                last_coupons[(month + term - 1) % longest] += income
                coupons += income
            bought += spare
            bonds, income = bought + share * value[month], coupons + share * self.portfolio_income[month]

            now = month % longest
            repaid = maturing[now] + share * (value[month] - value[month + 1])
            cash = income + repaid - debt * self.borrowing[month]
            bought -= maturing[now]
            coupons -= last_coupons[now]
            maturing[now] = last_coupons[now] = 0
            yield _Month(debt, bonds, income, cash + bonds - repaid)


def amortise(
    book_value: Floats, par_value: Floats, coupon_rate: Floats, months: NDArray[np.int64], costs: Floats
) -> tuple[Floats, Floats]:
    """A portfolio's book value at the start of each month, and its income in it after annual `costs`.

    Each bond earns the constant yield that takes its book value to par at maturity.
    """
    coupon = par_value * ((1 + coupon_rate / 2) ** (1 / 6) - 1)
    low, high = np.full(len(months), -0.3), np.full(len(months), 2.0)
    for _ in range(64):
        rate = (low + high) / 2
        force = months * np.log1p(rate)
        annuity = np.divide(-np.expm1(-force), rate, out=months.astype(float), where=rate != 0)
        too_low = coupon * annuity + par_value * np.exp(-force) > book_value
        low, high = np.where(too_low, rate, low), np.where(too_low, high, rate)

    values, incomes = np.zeros((2, months.max()))
    for month in range(months.max()):
        interest = np.where(month + 1 == months, par_value + coupon - book_value, book_value * rate)
        values[month], incomes[month] = book_value.sum(), np.sum(interest - book_value * costs / 12)
        book_value = np.where(month + 1 < months, book_value + interest - coupon, 0)
    return values, incomes
