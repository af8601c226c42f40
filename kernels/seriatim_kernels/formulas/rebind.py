"""Letting events use Python's own `min`, `max` and `math`, which cannot take a stand-in for a number."""

import builtins
import functools
import math
from collections.abc import Callable
from itertools import pairwise
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from seriatim_kernels.formulas import quantity
from seriatim_kernels.formulas.branches import Refusal
from seriatim_kernels.formulas.purity import instructions
from seriatim_kernels.formulas.quantity import Quantity


def _noting(original: Callable[..., Any], note: Callable[..., Any]) -> Callable[..., Any]:
    def either(*values: Any, **options: Any) -> Any:
        if original in (min, max) and len(values) == 1:
            values = tuple(values[0])
            if len(values) < 2:
                return original(values, **options)
        first = next((value for value in values if isinstance(value, Quantity)), None)
        if first is None or options:
            return original(*values, **options)
        return note(*map(first.of, values))

    return either


class _Type:
    """Stands for `type`, which would give a stand-in's own class and not float."""

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) is Quantity:
            raise Refusal(quantity.TYPE_TEST)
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
    min: functools.partial(quantity.extreme, "smaller"),
    max: functools.partial(quantity.extreme, "larger"),
    math.exp: quantity.exp,
    math.log: quantity.log,
    math.sqrt: quantity.sqrt,
    math.pow: lambda base, exponent: quantity.power(base, exponent, ValueError("math domain error")),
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
