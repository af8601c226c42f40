"""Takes the arithmetic of an adjustment out of the formulas when every row leaves it at its default.

Each rewrite is exact, so rows give the same bits whether or not their kernel was folded.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from numpy.typing import NDArray

from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached, reads_scenario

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
        self._counted, _ = reached(formulas, lambda step: step == Node("balance", name="policies"))
        self._worked_out = needed(formulas, list(phase.state.values()))
        self._zeros = {graph.constant(0)} | {
            step
            for name in formulas.balances
            if formulas.opening.state[name] == graph.constant(0)
            and self._steps[step := formulas.monthly.state[name]] == Node("balance", name=name)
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


_OF_CONSTANTS: dict[str, Callable[[float, float], float]] = {
    "equal": operator.eq,
    "unequal": operator.ne,
    "less": operator.lt,
    "at_most": operator.le,
}


def without_idle_adjustments(formulas: Formulas, columns: Mapping[str, NDArray[Any]]) -> Formulas:
    """Return the formulas for rows with these inputs. An input that all rows share is a single number."""
    idle = {
        key: rule.default_number
        for key, rule in formulas.inputs.items()
        if rule.adjustment and not columns[key].ndim and columns[key] == rule.default_number
    }
    if not idle:
        return formulas
    graph, moved = Graph(), list[int]()
    # Only what follows from an idle input is folded, since netting multiplies by 0 on purpose.
    known: dict[int, float] = {}
    for number, (operation, operands, name) in enumerate(formulas.steps):
        if operation == "input" and name in idle:
            known[number] = idle[name]
        elif (value := _value(formulas, number, known)) is not None:
            known[number] = value
        if number in known:
            moved.append(graph.constant(known[number]))
        elif (kept := _operand_kept(operation, [known.get(step) for step in operands])) is not None:
            moved.append(moved[operands[kept]])
        else:
            moved.append(graph.add(operation, *(moved[step] for step in operands), name=name))

    def folded(phase: Phase) -> Phase:
        parts = (phase.state, phase.measures)
        state, measures = ({name: moved[step] for name, step in part.items()} for part in parts)
        return Phase(state, measures)

    return replace(
        formulas,
        steps=tuple(graph.steps),
        opening=folded(formulas.opening),
        monthly=folded(formulas.monthly),
        maturity=formulas.maturity and folded(formulas.maturity),
    )


def _value(formulas: Formulas, number: int, known: Mapping[int, float]) -> float | None:
    """Return the step's value, if the known steps decide it."""
    operation, operands, _ = formulas.steps[number]
    if known.keys().isdisjoint(operands):
        return None
    steps = {operand: formulas.steps[operand] for operand in operands}
    constants = {operand: float(step.name) for operand, step in steps.items() if step.operation == "constant"}
    values = [known.get(operand, constants.get(operand)) for operand in operands]
    if operation == "multiply" and 0 in map(known.get, operands):
        return 0.0
    if operation == "divide" and values[0] == 0 and values[1]:
        return 0.0
    if operation in _OF_CONSTANTS and values[0] is not None and values[1] is not None:
        return float(_OF_CONSTANTS[operation](values[0], values[1]))
    return None


def _operand_kept(operation: str, values: list[float | None]) -> int | None:
    """Return the position of the operand that the step equals, given the values of those that are known."""
    match operation, *values:
        case ("add" | "subtract", _, 0) | ("multiply", _, 1):
            return 0
        case ("add", 0, _) | ("multiply", 1, _):
            return 1
        case ("multiply_add", 0, _, _) | ("multiply_add", _, 0, _) | ("choose", 0, _, _):
            return 2
        case "choose", float(), _, _:
            return 1
    return None
