"""Sending a job's chunks through a cluster, with a progress bar and an event for each."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from distributed import Client

from seriatim.events import log
from seriatim.execution.cluster import connect
from seriatim.execution.coordinator import abandonable
from seriatim.execution.crew import Crew
from seriatim.execution.workers import Worker, first_workers
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.job import ChunkJob
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.progress import progress_bar
from seriatim.valuation.sizing import CHECKPOINT_SECONDS_PER_BYTE, Footprint, seconds_for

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
