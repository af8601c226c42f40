"""lifelib's models (MIT licence, by the lifelib Developers), and the same inputs as Seriatim valuations.

The tests compare results with these models, and the benchmarks time them.
"""

from datetime import date
from pathlib import Path
from typing import Any

import lifelib
import modelx
import numpy as np
import pandas as pd
import polars as pl

from baselines.plans import BASIC_TERM
from seriatim import Valuation

ON = date(2026, 12, 31)


def read_projection(name: str) -> Any:
    return modelx.read_model(Path(lifelib.__file__).parent / "libraries" / name).Projection


def mortality_table(projection: Any) -> pl.DataFrame:
    """lifelib has a row for each attained age, and five select columns before the ultimate one."""
    rates = projection.mort_table
    years = [1, 2, 3, 4, 5, None]
    return pl.concat(
        pl.DataFrame({"age": rates.index.to_numpy(), "q": rates.iloc[:, column].to_numpy()}).with_columns(
            policy_year=pl.lit(year, pl.Int64)
        )
        for column, year in enumerate(years)
    )


def inforce(points: pd.DataFrame, **columns: Any) -> pl.DataFrame:
    """A duration of 1 is an issue in the valuation month, and 0 one in the month after."""
    issue_months = np.datetime64("2027-01") - points["duration_mth"].to_numpy().astype("timedelta64[M]")
    return pl.DataFrame(
        {
            "policy_id": [str(point) for point in points.index],
            "issue_date": issue_months.astype("datetime64[D]"),
            "issue_age": points["age_at_entry"].to_numpy(),
            "term_years": points["policy_term"].to_numpy(),
            "face_amount": points["sum_assured"].to_numpy(),
            "policy_count": points["policy_count"].to_numpy(),
            **{name: np.asarray(values) for name, values in columns.items()},
        }
    )


def scenarios(returns: np.ndarray) -> pl.DataFrame:
    """From returns by scenario and month. A month's return is on the row where the month ends."""
    scenario, month = np.indices((len(returns), returns.shape[1] + 1)).reshape(2, -1)
    fund = np.pad(returns, ((0, 0), (1, 0))).ravel()
    return pl.DataFrame({"scenario": scenario + 1, "month": month, "ust_1y": 0.02, "fund": fund})


def basic_term(projection: Any) -> Valuation:
    """BasicTerm_ME. On the scenario's yields, a present value uses lifelib's discount factors."""
    factors = np.asarray(projection.disc_factors())
    yields = 2 * ((factors[:-1] / factors[1:]) ** 6 - 1)
    plan = {"product": "term", "mortality_table": "sample"} | BASIC_TERM
    return Valuation(
        valuation_date=ON,
        new_business=True,
        inforce=inforce(projection.model_point(), premium=projection.premium_pp()),
        scenarios=pl.DataFrame({"scenario": 1, "month": np.arange(len(yields)), "ust_1y": yields}),
        mortality_tables={"sample": mortality_table(projection)},
        plans={"term": plan},
        segments={"term": {"standard": "pv"}},
    )


DYNAMIC_LAPSE = {"slope": 0.7, "threshold": 1.1, "floor": 0.5, "cap": 2.0}
ANNUITY_PLAN = {
    "product": "variable_annuity",
    "mortality_table": "sample",
    "fund": "fund",
    "gmdb": True,
    "gmab": True,
    "premium_mode": "single",
    "account_fee": 0.01,
    "lapse_rate": [0.1, 0.09, 0.08, 0.07, 0.06, 0.05, 0.04, 0.03, 0.02],
    "surrender_charge": [0.1, 0.09, 0.08, 0.07, 0.06, 0.05, 0.04, 0.03, 0.02, 0.01, 0],
    "dynamic_lapse": DYNAMIC_LAPSE,
    "commission_rate": 0.05,
    "acquisition_expense": 5000,
    "maintenance_expense": 500,
    "expense_inflation": 0.01,
}
_DYNAMIC_LAPSE_RATE = """
def lapse_rate(t):
    factor = 1 - {slope} * (sum_assured() / av_pp_at(t, "MID_MTH") - {threshold})
    return np.clip(factor, {floor}, {cap}) * np.maximum(0.1 - 0.01 * duration(t), 0.02)
"""


def annuity_projection(policies: int, scenario_count: int) -> Any:
    """CashValue_ME_EX2 with fees, deaths and the Academy's dynamic lapse, on new ten-year contracts."""
    projection = read_projection("savings/CashValue_ME_EX2")
    random = np.random.default_rng(1)
    points = projection.model_point_1.iloc[[0] * policies].set_axis(
        pd.RangeIndex(1, policies + 1, name="point_id")
    )
    projection.model_point_table = points.assign(
        spec_id="B",
        policy_count=1,
        age_at_entry=random.integers(45, 75, policies),
        premium_pp=random.integers(300, 600, policies) * 1000,
    )
    projection.scen_size, projection.sim_id = scenario_count, 5
    projection.lapse_rate.formula = _DYNAMIC_LAPSE_RATE.format(**DYNAMIC_LAPSE)
    return projection


def annuity(projection: Any) -> Valuation:
    points = projection.model_point_table
    returns = projection.inv_return_table().to_numpy().reshape(projection.scen_size, -1)
    return Valuation(
        valuation_date=ON,
        new_business=True,
        inforce=inforce(points, premium=points["premium_pp"], account_value=points["av_pp_init"]),
        scenarios=scenarios(returns[:, :132]),
        mortality_tables={"sample": mortality_table(projection)},
        plans={"annuity": ANNUITY_PLAN},
    )
