"""A figure for each policy: its cash flows and accounts, weighted over months and scenarios.

A present value, a cash value and a share of the tail are all such figures; only the weights differ.
"""

import asyncio
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.execution.cluster import connect
from seriatim.execution.crew import Crew
from seriatim.execution.task import stop_if_cancelled
from seriatim.execution.workers import first_workers
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.segments import SegmentBasis
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.job import ChunkJob
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.progress import progress_bar
from seriatim.valuation.projection import Projection, naming_the_policy
from seriatim.valuation.sizing import seconds_for
from seriatim_kernels.allocation import tail_weights
from seriatim_kernels.engine.project import Pause, weigh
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
    for formulas, values in projection.groups(cells):
        rows = projection.rows(formulas, values)
        for name, by_segment in figures.items():
            if weights := by_segment.get(values["_segment"][0]):
                with naming_the_policy(formulas, values):
                    sums = weigh(formulas, rows, weights.scenarios, weights.by_total, pause)
                found[name][values["_position"].to_numpy()] = sum(sums.values())
    plans = pl.Series([plan.name for plan in projection.basis.plans]).gather(members["_plan"])
    return members.select("policy_id", plan=plans, segment="_segment").hstack(pl.DataFrame(found))


@dataclass(frozen=True)
class PolicyJob(ChunkJob):
    figures: Figures

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        return weighed(self.projection, cells, self.figures, stop_if_cancelled).write_ipc(None).getvalue()


async def weigh_chunks(
    job: PolicyJob,
    chunks: Sequence[Chunk],
    take: Callable[[Chunk, pl.DataFrame], None],
    options: ClusterOptions,
) -> None:
    """Hand each chunk's figures to `take`, in the in-force's order."""

    async def work(chunk: Chunk) -> tuple[Chunk, pl.DataFrame]:
        seconds = len(job.figures) * seconds_for(chunk.rows, chunk.cells)
        done = await crew.run(job.name(chunk), partial(job.task, chunk), seconds, _table)
        bar.update(chunk.cells)
        return chunk, done.result

    async with connect(options.scheduler, options.workers) as client:
        await first_workers(client, options.patience)
        crew = Crew(client, job, lambda worker: worker.threads, **options.for_crew())
        with progress_bar(sum(chunk.cells for chunk in chunks), 0, options.progress) as bar:
            await crew.map(work, chunks, lambda result: asyncio.to_thread(take, *result))


async def _table(content: bytes) -> pl.DataFrame:
    return pl.read_ipc(io.BytesIO(content))
