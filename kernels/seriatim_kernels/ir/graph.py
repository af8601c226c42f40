"""A product's formulas: a list of nodes, each an operation on earlier nodes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seriatim_kernels.dsl.inputs import Input, InputRole
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.dsl.state import CashFlow, CashFlowRole, State, cash_flows_of


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    name: str = ""
    """For a step without operands: the constant, input, series, balance or clock that it reads."""


@dataclass(frozen=True)
class Check:
    """An exception that an event raises wherever a step is not 0."""

    step: int
    message: str = field(compare=False)


@dataclass(frozen=True)
class Phase:
    """What one phase's events leave behind, as step numbers."""

    state: dict[str, int]
    measures: dict[str, int]
    """What the engine can total over policies."""
    checks: tuple[Check, ...] = ()
    """Where one fails, the phase's net cash flow or cash value is NaN, which stops a kernel."""


@dataclass(frozen=True)
class Formulas:
    """All that is needed to run a product, and no code."""

    name: str
    standard: Standard
    features: dict[str, str]
    """What the plan settled before recording: each table that it writes, and each yield that it names."""
    left_out: tuple[str, ...]
    """The product's other tables."""
    inputs: dict[str, Input]
    balances: tuple[str, ...]
    steps: tuple[Node, ...]
    opening: Phase
    monthly: Phase
    maturity: Phase | None
    cash_flows: dict[str, CashFlow] = field(default_factory=lambda: cash_flows_of(State))
    """These measures make up the net cash flow."""
    outputs: tuple[str, ...] = ()
    """These measures are reported beside the cash flows, but do not count in the net cash flow."""

    def with_role(self, *roles: InputRole | CashFlowRole) -> list[str]:
        """Return the names of the inputs and cash flows that the product marks with any of these roles."""
        inputs = [key for key, rule in self.inputs.items() if rule.role in roles]
        return inputs + [name for name, flow in self.cash_flows.items() if flow.role in roles]

    @property
    def has_cover(self) -> bool:
        return "term_years" in self.inputs

    @property
    def has_separate_account(self) -> bool:
        return self.steps[self.monthly.measures["separate_account"]].operation != "constant"

    def named(self, phase: Phase) -> dict[str, int]:
        """A phase's measures and other quantities. A balance is as the month leaves it."""
        state = {
            f"{name}_at_end" if name in self.balances else name: step for name, step in phase.state.items()
        }
        return phase.measures | {name: step for name, step in state.items() if name not in phase.measures}

    @property
    def series(self) -> list[str]:
        """The scenario columns that events read by name."""
        return [step.name for step in self.steps if step.operation == "series"]


class Graph:
    """Steps as they are recorded. The same arithmetic done twice is one step."""

    def __init__(self, steps: Sequence[Node] = ()) -> None:
        self.steps = list(steps)
        self._numbers = {step: number for number, step in enumerate(steps)}
        self._difference = functools.cache(self._find_difference)

    def add(self, operation: str, *operands: int, name: str = "") -> int:
        if operation == "add" and operands[0] == self.constant(0):  # as when `+=` first adds to a cash flow
            return operands[1]
        if operation == "add" and (halved := self._halved(operands[1])) is not None:
            # Halving is exact, so this gives the same bits in one operation. Mid-month rules are full of it.
            return self.add("multiply_add", halved, self.constant(0.5), operands[0])
        step = Node(operation, operands, name)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def _halved(self, step: int) -> int | None:
        operation, operands, _ = self.steps[step]
        return operands[0] if operation == "divide" and operands[1] == self.constant(2) else None

    def constant(self, value: float) -> int:
        return self.add("constant", name=repr(float(value)))

    def value_of(self, step: int) -> float | None:
        """Return the step's value if it is a constant."""
        operation, _, name = self.steps[step]
        return float(name) if operation == "constant" else None

    def choose(self, condition: int, if_true: int, if_false: int) -> int:
        """Join the two ways through an `if`, as close to where they differ as possible.

        What follows an `if` is recorded once for each way, and would otherwise be computed twice.
        """
        if if_true == if_false:
            return if_true
        one, other = self.steps[if_true], self.steps[if_false]
        if self._difference(if_true, if_false) != (if_true, if_false):
            pairs = zip(one.operands, other.operands, strict=True)
            return self.add(one.operation, *(self.choose(condition, a, b) for a, b in pairs))
        if one.operation == "choose" and one.operands[2] == if_false:  # an `if` within an `if`, or an `and`
            both = self.add("choose", condition, one.operands[0], self.constant(0))
            return self.add("choose", both, one.operands[1], if_false)
        return self.add("choose", condition, if_true, if_false)

    def _find_difference(self, one: int, other: int) -> tuple[int, int]:
        """The earliest two steps to which all that differs between these two comes down."""
        a, b = self.steps[one], self.steps[other]
        if a.operands and a.operation == b.operation:
            found = {
                self._difference(*pair)
                for pair in zip(a.operands, b.operands, strict=True)
                if pair[0] != pair[1]
            }
            if len(found) == 1:
                return found.pop()
        return one, other


def reads_scenario(step: Node) -> bool:
    return step.operation in ("total_return", "series")


def reached(formulas: Formulas, is_source: Callable[[Node], bool]) -> tuple[set[int], list[str]]:
    """The steps and the balances that depend on some sources, in this month or through an earlier one."""
    steps = {number for number, step in enumerate(formulas.steps) if not step.operands and is_source(step)}
    balances: list[str] = []
    while True:
        for number, (operation, operands, name) in enumerate(formulas.steps):
            if not steps.isdisjoint(operands) or (operation == "balance" and name in balances):
                steps.add(number)
        phases = formulas.opening, formulas.monthly
        found = [name for name in formulas.balances if any(phase.state[name] in steps for phase in phases)]
        if found == balances:
            return steps, balances
        balances = found


def needed(formulas: Formulas, steps: list[int], known: Callable[[int], bool] = lambda _: False) -> list[int]:
    """The steps, and all that they depend on but what is `known`, in working order."""
    found, pending = set(), list(steps)
    while pending:
        step = pending.pop()
        if step not in found and not known(step):
            found.add(step)
            pending += formulas.steps[step].operands
    return sorted(found)
