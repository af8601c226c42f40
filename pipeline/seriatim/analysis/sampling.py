"""Stratified samples of a block, which quick mode and compression share."""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

from seriatim.analysis.staging import (
    StagedRows,
    plan_staged,
    stage,
    stats_of,
    total_staged,
    with_kept_columns,
)
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import CATEGORICAL_KINDS, Policies
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model, PolicyFigures, Weights
from seriatim.projection.passes import Pass, figures_of, run_pass
from seriatim.projection.totals import Totals
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import liabilities_of, reserves_of, share_of_tail
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import CARRIED, Formulas
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.resume import BEFORE_ROLL
from seriatim_kernels.ir.rows import layout_of

MOST_LEVELS = 8
"""The forecast tells apart this many of the commonest values of a categorical input."""
RIDGE = 1e-3

Singles = NDArray[np.float32]
Positions = NDArray[np.intp]
SavedInputs = dict[str, Path | NDArray[Any]]


@dataclass(frozen=True)
class Draw:
    """A draw takes two rows from each stratum. A row may be taken again, and a very large one always is."""

    rows: Positions  # These are positions within the population.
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

    def described(self, drawn: Draw | None) -> pl.DataFrame:
        """Return the `segment`, `weight`, weighted `size` and `is_drawn` of each row of `weighted`."""
        positions, counts = self.weighted(drawn)
        rows = np.searchsorted(self.positions, positions)
        weights = counts / self.policy_counts[rows]
        facts = {"weight": weights, "size": weights * self.sizes[rows], "is_drawn": drawn is not None}
        return pl.DataFrame({"segment": self.segment, **facts})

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
            elif rule.kind != "date" and key != "policy_count" and not key.startswith((CARRIED, BEFORE_ROLL)):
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


@dataclass(frozen=True)
class Valued:
    """A sample that has been reserved as a block, since a greatest deficiency is not a sum over policies."""

    draws: Mapping[Population, Draw]  # A group that has no draw is taken whole.
    totals: Totals
    excess: dict[str, float]  # This is each segment's reserve less any cash value that it contains.
    weights: dict[str, Weights]  # Under these, a segment's rows add up to its excess.
    contributions: dict[Population, Floats]  # Each drawn row has its own part of the excess.


@dataclass(frozen=True)
class Sampler:
    """A sampler holds a copy of a block's in-force, and its rows by segment and product."""

    executor: Executor
    block: Block
    model: Model
    scratch: Path
    inforce: list[StagedRows]
    groups: list[Population]

    @classmethod
    def of(cls, executor: Executor, block: Block, scratch: Path) -> Self:
        model = Model.of(block.basis, block.rates, block.scenarios)
        saved: dict[tuple[str, int, bool], list[SavedInputs]] = defaultdict(list)
        inforce, start = [], 0
        for batch in with_kept_columns(block.extracts, block.valuation.keep_columns):
            for policies in model.whole_groups(batch):
                # Planned business has a group of its own, so that a small plan is taken whole.
                for is_planned in (False, True):
                    if len(rows := policies.where((policies.numbers["_duration"] <= 0) == is_planned)):
                        inputs = _save_inputs(policies.take(rows), start, scratch)
                        saved[policies.segment, policies.product, is_planned].append(inputs)
            # Rows can be picked from an uncompressed file without decoding the rest.
            inforce += stage([batch], scratch, compression="uncompressed")
            start += len(batch)
        groups = [Population(key[0], block.basis.products[key[1]], saved[key]) for key in sorted(saved)]
        return cls(executor, block, model, scratch, inforce, groups)

    async def stratify(
        self, counts: Mapping[Population, int], pilots: Mapping[Population, int], random: Generator
    ) -> tuple[dict[Population, Draw], Valued]:
        """Value a pilot, and draw about `counts` rows in the order of their forecasts. Return both."""

        def draw_pilot(group: Population) -> Draw:
            return draw(group.sizes, random.random(len(group)), pilots[group], random)

        def draw_sample(group: Population) -> Draw:
            forecast = group.forecast(pilot.draws[group], pilot.contributions[group], self.scratch)
            return draw(group.sizes, forecast, counts[group], random)

        pilot = await self.value({group: await to_daemon_thread(draw_pilot, group) for group in counts})
        return {group: await to_daemon_thread(draw_sample, group) for group in counts}, pilot

    def rows(self, draws: Mapping[Population, Draw]) -> pl.DataFrame:
        """Return the sample's rows, group by group, with the policies that each stands for."""
        weighted = (group.weighted(draws.get(group)) for group in self.groups)
        positions, counts = map(np.concatenate, zip(*weighted, strict=True))
        return _rows_at(self.inforce, positions).with_columns(policy_count=counts)

    async def value(self, draws: Mapping[Population, Draw]) -> Valued:
        """Reserve a sample, and find each drawn row's part of the excess over cash value."""
        sample = [await to_daemon_thread(self.rows, draws)] if self.groups else []
        sources = stage(sample, self.scratch, "the sample")
        totals = await total_staged(self.executor, "estimate", self.model, self.block.segments, sources)
        excess, weights = await to_daemon_thread(_excess, self.block, totals)
        if not draws:
            return Valued(draws, totals, excess, weights, {})
        drawn = np.concatenate([group.positions[each.rows] for group, each in draws.items()])
        rows = await to_daemon_thread(_rows_at, self.inforce, drawn)
        found = (await self.figures(self.model, rows, {"excess": weights}))["excess"].to_numpy()
        ends = np.cumsum([len(each.rows) for each in draws.values()])
        return Valued(
            draws, totals, excess, weights, dict(zip(draws, np.split(found, ends[:-1]), strict=True))
        )

    async def figures(self, model: Model, rows: pl.DataFrame, figures: PolicyFigures) -> pl.DataFrame:
        """Project some rows, and return these figures for each."""
        sources = stage([rows], self.scratch, "the sample")
        estimate = ResourceEstimate.of(model, self.block.segments).by_policy(figures)
        job = Pass("weigh", partial(figures_of, model, figures), sources, estimate)
        chunks = await plan_staged(self.executor, job, model, stats_of(model, sources))
        async with run_pass(self.executor, job, chunks) as results:
            return pl.concat([result.policies() async for result in results])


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
    """Return the in-force's rows at these positions."""
    starts, ascending = np.cumsum([0, *(batch.rows for batch in inforce)]), np.sort(positions)
    by_batch = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    rows = pl.concat(
        pl.read_ipc(batch.path).select(pl.all().gather(own - start))
        for batch, start, own in zip(inforce, starts, by_batch, strict=False)
    )
    return rows[np.searchsorted(ascending, positions)]


def _excess(block: Block, totals: Totals) -> tuple[dict[str, float], dict[str, Weights]]:
    """Return each segment's CTE less its cash value, and the weights under which its rows add up to that.

    A present value or a price does not contain the cash value, so nothing is taken from it.
    """
    excess, weights = {}, {}
    for name, segment in block.segments.items():
        reserves = reserves_of(name, segment, totals, block.scenarios)
        cash_value = float(liabilities_of(name, segment, totals).cash_value[0]) * segment.facts.holds_assets
        excess[name] = reserves.tail(segment.facts.level).cte - cash_value
        share, _ = share_of_tail(segment, reserves, segment.facts.level)
        less_cash_value = share.by_measure[CASH_VALUE] - segment.facts.holds_assets / len(share.scenarios)
        weights[name] = Weights(share.scenarios, {**share.by_measure, CASH_VALUE: less_cash_value})
    return excess, weights
