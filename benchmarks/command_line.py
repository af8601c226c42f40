"""Whole commands on large and small blocks: wall time, CPU time and peak memory, start-up included.

    python benchmarks/command_line.py [term] [annuity] [growth] [small] [demo]

Kernels are compiled beforehand, as they are after a first run; the demo is timed both ways.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import seriatim
from seriatim.benchmark.workloads import WORKLOADS, valuation_of


def command(title: str, *arguments: object, **environment: str) -> None:
    """Measured by a small parent of its own, since a child's peak memory starts at its parent's."""
    parent = (
        "import resource, subprocess, sys, time\n"
        "started = time.perf_counter()\n"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)"
    )
    line = [sys.executable, "-c", parent, sys.executable, "-m", "seriatim", *map(str, arguments)]
    wall, cpu, peak = map(float, subprocess.check_output(line, env=os.environ | environment).split())
    if title:
        print(f"{title:66}{wall:8.1f}{cpu:8.1f}{peak / 1e6:9,.0f}", flush=True)


def valuation_file(workload: str, rows: int, folder: Path) -> Path:
    """A workload of `seriatim bench`, with 1,000 generated scenarios, as files."""
    standard, folder = WORKLOADS[workload], Path(tempfile.mkdtemp(dir=folder))
    valuation = valuation_of(standard, rows, 1000, standard.years, folder / "inforce")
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
    for size, title in [(10, ""), (rows, f"value: {rows:,} {workload} x 1,000 x {years} years {threads}")]:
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
    for threads in (2, 1):
        value("annuity", 100_000, folder, "--workers", threads)


def small(folder: Path) -> None:
    for workload in ("term", "annuity"):
        value(workload, 1000, folder)
        file = valuation_file(workload, 1000, folder)
        for _ in range(3):
            wall, cpu = time.perf_counter(), time.process_time()
            seriatim.value(file, progress=False)
        title = "  the same, repeated in one process"
        print(f"{title:66}{time.perf_counter() - wall:8.2f}{time.process_time() - cpu:8.2f}", flush=True)


def demo(folder: Path) -> None:
    for title, out in [("demo, with nothing compiled", "first"), ("demo", "second")]:
        command(title, "demo", "--out", folder / out, SERIATIM_CACHE_DIR=str(folder / "cache"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (term, annuity, growth, small, demo)}
    print(f"{'':66}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
