"""Two rewrites of a graph that make its kernel faster.

`netted` cancels the terms of the net cash flow that offset each other, such as a fee that leaves the
account and reaches the insurer. `without_idle_adjustments` drops the arithmetic of options that no row uses.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached, reads_scenario
from seriatim_kernels.ir.measures import NET_CASHFLOW
from seriatim_kernels.ir.operations import Family
from seriatim_kernels.ir.rows import layout_of

Term = TypeVar("Term", bound=Hashable)

Factors = tuple[int, ...]
"""The nodes that are multiplied together in one term of a sum."""

MOST_TERMS = 64
"""A sum of more terms than this is not expanded, so that no product makes the algebra slow."""


def netted(formulas: Formulas) -> Formulas:
    graph = Graph(formulas.nodes)

    def rewritten(phase: Phase) -> Phase:
        net = _Netting(formulas, graph, phase).net_cashflow()
        return replace(phase, measures=phase.measures | {NET_CASHFLOW: net})

    monthly, maturity = rewritten(formulas.monthly), formulas.maturity and rewritten(formulas.maturity)
    return replace(formulas, nodes=tuple(graph.nodes), monthly=monthly, maturity=maturity)


def without_idle_adjustments(formulas: Formulas, shared: Sequence[float | None]) -> Formulas:
    """Return the formulas without the adjustments that every row leaves at their default.

    Each rewrite is exact, so a row gives the same bits with or without it. `shared` has each input's value
    if all the rows have the same one, and otherwise None.
    """
    idle = {
        key: value
        for key, value in zip(layout_of(formulas).columns, shared, strict=True)
        if formulas.inputs[key].adjustment and value == formulas.inputs[key].default_number
    }
    if not idle:
        return formulas
    graph, moved = Graph(), list[int]()
    # Only what follows from an idle input is folded, because netting multiplies by 0 on purpose.
    known: dict[int, float] = {}
    for index, node in enumerate(formulas.nodes):
        value, kept = idle.get(node.input or ""), None
        if not known.keys().isdisjoint(node.operands):
            value = _folded(node, [known.get(each, formulas.nodes[each].constant) for each in node.operands])
            kept = node.rules.equals(*map(known.get, node.operands)) if node.rules.equals else None
        if kept is not None:
            value = known.get(node.operands[kept], value)
        if value is not None:
            known[index] = value
            moved.append(graph.constant(value))
        elif kept is not None:
            moved.append(moved[node.operands[kept]])
        else:
            moved.append(graph.add(node.operation, *(moved[each] for each in node.operands), name=node.name))

    def renumbered(phase: Phase) -> Phase:
        parts = phase.state, phase.measures
        state, measures = ({name: moved[index] for name, index in part.items()} for part in parts)
        return Phase(state, measures)

    opening, monthly = renumbered(formulas.opening), renumbered(formulas.monthly)
    maturity = formulas.maturity and renumbered(formulas.maturity)
    return replace(formulas, nodes=tuple(graph.nodes), opening=opening, monthly=monthly, maturity=maturity)


def _folded(node: Node, values: Sequence[float | None]) -> float | None:
    """Return the node's value, if the operands that are known decide it without any rounding."""
    if node.rules.is_zero and node.rules.is_zero(*values):
        return 0.0
    if node.rules.result is bool and None not in values:
        return float(node.rules.evaluate(*values))
    return None


class _Netting:
    """This writes a phase's net cash flow as a sum, over counts of policies, of count times amount.

    A sum is held as a dictionary from each term to its coefficient.
    """

    def __init__(self, formulas: Formulas, graph: Graph, phase: Phase) -> None:
        self._graph, self._formulas, self._nodes, self._phase = graph, formulas, formulas.nodes, phase
        self._by_scenario, _ = reached(formulas, reads_scenario)
        self._counted, _ = reached(formulas, lambda node: node.balance == "policies")
        self._computed = needed(formulas, phase.state.values())
        self._zeros = {graph.constant(0)} | {
            index
            for name in formulas.balances
            if formulas.opening.state[name] == graph.constant(0)
            and self._nodes[index := formulas.monthly.state[name]].balance == name
        }
        # Nodes are expanded in order, and not by recursion, since a user's loop may chain thousands.
        self._addends: list[dict[int, float]] = []
        for index in range(len(self._nodes)):
            terms = self._expanded(index, self._addends) if index in self._by_scenario else None
            self._addends.append({index: 1} if terms is None else terms)

    def net_cashflow(self) -> int:
        by_count: dict[int, dict[Factors, float]] = defaultdict(dict)
        for (count, *factors), coefficient in self._products(self._counts()).items():
            by_count[count][tuple(factors)] = coefficient
        amounts = {count: self._amount(self._cancelled(terms)) for count, terms in sorted(by_count.items())}
        net = self._sum((count, amount) for count, amount in amounts.items() if amount not in self._zeros)
        # A variable that has cancelled altogether is added times 0, so that a NaN in it still stops the run.
        totalled = [index for name, index in self._phase.measures.items() if name != NET_CASHFLOW]
        for index in sorted(self._variables(totalled) - self._variables([net]) - self._zeros):
            net = self._graph.add("multiply_add", index, self._graph.constant(0), net)
        return net

    def _variables(self, results: list[int]) -> set[int]:
        """Return the nodes, other than constants, in which these results are polynomials."""
        nodes = self._graph.nodes

        def is_variable(index: int) -> bool:
            return not (nodes[index].operands and nodes[index].rules.is_polynomial)

        inner = needed(replace(self._formulas, nodes=tuple(nodes)), results, known=is_variable)
        used = {*results, *(operand for index in inner for operand in nodes[index].operands)}
        return {index for index in used.difference(inner) if nodes[index].constant is None}

    def _counts(self) -> set[int]:
        """Return the counts to collect terms by: those who leave, and the first survivors that are paid."""
        survivors, leavers = [self._phase.state["policies"]], set()
        while self._slopes(survivors[-1]) == (1, -1):
            before, leaving = self._nodes[survivors[-1]].operands
            survivors.append(before)
            leavers.add(leaving)
        paid = {count for count, *_ in self._products({*survivors, *leavers})}
        return {min(paid.intersection(survivors), default=survivors[-1]), *leavers}

    def _slopes(self, index: int) -> Sequence[float] | None:
        """Return the node's derivative by each operand, if it is linear in them."""
        node = self._nodes[index]
        if node.operands and node.rules.linear:
            return node.rules.linear(*(self._nodes[operand].constant for operand in node.operands))
        return None

    def _expanded(self, index: int, earlier: Sequence[dict[Term, float]]) -> dict[Term, float] | None:
        """Return the node as a sum of its operands' terms, if it is linear and they are not too many."""
        if (slopes := self._slopes(index)) is None:
            return None
        pairs = zip(slopes, self._nodes[index].operands, strict=True)
        terms = _combined((slope, earlier[operand]) for slope, operand in pairs if slope)
        return terms if len(terms) <= MOST_TERMS else None

    def _products(self, counts: set[int]) -> dict[Factors, float]:
        """Return the net cash flow as a sum of products, whose first factor is one of the counts, or 1."""
        found: list[dict[Factors, float]] = []
        for index in range(self._phase.measures[NET_CASHFLOW] + 1):
            found.append(self._products_of(index, counts, found))
        return found[-1]

    def _products_of(
        self, index: int, counts: set[int], earlier: Sequence[dict[Factors, float]]
    ) -> dict[Factors, float]:
        node = self._nodes[index]
        if index in self._zeros:
            return {}
        if index in counts:
            return {(index,): 1}
        if index in self._counted and (terms := self._expanded(index, earlier)) is not None:
            return terms
        if node.family is Family.PRODUCT and sum(operand in self._counted for operand in node.operands) == 1:
            factor, count = sorted(node.operands, key=self._counted.__contains__)
            terms = {} if factor in self._zeros else earlier[count]
            return {(*factors, factor): coefficient for factors, coefficient in terms.items()}
        return {(self._graph.constant(1), index): 1}

    def _cancelled(self, terms: dict[Factors, float]) -> dict[Factors, float]:
        """Expand sums so that their terms cancel, and then reuse any sum that the events compute anyway."""
        left = _combined((times, self._addends[each[0]]) for each, times in terms.items() if len(each) == 1)
        reused: dict[Factors, float] = {}
        for index in reversed(self._computed):
            if len(addends := self._addends[index]) > 1:
                ratios = {left.get(addend, 0) / share for addend, share in addends.items()}
                if ratios in ({1}, {-1}):
                    reused[index,] = ratios.pop()
                    left = {addend: times for addend, times in left.items() if addend not in addends}
        products = {factors: times for factors, times in terms.items() if len(factors) != 1}
        return products | reused | {(index,): times for index, times in left.items()}

    def _amount(self, terms: dict[Factors, float]) -> int:
        """Add a sum to the graph. What the scenarios share is summed first, as that is done only once."""
        shared: dict[Factors, list[tuple[int, int]]] = defaultdict(list)
        for factors, coefficient in sorted(terms.items()):
            varying = tuple(factor for factor in factors if factor in self._by_scenario)
            rest = self._product(factor for factor in factors if factor not in varying)
            shared[varying].append((rest, self._graph.constant(coefficient)))
        return self._sum((self._product(varying), self._sum(shared[varying])) for varying in sorted(shared))

    def _product(self, factors: Iterable[int]) -> int:
        nodes = list(factors) or [self._graph.constant(1)]
        return functools.reduce(functools.partial(self._graph.add, "multiply"), nodes)

    def _sum(self, products: Iterable[tuple[int, int]]) -> int:
        graph = self._graph
        total, one = graph.constant(0), graph.constant(1)
        for factor, other in products:
            if one in (factor, other):
                total = graph.add("add", total, other if factor == one else factor)
            elif total == graph.constant(0):
                total = graph.add("multiply", factor, other)
            else:
                total = graph.add("multiply_add", factor, other, total)
        return total


def _combined(parts: Iterable[tuple[float, dict[Term, float]]]) -> dict[Term, float]:
    total: dict[Term, float] = defaultdict(float)
    for multiple, terms in parts:
        for term, coefficient in terms.items():
            total[term] += multiple * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}
