"""The operations that kernels are made of, each on numbers or on vectors.

None uses fast-math, so a result has the same bits in a lane as it has alone. Truth is 1 or 0.
"""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir

from seriatim_kernels.engine.vectors import call_llvm, in_each_lane

Function = TypeVar("Function")

CALLED = {"no_cpython_wrapper": True, "_nrt": False, "forceinline": False}
INLINED = CALLED | {"forceinline": True}


def njit(*signature: str, **options: bool) -> Callable[[Function], Function]:
    jit: Any = numba.njit
    return cast(
        Callable[[Function], Function], jit(*signature, error_model="numpy", no_cfunc_wrapper=True, **options)
    )


def named_for_this_process(function: Any) -> Any:
    """Keep the linker from taking a cached kernel's copy of a function in place of one compiled here."""
    function.__qualname__ += f"_{uuid.uuid4().hex}"
    return function


def _llvm(name: str, operands: int) -> Any:
    return in_each_lane(operands, lambda builder, *values: call_llvm(builder, name, *values))


def _compare(how: str, builder: Any, one: Any, other: Any) -> Any:
    holds = (builder.fcmp_unordered if how == "!=" else builder.fcmp_ordered)(how, one, other)
    return builder.uitofp(holds, one.type)


def _choose(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, condition.type(None)), if_true, if_false)


add = in_each_lane(2, ir.IRBuilder.fadd)
subtract = in_each_lane(2, ir.IRBuilder.fsub)
multiply = in_each_lane(2, ir.IRBuilder.fmul)
divide = in_each_lane(2, ir.IRBuilder.fdiv)  # by zero gives infinity or NaN, which the sums catch
negate = in_each_lane(1, ir.IRBuilder.fneg)
multiply_add = _llvm("fma", 3)
absolute, floor, sqrt = _llvm("fabs", 1), _llvm("floor", 1), _llvm("sqrt", 1)
power, exp, log = _llvm("pow", 2), _llvm("exp", 1), _llvm("log", 1)
larger = _llvm("maximum", 2)  # unlike Python's max, passes a NaN on, so that it is caught
smaller = _llvm("minimum", 2)
less, at_most, equal, unequal = (in_each_lane(2, partial(_compare, how)) for how in ("<", "<=", "==", "!="))
choose = in_each_lane(3, _choose)
