"""Synthetic policies, with the spread of ages, sizes and durations that a real block has."""

from datetime import date

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

VALUATION_DATE = date(2026, 12, 31)


def term_policies(rows: int, random: Generator, most_years_in_force: int = 30) -> pl.DataFrame:
    level_years = random.choice([10, 20, 30], rows, p=[0.25, 0.5, 0.25])
    years_in_force = random.uniform(0, np.minimum(level_years, most_years_in_force) - 0.1)
    lives = _lives("term", "T", random, ages=(25, 60), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=300_000, step=25_000)
    # Priced on mortality half way through the level period, which doubles every eight years of age.
    mortality = 0.0009 * 2 ** ((lives["issue_age"].to_numpy() + level_years / 2 - 45) / 8)
    yearly = face_amount * mortality * np.where(lives["smoker"] == "SM", 2.2, 1) + 70
    return lives.with_columns(
        term_years=95 - pl.col("issue_age"),
        post_level_level_years=level_years,
        face_amount=face_amount,
        premium=(yearly / 12).round(2),
    )


def whole_life_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(0, 25, rows)
    lives = _lives("wl", "W", random, ages=(40, 55), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=100_000, step=10_000)
    grown = face_amount * np.clip(years_in_force - 2, 0, 15)
    return lives.with_columns(
        face_amount=face_amount,
        premium=face_amount * 0.032,
        paid_up_additions_face_amount=(grown * 0.01).round(2),
    )


def return_of_premium_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(0.01, 19.9, rows)
    lives = _lives("rop", "R", random, ages=(25, 50), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=250_000, step=25_000)
    premium = (face_amount * 0.005 * 2 ** ((lives["issue_age"].to_numpy() - 45) / 10)).round(2)
    return lives.with_columns(
        face_amount=face_amount, premium=premium, refundable_premiums=premium * np.ceil(years_in_force)
    )


def variable_life_policies(rows: int, random: Generator, least_years_in_force: float = 0) -> pl.DataFrame:
    years_in_force = random.uniform(least_years_in_force, 20, rows)
    lives = _lives("vul", "V", random, ages=(38, 65), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=400_000, step=25_000)
    premium = (face_amount * 0.011 * 2 ** ((lives["issue_age"].to_numpy() - 45) / 15)).round(2)
    return lives.with_columns(
        face_amount=face_amount,
        premium=premium,
        account_value=(premium * np.ceil(years_in_force) * random.uniform(0.7, 1.4, rows)).round(2),
        fund=random.choice(["us", "balanced", "fixed"], rows, p=[0.45, 0.45, 0.1]),
    )


def annuity_policies(rows: int, random: Generator) -> pl.DataFrame:
    term_years = random.choice([10, 15, 20], rows)
    years_in_force = random.uniform(0, np.minimum(term_years - 0.1, 12))
    lives = _lives("annuity", "A", random, ages=(45, 72), years_in_force=years_in_force)
    deposit = _amounts(random, rows, median=120_000, step=5_000)
    growth = random.lognormal(0.015 * years_in_force, 0.08 * np.sqrt(years_in_force))
    return lives.with_columns(
        term_years=term_years,
        face_amount=deposit,
        premium=0.0,
        account_value=(deposit * growth).round(2),
        fund=random.choice(["us", "intl", "small", "balanced"], rows, p=[0.4, 0.1, 0.1, 0.4]),
    )


def universal_life_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(0, 15, rows)
    lives = _lives("ul", "U", random, ages=(45, 70), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=500_000, step=25_000)
    premium = (face_amount * 0.010 * 2 ** ((lives["issue_age"].to_numpy() - 45) / 14)).round(2)
    paid = premium * np.ceil(years_in_force)
    return lives.with_columns(
        face_amount=face_amount,
        premium=premium,
        account_value=(paid * random.uniform(0.5, 0.8, rows)).round(2),
        shadow_account=(paid * 1.025**years_in_force * random.uniform(0.8, 0.9, rows)).round(2),
    )


def indexed_life_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(10.1, 16, rows)  # The plan closed before VM-20 began.
    lives = _lives("iul", "I", random, ages=(42, 62), years_in_force=years_in_force)
    face_amount = _amounts(random, rows, median=400_000, step=25_000)
    premium = (face_amount * 0.018 * 2 ** ((lives["issue_age"].to_numpy() - 45) / 16)).round(2)
    return lives.with_columns(
        face_amount=face_amount,
        premium=premium,
        account_value=(premium * np.ceil(years_in_force) * random.uniform(0.7, 1.0, rows)).round(2),
        index_growth=(1.08 ** (years_in_force % 1)).round(4),
    )


def income_policies(rows: int, random: Generator) -> pl.DataFrame:
    """Return variable annuities with a lifetime withdrawal benefit, whose base is their face amount."""
    years_in_force = random.uniform(0, 12, rows)
    lives = _lives("income", "G", random, ages=(55, 72), years_in_force=years_in_force)
    base = _amounts(random, rows, median=180_000, step=5_000)
    return lives.with_columns(
        face_amount=base,
        premium=0.0,
        account_value=(base * random.uniform(0.7, 1.05, rows)).round(2),
        fund=random.choice(["us", "balanced"], rows, p=[0.3, 0.7]),
    )


def fixed_annuity_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(0, 8, rows)
    lives = _lives("fixed", "F", random, ages=(55, 78), years_in_force=years_in_force)
    deposit = _amounts(random, rows, median=100_000, step=5_000)
    credited_rate = (0.048 - 0.003 * years_in_force).round(3)
    return lives.with_columns(
        term_years=90 - pl.col("issue_age"),
        face_amount=deposit,
        premium=0.0,
        account_value=(deposit * (1 + credited_rate) ** years_in_force).round(2),
        credited_rate=credited_rate,
    )


def indexed_annuity_policies(rows: int, random: Generator) -> pl.DataFrame:
    years_in_force = random.uniform(0, 10, rows)
    lives = _lives("indexed", "X", random, ages=(55, 70), years_in_force=years_in_force)
    deposit = _amounts(random, rows, median=130_000, step=5_000)
    return lives.with_columns(
        face_amount=deposit,
        premium=0.0,
        term_years=90 - pl.col("issue_age"),
        account_value=(deposit * 1.025 ** np.floor(years_in_force)).round(2),
        index_growth=(1.08 ** (years_in_force % 1)).round(4),
    )


def payout_policies(rows: int, random: Generator) -> pl.DataFrame:
    """Return payout annuities that were issued to couples, of whom some have lost one life."""
    lives = _lives("payout", "P", random, ages=(60, 80), years_in_force=random.uniform(0, 15, rows))
    price = _amounts(random, rows, median=100_000, step=5_000)
    return lives.with_columns(
        face_amount=price,
        premium=0.0,
        payment=(price * (0.054 + 0.002 * (lives["issue_age"].to_numpy() - 60)) / 12).round(2),
        certain_years=random.choice([0, 10, 20], rows, p=[0.4, 0.45, 0.15]),
        joint_issue_age=pl.col("issue_age") + random.integers(-5, 6, rows),
        joint_sex=pl.col("sex").replace({"M": "F", "F": "M"}),
        joint_alive=random.choice(["both", "first", "second"], rows, p=[0.8, 0.1, 0.1]),
    )


def with_formula_reserves(policies: pl.DataFrame) -> pl.DataFrame:
    """Add rough stand-ins for the reserves of the demo's policies outside principle-based reserving."""
    plan, account, face_amount = pl.col("plan"), pl.col("account_value"), pl.col("face_amount")
    years = (VALUATION_DATE - pl.col("issue_date")).dt.total_days() / 365
    income_years = (94 - pl.col("issue_age") - years).clip(4)
    reserve = (
        pl.when(plan == "wl")
        .then(face_amount * 0.031 * years.clip(0, 15) + 0.47 * pl.col("paid_up_additions_face_amount"))
        .when(plan == "rop")
        .then(pl.col("refundable_premiums") * (0.4 + 0.03 * years))
        .when(plan == "ul")
        .then(1.6 * account)  # The secondary guarantee adds to it.
        .when(plan == "payout")
        .then(12 * pl.col("payment") * (1 - 1.045**-income_years) / 0.045)
        .otherwise(account)
    )
    operative_years = {"fixed": 2026, "indexed": 2029, "payout": 2029, "annuity": 0, "income": 0}
    is_carried = pl.col("issue_date").dt.year() < plan.replace_strict(operative_years, default=2017)
    return policies.with_columns(formula_reserve=pl.when(is_carried).then(reserve.round(2)))


def _lives(
    plan: str, prefix: str, random: Generator, ages: tuple[int, int], years_in_force: NDArray[np.float64]
) -> pl.DataFrame:
    rows = len(years_in_force)
    return pl.select(
        policy_id=prefix + pl.int_range(1, rows + 1).cast(pl.String).str.zfill(8),
        plan=pl.lit(plan),
        issue_date=pl.Series(np.datetime64(VALUATION_DATE) - (years_in_force * 365).astype("timedelta64[D]")),
        issue_age=pl.Series(random.integers(ages[0], ages[1] + 1, rows)),
        sex=pl.Series(["M", "F"]).gather(random.integers(0, 2, rows)),
        smoker=pl.Series(["NS", "SM"]).gather((random.random(rows) < 0.1).astype(int)),
    )


def _amounts(random: Generator, rows: int, median: float, step: float) -> NDArray[np.float64]:
    return np.maximum(np.round(random.lognormal(np.log(median), 0.6, rows) / step), 1) * step
