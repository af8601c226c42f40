"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim.analysis.results import with_total, z_score
from seriatim.analysis.sampling import Sampler
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.checking import with_runner
from seriatim.projection.model import Model, naming_the_policy
from seriatim.projection.own_products import checked_block
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import layout_of

SAMPLE, SMALLEST_SAMPLE, LEAST_FOR_A_GROUP = 6_000, 200, 1_000
PILOT_SHARE, CONFIDENCE = 0.15, 0.95
MULTIPLE_WITHOUT_SCENARIOS = 20
"""A product that reads no scenario is projected once, so it can afford a larger sample."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate(Exhibit):
    """An estimate of the stochastic reserve. It is not a run, and cannot be reported or verified."""

    estimated_reserve: float
    low: float
    high: float
    """`low` and `high` bound the 95% interval for what a full run on the same scenarios would give."""
    cash_value: float

    def summary(self) -> dict[str, Any]:
        names = ("estimated_reserve", "low", "high", "cash_value")
        return {name: getattr(self, name) for name in names} | super().summary()


def estimate(
    valuation: Valuation | storage.Location,
    sample: int | None = None,
    seed: int = 0,
    *,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Estimate:
    """Check every row of a block, and estimate its stochastic reserve by projecting a sample.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        sample: About how many rows to project, shared among the products. The default is 6,000.
        seed: The seed of the draw. The same inputs and seed give the same estimate.

    Examples:
        >>> quick = seriatim.estimate("seriatim-demo/valuation.toml")
        >>> quick.low <= quick.estimated_reserve <= quick.high
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    sample = SAMPLE if sample is None else sample
    if not isinstance(sample, int | np.integer) or sample < SMALLEST_SAMPLE:
        raise InputError(f"sample must be a number of rows, at least {SMALLEST_SAMPLE}, not {sample!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number of 0 or more, not {seed!r}.")
    with scratch_folder() as scratch:
        return executor.run(_estimate(executor, as_valuation(valuation), sample, seed, scratch))


async def _estimate(executor: Executor, given: Valuation, sample: int, seed: int, scratch: Path) -> Estimate:
    block = await with_runner(executor, partial(checked_block, given, scratch))
    if any(each.netting_group for each in block.segments.values()):
        raise InputError("Quick mode does not net segments; remove netting_group, or use seriatim.compress.")
    sampler = await to_daemon_thread(Sampler.of, executor, block, scratch)
    groups = sampler.groups
    share = max(sample // max(len(groups), 1), min(sample, LEAST_FOR_A_GROUP))
    counts = {}  # A group that has no more rows than its share is taken whole.
    for group in groups:
        count = share * (1 if layout_of(group.formulas).reads_scenarios else MULTIPLE_WITHOUT_SCENARIOS)
        if len(group) > count:
            counts[group] = count
    pilots = {group: round(PILOT_SHARE * count) for group, count in counts.items()}
    draws = (await sampler.stratify(counts, pilots, np.random.default_rng(seed)))[0] if counts else {}
    valued = await sampler.value(draws)

    rows = []
    for name, cash_value in (await to_daemon_thread(_cash_values, sampler)).items():
        own = [group for group in groups if group.segment == name]
        used = sum(len(group.weighted(draws.get(group))[0]) for group in own)
        variance = math.fsum(
            draws[each].variance(valued.contributions[each]) for each in own if each in draws
        )
        reserve = valued.excess[name] + cash_value * block.segments[name].facts.holds_assets
        rows.append((name, sum(map(len, own)), used, cash_value, reserve, variance))
    return _exhibit(block, rows, seed)


def _cash_values(sampler: Sampler) -> dict[str, float]:
    """Return each segment's exact cash value."""
    totals = dict.fromkeys(sampler.block.segments, 0.0)
    for source in sampler.inforce:
        for policies in sampler.model.whole_groups(source.read(0, source.rows)):
            totals[policies.segment] += _cash_value(sampler.model, policies)
    return totals


def _cash_value(model: Model, policies: Policies) -> float:
    """Return the rows' cash value, which takes a projection of one month on one scenario."""
    if not len(rows := policies.where(policies.numbers["_first_month"] == 0)):
        return 0.0
    ends = {key: np.minimum(policies.numbers[key], 1) for key in ("_end_month", "_stop_month")}
    opening = policies.with_numbers(**ends).take(rows)
    with naming_the_policy(opening):
        totals = get_backend().project(opening.formulas, model.rows(opening), 1, model.measures(detail=False))
    return float(totals[CASH_VALUE].floats()[0, 0])


def _exhibit(block: Block, rows: Sequence[tuple[Any, ...]], seed: int) -> Estimate:
    names = ["segment", "rows", "sampled", "cash_value", "estimated_reserve", "variance"]
    table = with_total(pl.DataFrame(rows, names, orient="row"))
    reserve, margin = pl.col("estimated_reserve"), z_score(CONFIDENCE) * pl.col("variance").sqrt()
    table = table.with_columns(estimated_low=reserve - margin, estimated_high=reserve + margin)
    *_, cash_value, middle, _, low, high = table.row(-1)
    on = block.basis.valuation_date
    figure = "a stochastic reserve of " if block.valuation.statutory else ""
    title = f"ESTIMATE, not a valuation: {figure}about {middle:,.0f} +/- {high - middle:,.0f} at {on}"
    notes = [
        f"This comes from a sample of the policies (seed {seed}). Low and high bound the {CONFIDENCE:.0%} "
        f"interval for what a full run on the same {len(block.scenarios.ids):,} scenarios would give."
    ] + [
        f"In segment {name}, the sample's whole tail is at its floor, so it shows no spread. "
        "The full run may be higher."
        for name, count, used, _, amount, variance in rows
        if used < count and math.sqrt(variance) <= 1e-12 * abs(amount)
    ]
    table = table.drop("variance")
    return Estimate(title, table, notes, estimated_reserve=middle, low=low, high=high, cash_value=cash_value)
