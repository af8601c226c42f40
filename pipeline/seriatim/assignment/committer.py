"""A single committer decides claims in order against the running load, and writes their entries."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import date

from seriatim.assignment import selection
from seriatim.assignment.facts import Claim
from seriatim.assignment.ledger import Ledger, LedgerState
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import Entry, canonical_json, encode_snapshot, timestamp
from seriatim.assignment.selection import FACTS_UNAVAILABLE, AdjusterPool, Decision, apply_rules, select
from seriatim.errors import InputError, RunError


class Committer:
    """Decide the claims that were submitted, and the backlog of queued claims that were not.

    `ledger` is None only in a dry run for a ledger that does not exist yet.
    """

    def __init__(self, ledger: Ledger | None, state: LedgerState, submitted: list[Claim], dry_run: bool):
        self._ledger, self._state, self._submitted, self._dry_run = ledger, state, submitted, dry_run
        ids = {claim.claim_id for claim in submitted}
        self._backlog = {entry.claim_id: entry for entry in state.queued() if entry.claim_id not in ids}
        state.tracked.update(self._backlog)
        self._snapshot_hash, self._documents = "", dict[str, str]()
        self._recorded_at = ""
        self.pool: AdjusterPool | None = None
        self.assigned = self.failed_lookups = 0

    def pending(self, day: date) -> list[Claim]:
        """Return the new and the queued claims, in the order of decision."""
        pending = {entry.claim_id: Claim.from_json(entry.claim) for entry in self._state.queued()}
        for claim in self._submitted:
            if earlier := pending.get(claim.claim_id):  # it keeps its place in the queue
                reported_at = min(claim.reported_at, earlier.reported_at)
                pending[claim.claim_id] = claim._replace(reported_at=reported_at)
            elif claim.claim_id not in self._state.latest:
                pending[claim.claim_id] = claim
        for claim in pending.values():
            require_reported(claim, day)
        return sorted(pending.values(), key=Claim.priority)

    def commit(self, group: Sequence[ClaimFacts]) -> None:
        """Decide a group of claims in order, and record them in one transaction."""
        if self.pool is None and (pool := next((facts.pool for facts in group if facts.pool), None)):
            self._use_pool(pool)
        with self._transaction() as entries:
            entries += [entry for facts in group if (entry := self._decide(facts))]

    def reassign(self, facts: ClaimFacts, adjuster_id: str, by: str, reason: str) -> Entry:
        """Record a manager's choice of owner, unless a licence or conflict rule forbids it."""
        current = self._state.latest[facts.claim.claim_id]
        facts = _with_earlier_conflicts(facts, current)
        claim, pool, screening, failure = facts
        if pool is None:
            raise RunError(f"Claim {claim.claim_id} was not moved, because a look-up failed ({failure}).")
        if adjuster_id not in pool.index:
            raise InputError(f"{adjuster_id} is not on the roster.")
        self._use_pool(pool)
        index = pool.index[adjuster_id]
        with self._transaction() as entries:
            if self._state.latest[claim.claim_id] is not current:
                raise RunError(f"Someone else has just decided claim {claim.claim_id}. Look at it again.")
            eligibility = apply_rules(pool, self._state.load(pool), claim, screening)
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
            entries.append(self._add_entry(facts, Decision(adjuster_id, None, rationale), by))
        return entries[0]

    def outcomes(self) -> list[Entry]:
        """Return the latest entry of each submitted claim, and of each in the backlog that found an owner."""
        latest = self._state.latest
        cleared = [Claim.from_json(latest[id].claim) for id in self._backlog if latest[id].adjuster_id]
        return [latest[claim.claim_id] for claim in sorted([*self._submitted, *cleared], key=Claim.priority)]

    def _use_pool(self, pool: AdjusterPool) -> None:
        if self._ledger:
            self._state.check_roster(pool, self._ledger)
        self.pool = pool
        self._snapshot_hash, self._documents = encode_snapshot(pool.snapshot)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[list[Entry]]:
        """Lock the ledger, apply what other processes have written, and yield a list of entries to append."""
        entries: list[Entry] = []
        self._recorded_at = timestamp()
        if self._dry_run or self._ledger is None:
            yield entries
            return
        with self._ledger.write_transaction() as connection:
            for entry in self._ledger.entries(self._state.head, connection):
                self._state.apply(entry)
            yield entries
            if entries:
                self._ledger.append(connection, entries, self._documents)

    def _decide(self, facts: ClaimFacts) -> Entry | None:
        claim_id = facts.claim.claim_id
        previous, backlog_entry = self._state.latest.get(claim_id), self._backlog.get(claim_id)
        if previous and (previous.adjuster_id or (backlog_entry and previous is not backlog_entry)):
            return None  # another batch or a manager has decided it meanwhile
        if previous and (backlog_entry or facts.pool is None):
            facts = _with_earlier_conflicts(facts, previous)

        claim, pool, screening, failure = facts
        if pool is None:
            self.failed_lookups += 1
            decision = selection.queued(FACTS_UNAVAILABLE, f"facts from {failure}")
        else:
            decision = select(pool, self._state.load(pool), claim, screening)
            self.assigned += decision.queue is None
        if (
            previous
            and (previous.queue, previous.rationale) == (decision.queue, decision.rationale)
            and (Claim.from_json(previous.claim), previous.screening) == (claim, screening)
        ):
            return None  # the same claim stays in the same queue for the same reason
        return self._add_entry(facts, decision)

    def _add_entry(self, facts: ClaimFacts, decision: Decision, actor: str | None = None) -> Entry:
        """Make the next entry of the chain, and apply it, so that the next claim sees its load."""
        head, previous = self._state.head, self._state.latest.get(facts.claim.claim_id)
        entry = Entry(
            entry=head.entry + 1,
            recorded_at=self._recorded_at,
            claim_id=facts.claim.claim_id,
            round=previous.round + 1 if previous else 1,
            adjuster_id=decision.adjuster_id,
            queue=decision.queue,
            previous_adjuster_id=previous.adjuster_id if previous else None,
            actor=actor,
            rationale=decision.rationale,
            claim=canonical_json(facts.claim.to_dict()),
            conflicted=canonical_json(facts.screening.conflicted),
            unscreened=canonical_json(facts.screening.unscreened),
            snapshot=self._snapshot_hash if facts.pool else None,
        )
        entry = entry._replace(hash=entry.hash_after(head))
        self._state.apply(entry)
        return entry


def require_reported(claim: Claim, day: date) -> None:
    if not claim.is_reported_by(day):
        raise InputError(
            f"The day of assignment, {day}, is before claim {claim.claim_id} on the ledger was reported, on "
            f"{claim.reported_at:%Y-%m-%d}. Licences are judged on the day of assignment, so correct that "
            "day or, if the claim is queued under a wrong date, send it again."
        )


def _with_earlier_conflicts(facts: ClaimFacts, entry: Entry) -> ClaimFacts:
    """Add the conflicts that an entry records, since today's conflicts file may list only today's claims."""
    conflicted = tuple(sorted({*facts.screening.conflicted, *entry.screening.conflicted}))
    return facts._replace(screening=facts.screening._replace(conflicted=conflicted))
