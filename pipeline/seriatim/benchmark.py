"""Timing a workload over several numbers of workers, chunk sizes and caps on concurrency."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl
import psutil
from distributed import Client, get_task_stream, performance_report
from numpy.random import Generator

from seriatim.display import Exhibit, Printable, needs_report_extra
from seriatim.errors import InputError, RunError, suggestion
from seriatim.examples import synthetic
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.writing import MARK, Output, is_marked, scratch_folder
from seriatim.runtime.cluster import Scheduler, connect, default_client
from seriatim.runtime.concurrency import background, run_sync
from seriatim.runtime.dask_internals import worker_info
from seriatim.runtime.environment import Device, environment
from seriatim.valuation import value_async

if TYPE_CHECKING:
    import altair as alt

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
ROWS_PER_FILE = 500_000
LARGE_CLUSTERS = (100, 1000)
_LEFT_OUT = ("post_level", "npr", "quota_share", "yrt", "coinsurance")  # Each cell is projected once, gross.


@dataclass(frozen=True)
class StandardBlock:
    plan: str
    policies: Callable[[int, Generator], pl.DataFrame]
    rows: int
    years: int


WORKLOADS = {
    "annuity": StandardBlock("annuity", synthetic.annuity_policies, rows=20_000, years=10),
    "withdrawal": StandardBlock("income", synthetic.income_policies, rows=5_000, years=30),
    "life": StandardBlock("vul", synthetic.variable_life_policies, rows=10_000, years=30),
    "universal": StandardBlock("ul", synthetic.universal_life_policies, rows=5_000, years=30),
    "term": StandardBlock("term", synthetic.term_policies, rows=1_000_000, years=30),
}
"""These are the demo's plans, on policies that all stay for the whole projection."""


@dataclass(frozen=True, repr=False)
class Benchmark(Printable):
    """The timings that `bench` measured."""

    settings: dict[str, Any]
    runs: pl.DataFrame
    """It has one row for each point of the sweep."""

    def summary(self) -> dict[str, Any]:
        """Return the settings, the client's machine and the runs, as plain JSON values."""
        machine = {"cores": os.cpu_count(), **environment()}
        return {**self.settings, "client": machine, "runs": self.runs.to_dicts()}

    def exhibit(self) -> Exhibit:
        title = "{workload}: {scenarios:,} scenarios, {years} years, {scaling} scaling, on {device}"
        table = self.runs.select(
            "policies",
            "threads",
            "chunks",
            "seconds",
            (pl.col("cells_per_second") / 1e6).alias("M cells/s"),
            "efficiency",
            pl.col("serial_seconds").alias("serial"),
            *(pl.col(f"efficiency_on_{threads}").alias(f"on {threads:,}") for threads in LARGE_CLUSTERS),
            (pl.col("client_peak_bytes") / 1e6).alias("client MB"),
            (pl.col("worker_peak_bytes") / 1e6).alias("worker MB"),
            *(pl.col(f"{phase}_seconds").alias(phase) for phase in PHASES),
        )
        compiling = self.settings["first_compile_seconds"]
        notes = [
            "A cell is one policy in one month on one scenario; a policy that reads no scenario counts once.",
            "Efficiency is throughput per thread, against the first row's. Phases are summed over threads.",
            "No task ran in the serial seconds, which cap the efficiency on 100 and on 1,000 threads.",
            f"Before these runs, the kernel took {compiling:.1f} s to compile or load.",
        ]
        formats = dict.fromkeys(["seconds", "serial", *PHASES], ",.2f")
        formats |= dict.fromkeys(["efficiency", *(f"on {threads:,}" for threads in LARGE_CLUSTERS)], ".0%")
        return Exhibit(title.format(**self.settings), table, notes, formats)

    def chart(self) -> "alt.HConcatChart":
        """Return a chart of each run's throughput, beside the shares of its time."""
        with needs_report_extra():
            import altair as alt

        label = pl.format("{}. {} threads, {} chunks", pl.row_index() + 1, "threads", "chunks")
        runs = self.runs.with_columns(run=label, **{phase: f"{phase}_seconds" for phase in PHASES})
        each_run = alt.Y("run:N", sort=None, title=None)
        speed = alt.X("cells_per_second:Q", title="cells a second").axis(format="~s")
        spent = runs.unpivot(list(PHASES), index="run", variable_name="phase", value_name="spent")
        shares = alt.Chart(spent.with_row_index("position")).encode(
            alt.X("spent:Q", title="share of time").stack("normalize"),
            each_run.axis(None),
            alt.Color("phase:N", sort=list(PHASES)),
            alt.Order("position:Q"),
        )
        charts = [alt.Chart(runs).encode(speed, each_run).mark_bar(), shares.mark_bar()]
        return alt.HConcatChart(hconcat=charts, title=self.exhibit().title)


def bench(
    workload: Valuation | storage.Location = "annuity",
    *,
    policies: int | None = None,
    scenarios: int | None = None,
    years: int | None = None,
    workers: Sequence[int] = (),
    chunk_rows: Sequence[int] = (),
    max_concurrency: Sequence[int] = (),
    scaling: Literal["strong", "weak"] = "strong",
    scheduler: Scheduler | None = None,
    folder: str | os.PathLike[str] | None = None,
    performance_report: str | os.PathLike[str] | None = None,
    progress: bool = True,
    device: Device = "cpu",
) -> Benchmark:
    """Value a block once for each combination of `workers`, `chunk_rows` and `max_concurrency`.

    Args:
        workload: A `Valuation` or the path of a valuation file; or else a synthetic block of one of the
            demo's plans: `annuity`, `withdrawal`, `life`, `universal` or `term`.
        policies: The rows in a synthetic block or, under weak scaling, the rows for each thread.
        scenarios: The number of scenarios to generate for it. The default is 1,000.
        years: The years to project. Like `policies`, it has a default for each workload.
        workers: The numbers of threads to try: of a local cluster, or of those that `scheduler` has.
        chunk_rows: The sizes of chunk to try.
        max_concurrency: The caps on chunks in flight to try.
        scaling: `strong` keeps the block the same, and `weak` grows it with the threads.
        scheduler: A Dask client, cluster or address. Without it, an active default client is used, unless
            `workers` is given.
        folder: A folder that the cluster's workers share, for checkpoints and a synthetic in-force. Without
            it, they are sent the synthetic rows.
        performance_report: An HTML file for Dask's own report of the last run.
        progress: Whether to draw a progress bar in a terminal or notebook.
        device: Where the kernels run: `cpu`, or `cuda` for each worker's NVIDIA GPU.

    Examples:
        >>> seriatim.bench("annuity", policies=200, scenarios=16, workers=[1, 2]).runs["threads"].to_list()
        [1, 2]
    """
    if scheduler is None and not workers:
        scheduler = default_client()
    if any(
        n is not None and n < 1 for n in (policies, scenarios, years, *workers, *chunk_rows, *max_concurrency)
    ):
        raise InputError("The policies, scenarios and years, and each swept number, must be at least 1.")
    if scaling not in ("strong", "weak"):
        raise InputError(f"scaling is strong or weak, not {scaling}.")
    standard = WORKLOADS.get(workload) if isinstance(workload, str) else None
    own = (
        None
        if standard
        else _own_valuation(workload, bool(policies or scenarios or years or scaling == "weak"))
    )
    if performance_report and not find_spec("bokeh"):
        raise InputError("A performance report needs bokeh, here and on the scheduler: pip install bokeh")
    if folder and not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder.")

    page = Output(performance_report, "performance report", is_marked) if performance_report else None
    if page:
        page.check()

    def timed(rows: int, threads: int | None, report: Path | None, **options: Any) -> dict[str, Any]:
        with scratch_folder(Path(folder) if folder else None) as shared:
            valuation = own
            if standard:
                size = scenarios or 1000, years or standard.years
                valuation = valuation_of(standard, rows, *size, shared / "inforce")
                if scheduler is not None and folder is None:
                    valuation = valuation.replace(inforce=pl.scan_parquet(valuation.inforce))
            out = shared / "run" if folder else None
            options |= {"valuation": valuation, "out": out, "device": device}
            return run_sync(_measure(scheduler, threads, report, **options))

    # A first run compiles. A synthetic one is small, but large enough for term to use a large one's kernel.
    policies = policies or (standard.rows if standard else 0)
    few = min(policies, standard.rows // 100) if standard else 0
    warming = timed(few, None, None, progress=progress and not standard)
    all_threads, runs = warming["threads"], []
    if scheduler is not None and max(workers, default=0) > all_threads:
        raise InputError(f"workers asks for {max(workers)} threads; the cluster has {all_threads}.")
    if scheduler is not None and standard:  # Each worker compiles for itself.
        timed(few * all_threads, None, None, chunk_rows=few, progress=False)
    with scratch_folder() as scratch:
        swept: list[Sequence[Any]] = [[*each] or [None] for each in (workers, chunk_rows, max_concurrency)]
        points = list(itertools.product(*swept))
        for number, (threads, rows, cap) in enumerate(points, 1):
            if scheduler is not None and threads:
                cap = min(cap or threads, threads)
            report = scratch / "report.html" if page and number == len(points) else None
            size = policies * (threads or all_threads) if scaling == "weak" else policies
            runs.append(timed(size, threads, report, chunk_rows=rows, max_concurrency=cap, progress=progress))
        if page:
            page.write(lambda stream: stream.write((scratch / "report.html").read_bytes() + MARK))

    table = pl.DataFrame(runs)
    if table.n_unique(["policies", "digest"]) > table.n_unique("policies"):
        raise RunError("Runs of the same block gave different digests.")
    per_thread = pl.col("cells_per_second") / pl.col("threads")
    work, serial = pl.col("task_seconds"), pl.col("serial_seconds")
    amdahl = {f"efficiency_on_{threads}": work / (work + threads * serial) for threads in LARGE_CLUSTERS}
    table = table.with_columns(efficiency=per_thread / per_thread.first(), **amdahl).drop(
        "scenarios", "years"
    )
    name = storage.redact(own.file or "The valuation") if own else workload
    settings = {
        "workload": name,
        "scenarios": warming["scenarios"],
        "years": warming["years"],
        "scaling": scaling,
        "device": device,
    }
    return Benchmark(settings | {"first_compile_seconds": warming["compile_seconds"]}, table)


def _own_valuation(given: Valuation | storage.Location, is_resized: bool) -> Valuation:
    if isinstance(given, str) and given.isidentifier() and not Path(given).exists():
        raise InputError(f"There is no workload or valuation file {given}; {suggestion(given, WORKLOADS)}")
    if is_resized:
        raise InputError(
            "A valuation is timed as it is. Leave out policies, scenarios, years and weak scaling, "
            "which size a synthetic block."
        )
    return as_valuation(given)


def valuation_of(workload: StandardBlock, rows: int, scenarios: int, years: int, folder: Path) -> Valuation:
    """Write a workload's in-force to a folder, a file at a time to save memory, and return its valuation."""
    demo = Valuation.read(str(files("seriatim.examples") / "valuation.toml"))
    random = np.random.default_rng(1)
    folder.mkdir(parents=True)
    for first in range(0, rows, ROWS_PER_FILE):
        policies = workload.policies(min(ROWS_PER_FILE, rows - first), random)
        policies = policies.drop("post_level_level_years", strict=False).with_columns(
            policy_id=(pl.row_index().cast(pl.Int64) + first).cast(pl.String), term_years=999
        )
        policies.write_parquet(folder / f"inforce_{first:012d}.parquet", row_group_size=50_000)
    plan = {key: value for key, value in demo.plans[workload.plan].items() if key not in _LEFT_OUT}
    return demo.replace(
        inforce=folder,
        projection_years=years,
        scenarios=demo.scenarios.model_copy(update={"count": scenarios, "years": years}),
        plans={workload.plan: plan},
        segments={},
    )


async def _measure(
    scheduler: Scheduler | None, threads: int | None, report: Path | None, **options: Any
) -> dict[str, Any]:
    """Value a block, and return its figures. Each phase's seconds are summed over all threads."""
    peaks: Counter[str] = Counter()
    async with (
        connect(scheduler, threads) as client,
        background(_watch_memory(client, peaks)),
        contextlib.AsyncExitStack() as stack,
    ):
        seconds = stack.enter_context(_summing_timings())
        stream = await get_task_stream(client).__aenter__()  # After a failure, its exit would hide the cause.
        if report:
            stack.enter_context(client.as_current())
            await stack.enter_async_context(performance_report(str(report)))
        started, cpu = time.perf_counter(), time.process_time()
        run = await value_async(scheduler=client, **options)
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu
        await stream.__aexit__(None, None, None)
    execution = run.manifest.execution
    ours = (task for task in stream.data if "seriatim-" in str(task["key"]))
    tasks = [(x["start"], x["stop"]) for task in ours for x in task["startstops"] if x["action"] == "compute"]
    return {
        "policies": run.manifest.policies,
        "scenarios": run.manifest.scenarios,
        "years": max(segment.years for segment in run.manifest.segments.values()),
        "threads": execution["max_concurrency"],
        "chunks": run.chunks["total"],
        "chunk_rows": execution["chunk_rows"],
        "cells": run.manifest.cells,
        "seconds": wall,
        "cells_per_second": run.manifest.cells / wall,
        "task_seconds": sum(stop - start for start, stop in tasks),
        "serial_seconds": max(wall - covered_seconds(tasks), 0),
        "client_cpu_seconds": cpu,
        "client_peak_bytes": peaks["client"],
        "worker_peak_bytes": peaks["worker"] if scheduler else peaks["client"],
        **{f"{phase}_seconds": sum(seconds[part] for part in parts) for phase, parts in PHASES.items()},
        "digest": run.digest,
    }


def covered_seconds(intervals: Sequence[tuple[float, float]]) -> float:
    """Return the length of time that lies within at least one of these pairs of a start and a stop."""
    covered, reached = 0.0, -math.inf
    for start, stop in sorted(intervals):
        covered += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return covered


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
