"""The same block as if nothing had been ceded: VM-20 section 8.D and VM-21 section 5."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.totals import Totals, add_into
from seriatim_kernels.ir.measures import CEDED

GROSS = "gross_"

GIVEN = ("net_premium_reserve", "due_and_deferred_premium", "additional_standard_projection_amount")


def ceded_segments(totals: Totals) -> list[str]:
    return sorted({segment for segment, measure in totals if measure in CEDED.values()})


def unceded(cells: pl.DataFrame) -> pl.DataFrame:
    """A column wins over a plan's value."""
    return cells.with_columns(quota_share=0.0)


def gross_totals(totals: Totals) -> Totals:
    """The projection's net totals, with the ceded part added back."""
    gross = dict(totals)
    for measure, ceded in CEDED.items():
        add_into(
            gross, {(segment, measure): sums for (segment, name), sums in totals.items() if name == ceded}
        )
    return gross


def gross_part(totals: Totals) -> Totals:
    return {
        (segment, measure.removeprefix(GROSS)): sums
        for (segment, measure), sums in totals.items()
        if measure.startswith(GROSS)
    }


def gross_segments(segments: Mapping[str, SegmentBasis]) -> dict[str, SegmentBasis]:
    """Given starting assets back only what is kept, so these are solved for."""
    return {
        name: replace(segment, starting_assets=None, **{key: getattr(segment, GROSS + key) for key in GIVEN})
        for name, segment in segments.items()
    }


def not_given_gross(segments: Iterable[SegmentBasis]) -> set[str]:
    """The amounts that any of these segments gives only net."""
    return {
        key
        for segment in segments
        for key in GIVEN
        if getattr(segment, key) is not None and getattr(segment, GROSS + key) is None
    }
