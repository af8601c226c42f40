"""The one committer: it decides claims in order against the running load, and records them."""

import contextlib
from collections.abc import Collection, Sequence
from datetime import date

from seriatim.assignment.book import Book, screening_of, with_earlier_conflicts
from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.entries import Entry, now
from seriatim.assignment.ledger.store import Ledger
from seriatim.assignment.lookups import Findings
from seriatim.assignment.selection import FACTS_UNAVAILABLE, Decision, Pool, lacking, select
from seriatim.assignment.snapshot import Screening
from seriatim.assignment.spelling import near_misses
from seriatim.errors import InputError


class Router:
    def __init__(self, ledger: Ledger | None, submitted: Sequence[Claim], dry_run: bool) -> None:
        """Reads the whole ledger, so that nothing is decided on one that does not verify."""
        self._ledger, self._dry_run = ledger, dry_run
        self._submitted = {claim.claim_id for claim in submitted}
        self._carried: dict[str, Entry] = {}
        self.book = Book(lambda claim_id: claim_id in self._submitted or claim_id in self._carried)
        if ledger:
            ledger.published()  # if published entries were cut off, their claims would get a second owner
            self.book.read(ledger.entries())
        self._carried = {e.claim_id: e for e in self.book.waiting() if e.claim_id not in self._submitted}
        self.pool: Pool | None = None
        self.assigned = self.failed_lookups = 0

    def changes(self, claim: Claim) -> list[str]:
        """Where a claim differs from the one that its owner was chosen for."""
        if not self.has_owner(claim.claim_id):
            return []
        entry = self.book.latest[claim.claim_id]
        recorded = Claim.from_json(entry.claim)
        if entry.round > 1:  # it may have kept an earlier time from its wait in a queue
            claim = claim._replace(reported_at=min(claim.reported_at, recorded.reported_at))
        return [field for field, was, new in zip(Claim._fields, recorded, claim, strict=True) if was != new]

    def has_owner(self, claim_id: str) -> bool:
        return claim_id in self.book.latest and not self.book.latest[claim_id].queue

    def respelt(self) -> dict[str, str]:
        """Map each new id to a recorded one that it resembles. A batch with both shows that they differ."""
        recorded = self.book.claim_ids
        return near_misses(self._submitted - recorded, recorded - self._submitted)

    def undecided(self, claims: Collection[Claim], day: date) -> list[Claim]:
        """New and queued claims, most urgent first. Sending one again does not make it younger."""
        pending = {entry.claim_id: Claim.from_json(entry.claim) for entry in self.book.waiting()}
        for claim in claims:
            if waiting := pending.get(claim.claim_id):
                pending[claim.claim_id] = claim._replace(
                    reported_at=min(claim.reported_at, waiting.reported_at)
                )
            elif claim.claim_id not in self.book.latest:
                pending[claim.claim_id] = claim
        for claim in pending.values():
            require_reported(claim, day)
        return sorted(pending.values(), key=Claim.urgency)

    def commit(self, block: Sequence[Findings]) -> None:
        """One transaction. Under its lock, other routers' entries are counted before anything is decided."""
        ledger, recorded_at = None if self._dry_run else self._ledger, now()
        if self.pool is None:
            self.pool = next((findings.pool for findings in block if findings.pool), None)
            if self.pool and self._ledger:
                self.book.check_roster(self.pool, self._ledger)
        documents = self.pool.snapshot.documents if self.pool else {}
        with ledger.database.writing() if ledger else contextlib.nullcontext() as connection:
            self.book.read(ledger.entries(self.book.head, connection) if ledger else ())
            entries = [entry for findings in block if (entry := self._decide(findings, recorded_at))]
            if ledger and connection and entries:
                ledger.append(connection, entries, documents)

    def outcomes(self, claims: Collection[Claim]) -> list[Entry]:
        """Every claim sent, and each claim from an earlier queue that has now found an owner."""
        latest = self.book.latest
        freed = [Claim.from_json(latest[id].claim) for id in self._carried if latest[id].adjuster_id]
        return [latest[claim.claim_id] for claim in sorted([*claims, *freed], key=Claim.urgency)]

    def _decide(self, findings: Findings, recorded_at: str) -> Entry | None:
        claim, pool, screening, failure = findings
        before, carried = self.book.latest.get(claim.claim_id), self._carried.get(claim.claim_id)
        if before and (before.adjuster_id or (carried and before is not carried)):
            return None  # another router, or a manager, got there first
        if before and (carried or pool is None):
            screening = with_earlier_conflicts(screening, before)

        if pool is None:
            self.failed_lookups += 1
            decision = lacking(FACTS_UNAVAILABLE, f"facts from {failure}")
        else:
            decision = select(pool, self.book.load(pool), claim, screening)
            self.assigned += decision.queue is None
        if before and _repeats(before, claim, decision, screening):
            return None
        return self.book.add(claim, decision, screening, pool.snapshot.hash if pool else None, recorded_at)


def require_reported(claim: Claim, day: date) -> None:
    if not claim.is_reported_by(day):
        raise InputError(
            f"The day of assignment, {day}, is before claim {claim.claim_id} on the ledger was reported, on "
            f"{claim.reported_at:%Y-%m-%d}. Licences are judged on the day of assignment, so correct that "
            "day or, if the claim is queued under a wrong date, send it again."
        )


def _repeats(before: Entry, claim: Claim, decision: Decision, screening: Screening) -> bool:
    """A claim that stays in its queue for the same reason adds no entry, however often it is tried."""
    return (
        (before.queue, before.rationale) == (decision.queue, decision.rationale)
        and Claim.from_json(before.claim) == claim
        and screening_of(before) == screening
    )
