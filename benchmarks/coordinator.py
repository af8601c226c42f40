"""The coordinator's ceiling in chunks a second, and from it the size of cluster that it can keep busy.

    python benchmarks/coordinator.py [--workers 64] [--threads 16] [--policies 300000000]

Each run is a whole `seriatim.value`, with real checkpoints in a run folder, on a simulated cluster. The last
sleeps through the chunks that `--policies` annuities get by default; it writes about 12 GB, and 0 skips it.
"""

import argparse
import bisect
import logging
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

import seriatim
from seriatim.benchmark import WORKLOADS, valuation_of
from seriatim.projection.chunks import CELLS_PER_ROW, MOST_ROWS, SECONDS_PER_CELL, chunk_count
from seriatim.runtime.executor import MOST_IN_FLIGHT
from simulated_cluster import Cluster, alike, simulated_cluster

SCENARIOS, YEARS = 1000, 10
CELLS_A_POLICY = SCENARIOS * (12 * YEARS + 1)
EFFICIENT = 0.9
BLOCKS = (1_000_000, 10_000_000, 100_000_000, 300_000_000, 1_000_000_000)


class Readings(logging.Handler):
    """The clock, and each process's CPU time, at the latest of each kind of event."""

    def __init__(self, processes: dict[str, psutil.Process]) -> None:
        super().__init__()
        self._processes, self._at, self.latest = processes, {}, {}
        logger = logging.getLogger("seriatim")
        logger.handlers = [self]
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            raise RuntimeError(f"The figures would be spoilt: {record.msg}")
        if record.msg != "chunk computed":
            cpu = {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}
            self._at[record.msg], self.latest[record.msg] = {"wall": time.perf_counter(), **cpu}, record

    def until(self, event: str, among: int = 1) -> dict[str, float]:
        """Seconds since the run was planned, for each `among` workers or chunks."""
        return {name: (now - self._at["run planned"][name]) / among for name, now in self._at[event].items()}


@dataclass(frozen=True)
class Model:
    """A block of annuities on a cluster. Costs are in seconds."""

    chunk: float
    """The coordinator's, for each chunk."""
    check: float
    """For each policy."""
    cell: float
    totals_bytes: int

    def work(self, policies: int) -> float:
        return policies * CELLS_A_POLICY * self.cell

    def chunks(self, policies: int, cores: int) -> int:
        guess = policies * (CELLS_A_POLICY + CELLS_PER_ROW) * SECONDS_PER_CELL
        chunks = chunk_count(guess, self.totals_bytes, cores, math.inf)
        return chunks * math.ceil(policies / chunks / MOST_ROWS)

    def efficiency(self, policies: int, cores: int, with_check: bool = False) -> float:
        work, chunks = self.work(policies), self.chunks(policies, cores)
        # Results are taken in turn, so that threads end one after another even if the client keeps up.
        keeping_up = (
            math.ceil(chunks / cores) * (work / chunks + self.chunk) + min(chunks, cores) * self.chunk
        )
        projecting = max(keeping_up, work / chunks + chunks * self.chunk)
        return work / cores / (projecting + with_check * policies * self.check)

    def most_cores(self, policies: int, with_check: bool) -> int:
        sizes = range(1, MOST_IN_FLIGHT + 1)
        return next((n - 1 for n in sizes if self.efficiency(policies, n, with_check) < EFFICIENT), sizes[-1])


def simulate(cluster: Cluster, chunks: int, seconds: float) -> Readings:
    readings, cluster.chunk_seconds.value = Readings(cluster.processes), seconds
    with tempfile.TemporaryDirectory() as folder:
        valuation, out = alike(chunks, SCENARIOS, YEARS, Path(folder, "inforce")), Path(folder, "run")
        # The patience covers the sleep, as a chunk of one row is expected to take no time.
        options = {"chunk_rows": 1, "patience": 60 + seconds, "progress": False}
        seriatim.value(valuation, out, scheduler=cluster.address, **options)
    return readings


def check_seconds(policies: int = 4_000_000) -> float:
    """For each policy: what the client does alone, before any chunk is sent."""
    readings = Readings({})
    with tempfile.TemporaryDirectory() as folder:
        seriatim.value(valuation_of(WORKLOADS["annuity"], policies, 1, 1, Path(folder, "in")), progress=False)
    finished = readings.latest["run finished"]
    return (finished.checking_seconds + finished.planning_seconds) / policies


def cell_seconds() -> float:
    [run] = seriatim.bench("annuity", policies=5000, workers=[1], progress=False).runs.to_dicts()
    return run["kernel_seconds"] / run["cells"]


def measure(cluster: Cluster, workers: int, threads: int) -> dict[str, Model]:
    simulate(cluster, 1, 0)  # the one real projection
    chunks = 2 * workers * threads
    readings = simulate(cluster, chunks, 0)
    a_chunk = readings.until("run finished", chunks)

    print(f"Measured, on {workers} simulated workers of {threads} threads. Wall time, then CPU time:")
    print(f"{'':44}", *(f"{name:>10}" for name in a_chunk))
    print(f"{'ms a chunk that returns at once':44}", *(f"{1e3 * spent:10.1f}" for spent in a_chunk.values()))
    print(
        f"{'chunks a second, observed or allowed by CPU':44}", *(f"{1 / s:10.0f}" for s in a_chunk.values())
    )
    chunk = max(a_chunk["client"], a_chunk["scheduler"])
    totals_bytes = readings.latest["run planned"].checkpoint_bytes
    model = Model(chunk, check_seconds(), cell_seconds(), totals_bytes)
    print(f"A cell takes {1e9 * model.cell:.1f} ns, and checking a policy {1e9 * model.check:.0f} ns.")
    return {
        "with a core each for the client and the scheduler": model,
        "at the rate observed here": replace(model, chunk=a_chunk["wall"]),
    }


def project(premise: str, model: Model) -> None:
    print(f"\nProjected, {premise}: the most cores that are {EFFICIENT:.0%} efficient.")
    print(f"{'annuities':>14}{'CPU hours':>11}{'projecting':>12}{'chunk s':>9}{'with the check':>16}")
    for policies in BLOCKS:
        work, cores = model.work(policies), model.most_cores(policies, with_check=False)
        print(
            f"{policies:14,}{work / 3600:11.1f}{cores:12,}{work / model.chunks(policies, cores):9.1f}"
            f"{model.most_cores(policies, with_check=True):16,}"
        )
    policies = bisect.bisect(range(10**10), EFFICIENT, 1, key=lambda n: model.efficiency(n, 1000))
    hours = model.work(policies) / 3600
    print(f"1,000 cores need {policies / 1e6:.0f} million annuities, which are {hours:.0f} CPU hours.")


def observe(cluster: Cluster, models: dict[str, Model], policies: int, cores: int) -> None:
    model = next(iter(models.values()))
    work, chunks = model.work(policies), model.chunks(policies, cores)
    length = work / chunks
    wall = simulate(cluster, chunks, length).until("run finished")["wall"]
    print(f"\nMeasured on {cores:,} threads: {policies:,} annuities, as {chunks:,} sleeps of {length:.1f} s,")
    print(f"took {wall:.1f} s from the plan to the written run: {work / cores / wall:.1%} efficient.")
    for premise, model in models.items():
        print(f"Projected, {premise}: {model.efficiency(policies, cores):.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--policies", type=int, default=300_000_000)
    given = parser.parse_args()
    with simulated_cluster(given.workers, given.threads) as cluster:
        models = measure(cluster, given.workers, given.threads)
        for premise, model in models.items():
            project(premise, model)
        if given.policies:
            observe(cluster, models, given.policies, given.workers * given.threads)
