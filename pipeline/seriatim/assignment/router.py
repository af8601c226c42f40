"""A router assigns claims one at a time for as long as it is open, by the same steps as a batch."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import date
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from anyio.from_thread import start_blocking_portal

from seriatim.assignment import notices
from seriatim.assignment.committer import Committer
from seriatim.assignment.facts import Claim, FactSource
from seriatim.assignment.ledger import open_ledger
from seriatim.assignment.lifecycle import Lifecycle
from seriatim.assignment.lookups import ClaimFacts, LookupFailed, open_lookups
from seriatim.assignment.outbox import WEBHOOK_SECONDS, JsonLines, Receiver, as_receiver, publish_async
from seriatim.assignment.reloading import RosterFiles
from seriatim.assignment.reports import Summary
from seriatim.assignment.retries import LONGEST_WAIT, Retries
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import Action, Entry
from seriatim.assignment.selection import AdjusterPool
from seriatim.assignment.settings import Settings, day_of_assignment
from seriatim.assignment.writer import Ending, Writer
from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.events import log_event
from seriatim.io.storage import Location

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

POLL_SECONDS = 0.25
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class AsyncRouter(Lifecycle):
    """This is `Router` for an event loop: open it with `async with`, and await its methods."""

    def __init__(
        self,
        roster: FactSource | Location,
        ledger: Location,
        *,
        create_ledger: bool = False,
        on: date | str | None = None,
        publish: Receiver | Location | None = None,
        scheduler: "Scheduler | None" = None,
        settings: Settings | Location | None = None,
        max_concurrency: int | None = None,
        timeout: float | None = None,
        cache_seconds: float | None = None,
    ) -> None:
        overrides = {"max_concurrency": max_concurrency, "timeout": timeout, "cache_seconds": cache_seconds}
        self._files = RosterFiles(roster, settings, overrides)
        self._location, self._create, self._scheduler = ledger, create_ledger, scheduler
        self._day = None if on is None else day_of_assignment(on)
        self._receiver = None if publish is None else as_receiver(publish)
        if isinstance(self._receiver, JsonLines):
            self._receiver.check([ledger])
        self._problems: dict[str, str] = {}
        self._accepted: AdjusterPool | None = None
        self._published = -1

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            source, settings = await asyncio.to_thread(self._files.read)
            lookups = open_lookups(source, self._day, settings, self._scheduler, live=True)
            self.lookups = await stack.enter_async_context(lookups)
            ledger = open_ledger(self._location, create=self._create)
            committer = await asyncio.to_thread(lambda: Committer(stack.enter_context(ledger)))
            super().__init__(committer, self._look_up, settings, self.lookups.today)
            self._writer = Writer(committer)
            # Retries take only some of the cap, so that they never hold new claims up.
            self.retries = Retries(committer, self._look_up, max(settings.max_concurrency // 4, 1))
            await asyncio.to_thread(self.retries.read_queues)
            if isinstance(source, Roster):  # a roster that would miscount is refused now, as in a batch
                with contextlib.suppress(LookupFailed):
                    await asyncio.to_thread(committer.check, await self.lookups.pool())
            self._tasks = [asyncio.create_task(self._repeat("retries", self._retry, self.retries.wanted))]
            if self._receiver:
                self._tasks.append(
                    asyncio.create_task(self._repeat("publishing", self._publish, asyncio.Event()))
                )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure: object) -> None:
        async with self._stack:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await self._writer.finish()
            with contextlib.suppress(RunError):  # this takes its turn after a write that is in a thread
                await asyncio.to_thread(self.committer.head)
            if self._receiver and "publishing" not in self._problems:
                with contextlib.suppress(TimeoutError):  # what is not sent waits in the outbox
                    await asyncio.wait_for(self._attempt("publishing", self._publish), WEBHOOK_SECONDS)

    async def submit(self, claim: Mapping[str, Any]) -> Entry:
        """Give a claim an adjuster or a queue, and return its entry once that is on the ledger.

        A claim that is sent again gets the entry that stands for it. A failed look-up queues the claim.

        Raises:
            InvalidClaim: Some of the claim's fields are at fault.
            ClaimConflict: The claim has an owner, and its fields on the ledger differ.
            RunError: The ledger failed. It is safe to send the claim again.
        """
        await self._follow_files()  # the settings say which fields are read
        if isinstance(claim, Mapping) and notices.is_closing(claim):
            return await self.notice_closed(claim)
        parsed = notices.parse_claim(claim, self.settings.routing, self.lookups.today())
        if entry := await asyncio.to_thread(self.committer.admit, parsed):
            return entry
        started = time.monotonic()
        facts = await self._look_up(parsed)
        if facts.pool:
            await self.retries.give_way(facts.pool, time.monotonic() - started)
        return await self._write(facts)

    async def close(self, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
        return await self._write(Ending(Action.CLOSE, claim_id, by, reason))

    async def withdraw(self, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
        return await self._write(Ending(Action.WITHDRAW, claim_id, by, reason))

    async def history(self, claim_id: str) -> list[Entry]:
        """Return a claim's entries, of which the last stands, or raise UnknownClaim."""
        return await asyncio.to_thread(self.committer.history, claim_id)

    async def summary(self) -> Summary:
        """Return the ledger's queues, shortfalls and load."""
        return await asyncio.to_thread(self.committer.summary)

    async def problems(self) -> dict[str, str]:
        """Return what is wrong with the `roster`, `conflicts`, `retries` or `publishing`, if anything."""
        return dict(self._problems)

    async def _write(self, request: ClaimFacts | Ending) -> Entry:
        self.retries.notice(entry := await self._writer.write(request))
        return entry

    async def _look_up(self, claim: Claim) -> ClaimFacts:
        """Return a claim's facts. A roster that is at fault counts as a failed look-up."""
        try:
            await self._files.follow(self.lookups)
            facts = await self.lookups.fetch(claim)
            if facts.pool:
                await self._accept(facts.pool)
        except InputError as error:
            self._report("roster", str(error))
            return ClaimFacts(claim, failure="the roster: it is at fault, as the router's log says")
        misspelt = self._files.other_spellings(claim.claim_id)
        if misspelt and misspelt - await asyncio.to_thread(self.committer.ids_like, [claim.claim_id]):
            return ClaimFacts(claim, failure="conflicts: a row spells this claim's id another way")
        if facts.pool or facts.failure.startswith("conflicts: "):
            self._report("conflicts", facts.failure.removeprefix("conflicts: "))
        return facts

    async def _follow_files(self) -> None:
        with contextlib.suppress(InputError):  # a look-up reports it
            await self._files.follow(self.lookups)
        self.settings = self.lookups.settings

    async def _accept(self, pool: AdjusterPool) -> None:
        if pool is not self._accepted:
            await asyncio.to_thread(self.committer.check, pool)
            self._accepted = pool

    async def _retry(self) -> None:
        """Renew the facts before they expire, so that no claim waits for them, and then try the queues."""
        try:
            await self._files.follow(self.lookups)
            self.settings = self.lookups.settings
            pool = await self.lookups.pool(margin=self.settings.cache_seconds / 2)
            await self._accept(pool)
        except (InputError, LookupFailed) as error:
            self._report("roster", str(error))
        else:
            self._report("roster", "")
            source = self.lookups.source
            await self.retries.step(pool, source.conflicted if isinstance(source, Roster) else {})

    async def _publish(self) -> None:
        assert self._receiver
        if (head := (await asyncio.to_thread(self.committer.head)).entry) != self._published:
            await publish_async(self._location, self._receiver)
            self._published = head

    async def _repeat(self, name: str, job: Callable[[], Awaitable[None]], wanted: asyncio.Event) -> None:
        """Run a job until the router closes. Unless it is wanted, it rests after failure or hard work."""
        wait = POLL_SECONDS
        while True:
            wanted.clear()
            started = time.monotonic()
            wait = POLL_SECONDS if await self._attempt(name, job) else min(2 * wait, LONGEST_WAIT)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(wait, min(time.monotonic() - started, 1))):
                    await wanted.wait()

    async def _attempt(self, name: str, job: Callable[[], Awaitable[None]]) -> bool:
        try:
            await job()
        except Exception as error:  # another library's message may hold a secret
            self._report(name, str(error) if isinstance(error, SeriatimError) else type(error).__name__)
            return False
        self._report(name, "")
        return True

    def _report(self, part: str, problem: str) -> None:
        """Note a part's problem, or with a blank its recovery, and log it if it is news."""
        if problem != self._problems.pop(part, ""):
            event = f"{part} failed: {problem}" if problem else f"{part} recovered"
            log_event(event, logging.WARNING if problem else logging.INFO)
        if problem:
            self._problems[part] = problem


def _blocking(
    method: Callable[Concatenate[AsyncRouter, _Arguments], Awaitable[_Result]],
) -> Callable[Concatenate["Router", _Arguments], _Result]:
    @functools.wraps(method)
    def call(self: "Router", /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if self._call is None:
            raise InputError("The router is not open. Use it in a `with` statement.")
        result: _Result = self._call(functools.partial(method, self._router, *arguments, **keywords))
        return result

    return call


class Router:
    """A router takes claims as plain dicts, one at a time, from any number of threads.

    While it is open, it keeps the roster's facts fresh, retries queued claims and publishes. Its methods
    other than `submit`, `history`, `summary` and `problems` are the functions of the same names. The
    arguments that are not listed here are those of `assign`.

    Args:
        on: A fixed day of assignment. By default, it is today, and moves on at midnight.
        cache_seconds: The longest time for which skills, workload and licences are kept.

    Examples:
        >>> from seriatim.assignment import Router
        >>> notice = {"claim_id": "N-1", "loss_state": "LA", "reported_at": "2026-09-04T08:15"}
        >>> with Router("assign-demo/roster", "live.db", create_ledger=True, on="2026-09-04") as router:
        ...     router.submit(notice).entry, router.submit(notice).entry, router.close("N-1").queue
        (1, 1, 'closed')
    """

    def __init__(
        self,
        roster: FactSource | Location,
        ledger: Location,
        *,
        create_ledger: bool = False,
        on: date | str | None = None,
        publish: Receiver | Location | None = None,
        scheduler: "Scheduler | None" = None,
        settings: Settings | Location | None = None,
        max_concurrency: int | None = None,
        timeout: float | None = None,
        cache_seconds: float | None = None,
    ) -> None:
        self._router = AsyncRouter(**{name: value for name, value in locals().items() if name != "self"})
        self._call: Callable[..., Any] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # Dask does not work on the Proactor loop, which is the default on Windows.
            options = {"loop_factory": asyncio.SelectorEventLoop}
            portal = stack.enter_context(start_blocking_portal(backend_options=options))
            stack.enter_context(portal.wrap_async_context_manager(self._router))
            self._call, self._stack = portal.call, stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._call = None
        self._stack.close()

    submit = _blocking(AsyncRouter.submit)
    amend = _blocking(AsyncRouter.amend)
    close = _blocking(AsyncRouter.close)
    withdraw = _blocking(AsyncRouter.withdraw)
    reopen = _blocking(AsyncRouter.reopen)
    clear_conflict = _blocking(AsyncRouter.clear_conflict)
    reassign = _blocking(AsyncRouter.reassign)
    import_owner = _blocking(AsyncRouter.import_owner)
    review = _blocking(AsyncRouter.review)
    reroute = _blocking(AsyncRouter.reroute)
    history = _blocking(AsyncRouter.history)
    summary = _blocking(AsyncRouter.summary)
    problems = _blocking(AsyncRouter.problems)
