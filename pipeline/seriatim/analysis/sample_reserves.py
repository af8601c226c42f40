"""Reserving a weighted sample as if it were the block."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import polars as pl

from seriatim.analysis.projecting import Case, project_cases, weigh_case
from seriatim.analysis.sampling import Draw, Population
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import Policies
from seriatim.valuation.by_policy import Weights, share_of_tail
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.projection import Projection, measures_for, naming_the_policy
from seriatim.valuation.reserving import liabilities_of, reserves_of
from seriatim_kernels.assets import Floats
from seriatim_kernels.cte import RESERVE_LEVEL, tail
from seriatim_kernels.engine.project import project
from seriatim_kernels.formulas.measures import CASH_VALUE


class Sampler:
    def __init__(self, block: Block, cells: pl.DataFrame, cluster: ClusterOptions) -> None:
        self._block, self._cells, self._cluster = block, cells, cluster
        self._projection = Projection.of(block.basis, block.rates, block.scenarios)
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

    def excess_over_cash_value(
        self, draws: Mapping[Population, Draw]
    ) -> tuple[dict[str, float], dict[Population, Floats]]:
        """By segment, with the groups that have no draw taken whole; and each drawn row's part in it.

        The sample is reserved as a block, since a greatest deficiency is not a sum over policies.
        """
        block = self._block
        rows = [self._weighted(group, draws.get(group)) for group in self.groups]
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

        drawn = [self._cells[group.values["_position"].gather(each.rows)] for group, each in draws.items()]
        case = Case("The sample", self._projection, pl.concat(drawn))
        figures = weigh_case(case, {"excess": weights}, self._cluster)["excess"].to_numpy()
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
