"""What a ledger's entries add up to: each claim's standing and each adjuster's load."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.entries import START, Entry, canonical
from seriatim.assignment.ledger.store import Ledger
from seriatim.assignment.selection import Decision, Numbers, Pool
from seriatim.assignment.snapshot import Screening, Snapshot
from seriatim.assignment.spelling import near_misses
from seriatim.errors import InputError


class Book:
    """Holds the latest entry of every waiting claim, and of the owned claims that it is asked to follow."""

    def __init__(self, follows: Callable[[str], bool] = lambda claim_id: False) -> None:
        self.follows = follows
        self.head = START
        self.latest: dict[str, Entry] = {}
        self.snapshot: str | None = None  # the newest facts that were used
        self.owned = 0
        self.claim_ids: set[str] = set()
        self._assigned_on: dict[str, str] = {}  # the facts of each adjuster's latest assignment
        self._gained: dict[str, list[int]] = defaultdict(list)
        self._lost: dict[str, list[int]] = defaultdict(list)
        self._pool: Pool | None = None
        self._load: Numbers = np.zeros(0, dtype=np.int64)

    def read(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.note(entry)

    def note(self, entry: Entry) -> None:
        self.head = entry.head
        self.snapshot = entry.snapshot or self.snapshot
        self.claim_ids.add(entry.claim_id)
        if entry.adjuster_id and entry.snapshot:
            self._assigned_on[entry.adjuster_id] = entry.snapshot
        if entry.queue or self.follows(entry.claim_id):
            self.latest[entry.claim_id] = entry
        else:
            self.latest.pop(entry.claim_id, None)
        for adjuster_id, moves in (entry.adjuster_id, self._gained), (entry.previous_adjuster_id, self._lost):
            if adjuster_id:
                moves[adjuster_id].append(entry.entry)
                self._recount(adjuster_id)
        self.owned += bool(entry.adjuster_id) - bool(entry.previous_adjuster_id)

    def add(
        self,
        claim: Claim,
        decision: Decision,
        screening: Screening,
        snapshot: str | None,
        recorded_at: str,
        actor: str | None = None,
    ) -> Entry:
        """The next entry of the chain, already counted. The caller stores it, or drops the book."""
        before = self.latest.get(claim.claim_id)
        entry = Entry(
            entry=self.head.entry + 1,
            recorded_at=recorded_at,
            claim_id=claim.claim_id,
            round=before.round + 1 if before else 1,
            adjuster_id=decision.adjuster_id,
            queue=decision.queue,
            previous_adjuster_id=before.adjuster_id if before else None,
            actor=actor,
            rationale=decision.rationale,
            claim=canonical(claim.document()),
            conflicted=canonical(screening.conflicted),
            unscreened=canonical(screening.unscreened),
            snapshot=snapshot,
        )
        entry = entry._replace(hash=entry.hash_after(self.head))
        self.note(entry)
        return entry

    def waiting(self) -> list[Entry]:
        return [entry for entry in self.latest.values() if entry.queue]

    def load(self, pool: Pool) -> Numbers:
        """`open_claims`, plus the entries that the workload source has not counted yet."""
        if pool is not self._pool:
            for workload in pool.workloads.values():
                if workload.counted_through > self.head.entry:
                    raise InputError(
                        f"Adjuster {workload.adjuster_id} has ledger_through {workload.ledger_through}, but "
                        f"the ledger ends at entry {self.head.entry}. Use the ledger that the roster was "
                        "refreshed from, or the entry that `seriatim ledger summary` gives."
                    )
            self._pool, self._load = pool, np.zeros(len(pool.ids), dtype=np.int64)
            for adjuster_id in pool.workloads:
                self._recount(adjuster_id)
        return self._load

    def check_roster(self, pool: Pool, ledger: Ledger) -> None:
        """Refuse a roster under which the ledger's assignments would be counted twice, or not at all."""
        stored = cache(
            lambda hash: {w.adjuster_id: w for w in Snapshot.stored(hash, ledger.document).workloads}
        )
        if problems := [
            f"The roster has adjuster {new}, but the ledger has {old}. Write the id as the ledger does."
            for old, new in near_misses(self._assigned_on.keys(), pool.place.keys()).items()
            if new not in stored(self._assigned_on[old])  # two ids on one roster belong to two people
        ]:
            raise InputError(*problems[:10])

        unmarked = {id: now for id, now in pool.workloads.items() if now.ledger_through is None}
        if unmarked.keys().isdisjoint(self._assigned_on):
            return
        for id, now in unmarked.items():
            before = stored(self.snapshot).get(id) or stored(self._assigned_on.get(id, self.snapshot)).get(id)
            if before and (before.open_claims != now.open_claims or before.counted_through):
                raise InputError(
                    f"The workload has changed since the last batch (adjuster {id} had open_claims "
                    f"{before.open_claims} through entry {before.counted_through}, and now has "
                    f"{now.open_claims}), but it gives no ledger_through, so claims could be counted twice. "
                    f"Set ledger_through to the last entry that open_claims includes: {self.head.entry} if "
                    "it includes every assignment so far, or 0 if it includes none."
                )

    def _recount(self, adjuster_id: str) -> None:
        if self._pool and (workload := self._pool.workloads.get(adjuster_id)):
            gained, lost = (
                len(moves[adjuster_id]) - bisect_right(moves[adjuster_id], workload.counted_through)
                for moves in (self._gained, self._lost)
            )
            self._load[self._pool.place[adjuster_id]] = max(workload.open_claims + gained - lost, 0)


def screening_of(entry: Entry) -> Screening:
    return Screening(tuple(json.loads(entry.conflicted)), tuple(json.loads(entry.unscreened)))


def with_earlier_conflicts(screening: Screening, entry: Entry) -> Screening:
    """Today's conflicts file may list only today's claims, so its silence clears no older conflict."""
    return screening._replace(
        conflicted=tuple(sorted({*screening.conflicted, *json.loads(entry.conflicted)}))
    )
