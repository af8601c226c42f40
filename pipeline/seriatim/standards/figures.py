"""The figures that a run reports beside its stochastic reserve, and the steps that a standard takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import polars as pl

from seriatim.display import ALL, Exhibit, Printable
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Category
from seriatim.projection.chunks import Chunk, RowSource
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals, TotalsByBasis
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Segments
from seriatim_kernels.reserves.standards import STANDARDS

EXCLUSION_LIMIT = 0.06  # VM-20 section 6.A.2.a
SHARE_OF_TAIL = "share_of_tail"  # This column is a policy's own contribution to its segment's CTE.
FILED = list(dict.fromkeys(facts.filed_figure for facts in STANDARDS.values() if facts.filed_figure))
STANDARD_PROJECTION = ("prescribed_projection_amount", "additional_standard_projection_amount")
TOTALS = ("net_premium_reserve", "deterministic_reserve", *STANDARD_PROJECTION, *FILED, "statutory_reserve")
BY_CATEGORY = ("net_premium_reserve", "due_and_deferred_premium", "minimum_reserve")

FiguresBySegment = dict[str, "SegmentFigures"]
Weigher = Callable[[pl.DataFrame], pl.DataFrame]
"""A weigher gives rows of one segment their `base`, and any of the weights that `allocation` names."""


@dataclass(frozen=True)
class SegmentFigures:
    """These are one segment's figures. One that the valuation did not ask for is None."""

    stochastic_reserve: float
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    deterministic_reserve: float | None = None
    deterministic_strategy: str | None = None
    """If the guardrail was tested, the `company` or the `guardrail` strategy gave that reserve."""
    adjusted_reserves: dict[str, float] | None = None
    """This holds the deterministic reserve on each of the 16 scenarios, by the scenario's number."""
    present_value_of_benefits: float | None = None
    exclusion_ratio: float | None = None
    reserving_category: Category | None = None
    excluded: list[str] | None = None
    """The minimum reserve leaves out these modelled reserves: `stochastic`, and perhaps `deterministic`."""
    minimum_reserve: float | None = None
    """This is the segment's share of its category's minimum reserve."""
    prescribed_projection_amount: float | None = None
    standard_projection_buffer: float | None = None
    additional_standard_projection_amount: float | None = None
    """This is the segment's share of the amount that VM-21's standard projection finds."""
    aggregate_reserve: float | None = None
    yrt_credit: float | None = None
    """This comes off the modelled reserves, for renewable term that is not projected (VM-20 8.C.18)."""
    future_net_premiums: float | None = None
    """The deterministic exclusion test is passed if this sum is at most `future_gross_premiums`."""
    future_gross_premiums: float | None = None
    formula_reserve: float | None = None
    """The in-force gives this total for the policies that are outside principle-based reserving."""
    statutory_reserve: float | None = None
    """This is the minimum, aggregate or formula reserve, whichever the segment has."""
    governing: str | None = None
    """This part decides the statutory reserve: `net premium`, `deterministic`, `stochastic`,
    `standard projection`, `cash value` or `formula`."""
    month_in_progress: float | None = None
    """A filed reserve adds this to the stochastic reserve. The deterministic reserve includes its own."""
    shifted_reserves: dict[str, dict[str, float]] | None = None
    """These are VM-22's adjusted reserves with `more_improvement` and with `less_improvement`."""
    single_scenario_ratio: float | None = None
    exclusion_limit: float | None = None
    """Under VM-22, a ratio must be below this, the lesser of 6% and the segment's `materiality`."""

    @property
    def filed_stochastic_reserve(self) -> float:
        return self.stochastic_reserve + (self.month_in_progress or 0.0)

    @property
    def headline(self) -> float:
        """Analyses explain this figure: the statutory reserve if there is one, or else the stochastic."""
        return self.stochastic_reserve if self.statutory_reserve is None else self.statutory_reserve

    @property
    def passes_net_premium_test(self) -> bool:
        """The segment passes VM-20's deterministic exclusion test if its gross premiums cover the net."""
        net, gross = self.future_net_premiums, self.future_gross_premiums
        return net is not None and gross is not None and net <= gross

    @property
    def passes_ratio_test(self) -> bool:
        """The segment passes the stochastic exclusion ratio test if its ratio is under the limit."""
        return self.passes(self.exclusion_ratio)

    def passes(self, ratio: float | None) -> bool:
        return ratio is not None and ratio < (self.exclusion_limit or EXCLUSION_LIMIT)


@dataclass(frozen=True, repr=False)
class Figures(Printable):
    """These are a run's figures on one basis: `Run.filed` is net of reinsurance, and `Run.gross` is not.

    Each total is over the segments that have the figure, and is None if none has.

    Examples:
        >>> filed = seriatim.open_run("seriatim-demo/run").filed
        >>> filed.stochastic_reserve >= filed.segments["term"].stochastic_reserve
        True
    """

    segments: Mapping[str, SegmentFigures]

    @property
    def stochastic_reserve(self) -> float:
        return math.fsum(segment.stochastic_reserve for segment in self.segments.values())

    @property
    def net_premium_reserve(self) -> float | None:
        return self.totals().get("net_premium_reserve")

    @property
    def deterministic_reserve(self) -> float | None:
        return self.totals().get("deterministic_reserve")

    @property
    def minimum_reserve(self) -> float | None:
        return self.totals().get("minimum_reserve")

    @property
    def aggregate_reserve(self) -> float | None:
        return self.totals().get("aggregate_reserve")

    @property
    def statutory_reserve(self) -> float | None:
        return self.totals().get("statutory_reserve")

    @property
    def headline(self) -> float:
        """Analyses explain this figure: the statutory reserve if there is one, or else the stochastic."""
        return math.fsum(segment.headline for segment in self.segments.values())

    @property
    def adjusted_reserves(self) -> pl.DataFrame:
        """This table has the exclusion ratio test's `reserve`, by `segment` and `scenario`."""
        rows = [
            (name, int(scenario), reserve)
            for name, segment in self.segments.items()
            for scenario, reserve in (segment.adjusted_reserves or {}).items()
        ]
        return pl.DataFrame(rows, {"segment": str, "scenario": int, "reserve": float}, orient="row")

    @property
    def categories(self) -> dict[str, dict[str, float]]:
        groups: dict[str, dict[str, SegmentFigures]] = {}
        for name, segment in self.segments.items():
            if segment.reserving_category:
                groups.setdefault(segment.reserving_category, {})[name] = segment
        return {category: Figures(group).totals(BY_CATEGORY) for category, group in sorted(groups.items())}

    def to_allocate(self, net: "Figures") -> dict[str, tuple[str, float | None]]:
        """Return the name and amount of each segment's filed reserve, or else of its stochastic reserve.

        The `net` figures decide which it is, so that the same figure is allocated on both bases.
        """
        names = {
            name: next((key for key in FILED if getattr(segment, key) is not None), "stochastic_reserve")
            for name, segment in net.segments.items()
        }
        # VM-22's tests may have other outcomes before reinsurance, but a segment has one statutory reserve.
        total = "statutory_reserve" if self.statutory_reserve is not None else None
        return {name: (key, getattr(self.segments[name], total or key)) for name, key in names.items()}

    def totals(self, names: Sequence[str] = TOTALS) -> dict[str, float]:
        """Return the total of each of these figures that any segment has."""
        amounts = {name: [getattr(segment, name) for segment in self.segments.values()] for name in names}
        known = {name: [amount for amount in each if amount is not None] for name, each in amounts.items()}
        return {name: math.fsum(each) for name, each in known.items() if each}

    def summary(self) -> dict[str, Any]:
        categories = {"categories": self.categories} if self.categories else {}
        return {**self.totals(("statutory_reserve", "stochastic_reserve", *TOTALS)), **categories}

    def exhibit(self) -> Exhibit:
        totals = self.totals(("stochastic_reserve", *TOTALS))
        rows = [[name, *(getattr(each, key) for key in totals)] for name, each in self.segments.items()]
        schema = {"segment": str} | dict.fromkeys(totals, float)
        table = pl.DataFrame([*rows, [ALL, *totals.values()]], schema, orient="row")
        return Exhibit("Reserves by segment", table)


class ProjectedBlock(Protocol):
    """The standards read this much of a run whose stochastic projection is done, such as a `RunRecord`."""

    @property
    def model(self) -> Model: ...
    @property
    def segments(self) -> Segments: ...
    @property
    def chunks(self) -> Sequence[Chunk]: ...
    @property
    def scenarios(self) -> Scenarios: ...
    @property
    def deterministic_scenarios(self) -> Scenarios | None: ...
    @property
    def totals_by_basis(self) -> TotalsByBasis: ...
    @property
    def filed_totals(self) -> TotalsByBasis: ...


class Method:
    """A method takes these steps, in order, from a stochastic reserve to the filed figures."""

    figures_needing: Mapping[str, Sequence[str]] = {}
    """For each amount that a segment may give, these figures cannot be found without it."""

    async def project(
        self, executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
    ) -> TotalsByBasis:
        """Run any further pass over the in-force, and return its totals, which the run stores."""
        return {}

    def add_segment_figures(
        self, name: str, segment: SegmentBasis, figures: SegmentFigures, totals: Totals, block: ProjectedBlock
    ) -> SegmentFigures:
        """Return a segment's figures, with those that depend on it alone. `totals` come from `project`."""
        return figures

    def add_group_figures(self, segments: Segments, figures: FiguresBySegment) -> FiguresBySegment:
        """Return the figures of the standard's segments, with those that they determine together."""
        return figures

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Return a policy's base amount of its segment's reserve, and its weight in sharing the rest."""
        # The benefit of netting goes to the policies that give the segment its stand-alone reserve.
        return pl.col(SHARE_OF_TAIL), pl.col(SHARE_OF_TAIL).clip(0) if segment.netting_group else pl.lit(0.0)

    def weighers(
        self, segments: Segments, figures: Mapping[str, SegmentFigures], basis: str, block: ProjectedBlock
    ) -> dict[str, Weigher]:
        """Return a weigher for each of the standard's segments that `base_and_weight` cannot allocate."""
        return {}
