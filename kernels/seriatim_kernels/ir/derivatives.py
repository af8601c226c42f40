"""Differentiation, as a pass that adds tangents to a graph. Any back end then runs it as ordinary formulas.

A tangent is the first-order change in a value when some inputs move in one direction. It is blind to a
jump, such as a benefit that is lost below a barrier. So each direction also has a measure, JUMPS, which
counts the months in which a move of that size, either way, would carry a policy across one.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase
from seriatim_kernels.ir.measures import CASH_VALUE, POLICY_ASSETS, SEPARATE_ACCOUNT
from seriatim_kernels.ir.operations import OPERATIONS, Family

Total = TypeVar("Total")

JUMPS = "jumps"

ROUNDING = 1e-9
"""A move that is less than this share of a value is taken to be rounding, and crosses nothing."""

MEETING = 0.1
"""Two branches meet if, where their condition turns, less than this share of their difference is left."""


def tangent_name(direction: int, name: str) -> str:
    """Return the name of the tangent of an input, a series, a balance or a measure."""
    return f"d{direction}/{name}"


def tangents_among(totals: Mapping[str, Total], direction: int) -> dict[str, Total]:
    """Return one direction's tangents, under the names of the totals that they belong to."""
    prefix = tangent_name(direction, "")
    return {name.removeprefix(prefix): each for name, each in totals.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Term:
    """A node with the operators of a number, in which the rules are written. Constants and zeros fold."""

    graph: Graph
    index: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def operands(self) -> list["Term"]:
        return [Term(self.graph, index) for index in self.node.operands]

    @property
    def is_zero(self) -> bool:
        return self.node.constant == 0

    def of(self, value: "Term | float") -> "Term":
        return value if isinstance(value, Term) else Term(self.graph, self.graph.constant(value))

    def apply(self, operation: str, *others: "Term | float") -> "Term":
        rules, operands = OPERATIONS[operation], [self, *map(self.of, others)]
        known = [operand.node.constant for operand in operands]
        if all(value == 0 for value in known) and operation in ("negate", "absolute", "larger", "smaller"):
            return self
        if rules.is_zero and rules.is_zero(*known):
            return self.of(0)
        if rules.equals and (kept := rules.equals(*known)) is not None:
            return operands[kept]
        return Term(self.graph, self.graph.add(operation, *(operand.index for operand in operands)))

    def choose(self, if_true: "Term | float", if_false: "Term | float") -> "Term":
        is_same = self.of(if_true) == self.of(if_false)
        return self.of(if_true) if is_same else self.apply("choose", if_true, if_false)

    def __add__(self, other: "Term | float") -> "Term":
        for product, rest in ((self.of(other), self), (self, self.of(other))):
            if product.node.family is Family.PRODUCT and not rest.is_zero:
                a, b = product.operands
                return a.apply("multiply_add", b, rest)
        return self.apply("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self + -self.of(other)

    def __rsub__(self, other: float) -> "Term":
        return self.of(other) - self

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("multiply", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.of(other) / self

    def __neg__(self) -> "Term":
        """Put the sign on a product's first factor, so that the product can still fuse with an addition."""
        if self.node.family is Family.PRODUCT:
            return self.operands[0].apply("negate") * self.operands[1]
        return self.apply("negate")

    def __abs__(self) -> "Term":
        return self.apply("absolute")

    def __lt__(self, other: "Term | float") -> "Term":
        return self.apply("less", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.of(other) < self

    __radd__, __rmul__ = __add__, __mul__


def differentiated(
    formulas: Formulas, directions: Sequence[Collection[Node]], measures: Collection[str]
) -> Formulas:
    """Return the formulas with the tangents of these monthly measures, the accounts and the cash value.

    Each direction lists the sources that move in it. Their tangents are further sources of the same kind.
    A direction that can meet no jump has no measure JUMPS.
    """
    graph, inputs = Graph(formulas.nodes), dict(formulas.inputs)
    opening = replace(formulas.opening, measures={CASH_VALUE: formulas.opening.measures[CASH_VALUE]})
    phases = [
        Phase(dict(each.state), dict(each.measures), each.checks) for each in [opening, *formulas.phases[1:]]
    ]
    balances, totalled = list(formulas.balances), {*measures, CASH_VALUE, SEPARATE_ACCOUNT, POLICY_ASSETS}
    for direction, sources in enumerate(directions):
        found = _Tangents.of(formulas, graph, direction, sources)
        for source in (source for source in found.sources if source.source.names_input):
            inputs[tangent_name(direction, source.name)] = replace(inputs[source.name], adjustment=False)
        jumps = []
        for phase in phases:
            results = {name: index for name, index in phase.measures.items() if name in totalled}
            carried = {name: phase.state[name] for name in formulas.balances if phase in phases[:2]}
            phase.measures.update(found.named(results))
            phase.state.update(found.named({name: phase.state[name] for name in found.balances}))
            jumps.append(found.jumps_in([*results.values(), *carried.values()]))
        balances += [tangent_name(direction, name) for name in found.balances]

        name = tangent_name(direction, JUMPS)
        if not jumps[0].is_zero:  # A balance carries the opening's jumps into the first month.
            balances.append(name)
            phases[0].state[name], phases[1].state[name] = jumps[0].index, graph.constant(0)
            jumps = [each + Term(graph, graph.add("balance", name=name)) for each in jumps]
        for phase, count in zip(phases[1:], jumps[1:], strict=True):
            if not all(each.is_zero for each in jumps):
                phase.measures[name] = count.index
    return replace(
        formulas,
        inputs=inputs,
        balances=tuple(balances),
        nodes=tuple(graph.nodes),
        opening=phases[0],
        monthly=phases[1],
        maturity=formulas.maturity and phases[2],
    )


class _Tangents:
    """Every node's tangent in one direction, and a count that is positive where the node is near a jump."""

    def __init__(
        self, formulas: Formulas, graph: Graph, direction: int, sources: Collection[Node], balances: list[str]
    ) -> None:
        self.sources, self.balances = [node for node in formulas.nodes if node in sources], balances
        self._direction, self._zero = direction, Term(graph, graph.constant(0))
        self._values = [Term(graph, index) for index in range(len(formulas.nodes))]
        self._tangents: list[Term] = []
        self._jumps: list[Term] = []
        for index, node in enumerate(formulas.nodes):
            tangent = self._zero
            if node in sources or node.balance in balances:
                tangent = Term(graph, graph.add(node.operation, name=tangent_name(direction, node.name)))
            elif self._moves(node) and node.rules.derivative:
                operands = [each[at] for each in (self._values, self._tangents) for at in node.operands]
                tangent = node.rules.derivative(self._values[index], *operands)
            self._tangents.append(tangent)
            self._jumps.append(self._jumps_of(index, node))

    @classmethod
    def of(cls, formulas: Formulas, graph: Graph, direction: int, sources: Collection[Node]) -> Self:
        """Return the tangents, once it is known which balances the sources reach over the months."""
        phases, trial, balances = (formulas.opening, formulas.monthly), Graph(formulas.nodes), list[str]()
        while True:
            tangents = cls(formulas, trial, direction, sources, balances)._tangents
            moving = [
                name
                for name in formulas.balances
                if not all(tangents[each.state[name]].is_zero for each in phases)
            ]
            if moving == balances:
                return cls(formulas, graph, direction, sources, balances)
            balances = moving

    def named(self, nodes: dict[str, int]) -> dict[str, int]:
        return {tangent_name(self._direction, name): self._tangents[at].index for name, at in nodes.items()}

    def jumps_in(self, nodes: Iterable[int]) -> Term:
        return sum(dict.fromkeys(self._jumps[index] for index in nodes), self._zero)

    def _moves(self, node: Node) -> bool:
        return not all(self._tangents[operand].is_zero for operand in node.operands)

    def _jumps_of(self, index: int, node: Node) -> Term:
        if node.family is Family.PIECE:
            return self._ties_in(index)
        if node.family is Family.BRANCH:
            return self._jumps_between(index, self._zero.of(1), self._zero)
        if node.family is Family.PRODUCT:  # A factor that vanishes where a branch turns makes its sides meet.
            for branch, factor in (node.operands, node.operands[::-1]):
                is_branch = self._is_comparison(branch) or self._values[branch].node.family is Family.BRANCH
                if is_branch and not self._jumps[branch].is_zero:
                    own = self._jumps_between(branch, self._values[factor], self._tangents[factor])
                    return own + self._values[branch].choose(self._jumps[factor], 0)
        inherited = self.jumps_in(node.operands)
        if self._is_comparison(index):
            return inherited + self._turning(index)[0]
        if self._moves(node) and (node.family is Family.REMAINDER or not node.rules.derivative):
            return sum((self._tangents[operand].choose(1, 0) for operand in node.operands), inherited)
        return inherited

    def _ties_in(self, index: int) -> Term:
        """Return a count that is positive where a value falls from a knot, and so has the wrong piece."""
        if not self._is_comparison(index):
            return sum(map(self._ties_in, self._values[index].node.operands), self._zero)
        is_near, gap, slope = self._turning(index)
        return gap.choose(0, is_near * (slope > 0))

    def _is_comparison(self, index: int) -> bool:
        return self._values[index].node.family in (Family.ORDER, Family.EQUALITY)

    def _sides(self, condition: int) -> Sequence[int]:
        """Return what a condition compares. Any other number is compared with 0."""
        return self._values[condition].node.operands if self._is_comparison(condition) else [condition]

    def _turning(self, condition: int) -> tuple[Term, Term, Term]:
        """Return whether a move could turn a condition, the gap between its sides, and the gap's tangent."""
        first, *second = self._sides(condition)
        gap, slope = (each[first] - sum(each[at] for at in second) for each in (self._values, self._tangents))
        is_near = abs(gap) + ROUNDING * abs(self._values[first]) < abs(slope)
        return self._zero if slope.is_zero else is_near, gap, slope

    def _jumps_between(self, index: int, factor: Term, its_tangent: Term) -> Term:
        """Return the jumps in a factor times a branch, or times a comparison, which chooses 1 or 0."""
        condition, (a, da, in_a), (b, db, in_b) = index, map(factor.of, (1, 0, 0)), [self._zero] * 3
        if not self._is_comparison(index):
            condition, *branches = self._values[index].node.operands
            (a, da, in_a), (b, db, in_b) = (
                (self._values[at], self._tangents[at], self._jumps[at]) for at in branches
            )
        if math.isnan(a.node.constant or 0):  # This is a check, which stops the run and pays nothing.
            return in_b
        apart, closing = (a - b) * factor, (da - db) * factor + (a - b) * its_tangent
        return self._jumps_at(condition, apart, closing) + self._values[condition].choose(in_a, in_b)

    def _jumps_at(self, condition: int, apart: Term, closing: Term) -> Term:
        """Return the jumps where a condition turns, given its branches' difference and that one's tangent."""
        if self._values[condition].node.family is Family.BRANCH and not self._jumps[condition].is_zero:
            # In an `and` or an `or`, each part counts only where it decides the outcome.
            parts = self._values[condition].node.operands
            first, if_true, if_false = (self._values[at] for at in parts)
            in_first, in_true, in_false = (self._jumps_at(at, apart, closing) for at in parts)
            decides = if_true.choose(1, 0).apply("unequal", if_false.choose(1, 0))
            return decides.choose(in_first, 0) + first.choose(in_true, in_false)
        is_near, gap, slope = self._turning(condition)
        # To first order, the condition turns after a move of -gap / slope. In a tie, it is not known how.
        scaled = apart * slope
        meet = (((1 - MEETING) * scaled - gap * closing) * scaled).apply("at_most", 0)
        inherited = self.jumps_in(self._sides(condition)) * apart.apply("unequal", 0)
        return gap.choose(meet.choose(0, is_near), is_near) + inherited
