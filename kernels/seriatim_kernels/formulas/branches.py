"""Following every way through an event's `if`s, and joining the outcomes."""

from collections.abc import Callable

from seriatim_kernels.formulas.graph import Graph

MOST_WAYS = 4096
DEEPEST = 200

Outcome = dict[str, int]


class Branches:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._decided: dict[int, bool] = {}
        self._ways = 0

    def decide(self, condition: int) -> bool:
        """Which way to go this time. A condition met for the first time is taken as true."""
        step = self.graph.steps[condition]
        if step.operation == "constant":
            return bool(float(step.name))
        if self._ways > MOST_WAYS or len(self._decided) > DEEPEST:
            raise RecursionError(
                "there are too many ways through this event; split it into several, "
                "and loop only a fixed number of times"
            )
        return self._decided.setdefault(condition, True)

    def explore(self, event: Callable[[], Outcome]) -> Outcome:
        """What the event leaves, whichever way it goes. What only some ways set is left unset."""
        self._ways = 0
        return self._from({}, event)

    def _from(self, given: dict[int, bool], event: Callable[[], Outcome]) -> Outcome:
        self._ways += 1
        decided = self._decided = dict(given)
        outcome = event()
        while len(decided) > len(given):
            condition, _ = decided.popitem()
            otherwise = self._from(decided | {condition: False}, event)
            outcome = {
                name: self.graph.choose(condition, step, otherwise[name])
                for name, step in outcome.items()
                if name in otherwise
            }
        return outcome
