"""The figures that a run reports beside its stochastic reserve, by segment and in total."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from seriatim.display import ALL, Exhibit
from seriatim.inputs.valuation import Category
from seriatim_kernels.reserves.standards import STANDARDS

EXCLUSION_LIMIT = 0.06  # VM-20 section 6.A.2.a

FILED = [facts.filed_figure for facts in STANDARDS.values() if facts.filed_figure]
TOTALS = ("net_premium_reserve", "deterministic_reserve", *FILED)
BY_CATEGORY = ("net_premium_reserve", "due_and_deferred_premium", "minimum_reserve")


@dataclass(frozen=True)
class SegmentFigures:
    """One segment's figures. One that the valuation did not ask for is None."""

    stochastic_reserve: float
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    deterministic_reserve: float | None = None
    adjusted_reserves: dict[str, float] | None = None
    """This holds the deterministic reserve on each of the 16 scenarios, by the scenario's number."""
    present_value_of_benefits: float | None = None
    exclusion_ratio: float | None = None
    reserving_category: Category | None = None
    excluded: list[str] | None = None
    """The minimum reserve leaves out these modelled reserves: `stochastic`, and perhaps `deterministic`."""
    minimum_reserve: float | None = None
    """This is the segment's share of its category's minimum reserve."""
    aggregate_reserve: float | None = None

    @property
    def passes_ratio_test(self) -> bool:
        """The segment passes VM-20's stochastic exclusion ratio test if its ratio is under 6%."""
        return self.exclusion_ratio is not None and self.exclusion_ratio < EXCLUSION_LIMIT

    def collar_admits(self, assets: float) -> bool:  # TEMPORARY
        from seriatim.standards import vm20

        return vm20.collar_admits(self, assets)

    def summary(self) -> dict[str, Any]:
        """Return the figures that are not None, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, repr=False)
class Figures:
    """A run's figures on one basis: `Run.filed` is net of reinsurance, and `Run.gross` is before it.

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
        """This is the reserve that VM-20 files, over all reserving categories."""
        return self.totals().get("minimum_reserve")

    @property
    def aggregate_reserve(self) -> float | None:
        """This is the reserve that VM-21 files."""
        return self.totals().get("aggregate_reserve")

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
        """Each reserving category has a net premium reserve, deferred premium and minimum reserve."""
        groups: dict[str, dict[str, SegmentFigures]] = {}
        for name, segment in self.segments.items():
            if segment.reserving_category:
                groups.setdefault(segment.reserving_category, {})[name] = segment
        return {category: Figures(group).totals(BY_CATEGORY) for category, group in sorted(groups.items())}

    def to_allocate(self, net: "Figures") -> dict[str, tuple[str, float | None]]:
        """Return the name and amount of the figure that each segment allocates to its policies.

        That is its filed reserve if it has one in the `net` figures, and otherwise its stochastic reserve.
        """
        names = {
            name: next((key for key in FILED if key in segment.summary()), "stochastic_reserve")
            for name, segment in net.segments.items()
        }
        return {name: (key, getattr(self.segments[name], key)) for name, key in names.items()}

    def totals(self, names: Sequence[str] = TOTALS) -> dict[str, float]:
        """Return the total of each of these figures that any segment has."""
        segments = [segment.summary() for segment in self.segments.values()]
        amounts = {name: [segment[name] for segment in segments if name in segment] for name in names}
        return {name: math.fsum(each) for name, each in amounts.items() if each}

    def summary(self) -> dict[str, Any]:
        """Return the totals and categories, as summary.json holds them."""
        categories = {"categories": self.categories} if self.categories else {}
        return {"stochastic_reserve": self.stochastic_reserve, **self.totals(), **categories}

    def _exhibit(self) -> Exhibit:
        totals = self.totals(("stochastic_reserve", *TOTALS))
        rows = [[name, *(getattr(each, key) for key in totals)] for name, each in self.segments.items()]
        schema = {"segment": str} | dict.fromkeys(totals, float)
        return Exhibit(
            "Reserves by segment", pl.DataFrame([*rows, [ALL, *totals.values()]], schema, orient="row")
        )

    def __repr__(self) -> str:
        return repr(self._exhibit())

    def _repr_html_(self) -> str:
        return self._exhibit()._repr_html_()


def filing_problems(*arguments: Any) -> Any:  # TEMPORARY
    from seriatim.standards import filing

    return filing.filing_problems(*arguments)
