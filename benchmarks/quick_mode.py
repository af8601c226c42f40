"""Quick mode on the demo's variable annuities: how long it takes, and how near it comes to the full run.

python benchmarks/quick_mode.py                                   # 1,000,000 policies, estimate only
python benchmarks/quick_mode.py --seeds 20 --full                 # and against the full run
python benchmarks/quick_mode.py --policies 60000 --scenarios 100 --seeds 200 --full
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import seriatim
from seriatim.examples.synthetic import annuity_policies


def annuity_block(folder: Path, policies: int, scenarios: int) -> seriatim.Valuation:
    demo = seriatim.Valuation.read(seriatim.write_demo(folder, scale=0))
    annuity_policies(policies, np.random.default_rng(1)).write_parquet(demo.inforce, row_group_size=50_000)
    return demo.replace(
        scenarios=demo.scenarios.model_copy(update={"count": scenarios}),
        plans={"annuity": demo.plans["annuity"]},
        segments={"variable_annuity": demo.segments["variable_annuity"]},
        mortality_tables={name: demo.mortality_tables[name] for name in ("iam_m", "iam_f")},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--policies", type=int, default=1_000_000)
    parser.add_argument("--scenarios", type=int, default=1_000)
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="also value every policy, and compare")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        block = annuity_block(Path(folder), given.policies, given.scenarios)
        estimates, wall, cpu = [], [], []
        for seed in range(given.seeds):
            started, used = time.perf_counter(), time.process_time()
            estimates.append(seriatim.estimate(block, given.sample, seed, progress=False))
            wall.append(time.perf_counter() - started)
            cpu.append(time.process_time() - used)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        full = seriatim.value(block).stochastic_reserve if given.full else None

    reserves = np.array([estimate.estimated_reserve for estimate in estimates])
    margins = np.array([estimate.high for estimate in estimates]) - reserves
    excess = (reserves.mean() if full is None else full) - estimates[0].cash_value
    print(f"{given.policies:,} policies, {given.scenarios:,} scenarios, {given.seeds} seeds")
    print(f"Median {statistics.median(wall):.1f} s, {statistics.median(cpu):.1f} s of CPU")
    print(f"The first took {wall[0]:.1f} s. Peak memory {peak:.2f} GB")
    print(f"Excess over cash value {excess:,.0f}, which is {excess / reserves.mean():.2%} of the reserve")
    print(f"Mean half-width of the 95% interval: {margins.mean() / excess:.2%} of the excess")
    if full is not None:
        errors = (reserves - full) / excess
        print(f"Error: mean {errors.mean():+.2%}, root mean square {np.sqrt(np.mean(errors**2)):.2%}")
        print(f"Within 2% of the excess: {np.sum(abs(errors) <= 0.02)} of {given.seeds}")
        print(f"Intervals that cover it: {np.sum(abs(reserves - full) <= margins)} of {given.seeds}")


if __name__ == "__main__":
    main()
