"""How much work, memory and disk a run needs, and the chunks that suit a cluster."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.execution.workers import Worker
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.io.files import reading
from seriatim.projection.model import measures_for
from seriatim_kernels.ir.rows import LANES, layout_of


class Span(NamedTuple):
    part: int
    """Which of the in-force's files."""
    offset: int
    rows: int


@dataclass(frozen=True)
class Chunk:
    index: int
    part: int
    offset: int
    rows: int
    cells: int
    """Policies times months times scenarios, roughly: for timing and progress."""
    input_hash: str
    output_hash: str | None = None
    platform: str | None = None
    """Where it was projected."""

    @property
    def span(self) -> Span:
        return Span(self.part, self.offset, self.rows)

    @property
    def file(self) -> str:
        return f"chunks/chunk_{self.index:06d}.parquet"


def cut_by_rows(part_rows: Sequence[int], chunk_rows: int) -> list[Span]:
    return [
        Span(part, offset, min(chunk_rows, rows - offset))
        for part, rows in enumerate(part_rows)
        for offset in range(0, rows, chunk_rows)
    ]


def cut_by_work(
    part_rows: Sequence[int],
    rows: NDArray[np.float64],
    work: NDArray[np.float64],
    each: float,
    most_rows: int,
) -> list[Span]:
    """Chunks of about `each` work, given the `work` done by the time each of `rows` is reached."""
    spans = []
    for part, (start, stop) in enumerate(pairwise(np.cumsum([0, *part_rows]))):
        batches = np.diff(np.interp([*range(start, stop, BATCH_ROWS), stop], rows, work))
        if most_rows >= BATCH_ROWS and (batches < 1.5 * each).all():
            # The check has hashed these very rows, which spares reading them once more.
            spans += [span._replace(part=part) for span in cut_by_rows([part_rows[part]], BATCH_ROWS)]
            continue
        before, after = np.interp([start, stop], rows, work)
        shares = np.linspace(before, after, max(1, round((after - before) / each)) + 1)[1:-1]
        cuts = np.unique([start, *np.interp(shares, work, rows).round().astype(int), stop])
        for first, last in pairwise((cuts - start).tolist()):
            even = -(-(last - first) // -(-(last - first) // most_rows))
            spans += [Span(part, offset, min(even, last - offset)) for offset in range(first, last, even)]
    return spans


def hashed(spans: Sequence[Span], block: Block) -> list[Chunk]:
    rows, cells = block.survey.cells_so_far(len(block.scenarios.ids))
    reached = np.interp(np.cumsum([0, *(span.rows for span in spans)]), rows, cells).round()
    unknown = [span for span in spans if span not in block.survey.hashes]
    hashes = dict(zip(unknown, map(content_hash, _cells_of(unknown, block.extracts)), strict=True))
    known = block.survey.hashes | hashes
    return [
        Chunk(index, *span, int(cells), known[span])
        for index, (span, cells) in enumerate(zip(spans, np.diff(reached), strict=True))
    ]


def _cells_of(spans: Sequence[Span], extracts: Sequence[Extract]) -> Iterator[pl.DataFrame]:
    """Small chunks are read several at a time, as each read has a fixed cost."""
    for (part, _), neighbours in groupby(spans, lambda span: (span.part, span.offset // BATCH_ROWS)):
        group = list(neighbours)
        with reading(extracts[part].part.name):
            batch = extracts[part].read(group[0].offset, group[-1].offset + group[-1].rows - group[0].offset)
        yield from (batch.slice(span.offset - group[0].offset, span.rows) for span in group)


SECONDS_PER_CELL = 5e-9  # only a guide: docs/performance.md has the measured figures

CELLS_PER_ROW = 150  # reading a row costs about as much as this many cells

SHORTEST_CHUNK, LONGEST_CHUNK = 0.25, 4.0
"""In seconds: long enough to hide the scheduling, and short enough to balance and to lose."""

CHUNKS_PER_THREAD = 8

CHECKPOINT_SECONDS_PER_BYTE = 1e-8

COORDINATOR_SECONDS, COORDINATOR_SECONDS_PER_BYTE = 5e-3, 3e-9
"""What the client spends on a chunk, and on each byte of its totals: see benchmarks/coordinator.py."""

COORDINATOR_SHARE = 0.5
"""Of the client's time that chunks may take."""


MEMORY_SHARE = 0.75

PROCESS_BYTES = 400_000_000

ROW_BYTES = 1_000

MOST_ROWS = 100_000

CHECKPOINT_BUDGET = 20_000_000_000

TRANSFER_BYTES, MOST_TRANSFERS = 64_000_000, 32


@dataclass(frozen=True)
class Footprint:
    """A job's use of memory."""

    job_bytes: int
    """What a worker holds however many chunks it runs."""
    chunk_bytes: int
    result_bytes: int

    def slots(self, worker: Worker) -> int:
        """How many chunks the worker can hold at once."""
        fit = int(MEMORY_SHARE * worker.memory - self.job_bytes) // self.chunk_bytes
        return max(min(fit, worker.threads), 0)

    @property
    def transfers(self) -> int:
        return transfers_of(self.result_bytes)


@dataclass(frozen=True)
class Needs:
    rows: int
    cells: int
    scenario_bytes: int
    """Held once by the client and by each worker."""
    totals_bytes: int
    """One checkpoint, at most."""
    detail_bytes: int
    market_bytes: int
    in_process: bool
    """Whether the one worker shares the client's memory."""
    max_concurrency: int | None

    @classmethod
    def of(
        cls, block: Block, detail: bool, in_process: bool = False, max_concurrency: int | None = None
    ) -> "Needs":
        scenarios, monthly = len(block.scenarios.ids), len(measures_for(detail))
        by_scenario = [layout_of(product).reads_scenarios for product in block.basis.products]
        totals = 0
        for name, segment in block.segments.items():
            columns = scenarios if any(by_scenario[product] for product in block.survey.products[name]) else 1
            periods = monthly * segment.months + segment.years + 2
            ceded = segment.months + segment.years + 2 if name in block.survey.ceding else 0
            totals += 16 * columns * (periods + ceded)
        months = [segment.months for segment in block.segments.values()]
        return cls(
            rows=block.survey.rows,
            cells=int(block.survey.cells_so_far(scenarios)[1][-1]),
            scenario_bytes=sum(series.nbytes for series in block.scenarios.series.values()),
            totals_bytes=totals,
            detail_bytes=8 * (monthly + 3) * scenarios * sum(months) if detail else 0,
            market_bytes=8 * LANES * max(months) * (len(block.survey.last_rows) + 6 * monthly),
            in_process=in_process,
            max_concurrency=max_concurrency,
        )

    @property
    def cpu_seconds(self) -> float:
        return seconds_for(self.rows, self.cells)

    @property
    def client_bytes(self) -> int:
        """Scenarios and totals, with the working copies that reserving and writing them take."""
        totals = 2 * transfers_of(self.totals_bytes) * self.totals_bytes
        return PROCESS_BYTES + 4 * self.scenario_bytes + totals + 2 * self.detail_bytes

    def footprint(self, chunk_rows: int) -> Footprint:
        job = (self.client_bytes if self.in_process else PROCESS_BYTES) + 2 * self.scenario_bytes
        chunk = ROW_BYTES * chunk_rows + 5 * self.totals_bytes + self.market_bytes
        return Footprint(job, chunk, self.totals_bytes)

    def worker_bytes(self, chunk_rows: int, chunks_at_once: int) -> int:
        footprint = self.footprint(chunk_rows)
        return footprint.job_bytes + chunks_at_once * footprint.chunk_bytes

    def disk_bytes(self, chunks: int) -> int:
        return (chunks + 1) * (self.totals_bytes + 4096) + self.scenario_bytes + self.detail_bytes

    def slots(self, worker: Worker, chunk_rows: int) -> int:
        return self.footprint(chunk_rows).slots(worker)


def transfers_of(result_bytes: int) -> int:
    """How many results the client handles at once: many small ones, to hide the storage's latency."""
    return max(min(TRANSFER_BYTES // max(result_bytes, 1), MOST_TRANSFERS), 2)


def seconds_for(rows: float, cells: float) -> float:
    return (cells + CELLS_PER_ROW * rows) * SECONDS_PER_CELL


def chunk_count(work: float, totals_bytes: int, threads: int, free_disk: float) -> int:
    """For `work` in CPU seconds."""
    each_thread = work / threads
    balanced = min(each_thread / CHUNKS_PER_THREAD, LONGEST_CHUNK)
    # Large checkpoints call for fewer chunks: each takes time to write, and all must fit on the disk.
    worth_writing = min(15 * CHECKPOINT_SECONDS_PER_BYTE * totals_bytes, each_thread / 3)
    checkpoints = max(min(CHECKPOINT_BUDGET, free_disk / 2) // max(totals_bytes, 1), 1)
    fitting = min(work / checkpoints, each_thread)
    # So do many threads, as one client serves them all. A small block is done soonest on only some of
    # them: as many as make a chunk last as long as the client's work on all the chunks.
    serving = COORDINATOR_SECONDS + COORDINATOR_SECONDS_PER_BYTE * totals_bytes
    served = min(threads * serving / COORDINATOR_SHARE, max(each_thread, math.sqrt(work * serving)))
    shortest = max(SHORTEST_CHUNK, min(2 * SHORTEST_CHUNK, each_thread))

    chunks = max(1, round(work / max(balanced, worth_writing, fitting, served, shortest)))
    # Whole rounds, so that no thread is left to do the last one alone.
    return threads * round(chunks / threads) if chunks > threads else chunks


def lay_out(
    block: Block, needs: Needs, workers: Sequence[Worker], chunk_rows: int | None, free_disk: float
) -> list[Span]:
    part_rows = [extract.part.rows for extract in block.extracts]
    if chunk_rows is not None:
        return cut_by_rows(part_rows, chunk_rows)
    threads = sum(worker.threads for worker in workers)
    threads = min(threads, needs.max_concurrency or threads)
    chunks = chunk_count(needs.cpu_seconds, needs.totals_bytes, threads, free_disk)
    most_rows = MOST_ROWS
    while most_rows > 5_000 and any(needs.slots(worker, most_rows) < worker.threads for worker in workers):
        most_rows //= 2
    rows, cells = block.survey.cells_so_far(len(block.scenarios.ids))
    work = cells + CELLS_PER_ROW * rows
    return cut_by_work(part_rows, rows, work, work[-1] / chunks, most_rows)


def require_memory(needs: Needs, workers: Sequence[Worker], chunk_rows: int, client_memory: int) -> None:
    hint = "Use fewer scenarios or years, or leave out the detail"
    if not any(needs.slots(worker, chunk_rows) for worker in workers):
        raise InputError(
            f"A chunk of {chunk_rows:,} rows needs a worker with "
            f"{size(needs.worker_bytes(chunk_rows, 1) / MEMORY_SHARE)} "
            f"of memory, to stay under {MEMORY_SHARE:.0%} of it, but the largest has "
            f"{size(max(worker.memory for worker in workers))}. {hint}; or give workers more "
            "memory, or chunks fewer rows."
        )
    if needs.client_bytes > MEMORY_SHARE * client_memory:
        raise InputError(
            f"The results need about {size(needs.client_bytes)} of memory on this machine, which is over "
            f"{MEMORY_SHARE:.0%} of its {size(client_memory)}. {hint}."
        )


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
