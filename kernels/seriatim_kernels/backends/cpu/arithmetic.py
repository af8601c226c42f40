"""The functions that generated kernels call: SIMD arithmetic, two fast approximations and exact addition.

Each takes numbers or vectors. LLVM splits a vector over however many registers the processor needs. Those run
side by side, so a long formula does not wait on its own results, and nothing is left to an auto-vectoriser.
"""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from seriatim_kernels.backends.cpu.compiler import njit
from seriatim_kernels.backends.expressions import LIBRARY_FUNCTIONS
from seriatim_kernels.backends.roots import FITS, HIGHEST, USUAL, WIDEST
from seriatim_kernels.exact import COARSE, FINE

WIDTH = 16  # A vector has this many lanes.

DOUBLE, INDEX, _BIT = ir.DoubleType(), ir.IntType(32), ir.IntType(1)
_DOUBLES = ir.VectorType(DOUBLE, WIDTH)


class Vector(types.Type):
    """The Numba type of WIDTH float64 numbers."""


VECTOR = Vector("vector")

register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))


def instruction(emit: Callable[..., Any], gives: Any = lambda *_: types.none) -> Any:
    """Return a function that kernels can call, and that is compiled in place to a few LLVM instructions.

    `gives` takes the operands' types and returns the result's. `emit` takes the builder and the operands'
    values. An array's value is the address of its first number, and it is indexed as if it were flat.
    """

    def function(*operands: Any) -> Any:
        raise TypeError("An instruction can only be called from compiled code.")

    # Numba's `intrinsic` does the same, but searches all its registries again at every call in a kernel.
    class Typing(AbstractTemplate):
        key = function

        def generic(self, kinds: Any, _: Any) -> Any:
            return gives(*kinds)(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def plain(kind: Any, value: Any) -> Any:
            is_array = isinstance(kind, types.Array)
            return context.data_model_manager[kind].get(builder, value, "data") if is_array else value

        return emit(builder, *map(plain, signature.args, values))

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def _widest(*kinds: Any) -> Any:
    return VECTOR if VECTOR in kinds else types.float64


def in_each_lane(emit: Callable[..., Any]) -> Any:
    """Return an operation on numbers or vectors. A number beside a vector is broadcast to every lane."""

    def alike(builder: Any, *values: Any) -> Any:
        if any(map(is_vector, values)):
            values = tuple(_broadcast(builder, value) for value in values)
        return emit(builder, *values)

    return instruction(alike, _widest)


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def shaped(kind: Any, like: Any) -> Any:
    return ir.VectorType(kind, WIDTH) if is_vector(like) else kind


def constant(kind: Any, number: float, like: Any) -> Any:
    return shaped(kind, like)([number] * WIDTH if is_vector(like) else number)


def _broadcast(builder: Any, value: Any) -> Any:
    if is_vector(value):
        return value
    empty = ir.VectorType(value.type, WIDTH)(None)
    first = builder.insert_element(empty, value, INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(INDEX, WIDTH)(None))


def call_llvm(name: str, builder: Any, *values: Any, gives: Any = None) -> Any:
    kind = values[0].type
    suffix = f"v{WIDTH}{kind.element.intrinsic_name}" if is_vector(values[0]) else kind.intrinsic_name
    shape = ir.FunctionType(gives or kind, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, f"{name}.{suffix}"), values)


def read(builder: Any, array: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(array, [at]), kind.as_pointer()), align=1)


def write(builder: Any, array: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(array, [at]), value.type.as_pointer()), align=1)


def _lane_by_lane(builder: Any, values: Any, one: Callable[[Any], Any]) -> Any:
    if not is_vector(values):
        return one(values)
    found = _DOUBLES(None)
    for lane in map(INDEX, range(WIDTH)):
        found = builder.insert_element(found, one(builder.extract_element(values, lane)), lane)
    return found


def _look_up(builder: Any, array: Any, at: Any) -> Any:
    positions = builder.fptosi(at, shaped(ir.IntType(64), at))
    return _lane_by_lane(builder, positions, partial(_item, builder, array))


def _item(builder: Any, array: Any, at: Any) -> Any:
    return builder.load(builder.gep(array, [at]))


def _place(builder: Any, places: Any, column: Any, row: Any) -> Any:
    pair = builder.gep(places, [builder.add(column, column)])
    return builder.add(builder.load(pair), builder.mul(_item(builder, pair, INDEX(1)), row))


def _call_libm(name: str, builder: Any, value: Any) -> Any:
    shape = ir.FunctionType(DOUBLE, [DOUBLE])
    function = cgutils.get_or_insert_function(builder.module, shape, name.removeprefix("libm."))
    return _lane_by_lane(builder, value, lambda one: builder.call(function, [one]))


def _is_true(builder: Any, value: Any) -> Any:
    return builder.fcmp_unordered("!=", value, value.type(None))


def _all_true(builder: Any, truths: Any) -> Any:
    bits = _is_true(builder, truths)
    return call_llvm("llvm.vector.reduce.and", builder, bits, gives=_BIT) if is_vector(bits) else bits


def _keep_apart(builder: Any) -> None:
    for attribute in ("noinline", "cold"):
        builder.function.attributes.add(attribute)


keep_apart = instruction(_keep_apart)
"""This marks a function as seldom called, so that it takes no registers from its callers' loops."""

broadcast = instruction(_broadcast, lambda _: VECTOR)
load = instruction(lambda builder, array, at: read(builder, array, at, _DOUBLES), lambda *_: VECTOR)
load_like = instruction(lambda builder, array, at, like: read(builder, array, at, like.type), _widest)
store = instruction(write)
all_true = instruction(_all_true, lambda _: types.boolean)
item = instruction(_item, lambda array, _: array.dtype)  # Numba's own indexing is slow to compile.
place = instruction(_place, lambda *_: types.int64)  # It is a column's offset plus its stride times the row.
look_up = instruction(_look_up, _widest)  # Each lane reads the array at its own position.

_called = njit(no_cpython_wrapper=True, forceinline=False)  # Unset, it would be the caller's.
_inlined = njit(no_cpython_wrapper=True, forceinline=True)


def _named_for_this_process(function: Any) -> Any:
    """Keep the linker from taking a cached kernel's copy of a function in place of one compiled here."""
    function.__qualname__ += f"_{uuid.uuid4().hex}"
    return function


def _compare(how: str, builder: Any, one: Any, other: Any) -> Any:
    holds = (builder.fcmp_unordered if how == "!=" else builder.fcmp_ordered)(how, one, other)
    return builder.uitofp(holds, one.type)


INTRINSICS = {
    name: in_each_lane(partial(_call_libm if "libm." in code else call_llvm, code))
    for name, code in LIBRARY_FUNCTIONS.items()
}

multiply_add, power, smaller = INTRINSICS["multiply_add"], INTRINSICS["power"], INTRINSICS["smaller"]
add = in_each_lane(ir.IRBuilder.fadd)
subtract = in_each_lane(ir.IRBuilder.fsub)
multiply = in_each_lane(ir.IRBuilder.fmul)
divide = in_each_lane(ir.IRBuilder.fdiv)
negate = in_each_lane(ir.IRBuilder.fneg)
less, at_most, equal, unequal = (in_each_lane(partial(_compare, how)) for how in ("<", "<=", "==", "!="))
choose = in_each_lane(lambda builder, condition, a, b: builder.select(_is_true(builder, condition), a, b))


_STARTS = WIDTH * np.cumsum([0, *map(len, FITS.values())])

# Each term is repeated for every lane, since a load is cheaper for the processor than a broadcast.
_TERMS = np.repeat([term for fit in FITS.values() for term in reversed(fit)], WIDTH)


@_inlined
def _fitted(rate: Any, fit: int) -> Any:
    """Evaluate a polynomial by Horner's rule."""
    start = _STARTS[fit]
    value = multiply_add(load_like(_TERMS, start, rate), rate, load_like(_TERMS, start + WIDTH, rate))
    for at in range(start + 2 * WIDTH, _STARTS[fit + 1], 2 * WIDTH):
        value = multiply_add(value, rate, load_like(_TERMS, at, rate))
        value = multiply_add(value, rate, load_like(_TERMS, at + WIDTH, rate))
    return multiply(value, rate)


@_inlined
def _within(rate: Any, fit: int) -> Any:
    return choose(at_most(0.0, rate), at_most(rate, HIGHEST[fit]), 0.0)


@_called
@_named_for_this_process
def _monthly_in_general(rate: Any) -> Any:
    """Return the monthly rates for any annual rates. No lane's result depends on the other lanes."""
    keep_apart()
    value, is_usual = _fitted(rate, USUAL), _within(rate, USUAL)
    if all_true(is_usual):
        return value
    value, is_fitted = choose(is_usual, value, _fitted(rate, WIDEST)), _within(rate, WIDEST)
    if all_true(is_fitted):
        return value
    return choose(is_fitted, value, subtract(1.0, power(subtract(1.0, smaller(rate, 1.0)), 1 / 12)))


@_inlined
def monthly(rate: Any) -> Any:
    return _fitted(rate, USUAL) if all_true(_within(rate, USUAL)) else _monthly_in_general(rate)


@_inlined
def fit_for(low: float, high: float) -> int:
    """Return the position of the shortest fit that covers all rates between these bounds, or -1."""
    if not (low >= 0 and high <= HIGHEST[WIDEST]):
        return -1
    fit = 0
    while high > HIGHEST[fit]:
        fit += 1
    return fit


@_inlined
def monthly_by(fit: int, rate: Any) -> Any:
    return _fitted(rate, fit) if fit >= 0 else _monthly_in_general(rate)


# Option prices need the normal distribution in the scenario loop, where the maths library would take one lane
# at a time. These are good to a few parts in 10^15 of the result, and give 0 in the tails beyond _FARTHEST.
_FARTHEST = 37.5

# Adding this rounds a number to a whole one, and leaves that, with an exponent's bias, in the lowest bits.
_ROUNDER = 1.5 * 2**52 + 1023
_LOG_2, _LOG_2_REST = 0.6931471805599453, 2.3190468138462996e-17

# Each polynomial has its highest power first. The first is the Taylor series of exp, scaled to a density.
_EXP = [1 / math.factorial(power) / math.sqrt(2 * math.pi) for power in reversed(range(14))]

# This is a Chebyshev fit of (z + 5) * (1 - cdf(z)) / pdf(z), in (z - 5) / (z + 5), for z from 0 to 38.
_MILLS_RATIO = (
    -3.3443658510258314e-08, -1.232140016721601e-07, 1.5293120782007752e-07, 1.051981930133702e-06,
    -9.05297625867078e-07, -6.933092115786586e-06, 1.0019672549726785e-05, 4.1817409722057215e-05,
    -0.00012475271006686268, -0.00014883613540486875, 0.00136586304815678, -0.001999961045500579,
    -0.007503283339665263, 0.05212550227901955, -0.1732547340495869, 0.41364471574162526,
    -0.7859110755477884, 1.2415470615736433, -1.6678665951889478, 1.9280810471531586,
)  # fmt: skip


def _number(value: float, like: Any) -> Any:
    return constant(DOUBLE, value, like)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm("llvm.fma", builder, a, b, c)


def _polynomial(builder: Any, terms: Any, x: Any) -> Any:
    value = _number(terms[0], x)
    for term in terms[1:]:
        value = _fma(builder, value, x, _number(term, x))
    return value


def _unless_far(builder: Any, z: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", z, _number(_FARTHEST, z)), _number(0, z), value)


def _pdf(builder: Any, x: Any) -> Any:
    """Write -x^2 / 2 as n * log(2) + rest. The density is then 2^n times a short series in the rest."""
    half = builder.fmul(x, _number(-0.5, x))
    rounded = _fma(builder, builder.fmul(half, x), _number(1 / _LOG_2, x), _number(_ROUNDER, x))
    n = builder.fsub(rounded, _number(_ROUNDER, x))
    # The square and the multiple of log(2) are each kept exactly, as a rounded product and its error.
    multiple = builder.fmul(n, _number(-_LOG_2, x))
    error = _fma(builder, n, _number(-_LOG_2, x), builder.fneg(multiple))
    rest = builder.fadd(_fma(builder, half, x, multiple), _fma(builder, n, _number(-_LOG_2_REST, x), error))
    bits = builder.bitcast(rounded, shaped(ir.IntType(64), x))
    power = builder.bitcast(builder.shl(bits, constant(ir.IntType(64), 52, x)), x.type)
    density = builder.fmul(_polynomial(builder, _EXP, rest), power)
    return _unless_far(builder, call_llvm("llvm.fabs", builder, x), density)


def _cdf(builder: Any, x: Any) -> Any:
    z = call_llvm("llvm.fabs", builder, x)
    inverse = builder.fdiv(_number(1, x), builder.fadd(z, _number(5, x)))
    ratio = _polynomial(builder, _MILLS_RATIO, _fma(builder, inverse, _number(-10, x), _number(1, x)))
    tail = builder.fmul(builder.fmul(ratio, inverse), _pdf(builder, z))
    is_negative = builder.fcmp_ordered("<", x, _number(0, x))
    return builder.select(is_negative, tail, builder.fsub(_number(1, x), tail))


normal_pdf, normal_cdf = in_each_lane(_pdf), in_each_lane(_cdf)


# A kernel adds up the bits of rounded amounts, and takes these off for each of them after its loops.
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
            limb = call_llvm("llvm.vector.reduce.add", builder, limb, gives=_LIMB)
        write(builder, totals, at, builder.add(read(builder, totals, at, limb.type), limb))


def _flag(builder: Any, flags: Any, at: Any, amount: Any) -> None:
    """An amount that is NaN, or 2^47 or more in size, changes the sign or the exponent of COARSE."""
    bits = builder.bitcast(_rounded(builder, amount), shaped(_LIMB, amount))
    top = builder.trunc(builder.lshr(bits, constant(_LIMB, 48, amount)), shaped(_FLAG, amount))
    changed = builder.xor(top, constant(_FLAG, COARSE_BIAS >> 48, amount))
    write(builder, flags, at, builder.or_(read(builder, flags, at, changed.type), changed))


add_exactly = instruction(partial(_add, together=False))  # Each lane has a total of its own.
add_together = instruction(partial(_add, together=True))  # All the lanes go into one total.
flag_if_inexact = instruction(_flag)

FLAGGED = 2**4
"""A flag of this or more marks an inexact amount. The lowest four bits belong to the mantissa."""
