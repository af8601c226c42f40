"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim.analysis.inforce import plan_staged, stage, survey_of, total_staged
from seriatim.analysis.results import z_score
from seriatim.analysis.sampling import POSITION, Draw, Population, rows_at
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import batches_of
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.scratch import scratch_folder
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model, Weights, naming_the_policy
from seriatim.projection.own_products import checked_block
from seriatim.projection.passes import Pass, figures_of, run_pass
from seriatim.projection.totals import Totals
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import liabilities_of, reserves_of, share_of_tail
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.backends import backend
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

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
    """This is the exact cash value of the whole block."""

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
) -> Estimate:
    """Check every row of a block, and estimate its stochastic reserve by projecting a sample.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        sample: About how many rows to project, shared among the products. The default is 6,000.
        seed: The seed of the draw. The same inputs and seed give the same estimate.

    Raises:
        InputError: The input is at fault. The message lists every problem, as that of `value` would.

    Examples:
        >>> quick = seriatim.estimate("seriatim-demo/valuation.toml")
        >>> quick.low <= quick.estimated_reserve <= quick.high
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    sample = SAMPLE if sample is None else sample
    if not isinstance(sample, int | np.integer) or sample < SMALLEST_SAMPLE:
        raise InputError(f"sample must be a number of rows, at least {SMALLEST_SAMPLE}, not {sample!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number of 0 or more, not {seed!r}.")
    with scratch_folder() as scratch:
        block = checked_block(as_valuation(valuation), scratch)
        return executor.run(_estimate(executor, block, sample, seed, scratch))


async def _estimate(executor: Executor, block: Block, sample: int, seed: int, scratch: Path) -> Estimate:
    model, random = Model.of(block.basis, block.rates, block.scenarios), np.random.default_rng(seed)
    groups, cash_values = await to_daemon_thread(_populations, block, model, scratch)
    share = max(sample // max(len(groups), 1), min(sample, LEAST_FOR_A_GROUP))
    counts = {
        group: share * (1 if layout_of(group.formulas).reads_scenarios else MULTIPLE_WITHOUT_SCENARIOS)
        for group in groups
    }
    counts = {group: count for group, count in counts.items() if group.rows > count}

    value_sample = partial(_value_sample, executor, block, model, scratch, groups)
    pilots = {
        group: await to_daemon_thread(group.draw_at_random, round(PILOT_SHARE * count), random)
        for group, count in counts.items()
    }
    figures = (await value_sample(pilots))[1] if pilots else {}
    draws = {
        group: await to_daemon_thread(group.draw_by_forecast, pilots[group], figures[group], count, random)
        for group, count in counts.items()
    }
    excess, figures = await value_sample(draws)

    rows = []
    for name, cash_value in cash_values.items():
        own = [group for group in groups if group.segment == name]
        used = sum(len(np.unique(draws[group].positions)) if group in draws else group.rows for group in own)
        variance = math.fsum(draws[group].variance(figures[group]) for group in own if group in draws)
        rows.append(
            (name, sum(group.rows for group in own), used, cash_value, cash_value + excess[name], variance)
        )
    return _exhibit(block, rows, seed)


def _populations(block: Block, model: Model, scratch: Path) -> tuple[list[Population], dict[str, float]]:
    """Return the rows by segment and product, and each segment's exact cash value."""
    staged, cash_values = defaultdict(list), dict.fromkeys(block.segments, 0.0)
    for batch in _numbered_batches(block):
        for policies in model.groups(batch):
            cash_values[policies.segment] += _cash_value(model, policies)
            rough = pl.exclude("policy_count", "_segment").cast(pl.Float32)
            values = policies.values.select(rough, "policy_count", policies.frame[POSITION])
            staged[policies.segment, policies.product].extend(stage([values], scratch))
    return [
        Population(segment, block.basis.products[product], staged[segment, product], scratch)
        for segment, product in sorted(staged)
    ], cash_values


def _numbered_batches(block: Block) -> Iterator[pl.DataFrame]:
    start = 0
    for batch in batches_of(block.extracts):
        yield batch.with_columns(pl.int_range(start, start + len(batch)).alias(POSITION))
        start += len(batch)


def _cash_value(model: Model, policies: Policies) -> float:
    """Return the rows' cash value, which takes a projection of one month on one scenario."""
    if not len(rows := policies.where(policies.numbers["_first_month"] == 0)):
        return 0.0
    ends = {key: np.minimum(policies.numbers[key], 1) for key in ("_end_month", "_stop_month")}
    opening = policies.changed(**ends).take(rows)
    with naming_the_policy(opening):
        totals = backend.project(opening.formulas, model.rows(opening), 1, model.measures(detail=False))
    return float(totals[CASH_VALUE].floats()[0, 0])


async def _value_sample(
    executor: Executor,
    block: Block,
    model: Model,
    scratch: Path,
    groups: Sequence[Population],
    draws: Mapping[Population, Draw],
) -> tuple[dict[str, float], dict[Population, Floats]]:
    """Return each segment's excess over its cash value, and each drawn row's contribution to that.

    A group that has no draw is taken whole. The sample is reserved as a block, since a greatest deficiency is
    not a sum over policies.
    """
    if not groups:
        return _excess(block, {})[0], {}
    counts = pl.concat([await to_daemon_thread(group.counts, draws.get(group)) for group in groups])
    rows = await to_daemon_thread(rows_at, _numbered_batches(block), counts[POSITION].to_numpy())
    sample = stage([rows.with_columns(counts["policy_count"])], scratch, "the sample")
    totals = await total_staged(executor, "estimate", model, block.segments, sample)
    excess, weights = await to_daemon_thread(_excess, block, totals)
    if not draws:
        return excess, {}

    drawn = rows_at([rows.sort(POSITION)], np.concatenate([each.positions for each in draws.values()]))
    sources, figures = stage([drawn], scratch, "the sample"), {"excess": weights}
    estimate = ResourceEstimate.of(model, block.segments).by_policy(figures)
    job = Pass("weigh", partial(figures_of, model, figures), sources, estimate)
    chunks = await plan_staged(executor, job, model, survey_of(model, sources))
    async with run_pass(executor, job, chunks) as results:
        found = pl.concat([result.policies() async for result in results])["excess"].to_numpy()
    ends = np.cumsum([len(each.positions) for each in draws.values()])
    return excess, dict(zip(draws, np.split(found, ends[:-1]), strict=True))


def _excess(block: Block, totals: Totals) -> tuple[dict[str, float], dict[str, Weights]]:
    """Return each segment's CTE less its cash value, and the weights under which its rows add up to that."""
    excess, weights = {}, {}
    for name, segment in block.segments.items():
        reserves = reserves_of(name, segment, totals, block.scenarios)
        excess[name] = tail(reserves.by_scenario).cte - float(
            liabilities_of(name, segment, totals).cash_value[0]
        )
        share, _ = share_of_tail(segment, reserves, RESERVE_LEVEL)
        less_cash_value = share.by_measure[CASH_VALUE] - 1 / len(share.scenarios)
        weights[name] = Weights(share.scenarios, {**share.by_measure, CASH_VALUE: less_cash_value})
    return excess, weights


def _exhibit(block: Block, rows: Sequence[tuple[Any, ...]], seed: int) -> Estimate:
    names = ["segment", "rows", "sampled", "cash_value", "estimated_reserve", "variance"]
    table = pl.DataFrame(rows, names, orient="row")
    if len(table) > 1:
        table = table.vstack(table.select(pl.lit(ALL).alias("segment"), pl.exclude("segment").sum()))
    reserve, margin = pl.col("estimated_reserve"), z_score(CONFIDENCE) * pl.col("variance").sqrt()
    table = table.select(
        pl.exclude("variance"), estimated_low=reserve - margin, estimated_high=reserve + margin
    )
    *_, cash_value, middle, low, high = table.row(-1)
    on = block.basis.valuation_date
    title = f"ESTIMATE, not a valuation: about {middle:,.0f} +/- {high - middle:,.0f} at {on}"
    notes = [
        f"This comes from a sample of the policies (seed {seed}). Low and high bound the {CONFIDENCE:.0%} "
        f"interval for what a full run on the same {len(block.scenarios.ids):,} scenarios would give."
    ] + [
        f"In segment {name}, the sample's whole tail is at its floor, so it shows no spread. "
        "The full run may be higher."
        for name, count, used, _, amount, variance in rows
        if used < count and math.sqrt(variance) <= 1e-12 * abs(amount)
    ]
    return Estimate(title, table, notes, estimated_reserve=middle, low=low, high=high, cash_value=cash_value)
