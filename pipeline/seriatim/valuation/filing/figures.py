"""The figures of a filing, on one basis: net of reinsurance, or gross. None is a figure not asked for."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from seriatim.inputs.valuation import Category
from seriatim.valuation.reserving import COLLAR

EXCLUSION_LIMIT = 0.06  # VM-20 section 6.A.2.a
TOTALS = ("net_premium_reserve", "deterministic_reserve", "minimum_reserve", "aggregate_reserve")
FULLEST_FIRST = ("minimum_reserve", "aggregate_reserve", "stochastic_reserve")
BY_CATEGORY = ("net_premium_reserve", "due_and_deferred_premium", "minimum_reserve")


@dataclass(frozen=True)
class SegmentFigures:
    stochastic_reserve: float
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    deterministic_reserve: float | None = None
    adjusted_reserves: dict[str, float] | None = None
    """The deterministic reserve on each of the 16 scenarios, by number."""
    present_value_of_benefits: float | None = None
    exclusion_ratio: float | None = None
    reserving_category: Category | None = None
    excluded: list[str] | None = None
    """The modelled reserves that the minimum reserve leaves out: `stochastic`, and `deterministic`."""
    minimum_reserve: float | None = None
    """Its share of its category's."""
    aggregate_reserve: float | None = None

    @property
    def passes_ratio_test(self) -> bool:
        return self.exclusion_ratio is not None and self.exclusion_ratio < EXCLUSION_LIMIT

    def collar_admits(self, assets: float, unmodelled_risks: float = 0.0) -> bool:
        """Section 7.D.3 of VM-20 measures assets against all three reserves, where they are known."""
        if self.minimum_reserve is None:
            return False
        modelled = max(self.stochastic_reserve + unmodelled_risks, self.deterministic_reserve or 0)
        net_premium = (self.net_premium_reserve or 0) - (self.due_and_deferred_premium or 0)
        return (1 - COLLAR) * modelled <= assets <= max((1 + COLLAR) * modelled, net_premium)

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Figures:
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
        """VM-20's, over all reserving categories."""
        return self.totals().get("minimum_reserve")

    @property
    def aggregate_reserve(self) -> float | None:
        """VM-21's."""
        return self.totals().get("aggregate_reserve")

    @property
    def adjusted_reserves(self) -> pl.DataFrame:
        """The exclusion ratio test's deterministic reserve, by segment and scenario."""
        rows = [
            (name, int(scenario), reserve)
            for name, segment in self.segments.items()
            for scenario, reserve in (segment.adjusted_reserves or {}).items()
        ]
        schema = pl.Schema({"segment": pl.String(), "scenario": pl.Int64(), "reserve": pl.Float64()})
        return pl.DataFrame(rows, schema, orient="row")

    @property
    def categories(self) -> dict[str, dict[str, float]]:
        members: dict[str, dict[str, SegmentFigures]] = {}
        for name, segment in self.segments.items():
            if segment.reserving_category:
                members.setdefault(segment.reserving_category, {})[name] = segment
        return {category: Figures(each).totals(BY_CATEGORY) for category, each in sorted(members.items())}

    def to_allocate(self, net: "Figures") -> dict[str, tuple[str, float | None]]:
        """By segment, the name of the fullest figure that it has net, and that figure here."""
        fullest = {
            name: next(key for key in FULLEST_FIRST if key in segment.summary())
            for name, segment in net.segments.items()
        }
        return {name: (key, getattr(self.segments[name], key)) for name, key in fullest.items()}

    def totals(self, names: tuple[str, ...] = TOTALS) -> dict[str, float]:
        """Over the segments that have each figure."""
        segments = [segment.summary() for segment in self.segments.values()]
        amounts = {name: [segment[name] for segment in segments if name in segment] for name in names}
        return {name: math.fsum(each) for name, each in amounts.items() if each}

    def summary(self) -> dict[str, Any]:
        categories = {"categories": self.categories} if self.categories else {}
        return {"stochastic_reserve": self.stochastic_reserve, **self.totals(), **categories}
