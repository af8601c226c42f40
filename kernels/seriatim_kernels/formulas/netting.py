"""Net cash flow, rewritten as an actuary would by hand: so much for each policy, each death and each lapse.

It is worked out for every cell, and as it is defined, most of it cancels: the account that pays a surrender
also leaves the separate account. Only this sum is rearranged. What the events work out stays as written.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from seriatim_kernels.formulas.dependence import needed, reached, reads_scenario
from seriatim_kernels.formulas.graph import Formulas, Graph, Phase, Step

Term = TypeVar("Term", bound=Hashable)
Factors = tuple[int, ...]
"""Steps that are multiplied together."""

_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,)}
_ARITHMETIC = (*_SIGNS, "multiply", "multiply_add")
MOST_TERMS = 64
"""A step with more is kept whole, so that no product makes the algebra slow."""


def netted(formulas: Formulas) -> Formulas:
    graph = Graph(formulas.steps)

    def rewritten(phase: Phase) -> Phase:
        step = _Netting(formulas, graph, phase).net_cashflow()
        return replace(phase, measures=phase.measures | {"net_cashflow": step})

    monthly, maturity = rewritten(formulas.monthly), formulas.maturity and rewritten(formulas.maturity)
    return replace(formulas, steps=tuple(graph.steps), monthly=monthly, maturity=maturity)


def _combined(parts: Iterable[tuple[float, dict[Term, float]]]) -> dict[Term, float]:
    total: dict[Term, float] = defaultdict(float)
    for multiple, terms in parts:
        for term, coefficient in terms.items():
            total[term] += multiple * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


class _Netting:
    def __init__(self, formulas: Formulas, graph: Graph, phase: Phase) -> None:
        self._graph, self._formulas, self._steps, self._phase = graph, formulas, formulas.steps, phase
        self._by_scenario, _ = reached(formulas, reads_scenario)
        self._counted, _ = reached(formulas, lambda step: step == Step("balance", name="policies"))
        self._worked_out = needed(formulas, list(phase.state.values()))
        self._zeros = {graph.constant(0)} | {
            step
            for name in formulas.balances
            if formulas.opening.state[name] == graph.constant(0)
            and self._steps[step := formulas.monthly.state[name]] == Step("balance", name=name)
        }
        # Steps are taken in order, and not by recursion, as a user's loop may make a chain of thousands.
        self._addends: list[dict[int, float]] = []
        for step in range(len(self._steps)):
            terms = self._linear(step, self._addends) if step in self._by_scenario else None
            self._addends.append({step: 1} if terms is None else terms)

    def net_cashflow(self) -> int:
        by_count: dict[int, dict[Factors, float]] = defaultdict(dict)
        for (count, *factors), multiple in self._products(self._counts()).items():
            by_count[count][tuple(factors)] = multiple
        amounts = {count: self._amount(self._cancelled(terms)) for count, terms in sorted(by_count.items())}
        net = self._sum((count, amount) for count, amount in amounts.items() if amount not in self._zeros)
        # What has cancelled altogether is added times 0, so that a NaN in it still stops the run.
        totalled = [step for name, step in self._phase.measures.items() if name != "net_cashflow"]
        for step in sorted(self._ingredients(totalled) - self._ingredients([net]) - self._zeros):
            net = self._graph.add("multiply_add", step, self._graph.constant(0), net)
        return net

    def _ingredients(self, results: list[int]) -> set[int]:
        """What is added and multiplied together to make them, but for constants."""
        steps = self._graph.steps
        formulas = replace(self._formulas, steps=tuple(steps))
        made = needed(formulas, results, known=lambda step: steps[step].operation not in _ARITHMETIC)
        used = {*results, *(operand for step in made for operand in steps[step].operands)}
        return {step for step in used.difference(made) if steps[step].operation != "constant"}

    def _counts(self) -> set[int]:
        """Later survivors are put in terms of the first to whom anything is paid, and of those who leave."""
        survivors, leavers = [self._phase.state["policies"]], set()
        while self._steps[survivors[-1]].operation == "subtract":
            before, leaving = self._steps[survivors[-1]].operands
            survivors.append(before)
            leavers.add(leaving)
        paid = {count for count, *_ in self._products({*survivors, *leavers})}
        return {min(paid.intersection(survivors), default=survivors[-1]), *leavers}

    def _linear(self, step: int, parts: Sequence[dict[Term, float]]) -> dict[Term, float] | None:
        """The step's terms, if it is a sum and they are not too many."""
        operation, operands, _ = self._steps[step]
        if operation in _SIGNS:
            terms = _combined(zip(_SIGNS[operation], (parts[operand] for operand in operands), strict=True))
        elif operation == "multiply_add" and operands[1] == self._graph.constant(0.5):
            terms = _combined([(0.5, parts[operands[0]]), (1, parts[operands[2]])])
        else:
            return None
        return terms if len(terms) <= MOST_TERMS else None

    def _products(self, counts: set[int]) -> dict[Factors, float]:
        """Net cash flow as a sum of products, each of a count of policies (or of 1) and its factors."""
        found: list[dict[Factors, float]] = []
        for step in range(self._phase.measures["net_cashflow"] + 1):
            found.append(self._products_of(step, counts, found))
        return found[-1]

    def _products_of(
        self, step: int, counts: set[int], earlier: Sequence[dict[Factors, float]]
    ) -> dict[Factors, float]:
        operation, operands, _ = self._steps[step]
        if step in self._zeros:
            return {}
        if step in counts:
            return {(step,): 1}
        if step in self._counted and (terms := self._linear(step, earlier)) is not None:
            return terms
        if operation == "multiply" and sum(operand in self._counted for operand in operands) == 1:
            factor, count = sorted(operands, key=self._counted.__contains__)
            terms = {} if factor in self._zeros else earlier[count]
            return {(*factors, factor): multiple for factors, multiple in terms.items()}
        return {(self._graph.constant(1), step): 1}

    def _cancelled(self, terms: dict[Factors, float]) -> dict[Factors, float]:
        """Sums are opened so that their terms cancel, and closed again where the events have made them."""
        left = _combined(
            (multiple, self._addends[factors[0]]) for factors, multiple in terms.items() if len(factors) == 1
        )
        closed: dict[Factors, float] = {}
        for step in reversed(self._worked_out):
            if len(addends := self._addends[step]) > 1:
                multiples = {left.get(addend, 0) / share for addend, share in addends.items()}
                if multiples in ({1}, {-1}):
                    closed[step,] = multiples.pop()
                    left = {addend: multiple for addend, multiple in left.items() if addend not in addends}
        products = {factors: multiple for factors, multiple in terms.items() if len(factors) != 1}
        return products | closed | {(step,): multiple for step, multiple in left.items()}

    def _amount(self, terms: dict[Factors, float]) -> int:
        """What the scenarios share is added up first, as that is done once for them all."""
        shared: dict[Factors, list[tuple[int, int]]] = defaultdict(list)
        for factors, multiple in sorted(terms.items()):
            varying = tuple(factor for factor in factors if factor in self._by_scenario)
            rest = self._product(factor for factor in factors if factor not in varying)
            shared[varying].append((rest, self._graph.constant(multiple)))
        return self._sum((self._product(varying), self._sum(shared[varying])) for varying in sorted(shared))

    def _product(self, factors: Iterable[int]) -> int:
        steps = list(factors) or [self._graph.constant(1)]
        return functools.reduce(functools.partial(self._graph.add, "multiply"), steps)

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
