"""The source inside a kernel's loops: a line for each node, in an order that keeps values in registers.

The node at index 7 becomes the variable `v7`. The other variables are those of the template in loops.py.
"""

from collections.abc import Iterable, Mapping, Sequence

from seriatim_kernels.backends.cpu.arithmetic import INTRINSICS
from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.backends.cpu.vectors import WIDTH
from seriatim_kernels.ir.graph import Node, needed
from seriatim_kernels.ir.operations import OPERATIONS, Family, Interval, Varies
from seriatim_kernels.ir.rows import COVER, LANES

Use = tuple[int, Sequence[str]]
"""A node, and the lines that do something with its value."""


class Stage:
    """The work of one phase in one month: what the scenarios share, and then a loop over their vectors.

    It computes the nodes that `uses` and `balances` need, and carries the balances to the next month.
    """

    def __init__(self, arrangement: Arrangement, uses: Sequence[Use], balances: Mapping[str, int]) -> None:
        self._arrangement, self._formulas = arrangement, arrangement.formulas
        self._nodes, self._varies = arrangement.formulas.steps, arrangement.layout.varies
        self._uses, self._balances = uses, balances
        self._results = [*(index for index, _ in uses), *balances.values()]
        self._needed = needed(self._formulas, self._results)
        self._conditional = self._find_conditional()

    def assignments(self, varies: Varies) -> dict[int, str]:
        """Return the lines that compute the nodes which change this often."""
        return {index: self._assignment(index) for index in self._needed if self._varies[index] == varies}

    def lines(self) -> list[str]:
        """Return the lines that run in every month."""
        arrangement, lines = self._arrangement, list(self.assignments(Varies.BY_MONTH).values())
        for index in self._needed:
            if _is_fitted(index, arrangement):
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
                    body.extend(
                        self._branch(index) if self._is_shared_if(index) else [self._assignment(index)]
                    )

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

    def _find_conditional(self) -> set[int]:
        """Return the nodes that are needed only when one condition, which all lanes share, is true."""
        only_if: dict[int, int | None] = dict.fromkeys(self._results)
        for index in reversed(self._needed):
            operands = self._nodes[index].operands
            for position, operand in enumerate(operands):
                condition = only_if[index]
                if condition is None and position == 1 and self._is_shared_if(index):
                    condition = operands[0]
                only_if[operand] = condition if only_if.get(operand, condition) == condition else None
        # A balance may have been overwritten by the time that the `if` is reached.
        return {index for index in only_if if only_if[index] is not None and not self._nodes[index].balance}

    def _branch(self, index: int) -> list[str]:
        """Return a real `if` for a shared condition, so that the months when it is false skip its work."""
        condition, if_true, if_false = self._nodes[index].operands
        skipped = needed(
            self._formulas,
            [if_true],
            known=lambda other: self._varies[other] < Varies.BY_SCENARIO or other not in self._conditional,
        )
        value = "broadcast(v{})" if index in self._arrangement.vectors else "v{}"
        return [
            f"if v{condition} != 0.0:",
            *indented([*map(self._assignment, skipped), f"v{index} = {value.format(if_true)}"]),
            "else:",
            f"    v{index} = {value.format(if_false)}",
        ]

    def _assignment(self, index: int) -> str:
        node = self._nodes[index]
        if _is_fitted(index, self._arrangement):
            return f"v{index} = monthly_by(fit{index}, v{node.operands[0]})"
        if node.operands:
            return f"v{index} = {_code(node.operation, *(f'v{int(each)}' for each in node.operands))}"
        return f"v{index} = {_read(node, self._arrangement)}"

    def _carry_forward(self, name: str) -> str:
        arrangement, index = self._arrangement, self._balances[name]
        value = f"broadcast(v{index})" if name in arrangement.vector_balances else f"v{index}"
        offset = _scratch_offset(name, arrangement)
        return f"store(scratch, {offset}, {value})" if offset else f"{_variable(name, arrangement)} = {value}"


def declarations(arrangement: Arrangement) -> list[str]:
    """Return the lines that read a row's cover and inputs, and give its balances their types."""

    def column(position: int, in_lanes: bool) -> str:
        at = f"places[{position}, 0] + places[{position}, 1] * row"
        return f"load(numbers, {at})" if in_lanes else f"numbers[{at}]"

    lines = [f"{name} = int({column(position, False)})" for position, name in enumerate(COVER)]
    for name in ("issue_age", "last_age", "end_month", "stop_month"):
        lines.append(f"{name}s = {column(COVER.index(name), arrangement.by_policy)}")
    differing = arrangement.differing or ()
    for position, name in enumerate(arrangement.layout.columns):
        lines.append(f"input{position} = {column(len(COVER) + position, name in differing)}")
    for name in arrangement.formulas.balances:
        if not _scratch_offset(name, arrangement):
            zero = "broadcast(0.0)" if name in arrangement.vector_balances else "0.0"
            lines.append(f"{_variable(name, arrangement)} = {zero}")
    return lines


def shares_its_fits(arrangement: Arrangement) -> bool:
    """Return whether the policies in a vector can share the polynomial for each twelfth root.

    The polynomial is chosen from the bounds of the rate, so they must not differ by lane.
    """
    return not any(
        arrangement.layout.varies[bound] < Varies.BY_SCENARIO and bound in arrangement.vectors
        for index, node in enumerate(arrangement.formulas.steps)
        if _is_fitted(index, arrangement)
        for bound in _bounds(node.operands[0], arrangement)
    )


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


def _code(operation: str, *operands: str) -> str:
    if operation in INTRINSICS:
        return f"{operation}({', '.join(operands)})"
    return OPERATIONS[operation].code["cpu"].format(*operands)


def _is_fitted(index: int, arrangement: Arrangement) -> bool:
    """Return whether the node is a twelfth root for which a polynomial is chosen in each month."""
    is_root = arrangement.formulas.steps[index].family is Family.TWELFTH_ROOT
    return is_root and arrangement.layout.varies[index] == Varies.BY_SCENARIO


def _bounds(root: int, arrangement: Arrangement) -> dict[int, str]:
    """Return, by node, the lines that bound a node over all scenarios. A NaN bound promises nothing."""
    lines: dict[int, str] = {}

    def interval(index: int) -> Interval:
        return Interval(f"low{index}", f"high{index}", arrangement.layout.varies[index] < Varies.BY_SCENARIO)

    def bound(index: int) -> None:
        node = arrangement.formulas.steps[index]
        rule = node.rules.bounds if node.operands else None
        if interval(index).is_point:
            ends = f"v{index}", f"v{index}"
        elif rule and (found := rule(_code, *map(interval, node.operands))):
            ends = found
            for operand in node.operands[1:] if node.family is Family.BRANCH else node.operands:
                if operand not in lines:
                    bound(operand)
        else:
            ends = "-math.inf", "math.inf"
        lines[index] = f"low{index}, high{index} = {', '.join(ends)}"

    bound(root)
    return lines


_CLOCKS = {
    "index": "float(t)",
    "policy_month": "float(duration + t)",
    "policy_year": "float(year + 1)",
    "age": "age",
    "at_last_age": "equal(age, last_ages)",
    "valuation_time": "calendar / 12",
    "anniversary_time": "(calendar - duration) / 12 + year",
}


def _read(node: Node, arrangement: Arrangement) -> str:
    """Return the code for a node that has no operands."""
    match node.operation:
        case "constant":
            return repr(node.constant).replace("inf", "math.inf").replace("nan", "math.nan")
        case "clock":
            return _CLOCKS[node.name]
        case "balance":
            offset = _scratch_offset(node.name, arrangement)
            return f"load(scratch, {offset})" if offset else _variable(node.name, arrangement)
        case "input" if node.name in arrangement.layout.schedules:
            return _scheduled(node.name, arrangement)
        case "input":
            return _input(node.name, arrangement)
        case "q" | "at_age":
            return _rate(node.name, "0", arrangement)
        case "at_previous_age":
            previous, now = (_rate(node.name, ago, arrangement) for ago in ("min(year, 1)", "0"))
            return f"choose(equal({previous}, {previous}), {previous}, {now})"
        case "series":
            return _market(f"{arrangement.formulas.series.index(node.name)}.0", "t", arrangement)
        case "total_return":
            return _market(_input(node.name, arrangement), "t + 1", arrangement)
    raise KeyError(node.operation)


def _input(key: str, arrangement: Arrangement) -> str:
    return f"input{arrangement.layout.columns.index(key)}"


def _scheduled(key: str, arrangement: Arrangement) -> str:
    """Return the code that reads the row's own value or, where that is NaN, its plan's list."""
    own, schedules, year = _input(key, arrangement), arrangement.layout.schedules, "float(year)"
    if after := arrangement.formulas.inputs[key].after_years:
        year = f"larger(subtract({year}, {_input(after, arrangement)}), 0.0)"
    start = f"float((plan * {len(schedules)} + {schedules.index(key)}) * listed)"
    planned = f"look_up(schedules, add({start}, smaller({year}, listed - 1.0)))"
    return f"choose(equal({own}, {own}), {own}, {planned})"


def _rate(key: str, years_ago: str, arrangement: Arrangement) -> str:
    # A row that only matures may be past the end of its table, and is given the last age's rate.
    age = f"smaller(subtract(age, float({years_ago})), oldest)"
    row = f"multiply_add({_input(key, arrangement)}, oldest + 1, {age})"
    return f"look_up(tables, multiply_add({row}, ultimate + 1, min(year - {years_ago}, ultimate)))"


def _market(series: str, month: str, arrangement: Arrangement) -> str:
    if arrangement.by_scenario:
        return f"load(market, (int({series}) * months + {month}) * {LANES} + lane)"
    return f"look_up(market, multiply_add({series}, float(months), float({month})))"


def _variable(balance: str, arrangement: Arrangement) -> str:
    return f"balance{arrangement.formulas.balances.index(balance)}"


def _scratch_offset(balance: str, arrangement: Arrangement) -> str | None:
    """Return where a balance that differs by scenario is kept. Any other is a variable, and gives None."""
    if arrangement.by_scenario and balance in arrangement.vector_balances:
        return f"{arrangement.vector_balances.index(balance) * LANES} + lane"
    return None
