"""The reference interpreter, which defines what formulas mean by evaluating them node by node in NumPy.

It is slow, because it takes one row and one month at a time. It implements `backends.Backend`, so that the
other back ends can be tested against it. It also checks users' events, and explains why a kernel failed.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.exact import AMOUNT_LIMIT, ExactSums
from seriatim_kernels.ir.graph import Formulas, Node, Phase
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import COVER, Floats, Rows, layout_of

Pause = Callable[[], None]
"""A back end calls this every second or so. It may raise an exception to stop the work."""


class EventError(Exception):
    """An event fails for a row, or its formulas do not give what its Python gives."""

    def __init__(self, message: str, row: int, month: int) -> None:
        super().__init__(message)
        self.row, self.month = row, month


class NotFiniteError(ArithmeticError):
    """One of a row's amounts cannot be added to a total."""

    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
    """Return exact totals over the rows, by period and scenario."""
    chosen = np.arange(scenarios if layout_of(formulas).reads_scenarios else 1)
    totals: dict[str, ExactSums] = {}
    for row in range(rows.count):
        pause()
        for name, amounts in _amounts(formulas, rows, row, chosen, measures).items():
            if not (np.abs(amounts) < AMOUNT_LIMIT).all():
                raise explain_failure(formulas, rows, row, chosen)
            totals[name] = totals.get(name, ExactSums.zeros(0)) + ExactSums.rounded(amounts)
    return totals


def weighted_sums(
    formulas: Formulas,
    rows: Rows,
    scenarios: NDArray[np.intp],
    weights: Mapping[str, Floats],
    pause: Pause = lambda: None,
) -> dict[str, Floats]:
    """Return each row's amounts times their weights, summed over periods and scenarios."""
    sums = {name: np.zeros(rows.count) for name in weights}
    for row in range(rows.count):
        pause()
        amounts = _amounts(formulas, rows, row, scenarios, weighted_measures(weights))
        if not all(np.isfinite(each).all() for each in amounts.values()):
            raise explain_failure(formulas, rows, row, scenarios)
        for name, weight in weights.items():
            sums[name][row] = np.sum(amounts[name][: len(weight)] * weight[: len(amounts[name])])
    return sums


def sums_by_policy_year(formulas: Formulas, rows: Rows, measure: str) -> Floats:
    """Return one measure's sums by policy year and row, on the first scenario."""
    years = policy_years(rows)
    sums = np.zeros((years, rows.count))
    for row, duration in enumerate(np.broadcast_to(rows.cover["duration"], rows.count).astype(int)):
        for month, phase, values in interpret(formulas, rows, row, np.arange(1)):
            if phase is not formulas.opening and measure in (named := formulas.named(phase)):
                sums[max(duration + month, 0) // 12, row] += values[named[measure]].item()
    return sums


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    """Return every named quantity of one row on one scenario, by month."""
    found = {name: np.full(row.months, np.nan) for name in formulas.traced}
    for month, phase, values in interpret(formulas, row, 0, np.array([scenario])):
        if phase is not formulas.opening:
            for name, index in formulas.named(phase).items():
                found[name][month] = values[index].item()
    return found


def weighted_measures(weights: Mapping[str, Floats]) -> list[str]:
    """Return the monthly measures to compute for these weights. A failed event shows only in one."""
    return [name for name in weights if name not in (CASH_VALUE, YEAR_END_ACCOUNT)] or [NET_CASHFLOW]


def policy_years(rows: Rows) -> int:
    """Return the number of policy years from issue until the last of the rows stops."""
    return max(int(np.max(rows.cover["duration"] + rows.cover["stop_month"]) + 11) // 12, 1)


def _amounts(
    formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp], measures: Sequence[str]
) -> dict[str, Floats]:
    """Return one row's measures, year-end accounts and cash value, each by period and scenario."""
    periods = dict.fromkeys(measures, rows.months) | {YEAR_END_ACCOUNT: -(-rows.months // 12), CASH_VALUE: 1}
    amounts = {name: np.zeros((length, len(scenarios))) for name, length in periods.items()}
    is_issued = np.broadcast_to(rows.cover["duration"], rows.count)[row] > 0
    for month, phase, values in interpret(formulas, rows, row, scenarios):
        if phase is formulas.opening:
            # A future issue has no cash value yet. Multiplying by 0 keeps the NaN of a failed check.
            amounts[CASH_VALUE][0] = values[phase.measures[CASH_VALUE]] * is_issued
            continue
        if month % 12 == 0:
            amounts[YEAR_END_ACCOUNT][month // 12] = values[formulas.monthly.measures["separate_account"]]
        for name, index in formulas.named(phase).items():
            if name in measures:
                amounts[name][month] = values[index]
    return amounts


class Evaluated(NamedTuple):
    month: int
    phase: Phase
    values: list[Floats]
    """Each node's value is a single number, or an array by scenario."""


def interpret(formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> Iterator[Evaluated]:
    """Yield one row's opening, then each month of its cover, and then its maturity."""
    data, balances = RowData(formulas, rows, row, scenarios), dict[str, Floats]()
    for position, month in enumerate(data.months.tolist()):
        sources = {node: by_month[position] for node, by_month in data.sources.items()}
        for phase in [formulas.opening] * (position == 0) + [formulas.monthly] * (month < data.end_month):
            values = evaluate(formulas, sources, balances)
            yield Evaluated(month, phase, values)
            balances = {name: values[phase.state[name]] for name in formulas.balances}
        if month >= data.end_month:
            yield Evaluated(month, formulas.maturity or Phase({}, {}), evaluate(formulas, sources, balances))


def evaluate(formulas: Formulas, sources: Mapping[Node, Floats], balances: Mapping[str, Any]) -> list[Floats]:
    """Return the value of every node. A balance that is not given is 0."""
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for node in formulas.steps:
            if node.operands:
                values.append(node.rules.evaluate(*(values[operand] for operand in node.operands)))
            elif node.constant is not None:
                values.append(np.float64(node.constant))
            elif node.balance:
                values.append(np.asarray(balances.get(node.name, 0.0)))
            else:
                values.append(sources[node])
    return values


def explain_failure(formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> Exception:
    """Return the error for a row whose amounts are not finite: an event's exception, if one raised any."""
    has_checks = any(phase.checks for phase in formulas.phases)
    return (first_failure(formulas, rows, row, scenarios) if has_checks else None) or NotFiniteError(row)


def first_failure(formulas: Formulas, rows: Rows, row: int, scenarios: NDArray[np.intp]) -> EventError | None:
    """Return the first exception that the row's events raise on any of the scenarios."""
    for month, phase, values in interpret(formulas, rows, row, scenarios):
        for check in phase.checks:
            if (failed := np.flatnonzero(values[check.step])).size:
                message = check.message
                for index in re.findall(r"<step (\d+)>", message):  # `Tracer.__format__` writes these.
                    value = np.broadcast_to(values[int(index)], len(scenarios))[failed[0]]
                    message = message.replace(f"<step {index}>", f"{value:.10g}")
                return EventError(message, row, month)
    return None


class RowData:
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
        self.sources: dict[Node, Floats] = {
            node: np.broadcast_to(np.asarray(self._read(node), float), (len(self.months), len(scenarios)))
            for node in formulas.steps
            if not (node.operands or node.balance) and node.constant is None
        }
        """The value of each node that reads data is given by month and scenario."""

    def _read(self, node: Node) -> Any:
        match node.operation:
            case "clock":
                return self._clock(node.name)
            case "input":
                return self._input(node.name)
            case "q" | "at_age":
                return self._rate(node.name, years_ago=0)
            case "at_previous_age":
                previous = self._rate(node.name, years_ago=np.minimum(self._year, 1))
                return np.where(np.isnan(previous), self._rate(node.name, years_ago=0), previous)
            case "series":
                return self._market(self._formulas.series.index(node.name), self._t)
            case "total_return":
                return self._market(int(self._inputs[node.name]), self._t + 1)
        raise KeyError(node.operation)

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

    def _input(self, key: str) -> Any:
        """Return the row's own value or, where that is NaN, its plan's list by policy year."""
        if key not in self._layout.schedules or not np.isnan(self._inputs[key]):
            return self._inputs[key]
        after = self._formulas.inputs[key].after_years
        schedule = self._rows.schedules[self._cover["plan"], self._layout.schedules.index(key)]
        return schedule.take(self._year - int(self._inputs[after] if after else 0), mode="clip")

    def _rate(self, key: str, years_ago: Any) -> Any:
        rates = self._rows.tables[int(self._inputs[key])]
        oldest, ultimate = np.array(rates.shape) - 1
        return rates[np.minimum(self._age - years_ago, oldest), np.minimum(self._year - years_ago, ultimate)]

    def _market(self, position: int, months: Any) -> Any:
        # A maturity reads no return, so the series may end before its month.
        series = self._rows.series[position]
        return series[np.minimum(months, len(series) - 1), self._scenarios]
