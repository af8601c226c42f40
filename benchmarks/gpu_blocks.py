"""The blocks of the GPU benchmark, as the arrays that a back end reads. All their data are synthetic."""

from typing import NamedTuple

import numpy as np

from baselines.plans import BASIC_TERM, MONTHS, WITHDRAWAL, WITHDRAWAL_RATES
from seriatim_kernels import Product
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import record
from seriatim_kernels.ir.rows import IN_TABLE, Lookup, Rows, layout_of
from seriatim_kernels.products.term import term
from seriatim_kernels.products.variable_annuity import variable_annuity

AGES = np.arange(121)
MORTALITY = np.minimum((0.0002 + 0.00001 * 1.088**AGES)[:, None] * 1.1 ** np.arange(6), 1)
"""Makeham's law, by attained age and policy year. Like lifelib's table, it has five select years."""

Policies = dict[str, np.ndarray]


class Block(NamedTuple):
    formulas: Formulas
    rows: Rows
    scenarios: int

    @property
    def cells(self) -> int:
        """A cell is one month in force, of one row on one scenario."""
        months = self.rows.cover["end_month"] - self.rows.cover["first_month"]
        return int(months.sum()) * self.scenarios

    def head(self, count: int) -> "Block":
        return self._replace(rows=self.rows.take(np.arange(min(count, self.rows.count))))


def annuity_policies(count: int, random: np.random.Generator) -> Policies:
    """Return policies with the ranges of those that the CPU's benchmark projects."""
    face = random.integers(100, 600, count) * 1000.0
    return {
        "duration": random.integers(1, 100, count),
        "issue_age": random.integers(43, 59, count),
        "face_amount": face,
        "account_value": face * random.uniform(0.7, 1.3, count),
    }


def fund_returns(scenarios: int, random: np.random.Generator) -> np.ndarray:
    """Return lognormal returns by month and scenario, with a drift of 6% and a volatility of 16% a year."""
    return np.expm1(random.normal(0.06 / 12, 0.16 / 12**0.5, (MONTHS, scenarios)))


def annuity_block(policies: Policies, returns: np.ndarray) -> Block:
    rates = np.array([0, *WITHDRAWAL_RATES.values()])[np.digitize(AGES, list(WITHDRAWAL_RATES))]
    fund = np.pad(returns, ((1, 0), (0, 0)))  # A month's return is on the row where the month ends.
    return _block(variable_annuity, WITHDRAWAL, policies, {"glwb.withdrawal_rates": rates[:, None]}, [fund])


def term_policies(count: int, random: np.random.Generator) -> Policies:
    """Return model points with the ranges of lifelib's, some of which are issued in the next three years."""
    age, years = random.integers(20, 60, count), 5 * random.integers(2, 5, count)
    face = random.integers(10, 1001, count) * 1000.0
    return {
        "duration": random.integers(-36, 12 * years),
        "issue_age": age,
        "term_years": years,
        "face_amount": face,
        "policy_count": random.integers(1, 101, count),
        "premium": np.round(1.5 * face * MORTALITY[age + years // 2, -1] / 12, 2),
    }


def term_block(policies: Policies) -> Block:
    return _block(term, BASIC_TERM, policies, {}, [])


def term_in_numpy(policies: Policies, months: int) -> np.ndarray:
    """Return BasicTerm_ME's net cash flow by month, from lifelib's formulas and none of Seriatim's code."""
    count, cash = policies["policy_count"], np.zeros((months, 1))
    alive = count * (policies["duration"] > 0)
    for t in range(months):
        month = policies["duration"] + t
        year, issued = np.maximum(month // 12, 0), count * (month == 0)
        alive = (alive + issued) * (year < policies["term_years"])
        q = MORTALITY[policies["issue_age"] + year, np.minimum(year, 5)]
        deaths = alive * (1 - (1 - q) ** (1 / 12))
        kept = policies["premium"] * (year > 0)  # The first year's commission is the whole premium.
        expenses = 300 * issued + alive * 60 / 12 * 1.01 ** (t / 12)
        cash[t] = (alive * kept - deaths * policies["face_amount"] - expenses).sum()
        alive = (alive - deaths) * (1 - np.maximum(0.1 - 0.02 * year, 0.02)) ** (1 / 12)
    return cash


def _block(
    product: Product, plan: dict, policies: Policies, by_age: dict[str, np.ndarray], funds: list[np.ndarray]
) -> Block:
    """Resolve one plan's inputs as the pipeline would. An input that is not given takes its default."""
    features = {name: "" for name, value in plan.items() if isinstance(value, dict)}
    formulas, _ = record(product, features)
    given = plan | policies | {f"{name}.{key}": each for name in features for key, each in plan[name].items()}
    by_age = by_age | {"mortality_table": MORTALITY}
    tables, inputs = {key: Lookup(rates[None, :, :, None]) for key, rates in by_age.items()}, {}
    for key in layout_of(formulas).columns:
        rule = formulas.inputs[key]
        # The pipeline holds a missing date as the valuation date's policy month, and a missing number as 0.
        default = policies["duration"] if rule.kind == "date" else np.nan_to_num(rule.default_number)
        value = given.get(key, inputs.get(rule.same_as, default))
        if isinstance(value, list):
            tables[key], value = Lookup(np.array(value, float)[None, None, :, None]), IN_TABLE
        elif key in tables or rule.kind == "fund":
            value = 0  # This is the position of the only table or fund.
        elif isinstance(value, str):
            value = rule.choices[value]
        inputs[key] = np.asarray(value, float)

    duration = policies["duration"]
    end = np.minimum(12 * inputs["term_years"] - duration, MONTHS)  # No one reaches the table's last age.
    cover = {"plan": 0, "calendar": 12 * 2027, "issue_age": inputs["issue_age"], "last_age": AGES[-1]}
    cover |= {"duration": duration, "first_month": np.maximum(-duration, 0), "end_month": end}
    cover |= {"stop_month": end + bool(formulas.maturity)}
    cover = {name: np.asarray(column, float) for name, column in cover.items()}
    rows = Rows(len(duration), cover, list(inputs.values()), tables, funds)
    return Block(formulas, rows, funds[0].shape[1] if funds else 1)
