"""VM-21 section 6 in plain Python, written from the Manual: one contract, cohort and scenario at a time."""

from functools import cache
from math import prod

from seriatim.inputs.mortality import load_age_table, load_mortality_table
from seriatim_kernels.products.features.prescribed_tables import MORTALITY_FACTORS

SURRENDERS = [  # Table 6.3, with the upper end of each band
    (0.5, 4, 25, 15),
    (0.75, 3, 18, 10),
    (1, 2.5, 12, 7),
    (1.25, 2.5, 8, 4.5),
    (1.5, 2.5, 6, 3),
    (1.75, 2, 5, 2),
    (2, 2, 4.5, 1.5),
    (float("inf"), 2, 4, 1),
]


@cache
def soa(identity):
    name = f"soa:{identity}"
    return (load_mortality_table(name).rates if identity < 2583 else load_age_table(name))[:, -1].tolist()


@cache
def improved(sex, age, years):
    basic, scale = (2581, 2583) if sex == "m" else (2582, 2584)
    return 1.0 if age >= 120 else soa(basic)[age] * (1 - soa(scale)[age]) ** years


@cache
def endowment(sex, age, years, interest):
    return prod(1 - improved(sex, age + k, 5) for k in range(years)) / (1 + interest) ** years


@cache
def annuity(sex, age, interest):
    return sum(endowment(sex, age, k, interest) for k in range(121 - age))


@cache
def insurance(sex, age, interest, growth=0.0, to_age=0):
    return sum(
        endowment(sex, age, k, interest)
        * improved(sex, age + k, 5)
        / (1 + interest)
        * (1 + growth) ** max(min(k + 1, to_age - age), 0)
        for k in range(121 - age)
    )


def monthly(rate):
    return 1 - (1 - min(rate, 1)) ** (1 / 12)


def in_year(values, year):
    return values[min(year, len(values) - 1)]


def income_value(c, age, start, interest):
    """The GAPV at `age` of a base of 1 that is first drawn on at `start`."""
    grown = prod(1 + in_year(c.bonus, x - c.issue_age) for x in range(age, start))
    value = endowment(c.sex, age, start - age, interest) * annuity(c.sex, start, interest)
    return grown * c.payout(start) * value


def cohorts(c):
    """The weight of each age of first withdrawal on the valuation date. 999 is never."""
    total, ages = 0.95 if c.qualified else 0.8, range(max(c.earliest, c.issue_age), 121)
    weights = {a: income_value(c, c.issue_age, a, 0.03) ** 2 * (0.5 if a < 60 else 1) for a in ages}
    weights = {a: w * total / sum(weights.values()) for a, w in weights.items()}
    for at, share in [(c.issue_age + c.bonus.index(0), 0.35), *[(c.rmd_age, 0.5)] * c.qualified]:
        weights[at] += share * (total - sum(w for a, w in weights.items() if a <= at))
        early, late = (sum(w for a, w in weights.items() if (a > at) == side) for side in (False, True))
        weights = {a: w * (total - early) / late if a > at else w for a, w in weights.items()}
    left = {a: w for a, w in weights.items() if a >= c.issue_age + c.duration // 12} | {999: 1 - total}
    return {a: w / sum(left.values()) for a, w in left.items()}


def project(c, start_age, returns, interest):
    """Yield the general account's cash flow and the opening separate account, by month from January 2027."""
    alive, funds, fixed = 1.0, c.account * (1 - c.fixed_share), c.account * c.fixed_share
    guarantee, ratchet, rollup, base, rate = c.face, c.ratchet, c.rollup, c.base, c.locked_rate
    charged_years = max((year + 1 for year, charge in enumerate(c.charges) if charge), default=0)
    living = bool(c.base or c.gmab)
    for t, month in enumerate(range(c.duration, 12 * c.term + 1)):
        year, account, opening = month // 12, funds + fixed, alive * funds
        age = c.issue_age + year
        if year == c.term:
            yield opening - alive * max(account, guarantee * c.gmab), opening
            return
        if month % 12 == 0 and c.plan == "income" and age <= 80:
            ratchet = max(ratchet, account)
        per_contract = (100 if c.administered else 35) * 1.025 ** (2026 - 2015 + t // 12)
        paid = alive * (per_contract + 0.0007 * account * c.administered) / 12

        if c.base:
            if not rate and age >= c.earliest and (age >= start_age or account == 0):
                rate = c.payout(age)
            wanted = base * rate / 12 * (1 if account == 0 or c.automatic else 0.9)
        else:
            wanted = account * monthly(c.automatic or (0.02 if c.gmab or c.rollup else 0.035))
        paid += alive * wanted
        kept = max(1 - wanted / account, 0) if account else 1
        funds, fixed, guarantee, ratchet = funds * kept, fixed * kept, guarantee * kept, ratchet * kept
        rollup = max(rollup - wanted, 0)  # dollar for dollar

        funds *= 1 - c.account_fee / 12
        due = (base + rollup) * c.rider_fee / 12
        funds, fixed = max(funds - due, 0), max(fixed - max(due - funds, 0), 0)
        earned, credited = funds * returns[t + 1], fixed * (1.02 ** (1 / 12) - 1)
        middle = funds + fixed + (earned + credited) / 2
        funds, fixed = funds + earned, fixed + credited

        column = (0 if living else 2 if c.rollup else 4) + (c.sex == "f")
        factor = MORTALITY_FACTORS[min(max(age, 52), 105)][column] / 100
        deaths = alive * monthly(improved(c.sex, age, 2027 + t // 12 - 2012) * factor)
        paid += deaths * max(guarantee * c.gmdb, ratchet, rollup, middle)

        values = [0.75 * max(guarantee * c.gmdb, ratchet) * insurance(c.sex, age, interest)]
        values.append(0.75 * rollup * insurance(c.sex, age, interest, 0.05, 85))
        if c.gmab:
            values.append(1.5 * guarantee * endowment(c.sex, age, c.term - year, interest))
        if rate:
            values.append(base * rate * annuity(c.sex, age, interest))
        elif base:
            values.append(base * income_value(c, age, max(age, c.earliest), interest))
        if middle:
            period = 1 if year < (charged_years or 3) else 2 if year == charged_years else 3
            rates = [next(row[period] for row in SURRENDERS if each / middle < row[0]) for each in values]
            lapses = (alive - deaths) * monthly(min(rates) / 100 * (0.6 if rate else 1))
        else:
            lapses = 0 if any(values) else alive - deaths
        paid += lapses * middle * (1 - in_year(c.charges, year))

        income = earned * (alive - (deaths + lapses) / 2)
        alive -= deaths + lapses
        yield -paid - (alive * funds - opening - income), opening
        if age >= 120:
            return
        rollup *= 1.05 ** (1 / 12) if age < 85 else 1
        base *= 1 + in_year(c.bonus, year) if month % 12 == 11 and not rate else 1


def scenario_reserve(flows, accounts, yields):
    """The greatest present value of accumulated deficiencies at year ends, before the cash value floor."""
    discount, value, deficiencies = 1.0, 0.0, [-accounts[0]]
    for t, flow in enumerate(flows):
        value += discount * flow
        discount /= (1 + yields[t] / 2) ** (1 / 6)
        if t % 12 == 11:
            deficiencies.append(-value - discount * accounts[t + 1])
    return accounts[0] + max(deficiencies)
