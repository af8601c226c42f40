"""Formula reserves, which the in-force gives for the policies that are outside principle-based reserving."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import policies_by_product, with_plan_and_segment
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.statutory_rules import formula_reserves
from seriatim.projection.chunks import RowSource
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals, TotalsByBasis, floats_of, sum_policies
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Method, ProjectedBlock, SegmentFigures, Weigher
from seriatim.standards.reinsurance import total_net_and_gross
from seriatim.standards.reserves import Segments
from seriatim_kernels.ir.treaties import retained_share
from seriatim_kernels.reserves.net_premium import yrt_credits
from seriatim_kernels.reserves.standards import FORMULA_RESERVE


class Formula(Method):
    async def project(
        self, executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
    ) -> TotalsByBasis:
        """Total the formula reserves that segments hold, or will if they pass VM-22's exclusion test."""
        names = [
            name
            for name, each in block.segments.items()
            if not each.facts.is_modelled or (each.facts.excludes_to_formula and each.stochastic_exclusion)
        ]
        return await total_net_and_gross(executor, block, sources, names, partial(_total, block.model))

    def add_segment_figures(
        self, name: str, segment: SegmentBasis, figures: SegmentFigures, totals: Totals, block: ProjectedBlock
    ) -> SegmentFigures:
        return replace(figures, formula_reserve=floats_of(totals, name, FORMULA_RESERVE, 1).item())

    def weighers(
        self, segments: Segments, figures: Mapping[str, SegmentFigures], basis: str, block: ProjectedBlock
    ) -> dict[str, Weigher]:
        """Where formula reserves are held, give each policy its own, which leaves nothing to share."""
        return {
            name: partial(_weigh, block.model, segment.facts.is_modelled)
            for name, segment in segments.items()
            if figures[name].formula_reserve is not None
        }


def _retained_reserves(model: Model, rows: pl.DataFrame) -> pl.Series:
    """Return each row's formula reserve, less the shares that are coinsured and its treaties' credits."""
    reserves = np.zeros(len(rows))
    for policies in policies_by_product(rows, model.basis, model.rates):
        inputs, values, unknown = policies.formulas.inputs, policies.numbers, np.array(np.nan)
        given = fill_nan(formula_reserves(policies), 0)
        credit, _ = yrt_credits(inputs, partial(opening_value, policies), given, unknown, unknown)
        net = np.maximum(given * retained_share(inputs, values) - credit, 0)
        reserves[policies.positions] = values["policy_count"] * net
    return pl.Series(FORMULA_RESERVE, reserves)


def _total(model: Model, rows: pl.DataFrame) -> Totals:
    segments = with_plan_and_segment(rows, model.basis).select(segment="_segment")
    return sum_policies(segments.with_columns(_retained_reserves(model, rows)), [FORMULA_RESERVE])


def _weigh(model: Model, is_modelled: bool, rows: pl.DataFrame) -> pl.DataFrame:
    reserves = _retained_reserves(model, rows)
    weights = pl.DataFrame({"base": reserves, "weight": reserves})
    return weights if is_modelled else weights.with_columns(cash_value=pl.lit(None, pl.Float64))
