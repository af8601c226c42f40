"""uslib's two indexed models: their points as our plans, and the conventions in which they differ.

`PYTHONPATH=tests python -m products.uslib_indexed` prints their tables in docs/reconciliation.md.
"""

from dataclasses import replace

import numpy as np

from products import uslib
from products import uslib_conventions as theirs
from products.uslib import MONTHS, Point, by_month, by_year, common, from_issue, model_points
from seriatim_kernels import balance, clamp, number
from seriatim_kernels.products import indexed_annuity, indexed_universal_life, indexing


def annuity_points():
    changes = [
        (6, {}),
        (6, {"credit_method": "spread"}),
        (6, {"credit_method": "par_cap", "alloc_indexed": 0.8}),
        (9, {"income_start_age": 70}),
        (1, {}),
    ]
    for p in model_points("fixed_indexed_annuity/FIA_US_S", changes):
        yield annuity_point(p, p.entry_mth(), months=240 if p.glwb_elected() else 132)


def annuity_point(p, start, months):
    index = {
        "cap": {"cap": p.cap_rate()},
        "spread": {"participation": p.par_rate, "spread": p.spread_rate},
        "par_cap": {"participation": p.par_rate, "cap": p.cap_rate()},
    }[p.credit_method()]
    plan = common(p, start) | {
        "term_years": 999,
        "premium": p.premium_pp(),
        "premium_mode": "single",
        "premium_bonus": p.bonus_rate(),
        "premium_expense": p.expense_acq_rate,
        "maintenance_expense": p.expense_maint * p.inflation_factor(start),
        "account_value": p.av_pp_init() * (start > 0),
        "index": {"series": "us"} | index,
        "fixed_account": {"share": p.alloc_fixed(), "credited_rate": p.fixed_rate, "guaranteed_rate": 0},
        # The bonus that has not vested is taken back as a further surrender charge.
        "surrender_charge": by_year(
            lambda t: p.surr_charge_rate(t) + (1 - p.vest_rate(t)) * p.bonus_factor(), 144
        ),
        "free_share": p.free_wd_rate,
        "nonforfeiture": {"value": p.mgsv_pp_init() * (start > 0), "interest": p.mgsv_rate},
        "mva": {"reference_yield": "ust_5y", "initial_yield": p.mva_ref_yield_at_issue(), "years": 10},
        "lapse_rate": by_year(p.lapse_rate, start + months),
        "roll_up": by_year(p.rollup_rate, 300),
    }
    if p.glwb_elected():
        plan["glwb"] = {
            "base": p.benefit_base_pp_init(),
            "fee": p.rider_charge_rate,
            "start_age": p.income_start_age(),
            "withdrawal_rates": "rates",
            "mode": "annual",
            "step_up": True,
            "bonus": plan["roll_up"],
        }
    expected = by_month(
        start + months,
        policies=p.pols_if,
        account_at_end=p.av_pp,
        premiums=p.premiums,
        death_benefits=lambda t: p.claims(t, "DEATH"),
        surrender_benefits=lambda t: p.claims(t, "LAPSE") + p.withdrawals(t) - p.av_depletion(t),
        maturity_benefits=p.av_depletion,
        expenses=p.expenses,
    )
    # Their paths are yearly, and a surrender is adjusted at the yield of the coming anniversary.
    times = range(start, start + MONTHS + 1)
    series = {
        "us": [0] + [p.index_return(t) * p.is_anniv(t) for t in times[:-1]],
        "ust_5y": [p.mva_ref_yield(t // 12 + 1) for t in times],
    }
    q = {p.age(t): p.mort_rate(t) for t in range(0, start + months, 12)}
    rates = {age: p.payout_rate(age, "single") for age in range(60, 90)}
    expected = {name: amounts[start:] for name, amounts in expected.items()}
    return Point(plan, expected, q, series, {"rates": rates})


class AnnuityPolicy(indexed_annuity.policy):
    roll_up: float = number("their growth of the benefit base, on the premium", by_policy_year=True)


class AnnuityState(indexed_annuity.state):
    free_amount: float = balance()
    fixed: float = balance()


def stacked_roll_up(product):
    def add_bonus(policy, month, state):
        if policy.glwb and month.policy_month % 12 == 11 and state.glwb_rate == 0:
            state.glwb_base += policy.roll_up * policy.premium + 1.5 * state.interest

    return product.replace("add_bonus", with_=add_bonus)


def rider_at_year_ends(product):
    def settle_year(policy, month, state):
        if (rider := policy.glwb) and month.policy_month % 12 == 11:
            state.account = max(state.account - rider.fee * state.glwb_base, 0)
            if state.glwb_rate == 0:
                state.glwb_base += policy.roll_up * policy.premium + 1.5 * state.interest
                if month.age + 1 >= rider.start_age:
                    state.glwb_rate = 0.052
            state.glwb_base = max(state.glwb_base, state.account)
            income = state.glwb_base * state.glwb_rate
            drawn = min(income, state.account)
            state.surrender_benefits = state.policies * drawn
            state.maturity_benefits = state.policies * (income - drawn)
            state.minimum_value -= income
            state.free_amount = max(state.free_amount - income, 0)
            state.account_mid_month = state.account = state.account - drawn

    for event in ("step_up", "withdraw_for_life", "charge_rider_fee", "add_bonus"):
        product = product.replace(event, with_=[])
    return theirs.before(product, "die", settle_year)


def free_amount_and_collar(product):
    def fix(policy, month, state):
        if month.policy_month % 12 == 0:
            state.free_amount = policy.free_share * state.account

    def adjust(policy, month, state):
        charged = max(state.account - state.free_amount, 0)
        value = state.account - policy.surrender_charge * charged
        collar = max(value - state.minimum_value, 0)
        years_left = max(policy.mva.years - (month.policy_month + 1) / 12, 0)
        rate = ((1 + policy.mva.initial_yield) / (1 + month.series("ust_5y"))) ** years_left - 1
        state.surrender_value = max(value + clamp(rate * charged, -collar, collar), state.minimum_value)

    return theirs.after(product, "add_premium_bonus", fix).replace("adjust_for_market", with_=adjust)


def fixed_account_drifts(product):
    def note(policy, month, state):
        state.fixed = state.account - state.segment_value[0]

    def keep(policy, month, state):
        if month.policy_month > 0 and policy.fixed_account.share > 0:
            state.segment_value[0] = state.account - state.fixed

    return theirs.after(theirs.before(product, "credit_segment", note), "fund_segment", keep)


def life_points():
    changes = [(point, {"mnlp_rate": 1e6}) for point in (1, 2, 3, 4)]  # Their no-lapse guarantee then fails.
    model = model_points("indexed_ul/IUL_US_S", changes)[0].model
    model.Projection.index_level.formula = "lambda t: 1.005 ** t * (1 + 0.1 * math.sin(t / 5))"
    model.Projection.crediting_rate_curr = model.Projection.fixed_rate_curr
    for p in (model.Projection[point] for point in range(1, len(changes) + 1)):
        is_monthly = p.premium_mode() == "MONTHLY"
        keys = {
            "premium": p.premium_pp_ann() / (12 if is_monthly else 1),
            "premium_mode": p.premium_mode().lower(),
            "death_benefit_option": p.db_option(),
            "unit_charge": [p.expense_unit_mth_1] * p.expense_unit_step_year + [p.expense_unit_mth_2],
            "corridor": {"factors": "corridor"},
            "index": {"series": "us", "cap": p.index_cap_curr},
            "segments": {},
            "term_years": 13,
        }
        point = uslib.life_point(p, 144, keys, p.lapse_rate)
        rates = {"credited_rate": point.plan.pop("credited_rate"), "guaranteed_rate": p.guar_rate_ann}
        point.plan["fixed_account"] = {"share": 1 - p.index_alloc_rate()} | rates
        levels = np.array([p.index_level(t) for t in range(MONTHS + 1)])
        point.series["us"] = np.append(0, levels[1:] / levels[:-1] - 1)
        point.age_tables["corridor"] = from_issue(p, p.corridor_factor)
        yield point


def credit_after_exits(product):
    def credit(policy, month, state):
        indexing.end_segment(policy, state)

    later = product.replace("credit_segment", with_=[]).monthly
    return replace(product, monthly=[indexing.set_credit_rate, credit, *later])


MODELS = {
    "FIA_US_S": (
        annuity_points,
        replace(indexed_annuity, policy=AnnuityPolicy, state=AnnuityState),
        [
            theirs.month_end_values,
            fixed_account_drifts,
            free_amount_and_collar,
            stacked_roll_up,
            rider_at_year_ends,
        ],
    ),
    "IUL_US_S": (
        life_points,
        theirs.with_run_off(indexed_universal_life),
        [
            theirs.opening_death_benefit,
            theirs.month_end_values,
            theirs.monthly_surrender_charge,
            credit_after_exits,
        ],
    ),
}

if __name__ == "__main__":
    uslib.report(MODELS)
