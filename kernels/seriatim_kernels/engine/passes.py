"""The work of one phase in one month, cut into short passes over the scenarios that LLVM can vectorise."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from seriatim_kernels.engine.bounds import bounds
from seriatim_kernels.engine.conditions import conditions
from seriatim_kernels.engine.expressions import expression
from seriatim_kernels.engine.layout import Layout, Varies
from seriatim_kernels.formulas.graph import Formulas

# These call the maths library one lane at a time, so they are kept out of other passes.
_LIBRARY_CALLS = ("power", "exp", "log")


@dataclass
class Pass:
    """A loop over the lanes that works out some steps, then does something with them."""

    steps: list[int]
    then: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    gives: list[int] = field(default_factory=list)
    """Steps that `after` leaves in the scratch array."""
    only_if: int | None = None
    """A condition that all lanes share, without which the pass is skipped."""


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
        self._only_if = conditions(
            self.steps, [step for final in finals for step in final.steps], formulas, layout
        )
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
            steps = list(filter(self._in_lanes, needed(self.formulas, one.steps, done.__contains__)))
            contents.append((one, steps, done.intersection(steps)))
            for step in (*steps, *one.gives):
                # What a pass that may be skipped shares with others is worked out again by them.
                if self.formulas.steps[step].operands and one.only_if in (None, self._only_if.get(step)):
                    done.add(step)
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
            body += one.then
            loop = ["for lane in range(lanes):", *indented(body)] if self.layout.lanes > 1 and body else body
            whole = [*one.before, *loop, *one.after]
            lines += (
                whole if one.only_if is None else [f"if v{one.only_if} != 0.0:", *indented(whole or ["pass"])]
            )
        return lines

    def _early_passes(self) -> Iterator[Pass]:
        """A processor overlaps the lanes of a short pass, but waits on each step of a long one."""
        for step in filter(self._in_lanes, self.steps):
            (operation, operands, _), only_if = self.formulas.steps[step], self._only_if.get(step)
            if operation == "monthly":
                [rate] = operands
                arrays = f"scratch[{self._place(rate)}:], scratch[{self._place(step)}:]"
                call = f"monthly_in_lanes({arrays}, lanes, low{rate}, high{rate})"
                after = [*bounds(rate, self.formulas, self.layout), call]
                yield Pass([rate], after=after, gives=[step], only_if=only_if)
            elif operation in _LIBRARY_CALLS:
                yield Pass(list(operands), only_if=only_if)
                yield Pass([step], only_if=only_if)
            elif operation == "divide" and only_if is None and self._is_slow_to_come(operands[1]):
                yield Pass([operands[1]])
            elif operation == "choose" and only_if is None and operands[1] in self._only_if:
                yield Pass([operands[1]], only_if=operands[0])

    def _is_slow_to_come(self, step: int) -> bool:
        return (
            sum(self._in_lanes(s) for s in needed(self.formulas, [step]) if self.formulas.steps[s].operands)
            > 2
        )

    def _assignment(self, step: int) -> str:
        return f"v{step} = {expression(self.formulas.steps[step], self.formulas, self.layout)}"

    def _in_lanes(self, step: int) -> bool:
        return self.layout.varies[step] == Varies.BY_SCENARIO

    def _place(self, step: int) -> int:
        return self.kept.setdefault(step, self.scratch_size)


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
