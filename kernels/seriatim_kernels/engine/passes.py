"""The work of one phase in one month, cut into short passes over the scenarios that LLVM can vectorise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from seriatim_kernels.engine.expressions import expression
from seriatim_kernels.engine.layout import Layout, Varies
from seriatim_kernels.formulas.graph import Formulas

# These call the maths library one lane at a time, so they are kept out of other passes.
_LIBRARY_CALLS = ("power", "exp", "log")


@dataclass
class Pass:
    """A loop over the lanes that works out some steps, then does something with them."""

    steps: list[int]
    then: list[str]
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)


def needed(
    formulas: Formulas, steps: Iterable[int], known: Callable[[int], bool] = lambda _: False
) -> list[int]:
    """The steps, and all that they depend on as far back as what is `known`, in working order."""
    found, pending = set(), list(steps)
    while pending:
        step = pending.pop()
        if step not in found:
            found.add(step)
            if not known(step):
                pending += formulas.steps[step].operands
    return sorted(found)


class Stage:
    """Lines that work out what the final passes use. Only what differs by scenario is done in the lanes."""

    def __init__(self, formulas: Formulas, layout: Layout, finals: Sequence[Pass]) -> None:
        self.formulas, self.layout = formulas, layout
        self.steps = needed(formulas, (step for final in finals for step in final.steps))
        self.kept: dict[int, int] = {}
        """Where in the scratch array a step waits for a later pass."""
        self.passes = [*self._early_passes(), *finals]

    @property
    def scratch_size(self) -> int:
        return (len(self.layout.scenario_balances) + len(self.kept)) * self.layout.lanes

    def assignments(self, varies: Varies) -> dict[int, str]:
        return {step: self._assignment(step) for step in self.steps if self.layout.varies[step] == varies}

    def lines(self) -> list[str]:
        done: set[int] = set()
        contents = []
        for one in self.passes:
            steps = [
                step for step in needed(self.formulas, one.steps, done.__contains__) if self._in_lanes(step)
            ]
            contents.append((one, steps, done.intersection(steps)))
            done.update(step for step in steps if self.formulas.steps[step].operands)
        for _, _, earlier in contents:
            for step in sorted(earlier):
                self._place(step)

        lines = list(self.assignments(Varies.BY_MONTH).values())
        for one, steps, earlier in contents:
            body = []
            for step in steps:
                if step in earlier:
                    body.append(f"v{step} = scratch[{self.kept[step]} + lane]")
                    continue
                body.append(self._assignment(step))
                if step in self.kept:
                    body.append(f"scratch[{self.kept[step]} + lane] = v{step}")
            loop = ["for lane in range(lanes):", *indented([*body, *one.then])]
            lines += [*one.before, *(loop if self.layout.lanes > 1 else one.then), *one.after]
        return lines

    def _early_passes(self) -> Iterable[Pass]:
        for step in filter(self._in_lanes, self.steps):
            operation, operands, _ = self.formulas.steps[step]
            if operation in _LIBRARY_CALLS:
                yield Pass(list(operands), ["pass"])
                yield Pass([step], [])
            elif operation == "monthly":
                rate = operands[0]
                yield Pass([rate], ["pass"])
                yield Pass(
                    [step],
                    [f"unusual |= outside_fit(v{rate})"],
                    before=["unusual = 0"],
                    after=[
                        "if unusual >> 62:",
                        f"    mend_unusual(scratch, {self._place(rate)}, {self._place(step)}, lanes)",
                    ],
                )

    def _assignment(self, step: int) -> str:
        text = expression(self.formulas.steps[step], self.formulas, self.layout)
        return f"v{step} = {text.replace('monthly(', 'monthly_if_usual(') if self._in_lanes(step) else text}"

    def _in_lanes(self, step: int) -> bool:
        return self.layout.varies[step] == Varies.BY_SCENARIO

    def _place(self, step: int) -> int:
        return self.kept.setdefault(step, self.scratch_size)


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
