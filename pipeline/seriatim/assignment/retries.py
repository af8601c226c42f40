"""Try a router's queued claims again, with about one conflict call for each claim that can be placed."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any

from seriatim.assignment.committer import Committer
from seriatim.assignment.facts import Claim
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import CLAIMS, Entry
from seriatim.assignment.selection import AT_CAPACITY, FACTS_UNAVAILABLE, AdjusterPool
from seriatim.events import log_event
from seriatim.runtime.concurrency import gather

FIRST_WAIT, LONGEST_WAIT = 1.0, 15.0  # the seconds between tries of claims whose look-ups have failed
GIVE_WAY_SECONDS = 0.25
PROBES = 3  # after a failure, a round goes on only if one of this many look-ups succeeds


class Retries:
    """Retries run in rounds, each of which takes the claims whose outcome could change, in order.

    Nothing announces that a service has recovered, so claims that lack facts are tried on a timer instead.
    """

    def __init__(
        self,
        committer: Committer,
        fetch: Callable[[Claim], Coroutine[Any, Any, ClaimFacts]],
        concurrency: int,
    ) -> None:
        self._committer, self._fetch, self._concurrency = committer, fetch, concurrency
        self._seen: tuple[AdjusterPool | None, int] = None, 0
        self._conflicts: Mapping[str, object] = {}
        self._wait, self._due = FIRST_WAIT, 0.0
        self._failed: set[str] = set()  # these claims wait for the timer
        self._is_crowded = True  # some claim may be waiting for room
        self._round_ended = asyncio.Condition()
        self.wanted = asyncio.Event()
        """It is set when a round should not wait for the next poll."""
        self.placed = 0

    async def run_if_needed(self, pool: AdjusterPool, conflicts: Mapping[str, object]) -> None:
        """Run a round if the facts have changed, any process has freed capacity, or the timer is due.

        A queued claim whose rows in the roster's `conflicts` are new is tried too, so that they are recorded
        before another day's file replaces them.
        """
        is_new = conflicts is not self._conflicts
        also = {id for id, rows in conflicts.items() if rows != self._conflicts.get(id)} if is_new else set()
        seen = pool, await asyncio.to_thread(self._committer.released)
        is_due = bool(also) or time.monotonic() >= self._due or pool is not self._seen[0]
        if is_due or seen != self._seen:
            self._is_crowded = await asyncio.to_thread(self._is_anyone_at_capacity)
        if is_due:
            self._due, placed = time.monotonic() + LONGEST_WAIT, self.placed
            await self._run(pool, with_failed=True, also=also)
            is_stuck = self._failed and self.placed == placed
            self._wait = min(2 * self._wait, LONGEST_WAIT) if is_stuck else FIRST_WAIT
        elif seen != self._seen and self._is_crowded:
            await self._run(pool, with_failed=False)
        self._seen, self._conflicts = seen, conflicts
        if self._failed:
            self.notice(FACTS_UNAVAILABLE)
        async with self._round_ended:
            self._round_ended.notify_all()

    def notice(self, queue: str | None) -> None:
        """Take note of the queue, if any, in which a claim has just been left."""
        self._is_crowded |= queue == AT_CAPACITY
        if queue == FACTS_UNAVAILABLE:
            self._due = min(self._due, time.monotonic() + self._wait)

    async def give_way(self, pool: AdjusterPool) -> None:
        """Wait briefly if room has just been made, or a steady flow of new claims would always take it."""
        if not self._is_crowded:
            return
        released = await asyncio.to_thread(self._committer.released)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GIVE_WAY_SECONDS), self._round_ended:
                while self._is_crowded and (pool is not self._seen[0] or released > self._seen[1]):
                    self.wanted.set()
                    await self._round_ended.wait()

    def _is_anyone_at_capacity(self) -> bool:
        assert self._committer.ledger
        query = CLAIMS.select().where(CLAIMS.c.shortfall.is_not(None), CLAIMS.c.queue == AT_CAPACITY)
        return bool(self._committer.ledger.rows(query.limit(1)))

    async def _run(self, pool: AdjusterPool, with_failed: bool, also: Collection[str] = ()) -> None:
        tried: set[str] = set()
        in_doubt = with_failed and bool(self._failed)
        if with_failed:
            self._failed = set()
        is_stale = True
        while is_stale:
            claims, entries = await asyncio.to_thread(self._committer.backlog, pool, also)
            if not with_failed:
                self._failed |= {id for id, entry in entries.items() if entry.queue == FACTS_UNAVAILABLE}
            waiting = deque(c for c in claims if c.claim_id not in tried and c.claim_id not in self._failed)
            # Groups grow while they succeed. A claim that still finds no room shows that the list is stale.
            done, is_stale = 0, False
            while waiting and not is_stale:
                if in_doubt and not await self._is_answering(waiting):
                    self._failed.update(claim.claim_id for claim in waiting)
                    return
                group = [waiting.popleft() for _ in range(min(max(done, 1), self._concurrency, len(waiting)))]
                outcomes = await self._retry(group, entries)
                tried.update(outcomes)
                done, in_doubt = done + len(group), not any(outcomes.values())
                for claim_id, entry in outcomes.items():
                    if entry is None or entry.queue == FACTS_UNAVAILABLE:
                        self._failed.add(claim_id)
                    elif entry == entries[claim_id] and claim_id not in also:
                        is_stale = True

    async def _is_answering(self, waiting: Sequence[Claim]) -> bool:
        """Look a few claims up, and decide none. They are drawn at random, since some may always fail."""
        for claim in random.sample(waiting, min(PROBES, len(waiting))):
            if (await self._fetch(claim)).pool:
                return True
        return False

    async def _retry(self, claims: list[Claim], entries: dict[str, Entry]) -> dict[str, Entry | None]:
        """Return the entry that now stands for each claim, or None if its look-up failed and it was left."""
        answered = [facts for facts in await gather(*map(self._fetch, claims)) if facts.pool]
        outcomes: dict[str, Entry | None] = {claim.claim_id: None for claim in claims}
        for entry in await asyncio.to_thread(self._committer.commit, answered, entries) if answered else ():
            outcomes[entry.claim_id] = entry
            if entry != entries[entry.claim_id]:
                self.placed += entry.adjuster_id is not None
                log_event("claim retried", **audit_fields(entry))
        return outcomes


def audit_fields(entry: Entry) -> dict[str, object]:
    """Return what a log may say of an entry: ids only, and nothing that a person typed about the claim."""
    return {name: getattr(entry, name) for name in ("entry", "action", "claim_id", "adjuster_id", "queue")}
