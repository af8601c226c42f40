"""The work of one phase in one month: what the scenarios share, and then a loop over their vectors."""

from collections.abc import Iterable, Mapping, Sequence

from seriatim_kernels.backends.cpu.arrangement import Arrangement, bounds, conditions
from seriatim_kernels.backends.cpu.vectors import WIDTH
from seriatim_kernels.ir.graph import Node, needed
from seriatim_kernels.ir.operations import OPERATIONS
from seriatim_kernels.ir.rows import COVER, LANES, Varies

# Dividing may round up to a whole number. The remainder, which multiply_add finds exactly, then shows it.
_REST = "multiply_add(negate(floor(divide({0}, {1}))), {1}, {0})"

_OVERSHOT = f"less(multiply({_REST}, {{1}}), 0.0)"

_OPERATIONS = {name: f"{name}({', '.join(['{}'] * each.operands)})" for name, each in OPERATIONS.items()} | {
    "floor_divide": f"subtract(floor(divide({{0}}, {{1}})), {_OVERSHOT})",
    "modulo": f"multiply_add({_OVERSHOT}, {{1}}, {_REST})",
    "quotient": "floor(divide({}, {}))",
    "remainder": "subtract({0}, multiply({1}, floor(divide({0}, {1}))))",
}

_CLOCKS = {
    "index": "float(t)",
    "policy_month": "float(duration + t)",
    "policy_year": "float(year + 1)",
    "age": "age",
    "at_last_age": "equal(age, last_ages)",
    "valuation_time": "calendar / 12",
    "anniversary_time": "(calendar - duration) / 12 + year",
}

# A row that only matures may be past its table, and is given the last age's rate.
_RATE = (
    "look_up(tables, multiply_add(multiply_add({table}, oldest + 1, "
    "smaller(subtract(age, float({ago})), oldest)), ultimate + 1, min(year - {ago}, ultimate)))"
)


def expression(step: Node, arrangement: Arrangement) -> str:
    if step.operands:
        return _OPERATIONS[step.operation].format(*(f"v{int(operand)}" for operand in step.operands))
    match step.operation:
        case "constant":
            return repr(float(step.name)).replace("inf", "math.inf").replace("nan", "math.nan")
        case "clock":
            return _CLOCKS[step.name]
        case "balance":
            place = _place(step.name, arrangement)
            return f"load(scratch, {place})" if place else _variable(step.name, arrangement)
        case "series":
            return _market(f"{arrangement.formulas.series.index(step.name)}.0", "t", arrangement)
    layout = arrangement.layout
    given = f"input{layout.columns.index(step.name)}"
    match step.operation:
        case "q" | "at_age":
            return _RATE.format(table=given, ago=0)
        case "at_previous_age":
            previous, now = (_RATE.format(table=given, ago=ago) for ago in ("min(year, 1)", 0))
            return f"choose(equal({previous}, {previous}), {previous}, {now})"
        case "total_return":
            return _market(given, "t + 1", arrangement)
        case "input" if step.name in layout.schedules:
            year = "float(year)"
            if after := arrangement.formulas.inputs[step.name].after_years:
                year = f"larger(subtract({year}, input{layout.columns.index(after)}), 0.0)"
            start = f"float((plan * {len(layout.schedules)} + {layout.schedules.index(step.name)}) * listed)"
            planned = f"look_up(schedules, add({start}, smaller({year}, listed - 1.0)))"
            return f"choose(equal({given}, {given}), {given}, {planned})"
    return given


def carrying_on(name: str, step: int, arrangement: Arrangement) -> str:
    """The line that makes a step the balance's value for next month."""
    value = f"spread(v{step})" if name in arrangement.vector_balances else f"v{step}"
    place = _place(name, arrangement)
    return f"store(scratch, {place}, {value})" if place else f"{_variable(name, arrangement)} = {value}"


def declarations(arrangement: Arrangement) -> list[str]:
    """Lines that read a row's cover and inputs, and give its balances their types."""

    def column(position: int, in_lanes: bool) -> str:
        at = f"places[{position}, 0] + places[{position}, 1] * row"
        return f"load(numbers, {at})" if in_lanes else f"numbers[{at}]"

    lines = [f"{name} = int({column(position, False)})" for position, name in enumerate(COVER)]
    for name in ("issue_age", "last_age", "end_month", "stop_month"):
        lines.append(f"{name}s = {column(COVER.index(name), arrangement.by_policy)}")
    for position, name in enumerate(arrangement.layout.columns):
        lines.append(
            f"input{position} = {column(len(COVER) + position, name in (arrangement.differing or ()))}"
        )
    for name in arrangement.formulas.balances:
        if not _place(name, arrangement):
            zero = "spread(0.0)" if name in arrangement.vector_balances else "0.0"
            lines.append(f"{_variable(name, arrangement)} = {zero}")
    return lines


def _variable(balance: str, arrangement: Arrangement) -> str:
    return f"balance{arrangement.formulas.balances.index(balance)}"


def _place(balance: str, arrangement: Arrangement) -> str | None:
    """In the scratch array, for one that differs among the scenarios projected together."""
    if arrangement.by_scenario and balance in arrangement.vector_balances:
        return f"{arrangement.vector_balances.index(balance) * LANES} + lane"
    return None


def _market(series: str, month: str, arrangement: Arrangement) -> str:
    if arrangement.by_scenario:
        return f"load(market, (int({series}) * months + {month}) * {LANES} + lane)"
    return f"look_up(market, multiply_add({series}, float(months), float({month})))"


Use = tuple[int, Sequence[str]]
"""A step, and the lines that do something with it."""


class Stage:
    """Lines that work out some steps and use them, and that carry balances on to the next month."""

    def __init__(self, arrangement: Arrangement, uses: Sequence[Use], balances: Mapping[str, int]) -> None:
        self._arrangement, self._formulas = arrangement, arrangement.formulas
        self._varies, self._uses, self._balances = arrangement.layout.varies, uses, balances
        self._results = [*(step for step, _ in uses), *balances.values()]
        self._steps = needed(self._formulas, self._results)
        self._only_if = conditions(self._steps, self._results, arrangement)

    def assignments(self, varies: Varies) -> dict[int, str]:
        return {step: self._assignment(step) for step in self._steps if self._varies[step] == varies}

    def lines(self) -> list[str]:
        lines = list(self.assignments(Varies.BY_MONTH).values())
        for step in filter(self._is_bounded_root, self._steps):
            [rate] = self._formulas.steps[step].operands
            lines += bounds(rate, self._formulas, self._arrangement.layout).values()
            lines.append(f"fit{step} = fit_for(low{rate}, high{rate})")
        body = self._body()
        is_loop = self._arrangement.by_scenario and body
        lines += [f"for lane in range(0, lanes, {WIDTH}):", *indented(body)] if is_loop else body
        shared = self._balances.keys() - self._arrangement.layout.scenario_balances
        return lines + [carrying_on(name, self._balances[name], self._arrangement) for name in sorted(shared)]

    def _body(self) -> list[str]:
        """Registers are scarce, so each thing is loaded as late as it can be, and stored as soon."""
        steps, body, done = self._formulas.steps, list[str](), set[int]()

        def work_out(wanted: int) -> None:
            for step in needed(self._formulas, [wanted], done.__contains__):
                done.add(step)
                if self._varies[step] == Varies.BY_SCENARIO and step not in self._only_if:
                    body.extend(self._branch(step) or [self._assignment(step)])

        old = {steps[step].name: step for step in self._steps if steps[step].operation == "balance"}
        changing = [name for name in self._arrangement.layout.scenario_balances if name in self._balances]
        for step in self._steps:
            if step in self._results or (steps[step].operands and step not in self._only_if):
                work_out(step)
            body += [line for used, lines in self._uses if used == step for line in lines]
            for name in changing:
                if self._balances[name] == step:
                    work_out(old.get(name, step))  # before it is overwritten
                    body.append(carrying_on(name, step, self._arrangement))
        return body

    def _branch(self, step: int) -> list[str]:
        """An `if` that all lanes share is a real one, so that the months when it is false skip its work."""
        operation, operands, _ = self._formulas.steps[step]
        if operation != "choose" or operands[0] in self._arrangement.vectors:
            return []
        condition, if_true, if_false = operands
        skipped = needed(
            self._formulas,
            [if_true],
            known=lambda other: self._varies[other] < Varies.BY_SCENARIO or other not in self._only_if,
        )
        value = "spread(v{})" if step in self._arrangement.vectors else "v{}"
        return [
            f"if v{condition} != 0.0:",
            *indented([*map(self._assignment, skipped), f"v{step} = {value.format(if_true)}"]),
            "else:",
            f"    v{step} = {value.format(if_false)}",
        ]

    def _is_bounded_root(self, step: int) -> bool:
        return self._formulas.steps[step].operation == "monthly" and self._varies[step] == Varies.BY_SCENARIO

    def _assignment(self, step: int) -> str:
        if self._is_bounded_root(step):
            return f"v{step} = monthly_by(fit{step}, v{self._formulas.steps[step].operands[0]})"
        return f"v{step} = {expression(self._formulas.steps[step], self._arrangement)}"


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
