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
from seriatim.runtime.concurrency import background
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
    async with (
        connect(scheduler, threads) as client,
        background(_watch_memory(client, peaks)),
        contextlib.AsyncExitStack() as stack,
    ):
        seconds = stack.enter_context(_summing_timings())
        if report:
            stack.enter_context(client.as_current())
            await stack.enter_async_context(performance_report(str(report)))
        started, cpu = time.perf_counter(), time.process_time()
        run = await value_async(valuation, scheduler=client, **options)
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu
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
        **{f"{phase}_seconds": sum(seconds[part] for part in parts) for phase, parts in PHASES.items()},
        "digest": run.digest,
    }


async def _watch_memory(client: Client, peaks: Counter[str]) -> None:
    """Note the peak resident memory of this process, and of the largest worker as its heartbeats give it."""
    while True:
        peaks["client"] = max(peaks["client"], psutil.Process().memory_info().rss)
        with contextlib.suppress(OSError, AssertionError):  # the run itself reports a lost scheduler
            for worker in (await worker_info(client)).values():
                peaks["worker"] = max(peaks["worker"], worker["metrics"].get("memory", 0))
        await asyncio.sleep(SAMPLE_SECONDS)


@contextlib.contextmanager
def _summing_timings() -> Iterator[dict[str, float]]:
    """Yield the sum of each timing in the events that are logged meanwhile."""
    logger, seconds = logging.getLogger("seriatim"), defaultdict[str, float](float)

    def add(record: logging.LogRecord) -> bool:
        for name, value in vars(record).items():
            if name.endswith("_seconds"):
                seconds[name.removesuffix("_seconds")] += value
        return True

    level = logger.level
    logger.addFilter(add)
    logger.setLevel(logging.INFO)
    try:
        yield seconds
    finally:
        logger.removeFilter(add)
        logger.setLevel(level)
