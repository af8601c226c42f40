"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.analysis.results import z_score
from seriatim.analysis.staging import (
    StagedRows,
    plan_staged,
    scan,
    stage,
    stats_of,
    total_staged,
    weighted_quantiles,
)
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS, typed_batches
from seriatim.inputs.inforce.policies import CATEGORICAL_KINDS, Policies
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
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
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

SAMPLE, SMALLEST_SAMPLE, LEAST_FOR_A_GROUP = 6_000, 200, 1_000
PILOT_SHARE, CONFIDENCE = 0.15, 0.95
MULTIPLE_WITHOUT_SCENARIOS = 20
"""A product that reads no scenario is projected once, so it can afford a larger sample."""
POSITION = "_position"  # in the whole in-force
MOST_LEVELS = 8
"""Among the values of an input that is a word, this many of the commonest are told apart."""
RIDGE = 1e-3

Singles = NDArray[np.float32]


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
) -> Estimate:
    """Check every row of a block, and estimate its stochastic reserve by projecting a sample.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        sample: About how many rows to project, shared among the products. The default is 6,000.
        seed: The seed of the draw. The same inputs and seed give the same estimate.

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


@dataclass(frozen=True)
class Draw:
    """Two draws from each stratum. A row may be drawn more than once, and a very large one always is."""

    positions: NDArray[np.int64]
    weights: Floats

    def variance(self, figures: Floats) -> float:
        """Return the variance of the weighted total of a figure that is given for each draw."""
        first, second = (self.weights * figures).reshape(-1, 2).T
        return math.fsum((first - second) ** 2)


def draw(rows: pl.LazyFrame, total: float, count: int, random: Generator) -> Draw:
    """Lay rows end to end by `value`, cut their `weight` into equal strata, and pick two points in each."""
    strata = count // 2
    picked = weighted_quantiles(rows, (np.repeat(np.arange(strata), 2) + random.random(2 * strata)) / strata)
    return Draw(picked[POSITION].to_numpy(), total / (2 * strata) / picked["weight"].to_numpy())


def rows_at(batches: Iterable[pl.DataFrame], positions: NDArray[np.int64]) -> pl.DataFrame:
    """Return the rows that have these positions, in that order, from batches that are in the in-force's."""
    wanted = pl.col(POSITION).is_in(pl.Series(positions).implode())
    found = pl.concat(batch.filter(wanted) for batch in batches)
    return found[found[POSITION].search_sorted(positions)]


class Population:
    """One product's rows in one segment, whose inputs wait on disk to guide the draw."""

    def __init__(self, segment: str, formulas: Formulas, sources: Sequence[StagedRows]) -> None:
        self.segment, self.formulas, self._scratch = segment, formulas, sources[0].path.parent
        self.values, self.rows = scan(sources), sum(source.rows for source in sources)
        self._amounts = [
            key
            for key, rule in formulas.inputs.items()
            if rule.kind == "number" and rule.high == LARGEST_AMOUNT and key != "policy_count"
        ]
        largest = pl.max_horizontal(pl.col(self._amounts).fill_nan(0).fill_null(0).abs())
        [mean] = self._mean(self.values.select(largest), lambda values: values)
        # A policy with nothing insured still has expenses, and must have a chance of being drawn.
        self._scale = largest + pl.lit(0.02 * (mean or 1), pl.Float32)
        self._sizes = self.values.select(POSITION, weight=pl.col("policy_count") * self._scale)

    def draw_at_random(self, count: int, random: Generator) -> Draw:
        return self._draw((random.random(len(rows)) for rows in self._batches(self._sizes)), count, random)

    def draw_by_forecast(self, pilot: Draw, figures: Floats, count: int, random: Generator) -> Draw:
        """Return a draw from strata of like rows, judged by a quadratic that is fitted to a pilot's figures.

        A poor fit widens the interval, but cannot bias the estimate.
        """
        raw = scan(stage(self._batches(self.values.select(POSITION, *self._predictors())), self._scratch))
        mean = self._mean(raw.drop(POSITION), lambda values: values)
        deviation = np.sqrt(self._mean(raw.drop(POSITION), lambda values: (values - mean) ** 2))

        def standardized(rows: pl.DataFrame) -> Singles:
            scores = ((rows.drop(POSITION).to_numpy() - mean) / deviation).clip(-4, 4)
            return np.vstack([np.ones(len(rows), np.float32), scores.T]).T

        predictors = standardized(rows_at(self._batches(raw), pilot.positions))
        sizes = rows_at(self._batches(self._sizes), pilot.positions)["weight"].to_numpy()
        one, other = np.triu_indices(predictors.shape[1])
        terms = (predictors[:, one] * predictors[:, other]).astype(np.float64)
        form = np.zeros((predictors.shape[1],) * 2, np.float32)
        form[one, other] = np.linalg.solve(
            terms.T @ terms + RIDGE * len(terms) * np.eye(len(one)), terms.T @ (figures / sizes)
        )
        batches = map(standardized, self._batches(raw))
        return self._draw((np.einsum("ij,ij->i", rows @ form, rows) for rows in batches), count, random)

    def counts(self, drawn: Draw | None) -> pl.DataFrame:
        """Return the position of each row drawn, or of every row, and the policies that it stands for."""
        counts = self.values.select(POSITION, "policy_count")
        if drawn is None:
            return counts.collect()
        positions, repeats = np.unique(drawn.positions, return_inverse=True)
        rows = rows_at(self._batches(counts), positions)
        return rows.with_columns(pl.col("policy_count") * np.bincount(repeats, drawn.weights))

    def _draw(self, ranks: Iterable[NDArray[Any]], count: int, random: Generator) -> Draw:
        ranked, total = [], 0.0
        for rows, rank in zip(self._batches(self._sizes), ranks, strict=True):
            ranked += stage([rows.select(pl.Series("value", rank, pl.Float64), pl.all())], self._scratch)
            total += rows["weight"].to_numpy().sum()
        return draw(scan(ranked), total, count, random)

    def _predictors(self) -> list[pl.Expr]:
        """Return an expression for each number that tells some rows from others."""
        months = pl.col("_stop_month") - pl.col("_first_month")
        found, words = [months.sqrt(), months.log(), pl.col("_duration")], ["_plan"]
        for key, rule in self.formulas.inputs.items():
            if rule.kind in CATEGORICAL_KINDS:
                words.append(key)
            elif key in self._amounts:
                found.append(pl.col(key) / self._scale)
            elif rule.kind != "date" and key != "policy_count":
                found.append(pl.col(key))
        for key in words:
            counts = self.values.group_by(key).len("_count").collect(engine="streaming")
            levels = counts.sort("_count", key, descending=True)[key].drop_nulls()
            found += [pl.col(key) == level for level in levels[1:MOST_LEVELS]]
        found = [each.cast(pl.Float32).fill_nan(0).fill_null(0).alias(str(i)) for i, each in enumerate(found)]
        varies = self.values.select(found).select(pl.all().min() < pl.all().max()).collect(engine="streaming")
        return [each for each, is_varied in zip(found, varies.row(0), strict=True) if is_varied]

    def _mean(self, columns: pl.LazyFrame, function: Callable[[Singles], Singles]) -> Singles:
        """Return the mean of a function of each column. Adding by halves keeps single precision accurate."""

        def total(start: int, length: int) -> Any:
            if length <= BATCH_ROWS:
                return function(columns.slice(start, length).collect().to_numpy()).sum(axis=0)
            half = length // 16 * 8  # NumPy halves here too, so the size of a batch makes no difference
            return total(start, half) + total(start + half, length - half)

        return np.asarray(total(0, self.rows) / self.rows)

    def _batches(self, columns: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        return (columns.slice(start, BATCH_ROWS).collect() for start in range(0, self.rows, BATCH_ROWS))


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
        count = sum(group.rows for group in own)
        rows.append((name, count, used, cash_value, cash_value + excess[name], variance))
    return _exhibit(block, rows, seed)


def _populations(block: Block, model: Model, scratch: Path) -> tuple[list[Population], dict[str, float]]:
    """Return the rows by segment and product, and each segment's exact cash value."""
    staged, cash_values = defaultdict(list), dict.fromkeys(block.segments, 0.0)
    for batch in _numbered_batches(block):
        for policies in model.groups(batch):
            cash_values[policies.segment] += _cash_value(model, policies)
            rough = pl.exclude("policy_count", "_segment").cast(pl.Float32)  # enough to guide the draw
            values = policies.values.select(rough, "policy_count", policies.frame[POSITION])
            staged[policies.segment, policies.product].extend(stage([values], scratch))
    return [
        Population(segment, block.basis.products[product], staged[segment, product])
        for segment, product in sorted(staged)
    ], cash_values


def _numbered_batches(block: Block) -> Iterator[pl.DataFrame]:
    start = 0
    for batch in typed_batches(block.extracts):
        yield batch.with_columns(pl.int_range(start, start + len(batch)).alias(POSITION))
        start += len(batch)


def _cash_value(model: Model, policies: Policies) -> float:
    """Return the rows' cash value, which takes a projection of one month on one scenario."""
    if not len(rows := policies.where(policies.numbers["_first_month"] == 0)):
        return 0.0
    ends = {key: np.minimum(policies.numbers[key], 1) for key in ("_end_month", "_stop_month")}
    opening = policies.with_numbers(**ends).take(rows)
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
    chunks = await plan_staged(executor, job, model, stats_of(model, sources))
    async with run_pass(executor, job, chunks) as results:
        found = pl.concat([result.policies() async for result in results])["excess"].to_numpy()
    ends = np.cumsum([len(each.positions) for each in draws.values()])
    return excess, dict(zip(draws, np.split(found, ends[:-1]), strict=True))


def _excess(block: Block, totals: Totals) -> tuple[dict[str, float], dict[str, Weights]]:
    """Return each segment's CTE less its cash value, and the weights under which its rows add up to that."""
    excess, weights = {}, {}
    for name, segment in block.segments.items():
        reserves = reserves_of(name, segment, totals, block.scenarios)
        cash_value = float(liabilities_of(name, segment, totals).cash_value[0])
        excess[name] = tail(reserves.by_scenario).cte - cash_value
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
    table = table.with_columns(estimated_low=reserve - margin, estimated_high=reserve + margin)
    *_, cash_value, middle, _, low, high = table.row(-1)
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
    table = table.drop("variance")
    return Estimate(title, table, notes, estimated_reserve=middle, low=low, high=high, cash_value=cash_value)
