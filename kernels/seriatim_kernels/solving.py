"""Finding the starting assets that leave no shortfall."""

from collections.abc import Callable

import numpy as np

from seriatim_kernels.assets import Floats

SOLVED_TO = 1e-13


def solve_assets(shortfall_on: Callable[[Floats], Floats], count: int = 1) -> Floats:
    """Solves `count` separate problems at once. A shortfall is a present value, and falls as assets rise.

    It is nearly straight, which suits false position (in its Illinois form).
    """
    other = np.zeros(count)
    latest = other_shortfall = shortfall_on(other)
    shortfall = shortfall_on(latest)
    while (farther := shortfall * np.sign(latest) > SOLVED_TO * abs(latest)).any():
        other, other_shortfall = np.where(farther, [latest, shortfall], [other, other_shortfall])
        latest = np.where(farther, 2 * latest, latest)
        shortfall = shortfall_on(latest)
    while True:
        middle = (latest + other) / 2
        unsolved = (abs(shortfall) > SOLVED_TO * abs(latest)) & (middle != latest) & (middle != other)
        if not unsolved.any():
            return latest
        guess = latest - shortfall * (latest - other) / np.where(unsolved, shortfall - other_shortfall, 1)
        between = (np.minimum(latest, other) < guess) & (guess < np.maximum(latest, other))
        guess = np.where(unsolved, np.where(between, guess, middle), latest)
        found = shortfall_on(guess)
        same_side = (found > 0) == (shortfall > 0)
        other, other_shortfall = np.where(same_side, [other, other_shortfall / 2], [latest, shortfall])
        latest, shortfall = guess, found
