"""A check that runs a product's events as ordinary Python, to see that its formulas give the same.

Each month of the formulas starts from the balances that Python reached. So any difference comes from one
event in one month, and rounding errors cannot build up into one.
"""

import math
from typing import Any

import numpy as np

from seriatim_kernels.ir.branches import Failure
from seriatim_kernels.ir.graph import Formulas, Node
from seriatim_kernels.ir.interpreter import EventError, evaluate, read_row
from seriatim_kernels.ir.proxies import StateProxy, month_proxy, policy_proxy, values_in
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.ir.replacements import Rebinder
from seriatim_kernels.ir.rewrite import uses_invert
from seriatim_kernels.ir.rows import Floats, Rows
from seriatim_kernels.ir.units import event_message

TOLERANCE = 1e-9

States = dict[int, list[dict[str, Any]]]
"""The state is kept for each month that has run, at its start and after each event."""


def compare_with_python(recording: Recording, rows: Rows, row: int, scenario: int, months: int) -> None:
    """Raise EventError if, in the row's first `months` months, an event raises or its formulas differ."""
    formulas, declared = recording.formulas, recording.product.policy
    # Python's own `~True` is -2, so only events that use `~` are run as anything but themselves.
    rebind = Rebinder(plain=True) if any(uses_invert(f.__code__) for f in recording.rebind.called) else None
    projected, end_month, data = read_row(formulas, rows, row, np.array([scenario]))
    numbers = {node: data[node][:, 0].astype(_type_of(node, formulas)).tolist() for node in data}
    history: dict[str, States] = {phase: {} for phase in recording.events}

    def read(operation: str, name: str) -> Any:
        return numbers[Node(operation, name=name)][month - projected.start]

    def run(phase: str, start: dict[str, Any]) -> dict[str, Any]:
        states = history[phase].setdefault(month, [start])
        calendar = month_proxy(declared, recording.inputs, earns=phase == "monthly", read=read)
        for each in recording.events[phase]:
            state = StateProxy(recording.layout, states[-1])
            try:
                (rebind(each.event) if rebind else each.event)(policy, calendar, state)
            except (Exception, SystemExit) as error:
                message = event_message(each.event, formulas.name, *Failure.of(error))
                raise EventError(message, row, month) from None
            states.append(values_in(state))
        return states[-1]

    state = dict.fromkeys([*recording.balances, "cash_value"], 0.0)
    for month in projected[:months]:
        is_january = (rows.cover["calendar"] + month) % 12 == 0
        if month == projected.start or read("clock", "policy_month") % 12 == 0 or is_january.any():
            policy = policy_proxy(declared, recording.inputs, formulas.features, read)
        if month == projected.start:
            state = run("opening", state | {"policies": policy.policy_count})
        start = {name: state[name] for name in recording.balances} | dict.fromkeys(recording.totals, 0.0)
        state = run("monthly" if month < end_month else "maturity", start)
    for phase, states in history.items():
        if states and recording.events[phase]:
            sources = {node: data[node][np.subtract([*states], projected.start), 0] for node in data}
            _compare(recording, phase, states, sources, row)


def _compare(recording: Recording, phase: str, states: States, sources: dict[Node, Floats], row: int) -> None:
    def in_python(after: int, name: str) -> Floats:
        return np.array([_number(month[after].get(name)) for month in states.values()])

    # All the months are evaluated at once, since each has its own opening balances.
    formulas, events = recording.formulas, recording.events[phase]
    values = evaluate(formulas, sources, {name: in_python(0, name) for name in recording.balances})
    if not any(_differs(in_python(-1, name), values[at]).any() for name, at in events[-1].after.items()):
        return
    for after, each in enumerate(events, 1):
        for name, index in each.after.items():
            python, recorded = np.broadcast_arrays(in_python(after, name), values[index])
            for at in np.flatnonzero(_differs(python, recorded)):
                problem = (
                    f"as ordinary Python it sets state.{name} to {python[at]:.10g}, but its recorded "
                    f"formula gives {recorded[at]:.10g}; compute with arithmetic and comparisons "
                    "alone, without a value's type or identity, and keep what carries on in a balance()"
                )
                message = event_message(each.event, formulas.name, problem, each.places.get(name))
                raise EventError(message, row, list(states)[at])


def _type_of(node: Node, formulas: Formulas) -> type:
    return bool if node.input and formulas.inputs[node.name].kind == "flag" else node.source.result


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _differs(python: Floats, recorded: Floats) -> Any:
    """Return where they differ. A value that nearly cancels is measured against the largest in any month."""
    scale = np.abs(python).max(initial=1, where=np.isfinite(python))
    return ~np.isclose(python, recorded, TOLERANCE, TOLERANCE * scale, equal_nan=True)
