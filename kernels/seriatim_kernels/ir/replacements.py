"""What an event's global names stand for while it is recorded.

Python's own `min`, `max` and `math` cannot take a tracer, so the event sees replacements for those.
"""

import builtins
import functools
import math
import statistics
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from seriatim_kernels.dsl.functions import first_recorded, normal_cdf, normal_pdf
from seriatim_kernels.ir import tracer
from seriatim_kernels.ir.branches import BUILT_IN_PACKAGE, Refusal, is_built_in, is_tracer_module
from seriatim_kernels.ir.joins import HELPERS, Fixed
from seriatim_kernels.ir.purity import refuse_identity_tests
from seriatim_kernels.ir.rewrite import rewritten
from seriatim_kernels.ir.tracer import TYPE_TEST, Tracer


class Rebinder:
    """A maker of copies of functions that see other globals, as do the helpers that they call by name.

    The originals are untouched. With `plain`, a copy differs from its original only in what `~` means.
    """

    def __init__(self, plain: bool = False) -> None:
        self.plain = plain
        self.in_steps = False  # See rewrite.py.
        self.called: list[FunctionType] = []

    def __call__(self, value: Any) -> Any:
        if type(value) is FunctionType:
            return self._copy_of(value)
        if self.plain:
            return value
        if type(value) is ModuleType and value.__name__.startswith((BUILT_IN_PACKAGE, "scipy", "statistics")):
            return _ReboundModule(value, self)
        if type(value) is statistics.NormalDist:
            return _NormalDist(value.mean, value.stdev)
        return (
            _ScipyNorm(value) if type(value).__name__ == "norm_gen" else _REPLACEMENTS.get(id(value), value)
        )

    def _copy_of(self, function: FunctionType) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if function not in self.called:
                if not is_built_in(function):
                    refuse_identity_tests(function)
                self.called.append(function)
            names = {name: self(known) for name, known in function.__globals__.items()} | HELPERS
            names["__builtins__"] = vars(builtins) if self.plain else _BUILTINS
            original, in_steps = function.__code__, self.in_steps and not is_tracer_module(names)
            code = rewritten(original, original.co_filename, in_steps)
            enclosed = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
            cells = tuple(CellType(self(enclosed[name].cell_contents)) for name in code.co_freevars)
            copy = FunctionType(code, names, None, function.__defaults__, cells)
            copy.__kwdefaults__ = function.__kwdefaults__
            return copy(*arguments, **options)

        call.__dict__ = function.__dict__
        return call


class _ReboundModule(Fixed):
    def __init__(self, module: ModuleType, rebind: Rebinder) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        is_library_function = type(value) is FunctionType and not self._module.__name__.startswith("seriatim")
        return value if is_library_function else self._rebind(value)


class _NormalDist(statistics.NormalDist):
    __slots__ = ()

    def cdf(self, x: float) -> float:
        return normal_cdf((x - self.mean) / self.stdev)

    def pdf(self, x: float) -> float:
        return normal_pdf((x - self.mean) / self.stdev) / self.stdev


class _ScipyNorm(Fixed):
    """A replacement for `scipy.stats.norm`, which takes over only the calls that are given a tracer."""

    def __init__(self, norm: Any) -> None:
        self._norm = norm

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._norm(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        def method(*arguments: Any, **options: Any) -> Any:
            if first_recorded([*arguments, *options.values()]) is None:
                return getattr(self._norm, name)(*arguments, **options)
            return _NORM.get(name, tracer.unavailable(f"norm.{name}"))(*arguments, **options)

        return method


_NORM: dict[str, Callable[..., float]] = {
    "cdf": lambda x, loc=0, scale=1: normal_cdf((x - loc) / scale),
    "sf": lambda x, loc=0, scale=1: normal_cdf((loc - x) / scale),
    "pdf": lambda x, loc=0, scale=1: normal_pdf((x - loc) / scale) / scale,
}


def _recording(original: Callable[..., Any], record: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `record` if any argument is a tracer, and otherwise the original."""

    def either(*values: Any, **options: Any) -> Any:
        if original in (min, max) and len(values) == 1:
            values = tuple(values[0])
            if len(values) < 2:
                return original(values, **options)
        if (first := first_recorded(values)) is None or options:
            return original(*values, **options)
        return record(*map(first.of, values))

    return either


class _Type(Fixed):
    """A replacement for `type`, which would give Tracer where plain Python gives float."""

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) is Tracer:
            raise Refusal(TYPE_TEST)
        return type(*arguments)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, type)


def _print(*_: object, **__: object) -> None:
    raise Refusal("an event cannot print; set a quantity on the state, and see it with seriatim.trace")


def _import(*arguments: Any, **options: Any) -> Any:
    return Rebinder()(__import__(*arguments, **options))


def _replaced(module: ModuleType) -> dict[str, Any]:
    return {name: _REPLACEMENTS.get(id(value), value) for name, value in vars(module).items()}


_REPLACEMENTS: dict[int, Any] = {
    id(min): _recording(min, functools.partial(tracer.extreme, "smaller")),
    id(max): _recording(max, functools.partial(tracer.extreme, "larger")),
    id(type): _Type(),
    id(print): _print,
    id(__import__): _import,
    id(statistics.NormalDist): _NormalDist,
    **{
        id(function): _recording(function, tracer.MATH.get(name) or tracer.unavailable(f"math.{name}"))
        for name, function in vars(math).items()
        if callable(function) and not name.startswith("_")
    },
}
"""A replacement is keyed by the id of the original, since an event may know that by any name."""

_REPLACEMENTS[id(math)] = SimpleNamespace(**_replaced(math))

_BUILTINS = _replaced(builtins)
