"""Two ways for JAX to turn an annual rate into a monthly one."""

import jax
import numpy as np


def by_power(rate: jax.Array) -> jax.Array:
    return 1 - (1 - rate) ** (1 / 12)


_FIT = np.polynomial.Chebyshev.interpolate(lambda r: -np.expm1(np.log1p(-r) / 12) / r, 9, domain=[1e-12, 0.2])
_COEFFICIENTS = _FIT.convert(kind=np.polynomial.Polynomial).coef


def by_polynomial(rate: jax.Array) -> jax.Array:
    """Seriatim's way with the twelfth root, without its care for annual rates above 0.2."""
    value = _COEFFICIENTS[-1]
    for coefficient in _COEFFICIENTS[-2::-1]:
        value = value * rate + coefficient
    return value * rate
