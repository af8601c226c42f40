"""Resolve each segment's reserve settings and horizon, once its rows are known."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

from seriatim.inputs.assets.bonds import Bonds, read_bonds
from seriatim.inputs.assets.hedging import Hedging, read_hedging
from seriatim.inputs.assets.naic_tables import read_naic_tables
from seriatim.inputs.assets.other_assets import series_of
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.statutory_rules import annuity_category_of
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
from seriatim_kernels.ir.measures import POLICY_ASSETS
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

NPR_INTEREST = "npr.interest"  # The plans that have this input ask for net premium reserves.
TEN_YEAR_YIELD = "ust_10y"  # The standard projection discounts guarantees at its opening value.
FILING_KEYS = {key: standard for standard, facts in STANDARDS.items() for key in facts.filing_keys}


@dataclass(frozen=True)
class SegmentBasis:
    """A segment's settings, as in `Segment`, with its standard, horizon and assets resolved."""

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

    def with_horizon(self, months: int, projection_years: int | None) -> Self:
        """Return the segment with the months and years that it needs, if its rows last this many months."""
        months = max(months, int(self.month_in_progress))  # Policies in their last days project no month.
        return replace(self, months=months, years=min(-(-months // 12), projection_years or months))


def resolve_segments(
    valuation: Valuation, basis: Basis, stats: InforceStats, faults: Faults
) -> dict[str, SegmentBasis]:
    """Return the segments that have rows, and note what is wrong with their assets' files."""
    segments, tables = {}, None
    if valuation.naic_tables:
        with faults.collecting():
            tables = read_naic_tables(valuation.naic_tables, valuation.valuation_date, valuation.format)
    for name, months in sorted(stats.months.items()):
        given = valuation.segments.get(name, Segment())
        products = [basis.products[product] for product in stats.products[name]]
        standard = given.standard or min(product.standard for product in products)
        facts, bonds, hedging, guardrail_spread = STANDARDS[standard], None, None, None
        if given.bonds and (tables or not valuation.naic_tables):
            with faults.collecting(f"segments.{name}.bonds: "):
                on = valuation.valuation_date
                bonds = read_bonds(given.bonds, on, valuation.format, tables, facts.guardrail)
        elif tables and facts.guardrail:
            with faults.collecting():  # Cash earns the 1-year yield, so it is compared with 1-year bonds.
                guardrail_spread = max(round(tables.lowest_net_spread(facts.guardrail, 1), 6), 0.0)
        with faults.collecting(f"segments.{name}.hedging: "):
            hedging = read_hedging(given.hedging, products, basis, valuation.format)
        if valuation.statutory and "annuity_category" in facts.filing_keys and not given.annuity_category:
            given = given.model_copy(update={"annuity_category": annuity_category_of(products)})
        has_deterministic = facts.has_deterministic_reserve and valuation.deterministic_scenarios is not None
        in_progress = facts.holds_assets and (has_deterministic or filing_key(given) is not None)
        resolved: dict[str, Any] = {
            "standard": standard,
            "bonds": bonds,
            "hedging": hedging,
            "other_assets": series_of(name) if given.other_assets else (),
        }
        segments[name] = SegmentBasis(
            **dict(given) | resolved,
            months=0,
            years=0,
            has_npr=bool(given.reserving_category) or any(NPR_INTEREST in each.inputs for each in products),
            guardrail_spread=guardrail_spread,
            has_loans=any(POLICY_ASSETS in each.monthly.measures for each in products),
            cedes=name in stats.ceding,
            month_in_progress=in_progress,
            statutory=valuation.statutory,
        ).with_horizon(months, basis.projection_years)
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


def with_yields(needs: Mapping[str, int], segments: Mapping[str, SegmentBasis]) -> dict[str, int]:
    """Return the last month that is read of each series, by the products (`needs`) or by the assets."""
    needs = dict(needs)
    for segment in segments.values():
        needs |= {name: max(needs.get(name, 0), segment.last_yield_month) for name in segment.yields}
        needs |= {name: max(needs.get(name, 0), segment.months - 1) for name in segment.indices}
        if segment.standard_projection:
            needs.setdefault(TEN_YEAR_YIELD, 0)
    return dict(sorted(needs.items()))
