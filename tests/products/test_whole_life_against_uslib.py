"""uslib's whole life model and ours, side by side. Its dividend formula is given to ours as a scale."""

import numpy as np

from products import uslib
from seriatim.products import whole_life

POINTS = (1, 3, 9, 11, 15)


def additions(p, years):
    def dividend(year):
        value, t = p.nsp(p.age(12 * year)), 12 * year
        gains = (p.int_rate_div - p.int_rate_guar) * value
        gains += (p.mort_rate_guar(t) - p.mort_rate_scale(t)) * (1 - value)
        return 1000 * gains * (year + 1 >= p.div_first_year)

    return {
        "face_amount": p.puaf_inforce(),
        "single_premium": [1000 * p.nsp(p.age(12 * year)) for year in years],
        "cash_value": [1000 * p.nsp(p.age_anniv(12 * year)) for year in years],
        "dividend_scale": [dividend(year) for year in years],
        "share": float(p.dividend_option() == "PUA"),
    }


def point_of(p):
    start, end, units = p.proj_start(), p.proj_len(), p.sum_assured() / 1000
    years = range(end // 12)
    plan = uslib.common(p, start) | {
        "term_years": len(years),
        "face_amount": p.sum_assured(),
        "premium": p.premium_pp(0),
        "premium_mode": {"A": "annual", "M": "monthly"}[p.premium_mode()],
        "premium_years": p.policy_term(),
        "cash_value": [p.cv_pp_anniv(year + 1) / units for year in years],
        "cash_value_at_start": [p.cv_pp_anniv(year) / units for year in years],
        "lapse_rate": uslib.by_year(p.lapse_rate, end),
        "acquisition_expense": p.expense_acq + p.expense_acq_prem_rate * p.premium_pp_ann(0),
        "maintenance_expense": p.expense_maint * p.inflation_factor(start),
        "premium_expense": p.premium_tax_rate,
    }
    theirs = uslib.by_month(
        end - start,
        policies=lambda t: p.pols_if(start + t),
        premiums=lambda t: p.premiums(start + t),
        death_benefits=lambda t: p.claims(start + t, "DEATH"),
        expenses=lambda t: p.expenses(start + t) + p.premium_taxes(start + t),
        surrender_benefits=lambda t: p.claims(start + t, "LAPSE"),
        maturity_benefits=lambda t: p.claims(start + t, "MATURITY"),
        dividends=lambda t: p.div_cash(start + t) * p.pols_if_at(start + t, "BEF_MAT"),
        on_lapse=lambda t: p.div_cash(start + t) * p.pols_lapse(start + t),
    )
    # A leaver's last dividend is part of our benefit, and the end of their month is the start of our next.
    theirs["surrender_benefits"] += theirs.pop("on_lapse")
    theirs["maturity_benefits"][-1] += theirs["dividends"][-1]
    theirs["dividends"][-1] = 0
    at_end = ("maturity_benefits", "dividends")
    expected = {name: np.pad(each, (1, 0) if name in at_end else (0, 1)) for name, each in theirs.items()}
    if p.is_par():
        plan["dividends"] = {"scale": [p.div_base(12 * year + 11) / units for year in years]}
        plan["paid_up_additions"] = additions(p, years)
        if start:
            # Their opening additions include those of the anniversary in the first month.
            scale = plan["paid_up_additions"]["dividend_scale"][start // 12]
            plan["paid_up_additions"]["face_amount"] /= 1 + scale / (1000 * p.nsp(p.age(start)))
            plan["dividends"]["prior_scale"] = 0
    else:
        del expected["dividends"]
    return uslib.Point(plan, expected, uslib.from_issue(p, p.mort_rate))


def test_every_amount_agrees_in_every_month():
    changes = [(point, {}) for point in POINTS]
    for p in uslib.model_points("whole_life/WholeLife_US_S", changes, pua_div_on=True):
        point = point_of(p)
        assert uslib.worst_gap(point, uslib.ours(point, whole_life)) < 1e-11
