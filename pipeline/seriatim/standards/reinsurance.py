"""The gross basis: the same block as if nothing had been ceded (VM-20 section 8.D, VM-21 section 5)."""

from dataclasses import fields, replace

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.model import Model
from seriatim.projection.totals import CEDED, GROSS, NET, Totals, TotalsByBasis, add_into
from seriatim.standards.reserves import Segments
from seriatim_kernels.ir.treaties import treaties_of

GIVEN_AMOUNTS = [each.name.removeprefix("gross_") for each in fields(SegmentBasis) if "gross_" in each.name]
"""A segment gives these amounts net of reinsurance, and may give each gross as well."""


def ceded_segments(totals: TotalsByBasis) -> list[str]:
    return sorted({segment for segment, _ in totals.get(CEDED, ())})


def rows_on(basis: str, model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return rows of the in-force as they are valued on the net or the gross basis."""
    shares = {key: 0.0 for each in model.basis.products for key in treaties_of(each.inputs).values()}
    return frame.with_columns(**shares) if basis == GROSS else frame  # A column overrides the plan.


def gross_totals(totals: TotalsByBasis) -> Totals:
    """Return the net totals with the ceded part added back."""
    add_into(gross := dict(totals[NET]), totals.get(CEDED, {}))
    return gross


def gross_segments(segments: Segments, totals: TotalsByBasis) -> dict[str, SegmentBasis]:
    """Return the gross settings of the segments that cede.

    Their starting assets are solved for, since given assets back only what is retained.
    """
    gross = {}
    for name in ceded_segments(totals):
        amounts = {key: getattr(segments[name], f"gross_{key}") for key in GIVEN_AMOUNTS}
        gross[name] = replace(segments[name], starting_assets=None, **amounts)
    return gross
