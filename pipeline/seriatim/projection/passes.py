"""The one kind of pass over a block: a function of rows, mapped over chunks on the cluster.

Valuing, verifying, filing, allocating and the analyses differ only in that function.
"""

import contextlib
import hashlib
import io
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import polars as pl
from tqdm import tqdm

from seriatim.display import is_watched
from seriatim.errors import InputError, RunError
from seriatim.events import log_event
from seriatim.inputs.inforce.extract import content_hash
from seriatim.io import storage
from seriatim.projection.chunks import (
    MOST_ROWS,
    Chunk,
    ResourceEstimate,
    RowSource,
    ScenarioRange,
    Span,
    chunk_hash,
    require_memory,
    usable_threads,
)
from seriatim.projection.model import Model, PolicyFigures
from seriatim.projection.prescribed import prescribed_totals
from seriatim.projection.tiles import Slice, untiled
from seriatim.projection.totals import TotalsByBasis, add_bases_into, from_parquet, to_parquet, totals_hash
from seriatim.runtime.concurrency import retry_blocking, to_daemon_thread
from seriatim.runtime.environment import Device, arithmetic, check_device
from seriatim.runtime.executor import Executor
from seriatim.runtime.inbox import Inbox
from seriatim.runtime.worker import MemoryUse, Shared, TransientError, begin_phase
from seriatim_kernels.backends import Backend, DeviceError, new_backend, using

PHASES = ("waiting", "read", "compile", "kernel", "checkpoint", "transfer", "writing")
_EVENT_VERBS = {"value": "computed", "verify": "recomputed", "file": "filed", "weigh": "weighed"}
_FILES_TRIED = 3
_CHANGED = (
    "the in-force has changed since it was checked, or this worker sees another copy. "
    "Put it back to resume, or overwrite the run"
)
_UNREADABLE = (FileNotFoundError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class Result:
    """The totals of one chunk's rows, and perhaps a row of figures for each policy."""

    totals: TotalsByBasis = field(default_factory=dict)
    policies: pl.DataFrame | None = None


@dataclass(frozen=True)
class ModelTotals:
    """The function of a valuation's pass, which alone can be divided by scenarios."""

    model: Model
    measures: Sequence[str]

    def __call__(self, frame: pl.DataFrame) -> Result:
        company = self.model.totals(frame, self.measures, ceded=True)
        return Result(company | prescribed_totals(self.model, frame))

    def on_range(self, start: int, stop: int) -> "ModelTotals":
        """Return the same function on only the scenarios at these positions."""
        series = {name: paths[:, start:stop] for name, paths in self.model.series.items()}
        return replace(self, model=replace(self.model, series=series, scenarios=stop - start))


@dataclass(frozen=True)
class ChangedRows:
    """This source's rows are changed on the worker, once a pass has checked the hash of the originals."""

    source: RowSource
    change: Callable[[pl.DataFrame], pl.DataFrame]

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def rows(self) -> int:
        return self.source.rows

    @property
    def shared_location(self) -> str | None:
        return self.source.shared_location

    def read(self, offset: int, length: int) -> pl.DataFrame:
        return self.change(self.source.read(offset, length))


class Draft(NamedTuple):
    """A result that its worker left in the inbox, with its labels and its own hash as `sha256`."""

    name: str
    labels: dict[str, str]


Function = Callable[[pl.DataFrame], Result]
ChunkRows = tuple[Chunk, dict[Span, pl.DataFrame]]
"""A chunk travels with the rows of those sources that its worker cannot read for itself."""


@dataclass(frozen=True)
class Pass:
    """A pass is the job that the executor runs for a block: it maps a function over chunks of rows."""

    name: str
    function: Function
    """It is pickled once for each worker, and called there with each chunk's rows."""
    sources: Sequence[RowSource]
    estimate: ResourceEstimate
    repeats: int = 1  # The function projects each row this many times.
    labels: Mapping[str, str] = field(default_factory=dict)
    """These are written into each result, so that a stored one says what made it."""
    inbox: Inbox | None = None  # Workers that reach it leave their totals there.
    # `run_pass` works these three out from the chunks and the cluster.
    memory: MemoryUse = MemoryUse(0, 0, 0, 0)  # noqa: RUF009
    sends_ranges: bool = False
    device: Device = "cpu"

    @cached_property
    def backend(self) -> Backend:
        """Each worker has its own back end, which remembers the kernels that it has checked in this pass."""
        return new_backend(self.device)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the function, with all of its scenarios, on the client if each task brings its own range."""
        return vars(self) | ({"function": None} if self.sends_ranges else {})

    def describe(self, chunk: Chunk) -> str:
        return describe_chunk(chunk, self.sources)

    def expected_seconds(self, chunk: Chunk) -> float:
        return chunk.expected_seconds(self.repeats, self.memory.result)

    def payload(self, chunk: Chunk) -> Shared | tuple[ChunkRows, None]:
        sources, whole = self.sources, chunk.whole if isinstance(chunk, Slice) else chunk
        local = (
            span for span in whole.spans if self.memory.payload and not sources[span.part].shared_location
        )
        own = chunk, {span: self._unchanged(span) for span in local}
        if self.sends_ranges:
            return Shared(own, chunk.scenarios, partial(self.function_on, chunk.scenarios))
        return own, None

    def preflight(self) -> str | None:
        if problem := check_device(self.device):
            raise InputError(problem)
        shared = [source.shared_location for source in self.sources if source.shared_location]
        for location in shared[:: max(len(shared) // _FILES_TRIED, 1)]:
            try:
                retry_blocking(partial(_peek, location), storage.is_transient)
            except Exception as error:  # storage clients have errors of their own
                return (
                    f"cannot see the in-force {location} ({error!r}). Put it on storage that every worker "
                    "reaches by the same path or URL, with credentials of its own."
                )
        return None

    def run(self, payload: tuple[ChunkRows, Function | None]) -> tuple[bytes, bytes, object]:
        (chunk, sent), function = payload
        try:
            with using(self.backend):
                result = _by_batch(function or self.function_on(chunk.scenarios), self.read(chunk, sent))
        except (OverflowError, MemoryError, DeviceError) as error:
            raise RunError(str(error) or "it ran out of memory") from None
        begin_phase("checkpoint")
        labels = {"output_hash": totals_hash(result.totals), "platform": arithmetic(self.device)}
        parquet = to_parquet(result.totals, {**self.labels, **chunk.labels, **labels})
        arrow = b"" if result.policies is None else result.policies.write_ipc(None).getvalue()
        if self.inbox and (draft := self.inbox.deliver(parquet)):
            return b"", arrow, (draft, labels | {"sha256": hashlib.sha256(parquet).hexdigest()})
        return parquet, arrow, None

    def function_on(self, scenarios: ScenarioRange) -> Function:
        if scenarios and isinstance(self.function, ModelTotals):
            return self.function.on_range(*scenarios)
        return self.function

    def read(self, chunk: Chunk, sent: Mapping[Span, pl.DataFrame]) -> pl.DataFrame:
        """Return a chunk's rows, once it is clear that they are the ones that were checked."""
        if isinstance(chunk, Slice):
            return self.read(chunk.whole, sent).slice(chunk.first_row, chunk.rows)
        try:
            frames = [sent[span] if span in sent else self._unchanged(span) for span in chunk.spans]
        except _UNREADABLE as error:
            raise RunError(f"{_CHANGED} ({error!r:.200}).") from None
        except Exception as error:  # storage clients have errors of their own
            raise TransientError(f"the in-force could not be read: {error!r}") from None
        may_have_changed = any(self.sources[span.part].shared_location for span in chunk.spans)
        if may_have_changed and chunk_hash(list(map(content_hash, frames))) != chunk.input_hash:
            raise RunError(f"{_CHANGED}.")
        sources = (self.sources[span.part] for span in chunk.spans)
        return pl.concat(
            source.change(rows) if isinstance(source, ChangedRows) else rows
            for source, rows in zip(sources, frames, strict=True)
        )

    def _unchanged(self, span: Span) -> pl.DataFrame:
        source = self.sources[span.part]
        return (source.source if isinstance(source, ChangedRows) else source).read(span.offset, span.rows)


@dataclass(frozen=True)
class ChunkResult:
    """A chunk's `Result` as it reaches the client: sealed totals, and any policies' figures."""

    chunk: Chunk
    parquet: bytes  # A checkpoint is these very bytes. They are empty if there is a draft.
    arrow: bytes
    draft: Draft | None
    worker: str
    tries: int
    seconds: dict[str, float]

    def totals(self) -> TotalsByBasis:
        return from_parquet(self.parquet)

    def policies(self) -> pl.DataFrame:
        return pl.read_ipc(io.BytesIO(self.arrow))

    def log(self, job: Pass, **details: str) -> None:
        log_event(
            f"chunk {_EVENT_VERBS.get(job.name, 'analysed')}",
            chunk=self.chunk.index,
            rows=self.chunk.rows,
            cells=self.chunk.cells,
            worker=self.worker,
            tries=self.tries,
            seconds=round(sum(self.seconds.values()), 6),
            **{f"{phase}_seconds": round(self.seconds.get(phase, 0.0), 6) for phase in PHASES},
            input_hash=self.chunk.input_hash,
            **details,
        )


@contextlib.asynccontextmanager
async def run_pass(
    executor: Executor, job: Pass, chunks: Sequence[Chunk], *, logs: bool = True
) -> AsyncIterator[AsyncIterator[ChunkResult]]:
    """Run a pass over these chunks, and stream their results in order. `sum_pass` shows how it is used."""

    async def results() -> AsyncIterator[ChunkResult]:
        async for done in completed:
            parquet, arrow, delivered = done.result
            draft = delivered and Draft(*delivered)
            result = ChunkResult(done.item, parquet, arrow, draft, done.worker, done.tries, done.seconds)
            bar.update(result.chunk.cells)
            if logs:
                result.log(job)
            yield result

    sends_rows = not executor.is_local and not all(source.shared_location for source in job.sources)
    most_rows = max((chunk.rows for chunk in chunks), default=1)
    memory = job.estimate.on_worker(most_rows, executor.is_local, sends_rows)
    require_memory(job.estimate, memory, workers := await executor.workers())
    if (is_tiled := any(chunk.scenarios for chunk in chunks)) and not isinstance(job.function, ModelTotals):
        threads = usable_threads(workers, executor.max_concurrency)
        is_tiled, chunks = False, untiled(chunks, job.estimate, threads)
    job = replace(job, memory=memory, sends_ranges=is_tiled and not executor.is_local, device=executor.device)
    async with executor.map(job, chunks) as completed:
        with _progress_bar(sum(chunk.cells for chunk in chunks), executor.progress) as bar:
            async with contextlib.aclosing(results()) as stream:  # type: ignore[type-var]
                yield stream


async def sum_pass(executor: Executor, job: Pass, chunks: Sequence[Chunk]) -> TotalsByBasis:
    """Run a pass, and return the sum of its chunks' totals."""
    totals: TotalsByBasis = {}
    async with run_pass(executor, job, chunks) as results:
        async for result in results:
            await to_daemon_thread(add_bases_into, totals, await to_daemon_thread(result.totals))
    return totals


def valuation_pass(
    name: str,
    model: Model,
    identity: str,
    detail: bool,
    sources: Sequence[RowSource],
    estimate: ResourceEstimate,
) -> Pass:
    """Return the pass whose results are a run's checkpoints."""
    measures = model.measures(detail)
    labels = {"projection": identity, "measures": ",".join(measures)}
    return Pass(name, ModelTotals(model, measures), sources, estimate, labels=labels)


def totals_of(model: Model, measures: Sequence[str], frame: pl.DataFrame) -> Result:
    """Project a chunk to its totals."""
    return Result(model.totals(frame, measures))


def figures_of(model: Model, figures: PolicyFigures, frame: pl.DataFrame) -> Result:
    """Project a chunk to a row of figures for each policy."""
    return Result(policies=model.policy_figures(frame, figures))


def describe_chunk(chunk: Chunk, sources: Sequence[RowSource]) -> str:
    """Return what messages call a chunk."""
    (part, offset, rows), *more = chunk.spans
    others = f", and more up to {sources[more[-1].part].name}" if more else ""
    policies = f"policies {offset + 1:,} to {offset + rows:,} of {sources[part].name}{others}"
    if chunk.scenarios:
        policies += f", on scenarios {chunk.scenarios[0] + 1:,} to {chunk.scenarios[1]:,}"
    return storage.redact(f"Chunk {chunk.index} ({policies})")


def _by_batch(function: Function, rows: pl.DataFrame) -> Result:
    """Apply a function to a batch of the rows at a time, which bounds its memory, and join the results."""
    totals: TotalsByBasis = {}
    policies = []
    for batch in rows.iter_slices(MOST_ROWS):
        result = function(batch.rechunk())
        add_bases_into(totals, result.totals)
        policies += [] if result.policies is None else [result.policies]
    return Result(totals, pl.concat(policies) if policies else None)


def _peek(location: str) -> None:
    with storage.open_binary(location, cache_type="none") as stream:
        stream.read(4)


def _progress_bar(cells: int, is_wanted: bool) -> "tqdm[Any]":
    return tqdm(
        total=cells,
        unit=" cells",
        unit_scale=True,
        smoothing=0,
        miniters=0,
        mininterval=0.2,
        bar_format="Projecting {percentage:3.0f}% |{bar:24}| "
        "{rate_noinv_fmt}, {remaining} left, {elapsed} so far",
        disable=not (is_wanted and cells and is_watched()),
    )
