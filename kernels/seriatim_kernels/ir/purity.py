"""Letting events use Python's own `min`, `max` and `math`, which cannot take a stand-in for a number."""

import builtins
import datetime
import dis
import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from seriatim_kernels.ir.branches import Place, Refusal, is_library
from seriatim_kernels.ir.tracer import TYPE_TEST, Tracer, exp, extreme, log, power, sqrt

_UNREPEATABLE = ("random", "_random", "numpy.random", "secrets", "uuid", "time")

_NOW = {"now", "today", "utcnow"}

_COLLECTIONS = (list, tuple, set, frozenset, deque)

_KEEP_IT = "declare a balance() in the state for what carries on, or use functools.cache for a fixed result"


def instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, Place]]:
    """Yield a function's instructions, and those of the lambdas and comprehensions in it."""
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        yield instruction, Place(code.co_filename, line or code.co_firstlineno)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


class Surroundings:
    """All that an event can reach by name in the user's code, as it was before the event ran."""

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
                raise Refusal(f"it changes {name}, which is outside the state; {_KEEP_IT}", place)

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
            raise Refusal(f"{name} is an iterator, which remembers its position; {_KEEP_IT}", place)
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
        for instruction, place in instructions(code):
            action, name = instruction.opname, instruction.argval
            if action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in enclosing):
                raise Refusal(f"it sets {name}, which is outside the state; {_KEEP_IT}", place)
            if action in ("LOAD_ATTR", "LOAD_METHOD"):
                self._attributes.add(name)
            elif action == "IMPORT_NAME":
                _require_repeatable(name, name, place)
            elif action == "LOAD_GLOBAL":
                self._visit(function.__globals__.get(name), name, place)
            elif action == "LOAD_DEREF" and name in enclosing:
                self._visit(enclosing[name].cell_contents, name, place)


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


def _noting(original: Callable[..., Any], note: Callable[..., Any]) -> Callable[..., Any]:
    def either(*values: Any, **options: Any) -> Any:
        if original in (min, max) and len(values) == 1:
            values = tuple(values[0])
            if len(values) < 2:
                return original(values, **options)
        first = next((value for value in values if isinstance(value, Tracer)), None)
        if first is None or options:
            return original(*values, **options)
        return note(*map(first.of, values))

    return either


class _Type:
    """Stands for `type`, which would give a stand-in's own class and not float."""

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
    return _STAND_INS.get(id(module), module)


def _refuse_identity_tests(function: FunctionType) -> None:
    """No stand-in can answer `is True`, which would quietly be false."""
    for (given, _), (test, place) in pairwise(instructions(function.__code__)):
        if test.opname == "IS_OP" and given.opname == "LOAD_CONST" and isinstance(given.argval, int | float):
            raise Refusal(f"write `if x:`, `if not x:` or `==` for `is {given.argval}`", place)


_NOTES: dict[Callable[..., Any], Callable[..., Any]] = {
    min: functools.partial(extreme, "smaller"),
    max: functools.partial(extreme, "larger"),
    math.exp: exp,
    math.log: log,
    math.sqrt: sqrt,
    math.pow: lambda base, exponent: power(base, exponent, ValueError("math domain error")),
}

_STAND_INS: dict[int, Any] = {id(original): _noting(original, note) for original, note in _NOTES.items()}

_STAND_INS[id(math)] = SimpleNamespace(**{n: _STAND_INS.get(id(v), v) for n, v in vars(math).items()})

_STAND_INS |= {id(type): _Type(), id(print): _print, id(__import__): _import}

_BUILTINS = {name: _STAND_INS.get(id(value), value) for name, value in vars(builtins).items()}


class _Helpers:
    """A module of shared events, whose functions are rebound as they are looked up."""

    def __init__(self, module: ModuleType, called: list[FunctionType]) -> None:
        self._module, self._called = module, called

    def __getattr__(self, name: str) -> Any:
        return rebound(getattr(self._module, name), self._called)


def rebound(value: Any, called: list[FunctionType]) -> Any:
    """A function that sees stand-ins for those names, as do the helpers that it calls by name.

    The original is untouched, and each function that really runs is added to `called`.
    """
    if type(value) is ModuleType and value.__name__.startswith("seriatim_kernels.products."):
        return _Helpers(value, called)
    if type(value) is not FunctionType:
        return _STAND_INS.get(id(value), value)

    def call(*arguments: Any, **options: Any) -> Any:
        if value not in called:
            _refuse_identity_tests(value)
            called.append(value)
        names = {name: rebound(known, called) for name, known in value.__globals__.items()}
        cells = tuple(CellType(rebound(cell.cell_contents, called)) for cell in value.__closure__ or ())
        twin = FunctionType(
            value.__code__, names | {"__builtins__": _BUILTINS}, None, value.__defaults__, cells
        )
        twin.__kwdefaults__ = value.__kwdefaults__
        return twin(*arguments, **options)

    call.__dict__ = value.__dict__
    return call
