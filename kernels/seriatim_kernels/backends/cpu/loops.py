"""The source of a kernel: loops by row, policy year and month, with the scenarios innermost.

Each node is computed in the outermost loop in which its value does not change. The outer loop is over units.
A unit is one row, or a vector of rows of which the first is the last to stop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.backends.cpu.expressions import Stage, Use, declarations, indented
from seriatim_kernels.ir.graph import Phase
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.operations import Varies
from seriatim_kernels.ir.rows import COVER


@dataclass(frozen=True)
class Sink:
    """What a kernel does with its amounts, as lines of code that write to `by_period` and `tally`."""

    arrays: str
    """These are the Numba types of the two arrays."""
    each_period: tuple[str, ...]
    """These lines run once for each unit, total and period."""
    each_amount: tuple[str, ...]
    """These lines run for each vector of scenarios as well."""
    for_reserves: bool = True
    """Whether it also receives the year-end account and the cash value."""
    has_lanes: bool = True
    """Whether it takes several scenarios at once."""


TOTALS = Sink(
    "i8[:, ::1], i8[::1]",
    ("tally[{period}] += {rows}",),
    (
        "at = {period} * 2 * {lanes} + lane",
        "{add}(by_period, at, at + {lanes}, {amount})",
        "flag_if_inexact(flags, unit * {width}, {amount})",
    ),
)
"""This keeps exact totals over the rows, and counts the amounts in each."""

WEIGHTED = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + {total}) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), multiply({weight}, {amount})))",
    ),
)
"""This keeps a weighted sum over months and scenarios for each unit and lane."""

BY_POLICY_YEAR = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + year) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), {amount}))",
    ),
    for_reserves=False,
    has_lanes=False,
)
"""This keeps a sum for each row and policy year."""

TRACED = Sink(
    "f8[:, ::1], i8[::1]", (), ("by_period[{period}, 0] = {amount}",), for_reserves=False, has_lanes=False
)
"""This keeps the amounts themselves, for one row on one scenario."""

_KERNEL = """\
import math

from seriatim_kernels.backends.cpu.arithmetic import *
from seriatim_kernels.backends.cpu.vectors import *

globals().update(INTRINSICS)


def project(
    first_row, units, numbers, places, schedules, tables, market,
    lanes, scratch, starts, by_period, tally, flags,
):
    listed, months, lane = schedules.shape[2], market.shape[1], 0
    oldest, ultimate = tables.shape[1] - 1.0, tables.shape[2] - 1.0
    for unit in range(units):
        row = first_row + {rows} * unit
{by_policy}
        soonest_end = int(numbers[places[{end}, 0] + places[{end}, 1] * (row + {rows} - 1)])
        start = first_month
        while start < stop_month:
            year = max(duration + start, 0) // 12
            anniversary = min(12 * year + 12 - duration, stop_month)
            age = add(issue_ages, float(year))
{by_year}
            for t in range(start, anniversary):
                if t == first_month:
{opening}
                if t % 12 == 0:
{year_end}
                if t >= soonest_end:
{maturity}
                if t < end_month:
{monthly}
            start = anniversary
"""

_MASKS = {
    "opening": "less(float(t), stop_months)",
    "year_end": "less(float(t), stop_months)",
    "maturity": "choose(equal(float(t), end_months), less(end_months, stop_months), 0.0)",
    "monthly": "less(float(t), end_months)",
}
"""With policies in the lanes, these select the lanes to which each stage applies in month t."""


def write_kernel(arrangement: Arrangement, measures: Sequence[str], sink: Sink) -> str:
    """Return the source of a module whose function `project` sends these monthly measures to the sink."""
    formulas, totals = arrangement.formulas, [*measures, YEAR_END_ACCOUNT, CASH_VALUE]
    hoisted: dict[Varies, dict[int, str]] = {Varies.BY_POLICY: {}, Varies.BY_YEAR: {}}

    def stage(name: str, amounts: Mapping[str, int], period: str, carried: Phase | None = None) -> str:
        """Return the lines that send these amounts to the sink, and carry a phase's balances forward."""
        before, uses = list[str](), list[Use]()
        for total, index in amounts.items():
            fields = _fields(arrangement, totals.index(total), name)
            before += [f"{fields['period']} = starts[{fields['total']}] + {period}"]
            before += [line.format(**fields) for line in sink.each_period]
            adding = [line.format(**fields) for line in sink.each_amount]
            uses.append((index, [_amount(arrangement, index, name), *adding]))
        balances = {balance: carried.state[balance] for balance in formulas.balances} if carried else {}
        work = Stage(arrangement, uses, balances)
        for varies, lines in hoisted.items():
            lines |= work.assignments(varies)
        return "\n".join(indented([*before, *work.lines()] or ["pass"], 5))

    def measured(phase: Phase | None) -> dict[str, int]:
        named = formulas.named(phase) if phase else {}
        return {name: named[name] for name in measures if name in named}

    opening, monthly = formulas.opening, formulas.monthly
    cash_value = {CASH_VALUE: opening.measures[CASH_VALUE]} if sink.for_reserves else {}
    account = {YEAR_END_ACCOUNT: monthly.measures["separate_account"]} if sink.for_reserves else {}
    stages = {
        "opening": stage("opening", cash_value, "(duration <= 0)", opening),
        "year_end": stage("year_end", account, "t // 12"),
        "maturity": stage("maturity", measured(formulas.maturity), "t"),
        "monthly": stage("monthly", measured(monthly), "t", monthly),
    }
    by_policy, by_year = ([lines[index] for index in sorted(lines)] for lines in hoisted.values())
    return _KERNEL.format(
        rows=arrangement.rows,
        end=COVER.index("end_month"),
        by_policy="\n".join(indented([*declarations(arrangement), *by_policy], 2)),
        by_year="\n".join(indented(by_year, 3)),
        **stages,
    )


def _amount(arrangement: Arrangement, index: int, stage: str) -> str:
    if arrangement.by_policy:
        return f"amount_{stage} = choose({_MASKS[stage]}, v{index}, 0.0)"
    return f"amount_{stage} = {f'broadcast(v{index})' if arrangement.by_scenario else f'v{index}'}"


def _fields(arrangement: Arrangement, total: int, stage: str) -> dict[str, object]:
    """Return the values of the placeholders in a sink's lines."""
    period, lanes = f"period{total}", arrangement.lanes
    return {
        "total": total,
        "period": period,
        "amount": f"amount_{stage}",
        "lanes": lanes,
        "width": arrangement.width,
        "rows": arrangement.rows,
        "add": "add_together" if arrangement.by_policy else "add_exactly",
        "weight": f"load(by_period, {period} * {lanes} + lane)" if lanes > 1 else f"by_period[{period}, 0]",
    }
