"""The CPU time of five Greeks, beside a valuation and beside JAX's own differentiation.

python benchmarks/greeks.py                   # the demo's variable annuities
python benchmarks/greeks.py --jax             # the annuity that JAX projects too; it needs the bench extra
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import seriatim
from quick_mode import annuity_block

DESK = ["equity", "account_fee", "lapse_rate", "mortality_multiplier", "yields"]
SHARED = ["premium", "face_amount", "lapse_rate", "mortality_multiplier", "maintenance_expense"]


def timed(label: str, work: Callable[[], Any], valuation: float | None = None) -> tuple[Any, float]:
    """Do the work twice, and print its CPU time with and without compiling."""
    seconds = []
    for _ in range(2):
        started = time.process_time()
        found = work()
        seconds.append(time.process_time() - started)
    ratio = f"{seconds[1] / valuation:6.2f} valuations" if valuation else ""
    print(f"{label:<40}{seconds[1]:7.2f} s (first call {seconds[0]:6.2f} s){ratio}", flush=True)
    return found, seconds[1]


def desk(policies: int, scenarios: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        block = annuity_block(Path(folder), policies, scenarios)
        run, valuation = timed("A valuation", partial(seriatim.value, block, progress=False))
        greeks = partial(seriatim.greeks, run, DESK, progress=False)
        found, _ = timed("Five inputs", greeks, valuation)
        timed("Five inputs, by issue age", partial(greeks, by="issue_age"), valuation)
        timed("Five inputs, on the mean", partial(greeks, level=0), valuation)
        differences, _ = timed(
            "Five inputs, by differences", partial(greeks, method="differences"), valuation
        )
    print(found.with_columns(differences=differences["derivative"]))


def beside_jax(policies: int, scenarios: int) -> None:
    import jax

    import lifelib_models
    from baselines import annuity_jax, roots
    from baselines.annuity_inputs import annuities_of

    block = lifelib_models.annuity(lifelib_models.annuity_projection(policies, scenarios))
    block = block.replace(segments={"variable_annuity": {"standard": "pv"}})
    run, valuation = timed("A valuation", partial(seriatim.value, block, progress=False))
    found, _ = timed("Seriatim", partial(seriatim.greeks, run, SHARED, progress=False), valuation)

    # JAX too is given only the tail's scenarios, and the faster twelfth root.
    arrays, tail = annuities_of(block), seriatim.tail_scenarios(run)
    arrays = arrays._replace(returns=arrays.returns[:, tail["scenario"].to_numpy() - 1])
    weights = -np.outer(1.01 ** (-np.arange(len(arrays.returns) + 1) / 6), tail["weight"])
    annual_deaths = 1 - (1 - arrays.death_rate) ** 12

    def cte(factors: jax.Array) -> jax.Array:
        moved = arrays._replace(
            deposit=factors[0] * arrays.deposit,
            face=factors[1] * arrays.face,
            lapse_rate=factors[2] * arrays.lapse_rate,
            death_rate=roots.by_power(factors[3] * annual_deaths),
            expense=factors[4] * arrays.expense,
        )
        return (weights * annuity_jax.project(moved, roots.by_polynomial)).sum() + moved.issue_costs

    for label, differentiate in (("JAX, forward mode", jax.jacfwd), ("JAX, reverse mode", jax.grad)):
        gradient = jax.jit(differentiate(cte))
        theirs, _ = timed(label, lambda gradient=gradient: np.array(gradient(np.ones(5))), valuation)
        difference = abs(theirs / found["derivative"].to_numpy() - 1).max()
        print(f"  The greatest relative difference from Seriatim is {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--policies", type=int, default=20_000)
    parser.add_argument("--scenarios", type=int, default=1_000)
    parser.add_argument("--jax", action="store_true")
    given = parser.parse_args()
    (beside_jax if given.jax else desk)(given.policies, given.scenarios)
