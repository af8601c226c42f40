"""Running one job's tasks on a cluster, each until it succeeds or cannot.

Tasks are placed here rather than by the scheduler, so that each worker is vetted before it is used, gets
the job's data once, and is given no more tasks than fit in its memory.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from distributed import Client

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.events import log
from seriatim.execution.coordinator import TRIES, abandonable, map_in_order, retrying, together
from seriatim.execution.member import TASK_PREFIX, Member
from seriatim.execution.roll import Roll
from seriatim.execution.task import Job, Stopwatch, TransientError
from seriatim.execution.throttle import Throttle
from seriatim.execution.workers import Demand, Worker, require_scheduler
from seriatim.io import storage

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_IN_FLIGHT = 4096
OVERDUE_MULTIPLE = 20


@dataclass(frozen=True)
class _Task(Generic[Result]):
    name: str
    expected_seconds: float
    pack: Callable[[], bytes]
    receive: Callable[[bytes], Awaitable[Result]]


@dataclass(frozen=True)
class Done(Generic[Result]):
    result: Result
    worker: str
    tries: int
    seconds: dict[str, float]
    """The last try, by phase: the worker's own, and `waiting`, `transfer` and `writing`."""


class Crew:
    def __init__(
        self,
        client: Client,
        job: Job,
        slots_of: Callable[[Worker], int],
        *,
        patience: float,
        transfers: int = 4,
        max_concurrency: int | None = None,
        semaphore: str | None = None,
    ) -> None:
        """`transfers` bounds the tasks, and the results, that are in the client's memory at once."""
        self._client, self._patience, self._limit = client, patience, max_concurrency or MOST_IN_FLIGHT
        self._stack = contextlib.AsyncExitStack()
        self._throttle = Throttle(client, self._stack, max_concurrency, semaphore)
        self._roll = Roll(client, job, slots_of, patience, self._throttle.allow)
        self._packing, self._fetching = asyncio.Semaphore(transfers), asyncio.Semaphore(transfers)
        self._turns = asyncio.Semaphore(self._limit)  # so that only a shared cap is waited for by polling
        self._unfinished = self._placed = 0
        self._stirred = asyncio.Event()
        """By the first task, or by the end of a job that has none."""

    async def map(
        self,
        work: Callable[[Item], Awaitable[Result]],
        items: Sequence[Item],
        deliver: Callable[[Result], Awaitable[None]],
    ) -> None:
        """`map_in_order`, with the cluster watched meanwhile. `work` calls `run`."""
        finished, demand = asyncio.Event(), Demand(self._client, TASK_PREFIX)

        async def work_through() -> None:
            await map_in_order(work, items, deliver, lanes=max(1, min(len(items), MOST_IN_FLIGHT)))
            finished.set()
            self._stirred.set()

        async def watch() -> None:
            await self._stirred.wait()
            while not finished.is_set():
                if self._unfinished:
                    await self._roll.call()
                    demand.set(min(self._unfinished, self._limit) - self._placed)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(finished.wait(), self._roll.seconds_between_calls)

        with self._client.as_current():
            async with self._stack:
                self._stack.callback(self._roll.close)
                self._stack.callback(demand.set, 0)
                await together(work_through(), watch())

    async def run(
        self,
        name: str,
        pack: Callable[[], bytes],
        expected_seconds: float,
        receive: Callable[[bytes], Awaitable[Result]],
    ) -> Done[Result]:
        """Run a task until it succeeds, fails in a way that cannot heal, or has had all its tries."""
        task, tried = _Task(name, expected_seconds, pack, receive), list[Member]()
        self._unfinished += 1
        self._stirred.set()
        try:
            done: Done[Result] = await retrying(TransientError)(self._try, task, tried)
        except TransientError as error:
            problem = f"{name} failed {TRIES} times; the last time, {error}."
            if all(member.gone.done() for member in tried):
                problem += " If workers are dying for lack of memory, give them more, or chunks fewer rows."
            raise RunError(problem) from None
        finally:
            self._unfinished -= 1
        return done

    async def _try(self, task: _Task[Result], tried: list[Member]) -> Done[Result]:
        async with self._turns, self._roll.slot([member.worker.address for member in tried]) as member:
            tried.append(member)
            self._placed += 1
            try:
                stopwatch = Stopwatch("waiting")
                async with self._throttle.lease():
                    result, on_worker = await self._exchange(task, member, stopwatch)
            except (TransientError, OSError) as error:
                require_scheduler(self._client)
                self._roll.trouble = storage.redact(f"{task.name}, try {len(tried)} of {TRIES}: {error}")
                log.warning(self._roll.trouble, worker=member.worker.address, tries=len(tried))
                raise TransientError(storage.redact(error)) from None
            except SeriatimError:
                raise
            except Exception as error:
                require_scheduler(self._client)
                raise RunError(storage.redact(f"{task.name} failed: {error!r}")) from error
            finally:
                self._placed -= 1
        seconds = stopwatch.stop() | on_worker
        seconds["waiting"] = max(seconds["waiting"] - sum(on_worker.values()), 0)
        self._roll.longest_seconds = max(self._roll.longest_seconds, sum(on_worker.values()))
        return Done(result, member.worker.address, len(tried), seconds)

    async def _exchange(
        self, task: _Task[Result], member: Member, stopwatch: Stopwatch
    ) -> tuple[Result, dict[str, float]]:
        async with self._packing:
            stopwatch.begin("transfer")
            packed = await abandonable(task.pack)
        stopwatch.begin("waiting")
        # A product that is far slower than expected teaches us so, and is not taken for hung again.
        allowed = max(OVERDUE_MULTIPLE * task.expected_seconds, 3 * self._roll.longest_seconds)
        future = await member.finish(packed, self._patience + allowed)
        del packed
        with contextlib.ExitStack() as stack:
            stack.callback(future.release)
            async with self._fetching:
                stopwatch.begin("transfer")
                outcome, on_worker = await member.unless_gone(future.result())
                if isinstance(outcome, TransientError):
                    raise TransientError(f"{outcome}, on {member}")
                if isinstance(outcome, InputError):
                    raise outcome
                if isinstance(outcome, Exception):
                    raise RunError(f"{task.name} failed on {member}: {outcome}")
                stopwatch.begin("writing")
                result = await task.receive(outcome)
        stopwatch.begin("waiting")
        return result, on_worker
