"""The same block as if nothing had been ceded: VM-20 section 8.D and VM-21 section 5."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.totals import CEDED, NET, Totals, TotalsByBasis, add_into

GIVEN = ("net_premium_reserve", "due_and_deferred_premium", "additional_standard_projection_amount")


def ceded_segments(totals: TotalsByBasis) -> list[str]:
    return sorted({segment for segment, _ in totals.get(CEDED, ())})


def without_reinsurance(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(quota_share=0.0)  # a column wins over a plan's value


def gross_totals(totals: TotalsByBasis) -> Totals:
    """Return the net totals with the ceded part added back."""
    add_into(gross := dict(totals[NET]), totals.get(CEDED, {}))
    return gross


def gross_segments(segments: Mapping[str, SegmentBasis]) -> dict[str, SegmentBasis]:
    """Given starting assets back only what is kept, so these are solved for."""
    return {
        name: replace(
            segment, starting_assets=None, **{key: getattr(segment, f"gross_{key}") for key in GIVEN}
        )
        for name, segment in segments.items()
    }


def not_given_gross(segments: Iterable[SegmentBasis]) -> set[str]:
    """The amounts that any of these segments gives only net."""
    return {
        key
        for segment in segments
        for key in GIVEN
        if getattr(segment, key) is not None and getattr(segment, f"gross_{key}") is None
    }
