"""Every use of a part of Dask that is not public. Each has a test, and pyproject.toml bounds the version."""

import functools
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, LocalCluster, Semaphore, get_worker
from distributed.scheduler import WorkerStatusPlugin
from distributed.system import MEMORY_LIMIT
from tornado.ioloop import IOLoop

_BATCH_SECONDS = 0.001
_SELF_MONITORING = ("profile", "profile-cycle", "tick", "ticks", "monitor")


def queued_call(key: Key, function: Callable[..., Any], *arguments: object) -> Delayed:
    """Return a delayed call that waits on the scheduler until any worker has a free thread.

    Dask would otherwise send a short run's tasks all to the worker that holds their shared input.
    """
    references = (TaskRef(each.key) if isinstance(each, Future) else each for each in arguments)
    return Delayed(key, {key: Task(key, function, *references, _data_producer=True)})


async def worker_info(client: Client) -> dict[str, dict[str, Any]]:
    """Return the scheduler's view of each worker now. An async client's `scheduler_info` is stale."""
    assert client.scheduler is not None
    workers: dict[str, dict[str, Any]] = (await client.scheduler.identity(n_workers=-1))["workers"]
    return workers


def this_worker() -> tuple[str, int, int]:
    """Return the address, threads and memory limit of the worker that is running this task."""
    worker = get_worker()
    return worker.address, worker.state.nthreads, worker.memory_manager.memory_limit or MEMORY_LIMIT


def add_metric(name: str, measure: Callable[[], object]) -> None:
    """Have this task's worker send a figure to the scheduler with each heartbeat."""
    worker = get_worker()
    worker.metrics = worker.metrics | {name: lambda _: measure()}  # a heartbeat may be reading the old dict


def is_task_cancelled() -> bool:
    """Return whether the task that this thread is running is no longer wanted."""
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed")


def send_promptly(client: Client) -> None:
    """Shorten the 10 ms for which a client gathers messages, as a worker's thread may be idle meanwhile."""
    assert client.scheduler_comm is not None
    client.scheduler_comm.interval = _BATCH_SECONDS


def allow_another_fetch(client: Client) -> None:
    """Make up for a request that is stuck on a frozen worker. Five would block all of a client's fetches."""
    client._gather_semaphore.release()


def stop_refreshing(semaphore: Semaphore) -> None:
    """Stop a semaphore's timer without closing it for the other clients that share it."""
    semaphore.refresh_callback.stop()


async def start_unmonitored(cluster: LocalCluster) -> None:
    """Start a cluster without the profilers and monitors that only a dashboard reads.

    They take several percent of a core, and Dask's only switches for them are global settings.
    """
    vars(IOLoop.current()).setdefault("profile", deque())
    await cluster
    assert cluster.scheduler is not None
    for server in (cluster.scheduler, *cluster.workers.values()):
        for name in server.periodic_callbacks.keys() & _SELF_MONITORING:
            server.periodic_callbacks.pop(name).stop()


async def close_with_streams(closable: Client | LocalCluster) -> None:
    """Close a client or cluster, and the message streams that Dask leaves on a timer.

    If such a timer fired as the event loop ended, asyncio would print a TimeoutError.
    """
    if isinstance(closable, Client):
        streams = [closable.scheduler_comm]
    else:
        assert closable.scheduler is not None
        plugins = closable.scheduler.plugins.values()
        streams = [plugin.bcomm for plugin in plugins if isinstance(plugin, WorkerStatusPlugin)]
    try:
        await closable.close()  # type: ignore[misc]
    finally:
        for stream in filter(None, streams):
            stream.abort()


@functools.cache
def guard_profiler() -> None:
    """Remove a deadlock that Dask's profiler meets on Python 3.11, by the means that later releases use.

    There, `sys._current_frames` may collect garbage while it holds the interpreter's list of threads, and
    garbage that needs that list then waits for ever (python/cpython#106883).
    """
    if sys.version_info >= (3, 12):
        return
    sample, one_at_a_time = sys._current_frames, threading.RLock()

    def current_frames() -> dict[int, FrameType]:
        with one_at_a_time:
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                return sample()
            finally:
                if was_enabled:
                    gc.enable()

    sys._current_frames = current_frames
