"""Each segment's reserve settings and horizon, once its rows are known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seriatim.inputs.basis import Basis, same_but_for_case
from seriatim.inputs.bonds import Bonds, read_bonds
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.net_premium_rules import NPR_INTEREST
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.valuation import Category, Exclusion, Segment, Valuation
from seriatim.io.faults import Faults
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

KEYS = {
    "bonds": ("vm20", "vm21", "vm22"),
    "pimr": ("vm20", "vm21", "vm22"),
    "reserving_category": ("vm20",),
    "additional_standard_projection_amount": ("vm21",),
}

NEEDS = {
    "stochastic_exclusion": "reserving_category",
    "deterministic_exclusion": "stochastic_exclusion",
    "unmodelled_risks": "reserving_category",
    "net_premium_reserve": "reserving_category",
    "due_and_deferred_premium": "reserving_category",
    "gross_net_premium_reserve": "net_premium_reserve",
    "gross_due_and_deferred_premium": "due_and_deferred_premium",
    "gross_additional_standard_projection_amount": "additional_standard_projection_amount",
}

ALL_OR_NONE = {"reserving_category": "vm20", "additional_standard_projection_amount": "vm21"}
"""Each asks for a total, which must not leave out a segment."""


def segment_problems(valuation: Valuation, standards: Mapping[str, Standard]) -> Iterator[str]:
    segments = {name: valuation.segments.get(name, Segment()) for name in standards}
    for name, segment in segments.items():
        for problem in _problems(segment, standards[name], valuation):
            yield f"segments.{name}.{problem}"
    for key, standard in ALL_OR_NONE.items():
        given = {name: getattr(each, key) for name, each in segments.items() if standards[name] == standard}
        if any(value is not None for value in given.values()):
            for name in (name for name, value in given.items() if value is None):
                yield f"segments.{name}.{key} is required, as another {standard} segment has it"


def is_filed(segment: "Segment | SegmentBasis") -> bool:
    """Return whether the segment asks for a minimum or an aggregate reserve."""
    return any(getattr(segment, key) is not None for key in ALL_OR_NONE)


def borrowing_problems(segment: "Segment | SegmentBasis") -> Iterator[str]:
    if (
        is_filed(segment)
        and segment.borrowing_spread is not None
        and segment.borrowing_spread < segment.spread
    ):
        yield (
            f"borrowing_spread is {segment.borrowing_spread:g}, but a filed reserve cannot borrow for "
            f"less than it reinvests at (VM-20 section 7.E.2); write at least {segment.spread:g}"
        )


def _problems(segment: Segment, standard: Standard, valuation: Valuation) -> Iterator[str]:
    given = [key for key, value in segment if value != Segment.model_fields[key].default]
    for key in given:
        if standard not in KEYS.get(key, [standard]):
            yield f"{key} is for {' or '.join(KEYS[key])}, but the standard is {standard}"
        if NEEDS.get(key, key) not in given:
            yield f"{key} is used only with {NEEDS[key]}"
    if segment.reserving_category == "term" and segment.deterministic_exclusion:
        yield "deterministic_exclusion is not open to term insurance (VM-20 section 6.B.1)"
    if segment.reserving_category == "ulsg" and segment.deterministic_exclusion:
        yield "deterministic_exclusion is not open to a secondary guarantee (VM-20 section 6.B.1)"
    yield from borrowing_problems(segment)
    wholly_excluded = segment.deterministic_exclusion and segment.stochastic_exclusion == "documented"
    if not is_filed(segment) or wholly_excluded:
        return
    if segment.bonds and (
        rungs := [str(r.years) for r in segment.bonds.ladder if r.long_term_spread is None]
    ):
        yield (
            f"bonds.ladder: long_term_spread is required for a filed reserve, in the rungs of "
            f"{', '.join(rungs)} years; write the prescribed spread that today's grades to"
        )
    if valuation.projection_years:
        asking = next(key for key in ALL_OR_NONE if key in given)
        yield (
            f"{asking} asks for a filed reserve, which is projected until no obligations remain: "
            'remove projection_years, and give short scenarios extend = "flat"'
        )
    if segment.reserving_category and valuation.deterministic_scenarios is None:
        yield (
            "reserving_category asks for the minimum reserve, which needs the deterministic reserve: "
            "give the NAIC's 16 scenarios as path under [deterministic_scenarios]"
        )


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
    def facts(self) -> StandardFacts:
        return STANDARDS[self.standard]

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
