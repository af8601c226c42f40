"""Measure what VM-21's standard projection costs, and how far its sampled cohorts are from every age.

    python benchmarks/standard_projection.py [--policies N] [--scenarios N] [--demonstration N ...]

The block has lifetime withdrawal benefits. Its company run has no cohorts, which makes the ratio highest.
"""

import argparse
import time
from datetime import date, timedelta
from typing import Any

import numpy as np
import polars as pl

import seriatim

ON, MONTHS = date(2026, 12, 31), 12 * 71
ASKING = {"segments.variable_annuity": {"standard_projection": True}}
PLAN = {
    **{"product": "variable_annuity", "mortality_table": "iam_{sex}", "term_years": 999, "fund": "us"},
    **{"account_fee": 0.012, "fund_expense": 0.006, "gmdb": True, "lapse_rate": 0.08},
    **{"maintenance_expense": 90, "expense_inflation": 0.02, "mortality_margin": False, "improvement": False},
    "surrender_charge": [0.07, 0.06, 0.05, 0.04, 0.03, 0.02, 0.01, 0],
    "glwb": {"start_age": 60, "withdrawal_rates": "payout", "bonus": [0.05] * 10 + [0], "fee": 0.011},
}
DYNAMIC_LAPSE = {"slope": 1.25, "threshold": 1.1, "floor": 0.5, "cap": 1}


def block(policies: int, scenarios: int) -> seriatim.Valuation:
    random, markets = np.random.default_rng(1), np.random.default_rng(2)
    days, ages = random.integers(30, 3650, policies), random.integers(50, 71, policies)
    deposits = random.lognormal(11.5, 0.7, policies)
    has_begun = (ages + days // 365 >= 65) & (random.random(policies) < 0.4)
    inforce = {
        "policy_id": [f"P{i}" for i in range(policies)],
        "issue_date": [ON - timedelta(int(each)) for each in days],
        "issue_age": ages,
        "sex": random.choice(["m", "f"], policies),
        "tax_qualified": random.random(policies) < 0.6,
        "face_amount": deposits,
        "account_value": deposits * random.uniform(0.7, 1.3, policies),
        "glwb_base": deposits * 1.05 ** (days // 365),
        "glwb_locked_rate": 0.05 * has_begun,
    }
    moves = markets.normal(0, 0.001, (scenarios, MONTHS))
    yields = np.clip(0.04 + moves.cumsum(axis=1) - moves[:, :1], 0, None)
    returns = np.expm1(markets.normal(0.0055, 0.035, yields.shape))
    return seriatim.Valuation(
        valuation_date=ON,
        inforce=pl.DataFrame(inforce),
        scenarios={"arrays": {"ust_1y": yields, "ust_10y": yields + 0.005, "us": returns}},
        mortality_tables={"iam_m": "soa:2581", "iam_f": "soa:2582"},
        age_tables={"payout": {60: 0.04, 65: 0.05, 75: 0.06}},
        plans={"glwb": PLAN},
    )


def timed(valuation: seriatim.Valuation) -> tuple[dict[str, Any], float]:
    start = time.process_time()
    summary = seriatim.value(valuation, progress=False).summary()
    return summary, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=2000)
    parser.add_argument("--scenarios", type=int, default=1000)
    parser.add_argument("--demonstration", type=int, nargs="*", default=[20, 200], help="block sizes")
    given = parser.parse_args()

    for lapses, plan in {"static": PLAN, "dynamic": PLAN | {"dynamic_lapse": DYNAMIC_LAPSE}}.items():
        alone = block(given.policies, given.scenarios).replace(plans={"glwb": plan})
        # The quicker of two runs leaves out the compiling.
        company, both = (min(timed(each)[1] for _ in range(2)) for each in (alone, alone.replace(ASKING)))
        print(f"{lapses} lapses: {company:.2f} CPU seconds alone, {both:.2f} with it: {both / company:.2f}x")
    for policies in given.demonstration:
        sampled = block(policies, given.scenarios).replace(ASKING)
        every_age = sampled.replace({"plans.glwb.withdrawal_cohorts": "every_age"})
        (near, quick), (exact, slow) = timed(sampled), timed(every_age)
        amount = exact["prescribed_projection_amount"]
        standard_error = exact["segments"]["variable_annuity"]["standard_error"]
        error = near["prescribed_projection_amount"] - amount
        print(
            f"{policies:,} policies: every age gives {amount:,.0f} in {slow:.1f} s. Sampling takes "
            f"{quick:.1f} s and is off by {error:+,.0f}, which is {error / amount:+.4%} of that and "
            f"{error / standard_error:+.1%} of the stochastic reserve's standard error."
        )


if __name__ == "__main__":
    main()
