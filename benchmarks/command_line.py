"""Whole commands on large and small blocks: wall time, CPU time and peak memory, start-up included.

    python benchmarks/command_line.py [term] [annuity] [growth] [workers] [small] [demo] [files] [memory]
                                      [repeats] [client]

Kernels are compiled beforehand, as they are after a first run; the demo is timed both ways.
"""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import psutil
from distributed import Client

import seriatim
from seriatim.benchmark import WORKLOADS, valuation_of


def command(title: str, *arguments: object, **environment: str) -> None:
    """Time a command from a small parent of its own, since a child's peak memory starts at its parent's."""
    parent = (
        "import resource, subprocess, sys, time\n"
        "started = time.perf_counter()\n"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)"
    )
    line = [sys.executable, "-c", parent, sys.executable, "-m", "seriatim", *map(str, arguments)]
    done = subprocess.run(line, env=os.environ | environment, check=True, capture_output=True, text=True)
    wall, cpu, peak = map(float, done.stdout.split())
    if title:
        print(f"{title:66}{wall:8.1f}{cpu:8.1f}{peak / 1e6:9,.0f}", flush=True)
    if title and "json" in arguments:
        kernel = sum(json.loads(event).get("kernel_seconds", 0) for event in done.stderr.splitlines())
        print(f"  everything but the kernel is {1 - kernel / cpu:.1%} of the CPU time", flush=True)


def valuation_file(workload: str, rows: int, folder: Path, scenarios: int = 1000, years: int = 0) -> Path:
    """Write a workload of `seriatim bench` as files, and return the valuation file."""
    standard, folder = WORKLOADS[workload], Path(tempfile.mkdtemp(dir=folder))
    valuation = valuation_of(standard, rows, scenarios, years or standard.years, folder / "inforce")
    settings = {
        "inforce": "inforce",
        "projection_years": valuation.projection_years,
        "scenarios": valuation.scenarios.describe(),
        "mortality_tables": valuation.mortality_tables,
        "plans": valuation.plans,
    }
    lines = [
        f"valuation_date = {valuation.valuation_date}",
        *(f"{k} = {_toml(v)}" for k, v in settings.items()),
    ]
    (folder / "valuation.toml").write_text("\n".join(lines))
    return folder / "valuation.toml"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


def value(workload: str, rows: int, folder: Path, *options: object) -> None:
    years, threads = WORKLOADS[workload].years, " ".join(map(str, options))
    for size, title in [
        (min(rows, WORKLOADS[workload].rows // 10), ""),
        (rows, f"value: {rows:,} {workload} x 1,000 x {years} years {threads}"),
    ]:
        file = valuation_file(workload, size, folder)
        command(title, "value", file, "--out", file.parent / "run", *options)


def term(folder: Path) -> None:
    value("term", 1_000_000, folder)


def annuity(folder: Path) -> None:
    value("annuity", 1_000_000, folder)


def growth(folder: Path) -> None:
    for rows in (1_000_000, 10_000_000):
        command(f"check: {rows:,} term", "check", valuation_file("term", rows, folder))
    value("term", 10_000_000, folder)


def workers(folder: Path) -> None:
    value("annuity", 150_000, folder, "--workers", 2)
    # Beside an idle core, the kernel's seconds are its CPU time.
    value("annuity", 150_000, folder, "--workers", 1, "--log", "json")


def small(folder: Path) -> None:
    for workload in ("term", "annuity"):
        value(workload, 1000, folder)
        file = valuation_file(workload, 1000, folder)
        times = []
        for _ in range(9):
            wall, cpu = time.perf_counter(), time.process_time()
            seriatim.value(file, progress=False)
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"{'  the same, repeated in one process: the median of 9':66}{wall:8.2f}{cpu:8.2f}", flush=True)


def demo(folder: Path) -> None:
    for title, out in [("demo, with nothing compiled", "first"), ("demo", "second")]:
        command(title, "demo", "--out", folder / out, SERIATIM_CACHE_DIR=str(folder / "cache"))


def files(folder: Path) -> None:
    for rows, kind in [(1_000_000, "csv"), (100_000, "xlsx")]:
        file = valuation_file("term", rows, folder)
        policies, inforce = pl.read_parquet(file.parent / "inforce"), file.parent / f"inforce.{kind}"
        policies.write_csv(inforce) if kind == "csv" else policies.write_excel(inforce)
        file.write_text(file.read_text().replace('= "inforce"', f'= "{inforce.name}"'))
        command(f"check: {rows:,} term, as {kind}", "check", file)
    curve = seriatim.write_demo(folder / "demo", scale=0).with_name("curve.csv")
    options = "--count", 10_000, "--years", 30, "--seed", 1, "--out", folder / "scenarios.parquet"
    command("scenarios: 10,000 x 30 years, as Parquet", "scenarios", "--curve", curve, *options)


def memory(folder: Path) -> None:
    for scenarios, options in [(10_000, ()), (1000, ("--detail",))]:
        file = valuation_file("annuity", 200, folder, scenarios, years=100)
        title = f"value: 200 annuity x {scenarios:,} x 100 years {' '.join(options)}"
        command(title, "value", file, "--out", file.parent / "run", *options)
        estimate = seriatim.open_run(file.parent / "run").manifest.execution["worker_bytes"]
        print(f"  the run's own estimate was {estimate / 1e6:,.0f} MB", flush=True)


def repeats(folder: Path) -> None:
    """Value a block ten times in this process, and show the resident memory after each run."""
    file, sizes = valuation_file("term", 1_000_000, folder), []
    for _ in range(10):
        seriatim.value(file, progress=False)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print("MB after each of ten runs of 1,000,000 term in one process:", *map(round, sizes))
    print(f"  the largest is {max(sizes) / sizes[0] - 1:.1%} above the first", flush=True)


def client(folder: Path, rows: int = 4_000_000) -> None:
    """Value term policies in Parquet on two worker processes, and show the client's share of the CPU time."""
    file = valuation_file("term", rows, folder)
    with contextlib.ExitStack() as stack:
        # The scheduler needs a process of its own, or its work would count as the client's.
        start = functools.partial(_start_dask, stack, folder / "scheduler.json")
        processes = [psutil.Process(), start("scheduler", "--port", 0)]
        processes += [start("worker", "--no-nanny", "--nthreads", 1) for _ in range(2)]
        scheduler = stack.enter_context(
            Client(scheduler_file=folder / "scheduler.json", set_as_default=False)
        )
        scheduler.wait_for_workers(2, timeout=120)
        for title in ("first", "second", "third"):
            before = [sum(each.cpu_times()[:2]) for each in processes]
            seriatim.value(file, folder / title, scheduler=scheduler, progress=False)
            spent = [sum(each.cpu_times()[:2]) - then for each, then in zip(processes, before, strict=True)]
            print(
                f"{rows:,} term, {title} run: the client has {spent[0] / sum(spent):.1%} of the CPU time "
                f"({spent[0]:.2f} s; scheduler {spent[1]:.2f} s; workers {sum(spent[2:]):.2f} s)",
                flush=True,
            )


def _start_dask(stack: contextlib.ExitStack, contact: Path, role: str, *options: object) -> psutil.Process:
    private = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    line = [sys.executable, "-m", "dask", role, "--scheduler-file", contact, *private, *options]
    process = stack.enter_context(subprocess.Popen(list(map(str, line)), stderr=subprocess.DEVNULL))
    stack.callback(process.terminate)
    return psutil.Process(process.pid)


if __name__ == "__main__":
    every = term, annuity, growth, workers, small, demo, files, memory, repeats, client
    parts = {part.__name__: part for part in every}
    print(f"{'':66}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
