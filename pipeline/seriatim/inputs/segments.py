"""Each segment's reserve settings and horizon, once its rows are known."""

from dataclasses import dataclass

from seriatim.inputs.basis import Basis, same_but_for_case
from seriatim.inputs.faults import Faults
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.interface.product import Standard


@dataclass(frozen=True)
class SegmentBasis:
    standard: Standard
    starting_assets: float | None
    spread: float
    borrowing_spread: float | None
    months: int
    """Through its last month of cover or last maturity."""
    years: int
    """Those at whose ends its assets are measured."""

    @property
    def last_yield_month(self) -> int:
        """The last month whose 1-year yield it needs; below 0 if it needs none."""
        return self.months - 2 if self.standard == "pv" else 12 * self.years - 1


def resolve_segments(
    valuation: Valuation, basis: Basis, survey: Survey, faults: Faults
) -> dict[str, SegmentBasis]:
    for twins in same_but_for_case(survey.months):
        faults.note(
            f"The in-force's segments {twins} differ only in case; name the segment under [segments]."
        )
    planned = [
        plan.segment or (basis.products[plan.product].name if plan.product is not None else "")
        for plan in basis.plans
    ]
    used = {name.casefold() for name in [*survey.months, *planned] if isinstance(name, str)}
    for name in valuation.segments:
        if name.casefold() not in used and all(plan.sound for plan in basis.plans):
            faults.note(
                f"segments.{name}: no plan or row is in it; the segments are "
                f"{', '.join(sorted(survey.months))}"
            )

    segments = {}
    for name, months in sorted(survey.months.items()):
        given = valuation.segments.get(name, Segment())
        defaults = sorted({basis.products[product].standard for product in survey.products[name]})
        if given.standard is None and len(defaults) > 1:
            faults.note(
                f"segments.{name}.standard is required, as its products' differ: {' and '.join(defaults)}"
            )
        years = -(-months // 12)
        segments[name] = SegmentBasis(
            given.standard or defaults[0],
            given.starting_assets,
            given.spread,
            given.borrowing_spread,
            months,
            min(years, basis.projection_years or years),
        )
    return segments
