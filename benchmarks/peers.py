"""Seriatim and its peers on the same inputs: checks that the answers agree, and prints ratios of CPU time.

    python benchmarks/peers.py [annuity] [withdrawal] [universal] [indexed] [term] [--scale 0.1]

Seriatim is timed from checking its inputs to writing its run; a peer, on its projection alone. Nobody is
charged for compiling.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import lifelib_models
import seriatim
from baselines import (
    annuity_c,
    annuity_heavylight,
    annuity_jax,
    annuity_numpy,
    guarantees,
    guarantees_jax,
    plans,
    roots,
    term_c,
    term_jax,
)
from baselines import indexed as indexed_annuities
from baselines.annuity_inputs import MONTHS, annuities_of
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.extract import BATCH_ROWS, content_hash
from seriatim.products import variable_annuity
from seriatim.projection.model import Model
from seriatim_kernels.products.variable_annuity import lapse_dynamically
from vectorised import vector_instructions

SCENARIOS = 1000
AGREEMENT = 1e-9


class Race:
    """Seriatim runs first, and each peer is measured against it."""

    def __init__(self, title: str, ours: Callable[[], Any], cells: int) -> None:
        print(f"\n{title}\n{'':44}{'CPU s':>8}{'ns a cell':>11}{'x Seriatim':>12}{'differs by':>12}")
        self.answer, seconds = timed(ours)
        self.cells, self.per_cell = cells, seconds / cells
        print(f"{'Seriatim':44}{seconds:8.1f}{1e9 * self.per_cell:11.2f}{1:12.2f}", flush=True)

    def against(
        self, name: str, peer: Callable[[], Any], cells: int | None = None, answer: Any = None
    ) -> None:
        theirs, seconds = timed(peer)
        ours = self.answer if answer is None else answer
        gap, per_cell = np.abs(theirs - ours).max() / np.abs(ours).max(), seconds / (cells or self.cells)
        ratio = per_cell / self.per_cell
        print(f"{name:44}{seconds:8.1f}{1e9 * per_cell:11.2f}{ratio:12.2f}{gap:12.0e}", flush=True)
        if not gap < AGREEMENT:
            raise SystemExit(f"{name} does not agree with Seriatim.")


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def net_cashflow(valuation: seriatim.Valuation) -> np.ndarray:
    flows = seriatim.value(valuation, progress=False).cashflows
    return flows["net_cashflow"].to_numpy().reshape(flows["scenario"].n_unique(), -1).T


def own_lapse_rule(policy: Any, month: Any, state: Any) -> None:
    rule = policy.dynamic_lapse
    factor = rule.floor
    if state.account_mid_month > 0:
        factor = 1 - rule.slope * (policy.face_amount / state.account_mid_month - rule.threshold)
        factor = min(max(factor, rule.floor), rule.cap)
    state.lapse_rate = seriatim.monthly(policy.lapse_rate * factor)


def annuity(scale: float) -> None:
    policies, few = 20 * max(1, round(1000 * scale)), 20 * max(1, round(3 * scale))
    lifelib = lifelib_models.annuity_projection(few, SCENARIOS)
    small = lifelib_models.annuity(lifelib)
    inforce = small.inforce.sample(policies, with_replacement=True, seed=1).drop("policy_id")
    valuation = small.replace(inforce=inforce.with_row_index("policy_id"))
    own = variable_annuity.replace(lapse_dynamically, with_=own_lapse_rule)
    own_plans = {"annuity": lifelib_models.ANNUITY_PLAN | {"product": own}}
    small_answer, block = net_cashflow(small), annuities_of(valuation)
    net_cashflow(small.replace(plans=own_plans))
    annuity_c.net_cashflow(annuities_of(small))

    def by_lifelib() -> np.ndarray:
        return np.array(
            [lifelib.net_cf(t).to_numpy().reshape(few, -1).sum(axis=0) for t in range(MONTHS + 1)]
        )

    title = f"Variable annuity with dynamic lapse: {policies:,} policies, {SCENARIOS:,} scenarios, 10 years"
    race = Race(title, partial(net_cashflow, valuation), policies * SCENARIOS * MONTHS)
    race.against(
        "Seriatim, a user's own lapse rule", partial(net_cashflow, valuation.replace(plans=own_plans))
    )
    race.against("C, by hand", partial(annuity_c.net_cashflow, block))
    race.against("JAX", annuity_jax.compiled(block, roots.by_power))
    race.against(
        "JAX, with Seriatim's polynomial for the root", annuity_jax.compiled(block, roots.by_polynomial)
    )
    race.against("NumPy", partial(annuity_numpy.net_cashflow, block))
    race.against("heavylight", partial(annuity_heavylight.net_cashflow, block))
    race.against(f"lifelib, on {few} policies", by_lifelib, few * SCENARIOS * MONTHS, small_answer)


def term(scale: float) -> None:
    lifelib = lifelib_models.read_projection("basiclife/BasicTerm_ME")
    once, copies = lifelib_models.basic_term(lifelib), max(1, round(1000 * scale))
    rates = seriatim.load_mortality_table(once.mortality_tables["sample"]).rates
    discount, small = np.asarray(lifelib.disc_factors()), seriatim.value(once, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inforce.parquet")
        once.inforce.write_parquet(path)
        for peer in (term_jax, term_c):
            peer.present_value(path, rates, discount)
        rows = pl.concat([once.inforce.lazy()] * copies).with_columns(
            policy_id=pl.row_index().cast(pl.String)
        )
        rows.sink_parquet(path, row_group_size=100_000)

        title = f"lifelib's BasicTerm_ME: {10_000 * copies:,} rows, one scenario, from Parquet to its total"
        valuation, cells = once.replace(inforce=path), small.manifest.cells
        race = Race(
            title, lambda: -seriatim.value(valuation, progress=False).stochastic_reserve, copies * cells
        )
        race.against("JAX", partial(term_jax.present_value, path, rates, discount))
        race.against("C, by hand", partial(term_c.present_value, path, rates, discount))
        race.against(
            "C, with hashes and unique ids", partial(term_c.audited_present_value, path, rates, discount)
        )
        show_least_work(valuation, Path(folder), race.per_cell * race.cells)
    lifelib.clear_all()
    race.against(
        "lifelib, on 10,000 rows", lambda: lifelib.pv_net_cf().sum(), cells, -small.stochastic_reserve
    )


def show_least_work(valuation: seriatim.Valuation, scratch: Path, whole: float) -> None:
    """Print the parts of Seriatim's time that would remain if rules, scheduling and writing were free."""
    block = check_block(valuation, scratch)
    model, [extract] = Model.of(block.basis, block.rates, block.scenarios), block.extracts
    reading = projecting = 0.0
    for offset in range(0, extract.rows, BATCH_ROWS):
        cells, seconds = timed(partial(extract.read, offset, BATCH_ROWS))
        reading += 2 * (seconds + timed(partial(content_hash, cells))[1])
        projecting += timed(partial(model.totals, cells, model.measures(detail=False)))[1]
    parts = {"reading and hashing, twice": reading, "resolving, arranging, kernel": projecting}
    for name, seconds in parts.items():
        print(f"{'Seriatim: ' + name:44}{seconds:8.1f}{'':11}{seconds / whole:12.2f}", flush=True)


def with_guarantee(title: str, plan: dict, arrays: Callable, month: Callable, scale: float) -> None:
    policies = 20 * max(1, round(250 * scale))
    valuation = guarantees.valuation_of(plan, policies, SCENARIOS)
    small = seriatim.value(valuation.replace(inforce=valuation.inforce.head(1)), progress=False)
    title = (
        f"{title}: {policies:,} policies, {SCENARIOS:,} scenarios, 30 years;\n{vector_instructions(small)}"
    )
    race = Race(title, partial(net_cashflow, valuation), policies * SCENARIOS * plans.MONTHS)
    race.against("JAX", guarantees_jax.compiled(month, *arrays(valuation)))


def withdrawal(scale: float) -> None:
    model = plans.WITHDRAWAL, guarantees.withdrawal_arrays, guarantees_jax.withdrawal_month
    with_guarantee("Lifetime withdrawal benefit", *model, scale)


def universal(scale: float) -> None:
    model = plans.UNIVERSAL, guarantees.universal_arrays, guarantees_jax.universal_month
    with_guarantee("Universal life with a secondary guarantee", *model, scale)


def indexed(scale: float) -> None:
    model = indexed_annuities.PLAN, indexed_annuities.arrays, indexed_annuities.month
    with_guarantee("Indexed annuity with an income rider", *model, scale)


RACES = {race.__name__: race for race in (annuity, withdrawal, universal, indexed, term)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="*", metavar="|".join(RACES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of policies")
    arguments = parser.parse_args()
    for name in arguments.races or RACES:
        RACES[name](arguments.scale)
