"""Checks that a user's event is a pure function of the policy, the month and the state.

An event runs only while it is recorded. So one that keeps something outside the state, draws random numbers
or reads the time would not do in a projection what it does in Python, and is refused.
"""

import datetime
import dis
import functools
import operator
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from seriatim_kernels.ir.branches import Place, Refusal, is_library

_UNREPEATABLE = ("random", "_random", "numpy.random", "secrets", "uuid", "time")
_NOW = {"now", "today", "utcnow"}
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_REMEDY = "declare a balance() in the state for what carries on, or use functools.cache for a fixed result"


class Surroundings:
    """A snapshot of everything in the user's code that an event can reach by name, taken before it runs."""

    def __init__(self, event: object) -> None:
        self._package = str(getattr(event, "__module__", "")).partition(".")[0]
        self._attributes, known = {"__call__", "__getitem__"}, 0
        self._seen: dict[int, object] = {}
        self._watched: list[tuple[object, list[object] | bytes, str, Place | None]] = []
        code = getattr(event, "__code__", None)
        place = Place(code.co_filename, code.co_firstlineno) if code else None
        # Only attributes that some function names are followed, and each function found may name more.
        while known < len(self._attributes):
            known, self._seen, self._watched = len(self._attributes), {}, []
            self._visit(event, "an attribute of its own", place)

    def require_unchanged(self) -> None:
        for holder, before, name, place in self._watched:
            now = _contents(holder)
            is_same = operator.eq if isinstance(now, bytes) else _same_objects
            if not is_same(before, now):
                raise Refusal(f"it changes {name}, which is outside the state; {_REMEDY}", place)

    def _is_own(self, module: object) -> bool:
        return str(module).partition(".")[0] == self._package or not is_library(str(module))

    def _visit(self, value: Any, name: str, place: Place | None) -> None:
        if type(value) in (int, float, str) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        module = _module_of(value)
        _require_repeatable(module, name, place)
        if self._attributes & _NOW and _has_clock(value):
            _require_repeatable("time", name, place)
        inner: list[object] = []
        if issubclass(type(value), Iterator):
            raise Refusal(f"{name} is an iterator, which remembers its position; {_REMEDY}", place)
        if issubclass(type(value), (dict, np.ndarray, *_COLLECTIONS)):
            self._watched.append((value, contents := _contents(value), name, place))
            inner += [] if isinstance(contents, bytes) else contents
        if type(value) is MethodType or type(value) is BuiltinMethodType:
            inner += [value.__self__, getattr(value, "__func__", None)]
        elif type(value) is functools.partial:
            inner += [value.func, value.args, value.keywords]
        elif type(value) in (staticmethod, classmethod, property):
            inner += [getattr(value, "__func__", None), getattr(value, "fget", None)]
        elif type(value) is SimpleNamespace or self._is_own(module):
            self._watched.append((value, _contents(value), name, place))
            inner += [each for key, each in _attributes_of(value).items() if key in self._attributes]
            inner += value.__bases__ if isinstance(value, type) else [type(value)]
            if isinstance(value, FunctionType):
                self._visit_function(value)
        elif type(value) is ModuleType:
            for key in self._attributes:
                _require_repeatable(f"{module}.{key}", f"{name}.{key}", place)
        for each in inner:
            self._visit(each, name, place)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        enclosing = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for default in defaults:
            self._visit(default, "a default argument", Place(code.co_filename, code.co_firstlineno))
        for instruction, place in _instructions(code):
            action, name = instruction.opname, instruction.argval
            if action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in enclosing):
                raise Refusal(f"it sets {name}, which is outside the state; {_REMEDY}", place)
            if action in ("LOAD_ATTR", "LOAD_METHOD"):
                self._attributes.add(name)
            elif action == "IMPORT_NAME":
                _require_repeatable(name, name, place)
            elif action == "LOAD_GLOBAL":
                self._visit(function.__globals__.get(name), name, place)
            elif action == "LOAD_DEREF" and name in enclosing:
                self._visit(enclosing[name].cell_contents, name, place)


def refuse_identity_tests(function: FunctionType) -> None:
    """Refuse a test such as `is True`, which would silently be false for a tracer."""
    for (given, _), (test, place) in pairwise(_instructions(function.__code__)):
        if test.opname == "IS_OP" and given.opname == "LOAD_CONST" and isinstance(given.argval, int | float):
            raise Refusal(f"write `if x:`, `if not x:` or `==` for `is {given.argval}`", place)


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, Place]]:
    """Yield a function's instructions, and those of the lambdas and comprehensions in it."""
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        yield instruction, Place(code.co_filename, line or code.co_firstlineno)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _module_of(value: Any) -> str:
    if type(value) is ModuleType:
        return value.__name__
    is_code = issubclass(type(value), type) or "function" in type(value).__name__
    return str((value if is_code else type(value)).__module__)


def _has_clock(value: Any) -> bool:
    return value is datetime or (type(value) is type and issubclass(value, datetime.date))


def _require_repeatable(module: str, name: str, place: Place | None) -> None:
    if any(f"{module}.".startswith(f"{each}.") for each in _UNREPEATABLE):
        raise Refusal(
            f"{name} gives random numbers or the time, which no run could repeat; put the draws in a "
            "scenario column and read it with month.series, or in an in-force column",
            place,
        )


def _attributes_of(value: object) -> dict[str, object]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | dict(getattr(value, "__dict__", {}))


def _contents(holder: Any) -> list[object] | bytes:
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    if isinstance(holder, _COLLECTIONS):
        return list(holder)
    members = holder if isinstance(holder, dict) else _attributes_of(holder)
    return [*members, *members.values()]


def _same_objects(before: Any, now: Any) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before, now))
