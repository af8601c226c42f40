"""Run the check of a large in-force on the cluster's workers, through the command's executor.

A worker declines a task if it cannot show that it reads the client's own files, or if the task raises an
InputError. The client then runs that task itself, so the outcome never depends on where a task ran.
"""

import asyncio
import contextlib
import pickle
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from logging import WARNING
from typing import Any, TypeVar

from seriatim.errors import InputError, RunError
from seriatim.events import log_event
from seriatim.inputs.inforce.duplicates import hash_signature
from seriatim.inputs.inforce.tasks import Runner, Source, Task, rows_in, stamp, stamps
from seriatim.io import storage
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import required_versions
from seriatim.runtime.executor import Executor
from seriatim.runtime.shuffle import shuffle
from seriatim.runtime.worker import MemoryUse

Result = TypeVar("Result")

MOST_ROWS_ON_CLIENT = 1_000_000
"""The client checks this many rows in about the time that it would take to hand them out."""
SECONDS_PER_ROW, SECONDS_PER_FILE = 1e-6, 0.02
_DECLINED = (
    "The client is checking rows itself, as a worker could not read {name} or may see another copy of it."
)


@dataclass(frozen=True)
class CheckJob:
    """A job whose tasks each apply one step of the check to some batches of rows."""

    name: str
    function: Callable[[Task], Any]
    names: Sequence[str]
    stamps: Sequence[tuple[str, str]]
    """Each file's location, and its stamp on the client. Workers in the client's process need none."""
    signature: object
    memory = MemoryUse(job=0, task=100_000_000, payload=0, result=1_000_000)

    def describe(self, task: Task) -> str:
        position, offset, _ = task[0]
        rows = f"{rows_in(task):,} policies from number {offset + 1:,} of {self.names[position]}"
        return storage.redact(f"The check of {rows}")

    def expected_seconds(self, task: Task) -> float:
        return SECONDS_PER_ROW * rows_in(task) + SECONDS_PER_FILE * len(task)

    def payload(self, task: Task) -> Task:
        return task

    def preflight(self) -> None:
        return None

    def run(self, task: Task) -> bytes:
        return pickle.dumps(self.result(task))

    def result(self, task: Task) -> Any:
        """On a worker, return the function's result, or None to decline the task."""
        files = {self.stamps[position] for position, _, _ in task} if self.stamps else ()
        with contextlib.suppress(InputError):
            if all(stamp(file) == seen for file, seen in files):
                return _if_alike(self.signature, self.function, task)
        return None


class ClusterRunner(Runner):
    """The check calls this runner from its own thread, and the executor works on the event loop meanwhile."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._loop = executor, asyncio.get_running_loop()
        self._stamps: dict[str, str] = {}
        self._proven: set[str] = set()  # These workers have completed a task, so a shuffle prefers them.
        self._running: set[asyncio.Task[Any]] = set()
        self._is_closed = self._has_warned = False

    def is_remote(self, sources: Sequence[Source]) -> bool:
        return not self._executor.is_local and _is_large(sources) and all(s.shared_location for s in sources)

    def map(
        self, name: str, function: Callable[[Task], Result], tasks: Sequence[Task], sources: Sequence[Source]
    ) -> Iterator[Result]:
        in_threads = self._executor.is_local and _is_large(sources) and len(tasks) > 1
        if not (tasks and (in_threads or self.is_remote(sources))):
            yield from map(function, tasks)
            return
        results: asyncio.Queue[Any] = asyncio.Queue(1)
        producing = self._start(self._produce(self._job(name, function, sources), tasks, results))
        try:
            for task in tasks:
                if isinstance(outcome := self._start(results.get()).result(), Exception):
                    raise outcome
                if (result := pickle.loads(outcome.result)) is None:
                    result = function(task)
                    self._warn(_DECLINED.format(name=sources[task[0][0]].name))
                else:
                    self._proven.add(outcome.worker)
                yield result
            producing.result()
        finally:
            if not self._is_closed:
                producing.cancel()

    def shuffle(
        self,
        split: Callable[[Task], Sequence[Any]],
        combine: Callable[[Sequence[Any]], Result],
        tasks: Sequence[Task],
        sources: Sequence[Source],
    ) -> Callable[[], list[Result] | None]:
        job, executor = self._job("ids", split, sources), self._executor
        combining = partial(_if_alike, job.signature, combine)

        async def run() -> list[Result] | None:
            workers = set(self._proven)
            seconds = executor.patience + sum(map(job.expected_seconds, tasks)) / len(workers)
            client, name = await executor.client(), f"seriatim-{job.name}-{executor.run_id}"
            return await shuffle(client, name, job.result, combining, tasks, workers, seconds)

        # With too few proven workers for a task each, it waits for the next step to prove more.
        begun = self._start(run()) if len(self._proven) >= len(tasks) else None

        def results() -> list[Result] | None:
            if not self._proven:
                return None
            if (found := (begun or self._start(run())).result()) is None:
                self._warn("The workers could not compare the ids, so the client is comparing them itself.")
            return found

        return results

    async def close(self) -> None:
        """Withdraw any tasks from the cluster. A thread that is waiting for them gets an error."""
        self._is_closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _job(self, name: str, function: Callable[[Task], Any], sources: Sequence[Source]) -> CheckJob:
        files = [] if self._executor.is_local else [str(source.shared_location) for source in sources]
        self._stamps |= stamps([file for file in files if file not in self._stamps])
        seen = [(file, self._stamps[file]) for file in files]
        return CheckJob(name, function, [source.name for source in sources], seen, _signature())

    async def _produce(self, job: CheckJob, tasks: Sequence[Task], results: asyncio.Queue[Any]) -> None:
        try:
            async with self._executor.map(job, tasks) as completed:
                async for each in completed:
                    await results.put(each)
        except Exception as error:
            await results.put(error)

    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine on the event loop, where `close` can cancel it."""

        async def tracked() -> Result:
            if self._is_closed or (task := asyncio.current_task()) is None:
                work.close()
                raise RunError("The check was interrupted.")
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            return await work

        return asyncio.run_coroutine_threadsafe(tracked(), self._loop)

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log_event(storage.redact(message), WARNING)


async def with_runner(executor: Executor, function: Callable[[Runner], Result]) -> Result:
    """Call a function in a thread, with a runner that connects to the cluster only for a large in-force."""
    runner = ClusterRunner(executor)
    try:
        return await to_daemon_thread(function, runner)
    finally:
        await runner.close()


def _signature() -> object:
    """Return what processes must share, if they are to send the same id to the same partition."""
    return hash_signature(), required_versions()


def _if_alike(signature: object, function: Callable[[Any], Any], argument: object) -> Any:
    return function(argument) if _signature() == signature else None


def _is_large(sources: Sequence[Source]) -> bool:
    return sum(source.rows for source in sources) > MOST_ROWS_ON_CLIENT
