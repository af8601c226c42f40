"""The numerical core of Seriatim, which takes arrays and returns arrays.

The names below are the product language. Users import them from `seriatim.products`.
"""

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
from seriatim_kernels.dsl.product import Month, Product, ProductError
from seriatim_kernels.dsl.state import State, balance, cash_flow, output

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
    "cash_flow",
    "choice",
    "clamp",
    "day",
    "flag",
    "fund",
    "group",
    "monthly",
    "monthly_growth",
    "number",
    "output",
    "rate",
    "table",
    "treasury",
    "whole",
]
