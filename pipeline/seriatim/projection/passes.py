"""A figure for each policy: its cash flows and accounts, weighted over months and scenarios.

A present value, a cash value and a share of the tail are all such figures; only the weights differ.
"""

import asyncio
import contextlib
import io
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl
from distributed import Client
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from tqdm import tqdm

from seriatim.errors import InputError, RunError, suggestion
from seriatim.events import log
from seriatim.execution.cluster import connect
from seriatim.execution.coordinator import abandonable, retried
from seriatim.execution.crew import Crew
from seriatim.execution.environment import arithmetic
from seriatim.execution.task import TransientError, begin_phase, stop_if_cancelled
from seriatim.execution.workers import Worker, first_workers
from seriatim.inputs.inforce.extract import Extract, content_hash
from seriatim.inputs.inforce.policies import Policies, with_membership
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.projection.chunks import (
    CHECKPOINT_SECONDS_PER_BYTE,
    PROCESS_BYTES,
    ROW_BYTES,
    Chunk,
    Footprint,
    seconds_for,
)
from seriatim.projection.model import Model, naming_the_policy
from seriatim.projection.totals import to_parquet, totals_hash
from seriatim_kernels.backends.cpu.kernel import Pause, weighted_sums
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import LANES, Rows
from seriatim_kernels.reserves.scenario_reserves import Reserves, tail_weights


class ClusterOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    workers: int | None = Field(None, ge=1, le=4096)
    """Threads of the cluster that starts in this process; by default, one for each core."""
    scheduler: Any = None
    """An address, or a Dask Client or cluster object, to use instead."""
    max_concurrency: int | None = Field(None, ge=1)
    semaphore: str | None = None
    """A name under which several runs share `max_concurrency`."""
    patience: float = Field(60, gt=0, allow_inf_nan=False)
    """Seconds of silence after which a worker or the scheduler is given up on."""
    progress: bool = True

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                name = str(detail["loc"][0]) if detail["loc"] else "options"
                unknown = f"is not an option; {suggestion(name, cls.model_fields)}"
                problems.append(
                    f"{name}: {unknown if detail['type'] == 'extra_forbidden' else detail['msg']}"
                )
            raise InputError(*(problem.replace("Value error, ", "") for problem in problems)) from None

    def for_crew(self) -> dict[str, Any]:
        return self.model_dump(include={"patience", "max_concurrency", "semaphore"})

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.semaphore and not self.max_concurrency:
            raise ValueError("a named semaphore needs max_concurrency, the cap that its runs share")
        if self.scheduler is not None and self.workers:
            raise ValueError("workers sizes the local cluster; with a scheduler, use max_concurrency")
        return self


class Options(ClusterOptions):
    detail: bool = False
    overwrite: bool = False
    chunk_rows: int | None = Field(None, ge=1)


def progress_bar(cells: int, already: int, shown: bool) -> "tqdm[Any]":
    return tqdm(
        total=cells,
        initial=already,
        unit=" cells",
        unit_scale=True,
        smoothing=0,
        miniters=0,
        mininterval=0.2,
        bar_format=(
            "Projecting {percentage:3.0f}% |{bar:24}| {rate_noinv_fmt}, {remaining} left, {elapsed} so far"
        ),
        disable=not shown or cells == already or not _is_watched(),
    )


def _is_watched() -> bool:
    """A bar is for a terminal or a notebook. It would only clutter a file, whose disk may also be full."""
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return False
    return "ipykernel" in sys.modules or sys.stderr.isatty()


FILES_TRIED = 3

_UNREADABLE = (FileNotFoundError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class ChunkJob(ABC):
    projection: Model
    extracts: Sequence[Extract]

    @property
    def passes(self) -> int:
        """How many times it projects each row."""
        return 1

    def obstacle(self) -> str | None:
        shared = [extract.part.path for extract in self.extracts if not extract.part.converted]
        for location in shared[:: max(len(shared) // FILES_TRIED, 1)]:
            try:
                retried(partial(_peek, location), storage.is_transient)
            except Exception as error:
                return storage.redact(
                    f"cannot see the in-force {location} ({error!r}). Put it on storage that every worker "
                    "reaches by the same path or URL, with credentials of its own."
                )
        return None

    def task(self, chunk: Chunk) -> bytes:
        """What we converted to Parquet is only on this machine, so its rows travel with the task."""
        extract = self.extracts[chunk.part]
        return pickle.dumps(
            (chunk, extract.read(chunk.offset, chunk.rows) if extract.part.converted else None)
        )

    def __call__(self, task: bytes) -> bytes:
        chunk, cells = pickle.loads(task)
        try:
            return self.result(chunk, self.cells(chunk) if cells is None else cells)
        except (OverflowError, MemoryError) as error:
            raise RunError(str(error) or "out of memory") from None

    @abstractmethod
    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes: ...

    def name(self, chunk: Chunk) -> str:
        file = storage.redact(self.extracts[chunk.part].part.name)
        return (
            f"Chunk {chunk.index} (policies {chunk.offset + 1:,} to {chunk.offset + chunk.rows:,} of {file})"
        )

    def cells(self, chunk: Chunk) -> pl.DataFrame:
        changed = (
            "the in-force has changed since it was checked, or this worker sees another copy. "
            "Put it back to resume, or overwrite the run"
        )
        try:
            cells = self.extracts[chunk.part].read(chunk.offset, chunk.rows)
        except _UNREADABLE as error:
            cause = str(error).partition("\n")[0]
            raise RunError(f"{changed} ({cause}).") from None
        except Exception as error:  # storage clients have errors of their own
            raise TransientError(f"the in-force could not be read: {error!r}") from None
        if content_hash(cells) != chunk.input_hash:
            raise RunError(f"{changed}.")
        return cells


@dataclass(frozen=True)
class CheckpointJob(ChunkJob):
    identity: str
    measures: Sequence[str]

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        totals = timed(self.projection).totals(cells, self.measures, between_slices)
        begin_phase("checkpoint")
        labels = {
            "projection": self.identity,
            "input_hash": chunk.input_hash,
            "measures": ",".join(self.measures),
            "output_hash": totals_hash(totals),
            "platform": arithmetic(),
        }
        return to_parquet(totals, labels)


def between_slices() -> None:
    """The kernel calls this before each slice of rows, so its first call ends the compiling."""
    begin_phase("kernel")
    stop_if_cancelled()


def timed(projection: Model) -> Model:
    return _TimedProjection(**vars(projection))


class _TimedProjection(Model):
    def groups(self, cells: pl.DataFrame) -> Iterator[Policies]:
        for group in super().groups(cells):
            yield group
            begin_phase("read")

    def rows(self, policies: Policies) -> Rows:
        begin_phase("read")
        rows = super().rows(policies)
        begin_phase("compile")
        return rows


def _peek(location: str) -> None:
    with storage.open_binary(location, cache_type="none") as stream:
        stream.read(4)


Result = TypeVar("Result")


PHASES = ("waiting", "read", "compile", "kernel", "checkpoint", "transfer", "writing")


@dataclass(frozen=True)
class Dispatcher:
    client: Client
    workers: list[Worker]
    """Those there were at the start."""
    options: ClusterOptions

    async def run(
        self,
        job: ChunkJob,
        chunks: Sequence[Chunk],
        footprint: Footprint,
        receive: Callable[[Chunk, bytes], Result],
        deliver: Callable[[Chunk, Result | None], Awaitable[None]] | None = None,
        *,
        event: str,
        details: Callable[[Result], dict[str, str]] = lambda _: {},
        skip: Container[int] = (),
    ) -> None:
        """`receive` each result in a thread as it comes, and `deliver` what that gives in the chunks' order.

        A chunk to `skip` is delivered with None.
        """
        crew = Crew(
            self.client, job, footprint.slots, transfers=footprint.transfers, **self.options.for_crew()
        )

        async def work(chunk: Chunk) -> tuple[Chunk, Result | None]:
            if chunk.index in skip:
                return chunk, None
            seconds = job.passes * seconds_for(chunk.rows, chunk.cells)
            seconds += CHECKPOINT_SECONDS_PER_BYTE * footprint.result_bytes
            done = await crew.run(
                job.name(chunk),
                partial(job.task, chunk),
                seconds,
                lambda content: abandonable(partial(receive, chunk, content)),
            )
            bar.update(chunk.cells)
            log.info(
                event,
                chunk=chunk.index,
                rows=chunk.rows,
                cells=chunk.cells,
                worker=done.worker,
                tries=done.tries,
                seconds=round(sum(done.seconds.values()), 6),
                **{f"{phase}_seconds": round(done.seconds.get(phase, 0.0), 6) for phase in PHASES},
                input_hash=chunk.input_hash,
                **details(done.result),
            )
            return chunk, done.result

        async def hand_over(outcome: tuple[Chunk, Result | None]) -> None:
            if deliver:
                await deliver(*outcome)

        already = sum(chunk.cells for chunk in chunks if chunk.index in skip)
        with progress_bar(sum(chunk.cells for chunk in chunks), already, self.options.progress) as bar:
            await crew.map(work, chunks, hand_over)


@contextlib.asynccontextmanager
async def dispatcher(options: ClusterOptions) -> AsyncIterator[Dispatcher]:
    """Connect, or start the local cluster, and wait for a worker."""
    async with connect(options.scheduler, options.workers) as client:
        yield Dispatcher(client, await first_workers(client, options.patience), options)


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
    projection: Model, cells: pl.DataFrame, figures: Figures, pause: Pause = lambda: None
) -> pl.DataFrame:
    """`policy_id`, `plan`, `segment` and each figure, for every row in its order."""
    members = with_membership(cells, projection.basis)
    found = {name: np.zeros(len(cells)) for name in figures}
    for policies in projection.groups(cells):
        rows = projection.rows(policies)
        for name, by_segment in figures.items():
            if weights := by_segment.get(policies.segment):
                with naming_the_policy(policies):
                    sums = weighted_sums(policies.formulas, rows, weights.scenarios, weights.by_total, pause)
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
