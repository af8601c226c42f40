"""Write the source of the CUDA kernels for a product's formulas.

Two kernels run in turn. In `by_row`, each thread works out all that the scenarios share, and leaves the
values that they read in `hoisted`. In `by_scenario`, each thread takes one scenario and a few rows. It keeps
their balances in registers, and adds up their amounts before it touches the totals. Formulas that read no
scenario need only the first kernel, which then adds up the amounts itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from seriatim_kernels.backends.cuda.arithmetic import header
from seriatim_kernels.backends.expressions import (
    conditional_nodes,
    indented,
    literal,
    operation_code,
    source_code,
)
from seriatim_kernels.backends.roots import bounds_code, is_fitted
from seriatim_kernels.ir.graph import Formulas, Phase, needed
from seriatim_kernels.ir.measures import periods_of, year_end_accounts
from seriatim_kernels.ir.operations import Varies
from seriatim_kernels.ir.rows import COVER, Layout, layout_of

THREADS = 128  # A block has this many.

MOST_ROWS, MOST_REGISTERS = 4, 64
"""A thread takes up to this many rows, so long as they keep no more registers than this between months."""

# No pointer is __restrict__, since the compiler would then load inputs early, and run out of registers.
# Asking for room for only one block keeps it from spilling a few of them to fit more.
_KERNEL = """
extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(
    int rows, int scenarios, int columns, int months, int by_calendar_year, const int* order,
    const double* numbers, const Index* places, const double* rates, const double* shapes,
    const double* market, const Index* starts, double* hoisted, Bits* totals, bool* failed
) {{
    const int thread = blockIdx.x * blockDim.x + threadIdx.x;
    const int scenario = thread % scenarios, first = thread / scenarios * {rows};
    struct {{
        int row, first_month, end_month, stop_month, anniversary;
        bool failed;
        {kept}
    }} state[{rows}] = {{}};
    const Index slots = {opening_slots} + months * {monthly_slots};
    int last_stop = 0;
    #pragma unroll
    for (int r = 0; r < {rows}; r++) {{
        if (first + r >= rows) continue;
        auto& own = state[r];
        own.row = order[first + r];
        own.first_month = own.anniversary = {first_month};
        own.end_month = {end_month};
        own.stop_month = {stop_month};
        if (own.stop_month > last_stop) last_stop = own.stop_month;
    }}
    for (int t = 0; t < last_stop; t++) {{
{sums}
        #pragma unroll
        for (int r = 0; r < {rows}; r++) {{
            auto& own = state[r];
            if (t < own.first_month || t >= own.stop_month) continue;
            double* const at_opening = hoisted + (first + r) * slots;
            double* const in_month = at_opening + {opening_slots} + t * {monthly_slots};
            const int duration = {duration};
{by_year}
            if (t == own.first_month) {{
{opening}
            }}
            if (t % 12 == 0) {{
{year_end}
            }}
            if (t >= own.end_month) {{
{maturity}
            }} else {{
{monthly}
            }}
        }}
{adding}
    }}
    #pragma unroll
    for (int r = 0; r < {rows}; r++)
        if (state[r].failed) failed[first + r] = true;
}}
"""

_BY_YEAR = """\
if (t == own.anniversary) {{
    const int year = duration + t > 0 ? (duration + t) / 12 : 0, calendar = {calendar};
    const int january = t + 12 - (calendar + t) % 12;
    own.anniversary = 12 * year + 12 - duration;
    if (by_calendar_year && january < own.anniversary) own.anniversary = january;
    const double issue_ages = {issue_age}, last_ages = {last_age};
    const double age = issue_ages + year, calendar_year = (calendar + t) / 12;
{lines}
}}"""


class Program(NamedTuple):
    """A program is a CUDA module, with what its caller must know to launch it."""

    source: str
    layout: Layout
    rows_in_a_thread: dict[str, int]  # The kernels are named in the order in which they run.
    opening_slots: int  # Each row has this many values in `hoisted`, and then `monthly_slots` for each month.
    monthly_slots: int


class _Stage(NamedTuple):
    """A stage is one step of a month: the opening, a year-end, a maturity or the monthly events."""

    amounts: Mapping[str, int]  # Each of these totals receives a node's value.
    balances: Mapping[str, int]  # Each of these balances takes a node's value into the next month.
    period: str = "t"  # This is the code of the period in which the amounts count.


def write_program(formulas: Formulas, measures: Sequence[str]) -> Program:
    """Return the module that totals these monthly measures, the year-end accounts and the cash values."""
    plan = _Plan(formulas, measures)
    levels = [Varies.BY_MONTH, Varies.BY_SCENARIO] if plan.layout.reads_scenarios else [Varies.BY_MONTH]
    kernels = [_Kernel(plan, level) for level in levels]
    arrays = [
        f"__device__ const Array<{len(each)}> array{index} = {{{{{literal(each)[1:-1]}}}}};\n"
        for index, node in enumerate(formulas.nodes)
        if (each := node.array)
    ]
    source = "".join([header(), *arrays, *(kernel.source for kernel in kernels)])
    rows = {kernel.name: kernel.rows for kernel in kernels}
    return Program(source, plan.layout, rows, plan.opening_slots, plan.monthly_slots)


class _Plan:
    """A plan holds what both kernels must agree on: the stages, the totals and the slots in `hoisted`.

    It is CUDA's `Storage`.
    """

    def __init__(self, formulas: Formulas, measures: Sequence[str]) -> None:
        def carried(phase: Phase) -> dict[str, int]:
            return {name: phase.state[name] for name in formulas.balances}

        self.formulas, self.layout = formulas, layout_of(formulas)
        self.totals = list(periods_of(formulas, measures, 0))
        self.stages = {
            "opening": _Stage(formulas.opening.measures, carried(formulas.opening), "0"),
            "year_end": _Stage(year_end_accounts(formulas), {}, "t / 12"),
            "maturity": _Stage(formulas.measured(formulas.maturity, measures), {}),
            "monthly": _Stage(formulas.measured(formulas.monthly, measures), carried(formulas.monthly)),
        }
        opening, year_end, maturity, monthly = map(self._hoisted, self.stages.values())
        self.opening_slots = len(opening)
        self.monthly_slots = len(year_end) + max(len(maturity), len(monthly))  # A month has one or the other.
        self.slots = {
            "opening": _numbered("at_opening", opening),
            "year_end": _numbered("in_month", year_end),
            "maturity": _numbered("in_month", maturity, len(year_end)),
            "monthly": _numbered("in_month", monthly, len(year_end)),
        }
        """Each hoisted node has a slot in each stage. A twelfth root's slot says which fit to use."""

    def input(self, key: str) -> str:
        return _column(len(COVER) + self.layout.columns.index(key))

    def age_for(self, key: str) -> str:
        return "age"

    def balance(self, name: str) -> str:
        return f"own.balance{self.formulas.balances.index(name)}"

    def market(self, series: str, month: str) -> str:
        return f"market[(Index({series}) * (months + 1) + {month}) * scenarios + scenario]"

    def _hoisted(self, stage: _Stage) -> list[int]:
        """Return the shared nodes that the scenarios read in a stage, and then its twelfth roots."""
        if not self.layout.reads_scenarios:
            return []
        nodes, varies = self.formulas.nodes, self.layout.varies
        balances = (index for name, index in stage.balances.items() if name in self.layout.scenario_balances)
        results = [*stage.amounts.values(), *balances]
        by_scenario = needed(self.formulas, results, known=lambda index: varies[index] < Varies.BY_SCENARIO)
        read = {*results, *(operand for index in by_scenario for operand in nodes[index].operands)}
        shared = [index for index in sorted(read.difference(by_scenario)) if not nodes[index].is_fixed]
        return shared + [index for index in by_scenario if is_fitted(index, self)]


class _Kernel:
    """A kernel works out in each month the nodes that vary at its `level`."""

    def __init__(self, plan: _Plan, level: Varies) -> None:
        self._plan, self._level, self._nodes = plan, level, plan.formulas.nodes
        by_scenario = level is Varies.BY_SCENARIO
        self.name = "by_scenario" if by_scenario else "by_row"
        self._adds_up = by_scenario or not plan.layout.reads_scenarios
        self._balances = [
            name for name in plan.formulas.balances if (name in plan.layout.scenario_balances) == by_scenario
        ]
        self._yearly: set[int] = set()  # Writing the stages finds the values to keep through a policy year.
        stages = {name: "\n".join(indented(self._stage(name), 4)) for name in plan.stages}

        kept = [f"v{index}" for index in sorted(self._yearly)]
        kept += [plan.balance(name).removeprefix("own.") for name in self._balances]
        registers = 2 * len(kept) + 5
        self.rows = min(max(MOST_REGISTERS // registers, 1), MOST_ROWS) if self._adds_up else 1
        periods = {name: stage.period for stage in plan.stages.values() for name in stage.amounts}
        sums = {plan.totals.index(name): period for name, period in periods.items() if self._adds_up}
        adding = (
            f"sum{total}.add_to(totals + thread % columns, starts[{total}] + {period}, columns);"
            for total, period in sums.items()
        )
        cover = {name: _column(position) for position, name in enumerate(COVER)}
        by_year = _BY_YEAR.format(lines="\n".join(indented(self._by_year())), **cover)
        self.source = _KERNEL.format(
            name=self.name,
            threads=THREADS,
            rows=self.rows,
            opening_slots=plan.opening_slots,
            monthly_slots=plan.monthly_slots,
            kept=" ".join(f"double {each};" for each in kept),
            sums="\n".join(indented((f"Sum sum{total};" for total in sums), 2)),
            by_year="\n".join(indented(by_year.splitlines() if self._yearly else [], 3)),
            adding="\n".join(indented(adding, 2)),
            **cover,
            **stages,
        )

    def _stage(self, name: str) -> list[str]:
        plan, stage, value = self._plan, self._plan.stages[name], partial(self._value, name)
        balances = {balance: stage.balances[balance] for balance in self._balances if stage.balances}
        if self._adds_up:
            # A future issue has no cash value yet. Multiplying by 0 keeps the NaN of a failed check.
            factor = " * (duration > 0)" if name == "opening" else ""
            results = list(stage.amounts.values())
            uses = [
                f"sum{plan.totals.index(total)}.add({value(index)}{factor}, own.failed);"
                for total, index in stage.amounts.items()
            ]
        else:
            results = [index for index in plan.slots[name] if not is_fitted(index, plan)]
            uses = [line for index in plan.slots[name] for line in self._hoisting(name, index)]
        carrying = [f"{plan.balance(balance)} = {value(index)};" for balance, index in balances.items()]
        return [*self._computing(name, [*results, *balances.values()]), *uses, *carrying]

    def _computing(self, stage: str, results: Sequence[int]) -> Iterator[str]:
        """Yield the lines that work out the results. Work under a shared condition is in a real `if`."""
        formulas, varies, value = self._plan.formulas, self._plan.layout.varies, partial(self._value, stage)

        def is_if(index: int) -> bool:
            return varies[self._nodes[index].operands[0]] < Varies.BY_SCENARIO

        def assignment(index: int) -> str:
            if is_fitted(index, self._plan):
                fit, [rate] = self._plan.slots[stage][index], self._nodes[index].operands
                return f"const double v{index} = monthly_by(int({fit}), {value(rate)});"
            return self._assignment(index, value)

        own = needed(formulas, results, known=lambda index: varies[index] != self._level)
        deferred = conditional_nodes(formulas, results, is_if).intersection(own)
        for index in (index for index in own if index not in deferred):
            operands = self._nodes[index].operands
            if skipped := needed(formulas, operands, known=lambda other: other not in deferred):
                condition, if_true, if_false = map(value, operands)
                yield from [f"double v{index} = {if_false};", f"if ({condition} != 0.0) {{"]
                yield from [*indented([*map(assignment, skipped), f"v{index} = {if_true};"]), "}"]
            else:
                yield assignment(index)

    def _hoisting(self, stage: str, index: int) -> list[str]:
        """Return the lines that leave a node's value, or its polynomial, for the scenarios."""
        slot, value = self._plan.slots[stage][index], partial(self._value, stage)
        if not is_fitted(index, self._plan):
            return [f"{slot} = {value(index)};"]
        [rate] = self._nodes[index].operands
        bounds = bounds_code(rate, self._plan, value)
        lines = [f"const double low{at} = {low}, high{at} = {high};" for at, (low, high) in bounds.items()]
        return ["{", *indented([*lines, f"{slot} = fit_for(low{rate}, high{rate});"]), "}"]

    def _by_year(self) -> list[str]:
        # What is fixed for a policy is worked out again each year, since keeping it would take registers.
        nodes = needed(self._plan.formulas, self._yearly, known=lambda index: self._nodes[index].is_fixed)
        keeping = [f"own.v{index} = v{index};" for index in sorted(self._yearly)]
        return [*(self._assignment(index, self._variable) for index in nodes), *keeping]

    def _assignment(self, index: int, value: Callable[[int], str]) -> str:
        node = self._nodes[index]
        if node.operands:
            return f"const double v{index} = {operation_code(node.operation, *map(value, node.operands))};"
        return f"const double v{index} = {source_code(node, self._plan)};"

    def _value(self, stage: str, index: int) -> str:
        """Return the code that reads a node in a stage, from wherever it has been worked out."""
        if self._nodes[index].is_fixed or self._plan.layout.varies[index] == self._level:
            return self._variable(index)
        if self._level is Varies.BY_SCENARIO:
            return self._plan.slots[stage][index]
        self._yearly.add(index)
        return f"own.v{index}"

    def _variable(self, index: int) -> str:
        node = self._nodes[index]
        return f"array{index}" if node.array else literal(node.constant) if node.is_fixed else f"v{index}"


def _numbered(array: str, nodes: Sequence[int], first: int = 0) -> dict[int, str]:
    return {index: f"{array}[{slot}]" for slot, index in enumerate(nodes, first)}


def _column(position: int) -> str:
    return f"item(numbers, place(places, {position}, own.row))"
