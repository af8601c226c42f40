"""Every back end finds the twelfth root, which turns an annual rate into a monthly one, in the same way.

A power is slow, so a kernel uses a polynomial if it can. Where the rate differs by scenario, the floor and
cap in the policy's own formula bound it, and choose the shortest polynomial that covers it in that month.
"""

from collections.abc import Callable

from seriatim_kernels.backends.expressions import Storage, operation_code
from seriatim_kernels.ir.operations import Family, Interval, Varies

# Each polynomial is a Chebyshev fit of monthly(rate) / rate from 0 up to its key, with a relative error below
# 5e-14. The lowest power comes first.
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

HIGHEST = tuple(FITS)

USUAL, WIDEST = HIGHEST.index(0.2), len(FITS) - 1
"""A rate without known bounds takes the first of these two fits that covers it, or else a power."""


def is_fitted(index: int, storage: Storage) -> bool:
    """Return whether the node is a twelfth root for which a polynomial is chosen in each month."""
    is_root = storage.formulas.nodes[index].family is Family.TWELFTH_ROOT
    return is_root and storage.layout.varies[index] == Varies.BY_SCENARIO


def bounds_code(rate: int, storage: Storage, value: Callable[[int], str]) -> dict[int, tuple[str, str]]:
    """Return the code of `low<index>` and `high<index>`, which bound each node of a rate over all scenarios.

    `value` gives the code of a node that the scenarios share. A NaN bound promises nothing.
    """
    found: dict[int, tuple[str, str]] = {}

    def interval(index: int) -> Interval:
        return Interval(f"low{index}", f"high{index}", storage.layout.varies[index] < Varies.BY_SCENARIO)

    def bound(index: int) -> None:
        node = storage.formulas.nodes[index]
        rule = node.rules.bounds if node.operands else None
        if interval(index).is_point:
            ends = value(index), value(index)
        elif rule and (by_rule := rule(operation_code, *map(interval, node.operands))):
            ends = by_rule
            for operand in node.operands[1:] if node.family is Family.BRANCH else node.operands:
                if operand not in found:
                    bound(operand)
        else:
            ends = "-INFINITY", "INFINITY"
        found[index] = ends

    bound(rate)
    return found
