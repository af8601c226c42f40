"""Blocks whose cash flows are known in advance."""

from datetime import date

import numpy as np
import polars as pl

from seriatim import InsuredPolicy, Product, number
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.projection.model import Model
from support import flat_table, one_plan, scenario_frame


class Owing(InsuredPolicy):
    share: float = number("of the scenario's claims", default=1, low=-10)
    cash: float = number("surrender value", default=0)


def set_cash_value(policy, month, state):
    state.cash_value = policy.cash


def claim(policy, month, state):
    owed = policy.share * month.series("claims")
    state.death_benefits = state.policies * max(owed, 0)
    state.premiums = state.policies * max(-owed, 0)


WRITTEN = {"mortality_margin": False, "maintenance_expense": 0, "expense_inflation": 0}
"""What every built-in plan behind a filed figure must write."""

OWING = Product(name="block", standard="vm20", policy=Owing, opening=[set_cash_value], monthly=[claim])


def by_month(years, *scenarios):
    """From each scenario's amounts by month."""
    amounts = np.zeros((len(scenarios), 12 * years + 1))
    for row, months in zip(amounts, scenarios, strict=True):
        row[list(months)] = list(months.values())
    return amounts


def owing(claims, yields, segment=None, rows=None, **settings):
    """Pays `claims`, by scenario and month, or receives them where they are negative."""
    months = claims.shape[1] - 1
    return one_plan(
        OWING,
        rows=[{"issue_date": date(2027, 1, 1)} | row for row in rows or [{}]],
        plan={"term_years": months // 12, "lapse_rate": None, "premium": None},
        scenarios=scenario_frame(months, claims=claims, **yields),
        new_business=True,
        **({"segments": {"block": segment or {}}} | settings),
    )


def term(rows, plan=None, **settings):
    """20-year term at 2.00 per 1,000 from age 45, valued on the 2017 CSO at 4.5%."""
    keys = {
        "term_years": 20,
        "premium": 2.0,
        "premium_mode": "annual",
        "npr": {"mortality_table": "cso", "interest": 0.045},
    }
    defaults = {
        "valuation_date": date(2066, 12, 31),  # so that even long-standing policies were issued under VM-20
        "mortality_tables": {"table": flat_table(0.002), "cso": "soa:3291"},
        "scenarios": scenario_frame(480, ust_1y=0.04),
    }
    rows = [{"issue_age": 45, "issue_date": date(2066, 12, 1)} | row for row in rows]
    return one_plan("term", rows, keys | (plan or {}), **(defaults | settings))


def issued(years_ago):
    """So that the valuation date of `term` is the last day of a policy year."""
    return {"issue_date": date(2067 - years_ago, 1, 1)}


def unprojected(valuation, folder):
    """The model and the typed rows of a valuation, which give net premium reserves without a projection."""
    block = check_block(valuation, folder)
    return Model.of(block.basis, block.rates, block.scenarios), pl.concat(typed_batches(block.extracts))
