"""A general account of bonds, held at book value until they mature or are sold.

Each month's spare cash buys a ladder of bonds at par. A shortfall is borrowed, and repaid before anything
more is bought. Coupons and maturities come at the end of the month. An account that sells also repays its
debt at each year-end, by selling the same share of every bond at its market value.

Once the liabilities have run off, the bonds are sold, so that their gain or loss is borne. The date goes by
cash flows and not by contract terms, so that a negligible policy cannot move it. From then on the account
earns, borrows and is discounted at the new money rate, so the years that such a policy adds change nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, repeat
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats, accumulate, discount_factors

RUN_OFF_SHARE = 0.005  # Liabilities have run off when less than this share of their value is to come.
GRADING_YEARS = 3  # Spreads and default costs reach their long-term values: VM-20 sections 9.F.1 and 9.F.8.

Columns = NDArray[np.intp] | slice


def ungraded(month: int | NDArray[np.intp]) -> Floats:
    """Return the share of the first year's spread or default cost that remains: 1, 2/3, 1/3 and then 0."""
    return np.asarray(np.maximum(1 - month // 12 / GRADING_YEARS, 0))


class Purchase(NamedTuple):
    months: int
    share: float
    coupon: Floats  # This is the monthly rate after defaults and expenses, by month of purchase and scenario.
    early_cost: float = 0.0  # This further monthly cost grades off by projection year, whenever it is bought.

    def streams(self, month: int) -> Iterator[tuple[int, Floats | float, float]]:
        """Yield the term, monthly amount and last repayment of each level stream that 1 of cash buys."""
        yield self.months, self.share * self.coupon[month], self.share
        for end in range(12 * GRADING_YEARS, month, -12) if self.early_cost else ():
            yield min(end - month, self.months), -self.share * self.early_cost / GRADING_YEARS, 0.0


class _Sale(NamedTuple):
    columns: Columns
    fraction: Floats
    kept: Floats  # This is the market value of the bonds that were not sold.


class _Month(NamedTuple):
    """This is the account in one month. After the closing sale, cash counts as negative debt."""

    debt: Floats
    bonds: Floats
    income: Floats
    value: Floats  # This is the statement value at the month's end, before any closing sale.
    closing_cash: Floats
    sale: _Sale | None


@dataclass(frozen=True)
class BondAccount:
    ladder: Sequence[Purchase]
    borrowing: Floats
    portfolio_value: Floats  # This is the book value at the start of each month, through the last maturity.
    portfolio_income: Floats
    closing_year: NDArray[np.intp]
    sells: bool = False
    portfolio_curve: Sequence[Purchase] = ()  # If it sells, new bonds like the portfolio's yield this much.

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
        to_come = accumulate(np.add, (discount_factors(new_money) * abs(net_cashflow))[::-1])[::-1]
        closed = replace(self, closing_year=np.sum(to_come[:-1:12] >= RUN_OFF_SHARE * to_come[0], axis=0))
        return replace(closed, borrowing=np.where(closed._is_sold, new_money, self.borrowing))

    def year_ends(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        values = [cash := np.full(self.borrowing.shape[1], starting_assets)]
        for count, month in enumerate(self._roll_forward(starting_assets, net_cashflow), 1):
            if count % 12 == 0:
                values.append(month.value)
                cash = month.closing_cash
        return np.array([*values, cash])

    def earned_growth(self, starting_assets: float | Floats, net_cashflow: Floats) -> Floats:
        """Average the rates on bonds and debt by their sizes, since their net amount may be almost zero."""
        growth = self.borrowing.copy()
        for rate, month in zip(growth, self._roll_forward(starting_assets, net_cashflow), strict=True):
            size = month.bonds + month.debt
            np.divide(month.bonds + month.income + month.debt * rate, size, out=rate, where=size > 1e-6)
        return growth

    def workings(self, starting_assets: float | Floats, net_cashflow: Floats) -> dict[str, Floats]:
        months = list(self._roll_forward(starting_assets, net_cashflow))
        opening = np.full(self.borrowing.shape[1], starting_assets)
        invested = np.array([opening, *(month.value for month in months), months[-1].closing_cash])
        debt, bonds, income = (np.array(each) for each in list(zip(*months, strict=True))[:3])
        income -= debt * (self.borrowing - 1)
        gains = np.diff(invested, axis=0) - np.pad(net_cashflow + income, ((0, 1), (0, 0)))
        gains[abs(gains) < 1e-12 * abs(invested).max(axis=0)] = 0  # Without a sale, this is only rounding.
        found = {"invested": invested, "bonds": bonds, "debt": debt}
        return found | {"investment_income": income, "realised_gains": gains}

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
        closed, history = year > self.closing_year, []
        rest = np.full(len(year), starting_assets, float)  # Later cash flows do not explain this much.
        for date, state in enumerate(self._roll_forward(starting_assets, net_cashflow), 1):
            history.append((state.debt > 0, state.sale))
            np.copyto(rest, np.where(closed, state.closing_cash, state.value), where=date == horizon)

        # These are values at the horizon: `worth` of 1 at the start of a month, `repaid` of 1 that a bond
        # repays just before, and `annuity` of a coupon of 1 on each later date. An unsold bond has its par.
        worth, repaid = (
            np.ones((months + 1, len(year))),
            np.ones((months + self._longest_term + 1, len(year))),
        )
        annuity = np.zeros_like(repaid)
        for month, (in_debt, sale) in reversed(list(enumerate(history))):
            date, is_open = month + 1, month < horizon
            repaid[date] = worth[date]
            if sale:
                counts = (is_open & (closed | (date < 12 * self.closing_year)))[sale.columns]
                sale = sale._replace(fraction=sale.fraction * counts)
                self._allow_for(sale, date, rest, repaid[date:], annuity[date:])
            annuity[month] = annuity[date] + repaid[date] * is_open
            invested = np.zeros(len(year))
            for term, coupon, par in self._streams(month):
                invested += coupon * (annuity[month] - annuity[month + term]) + par * repaid[month + term]
            saved = self.borrowing[month] * repaid[date]
            np.copyto(worth[month], np.where(in_debt, saved, invested), where=is_open)
            rest -= worth[month] * net_cashflow[month] * is_open

        growth = np.where(self._is_sold, self.borrowing, worth[:-1] / worth[1:])
        gain = (rest - starting_assets * worth[0]) * (self._portfolio_share(starting_assets) > 0)
        gain *= np.prod(growth, axis=0, where=self._is_sold & (np.arange(months)[:, None] < 12 * year))
        return growth, gain

    def _allow_for(self, sale: _Sale, date: int, rest: Floats, repaid: Floats, annuity: Floats) -> None:
        """Change the values of the payments from a sale's date on, since the buyer gets a part of them."""
        columns, fraction, kept = sale
        # Before a partial sale, 1 more of cash saves bonds with a price of 1. All those kept bring `rest`.
        cash = repaid[0, columns].copy()
        repaid[0, columns] = np.divide(rest[columns], kept, out=cash, where=(fraction > 0) & (fraction < 1))
        proceeds, first = fraction * cash, annuity[0, columns]
        discount, to_date = self._discounts(self.ladder, date, columns, self._longest_term)
        later = slice(1, self._longest_term + 1), columns
        repaid[later] = (1 - fraction) * repaid[later] + proceeds * discount
        annuity[later] = first - (1 - fraction) * (first - annuity[later]) - proceeds * to_date

    @property
    def _longest_term(self) -> int:
        return max(purchase.months for purchase in self.ladder)

    @cached_property
    def _is_sold(self) -> NDArray[np.bool_]:
        return np.arange(len(self.borrowing))[:, None] >= 12 * self.closing_year

    def _streams(self, month: int) -> Iterator[tuple[int, Floats | float, float]]:
        return chain.from_iterable(purchase.streams(month) for purchase in self.ladder)

    def _portfolio_share(self, starting_assets: float | Floats) -> Floats:
        """Return the share of the portfolio that the starting assets hold. Anything beyond it is cash."""
        return np.asarray(np.clip(starting_assets / (self.portfolio_value[0] or np.inf), 0, 1))

    def _discounts(self, curve: Sequence[Purchase], date: int, columns: Columns, months: int) -> Floats:
        """Return the price of 1 at the end of each month after a sale, and of 1 a month until then.

        An account that sells bootstraps them from the last month's par yields. Another uses its cost of debt.
        """
        if not self.sells:
            discount = self.borrowing[date - 1, columns] ** -np.arange(1.0, months + 1)[:, None]
            return np.array([discount, discount.cumsum(axis=0)])
        prices, annuity = np.empty((2, months, len(self.closing_year))), np.zeros(1)
        for month, rate in enumerate(islice(_interpolated(_par_yields(curve, date - 1)), months)):
            annuity = np.divide(1 + annuity, 1 + rate, out=prices[1, month])
            np.subtract(1, rate * annuity, out=prices[0, month])
        return prices

    def _sellers(self, date: int) -> Columns:
        return slice(None) if self.sells else np.flatnonzero(12 * self.closing_year == date)

    @cached_property
    def _portfolio_prices(self) -> Floats:
        """A sale at each year-end brings this for what remains of the whole starting portfolio."""
        prices = np.zeros((len(self.borrowing) // 12 + 1, len(self.closing_year)))
        proceeds = np.trim_zeros(self.portfolio_income - np.diff(self.portfolio_value), "b")
        for year, price in enumerate(prices[1 : (len(proceeds) + 11) // 12], 1):
            columns, later = self._sellers(12 * year), proceeds[12 * year :]
            discount, _ = self._discounts(self.portfolio_curve, 12 * year, columns, len(later))
            price[columns] = np.sum(later[:, None] * discount, axis=0)
        return prices

    def _sale(self, date: int, cash: Floats, share: Floats, due: Floats) -> tuple[_Sale, Floats] | None:
        """Return any sale at a year-end, and the cash after it. `due` holds `_roll_forward`'s buffers."""
        is_closing = 12 * self.closing_year == date
        is_short = self.sells & (cash < 0) & (date < 12 * self.closing_year)
        if not (is_closing | is_short).any():
            return None
        columns = self._sellers(date)
        values = self._discounts(self.ladder, date, columns, self._longest_term)
        first = date % self._longest_term  # The buffers start at this slot, and then wrap round.
        values[:, : self._longest_term - first] *= due[:, first:, columns]
        values[:, self._longest_term - first :] *= due[:, :first, columns]
        price = values.sum(axis=(0, 1)) + (share * self._portfolio_prices[date // 12])[columns]
        left, fraction = cash[columns] + price, 1.0 * (is_closing | is_short)[columns]
        np.divide(-cash[columns], price, out=fraction, where=is_short[columns] & (left > 0))
        cash = cash.copy()
        cash[columns] = np.where(fraction < 1, np.where(fraction > 0, 0, cash[columns]), left)
        return _Sale(columns, fraction, (1 - fraction) * price), cash

    def _roll_forward(self, starting_assets: float | Floats, net_cashflow: Floats) -> Iterator[_Month]:
        scenarios, longest, value = self.borrowing.shape[1], self._longest_term, self.portfolio_value
        share, bought, coupons = held = np.zeros((3, scenarios))
        maturing, last_coupons = due = np.zeros((2, longest, scenarios))  # These are ring buffers, by month.
        share += self._portfolio_share(starting_assets)
        cash = starting_assets - share * value[0]
        for month, flow in enumerate(net_cashflow):
            cash = cash + flow
            spare = np.maximum(cash, 0) * ~self._is_sold[month]
            debt = spare - cash
            for term, coupon, par in self._streams(month):
                income = spare * coupon
                maturing[(month + term - 1) % longest] += spare * par
                last_coupons[(month + term - 1) % longest] += income
                coupons += income
            bought += spare
            bonds, income = bought + share * value[month], coupons + share * self.portfolio_income[month]

            now, sale = month % longest, None
            repaid = maturing[now] + share * (value[month] - value[month + 1])
            cash = income + repaid - debt * self.borrowing[month]
            bought -= maturing[now]
            coupons -= last_coupons[now]
            due[:, now] = 0
            statement_value = cash + bonds - repaid

            if month % 12 == 11 and (found := self._sale(month + 1, cash, share, due)):
                sale, cash = found
                held[:, sale.columns] *= 1 - sale.fraction
                if self.sells:
                    due *= 1 - sale.fraction
                else:  # The closing sale takes every bond, and scattered columns are slow to read.
                    due[:, :, sale.columns] = 0
                after = cash + bought + share * value[month + 1]
                np.copyto(statement_value, after, where=month + 1 < 12 * self.closing_year)
            yield _Month(debt, bonds, income, statement_value, cash, sale)


def _new_money(ladder: Sequence[Purchase]) -> Floats:
    """Return the growth of a new purchase in its first month, by month and scenario."""
    early = ungraded(np.arange(len(ladder[0].coupon))[:, None])
    return np.asarray(1 + sum(each.share * (each.coupon - early * each.early_cost) for each in ladder))


def _par_yields(curve: Sequence[Purchase], month: int) -> dict[int, Floats]:
    """Return the coupon at each term. Rungs of the same term count by their shares."""
    by_term = {each.months: [rung for rung in curve if rung.months == each.months] for each in curve}
    return {
        term: np.average([rung.coupon[month] for rung in rungs], 0, [rung.share for rung in rungs])
        for term, rungs in by_term.items()
    }


def _interpolated(points: dict[int, Floats]) -> Iterator[Floats]:
    """Yield the rate at a term of 1, 2, 3... months: in a straight line between points, and level beyond."""
    last, rate = 0, points[min(points)]
    for term in sorted(points):
        step = (points[term] - rate) / (term - last)
        for _ in range(term - last):
            yield (rate := rate + step)
        last = term
    yield from repeat(rate)


def amortise(
    book_value: Floats,
    par_value: Floats,
    coupon_rate: Floats,
    months: NDArray[np.int64],
    expense: float,
    default_costs: Floats,
    early_costs: Floats,
) -> Floats:
    """Return a portfolio's book value at the start of each month, its net income, and its loss to defaults.

    Each bond earns the constant yield that takes its book value to par at maturity. The expense and the costs
    are annual shares of book value, and `early_costs` grade off.
    """
    coupon = par_value * ((1 + coupon_rate / 2) ** (1 / 6) - 1)
    low, high = np.full(len(months), -0.3), np.full(len(months), 2.0)
    for _ in range(64):  # This many bisections exhaust the precision of a float.
        rate = (low + high) / 2
        force = months * np.log1p(rate)
        annuity = np.divide(-np.expm1(-force), rate, out=months.astype(float), where=rate != 0)
        too_low = coupon * annuity + par_value * np.exp(-force) > book_value
        low, high = np.where(too_low, rate, low), np.where(too_low, high, rate)

    amounts = np.zeros((3, months.max()))
    for month in range(months.max()):
        interest = np.where(month + 1 == months, par_value + coupon - book_value, book_value * rate)
        costs = expense, default_costs + expense + ungraded(month) * early_costs
        before_defaults, income = (np.sum(interest - book_value * each / 12) for each in costs)
        amounts[:, month] = book_value.sum(), income, before_defaults - income
        book_value = np.where(month + 1 < months, book_value + interest - coupon, 0)
    return amounts
