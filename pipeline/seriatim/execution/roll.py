"""The workers that a job can use, as they come, go and freeze."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from distributed import Client

from seriatim.errors import RunError, SeriatimError
from seriatim.events import log
from seriatim.execution.coordinator import awake_timeout
from seriatim.execution.member import Member, UnfitError
from seriatim.execution.task import Job, TransientError
from seriatim.execution.workers import POLL_SECONDS, Worker, require_scheduler, workers_of
from seriatim.io import storage

BRIEFINGS_AT_ONCE = 4  # each is a copy of the job in the scheduler's memory
BRIEFING_PATIENCE = 5
"""A worker has this many times the patience to import our code and receive the job."""
MARKS_A_SECOND = 200  # asking after a worker takes both the client's time and the scheduler's


class Roll:
    def __init__(
        self,
        client: Client,
        job: Job,
        slots_of: Callable[[Worker], int],
        patience: float,
        allow: Callable[[int], Awaitable[None]],
    ) -> None:
        """`allow` is told how many slots there are, before a newcomer's are used."""
        self._client, self._job, self._slots_of = client, job, slots_of
        self._patience, self._allow = patience, allow
        self._members: dict[str, Member] = {}
        self._admissions: set[asyncio.Task[None]] = set()
        self._sending = asyncio.Semaphore(BRIEFINGS_AT_ONCE)
        self._changed = asyncio.Event()
        self._doors = asyncio.Lock(), asyncio.Lock()
        self._unready_seconds = 0.0
        self.trouble = ""
        """The latest thing to go wrong."""
        self.longest_seconds = 0.0
        """Of the tasks that have finished, late ones too."""

    @contextlib.asynccontextmanager
    async def slot(self, tried: Collection[str]) -> AsyncIterator[Member]:
        """On the idlest worker, and not one that has `tried` this task unless they all have."""
        async with self._doors[bool(tried)]:  # so that a retry does not queue behind all the first tries
            while (member := self._idlest(tried)) is None:
                self._changed.clear()
                await self._changed.wait()
        member.busy += 1
        try:
            yield member
        finally:
            member.busy -= 1
            self._changed.set()

    @property
    def seconds_between_calls(self) -> float:
        return max(POLL_SECONDS, min(len(self._members) / MARKS_A_SECOND, self._patience / 10))

    async def call(self) -> None:
        """Admit newcomers, dismiss the silent, and raise once there is no hope of a worker."""
        workers = await workers_of(self._client, self._patience)
        for address in self._members.keys() - workers.keys():
            self._members.pop(address).dismiss("left the cluster")
        for worker in workers.values():
            self._mark(worker)
        for admission in [admission for admission in self._admissions if admission.done()]:
            self._admissions.remove(admission)
            admission.result()
        self._changed.set()
        self._require_hope()

    def close(self) -> None:
        for admission in self._admissions:
            admission.cancel()
        for member in self._members.values():
            member.dismiss("is no longer needed")

    def _idlest(self, tried: Collection[str]) -> Member | None:
        ready = [member for member in self._members.values() if member.ready]
        fresh = [member for member in ready if member.worker.address not in tried]
        idlest = max(fresh or ready, key=lambda member: member.free_slots, default=None)
        return idlest if idlest and idlest.free_slots > 0 else None

    def _mark(self, worker: Worker) -> None:
        member, now = self._members.get(worker.address), time.monotonic()
        has_spoken = member is None or worker.last_seen != member.worker.last_seen
        if member is None or (has_spoken and member.gone.done()):
            member = self._members[worker.address] = Member(self._client, worker, self._slots_of(worker))
            self._admissions.add(asyncio.create_task(self._admit(member)))
        elif has_spoken:
            member.worker, member.silent_seconds = worker, 0.0
        else:  # counted in calls, so that a pause of this process is not taken for the worker's silence
            member.silent_seconds += self.seconds_between_calls
            if member.silent_seconds > self._patience:
                member.dismiss(f"has been silent for {self._patience:g} s")
        for future in [future for future in member.stuck if future.done()]:
            self.longest_seconds = max(self.longest_seconds, now - member.stuck.pop(future))

    def _require_hope(self) -> None:
        members = list(self._members.values())
        self._unready_seconds += self.seconds_between_calls
        if any(member.ready for member in members):
            self._unready_seconds = 0.0
        elif members and all(member.unfit for member in members):
            raise RunError("\n".join(str(member.unfit) for member in members[:3]))
        # Workers that die or drop out while they are briefed, again and again, must not keep a run waiting.
        limit = self._patience * (BRIEFING_PATIENCE if any(member.usable for member in members) else 1)
        if self._unready_seconds > limit:
            cause = f" The last trouble: {self.trouble}." if self.trouble else ""
            raise RunError(f"No Dask worker has been able to take work for {limit:g} s.{cause}")

    async def _admit(self, member: Member) -> None:
        address, limit, began = member.worker.address, BRIEFING_PATIENCE * self._patience, time.monotonic()
        try:
            async with awake_timeout(limit):
                await member.unless_gone(member.vet(self._job))
            async with self._sending, awake_timeout(limit):
                await member.unless_gone(member.brief(self._job))
            async with awake_timeout(limit):
                await member.unless_gone(member.try_out())
            await self._allow(sum(other.slots for other in self._members.values() if other.usable))
        except UnfitError as error:
            member.unfit = error
        except SeriatimError:
            raise
        except TimeoutError:
            member.unfit = UnfitError(f"Worker {address} took no work in {limit:g} s.")
        except (TransientError, OSError, KeyError):  # Dask says KeyError of a worker that has just left
            member.dismiss("was lost")
            if self.trouble != member.gone.result() and self._client.status == "running":
                self.trouble = member.gone.result()
                log.warning(f"Before its first task, {self.trouble}.", worker=address)
        except Exception as error:
            require_scheduler(self._client)
            member.unfit = UnfitError(storage.redact(f"Worker {address} could not load the job: {error!r}."))
        else:
            member.is_briefed = True
            self._changed.set()
            log.info("worker ready", worker=address, slots=member.slots, seconds=time.monotonic() - began)
        if member.unfit and any(other.usable for other in self._members.values()):
            log.warning(f"{member.unfit} It is left out.", worker=address)
