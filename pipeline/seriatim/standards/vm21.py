"""VM-21, for variable annuities: the aggregate reserve, and its allocation to contracts.

A scenario's reserve is floored at the cash value (section 4.B.1), and its deficiencies are discounted at the
rate that additional assets earn (4.B.2). The table in `seriatim_kernels.reserves.standards` holds both facts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.totals import Totals
from seriatim.standards.figures import SHARE_OF_TAIL, Method, ProjectedBlock, SegmentFigures
from seriatim_kernels.ir.measures import CASH_VALUE


class VM21(Method):
    figures_needing: Mapping[str, Sequence[str]] = {
        "additional_standard_projection_amount": ("aggregate_reserve",)
    }

    def add_segment_figures(
        self, name: str, segment: SegmentBasis, figures: SegmentFigures, totals: Totals, block: ProjectedBlock
    ) -> SegmentFigures:
        """Add the aggregate reserve (section 3). The segment gives the standard projection's amount (6)."""
        if (additional := segment.additional_standard_projection_amount) is None:
            return figures
        return replace(figures, aggregate_reserve=figures.filed_stochastic_reserve + additional)

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Give a contract its cash value, and share the rest by its risk in excess of that (section 13)."""
        return pl.col(CASH_VALUE), (pl.col(SHARE_OF_TAIL) - pl.col(CASH_VALUE)).clip(0)
