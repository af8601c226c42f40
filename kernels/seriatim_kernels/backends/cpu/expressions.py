"""The code that a kernel uses for one node: an operation, or a read of its constants, rows or scenarios."""

from seriatim_kernels.backends.cpu.arithmetic import INTRINSICS
from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Node
from seriatim_kernels.ir.operations import OPERATIONS
from seriatim_kernels.ir.rows import IN_TABLE, LANES, SHAPE

_CLOCKS = {
    "index": "float(t)",
    "policy_month": "float(duration + t)",
    "policy_year": "float(year + 1)",
    "age": "age",
    "at_last_age": "equal(age, last_ages)",
    "valuation_time": "calendar / 12",
    "anniversary_time": "(calendar - duration) / 12 + year",
}


def operation_code(operation: str, *operands: str) -> str:
    code = operation if operation in INTRINSICS else OPERATIONS[operation].cpu
    return f"{code}({', '.join(operands)})" if code.isidentifier() else code.format(*operands)


def source_code(node: Node, arrangement: Arrangement) -> str:
    match node.operation:
        case "constant":
            return literal(node.constant)
        case "clock":
            return _CLOCKS[node.name]
        case "balance":
            offset = scratch_offset(node.name, arrangement)
            return f"load(scratch, {offset})" if offset else balance_variable(node.name, arrangement)
        case "input" if node.name in arrangement.layout.schedules:
            return _scheduled(node.name, arrangement)
        case "input":
            return _input(node.name, arrangement)
        case "q" | "at_age":
            return _at_age(node.name, "float(year)", arrangement)
        case "at_previous_age":
            years = "float(year)", "max(year - 1.0, 0.0)"
            now, previous = (_at_age(node.name, year, arrangement) for year in years)
            return f"choose(equal({previous}, {previous}), {previous}, {now})"
        case "compounded":
            return _compounded(node.name, arrangement)
        case "series":
            return _market(f"{arrangement.formulas.series.index(node.name)}.0", "t", arrangement)
        case "total_return":
            return _market(_input(node.name, arrangement), "t + 1", arrangement)
    raise KeyError(node.operation)


def literal(numbers: object) -> str:
    return repr(numbers).replace("inf", "math.inf").replace("nan", "math.nan")


def _input(key: str, arrangement: Arrangement) -> str:
    return f"input{arrangement.layout.columns.index(key)}"


def _scheduled(key: str, arrangement: Arrangement) -> str:
    """Return the code that reads the row's own value, or else the table whose position it holds."""
    own, year = _input(key, arrangement), "float(year)"
    if after := arrangement.formulas.inputs[key].after_years:
        year = f"larger(subtract({year}, {_input(after, arrangement)}), 0.0)"
    # An input that is by age always counts as differing, so one that all lanes share needs no age.
    age = "age" if arrangement.differing is None or key in arrangement.differing else "0.0"
    table = f"larger(subtract({own}, {IN_TABLE}), 0.0)"
    return f"choose(less({own}, {IN_TABLE}), {own}, {_rate(key, age, year, arrangement, table)})"


def _at_age(key: str, year: str, arrangement: Arrangement, column: str = "") -> str:
    """Return the code that reads a table in a policy year, at the age of the life that it belongs to."""
    other = arrangement.formulas.inputs[key].issue_age
    at_issue = f"larger({_input(other, arrangement)}, 0.0)" if other else "issue_ages"
    return _rate(key, f"add({at_issue}, {year})", year, arrangement, column=column)


def _compounded(key: str, arrangement: Arrangement) -> str:
    """Return the code of `Month.compounded`, which reads the rows of `Lookup.for_compounding`."""
    rule, valuation = arrangement.formulas.inputs[key], _CLOCKS["valuation_time"]
    if ROLLED_MONTHS in arrangement.formulas.inputs:  # Time still runs from the first valuation date.
        valuation = f"divide(subtract(float(calendar), {_input(ROLLED_MONTHS, arrangement)}), 12.0)"
    now = f"({_CLOCKS['anniversary_time']} + 0.5)"
    if rule.since:
        start = f"add({_input(rule.since, arrangement)}, 0.5)"
        years = f"subtract(smaller({now}, {valuation}), {start})"
    else:
        most = _input(rule.for_years, arrangement) if rule.for_years else "math.inf"
        start, years = valuation, f"smaller(larger(subtract({now}, {valuation}), 0.0), {most})"
    earliest, latest = (_shape(key, name, arrangement) for name in ("earliest", "latest"))

    def cell(row: int, year: str) -> str:
        column = f"add({year}, {row} * ({latest} - {earliest} + 1) - {earliest})"
        return _at_age(key, "float(year)", arrangement, column)

    def excess_after(time: str) -> str:
        year = f"smaller(larger(floor(add({time}, 0.5)), {earliest}), {latest})"
        return f"multiply_add(subtract(add({year}, 0.5), {time}), {cell(1, year)}, {cell(2, year)})"

    excess = f"subtract({excess_after(start)}, {excess_after(f'add({start}, {years})')})"
    level = operation_code("power", f"subtract(1.0, {cell(0, latest)})", years)
    return f"multiply({level}, {operation_code('exp', excess)})"


def _shape(key: str, name: str, arrangement: Arrangement) -> str:
    return f"item(shapes, {arrangement.layout.columns.index(key) * len(SHAPE) + SHAPE.index(name)})"


def _rate(key: str, age: str, year: str, arrangement: Arrangement, table: str = "", column: str = "") -> str:
    """Return the code of `Lookup.at`, by default for the input's own table and this calendar year."""
    start, per_table, per_age, per_year, oldest, last_year, earliest, latest = (
        _shape(key, name, arrangement) for name in SHAPE
    )
    at = f"add({start}, {column or f'min(max(calendar_year, {earliest}), {latest}) - {earliest}'})"
    at = f"multiply_add(smaller({year}, {last_year}), {per_year}, {at})"
    at = f"multiply_add({table or _input(key, arrangement)}, {per_table}, {at})"
    return f"look_up(rates, multiply_add(smaller({age}, {oldest}), {per_age}, {at}))"


def _market(series: str, month: str, arrangement: Arrangement) -> str:
    if arrangement.by_scenario:
        return f"load(market, (int({series}) * months + {month}) * {LANES} + lane)"
    return f"look_up(market, multiply_add({series}, float(months), float({month})))"


def balance_variable(balance: str, arrangement: Arrangement) -> str:
    return f"balance{arrangement.formulas.balances.index(balance)}"


def scratch_offset(balance: str, arrangement: Arrangement) -> str | None:
    """Return where a balance that differs by scenario is kept. Any other is a variable, and gives None."""
    if arrangement.by_scenario and balance in arrangement.vector_balances:
        return f"{arrangement.vector_balances.index(balance) * LANES} + lane"
    return None
