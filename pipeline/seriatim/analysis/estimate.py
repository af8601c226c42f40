"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.analysis.results import with_total, z_score
from seriatim.analysis.staging import StagedRows, plan_staged, stage, stats_of, total_staged
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS, typed_batches
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import CATEGORICAL_KINDS, Policies
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.checking import with_runner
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
from seriatim_kernels.backends import get_backend
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

SAMPLE, SMALLEST_SAMPLE, LEAST_FOR_A_GROUP = 6_000, 200, 1_000
PILOT_SHARE, CONFIDENCE = 0.15, 0.95
MULTIPLE_WITHOUT_SCENARIOS = 20
"""A product that reads no scenario is projected once, so it can afford a larger sample."""
MOST_LEVELS = 8
"""The forecast tells apart this many of the commonest values of a categorical input."""
RIDGE = 1e-3

Singles = NDArray[np.float32]
Positions = NDArray[np.intp]
SavedInputs = dict[str, Path | NDArray[Any]]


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
        return executor.run(_estimate(executor, as_valuation(valuation), sample, seed, scratch))


@dataclass(frozen=True)
class Draw:
    """Two draws from each stratum. A row may be drawn more than once, and a very large one always is."""

    rows: Positions  # within the population
    weights: Floats

    def variance(self, figures: Floats) -> float:
        """Return the variance of the weighted total of a figure that is given for each draw."""
        first, second = (self.weights * figures).reshape(-1, 2).T
        return math.fsum((first - second) ** 2)


def draw(sizes: Floats, order: NDArray[np.floating], count: int, random: Generator) -> Draw:
    """Lay the rows end to end in `order`, cut the line into equal strata, and pick two points in each."""
    strata, ranked = count // 2, np.argsort(order, kind="stable")
    ends = np.cumsum(sizes[ranked])
    points = (np.repeat(np.arange(strata), 2) + random.random(2 * strata)) * (ends[-1] / strata)
    rows = ranked[np.searchsorted(ends, points).clip(max=len(ends) - 1)]
    return Draw(rows, ends[-1] / (2 * strata) / sizes[rows])


class Population:
    """One product's rows in one segment. Their inputs wait on disk, and are read a column at a time."""

    def __init__(self, segment: str, formulas: Formulas, batches: Sequence[SavedInputs]) -> None:
        self.segment, self.formulas, self._batches = segment, formulas, batches
        self.positions, self.policy_counts = self._column("_position"), self._column("policy_count")
        self._amounts = [
            key
            for key, rule in formulas.inputs.items()
            if rule.kind == "number" and rule.high == LARGEST_AMOUNT and key != "policy_count"
        ]
        largest = reduce(np.maximum, (abs(self._filled(key)) for key in self._amounts))
        # A policy with nothing insured still has expenses, and must have a chance of being drawn.
        self._scale = largest + 0.02 * (largest.mean() or 1)
        self.sizes: Floats = self.policy_counts * self._scale

    def __len__(self) -> int:
        return len(self.positions)

    def forecast(self, pilot: Draw, figures: Floats, scratch: Path) -> Singles:
        """Return each row's figure for a unit of size, from a quadratic that is fitted to a pilot's figures.

        It only puts like rows side by side. A poor fit widens the interval, but cannot bias the estimate.
        """
        path, of_pilot = scratch / uuid.uuid4().hex, []
        with path.open("wb") as file:
            for column in self._standardized_predictors():
                column.tofile(file)
                of_pilot.append(column[pilot.rows])
        predictors, width = np.column_stack(of_pilot), len(of_pilot)

        one, other = np.triu_indices(width)
        terms = (predictors[:, one] * predictors[:, other]).astype(np.float64)
        normal_matrix = terms.T @ terms + RIDGE * len(terms) * np.eye(len(one))
        form = np.zeros((width, width), np.float32)
        form[one, other] = np.linalg.solve(normal_matrix, terms.T @ (figures / self.sizes[pilot.rows]))

        forecasts = []
        for start in range(0, len(self), BATCH_ROWS):
            # Mapping the file afresh releases the pages of the batch before.
            rows = np.memmap(path, np.float32, "r", shape=(width, len(self))).T[start : start + BATCH_ROWS]
            forecasts.append(np.einsum("ij,ij->i", rows @ form, rows))
        return np.concatenate(forecasts)

    def weighted(self, drawn: Draw | None) -> tuple[Positions, Floats]:
        """Return the in-force position of each row drawn, or of all, and the policies that it stands for."""
        if drawn is None:
            return self.positions, self.policy_counts
        rows, repeats = np.unique(drawn.rows, return_inverse=True)
        return self.positions[rows], self.policy_counts[rows] * np.bincount(repeats, drawn.weights)

    def _standardized_predictors(self) -> Iterator[Singles]:
        yield np.ones(len(self), np.float32)
        for column in self._predictors():
            if column.min() < column.max():
                yield ((column - column.mean()) / column.std()).clip(-4, 4)

    def _predictors(self) -> Iterator[Singles]:
        """Yield each number that may tell some rows from others."""
        months = pl.Series(self._column("_stop_month") - self._column("_first_month"))
        yield from (months.sqrt().to_numpy(), months.log().to_numpy(), self._column("_duration"))
        categoricals = ["_plan"]
        for key, rule in self.formulas.inputs.items():
            if rule.kind in CATEGORICAL_KINDS:
                categoricals.append(key)
            elif key in self._amounts:
                yield self._filled(key) / self._scale
            elif rule.kind != "date" and key != "policy_count":
                yield self._filled(key)
        for column in map(self._column, categoricals):
            levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            for level in levels[np.lexsort((levels, counts))][::-1][1:MOST_LEVELS]:
                yield (column == level).astype(np.float32)

    def _filled(self, key: str) -> Singles:
        """Return an input, with 0 where it is missing."""
        column = self._column(key)
        column[~np.isfinite(column)] = 0
        return column

    def _column(self, key: str) -> NDArray[Any]:
        pieces = (batch[key] for batch in self._batches)
        return np.concatenate([np.load(piece) if isinstance(piece, Path) else piece for piece in pieces])


async def _estimate(executor: Executor, given: Valuation, sample: int, seed: int, scratch: Path) -> Estimate:
    block = await with_runner(executor, partial(checked_block, given, scratch))
    model, random = Model.of(block.basis, block.rates, block.scenarios), np.random.default_rng(seed)
    inforce, groups, cash_values = await to_daemon_thread(_populations, block, model, scratch)
    share = max(sample // max(len(groups), 1), min(sample, LEAST_FOR_A_GROUP))
    counts = {}  # A group that has no more rows than its share is taken whole.
    for group in groups:
        count = share * (1 if layout_of(group.formulas).reads_scenarios else MULTIPLE_WITHOUT_SCENARIOS)
        if len(group) > count:
            counts[group] = count

    def draw_pilot(group: Population) -> Draw:
        return draw(group.sizes, random.random(len(group)), round(PILOT_SHARE * counts[group]), random)

    def draw_sample(group: Population) -> Draw:
        forecast = group.forecast(pilots[group], figures[group], scratch)
        return draw(group.sizes, forecast, counts[group], random)

    value_sample = partial(_value_sample, executor, block, model, scratch, inforce, groups)
    pilots = {group: await to_daemon_thread(draw_pilot, group) for group in counts}
    figures = (await value_sample(pilots))[1] if pilots else {}
    draws = {group: await to_daemon_thread(draw_sample, group) for group in counts}
    excess, figures = await value_sample(draws)

    rows = []
    for name, cash_value in cash_values.items():
        own = [group for group in groups if group.segment == name]
        used = sum(len(group.weighted(draws.get(group))[0]) for group in own)
        variance = math.fsum(draws[group].variance(figures[group]) for group in own if group in draws)
        rows.append((name, sum(map(len, own)), used, cash_value, cash_value + excess[name], variance))
    return _exhibit(block, rows, seed)


def _populations(
    block: Block, model: Model, scratch: Path
) -> tuple[list[StagedRows], list[Population], dict[str, float]]:
    """Return a copy of the in-force, its rows by segment and product, and each segment's exact cash value."""
    saved: dict[tuple[str, int], list[SavedInputs]] = defaultdict(list)
    inforce, start, cash_values = [], 0, dict.fromkeys(block.segments, 0.0)
    for batch in typed_batches(block.extracts):
        for policies in model.whole_groups(batch):
            cash_values[policies.segment] += _cash_value(model, policies)
            saved[policies.segment, policies.product].append(_save_inputs(policies, start, scratch))
        inforce += stage([batch], scratch, compression="uncompressed")  # picking rows then decodes nothing
        start += len(batch)
    products = block.basis.products
    groups = [Population(name, products[product], saved[name, product]) for name, product in sorted(saved)]
    return inforce, groups, cash_values


def _save_inputs(policies: Policies, start: int, scratch: Path) -> SavedInputs:
    """Write each input of some rows to a file, unless one number stands for all of them."""
    numbers = policies.numbers | {"_plan": policies.classification.numbers(lambda row: row.plan)}
    numbers |= {key: opening_value(policies, key) for key in layout_of(policies.formulas).schedules}
    # Single precision is enough to guide the draw.
    columns: dict[str, Any] = {key: values.astype(np.float32) for key, values in numbers.items()}
    columns |= {"policy_count": numbers["policy_count"], "_position": start + policies.positions}
    for key, values in columns.items():
        if values.ndim:
            columns[key] = scratch / f"{uuid.uuid4().hex}.npy"
            np.save(columns[key], values)
        else:
            columns[key] = np.broadcast_to(values, len(policies))
    return columns


def _rows_at(inforce: Sequence[StagedRows], positions: Positions) -> pl.DataFrame:
    """Return the in-force's rows at these positions, which must be ascending."""
    starts = np.cumsum([0, *(batch.rows for batch in inforce)])
    by_batch = np.split(positions, np.searchsorted(positions, starts[1:-1]))
    return pl.concat(
        pl.read_ipc(batch.path).select(pl.all().gather(own - start))
        for batch, start, own in zip(inforce, starts, by_batch, strict=False)
    )


def _cash_value(model: Model, policies: Policies) -> float:
    """Return the rows' cash value, which takes a projection of one month on one scenario."""
    if not len(rows := policies.where(policies.numbers["_first_month"] == 0)):
        return 0.0
    ends = {key: np.minimum(policies.numbers[key], 1) for key in ("_end_month", "_stop_month")}
    opening = policies.with_numbers(**ends).take(rows)
    with naming_the_policy(opening):
        totals = get_backend().project(opening.formulas, model.rows(opening), 1, model.measures(detail=False))
    return float(totals[CASH_VALUE].floats()[0, 0])


async def _value_sample(
    executor: Executor,
    block: Block,
    model: Model,
    scratch: Path,
    inforce: Sequence[StagedRows],
    groups: Sequence[Population],
    draws: Mapping[Population, Draw],
) -> tuple[dict[str, float], dict[Population, Floats]]:
    """Return each segment's excess over its cash value, and each drawn row's contribution to that.

    A group that has no draw is taken whole. The sample is reserved as a block, since a greatest deficiency is
    not a sum over policies.
    """
    if not groups:
        return _excess(block, {})[0], {}
    weighted = [group.weighted(draws.get(group)) for group in groups]
    positions, counts = map(np.concatenate, zip(*weighted, strict=True))
    ascending = np.sort(positions)
    rows = await to_daemon_thread(_rows_at, inforce, ascending)
    scaled_up = rows[np.searchsorted(ascending, positions)].with_columns(policy_count=counts)
    sample = stage([scaled_up], scratch, "the sample")
    totals = await total_staged(executor, "estimate", model, block.segments, sample)
    excess, weights = await to_daemon_thread(_excess, block, totals)
    if not draws:
        return excess, {}

    drawn = np.concatenate([group.positions[each.rows] for group, each in draws.items()])
    sources = stage([rows[np.searchsorted(ascending, drawn)]], scratch, "the sample")
    figures = {"excess": weights}
    estimate = ResourceEstimate.of(model, block.segments).by_policy(figures)
    job = Pass("weigh", partial(figures_of, model, figures), sources, estimate)
    chunks = await plan_staged(executor, job, model, stats_of(model, sources))
    async with run_pass(executor, job, chunks) as results:
        found = pl.concat([result.policies() async for result in results])["excess"].to_numpy()
    ends = np.cumsum([len(each.rows) for each in draws.values()])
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
    table = with_total(pl.DataFrame(rows, names, orient="row"))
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
