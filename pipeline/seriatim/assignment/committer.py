"""The single committer: it decides claims in order against the running load, and writes their entries."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import date

from seriatim.assignment.facts import Claim, Screening
from seriatim.assignment.ledger import Ledger
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import Entry, StoredSnapshot, encode_snapshot, timestamp
from seriatim.assignment.selection import (
    FACTS_UNAVAILABLE,
    AdjusterPool,
    Decision,
    check_eligibility,
    queued,
    select,
)
from seriatim.assignment.state import LedgerState
from seriatim.errors import InputError, RunError


class Committer:
    """A committer decides the claims that were submitted, and the backlog of queued claims that were not.

    `ledger` is None only in a dry run for a ledger that does not exist yet.
    """

    def __init__(
        self, ledger: Ledger | None, state: LedgerState, submitted: Sequence[Claim], dry_run: bool = False
    ) -> None:
        self._ledger, self._state, self._submitted, self._dry_run = ledger, state, submitted, dry_run
        submitted_ids = {claim.claim_id for claim in submitted}
        self._backlog = {
            entry.claim_id: entry for entry in state.queued() if entry.claim_id not in submitted_ids
        }
        state.tracked.update(self._backlog)
        self._snapshot = StoredSnapshot("", {})
        self.pool: AdjusterPool | None = None
        self.assigned = self.failed_lookups = 0

    def pending(self, day: date) -> list[Claim]:
        """Return the new and the queued claims, in the order of decision."""
        pending = {entry.claim_id: Claim.from_json(entry.claim) for entry in self._state.queued()}
        for claim in self._submitted:
            if earlier := pending.get(claim.claim_id):  # it keeps its place in the queue
                pending[claim.claim_id] = claim._replace(
                    reported_at=min(claim.reported_at, earlier.reported_at)
                )
            elif claim.claim_id not in self._state.latest:
                pending[claim.claim_id] = claim
        for claim in pending.values():
            require_reported(claim, day)
        return sorted(pending.values(), key=Claim.priority)

    def commit(self, group: Sequence[ClaimFacts]) -> None:
        """Decide a group of claims in order, and record them in one transaction."""
        recorded_at = timestamp()
        if self.pool is None and (pool := next((facts.pool for facts in group if facts.pool), None)):
            self._use_pool(pool)
        with self._transaction() as entries:
            entries += [entry for facts in group if (entry := self._decide(facts, recorded_at))]

    def reassign(self, facts: ClaimFacts, adjuster_id: str, by: str, reason: str) -> Entry:
        """Record a manager's choice of owner, unless a licence or conflict rule forbids it."""
        claim, pool, screening, failure = facts
        if pool is None:
            raise RunError(f"Claim {claim.claim_id} was not moved, because a look-up failed ({failure}).")
        if adjuster_id not in pool.index:
            raise InputError(f"{adjuster_id} is not on the roster.")
        self._use_pool(pool)
        current, index = self._state.latest[claim.claim_id], pool.index[adjuster_id]
        screening = _with_earlier_conflicts(screening, current)
        with self._transaction() as entries:
            if self._state.latest[claim.claim_id] is not current:
                raise RunError(f"Someone else has just decided claim {claim.claim_id}. Look at it again.")
            eligibility = check_eligibility(pool, self._state.load(pool), claim, screening)
            failures = ", ".join(eligibility.failures(index))
            if not eligibility.lawful[index]:
                raise InputError(
                    f"{adjuster_id} cannot have claim {claim.claim_id} ({claim.loss_state}) "
                    f"on {pool.snapshot.on}: {failures}. Licence and conflict rules cannot be overridden."
                )
            rationale = (
                f"Moved from {current.adjuster_id or current.queue} by {by}: {reason}; "
                + pool.describe_license(claim, adjuster_id)
                + (f"; overrides: {failures}" if failures else "")
            )
            decision = Decision(adjuster_id, None, rationale)
            entries.append(
                self._state.add_entry(claim, decision, screening, self._snapshot.hash, timestamp(), by)
            )
        return entries[0]

    def outcomes(self) -> list[Entry]:
        """Return the latest entry of each submitted claim, and of each in the backlog that found an owner."""
        latest = self._state.latest
        cleared = [Claim.from_json(latest[id].claim) for id in self._backlog if latest[id].adjuster_id]
        return [latest[claim.claim_id] for claim in sorted([*self._submitted, *cleared], key=Claim.priority)]

    def _use_pool(self, pool: AdjusterPool) -> None:
        if self._ledger:
            self._state.check_roster(pool, self._ledger)
        self.pool, self._snapshot = pool, encode_snapshot(pool.snapshot)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[list[Entry]]:
        """Lock the ledger, apply what other processes have written, and yield a list of entries to append."""
        entries: list[Entry] = []
        if self._dry_run or self._ledger is None:
            yield entries
            return
        with self._ledger.write_transaction() as connection:
            for entry in self._ledger.entries(self._state.head, connection):
                self._state.apply(entry)
            yield entries
            if entries:
                self._ledger.append(connection, entries, self._snapshot.documents)

    def _decide(self, facts: ClaimFacts, recorded_at: str) -> Entry | None:
        """Return the claim's new entry, or None if it needs none."""
        claim, pool, screening, failure = facts
        previous, in_backlog = self._state.latest.get(claim.claim_id), self._backlog.get(claim.claim_id)
        if previous and (previous.adjuster_id or (in_backlog and previous is not in_backlog)):
            return None  # another batch or a manager has decided it meanwhile
        if previous and (in_backlog or pool is None):
            screening = _with_earlier_conflicts(screening, previous)

        if pool is None:
            self.failed_lookups += 1
            decision = queued(FACTS_UNAVAILABLE, f"facts from {failure}")
        else:
            decision = select(pool, self._state.load(pool), claim, screening)
            self.assigned += decision.queue is None
        if previous and _is_unchanged(previous, claim, decision, screening):
            return None
        snapshot_hash = self._snapshot.hash if pool else None
        return self._state.add_entry(claim, decision, screening, snapshot_hash, recorded_at)


def require_reported(claim: Claim, day: date) -> None:
    if not claim.is_reported_by(day):
        raise InputError(
            f"The day of assignment, {day}, is before claim {claim.claim_id} on the ledger was reported, on "
            f"{claim.reported_at:%Y-%m-%d}. Licences are judged on the day of assignment, so correct that "
            "day or, if the claim is queued under a wrong date, send it again."
        )


def _with_earlier_conflicts(screening: Screening, entry: Entry) -> Screening:
    """Add the conflicts that an entry records, since today's conflicts file may list only today's claims."""
    return screening._replace(conflicted=tuple(sorted({*screening.conflicted, *entry.screening.conflicted})))


def _is_unchanged(previous: Entry, claim: Claim, decision: Decision, screening: Screening) -> bool:
    """Return whether the same claim stays in the same queue for the same reason."""
    return (
        (previous.queue, previous.rationale) == (decision.queue, decision.rationale)
        and Claim.from_json(previous.claim) == claim
        and previous.screening == screening
    )
