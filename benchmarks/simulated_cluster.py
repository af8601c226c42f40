"""A real Dask scheduler and many real workers, on loopback, whose projecting alone is simulated.

Every chunk is the same annuities, so a worker sleeps, and then returns the totals of the first chunk.
"""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
import distributed
import polars as pl
import psutil

import seriatim
from seriatim.benchmark import WORKLOADS, valuation_of
from seriatim.projection.passes import Pass
from seriatim.projection.totals import put_seal

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
FOOTER_BYTES = 4096


@dataclass(frozen=True)
class Cluster:
    address: str
    processes: dict[str, psutil.Process]
    chunk_seconds: c_double


def alike(rows: int, scenarios: int, years: int, folder: Path) -> seriatim.Valuation:
    """Each row stands for many policies, so that its totals have as many digits as a real chunk's."""
    valuation = valuation_of(WORKLOADS["annuity"], 1, scenarios, years, folder)
    [file] = folder.iterdir()
    policies = pl.read_parquet(file)[[0] * rows]
    policies.with_columns(policy_id=pl.row_index().cast(pl.String), policy_count=30_000).write_parquet(file)
    return valuation


def simulation(seconds: c_double) -> Callable[[Pass, Any], tuple[bytes, bytes]]:
    """Return a stand-in for `Pass.run`, for chunks of one row of `alike`."""
    project, first = Pass.run, {}
    # One thread sleeps for all in turn: a thousand that woke together would do nothing but fight for the GIL.
    sleeper = ThreadPoolExecutor(1)

    def checkpoint(input_hash: bytes, due: float) -> tuple[bytes, bytes]:
        time.sleep(max(due - time.monotonic(), 0))
        first_hash, (original, policies) = first["chunk"]
        content = bytearray(original)
        content[-FOOTER_BYTES:] = content[-FOOTER_BYTES:].replace(first_hash, input_hash)
        put_seal(memoryview(content))
        return bytes(content), policies

    def simulate(job: Pass, payload: Any) -> tuple[bytes, bytes]:
        input_hash = payload[0].input_hash.encode()
        if not first:
            first["chunk"] = input_hash, project(job, payload)
        return sleeper.submit(checkpoint, input_hash, time.monotonic() + seconds.value).result()

    return simulate


@contextlib.contextmanager
def simulated_cluster(workers: int, threads: int) -> Iterator[Cluster]:
    """The scheduler has a process of its own, and the workers share another."""
    spawning = multiprocessing.get_context("spawn")
    addresses, seconds = spawning.Queue(), spawning.RawValue(c_double)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def start(*arguments: Any) -> psutil.Process:
            process = spawning.Process(target=_serve, args=(scratch, functools.partial(*arguments)))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return psutil.Process(process.pid)

        processes = {"client": psutil.Process(), "scheduler": start(_schedule, addresses)}
        address = addresses.get(timeout=60)
        processes["workers"] = start(_work, address, workers, threads, seconds)
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=300)
        yield Cluster(address, processes, seconds)


def _serve(scratch: str, server: Callable[[], Any]) -> None:
    logging.disable(logging.WARNING)
    dask.config.set({"temporary-directory": scratch, "distributed.worker.profile.enabled": False})
    asyncio.run(server())


async def _schedule(addresses: Any) -> None:
    async with distributed.Scheduler(port=0, **LOOPBACK) as scheduler:
        addresses.put(scheduler.address)
        await scheduler.finished()


async def _work(address: str, workers: int, threads: int, seconds: c_double) -> None:
    Pass.run = simulation(seconds)
    # So many workers in one process would spend it on watching themselves.
    dask.config.set({f"distributed.admin.{watch}.interval": "10s" for watch in ("tick", "system-monitor")})
    for _ in range(workers):
        worker = await distributed.Worker(address, nthreads=threads, memory_limit=0, **LOOPBACK)
    await worker.finished()
