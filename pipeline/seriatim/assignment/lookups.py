"""A claim's four look-ups run together, and the claim gets either all of its facts or none.

Every call is guarded by a concurrency limit, a timeout, retries, a deadline and a circuit breaker.
"""

import asyncio
import contextlib
import inspect
import os
import threading
import time
from collections.abc import AsyncIterator, Mapping
from datetime import date
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from seriatim.assignment import facts
from seriatim.assignment.facts import Claim, FactSource, Refused, Screening, Snapshot, Unavailable
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import timestamp
from seriatim.assignment.selection import RULES_VERSION, AdjusterPool
from seriatim.assignment.services import TOKEN_VARIABLE, HttpServices
from seriatim.assignment.settings import Settings, load_settings
from seriatim.errors import InputError, RunError
from seriatim.io.faults import validation_problems
from seriatim.io.storage import Location, is_address
from seriatim.runtime.concurrency import gather, retrying, to_daemon_thread

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

BREAKER_FAILURES = 16  # a service is down once this many look-ups in a row have used up their tries
_YIELD_EVERY = 256  # a roster in memory never waits, so it would keep the caller's event loop to itself
_TRANSIENT_ERRORS = (Unavailable, OSError)
# A bug in a source would fail every claim alike, and its author needs the traceback.
_BUGS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)

_Limiter = contextlib.AbstractAsyncContextManager[Any]
_Model = TypeVar("_Model", bound=facts.Fact)


class ClaimFacts(NamedTuple):
    """If one of a claim's look-ups failed, `pool` is None and `failure` gives the cause."""

    claim: Claim
    pool: AdjusterPool | None = None
    screening: Screening = Screening()
    failure: str = ""


def load_source(
    roster: FactSource | Location, settings: Settings | Location | None, overrides: Mapping[str, Any]
) -> tuple[FactSource, Settings]:
    """Return the source of facts that `roster` names, and the settings with any `overrides` applied."""
    folder = Path(roster) if isinstance(roster, str | os.PathLike) and not is_address(roster) else None
    settings = load_settings(settings, folder, overrides)
    if folder:
        return Roster.from_folder(folder, settings.format), settings
    if isinstance(roster, str):
        return HttpServices(roster, os.environ.get(TOKEN_VARIABLE)), settings
    if not isinstance(roster, FactSource):
        raise InputError("A roster is a folder, a URL, or an object with the four methods of FactSource.")
    return roster, settings


@contextlib.asynccontextmanager
async def open_lookups(
    source: FactSource, day: date, settings: Settings, scheduler: "Scheduler | None"
) -> AsyncIterator["Lookups"]:
    """Yield the look-ups of one batch. With a scheduler, their concurrency limit is a Dask semaphore."""
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(source, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(source)
        limiter: _Limiter = asyncio.Semaphore(settings.max_concurrency)
        if scheduler is not None:
            from seriatim.runtime.cluster import connect, open_semaphore  # Dask is slow to import

            client = await stack.enter_async_context(connect(scheduler))
            semaphore = open_semaphore(client, settings.max_concurrency, settings.semaphore)
            limiter = await stack.enter_async_context(semaphore)
        yield await stack.enter_async_context(contextlib.aclosing(Lookups(source, day, settings, limiter)))


class Lookups:
    """Conflicts are fetched for each claim. Skills, workload and licences are fetched once, and shared."""

    def __init__(self, source: FactSource, day: date, settings: Settings, limiter: _Limiter) -> None:
        self._day, self._settings = day, settings
        self._skills = _Service(source, "skills", facts.SkillsReply, limiter, settings)
        self._workload = _Service(source, "workload", facts.WorkloadReply, limiter, settings)
        self._licenses = _Service(source, "licenses", facts.LicensesReply, limiter, settings)
        self._conflicts = _Service(source, "conflicts", facts.ConflictsReply, limiter, settings)
        self._claim_count = count(1)
        self._pool_task: asyncio.Task[AdjusterPool | str] | None = None

    async def fetch(self, claim: Claim) -> ClaimFacts:
        if next(self._claim_count) % _YIELD_EVERY == 0:
            await asyncio.sleep(0)
        try:
            if self._pool_task and self._pool_task.done():  # this saves making two tasks for every claim
                pool, reply = await self._shared_pool(), await self._conflicts.call(claim)
            else:
                pool, reply = await gather(self._shared_pool(), self._conflicts.call(claim))
            if reply.claim_id != claim.claim_id:
                raise self._conflicts.failure("bad reply (it is about another claim)")
        except _LookupFailed as failure:
            return ClaimFacts(claim, failure=str(failure))
        unscreened = _not_cleared(pool, reply.clear) - reply.conflicted
        return ClaimFacts(claim, pool, Screening(tuple(sorted(reply.conflicted)), tuple(sorted(unscreened))))

    async def aclose(self) -> None:
        if self._pool_task and self._pool_task.cancel():
            await asyncio.wait([self._pool_task])

    async def _shared_pool(self) -> AdjusterPool:
        self._pool_task = self._pool_task or asyncio.create_task(self._fetch_pool())
        pool = await asyncio.shield(self._pool_task)  # other claims are waiting for the same task
        if isinstance(pool, str):
            raise _LookupFailed(pool)
        return pool

    async def _fetch_pool(self) -> AdjusterPool | str:
        """Return a failure as text, since one exception raised for every claim would pile up tracebacks."""
        try:
            calls = self._skills.call(), self._workload.call(), self._fetch_licenses()
            skills, workload, licenses = await gather(*calls)
        except _LookupFailed as failure:
            return str(failure)
        snapshot = Snapshot(
            rules=RULES_VERSION,
            on=self._day,
            adjusters=skills.adjusters,
            workloads=workload.adjusters,
            licenses=licenses.licenses,
            exempt_states=self._settings.exempt_on(self._day),
            licenses_as_of=licenses.as_of and licenses.as_of.isoformat(),
            max_license_age_days=self._settings.max_license_age_days,
            fetched_at=timestamp(),
        )
        return await asyncio.to_thread(AdjusterPool, snapshot)

    async def _fetch_licenses(self) -> facts.LicensesReply:
        reply, limit = await self._licenses.call(), self._settings.max_license_age_days
        if reply.as_of and (self._day - reply.as_of).days > limit:
            raise self._licenses.failure(f"as of {reply.as_of}, older than max_license_age_days ({limit})")
        return reply


class _LookupFailed(Exception):
    """The message names the service and the cause, in words that are safe to record."""


class _Service(Generic[_Model]):
    """A service calls one look-up of a source under all the guards, and validates the reply."""

    def __init__(
        self, source: FactSource, name: str, model: type[_Model], limiter: _Limiter, settings: Settings
    ) -> None:
        self._name, self._method, self._model = name, getattr(source, name), model
        self._limiter, self._settings = limiter, settings
        # Roster's own methods return at once, so they need no guard. A subclass's overrides do.
        self._is_in_memory = getattr(self._method, "__func__", None) is getattr(Roster, name)
        self._threads = threading.Semaphore(settings.max_concurrency)
        self._paused_until = 0.0
        self._failures_in_a_row, self._last_cause = 0, ""

    async def call(self, *arguments: Any) -> _Model:
        if self._is_in_memory:
            return self._validate(self._method(*arguments))
        try:
            async with asyncio.timeout(self._settings.deadline):
                retry = retrying(*_TRANSIENT_ERRORS, first_wait=self._settings.retry_wait)
                reply: Any = await retry(self._attempt, *arguments)
        except _TRANSIENT_ERRORS as error:
            self._failures_in_a_row += 1
            self._last_cause = _safe_cause(error)
            raise self.failure(self._last_cause) from None
        except _BUGS:
            raise
        except RunError as error:  # losing the scheduler is no service's fault
            error.add_note("What was recorded stands, and the same command carries on from there.")
            raise
        except Exception as error:
            raise self.failure(_safe_cause(error)) from None
        self._failures_in_a_row = 0
        return self._validate(reply)

    def failure(self, cause: str) -> _LookupFailed:
        return _LookupFailed(f"{self._name}: {cause}")

    async def _attempt(self, *arguments: Any) -> Any:
        if self._failures_in_a_row >= BREAKER_FAILURES:
            raise Refused(self._last_cause)
        async with self._limiter:
            # Retry-After applies to the whole service, so every claim waits, not only the one that got it.
            while (pause := self._paused_until - time.monotonic()) > 0:
                if pause > self._settings.deadline:
                    raise Refused("it asked for a pause longer than the deadline")
                await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(self._settings.timeout):
                    if inspect.iscoroutinefunction(self._method):
                        return await self._method(*arguments)
                    reply = await self._call_in_thread(*arguments)
                    return await reply if inspect.isawaitable(reply) else reply
            except Unavailable as error:
                self._paused_until = max(self._paused_until, time.monotonic() + error.retry_after)
                raise

    async def _call_in_thread(self, *arguments: Any) -> Any:
        """Call a blocking method. A thread cannot be stopped, so one that hangs keeps one of `_threads`."""
        abandoned = threading.Event()

        def call() -> Any:
            with self._threads:
                return None if abandoned.is_set() else self._method(*arguments)

        try:
            return await to_daemon_thread(call)
        finally:
            abandoned.set()

    def _validate(self, reply: Any) -> _Model:
        try:
            if isinstance(reply, bytes | str):
                return self._model.model_validate_json(reply)
            return self._model.model_validate(reply)
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid":
                raise self.failure("bad reply (not complete JSON)") from None
            problem = validation_problems(error, self._model, show_values=False)[0]
            raise self.failure(f"bad reply ({problem})") from None


def _safe_cause(error: Exception) -> str:
    if isinstance(error, Refused | Unavailable):
        return str(error)
    # Another library's message may quote a URL or a password, so only its name is kept.
    return "timed out" if isinstance(error, TimeoutError) else type(error).__name__


@lru_cache(maxsize=1)  # a roster in memory clears the same thousands of ids for every claim
def _not_cleared(pool: AdjusterPool, clear: frozenset[str]) -> frozenset[str]:
    return frozenset(pool.index.keys() - clear)
