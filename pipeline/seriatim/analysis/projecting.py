"""Projecting rows that are held in memory, under several projections, in one visit to the cluster."""

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import polars as pl

from seriatim.errors import RunError, SeriatimError
from seriatim.execution.cluster import connect
from seriatim.execution.coordinator import run_sync
from seriatim.execution.crew import Crew
from seriatim.execution.task import stop_if_cancelled
from seriatim.execution.workers import first_workers
from seriatim.valuation.by_policy import Figures, weighed
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.progress import progress_bar
from seriatim.valuation.projection import Projection, measures_for
from seriatim.valuation.sizing import CHUNKS_PER_THREAD, LONGEST_CHUNK, SHORTEST_CHUNK, seconds_for
from seriatim.valuation.totals import Totals, add_into
from seriatim_kernels.engine.layout import layout_of

Result = TypeVar("Result")

PART_BYTES = 2_000_000  # they grow when pickled, and Dask warns of a task over 10 MB


@dataclass(frozen=True)
class Case:
    name: str
    """For a message, should it fail."""
    projection: Projection
    rows: pl.DataFrame
    chosen: pl.Series | None = None
    """The positions of the rows that count, if not all do. Cases can then share one copy of the rows."""

    def __len__(self) -> int:
        return len(self.rows if self.chosen is None else self.chosen)

    @property
    def fewest_parts(self) -> int:
        row_bytes = self.rows.estimated_size() / max(len(self.rows), 1)
        return min(math.ceil(len(self) * row_bytes / PART_BYTES), len(self))

    def part(self, index: int, parts: int) -> pl.DataFrame:
        span = slice(len(self) * index // parts, len(self) * (index + 1) // parts)
        return self.rows[span] if self.chosen is None else self.rows[self.chosen[span]]

    def cells(self, scenarios: int) -> int:
        return sum(
            int((values["_stop_month"] - values["_first_month"]).sum())
            * (scenarios if layout_of(formulas).lanes > 1 else 1)
            for index in range(self.fewest_parts)
            for formulas, values in self.projection.groups(self.part(index, self.fewest_parts))
        )


def project_cases(cases: Sequence[Case], options: ClusterOptions) -> list[Totals]:
    totals: list[Totals] = [{} for _ in cases]
    job = _Job([partial(_totals, case.projection) for case in cases])
    cells = [case.cells(case.projection.scenarios) for case in cases]
    run_sync(_spread(job, cases, cells, lambda position, more: add_into(totals[position], more), options))
    return totals


def weigh_case(case: Case, figures: Figures, options: ClusterOptions) -> pl.DataFrame:
    """Each figure of each row, in the rows' order."""
    found: list[pl.DataFrame] = []
    job = _Job([partial(weighed, case.projection, figures=figures, pause=stop_if_cancelled)])
    scenarios = max(len(weights.scenarios) for figure in figures.values() for weights in figure.values())
    run_sync(_spread(job, [case], [case.cells(scenarios)], lambda _, frame: found.append(frame), options))
    return pl.concat(found)


def _totals(projection: Projection, rows: pl.DataFrame) -> Totals:
    return projection.totals(rows, measures_for(detail=False), stop_if_cancelled)


@dataclass(frozen=True)
class _Job(Generic[Result]):
    work: Sequence[Callable[[pl.DataFrame], Result]]
    """For each case."""

    def obstacle(self) -> None:
        """There is none, as the rows travel with the tasks."""

    def __call__(self, task: bytes) -> bytes:
        position, name, rows = pickle.loads(task)
        try:
            return pickle.dumps(self.work[position](rows))
        except (SeriatimError, OverflowError, MemoryError) as error:
            raise RunError(f"{name} failed: {str(error) or 'out of memory'}") from None


async def _spread(
    job: _Job[Result],
    cases: Sequence[Case],
    cells: Sequence[int],
    take: Callable[[int, Result], None],
    options: ClusterOptions,
) -> None:
    seconds = [seconds_for(len(case), count) for case, count in zip(cases, cells, strict=True)]
    if not any(seconds):
        return

    async def work(piece: tuple[int, int, int]) -> tuple[int, Result]:
        position, part, parts = piece
        case = cases[position]

        def task() -> bytes:
            return pickle.dumps((position, case.name, case.part(part, parts)))

        # One piece may hold most of a mixed block's work.
        done = await crew.run(f"{case.name} (part {part + 1})", task, seconds[position], _unpickled)
        bar.update(cells[position] * (part + 1) // parts - cells[position] * part // parts)
        return position, done.result

    async def deliver(result: tuple[int, Result]) -> None:
        take(*result)

    async with connect(options.scheduler, options.workers) as client:
        threads = sum(worker.threads for worker in await first_workers(client, options.patience))
        each = min(max(sum(seconds) / (CHUNKS_PER_THREAD * threads), SHORTEST_CHUNK), LONGEST_CHUNK)
        pieces = []
        for position, case in enumerate(cases):
            parts = min(max(math.ceil(seconds[position] / each), case.fewest_parts), len(case))
            pieces += [(position, part, parts) for part in range(parts)]
        crew = Crew(client, job, lambda worker: worker.threads, **options.for_crew())
        with progress_bar(sum(cells), 0, options.progress) as bar:
            await crew.map(work, pieces, deliver)


async def _unpickled(content: bytes) -> Any:
    return pickle.loads(content)
