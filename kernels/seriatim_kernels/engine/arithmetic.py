"""The operations that compiled loops are made of. None uses fast-math, so bits do not vary with the loop."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from seriatim_kernels.exact import COARSE_BITS, FINE_BITS

Function = TypeVar("Function")

_CALLED = {"no_cpython_wrapper": True, "_nrt": False}
_INLINED = _CALLED | {"forceinline": True}


def njit(*signature: str, **options: bool) -> Callable[[Function], Function]:
    """Dividing by zero gives infinity or NaN, which the sums catch, rather than a branch in every loop."""
    jit: Any = numba.njit
    return cast(
        Callable[[Function], Function], jit(*signature, error_model="numpy", no_cfunc_wrapper=True, **options)
    )


def _instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function that is a few LLVM instructions, with no branch to stop a loop from vectorising."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit(builder, *values)

    typers = {
        1: lambda _, a: (signature, generate),
        2: lambda _, a, b: (signature, generate),
        3: lambda _, a, b, c: (signature, generate),
    }
    return intrinsic(typers[len(signature.args)])


def _llvm(name: str, operands: int) -> Any:
    def emit(builder: Any, *values: Any) -> Any:
        shape = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * operands)
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.f64"), values)

    return _instruction(numba.float64(*[numba.float64] * operands), emit)


fma = _llvm("fma", 3)
floor = _llvm("floor", 1)
larger = _llvm("maximum", 2)  # unlike Python's max, passes a NaN on, so that it is caught
smaller = _llvm("minimum", 2)
choose = _instruction(
    numba.float64(numba.boolean, numba.float64, numba.float64),
    lambda builder, *values: builder.select(*values),
)
truth = _instruction(
    numba.float64(numba.boolean), lambda builder, value: builder.uitofp(value, ir.DoubleType())
)
bits = _instruction(numba.int64(numba.float64), lambda builder, value: builder.bitcast(value, ir.IntType(64)))

# Adding COARSE rounds an amount to a multiple of 2^-4, and FINE rounds the rest to one of 2^-48. The bits
# of each sum are then that multiple plus the constant's own bits, which are taken off after the loops.
COARSE = 1.5 * 2.0 ** (52 - COARSE_BITS)
FINE = 1.5 * 2.0 ** (52 - FINE_BITS)
COARSE_BIAS, FINE_BIAS = (int(np.float64(constant).view(np.int64)) for constant in (COARSE, FINE))
MANTISSA_BITS = 52


@njit(**_INLINED)
def add_exactly(totals: Any, period: int, lane: int, lanes: int, amount: float) -> Any:
    """Returns bits that are set above the mantissa if the amount was NaN, or 2^47 or more in size."""
    rounded = amount + COARSE
    totals[period, lane] += bits(rounded)
    totals[period, lanes + lane] += bits(amount - (rounded - (COARSE + FINE)))
    return bits(rounded) ^ COARSE_BIAS


# Chebyshev fits of monthly(rate) / rate, good to 5e-14 of it. Unlike pow, they vectorise.
USUAL_RATE, HIGH_RATE = 0.2, 0.6
_TO_TOP_BITS = 2**62 - 1 - int(np.float64(USUAL_RATE).view(np.int64))
_USUAL = (
    0.08333333333333025, 0.03819444444752391, 0.024402005667084715, 0.017793161586446803,
    0.013936923006365353, 0.011440180816824358, 0.009446621227764886, 0.009734860131813588,
    0.0019061799028947638, 0.017352670854386798,
)  # fmt: skip
_HIGH = (
    0.08333333333333291, 0.03819444444499881, 0.024402006050401524, 0.017793140204392273,
    0.013937458062350652, 0.011435228225002987, 0.009395802024888707, 0.011715417042506815,
    -0.024680302751677936, 0.23384469748905234, -1.219711284122999, 5.0776080139657624,
    -16.175894580320048, 39.72419845699044, -74.37860222375613, 104.41025220620466,
    -106.4434573185265, 74.55969496958859, -32.16505542454082, 6.481303447523225,
)  # fmt: skip


@njit(**_INLINED)
def _polynomial(x: float, coefficients: tuple[float, ...]) -> Any:
    """Odd and even powers apart, so that each waits on half as many multiplications."""
    square, even, odd = x * x, coefficients[-2], coefficients[-1]
    for power in range(len(coefficients) - 4, -1, -2):
        even, odd = fma(even, square, coefficients[power]), fma(odd, square, coefficients[power + 1])
    return fma(odd, x, even)


@njit(**_INLINED)
def monthly_if_usual(rate: float) -> Any:
    return rate * _polynomial(rate, _USUAL)


@njit(**_INLINED)
def outside_fit(rate: float) -> Any:
    """Bits whose top two tell whether the rate is negative or above the usual; cheaper than comparing."""
    return bits(rate) + _TO_TOP_BITS


@njit(**_CALLED)
def monthly(rate: float) -> Any:
    if 0 <= rate <= USUAL_RATE:
        return monthly_if_usual(rate)
    if USUAL_RATE < rate <= HIGH_RATE:
        return rate * _polynomial(rate, _HIGH)
    return 1 - math.pow(1 - smaller(rate, 1.0), 1 / 12)


@njit(**_CALLED)
def mend_unusual(scratch: Any, rates: int, results: int, lanes: int) -> None:
    """Give `monthly` for the lanes whose rate is beyond the usual fit."""
    annual, month = scratch[rates:], scratch[results:]
    extreme = 0
    for lane in range(lanes):
        rate = annual[lane]
        month[lane] = choose(rate > USUAL_RATE, rate * _polynomial(rate, _HIGH), month[lane])
        extreme += not 0 <= rate <= HIGH_RATE
    if extreme:
        for lane in range(lanes):
            if not 0 <= annual[lane] <= HIGH_RATE:
                month[lane] = monthly(annual[lane])
