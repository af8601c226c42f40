"""Model points on the demo's variable annuities: their error, and what they and a forecast cost.

python benchmarks/model_points.py                                 # 100,000 policies on 1,000 scenarios
python benchmarks/model_points.py --policies 15000 --seeds 10
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import seriatim
from quick_mode import annuity_block
from seriatim.analysis.results import cash_value

AFTER_FALL = pl.col("account_value") * pl.when(fund="balanced").then(0.88).otherwise(0.8)
"""Equities fall 20%. They are 60% of the balanced fund, and all of the block's other funds."""


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, progress=False, **options), time.process_time() - started


def excesses(valuation: seriatim.Valuation) -> tuple[np.ndarray, float]:
    """Return the excess over cash value before and after the fall, and the CPU time of one valuation."""
    fallen = valuation.replace(inforce=valuation.inforce.with_columns(AFTER_FALL))
    runs, seconds = zip(*(timed(seriatim.value, each) for each in (valuation, fallen)), strict=True)
    return np.array([run.stochastic_reserve - cash_value(run, "variable_annuity") for run in runs]), min(
        seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--policies", type=int, default=100_000)
    parser.add_argument("--scenarios", type=int, default=1_000)
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        block = annuity_block(Path(folder), given.policies, given.scenarios)
        block = block.replace(inforce=pl.read_parquet(block.inforce))
        small = block.replace(inforce=block.inforce.head(300))
        seriatim.forecast(small, years=1, scenario=1, rows=200, progress=False)  # This compiles the kernels.
        exact, valuing = excesses(block)
        print(f"Valuation: {valuing:.1f} s of CPU. Excess {exact[0]:,.0f}, and {exact[1]:,.0f} fallen")
        for seed in range(given.seeds):
            points, seconds = timed(seriatim.compress, block, rows=given.rows, seed=seed)
            errors = excesses(points)[0] / exact - 1
            print(f"Seed {seed}: {seconds:.1f} s of CPU. Error {errors[0]:+.2%}, and {errors[1]:+.2%} fallen")
        _, seconds = timed(seriatim.forecast, block, years=5, scenario=1, rows=given.rows)
        print(f"A forecast of five years: {seconds:.1f} s of CPU, or {seconds / valuing:.2f} valuations")


if __name__ == "__main__":
    main()
