"""The steps that a standard may add to the stochastic reserve, and what it knows of a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Protocol

import polars as pl

from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import Chunk, RowSource
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals, TotalsByBasis
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import SegmentFigures

SHARE_OF_TAIL = "share_of_tail"
"""This column holds a policy's own cash flows under the weights that give its segment's CTE."""


class ProjectedBlock(Protocol):
    """A run whose stochastic projection is done."""

    @property
    def model(self) -> Model: ...
    @property
    def segments(self) -> Mapping[str, SegmentBasis]: ...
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
    """How one standard arrives at its filed figures. The steps run in this order, and add nothing here."""

    figures_needing: ClassVar[Mapping[str, tuple[str, ...]]] = {}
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

    def add_group_figures(
        self, segments: Mapping[str, SegmentBasis], figures: Mapping[str, SegmentFigures]
    ) -> Mapping[str, SegmentFigures]:
        """Return the figures of the standard's segments, with those that they determine together."""
        return figures

    def problems(self, name: str, segment: SegmentBasis, totals: TotalsByBasis) -> Iterator[str]:
        """Yield each reason to refuse a segment's filed reserve that only the projection could show."""
        yield from ()

    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Return what a policy holds of its segment's reserve, and the weight by which it shares the rest."""
        return pl.col(SHARE_OF_TAIL), pl.lit(0.0)
