"""Quick mode: an estimate of the reserve from a sample of the policies, on all of the scenarios."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim import storage
from seriatim.analysis.exhibit import ALL, Exhibit
from seriatim.analysis.projecting import Case, project_cases, weigh_case
from seriatim.analysis.results import standard_errors_for
from seriatim.analysis.runs import cells_of
from seriatim.analysis.sampling import Draw, Population, draw
from seriatim.errors import InputError
from seriatim.inputs.block import Block, check_block
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.valuation.by_policy import Weights, share_of_tail
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.projection import Projection, measures_for, naming_the_policy
from seriatim.valuation.reserving import liabilities_of, reserves_of
from seriatim_kernels.assets import Floats
from seriatim_kernels.cte import RESERVE_LEVEL, tail
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.engine.project import project
from seriatim_kernels.formulas.measures import CASH_VALUE

SAMPLE, SMALLEST_SAMPLE = 6_000, 200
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
    """Check every row, then project about `sample` rows (6,000) of each product in each segment.

    The options are the cluster's, as for `value`.
    """
    cluster, sample = ClusterOptions.of(options), SAMPLE if sample is None else sample
    if not isinstance(sample, int | np.integer) or sample < SMALLEST_SAMPLE:
        raise InputError(f"sample is a number of rows, at least {SMALLEST_SAMPLE}, not {sample!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed is a whole number from 0, not {seed!r}.")
    with tempfile.TemporaryDirectory(prefix="seriatim-") as scratch:
        block = check_block(as_valuation(valuation), Path(scratch))
        sampler = _Sampler(block, cells_of(block.extracts), cluster)
    random = np.random.default_rng(seed)
    counts = [
        sample * (1 if layout_of(group.formulas).lanes > 1 else MULTIPLE_WITHOUT_SCENARIOS)
        for group in sampler.groups
    ]
    sampled = {i: group for i, group in enumerate(sampler.groups) if len(group.values) > counts[i]}

    draws, variances = {}, dict.fromkeys(block.segments, 0.0)
    if sampled:
        pilots = {
            i: draw(group.sizes, random.random(len(group.sizes)), round(PILOT_SHARE * counts[i]), random)
            for i, group in sampled.items()
        }
        _, figures = sampler.excess_over_cash_value(pilots)
        draws = {
            i: draw(group.sizes, group.forecast(pilots[i], figures[i]), counts[i], random)
            for i, group in sampled.items()
        }
    excess, figures = sampler.excess_over_cash_value(draws)
    for i, drawn in draws.items():
        variances[_segment(sampled[i])] += drawn.variance(figures[i])

    rows = []
    for name in block.segments:
        groups = {i: group for i, group in enumerate(sampler.groups) if _segment(group) == name}
        cash_value = math.fsum(map(sampler.cash_value, groups.values()))
        sizes = [len(group.values) for group in groups.values()]
        used = [len(np.unique(draws[i].rows)) if i in draws else len(groups[i].values) for i in groups]
        rows.append((name, sum(sizes), sum(used), cash_value, cash_value + excess[name], variances[name]))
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
            f"for what a full run on the same {len(block.scenarios.ids):,} scenarios would give."
        ],
        estimated_reserve=middle,
        low=low,
        high=high,
        cash_value=cash_value,
    )


class _Sampler:
    def __init__(self, block: Block, cells: pl.DataFrame, cluster: ClusterOptions) -> None:
        self._block, self._cells, self._cluster = block, cells, cluster
        self._projection = Projection.of(block.basis, block.rates, block.scenarios)
        groups = [Population(*group) for group in self._projection.groups(cells)]
        self.groups = sorted(groups, key=_segment)

    def excess_over_cash_value(self, draws: Mapping[int, Draw]) -> tuple[dict[str, float], dict[int, Floats]]:
        """By segment, with the groups that have no draw taken whole; and each drawn row's part in it.

        The sample is reserved as a block, since a greatest deficiency is not a sum over policies.
        """
        block = self._block
        rows = [self._weighted(group, draws.get(i)) for i, group in enumerate(self.groups)]
        sample = Case("The sample", self._projection, pl.concat(rows) if rows else pl.DataFrame())
        [totals] = project_cases([sample], self._cluster)
        excess, weights = {}, {}
        for name, segment in block.segments.items():
            reserves = reserves_of(name, segment, totals, block.scenarios)
            cash_value = float(liabilities_of(name, segment, totals).cash_value[0])
            excess[name] = tail(reserves.by_scenario).cte - cash_value
            share, _ = share_of_tail(segment, reserves, RESERVE_LEVEL)
            less_cash_value = share.by_total[CASH_VALUE] - 1 / len(share.scenarios)
            weights[name] = Weights(share.scenarios, {**share.by_total, CASH_VALUE: less_cash_value})
        if not draws:
            return excess, {}

        drawn = [self._cells[self.groups[i].values["_position"].gather(draws[i].rows)] for i in draws]
        case = Case("The sample", self._projection, pl.concat(drawn))
        figures = weigh_case(case, {"excess": weights}, self._cluster)["excess"].to_numpy()
        return excess, dict(zip(draws, np.split(figures, np.cumsum(list(map(len, drawn)))), strict=False))

    def cash_value(self, group: Population) -> float:
        """Of every row, which takes only its first month on one scenario."""
        opening = group.values.filter(_first_month=0).with_columns(
            pl.col("_end_month", "_stop_month").clip(upper_bound=1)
        )
        if opening.is_empty():
            return 0.0
        with naming_the_policy(group.formulas, opening):
            rows = self._projection.rows(group.formulas, opening)
            return float(project(group.formulas, rows, 1, measures_for(False))[CASH_VALUE].floats()[0, 0])

    def _weighted(self, group: Population, drawn: Draw | None) -> pl.DataFrame:
        """The cells of the rows drawn, each with the count of all that it stands for."""
        weights = np.ones(len(group.values))
        if drawn is not None:
            weights = np.bincount(drawn.rows, drawn.weights, len(weights)).astype(np.float64)
        chosen = group.values.select("_position", pl.col("policy_count") * weights).filter(weights > 0)
        return self._cells[chosen["_position"]].with_columns(chosen["policy_count"])


def _segment(group: Population) -> str:
    return str(group.values["_segment"][0])
