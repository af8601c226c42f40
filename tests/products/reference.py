"""The manual's formulas, a policy and a month at a time, sharing no code with the engine."""

import calendar
from collections import defaultdict

import numpy as np

MODES = {"monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}


def m(rate):
    return 1 - (1 - np.minimum(rate, 1)) ** (1 / 12)


def project(policy, on, q_by_age, returns):
    """Each measure by month, for returns by [scenario, month]."""
    issue = policy["issue_date"]
    duration = 12 * (on.year - issue.year) + on.month - issue.month
    duration += min(issue.day, calendar.monthrange(on.year, on.month)[1]) <= on.day
    product, face, last_age = policy["product"], policy["face_amount"], len(q_by_age) - 1
    lives = np.full(len(returns), float(policy["policy_count"]))
    av = np.full(len(returns), policy.get("account_value", 0.0))
    found = defaultdict(dict)

    for t in range(max(-duration, 0), 10_000):
        d = duration + t
        y = d // 12

        def key(name, default=0, y=y):
            value = policy.get(name, default)
            return value[min(y, len(value) - 1)] if isinstance(value, list) else value

        held = lives * av
        if d == 12 * policy["term_years"]:
            if product != "term":
                paid = lives * (np.maximum(av, face) if key("gmab") else av)
                found[t] = {"maturity_benefits": paid, "separate_account": held, "net_cashflow": held - paid}
            return found

        mode = policy["premium_mode"]
        due = (d == 0 if mode == "single" else d % MODES[mode] == 0) and y < key("premium_years", 999)
        premium = key("premium") * due
        age = policy["issue_age"] + y
        q = 1 if age == last_age else q_by_age[age]
        deaths = lives * m(1 if age == last_age else q * key("mortality_multiplier", 1))
        interest = mid = 0 * av
        factor, exhausted, on_death = 1, False, face
        if product != "term":
            av = av + premium * (1 - key("premium_load"))
            charges = av * key("account_fee") / 12 + key("coi_multiplier") * m(q) * np.maximum(face - av, 0)
            exhausted = charges > av
            av = np.where(exhausted, 0, av - charges)
            interest = av * returns[:, t + 1]
            mid, av = av + interest / 2, av + interest
            on_death = np.maximum(face, mid) if product == "variable_life" or key("gmdb") else mid
        if rule := policy.get("dynamic_lapse"):
            moneyness = face / np.where(mid > 0, mid, 1)
            factor = np.clip(1 - rule["slope"] * (moneyness - rule["threshold"]), rule["floor"], rule["cap"])
            factor = np.where(mid > 0, factor, rule["floor"])
        lapses = (lives - deaths) * np.where(exhausted, 1, m(key("lapse_rate") * factor))
        maintenance = key("maintenance_expense") / 12 * (1 + key("expense_inflation")) ** (t / 12)
        outgo = {
            "death_benefits": deaths * on_death,
            "surrender_benefits": lapses * mid * (1 - key("surrender_charge")),
            "expenses": lives * (key("acquisition_expense") * (d == 0) + maintenance),
            "commissions": lives * premium * key("commission_rate"),
        }
        left = lives - deaths - lapses
        income = interest * (lives - (deaths + lapses) / 2)
        net = lives * premium - sum(outgo.values()) - (left * av - held - income)
        found[t] = outgo | {
            "policies": lives,
            "premiums": lives * premium,
            "net_cashflow": net,
            "separate_account": held,
        }
        lives = left
        if age == last_age:
            return found
    raise AssertionError("cover never ends")
