"""Passes over rows that an analysis has chosen or changed, and so must stage in a file of its own."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.segments import SegmentBasis
from seriatim.io.scratch import scratch_folder
from seriatim.projection.chunks import Chunk, ResourceEstimate, Workload, make_chunks, plan_chunks
from seriatim.projection.model import Model, PolicyFigures, measures_for
from seriatim.projection.passes import Pass, figures_of, run_pass, sum_pass, totals_of
from seriatim.projection.totals import NET, Totals
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim_kernels.ir.rows import layout_of


@dataclass(frozen=True)
class StagedRows:
    """Rows under the model's names, in a temporary Parquet file."""

    name: str
    path: Path
    rows: int
    shared_location: None = None

    @classmethod
    def of(cls, name: str, rows: pl.DataFrame | pl.LazyFrame, scratch: Path) -> "StagedRows":
        rows.lazy().sink_parquet(
            path := scratch / f"{uuid.uuid4().hex}.parquet", row_group_size=BATCH_ROWS // 4
        )
        return cls(name, path, pl.scan_parquet(path, glob=False).select(pl.len()).collect().item())

    def read(self, offset: int, length: int) -> pl.DataFrame:
        return pl.scan_parquet(self.path, glob=False).slice(offset, length).collect().rechunk()


async def total_rows(
    executor: Executor, name: str, model: Model, segments: Mapping[str, SegmentBasis], rows: pl.DataFrame
) -> Totals:
    """Return the net totals of some rows."""
    if rows.is_empty():
        return {}
    with scratch_folder() as scratch:
        source, estimate = StagedRows.of(name, rows, scratch), ResourceEstimate.of(model, segments)
        job = Pass("analyse", partial(totals_of, model, measures_for(detail=False)), [source], estimate)
        return (await sum_pass(executor, job, await _chunks(executor, model, source, estimate)))[NET]


async def weigh_rows(
    executor: Executor,
    name: str,
    model: Model,
    segments: Mapping[str, SegmentBasis],
    rows: pl.DataFrame,
    figures: PolicyFigures,
) -> pl.DataFrame:
    """Return each figure of each row, in the rows' order."""
    with scratch_folder() as scratch:
        source, estimate = (
            StagedRows.of(name, rows, scratch),
            ResourceEstimate.of(model, segments).by_policy(figures),
        )
        job = Pass("analyse", partial(figures_of, model, figures), [source], estimate, len(figures))
        async with run_pass(executor, job, await _chunks(executor, model, source, estimate)) as results:
            return pl.concat([result.policies() async for result in results])


async def _chunks(
    executor: Executor, model: Model, source: StagedRows, estimate: ResourceEstimate
) -> list[Chunk]:
    workload = await to_daemon_thread(_workload, model, source)
    layout = plan_chunks(
        workload,
        estimate,
        await executor.workers(),
        is_local=executor.is_local,
        max_concurrency=executor.max_concurrency,
    )
    return await to_daemon_thread(make_chunks, layout, workload)


def _workload(model: Model, source: StagedRows) -> Workload:
    rows, cells = [np.zeros(1)], [np.zeros(1)]
    for offset in range(0, source.rows, BATCH_ROWS):
        each = np.zeros(len(batch := source.read(offset, BATCH_ROWS)))
        for policies in model.groups(batch):
            columns = model.scenarios if layout_of(policies.formulas).reads_scenarios else 1
            each[policies.positions] = columns * (
                policies.numbers["_stop_month"] - policies.numbers["_first_month"]
            )
        marks = np.unique(np.linspace(0, len(batch) - 1, 1000).astype(int))
        rows.append(offset + marks + 1.0)
        cells.append(cells[-1][-1] + each.cumsum()[marks])
    return Workload([source], np.concatenate(rows), np.concatenate(cells))
