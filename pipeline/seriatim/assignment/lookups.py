"""A claim's four look-ups run together, and the claim gets either all of its facts or none."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from datetime import date
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from seriatim.assignment import facts
from seriatim.assignment.facts import Claim, FactSource, Refused, Screening, Snapshot
from seriatim.assignment.guards import Guard, Limiter
from seriatim.assignment.replies import validate
from seriatim.assignment.roster import Roster
from seriatim.assignment.routing import hash_key
from seriatim.assignment.schema import timestamp
from seriatim.assignment.selection import RULES_VERSION, AdjusterPool
from seriatim.assignment.services import LOOKUPS, HttpServices, token_from_environment
from seriatim.assignment.settings import Settings, load_settings
from seriatim.errors import InputError
from seriatim.io.storage import Location, is_address
from seriatim.runtime.concurrency import gather

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

FAILURE_SECONDS = 2.0  # a router asks again this long after a roster-wide look-up has failed
_YIELD_EVERY = 256  # a roster in memory never waits, so it would keep the caller's event loop to itself

_Model = TypeVar("_Model", bound=facts.Fact)


class ClaimFacts(NamedTuple):
    """If one of a claim's look-ups failed, `pool` is None and `failure` gives the cause."""

    claim: Claim
    pool: AdjusterPool | None = None
    screening: Screening = Screening()
    failure: str = ""


class LookupFailed(Exception):
    """The message names the service and the cause, in words that are safe to record."""


def roster_folder(roster: FactSource | Location) -> Path | None:
    return Path(roster) if isinstance(roster, str | os.PathLike) and not is_address(roster) else None


def load_source(
    roster: FactSource | Location, settings: Settings | Location | None, overrides: Mapping[str, Any]
) -> tuple[FactSource, Settings]:
    """Return the source of facts that `roster` names, and the settings with any `overrides` applied."""
    folder = roster_folder(roster)
    settings = load_settings(settings, folder, overrides)
    if settings.routing.pass_through:
        hash_key()  # a missing key is reported now, and not as the fault of the first claim
    if folder and len(settings.services) == len(LOOKUPS):  # the folder needs to hold only the settings
        return HttpServices(), settings
    if folder:
        roster = Roster.from_folder(folder, settings.format)
    if isinstance(roster, Roster):
        return roster.for_routing(settings.routing), settings
    if isinstance(roster, str):
        return HttpServices(roster, token_from_environment("service")), settings
    if not isinstance(roster, FactSource):
        raise InputError("A roster is a folder, a URL, or an object with the four methods of FactSource.")
    return roster, settings


@contextlib.asynccontextmanager
async def open_lookups(
    source: FactSource,
    day: date | None,
    settings: Settings,
    scheduler: "Scheduler | None",
    live: bool = False,
) -> AsyncIterator["Lookups"]:
    """Yield the look-ups of a batch or a router. With a scheduler, their cap is a Dask semaphore."""
    routes = {str(name): (url, token_from_environment(name)) for name, url in settings.services.items()}
    async with contextlib.AsyncExitStack() as stack:
        services = await stack.enter_async_context(HttpServices(services=routes))
        if isinstance(source, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(source)
        limiter: Limiter = asyncio.Semaphore(settings.max_concurrency)
        if scheduler is not None:
            from seriatim.runtime.cluster import connect, open_semaphore  # Dask is slow to import

            client = await stack.enter_async_context(connect(scheduler))
            semaphore = open_semaphore(client, settings.max_concurrency, settings.semaphore)
            limiter = await stack.enter_async_context(semaphore)
        elsewhere = {name: getattr(services, name) for name in routes}
        lookups = Lookups(source, elsewhere, day, settings, limiter, live)
        yield await stack.enter_async_context(contextlib.aclosing(lookups))


class Lookups:
    """Conflicts are fetched for each claim. Skills, workload and licences are fetched once, and shared.

    They are kept for the whole of a batch or, if the look-ups are `live`, for `cache_seconds`. Without a
    `day`, the day of assignment is today. `elsewhere` holds the look-ups that do not come from `source`.
    """

    def __init__(
        self,
        source: FactSource,
        elsewhere: Mapping[str, Callable[..., Any]],
        day: date | None,
        settings: Settings,
        limiter: Limiter,
        live: bool,
    ) -> None:
        self.source, self.settings = source, settings
        self._elsewhere, self._day, self._live = elsewhere, day, live
        self.guards = {name: Guard(limiter, settings, patient=not live) for name in LOOKUPS}
        self._claim_count = count(1)
        self._fetching: asyncio.Task[None] | None = None
        self._pool: AdjusterPool | None = None
        self._fetched_at = self._failed_at = -math.inf
        self._failure = ""

    def today(self) -> date:
        return self._day or date.today()

    async def fetch(self, claim: Claim) -> ClaimFacts:
        if next(self._claim_count) % _YIELD_EVERY == 0:
            await asyncio.sleep(0)
        try:
            if self._cached() or self._has_just_failed():  # this saves making two tasks for every claim
                pool, reply = await self.pool(), await self._fetch_conflicts(claim)
            else:
                pool, reply = await gather(self.pool(), self._fetch_conflicts(claim))
        except LookupFailed as failure:
            return ClaimFacts(claim, failure=str(failure))
        unscreened = _not_cleared(pool, reply.clear) - reply.conflicted
        return ClaimFacts(claim, pool, Screening(tuple(sorted(reply.conflicted)), tuple(sorted(unscreened))))

    async def pool(self, margin: float = 0) -> AdjusterPool:
        """Return the roster-wide facts, and fetch them first if they expire within `margin` seconds."""
        if pool := self._cached(margin):
            return pool
        if not self._has_just_failed():
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._refresh())
            await asyncio.shield(self._fetching)  # other claims are waiting for the same task
        if self._failure or self._pool is None:
            raise LookupFailed(self._failure)
        return self._pool

    def use(self, source: FactSource, settings: Settings) -> None:
        """Take the facts from a roster that has been read again. The guards keep their settings."""
        self.source, self.settings = source, settings
        self._fetched_at = self._failed_at = -math.inf

    async def aclose(self) -> None:
        if self._fetching and self._fetching.cancel():
            await asyncio.wait([self._fetching])

    def _cached(self, margin: float = 0) -> AdjusterPool | None:
        if not self._live or self._pool is None:
            return self._pool
        is_fresh = time.monotonic() + margin < self._fetched_at + self.settings.cache_seconds
        return self._pool if is_fresh and self._pool.snapshot.on == self.today() else None

    def _has_just_failed(self) -> bool:
        return time.monotonic() - self._failed_at < (FAILURE_SECONDS if self._live else math.inf)

    async def _refresh(self) -> None:
        """Keep a failure as text, since one exception raised for every claim would pile up tracebacks."""
        settings, started = self.settings, time.monotonic()
        try:
            pool = await asyncio.to_thread(_pool_of, await self._fetch_snapshot(), self._pool)
        except LookupFailed as failure:
            self._failure, self._failed_at = str(failure), time.monotonic()
        else:
            if settings is not self.settings:  # the files were read again meanwhile
                return await self._refresh()
            self._pool, self._fetched_at, self._failure = pool, started, ""

    async def _fetch_snapshot(self) -> Snapshot:
        day, settings = self.today(), self.settings
        skills, workload, licenses = await gather(
            self._call("skills", facts.SkillsReply),
            self._call("workload", facts.WorkloadReply),
            self._fetch_licenses(day),
        )
        return Snapshot(
            rules=RULES_VERSION,
            on=day,
            adjusters=skills.adjusters,
            workloads=workload.adjusters,
            licenses=licenses.licenses,
            exempt_states=settings.exempt_on(day),
            licenses_as_of=licenses.as_of and licenses.as_of.isoformat(),
            max_license_age_days=settings.max_license_age_days,
            fetched_at=timestamp(),
            routing=settings.routing,
        )

    async def _fetch_licenses(self, day: date) -> facts.LicensesReply:
        reply, limit = await self._call("licenses", facts.LicensesReply), self.settings.max_license_age_days
        if reply.as_of and (day - reply.as_of).days > limit:
            raise LookupFailed(f"licenses: as of {reply.as_of}, older than max_license_age_days ({limit})")
        return reply

    async def _fetch_conflicts(self, claim: Claim) -> facts.ConflictsReply:
        reply = await self._call("conflicts", facts.ConflictsReply, claim)
        if reply.claim_id != claim.claim_id:
            raise LookupFailed("conflicts: bad reply (it is about another claim)")
        if "conflicts" in self._elsewhere and isinstance(self.source, Roster):  # its rows still count
            listed = validate(Roster.conflicts(self.source, claim), facts.ConflictsReply).conflicted
            return reply.model_copy(update={"conflicted": reply.conflicted | listed})
        return reply

    async def _call(self, name: str, model: type[_Model], *arguments: Any) -> _Model:
        method = self._elsewhere.get(name) or getattr(self.source, name)
        try:
            # Roster's own methods return at once, so they need no guard. A subclass's overrides do.
            if getattr(method, "__func__", None) is getattr(Roster, name):
                return validate(method(*arguments), model)
            return validate(await self.guards[name].call(method, *arguments), model)
        except Refused as error:
            raise LookupFailed(f"{name}: {error}") from None


def _pool_of(snapshot: Snapshot, previous: AdjusterPool | None) -> AdjusterPool:
    """Return the pool of a snapshot. What has not changed is reused, so that it is not recorded again."""
    if previous is None:
        return AdjusterPool(snapshot)
    same = {key: old for key, old in vars(previous.snapshot).items() if old == getattr(snapshot, key)}
    has_changed = vars(snapshot).keys() - same.keys() - {"fetched_at"}
    return AdjusterPool(replace(snapshot, **same)) if has_changed else previous


@lru_cache(maxsize=1)  # a roster in memory clears the same thousands of ids for every claim
def _not_cleared(pool: AdjusterPool, clear: frozenset[str]) -> frozenset[str]:
    return frozenset(pool.index.keys() - clear)
