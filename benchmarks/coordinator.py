"""The efficiency of a whole command on a large cluster, from the real client and scheduler.

    python benchmarks/coordinator.py annuity [--speed 2]
    python benchmarks/coordinator.py withdrawal

The workers are simulated: see simulated_cluster.py. The client is a new process, which is timed from its
start to its end. Efficiency is the time that one thread takes to project, over the threads times that time.
`--speed` divides the time for projecting. The lost time is then set against the work at full length.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import seriatim
from seriatim.benchmark import ROWS_PER_FILE, WORKLOADS, valuation_of
from seriatim.projection.checking import MOST_ROWS_ON_CLIENT
from simulated_cluster import Simulation, simulated_cluster

BLOCKS = {"annuity": (300_000_000, 1000, 10), "withdrawal": (1_000_000, 10_000, 50)}
"""Each block has these policies, scenarios and years."""

CLIENT = """
import json, logging, pathlib, pickle, sys, time
import seriatim

def note(event):
    if event.levelno >= logging.WARNING:
        print("The figures are spoilt:", event.msg, file=sys.stderr)
    if event.msg == "run finished":
        figures.update({key: value for key, value in vars(event).items() if key.endswith("_seconds")})

figures, logger = {}, logging.getLogger("seriatim")
logger.addFilter(note)
logger.setLevel(logging.INFO)
run = seriatim.value(pickle.load(sys.stdin.buffer), sys.argv[1], scheduler=sys.argv[2], progress=False)
status = dict(line.split(":", 1) for line in pathlib.Path("/proc/self/status").read_text().splitlines())
figures |= {"cpu": time.process_time(), "peak": 1024 * int(status["VmHWM"].split()[0])}
print(json.dumps(figures | run.manifest.execution | run.chunks | {"cells": run.manifest.cells}))
"""


def block_of(workload: str, policies: int, scenarios: int, years: int, folder: Path) -> seriatim.Valuation:
    """Write a block. One that the workers would check is many links to a single file."""
    is_linked = policies > MOST_ROWS_ON_CLIENT
    valuation = valuation_of(
        WORKLOADS[workload], ROWS_PER_FILE if is_linked else policies, scenarios, years, folder
    )
    first = min(folder.iterdir())
    for number in range(1, policies // ROWS_PER_FILE if is_linked else 0):
        first.with_name(f"link_{number:06d}.parquet").hardlink_to(first)
    return valuation


def measure(workload: str, policies: int | None, workers: int, threads: int, speed: float) -> None:
    policies, scenarios, years = policies or BLOCKS[workload][0], *BLOCKS[workload][1:]
    with tempfile.TemporaryDirectory() as name:
        valuation = block_of(workload, policies, scenarios, years, inforce := Path(name, "inforce"))
        simulation = Simulation.of(valuation.replace(inforce=min(inforce.iterdir())), Path(name), speed)
        with simulated_cluster(simulation, workers, threads) as (address, processes):
            before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
            command, started = [sys.executable, "-c", CLIENT, Path(name, "run"), address], time.perf_counter()
            done = subprocess.run(command, input=pickle.dumps(valuation), stdout=subprocess.PIPE, check=True)
            wall, run = time.perf_counter() - started, json.loads(done.stdout)
            cpu = {name: sum(process.cpu_times()[:2]) - before[name] for name, process in processes.items()}

    work = run["cells"] * simulation.cell_seconds
    ideal, tiles = work / (workers * threads), run["total"]
    lost = wall - ideal / speed
    phases = {key.removesuffix("_seconds"): value for key, value in run.items() if key.endswith("_seconds")}
    phases["starting and ending the process"] = wall - sum(phases.values())
    checkpoints = tiles * run["chunk_scenarios"] * simulation.checkpoint_bytes
    print(f"{policies:,} policies ({workload}), {scenarios:,} scenarios, {years} years")
    print(f"Workers:     {workers} simulated, of {threads} threads, at {speed:g} times the real speed")
    print(f"Work:        {work / 3600:.1f} CPU hours at {1e9 * simulation.cell_seconds:.1f} ns a cell")
    print(
        f"Chunks:      {tiles:,}, of up to {run['chunk_rows']:,} rows and {run['chunk_scenarios']} scenarios"
    )
    print(f"Wall:        {wall:.1f} s:", ", ".join(f"{name} {spent:.1f}" for name, spent in phases.items()))
    print(
        f"CPU:         client {run['cpu']:.1f} s,",
        ", ".join(f"{name} {spent:.1f} s" for name, spent in cpu.items()),
    )
    print(f"Checkpoints: {checkpoints / 1e9:.1f} GB, at the size of the sample's")
    print(f"Client peak: {run['peak'] / 1e9:.2f} GB")
    print(
        f"Efficiency:  {ideal / (ideal + lost):.1%}, with {lost:.1f} s lost on {ideal:.1f} s of work a thread"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=BLOCKS)
    parser.add_argument("--policies", type=int)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--threads", type=int, default=20)
    parser.add_argument("--speed", type=float, default=1)
    measure(**vars(parser.parse_args()))
