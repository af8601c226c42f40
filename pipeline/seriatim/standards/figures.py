"""The Valuation Manual's conditions on a filed figure that can be tested only once the block is projected."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import polars as pl

from seriatim.inputs.segments import SegmentBasis, borrowing_problems, is_filed
from seriatim.inputs.valuation import Category
from seriatim.projection.totals import GROSS, NET, TotalsByBasis, floats_of
from seriatim.standards.reinsurance import gross_totals
from seriatim.standards.reserves import COLLAR, SegmentReserve
from seriatim_kernels.ir.measures import CASH_VALUE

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


def with_minimum_reserves(
    figures: Mapping[str, SegmentFigures], segments: Mapping[str, SegmentBasis]
) -> dict[str, SegmentFigures]:
    """The segments of a category that leave out the same reserves are one group, under section 2.A.

    A group's excess goes to the segments that cause it, in proportion to their own: section 2.C.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name, segment in segments.items():
        if segment.reserving_category:
            groups.setdefault((segment.reserving_category, _excluded(segment, figures[name])), []).append(
                name
            )

    found = dict(figures)
    for (_, excluded), names in groups.items():
        members = [(segments[name], figures[name]) for name in names]
        excess, own_excesses = _excess(members, excluded), [_excess([each], excluded) for each in members]
        for name, own in zip(names, own_excesses, strict=True):
            share = excess * (own / math.fsum(own_excesses)) if own else 0.0
            found[name] = replace(
                figures[name],
                reserving_category=segments[name].reserving_category,
                excluded=list(excluded),
                minimum_reserve=(figures[name].net_premium_reserve or 0.0) + share,
            )
    return found


def _excluded(segment: SegmentBasis, figures: SegmentFigures) -> tuple[str, ...]:
    """A group that needs the stochastic reserve needs the deterministic one too: section 6.B.1."""
    failed = segment.stochastic_exclusion == "ratio_test" and not figures.passes_ratio_test
    if segment.stochastic_exclusion is None or failed:
        return ()
    return ("stochastic", "deterministic") if segment.deterministic_exclusion else ("stochastic",)


def _excess(members: Sequence[tuple[SegmentBasis, SegmentFigures]], excluded: Sequence[str]) -> float:
    def total(name: str) -> float:
        return math.fsum(getattr(figures, name) for _, figures in members)

    if "deterministic" in excluded:
        return 0.0
    modelled = total("deterministic_reserve")
    if "stochastic" not in excluded:
        unmodelled_risks = math.fsum(segment.unmodelled_risks for segment, _ in members)
        modelled = max(modelled, total("stochastic_reserve") + unmodelled_risks)
    return max(modelled - (total("net_premium_reserve") - total("due_and_deferred_premium")), 0.0)


ROUNDING = 0.5
"""A segment's amounts may be given to the nearest dollar."""


def filing_problems(
    segments: Mapping[str, SegmentBasis],
    reserves: Mapping[str, SegmentReserve],
    filed: Figures,
    totals: TotalsByBasis,
) -> Iterator[str]:
    """Yield each reason why a segment's minimum or aggregate reserve cannot be given."""
    for name, segment in segments.items():
        if is_filed(segment):
            problems = [
                *borrowing_problems(segment),
                *_collar_problems(segment, reserves[name], filed.segments[name]),
                *_cash_value_problems(name, segment, totals),
            ]
            yield from (f"segments.{name}.{problem}" for problem in problems)


def _collar_problems(
    segment: SegmentBasis, reserve: SegmentReserve, figures: SegmentFigures
) -> Iterator[str]:
    # Given assets move only the stochastic reserve, so they do not matter once that is excluded.
    if segment.starting_assets is None or figures.excluded:
        return
    assets, stochastic = reserve.assets, reserve.stochastic_reserve
    is_near = abs(assets - stochastic) <= COLLAR * abs(stochastic) + 1e-9 * abs(reserve.separate_account)
    if not (is_near or figures.collar_admits(assets, segment.unmodelled_risks)):
        yield (
            f"starting_assets come to {assets:,.0f} with the separate account and less the pimr, and give a "
            f"stochastic reserve of {stochastic:,.0f}. A filed reserve needs them within the collar of "
            "98% to 102% of the reserve (VM-20 section 7.D.3); leave starting_assets out to have them solved"
        )


def _cash_value_problems(name: str, segment: SegmentBasis, totals: TotalsByBasis) -> Iterator[str]:
    for key in ("net_premium_reserve", "gross_net_premium_reserve"):
        if (given := getattr(segment, key)) is not None:
            basis = gross_totals(totals) if key.startswith(GROSS) else totals[NET]
            cash_value = floats_of(basis, name, CASH_VALUE, 1).max()
            if given < cash_value - ROUNDING:
                yield (
                    f"{key} is {given:,.2f}, but cannot be below the policies' cash value of "
                    f"{cash_value:,.2f} (VM-20 section 3.D)"
                )
