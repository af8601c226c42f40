"""The reference interpreter: what a product's formulas mean, step by step in NumPy, with nothing compiled.

It is slow. It checks users' events, explains a kernel's failure, and is what kernels are tested against.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.ir.graph import Formulas, Node, Phase
from seriatim_kernels.ir.operations import OPERATIONS
from seriatim_kernels.ir.rows import COVER, Floats, Rows, layout_of


class EventError(Exception):
    """An event fails for a row, or its formulas do not give what its Python gives."""

    def __init__(self, message: str, row: int, month: int) -> None:
        super().__init__(message)
        self.row, self.month = row, month


class Evaluated(NamedTuple):
    month: int
    phase: Phase
    values: list[Floats]
    """Each step's value, by scenario."""


class Row:
    """What the formulas can read of one row on some scenarios, in each month that it is projected."""

    def __init__(self, formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> None:
        def cell(column: Floats) -> float:
            return float(column[row] if column.ndim else column)

        self._formulas, self._rows, self._scenarios = formulas, rows, scenarios
        self._layout = layout_of(formulas)
        self._cover = {name: int(cell(rows.cover[name])) for name in COVER}
        self._inputs = dict(zip(self._layout.columns, map(cell, rows.inputs), strict=True))
        self.months = np.arange(self._cover["first_month"], self._cover["stop_month"])
        self.end_month = self._cover["end_month"]
        self._t = self.months[:, None]
        self._year = np.maximum(self._cover["duration"] + self._t, 0) // 12
        self._age = self._cover["issue_age"] + self._year
        self.leaves: dict[Node, Floats] = {
            step: np.broadcast_to(np.asarray(self._read(step), float), (len(self.months), len(scenarios)))
            for step in formulas.steps
            if not step.operands and step.operation not in ("balance", "constant")
        }
        """Each is by month and scenario."""

    def _read(self, step: Node) -> Any:
        operation, _, name = step
        if operation == "clock":
            return self._clock(name)
        if operation == "series":
            return self._market(self._formulas.series.index(name), self._t)
        given = self._inputs[name]
        if operation == "total_return":
            return self._market(int(given), self._t + 1)
        if operation in ("q", "at_age"):
            return self._rate(int(given), 0)
        if operation == "at_previous_age":
            previous = self._rate(int(given), np.minimum(self._year, 1))
            return np.where(np.isnan(previous), self._rate(int(given), 0), previous)
        if name in self._layout.schedules and np.isnan(given):
            after = self._formulas.inputs[name].after_years
            schedule = self._rows.schedules[self._cover["plan"], self._layout.schedules.index(name)]
            return schedule.take(self._year - int(self._inputs[after] if after else 0), mode="clip")
        return given

    def _clock(self, name: str) -> Any:
        duration, calendar = self._cover["duration"], self._cover["calendar"]
        return {
            "index": self._t,
            "policy_month": duration + self._t,
            "policy_year": self._year + 1,
            "age": self._age,
            "at_last_age": self._age == self._cover["last_age"],
            "valuation_time": calendar / 12,
            "anniversary_time": (calendar - duration) / 12 + self._year,
        }[name]

    def _rate(self, table: int, years_ago: Any) -> Any:
        rates = self._rows.tables[table]
        oldest, ultimate = np.array(rates.shape) - 1
        return rates[np.minimum(self._age - years_ago, oldest), np.minimum(self._year - years_ago, ultimate)]

    def _market(self, position: int, months: Any) -> Any:
        """A maturity reads no return, so there may be none for its month."""
        series = self._rows.series[position]
        return series[np.minimum(months, len(series) - 1), self._scenarios]


def evaluate(formulas: Formulas, leaves: Mapping[Node, Floats], balances: Mapping[str, Any]) -> list[Floats]:
    """Return the value of every step. A balance that is not given is 0."""
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for step in formulas.steps:
            if step.operands:
                values.append(OPERATIONS[step.operation].evaluate(*(values[each] for each in step.operands)))
            elif step.operation == "constant":
                values.append(np.float64(step.name))
            elif step.operation == "balance":
                values.append(np.asarray(balances.get(step.name, 0.0)))
            else:
                values.append(leaves[step])
    return values


def interpret(formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> Iterator[Evaluated]:
    """Yield one row's opening, then each month of its cover, and then its maturity."""
    source, balances = Row(formulas, rows, row, scenarios), dict[str, Floats]()
    for position, month in enumerate(source.months.tolist()):
        leaves = {step: by_month[position] for step, by_month in source.leaves.items()}
        phases = [formulas.opening] if position == 0 else []
        phases += filter(None, [formulas.monthly if month < source.end_month else formulas.maturity])
        for phase in phases:
            values = evaluate(formulas, leaves, balances)
            yield Evaluated(month, phase, values)
            balances = {name: values[phase.state[name]] for name in formulas.balances}


def first_failure(formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> EventError | None:
    """Return the first exception that the row's events raise on any of the scenarios."""
    for month, phase, values in interpret(formulas, rows, row, scenarios):
        for check in phase.checks:
            if (failed := np.flatnonzero(values[check.step])).size:
                message = check.message
                for step in re.findall(r"<step (\d+)>", message):
                    value = np.broadcast_to(values[int(step)], len(scenarios))[failed[0]]
                    message = message.replace(f"<step {step}>", f"{value:.10g}")
                return EventError(message, row, month)
    return None
