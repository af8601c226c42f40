"""The statutory reserve: one figure for each segment, whatever its standard, and the part that governs it."""

import math
from dataclasses import replace

from seriatim.projection.totals import Totals, floats_of
from seriatim.standards.figures import FILED, FiguresBySegment
from seriatim.standards.reserves import Segments
from seriatim_kernels.ir.measures import CASH_VALUE


def with_statutory_reserves(
    segments: Segments, figures: FiguresBySegment, totals: Totals
) -> FiguresBySegment:
    """Return the figures with each segment's statutory reserve, if the valuation asks for it."""
    found = dict(figures)
    for name, segment in segments.items():
        if segment.statutory:
            reserve = math.fsum(getattr(figures[name], key) or 0 for key in FILED)
            governing = _governing(name, segments, figures, totals)
            found[name] = replace(figures[name], statutory_reserve=reserve, governing=governing)
    return found


def _governing(name: str, segments: Segments, figures: FiguresBySegment, totals: Totals) -> str:
    """Return the part of a segment's reserve that decides its amount."""
    own = figures[name]
    if own.formula_reserve is not None:
        return "formula"
    if own.aggregate_reserve is not None:
        if math.isclose(own.aggregate_reserve, floats_of(totals, name, CASH_VALUE, 1).max()):
            return "cash value"
        if own.excluded:
            return "deterministic"
        return "standard projection" if own.aggregate_reserve > own.filed_stochastic_reserve else "stochastic"
    if own.minimum_reserve == (own.net_premium_reserve or 0):
        return "net premium"
    # VM-20 compares the modelled reserves over a category, and not segment by segment.
    group = own.reserving_category, own.excluded
    peers = {key: each for key, each in figures.items() if (each.reserving_category, each.excluded) == group}
    stochastic = sum(
        each.filed_stochastic_reserve + segments[key].unmodelled_risks for key, each in peers.items()
    )
    deterministic = sum(each.deterministic_reserve or 0 for each in peers.values())
    return "stochastic" if stochastic > deterministic and not own.excluded else "deterministic"
