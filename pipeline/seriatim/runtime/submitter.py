"""Seeing each of a job's tasks through, from its submission to the fetching of its result.

A task that misses its deadline, or meets a transient failure, is submitted again, away from the workers that
have failed it. No deadline passes while a worker is compiling, because nobody can say how long that takes on
a busy machine.
"""

import asyncio
import contextlib
import functools
import pickle
import uuid
import warnings
import weakref
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from logging import WARNING
from typing import Any, Generic, Self, TypeVar, cast

from dask.base import get_annotations
from dask.delayed import Delayed, delayed
from distributed import Future, KilledWorker

from seriatim.errors import InputError, RunError
from seriatim.events import log_event
from seriatim.runtime import cluster, concurrency, dask_internals
from seriatim.runtime.cluster import Leases, Watch
from seriatim.runtime.concurrency import TRIES, awake_sleep, to_daemon_thread
from seriatim.runtime.environment import required_versions
from seriatim.runtime.worker import LOCAL_JOBS, Job, Shared, Stopwatch, TransientError

Item = TypeVar("Item")
_Wait = asyncio.Future[Any]

OVERDUE_MULTIPLE = 20
"""A task may take this many times as long as expected, beyond the patience."""
_GATHERING_SHARE = 0.02  # While tasks queue, the next ones wait this share of a task's time for company.
_BYTES_PER_SECOND = 10_000_000  # deadlines allow for a network this slow


@dataclass(frozen=True)
class Completed(Generic[Item]):
    """A task's result, with the worker, tries and time that it took."""

    item: Item
    result: Any
    worker: str
    tries: int
    seconds: dict[str, float]
    """The last try spent these in the worker's own phases, in `waiting` and in `transfer`."""


@dataclass
class _Task(Generic[Item]):
    number: int
    item: Item
    name: Callable[[], str]  # it is worked out only for a message
    tries: int = 0
    failed_on: set[str] = field(default_factory=set)
    pending: dict[_Wait, Future[Any]] = field(default_factory=dict)
    """These tries have not ended. Each is keyed by a wait for it, and an overdue one may yet finish."""
    finished: Future[Any] | None = None
    shared: Future[Any] | None = None
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch("waiting"))


class Submitter(Generic[Item]):
    """The state that one job's tasks share on the client. About `running` of them can run at once."""

    def __init__(
        self, watch: Watch, job: Job[Item], leases: Leases, running: int, run_id: str, is_local: bool
    ) -> None:
        self._client, self._patience = watch.client, watch.patience
        self._watch, self._job, self._leases = watch, job, leases
        self._name = f"seriatim-{job.name}-{run_id}"
        self._id, self._is_local = uuid.uuid4().hex[:8], is_local
        # Dask starts tasks in the order of their submission, so only the oldest can be running.
        self._running, self._oldest = running, asyncio.Semaphore(running)
        self._longest_seconds = 0.0
        self._unfit: dict[str, str] = {}  # the reason, by worker
        self._unequipped: set[str] = set()  # These of them lack something that the user asked for.
        self._ready: set[str] = set()
        self._packages: dict[frozenset[str], Future[Any]] = {}  # by the workers that they avoid
        # The cluster keeps a shared part only while some task here refers to it.
        self._shared = weakref.WeakValueDictionary[object, Future[Any]]()
        self._pickling = asyncio.Semaphore(4)
        self._held: set[Future[Any]] = set()
        self._waits: set[_Wait] = set()
        self._unsent: list[Delayed] = []

    @contextlib.asynccontextmanager
    async def opened(self, has_tasks: bool) -> AsyncIterator[Self]:
        """Send the job to the cluster, and withdraw all of its tasks afterwards."""
        try:
            if self._is_local:
                LOCAL_JOBS[self._id] = self._job
            content = await to_daemon_thread(pickle.dumps, self._id if self._is_local else self._job)
            self._content = array("B", content)
            del content
            if has_tasks:
                await self._retry(self._try_sending, _Task[Any](0, None, lambda: "Sending the scenarios"))
            yield self
        finally:
            LOCAL_JOBS.pop(self._id, None)
            for wait in self._waits:
                wait.cancel()
            for future in (*self._held, *self._shared.values()):
                future.release()

    async def compute(self, numbered: tuple[int, Item]) -> _Task[Item]:
        """Return an item's task once a worker holds its result."""
        task = _Task(*numbered, lambda: self._job.describe(numbered[1]))
        await self._retry(self._try_computing, task)
        return task

    async def fetch(self, task: _Task[Item]) -> Completed[Item]:
        """Bring a task's result to the client, computing it again if its worker no longer answers."""
        result, worker, slots, on_worker = await self._retry(self._try_fetching, task)
        for wait, future in task.pending.items():  # the other tries would only take up threads and memory
            wait.cancel()
            self._release(future)
        task.shared = None
        loading = on_worker.pop("loading")
        if worker not in self._ready:
            self._ready.add(worker)
            log_event("worker ready", worker=worker, slots=slots, seconds=loading)
        queueing = on_worker.pop("waiting")
        seconds = task.stopwatch.stop() | on_worker
        seconds["waiting"] = max(seconds["waiting"] - sum(on_worker.values()), queueing)
        self._longest_seconds = max(self._longest_seconds, sum(on_worker.values()))
        return Completed(task.item, result, worker, task.tries, seconds)

    async def _retry(self, attempt: Callable[[_Task[Item]], Awaitable[Any]], task: _Task[Item]) -> Any:
        try:
            async for each in concurrency.retrying(TransientError):
                with each:
                    try:
                        return await attempt(task)
                    except (TransientError, OSError) as error:
                        cluster.require_scheduler(self._client)
                        log_event(
                            f"{task.name()}, try {task.tries} of {TRIES}: {error}", WARNING, tries=task.tries
                        )
                        raise TransientError(error) from None
        except TransientError as error:
            raise RunError(f"{task.name()} failed {TRIES} times; the last time, {error}.") from None

    async def _try_sending(self, task: _Task[Item]) -> None:
        task.tries += 1
        allowed, _ = await self._allowed_workers(task)
        self._track(task, self._send(self._content, allowed))
        seconds = self._patience + len(self._content) / _BYTES_PER_SECOND
        # The margin lets a cluster that has no workers be reported as that.
        self._packages[frozenset()] = await self._first_to_end(task, 1.5 * seconds)

    async def _try_computing(self, task: _Task[Item]) -> None:
        task.tries += 1
        async with self._leases:
            task.stopwatch = Stopwatch("waiting")
            while task.finished is None:
                await self._submit(task)
                future = await self._first_to_end(task, self._deadline(task))
                if future.type is tuple:  # `run_task` returns a failure as a dict
                    task.finished = future
                else:
                    self._handle_failure(task, await self._download(task, future))

    async def _try_fetching(self, task: _Task[Item]) -> tuple[Any, ...]:
        while True:
            if task.finished is None:
                await self._try_computing(task)
            assert task.finished is not None
            future, task.finished = task.finished, None
            task.stopwatch.begin("transfer")
            if isinstance(outcome := await self._download(task, future), tuple):
                return outcome
            self._handle_failure(task, outcome)  # its worker died, and Dask's own second try failed

    async def _submit(self, task: _Task[Item]) -> None:
        def pack() -> tuple[bytes, Shared | None]:
            if isinstance(payload := self._job.payload(task.item), Shared):
                return pickle.dumps(payload.own), payload
            return pickle.dumps(payload), None

        async with self._pickling:
            task.stopwatch.begin("transfer")
            payload, shared = await to_daemon_thread(pack) if self._job.memory.payload else pack()
        task.stopwatch.begin("waiting")
        allowed, silent = await self._allowed_workers(task)
        if silent not in self._packages:  # a silent worker may hold the only copy
            self._packages[silent] = self._send(self._content, allowed)
        if shared:
            task.shared = self._shared.get((shared.key, silent))
            if task.shared is None:
                content = array("B", pickle.dumps(shared.load(), pickle.HIGHEST_PROTOCOL))
                task.shared = self._shared[shared.key, silent] = self._send(content, allowed)
                self._held.remove(task.shared)
        # A key is never used twice, since Dask would hand back the earlier result.
        key = (self._name, task.number, uuid.uuid4().hex[:8])
        arguments = self._packages[silent], required_versions(), payload, task.shared
        call = dask_internals.queued_call(key, _entry_point(), *arguments)
        self._track(
            task, self._compute([call], allowed)[0] if allowed else await self._compute_soon(call, task)
        )

    async def _compute_soon(self, call: Delayed, task: _Task[Item]) -> Future[Any]:
        """Submit a call with the others that are ready, which costs a quarter of submitting each alone."""

        async def compute() -> list[Future[Any]]:
            is_queueing = len(self._held) > 2 * self._running  # No thread is waiting for these, then.
            await asyncio.sleep(is_queueing * _GATHERING_SHARE * self._job.expected_seconds(task.item))
            calls, self._unsent = self._unsent, []
            # Dask orders one submission as it likes, so each has only as many calls as can start together.
            rounds = (calls[first : first + self._running] for first in range(0, len(calls), self._running))
            return [future for each in rounds for future in self._compute(each, None)]

        if not (position := len(self._unsent)):
            self._sending = self._start(compute())
        self._unsent.append(call)
        return cast("Future[Any]", (await asyncio.shield(self._sending))[position])

    def _send(self, content: "array[int]", allowed: list[str] | None) -> Future[Any]:
        """Submit data as a task's result, which Dask copies to workers, and rebuilds after a loss."""
        name = f"seriatim-inputs-{uuid.uuid4().hex[:8]}"
        return self._compute([delayed(content, name=name, traverse=False)], allowed)[0]

    def _compute(self, calls: list[Delayed], allowed: list[str] | None) -> list[Future[Any]]:
        with warnings.catch_warnings():
            # The job is sent only once, and a task carries nothing but its own rows.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = self._client.compute(calls, workers=allowed, optimize_graph=False, fifo_timeout=0)
        self._held.update(futures)
        return list(futures)

    async def _allowed_workers(self, task: _Task[Item]) -> tuple[list[str] | None, frozenset[str]]:
        """Return the workers that may run a task, or None for any; and those that have fallen silent."""
        if task.tries == 1 and not self._unfit and not self._watch.silent(self._watch.workers):
            return None, frozenset()
        workers = await cluster.list_workers(self._client, self._patience)
        fit = {worker.address for worker in workers} - self._unfit.keys()
        if workers and not fit:
            error = InputError if self._unequipped == self._unfit.keys() else RunError
            raise error("\n".join([self._unfit[worker.address] for worker in workers][:3]))
        silent = self._watch.silent(workers)
        allowed = fit - silent - task.failed_on or fit - silent or fit
        is_open = len(allowed) == len(workers) or "workers" in get_annotations()
        return None if is_open else sorted(allowed), silent

    def _deadline(self, task: _Task[Item]) -> float:
        # A product that is far slower than expected shows that by finishing late, and then gets longer.
        expected = OVERDUE_MULTIPLE * self._job.expected_seconds(task.item) * 2 ** (task.tries - 1)
        transfer = self._job.memory.result / _BYTES_PER_SECOND
        return self._patience + max(expected, 3 * self._longest_seconds) + transfer

    def _track(self, task: _Task[Item], future: Future[Any]) -> None:
        task.pending[self._start(future.exception())] = future

    async def _first_to_end(self, task: _Task[Item], seconds: float) -> Future[Any]:
        """Return the first of a task's tries to finish. An overdue one keeps its worker's thread."""

        async def overdue() -> None:
            async with self._oldest:
                await self._watch.sleep_past_compiling(seconds)

        if not (ended := await _race(task.pending, overdue())):
            keys = {future.key for future in task.pending.values()}
            processing = await self._client.processing()
            late = {worker for worker, running in processing.items() if keys.intersection(running)}
            task.failed_on |= late
            raise TransientError(f"{_name_workers(late)} did not finish it in {seconds:.0f} s")
        wait = ended.pop()
        future = task.pending.pop(wait)
        if wait.cancelled() or future.cancelled():
            raise TransientError("Dask cancelled it")
        if isinstance(error := wait.result(), KilledWorker):
            raise RunError(
                f"{task.name()} was running on each of {error.allowed_failures + 1} workers when it died. "
                "If they lack memory, give them more, or give chunks fewer rows."
            )
        if error:
            raise RunError(f"{task.name()} failed: {error!r}")
        return future

    async def _download(self, task: _Task[Item], future: Future[Any]) -> Any:
        # Dask shares one request among the results that are due. So the wait is never cancelled early, and
        # nothing is asked of a silent worker, which would hold up the results of the others.
        silent = self._watch.silent(self._watch.workers)
        if silent and (holders := await self._holders(future)) and holders <= silent:
            raise TransientError(f"{_name_workers(holders)} did not send its result, and is silent")
        wait, seconds = self._start(future.result()), self._deadline(task)
        if not await _race([wait], awake_sleep(seconds)):
            dask_internals.allow_another_fetch(self._client)
            task.failed_on |= (holders := await self._holders(future))
            raise TransientError(f"{_name_workers(holders)} did not send its result in {seconds:.0f} s")
        self._release(future)
        if wait.cancelled() or wait.exception():
            raise TransientError("its result was lost")
        return wait.result()

    async def _holders(self, future: Future[Any]) -> set[str]:
        return set((await self._client.who_has([future])).get(future.key, ()))

    def _handle_failure(self, task: _Task[Item], failure: dict[str, str]) -> None:
        """Raise a worker's failure here. An unfit worker only gets left out, and costs the task no try."""
        kind, worker, message = failure["kind"], failure["worker"], failure["message"]
        # The user's own annotation would send the task to an unfit worker for ever.
        is_stuck = worker in task.failed_on and "workers" in get_annotations()
        task.failed_on.add(worker)
        if kind == "input":
            raise InputError(message)
        if kind == "transient":
            raise TransientError(f"{message}, on worker {worker}")
        if kind == "run" or is_stuck:
            raise RunError(f"{task.name()} failed on worker {worker}: {message}")
        if kind == "unequipped":
            self._unequipped.add(worker)
        if worker not in self._unfit:
            self._unfit[worker] = f"Worker {worker} {message}"
            log_event(f"{self._unfit[worker]} It is left out.", WARNING, worker=worker)

    def _release(self, future: Future[Any]) -> None:
        self._held.discard(future)
        future.release()

    def _start(self, awaitable: Awaitable[Any]) -> _Wait:
        self._waits.add(wait := asyncio.ensure_future(awaitable))
        wait.add_done_callback(self._waits.discard)
        wait.add_done_callback(lambda _: wait.cancelled() or wait.exception())  # or asyncio would log it
        return wait


@functools.cache
def _entry_point() -> Callable[..., Any]:
    """Return the function that Dask calls for each task.

    It is local so that it is pickled by value: the scheduler then needs none of Seriatim's code, and a worker
    that lacks it can say so.
    """

    def run_chunk(*arguments: Any) -> Any:
        try:
            from seriatim.runtime.worker import run_task
        except ImportError as error:
            from distributed import get_worker

            message = f"lacks a package ({error}). Install seriatim there."
            return {"kind": "unfit", "worker": get_worker().address, "message": message}
        return run_task(*arguments)

    return run_chunk


async def _race(waits: Collection[_Wait], deadline: Awaitable[None]) -> set[_Wait]:
    """Return the waits that have ended once any has, or none if the deadline comes first."""
    timer = asyncio.ensure_future(deadline)
    try:
        ended, _ = await asyncio.wait([*waits, timer], return_when=asyncio.FIRST_COMPLETED)
    finally:
        timer.cancel()
    return ended - {timer}


def _name_workers(workers: Collection[str]) -> str:
    return f"worker {' and '.join(sorted(workers))}" if workers else "the cluster"
