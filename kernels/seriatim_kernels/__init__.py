"""Arrays in, arrays out: products, the loops that run them, exact sums, reserves and scenarios."""

from seriatim_kernels.interface.functions import clamp, monthly
from seriatim_kernels.interface.inputs import (
    Fund,
    InsuredPolicy,
    Policy,
    Table,
    choice,
    flag,
    fund,
    group,
    number,
    rate,
    table,
    whole,
)
from seriatim_kernels.interface.month import Month
from seriatim_kernels.interface.product import Product, ProductError
from seriatim_kernels.interface.state import State, balance

__all__ = [
    "Fund",
    "InsuredPolicy",
    "Month",
    "Policy",
    "Product",
    "ProductError",
    "State",
    "Table",
    "balance",
    "choice",
    "clamp",
    "flag",
    "fund",
    "group",
    "monthly",
    "number",
    "rate",
    "table",
    "whole",
]
