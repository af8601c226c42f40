"""VM-20's minimum reserve (section 2): the net premium reserve, and any excess of the modelled reserve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from seriatim.inputs.segments import SegmentBasis
from seriatim.valuation.filing.figures import SegmentFigures


def with_minimum_reserves(
    figures: Mapping[str, SegmentFigures], segments: Mapping[str, SegmentBasis]
) -> dict[str, SegmentFigures]:
    """The segments of a category that leave out the same reserves are one group, under section 2.A.

    A group's excess goes to the segments that cause it, in proportion to their own: section 2.C.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name, segment in segments.items():
        if segment.reserving_category:
            groups.setdefault((segment.reserving_category, _excluded(segment, figures[name])), []).append(
                name
            )

    found = dict(figures)
    for (_, excluded), names in groups.items():
        members = [(segments[name], figures[name]) for name in names]
        excess, own_excesses = _excess(members, excluded), [_excess([each], excluded) for each in members]
        for name, own in zip(names, own_excesses, strict=True):
            share = excess * (own / math.fsum(own_excesses)) if own else 0.0
            found[name] = replace(
                figures[name],
                reserving_category=segments[name].reserving_category,
                excluded=list(excluded),
                minimum_reserve=(figures[name].net_premium_reserve or 0.0) + share,
            )
    return found


def _excluded(segment: SegmentBasis, figures: SegmentFigures) -> tuple[str, ...]:
    """A group that needs the stochastic reserve needs the deterministic one too: section 6.B.1."""
    failed = segment.stochastic_exclusion == "ratio_test" and not figures.passes_ratio_test
    if segment.stochastic_exclusion is None or failed:
        return ()
    return ("stochastic", "deterministic") if segment.deterministic_exclusion else ("stochastic",)


def _excess(members: Sequence[tuple[SegmentBasis, SegmentFigures]], excluded: Sequence[str]) -> float:
    def total(name: str) -> float:
        return math.fsum(getattr(figures, name) for _, figures in members)

    if "deterministic" in excluded:
        return 0.0
    modelled = total("deterministic_reserve")
    if "stochastic" not in excluded:
        unmodelled_risks = math.fsum(segment.unmodelled_risks for segment, _ in members)
        modelled = max(modelled, total("stochastic_reserve") + unmodelled_risks)
    return max(modelled - (total("net_premium_reserve") - total("due_and_deferred_premium")), 0.0)
