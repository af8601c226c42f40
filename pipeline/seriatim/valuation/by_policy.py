"""A figure for each policy: its cash flows and accounts, weighted over months and scenarios.

A present value, a cash value and a share of the tail are all such figures; only the weights differ.
"""

import asyncio
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.execution.task import begin_phase
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.segments import SegmentBasis
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.dispatch import dispatcher
from seriatim.valuation.job import ChunkJob, between_slices, timed
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.projection import Projection, naming_the_policy
from seriatim.valuation.sizing import PROCESS_BYTES, ROW_BYTES, Footprint
from seriatim_kernels.allocation import tail_weights
from seriatim_kernels.engine.kernel import Pause
from seriatim_kernels.engine.layout import LANES
from seriatim_kernels.engine.project import weigh
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.reserves import Reserves


@dataclass(frozen=True)
class Weights:
    scenarios: NDArray[np.intp]
    """The positions of the scenarios that count. No others are projected."""
    by_total: Mapping[str, NDArray[np.float64]]
    """For `net_cashflow`, `year_end_account`, `cash_value` or any monthly measure: by period and scenario."""


Figures = Mapping[str, Mapping[str, Weights]]
"""By the figure's name, then by segment. A row of a segment that is left out gets 0."""


def share_of_tail(segment: SegmentBasis, reserves: Reserves, level: float) -> tuple[Weights, float]:
    """Weights under which a segment's policies add up to its CTE, but for the part due to given assets."""
    found = tail_weights(reserves, level, assets_are_solved=segment.starting_assets is None)
    net_cashflow, accounts = found.net_cashflow, found.separate_account
    if segment.months > 12 * segment.years and segment.standard != "pv":
        # Cut short: the last year's assets hold what the maturities left, not the separate account.
        net_cashflow[-1], accounts = accounts[-1], accounts[:-1]
    by_total = {"net_cashflow": net_cashflow, YEAR_END_ACCOUNT: accounts, CASH_VALUE: found.cash_value}
    return Weights(found.scenarios, by_total), found.starting_assets


def weighed(
    projection: Projection, cells: pl.DataFrame, figures: Figures, pause: Pause = lambda: None
) -> pl.DataFrame:
    """`policy_id`, `plan`, `segment` and each figure, for every row in its order."""
    members = with_membership(cells, projection.basis)
    found = {name: np.zeros(len(cells)) for name in figures}
    for policies in projection.groups(cells):
        rows = projection.rows(policies)
        for name, by_segment in figures.items():
            if weights := by_segment.get(policies.segment):
                with naming_the_policy(policies):
                    sums = weigh(policies.formulas, rows, weights.scenarios, weights.by_total, pause)
                found[name][policies.positions] = sum(sums.values())
    plans = pl.Series([plan.name for plan in projection.basis.plans]).gather(members["_plan"])
    return members.select("policy_id", plan=plans, segment="_segment").hstack(pl.DataFrame(found))


@dataclass(frozen=True)
class PolicyJob(ChunkJob):
    figures: Figures

    @property
    def passes(self) -> int:
        return len(self.figures)

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        figures = weighed(timed(self.projection), cells, self.figures, between_slices)
        begin_phase("checkpoint")
        return figures.write_ipc(None).getvalue()

    def footprint(self, chunk_rows: int) -> Footprint:
        weights = [weights for by_segment in self.figures.values() for weights in by_segment.values()]
        arrays = [*self.projection.series.values(), *(a for each in weights for a in each.by_total.values())]
        return Footprint(
            job_bytes=PROCESS_BYTES + 2 * sum(array.nbytes for array in arrays),
            chunk_bytes=ROW_BYTES * chunk_rows + 8 * LANES * sum(map(len, arrays)),
            result_bytes=chunk_rows * (64 + 8 * len(self.figures)),
        )


async def weigh_chunks(
    job: PolicyJob,
    chunks: Sequence[Chunk],
    take: Callable[[Chunk, pl.DataFrame], None],
    options: ClusterOptions,
) -> None:
    """Hand each chunk's figures to `take`, in the in-force's order."""

    def read(_: Chunk, content: bytes) -> pl.DataFrame:
        return pl.read_ipc(io.BytesIO(content))

    async def deliver(chunk: Chunk, figures: pl.DataFrame | None) -> None:
        assert figures is not None, "no chunk is skipped"
        await asyncio.to_thread(take, chunk, figures)

    footprint = job.footprint(max((chunk.rows for chunk in chunks), default=1))
    async with dispatcher(options) as cluster:
        await cluster.run(job, chunks, footprint, read, deliver, event="chunk weighed")
