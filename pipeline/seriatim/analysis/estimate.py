"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.analysis.projecting import total_rows, weigh_rows
from seriatim.analysis.results import standard_errors_for
from seriatim.analysis.runs import cells_of
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import WORDS, Policies
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.scratch import scratch_folder
from seriatim.projection.model import Model, Weights, measures_for, naming_the_policy
from seriatim.projection.own_products import checked_block
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import liabilities_of, reserves_of, share_of_tail
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.backends.cpu.kernel import project
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

MOST_LEVELS = 8
"""Of an input that is a word, the commonest that get a trait of their own."""

RIDGE = 1e-3

ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Draw:
    """Two draws from each stratum. A row may be drawn more than once, and a very large one always is."""

    rows: NDArray[np.intp]
    weights: Floats

    def variance(self, figures: Floats) -> float:
        """Of the weighted total of a figure, given for each draw."""
        first, second = (self.weights * figures).reshape(-1, 2).T
        return math.fsum((first - second) ** 2)


def draw(sizes: Floats, order: Floats, count: int, random: Generator) -> Draw:
    """Lay the rows end to end in `order`, cut the line into equal strata, and pick two points in each."""
    strata, ranked = count // 2, np.argsort(order, kind="stable")
    ends = np.cumsum(sizes[ranked])
    points = (np.repeat(np.arange(strata), 2) + random.random(2 * strata)) * (ends[-1] / strata)
    rows = ranked[np.searchsorted(ends, points).clip(max=len(ends) - 1)]
    return Draw(rows, ends[-1] / (2 * strata) / sizes[rows])


class Population:
    """One product's rows in one segment, described by whatever inputs the product declares."""

    def __init__(self, segment: str, formulas: Formulas, values: pl.DataFrame) -> None:
        self.segment, self.formulas, self.values = segment, formulas, values
        self.reads_scenarios = layout_of(formulas).reads_scenarios
        self._amounts = [
            key
            for key, rule in formulas.inputs.items()
            if rule.kind == "number" and rule.high == LARGEST_AMOUNT and key != "policy_count"
        ]
        largest = values.select(pl.max_horizontal(pl.col(self._amounts).fill_nan(0).fill_null(0).abs()))
        each = largest.to_series().to_numpy()
        # A policy with nothing insured still has expenses, and must have a chance of being drawn.
        self._scale = each + 0.02 * (each.mean() or 1)
        self.sizes: Floats = values["policy_count"].to_numpy() * self._scale

    def __len__(self) -> int:
        return len(self.values)

    def forecast(self, pilot: Draw, figures: Floats) -> Floats:
        """Each row's figure per unit of size, as a quadratic in its traits that is fitted to a pilot.

        It only puts like rows side by side. A poor fit widens the interval, but cannot bias the estimate.
        """
        traits = self._traits()
        one, other = np.triu_indices(traits.shape[1])
        terms = (traits[pilot.rows][:, one] * traits[pilot.rows][:, other]).astype(np.float64)
        fitted = np.linalg.solve(
            terms.T @ terms + RIDGE * len(terms) * np.eye(len(one)),
            terms.T @ (figures / self.sizes[pilot.rows]),
        )
        form = np.zeros((traits.shape[1],) * 2, np.float32)
        form[one, other] = fitted
        some = np.array_split(traits, -(-len(traits) // ROWS_AT_ONCE))
        return np.concatenate([np.einsum("ij,ij->i", rows @ form, rows) for rows in some]).astype(np.float64)

    def _traits(self) -> NDArray[np.float32]:
        months = pl.col("_stop_month") - pl.col("_first_month")
        traits = [months.sqrt(), months.log(), pl.col("_duration")]
        words = ["_plan"]
        for key, rule in self.formulas.inputs.items():
            if rule.kind in WORDS:
                words.append(key)
            elif key in self._amounts:
                traits.append(pl.col(key) / pl.Series(self._scale))
            elif rule.kind != "date" and key != "policy_count":
                traits.append(pl.col(key))
        for key in words:
            levels = self.values[key].value_counts().sort("count", key, descending=True)[key]
            traits += [pl.col(key) == level for level in levels.drop_nulls()[1:MOST_LEVELS]]

        columns = [np.ones(len(self.values), np.float32)]
        for trait in traits:
            column = (
                self.values.select(trait.cast(pl.Float32).fill_nan(0).fill_null(0)).to_series().to_numpy()
            )
            if column.min() < column.max():
                columns.append(((column - column.mean()) / column.std()).clip(-4, 4))
        return np.array(columns).T


class Sampler:
    def __init__(self, block: Block, cells: pl.DataFrame, executor: Executor) -> None:
        self._block, self._cells, self._executor = block, cells, executor
        self._projection = Model.of(block.basis, block.rates, block.scenarios)
        self.cash_values = dict.fromkeys(block.segments, 0.0)
        """Of every row, so that only the excess over them is estimated."""
        batches = defaultdict(list)
        for offset in range(0, len(cells), BATCH_ROWS):
            for policies in self._projection.groups(cells.slice(offset, BATCH_ROWS)):
                self.cash_values[policies.segment] += self._cash_value(policies)
                # The rest only guide the draw, for which half the digits and memory will do.
                rough = pl.exclude("policy_count", "_segment").cast(pl.Float32)
                positions = pl.Series(policies.positions + offset, dtype=pl.UInt32)
                kept = policies.values.select(rough, "policy_count", _position=positions)
                batches[policies.segment, policies.product].append(kept)
        self.groups = [
            Population(segment, block.basis.products[product], pl.concat(batches[segment, product]))
            for segment, product in sorted(batches)
        ]

    async def excess_over_cash_value(
        self, draws: Mapping[Population, Draw]
    ) -> tuple[dict[str, float], dict[Population, Floats]]:
        """By segment, with the groups that have no draw taken whole; and each drawn row's part in it.

        The sample is reserved as a block, since a greatest deficiency is not a sum over policies.
        """
        block = self._block
        rows = [self._weighted(group, draws.get(group)) for group in self.groups]
        sample = pl.concat(rows) if rows else pl.DataFrame()
        totals = await total_rows(self._executor, "the sample", self._projection, block.segments, sample)
        excess, weights = {}, {}
        for name, segment in block.segments.items():
            reserves = reserves_of(name, segment, totals, block.scenarios)
            cash_value = float(liabilities_of(name, segment, totals).cash_value[0])
            excess[name] = tail(reserves.by_scenario).cte - cash_value
            share, _ = share_of_tail(segment, reserves, RESERVE_LEVEL)
            less_cash_value = share.by_measure[CASH_VALUE] - 1 / len(share.scenarios)
            weights[name] = Weights(share.scenarios, {**share.by_measure, CASH_VALUE: less_cash_value})
        if not draws:
            return excess, {}

        drawn = [self._cells[group.values["_position"].gather(each.rows)] for group, each in draws.items()]
        weighed = await weigh_rows(
            self._executor,
            "the sample",
            self._projection,
            block.segments,
            pl.concat(drawn),
            {"excess": weights},
        )
        figures = weighed["excess"].to_numpy()
        return excess, dict(zip(draws, np.split(figures, np.cumsum(list(map(len, drawn)))[:-1]), strict=True))

    def _cash_value(self, policies: Policies) -> float:
        """It takes only the first month, on one scenario."""
        if not len(rows := policies.where(policies.numbers["_first_month"] == 0)):
            return 0.0
        ends = {key: np.minimum(policies.numbers[key], 1) for key in ("_end_month", "_stop_month")}
        opening = policies.changed(**ends).take(rows)
        with naming_the_policy(opening):
            totals = project(opening.formulas, self._projection.rows(opening), 1, measures_for(detail=False))
        return float(totals[CASH_VALUE].floats()[0, 0])

    def _weighted(self, group: Population, drawn: Draw | None) -> pl.DataFrame:
        """The cells of the rows drawn, each with the count of all that it stands for."""
        weights = np.ones(len(group))
        if drawn is not None:
            weights = np.bincount(drawn.rows, drawn.weights, len(group)).astype(np.float64)
        chosen = group.values.select("_position", pl.col("policy_count") * weights).filter(weights > 0)
        return self._cells[chosen["_position"]].with_columns(chosen["policy_count"])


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
    """Check every row, then project about `sample` rows (6,000), shared among the products.

    The options are the cluster's, as for `value`.
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    return executor.run(_sampled(executor, valuation, SAMPLE if sample is None else sample, seed))


async def _sampled(
    executor: Executor, valuation: Valuation | storage.Location, sample: int, seed: int
) -> Estimate:
    if not isinstance(sample, int | np.integer) or sample < SMALLEST_SAMPLE:
        raise InputError(f"sample is a number of rows, at least {SMALLEST_SAMPLE}, not {sample!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed is a whole number from 0, not {seed!r}.")
    with scratch_folder() as scratch:
        block = checked_block(as_valuation(valuation), scratch)
        sampler = Sampler(block, cells_of(block.extracts), executor)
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
    figures = (await sampler.excess_over_cash_value(pilots))[1] if pilots else {}
    draws = {
        group: draw(group.sizes, group.forecast(pilots[group], figures[group]), count, random)
        for group, count in counts.items()
    }
    excess, figures = await sampler.excess_over_cash_value(draws)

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
