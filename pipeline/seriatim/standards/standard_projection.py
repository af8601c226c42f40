"""VM-21's additional standard projection amount, from the totals of the two bases (section 6.B.3)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from seriatim.projection.totals import CEDED, NET, PRESCRIBED, PRESCRIBED_CEDED
from seriatim.standards.figures import FiguresBySegment, ProjectedBlock
from seriatim.standards.hedging import without_future_hedging
from seriatim.standards.reinsurance import totals_on
from seriatim.standards.reserves import Segments, reserves_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail
from seriatim_kernels.reserves.scenario_reserves import ScenarioReserves

BUFFER_LEVEL = 0.65


class Comparison(NamedTuple):
    """The prescribed projection amount, the buffer, and the excess of the first over the company's CTE70."""

    amount: float
    buffer: float
    excess: float  # This is net of the buffer, and may be negative.

    @classmethod
    def of(cls, company: ScenarioReserves, prescribed: ScenarioReserves) -> "Comparison":
        high, low = (tail(company.unfloored, at, company.sample).cte for at in (RESERVE_LEVEL, BUFFER_LEVEL))
        amount, buffer = prescribed.tail().cte, high - low
        return cls(amount, buffer, amount - company.tail().cte - buffer)


def with_standard_projection(
    segments: Segments, figures: FiguresBySegment, basis: str, block: ProjectedBlock
) -> FiguresBySegment:
    """Return the figures with each segment's part in the amount, on the net or the gross basis."""
    if not (asking := {name: each for name, each in segments.items() if each.standard_projection}):
        return figures
    totals, scenarios = block.totals_by_basis, block.scenarios
    company = totals_on(basis, totals)
    prescribed = totals_on(basis, {NET: totals.get(PRESCRIBED, {}), CEDED: totals.get(PRESCRIBED_CEDED, {})})

    compared = {}
    for name, segment in asking.items():
        adjusted = without_future_hedging(segment)
        runs = (reserves_of(name, adjusted, each, scenarios) for each in (company, prescribed))
        compared[name] = Comparison.of(*runs)
    shares = shares_of_amount({name: each.excess for name, each in compared.items()})
    return figures | {
        name: replace(
            figures[name],
            prescribed_projection_amount=each.amount,
            standard_projection_buffer=each.buffer,
            additional_standard_projection_amount=shares[name],
        )
        for name, each in compared.items()
    }


def shares_of_amount(excess: Mapping[str, float]) -> dict[str, float]:
    """Floor the sum of the segments' excesses at 0, and share it among those whose own is positive."""
    amount = max(math.fsum(excess.values()), 0.0)
    positive = math.fsum(max(each, 0.0) for each in excess.values())
    return {name: amount * (each / positive) if each > 0 else 0.0 for name, each in excess.items()}
