"""The reference interpreter, which defines what formulas mean by evaluating them node by node in NumPy.

It is slow, because it takes one row and one month at a time. It implements `backends.Backend`, so that the
other back ends can be tested against it. It also checks users' events, and explains why a kernel failed.
A single month is too little work to repay compiling, so `first_month` takes many rows at a time.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seriatim_kernels.exact import AMOUNT_LIMIT, ExactSums
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas, Node, Phase, needed
from seriatim_kernels.ir.measures import (
    CASH_VALUE,
    NET_CASHFLOW,
    YEAR_END_ACCOUNT,
    periods_of,
    year_end_accounts,
)
from seriatim_kernels.ir.rows import IN_TABLE, Floats, Indices, Rows, layout_of

Pause = Callable[[], None]
"""A back end calls this every second or so. It may raise an exception to stop the work."""

Weights = Mapping[str, Floats]
"""Any of the totals of `project` may have weights, by period and each of the chosen scenarios."""

ROWS_AT_ONCE = 8192  # Every node keeps its value for each of these rows.


class EventError(Exception):
    """An event fails for a row, or its formulas do not give what its Python gives."""

    def __init__(self, message: str, row: int, month: int) -> None:
        super().__init__(message)
        self.row, self.month = row, month


class NotFiniteError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__("an amount is not a number, or is beyond the 1.4e14 that is summed exactly")
        self.row = row


def project(
    formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = lambda: None
) -> dict[str, ExactSums]:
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
    formulas: Formulas, rows: Rows, scenarios: Indices, weights: Weights, pause: Pause = lambda: None
) -> dict[str, Floats]:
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
    years = policy_years(rows)
    sums = np.zeros((years, rows.count))
    for row, duration in enumerate(np.broadcast_to(rows.cover["duration"], rows.count).astype(int)):
        for month, phase, values in interpret(formulas, rows, row, np.arange(1)):
            if phase is not formulas.opening and measure in (named := formulas.named(phase)):
                sums[max(duration + month, 0) // 12, row] += values[named[measure]].item()
    return sums


def trace(formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
    found = {name: np.full(row.months, np.nan) for name in formulas.traced}
    for month, phase, values in interpret(formulas, row, 0, np.array([scenario])):
        if phase is not formulas.opening:
            for name, index in formulas.named(phase).items():
                found[name][month] = values[index].item()
    return found


def first_month(formulas: Formulas, rows: Rows, measures: Sequence[str]) -> dict[str, Floats]:
    """Return opening or monthly measures by row, for rows in force in month 0 of the first scenario."""
    opening, monthly = (
        {name: phase.measures[name] for name in measures if name in phase.measures}
        for phase in (formulas.opening, formulas.monthly)
    )
    balances = {name: formulas.opening.state[name] for name in formulas.balances}
    opens, steps = [*opening.values(), *balances.values()], list(monthly.values())
    read, to_open, to_step = (_only(formulas, each) for each in (opens + steps, opens, steps))
    found, scenarios = {name: np.zeros(rows.count) for name in measures}, np.arange(1)
    for first in range(0, rows.count, ROWS_AT_ONCE):
        some = np.arange(first, min(first + ROWS_AT_ONCE, rows.count))
        data = _read_sources(read, rows, some[:, None], np.zeros((1, 1), int), scenarios)
        sources = {node: each[:, 0] for node, each in data.items()}
        opened = evaluate(to_open, sources, {})
        stepped = evaluate(to_step, sources, {name: opened[index] for name, index in balances.items()})
        for name, amounts in found.items():
            amounts[some] = opened[opening[name]] if name in opening else stepped[monthly[name]]
    if not (finite := np.isfinite(list(found.values())).all(axis=0)).all():
        raise explain_failure(formulas, rows, int(np.argmin(finite)), scenarios)
    return found


def _only(formulas: Formulas, results: Sequence[int]) -> Formulas:
    """Return the formulas with 0 in place of each node that these results do not need."""
    kept, zero = set(needed(formulas, results)), Node("constant", name="0.0")
    return replace(
        formulas, nodes=tuple(node if at in kept else zero for at, node in enumerate(formulas.nodes))
    )


def weighted_measures(weights: Weights) -> list[str]:
    """Return the monthly measures to compute for these weights: at least one, so that a failure shows."""
    return [name for name in weights if name not in (CASH_VALUE, YEAR_END_ACCOUNT)] or [NET_CASHFLOW]


def policy_years(rows: Rows) -> int:
    """Return the number of policy years from issue until the last of the rows stops."""
    return max(int(np.max(rows.cover["duration"] + rows.cover["stop_month"]) + 11) // 12, 1)


def _amounts(
    formulas: Formulas, rows: Rows, row: int, scenarios: Indices, measures: Sequence[str]
) -> dict[str, Floats]:
    """Return one row's measures, year-end accounts and cash value, each by period and scenario."""
    accounts, periods = year_end_accounts(formulas), periods_of(formulas, measures, rows.months)
    amounts = {name: np.zeros((length, len(scenarios))) for name, length in periods.items()}
    is_issued = np.broadcast_to(rows.cover["duration"], rows.count)[row] > 0
    for month, phase, values in interpret(formulas, rows, row, scenarios):
        if phase is formulas.opening:
            # A future issue has no cash value yet. Multiplying by 0 keeps the NaN of a failed check.
            for name, index in phase.measures.items():
                amounts[name][0] = values[index] * is_issued
            continue
        for name, index in accounts.items() if month % 12 == 0 else ():
            amounts[name][month // 12] = values[index]
        for name, index in formulas.named(phase).items():
            if name in measures:
                amounts[name][month] = values[index]
    return amounts


def interpret(
    formulas: Formulas, rows: Rows, row: int, scenarios: Indices
) -> Iterator[tuple[int, Phase, list[Floats]]]:
    """Yield the month, the phase and every node's value for one row's opening, months and maturity."""
    months, end_month, data = read_row(formulas, rows, row, scenarios)
    balances: dict[str, Floats] = {}
    for position, month in enumerate(months):
        sources = {node: by_month[position] for node, by_month in data.items()}
        for phase in [formulas.opening] * (position == 0) + [formulas.monthly] * (month < end_month):
            values = evaluate(formulas, sources, balances)
            yield month, phase, values
            balances = {name: values[phase.state[name]] for name in formulas.balances}
        if month >= end_month:
            yield month, formulas.maturity or Phase({}, {}), evaluate(formulas, sources, balances)


def evaluate(formulas: Formulas, sources: Mapping[Node, Floats], balances: Mapping[str, Any]) -> list[Floats]:
    """Return the value of every node. A balance that is not given is 0."""
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for node in formulas.nodes:
            if node.operands:
                values.append(node.rules.evaluate(*(values[operand] for operand in node.operands)))
            elif node.is_fixed:
                values.append(np.array(node.array or node.constant)[()])
            elif node.balance:
                values.append(np.asarray(balances.get(node.name, 0.0)))
            else:
                values.append(sources[node])
    return values


def explain_failure(formulas: Formulas, rows: Rows, row: int, scenarios: Indices) -> Exception:
    """Return the first exception that the row's events raise on any of the scenarios, or NotFiniteError."""
    for month, phase, values in interpret(formulas, rows, row, scenarios):
        for check in phase.checks:
            if (failed := np.flatnonzero(values[check.node])).size:
                message = check.message
                for index in re.findall(r"<step (\d+)>", message):  # See `Tracer.__format__`.
                    value = np.broadcast_to(values[int(index)], len(scenarios))[failed[0]]
                    message = message.replace(f"<step {index}>", f"{value:.10g}")
                return EventError(message, row, month)
    return NotFiniteError(row)


def read_row(
    formulas: Formulas, rows: Rows, row: int, scenarios: Indices
) -> tuple[range, int, dict[Node, Floats]]:
    """Return a row's months, its end month, and the data that each source reads, by month and scenario."""
    first, end, stop = (int(_at(rows.cover[f"{name}_month"], row)) for name in ("first", "end", "stop"))
    data = _read_sources(formulas, rows, row, np.arange(first, stop)[:, None], scenarios)
    shape = stop - first, len(scenarios)
    return range(first, stop), end, {node: np.broadcast_to(each, shape) for node, each in data.items()}


def _at(column: Floats, row: int | Indices) -> Any:
    return column[row] if column.ndim else column[()]


def _read_sources(
    formulas: Formulas, rows: Rows, row: int | Indices, t: Indices, scenarios: Indices
) -> dict[Node, Floats]:
    """Return what each source reads, by scenario. The first axis is one row's months, or one month's rows."""
    duration, issue_age, last_age, calendar = (
        _at(rows.cover[name], row).astype(int) for name in ("duration", "issue_age", "last_age", "calendar")
    )
    columns = zip(layout_of(formulas).columns, rows.inputs, strict=True)
    inputs = {name: _at(column, row) for name, column in columns}
    year = np.maximum(duration + t, 0) // 12
    clocks = {
        "index": t,
        "policy_month": duration + t,
        "policy_year": year + 1,
        "age": issue_age + year,
        "at_last_age": issue_age + year == last_age,
        "valuation_time": calendar / 12,
        "anniversary_time": (calendar - duration) / 12 + year,
    }

    def rate(key: str, year: Any, years_skipped: Any = 0, calendar_year: Any = (calendar + t) // 12) -> Any:
        table = np.int64(inputs[key]) % int(IN_TABLE)
        at_issue = np.int64(inputs.get(formulas.inputs[key].issue_age or "", issue_age))
        return rows.tables[key].at(table, at_issue + year, year - np.int64(years_skipped), calendar_year)

    def compounded(key: str) -> Any:
        rule, now = formulas.inputs[key], clocks["anniversary_time"] + 0.5
        valuation = (calendar - inputs.get(ROLLED_MONTHS, 0)) / 12
        if rule.since:
            start, stop = inputs[rule.since] + 0.5, np.minimum(now, valuation)
        else:
            start, stop = (
                valuation,
                np.clip(now, valuation, valuation + inputs.get(rule.for_years or "", np.inf)),
            )
        years = np.arange(int(np.minimum(start, stop).min()), int(np.maximum(start, stop).max()) + 2)
        shares = np.clip(stop - years, -0.5, 0.5) - np.clip(start - years, -0.5, 0.5)
        return np.prod((1 - rate(key, year, calendar_year=years)) ** shares, axis=1, keepdims=True)

    def read(operation: str, name: str) -> Any:
        match operation:
            case "clock":
                return clocks[name]
            case "input" if name in rows.tables:
                after = formulas.inputs[name].after_years
                tabled = rate(name, year, inputs[after] if after else 0)
                return np.where(inputs[name] >= IN_TABLE, tabled, inputs[name])
            case "input":
                return inputs[name]
            case "q" | "at_age":
                return rate(name, year)
            case "at_previous_age":
                previous = rate(name, np.maximum(year - 1, 0))
                return np.where(np.isnan(previous), rate(name, year), previous)
            case "compounded":
                return compounded(name)
            case "series":
                return rows.series[formulas.series.index(name)][t, scenarios]
            case "total_return":
                # A maturity reads no return, so the series may end before its month.
                funds = {each: rows.series[int(each)] for each in np.unique(inputs[name])}
                returns = [series[np.minimum(t + 1, len(series) - 1), scenarios] for series in funds.values()]
                return np.select([inputs[name] == each for each in funds], returns)

    return {
        node: np.atleast_2d(np.asarray(read(node.operation, node.name), float))
        for node in formulas.nodes
        if not (node.operands or node.balance or node.is_fixed)
    }
