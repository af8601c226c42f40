"""Calls annuity.c, a block of scenarios at a time."""

import ctypes

import numpy as np

from baselines.annuity_inputs import CAP, FLOOR, INTERCEPT, KEPT, MONTHS, SLOPE, Annuities
from baselines.c_library import library
from seriatim_kernels.backends.cpu.arithmetic import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.backends.roots import FITS
from seriatim_kernels.exact import ExactSums

LANES = 256


def net_cashflow(block: Annuities) -> np.ndarray:
    policies, columns = len(block.face), []
    given = [block.deposit, block.face, block.death_rate.T, block.lapse_rate, block.surrender_charge]
    given += [block.expense, [1 - KEPT, INTERCEPT, SLOPE, FLOOR, CAP], np.concatenate(list(FITS.values()))]
    given = [np.ascontiguousarray(array) for array in given]
    for first in range(0, block.returns.shape[1], LANES):
        returns = block.returns[:, first : first + LANES]
        lanes = returns.shape[1]
        returns = np.pad(returns, ((0, 0), (0, LANES - lanes)))
        sums = np.zeros((MONTHS + 1 + MONTHS // 12, 2, LANES), np.int64)
        arrays = (array.ctypes for array in (*given, returns, sums))
        if library("annuity.c").project(ctypes.c_long(policies), ctypes.c_long(lanes), *arrays):
            raise OverflowError
        sums = sums[: MONTHS + 1] - policies * np.array([[COARSE_BIAS], [FINE_BIAS]])
        columns.append(ExactSums.carried(sums[:, 0, :lanes], sums[:, 1, :lanes]).floats())
    total = np.hstack(columns)
    total[0] -= block.issue_costs
    return total
