"""Finding work that is needed only in some months, such as on anniversaries, so that the others skip it."""

from collections.abc import Sequence

from seriatim_kernels.engine.arrangement import Arrangement


def conditions(steps: Sequence[int], results: Sequence[int], arrangement: Arrangement) -> dict[int, int]:
    """For each step that matters only under one `if` that all lanes share, that `if`'s condition."""
    only_if: dict[int, int | None] = dict.fromkeys(results)
    for step in reversed(steps):
        operation, operands, _ = arrangement.formulas.steps[step]
        is_shared_if = operation == "choose" and operands[0] not in arrangement.vectors
        for position, operand in enumerate(operands):
            condition = only_if[step]
            if condition is None and is_shared_if and position == 1:
                condition = operands[0]
            only_if[operand] = condition if only_if.get(operand, condition) == condition else None
    return {
        step: condition
        for step, condition in only_if.items()
        # A balance may have been overwritten by the time that the `if` is reached.
        if condition is not None and arrangement.formulas.steps[step].operation != "balance"
    }
