"""Two blocks with guarantees, as Seriatim valuations and as arrays: a lifetime withdrawal benefit, and
universal life with a secondary guarantee. Each is projected for 30 years, when the policies left mature.
"""

from datetime import date

import numpy as np
import polars as pl

import seriatim
from baselines.plans import CORRIDOR, MONTHS, UNIVERSAL, WITHDRAWAL_RATES, clock, withdrawal_inputs

CURVE = pl.DataFrame({"tenor_years": [0.25, 1, 10, 30], "yield": [0.037, 0.0355, 0.0415, 0.048]})


def valuation_of(plan: dict, policies: int, scenarios: int) -> seriatim.Valuation:
    random = np.random.default_rng(1)
    face = random.integers(100, 600, policies) * 1000.0
    issued = np.datetime64("2027-01") - random.integers(1, 100, policies).astype("timedelta64[M]")
    inforce = pl.DataFrame(
        {
            "issue_date": issued.astype("datetime64[D]"),
            "issue_age": random.integers(50, 66, policies),
            "face_amount": face,
        }
    ).with_row_index("policy_id")
    if "glwb" in plan:
        inforce = inforce.with_columns(
            account_value=face * random.uniform(0.7, 1.3, policies),
            issue_age=pl.col("issue_age") - 7,
            glwb_base=face,
        )
    else:
        funded = face * random.uniform(0, 0.06, policies)
        inforce = inforce.with_columns(
            account_value=funded, shadow_account=1.5 * funded, premium=0.014 * face
        )
    return seriatim.Valuation(
        valuation_date=date(2026, 12, 31),
        projection_years=MONTHS // 12,
        inforce=inforce,
        scenarios=seriatim.generate_scenarios(CURVE, count=scenarios, years=31, seed=1).select(
            "scenario", "month", "ust_1y", "ust_10y", "us"
        ),
        mortality_tables={"table": "soa:3265"},
        age_tables={"withdrawals": WITHDRAWAL_RATES} if "glwb" in plan else {},
        plans={"plan": plan},
    )


def withdrawal_arrays(valuation: seriatim.Valuation) -> tuple[dict, dict, np.ndarray]:
    """What opens each policy; what it has by month and policy; and returns by month and scenario."""
    inforce = valuation.inforce
    opening = {"account": inforce["account_value"].to_numpy(), "base": inforce["face_amount"].to_numpy()}
    return opening, withdrawal_inputs(*_lives(inforce)), _series(valuation, "us")[1 : MONTHS + 1]


def universal_arrays(valuation: seriatim.Valuation) -> tuple[dict, dict, np.ndarray]:
    """The shadow account reads no scenario, so it is rolled forward here, once for each policy."""
    inforce, shadow = valuation.inforce, UNIVERSAL["shadow"]
    policy_month, year, age, death_rate = clock(*_lives(inforce))
    face, premium = (
        inforce["face_amount"].to_numpy(),
        inforce["premium"].to_numpy() * (policy_month % 12 == 0),
    )
    growth, balance, guaranteed = (
        (1 + shadow["interest"]) ** (1 / 12),
        inforce["shadow_account"].to_numpy(),
        [],
    )
    for paid, q in zip(premium, death_rate, strict=True):
        balance = balance + paid * (1 - shadow["premium_load"])
        balance = balance - shadow["coi_multiplier"] * q * np.maximum(
            face / growth - np.maximum(balance, 0), 0
        )
        guaranteed.append(balance >= 0)
        balance = balance * growth
    monthly = {
        "anniversary": policy_month % 12 == 0,
        "premium": premium,
        "corridor": np.interp(age, list(CORRIDOR), list(CORRIDOR.values())),
        "death_rate": death_rate,
        "lapse_rate": 1 - (1 - np.take(UNIVERSAL["lapse_rate"], year, mode="clip")) ** (1 / 12),
        "lapse_rate_if_exhausted": np.where(guaranteed, 1 - (1 - shadow["lapse_rate"]) ** (1 / 12), 1),
        "surrender_charge": np.take(UNIVERSAL["unit_surrender_charge"], year, mode="clip") * face / 1000,
    }
    quoted = _series(valuation, "ust_10y")[:MONTHS]
    target = (1 + quoted / 2) ** 2 - 1 + UNIVERSAL["crediting"]["spread"]
    return {"account": inforce["account_value"].to_numpy(), "face": face}, monthly, target


def _lives(inforce: pl.DataFrame) -> tuple[np.ndarray, ...]:
    """Return the policies' durations and issue ages, and their mortality rates."""
    duration = np.datetime64("2027-01") - inforce["issue_date"].to_numpy().astype("datetime64[M]")
    rates = seriatim.load_mortality_table("soa:3265").rates
    return duration.astype(int), inforce["issue_age"].to_numpy(), rates


def _series(valuation: seriatim.Valuation, name: str) -> np.ndarray:
    table = valuation.scenarios.path.sort("month", "scenario")
    return table[name].fill_null(0).to_numpy().reshape(-1, table["scenario"].n_unique())
