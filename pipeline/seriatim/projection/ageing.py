"""Ageing turns rows of the in-force into their survivors at a later date, on one path.

`ir/resume.py` says how a rolled row holds its balances.
"""

import calendar
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Self

import numpy as np
import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.assumptions.table import Assumption
from seriatim.inputs.basis import EPOCH, Basis, Plan, Rates
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.cohorts import cohort_ages
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.coverage import coverage
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.measure import OF_SAMPLE
from seriatim.projection.model import Model, naming_the_policy
from seriatim.projection.passes import Result
from seriatim.runtime.worker import stop_if_cancelled
from seriatim_kernels.backends import get_backend
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.graph import CARRIED, ROLLED_MONTHS, Formulas, needed
from seriatim_kernels.ir.resume import (
    COUNT,
    before_roll,
    carried_balances,
    opening_inputs,
    resumable,
    rolled_inputs,
    showing_balances,
)
from seriatim_kernels.ir.rows import IN_TABLE, Floats, Rows
from seriatim_kernels.reserves.standards import STANDARDS

Numbers = dict[str, Floats]

PAID_TO = "premiums_paid_to"
LEAST_COUNT = 1e-12
"""A row that has no one left, but may still owe something, keeps this share of its count."""


def months_later(day: date, months: int) -> date:
    """Return the same day some months later. A month's last day gives a month's last day."""
    year, month = divmod(12 * day.year + day.month - 1 + months, 12)
    last = calendar.monthrange(year, month + 1)[1]
    return date(year, month + 1, last if (day + timedelta(1)).day == 1 else min(day.day, last))


def path_of(scenarios: Scenarios, number: int) -> Scenarios:
    """Return a set that holds only the scenario of this number."""
    if number not in (ids := scenarios.ids.tolist()):
        raise InputError(f"There is no scenario {number!r}: they run from {min(ids)} to {max(ids)}.")
    own = [ids.index(number)]
    series = {name: paths[:, own] for name, paths in scenarios.series.items() if name not in OF_SAMPLE}
    return replace(scenarios, ids=scenarios.ids[own], series=series, generator=None)


def from_month(path: Scenarios, month: int) -> Scenarios:
    """Return a path as it runs on from a month."""
    series = {name: values[min(month, len(values) - 1) :] for name, values in path.series.items()}
    if DEFLATOR in series:
        series[DEFLATOR] = series[DEFLATOR] / series[DEFLATOR][0]
    return replace(path, series=series)


@dataclass(frozen=True)
class Ageing:
    """The function of a pass that ages rows by some months. `later` is the model for its results."""

    model: Model
    later: Model
    months: int
    columns: Mapping[str, pl.DataType]  # It writes these inputs on every row.

    @classmethod
    def of(cls, basis: Basis, rates: Rates, path: Scenarios, months: int, used: Collection[int]) -> Self:
        """Return the ageing, along a set of one scenario, of rows of the products at the positions `used`."""
        formulas = {product: basis.formulas(product) for product in sorted(used)}
        moving = {key for each in formulas.values() for key in rolled_inputs(each)}
        # A row stays in its band of an assumption table when the amount that chose the band moves.
        banded = {key for key in moving if column_of(key) in {each.column for each in basis.table_keys}}
        formulas = {product: resumable(each, banded) for product, each in formulas.items()}
        basis = replace(basis, products=tuple(formulas.get(*each) for each in enumerate(basis.products)))
        later = replace(
            basis,
            valuation_date=months_later(basis.valuation_date, months),
            plans=tuple(_banded_as_before(plan, banded) for plan in basis.plans),
        )
        columns = {
            key: pl.Date() if each.inputs[key].kind == "date" else pl.Float64()
            for each in formulas.values()
            for key in _written(each)
        }
        model = Model.of(basis, rates, path)
        return cls(model, Model.of(later, rates, from_month(path, months)), months, columns)

    def __call__(self, frame: pl.DataFrame) -> Result:
        blank = {key: pl.lit(None, kind) for key, kind in self.columns.items() if key not in frame.columns}
        found = [frame.clear().with_columns(**blank, _position=pl.lit(0, pl.Int64))]
        for policies in self.model.groups(frame):
            is_modelled = STANDARDS[policies.formulas.standard].is_modelled
            if len(rows := policies.where(is_modelled & (policies.numbers["_stop_month"] > self.months))):
                found.append(self._survivors(policies.take(rows)).select(found[0].columns))
        rows_left = pl.concat(found).sort("_position", maintain_order=True)
        # Each cohort of a row has balances of its own, and so becomes a row.
        name, cohort = pl.col("policy_id"), pl.int_range(1, pl.len() + 1).over("_position")
        named = pl.when(cohort == 1).then(name).otherwise(pl.format("{}/{}", name, cohort))
        return Result(
            policies=rows_left.with_columns(policy_id=named).drop("_position", "valuation_date", strict=False)
        )

    def _survivors(self, policies: Policies) -> pl.DataFrame:
        old, formulas = policies.numbers, policies.formulas
        balances = _balances(policies, self.model.rows(policies), self.months)
        totals = [
            name for name, is_total in carried_balances(formulas).items() if is_total and name in balances
        ]
        has_run = old["_first_month"] < self.months

        later = self._at_later_date(policies)
        later = later.with_numbers(**self._inputs_that_open(later, balances, has_run))
        new = later.numbers
        new[COUNT] = count = np.maximum(new[COUNT], LEAST_COUNT * old[COUNT])
        opened = self._opening(later)
        for name in (name for name in balances if CARRIED + name in new):
            new[CARRIED + name] = (balances[name] - opened[name]) / (count if name in totals else 1)
        was_rolled = old[ROLLED_MONTHS] > 0
        for key in (key for key in formulas.inputs if before_roll(key) in new):
            first = np.where(was_rolled, old[before_roll(key)], 1.0 if key == COUNT else old[key])
            new[before_roll(key)] = first * old[COUNT] / count if key == COUNT else first

        is_left = (np.abs([balances[name] for name in totals]) > 0).any(axis=0)
        return self._as_cells(later).filter(np.asarray(is_left))

    def _at_later_date(self, policies: Policies) -> Policies:
        """Return the rows with their clocks, dates and cohorts moved on, and as yet without balances."""
        old, formulas, basis = policies.numbers, policies.formulas, self.later.basis
        new = old | {key: np.array(0.0) for key in old if key.startswith(CARRIED)}
        new[ROLLED_MONTHS] = fill_nan(old[ROLLED_MONTHS], 0) + self.months
        first_day, later_day = (
            (each.basis.valuation_date - EPOCH).days + 1.0 for each in (self.model, self.later)
        )
        for key in _optional_dates(formulas):
            # A blank stands for the day after the valuation date. Every premium since then has been paid.
            new[key] = np.maximum(old[key], later_day) if key == PAID_TO else fill_nan(old[key], first_day)
        for position, key in enumerate(cohort_ages(policies)):
            new[key.replace(".start_age", ".share")] = np.array(float(position == 0))
        # Only the opening month is projected from these, so the end of the projection does not matter.
        new |= coverage(new, formulas, replace(basis, projection_years=None), policies.rates)
        if (new["_duration"] != old["_duration"] + self.months).any():
            raise InputError(
                f"{basis.valuation_date} is not {self.months} policy months after "
                f"{self.model.basis.valuation_date} for every policy, as only one of them ends a month. "
                "Roll forward to another month, or value at a month's end."
            )
        return replace(policies, basis=basis, numbers=new)

    def _inputs_that_open(self, policies: Policies, balances: Numbers, has_run: np.ndarray) -> Numbers:
        """Return values for the inputs that stand for balances, at which the opening events give those."""
        formulas, old = policies.formulas, policies.numbers
        sources, new = opening_inputs(formulas), dict[str, Floats]()

        def holding(key: str, values: Floats) -> Numbers:
            """Return an input with these values. A row that gives another instead of it has them there."""
            other = next((name for name, rule in formulas.inputs.items() if rule.instead_of == key), None)
            is_other = old[other] != 0 if other else np.array(False)
            rows = {key: has_run & ~is_other} | ({other: has_run & is_other} if other else {})
            limits = {name: (formulas.inputs[name].low, formulas.inputs[name].high) for name in rows}
            return {name: np.where(rows[name], np.clip(values, *limits[name]), old[name]) for name in rows}

        def opened(name: str, changes: Numbers) -> Floats:
            return self._opening(policies.with_numbers(**new | changes))[name]

        def on_a_line(name: str, key: str) -> Numbers:
            near = balances[name] / 1000  # A small value is clear of any cap.
            once, twice = (opened(name, holding(key, each)) for each in (near, 2 * near))
            steps = np.divide(balances[name] - once, twice - once, np.zeros(len(once)), where=twice != once)
            return holding(key, near * (1 + steps))

        def with_defaults(name: str, key: str) -> Numbers:
            """An index segment that has been credited, for example, shows no growth."""
            reads = (formulas.nodes[index].input for index in needed(formulas, [formulas.opened(name)]))
            others = {each: formulas.inputs[each].default for each in reads if each in new and each != key}
            return {each: np.array(default, float) for each, default in others.items() if default is not None}

        for name, key in sources.items():
            new |= holding(key, balances[name])
        indirect = {
            name: key for name, key in sources.items() if not formulas.nodes[formulas.opened(name)].input
        }
        opening = None
        for name, key in indirect.items():
            opening = opening or self._opening(policies.with_numbers(**new))
            missed = has_run & ~_is_close(opening[name], balances[name])
            for attempt in (with_defaults, on_a_line) if name == "account" else (on_a_line,):
                if missed.any() and (tried := attempt(name, key)):
                    fits = missed & _is_close(opened(name, tried), balances[name])
                    new |= {each: np.where(fits, tried[each], new[each]) for each in tried}
                    missed, opening = missed & ~fits, None
        return new

    def _opening(self, policies: Policies) -> Numbers:
        return _balances(policies, self.later.contract_rows(policies), 0)

    def _as_cells(self, policies: Policies) -> pl.DataFrame:
        """Return the rows' cells. One takes no default once there is a column, so each is written out."""
        inputs, values = policies.formulas.inputs, policies.numbers
        cells = {"_position": pl.Series(policies.positions, dtype=pl.Int64)}
        for key, kind in self.columns.items():
            if key in inputs:
                is_given = values[key] < IN_TABLE
                if other := inputs[key].instead_of:
                    is_given = is_given & (values[other] == 0)
                numbers = np.broadcast_to(np.where(is_given, values[key], np.nan), len(policies))
                cells[key] = (
                    pl.Series(numbers, nan_to_null=True)
                    .cast(pl.Int32 if kind == pl.Date else kind)
                    .cast(kind)
                )
            elif key not in policies.batch.columns:
                cells[key] = pl.repeat(None, len(policies), dtype=kind, eager=True)
        return policies.frame.with_columns(**cells)


def _balances(policies: Policies, rows: Rows, month: int) -> Numbers:
    """Return each row's balances at the start of a month, or of its own first month if that is later."""
    at = np.maximum(rows.cover["first_month"], month)
    ends = {key: np.minimum(rows.cover[key], at + 1) for key in ("end_month", "stop_month")}
    rows = replace(rows, cover={**rows.cover, **ends}, inputs=[*rows.inputs, at])
    formulas = showing_balances(policies.formulas, "_month")
    weights = dict.fromkeys((CARRIED + name for name in formulas.balances), np.ones((rows.months, 1)))
    with naming_the_policy(policies):
        sums = get_backend().weighted_sums(formulas, rows, np.zeros(1, np.intp), weights, stop_if_cancelled)
    return {name: sums[CARRIED + name] for name in formulas.balances}


def _written(formulas: Formulas) -> list[str]:
    """Return the inputs whose values ageing sets, and those that would otherwise follow them by default."""
    keys = list(formulas.inputs)
    moved = {*rolled_inputs(formulas), *_optional_dates(formulas), *keys[keys.index(ROLLED_MONTHS) :]}
    moved.update(key for key in keys if key.startswith("cohort_") and key.endswith((".start_age", ".share")))
    return [key for key in keys if key in moved or formulas.inputs[key].same_as in moved]


def _optional_dates(formulas: Formulas) -> list[str]:
    return [key for key, rule in formulas.inputs.items() if rule.kind == "date" and rule.optional]


def _banded_as_before(plan: Plan, keys: Collection[str]) -> Plan:
    """Return the plan with its tables keyed by what these inputs were before the roll."""
    renamed = {column_of(key): before_roll(key) for key in keys}
    tables = {
        name: replace(
            table, keys=tuple(key._replace(column=renamed.get(key.column, key.column)) for key in table.keys)
        )
        for name, table in plan.values.items()
        if isinstance(table, Assumption)
    }
    return replace(plan, values=plan.values | tables)


def _is_close(one: Floats, other: Floats) -> np.ndarray:
    return np.isclose(one, other, rtol=1e-9, atol=0)
