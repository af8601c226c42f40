"""The statutory reserve: one figure for each segment, whatever its standard, and the part that governs it."""

import math
from dataclasses import replace

from seriatim.projection.totals import Totals, floats_of
from seriatim.standards.figures import FILED, FiguresBySegment, SegmentFigures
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
            governing = figures[name].governing or _governing(name, figures[name], totals)
            found[name] = replace(figures[name], statutory_reserve=reserve, governing=governing)
    return found


def _governing(name: str, own: SegmentFigures, totals: Totals) -> str:
    """Return the part that decides a formula or an aggregate reserve. `VM20` names that of a minimum one."""
    if own.aggregate_reserve is None:
        return "formula"
    if math.isclose(own.aggregate_reserve, floats_of(totals, name, CASH_VALUE, 1).max()):
        return "cash value"
    if own.excluded:
        return "deterministic"
    return "standard projection" if own.aggregate_reserve > own.filed_stochastic_reserve else "stochastic"
