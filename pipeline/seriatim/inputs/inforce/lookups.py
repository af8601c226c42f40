"""The tables from which some rows read an input, and what those give each row as it ages.

A named table, a list and an assumption table are all read in the same way, here and in the kernel.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim.inputs.assumptions.table import Assumption, stack
from seriatim.inputs.basis import AGE_TABLES, TABLE_KINDS
from seriatim.inputs.inforce.categoricals import Floats, Mask, fill_nan
from seriatim.inputs.inforce.policies import Policies
from seriatim_kernels.ir.rows import IN_TABLE, Lookup

Integers = NDArray[np.intp]


class RowTables(NamedTuple):
    """The tables of one input, and each row's position among their combinations, or NaN if it has none."""

    policies: Policies
    key: str
    tables: list[Assumption]
    positions: Floats

    @classmethod
    def of(cls, policies: Policies, key: str) -> "RowTables":
        numbers, kind, basis = policies.numbers[key], policies.formulas.inputs[key].kind, policies.basis
        if key in policies.schedules:
            return cls(policies, key, [policies.schedules[key]], numbers - IN_TABLE)
        named = []
        if kind in TABLE_KINDS:
            prefix, unloaded = "" if kind == "table" else AGE_TABLES, np.zeros((1, 1))
            rates = [policies.rates.get(prefix + name, unloaded) for name in basis.names(kind)]
            if any(each.ndim == 3 for each in rates):  # Stacking all of them by calendar year would be large.
                rates = [each if (numbers == at).any() else unloaded for at, each in enumerate(rates)]
            named = list(map(Assumption.of_named, rates))
        own, positions = basis.assumptions_at(numbers) if is_tabled(policies, key) else ([], np.array(np.nan))
        if named:
            positions = fill_nan(positions + len(named), numbers) if own else numbers
        return cls(policies, key, named + own, positions)

    @property
    def rows(self) -> Mask:
        return ~np.isnan(self.positions)

    def cell(self, month: Floats) -> tuple[Integers, Integers, Integers, Integers]:
        """Return the arguments of `Lookup.at` for each row in a month of the projection."""
        values, rule = self.policies.numbers, self.policies.formulas.inputs[self.key]
        months = integers(month)
        year = np.maximum(integers(values["_duration"]) + months, 0) // 12
        age = year + integers(values.get(rule.issue_age or "issue_age", np.array(0.0)))
        if rule.after_years and rule.kind not in TABLE_KINDS:
            year = year - integers(values[rule.after_years])
        return integers(self.positions), age, year, (integers(values["_calendar"]) + months) // 12

    def values(self, month: Floats, lookup: Lookup | None = None) -> Floats:
        """Return each row's value in a month, whether or not it comes from a table."""
        own = self.policies.numbers[self.key]
        if not self.tables:
            return own
        return np.where(self.rows, (lookup or stack(self.tables)).at(*self.cell(month)), own)


def is_tabled(policies: Policies, key: str) -> bool:
    """Return whether any row reads an input, year by year, from a list or a table in its plan."""
    rule = policies.formulas.inputs[key]
    return (rule.by_policy_year or rule.kind in TABLE_KINDS) and bool(
        (policies.numbers[key] >= IN_TABLE).any()
    )


def opening_value(policies: Policies, key: str) -> Floats:
    """Return an input that is a number as it stands in each row's first month."""
    return RowTables.of(policies, key).values(policies.numbers["_first_month"])


def extreme_value(policies: Policies, key: str, pick: np.ufunc) -> Floats:
    """Return the least (`np.fmin`) or the greatest (`np.fmax`) value of each row's table in any year."""
    found, own = RowTables.of(policies, key), policies.numbers[key]
    if not found.tables:
        return own
    extremes = np.concatenate([pick.reduce(table.rates, axis=(1, 2, 3)) for table in found.tables])
    return np.where(found.rows, extremes.take(integers(found.positions)), own)


def integers(numbers: Floats) -> Integers:
    # A missing or huge number is on a row that reads no table, or that has a fault of its own.
    return np.asarray(fill_nan(numbers, 0).clip(-(2**30), 2**30).astype(np.intp))
