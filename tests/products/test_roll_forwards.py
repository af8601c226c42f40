"""Seeded policies of every product with all of its features: nothing appears or vanishes between months."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import seriatim
from products.tracing import traces
from seriatim.products import BUILT_IN
from support import ON, scenario_frame

MONTHS = 12 * 42
OUTGO = ("death_benefits", "surrender_benefits", "maturity_benefits", "expenses", "commissions")


def random_plan(product, random):
    share, whole = random.uniform, lambda low, high: int(random.integers(low, high + 1))
    plan = {
        "product": product,
        "mortality_table": "table",
        "issue_date": ON - timedelta(days=whole(0, 3000)),
        "issue_age": whole(50, 70),
        "term_years": int(random.choice([12, 999])),
        "policy_count": share(0.5, 9),
        "quota_share": float(random.choice([0, 0.4])),
        "face_amount": share(1e4, 5e5),
        "premium": float(random.choice([0, 40, 900])),
        "premium_mode": str(random.choice(["single", "monthly", "quarterly", "annual"])),
        "commission_rate": share(0, 0.1),
        "premium_expense": share(0, 0.03),
        "maintenance_expense": share(0, 90),
        "improvement": {"scale": "scale", "table_year": 2012},
        "mortality_margin": {"table": "vm20_industry"},
    }
    lapses = {"lapse_rate": share(0, 0.2, 3).tolist()}
    account = lapses | {
        "account_value": float(random.choice([0, 500, 2e5])),
        "premium_load": share(0, 0.1),
        "surrender_charge": share(0, 0.1, 12).tolist(),
    }
    funds = account | {"fund": "us", "fund_2": {"name": "intl", "share": share(0, 1)}, "account_fee": 0.02}
    credited = account | {
        "credited_rate": share(0, 0.06),
        "guaranteed_rate": share(0, 0.04),
        "crediting": {"reference_yield": "ust_1y", "spread": -0.01, "speed": share(0, 1)},
    }
    post_level = {"level_years": whole(3, 11), "premium_rates": "renewal", "shock_lapse": share(0, 1)}
    own = {
        "term": lapses | {"post_level": post_level | {"lapse_rate": 0.2, "deterioration": [3, 2]}},
        "variable_life": funds | {"coi_multiplier": share(0, 2), "corridor": {}},
        "universal_life": credited
        | {
            "coi_multiplier": share(0, 2),
            "policy_charge": share(0, 9),
            "death_benefit_option": str(random.choice(["A", "B"])),
            "shadow": {"account": share(0, 1e5), "interest": 0.05, "coi_multiplier": 1, "lapse_rate": 0.01},
        },
        "variable_annuity": funds
        | {
            "term_years": 999,
            "partial_withdrawals": {"rate": share(0, 0.1)},
            "ratchet": {"to_age": 80, "fee": 0.003},
            "rollup": {"to_age": 80, "rate": 0.05, "fee": 0.004},
            "glwb": {"start_age": whole(55, 75), "withdrawal_rates": "income", "fee": 0.01, "step_up": True},
            "dynamic_lapse": {"slope": 1.25, "threshold": 1.1, "floor": 0.5, "cap": 1},
        },
        "fixed_annuity": credited
        | {
            "partial_withdrawals": {"rate": share(0, 0.1)},
            "nonforfeiture": {"value": 0.9 * account["account_value"], "interest": 0.02},
            "rate_lapse": {"market_yield": "ust_1y", "sensitivity": 0.02, "deterrence": 5},
        },
        "payout_annuity": {
            "payment": share(100, 900),
            "payment_mode": "quarterly",
            "in_arrears": bool(whole(0, 1)),
            "certain_years": whole(0, 10),
            "deferral_years": whole(0, 2),
        },
    }
    extras = {
        "flat_extra": share(0, 5),
        "rider_1": {"face_amount": 1e4, "premium": 30, "term_years": 10, "claim_rate": 0.01},
    }
    loan = {"balance": share(0, 400), "interest": 0.06, "borrowing_rate": 0.05, "repayment_rate": 0.1}
    own["universal_life"] |= extras | {"loan": loan | {"credited_rate": 0.04}, "grace": {}}
    refund = {"refundable_premiums": 900, "refund_years": 11, "surrender_share": [0, 0.2, 0.5]}
    own["return_of_premium_term"] = lapses | extras | refund
    own["whole_life"] = (
        lapses | extras | {"loan": loan, "cash_value": [50, 99, 200], "dividends": {"scale": 5}}
    )
    additions = {"face_amount": 900, "single_premium": 400, "cash_value": 410, "dividend_scale": 8}
    own["whole_life"]["paid_up_additions"] = additions | {"share": share(0, 1)}
    index = {"series": "us", "cap": 0.09, "option_budget": 0.04}
    rates = {"credited_rate": share(0, 0.06), "guaranteed_rate": share(0, 0.04)}
    indexed = {"index": index, "fixed_account": {"share": share(0, 0.5)} | rates} | dict.fromkeys(rates)
    own["indexed_universal_life"] = own["universal_life"] | indexed
    own["indexed_annuity"] = own["fixed_annuity"] | indexed | {"term_years": 999}
    own["indexed_annuity"]["glwb"] = own["variable_annuity"]["glwb"] | {"base": 2e5}
    return {key: value for key, value in (plan | own[product]).items() if value is not None}


def random_valuation(product, seed):
    random = np.random.default_rng(seed)
    plans = {str(number): random_plan(product, random) for number in range(20)}
    return seriatim.Valuation(
        valuation_date=ON,
        inforce=pl.DataFrame({"policy_id": list(plans), "plan": list(plans)}),
        scenarios=scenario_frame(
            MONTHS,
            ust_1y=np.clip(0.03 + random.normal(0, 0.004, MONTHS + 1).cumsum(), -0.01, 0.15),
            us=random.normal(0.004, 0.06, MONTHS + 1),
            intl=random.normal(0.004, 0.06, MONTHS + 1),
        ),
        close_tables=["table"],
        mortality_tables={"table": pl.DataFrame({"age": range(50, 91), "q": 0.003 * 1.1 ** np.arange(41)})},
        age_tables={"scale": {0: 0.01}, "renewal": {50: 8, 70: 60}, "income": {55: 0.04, 70: 0.06}},
        plans=plans,
    )


def assert_equal(one, other, size):
    assert np.abs(one - other).max(initial=0) <= 1e-11 * max(size, 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("product", [name for name in BUILT_IN if name != "factor"])
def test_policies_accounts_and_cash_roll_forward(product, seed):
    valuation = random_valuation(product, seed)
    found = traces(valuation)
    assert len(found) == 20
    for name, trace in found.items():
        plan, covered = valuation.plans[name], trace["policies"] > 0
        count, none = plan["policy_count"] * (1 - plan["quota_share"]), 0 * trace["policies"]
        if not covered.any():  # past its level period, and profitable
            assert product == "term"
            continue

        policies = np.append(count, trace["policies_at_end"][:-1])
        left = trace["deaths"] + trace.get("lapses", none) + trace.get("shock_lapses", none)
        assert_equal(trace["policies"][covered], policies[covered], count)
        assert_equal((policies - left)[covered], trace["policies_at_end"][covered], count)
        assert min(trace[amount].min() for amount in (*OUTGO, "policies_at_end", "account_at_end")) >= 0

        account = np.append(plan.get("account_value", 0), trace["account_at_end"][:-1])
        if "account_value" in plan:
            funded = account + trace["premium"] * (1 - plan["premium_load"])
            funded -= trace.get("glwb_withdrawal", none) + trace.get("partial_withdrawal", none)
            if product == "variable_annuity":
                funded = funded * (1 - plan["account_fee"] / 12) - trace["rider_fees"]
            if product == "indexed_annuity":
                funded -= trace["rider_fees"]
            charged = np.maximum(funded - trace.get("charges", none), trace.get("collateral", none))
            assert_equal(
                (charged + trace["interest"])[covered], trace["account_at_end"][covered], account.max()
            )

        separate = product.startswith("variable")
        held = policies * account * separate
        assert_equal(trace["separate_account"], held, held.max())
        moved_in = np.append(held[1:], 0) - held - trace["fund_income"] + trace["fund_manager_fees"]
        cash = trace["premiums"] - sum(trace[amount] for amount in OUTGO)
        cash += trace.get("option_payoff", none) - trace.get("option_cost", none)
        cash -= trace.get("rider_benefits", none) + trace.get("dividends", none)
        cash += trace.get("loan_repayments", none) - trace.get("loan_advances", none)
        assert_equal(trace["net_cashflow"], cash - moved_in, max(held.max(), np.abs(cash).max()))

        if "loan" in plan:
            # What is lent grows at the loan's rate. Some of it is lost only if it exceeds a cash value.
            growth, lent = 1.06 ** (1 / 12), trace["policies_at_end"] * trace["loan_at_end"]
            opening = np.append(0, lent[:-1]) + trace["loan_advances"]
            accrued = (
                (trace["policies"] + trace["policies_at_end"]) / 2 * trace["loan_at_end"] * (1 - 1 / growth)
            )
            lost = (opening + accrued - trace["loan_repayments"] - lent)[covered]
            is_secured = (trace["surrender_benefits"] > trace["lapses"] * trace["loan_at_end"])[covered]
            assert lost.min() >= -1e-9 * opening.max()
            assert_equal(lost[is_secured], 0, opening.max())
        if "credited_rate" in (rates := plan.get("fixed_account", plan)):
            assert trace["credited_rate_at_end"][covered].min() >= rates["guaranteed_rate"]
        if product == "variable_annuity":
            income = trace["glwb_withdrawal"] + trace["glwb_claim"]
            assert not trace["account_at_end"][trace["glwb_claim"] > 0].any()
            assert (income[trace["glwb_rate_at_end"] > 0] > 0).all()
