"""The CPU time that one core takes for each kind of net premium reserve, without any projection.

python benchmarks/net_premiums.py --policies 1000000
"""

import argparse
import tempfile
import time
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

import seriatim
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.projection.model import Model
from seriatim.standards.net_premiums import net_premium_reserves

SHARED = {
    "mortality_table": "cso",
    "premium": 2000,
    "premium_mode": "annual",
    "lapse_rate": 0.04,
    "npr": {"mortality_table": "cso", "interest": 0.035},
}
PLANS = {
    "term": {"term_years": 20},
    "whole_life": {"cash_value": [0, 10, 20]},
    "universal_life": {
        **{"term_years": 999, "account_value": 5000, "credited_rate": 0.04, "guaranteed_rate": 0.02},
        **{"coi_multiplier": 1, "policy_charge": 8, "premium_load": 0.1},
        "shadow": {"account": 9000, "interest": 0.05, "coi_multiplier": 0.7, "lapse_rate": 0},
    },
}


def seconds(product: str, policies: int, folder: Path) -> float:
    random, number = np.random.default_rng(1), pl.int_range(policies)
    inforce = pl.select(
        policy_id=number.cast(pl.String),
        issue_date=date(2017, 1, 1) + pl.duration(days=pl.Series(random.integers(0, 3650, policies))),
        issue_age=pl.Series(random.integers(25, 76, policies)),
        face_amount=pl.Series(random.integers(50, 1000, policies) * 1000),
    )
    valuation = seriatim.Valuation(
        valuation_date="2026-12-31",
        inforce=inforce,
        scenarios={"arrays": {"ust_1y": np.full((1, 1200), 0.04)}},
        mortality_tables={"cso": "soa:3291"},
        plans={product: {"product": product} | SHARED | PLANS[product]},
    )
    block = check_block(valuation, folder)
    model, batches = Model.of(block.basis, block.rates, block.scenarios), list(typed_batches(block.extracts))
    net_premium_reserves(model, batches[0].head(8192), [])  # This compiles the kernels.
    start = time.process_time()
    for batch in batches:
        net_premium_reserves(model, batch, [])
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=1_000_000)
    count = parser.parse_args().policies
    for name in PLANS:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {1e6 * seconds(name, count, Path(scratch)) / count:.1f} s for a million policies")
