"""The state that a ledger's entries add up to: each claim's owner or queue, and each adjuster's load."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Self

import numpy as np

from seriatim.assignment.facts import AdjusterWorkload, Claim, Screening
from seriatim.assignment.ledger import Ledger
from seriatim.assignment.schema import EMPTY_HEAD, Entry, canonical_json
from seriatim.assignment.selection import AdjusterPool, Decision, Integers
from seriatim.assignment.tables import lookalike_ids
from seriatim.errors import InputError


class LedgerState:
    """The state is built by applying a ledger's entries in order.

    To save memory, `latest` holds a claim's newest entry only if the claim is queued or is in `tracked`.
    """

    def __init__(self, tracked: Iterable[str] = ()) -> None:
        self.tracked = set(tracked)
        self.head = EMPTY_HEAD
        self.latest: dict[str, Entry] = {}
        self.claim_ids: set[str] = set()
        self.owned = 0
        self.last_snapshot: str | None = None
        # For each adjuster, these hold the snapshot of their last assignment, and the numbers of the entries
        # that gave them a claim or took one away.
        self._last_assigned_on: dict[str, str] = {}
        self._gained: dict[str, list[int]] = defaultdict(list)
        self._lost: dict[str, list[int]] = defaultdict(list)
        # The load is kept up to date for the pool that was last asked about.
        self._pool: AdjusterPool | None = None
        self._load: Integers = np.zeros(0, dtype=np.int64)

    @classmethod
    def read(cls, ledger: Ledger, tracked: Iterable[str] = ()) -> Self:
        """Read and check the whole chain, so that nothing is built on a ledger that is broken."""
        ledger.published_head()  # if published entries were deleted, their claims would get a second owner
        state = cls(tracked)
        for entry in ledger.entries():
            state.apply(entry)
        if state.last_snapshot:
            ledger.require_known_rules(state.last_snapshot)
        return state

    def apply(self, entry: Entry) -> None:
        self.head = entry.head
        self.last_snapshot = entry.snapshot or self.last_snapshot
        self.claim_ids.add(entry.claim_id)
        if entry.adjuster_id and entry.snapshot:
            self._last_assigned_on[entry.adjuster_id] = entry.snapshot
        if entry.queue or entry.claim_id in self.tracked:
            self.latest[entry.claim_id] = entry
        else:
            self.latest.pop(entry.claim_id, None)
        for adjuster_id, moves in (entry.adjuster_id, self._gained), (entry.previous_adjuster_id, self._lost):
            if adjuster_id:
                moves[adjuster_id].append(entry.entry)
                self._update_load(adjuster_id)
        self.owned += bool(entry.adjuster_id) - bool(entry.previous_adjuster_id)

    def add_entry(
        self,
        claim: Claim,
        decision: Decision,
        screening: Screening,
        snapshot_hash: str | None,
        recorded_at: str,
        actor: str | None = None,
    ) -> Entry:
        """Make the next entry of the chain, and apply it. The caller must store it, or discard this state."""
        previous = self.latest.get(claim.claim_id)
        entry = Entry(
            entry=self.head.entry + 1,
            recorded_at=recorded_at,
            claim_id=claim.claim_id,
            round=previous.round + 1 if previous else 1,
            adjuster_id=decision.adjuster_id,
            queue=decision.queue,
            previous_adjuster_id=previous.adjuster_id if previous else None,
            actor=actor,
            rationale=decision.rationale,
            claim=canonical_json(claim.to_dict()),
            conflicted=canonical_json(screening.conflicted),
            unscreened=canonical_json(screening.unscreened),
            snapshot=snapshot_hash,
        )
        entry = entry._replace(hash=entry.hash_after(self.head))
        self.apply(entry)
        return entry

    def queued(self) -> list[Entry]:
        return [entry for entry in self.latest.values() if entry.queue]

    def has_owner(self, claim_id: str) -> bool:
        return claim_id in self.latest and not self.latest[claim_id].queue

    def load(self, pool: AdjusterPool) -> Integers:
        """Return each adjuster's `open_claims`, adjusted for the entries after their `ledger_through`."""
        if pool is not self._pool:
            for workload in pool.workloads.values():
                if (workload.ledger_through or 0) > self.head.entry:
                    raise InputError(
                        f"Adjuster {workload.adjuster_id} has ledger_through {workload.ledger_through}, but "
                        f"the ledger ends at entry {self.head.entry}. Use the ledger that the roster was "
                        "refreshed from, or the entry that `seriatim ledger summary` gives."
                    )
            self._pool, self._load = pool, np.zeros(len(pool.ids), dtype=np.int64)
            for adjuster_id in pool.workloads:
                self._update_load(adjuster_id)
        return self._load

    def check_roster(self, pool: AdjusterPool, ledger: Ledger) -> None:
        """Refuse a roster under which the ledger's assignments would be counted twice, or not at all."""

        @cache
        def workloads_in(snapshot_hash: str) -> dict[str, AdjusterWorkload]:
            return {workload.adjuster_id: workload for workload in ledger.snapshot(snapshot_hash).workloads}

        assigned_on = self._last_assigned_on
        if problems := [
            f"The roster has adjuster {new}, but the ledger has {old}. Write the id as the ledger does."
            for old, new in lookalike_ids(assigned_on.keys(), pool.index.keys()).items()
            if new not in workloads_in(assigned_on[old])  # two ids on one roster belong to two people
        ]:
            raise InputError(*problems[:10])

        unmarked = {id: now for id, now in pool.workloads.items() if now.ledger_through is None}
        if not (last := self.last_snapshot) or unmarked.keys().isdisjoint(assigned_on):
            return
        for id, now in unmarked.items():
            before = workloads_in(last).get(id) or workloads_in(assigned_on.get(id, last)).get(id)
            if before and (before.open_claims != now.open_claims or before.ledger_through):
                raise InputError(
                    f"The workload has changed since the last batch (adjuster {id} had open_claims "
                    f"{before.open_claims} through entry {before.ledger_through or 0}, and now has "
                    f"{now.open_claims}), but it gives no ledger_through, so claims could be counted twice. "
                    f"Set ledger_through to the last entry that open_claims includes: {self.head.entry} if "
                    "it includes every assignment so far, or 0 if it includes none."
                )

    def _update_load(self, adjuster_id: str) -> None:
        if self._pool and (workload := self._pool.workloads.get(adjuster_id)):
            gained, lost = (
                len(moves[adjuster_id]) - bisect_right(moves[adjuster_id], workload.ledger_through or 0)
                for moves in (self._gained, self._lost)
            )
            self._load[self._pool.index[adjuster_id]] = max(workload.open_claims + gained - lost, 0)
