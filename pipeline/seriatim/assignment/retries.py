"""Try a router's queued claims again, with about one conflict call for each claim that can be placed."""

import asyncio
import bisect
import contextlib
import heapq
import random
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from datetime import datetime
from itertools import groupby, islice
from typing import Any, NamedTuple

from seriatim.assignment.committer import Committer
from seriatim.assignment.facts import Claim
from seriatim.assignment.ledger import PAGE_ENTRIES
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import EMPTY_HEAD, Entry
from seriatim.assignment.selection import (
    AT_CAPACITY,
    FACTS_UNAVAILABLE,
    AdjusterPool,
    Caseloads,
    Mask,
    apply_rules,
    select,
)
from seriatim.assignment.state import ClaimRow
from seriatim.events import log_event
from seriatim.runtime.concurrency import gather

FIRST_WAIT, LONGEST_WAIT = 1.0, 15.0  # the seconds between tries of claims whose look-ups have failed
GIVE_WAY_SECONDS = 0.04
PROBES = 3  # after a failure, retries go on only if one of this many look-ups succeeds


class Retries:
    """Retries go in steps, each of which takes the first few claims whose outcome could change.

    Nothing announces that a service has recovered, so claims that lack facts are tried on a timer.
    """

    def __init__(
        self,
        committer: Committer,
        fetch: Callable[[Claim], Coroutine[Any, Any, ClaimFacts]],
        concurrency: int,
    ) -> None:
        self._committer, self._fetch, self._concurrency = committer, fetch, concurrency
        self._queues = _Queues(committer)
        self._pool: AdjusterPool | None = None
        self._conflicts: Mapping[str, object] = {}
        self._outdated: dict[str, _Place] = {}  # these claims are to be tried once, in this order
        self._failed: set[str] = set()  # these claims wait for the timer
        self._in_doubt = False  # every look-up of the last step failed
        self._is_paused = False  # every claim waits for the timer
        self._size, self._wait, self._due = 1, FIRST_WAIT, 0.0
        self._last_at_capacity = 0
        self._room_offered: tuple[AdjusterPool | None, int] = None, 0
        self._stepped = asyncio.Condition()
        self.wanted = asyncio.Event()
        """It is set when a step should not wait for the next poll."""
        self.placed = 0

    def read_queues(self) -> None:
        """Read the queued claims now, since the first step would otherwise hold up the first new claims."""
        self._queues.refresh()

    async def step(self, pool: AdjusterPool, conflicts: Mapping[str, object]) -> None:
        """Try the next claims, if there are any. `conflicts` holds the roster's rows for each claim."""
        released = await asyncio.to_thread(self._committer.released)
        claim_ids, is_room_left = await asyncio.to_thread(self._choose, pool, conflicts)
        if not is_room_left:
            self._room_offered = pool, released
            async with self._stepped:
                self._stepped.notify_all()
        # Steps grow while they get somewhere, so a single place that is freed costs a single call.
        if claim_ids and await self._retry(claim_ids):
            self._size = min(2 * self._size, self._concurrency)
            self.wanted.set()
        else:
            self._size = 1

    def notice(self, entry: Entry) -> None:
        """Take note of an entry that this router has just written."""
        if entry.queue == AT_CAPACITY:
            self._last_at_capacity = entry.entry
        elif entry.queue == FACTS_UNAVAILABLE:
            self._try_again_soon()
        elif entry.previous_adjuster_id and self._is_crowded():
            self.wanted.set()

    async def give_way(self, pool: AdjusterPool, lookup_seconds: float) -> None:
        """Wait briefly if room has just been made, or a steady flow of new claims would always take it.

        A queued claim needs a look-up to take the room, so the wait allows for one like the new claim's own.
        """
        if not self._is_crowded():
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GIVE_WAY_SECONDS + min(lookup_seconds, 1)):
                released = await asyncio.to_thread(self._committer.released)
                async with self._stepped:
                    while pool is not self._room_offered[0] or released > self._room_offered[1]:
                        self.wanted.set()
                        await self._stepped.wait()

    def _is_crowded(self) -> bool:
        return self._queues.at_capacity > 0 or self._last_at_capacity > self._queues.head.entry

    def _choose(self, pool: AdjusterPool, conflicts: Mapping[str, object]) -> tuple[list[str], bool]:
        """Return the claims of the next step, and whether any claim that waits for room could have some."""
        queues = self._queues
        queues.refresh()
        if not queues.places:
            self._pool, self._conflicts = pool, conflicts
            return [], False
        caseloads, is_new = self._committer.check(pool), pool is not self._pool
        outdated: list[_Place] = []
        if is_new or (time.monotonic() >= self._due and (self._is_paused or not self._outdated)):
            self._wait = min(2 * self._wait, LONGEST_WAIT) if self._failed or self._is_paused else FIRST_WAIT
            self._due, self._failed, self._is_paused = time.monotonic() + LONGEST_WAIT, set(), False
            outdated += queues.outdated(pool, caseloads)
        if conflicts is not self._conflicts:  # new rows are recorded before another day's file replaces them
            changed = (id for id, rows in conflicts.items() if rows != self._conflicts.get(id))
            outdated += filter(None, map(queues.places.get, changed))
        if outdated:
            self._outdated = {p.claim_id: p for p in sorted([*outdated, *self._outdated.values()])}
        self._pool, self._conflicts = pool, conflicts
        if self._is_paused:
            return [], False
        with_room = (p for p in queues.with_room(pool, caseloads) if p.claim_id not in self._failed)
        fitting = list(islice(with_room, self._size))
        places = heapq.merge(fitting, self._outdated.values())
        return [id for id, _ in islice(groupby(p.claim_id for p in places), self._size)], bool(fitting)

    async def _retry(self, claim_ids: list[str]) -> bool:
        """Look claims up and decide them. Return whether the next step would have other claims to try."""
        if self._in_doubt and not await self._is_answering():
            self._is_paused = True
            self._try_again_soon()
            return False
        claims, entries = await asyncio.to_thread(self._committer.waiting, claim_ids)
        looked_up = await gather(*map(self._fetch, claims))
        answered = [facts for facts in looked_up if facts.pool]
        failed = {facts.claim.claim_id for facts in looked_up if not facts.pool}
        has_moved = False
        for entry in await asyncio.to_thread(self._committer.commit, answered, entries) if answered else ():
            if entry.queue == FACTS_UNAVAILABLE:
                failed.add(entry.claim_id)
            if entry != entries[entry.claim_id]:
                has_moved = True
                log_event("claim retried", **audit_fields(entry))
                if entry.adjuster_id:
                    self.placed, self._wait = self.placed + 1, FIRST_WAIT
        done = [id for id in claim_ids if self._outdated.pop(id, None)]
        self._in_doubt = bool(failed) and not answered
        if failed:
            self._failed |= failed
            self._try_again_soon()
        return bool(has_moved or done or failed)

    def _try_again_soon(self) -> None:
        self._due = min(self._due, time.monotonic() + self._wait)

    async def _is_answering(self) -> bool:
        """Look a few claims up, and decide none. They are drawn at random, since some may always fail."""
        others = list(self._queues.places.keys() - self._failed)
        drawn = random.sample(others, min(PROBES, len(others)))
        for claim in (await asyncio.to_thread(self._committer.waiting, drawn)).claims:
            if (await self._fetch(claim)).pool:
                return True
        return False


class _Place(NamedTuple):
    """A claim's place in the order of decision, which is that of `Claim.priority`, and its estimate."""

    rank: int
    reported_at: datetime
    claim_id: str
    estimate: float


class _Group:
    """A group holds queued claims for which the rules of eligibility differ only by their estimates."""

    def __init__(self, claim: Claim, entry: Entry) -> None:
        self.places: list[_Place] = []
        self.queue, self.shortfall, self.screening = entry.queue, entry.shortfall, entry.screening
        self.checked: AdjusterPool | None = None  # these facts have been applied to every claim here
        self._claim = claim._replace(estimate=None)
        self._qualified: tuple[AdjusterPool, Mask] | None = None

    def qualified(self, pool: AdjusterPool) -> Mask:
        """Return who could take these claims, given room and enough authority."""
        if not (self._qualified and self._qualified[0] is pool):
            rules = apply_rules(pool, Caseloads.unknown(pool), self._claim, self.screening)
            self._qualified = pool, rules.eligible
        return self._qualified[1]

    def outdated(self, pool: AdjusterPool, caseloads: Caseloads) -> list[_Place]:
        """Return the claims that could now leave their queue, or lack something else, other than room."""

        def is_outdated(estimate: float) -> bool:
            claim, screening = self._claim._replace(estimate=estimate), self.screening._replace(unscreened=())
            owner, queue, rationale = select(pool, caseloads, claim, screening)
            if self.queue == AT_CAPACITY:  # the conflict service may since have heard of an adjuster
                return owner in self.screening.unscreened if owner else queue != AT_CAPACITY
            return queue != self.queue or not rationale.endswith(str(self.shortfall))

        # If the lowest and highest estimates lack the same thing as before, so do those between.
        estimates = {place.estimate for place in self.places}
        if not any(map(is_outdated, {min(estimates), max(estimates)})):
            return []
        changed = set(filter(is_outdated, estimates))
        return [place for place in self.places if place.estimate in changed]


class _Queues:
    """This copy of the queues follows the ledger, so that a step's cost does not grow with their length."""

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._groups: dict[object, _Group] = {}
        self._keys: dict[str, object] = {}
        self.places: dict[str, _Place] = {}
        self.head, self.at_capacity = EMPTY_HEAD, 0

    def refresh(self) -> None:
        assert self._committer.ledger
        if self.head == EMPTY_HEAD:
            head = self._committer.head()  # entries that come meanwhile are applied again, which is harmless
            for entry in self._committer.backlog().entries.values():
                self._apply(entry)
            self.head = head
        while page := self._committer.ledger.page(self.head, PAGE_ENTRIES):
            for entry in page:
                self._apply(entry)
            self.head = page[-1].head
            if len(page) < PAGE_ENTRIES:
                break

    def with_room(self, pool: AdjusterPool, caseloads: Caseloads) -> Iterator[_Place]:
        """Yield, in order, the claims at capacity that an adjuster could now take."""

        def up_to(places: Collection[_Place], authority: float) -> Iterator[_Place]:
            return (place for place in places if place.estimate <= authority)

        has_room = caseloads.below_capacity & caseloads.below_daily_limit
        fitting = []
        for group in self._groups.values():
            if group.queue == AT_CAPACITY and len(limits := pool.authority[group.qualified(pool) & has_room]):
                fitting.append(up_to(group.places, limits.max().item()))
        yield from heapq.merge(*fitting)

    def outdated(self, pool: AdjusterPool, caseloads: Caseloads) -> Iterator[_Place]:
        """Yield the claims to try because they were queued under other facts, or for want of an answer."""
        for group in self._groups.values():
            if group.checked is not pool or group.queue == FACTS_UNAVAILABLE or group.screening.unscreened:
                group.checked = pool
                yield from group.outdated(pool, caseloads)

    def _apply(self, entry: Entry) -> None:
        if place := self.places.pop(entry.claim_id, None):
            group = self._groups[key := self._keys.pop(entry.claim_id)]
            del group.places[bisect.bisect_left(group.places, place)]
            self.at_capacity -= group.queue == AT_CAPACITY
            if not group.places:
                del self._groups[key]
        if entry.shortfall:
            claim, key = (
                Claim.from_json(entry.claim),
                (ClaimRow.of(entry).needs, entry.unscreened, entry.shortfall),
            )
            group = self._groups[key] = self._groups.get(key) or _Group(claim, entry)
            bisect.insort(group.places, place := _Place(*claim.priority(), claim.estimate or 0))
            self.places[entry.claim_id], self._keys[entry.claim_id], group.checked = place, key, None
            self.at_capacity += entry.queue == AT_CAPACITY


def audit_fields(entry: Entry) -> dict[str, object]:
    """Return what a log may say of an entry: ids only, and nothing that a person typed about the claim."""
    return {name: getattr(entry, name) for name in ("entry", "action", "claim_id", "adjuster_id", "queue")}
