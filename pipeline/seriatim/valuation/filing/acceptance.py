"""The Valuation Manual's conditions on a filed figure that can be tested only once the block is projected."""

from collections.abc import Iterator, Mapping

from seriatim.inputs.segment_rules import borrowing_problems, is_filed
from seriatim.inputs.segments import SegmentBasis
from seriatim.valuation.filing.figures import Figures, SegmentFigures
from seriatim.valuation.filing.reinsurance import GROSS, gross_totals
from seriatim.valuation.reserving import COLLAR, SegmentReserve, floats_of
from seriatim.valuation.totals import Totals
from seriatim_kernels.formulas.measures import CASH_VALUE

ROUNDING = 0.5
"""A segment's amounts may be given to the nearest dollar."""


def filing_problems(
    segments: Mapping[str, SegmentBasis],
    reserves: Mapping[str, SegmentReserve],
    filed: Figures,
    totals: Totals,
) -> Iterator[str]:
    """Yield each reason why a segment's minimum or aggregate reserve cannot be given."""
    for name, segment in segments.items():
        if is_filed(segment):
            problems = [
                *borrowing_problems(segment),
                *_collar_problems(segment, reserves[name], filed.segments[name]),
                *_cash_value_problems(name, segment, totals),
            ]
            yield from (f"segments.{name}.{problem}" for problem in problems)


def _collar_problems(
    segment: SegmentBasis, reserve: SegmentReserve, figures: SegmentFigures
) -> Iterator[str]:
    # Given assets move only the stochastic reserve, so they do not matter once that is excluded.
    if segment.starting_assets is None or figures.excluded:
        return
    assets, stochastic = reserve.assets, reserve.stochastic_reserve
    is_near = abs(assets - stochastic) <= COLLAR * abs(stochastic) + 1e-9 * abs(reserve.separate_account)
    if not (is_near or figures.collar_admits(assets, segment.unmodelled_risks)):
        yield (
            f"starting_assets come to {assets:,.0f} with the separate account and less the pimr, and give a "
            f"stochastic reserve of {stochastic:,.0f}. A filed reserve needs them within the collar of "
            "98% to 102% of the reserve (VM-20 section 7.D.3); leave starting_assets out to have them solved"
        )


def _cash_value_problems(name: str, segment: SegmentBasis, totals: Totals) -> Iterator[str]:
    for key in ("net_premium_reserve", "gross_net_premium_reserve"):
        if (given := getattr(segment, key)) is not None:
            basis = gross_totals(totals) if key.startswith(GROSS) else totals
            cash_value = floats_of(basis, name, CASH_VALUE, 1).max()
            if given < cash_value - ROUNDING:
                yield (
                    f"{key} is {given:,.2f}, but cannot be below the policies' cash value of "
                    f"{cash_value:,.2f} (VM-20 section 3.D)"
                )
