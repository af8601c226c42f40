"""Arrays in, arrays out: products, the loops that run them, exact sums, reserves and scenarios."""

from seriatim_kernels.interface.functions import clamp, monthly, monthly_growth
from seriatim_kernels.interface.inputs import (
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
from seriatim_kernels.interface.month import Month
from seriatim_kernels.interface.product import Product, ProductError
from seriatim_kernels.interface.state import State, balance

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
