"""Which of a product's steps depend on which."""

from collections.abc import Callable

from seriatim_kernels.formulas.graph import Formulas, Step


def reads_scenario(step: Step) -> bool:
    return step.operation in ("total_return", "series")


def reached(formulas: Formulas, is_source: Callable[[Step], bool]) -> tuple[set[int], list[str]]:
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
