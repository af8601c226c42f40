"""Connecting to a Dask cluster, watching it, and holding the leases of a Dask semaphore on it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Collection
from dataclasses import dataclass
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security, Semaphore
from distributed.deploy.cluster import Cluster
from distributed.system import MEMORY_LIMIT

from seriatim.errors import InputError, RunError
from seriatim.io import storage
from seriatim.runtime import dask_internals
from seriatim.runtime.concurrency import CLEANUP_TASK, awake_sleep, awake_timeout
from seriatim.runtime.threads import LastingThreadPoolExecutor

Scheduler = str | Client | Cluster

CONNECT_SECONDS = 10
CLOSE_SECONDS = 2  # a dead or frozen scheduler must not hold up the exit
COMPILING_METRIC = "seriatim_compiling"
SCHEDULER_LOST = "The connection to the Dask scheduler was lost."
_CALLS_AT_ONCE = 32  # each call holds one of the client's 512 connections, so unlimited calls would deadlock


@dataclass(frozen=True)
class Worker:
    address: str
    threads: int
    memory: int  # A worker without a limit is taken to have as many bytes as this machine.
    last_seen: float = 0.0
    is_compiling: bool = False


THIS_MACHINE = Worker("", CPU_COUNT, MEMORY_LIMIT)


def default_client() -> Client | None:
    """Return the client that Dask itself would use here, if the user has one."""
    try:
        return Client.current()  # type: ignore[no-any-return]
    except ValueError:
        return None


@contextlib.asynccontextmanager
async def connect(scheduler: Scheduler | None = None, threads: int | None = None) -> AsyncIterator[Client]:
    """Yield an async client of the scheduler or, without one, of a cluster of threads in this process.

    The client is Seriatim's own, so that the user's client and its event loop are left as they were.
    """
    dask_internals.guard_profiler()
    async with contextlib.AsyncExitStack() as stack:
        if scheduler is None:
            scheduler = await stack.enter_async_context(_local_cluster(threads or CPU_COUNT))
        address, security = _address_of(scheduler)
        try:
            client = Client(
                address, security=security, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS
            )
            stack.push_async_callback(lambda: best_effort(dask_internals.close_with_streams(client)))
            async with awake_timeout(CONNECT_SECONDS + 1):  # Dask's own does not cover a frozen scheduler
                await client
        except OSError as error:
            cause = f" ({error})" if address.startswith("tls") and str(error) else ""
            silence = f"No Dask scheduler answered at {address} within {CONNECT_SECONDS} s{cause}."
            raise RunError(storage.redact(silence)) from None
        except (ValueError, TypeError, RuntimeError) as error:
            hint = "Give an address like tcp://host:8786, or tls://host:8786 with Dask's TLS settings."
            raise InputError(storage.redact(f"Cannot use the scheduler {address}: {error}. {hint}")) from None
        dask_internals.send_promptly(client)
        yield client


async def list_workers(client: Client, patience: float) -> list[Worker]:
    """Return the workers that can take tasks. Raise RunError if the scheduler is lost or silent."""
    require_scheduler(client)
    try:
        async with awake_timeout(patience):
            workers = await dask_internals.worker_info(client)
    except TimeoutError:
        raise RunError(f"The Dask scheduler has not answered for {patience:g} s.") from None
    except (OSError, RuntimeError):  # Dask raises RuntimeError for connections that it has closed
        raise RunError(SCHEDULER_LOST) from None
    require_scheduler(client)
    compiling = {address for address, info in workers.items() if info["metrics"].get(COMPILING_METRIC)}
    return [
        Worker(at, info["nthreads"], info["memory_limit"] or MEMORY_LIMIT, info["last_seen"], at in compiling)
        for at, info in workers.items()
        if info["status"] in ("init", "running", "paused")
    ]


@dataclass
class Watch:
    """A watchdog for the scheduler and the workers, which polls them while a job runs."""

    client: Client
    patience: float
    workers: Collection[Worker] = ()  # as they were at the last poll
    _compiling_at: float = -math.inf

    async def run(self) -> None:
        """Raise once the scheduler or every worker is gone or silent. Dask would wait for ever."""
        checks, without_workers, workers = 8, 0, set[Worker]()
        while without_workers <= checks:
            earlier, workers = workers, set(await list_workers(self.client, self.patience))
            self.workers = workers
            alive = workers - earlier  # a frozen worker's entry is as it was
            if any(worker.is_compiling for worker in alive):
                self._compiling_at = time.monotonic()
            without_workers = 0 if alive else without_workers + 1
            await asyncio.sleep(self.patience / checks)
        hint = "or none that answers. Start one, or raise the patience."
        raise RunError(f"The Dask cluster has had no worker for {self.patience:g} s, {hint}")

    def silent(self, workers: Collection[Worker]) -> frozenset[str]:
        """Return the addresses of those workers that the scheduler has not heard from, unlike the others."""
        latest = max((worker.last_seen for worker in workers), default=0)
        return frozenset(each.address for each in workers if latest - each.last_seen > self.patience / 2)

    async def sleep_past_compiling(self, seconds: float) -> None:
        """Sleep until this long has passed in which no worker was seen compiling."""
        left = seconds
        while left > 0:
            await awake_sleep(left)
            left = self._compiling_at + seconds - time.monotonic()


def require_scheduler(client: Client) -> None:
    if client.status != "running":
        raise RunError(SCHEDULER_LOST) from None


@contextlib.asynccontextmanager
async def open_semaphore(client: Client, leases: int, name: str | None = None) -> AsyncIterator["Leases"]:
    """Yield a cap on work in flight. With a name, every client that gives the same name shares it."""
    try:
        semaphore = await Semaphore(leases, name=name, scheduler_rpc=client.scheduler, loop=client.loop)
    except ValueError as error:
        raise InputError(
            f"The semaphore {name} exists on this scheduler with another limit ({error}). "
            "Ask for the same concurrency, or use another name."
        ) from error
    held = Leases(client, semaphore)
    try:
        yield held
    finally:
        await best_effort(asyncio.gather(*held.returning))
        dask_internals.stop_refreshing(semaphore)
        if name is None:  # closing a named one would strand the others who share it
            await best_effort(semaphore.close())


class Leases:
    """`async with` takes one lease of a Dask semaphore, and is safe to cancel.

    Leases are held on the client, so that no worker's thread waits for one and no dead worker keeps one.
    """

    def __init__(self, client: Client, semaphore: Semaphore) -> None:
        self._client, self._semaphore = client, semaphore
        # These are separate, so that those who wait for a lease never hold up those who return one.
        self._acquiring, self._releasing = (asyncio.Semaphore(_CALLS_AT_ONCE) for _ in range(2))
        self.returning: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> None:
        async with self._acquiring:
            while True:
                require_scheduler(self._client)
                request = asyncio.ensure_future(self._semaphore.acquire(timeout=CLOSE_SECONDS / 4))
                try:
                    if await asyncio.shield(request):
                        return
                except (OSError, RuntimeError):
                    raise RunError(SCHEDULER_LOST) from None
                except asyncio.CancelledError:
                    self._release(request)  # the scheduler may grant it all the same
                    raise

    async def __aexit__(self, *failure: object) -> None:
        self._release()

    def _release(self, request: Awaitable[bool] | None = None) -> None:
        async def release() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # if the scheduler is gone, so is the lease
                if request is None or await request:
                    async with self._releasing:
                        await self._semaphore.release()

        self.returning.add(task := asyncio.create_task(release()))
        task.add_done_callback(self.returning.discard)


async def best_effort(cleanup: Awaitable[Any]) -> None:
    """Wait briefly for a clean-up, and ignore its failure, which must not hide the reason for leaving."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(cleanup, CLOSE_SECONDS)


@contextlib.asynccontextmanager
async def _local_cluster(threads: int) -> AsyncIterator[LocalCluster]:
    # Kernels release the GIL, so threads use every core and share one copy of the scenarios.
    # Dask's defaults for the protocol and the HTTP server would listen on every interface.
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=threads,
        executor=LastingThreadPoolExecutor(),
        processes=False,
        asynchronous=True,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        # The worker cannot die alone, and its silence while a laptop sleeps must not be taken for that.
        scheduler_kwargs={"dashboard": False, "worker_ttl": "52 weeks"},
        memory_limit=0,  # the worker would count a notebook's own data as its own, and pause
        security=Security(require_encryption=False),  # whatever Dask's settings ask of other clusters
        silence_logs=logging.CRITICAL,
    )
    starting = asyncio.ensure_future(dask_internals.start_unmonitored(cluster))
    try:
        await asyncio.shield(starting)  # one that was stopped half way could not be closed
        yield cluster
    finally:
        await starting
        # A chunk that is compiling holds up the close, which then ends by itself and must not be cancelled.
        closing = asyncio.create_task(dask_internals.close_with_streams(cluster), name=CLEANUP_TASK)
        await asyncio.wait([closing], timeout=CLOSE_SECONDS)


def _address_of(scheduler: Scheduler) -> tuple[str, Any]:
    """Return a scheduler's address, and the TLS settings with which the user reaches it."""
    if isinstance(scheduler, str) and scheduler.strip():
        return scheduler, None
    if isinstance(scheduler, Client):
        if scheduler.scheduler is None:
            raise InputError("The Dask client is closed, or has not been awaited yet.")
        return str(scheduler.scheduler.address), scheduler.security
    if isinstance(scheduler, str) or not hasattr(scheduler, "scheduler_address"):
        raise InputError(f"scheduler is an address, a Dask Client or a Dask cluster, not {scheduler!r}.")
    return scheduler.scheduler_address, getattr(scheduler, "security", None)
