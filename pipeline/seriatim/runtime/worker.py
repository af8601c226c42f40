"""What happens on a worker: checking that it is fit, loading the job once, and running one task of it."""

import pickle
import threading
import time
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from distributed import get_worker

from seriatim.errors import InputError, SeriatimError
from seriatim.io import storage
from seriatim.runtime import dask_internals
from seriatim.runtime.cluster import COMPILING_METRIC, Worker
from seriatim.runtime.environment import check_versions

Item = TypeVar("Item", contravariant=True)
Versions = dict[str, str]

MEMORY_SHARE = 0.75
"""The share of a worker's memory limit that a job may use."""
_SHORTEST_COMPILE, _LONGEST_COMPILE = 0.5, 900
"""In fewer seconds, a kernel has only been looked up. After more, the compiler is taken to have hung."""


class TransientError(Exception):
    """Another try, or another worker, may not meet this failure."""


@dataclass(frozen=True)
class MemoryUse:
    """A worker holds `job` bytes however many tasks it runs, and each running task adds `task` bytes."""

    job: int
    task: int
    payload: int
    result: int

    def slots(self, worker: Worker) -> int:
        """Return how many tasks the worker can run at once."""
        return max(min(int(MEMORY_SHARE * worker.memory - self.job) // self.task, worker.threads), 0)


@dataclass(frozen=True)
class Shared:
    """A payload of which a large part is common to some tasks: those that give the same `key`.

    That part is loaded and sent to the cluster once, and reaches only the workers that run such a task.
    `Job.run` receives the pair of `own` and it.
    """

    own: object
    key: Hashable
    load: Callable[[], object]


class Job(Protocol[Item]):
    """A job holds what a set of tasks share. It is sent to each worker once."""

    @property
    def name(self) -> str:
        """This word names its tasks on Dask's dashboard."""

    @property
    def memory(self) -> MemoryUse: ...

    def describe(self, item: Item) -> str:
        """Return what messages call an item's task."""

    def expected_seconds(self, item: Item) -> float:
        """Return roughly how long an item's task takes."""

    def payload(self, item: Item) -> object:
        """On the client, return what `run` needs for one item."""

    def preflight(self) -> str | None:
        """On a worker, return why it cannot do this job, if it cannot.

        It raises the reason as an InputError instead, if the user asked for something that the worker lacks.
        """

    def run(self, payload: Any) -> object:
        """On a worker, return one item's result, made of built-in types."""


class Stopwatch:
    """A stopwatch counts seconds by phase. Each phase lasts until the next begins, so none is lost."""

    def __init__(self, first: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since = first, time.monotonic()

    def begin(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def is_compiling(self) -> bool:
        seconds = time.monotonic() - self._since
        return self._phase == "compile" and _SHORTEST_COMPILE < seconds < _LONGEST_COMPILE

    def stop(self) -> dict[str, float]:
        self.begin(self._phase)
        return dict(self.seconds)


LOCAL_JOBS: dict[str, Job[Any]] = {}
"""These jobs have their cluster in this very process. Their packages hold only their keys."""


class _UnfitError(Exception):
    """This worker can never do the job. The arguments are the kind of failure, and the reason."""


class _Package:
    """A package is one worker's copy of a job. The first task checks the worker and unpacks it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job: Job[Any] | None = None
        self._problem: str | None = None
        self._kind = "unfit"

    def open(self, content: "array[int]", versions: Versions) -> Job[Any]:
        with self._lock:
            if self._job is None and self._problem is None:
                dask_internals.guard_profiler()
                dask_internals.add_metric(COMPILING_METRIC, _is_compiling)
                try:
                    self._problem = check_versions(versions) or self._unpack(content)
                except InputError as error:
                    self._kind, self._problem = "unequipped", str(error)
        if self._problem or self._job is None:
            raise _UnfitError(self._kind, self._problem)
        return self._job

    def _unpack(self, content: "array[int]") -> str | None:
        try:
            job = pickle.loads(content)
        except ImportError as error:
            return f"lacks a package ({error}). Install seriatim there."
        job = LOCAL_JOBS[job] if isinstance(job, str) else job
        self.slots = job.memory.slots(Worker(*dask_internals.this_worker()))
        # Dask gives every thread a task, but the worker's memory may hold fewer.
        self.gate = threading.Semaphore(self.slots)
        problem = job.preflight() if self.slots else "has too little memory for one chunk."
        self._job = job
        return problem


_packages: dict[int, _Package] = {}
_stopwatches: dict[int, Stopwatch] = {}
"""Each running task has one, under the id of its thread."""


def run_task(
    content: "array[int]", versions: Versions, payload: bytes, shared: "array[int] | None"
) -> tuple[Any, ...] | dict[str, str]:
    """Run one task, and return its result with its timings, or else a dict that describes its failure.

    A failure is returned and not raised, because Dask would log it with the policies that the task holds.
    """
    stopwatch = _stopwatches[threading.get_ident()] = Stopwatch("loading")
    address = get_worker().address
    if (package := _packages.setdefault(id(content), new := _Package())) is new:
        weakref.finalize(content, _packages.pop, id(content))  # it lasts as long as Dask keeps the content
    try:
        job = package.open(content, versions)
        stopwatch.begin("waiting")
        with package.gate:
            stop_if_cancelled()
            stopwatch.begin("read")
            own = pickle.loads(payload)
            result = job.run((own, pickle.loads(shared)) if shared else own)
            return result, address, package.slots, stopwatch.stop()
    except _UnfitError as error:
        kind, message = error.args
    except (TransientError, OSError) as error:
        kind, message = "transient", str(error)
    except SeriatimError as error:
        kind, message = "input" if isinstance(error, InputError) else "run", str(error)
    except BaseException as error:  # a panic in Polars is not an Exception
        kind, message = "run", repr(error)
    finally:
        del _stopwatches[threading.get_ident()]
    return {"kind": kind, "worker": address, "message": storage.redact(message)}


def begin_phase(name: str) -> None:
    """Count the running task's time under this name from now on."""
    if stopwatch := _stopwatches.get(threading.get_ident()):
        stopwatch.begin(name)


def stop_if_cancelled() -> None:
    """End the running task if it is no longer wanted. Dask cannot interrupt one, so a long one calls this."""
    if threading.get_ident() in _stopwatches and dask_internals.is_task_cancelled():
        raise TransientError("the task was cancelled")


def _is_compiling() -> bool:
    return any(stopwatch.is_compiling() for stopwatch in list(_stopwatches.values()))
