"""Reaching a Dask cluster: one started in this process, or the user's own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Semaphore
from distributed.deploy.cluster import Cluster

from seriatim.errors import InputError, RunError

Scheduler = str | Client | Cluster

CONNECT_SECONDS = 10
GOODBYE_SECONDS = 2  # a dead or frozen scheduler must not hold up the exit


@contextlib.asynccontextmanager
async def connect(scheduler: Scheduler | None = None, threads: int | None = None) -> AsyncIterator[Client]:
    """An asyncio client of our own, so that the user's client and its loop are left as they were."""
    async with contextlib.AsyncExitStack() as stack:
        if scheduler is None:
            cluster = scheduler = await _in_process(threads or CPU_COUNT)
            stack.push_async_callback(lambda: _briefly(cluster.close()))
        address, security = _contact(scheduler)
        try:
            client = await Client(
                address, security=security, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS
            )
        except OSError as error:
            raise RunError(f"No Dask scheduler answered at {address} within {CONNECT_SECONDS} s.") from error
        except ValueError as error:
            raise InputError(f"{address} is not a scheduler address like tcp://host:8786: {error}") from error
        try:
            yield client
        finally:
            await _briefly(client.close())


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
        if name is None:
            await _briefly(cap.close())
        else:
            cap.refresh_callback.stop()  # closing it would strand the others who share it


def _in_process(threads: int) -> LocalCluster:
    # Kernels release the GIL, so threads use every core and share one copy of the scenarios.
    # Dask's defaults for the protocol and the HTTP server would listen on every interface.
    return LocalCluster(
        n_workers=1,
        threads_per_worker=threads,
        processes=False,
        asynchronous=True,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,  # the worker would count a notebook's own data as its own, and pause
        silence_logs=logging.CRITICAL,
    )


def _contact(scheduler: Scheduler) -> tuple[str, Any]:
    if isinstance(scheduler, str):
        return scheduler, None
    if isinstance(scheduler, Client):
        if scheduler.scheduler is None:
            raise InputError("The Dask client is closed, or has not been awaited yet.")
        return str(scheduler.scheduler.address), scheduler.security
    return scheduler.scheduler_address, getattr(scheduler, "security", None)


async def _briefly(goodbye: Any) -> None:
    with contextlib.suppress(OSError):  # TimeoutError is one
        await asyncio.wait_for(goodbye, GOODBYE_SECONDS)
