"""lifelib's uslib models, their model points as our plans, and the two side by side.

`PYTHONPATH=tests python -m products.uslib` prints the table in docs/reconciliation.md.
"""

from dataclasses import dataclass, field
from datetime import date
from importlib.resources import files

import modelx
import numpy as np
import pandas as pd
import polars as pl

import seriatim
from products import uslib_conventions as theirs
from products.tracing import traces
from seriatim.products import fixed_annuity, payout_annuity, term, universal_life, variable_annuity
from support import ON, scenario_frame

MONTHS = 1100


@dataclass
class Point:
    plan: dict
    expected: dict
    """Their amounts by month, under our names."""
    q: dict
    series: dict = field(default_factory=dict)
    age_tables: dict = field(default_factory=dict)


def model_points(path, changes, **assumptions):
    """A projection for each (their point's id, changes to it)."""
    model = modelx.read_model(files("lifelib") / "libraries/uslib/products" / path)
    table = model.Data.model_point_table()
    rows = [table.loc[point].to_dict() | changed for point, changed in changes]
    model.Data.model_point_table = pd.DataFrame(rows, index=range(1, len(rows) + 1))
    for name, value in assumptions.items():
        setattr(model.Projection, name, value)
    return [model.Projection[point] for point in range(1, len(rows) + 1)]


def by_month(months, **formulas):
    amounts = [[formula(t) for formula in formulas.values()] for t in range(months)]
    return dict(zip(formulas, np.array(amounts, float).T, strict=True))


def by_year(formula, months, elapsed=0):
    return [formula(max(month - elapsed, 0)) for month in range(0, months + elapsed, 12)]


def issued(elapsed):
    years, months = divmod(12 * 2027 - elapsed, 12)
    return date(years, months + 1, 1)


def from_issue(p, formula):
    return {p.age(t): formula(t) for t in range(0, p.proj_len(), 12)}


def common(p, elapsed=0):
    return {
        "issue_date": issued(elapsed),
        "issue_age": p.age_at_entry(),
        "maintenance_expense": p.expense_maint,
        "expense_inflation": p.inflation_rate,
    }


def term_points():
    changes = [(1, {}), (2, {}), (2, {"premium_mode": "Q"}), (1, {"premium_mode": "SA"})]
    for p in model_points("term_life/Term_US_S", changes):
        months, level = p.proj_len(), p.policy_term()
        lapses = by_year(p.lapse_rate, months)
        plan = common(p) | {
            "term_years": months // 12,
            "face_amount": p.sum_assured(),
            "premium": p.premium_pp(0),
            "premium_mode": {"A": "annual", "SA": "semiannual", "Q": "quarterly"}[p.premium_mode()],
            "mortality_multiplier": p.class_factor(),
            "lapse_rate": [*lapses[: level - 1], 0],
            "commission_rate": by_year(p.comm_rate, months),
            "premium_expense": p.premium_tax_rate,
            "acquisition_expense": p.expense_acq,
            "post_level": {
                "level_years": level,
                "premium_rates": "rates",
                "modal_loading": p.modal_factor() * 12 / p.prem_cycle() - 1,
                "shock_lapse": p.shock_lapse_rate(),
                "lapse_rate": lapses[level:],
                "deterioration": [p.plt_mort_factor(year) for year in range(1, 60)],
                "keep_profit": True,
            },
        }
        expected = by_month(
            months,
            premiums=p.premiums,
            death_benefits=p.claims,
            commissions=p.commissions,
            expenses=lambda t, p=p: p.expenses(t) + p.premium_taxes(t),
            deaths=p.pols_death,
        )
        rates = from_issue(p, lambda t, p=p: 1000 * p.premium_pp_ann(t) / p.sum_assured())
        yield Point(plan, expected, from_issue(p, p.mort_rate_base), age_tables={"rates": rates})


def life_point(p, months, keys, lapse_rate):
    elapsed = p.duration_mth_init()
    charge = p.data.surr_charge_table().loc[p.surr_charge_id()]
    run_off = charge["sc_per_1000_init"] / charge["runoff_years"]
    plan = common(p, elapsed) | {
        "term_years": 121 - p.age_at_entry(),
        "face_amount": p.sum_assured(),
        "account_value": p.av_pp_init(),
        "premium_load": p.load_prem_rate(),
        "premium_persistency": by_year(p.prem_persistency, months, elapsed),
        "credited_rate": p.crediting_rate_curr,
        "guaranteed_rate": p.guar_rate_ann,
        "coi_table": "coi",
        "coi_multiplier": p.coi_curr_factor,
        "policy_charge": p.expense_pol_mth,
        "unit_surrender_charge": [max(charge["sc_per_1000_init"] - run_off * year, 0) for year in range(20)],
        "yearly_run_off": run_off,
        "lapse_rate": by_year(lapse_rate, months, elapsed),
        "acquisition_expense": p.expense_acq,
        "premium_expense": p.premium_tax_rate,
    }
    expected = by_month(
        months,
        policies=p.pols_if,
        account_at_end=p.av_pp,
        premiums=p.premiums,
        death_benefits=lambda t: p.claims(t, "DEATH"),
        surrender_benefits=lambda t: p.claims(t, "LAPSE"),
        expenses=lambda t: p.expenses(t) + p.premium_taxes(t),
    )
    coi = from_issue(p, lambda t: 1 - (1 - p.coi_rate_guar(t) / 1000) ** 12)
    return Point(plan | keys, expected, {"table": from_issue(p, p.mort_rate), "coi": coi})


def universal_life_points():
    changes = [(1, {}), (2, {}), (3, {"loan_bal_init": 0.0}), (1, {"premium_pp_ann": 5000.0})]
    for p in model_points("universal_life/UL_US_S", changes):
        # Their model runs on with a negative account, so the comparison ends where ours lapses.
        months = next((t for t in range(p.proj_len()) if p.is_shortfall(t)), p.proj_len())
        keys = {
            "premium": p.premium_pp_ann() / 12,
            "premium_mode": "monthly",
            "death_benefit_option": p.db_option(),
            "unit_charge": [p.expense_unit_mth_1] * p.expense_unit_step_year + [p.expense_unit_mth_2],
        }
        point = life_point(p, months, keys | {"corridor": {"factors": "corridor"}}, p.lapse_rate)
        point.age_tables["corridor"] = from_issue(p, p.corridor_factor)  # the statute's, but 101% from age 95
        yield point


def guaranteed_life_points():
    changes = [(point, {"rop_elected": False, "coi_rate_dp": np.nan}) for point in (1, 2, 3, 4)]
    without = {"grace_months": 1, "expense_claim": 0, "lapse_dyn_mult_guar_failed": 1, "lapse_rate_floor": 0}
    for p in model_points("guaranteed_ul/ULSG_US_S", changes, **without):
        months = next((t for t in range(p.proj_len()) if p.is_lapsed(t)), p.proj_len())

        def lapse_rate(t, p=p):
            return p.lapse_rate_base(t) * p.lapse_rate_guar_mult() * p.lapse_rate_pattern_mult()

        keys = {
            "premium": p.premium_pp_ann(),
            "premium_mode": "single" if p.premium_type() == "SINGLE" else "annual",
            "premium_expense": [p.expense_acq_prem_rate, 0],
            "unit_charge": p.expense_unit_mth,
            "shadow": {
                "account": p.sg_pp_init(),
                "interest": p.sg_rate_ann,
                "coi_multiplier": p.coi_sg_factor,
                "premium_load": p.load_prem_rate_sg,
                "unit_charge": p.expense_unit_mth_sg,
                "lapse_rate": [
                    rate * p.lapse_dyn_mult_guar_only
                    for rate in by_year(lapse_rate, months, p.duration_mth_init())
                ],
            },
        }
        point = life_point(p, months, keys, lapse_rate)
        point.expected |= by_month(months, shadow_account_at_end=p.sg_pp)
        yield point


def variable_annuity_points():
    plain = {"cdsc_schedule": "none", "glwb_stepup_basis": "annual_CV"}
    changes = [(9, plain), (5, plain), (3, plain | {"gmdb_option": "basic"}), (8, plain)]
    without = dict.fromkeys(["maint_fee", "expense_av_rate", "gwb_adj_pct", "bonus_pct"], 0)
    for p in model_points("variable_annuity/VA_US_S", changes, lapse_wd_year_factor=1, **without):
        months, option = p.proj_len() - 1, p.gmdb_option()
        if not p.wd_start_age():  # their income starts when fees have spent the account, whatever the age
            months = next((t for t in range(months) if p.depleted_flag(t)), months)

        def rider(name, p=p, option=option):
            held = option == name
            return {
                "base": p.premium_single() * held,
                "fee": p.phi_gmdb_curr * held,
                "to_age": p.gmdb_growth_cutoff_age * held,
            }

        plan = common(p) | {
            "term_years": 999,
            "face_amount": p.premium_single(),
            "premium": p.premium_single(),
            "premium_mode": "single",
            "account_value": 0,
            "fund": "equity",
            "fund_2": {"name": "bonds", "share": p.alloc(2)},
            "account_fee": p.asset_charge_me + p.asset_charge_admin,
            "maintenance_expense": p.expense_maint * p.inflation_factor(0),
            "gmdb": True,
            "ratchet": rider("ratchet"),
            "rollup": rider("rollup") | {"rate": p.rollup_pct()},
            "glwb": {
                "start_age": p.wd_start_age() or 150,
                "withdrawal_rates": "rates",
                "fee": p.phi_glwb_curr,
                "mode": "annual",
                "step_up": True,
            },
            "lapse_rate": by_year(p.lapse_rate_base, months),
            "dynamic_lapse": {"slope": 1.25, "threshold": 1.1, "floor": 0.5, "cap": 1},
        }
        expected = by_month(
            months,
            policies=p.pols_if,
            account_at_end=p.av_pp,
            premiums=p.premiums,
            death_benefits=lambda t, p=p: p.claims(t, "DEATH"),
            surrender_benefits=lambda t, p=p: p.claims(t, "LAPSE") + p.withdrawals(t),
            maturity_benefits=p.glwb_payments,
            expenses=p.expenses,
        )
        returns = {
            name: [0]
            + [(1 + p.inv_return_mth(t, i)) * (1 - p.fund_expense_rate(i) / 12) - 1 for t in range(MONTHS)]
            for name, i in [("equity", 1), ("bonds", 2)]
        }
        rates = {age: p.gawa_pct_at_age(age) for age in range(60, 90)}
        yield Point(plan, expected, from_issue(p, p.mort_rate), returns, {"rates": rates})


def fixed_annuity_points():
    paths = {
        "level": [(0, 0.0445)],
        "rising": [(0, 0.0445), (18, 0.06), (70, 0.08), (130, 0.05)],
        "falling": [(0, 0.0445), (30, 0.03), (90, 0.001)],
    }
    kept = {
        "renewal_architecture": "annual_redeclare",
        "mva_ref_yield_at_issue": 0.05,
        "wd_schedule_id": "none",
    }
    changes = [(1, kept | {"scenario_id": name}) for name in paths]
    changes.append((1, kept | {"scenario_id": "falling", "sex": "F", "age_at_entry": 70, "gmir": 0.02}))
    # At their slope of 1.25 on decimals, a lead of 2 points adds 0.05% to lapses: too little to test.
    assumptions = {"annuitization_rate_window": 0, "mva_lapse_factor": 1, "lapse_slope": 125}
    points = model_points("fixed_deferred_annuity/MYGA_US_S", changes, **assumptions)
    rows = [(name, t, 0.05, rate) for name, path in paths.items() for t, rate in path]
    scenarios = pd.DataFrame(rows, columns=["scenario_id", "t", "mva_ref_yield", "market_rate"])
    model = points[0].model
    model.Data.rate_scenario = scenarios.set_index(["scenario_id", "t"]).sort_index()
    for p in (model.Projection[point] for point in range(1, len(changes) + 1)):
        months = p.proj_len()
        exponents = by_year(p.lapse_dyn_exponent, months)
        plan = common(p) | {
            "term_years": p.policy_term(),
            "premium": p.premium_pp(),
            "premium_mode": "single",
            "account_value": 0,
            "commission_rate": p.comm_rate_acq,
            "credited_rate": p.declared_rate_initial(),
            "guaranteed_rate": p.gmir(),
            "crediting": {"reference_yield": "ust_5y", "spread": 0, "initial_years": p.guar_period()},
            "surrender_charge": by_year(p.surr_charge_rate, months),
            "free_share": p.free_wd_rate(),
            "nonforfeiture": {"value": 0, "interest": p.mgsv_rate()},
            "lapse_rate": [rate * p.gmir_factor() for rate in by_year(p.lapse_rate_base, months)],
            "rate_lapse": {
                "market_yield": "ust_5y",
                "threshold": p.lapse_buffer,
                "sensitivity": [p.lapse_slope / 100**exponent for exponent in exponents],
                "exponent": exponents,
                "deterrence": p.lapse_itm_gate,
                "floor": p.lapse_rate_min,
                "cap": p.lapse_rate_max,
            },
        }
        expected = by_month(
            months,
            policies=p.pols_if,
            account_at_end=p.av_pp,
            premiums=p.premiums,
            death_benefits=lambda t, p=p: p.claims(t, "DEATH"),
            surrender_benefits=lambda t, p=p: p.claims(t, "LAPSE"),
            commissions=p.commissions,
            expenses=p.expenses,
        )
        expected["maturity_benefits"] = np.append(np.zeros(months), p.claims(months - 1, "MATURITY"))
        quoted = [2 * ((1 + p.market_rate(t)) ** 0.5 - 1) for t in range(MONTHS + 1)]
        yield Point(plan, expected, from_issue(p, p.mort_rate), {"ust_5y": quoted})


def payout_points():
    single = {"joint": False, "mort_basis": "table", "annuity_year": 2027, "commutation_enabled": False}
    changes = [(point, single) for point in (8, 9, 14, 15)]
    changes.append((9, single | {"primary_sex": "F", "primary_age": 80, "frequency": 1}))
    for p in model_points("immediate_annuity/SPIA_US_S", changes):
        certain_only, arrears = p.form() == "certain_only", p.payment_timing() == "arrears"
        months = p.certain_mths_eff() if certain_only else p.proj_len()
        plan = {
            "issue_date": issued(0),
            "issue_age": p.age_at_entry(1),
            "term_years": months // 12,
            "payment": p.annual_income(1) / p.payment_freq(),
            "payment_mode": {12: "monthly", 4: "quarterly", 1: "annual"}[p.payment_freq()],
            "in_arrears": arrears,
            "payment_increase": p.cola_rate(),
            "certain_years": p.certain_mths_eff() // 12,
            "mortality_multiplier": p.mort_ae_factor,
            "improvement": {"scale": "scale", "table_year": p.mort_table_year},
            "maintenance_expense": p.expense_maint,
            "expense_inflation": p.inflation_rate,
        }
        expected = by_month(months, maturity_benefits=p.annuity_payments, expenses=p.expenses)
        # The end of their month is the start of our next.
        expected["maturity_benefits"] = np.append([0] * arrears, expected["maturity_benefits"])
        years = range(0, months, 12)
        q = {p.age(t, 1): p.mort_rate_base(t, 1) for t in years}
        yield Point(
            plan, expected, q, age_tables={"scale": {p.age(t, 1): p.improvement_rate(t, 1) for t in years}}
        )


_LIFE = [
    theirs.stepped_inflation,
    theirs.opening_death_benefit,
    theirs.month_end_values,
    theirs.monthly_surrender_charge,
]
MODELS = {
    "Term_US_S": (term_points, term, []),
    "UL_US_S": (universal_life_points, theirs.with_run_off(universal_life), _LIFE),
    "ULSG_US_S": (
        guaranteed_life_points,
        theirs.with_run_off(universal_life),
        [*_LIFE, theirs.risk_after_fees],
    ),
    "VA_US_S": (
        variable_annuity_points,
        variable_annuity,
        [
            theirs.stepped_inflation,
            theirs.month_end_values,
            theirs.riders_at_period_ends,
            theirs.base_falls_with_withdrawals,
            theirs.premium_stays_guaranteed,
            theirs.nothing_when_first_spent,
        ],
    ),
    "MYGA_US_S": (
        fixed_annuity_points,
        fixed_annuity,
        [theirs.stepped_inflation, theirs.month_end_values, theirs.free_amount_fixed_yearly],
    ),
    "SPIA_US_S": (payout_points, payout_annuity, [theirs.stepped_inflation, theirs.expenses_on_survivors]),
}
"""Each model's points, our product, and the changes that together make it theirs."""


def ours(point, product):
    """Over the months that they project."""

    def closed(q):
        return pl.DataFrame({"age": [*q, max(q) + 1], "q": [*map(float, q.values()), 1.0]})

    tables = point.q if "table" in point.q else {"table": point.q}
    valuation = seriatim.Valuation(
        valuation_date=ON,
        new_business=True,
        inforce=pl.DataFrame({"policy_id": ["1"]}),
        scenarios=scenario_frame(MONTHS, ust_1y=0, **point.series),
        mortality_tables={name: closed(q) for name, q in tables.items()},
        age_tables=point.age_tables,
        plans={"plan": point.plan | {"product": product, "mortality_table": "table"}},
        segments={product.name: {"standard": "pv"}},
    )
    found = traces(valuation)["1"]
    return {name: np.pad(found[name], (0, MONTHS))[: len(wanted)] for name, wanted in point.expected.items()}


def worst_gap(point, found):
    """The greatest difference in any month and measure, over that measure's greatest amount."""
    return max(
        np.abs(found[name] - wanted).max() / (np.abs(wanted).max() or 1)
        for name, wanted in point.expected.items()
    )


def value_of_outgo(amounts):
    outgo = (amounts[name] for name in amounts if name.endswith(("_benefits", "expenses", "commissions")))
    return sum(paid @ 1.04 ** (-np.arange(len(paid)) / 12) for paid in outgo)


def report(models=MODELS):
    for name, (points_of, product, conventions) in models.items():
        points = list(points_of())
        print(name, "months:", [min(map(len, point.expected.values())) for point in points])
        last = [value_of_outgo(point.expected) for point in points]
        for convention in [None, *conventions]:
            product = convention(product) if convention else product
            found = [ours(point, product) for point in points]
            now = [value_of_outgo(amounts) for amounts in found]
            moves = [
                (new - old) / value_of_outgo(p.expected)
                for new, old, p in zip(now, last, points, strict=True)
            ]
            label = convention.__name__ if convention else "ours, less theirs"
            gap = max(map(worst_gap, points, found))
            print(f"  {label:30}", *(f"{move:+.4%}" for move in moves), f"worst gap {gap:.1e}", flush=True)
            last = now


if __name__ == "__main__":
    report()
