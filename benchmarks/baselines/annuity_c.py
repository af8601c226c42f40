"""Compiles annuity.c for this processor, and calls it."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from baselines.annuity_inputs import CAP, FLOOR, INTERCEPT, KEPT, MONTHS, SLOPE, Annuities
from seriatim_kernels.engine.arithmetic import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.engine.roots import USUAL_FIT
from seriatim_kernels.exact import ExactSums

LANES = 256


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "annuity.so")
        # Finite maths lets x86 vectorise fmin and fmax. It reorders nothing.
        flags = [
            "-O3",
            "-march=native",
            "-ffp-contract=off",
            "-ffinite-math-only",
            "-fno-trapping-math",
            "-shared",
            "-fPIC",
        ]
        subprocess.run(["cc", *flags, Path(__file__).with_name("annuity.c"), "-o", built, "-lm"], check=True)
        return ctypes.CDLL(str(built))


def net_cashflow(block: Annuities) -> np.ndarray:
    policies, columns = len(block.face), []
    given = [
        block.deposit,
        block.face,
        block.death_rate.T,
        block.lapse_rate,
        block.surrender_charge,
        block.expense,
    ]
    given = [
        np.ascontiguousarray(array) for array in (*given, [1 - KEPT, INTERCEPT, SLOPE, FLOOR, CAP], USUAL_FIT)
    ]
    for first in range(0, block.returns.shape[1], LANES):
        returns = block.returns[:, first : first + LANES]
        lanes = returns.shape[1]
        returns, sums = (
            np.pad(returns, ((0, 0), (0, LANES - lanes))),
            np.zeros((MONTHS + 1, 2, LANES), np.int64),
        )
        arrays = [*given, returns, sums]
        if _library().project(
            ctypes.c_long(policies), ctypes.c_long(lanes), *(array.ctypes for array in arrays)
        ):
            raise OverflowError
        sums -= policies * np.array([[COARSE_BIAS], [FINE_BIAS]])
        columns.append(ExactSums.carried(sums[:, 0, :lanes], sums[:, 1, :lanes]).floats())
    total = np.hstack(columns)
    total[0] -= block.issue_costs
    return total
