"""Running a job's tasks on Dask.

The executor decides how many tasks are in flight, through a Dask semaphore. Dask decides where they run,
moves them, and runs them again when a worker dies.
"""

import contextlib
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any, Self, TypeVar, get_args

from distributed import Client

from seriatim.errors import InputError
from seriatim.events import RUN_ID, current_run_id
from seriatim.runtime import cluster, concurrency
from seriatim.runtime.cluster import THIS_MACHINE, Scheduler, Watch, Worker, connect
from seriatim.runtime.concurrency import ordered_map
from seriatim.runtime.environment import Device, check_device
from seriatim.runtime.submitter import Completed, Submitter
from seriatim.runtime.worker import Job, MemoryUse

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_IN_FLIGHT = 4096
_BACKLOG_SHARE = 0.1
"""The share of the workers' memory that finished results may take while they wait for the client."""
_PAYLOAD_BYTES = 500_000_000
"""The most that the scheduler is asked to hold for tasks that are waiting."""
_FETCH_BYTES, _MOST_FETCHES = 64_000_000, 32


class Executor:
    """An executor holds one command's connection to a cluster, which it opens when first needed.

    With neither `scheduler` nor `workers`, the user's default Dask client is used if there is one, and
    otherwise a cluster of threads in this process.
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: Scheduler | None = None,
        max_concurrency: int | None = None,
        semaphore: str | None = None,
        patience: float = 60,
        progress: bool = True,
        device: Device = "cpu",
    ) -> None:
        problems = [
            f"{name} must be a whole number from 1 to {MOST_IN_FLIGHT:,}, not {count!r}."
            for name, count in {"workers": workers, "max_concurrency": max_concurrency}.items()
            if count is not None and count not in range(1, MOST_IN_FLIGHT + 1)
        ]
        if not isinstance(patience, int | float) or not 0 < patience < float("inf"):
            problems.append(f"patience must be a number of seconds above 0, not {patience!r}.")
        if semaphore and not max_concurrency:
            problems.append("A named semaphore needs max_concurrency, the cap that its runs share.")
        if scheduler is not None and workers:
            problems.append("workers sizes the local cluster. With a scheduler, use max_concurrency.")
        if device not in get_args(Device):
            problems.append(f"device is cpu or cuda, not {device!r}.")
        if problems:
            raise InputError(*problems)

        self._scheduler = cluster.default_client() if scheduler is None and workers is None else scheduler
        self.is_local = self._scheduler is None
        if self.is_local and (problem := check_device(device)):  # A cluster's workers check their own.
            raise InputError(f"This machine {problem}")
        self._threads, self._semaphore, self.device = workers, semaphore, device
        self.max_concurrency, self.patience, self.progress = max_concurrency, patience, progress
        self.run_id = current_run_id()  # It names the tasks on the dashboard, and the events in the log.
        self._stack = contextlib.AsyncExitStack()
        self._client: Client | None = None

    async def __aenter__(self) -> Self:
        self._stack.callback(RUN_ID.reset, RUN_ID.set(self.run_id))
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self._stack.aclose()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine that uses this executor from plain code, and then close the connection."""

        async def main() -> Result:
            async with self:
                return await work

        return concurrency.run_sync(main())

    async def client(self) -> Client:
        """Return the client, connecting to the cluster or starting one if this is its first use."""
        if self._client is None:
            self._client = await self._stack.enter_async_context(connect(self._scheduler, self._threads))
        return self._client

    async def workers(self) -> list[Worker]:
        """Return the workers to plan for. A cluster that has none yet is taken to be like this machine."""
        return await cluster.list_workers(await self.client(), self.patience) or [THIS_MACHINE]

    @contextlib.asynccontextmanager
    async def map(
        self, job: Job[Item], items: Sequence[Item]
    ) -> AsyncIterator[AsyncIterator[Completed[Item]]]:
        """Run the job on each item, and stream the results in the items' order."""
        client, workers = await self.client(), await self.workers()
        running = max(sum(map(job.memory.slots, workers)), 1)
        backlog = running if self.is_local else _backlog(job.memory, workers, running)
        leases = self.max_concurrency or min(running + backlog, MOST_IN_FLIGHT)
        window = max(min(leases + running, len(items), 2 * MOST_IN_FLIGHT), 1)
        fetches, watch = fetches_at_once(job.memory.result), Watch(client, self.patience, workers)
        async with (
            concurrency.background(watch.run()),
            cluster.open_semaphore(client, leases, self._semaphore) as semaphore,
            Submitter(watch, job, semaphore, running, self.run_id, self.is_local).opened(
                bool(items)
            ) as tasks,
            # Finished results wait on the workers, and only the next few are fetched.
            ordered_map(tasks.compute, enumerate(items), concurrency=window, lookahead=window) as finished,
            ordered_map(tasks.fetch, finished, concurrency=fetches, lookahead=fetches) as results,
        ):
            yield results


def fetches_at_once(result_bytes: int) -> int:
    """Return how many results the client handles at once: many if they are small, to hide latency."""
    return max(min(_FETCH_BYTES // max(result_bytes, 1), _MOST_FETCHES), 2)


def _backlog(memory: MemoryUse, workers: Sequence[Worker], running: int) -> int:
    """Return how many tasks may wait on the scheduler, where the dashboard and adaptivity see them."""
    results = _BACKLOG_SHARE * sum(worker.memory for worker in workers) / max(memory.result, 1)
    return int(min(max(results, running), _PAYLOAD_BYTES / max(memory.payload, 1)))
