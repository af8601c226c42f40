"""A product's formulas as plain data: a list of nodes, each of which refers to earlier ones by index."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seriatim_kernels.dsl.inputs import Input, InputRole
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.dsl.state import CashFlow, CashFlowRole, OutputRole, State, cash_flows_of
from seriatim_kernels.ir.operations import (
    CLOCKS,
    OPERATIONS,
    SOURCES,
    Degree,
    Family,
    Operation,
    Source,
    Unit,
    Varies,
    common_degree,
)

ROLLED_MONTHS, CARRIED = "rolled_months", "carried_"
"""Formulas that resume a projection have this input, and one with this prefix for each balance."""

IN_FORCE_FOR = "policies for "
"""Under this prefix to an intermediate's name, a phase's state has the policies for which it holds."""


class Node(NamedTuple):
    """One value in a graph: an operation on earlier nodes, or a source of data. operations.py lists both."""

    operation: str
    operands: tuple[int, ...] = ()
    name: str = ""
    """A node without operands reads the constant, input, series, balance or clock of this name."""

    @property
    def rules(self) -> Operation:
        return OPERATIONS[self.operation]

    @property
    def source(self) -> Source:
        return CLOCKS[self.name] if self.operation == "clock" else SOURCES[self.operation]

    @property
    def family(self) -> Family | None:
        return self.rules.family if self.operands else None

    @property
    def constant(self) -> float | None:
        return float(self.name) if self.operation == "constant" else None

    @property
    def array(self) -> list[float] | None:
        return list(map(float, self.name.split())) if self.operation == "array" else None

    @property
    def is_fixed(self) -> bool:
        return self.operation in ("constant", "array")

    @property
    def input(self) -> str | None:
        return self.name if self.operation == "input" else None

    @property
    def balance(self) -> str | None:
        return self.name if self.operation == "balance" else None


@dataclass(frozen=True)
class Check:
    """An exception that an event raises wherever a node is not 0."""

    node: int
    message: str = field(compare=False)


@dataclass(frozen=True)
class Phase:
    """The nodes that hold the results of the opening, monthly or maturity events."""

    state: dict[str, int]
    measures: dict[str, int]  # A back end can total these amounts over policies.
    checks: tuple[Check, ...] = ()
    """Where one fails, the phase's net cash flow or cash value is NaN, which stops a kernel."""


@dataclass(frozen=True)
class Formulas:
    """Everything that is needed to project a product. It holds no code, so it can be hashed and stored."""

    name: str
    standard: Standard
    features: dict[str, str]
    """The formulas are for plans that have these optional tables, and that name these yields."""
    left_out: tuple[str, ...]  # These are the product's other optional tables.
    inputs: dict[str, Input]
    balances: tuple[str, ...]
    nodes: tuple[Node, ...]
    opening: Phase
    monthly: Phase
    maturity: Phase | None
    cash_flows: dict[str, CashFlow] = field(default_factory=lambda: cash_flows_of(State))
    outputs: tuple[str, ...] = ()  # Unlike the cash flows, these do not count in the net cash flow.
    output_roles: dict[str, OutputRole] = field(default_factory=dict)
    prescribed: "Formulas | None" = None
    """This is the same contract on VM-21's prescribed assumptions, if the valuation asks for those."""

    @property
    def phases(self) -> list[Phase]:
        return [phase for phase in (self.opening, self.monthly, self.maturity) if phase]

    @property
    def has_cover(self) -> bool:
        return "term_years" in self.inputs

    @property
    def has_separate_account(self) -> bool:
        return self.nodes[self.monthly.measures["separate_account"]].constant is None

    @property
    def series(self) -> list[str]:
        """The scenario columns that events read by name."""
        return [node.name for node in self.nodes if node.operation == "series"]

    @property
    def inputs_read(self) -> set[str]:
        """The keys of the inputs whose values an event computes with, or puts in the state."""
        used = {index for phase in self.phases for index in phase.state.values()}
        used.update(operand for node in self.nodes for operand in node.operands)
        return {key for index in used if (key := self.nodes[index].input)}

    @property
    def traced(self) -> list[str]:
        """The names of the quantities that a trace shows."""
        return list(dict.fromkeys(name for phase in self.phases[1:] for name in self.named(phase)))

    def with_role(self, *roles: InputRole | CashFlowRole | OutputRole) -> list[str]:
        """Return the names of the inputs, cash flows and outputs that have any of these roles."""
        inputs = [key for key, rule in self.inputs.items() if rule.role in roles]
        flows = [name for name, flow in self.cash_flows.items() if flow.role in roles]
        return inputs + flows + [name for name in self.outputs if self.output_roles.get(name) in roles]

    def opened(self, balance: str) -> int:
        """Return the node at which the opening events leave a balance, before a rolled row adds to it."""
        index = self.opening.state[balance]
        return self.nodes[index].operands[-1] if CARRIED + balance in self.inputs else index

    def named(self, phase: Phase) -> dict[str, int]:
        """Return the nodes of a phase's measures and state. A balance's name gains the suffix `_at_end`."""
        state = {
            f"{name}_at_end" if name in self.balances else name: index
            for name, index in phase.state.items()
            if not name.startswith(IN_FORCE_FOR)
        }
        return phase.measures | {name: index for name, index in state.items() if name not in phase.measures}

    def measured(self, phase: Phase | None, measures: Sequence[str]) -> dict[str, int]:
        """Return the nodes of those measures that a phase sets. A product may have no maturity phase."""
        named = self.named(phase) if phase else {}
        return {name: named[name] for name in measures if name in named}


class Graph:
    """A list of nodes that is being built. The same arithmetic, added twice, is one node."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._difference = functools.cache(self._find_difference)

    def add(self, operation: str, *operands: int, name: str = "") -> int:
        """Return the index of this node, and append the node if it is new."""
        if operation == "add":
            if operands[0] == self.constant(0):  # The first `+=` to a cash flow adds to 0.
                return operands[1]
            term = self.nodes[operands[1]]
            if term.operation == "divide" and term.operands[1] == self.constant(2):
                # Mid-month rules often add a half. Halving is exact, so one operation gives the same bits.
                return self.add("multiply_add", term.operands[0], self.constant(0.5), operands[0])
        node = Node(operation, operands, name)
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def constant(self, value: float) -> int:
        return self.add("constant", name=repr(float(value)))

    def choose(self, condition: int, if_true: int, if_false: int) -> int:
        """Join the two paths through an `if`, as close as possible to where they differ.

        The code after an `if` is recorded once for each path, and would otherwise be computed twice.
        """
        if if_true == if_false:
            return if_true
        one, other = self.nodes[if_true], self.nodes[if_false]
        if self._difference(if_true, if_false) != (if_true, if_false):
            pairs = zip(one.operands, other.operands, strict=True)
            return self.add(one.operation, *(self.choose(condition, a, b) for a, b in pairs))
        if one.family is Family.BRANCH and one.operands[2] == if_false:  # A nested `if` is an `and`.
            both = self.add("choose", condition, one.operands[0], self.constant(0))
            return self.add("choose", both, one.operands[1], if_false)
        return self.add("choose", condition, if_true, if_false)

    def _find_difference(self, one: int, other: int) -> tuple[int, int]:
        """Return the earliest pair of nodes that accounts for all that differs between these two."""
        a, b = self.nodes[one], self.nodes[other]
        if a.operands and a.operation == b.operation:
            pairs = zip(a.operands, b.operands, strict=True)
            found = {self._difference(*pair) for pair in pairs if pair[0] != pair[1]}
            if len(found) == 1:
                return found.pop()
        return one, other


def needed(
    formulas: Formulas, results: Iterable[int], known: Callable[[int], bool] = lambda _: False
) -> list[int]:
    """Return these nodes and all that they depend on, in order. The search stops at a `known` node."""
    found, pending = set(), list(results)
    while pending:
        index = pending.pop()
        if index not in found and not known(index):
            found.add(index)
            pending += formulas.nodes[index].operands
    return sorted(found)


def reached(formulas: Formulas, is_source: Callable[[Node], bool]) -> tuple[set[int], list[str]]:
    """Return the nodes and the balances that depend on some sources, now or through earlier months."""
    nodes = {index for index, node in enumerate(formulas.nodes) if not node.operands and is_source(node)}
    balances: list[str] = []
    while True:
        for index, (operation, operands, name) in enumerate(formulas.nodes):
            if not nodes.isdisjoint(operands) or (operation == "balance" and name in balances):
                nodes.add(index)
        phases = formulas.opening, formulas.monthly
        found = [name for name in formulas.balances if any(phase.state[name] in nodes for phase in phases)]
        if found == balances:
            return nodes, balances
        balances = found


def degrees_of(formulas: Formulas, balances: Mapping[str, Degree]) -> list[Degree]:
    """Return the degree of each node in the number of policies, given that of each balance."""
    units: list[Unit] = []
    for node in formulas.nodes:
        if node.operands:
            degree = node.rules.degree(*(units[operand] for operand in node.operands))
        elif node.balance:
            degree = balances.get(node.name)
        else:
            degree = None if node.constant == 0 else float(node.input == "policy_count")
        units.append(Unit(degree, math.nan if node.constant is None else node.constant))
    return [unit.degree for unit in units]


def settled_degrees(formulas: Formulas) -> list[Degree]:
    """Return the degree of each node in the number of policies, once that of every balance has settled."""
    balances: dict[str, Degree] = {}
    while True:
        degrees, phases = degrees_of(formulas, balances), (formulas.opening, formulas.monthly)
        later = {
            name: common_degree(degrees[each.state[name]] for each in phases) for name in formulas.balances
        }
        if later == balances:
            return degrees
        balances = later


def reads_scenario(node: Node) -> bool:
    return not node.operands and node.source.varies is Varies.BY_SCENARIO


def variation(formulas: Formulas) -> tuple[list[Varies], list[str]]:
    """Return how often each node's value changes, and the balances that differ by scenario."""
    by_scenario, balances = reached(formulas, reads_scenario)
    varies: list[Varies] = []
    for index, node in enumerate(formulas.nodes):
        if index in by_scenario:
            varies.append(Varies.BY_SCENARIO)
        elif node.operands:
            varies.append(max(varies[operand] for operand in node.operands))
        elif node.input and formulas.inputs[node.name].by_policy_year:
            varies.append(Varies.BY_YEAR)
        else:
            varies.append(node.source.varies)
    return varies, balances
