"""The operations that compiled loops are made of. None uses fast-math, so bits do not vary with the loop."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from seriatim_kernels.exact import COARSE_BITS, FINE_BITS

Function = TypeVar("Function")

CALLED = {"no_cpython_wrapper": True, "_nrt": False}
INLINED = CALLED | {"forceinline": True}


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


@njit(**INLINED)
def add_exactly(totals: Any, period: int, lane: int, lanes: int, amount: float) -> Any:
    """Returns bits that are set above the mantissa if the amount was NaN, or 2^47 or more in size."""
    rounded = amount + COARSE
    totals[period, lane] += bits(rounded)
    totals[period, lanes + lane] += bits(amount - (rounded - (COARSE + FINE)))
    return bits(rounded) ^ COARSE_BIAS
