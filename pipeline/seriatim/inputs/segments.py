"""Each segment's reserve settings and horizon, once its rows are known."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seriatim.inputs.basis import Basis, same_but_for_case
from seriatim.inputs.bonds import Bonds, read_bonds
from seriatim.inputs.faults import Faults
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.net_premium_rules import NPR_INTEREST
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segment_rules import segment_problems
from seriatim.inputs.valuation import Category, Exclusion, Segment, Valuation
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
    bonds: Bonds | None = None
    pimr: float = 0.0
    has_npr: bool = False
    """Whether its rows are read for net premium reserves, which `npr` works out or a column gives."""
    reserving_category: Category | None = None
    stochastic_exclusion: Exclusion | None = None
    deterministic_exclusion: bool = False
    unmodelled_risks: float = 0.0
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    additional_standard_projection_amount: float | None = None
    gross_net_premium_reserve: float | None = None
    gross_due_and_deferred_premium: float | None = None
    gross_additional_standard_projection_amount: float | None = None

    @property
    def last_yield_month(self) -> int:
        """The last month whose 1-year yield it needs; below 0 if it needs none."""
        return self.months - 2 if self.standard == "pv" else 12 * self.years - 1

    @property
    def yields(self) -> list[str]:
        """Those that it needs through that month."""
        ladder = self.bonds.ladder if self.bonds else ()
        return [ONE_YEAR_YIELD, *(rung.treasury for rung in ladder)] if self.last_yield_month >= 0 else []


def with_yields(needs: Mapping[str, int], segments: Mapping[str, SegmentBasis]) -> dict[str, int]:
    """By series, the last month that is read: by the products, as in `needs`, or by the assets."""
    needs = dict(needs)
    for segment in segments.values():
        needs |= {name: max(needs.get(name, 0), segment.last_yield_month) for name in segment.yields}
    return dict(sorted(needs.items()))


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
        years, bonds = -(-months // 12), None
        if given.bonds:
            with faults.gathering(f"segments.{name}.bonds: "):
                bonds = read_bonds(given.bonds, valuation.valuation_date, valuation.format)
        products = [basis.products[product] for product in sorted(survey.products[name])]
        has_npr = bool(given.reserving_category) or any(NPR_INTEREST in each.inputs for each in products)
        resolved: dict[str, Any] = {
            "standard": given.standard or defaults[0],
            "bonds": bonds,
            "has_npr": has_npr,
        }
        segments[name] = SegmentBasis(
            **dict(given) | resolved, months=months, years=min(years, basis.projection_years or years)
        )
    standards = {name: segment.standard for name, segment in segments.items()}
    for problem in segment_problems(valuation, standards):
        faults.note(problem)
    return segments
