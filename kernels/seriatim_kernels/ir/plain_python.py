"""A check that runs a product's events as ordinary Python, to see that its formulas give the same.

Each month of the formulas starts from the balances that Python reached. So any difference comes from one
event in one month, and rounding errors cannot build up into one.
"""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from seriatim_kernels.ir.branches import Failure
from seriatim_kernels.ir.graph import Node
from seriatim_kernels.ir.interpreter import EventError, RowData, evaluate
from seriatim_kernels.ir.proxies import month_proxy, policy_proxy
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.ir.rows import Floats, Rows
from seriatim_kernels.ir.units import pointing_at

TOLERANCE = 1e-9


class _Month(NamedTuple):
    position: int
    states: list[dict[str, Any]]
    """These are the state at the start of the month, and after each event."""


def compare_with_python(recording: Recording, rows: Rows, row: int, scenario: int, months: int) -> None:
    """Raise EventError if, in the row's first `months` months, an event raises or its formulas differ."""
    _Comparison(recording, rows, row, scenario).run(months)


class _Comparison:
    def __init__(self, recording: Recording, rows: Rows, row: int, scenario: int) -> None:
        self._recording, self._formulas, self._row = recording, recording.formulas, row
        self._data = RowData(self._formulas, rows, row, np.array([scenario]))
        self._values = {
            (node.operation, node.name): by_month[:, 0].astype(self._type_of(node)).tolist()
            for node, by_month in self._data.sources.items()
        }
        self._position = 0

    def run(self, months: int) -> None:
        recording, data, formulas = self._recording, self._data, self._formulas
        done: dict[str, list[_Month]] = {phase: [] for phase in recording.events}
        state = dict.fromkeys([*recording.balances, "cash_value"], 0.0)
        for self._position, month in enumerate(data.months[:months].tolist()):
            if self._position == 0 or self._read("clock", "policy_month") % 12 == 0:
                policy = policy_proxy(formulas.inputs, formulas.features, recording.left_out, self._read)
            if self._position == 0:
                start = state | {"policies": policy.policy_count}
                state = self._run_phase("opening", policy, start, done)
            start = {name: state[name] for name in recording.balances} | dict.fromkeys(recording.totals, 0.0)
            state = self._run_phase("monthly" if month < data.end_month else "maturity", policy, start, done)
        for phase, found in done.items():
            if found and recording.events[phase]:
                self._compare(phase, found)

    def _type_of(self, node: Node) -> type:
        is_flag = node.input and self._formulas.inputs[node.name].kind == "flag"
        return bool if is_flag else node.source.result

    def _read(self, operation: str, name: str) -> Any:
        return self._values[operation, name][self._position]

    def _run_phase(
        self, phase: str, policy: object, start: dict[str, Any], done: dict[str, list[_Month]]
    ) -> dict[str, Any]:
        month = month_proxy(self._formulas.has_cover, earns=phase == "monthly", read=self._read)
        state, states = SimpleNamespace(**start), [start]
        for each in self._recording.events[phase]:
            try:
                each.event(policy, month, state)
            except (Exception, SystemExit) as error:
                raise self._error(pointing_at(each.event, self._formulas.name, *Failure.of(error))) from None
            states.append(vars(state).copy())
        done[phase].append(_Month(self._position, states))
        return states[-1]

    def _compare(self, phase: str, months: Sequence[_Month]) -> None:
        """Raise EventError for the first event whose formulas differ from Python in any of these months."""
        events, positions = self._recording.events[phase], [month.position for month in months]

        def in_python(after: int, name: str) -> Floats:
            return np.array([_number(month.states[after].get(name)) for month in months])

        def differences(after: int, nodes: Mapping[str, int]) -> dict[str, Any]:
            found = {name: _differs(in_python(after, name), values[index]) for name, index in nodes.items()}
            return {name: where for name, where in found.items() if where.any()}

        # All the months are evaluated at once, since each has its own opening balances.
        sources = {node: by_month[positions, 0] for node, by_month in self._data.sources.items()}
        values = evaluate(
            self._formulas, sources, {name: in_python(0, name) for name in self._recording.balances}
        )
        if not differences(-1, events[-1].after):
            return
        for after, each in enumerate(events, 1):
            for name, where in differences(after, each.after).items():
                first = int(where.argmax())
                self._position = positions[first]
                recorded = np.broadcast_to(values[each.after[name]], len(months))[first]
                problem = (
                    f"as ordinary Python it sets state.{name} to {in_python(after, name)[first]:.10g}, but "
                    f"its recorded formula gives {recorded:.10g}; compute with arithmetic and comparisons "
                    "alone, without a value's type or identity, and keep what carries on in a balance()"
                )
                raise self._error(
                    pointing_at(each.event, self._formulas.name, problem, each.places.get(name))
                )

    def _error(self, message: str) -> EventError:
        return EventError(message, self._row, int(self._data.months[self._position]))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _differs(python: Floats, recorded: Floats) -> Any:
    """Return where they differ. A value that nearly cancels is measured against the largest in any month."""
    scale = np.abs(python).max(initial=1, where=np.isfinite(python))
    return ~np.isclose(python, recorded, TOLERANCE, TOLERANCE * scale, equal_nan=True)
