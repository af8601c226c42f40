"""Writing a product's kernel: by policy, then policy year, then month, with scenarios innermost.

A unit is one row, or a vector of rows whose first is the last to stop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.backends.cpu.expressions import Stage, Use, declarations, indented
from seriatim_kernels.ir.graph import Phase
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import COVER, Varies


@dataclass(frozen=True)
class Sink:
    arrays: str
    """The types of `by_period` and `tally`."""
    each_period: tuple[str, ...]
    each_amount: tuple[str, ...]


TOTALS = Sink(
    "i8[:, ::1], i8[::1]",
    ("tally[{period}] += {rows}",),
    (
        "at = {period} * 2 * {lanes} + lane",
        "{add}(by_period, at, at + {lanes}, {amount})",
        "flag_if_inexact(flags, unit * {width}, {amount})",
    ),
)
"""Exact totals over rows, and a count of the amounts in each."""


WEIGHTED = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + {total}) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), multiply({weight}, {amount})))",
    ),
)
"""For each row and lane of a vector, a weighted sum over months and scenarios."""


TRACED = Sink("f8[:, ::1], i8[::1]", (), ("by_period[{period}, 0] = {amount}",))
"""The amounts themselves, of one row on one scenario."""


_KERNEL = """\
import math

from seriatim_kernels.backends.cpu.arithmetic import *
from seriatim_kernels.backends.cpu.arithmetic import *
from seriatim_kernels.backends.cpu.arithmetic import *
from seriatim_kernels.backends.cpu.vectors import *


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

_COUNTS = {
    "opening": "less(float(t), stop_months)",
    "year_end": "less(float(t), stop_months)",
    "maturity": "choose(equal(float(t), end_months), less(end_months, stop_months), 0.0)",
    "monthly": "less(float(t), end_months)",
}
"""With policies in the lanes, those that have each stage in month t."""


class _Total(NamedTuple):
    name: str
    step: int
    period: str


def totals_of(measures: Sequence[str]) -> list[str]:
    """What a kernel totals, in the order of its `starts`: the monthly measures, and what reserves need."""
    return [*measures, YEAR_END_ACCOUNT, CASH_VALUE]


def write_kernel(arrangement: Arrangement, measures: Sequence[str], sink: Sink) -> str:
    formulas, names = arrangement.formulas, totals_of(measures)
    hoisted: dict[Varies, dict[int, str]] = {Varies.BY_POLICY: {}, Varies.BY_YEAR: {}}

    def stage(name: str, totals: Sequence[_Total], leaves: Phase | None = None) -> str:
        balances = {balance: leaves.state[balance] for balance in formulas.balances} if leaves else {}
        before, uses = list[str](), list[Use]()
        for total in totals:
            fields = _fields(arrangement, names.index(total.name), name)
            before += [f"{fields['period']} = starts[{fields['total']}] + {total.period}"]
            before += [line.format(**fields) for line in sink.each_period]
            adding = [line.format(**fields) for line in sink.each_amount]
            uses.append((total.step, [_amount(arrangement, total.step, name), *adding]))
        work = Stage(arrangement, uses, balances)
        for varies, lines in hoisted.items():
            lines |= work.assignments(varies)
        return "\n".join(indented([*before, *work.lines()] or ["pass"], 5))

    def each_month(phase: Phase | None) -> list[_Total]:
        named = formulas.named(phase) if phase else {}
        return [_Total(name, named[name], "t") for name in measures if name in named]

    opening, monthly = formulas.opening, formulas.monthly
    stages = {
        "opening": stage(
            "opening", [_Total(CASH_VALUE, opening.measures[CASH_VALUE], "(duration <= 0)")], opening
        ),
        "year_end": stage(
            "year_end", [_Total(YEAR_END_ACCOUNT, monthly.measures["separate_account"], "t // 12")]
        ),
        "maturity": stage("maturity", each_month(formulas.maturity)),
        "monthly": stage("monthly", each_month(monthly), monthly),
    }
    by_policy, by_year = ([lines[step] for step in sorted(lines)] for lines in hoisted.values())
    return _KERNEL.format(
        rows=arrangement.rows,
        end=COVER.index("end_month"),
        by_policy="\n".join(indented([*declarations(arrangement), *by_policy], 2)),
        by_year="\n".join(indented(by_year, 3)),
        **stages,
    )


def _amount(arrangement: Arrangement, step: int, stage: str) -> str:
    if arrangement.by_policy:
        return f"amount_{stage} = choose({_COUNTS[stage]}, v{step}, 0.0)"
    return f"amount_{stage} = {f'spread(v{step})' if arrangement.by_scenario else f'v{step}'}"


def _fields(arrangement: Arrangement, total: int, stage: str) -> dict[str, object]:
    """For a sink's lines."""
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
