"""What an event sees while it is recorded: proxies for the policy, the month and the state.

Python's own `min`, `max` and `math` cannot take a tracer, so the event also sees replacements for those.
"""

import builtins
import functools
import math
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir import tracer
from seriatim_kernels.ir.branches import BUILT_IN_PACKAGE, Place, Refusal, current_place, note_text
from seriatim_kernels.ir.operations import CLOCKS
from seriatim_kernels.ir.purity import refuse_identity_tests
from seriatim_kernels.ir.tracer import TYPE_TEST, Tracer

Read = Callable[[str, str], Any]
"""It takes a source's operation and name, and returns a tracer or, in a plain Python run, a number."""


def policy_proxy(
    inputs: Mapping[str, Input], features: Mapping[str, str], left_out: Collection[str], read: Read
) -> Any:
    """Return an event's `policy`. It has an attribute for each input, and None for a feature left out."""
    members: dict[str, Any] = dict.fromkeys(left_out)
    groups: dict[str, dict[str, Any]] = {name: {} for name, series in features.items() if not series}
    for key, rule in inputs.items():
        group, _, name = key.rpartition(".")
        owner = groups.setdefault(group, {}) if group else members
        if rule.kind == "yield":
            owner[name] = features.get(key, rule.default)
        elif rule.kind in ("table", "age table", "fund"):
            owner[name] = _Handle(key, rule.kind)
        elif key != "issue_date":
            owner[name] = read("input", key)
    return _ReadOnly("policy", members | {name: _ReadOnly(name, group) for name, group in groups.items()})


def month_proxy(has_cover: bool, earns: bool, read: Read) -> Any:
    """Return an event's `month`. Funds earn nothing at opening or maturity, where `earns` is false."""

    def reading(operation: str, kind: str) -> Callable[[object], Any]:
        def of(handle: object) -> Any:
            if not (type(handle) is _Handle and handle.kind == kind):
                declared = kind.replace(" ", "_")
                raise Refusal(f"{handle!r} is not one of the policy's inputs declared with {declared}()")
            return read(operation, handle.key)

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


class StateProxy:
    """An event's `state`. It refuses an undeclared name, since a misspelt one would change nothing."""

    def __init__(
        self, declared: Collection[str], values: dict[str, Tracer], places: dict[str, Place | None] | None
    ) -> None:
        """Wrap `values`. If `places` is given, it receives the line that last sets each quantity."""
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


class _ReadOnly:
    def __init__(self, owner: str, members: Mapping[str, Any]) -> None:
        vars(self).update(_owner=owner, _members=members, **members)

    def __getattr__(self, name: str) -> Any:
        raise _unknown(self._owner, name, self._members)

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"{self._owner} cannot be changed; keep what changes in the state")


class _Handle:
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
    hint = f"did you mean {nearest[0]}?" if nearest else f"it has {', '.join(known)}"
    return AttributeError(f"{owner} has no {name}; {hint}")


def rebound(value: Any, called: list[FunctionType]) -> Any:
    """Return a copy of a function that sees the replacements, as do the helpers that it calls by name.

    The original is untouched. Each function that really runs is appended to `called`.
    """
    if type(value) is ModuleType and value.__name__.startswith(BUILT_IN_PACKAGE):
        return _ReboundModule(value, called)
    if type(value) is not FunctionType:
        return _REPLACEMENTS.get(id(value), value)

    def call(*arguments: Any, **options: Any) -> Any:
        if value not in called:
            refuse_identity_tests(value)
            called.append(value)
        names = {name: rebound(known, called) for name, known in value.__globals__.items()}
        names["__builtins__"] = _BUILTINS
        cells = tuple(CellType(rebound(cell.cell_contents, called)) for cell in value.__closure__ or ())
        copy = FunctionType(value.__code__, names, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        return copy(*arguments, **options)

    call.__dict__ = value.__dict__
    return call


class _ReboundModule:
    def __init__(self, module: ModuleType, called: list[FunctionType]) -> None:
        self._module, self._called = module, called

    def __getattr__(self, name: str) -> Any:
        return rebound(getattr(self._module, name), self._called)


def _recording(original: Callable[..., Any], record: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `record` if any argument is a tracer, and otherwise the original."""

    def either(*values: Any, **options: Any) -> Any:
        if original in (min, max) and len(values) == 1:
            values = tuple(values[0])
            if len(values) < 2:
                return original(values, **options)
        first = next((value for value in values if isinstance(value, Tracer)), None)
        if first is None or options:
            return original(*values, **options)
        return record(*map(first.of, values))

    return either


class _Type:
    """This replaces `type`, which would give Tracer where plain Python gives float."""

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) is Tracer:
            raise Refusal(TYPE_TEST)
        return type(*arguments)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, type)


def _print(*_: object, **__: object) -> None:
    raise Refusal("an event cannot print; set a quantity on the state, and see it with seriatim.trace")


def _import(*arguments: Any, **options: Any) -> Any:
    module = __import__(*arguments, **options)
    return _REPLACEMENTS.get(id(module), module)


def _replaced(module: ModuleType) -> dict[str, Any]:
    return {name: _REPLACEMENTS.get(id(value), value) for name, value in vars(module).items()}


_REPLACEMENTS: dict[int, Any] = {
    id(min): _recording(min, functools.partial(tracer.extreme, "smaller")),
    id(max): _recording(max, functools.partial(tracer.extreme, "larger")),
    id(math.exp): _recording(math.exp, tracer.exp),
    id(math.log): _recording(math.log, tracer.log),
    id(math.sqrt): _recording(math.sqrt, tracer.sqrt),
    id(math.pow): _recording(math.pow, lambda a, b: tracer.power(a, b, ValueError("math domain error"))),
    id(type): _Type(),
    id(print): _print,
    id(__import__): _import,
}
"""They are keyed by the original's id, since an event may know it by any name."""

_REPLACEMENTS[id(math)] = SimpleNamespace(**_replaced(math))

_BUILTINS = _replaced(builtins)
