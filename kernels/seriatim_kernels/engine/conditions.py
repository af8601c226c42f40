"""Finding work that is needed only in some months, such as on anniversaries, so that the others skip it."""

from collections import Counter
from collections.abc import Sequence

from seriatim_kernels.engine.layout import Layout, Varies
from seriatim_kernels.formulas.graph import Formulas

WORTH_SKIPPING = 4
"""Operations. Fewer cost less than a pass of their own."""


def conditions(
    steps: Sequence[int], results: Sequence[int], formulas: Formulas, layout: Layout
) -> dict[int, int]:
    """For each step that matters only under one `if` that all scenarios share, that `if`'s condition."""
    only_if: dict[int, int | None] = dict.fromkeys(results)
    for step in reversed(steps):
        operation, operands, _ = formulas.steps[step]
        is_shared_if = operation == "choose" and layout.varies[operands[0]] < Varies.BY_SCENARIO
        for position, operand in enumerate(operands):
            condition = only_if[step]
            if condition is None and is_shared_if and position == 1:
                condition = operands[0]
            only_if[operand] = condition if only_if.get(operand, condition) == condition else None
    found = {
        step: condition
        for step, condition in only_if.items()
        if condition is not None
        and layout.varies[step] == Varies.BY_SCENARIO
        and formulas.steps[step].operands
    }
    sizes = Counter(found.values())
    return {step: condition for step, condition in found.items() if sizes[condition] >= WORTH_SKIPPING}
