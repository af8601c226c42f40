"""The four look-ups of a claim, run together. It gets all of its facts or none."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import date
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from seriatim.assignment.calls import LookupFailed, Service
from seriatim.assignment.cap import Cap, open_cap
from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import Conflicts, Licenses, Skills, Workloads
from seriatim.assignment.ledger.entries import now
from seriatim.assignment.selection import Pool
from seriatim.assignment.settings import Settings
from seriatim.assignment.snapshot import Screening, Snapshot
from seriatim.assignment.sources.protocol import FactSource
from seriatim.runtime.concurrency import gather

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

YIELD_EVERY = 256  # claims; a source in memory never waits, and would keep the caller's event loop to itself


class Findings(NamedTuple):
    """A claim with its facts or, if `pool` is None, with the failure that kept them."""

    claim: Claim
    pool: Pool | None = None
    screening: Screening = Screening()
    failure: str = ""


class Lookups:
    def __init__(self, source: FactSource, on: date, settings: Settings, cap: Cap) -> None:
        self._on, self._settings = on, settings
        self._skills = Service("skills", source.skills, Skills, cap, settings)
        self._workload = Service("workload", source.workload, Workloads, cap, settings)
        self._licenses = Service("licenses", source.licenses, Licenses, cap, settings)
        self._conflicts = Service("conflicts", source.conflicts, Conflicts, cap, settings)
        self._asked = count(1)
        self.roster: asyncio.Task[Pool | str] | None = None

    async def gather(self, claim: Claim) -> Findings:
        if next(self._asked) % YIELD_EVERY == 0:
            await asyncio.sleep(0)
        self.roster = self.roster or asyncio.create_task(self._fetch_roster())
        try:
            if self.roster.done():
                pool, reply = await self._pool(self.roster), await self._conflicts(claim)
            else:
                pool, reply = await gather(self._pool(self.roster), self._conflicts(claim))
            if reply.claim_id != claim.claim_id:
                raise self._conflicts.failed("bad reply (it is about another claim)")
        except LookupFailed as failure:
            return Findings(claim, failure=str(failure))
        unscreened = _not_cleared(pool, reply.clear) - reply.conflicted
        return Findings(claim, pool, Screening(tuple(sorted(reply.conflicted)), tuple(sorted(unscreened))))

    @staticmethod
    async def _pool(roster: asyncio.Task[Pool | str]) -> Pool:
        pool = await asyncio.shield(roster)  # other claims are waiting for the same three look-ups
        if isinstance(pool, str):
            raise LookupFailed(pool)
        return pool

    async def _fetch_roster(self) -> Pool | str:
        """A failure is returned as text: one exception raised for every claim would grow without end."""
        try:
            skills, workload, licensing = await gather(
                self._skills(), self._workload(), self._fresh_licenses()
            )
        except LookupFailed as failure:
            return str(failure)
        snapshot = Snapshot(
            self._on,
            skills.adjusters,
            workload.adjusters,
            licensing.licenses,
            self._settings.exempt_on(self._on),
            licensing.as_of and licensing.as_of.isoformat(),
            now(),
            self._settings.max_license_age_days,
        )
        return await asyncio.to_thread(Pool, snapshot)

    async def _fresh_licenses(self) -> Licenses:
        reply, limit = await self._licenses(), self._settings.max_license_age_days
        if reply.as_of and (self._on - reply.as_of).days > limit:
            raise self._licenses.failed(f"as of {reply.as_of}, older than max_license_age_days ({limit})")
        return reply


@contextlib.asynccontextmanager
async def open_lookups(
    source: FactSource, on: date, settings: Settings, scheduler: "Scheduler | None"
) -> AsyncIterator[Lookups]:
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(source, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(source)
        lookups = Lookups(
            source, on, settings, await stack.enter_async_context(open_cap(settings, scheduler))
        )
        try:
            yield lookups
        finally:
            if lookups.roster and lookups.roster.cancel():
                await asyncio.wait([lookups.roster])


@lru_cache(maxsize=1)  # roster files clear the same thousands of ids for every claim
def _not_cleared(pool: Pool, clear: frozenset[str]) -> frozenset[str]:
    return frozenset(pool.place.keys() - clear)
