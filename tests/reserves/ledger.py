"""The bond model in plain Python, for one scenario, keeping every bond by itself."""

from dataclasses import dataclass


def a_month_at(annual):
    return (1 + annual / 2) ** (1 / 6) - 1


@dataclass
class Ledger:
    segment: dict
    yields: dict
    portfolio: list
    """Each bond's par and book value, its coupon rate and its months to maturity."""

    @property
    def costs(self):
        return (self.segment["bonds"]["default_cost"] + self.segment["bonds"]["investment_expense"]) / 12

    def on_offer(self, month):
        """Each rung's share, net monthly coupon and months to maturity."""
        for rung in self.segment["bonds"]["ladder"]:
            spread = rung.get("spread", self.segment["spread"])
            spread += min(month // 12, 3) / 3 * (rung.get("long_term_spread", spread) - spread)
            treasury = self.yields[f"ust_{rung['years']}y"][month]
            yield rung["share"], a_month_at(treasury + spread) - self.costs, 12 * rung["years"]

    def new_money(self, month):
        return sum(share * coupon for share, coupon, _ in self.on_offer(month))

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
        whole = sum(par for par, _, _ in portfolio)
        part = min(max(assets / whole, 0), 1) if portfolio else 0
        held = [(par * part, a_month_at(rate) - self.costs, months) for par, rate, months in portfolio]
        cash, year_ends = assets - whole * part, [assets]
        for month, claim in enumerate(claims):
            cash -= claim
            if cash > 0:
                held += [(share * cash, coupon, months) for share, coupon, months in self.on_offer(month)]
                cash = 0
            cash *= 1 + self.borrowing(month)
            cash += sum(par * coupon + par * (months == 1) for par, coupon, months in held)
            held = [(par, coupon, months - 1) for par, coupon, months in held if months > 1]
            if month % 12 == 11:
                year_ends.append(cash + sum(par for par, _, _ in held))
        rate = self.borrowing(len(claims) - 1)
        for par, coupon, months in held:
            cash += par * (coupon / rate + (1 - coupon / rate) / (1 + rate) ** months)
        return year_ends, cash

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
