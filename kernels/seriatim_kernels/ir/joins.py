"""Joining paths at the end of each statement, so that independent `if`s add to the cost and do not double it.

rewrite.py makes a step of each statement. A step is run once for each path through it, and everything that
it could have changed is put back in between. Its results are then joined, and the event goes on just once.
Paths that cannot be joined are left to the enclosing step, which is slower but always right.
"""

import functools
import operator
from collections.abc import Callable
from enum import Enum
from numbers import Number, Real
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from seriatim_kernels.ir.branches import AllFailed, Branches, Refusal, exploring, may_be_caught
from seriatim_kernels.ir.rewrite import INVERTED, JOINED, RESOLVED
from seriatim_kernels.ir.tracer import Tracer

UNSET = SimpleNamespace()
"""This is the value of a variable on a path that has not set it."""

Left = tuple[str, Any] | None
"""A step gives None if it reaches its end, or else "return", "break" or "continue", and a value."""


class Either(NamedTuple):
    """A variable's values on two paths, if they are not both numbers. Reading it splits the paths again."""

    condition: int
    if_true: Any
    if_false: Any


class Variables(dict[str, Any]):
    """The quantities of a state. Like local variables, and unlike a list's items, each may hold an Either."""


class Fixed:
    """An object of the recording's own that no event can change."""


class _Exit(NamedTuple):
    """The condition under which a step leaves in one way, and all the values that it then leaves."""

    condition: int
    values: list[Any]


def joined(step: Callable[[], Left], is_loop_body: bool = False) -> Left:
    """Run a step along all of its paths, and leave its joined results in the variables that it uses."""
    branches, holders = exploring(), _holders(step)
    if holders is None:
        return None if (left := step()) and left[0] == "continue" and is_loop_body else left
    before, text_at = list(map(_contents, holders)), branches.text_at

    def run() -> dict[object, _Exit]:
        how: object
        for holder, contents in zip(holders, before, strict=True):
            _fill(holder, contents)
        branches.text_at = text_at
        try:
            how, value = step() or ("end", None)
        except Refusal:
            raise
        except (Exception, SystemExit) as error:
            if not may_be_caught():
                branches.end_in(error)
                return {}
            how, value = error, None
        how = "end" if how == "continue" and is_loop_body else how
        return {how: _Exit(branches.graph.constant(1), [value, branches.text_at, *map(_contents, holders)])}

    if not (exits := branches.each_path(run, functools.partial(_joined_exits, branches))):
        branches.text_at = None
        raise AllFailed
    *others, last = exits.items()
    how, (_, values) = next((each for each in others if branches.decide(each[1].condition)), last)
    for holder, contents in zip(holders, values[2:], strict=True):
        _fill(holder, contents if type(holder) is CellType else resolved(contents))
    branches.text_at = resolved(values[1])
    if isinstance(how, BaseException):
        raise how
    return None if how == "end" else (str(how), resolved(values[0]))


def resolved(value: Any) -> Any:
    """Return what a variable holds on this path."""
    while type(value) is Either:
        value = value.if_true if exploring().decide(value.condition) else value.if_false
    if value is UNSET:
        raise UnboundLocalError("a variable is read, but it has not been set on this branch")
    return value


def is_always_set(value: Any) -> bool:
    return all(map(is_always_set, value[1:])) if type(value) is Either else value is not UNSET


def inverted(value: Any) -> Any:
    return not value if type(value) is bool else ~value


HELPERS = {JOINED: joined, RESOLVED: resolved, INVERTED: inverted}


def _joined_exits(
    branches: Branches, condition: int, one: dict[object, _Exit], other: dict[object, _Exit]
) -> dict[object, _Exit]:
    graph, exits = branches.graph, {}
    for how in one | other:
        a, b = (each[how].condition if how in each else graph.constant(0) for each in (one, other))
        values = (one | other)[how].values
        if how in one and how in other:
            values = [_join(branches, condition, *pair) for pair in zip(one[how].values, values, strict=True)]
        exits[how] = _Exit(graph.choose(condition, a, b), values)
    return exits


def _join(branches: Branches, condition: int, a: Any, b: Any) -> Any:
    """Return the value that is `a` where the condition holds, and `b` elsewhere."""
    if a is b:
        return a
    if type(a) is Either or type(b) is Either:
        a, b = _settled(branches, a, condition, True), _settled(branches, b, condition, False)
    join, kind = functools.partial(_join, branches, condition), type(a) if type(a) is type(b) else None
    if a is b or (kind in (int, float, bool, str, bytes) and a == b):
        return a
    if all(issubclass(type(each), Tracer | Real | np.bool_) for each in (a, b)):
        a, b = map(Tracer(branches, condition).of, (a, b))
        return Tracer(branches, branches.graph.choose(condition, a.node, b.node))
    if kind is Variables:
        return Variables({name: join(a.get(name, UNSET), b.get(name, UNSET)) for name in a | b})
    if kind is tuple and len(a) == len(b) and Either not in map(type, items := tuple(map(join, a, b))):
        return items
    return Either(condition, a, b)


def _settled(branches: Branches, value: Any, condition: int, holds: bool) -> Any:
    """Return an Either without the sides that cannot apply, given the value of a condition."""
    known = dict(branches.implications(condition, holds))
    while type(value) is Either and value.condition in known:
        value = value.if_true if known[value.condition] else value.if_false
    return value


_UNCHANGING = (Fixed, Tracer, Number, str, bytes, NoneType, range, slice, frozenset, type, Enum, ModuleType)


def _holders(step: Callable[[], Left]) -> list[Any] | None:
    """Return all that a step could change, or None if any of it could not be put back, as an iterator.

    Globals are left out, since an event that changes one is refused.
    """
    holders: list[Any] = []
    seen: dict[int, object] = {id(UNSET): UNSET}
    pending: list[Any] = [step]
    while pending:
        kind = type(value := pending.pop())
        if kind is Tracer or id(value) in seen or issubclass(kind, (*_UNCHANGING, np.generic, np.ufunc)):
            continue
        seen[id(value)] = value
        if kind in (CellType, Variables, list, dict) or issubclass(kind, np.ndarray):
            holders.append(value)
            pending += value.values() if kind is Variables else [_contents(value)]
        elif issubclass(kind, tuple):
            pending += value
        elif kind is FunctionType:
            if not str(value.__module__).startswith("seriatim_kernels.ir."):
                pending += value.__closure__, value.__defaults__, value.__kwdefaults__
        elif kind in (MethodType, BuiltinMethodType):
            pending.append(value.__self__)
        elif kind is functools.partial:
            pending += value.func, value.args, value.keywords
        elif kind is SimpleNamespace or _has_only_attributes(value):
            pending.append(vars(value))
        else:
            return None
    return holders


def _has_only_attributes(value: Any) -> bool:
    is_plain = value.__new__ is object.__new__ and not getattr(type(value), "__slots__", ())
    return is_plain and hasattr(value, "__dict__")


def _contents(holder: Any) -> Any:
    if type(holder) is CellType:
        try:
            return holder.cell_contents
        except ValueError:
            return UNSET
    if type(holder) is Variables:
        return Variables(holder)
    if isinstance(holder, np.ndarray):
        return tuple(holder.flat) if holder.dtype == object else holder.tobytes()
    return tuple(holder.items() if type(holder) is dict else holder)


def _fill(holder: Any, contents: Any) -> None:
    if type(holder) is CellType:
        holder.cell_contents = contents
        if contents is UNSET:
            del holder.cell_contents
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(contents)
    elif type(holder) is list:
        holder[:] = contents
    elif holder.dtype != object:
        if contents != holder.tobytes():  # An array that has not changed may be read-only.
            holder.flat = np.frombuffer(contents, holder.dtype)
    elif not all(map(operator.is_, holder.flat, contents)):
        holder.flat = np.fromiter(contents, object)
