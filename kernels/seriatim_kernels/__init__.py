"""Arrays in, arrays out: products, the loops that run them, exact sums, reserves and scenarios."""

from seriatim_kernels.dsl.functions import clamp, monthly, monthly_growth
from seriatim_kernels.dsl.inputs import (
    AgeTable,
    Fund,
    InsuredPolicy,
    Policy,
    Table,
    age_table,
    choice,
    day,
    flag,
    fund,
    group,
    number,
    rate,
    table,
    treasury,
    whole,
)
from seriatim_kernels.dsl.product import Month, Product, ProductError, State, balance

__all__ = [
    "AgeTable",
    "Fund",
    "InsuredPolicy",
    "Month",
    "Policy",
    "Product",
    "ProductError",
    "State",
    "Table",
    "age_table",
    "balance",
    "choice",
    "clamp",
    "day",
    "flag",
    "fund",
    "group",
    "monthly",
    "monthly_growth",
    "number",
    "rate",
    "table",
    "treasury",
    "whole",
]
