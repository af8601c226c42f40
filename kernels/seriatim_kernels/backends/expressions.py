"""Write a kernel's code for one node: an operation, or a read of its constants, rows or scenarios.

The code is made only of calls and arithmetic that mean the same in Python and in C++, so that every back end
does the same operations in the same order. Each back end defines the functions and variables that it names.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas, Node, needed
from seriatim_kernels.ir.operations import OPERATIONS, Family
from seriatim_kernels.ir.rows import IN_TABLE, SHAPE, Layout

LIBRARY_FUNCTIONS = {
    name: operation.code
    for name, operation in OPERATIONS.items()
    if operation.code.startswith(("llvm.", "libm."))
}
"""A kernel calls each operation that LLVM or the C maths library supplies by the operation's own name."""

_CLOCKS = {
    "index": "double(t)",
    "policy_month": "double(duration + t)",
    "policy_year": "double(year + 1)",
    "age": "age",
    "at_last_age": "equal(age, last_ages)",
    "valuation_time": "calendar / 12.0",
    "anniversary_time": "(calendar - duration) / 12.0 + year",
}


class Storage(Protocol):
    """A storage says where a kernel keeps what its nodes read. Each method returns the code of one read."""

    @property
    def formulas(self) -> Formulas: ...

    @property
    def layout(self) -> Layout: ...

    def input(self, key: str) -> str: ...

    def age_for(self, key: str) -> str:
        """Return the code of the attained age at which this input's table is looked up."""

    def balance(self, name: str) -> str: ...

    def market(self, series: str, month: str) -> str:
        """Return the code that reads a scenario's value, given that of its series' position and month."""


def operation_code(operation: str, *operands: str) -> str:
    code = operation if operation in LIBRARY_FUNCTIONS else OPERATIONS[operation].code
    return f"{code}({', '.join(operands)})" if code.isidentifier() else code.format(*operands)


def source_code(node: Node, storage: Storage) -> str:
    match node.operation:
        case "constant":
            return literal(node.constant)
        case "clock":
            return _CLOCKS[node.name]
        case "balance":
            return storage.balance(node.name)
        case "input" if node.name in storage.layout.schedules:
            return _scheduled(node.name, storage)
        case "input":
            return storage.input(node.name)
        case "q" | "at_age":
            return _at_age(node.name, "double(year)", storage)
        case "at_previous_age":
            years = "double(year)", "larger(year - 1.0, 0.0)"
            now, previous = (_at_age(node.name, year, storage) for year in years)
            return f"choose(equal({previous}, {previous}), {previous}, {now})"
        case "compounded":
            return _compounded(node.name, storage)
        case "series":
            return storage.market(f"{storage.formulas.series.index(node.name)}.0", "t")
        case "total_return":
            return storage.market(storage.input(node.name), "t + 1")
    raise KeyError(node.operation)


def literal(numbers: object) -> str:
    return repr(numbers).replace("inf", "INFINITY").replace("nan", "NAN")


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


def conditional_nodes(formulas: Formulas, results: Sequence[int], is_if: Callable[[int], bool]) -> set[int]:
    """Return the nodes that the results need only when one condition is true, so that an `if` may skip them.

    `is_if` says whether the kernel makes a real `if` of a branch, or else works out both of its sides.
    """
    only_if: dict[int, int | None] = dict.fromkeys(results)
    for index in reversed(needed(formulas, results)):
        node = formulas.nodes[index]
        for position, operand in enumerate(node.operands):
            condition = only_if[index]
            if condition is None and position == 1 and node.family is Family.BRANCH and is_if(index):
                condition = node.operands[0]
            only_if[operand] = condition if only_if.get(operand, condition) == condition else None
    # A balance may have been overwritten by the time that the `if` is reached.
    return {index for index in only_if if only_if[index] is not None and not formulas.nodes[index].balance}


def _scheduled(key: str, storage: Storage) -> str:
    """Return the code that reads the row's own value, or else the table whose position it holds."""
    own, year = storage.input(key), "double(year)"
    if after := storage.formulas.inputs[key].after_years:
        year = f"larger(subtract({year}, {storage.input(after)}), 0.0)"
    table = f"larger(subtract({own}, {IN_TABLE}), 0.0)"
    return f"choose(less({own}, {IN_TABLE}), {own}, {_rate(key, storage.age_for(key), year, storage, table)})"


def _at_age(key: str, year: str, storage: Storage, column: str = "") -> str:
    """Return the code that reads a table in a policy year, at the age of the life that it belongs to."""
    other = storage.formulas.inputs[key].issue_age
    at_issue = f"larger({storage.input(other)}, 0.0)" if other else "issue_ages"
    return _rate(key, f"add({at_issue}, {year})", year, storage, column=column)


def _compounded(key: str, storage: Storage) -> str:
    """Return the code of `Month.compounded`, which reads the rows of `Lookup.for_compounding`."""
    rule, valuation = storage.formulas.inputs[key], _CLOCKS["valuation_time"]
    if ROLLED_MONTHS in storage.formulas.inputs:  # Time still runs from the first valuation date.
        valuation = f"divide(subtract(double(calendar), {storage.input(ROLLED_MONTHS)}), 12.0)"
    now = f"({_CLOCKS['anniversary_time']} + 0.5)"
    if rule.since:
        start = f"add({storage.input(rule.since)}, 0.5)"
        years = f"subtract(smaller({now}, {valuation}), {start})"
    else:
        most = storage.input(rule.for_years) if rule.for_years else "INFINITY"
        start, years = valuation, f"smaller(larger(subtract({now}, {valuation}), 0.0), {most})"
    earliest, latest = (_shape(key, name, storage) for name in ("earliest", "latest"))

    def cell(row: int, year: str) -> str:
        column = f"add({year}, {row} * ({latest} - {earliest} + 1) - {earliest})"
        return _at_age(key, "double(year)", storage, column)

    def excess_after(time: str) -> str:
        year = f"smaller(larger(floor(add({time}, 0.5)), {earliest}), {latest})"
        return f"multiply_add(subtract(add({year}, 0.5), {time}), {cell(1, year)}, {cell(2, year)})"

    excess = f"subtract({excess_after(start)}, {excess_after(f'add({start}, {years})')})"
    level = operation_code("power", f"subtract(1.0, {cell(0, latest)})", years)
    return f"multiply({level}, {operation_code('exp', excess)})"


def _shape(key: str, name: str, storage: Storage) -> str:
    return f"item(shapes, {storage.layout.columns.index(key) * len(SHAPE) + SHAPE.index(name)})"


def _rate(key: str, age: str, year: str, storage: Storage, table: str = "", column: str = "") -> str:
    """Return the code of `Lookup.at`, by default for the input's own table and this calendar year."""
    start, per_table, per_age, per_year, oldest, last_year, earliest, latest = (
        _shape(key, name, storage) for name in SHAPE
    )
    at = f"add({start}, {column or f'smaller(larger(calendar_year, {earliest}), {latest}) - {earliest}'})"
    at = f"multiply_add(smaller({year}, {last_year}), {per_year}, {at})"
    at = f"multiply_add({table or storage.input(key)}, {per_table}, {at})"
    return f"look_up(rates, multiply_add(smaller({age}, {oldest}), {per_age}, {at}))"
