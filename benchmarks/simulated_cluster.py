"""A real Dask scheduler and many real workers, on loopback, whose computing alone is simulated.

Each step is first done in earnest on a sample, and timed. A task then ends when it would have, and gives the
client a result of the real size. Checkpoints are empty files, since only workers read them, and so are the
pieces of the shuffle of ids. Data passes between workers at 10 Gbit/s, and their storage has no latency.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import logging
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.config
import distributed
import numpy as np
import psutil

import seriatim
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce import duplicates
from seriatim.inputs.inforce.extract import content_hash
from seriatim.inputs.inforce.tasks import Runner, rows_in
from seriatim.projection.checking import CheckJob
from seriatim.projection.model import Model
from seriatim.projection.passes import ModelTotals, Pass
from seriatim.projection.totals import add_bases_into, from_parquet, labels_of, to_parquet, totals_hash
from seriatim.runs.checkpoints import Adder, Sum
from seriatim.runs.folder import Folder
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.rows import LANES

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
LABELS = {"output_hash": "0" * 64, "sha256": "0" * 64, "platform": "simulated"}
SAMPLE_CELLS = 2e8
BYTES_PER_SECOND = 1.25e9


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return a function's result and the CPU seconds of its second call, when all is compiled and cached."""
    function(*arguments)
    started = time.process_time()
    return function(*arguments), time.process_time() - started


class SimulatedThreadPoolExecutor(concurrent.futures.Executor):
    """A task runs at once, and its result is held back for the time that it has spent.

    A thousand real threads in one process would do nothing but fight for the GIL.
    """

    seconds = 0.0

    @classmethod
    def spend(cls, seconds: float) -> None:
        cls.seconds += seconds

    def submit(self, function, /, *arguments):
        outcome, type(self).seconds = concurrent.futures.Future(), 0.0
        result = function(*arguments)
        asyncio.get_running_loop().call_later(self.seconds, outcome.set_result, result)
        return outcome


class Sampler(Runner):
    """This runner keeps each step's result for the first batch of rows, and its CPU seconds for a row."""

    def __init__(self) -> None:
        self.results, self.row_seconds = {}, {}

    def map(self, name, function, tasks, sources):
        self.results[name], seconds = timed(function, tasks[0][:1])
        self.row_seconds[name] = seconds / rows_in(tasks[0][:1])
        return map(function, tasks)


@dataclass(frozen=True)
class Simulation:
    """The results that stand for all others, and the CPU seconds of each step."""

    results: dict[str, Any]
    row_seconds: dict[str, float]
    cell_seconds: float
    writing_seconds: float  # for each scenario of a checkpoint, as are the next two
    adding_seconds: float
    checkpoint_bytes: float
    speed: float

    @classmethod
    def of(cls, valuation: seriatim.Valuation, scratch: Path, speed: float = 1) -> "Simulation":
        """Time each step on a valuation of one file. `speed` shortens only the time for projecting."""
        block = check_block(valuation, scratch, sampler := Sampler())
        model, batch = Model.of(block.basis, block.rates, block.scenarios), next(iter(block.stats.hashes))
        results, row_seconds, count = sampler.results, sampler.row_seconds, batch[2]
        row_seconds["hash"] = timed(lambda: content_hash(block.extracts[0].read(0, count)))[1] / count
        pieces, seconds = timed(duplicates._split, block.extracts, 32, [batch])
        row_seconds["ids"] = (seconds + timed(duplicates._repeated, pieces)[1]) / count

        width, measures = min(model.scenarios, LANES), model.measures(detail=False)
        row_cells = block.stats.cells_so_far(width)[1][-1] / block.stats.rows
        rows = block.extracts[0].read(0, min(int(SAMPLE_CELLS / row_cells), count))
        on_range = ModelTotals(model, measures).on_range(0, width).model
        tile, projecting = timed(on_range.totals, rows, measures)
        results["totals"] = model.totals(rows[:16].with_columns(policy_count=1e4), measures)
        folder = Folder(scratch)

        def write() -> int:
            folder.write("tile", content := to_parquet(tile, {"output_hash": totals_hash(tile)}))
            return labels_of(content) and len(content)

        def add() -> None:
            labels_of(content := folder.read("tile"))
            add_bases_into(tile, from_parquet(content))

        (size, writing), (_, adding) = timed(write), timed(add)
        by_scenario = writing / width, adding / width, size / width
        return cls(results, row_seconds, projecting / row_cells / len(rows), *by_scenario, speed)

    def stand_ins(self) -> list[tuple[type, str, Callable[..., Any]]]:
        """Return each method that a worker calls for a task, with the function that replaces it."""
        real = CheckJob.result
        return [
            (Pass, "run", lambda job, payload: self._project(job, *payload)),
            (Adder, "run", lambda _, batch: self._add(batch)),
            (CheckJob, "result", functools.wraps(real)(lambda job, task: self._check(job, task, real))),
        ]

    def _project(self, job: Pass, own: Any, function: Any) -> tuple[bytes, bytes, object]:
        chunk, width = own[0], (function or job.function).model.scenarios
        projecting = chunk.cells * self.cell_seconds + chunk.rows * self.row_seconds["hash"]
        SimulatedThreadPoolExecutor.spend((projecting + width * self.writing_seconds) / self.speed)
        return b"", b"", (replace(job.inbox, durable=False).deliver(b""), LABELS)

    def _add(self, batch: Any) -> bytes:
        columns = slice(*batch.chunks[0].scenarios or [None])
        totals = {
            basis: {
                key: ExactSums(sums.coarse[:, columns], sums.fine[:, columns]) for key, sums in each.items()
            }
            for basis, each in self.results["totals"].items()
        }
        width = max(sums.coarse.shape[1] for each in totals.values() for sums in each.values())
        SimulatedThreadPoolExecutor.spend(len(batch.chunks) * width * self.adding_seconds)
        return pickle.dumps(Sum({chunk.index: dict(LABELS) for chunk in batch.chunks}, totals))

    def _check(self, job: CheckJob, task: Any, in_earnest: Callable[..., Any]) -> Any:
        """Every file is a link to the sample's, and every batch stands for the first one."""
        SimulatedThreadPoolExecutor.spend(rows_in(task) * self.row_seconds[job.name])
        if job.name == "hash":
            return in_earnest(job, task)
        if job.name == "ids":
            return [np.zeros(0, np.uint64)] * job.function.args[1]
        sample = self.results[job.name]
        if job.name == "open":
            [extract], [file] = sample.extracts, sample.hashes
            parts = [job.function.__self__.parts[position] for position, _, _ in task]
            extracts = [replace(extract, part=replace(part, columns=extract.part.columns)) for part in parts]
            hashes = [replace(file, location=part.path) for part in parts]
            return replace(sample, extracts=extracts, hashes=hashes)
        stats = type(sample.stats)(job.function.__self__.basis)
        for _ in task:
            stats.merge(sample.stats)
        stats.hashes = dict.fromkeys(task, *sample.stats.hashes.values())
        stride = max(sum(extract.rows for extract in job.function.__self__.extracts) // 20_000 // 32, 1)
        work = np.hstack(sample.stats._work[1:])  # A large in-force's work is kept in longer strides.
        stats._work[1:] = [np.add.reduceat(work, np.arange(0, work.shape[1], stride), axis=1)] * len(task)
        return replace(sample, stats=stats)


@contextlib.contextmanager
def simulated_cluster(
    simulation: Simulation, workers: int, threads: int
) -> Iterator[tuple[str, dict[str, psutil.Process]]]:
    """Yield the address and the processes: the scheduler has its own, and the workers share one."""
    spawning = multiprocessing.get_context("spawn")
    addresses = spawning.Queue()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def start(*arguments: Any) -> psutil.Process:
            process = spawning.Process(target=_serve, args=(scratch, functools.partial(*arguments)))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return psutil.Process(process.pid)

        processes = {"scheduler": start(_schedule, addresses)}
        address = addresses.get(timeout=60)
        processes["workers"] = start(_work, address, workers, threads, simulation)
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=300)
        yield address, processes


def _serve(scratch: str, server: Callable[[], Any]) -> None:
    logging.disable(logging.WARNING)
    dask.config.set({"temporary-directory": scratch, "distributed.worker.profile.enabled": False})
    asyncio.run(server())


async def _schedule(addresses: Any) -> None:
    async with distributed.Scheduler(port=0, **LOOPBACK) as scheduler:
        addresses.put(scheduler.address)
        await scheduler.finished()


async def _work(address: str, workers: int, threads: int, simulation: Simulation) -> None:
    for stand_in in simulation.stand_ins():
        setattr(*stand_in)
    # So many workers in one process would spend it on watching themselves.
    dask.config.set({f"distributed.admin.{watch}.interval": "10s" for watch in ("tick", "system-monitor")})
    peers, links = {}, collections.defaultdict(asyncio.Lock)

    async def transfer(rpc: object, keys: list, worker: str, who: str) -> dict[str, Any]:
        async with links[worker]:
            held = peers[worker].data
            data = {key: held[key] for key in keys if key in held}
            await asyncio.sleep(
                sum(peers[worker].state.tasks[key].get_nbytes() for key in data) / BYTES_PER_SECOND
            )
        return {"status": "OK", "data": data}

    distributed.worker.get_data_from_worker = transfer
    for _ in range(workers):
        options = {"nthreads": threads, "executor": SimulatedThreadPoolExecutor(), "memory_limit": 0}
        worker = await distributed.Worker(address, **options, **LOOPBACK)
        peers[worker.address] = worker
    await worker.finished()
