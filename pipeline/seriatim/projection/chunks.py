"""The planner: how much memory a pass needs, and the chunks into which its rows are cut."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS, content_hashes
from seriatim.inputs.inforce.tasks import IN_THIS_THREAD, Runner, Source
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.model import Model, PolicyFigures
from seriatim.projection.prescribed import SCHEDULE_BYTES
from seriatim.runtime.cluster import THIS_MACHINE, Worker
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import fetches_at_once
from seriatim.runtime.worker import MEMORY_SHARE, MemoryUse
from seriatim_kernels.ir.rows import LANES, layout_of

SECONDS_PER_CELL = 5e-9  # only a guide: docs/performance.md has the measured figures
GPU_SPEEDUP = 20  # This is an assumption, and only sizes the chunks. Deadlines do not count on it.
CELLS_PER_ROW = 150  # reading a row costs about as much as this many cells
SHORTEST_SECONDS, LONGEST_SECONDS = 0.25, 4.0
"""A chunk should be long enough to hide the scheduling, and short enough to balance and to lose."""
CHUNKS_PER_THREAD = 8
SECONDS_PER_FILE, CHECKPOINT_SECONDS_PER_BYTE = 0.02, 1e-8
CLIENT_SECONDS, CLIENT_SECONDS_PER_BYTE = 5e-3, 3e-9
"""The client spends this long on a chunk, and on each byte of its totals: see benchmarks/coordinator.py."""
CLIENT_SHARE = 0.5
"""Chunks may take this share of the client's time."""
PROCESS_BYTES, ROW_BYTES = 400_000_000, 1_000
MOST_ROWS, MOST_CHUNKS = 100_000, 1_000_000
MOST_LIGHT_ROWS = 4 * MOST_ROWS  # Rows as light as term's would otherwise cost a fifth more in scheduling.
CHECKPOINT_BUDGET = 20_000_000_000
_SLIVER = 0.01  # No cut is made within this share of a chunk from the end of a file.

ScenarioRange = tuple[int, int] | None
"""The position of a first scenario and of the one after the last. None stands for all of them."""


class RowSource(Source, Protocol):
    """A source reads rows under the model's names, from the in-force or from an analysis's staged copy."""

    def read(self, offset: int, length: int) -> pl.DataFrame: ...


class Span(NamedTuple):
    """Consecutive rows of one source. `part` is that source's position."""

    part: int
    offset: int
    rows: int


@dataclass(frozen=True)
class Chunk:
    """The rows and scenarios of one task. It has several spans if files are small, or rows light."""

    index: int
    spans: tuple[Span, ...]
    cells: int
    """Policies times months times scenarios, roughly. It serves for deadlines and progress."""
    input_hash: str
    output_hash: str | None = None
    platform: str | None = None  # of the worker that projected it
    scenarios: ScenarioRange = None

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def file(self) -> str:
        return f"chunks/chunk_{self.index:06d}.parquet"

    @property
    def labels(self) -> dict[str, str]:
        """A result carries these, which tie it to its chunk."""
        scenarios = {"scenarios": "{}:{}".format(*self.scenarios)} if self.scenarios else {}
        return {"input_hash": self.input_hash, **scenarios}

    def expected_seconds(self, repeats: int, result_bytes: int) -> float:
        projecting = repeats * (self.cells + CELLS_PER_ROW * self.rows) * SECONDS_PER_CELL
        return SECONDS_PER_FILE * len(self.spans) + projecting + CHECKPOINT_SECONDS_PER_BYTE * result_bytes


@dataclass(frozen=True)
class Workload:
    """A workload is a cumulative curve over some sources: the first `rows[i]` rows hold `cells[i]` cells."""

    sources: Sequence[RowSource]
    rows: NDArray[np.float64]
    cells: NDArray[np.float64]
    hashes: Mapping[tuple[int, int, int], str] = field(default_factory=dict)  # of the spans already read
    device: Device = "cpu"

    @classmethod
    def of(cls, block: Block, device: Device = "cpu") -> Self:
        rows, cells = block.stats.cells_so_far(len(block.scenarios.ids))
        return cls(block.extracts, rows, cells, block.stats.hashes, device)

    @property
    def seconds(self) -> NDArray[np.float64]:
        speedup = GPU_SPEEDUP if self.device == "cuda" else 1
        return (self.cells / speedup + CELLS_PER_ROW * self.rows) * SECONDS_PER_CELL


@dataclass(frozen=True)
class ResourceEstimate:
    """The sizes in bytes of a pass's parts, from which its memory and disk follow."""

    shared: int  # the scenarios and weights, which the client and each worker hold once
    totals: int  # those of any rows on every scenario, at most
    workspace: int  # the kernel's own arrays
    detail: int = 0  # the table of every cash flow, if the client builds one
    per_policy: int = 0  # what a result holds for each row
    single_columns: int = 0  # the part of the totals that reads no scenario
    range_share: float = 1.0  # the share of the scenarios in the widest chunk

    @classmethod
    def of(
        cls,
        model: Model,
        segments: Mapping[str, SegmentBasis],
        measures: int = 1,
        *,
        ceding: Collection[str] = (),
        deterministic: Collection[str] = (),
    ) -> Self:
        """Estimate a pass that totals this many measures. `deterministic` segments read no scenario."""
        is_stochastic = any(layout_of(product).reads_scenarios for product in model.basis.products)
        periods = {True: 0, False: 0}  # by whether they differ by scenario
        for name, segment in segments.items():
            yearly = segment.years + 2
            own = measures * segment.months + yearly + (segment.months + yearly) * (name in ceding)
            own += (segment.months + yearly) * (1 + (name in ceding)) * segment.standard_projection
            periods[is_stochastic and name not in deterministic] += own
        months = max((segment.months for segment in segments.values()), default=0)
        return cls(
            shared=sum(series.nbytes for series in model.series.values()),
            totals=16 * (periods[True] * model.scenarios + periods[False]),
            single_columns=16 * periods[False],
            workspace=8 * LANES * months * (len(model.series) + 6 * measures)
            + SCHEDULE_BYTES * bool(model.basis.prescribed_segments),
        )

    @classmethod
    def of_valuation(cls, model: Model, block: Block, detail: bool) -> Self:
        """Estimate the pass that values a block, from what its check found."""
        stats, measures = block.stats, len(model.measures(detail))
        stochastic = {i for i, each in enumerate(model.basis.products) if layout_of(each).reads_scenarios}
        deterministic = [name for name in block.segments if not stochastic & stats.products[name]]
        estimate = cls.of(model, block.segments, measures, ceding=stats.ceding, deterministic=deterministic)
        months = sum(segment.months for segment in block.segments.values())
        return replace(
            estimate,
            shared=sum(series.nbytes for series in block.scenarios.series.values()),
            detail=8 * (measures + 3) * model.scenarios * months if detail else 0,
        )

    def by_policy(self, *figures: PolicyFigures) -> Self:
        """Return the estimate for a pass that gives these figures for each policy, instead of totals."""
        weights = [each for named in figures for by_segment in named.values() for each in by_segment.values()]
        shared = self.shared + sum(array.nbytes for each in weights for array in each.by_measure.values())
        return replace(self, shared=shared, totals=0, single_columns=0, per_policy=len(figures) * 160)

    def for_ranges(self, ranges: Sequence[ScenarioRange]) -> Self:
        """Return the estimate for chunks that each take one of these ranges of the scenarios."""
        widths = [stop - start for start, stop in filter(None, ranges)] or [1]
        return replace(self, range_share=max(widths) / sum(widths))

    @property
    def checkpoint(self) -> int:
        """One chunk's totals take this much at most."""
        return self.single_columns + math.ceil(self.range_share * (self.totals - self.single_columns))

    @property
    def client(self) -> int:
        """The scenarios and totals, with the working copies that reserving and writing them take."""
        in_hand = max(fetches_at_once(self.checkpoint) * self.checkpoint, 2 * self.totals)
        return PROCESS_BYTES + 4 * self.shared + 2 * (in_hand + self.detail)

    def on_worker(self, chunk_rows: int, is_local: bool, sends_rows: bool = False) -> MemoryUse:
        """Return what a worker needs. A local one shares the client's process."""
        result = self.checkpoint + self.per_policy * chunk_rows
        scenarios = 0 if is_local else 3 * math.ceil(self.range_share * self.shared)
        is_tiled = self.range_share < 1  # Each task then brings its own scenarios.
        return MemoryUse(
            job=self.client if is_local else PROCESS_BYTES + (0 if is_tiled else scenarios),
            task=ROW_BYTES * chunk_rows + 7 * result + self.workspace + (scenarios if is_tiled else 0),
            payload=ROW_BYTES * chunk_rows // 4 if sends_rows else 0,
            result=result,
        )

    def disk(self, chunks: int) -> int:
        return chunks * (self.checkpoint + 4096) + self.totals + 4096 + self.shared + self.detail


def plan_chunks(
    workload: Workload,
    estimate: ResourceEstimate,
    workers: Sequence[Worker],
    *,
    is_local: bool,
    chunk_rows: int | None = None,
    max_concurrency: int | None = None,
    free_disk: float = math.inf,
    ranges: int = 1,
) -> list[tuple[Span, ...]]:
    """Return the spans of each chunk: `chunk_rows` rows at most or, by default, a few seconds of work.

    With several `ranges` of scenarios, the same spans make a chunk on each of them.
    """
    sizes, seconds = [source.rows for source in workload.sources], workload.seconds
    if chunk_rows is not None:
        if sum(sizes) > MOST_CHUNKS * chunk_rows:
            raise InputError(f"A run may have up to {MOST_CHUNKS:,} chunks. Give each more rows.")
        spans = [span for part, rows in enumerate(sizes) for span in _cut_evenly(part, 0, rows, chunk_rows)]
        return _pack_files(spans, workload, math.inf, chunk_rows)
    count = chunk_count(seconds[-1], estimate.checkpoint, usable_threads(workers, max_concurrency), free_disk)
    each = seconds[-1] / max(count // ranges, 1)
    most_rows = MOST_LIGHT_ROWS if seconds[-1] * MOST_LIGHT_ROWS < LONGEST_SECONDS * sum(sizes) else MOST_ROWS
    while most_rows > 5_000 and any(
        estimate.on_worker(most_rows, is_local).slots(worker) < worker.threads for worker in workers
    ):
        most_rows //= 2
    spans = list(_cut_by_work(workload, each, min(most_rows, MOST_ROWS)))
    return _pack_files(spans, workload, each, most_rows)


def usable_threads(workers: Sequence[Worker], max_concurrency: int | None) -> int:
    threads = sum(worker.threads for worker in workers)
    return min(threads, max_concurrency or threads)


def chunk_count(work: float, totals_bytes: int, threads: int, free_disk: float) -> int:
    """Return how many chunks suit `work` CPU seconds on this many threads."""
    each_thread = work / threads
    balanced = min(each_thread / CHUNKS_PER_THREAD, LONGEST_SECONDS)
    # Large checkpoints call for fewer chunks: each takes time to write, and all must fit on the disk.
    worth_writing = min(15 * CHECKPOINT_SECONDS_PER_BYTE * totals_bytes, each_thread / 3)
    checkpoints = max(min(CHECKPOINT_BUDGET, free_disk / 2) // max(totals_bytes, 1), 1)
    fitting = min(work / checkpoints, each_thread)
    # So do many threads, as one client serves them all. A small block is done soonest on only some of
    # them: as many as make a chunk last as long as the client's work on all the chunks.
    serving = CLIENT_SECONDS + CLIENT_SECONDS_PER_BYTE * totals_bytes
    served = min(threads * serving / CLIENT_SHARE, max(each_thread, math.sqrt(work * serving)))
    shortest = max(SHORTEST_SECONDS, min(2 * SHORTEST_SECONDS, each_thread))
    chunks = max(1, round(work / max(balanced, worth_writing, fitting, served, shortest)))
    # Whole rounds leave no thread to do the last one alone.
    return threads * round(chunks / threads) if chunks > threads else chunks


def make_chunks(
    layout: Sequence[tuple[Span, ...]], workload: Workload, runner: Runner = IN_THIS_THREAD
) -> list[Chunk]:
    """Return the chunks of a layout, each tied to its rows by a hash."""
    unread = [span for spans in layout for span in spans if span not in workload.hashes]
    hashes = {**workload.hashes, **content_hashes(workload.sources, unread, runner)}
    rows = np.cumsum([0, *(sum(span.rows for span in spans) for spans in layout)])
    cells = np.diff(np.interp(rows, workload.rows, workload.cells).round())
    return [
        Chunk(index, spans, int(cells[index]), chunk_hash([hashes[span] for span in spans]))
        for index, spans in enumerate(layout)
    ]


def chunk_hash(hashes: Sequence[str]) -> str:
    """Return a chunk's input hash, from those of its spans."""
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def covers(layout: Sequence[tuple[Span, ...]], sources: Sequence[RowSource]) -> bool:
    """Return whether a layout takes every row of these sources exactly once."""
    reached = [0] * len(sources)
    for part, offset, rows in (span for spans in layout for span in spans):
        if not 0 <= part < len(reached) or offset != reached[part] or rows < 1:
            return False
        reached[part] += rows
    return reached == [source.rows for source in sources]


def require_memory(estimate: ResourceEstimate, use: MemoryUse, workers: Sequence[Worker]) -> None:
    """Refuse a pass that would fit no worker, or not fit the client."""
    hint = "Use fewer scenarios or years, or leave out the detail"
    if not any(map(use.slots, workers)):
        raise InputError(
            f"A chunk needs a worker with {format_bytes((use.job + use.task) / MEMORY_SHARE)} of memory, "
            f"to stay under {MEMORY_SHARE:.0%} of it, but the largest has "
            f"{format_bytes(max(worker.memory for worker in workers))}. {hint}; or give workers more memory, "
            "or chunks fewer rows."
        )
    if estimate.client > MEMORY_SHARE * THIS_MACHINE.memory:
        raise InputError(
            f"The results need about {format_bytes(estimate.client)} of memory on this machine, "
            f"which is over {MEMORY_SHARE:.0%} of its {format_bytes(THIS_MACHINE.memory)}. {hint}."
        )


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _cut_evenly(part: int, start: int, stop: int, rows: int) -> Iterator[Span]:
    return (Span(part, offset, min(rows, stop - offset)) for offset in range(start, stop, rows))


def _cut_by_work(workload: Workload, each: float, most_rows: int) -> Iterator[Span]:
    """Cut the sources wherever the work so far reaches a multiple of `each` seconds."""
    rows, seconds = workload.rows, workload.seconds
    for part, (start, stop) in enumerate(pairwise(np.cumsum([0, *(each.rows for each in workload.sources)]))):
        batches = np.diff(np.interp([*range(start, stop, BATCH_ROWS), stop], rows, seconds))
        if most_rows >= BATCH_ROWS and (batches < 1.5 * each).all():
            # The check has hashed these very spans, which spares reading them once more.
            yield from _cut_evenly(part, 0, int(stop - start), BATCH_ROWS)
            continue
        before, after = np.interp([start, stop], rows, seconds)
        # A cut very near a file's end would save less than it costs to open the file again.
        shares = each * np.arange(math.ceil(before / each + _SLIVER), math.ceil(after / each - _SLIVER))
        cuts = np.unique([start, *np.interp(shares, seconds, rows).round().astype(int), stop])
        for first, last in pairwise((cuts - start).tolist()):
            pieces = math.ceil((last - first) / most_rows)
            yield from _cut_evenly(part, first, last, math.ceil((last - first) / pieces))


def _pack_files(
    spans: Sequence[Span], workload: Workload, each: float, most_rows: int
) -> list[tuple[Span, ...]]:
    """Join the spans within each `each` seconds of work, since a result is as large however few its rows."""
    rows = np.cumsum([0, *(span.rows for span in spans)])
    seconds, starts = np.interp(rows, workload.rows, workload.seconds), [0]
    turns = (seconds[:-1] + seconds[1:]) / 2 // each
    for position in range(1, len(spans)):
        if rows[position + 1] - rows[starts[-1]] > most_rows or turns[position] != turns[position - 1]:
            starts.append(position)
    return [tuple(spans[first:last]) for first, last in pairwise([*starts, len(spans)]) if first < last]
