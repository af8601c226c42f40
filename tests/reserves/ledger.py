"""The bond model in plain Python, for one scenario, keeping every bond by itself."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


def a_month_at(annual):
    return (1 + annual / 2) ** (1 / 6) - 1


class Held(NamedTuple):
    par: float
    coupon: float
    end: int  # It is repaid at the start of this month.
    early_cost: float = 0
    is_starting: bool = False

    def income(self, month):
        early = self.early_cost and self.early_cost / 12 * [1, 2 / 3, 1 / 3, 0][min(month // 12, 3)]
        return self.par * (self.coupon - early)

    def price(self, month, par_yields):
        """At the start of a month, on the discount factors that put a new bond of every term at par."""
        rates = np.interp(range(1, self.end - month + 1), list(par_yields), list(par_yields.values()))
        price = annuity = 0
        for ahead, rate in enumerate(rates.tolist()):
            factor = (1 - rate * annuity) / (1 + rate)
            price, annuity = price + self.income(month + ahead) * factor, annuity + factor
        return price + self.par * factor


@dataclass
class Ledger:
    segment: dict
    yields: dict
    portfolio: list
    """Each bond's par and book value, its coupon rate, its months to maturity and any `Held.early_cost`."""

    @property
    def costs(self):
        return (self.segment["bonds"]["default_cost"] + self.segment["bonds"]["investment_expense"]) / 12

    def on_offer(self, month):
        """The bonds that 1 of cash buys."""
        for rung in self.segment["bonds"]["ladder"]:
            spread = rung.get("spread", self.segment["spread"])
            spread += min(month // 12, 3) / 3 * (rung.get("long_term_spread", spread) - spread)
            treasury = self.yields[f"ust_{rung['years']}y"][month]
            coupon = a_month_at(treasury + spread) - self.costs - rung.get("baseline", 0) / 12
            yield Held(rung["share"], coupon, month + 12 * rung["years"], rung.get("early_cost", 0))

    def new_money(self, month):
        return sum(bond.income(month) for bond in self.on_offer(month))

    def price(self, bond, month):
        """At the end of a month."""
        bonds = self.segment["bonds"]
        if bonds.get("shortfall") != "sell":
            rate = self.borrowing(month)
            left = bond.end - month - 1
            return bond.par * (bond.coupon / rate + (1 - bond.coupon / rate) / (1 + rate) ** left)
        if not bond.is_starting:
            return bond.price(month + 1, {each.end - month: each.coupon for each in self.on_offer(month)})
        terms = sorted(int(name[4:-1]) for name in self.yields)
        gross = {12 * n: self.yields[f"ust_{n}y"][month] + bonds["portfolio_spread"] for n in terms}
        return bond.price(month + 1, {n: a_month_at(rate) - self.costs for n, rate in gross.items()})

    def borrowing(self, month):
        asked = a_month_at(self.yields["ust_1y"][month] + self.segment["borrowing_spread"])
        return max(asked, self.new_money(month))

    def years(self, claims):
        """The years until less than half a percent of the claims' value is to come."""
        values, discount = [], 1
        for month, claim in enumerate(claims):
            values.append(abs(claim) * discount)
            discount /= 1 + self.new_money(month)
        return next(year for year in range(1, 200) if sum(values[12 * year :]) < 0.005 * sum(values))

    def roll(self, claims, assets, portfolio):
        """The statement value at each year-end, and what is left once the last year's bonds are sold."""
        whole = sum(par for par, *_ in portfolio)
        part = min(max(assets / whole, 0), 1) if portfolio else 0
        held = [
            Held(par * part, a_month_at(rate) - self.costs, *rest)._replace(is_starting=True)
            for par, rate, *rest in portfolio
        ]
        cash, year_ends = assets - whole * part, [assets]
        for month, claim in enumerate(claims):
            cash -= claim
            if cash > 0:
                held += [bond._replace(par=bond.par * cash) for bond in self.on_offer(month)]
                cash = 0
            cash *= 1 + self.borrowing(month)
            cash += sum(bond.income(month) + bond.par * (bond.end == month + 1) for bond in held)
            held = [bond for bond in held if bond.end > month + 1]
            if month % 12 < 11:
                continue
            sells = self.segment["bonds"].get("shortfall") == "sell" and month + 1 < len(claims)
            if sells and cash < 0 and (price := sum(self.price(bond, month) for bond in held)):
                sold = min(-cash / price, 1)
                cash, held = cash + sold * price, [bond._replace(par=bond.par * (1 - sold)) for bond in held]
            year_ends.append(cash + sum(bond.par for bond in held))
        return year_ends, cash + sum(self.price(bond, len(claims) - 1) for bond in held)

    def closing(self, claims, assets):
        """The year-end values until the sale, and its proceeds less the claims through each later year."""
        sale = 12 * self.years(claims)
        year_ends, cash = self.roll(claims[:sale], assets, self.portfolio)
        after, discount = [cash], 1
        for month in range(sale, len(claims)):
            cash -= claims[month] * discount
            discount /= 1 + self.new_money(month)
            if month % 12 == 11:
                after.append(cash)
        return year_ends, after[1:] or after

    def scenario_reserve(self, claims, assets):
        year_ends, after = self.closing(claims, assets)
        years = len(year_ends) - 1
        if self.segment["standard"] == "vm20":
            growth = [1]
            for year in range(years):
                growth.append(growth[-1] * (1 + 1.05 * self.yields["ust_1y"][12 * year]))
        else:
            growth, _ = self.roll([0] * 12 * years, 1, [])
        deficiencies = [-value / grown for value, grown in zip(year_ends, growth, strict=True)]
        return assets + max(*deficiencies, -min(after) / growth[-1])

    def left_over(self, claims, assets):
        return self.closing(claims, assets)[1][-1]
