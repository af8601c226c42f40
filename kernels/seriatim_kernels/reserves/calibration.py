"""Calibrate a sample's weights by raking, so that its totals match those of the whole block."""

import numpy as np

from seriatim_kernels.assets.accounts import Floats

ROWS_FOR_A_TOTAL = 6  # With fewer rows than this for each total, a few of them would take all the weight.
WIDEST_FACTOR = 20  # A fit that moves a weight by more than this, either way, is fitting noise.
MOST_STEPS, TOLERANCE, NEGLIGIBLE = 40, 1e-9, 1e-9


def calibrate(figures: Floats, sizes: Floats, totals: Floats, ranks: Floats) -> Floats:
    """Return a positive factor for each row, as near to 1 as will make its figures add up to the totals.

    `figures` is by row and total, and nearness is relative entropy in proportion to `sizes`. Totals that move
    together are matched as their principal components, in which each counts by its rank. The least of those
    are given up where the rows are too few, or the factors would be too uneven.
    """
    shares = sizes / sizes.sum()
    per_unit = figures / shares[:, None]
    scales = np.sqrt(shares @ per_unit**2)
    scales = np.divide(ranks, scales, np.zeros(len(scales)), where=scales > 0)
    _, spreads, axes = np.linalg.svd(np.sqrt(shares)[:, None] * per_unit * scales, full_matrices=False)
    count = min(int(np.sum(spreads > NEGLIGIBLE * spreads[0])), max(len(sizes) // ROWS_FOR_A_TOTAL, 1))
    while count:
        components = scales[:, None] * axes[:count].T / spreads[:count]
        factors = _raked(per_unit @ components, shares, totals @ components)
        if factors is not None and 1 / WIDEST_FACTOR < factors.min() <= factors.max() < WIDEST_FACTOR:
            return factors
        count = count * 3 // 4
    return np.ones(len(sizes))


def _raked(figures: Floats, shares: Floats, means: Floats) -> Floats | None:
    """Return factors of the form exp(figures @ slopes), by Newton's method, or None if there are none."""
    slopes = np.zeros(len(means))
    for _ in range(MOST_STEPS):
        factors: Floats = np.exp(figures @ slopes)
        gap = means - (shares * factors) @ figures
        if abs(gap).max() < TOLERANCE:
            return factors
        step = np.linalg.lstsq((figures.T * (shares * factors)) @ figures, gap)[0]
        slopes += step / max(abs(figures @ step).max(), 1)  # No factor changes by more than e at a time.
    return None
