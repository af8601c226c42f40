"""Small arrays of a fixed length, and what NumPy's functions do with them and with recorded values.

NumPy hands a call over through `__array_ufunc__` and `__array_function__`. Each is then worked out one
element at a time, so the graph holds only single numbers.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.dsl import functions
from seriatim_kernels.dsl.functions import Recorded, first_recorded, keys_reached, require, take, where

__all__ = ["Array"]

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
"""These ufuncs are Python's own operators, so they raise where those do, as on division by zero."""


def apply_ufunc(
    _: object, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
) -> Any:
    """Apply a ufunc of NumPy's or SciPy's to each element."""

    def of_elements(*values: Any) -> Any:
        if known := OPERATORS.get(ufunc.__name__):
            return known(*(each.item() if type(each).__module__ == "numpy" else each for each in values))
        if (recorded := first_recorded(values)) is None:
            return ufunc(*values).item()
        first, *others = map(recorded.of, values)
        return first.ufunc(ufunc.__name__, *others)

    options.pop("dtype", None)
    each = ufunc if ufunc.signature else np.frompyfunc(of_elements, ufunc.nin, 1, identity=ufunc.identity)
    result = _wrapped(getattr(each, method)(*map(_objects, inputs), **options))
    if out is None:
        return result
    out[0][...] = result
    return out[0]


def apply_function(_: object, function: Any, __: object, arguments: Any, options: Any) -> Any:
    """Apply one of NumPy's other functions. Most need only arithmetic, and run as NumPy wrote them."""
    if known := _FUNCTIONS.get(function):
        return known(*arguments, **options)
    return _wrapped(np.empty(0).__array_function__(function, (np.ndarray,), arguments, options))


class Array(np.ndarray[Any, Any]):
    """A NumPy array of a fixed length, whose values and whose index may be computed in an event.

    A `balance` that is declared with `size` or `per` is an Array.

    Examples:
        >>> charges = seriatim.Array([0.07, 0.05, 0.02])
        >>> charges[1.0], (1000 * charges).max()
        (0.05, 70.0)
    """

    def __new__(cls, values: Iterable[float]) -> "Array":
        listed = values.tolist() if isinstance(values, np.ndarray) else values
        return np.fromiter(listed, object).view(cls)

    __array_ufunc__ = apply_ufunc
    __array_function__ = apply_function  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Recorded | float):
            return take(self.tolist(), self._position(index))
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Recorded | float):
            position, index = self._position(index), slice(None)
            value = [where(position == at, value, old) for at, old in enumerate(self.tolist())]
        super().__setitem__(index, value)

    def _position(self, index: Any) -> Any:
        size = len(self)
        error = IndexError(f"an index into {size} values must be a whole number from {-size} to {size - 1}")
        position = where(index < 0, index + size, index)
        require((position >= 0) & (position < size) & (position % 1 == 0), error)
        return position


def _objects(values: object) -> NDArray[Any]:
    return np.asarray(values, dtype=object)


def _wrapped(result: Any) -> Any:
    is_objects = type(result) is np.ndarray and result.ndim == 1 and result.dtype == object
    return result.view(Array) if is_objects else result


def _each(function: Callable[..., Any], *operands: object) -> Any:
    return _wrapped(np.frompyfunc(function, len(operands), 1)(*map(_objects, operands)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = -math.inf, max: Any = math.inf) -> Any:
    return np.minimum(np.maximum(a, min if a_min is None else a_min), max if a_max is None else a_max)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    def at(x: float) -> float:
        value = functions.interp(x, xp, fp)
        value = value if left is None else where(x < xp[0], left, value)
        return value if right is None else where(x > xp[-1], right, value)

    return _each(at, x)


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    keys = _objects(a).tolist()
    if side == "right":
        return _each(lambda x: keys_reached(keys, x), v)
    return len(keys) - _searchsorted([-key for key in reversed(keys)], -v, "right")


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        default = _each(where, condition, choice, default)
    return default


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    np.where: lambda condition, x, y: _each(where, condition, x, y),
    np.select: _select,
    np.clip: _clip,
    np.interp: _interp,
    np.searchsorted: _searchsorted,
    np.round: _round,
    np.around: _round,
}
