"""What an event sees while it is recorded or checked: proxies for the policy, the month and the state."""

import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

import numpy as np

from seriatim_kernels.dsl.arrays import Array
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.policy import InsuredPolicy, Policy, groups_of, repeats_of, taken_over
from seriatim_kernels.ir.branches import Place, Refusal, current_place, is_built_in, note_text
from seriatim_kernels.ir.joins import UNSET, Fixed, Variables, is_always_set, resolved
from seriatim_kernels.ir.operations import CLOCKS

Read = Callable[[str, str], Any]
"""A reader takes a source's operation and name, and returns a tracer or, in a plain Python run, a number."""


def policy_proxy(
    declared: type[Policy], inputs: Mapping[str, Input], features: Mapping[str, str], read: Read
) -> Any:
    """Return an event's `policy`. It has an attribute for each input, and None for a feature left out."""
    members: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {name: {} for name, series in features.items() if not series}
    for key, rule in inputs.items():
        group, _, name = key.rpartition(".")
        owner = groups.setdefault(group, {}) if group else members
        if rule.kind == "yield":
            owner[name] = features.get(key, rule.default)
        elif rule.kind == "numbers":
            owner[name] = _tuples(json.loads(features.get(key, str(rule.default))))
        elif rule.kind in ("table", "age table", "fund"):
            owner[name] = _Handle(key, rule.kind)
        elif key != "issue_date":
            owner[name] = read("input", key)
    members |= dict.fromkeys(groups_of(declared))
    members |= {name: _ReadOnly(name, group) for name, group in groups.items()}
    for name, tables in repeats_of(declared).items():
        members[name] = tuple(filter(None, map(members.get, tables)))
    idle = taken_over(declared)
    return _SharedPolicy(members, idle) if idle else _ReadOnly("policy", members)


def _tuples(numbers: Any) -> Any:
    return tuple(map(_tuples, numbers)) if isinstance(numbers, list) else numbers


def month_proxy(declared: type[Policy], inputs: Mapping[str, Input], earns: bool, read: Read) -> Any:
    """Return an event's `month`. Funds earn nothing at opening or maturity, where `earns` is false."""

    def reading(operation: str, kind: str) -> Callable[[object], Any]:
        def of(handle: object) -> Any:
            if not (type(handle) is _Handle and handle.kind == kind):
                function = kind.replace(" ", "_")
                raise Refusal(f"{handle!r} is not one of the policy's inputs declared with {function}()")
            return read(operation, handle.key)

        return of

    def series(name: object) -> Any:
        if not issubclass(type(name), str):
            raise Refusal(f"{name!r} is not a scenario column's name, or an input declared with treasury()")
        return read("series", str(name))

    members: dict[str, Any] = {clock: read("clock", clock) for clock in ("index", "valuation_time")}
    members["series"] = series
    if issubclass(declared, InsuredPolicy):
        members |= {clock: read("clock", clock) for clock in CLOCKS}
        members["q"] = reading("q", "table")
        members |= {name: reading(name, "age table") for name in ("at_age", "at_previous_age", "compounded")}
        if any(rule.is_second_life for rule in inputs.values()):
            # The clock then marks the end of cover, which the first life may not live to see.
            members["at_last_age"] = read("q", "mortality_table") == 1
    if earns:
        members["total_return"] = reading("total_return", "fund")
    return _ReadOnly("month" if earns else "month, at opening or maturity,", members)


class StateLayout(Fixed):
    """The names that a state declares, and those of the single balances that make up each of its arrays."""

    def __init__(self, declared: Collection[str], arrays: Mapping[str, Sequence[str]]) -> None:
        self.declared, self.arrays = declared, arrays


class StateProxy:
    """An event's `state`. It refuses an undeclared name, since a misspelt one would change nothing."""

    def __init__(
        self,
        layout: StateLayout,
        values: Mapping[str, Any],
        convert: Callable[[Any], Any] = lambda value: value,
        places: dict[str, Place | None] | None = None,
    ) -> None:
        """Start from `values`. If `places` is given, it receives the line that last sets each quantity."""

        def converted(name: str, value: object) -> Any:
            if places is not None:
                places[name] = current_place()
            return convert(value)

        arrays = {name: Array(map(values.get, elements)) for name, elements in layout.arrays.items()}  # type: ignore[arg-type]
        vars(self).update(_layout=layout, _values=Variables(values, **arrays), _converted=converted)

    def __getattr__(self, name: str) -> Any:
        if name not in self._layout.declared:
            raise _unknown("state", name, self._layout.declared)
        try:
            return resolved(self._values.get(name, UNSET))
        except UnboundLocalError:
            raise Refusal(
                f"state.{name} has not been set this month, or not on every branch; "
                "set it in an earlier event, or declare it a balance() if it carries on"
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._layout.declared:
            raise Refusal(str(_unknown("state", name, self._layout.declared)))
        if (elements := self._layout.arrays.get(name)) is None:
            self._values[name] = self._converted(name, value)
        elif value is not self._values[name]:  # It is the same array after `state.name *= 2`.
            if not issubclass(type(value), list | tuple | np.ndarray) or len(value) != len(elements):
                raise Refusal(
                    f"state.{name} holds {len(elements)} values; give it as many, or write "
                    f"state.{name}[:] = x to set them all to one number"
                )
            self._values[name] = Array(value)


def values_in(state: StateProxy, convert: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
    """Return the quantities that are set on every branch, and each element of an array by its own name."""
    values = {name: resolved(value) for name, value in state._values.items() if is_always_set(value)}
    for name, elements in state._layout.arrays.items():
        values.update(zip(elements, map(convert, values.pop(name)), strict=True))
    return values


class _ReadOnly(Fixed):
    def __init__(self, owner: str, members: Mapping[str, Any]) -> None:
        vars(self).update(_owner=owner, _members=members, **members)

    def __getattr__(self, name: str) -> Any:
        raise _unknown(self._owner, name, self._members)

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"{self._owner} cannot be changed; keep what changes in the state")


class _SharedPolicy(_ReadOnly):
    """A policy whose class has taken some built-in names for itself. Built-in events see those as idle."""

    def __init__(self, members: Mapping[str, Any], idle: Mapping[str, Any]) -> None:
        super().__init__("policy", {name: members[name] for name in members if name not in idle})
        vars(self).update(_members=members, _idle=idle)

    def __getattr__(self, name: str) -> Any:
        seen = self._idle if is_built_in(sys._getframe(1)) else self._members
        return seen[name] if name in seen else super().__getattr__(name)


class _Handle(Fixed):
    """A table or a fund. It is not a string, since an event could compare one and silently go wrong."""

    def __init__(self, key: str, kind: str) -> None:
        self.key, self.kind = key, kind

    def __eq__(self, other: object) -> NoReturn:
        raise Refusal(f"a {self.kind.split()[-1]} cannot be compared; declare a flag or a choice instead")

    def __hash__(self) -> NoReturn:
        self.__eq__(None)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(str, name):
            self.__eq__(None)
        raise AttributeError(f"a {self.kind} has no {name}")

    def __repr__(self) -> str:
        note_text()
        return f"the {self.kind} policy.{self.key}"


def _unknown(owner: str, name: str, known: Collection[str]) -> AttributeError:
    nearest = get_close_matches(name, known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"it has {', '.join(list(known)[:40])}"
    return AttributeError(f"{owner} has no {name}; {hint}")
