"""The basis is the plain data that a projection needs beside its rows, tables and scenarios.

Workers use this module, so checkpoints depend on its source. `plans.py` builds and checks a basis.
"""

from dataclasses import dataclass, field
from datetime import date
from string import Formatter

import numpy as np
from numpy.typing import NDArray

from seriatim.io.headers import column_name, comparable_name
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.ir.graph import Formulas

MAX_MONTHS = 1_800
EPOCH = date(1970, 1, 1)  # A date is held as its number of days after this one.

PlanValue = float | str | tuple[float, ...]
"""A plan gives an input a number, a name that may be a template, or a list by policy year."""

Rates = dict[str, NDArray[np.float64]]
"""A table is indexed by attained age and policy year. An age table's key starts with AGE_TABLES."""
AGE_TABLES = "age_tables."


@dataclass(frozen=True)
class Plan:
    """A plan is a product with values for its inputs, which apply wherever a row gives none."""

    name: str
    product: int | None  # It is a position in `Basis.products`, or None if each row names its own.
    segment: str | None
    values: dict[str, PlanValue]
    features: dict[str, str] = field(default_factory=dict)
    """The tables that the plan writes and the yields that it names decide its product's formulas."""
    is_valid: bool = True  # The rows of an invalid plan do not repeat its problem.
    declined: tuple[str, ...] = ()  # The plan writes these features as false, so it has not forgotten them.


@dataclass(frozen=True)
class Basis:
    valuation_date: date
    new_business: bool
    projection_years: int | None
    products: tuple[Formulas, ...]  # A product appears once for each set of features with which it is used.
    plans: tuple[Plan, ...]
    segments: tuple[str, ...]  # The settings or the products name these. The in-force may name others.
    tables: tuple[str, ...]
    age_tables: tuple[str, ...]
    funds: tuple[str, ...]
    standards: dict[str, Standard] | None = None
    """The segments' standards are kept only if a cash flow depends on them."""

    def names(self, kind: str) -> tuple[str, ...]:
        return {"table": self.tables, "age table": self.age_tables, "fund": self.funds}[kind]


def name_key(kind: str, name: str) -> str:
    """Return the form in which names are compared. A fund matches like the header of its scenario column."""
    return comparable_name(name) if kind == "fund" else name.strip().casefold()


def template_fields(template: str) -> list[str]:
    """Return the in-force columns that a template such as `vbt_{sex}_{smoker}` refers to."""
    return [column_name(field) for _, field, _, _ in Formatter().parse(template) if field is not None]


def is_closed(rates: NDArray[np.float64]) -> bool:
    """Return whether no one outlives a mortality table. An open table says nothing of later ages."""
    return bool((rates[-1] == 1).all())
