"""A SIMD vector as a Numba type, with its loads and stores, and helpers that define operations on it.

LLVM splits each operation over however many registers the processor needs. Those run side by side, so a
long formula does not wait on its own results, and nothing is left to an auto-vectoriser's judgement.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 16
"""A vector has this many lanes."""

DOUBLE, INDEX = ir.DoubleType(), ir.IntType(32)


class Vector(types.Type):
    """The Numba type of WIDTH float64 numbers."""


VECTOR = Vector("vector")

register_model(Vector)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(DOUBLE, WIDTH))
)


def instruction(operands: int, emit: Callable[..., Any], gives: Callable[..., Any]) -> Any:
    """Return a function that kernels can call, and that is compiled in place to a few LLVM instructions.

    `gives` takes the operands' types and returns the result's. `emit` takes the builder and the operands'
    values. An array's value is the address of its first number, and it is indexed as if it were flat.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def plain(kind: Any, value: Any) -> Any:
            is_array = isinstance(kind, types.Array)
            return context.make_array(kind)(context, builder, value).data if is_array else value

        return emit(builder, *map(plain, signature.args, values))

    def typed(*kinds: Any) -> Any:
        return gives(*kinds)(*map(types.unliteral, kinds)), generate

    # Numba reads the number of operands from the function's own signature.
    typers = [
        lambda _: typed(),
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    ]
    return intrinsic(typers[operands])


def _widest(*kinds: Any) -> Any:
    return VECTOR if VECTOR in kinds else types.float64


def in_each_lane(operands: int, emit: Callable[..., Any]) -> Any:
    """Return an operation on numbers or vectors. A number beside a vector is broadcast to every lane."""

    def alike(builder: Any, *values: Any) -> Any:
        if any(map(is_vector, values)):
            values = tuple(_broadcast(builder, value) for value in values)
        return emit(builder, *values)

    return instruction(operands, alike, _widest)


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def shaped(kind: Any, like: Any) -> Any:
    """Return this LLVM type, or a vector of it if `like` is a vector."""
    return ir.VectorType(kind, WIDTH) if is_vector(like) else kind


def constant(kind: Any, number: float, like: Any) -> Any:
    return shaped(kind, like)([number] * WIDTH if is_vector(like) else number)


def _broadcast(builder: Any, value: Any) -> Any:
    if is_vector(value):
        return value
    empty = ir.VectorType(value.type, WIDTH)(None)
    first = builder.insert_element(empty, value, INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(INDEX, WIDTH)(None))


def call_llvm(builder: Any, name: str, *values: Any, gives: Any = None) -> Any:
    kind = values[0].type
    suffix = f"v{WIDTH}{kind.element.intrinsic_name}" if is_vector(values[0]) else kind.intrinsic_name
    shape = ir.FunctionType(gives or kind, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, f"{name}.{suffix}"), values)


def read(builder: Any, array: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(array, [at]), kind.as_pointer()), align=1)


def write(builder: Any, array: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(array, [at]), value.type.as_pointer()), align=1)


def _look_up(builder: Any, array: Any, at: Any) -> Any:
    def one(position: Any) -> Any:
        return builder.load(builder.gep(array, [position]))

    positions = builder.fptosi(at, shaped(ir.IntType(64), at))
    if not is_vector(at):
        return one(positions)
    found = at.type(None)
    for lane in map(INDEX, range(WIDTH)):
        found = builder.insert_element(found, one(builder.extract_element(positions, lane)), lane)
    return found


def _all_true(builder: Any, truths: Any) -> Any:
    bits = builder.fcmp_unordered("!=", truths, truths.type(None))
    return (
        call_llvm(builder, "llvm.vector.reduce.and", bits, gives=ir.IntType(1)) if is_vector(bits) else bits
    )


def _keep_apart(builder: Any) -> None:
    for attribute in ("noinline", "cold"):
        builder.function.attributes.add(attribute)


keep_apart = instruction(0, _keep_apart, lambda: types.none)
"""This marks a function as seldom called, so that it takes no registers from its callers' loops."""

broadcast = instruction(1, _broadcast, lambda _: VECTOR)

load = instruction(
    2, lambda builder, array, at: read(builder, array, at, ir.VectorType(DOUBLE, WIDTH)), lambda *_: VECTOR
)

load_like = instruction(3, lambda builder, array, at, like: read(builder, array, at, like.type), _widest)

store = instruction(3, write, lambda *_: types.none)

look_up = instruction(2, _look_up, _widest)
"""This reads the array at each lane's own position."""

all_true = instruction(1, _all_true, lambda _: types.boolean)
