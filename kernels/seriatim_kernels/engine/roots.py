"""The monthly rate that compounds to an annual one, 1 - (1 - rate)^(1/12), in a form that vectorises.

The result depends on the rate and its own bounds, never on its neighbours in the lanes.
"""

from typing import Any

import numpy as np

from seriatim_kernels.engine.arithmetic import (
    CALLED,
    INLINED,
    at_most,
    choose,
    multiply,
    multiply_add,
    named_for_this_process,
    njit,
    power,
    smaller,
    subtract,
)
from seriatim_kernels.engine.vectors import WIDTH, all_true, keep_apart, load_like

# Chebyshev fits of monthly(rate) / rate, from 0 up to each rate, good to 5e-14 of it. Lowest power first.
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
# Each term is there once for each lane, as loading it leaves free the units that copying it would use.
_TERMS = np.repeat([term for fit in FITS.values() for term in reversed(fit)], WIDTH)


@njit(**INLINED)
def _fitted(rate: Any, fit: int) -> Any:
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
@named_for_this_process
def _monthly_if_any(rate: Any) -> Any:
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
    return _fitted(rate, _USUAL) if all_true(_within(rate, _USUAL)) else _monthly_if_any(rate)


@njit(**INLINED)
def fit_for(low: float, high: float) -> int:
    """The shortest that covers all rates between these bounds, or -1."""
    if not (low >= 0 and high <= _HIGHEST[_WIDEST]):
        return -1
    fit = 0
    while high > _HIGHEST[fit]:
        fit += 1
    return fit


@njit(**INLINED)
def monthly_by(fit: int, rate: Any) -> Any:
    return _fitted(rate, fit) if fit >= 0 else _monthly_if_any(rate)
