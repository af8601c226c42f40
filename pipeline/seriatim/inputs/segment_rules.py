"""Segment keys that make sense only under some standards, or together with others."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.interface.product import Standard

if TYPE_CHECKING:
    from seriatim.inputs.segments import SegmentBasis

STANDARDS = {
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
        if standard not in STANDARDS.get(key, [standard]):
            yield f"{key} is for {' or '.join(STANDARDS[key])}, but the standard is {standard}"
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
