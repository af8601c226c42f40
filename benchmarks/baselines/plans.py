"""The plans of the benchmarks' blocks, and what the policies with guarantees have by month.

Only NumPy is imported, so that a machine without Seriatim's pipeline can use them.
"""

from types import ModuleType

import numpy as np

BASIC_TERM = {
    "premium_mode": "monthly",
    "lapse_rate": [0.1, 0.08, 0.06, 0.04, 0.02],
    "commission_rate": [1, 0],
    "acquisition_expense": 300,
    "maintenance_expense": 60,
    "expense_inflation": 0.01,
}
"""These are the parameters of lifelib's BasicTerm_ME (MIT licence, by the lifelib Developers)."""

MONTHS = 360
SHARED = {"mortality_table": "table", "term_years": 999, "maintenance_expense": 100}
WITHDRAWAL_RATES = {60: 0.04, 65: 0.05, 75: 0.055}
WITHDRAWAL = SHARED | {
    "product": "variable_annuity",
    "fund": "us",
    "account_fee": 0.012,
    "glwb": {"start_age": 68, "withdrawal_rates": "withdrawals", "fee": 0.011, "step_up": True},
    "lapse_rate": [0.02, 0.02, 0.03, 0.03, 0.04, 0.04, 0.05, 0.12, 0.05],
    "surrender_charge": [0.07, 0.06, 0.05, 0.04, 0.03, 0.02, 0.01, 0],
    "dynamic_lapse": {"slope": 1.25, "threshold": 1.1, "floor": 0.3, "cap": 1.0},
}
UNIVERSAL = SHARED | {
    "product": "universal_life",
    "premium_mode": "annual",
    "premium_load": 0.15,
    "coi_multiplier": 1.4,
    "policy_charge": 8,
    "credited_rate": 0.04,
    "guaranteed_rate": 0.02,
    "crediting": {"reference_yield": "ust_10y", "spread": -0.005, "speed": 0.3},
    "shadow": {"interest": 0.05, "coi_multiplier": 1.0, "premium_load": 0.08, "lapse_rate": 0.005},
    "lapse_rate": [0.04, 0.03, 0.02],
    "unit_surrender_charge": [20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0],
}
# Internal Revenue Code section 7702(d).
CORRIDOR = {40: 2.5, 45: 2.15, 50: 1.85, 55: 1.5, 60: 1.3, 65: 1.2, 70: 1.15, 75: 1.05, 90: 1.05, 95: 1}


def clock(duration: np.ndarray, issue_age: np.ndarray, rates: np.ndarray, xp: ModuleType = np) -> tuple:
    """Return the policy month and year, the age and the monthly death rate, by month and policy.

    `rates` are annual, by attained age and policy year. `xp` is NumPy or `jax.numpy`.
    """
    policy_month = duration + xp.arange(MONTHS)[:, None]
    year = policy_month // 12
    age, death_rates = issue_age + year, 1 - (1 - rates) ** (1 / 12)
    return policy_month, year, age, death_rates[age, xp.minimum(year, rates.shape[1] - 1)]


def withdrawal_inputs(
    duration: np.ndarray, issue_age: np.ndarray, rates: np.ndarray, xp: ModuleType = np
) -> dict[str, np.ndarray]:
    """Return what the withdrawal benefit reads by month and policy. No one has begun to withdraw."""
    policy_month, year, age, death_rate = clock(duration, issue_age, rates, xp)
    start_age = WITHDRAWAL["glwb"]["start_age"]
    share = WITHDRAWAL_RATES[max(age for age in WITHDRAWAL_RATES if age <= start_age)]
    return {
        "anniversary": policy_month % 12 == 0,
        "withdrawal": xp.where(age >= start_age, share / 12, 0),
        "death_rate": death_rate,
        "lapse_rate": xp.take(xp.asarray(WITHDRAWAL["lapse_rate"]), year, mode="clip"),
        "surrender_charge": xp.take(xp.asarray(WITHDRAWAL["surrender_charge"]), year, mode="clip"),
    }
