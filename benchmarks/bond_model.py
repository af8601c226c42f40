"""The time and memory that solving one segment's bonds takes, on 10,000 scenarios of 100 years.

With `--sell`, the account meets each year's shortfall by selling bonds.
"""

import resource
import sys
import time
from dataclasses import replace

import numpy as np

from seriatim_kernels.assets.accounts import bond_equivalent_growth
from seriatim_kernels.assets.bonds import BondAccount, Purchase
from seriatim_kernels.reserves.scenario_reserves import Liabilities, scenario_reserves

MONTHS, SCENARIOS = 1200, 10_000

if __name__ == "__main__":
    random = np.random.default_rng(1)
    yields = np.clip(0.04 + random.normal(0, 0.001, (MONTHS, SCENARIOS)).cumsum(axis=0), 0, 0.15)
    outgo = np.exp(-np.arange(MONTHS) / 150)[:, None] * random.normal(1e6, 2e5, (MONTHS, SCENARIOS))
    liabilities = Liabilities(-outgo, np.zeros((MONTHS // 12 + 1, 1)), np.zeros(1))

    started = time.process_time()
    ladder = [Purchase(12 * years, 1 / 3, bond_equivalent_growth(yields, 0.01) - 1) for years in (5, 10, 30)]
    account = BondAccount.of(ladder, bond_equivalent_growth(yields, 0.015), [], [])
    account = replace(account, sells="--sell" in sys.argv)
    solved = scenario_reserves("vm21", liabilities, account, yields, None, 0.0).starting_assets
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Assets of {solved:,.0f} in {seconds:.1f} CPU seconds and {peak / 1e6:.1f} GB")
