"""Timing one valuation: its throughput, its memory, and where its time went."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from distributed import Client, performance_report

from seriatim.inputs.valuation import Valuation
from seriatim.runtime.cluster import Scheduler, connect
from seriatim.runtime.concurrency import gather
from seriatim.runtime.dask_internals import worker_info
from seriatim.valuation import value_async

PHASES = {
    "start": ("checking", "planning"),
    "compile": ("compile",),
    "read": ("read",),
    "kernel": ("kernel",),
    "checkpoint": ("checkpoint", "writing"),
    "scheduler": ("transfer",),
    "reduce": ("reserving",),
}
"""Each reported phase is the sum of these timings in the run's events."""

SAMPLE_SECONDS = 0.2


async def measure(
    valuation: Valuation,
    scheduler: Scheduler | None,
    threads: int | None,
    report: Path | None,
    **options: Any,
) -> dict[str, Any]:
    """Value a block, and return its figures. Each phase's seconds are summed over all threads."""
    peaks: Counter[str] = Counter()
    finished = asyncio.Event()

    async def value(client: Client) -> Any:
        async with _reporting(client, report):
            started, cpu = time.perf_counter(), time.process_time()
            run = await value_async(valuation, scheduler=client, **options)
            timings = time.perf_counter() - started, time.process_time() - cpu
        finished.set()
        return run, *timings

    async with connect(scheduler, threads) as client:
        with _listening() as seconds:
            (run, wall, cpu), _ = await gather(value(client), _watch_memory(client, peaks, finished))
    execution = run.manifest.execution
    return {
        "policies": run.manifest.policies,
        "threads": execution["max_concurrency"],
        "chunks": run.chunks["total"],
        "chunk_rows": execution["chunk_rows"],
        "cells": run.manifest.cells,
        "seconds": wall,
        "cells_per_second": run.manifest.cells / wall,
        "client_cpu_seconds": cpu,
        "client_peak_bytes": peaks["client"],
        "worker_peak_bytes": peaks["worker"] if scheduler else peaks["client"],
        **{
            f"{phase}_seconds": sum(seconds[f"{part}_seconds"] for part in parts)
            for phase, parts in PHASES.items()
        },
        "digest": run.digest,
    }


async def _watch_memory(client: Client, peaks: Counter[str], finished: asyncio.Event) -> None:
    """Note the peak resident memory of this process, and of the largest worker as its heartbeats give it."""
    while not finished.is_set():
        peaks["client"] = max(peaks["client"], psutil.Process().memory_info().rss)
        with contextlib.suppress(OSError, AssertionError):  # the run itself reports a lost scheduler
            for worker in (await worker_info(client)).values():
                peaks["worker"] = max(peaks["worker"], worker["metrics"].get("memory", 0))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(finished.wait(), SAMPLE_SECONDS)


@contextlib.asynccontextmanager
async def _reporting(client: Client, path: Path | None) -> Any:
    with client.as_current():
        async with performance_report(str(path)) if path else contextlib.nullcontext():
            yield


class _Timings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and logging.lastResort:
            logging.lastResort.handle(record)
        for name, value in vars(record).items():
            if name.endswith("_seconds"):
                self.seconds[name] += value


@contextlib.contextmanager
def _listening() -> Iterator[dict[str, float]]:
    logger, timings = logging.getLogger("seriatim"), _Timings()
    level = logger.level
    logger.addHandler(timings)
    logger.setLevel(logging.INFO)
    try:
        yield timings.seconds
    finally:
        logger.removeHandler(timings)
        logger.setLevel(level)
