"""VM-21's additional standard projection amount, from the totals of the two bases (section 6.B.3)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from seriatim.projection.totals import CEDED, NET, PRESCRIBED, PRESCRIBED_CEDED
from seriatim.standards.figures import FiguresBySegment, ProjectedBlock
from seriatim.standards.hedging import without_future_hedging
from seriatim.standards.reinsurance import totals_on
from seriatim.standards.reserves import Reserves, SegmentReserve, Segments, reserves_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail
from seriatim_kernels.reserves.scenario_reserves import ScenarioReserves

BUFFER_LEVEL = 0.65


class Comparison(NamedTuple):
    """This holds the prescribed projection amount, the buffer, and the first's excess over company CTE70."""

    amount: float
    buffer: float
    excess: float  # This is net of the buffer, and may be negative.

    @classmethod
    def of(cls, company: SegmentReserve | ScenarioReserves, prescribed: ScenarioReserves) -> "Comparison":
        high, low = (tail(company.unfloored, at, company.sample).cte for at in (RESERVE_LEVEL, BUFFER_LEVEL))
        amount, buffer = prescribed.tail().cte, high - low
        return cls(amount, buffer, amount - company.tail().cte - buffer)


def with_standard_projection(
    segments: Segments, reserves: Reserves, figures: FiguresBySegment, basis: str, block: ProjectedBlock
) -> FiguresBySegment:
    """Return the figures with each segment's own excess as its amount, for `VM21` to floor and share."""
    if not (asking := [name for name, segment in segments.items() if segment.standard_projection]):
        return figures
    found, totals = dict(figures), block.totals_by_basis
    own = totals_on(basis, totals)
    prescribed = totals_on(basis, {NET: totals.get(PRESCRIBED, {}), CEDED: totals.get(PRESCRIBED_CEDED, {})})
    for name in asking:
        solve = partial(reserves_of, name, without_future_hedging(segments[name]), scenarios=block.scenarios)
        # The adjusted run is solved again, because alone it may be highest under the other strategy.
        company = solve(own) if reserves[name].adjusted else reserves[name]
        amount, buffer, excess = Comparison.of(company, solve(prescribed))
        found[name] = replace(
            figures[name],
            prescribed_projection_amount=amount,
            standard_projection_buffer=buffer,
            additional_standard_projection_amount=excess,
        )
    return found


def shares_of_amount(excess: Mapping[str, float]) -> dict[str, float]:
    """Floor the sum of the segments' excesses at 0, and share it among those whose own is positive."""
    amount = max(math.fsum(excess.values()), 0.0)
    positive = math.fsum(max(each, 0.0) for each in excess.values())
    return {name: amount * (each / positive) if each > 0 else 0.0 for name, each in excess.items()}
