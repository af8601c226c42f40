"""A general account of bonds, held at book value until they mature or the liabilities have run off.

Each month's spare cash buys a ladder of bonds at par. A shortfall is borrowed, and repaid before anything
more is bought. Coupons and maturities come at the end of the month.

Once the liabilities have run off, the bonds are sold, so that their gain or loss is borne. The date goes by
cash flows and not by contract terms, so that a negligible policy cannot move it. From then on the account
earns, borrows and is discounted at the new money rate, so the years that such a policy adds change nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, discount_factors

RUN_OFF_SHARE = 0.005  # Liabilities have run off when less than this share of their value is to come.


class Purchase(NamedTuple):
    months: int
    share: float
    coupon: Floats  # This is the monthly rate after defaults and expenses, by month of purchase and scenario.


class _Month(NamedTuple):
    """The account in one month. After the bonds have been sold, cash counts as negative debt."""

    debt: Floats
    bonds: Floats
    income: Floats
    value_before_sale: Floats
    closing_cash: Floats


@dataclass(frozen=True)
class BondAccount:
    ladder: Sequence[Purchase]
    borrowing: Floats
    portfolio_value: Floats  # This is the book value at the start of each month, through the last maturity.
    portfolio_income: Floats
    closing_year: NDArray[np.intp]

    @classmethod
    def of(
        cls, ladder: Sequence[Purchase], borrowing: Floats, value: Sequence[float], income: Sequence[float]
    ) -> Self:
        """Return an account that never borrows for less than new money earns (VM-20 section 7.E.2)."""
        months, scenarios = borrowing.shape
        rest = max(months - len(value), 0)
        values = np.pad(np.array(value, float), (0, rest + 1))
        incomes = np.pad(np.array(income, float), (0, rest))
        borrowing = np.maximum(borrowing, _new_money(ladder))
        return cls(ladder, borrowing, values, incomes, np.full(scenarios, months // 12))

    def for_liabilities(self, net_cashflow: Floats) -> Self:
        """Sell at the first year-end after which only a negligible share of the cash flows is to come."""
        new_money = _new_money(self.ladder)
        to_come = np.cumsum((discount_factors(new_money) * abs(net_cashflow))[::-1], axis=0)[::-1]
        closed = replace(self, closing_year=np.sum(to_come[:-1:12] >= RUN_OFF_SHARE * to_come[0], axis=0))
        return replace(closed, borrowing=np.where(closed._is_sold, new_money, self.borrowing))

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        values = [cash := np.full(self.borrowing.shape[1], starting_assets)]
        for count, month in enumerate(self._roll_forward(starting_assets, net_cashflow), 1):
            if count % 12 == 0:
                values.append(month.value_before_sale)
                cash = month.closing_cash
        return np.array([*values, cash])

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Average the rates on bonds and debt by their sizes, since their net amount may be almost zero."""
        growth = self.borrowing.copy()
        for rate, month in zip(growth, self._roll_forward(starting_assets, net_cashflow), strict=True):
            size = month.bonds + month.debt
            np.divide(month.bonds + month.income + month.debt * rate, size, out=rate, where=size > 1e-6)
        return growth

    def discount(self, prescribed: Floats | None = None) -> Floats:
        if (factors := prescribed) is None:
            cash_only = replace(self, portfolio_value=0 * self.portfolio_value)
            factors = 1 / cash_only.year_ends(1.0, np.zeros((len(self.borrowing), 1)))[:-1]
        held = np.minimum(np.arange(len(factors))[:, None], self.closing_year)
        since_sale = discount_factors(np.where(self._is_sold, self.borrowing, 1))[::12]
        factors = np.take_along_axis(factors, held, axis=0) * since_sale
        return np.vstack([factors, factors[-1]])

    def growth_until(
        self, year: NDArray[np.intp], starting_assets: float, net_cashflow: Floats
    ) -> tuple[Floats, Floats]:
        """Follow each month's cash, through the bonds that it buys or the debt that it repays, to `year`.

        The gain is what the starting portfolio brings beyond as much cash.
        """
        months, horizon = len(self.borrowing), 12 * np.minimum(year, self.closing_year)
        sold = year > self.closing_year
        in_debt = [month.debt > 0 for month in self._roll_forward(starting_assets, net_cashflow)]
        # `worth` is the value at the horizon of 1 at the start of a month, and `annuity` that of 1 at the
        # end of every month from then on. A later payment has its price in a sale, or else its book value.
        later = np.maximum(np.arange(months + self._longest_term + 1)[:, None] - horizon, 0)
        worth = np.where(sold, self._sale_discount, 1.0) ** later
        annuity = np.zeros_like(worth)
        for month in reversed(range(len(worth) - 1)):
            annuity[month] = annuity[month + 1] + worth[month + 1] * (sold | (month < horizon))
            if month >= months:
                continue
            invested = np.zeros(len(year))
            for term, share, coupon in self.ladder:
                end = month + term
                invested += share * (coupon[month] * (annuity[month] - annuity[end]) + worth[end])
            repaid = self.borrowing[month] * worth[month + 1]
            np.copyto(worth[month], np.where(in_debt[month], repaid, invested), where=month < horizon)

        value = self.portfolio_value
        gain = np.where(sold, self._portfolio_price, value[horizon]) - value[0] * worth[0]
        for month, proceeds in enumerate(self._portfolio_proceeds[:months]):
            gain += proceeds * worth[month + 1] * (month < horizon)
        growth = np.where(self._is_sold, self.borrowing, worth[:months] / worth[1 : months + 1])
        gain *= np.prod(growth, axis=0, where=self._is_sold & (np.arange(months)[:, None] < 12 * year))
        return growth, self._portfolio_share(starting_assets) * gain

    @property
    def _longest_term(self) -> int:
        return max(purchase.months for purchase in self.ladder)

    @property
    def _portfolio_proceeds(self) -> Floats:
        return self.portfolio_income - np.diff(self.portfolio_value)

    @cached_property
    def _is_sold(self) -> NDArray[np.bool_]:
        return np.arange(len(self.borrowing))[:, None] >= 12 * self.closing_year

    @cached_property
    def _sale_discount(self) -> Floats:
        """The sale discounts each month by this factor: the cost of borrowing in the month of the sale."""
        if not len(self.borrowing):
            return np.ones(len(self.closing_year))
        return 1 / self.borrowing[12 * self.closing_year - 1, np.arange(len(self.closing_year))]

    @cached_property
    def _portfolio_price(self) -> Floats:
        """The sale brings this for what remains of the whole starting portfolio."""
        price = np.zeros(len(self.closing_year))
        for month, proceeds in reversed(list(enumerate(self._portfolio_proceeds))):
            np.copyto(price, (price + proceeds) * self._sale_discount, where=month >= 12 * self.closing_year)
        return price

    def _portfolio_share(self, starting_assets: float | Floats) -> Floats:
        """Return the share of the portfolio that the starting assets hold. Anything beyond it is cash."""
        return np.asarray(np.clip(starting_assets / (self.portfolio_value[0] or np.inf), 0, 1))

    def _roll_forward(self, starting_assets: float | Floats, net_cashflow: Floats) -> Iterator[_Month]:
        scenarios, longest, value = self.borrowing.shape[1], self._longest_term, self.portfolio_value
        share = np.full(scenarios, self._portfolio_share(starting_assets))
        cash = starting_assets - share * value[0]
        bought, coupons = np.zeros((2, scenarios))
        maturing, last_coupons = np.zeros((2, longest, scenarios))  # These are ring buffers, by month.
        for month, flow in enumerate(net_cashflow):
            cash = cash + flow
            spare = np.maximum(cash, 0) * ~self._is_sold[month]
            debt = spare - cash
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
            value_before_sale = cash + bonds - repaid

            if month % 12 == 11 and len(selling := np.flatnonzero(self.closing_year == month // 12 + 1)):
                in_order = np.ix_((now + 1 + np.arange(longest)) % longest, selling)
                factors = self._sale_discount[selling] ** np.arange(1, longest + 1)[:, None]
                prices = maturing[in_order] * factors + last_coupons[in_order] * factors.cumsum(axis=0)
                cash[selling] += prices.sum(axis=0) + share[selling] * self._portfolio_price[selling]
                maturing[in_order] = last_coupons[in_order] = 0
                bought[selling] = coupons[selling] = share[selling] = 0
            yield _Month(debt, bonds, income, value_before_sale, cash)


def _new_money(ladder: Sequence[Purchase]) -> Floats:
    """Return the growth of a new purchase in its first month, by month and scenario."""
    return np.asarray(1 + sum(purchase.share * purchase.coupon for purchase in ladder))


def amortise(
    book_value: Floats, par_value: Floats, coupon_rate: Floats, months: NDArray[np.int64], costs: Floats
) -> tuple[Floats, Floats]:
    """Return a portfolio's book value at the start of each month, and its income after annual `costs`.

    Each bond earns the constant yield that takes its book value to par at maturity.
    """
    coupon = par_value * ((1 + coupon_rate / 2) ** (1 / 6) - 1)
    low, high = np.full(len(months), -0.3), np.full(len(months), 2.0)
    for _ in range(64):  # This many bisections exhaust the precision of a float.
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
