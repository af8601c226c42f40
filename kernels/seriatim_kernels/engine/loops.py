"""Writing a product's kernel: by policy, then policy year, then month, with scenarios innermost."""

from collections.abc import Sequence

from seriatim_kernels.engine.expressions import balance_place
from seriatim_kernels.engine.layout import Layout, Varies
from seriatim_kernels.engine.passes import Pass, Stage, indented
from seriatim_kernels.engine.sinks import Sink
from seriatim_kernels.formulas.graph import Formulas, Phase
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

_KERNEL = """\
import math

from seriatim_kernels.engine.arithmetic import *
from seriatim_kernels.engine.roots import *


def project(cover, inputs, schedules, tables, market, lanes, scratch, starts, by_period, tally):
    oldest, ultimate, last_listed = tables.shape[1] - 1, tables.shape[2] - 1, schedules.shape[2] - 1
    lane = 0
    for row in range(len(cover)):
        plan, duration, issue_age, last_age = cover[row, 0], cover[row, 1], cover[row, 2], cover[row, 3]
        first, end, stop = cover[row, 4], cover[row, 5], cover[row, 6]
        seen = 0
{by_policy}
        start = first
        while start < stop:
            year = max(duration + start, 0) // 12
            anniversary = min(12 * year + 12 - duration, stop)
{by_year}
            for t in range(start, anniversary):
                if t == first:
{opening}
                if t % 12 == 0:
{year_end}
                if t < end:
{monthly}
                else:
{maturity}
            start = anniversary
{after_row}
        if seen >> MANTISSA_BITS:
            return row
    return -1
"""


def totals_of(measures: Sequence[str]) -> list[str]:
    """What a kernel totals, in the order of its `starts`: the monthly measures, and what reserves need."""
    return [*measures, YEAR_END_ACCOUNT, CASH_VALUE]


def write_kernel(formulas: Formulas, layout: Layout, measures: Sequence[str], sink: Sink) -> tuple[str, int]:
    """The kernel's source, and the size of the scratch array that it needs."""
    totals = totals_of(measures)

    def total(name: str, step: int, period: str) -> Pass:
        line = sink.each_lane.format(total=totals.index(name), lanes=layout.lanes, amount=f"v{step}")
        return Pass([step], [line], [f"period = starts[{totals.index(name)}] + {period}", *sink.each_period])

    def carrying_on(phase: Phase, passes: list[Pass]) -> list[Pass]:
        """Balances change last, since every pass before reads their old values."""
        last = passes[-1]
        for name in formulas.balances:
            update = f"{balance_place(name, formulas, layout)} = v{phase.state[name]}"
            last.steps.append(phase.state[name])
            (last.then if name in layout.scenario_balances else last.after).append(update)
        return passes

    def month_totals(phase: Phase) -> list[Pass]:
        named = formulas.named(phase)
        return [total(name, named[name], "t") for name in measures if name in named]

    opening, monthly, maturity = formulas.opening, formulas.monthly, formulas.maturity
    passes = {
        "opening": carrying_on(opening, [total(CASH_VALUE, opening.measures[CASH_VALUE], "(duration <= 0)")]),
        "year_end": [total(YEAR_END_ACCOUNT, monthly.measures["separate_account"], "t // 12")],
        "monthly": carrying_on(monthly, month_totals(monthly)),
        "maturity": month_totals(maturity) if maturity else [],
    }
    stages = {name: Stage(formulas, layout, finals) for name, finals in passes.items()}
    bodies = {name: "\n".join(indented(stage.lines() or ["pass"], 5)) for name, stage in stages.items()}

    def hoisted(varies: Varies) -> list[str]:
        lines = {step: line for stage in stages.values() for step, line in stage.assignments(varies).items()}
        return [lines[step] for step in sorted(lines)]

    positions = [
        f"at{column} = int(inputs[row, {column}])"
        for column, name in enumerate(layout.columns)
        if formulas.inputs[name].kind in ("table", "fund")
    ]
    balances = [f"balance{position} = 0.0" for position in range(len(formulas.balances))]
    after_row = [line.format(total=total) for total in range(len(totals)) for line in sink.each_row]
    source = _KERNEL.format(
        by_policy="\n".join(indented([*positions, *balances, *hoisted(Varies.BY_POLICY)], 2)),
        by_year="\n".join(indented(hoisted(Varies.BY_YEAR), 3)),
        after_row="\n".join(indented(after_row, 2)),
        **bodies,
    )
    return source, max(stage.scratch_size for stage in stages.values())
