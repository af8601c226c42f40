"""The policy, month and state that an event is handed while it is recorded."""

from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any, NoReturn

from seriatim_kernels.formulas.branches import Refusal, current_place, note_text
from seriatim_kernels.formulas.places import Place
from seriatim_kernels.formulas.quantity import Quantity
from seriatim_kernels.interface.inputs import Input

Read = Callable[[str, str], Any]
"""It gives the quantity, or the plain number, for an operation without operands and its name."""

CLOCKS = ("index", "policy_month", "policy_year", "age", "at_last_age", "anniversary_time")


def _unknown(owner: str, name: str, known: Collection[str]) -> AttributeError:
    nearest = get_close_matches(name, known, n=1)
    mend = f"did you mean {nearest[0]}?" if nearest else f"it has {', '.join(known)}"
    return AttributeError(f"{owner} has no {name}; {mend}")


class _ReadOnly:
    def __init__(self, owner: str, members: Mapping[str, Any]) -> None:
        vars(self).update(_owner=owner, _members=members, **members)

    def __getattr__(self, name: str) -> Any:
        raise _unknown(self._owner, name, self._members)

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"{self._owner} cannot be changed; keep what changes in the state")


class _Named:
    """A table or a fund. Not a plain name, which an event could compare and silently get wrong."""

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


def policy_stand_in(
    inputs: Mapping[str, Input], features: Mapping[str, str], left_out: Collection[str], read: Read
) -> Any:
    members: dict[str, Any] = dict.fromkeys(left_out)
    groups: dict[str, dict[str, Any]] = {name: {} for name, series in features.items() if not series}
    for key, rule in inputs.items():
        group, _, name = key.rpartition(".")
        owner = groups.setdefault(group, {}) if group else members
        if rule.kind == "yield":
            owner[name] = features.get(key, rule.default)
        elif rule.kind in ("table", "age table", "fund"):
            owner[name] = _Named(key, rule.kind)
        elif key != "issue_date":
            owner[name] = read("input", key)
    return _ReadOnly("policy", members | {name: _ReadOnly(name, group) for name, group in groups.items()})


def month_stand_in(has_cover: bool, earns: bool, read: Read) -> Any:
    def reading(operation: str, kind: str) -> Callable[[object], Any]:
        def of(named: object) -> Any:
            if not (type(named) is _Named and named.kind == kind):
                declared = kind.replace(" ", "_")
                raise Refusal(f"{named!r} is not one of the policy's inputs declared with {declared}()")
            return read(operation, named.key)

        return of

    def series(name: object) -> Any:
        if not issubclass(type(name), str):
            raise Refusal(f"{name!r} is not a scenario column's name, or an input declared with treasury()")
        return read("series", str(name))

    members: dict[str, Any] = {clock: read("clock", clock) for clock in ("index", "valuation_time")}
    members["series"] = series
    if has_cover:
        members |= {clock: read("clock", clock) for clock in CLOCKS}
        members["q"] = reading("q", "table")
        members |= {name: reading(name, "age table") for name in ("at_age", "at_previous_age")}
    if earns:
        members["total_return"] = reading("total_return", "fund")
    return _ReadOnly("month" if earns else "month, at opening or maturity,", members)


class StateStandIn:
    """Refuses a name that was never declared, as a misspelt one would quietly change nothing."""

    def __init__(
        self, declared: Collection[str], values: dict[str, Quantity], places: dict[str, Place | None] | None
    ) -> None:
        """The line that last sets each quantity is put in `places`, if that is given."""
        vars(self).update(_declared=declared, _values=values, _places=places)

    def __getattr__(self, name: str) -> Any:
        if name not in self._declared:
            raise _unknown("state", name, self._declared)
        if name not in self._values:
            raise Refusal(
                f"state.{name} has not been set this month, or not on every branch; "
                "set it in an earlier event, or declare it a balance() if it carries on"
            )
        return self._values[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._declared:
            raise Refusal(str(_unknown("state", name, self._declared)))
        self._values[name] = self._values["policies"].of(value)
        if self._places is not None:
            self._places[name] = current_place()
