"""The source of a kernel: loops by row, policy year and month, with the scenarios innermost.

Each node is computed in the outermost loop in which its value does not change, as the variable `v<index>`.
The outer loop is over units. A unit is one row, or a vector of rows of which the first is the last to stop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from seriatim_kernels.backends.cpu.arithmetic import WIDTH
from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.backends.expressions import (
    conditional_nodes,
    indented,
    literal,
    operation_code,
    source_code,
)
from seriatim_kernels.backends.roots import bounds_code, is_fitted
from seriatim_kernels.ir.graph import Phase, needed
from seriatim_kernels.ir.measures import year_end_accounts
from seriatim_kernels.ir.operations import Family, Varies
from seriatim_kernels.ir.rows import COVER


@dataclass(frozen=True)
class Sink:
    """What a kernel does with its amounts, as lines of code that write to `by_period` and `tally`."""

    array_types: str
    each_amount: tuple[str, ...]
    each_period: tuple[str, ...] = ()
    for_reserves: bool = True  # It then takes many scenarios, the year-end account and the cash value.


TOTALS = Sink(
    "i8[:, ::1], i8[::1]",
    (
        "at = {period} * 2 * {lanes} + lane",
        "{add}(by_period, at, at + {lanes}, {amount})",
        "flag_if_inexact(flags, unit * {width}, {amount})",
    ),
    each_period=("tally[{period}] += {rows}",),
)
"""This sink keeps exact totals over the rows, and counts the amounts in each."""

WEIGHTED = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (
        "at = (unit * tally.shape[1] + {total}) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), multiply({weight}, {amount})))",
    ),
)
"""This sink keeps a weighted sum over months and scenarios for each unit and lane."""

BY_POLICY_YEAR = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (
        "at = (unit * tally.shape[1] + year) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), {amount}))",
    ),
    for_reserves=False,
)

TRACED = Sink("f8[:, ::1], i8[::1]", ("by_period[{period}, 0] = {amount}",), for_reserves=False)

_KERNEL = """\
import math

from seriatim_kernels.backends.cpu.arithmetic import *

globals().update(INTRINSICS, double=float, INFINITY=math.inf, NAN=math.nan)


def project(
    first_row, units, numbers, places, rates, shapes, by_calendar_year, market,
    lanes, scratch, starts, by_period, tally, flags,
):
    months, lane = market.shape[1], 0
    for unit in range(units):
        row = first_row + {rows} * unit
{by_policy}
        soonest_end = int(item(numbers, place(places, {end}, row + {rows} - 1)))
        start = first_month
        while start < stop_month:
            year = max(duration + start, 0) // 12
            anniversary = min(12 * year + 12 - duration, stop_month)
            if by_calendar_year:  # The year's work is then done again in January.
                anniversary = min(anniversary, start + 12 - (calendar + start) % 12)
            age, calendar_year = add(issue_ages, float(year)), float((calendar + start) // 12)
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
"""Each mask selects the policies in a vector to which its stage applies in month t."""


def write_kernel(arrangement: Arrangement, measures: Sequence[str], sink: Sink) -> str:
    """Return the source of a module whose function `project` sends these monthly measures to the sink."""
    formulas = arrangement.formulas
    accounts, cash_values = year_end_accounts(formulas), formulas.opening.measures
    totals = [*measures, *accounts, *cash_values]
    hoisted: dict[Varies, dict[int, str]] = {Varies.BY_POLICY: {}, Varies.BY_YEAR: {}}

    def stage(name: str, amounts: Mapping[str, int], period: str, carried: Phase | None = None) -> str:
        before, uses = list[str](), list[tuple[int, list[str]]]()
        for total, index in amounts.items():
            fields = _fields(arrangement, totals.index(total), name)
            before += [f"{fields['period']} = item(starts, {fields['total']}) + {period}"]
            before += [line.format(**fields) for line in sink.each_period]
            adding = [line.format(**fields) for line in sink.each_amount]
            uses.append((index, [_amount(arrangement, index, name), *adding]))
        balances = {balance: carried.state[balance] for balance in formulas.balances} if carried else {}
        work = _Stage(arrangement, uses, balances)
        for varies, lines in hoisted.items():
            lines |= work.assignments(varies)
        return "\n".join(indented([*before, *work.lines()] or ["pass"], 5))

    opening, monthly = formulas.opening, formulas.monthly
    stages = {
        # A future issue's cash value goes one period on, where nothing reads it.
        "opening": stage("opening", cash_values if sink.for_reserves else {}, "(duration <= 0)", opening),
        "year_end": stage("year_end", accounts if sink.for_reserves else {}, "t // 12"),
        "maturity": stage("maturity", formulas.measured(formulas.maturity, measures), "t"),
        "monthly": stage("monthly", formulas.measured(monthly, measures), "t", monthly),
    }
    by_policy, by_year = ([lines[index] for index in sorted(lines)] for lines in hoisted.values())
    kernel = _KERNEL.format(
        rows=arrangement.rows,
        end=COVER.index("end_month"),
        by_policy="\n".join(indented([*_declarations(arrangement), *by_policy], 2)),
        by_year="\n".join(indented(by_year, 3)),
        **stages,
    )
    # Numba compiles a global array into the kernel as a constant.
    arrays = {index: node.array for index, node in enumerate(formulas.nodes) if node.array}
    return kernel + "".join(f"array{at} = np.array({literal(each)})\n" for at, each in arrays.items())


def _amount(arrangement: Arrangement, index: int, stage: str) -> str:
    if arrangement.by_policy:
        return f"amount_{stage} = choose({_MASKS[stage]}, v{index}, 0.0)"
    return f"amount_{stage} = {f'broadcast(v{index})' if arrangement.by_scenario else f'v{index}'}"


def _fields(arrangement: Arrangement, total: int, stage: str) -> dict[str, object]:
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


class _Stage:
    """The work of one phase in one month: what the scenarios share, and then a loop over their vectors.

    `uses` pairs nodes with the lines that use them, and `balances` are carried to the next month.
    """

    def __init__(
        self, arrangement: Arrangement, uses: Sequence[tuple[int, list[str]]], balances: Mapping[str, int]
    ) -> None:
        self._arrangement, self._formulas = arrangement, arrangement.formulas
        self._nodes, self._varies = arrangement.formulas.nodes, arrangement.layout.varies
        self._uses, self._balances = uses, balances
        self._results = [*(index for index, _ in uses), *balances.values()]
        self._needed = needed(self._formulas, self._results)
        self._conditional = conditional_nodes(self._formulas, self._results, self._is_shared_if)

    def assignments(self, varies: Varies) -> dict[int, str]:
        return {index: self._assignment(index) for index in self._needed if self._varies[index] == varies}

    def lines(self) -> list[str]:
        arrangement, lines = self._arrangement, list(self.assignments(Varies.BY_MONTH).values())
        for index in self._needed:
            if is_fitted(index, arrangement):
                [rate] = self._nodes[index].operands
                lines += _bounds(rate, arrangement).values()
                lines.append(f"fit{index} = fit_for(low{rate}, high{rate})")
        body = self._body()
        is_loop = arrangement.by_scenario and body
        lines += [f"for lane in range(0, lanes, {WIDTH}):", *indented(body)] if is_loop else body
        shared = self._balances.keys() - arrangement.layout.scenario_balances
        return lines + [self._carry_forward(name) for name in sorted(shared)]

    def _body(self) -> list[str]:
        """Return the lines that differ by scenario. To spare registers, they load late and store soon."""
        body, done = list[str](), set[int]()

        def compute(wanted: int) -> None:
            for index in needed(self._formulas, [wanted], done.__contains__):
                done.add(index)
                if self._varies[index] == Varies.BY_SCENARIO and index not in self._conditional:
                    lines = self._branch(index) if self._is_shared_if(index) else [self._assignment(index)]
                    body.extend(lines)

        old = {self._nodes[index].balance: index for index in self._needed}
        changing = [name for name in self._arrangement.layout.scenario_balances if name in self._balances]
        for index in self._needed:
            if index in self._results or (self._nodes[index].operands and index not in self._conditional):
                compute(index)
            body += [line for used, lines in self._uses if used == index for line in lines]
            for name in changing:
                if self._balances[name] == index:
                    compute(old.get(name, index))  # The old value is loaded before it is overwritten.
                    body.append(self._carry_forward(name))
        return body

    def _is_shared_if(self, index: int) -> bool:
        """Return whether the node is a branch whose condition is the same in all lanes."""
        node = self._nodes[index]
        return node.family is Family.BRANCH and node.operands[0] not in self._arrangement.vectors

    def _branch(self, index: int) -> list[str]:
        """Return a real `if` for a shared condition, so that the months when it is false skip its work."""
        condition, if_true, if_false = self._nodes[index].operands
        deferred = {other for other in self._conditional if self._varies[other] == Varies.BY_SCENARIO}
        skipped = needed(self._formulas, [if_true], known=lambda other: other not in deferred)
        value = "broadcast(v{})" if index in self._arrangement.vectors else "v{}"
        return [
            f"if v{condition} != 0.0:",
            *indented([*map(self._assignment, skipped), f"v{index} = {value.format(if_true)}"]),
            "else:",
            f"    v{index} = {value.format(if_false)}",
        ]

    def _assignment(self, index: int) -> str:
        node = self._nodes[index]
        if is_fitted(index, self._arrangement):
            return f"v{index} = monthly_by(fit{index}, v{node.operands[0]})"
        if node.operands:
            return (
                f"v{index} = {operation_code(node.operation, *(f'v{int(each)}' for each in node.operands))}"
            )
        return f"v{index} = {f'array{index}' if node.array else source_code(node, self._arrangement)}"

    def _carry_forward(self, name: str) -> str:
        arrangement, index = self._arrangement, self._balances[name]
        value = f"broadcast(v{index})" if name in arrangement.vector_balances else f"v{index}"
        offset = arrangement.scratch_offset(name)
        return f"store(scratch, {offset}, {value})" if offset else f"{arrangement.balance(name)} = {value}"


def _declarations(arrangement: Arrangement) -> list[str]:
    """Return the lines that read a row's cover and inputs, and give its balances their types."""

    def column(position: int, in_lanes: bool) -> str:
        return f"{'load' if in_lanes else 'item'}(numbers, place(places, {position}, row))"

    lines = [f"{name} = int({column(position, False)})" for position, name in enumerate(COVER)]
    for name in ("issue_age", "last_age", "end_month", "stop_month"):
        lines.append(f"{name}s = {column(COVER.index(name), arrangement.by_policy)}")
    differing = arrangement.differing or ()
    for position, name in enumerate(arrangement.layout.columns):
        lines.append(f"input{position} = {column(len(COVER) + position, name in differing)}")
    for name in arrangement.formulas.balances:
        if not arrangement.scratch_offset(name):
            zero = "broadcast(0.0)" if name in arrangement.vector_balances else "0.0"
            lines.append(f"{arrangement.balance(name)} = {zero}")
    return lines


def shares_its_fits(arrangement: Arrangement) -> bool:
    """Return whether the policies in a vector can share the polynomial for each twelfth root.

    The polynomial is chosen from the bounds of the rate, so they must not differ by lane.
    """
    return not any(
        arrangement.layout.varies[bound] < Varies.BY_SCENARIO and bound in arrangement.vectors
        for index, node in enumerate(arrangement.formulas.nodes)
        if is_fitted(index, arrangement)
        for bound in _bounds(node.operands[0], arrangement)
    )


def _bounds(rate: int, arrangement: Arrangement) -> dict[int, str]:
    """Return, by node, the lines that bound a rate over all scenarios."""
    bounds = bounds_code(rate, arrangement, "v{}".format)
    return {index: f"low{index}, high{index} = {low}, {high}" for index, (low, high) in bounds.items()}
