"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from seriatim import storage
from seriatim.analysis.exhibit import ALL, Exhibit
from seriatim.analysis.results import standard_errors_for
from seriatim.analysis.runs import cells_of
from seriatim.analysis.sample_reserves import Sampler
from seriatim.analysis.sampling import draw
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.scratch import scratch_folder
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.own_products import checked_block

SAMPLE, SMALLEST_SAMPLE = 6_000, 200
LEAST_FOR_A_GROUP = 1_000
PILOT_SHARE = 0.15
MULTIPLE_WITHOUT_SCENARIOS = 20
"""A product that reads no scenario is projected once, so it can afford a larger sample."""
CONFIDENCE = 0.95


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate(Exhibit):
    """Not a run: it has no stochastic reserve, folder or digest, and cannot be reported or verified."""

    estimated_reserve: float
    low: float
    high: float
    """The 95% interval for what a full run on the same scenarios would give."""
    cash_value: float
    """Of the whole block, exactly."""


def estimate(
    valuation: Valuation | storage.Location, sample: int | None = None, seed: int = 0, **options: Any
) -> Estimate:
    """Check every row, then project about `sample` rows (6,000), shared among the products.

    The options are the cluster's, as for `value`.
    """
    cluster, sample = ClusterOptions.of(options), SAMPLE if sample is None else sample
    if not isinstance(sample, int | np.integer) or sample < SMALLEST_SAMPLE:
        raise InputError(f"sample is a number of rows, at least {SMALLEST_SAMPLE}, not {sample!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed is a whole number from 0, not {seed!r}.")
    with scratch_folder() as scratch:
        block = checked_block(as_valuation(valuation), scratch)
        sampler = Sampler(block, cells_of(block.extracts), cluster)
    random = np.random.default_rng(seed)
    each = max(sample // max(len(sampler.groups), 1), min(sample, LEAST_FOR_A_GROUP))
    counts = {
        group: each * (1 if group.reads_scenarios else MULTIPLE_WITHOUT_SCENARIOS) for group in sampler.groups
    }
    counts = {group: count for group, count in counts.items() if len(group) > count}

    pilots = {
        group: draw(group.sizes, random.random(len(group)), round(PILOT_SHARE * count), random)
        for group, count in counts.items()
    }
    figures = sampler.excess_over_cash_value(pilots)[1] if pilots else {}
    draws = {
        group: draw(group.sizes, group.forecast(pilots[group], figures[group]), count, random)
        for group, count in counts.items()
    }
    excess, figures = sampler.excess_over_cash_value(draws)

    rows = []
    for name, cash_value in sampler.cash_values.items():
        groups = [group for group in sampler.groups if group.segment == name]
        used = sum(len(np.unique(draws[group].rows)) if group in draws else len(group) for group in groups)
        variance = math.fsum(draws[group].variance(figures[group]) for group in groups if group in draws)
        rows.append((name, sum(map(len, groups)), used, cash_value, cash_value + excess[name], variance))
    return _estimate(block, rows, seed)


def _estimate(block: Block, rows: Sequence[tuple[Any, ...]], seed: int) -> Estimate:
    names = ["segment", "rows", "sampled", "cash_value", "estimated_reserve", "variance"]
    table = pl.DataFrame(rows, names, orient="row")
    if len(table) > 1:
        table = table.vstack(table.select(pl.lit(ALL).alias("segment"), pl.exclude("segment").sum()))
    margin = standard_errors_for(CONFIDENCE) * pl.col("variance").sqrt()
    reserve = pl.col("estimated_reserve")
    table = table.with_columns(estimated_low=reserve - margin, estimated_high=reserve + margin).drop(
        "variance"
    )
    *_, cash_value, middle, low, high = table.row(-1)
    return Estimate(
        f"ESTIMATE, not a valuation: about {middle:,.0f} +/- {high - middle:,.0f} "
        f"at {block.basis.valuation_date}",
        table,
        [
            f"From a sample of the policies (seed {seed}). Low and high bound the {CONFIDENCE:.0%} interval "
            f"for what a full run on the same {len(block.scenarios.ids):,} scenarios would give.",
            *(
                f"Segment {name}: the sample's whole tail is at its floor, so it shows no spread. "
                "The full run may be higher."
                for name, count, used, _, reserve, variance in rows
                if used < count and math.sqrt(variance) <= 1e-12 * abs(reserve)
            ),
        ],
        estimated_reserve=middle,
        low=low,
        high=high,
        cash_value=cash_value,
    )
