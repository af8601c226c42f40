"""Resolve each segment's reserve settings and horizon, once its rows are known."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from seriatim.inputs.basis import Basis
from seriatim.inputs.bonds import Bonds, read_bonds
from seriatim.inputs.hedging import Hedging, read_hedging
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.naic_tables import read_naic_tables
from seriatim.inputs.other_assets import series_of
from seriatim.inputs.plans import case_clashes
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.statutory_rules import annuity_category_of, vm22_problems
from seriatim.inputs.valuation import (
    AnnuityCategory,
    Category,
    DeterministicExclusion,
    Exclusion,
    Segment,
    Valuation,
)
from seriatim.io.faults import Faults
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import POLICY_ASSETS
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

NPR_INTEREST = "npr.interest"  # The plans that have this input ask for net premium reserves.
TEN_YEAR_YIELD = "ust_10y"  # The standard projection discounts guarantees at its opening value.
FILING_KEYS = {key: standard for standard, facts in STANDARDS.items() for key in facts.filing_keys}

_WITH_ASSETS = [standard for standard, facts in STANDARDS.items() if facts.holds_assets]
_ONLY_FOR = dict.fromkeys(["bonds", "other_assets", "pimr"], _WITH_ASSETS)
_ONLY_FOR |= {key: [standard] for key, standard in FILING_KEYS.items()}
_ONLY_FOR["hedging"] = [standard for standard, facts in STANDARDS.items() if facts.models_hedges]
_ONLY_FOR |= {"stochastic_exclusion": ["vm20", "vm22"], "deterministic_exclusion": ["vm20"]}
_ONLY_FOR |= {key: ["vm22"] for key in ("single_scenario", "materiality", "improvement_shift")}
_ONLY_FOR["operative_date"] = [standard for standard, facts in STANDARDS.items() if facts.operative_date]
_ONLY_FOR["netting_group"] = [standard for standard, facts in STANDARDS.items() if facts.nets_segments]
_SAME_IN_GROUP = ("standard", "reserving_category", "annuity_category")  # VM-20 5.G, and VM-22 3.F.1
_NOT_IN_GROUP = ("stochastic_exclusion", "single_scenario", "hedging")
_ONLY_WITH = {
    "improvement_shift": "stochastic_exclusion",
    "deterministic_exclusion": "stochastic_exclusion",
    "unmodelled_risks": "reserving_category",
    "net_premium_reserve": "reserving_category",
    "due_and_deferred_premium": "reserving_category",
} | {key: key.removeprefix("gross_") for key in Segment.model_fields if key.startswith("gross_")}


@dataclass(frozen=True)
class SegmentBasis:
    """A segment's settings, as in `Segment`, with its standard, horizon and bonds resolved."""

    standard: Standard
    starting_assets: float | None
    spread: float
    borrowing_spread: float | None
    months: int  # Cash flows run for this many months, through the last month of cover or the last maturity.
    years: int  # Assets are measured at the end of each of this many years.
    bonds: Bonds | None = None
    other_assets: tuple[str, ...] = ()  # These series of the scenarios hold their cash flows and values.
    netting_group: str | None = None
    guardrail_spread: float | None = None  # By the NAIC's tables, cash may earn this in a filed reserve.
    has_loans: bool = False
    pimr: float = 0.0
    has_npr: bool = False  # Its rows have net premium reserves, which `npr` works out or a column gives.
    reserving_category: Category | None = None
    stochastic_exclusion: Exclusion | None = None
    deterministic_exclusion: DeterministicExclusion = False
    unmodelled_risks: float = 0.0
    standard_projection: bool = False
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    additional_standard_projection_amount: float | None = None
    gross_net_premium_reserve: float | None = None
    gross_due_and_deferred_premium: float | None = None
    gross_additional_standard_projection_amount: float | None = None
    statutory: bool = False  # Its filed reserve is part of the valuation's statutory reserve.
    hedging: Hedging | None = None
    operative_date: date | None = None
    annuity_category: AnnuityCategory | None = None
    single_scenario: Exclusion | None = None
    materiality: float | None = None
    improvement_shift: float = 0.01
    month_in_progress: bool = False  # Its filed figures allow for the days until each policy's next month.
    cedes: bool = False  # It has reinsured rows, even if they are in their last days and project nothing.

    @property
    def takes_vm22_test(self) -> bool:
        return bool(self.annuity_category and (self.stochastic_exclusion or self.single_scenario))

    @property
    def facts(self) -> StandardFacts:
        return STANDARDS[self.standard]

    @property
    def is_cut_short(self) -> bool:
        return self.months > 12 * self.years

    @property
    def last_yield_month(self) -> int:
        """The last month whose yields are read, which is negative if none is."""
        if self.facts.holds_assets:
            return 12 * self.years - 1
        return self.months - (1 if self.facts.uses_deflators else 2)

    @property
    def yields(self) -> list[str]:
        rungs = (*self.bonds.ladder, *self.bonds.portfolio_curve) if self.bonds else ()
        others = [DEFLATOR] if self.facts.uses_deflators else [rung.treasury for rung in rungs]
        return [ONE_YEAR_YIELD, *others] if self.last_yield_month >= 0 else []

    @property
    def indices(self) -> set[str]:
        """The hedges read these returns, through the last month of cash flows."""
        return self.hedging.indices if self.hedging else set()


def resolve_segments(
    valuation: Valuation, basis: Basis, stats: InforceStats, faults: Faults
) -> dict[str, SegmentBasis]:
    """Return the segments that have rows, and note what is wrong with their settings."""
    segments, tables = {}, None
    if valuation.naic_tables:
        with faults.collecting():
            tables = read_naic_tables(valuation.naic_tables, valuation.valuation_date, valuation.format)
        if not any(segment.bonds or filing_key(segment) for segment in valuation.segments.values()):
            faults.note("naic_tables is used only for bonds and filed reserves, and no segment has either")
    faults.note(*_name_problems(valuation, basis, stats))
    for name, months in sorted(stats.months.items()):
        given = valuation.segments.get(name, Segment())
        products = [basis.products[product] for product in stats.products[name]]
        defaults = sorted({product.standard for product in products})
        if given.standard is None and len(defaults) > 1:
            differing = " and ".join(defaults)
            faults.note(f"segments.{name}.standard is required, as its products' differ: {differing}")
        has_npr = bool(given.reserving_category) or any(NPR_INTEREST in each.inputs for each in products)
        standard, bonds = given.standard or defaults[0], None
        if given.bonds and (tables or not valuation.naic_tables):
            with faults.collecting(f"segments.{name}.bonds: "):
                on, guardrail = valuation.valuation_date, STANDARDS[standard].guardrail
                bonds = read_bonds(given.bonds, on, valuation.format, tables, guardrail)
        facts = STANDARDS[standard]
        if valuation.statutory and "annuity_category" in facts.filing_keys and not given.annuity_category:
            given = given.model_copy(update={"annuity_category": annuity_category_of(products)})
        faults.note(
            *(f"segments.{name}.{each}" for each in _scope_problems(given, facts, products, valuation))
        )
        has_deterministic = facts.has_deterministic_reserve and valuation.deterministic_scenarios is not None
        in_progress = facts.holds_assets and (has_deterministic or filing_key(given) is not None)
        months = max(months, int(in_progress))  # Policies in their last days have no month to project.
        years = -(-months // 12)
        years = min(years, basis.projection_years or years)
        settings: dict[str, Any] = dict(given) | {"standard": standard, "bonds": bonds}
        settings |= {"statutory": valuation.statutory, "month_in_progress": in_progress}
        settings["cedes"] = name in stats.ceding
        settings["other_assets"] = series_of(name) if given.other_assets else ()
        if tables and facts.guardrail and not given.bonds:
            with faults.collecting():  # Cash earns the 1-year yield, so it is compared with 1-year bonds.
                settings["guardrail_spread"] = max(
                    round(tables.lowest_net_spread(facts.guardrail, 1), 6), 0.0
                )
        settings["has_loans"] = any(POLICY_ASSETS in each.monthly.measures for each in products)
        with faults.collecting(f"segments.{name}.hedging: "):
            settings["hedging"] = None  # This stands if the table is refused.
            settings["hedging"] = read_hedging(given.hedging, products, basis, valuation.format)
        segments[name] = SegmentBasis(**settings, months=months, years=years, has_npr=has_npr)
        faults.note(*(f"segments.{name}.{each}" for each in guardrail_problems(segments[name])))
    faults.note(*_key_problems(valuation, segments), *_netting_problems(segments))
    if valuation.capital and not any(
        each.facts.capital_level and filing_key(each) for each in segments.values()
    ):
        faults.note("capital: C-3 is measured from VM-21's aggregate reserve, for which no segment asks")
    return segments


def with_volatilities(
    segments: Mapping[str, SegmentBasis], scenarios: Scenarios, faults: Faults
) -> dict[str, SegmentBasis]:
    """Return the segments with the implied volatility of each option that they hold."""
    found = dict(segments)
    for name, segment in segments.items():
        if segment.hedging and not faults:
            with faults.collecting(f"segments.{name}.hedging: "):
                ust_1y = float(scenarios.series[ONE_YEAR_YIELD][0, 0])
                found[name] = replace(segment, hedging=segment.hedging.calibrated(ust_1y))
    return found


def with_indices(funds: Collection[str], segments: Mapping[str, SegmentBasis]) -> set[str]:
    """Return the series that are returns: the products' funds, and the indices of the segments' hedges."""
    return set(funds).union(*(segment.indices for segment in segments.values()))


def filing_key(segment: Segment | SegmentBasis) -> str | None:
    """Return the key by which the segment asks for a filed reserve, if it does. An amount of 0 asks too."""
    given = {key: getattr(segment, key) for key in FILING_KEYS}
    return next((key for key, value in given.items() if value is not None and value is not False), None)


def filing_standard(segment: Segment | SegmentBasis) -> Standard | None:
    """Return the standard whose filed reserve the segment asks for, if it asks for one."""
    return FILING_KEYS.get(filing_key(segment) or "")


def guardrail_problems(segment: SegmentBasis) -> Iterator[str]:
    """Test a segment that holds cash by its net spread, as the note to VM-20 section 7.E.1.g allows."""
    if (most := segment.guardrail_spread) is not None and segment.spread > most and filing_standard(segment):
        yield (
            f"spread is {segment.spread:g}, but the reinvestment guardrail lets cash earn only {most:g} in a "
            "filed reserve; write at most that, or give the segment bonds"
        )


def with_yields(needs: Mapping[str, int], segments: Mapping[str, SegmentBasis]) -> dict[str, int]:
    """Return the last month that is read of each series, by the products (`needs`) or by the assets."""
    needs = dict(needs)
    for segment in segments.values():
        needs |= {name: max(needs.get(name, 0), segment.last_yield_month) for name in segment.yields}
        needs |= {name: max(needs.get(name, 0), segment.months - 1) for name in segment.indices}
        if segment.standard_projection:
            needs.setdefault(TEN_YEAR_YIELD, 0)
    return dict(sorted(needs.items()))


def _scope_problems(
    segment: Segment, facts: StandardFacts, products: Sequence[Formulas], valuation: Valuation
) -> Iterator[str]:
    """Yield what is wrong with the keys that say which of a segment's policies are modelled, and how."""
    if facts.excludes_to_formula:
        yield from vm22_problems(segment, products, valuation)
    elif segment.stochastic_exclusion and not segment.reserving_category:
        yield "stochastic_exclusion is used only with reserving_category"
    if any(STANDARDS[product.standard].is_modelled != facts.is_modelled for product in products):
        yield "standard must be formula for the product formula, and for no other; give it its own segment"
    if segment.operative_date and not valuation.statutory:
        yield "operative_date is used only with statutory = true"
    elif segment.operative_date and segment.operative_date < (facts.operative_date or date.min):
        yield f"operative_date cannot be before {facts.title}'s own, {facts.operative_date}"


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
            if standard not in (allowed := _ONLY_FOR.get(key, [standard])):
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
