"""The facts in which the reserve standards differ, as one table.

Other code reads a standard's row and never tests its name. Its filing is in `seriatim.standards`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date

from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

FORMULA_RESERVE = "formula_reserve"


@dataclass(frozen=True)
class StandardFacts:
    """This is one standard's row of the table. The defaults are those of a reserve that is not filed."""

    title: str
    figure_name: str = "stochastic reserve"
    level: float = RESERVE_LEVEL
    """The stochastic reserve is the scenario reserves' CTE at this level. At 0, it is their mean."""
    uses_deflators: bool = False
    """Cash flows are discounted with the scenarios' deflators, which makes their mean a price."""
    holds_assets: bool = True
    """Assets are rolled forward. Without them, a scenario's reserve is a present value."""
    discount_multiple: float | None = None
    """Deficiencies are discounted at this multiple of the 1-year Treasury yield, and not the earned rate."""
    cash_value_floor: bool = False
    """A scenario's reserve is at least the cash value. Otherwise it is at least zero less the PIMR."""
    improvement_limit: int | None = None
    """Mortality may improve for at most this many years after the valuation date."""
    insures_lives: bool = False
    """The standard is for life insurance, whose mortality margin must raise mortality."""
    has_deterministic_reserve: bool = False
    models_hedges: bool = False
    """Its segments may hold hedges, and blend two runs by an error factor (section 9 of VM-21 and VM-22)."""
    guardrail: Mapping[int, float] = field(default_factory=dict)
    """The alternative investment strategy has this share of each PBR credit rating. A Treasury's is 0."""
    nets_segments: bool = False
    """Segments' deficiencies may be added by date. VM-21 adds their reserves instead (section 3.D)."""
    capital_level: float | None = None
    """Risk-based capital is based on the CTE at this level."""
    filed_figure: str | None = None
    filing_keys: tuple[str, ...] = ()
    """A segment asks for the filed figure by any one of these keys."""
    exclusion_keys: tuple[str, ...] = ()
    """These keys of a segment concern the tests that may excuse it from a modelled reserve."""
    operative_date: date | None = None
    """Policies that were issued before this day hold formula reserves. Without it, none does."""
    excludes_to_formula: bool = False
    """Policies that pass the stochastic exclusion test may hold formula reserves."""

    @property
    def is_modelled(self) -> bool:
        return self.filed_figure != FORMULA_RESERVE


STANDARDS: dict[Standard, StandardFacts] = {
    "vm20": StandardFacts(
        "VM-20",
        discount_multiple=1.05,  # section 7.H.4
        improvement_limit=20,  # section 9.C.7.f
        insures_lives=True,
        has_deterministic_reserve=True,  # section 4
        guardrail={3: 0.5, 6: 0.5},  # section 7.E.1.g
        nets_segments=True,  # section 5.B.2
        filed_figure="minimum_reserve",  # section 2.A
        filing_keys=("reserving_category",),
        exclusion_keys=("stochastic_exclusion", "deterministic_exclusion"),  # section 6
        operative_date=date(2017, 1, 1),  # Section II, subsection 1.A
    ),
    "vm21": StandardFacts(
        "VM-21",
        cash_value_floor=True,  # section 4.B.1
        models_hedges=True,
        capital_level=0.98,
        guardrail={3: 0.5, 6: 0.5},  # section 4.D.4.b
        filed_figure="aggregate_reserve",  # section 3
        filing_keys=("standard_projection", "additional_standard_projection_amount"),
    ),
    "vm22": StandardFacts(
        "VM-22",
        cash_value_floor=True,  # section 4.B.1
        models_hedges=True,
        guardrail={0: 0.05, 3: 0.15, 6: 0.8},  # section 4.D.3.b
        nets_segments=True,  # section 3.F.5
        filed_figure="aggregate_reserve",  # section 3.A
        filing_keys=("annuity_category",),
        exclusion_keys=("stochastic_exclusion", "single_scenario", "materiality", "improvement_shift"),
        operative_date=date(2026, 1, 1),  # Section II, subsection 2.C
        excludes_to_formula=True,  # section 3.G
    ),
    "formula": StandardFacts("VM-A and VM-C", holds_assets=False, filed_figure=FORMULA_RESERVE),
    "pv": StandardFacts("Present value", holds_assets=False),
    "market_consistent": StandardFacts(
        "Market-consistent value", "market-consistent value", level=0, uses_deflators=True, holds_assets=False
    ),
}
