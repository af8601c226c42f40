"""One step of a product's formulas, as Python for Numba.

Only numbers and this file's own text reach the source, so formulas read from a file cannot run code.
"""

from seriatim_kernels.engine.arrangement import Arrangement
from seriatim_kernels.engine.layout import LANES
from seriatim_kernels.engine.rows import COVER
from seriatim_kernels.formulas.graph import Step
from seriatim_kernels.formulas.operations import OPERATIONS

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


def expression(step: Step, arrangement: Arrangement) -> str:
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
