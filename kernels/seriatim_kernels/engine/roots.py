"""The monthly rate that compounds to an annual one, 1 - (1 - rate)^(1/12), in a form that vectorises.

The result depends on the rate alone, never on its neighbours in the lanes or on the path taken here.
"""

import math
from typing import Any

from seriatim_kernels.engine.arithmetic import CALLED, INLINED, bits, choose, fma, njit, smaller

# Chebyshev fits of monthly(rate) / rate from 0 to these rates, good to 5e-14 of it.
USUAL_RATE, HIGH_RATE = 0.2, 0.6
USUAL_FIT = (
    0.08333333333333025, 0.03819444444752391, 0.024402005667084715, 0.017793161586446803,
    0.013936923006365353, 0.011440180816824358, 0.009446621227764886, 0.009734860131813588,
    0.0019061799028947638, 0.017352670854386798,
)  # fmt: skip
HIGH_FIT = (
    0.08333333333333291, 0.03819444444499881, 0.024402006050401524, 0.017793140204392273,
    0.013937458062350652, 0.011435228225002987, 0.009395802024888707, 0.011715417042506815,
    -0.024680302751677936, 0.23384469748905234, -1.219711284122999, 5.0776080139657624,
    -16.175894580320048, 39.72419845699044, -74.37860222375613, 104.41025220620466,
    -106.4434573185265, 74.55969496958859, -32.16505542454082, 6.481303447523225,
)  # fmt: skip


@njit(**INLINED)
def _fitted(rate: float, fit: tuple[float, ...]) -> Any:
    """Two terms at a time: half the wait on earlier results, and fewer constants to copy."""
    square, value = rate * rate, fma(fit[-1], rate, fit[-2])
    for power in range(len(fit) - 4, -1, -2):
        value = fma(value, square, fma(fit[power + 1], rate, fit[power]))
    return rate * value


@njit(**INLINED)
def monthly(rate: float) -> Any:
    return _fitted(rate, USUAL_FIT) if 0 <= rate <= USUAL_RATE else _monthly_if_unusual(rate)


@njit(**CALLED)
def _monthly_if_unusual(rate: float) -> Any:
    if USUAL_RATE < rate <= HIGH_RATE:
        return _fitted(rate, HIGH_FIT)
    return 1 - math.pow(1 - smaller(rate, 1.0), 1 / 12)


@njit(**CALLED)
def monthly_in_lanes(annual: Any, month: Any, lanes: int, low: float, high: float) -> None:
    """`low` and `high` bound the annual rates, so that the usual case needs no look at each."""
    for lane in range(lanes):
        month[lane] = _fitted(annual[lane], USUAL_FIT)
    if (low >= 0 and high <= USUAL_RATE) or _all_within(annual, lanes, USUAL_RATE):
        return
    for lane in range(lanes):
        month[lane] = choose(annual[lane] > USUAL_RATE, _fitted(annual[lane], HIGH_FIT), month[lane])
    if (low >= 0 and high <= HIGH_RATE) or _all_within(annual, lanes, HIGH_RATE):
        return
    for lane in range(lanes):
        if not 0 <= annual[lane] <= HIGH_RATE:
            month[lane] = _monthly_if_unusual(annual[lane])


@njit(**INLINED)
def _all_within(rates: Any, lanes: int, high: float) -> Any:
    """The top two bits show a rate that is negative or too high, more cheaply than comparing would."""
    offset, seen = 2**62 - 1 - bits(high), 0
    for lane in range(lanes):
        seen |= bits(rates[lane]) + offset
    return seen >> 62 == 0
