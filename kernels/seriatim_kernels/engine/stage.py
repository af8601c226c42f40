"""The work of one phase in one month: what the scenarios share, and then a loop over their vectors."""

from collections.abc import Iterable, Mapping, Sequence

from seriatim_kernels.engine.arrangement import Arrangement
from seriatim_kernels.engine.bounds import bounds
from seriatim_kernels.engine.conditions import conditions
from seriatim_kernels.engine.expressions import carrying_on, expression
from seriatim_kernels.engine.layout import Varies
from seriatim_kernels.engine.vectors import WIDTH
from seriatim_kernels.formulas.dependence import needed

Use = tuple[int, Sequence[str]]
"""A step, and the lines that do something with it."""


class Stage:
    """Lines that work out some steps and use them, and that carry balances on to the next month."""

    def __init__(self, arrangement: Arrangement, uses: Sequence[Use], balances: Mapping[str, int]) -> None:
        self._arrangement, self._formulas = arrangement, arrangement.formulas
        self._varies, self._uses, self._balances = arrangement.layout.varies, uses, balances
        self._results = [*(step for step, _ in uses), *balances.values()]
        self._steps = needed(self._formulas, self._results)
        self._only_if = conditions(self._steps, self._results, arrangement)

    def assignments(self, varies: Varies) -> dict[int, str]:
        return {step: self._assignment(step) for step in self._steps if self._varies[step] == varies}

    def lines(self) -> list[str]:
        lines = list(self.assignments(Varies.BY_MONTH).values())
        for step in filter(self._is_bounded_root, self._steps):
            [rate] = self._formulas.steps[step].operands
            lines += bounds(rate, self._formulas, self._arrangement.layout).values()
            lines.append(f"fit{step} = fit_for(low{rate}, high{rate})")
        body = self._body()
        is_loop = self._arrangement.by_scenario and body
        lines += [f"for lane in range(0, lanes, {WIDTH}):", *indented(body)] if is_loop else body
        shared = self._balances.keys() - self._arrangement.layout.scenario_balances
        return lines + [carrying_on(name, self._balances[name], self._arrangement) for name in sorted(shared)]

    def _body(self) -> list[str]:
        """Registers are scarce, so each thing is loaded as late as it can be, and stored as soon."""
        steps, body, done = self._formulas.steps, list[str](), set[int]()

        def work_out(wanted: int) -> None:
            for step in needed(self._formulas, [wanted], done.__contains__):
                done.add(step)
                if self._varies[step] == Varies.BY_SCENARIO and step not in self._only_if:
                    body.extend(self._branch(step) or [self._assignment(step)])

        old = {steps[step].name: step for step in self._steps if steps[step].operation == "balance"}
        changing = [name for name in self._arrangement.layout.scenario_balances if name in self._balances]
        for step in self._steps:
            if step in self._results or (steps[step].operands and step not in self._only_if):
                work_out(step)
            body += [line for used, lines in self._uses if used == step for line in lines]
            for name in changing:
                if self._balances[name] == step:
                    work_out(old.get(name, step))  # before it is overwritten
                    body.append(carrying_on(name, step, self._arrangement))
        return body

    def _branch(self, step: int) -> list[str]:
        """An `if` that all lanes share is a real one, so that the months when it is false skip its work."""
        operation, operands, _ = self._formulas.steps[step]
        if operation != "choose" or operands[0] in self._arrangement.vectors:
            return []
        condition, if_true, if_false = operands
        skipped = needed(
            self._formulas,
            [if_true],
            known=lambda other: self._varies[other] < Varies.BY_SCENARIO or other not in self._only_if,
        )
        value = "spread(v{})" if step in self._arrangement.vectors else "v{}"
        return [
            f"if v{condition} != 0.0:",
            *indented([*map(self._assignment, skipped), f"v{step} = {value.format(if_true)}"]),
            "else:",
            f"    v{step} = {value.format(if_false)}",
        ]

    def _is_bounded_root(self, step: int) -> bool:
        return self._formulas.steps[step].operation == "monthly" and self._varies[step] == Varies.BY_SCENARIO

    def _assignment(self, step: int) -> str:
        if self._is_bounded_root(step):
            return f"v{step} = monthly_by(fit{step}, v{self._formulas.steps[step].operands[0]})"
        return f"v{step} = {expression(self._formulas.steps[step], self._arrangement)}"


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
