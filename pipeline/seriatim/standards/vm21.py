"""VM-21, for variable annuities: the aggregate reserve, and its allocation to contracts.

A scenario's reserve is floored at the cash value (section 4.B.1), and its deficiencies are discounted at the
rate that additional assets earn (4.B.2). The table in `seriatim_kernels.reserves.standards` holds both facts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.standards.figures import SHARE_OF_TAIL, FiguresBySegment, Method
from seriatim.standards.reserves import Segments
from seriatim.standards.standard_projection import shares_of_amount
from seriatim_kernels.ir.measures import CASH_VALUE


class VM21(Method):
    figures_needing: Mapping[str, Sequence[str]] = {
        "additional_standard_projection_amount": ("aggregate_reserve",)
    }

    def add_group_figures(self, segments: Segments, figures: FiguresBySegment) -> FiguresBySegment:
        """Add the aggregate reserve (section 3), with the standard projection's amount as found or given."""
        excesses = {name: own.additional_standard_projection_amount for name, own in figures.items()}
        shares = shares_of_amount({name: each for name, each in excesses.items() if each is not None})
        found = dict(figures)
        for name, own in figures.items():
            if (amount := shares.get(name, segments[name].additional_standard_projection_amount)) is not None:
                own = replace(own, additional_standard_projection_amount=shares.get(name))
                found[name] = replace(own, aggregate_reserve=own.filed_stochastic_reserve + amount)
        return found

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Give a contract its cash value, and share the rest by its risk in excess of that (section 13)."""
        return pl.col(CASH_VALUE), (pl.col(SHARE_OF_TAIL) - pl.col(CASH_VALUE)).clip(0)
