"""Adding an amount to exact totals from inside a kernel, and noticing one that cannot be added."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from seriatim_kernels.engine.vectors import DOUBLE, call_llvm, constant, instruction, read, shaped, write
from seriatim_kernels.exact import COARSE_BITS, FINE_BITS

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
            limb = call_llvm(builder, "vector.reduce.add", limb, gives=_LIMB)
        write(builder, totals, at, builder.add(read(builder, totals, at, limb.type), limb))


def _flag(builder: Any, flags: Any, at: Any, amount: Any) -> None:
    """An amount that is NaN, or 2^47 or more in size, changes the sign or the exponent of COARSE."""
    bits = builder.bitcast(_rounded(builder, amount), shaped(_LIMB, amount))
    top = builder.trunc(builder.lshr(bits, constant(_LIMB, 48, amount)), shaped(_FLAG, amount))
    changed = builder.xor(top, constant(_FLAG, COARSE_BIAS >> 48, amount))
    write(builder, flags, at, builder.or_(read(builder, flags, at, changed.type), changed))


add_exactly = instruction(4, partial(_add, together=False), lambda *_: types.none)
"""Each lane to a total of its own."""
add_together = instruction(4, partial(_add, together=True), lambda *_: types.none)
"""All of a vector's lanes to one total."""
flag_if_inexact = instruction(3, _flag, lambda *_: types.none)


def is_flagged(flags: NDArray[np.uint16]) -> NDArray[np.bool_]:
    return flags >= 2**4  # the lowest four bits are the mantissa's
