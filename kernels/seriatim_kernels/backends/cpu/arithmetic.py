"""The arithmetic that generated kernels call: basic operations, a fast twelfth root, and exact addition.

Each function takes numbers or vectors.
"""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from seriatim_kernels.backends.cpu.vectors import (
    DOUBLE,
    WIDTH,
    all_true,
    call_llvm,
    constant,
    in_each_lane,
    instruction,
    keep_apart,
    load_like,
    read,
    shaped,
    write,
)
from seriatim_kernels.exact import COARSE_BITS, FINE_BITS
from seriatim_kernels.ir.operations import OPERATIONS

Function = TypeVar("Function")

CALLED = {"no_cpython_wrapper": True, "_nrt": False, "forceinline": False}
INLINED = CALLED | {"forceinline": True}


def njit(*signature: str, **options: bool) -> Callable[[Function], Function]:
    """Return Numba's decorator, with types, and set so that division by zero gives infinity or NaN."""
    jit: Any = numba.njit
    return cast(
        Callable[[Function], Function], jit(*signature, error_model="numpy", no_cfunc_wrapper=True, **options)
    )


def _named_for_this_process(function: Any) -> Any:
    """Keep the linker from taking a cached kernel's copy of a function in place of one compiled here."""
    function.__qualname__ += f"_{uuid.uuid4().hex}"
    return function


def _intrinsic(name: str, operands: int) -> Any:
    return in_each_lane(operands, lambda builder, *values: call_llvm(builder, name, *values))


def _compare(how: str, builder: Any, one: Any, other: Any) -> Any:
    holds = (builder.fcmp_unordered if how == "!=" else builder.fcmp_ordered)(how, one, other)
    return builder.uitofp(holds, one.type)


def _choose(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, condition.type(None)), if_true, if_false)


INTRINSICS = {
    name: _intrinsic(operation.code["cpu"], operation.arity)
    for name, operation in OPERATIONS.items()
    if operation.code["cpu"].startswith("llvm.")
}
"""A kernel calls each operation that the table gives as an LLVM intrinsic by the operation's own name."""

multiply_add, power, smaller = INTRINSICS["multiply_add"], INTRINSICS["power"], INTRINSICS["smaller"]
add = in_each_lane(2, ir.IRBuilder.fadd)
subtract = in_each_lane(2, ir.IRBuilder.fsub)
multiply = in_each_lane(2, ir.IRBuilder.fmul)
divide = in_each_lane(2, ir.IRBuilder.fdiv)
negate = in_each_lane(1, ir.IRBuilder.fneg)
less, at_most, equal, unequal = (in_each_lane(2, partial(_compare, how)) for how in ("<", "<=", "==", "!="))
choose = in_each_lane(3, _choose)


# A power is slow, so `monthly` uses a polynomial if it can. Each is a Chebyshev fit of monthly(rate) / rate
# from 0 up to its key, with a relative error below 5e-14. The lowest power comes first.
FITS = {
    0.03: (
        0.08333333333332961, 0.038194444453363244, 0.02440200271088837, 0.0177936199684592,
        0.013906653307120011, 0.012334218728273578,
    ),
    0.1: (
        0.0833333333333301, 0.038194444448594156, 0.024402005304505165, 0.017793198487600897,
        0.013935272472500506, 0.011477447778510395, 0.009012966492482025, 0.012025498090366064,
    ),
    0.2: (
        0.08333333333333025, 0.03819444444752391, 0.024402005667084715, 0.017793161586446803,
        0.013936923006365353, 0.011440180816824358, 0.009446621227764886, 0.009734860131813588,
        0.0019061799028947638, 0.017352670854386798,
    ),
    0.4: (
        0.08333333333333146, 0.038194444446284254, 0.024402005875320203, 0.01779314837248641,
        0.013937329709829825, 0.011433580834547366, 0.009499604254849739, 0.009657647122394017,
        -0.0003427186139304846, 0.03778108359140391, -0.08109675995374242, 0.1653080695214817,
        -0.17305149308932216, 0.09981373216767665,
    ),
    0.6: (
        0.08333333333333291, 0.03819444444499881, 0.024402006050401524, 0.017793140204392273,
        0.013937458062350652, 0.011435228225002987, 0.009395802024888707, 0.011715417042506815,
        -0.024680302751677936, 0.23384469748905234, -1.219711284122999, 5.0776080139657624,
        -16.175894580320048, 39.72419845699044, -74.37860222375613, 104.41025220620466, -106.4434573185265,
        74.55969496958859, -32.16505542454082, 6.481303447523225,
    ),
}  # fmt: skip

_HIGHEST = tuple(FITS)
_USUAL, _WIDEST = _HIGHEST.index(0.2), len(FITS) - 1
_STARTS = WIDTH * np.cumsum([0, *map(len, FITS.values())])

# Each term is repeated for every lane, since a load is cheaper for the processor than a broadcast.
_TERMS = np.repeat([term for fit in FITS.values() for term in reversed(fit)], WIDTH)


@njit(**INLINED)
def _fitted(rate: Any, fit: int) -> Any:
    """Evaluate a polynomial by Horner's rule."""
    start = _STARTS[fit]
    value = multiply_add(load_like(_TERMS, start, rate), rate, load_like(_TERMS, start + WIDTH, rate))
    for at in range(start + 2 * WIDTH, _STARTS[fit + 1], 2 * WIDTH):
        value = multiply_add(value, rate, load_like(_TERMS, at, rate))
        value = multiply_add(value, rate, load_like(_TERMS, at + WIDTH, rate))
    return multiply(value, rate)


@njit(**INLINED)
def _within(rate: Any, fit: int) -> Any:
    return choose(at_most(0.0, rate), at_most(rate, _HIGHEST[fit]), 0.0)


@njit(**CALLED)
@_named_for_this_process
def _monthly_in_general(rate: Any) -> Any:
    """Return the monthly rates for any annual rates. No lane's result depends on the other lanes."""
    keep_apart()
    value, is_usual = _fitted(rate, _USUAL), _within(rate, _USUAL)
    if all_true(is_usual):
        return value
    value, is_fitted = choose(is_usual, value, _fitted(rate, _WIDEST)), _within(rate, _WIDEST)
    if all_true(is_fitted):
        return value
    return choose(is_fitted, value, subtract(1.0, power(subtract(1.0, smaller(rate, 1.0)), 1 / 12)))


@njit(**INLINED)
def monthly(rate: Any) -> Any:
    return _fitted(rate, _USUAL) if all_true(_within(rate, _USUAL)) else _monthly_in_general(rate)


@njit(**INLINED)
def fit_for(low: float, high: float) -> int:
    """Return the position of the shortest fit that covers all rates between these bounds, or -1."""
    if not (low >= 0 and high <= _HIGHEST[_WIDEST]):
        return -1
    fit = 0
    while high > _HIGHEST[fit]:
        fit += 1
    return fit


@njit(**INLINED)
def monthly_by(fit: int, rate: Any) -> Any:
    return _fitted(rate, fit) if fit >= 0 else _monthly_in_general(rate)


# Adding COARSE rounds an amount to a multiple of 2^-4, and FINE rounds the rest to one of 2^-48. The bits
# of each sum are then that multiple plus the constant's own bits, which are taken off after the loops.
COARSE = 1.5 * 2.0 ** (52 - COARSE_BITS)
FINE = 1.5 * 2.0 ** (52 - FINE_BITS)
COARSE_BIAS, FINE_BIAS = (int(np.float64(number).view(np.int64)) for number in (COARSE, FINE))

_LIMB, _FLAG = ir.IntType(64), ir.IntType(16)


def _rounded(builder: Any, amount: Any) -> Any:
    return builder.fadd(amount, constant(DOUBLE, COARSE, amount))


def _add(builder: Any, totals: Any, coarse_at: Any, fine_at: Any, amount: Any, together: bool) -> None:
    rounded = _rounded(builder, amount)
    rest = builder.fsub(amount, builder.fsub(rounded, constant(DOUBLE, COARSE + FINE, amount)))
    for at, part in ((coarse_at, rounded), (fine_at, rest)):
        limb = builder.bitcast(part, shaped(_LIMB, amount))
        if together:
            limb = call_llvm(builder, "llvm.vector.reduce.add", limb, gives=_LIMB)
        write(builder, totals, at, builder.add(read(builder, totals, at, limb.type), limb))


def _flag(builder: Any, flags: Any, at: Any, amount: Any) -> None:
    """An amount that is NaN, or 2^47 or more in size, changes the sign or the exponent of COARSE."""
    bits = builder.bitcast(_rounded(builder, amount), shaped(_LIMB, amount))
    top = builder.trunc(builder.lshr(bits, constant(_LIMB, 48, amount)), shaped(_FLAG, amount))
    changed = builder.xor(top, constant(_FLAG, COARSE_BIAS >> 48, amount))
    write(builder, flags, at, builder.or_(read(builder, flags, at, changed.type), changed))


add_exactly = instruction(4, partial(_add, together=False), lambda *_: types.none)
"""This adds each lane to a total of its own."""

add_together = instruction(4, partial(_add, together=True), lambda *_: types.none)
"""This adds all of a vector's lanes to one total."""

flag_if_inexact = instruction(3, _flag, lambda *_: types.none)


def is_flagged(flags: NDArray[np.uint16]) -> NDArray[np.bool_]:
    return flags >= 2**4  # The lowest four bits belong to the mantissa.
