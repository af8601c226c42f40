"""Projecting rows that are held in memory, under several projections, in one visit to the cluster."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from seriatim.errors import RunError, SeriatimError
from seriatim.execution.coordinator import run_sync
from seriatim.execution.task import stop_if_cancelled
from seriatim.projection.chunks import (
    CELLS_PER_ROW,
    CHUNKS_PER_THREAD,
    LONGEST_CHUNK,
    MOST_ROWS,
    PROCESS_BYTES,
    ROW_BYTES,
    SECONDS_PER_CELL,
    SHORTEST_CHUNK,
    Chunk,
    Footprint,
    cut_by_work,
)
from seriatim.projection.model import Model, measures_for
from seriatim.projection.passes import ChunkJob, ClusterOptions, Figures, PolicyJob, dispatcher, weighed
from seriatim.projection.totals import Totals, add_into
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.ir.rows import LANES, layout_of

PART_BYTES = 2_000_000  # they grow when pickled, and Dask warns of a task over 10 MB


@dataclass(frozen=True)
class Case:
    name: str
    """For a message, should it fail."""
    projection: Model
    rows: pl.DataFrame
    chosen: pl.Series | None = None
    """The positions of the rows that count, if not all do. Cases can then share one copy of the rows."""

    def __len__(self) -> int:
        return len(self.rows if self.chosen is None else self.chosen)

    def part(self, offset: int, rows: int) -> pl.DataFrame:
        span = slice(offset, offset + rows)
        return self.rows[span] if self.chosen is None else self.rows[self.chosen[span]]


@dataclass(frozen=True)
class _Size:
    """Of a case."""

    most_rows: int
    """In one task."""
    rows: Floats
    cells: Floats
    """Those projected by the time each of `rows` is reached."""
    months: dict[str, int]
    """By segment."""

    @classmethod
    def of(cls, case: Case, scenarios: int) -> "_Size":
        row_bytes = int(case.rows.estimated_size()) // max(len(case.rows), 1) + 1
        most_rows = max(min(PART_BYTES // row_bytes, MOST_ROWS, len(case)), 1)
        cells, months = np.zeros(len(case) + 1), dict[str, int]()
        for offset in range(0, len(case), most_rows):
            for policies in case.projection.groups(case.part(offset, most_rows)):
                columns = scenarios if layout_of(policies.formulas).reads_scenarios else 1
                first, stop = policies.numbers["_first_month"], policies.numbers["_stop_month"]
                cells[offset + 1 + policies.positions] = (stop - first) * columns
                months[policies.segment] = max(months.get(policies.segment, 0), int(stop.max()))
        rows = np.unique(np.linspace(0, len(case), 1000).astype(int))
        return cls(most_rows, rows.astype(float), cells.cumsum()[rows], months)


def project_cases(cases: Sequence[Case], options: ClusterOptions) -> list[Totals]:
    totals: list[Totals] = [{} for _ in cases]
    sizes = [_Size.of(case, case.projection.scenarios) for case in cases]
    work = [partial(_totals, case.projection) for case in cases]
    footprint = _footprint(cases, sizes)
    run_sync(_spread(cases, sizes, work, footprint, lambda case, more: add_into(totals[case], more), options))
    return totals


def weigh_case(case: Case, figures: Figures, options: ClusterOptions) -> pl.DataFrame:
    """Each figure of each row, in the rows' order."""
    found: list[pl.DataFrame] = []
    work = partial(weighed, case.projection, figures=figures, pause=stop_if_cancelled)
    size = _Size.of(case, max(len(each.scenarios) for figure in figures.values() for each in figure.values()))
    footprint = PolicyJob(case.projection, (), figures).footprint(size.most_rows)
    run_sync(_spread([case], [size], [work], footprint, lambda _, frame: found.append(frame), options))
    return pl.concat(found)


def _totals(projection: Model, rows: pl.DataFrame) -> Totals:
    return projection.totals(rows, measures_for(detail=False), stop_if_cancelled)


def _footprint(cases: Sequence[Case], sizes: Sequence[_Size]) -> Footprint:
    """A worker holds every case's scenarios, though one copy of those that they share."""
    series = {id(path): path for case in cases for path in case.projection.series.values()}
    # Monthly and yearly totals, in two parts of 8 bytes.
    totals = max(
        18 * case.projection.scenarios * sum(size.months.values())
        for case, size in zip(cases, sizes, strict=True)
    )
    markets = 8 * LANES * sum(map(len, series.values()))
    return Footprint(
        job_bytes=PROCESS_BYTES + 2 * sum(path.nbytes for path in series.values()),
        chunk_bytes=ROW_BYTES * max(size.most_rows for size in sizes) + 5 * totals + markets,
        result_bytes=totals,
    )


@dataclass(frozen=True)
class _CasesJob(ChunkJob):
    """A chunk's `part` is its case. There are no files: its rows travel with its task."""

    cases: Sequence[Case]
    work: Sequence[Callable[[pl.DataFrame], object]]
    """For each case."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "cases": [replace(case, rows=pl.DataFrame(), chosen=None) for case in self.cases]
        }

    def task(self, chunk: Chunk) -> bytes:
        return pickle.dumps((chunk, self.cases[chunk.part].part(chunk.offset, chunk.rows)))

    def name(self, chunk: Chunk) -> str:
        return f"{self.cases[chunk.part].name} (rows {chunk.offset + 1:,} to {chunk.offset + chunk.rows:,})"

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        try:
            return pickle.dumps(self.work[chunk.part](cells))
        except SeriatimError as error:
            raise RunError(f"{self.cases[chunk.part].name} failed: {error}") from None


async def _spread(
    cases: Sequence[Case],
    sizes: Sequence[_Size],
    work: Sequence[Callable[[pl.DataFrame], object]],
    footprint: Footprint,
    take: Callable[[int, Any], None],
    options: ClusterOptions,
) -> None:
    if not any(map(len, cases)):
        return

    async def deliver(chunk: Chunk, result: object) -> None:
        take(chunk.part, result)

    job = _CasesJob(cases[0].projection, (), cases, work)
    async with dispatcher(options) as cluster:
        spans = _spans(sizes, sum(worker.threads for worker in cluster.workers))
        chunks = [Chunk(index, *span, input_hash="") for index, span in enumerate(spans)]
        await cluster.run(
            job, chunks, footprint, lambda _, content: pickle.loads(content), deliver, event="chunk analysed"
        )


def _spans(sizes: Sequence[_Size], threads: int) -> Iterator[tuple[int, int, int, int]]:
    """The case, first row, rows and cells of each chunk."""
    seconds = [SECONDS_PER_CELL * (size.cells + CELLS_PER_ROW * size.rows) for size in sizes]
    whole = sum(so_far[-1] for so_far in seconds)
    each = min(max(whole / (CHUNKS_PER_THREAD * threads), SHORTEST_CHUNK), LONGEST_CHUNK)
    for case, size in enumerate(sizes):
        for _, offset, rows in cut_by_work(
            [int(size.rows[-1])], size.rows, seconds[case], each, size.most_rows
        ):
            before, after = np.interp([offset, offset + rows], size.rows, size.cells).round()
            yield case, offset, rows, int(after - before)
