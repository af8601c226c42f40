"""New ten-year variable annuities as arrays, with all that does not depend on the scenario worked out."""

from typing import NamedTuple

import numpy as np
import polars as pl

from lifelib_models import ANNUITY_PLAN as PLAN
from lifelib_models import DYNAMIC_LAPSE as RULE
from seriatim import Valuation, load_mortality_table

MONTHS = 120
KEPT = 1 - PLAN["account_fee"] / 12
# factor = INTERCEPT - slope * face / account
INTERCEPT, SLOPE = 1 + RULE["slope"] * RULE["threshold"], RULE["slope"]
FLOOR, CAP = RULE["floor"], RULE["cap"]


class Annuities(NamedTuple):
    deposit: np.ndarray
    face: np.ndarray
    death_rate: np.ndarray
    """Monthly, by month and policy."""
    lapse_rate: np.ndarray
    """Annual, by month; and so are the next two."""
    surrender_charge: np.ndarray
    expense: np.ndarray
    returns: np.ndarray
    """By month and scenario."""

    @property
    def issue_costs(self) -> float:
        return PLAN["commission_rate"] * self.deposit.sum() + PLAN["acquisition_expense"] * len(self.deposit)


def annuities_of(valuation: Valuation) -> Annuities:
    inforce: pl.DataFrame = valuation.inforce
    month = np.arange(MONTHS)
    year = month // 12
    rates = load_mortality_table(valuation.mortality_tables["sample"]).rates
    q = rates[inforce["issue_age"].to_numpy() + year[:, None], np.minimum(year, 5)[:, None]]
    returns = valuation.scenarios.path.filter(pl.col("month").is_between(1, MONTHS)).sort("month", "scenario")
    return Annuities(
        inforce["premium"].to_numpy().astype(float),
        inforce["face_amount"].to_numpy().astype(float),
        1 - (1 - q) ** (1 / 12),
        np.take(PLAN["lapse_rate"], year, mode="clip"),
        np.take(PLAN["surrender_charge"], year, mode="clip"),
        PLAN["maintenance_expense"] / 12 * (1 + PLAN["expense_inflation"]) ** (month / 12),
        returns["fund"].to_numpy().reshape(MONTHS, -1).copy(),
    )
