"""Segment keys that make sense only under some standards, or together with others."""

from collections.abc import Iterator, Mapping, Sequence

from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.interface.product import Standard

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


def net_premium_problems(segment: Segment, has_npr: bool, products_without: Sequence[str]) -> Iterator[str]:
    """A minimum reserve needs every policy's net premium reserve, and each only once."""
    if segment.net_premium_reserve is not None and has_npr:
        yield "net_premium_reserve is given, but its plans have npr; remove one, or split the segment"
    if has_npr and segment.reserving_category not in (None, "term"):
        yield "reserving_category must be term, as its plans' npr is that category's (VM-20 section 3.B.4)"
    if segment.reserving_category and segment.net_premium_reserve is None and products_without:
        yield (
            f"reserving_category needs a net premium reserve for its {products_without[0]} policies: "
            "write npr in each term plan, or give net_premium_reserve for the whole segment"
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
    wholly_excluded = segment.deterministic_exclusion and segment.stochastic_exclusion == "documented"
    if not segment.reserving_category or wholly_excluded:
        return
    if valuation.projection_years:
        yield (
            "reserving_category asks for the minimum reserve, which is projected until no obligations remain "
            '(VM-20 section 7.A.1.d): remove projection_years, and give short scenarios extend = "flat"'
        )
    if valuation.deterministic_scenarios is None:
        yield (
            "reserving_category asks for the minimum reserve, which needs the deterministic reserve: "
            "give the NAIC's 16 scenarios as path under [deterministic_scenarios]"
        )
