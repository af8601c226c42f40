"""Running one job's tasks on a cluster whose workers come, go and freeze.

Tasks are placed here rather than by the scheduler, so that each worker is vetted before it is used, gets
the job's data once, and is given no more tasks than fit in its memory.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from distributed import Client

from seriatim.errors import RunError, SeriatimError
from seriatim.events import log
from seriatim.execution.coordinator import TRIES, map_in_order, retrying, together
from seriatim.execution.member import Member, UnfitError
from seriatim.execution.task import Job, TransientError
from seriatim.execution.throttle import Throttle
from seriatim.execution.workers import POLL_SECONDS, Worker, workers_of

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_IN_FLIGHT = 4096
TRANSFERS_AT_ONCE = 4  # bounds what passes through the client's memory
OVERDUE_MULTIPLE = 20


@dataclass(frozen=True)
class Done(Generic[Result]):
    result: Result
    worker: str
    tries: int
    seconds: float


class Crew:
    def __init__(
        self,
        client: Client,
        job: Job,
        slots_of: Callable[[Worker], int],
        *,
        patience: float,
        max_concurrency: int | None = None,
        semaphore: str | None = None,
    ) -> None:
        self._client, self._job, self._slots_of, self._patience = client, job, slots_of, patience
        self._stack = contextlib.AsyncExitStack()
        self._throttle = Throttle(client, self._stack, max_concurrency, semaphore)
        self._members: dict[str, Member] = {}
        self._free_slots: asyncio.Queue[Member] = asyncio.Queue()
        self._briefings: set[asyncio.Task[None]] = set()
        self._sending, self._fetching = (
            asyncio.Semaphore(4 * TRANSFERS_AT_ONCE),
            asyncio.Semaphore(TRANSFERS_AT_ONCE),
        )

    @property
    def concurrency(self) -> int:
        return self._throttle.leases

    async def map(
        self,
        work: Callable[[Item], Awaitable[Result]],
        items: Iterable[Item],
        deliver: Callable[[Result], Awaitable[None]],
    ) -> None:
        """`map_in_order`, with the cluster watched meanwhile. `work` calls `run`."""
        items, finished = list(items), asyncio.Event()

        async def work_through() -> None:
            await map_in_order(work, items, deliver, lanes=max(1, min(len(items), MOST_IN_FLIGHT)))
            finished.set()

        with self._client.as_current():
            async with self._stack:
                try:
                    await together(work_through(), self._watch(finished))
                finally:
                    for briefing in self._briefings:
                        briefing.cancel()

    async def run(
        self,
        name: str,
        task: Callable[[], bytes],
        expected_seconds: float,
        receive: Callable[[bytes], Awaitable[Result]],
    ) -> Done[Result]:
        """Run a task until it succeeds, fails in a way that cannot heal, or has had all its tries."""
        seconds = self._patience + OVERDUE_MULTIPLE * expected_seconds
        try:
            async for attempt in retrying(TransientError):
                with attempt:
                    return await self._try(name, task, seconds, receive, attempt.retry_state.attempt_number)
        except TransientError as error:
            mend = "If workers are dying for lack of memory, give them more, or ask for smaller chunks."
            raise RunError(f"{name} failed {TRIES} times; the last time, {error}. {mend}") from error
        raise AssertionError("tenacity ends with a result or an error")

    async def _try(
        self,
        name: str,
        task: Callable[[], bytes],
        seconds: float,
        receive: Callable[[bytes], Awaitable[Result]],
        tries: int,
    ) -> Done[Result]:
        while (member := await self._free_slots.get()).gone.done():
            pass
        overdue = False
        try:
            async with self._throttle.lease():
                started = time.monotonic()
                try:
                    future = await member.finish(
                        name.partition(" ")[0].lower(), await asyncio.to_thread(task), seconds
                    )
                except TransientError:
                    overdue = not member.gone.done()
                    raise
                with contextlib.ExitStack() as stack:
                    stack.callback(future.release)
                    async with self._fetching:
                        result = await receive(await member.unless_gone(future.result()))
            return Done(result, member.worker.address, tries, time.monotonic() - started)
        except (TransientError, OSError) as error:
            log.warning(f"{name}, try {tries} of {TRIES}: {error}", worker=member.worker.address, tries=tries)
            raise TransientError(str(error)) from error
        except SeriatimError:
            raise
        except Exception as error:
            raise RunError(f"{name} failed on worker {member.worker.address}: {error!r}") from error
        finally:
            if not overdue:
                self._free_slots.put_nowait(member)

    async def _watch(self, finished: asyncio.Event) -> None:
        last_usable = time.monotonic()
        while not finished.is_set():
            self._take_roll(await workers_of(self._client, self._patience))
            for briefing in [briefing for briefing in self._briefings if briefing.done()]:
                self._briefings.remove(briefing)
                briefing.result()
            members = self._members.values()
            if any(member.usable for member in members):
                last_usable = time.monotonic()
            elif members and all(member.unfit for member in members):
                raise RunError("\n".join(str(member.unfit) for member in list(members)[:3]))
            elif time.monotonic() - last_usable > self._patience:
                raise RunError(f"No Dask worker has been able to take work for {self._patience:g} s.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), POLL_SECONDS)

    def _take_roll(self, workers: dict[str, Worker]) -> None:
        for address in self._members.keys() - workers.keys():
            self._members.pop(address).dismiss("left the cluster")
        for address, worker in workers.items():
            member = self._members.get(address)
            is_alive = member is None or worker.last_seen != member.worker.last_seen
            if member is None or (is_alive and member.gone.done()):
                member = self._members[address] = Member(self._client, worker, self._slots_of(worker))
                self._briefings.add(asyncio.create_task(self._admit(member)))
            elif is_alive:
                member.worker, member.heard = worker, time.monotonic()
            elif time.monotonic() - member.heard > self._patience:
                member.dismiss(f"has been silent for {self._patience:g} s")
            for future in [future for future in member.stuck if future.done()]:
                member.stuck.remove(future)
                self._free_slots.put_nowait(member)

    async def _admit(self, member: Member) -> None:
        try:
            if member.slots < 1:
                raise UnfitError(f"Worker {member.worker.address} has too little memory for one chunk.")
            async with self._sending, asyncio.timeout(5 * self._patience):
                await member.unless_gone(member.brief(self._job))
            await self._throttle.allow(sum(other.slots for other in self._members.values() if other.usable))
        except UnfitError as error:
            member.unfit = error
            if any(other.usable for other in self._members.values()):
                log.warning(f"{error} It is left out.", worker=member.worker.address)
        except TimeoutError:
            member.unfit = UnfitError(
                f"Worker {member.worker.address} took no work in {5 * self._patience:g} s."
            )
        except (TransientError, OSError, KeyError):  # Dask says KeyError of a worker that has just left
            member.dismiss("was lost")
        else:
            for _ in range(member.slots):
                self._free_slots.put_nowait(member)
