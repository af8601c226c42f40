"""The operations that formulas are made of, and what each means. Every back end must agree with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    operands: int
    evaluate: Callable[..., Any]
    """It takes NumPy arrays. As in IEEE 754, it gives NaN or infinity where Python would raise."""


OPERATIONS = {
    "negate": Operation(1, np.negative),
    "absolute": Operation(1, np.abs),
    "floor": Operation(1, np.floor),
    "exp": Operation(1, np.exp),
    "log": Operation(1, np.log),
    "sqrt": Operation(1, np.sqrt),
    "monthly": Operation(1, lambda rate: 1 - (1 - np.minimum(rate, 1)) ** (1 / 12)),
    "add": Operation(2, np.add),
    "subtract": Operation(2, np.subtract),
    "multiply": Operation(2, np.multiply),
    "divide": Operation(2, np.divide),
    "power": Operation(2, np.power),
    # Python's // and %, and then quicker forms that equal them if the divisor is a whole number.
    "floor_divide": Operation(2, np.floor_divide),
    "modulo": Operation(2, np.mod),
    "quotient": Operation(2, lambda a, b: np.floor(a / b)),
    "remainder": Operation(2, lambda a, b: a - b * np.floor(a / b)),
    # Unlike Python's max and min, these pass a NaN on, so that it is caught.
    "larger": Operation(2, np.maximum),
    "smaller": Operation(2, np.minimum),
    # Truth is 1 or 0.
    "less": Operation(2, lambda a, b: 1.0 * (a < b)),
    "at_most": Operation(2, lambda a, b: 1.0 * (a <= b)),
    "equal": Operation(2, lambda a, b: 1.0 * (a == b)),
    "unequal": Operation(2, lambda a, b: 1.0 * (a != b)),
    "choose": Operation(3, lambda condition, if_true, if_false: np.where(condition != 0, if_true, if_false)),
    # A back end may round this once or twice.
    "multiply_add": Operation(3, lambda a, b, c: a * b + c),
}


COMPARISONS = ("less", "at_most", "equal", "unequal")
