"""The basis is the plain data that a projection needs beside its rows, tables and scenarios.

Workers use this module, so checkpoints depend on its source. `plans.py` builds and checks a basis.
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import accumulate
from string import Formatter

import numpy as np
from numpy.typing import NDArray
from pydantic import InstanceOf

from seriatim.inputs.assumptions.table import Assumption, Key
from seriatim.io.headers import column_name, comparable_name
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.rows import IN_TABLE, Floats

MAX_MONTHS = 1_800
EPOCH = date(1970, 1, 1)  # A date is held as its number of days after this one.

PlanValue = float | str | tuple[float, ...] | InstanceOf[Assumption]
"""A plan gives an input a number, a name that may be a template, a list by policy year, or a table."""

Rates = dict[str, NDArray[np.float64]]
"""A table is indexed by attained age and policy year. An age table's key starts with AGE_TABLES."""
AGE_TABLES = "age_tables."
TABLE_KINDS = ("table", "age table")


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

    @cached_property
    def tables(self) -> dict[str, Assumption]:
        """The values that are lists or tables, all as tables."""
        return {
            key: Assumption.of_list(value) if isinstance(value, tuple) else value
            for key, value in self.values.items()
            if not isinstance(value, float | str)
        }

    @property
    def plain_values(self) -> dict[str, float | str | tuple[float, ...]]:
        """The values, with a table's digest in its place."""
        return {
            key: repr(each) if isinstance(each, Assumption) else each for key, each in self.values.items()
        }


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
    treaties: tuple[str, ...] = ()  # Some row of the in-force cedes to each of these.
    operative_dates: dict[str, date] | None = None
    """Earlier issues hold formula reserves. A segment that is not here has its standard's date."""
    with_minimum_reserve: tuple[str, ...] = ()  # These segments project only guaranteed YRT (VM-20 8.C.18).
    prescribed_segments: tuple[str, ...] = ()  # These ask for VM-21's standard projection.
    base_per_draw: float = 0.0  # A row draws one withdrawal cohort for each such amount of benefit base.

    def names(self, kind: str) -> tuple[str, ...]:
        return {"table": self.tables, "age table": self.age_tables, "fund": self.funds}[kind]

    @property
    def assumption_tables(self) -> list[Assumption]:
        """The distinct tables that the plans give, other than lists."""
        given = (value for plan in self.plans for value in plan.values.values())
        return list(dict.fromkeys(value for value in given if isinstance(value, Assumption)))

    @property
    def table_keys(self) -> list[Key]:
        """The keys of the plans' tables, other than those of time."""
        return [key for table in self.assumption_tables for key in table.keys]

    @cached_property
    def entries(self) -> dict[Assumption, int]:
        """The number of each table's first combination, when those of all the plans' tables are numbered.

        A row that reads a table year by year holds IN_TABLE plus its combination's number as its input.
        """
        by_key = sorted(
            (each for plan in self.plans for each in plan.tables.items()), key=lambda each: each[0]
        )
        tables = dict.fromkeys(table for _, table in by_key)
        return dict(zip(tables, accumulate((len(table.rates) for table in tables), initial=0), strict=False))

    def assumptions_at(self, numbers: Floats) -> tuple[list[Assumption], Floats]:
        """Return the tables to which an input's numbers refer, and each row's position in them, or NaN."""
        entries = np.where(numbers >= IN_TABLE, numbers - IN_TABLE, np.nan)
        starts = list(self.entries.values())
        first, last = (
            bisect_right(starts, pick.reduce(entries, axis=None)) - 1 for pick in (np.fmin, np.fmax)
        )
        return list(self.entries)[first : last + 1], entries - starts[first]

    def formulas(self, product: int) -> Formulas:
        """Return a product's formulas, with each number that a plan varies over time as by policy year."""
        formulas, varying = self.products[product], set(self._varying)
        inputs = dict(formulas.inputs)
        for key, rule in formulas.inputs.items():
            if rule.kind in ("number", "whole") and (key in varying or rule.same_as in varying):
                inputs[key] = replace(rule, by_policy_year=True)
                varying.add(key)
        return replace(formulas, inputs=inputs)

    def series_read(self, formulas: Formulas) -> list[str]:
        """Return the series that a product reads by name, and then every fund if its rows choose any."""
        has_funds = any(rule.kind == "fund" for rule in formulas.inputs.values())
        return [*formulas.series, *self.funds * has_funds]

    @cached_property
    def _varying(self) -> set[str]:
        return {key for plan in self.plans for key, table in plan.tables.items() if table.is_by_time}


def name_key(kind: str, name: str) -> str:
    """Return the form in which names are compared. A fund matches like the header of its scenario column."""
    return comparable_name(name) if kind == "fund" else name.strip().casefold()


def template_fields(template: str) -> list[str]:
    """Return the in-force columns that a template such as `vbt_{sex}_{smoker}` refers to."""
    return [column_name(field) for _, field, _, _ in Formatter().parse(template) if field is not None]


def is_closed(rates: NDArray[np.float64]) -> bool:
    """Return whether no one outlives a mortality table. An open table says nothing of later ages."""
    return bool((rates[-1] == 1).all())
