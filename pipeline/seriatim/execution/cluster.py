"""Reaching a Dask cluster: one started in this process, or the user's own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security, Semaphore
from distributed.batched import BatchedSend
from distributed.deploy.cluster import Cluster
from distributed.scheduler import WorkerStatusPlugin

from seriatim.errors import InputError, RunError
from seriatim.execution.coordinator import CLOSING, awake_timeout
from seriatim.execution.profiler import guard_profiler
from seriatim.io import storage

Scheduler = str | Client | Cluster

CONNECT_SECONDS = 10
GOODBYE_SECONDS = 2  # a dead or frozen scheduler must not hold up the exit
BATCH_SECONDS = 0.001  # Dask gathers messages for 10 ms, during which a thread would wait for its next task
LOCAL_SETTINGS = {
    # No dashboard shows what these watch, and at Dask's own pace they take over 1% of a core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
}


@contextlib.asynccontextmanager
async def connect(scheduler: Scheduler | None = None, threads: int | None = None) -> AsyncIterator[Client]:
    """An asyncio client of our own, so that the user's client and its loop are left as they were."""
    guard_profiler()
    async with contextlib.AsyncExitStack() as stack:
        if scheduler is None:
            scheduler = await stack.enter_async_context(_in_process(threads or CPU_COUNT))
        address, security = _contact(scheduler)
        try:
            client = Client(
                address, security=security, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS
            )
            stack.push_async_callback(_close, client)
            async with awake_timeout(CONNECT_SECONDS + 1):  # Dask's own does not cover a frozen scheduler
                await client
        except OSError as error:
            cause = f" ({error})" if address.startswith("tls") and str(error) else ""
            silence = f"No Dask scheduler answered at {address} within {CONNECT_SECONDS} s{cause}."
            raise RunError(storage.redact(silence)) from None
        except (ValueError, TypeError, RuntimeError) as error:
            hint = "Give an address like tcp://host:8786, or tls://host:8786 with Dask's TLS settings"
            raise InputError(
                storage.redact(f"Cannot use the scheduler {address}: {error}. {hint}.")
            ) from None
        assert client.scheduler_comm is not None
        client.scheduler_comm.interval = BATCH_SECONDS
        yield client


@contextlib.asynccontextmanager
async def semaphore(client: Client, leases: int, name: str | None = None) -> AsyncIterator[Semaphore]:
    """A cap on work in flight. With a name, every client of the scheduler that uses the name shares it.

    Hold its leases on the client: a worker does not refresh a lease that it was handed.
    """
    try:
        cap = await Semaphore(leases, name=name, scheduler_rpc=client.scheduler, loop=client.loop)
    except ValueError as error:
        raise InputError(
            f"The semaphore {name} exists on this scheduler with another limit ({error}). "
            "Ask for the same concurrency, or use another name."
        ) from error
    try:
        yield cap
    finally:
        cap.refresh_callback.stop()
        if name is None:  # closing a named one would strand the others who share it
            await briefly(cap.close())


@contextlib.asynccontextmanager
async def _in_process(threads: int) -> AsyncIterator[LocalCluster]:
    # Kernels release the GIL, so threads use every core and share one copy of the scenarios.
    # Dask's defaults for the protocol and the HTTP server would listen on every interface.
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=threads,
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
    starting = asyncio.ensure_future(_start(cluster))
    try:
        yield await asyncio.shield(starting)  # one that was stopped half way could not be closed
    finally:
        await starting
        # Not cancelled: a chunk that is compiling holds up the end of it, which then comes by itself.
        await asyncio.wait([asyncio.create_task(_stop(cluster), name=CLOSING)], timeout=GOODBYE_SECONDS)


async def _start(cluster: LocalCluster) -> LocalCluster:
    with dask.config.set(LOCAL_SETTINGS):
        await cluster
    return cluster


async def _close(client: Client) -> None:
    try:
        await briefly(client.close())
    finally:
        _end([client.scheduler_comm])


async def _stop(cluster: LocalCluster) -> None:
    assert cluster.scheduler is not None
    plugins = cluster.scheduler.plugins.values()
    streams = [plugin.bcomm for plugin in plugins if isinstance(plugin, WorkerStatusPlugin)]
    closing: Any = cluster.close()
    await closing
    _end(streams)


def _end(streams: Iterable[BatchedSend | None]) -> None:
    """Dask leaves them on a timer. If that fired as the loop ended, asyncio would print a TimeoutError."""
    for stream in filter(None, streams):
        stream.abort()


def _contact(scheduler: Scheduler) -> tuple[str, Any]:
    if isinstance(scheduler, str) and scheduler.strip():
        return scheduler, None
    if isinstance(scheduler, Client):
        if scheduler.scheduler is None:
            raise InputError("The Dask client is closed, or has not been awaited yet.")
        return str(scheduler.scheduler.address), scheduler.security
    if isinstance(scheduler, str) or not hasattr(scheduler, "scheduler_address"):
        raise InputError(f"scheduler is an address, a Dask Client or a Dask cluster, not {scheduler!r}.")
    return scheduler.scheduler_address, getattr(scheduler, "security", None)


async def briefly(goodbye: Awaitable[Any]) -> None:
    with contextlib.suppress(Exception):  # it must not hide the reason for leaving
        await asyncio.wait_for(goodbye, GOODBYE_SECONDS)
