"""Check that each segment's keys go with its standard, with each other, and with the other segments'."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.plans import case_clashes
from seriatim.inputs.segments import SegmentBasis, filing_key, filing_standard
from seriatim.inputs.statutory_rules import annuity_category_of
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

GUARDRAIL = "reinvestment_guardrail"

_SAME_IN_GROUP = ("standard", "reserving_category", "annuity_category")  # VM-20 5.G, and VM-22 3.F.1
_NOT_IN_GROUP = ("stochastic_exclusion", "single_scenario", "hedging")
_ONLY_WITH = {
    "improvement_shift": "stochastic_exclusion",
    "deterministic_exclusion": "stochastic_exclusion",
    "unmodelled_risks": "reserving_category",
    "net_premium_reserve": "reserving_category",
    "due_and_deferred_premium": "reserving_category",
} | {key: key.removeprefix("gross_") for key in Segment.model_fields if key.startswith("gross_")}


def segment_problems(
    valuation: Valuation, basis: Basis, stats: InforceStats, segments: Mapping[str, SegmentBasis]
) -> Iterator[str]:
    """Yield what is wrong with the settings of the segments, once they have been resolved."""
    has_bonds = any(segment.bonds for segment in valuation.segments.values())
    if valuation.naic_tables and not (has_bonds or any(map(filing_key, segments.values()))):
        yield "naic_tables is used only for bonds and filed reserves, and no segment has either"
    yield from _name_problems(valuation, basis, stats)
    for name, segment in segments.items():
        products = [basis.products[product] for product in stats.products[name]]
        defaults = sorted({product.standard for product in products})
        if valuation.segments.get(name, Segment()).standard is None and len(defaults) > 1:
            yield f"segments.{name}.standard is required, as its products' differ: {' and '.join(defaults)}"
        for problem in (*_scope_problems(segment, products, valuation), *guardrail_problems(segment)):
            yield f"segments.{name}.{problem}"
    yield from _key_problems(valuation, segments)
    yield from _netting_problems(segments)
    has_capital = any(each.facts.capital_level and filing_key(each) for each in segments.values())
    if valuation.capital and not has_capital:
        yield "capital: C-3 is measured from VM-21's aggregate reserve, for which no segment asks"


def guardrail_problems(segment: SegmentBasis) -> Iterator[str]:
    """Test a segment that holds cash by its net spread, as the note to VM-20 section 7.E.1.g allows."""
    if (most := segment.guardrail_spread) is not None and segment.spread > most and filing_standard(segment):
        yield (
            f"spread is {segment.spread:g}, but the reinvestment guardrail lets cash earn only {most:g} in a "
            "filed reserve; write at most that, or give the segment bonds"
        )


def untested_rules(segments: Mapping[str, SegmentBasis]) -> dict[str, list[str]]:
    """Return each rule that the inputs give no means of testing, with the filed segments that it may bind."""

    def may_exceed_guardrail(each: SegmentBasis) -> bool:
        return not each.bonds.guardrail if each.bonds else each.spread > 0 and each.guardrail_spread is None

    names = [name for name, each in segments.items() if filing_standard(each) and may_exceed_guardrail(each)]
    return {GUARDRAIL: names} if names else {}


def _scope_problems(
    segment: SegmentBasis, products: Sequence[Formulas], valuation: Valuation
) -> Iterator[str]:
    """Yield what is wrong with the keys that say which of a segment's policies are modelled, and how."""
    facts = segment.facts
    if facts.excludes_to_formula:
        yield from _vm22_problems(segment, products, valuation)
    elif segment.stochastic_exclusion and not segment.reserving_category:
        yield "stochastic_exclusion is used only with reserving_category"
    if any(STANDARDS[product.standard].is_modelled != facts.is_modelled for product in products):
        yield "standard must be formula for the product formula, and for no other; give it its own segment"
    if segment.operative_date and not valuation.statutory:
        yield "operative_date is used only with statutory = true"
    elif segment.operative_date and segment.operative_date < (facts.operative_date or date.min):
        yield f"operative_date cannot be before {facts.title}'s own, {facts.operative_date}"


def _vm22_problems(
    segment: SegmentBasis, products: Sequence[Formulas], valuation: Valuation
) -> Iterator[str]:
    """Yield what is wrong with a segment's category and tests, once its category has been inferred."""
    category, tests = segment.annuity_category, (segment.stochastic_exclusion, segment.single_scenario)
    for name, right in sorted({product.name: annuity_category_of([product]) for product in products}.items()):
        if right and category not in (None, right, "combined"):
            yield (
                f"annuity_category must be {right} for {name}. Give each category a segment of its own, or "
                'write "combined" if they share their risk management and assets (VM-22 section 3.F.2)'
            )
    if segment.stochastic_exclusion and not valuation.statutory:
        yield "stochastic_exclusion holds the policies' formula reserves under VM-22; write statutory = true"
    if segment.single_scenario and category != "payout":
        yield (
            'single_scenario needs annuity_category = "payout", since it is for stable cash flows without '
            "hedges or owners' options (VM-22 section 7.E.1)"
        )
    if category == "combined" and segment.stochastic_exclusion:
        yield "stochastic_exclusion cannot test payout and accumulation together (VM-22 section 7.C.2.d)"
    if any(tests) and segment.hedging:
        yield "hedging rules out stochastic_exclusion and single_scenario (VM-22 sections 7.A.1.c, 7.E.1.b)"
    if "ratio_test" in tests and segment.materiality is None:
        yield (
            "materiality is required for a ratio test; write the ratio that would trigger your materiality "
            "standard, or 0.06 if that is higher (VM-22 section 7.C.1)"
        )
    if "ratio_test" not in tests and segment.materiality is not None:
        yield 'materiality is used only with a "ratio_test"'
    if any(tests) and valuation.deterministic_scenarios is None:
        key = "single_scenario" if segment.single_scenario else "stochastic_exclusion"
        yield f"{key} needs the NAIC's 16 scenarios; give them as path under [deterministic_scenarios]"


def _name_problems(valuation: Valuation, basis: Basis, stats: InforceStats) -> Iterator[str]:
    for twins in case_clashes(stats.months):
        yield f"The in-force's segments {twins} differ only in case; name the segment under [segments]."
    planned = [
        plan.segment or (basis.products[plan.product].name if plan.product is not None else "")
        for plan in basis.plans
    ]
    used = {name.casefold() for name in [*stats.months, *planned]}
    for name in valuation.segments:
        if name.casefold() not in used and all(plan.is_valid for plan in basis.plans):
            known = ", ".join(sorted(stats.months))
            yield f"segments.{name}: no plan or row is in it; the segments are {known}"


def _key_problems(valuation: Valuation, segments: Mapping[str, SegmentBasis]) -> Iterator[str]:
    """Yield a problem for each key that does not go with the segment's standard or with its other keys."""
    priced = [name for name, segment in segments.items() if segment.facts.uses_deflators]
    for name, segment in segments.items():
        if priced and name not in priced:
            yield (
                f"segments.{name}.standard is {segment.standard}, but a reserve cannot be added to the price "
                f'of {priced[0]}; set standard = "{segments[priced[0]].standard}", or value the two apart'
            )
        written, standard = valuation.segments.get(name, Segment()), segment.standard
        given = [key for key, value in written if value != Segment.model_fields[key].default]
        for key in given:
            allowed = [each for each, facts in STANDARDS.items() if key in _own_keys(facts)]
            if allowed and standard not in allowed:
                yield f"segments.{name}.{key} is for {' or '.join(allowed)}, but the standard is {standard}"
            if _ONLY_WITH.get(key, key) not in given:
                yield f"segments.{name}.{key} is used only with {_ONLY_WITH[key]}"
        # A filed reserve is a total over its standard's segments, so none of them may be left out.
        if segment.facts.is_modelled and filing_standard(segment) != standard:
            asking = " or ".join(segment.facts.filing_keys)
            if segment.statutory and asking:
                yield f"segments.{name}.{asking} is required for the statutory reserve"
            elif segment.statutory:
                yield f"segments.{name}: standard {standard} gives no statutory reserve; choose another"
            elif any(filing_standard(each) == each.standard == standard for each in segments.values()):
                yield f"segments.{name}.{asking} is required, as another {standard} segment has it"


def _own_keys(facts: StandardFacts) -> list[str]:
    """Return the keys that a standard's segments may write, of those that are not for every standard."""
    by_fact = {
        **dict.fromkeys(["bonds", "other_assets", "pimr"], facts.holds_assets),
        "hedging": facts.models_hedges,
        "netting_group": facts.nets_segments,
        "operative_date": facts.operative_date is not None,
    }
    return [*facts.filing_keys, *facts.exclusion_keys, *filter(by_fact.get, by_fact)]


def _netting_problems(segments: Mapping[str, SegmentBasis]) -> Iterator[str]:
    for name, segment in segments.items():
        if (group := segment.netting_group) is None:
            continue
        place, own = f"segments.{name}.netting_group", vars(segment)
        peers = {peer: vars(each) for peer, each in segments.items() if each.netting_group == group}
        if len(peers) == 1:
            yield f'{place}: no other segment with policies is in "{group}"; correct the name, or remove it'
        first = next(iter(peers))
        for key in (key for key in _SAME_IN_GROUP if own.get(key) != peers[first].get(key)):
            yield f"{place}: the Valuation Manual bars netting with {first}, whose {key} is different"
        for key in filter(own.get, _NOT_IN_GROUP):
            yield f"{place} cannot stand beside {key}, which is for one segment; merge the segments instead"
