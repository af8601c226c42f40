"""Takes the arithmetic of an adjustment out of the formulas when every row leaves it at its default.

Each rewrite is exact, so rows give the same bits whether or not their kernel was folded.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from seriatim_kernels.formulas.graph import Formulas, Graph, Phase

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
