"""The committer is a ledger's one writer. It decides claims in order, against the running load.

A batch, a live router and each action in a claim's life all write through it.
"""

import contextlib
import copy
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from seriatim.assignment import actions, reports, selection
from seriatim.assignment.facts import Claim, Screening, in_order_of_decision, lookalike_ids, require_reported
from seriatim.assignment.ledger import Ledger
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import ENDINGS, Action, Entry, Head, canonical_json, chain_hash, timestamp
from seriatim.assignment.selection import FACTS_UNAVAILABLE, AdjusterPool, Caseloads, Decision, select
from seriatim.assignment.state import LedgerState, saved_ids_like, upgrade
from seriatim.errors import InputError, RunError

_DETAILS_LOST = "conflicts: the fields that pass through are not stored, so send them again"


class UnknownClaim(InputError):
    """The ledger holds no claim with this id."""


class ClaimConflict(InputError):
    """A claim, or an action on it, contradicts what the ledger holds."""


class Backlog(NamedTuple):
    """Queued claims in the order of decision, and the entry that queued each."""

    claims: list[Claim]
    entries: dict[str, Entry]


class Change(NamedTuple):
    """An action on a claim, which is taken only if `seen` is still the claim's latest entry."""

    action: Action
    facts: ClaimFacts
    seen: Entry | None
    actor: str | None
    note: str
    """The start of the rationale, which says what was done, by whom and why."""
    adjuster_id: str | None = None
    """The new owner, or the adjuster whose conflict is false."""


class Committer:
    """A committer lasts as long as its ledger is open. Its methods block, and any thread may call them.

    Each call first catches up with other processes. A dry run instead keeps its entries in memory, and
    leaves the ledger as it is. `ledger` is None only in a dry run for a ledger that does not exist yet.
    """

    def __init__(self, ledger: Ledger | None, dry_run: bool = False) -> None:
        self.ledger, self._target = ledger, None if dry_run else ledger
        if self._target:
            upgrade(self._target)
        self._state = LedgerState.read(ledger) if ledger else LedgerState(None)
        self._lock = threading.RLock()
        self._snapshot_hashes: WeakKeyDictionary[AdjusterPool, str | None] = WeakKeyDictionary()
        self._details: dict[str, Claim] = {}  # the queued claims whose further fields no ledger may hold
        self._latest: dict[str, Entry] = {}
        self._entries: list[Entry] = []
        self._recorded_at = ""
        self.pool: AdjusterPool | None = None
        """The facts on which a claim was last decided."""
        self.assigned = self.failed_lookups = 0

    def histories(self, claim_ids: Iterable[str]) -> dict[str, list[Entry]]:
        return self.ledger.histories(claim_ids) if self.ledger else {}

    def history(self, claim_id: str) -> list[Entry]:
        """Return a claim's entries, oldest first, or raise UnknownClaim."""
        claim_id = claim_id.encode(errors="replace").decode().replace("\0", "?")  # no database takes these
        if history := self.histories([claim_id]).get(claim_id):
            return history
        advice = f"Did you mean {meant}?" if (meant := self._lookalike(claim_id)) else "Assign it first."
        raise UnknownClaim(f"The ledger holds no claim {claim_id}. {advice}")

    def latest(self, claim_ids: Iterable[str]) -> dict[str, Entry]:
        return {claim_id: history[-1] for claim_id, history in self.histories(claim_ids).items()}

    def head(self) -> Head:
        with self._current() as state:
            return state.head

    def released(self) -> int:
        """Return the number of the last entry, by any process, that freed some capacity."""
        with self._current() as state:
            return state.released

    def ids_like(self, claim_ids: Iterable[str]) -> set[str]:
        if self._target:  # every notice asks this, so it must not wait for the lock
            return saved_ids_like(self._target, claim_ids)
        with self._current() as state:
            return state.ids_like(claim_ids)

    def book(self, adjuster_id: str | None) -> list[str]:
        with self._current() as state:
            return state.book(adjuster_id)

    def has_backlog(self) -> bool:
        with self._current() as state:
            return bool(state.queued(limit=1))

    def summary(self) -> reports.Summary:
        with self._current() as state:
            return reports.summarize_state(state, self.ledger, self.pool)

    def check(self, pool: AdjusterPool) -> Caseloads:
        """Return the adjusters' present caseloads, or raise InputError if this roster would miscount them."""
        with self._current() as state:
            self._check(pool)
            return copy.deepcopy(state.caseloads(pool))

    def admit(self, claim: Claim) -> Entry | None:
        """Return the entry that already answers a notice, or None if the claim must be looked up and decided.

        Raises:
            ClaimConflict: The notice would change a claim that has an owner, or give one a second owner.
        """
        if not (history := self.histories([claim.claim_id]).get(claim.claim_id)):
            if recorded := self._lookalike(claim.claim_id):
                raise ClaimConflict(
                    f"claim_id {claim.claim_id} differs from {recorded} on the ledger only in case, leading "
                    "zeros or punctuation. Write it as the ledger does."
                )
            return None
        latest = history[-1]
        if latest.is_closed or actions.is_superseded(claim, history):
            return latest
        changed = actions.changed_fields(claim, latest)
        if changed and latest.adjuster_id:
            raise ClaimConflict(
                f"Claim {claim.claim_id} has an owner, and its {', '.join(changed)} on the ledger differs. "
                "Amend the claim to change it."
            )
        is_retried = changed or claim.details or latest.queue == FACTS_UNAVAILABLE
        return None if latest.queue and is_retried else latest

    def backlog(self, pool: AdjusterPool | None = None, also: Collection[str] = ()) -> Backlog:
        """Return the queued claims or, given a pool, those whose outcome could change and those in `also`.

        That takes no look-up, because a queued claim keeps its conflicts and a look-up could only add more.
        """
        with self._current() as state:
            rows = state.queued()
        if pool and rows:
            groups = defaultdict(list)
            for row in rows:
                groups[row.needs, row.shortfall].append((row.estimate or 0, row.entry, row.claim_id))
            # If the lowest and highest estimates of a group lack the same thing, so do those between.
            ends = self.latest(end(group)[2] for group in groups.values() for end in (min, max))
            caseloads = self.check(pool)
            stays = {entry.entry for entry in ends.values() if _stays(entry, pool, caseloads)}
            settled = {key for key, group in groups.items() if {min(group)[1], max(group)[1]} <= stays}
            rows = [row for row in rows if (row.needs, row.shortfall) not in settled or row.claim_id in also]
        return self.waiting(row.claim_id for row in rows)

    def waiting(self, claim_ids: Iterable[str]) -> Backlog:
        """Return those of these claims that are queued."""
        entries = {id: entry for id, entry in self.latest(claim_ids).items() if entry.shortfall}
        claims = [self._with_details(Claim.from_json(entry.claim)) for entry in entries.values()]
        return Backlog(in_order_of_decision(claims), entries)

    def commit(self, group: Sequence[ClaimFacts], retried: Mapping[str, Entry] = {}) -> list[Entry]:
        """Decide claims in order, in one transaction, and return the entry that then stands for each.

        A claim that has an owner or is closed stays as it is. `retried` holds the entries of those claims
        that come from the backlog, and were not sent again.
        """
        with self._transaction([facts.claim.claim_id for facts in group], group):
            return [self._assign(facts, retried.get(facts.claim.claim_id)) for facts in group]

    def change(self, changes: Sequence[Change]) -> list[Entry | None]:
        """Take actions in one transaction, and return each claim's entry, or None if it was not as seen."""
        group = [change.facts for change in changes]
        with self._transaction([facts.claim.claim_id for facts in group], group):
            return [self._change(change) for change in changes]

    def end(
        self,
        action: Action,
        claim_ids: Collection[str],
        actor: str | None,
        note: str,
        only_queued: bool = False,
    ) -> dict[str, Entry]:
        """Close or withdraw claims, and return the entry that then stands for each one on the ledger."""
        with self._transaction(claim_ids, []):
            for entry in list(self._latest.values()):
                if entry.shortfall or (entry.adjuster_id and not only_queued):
                    facts = ClaimFacts(Claim.from_json(entry.claim), None, entry.screening)
                    self._add_entry(facts, Decision(None, ENDINGS[action], note), action, actor)
            return self._latest

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Make this thread's calls one transaction, so that no other writer comes between them."""
        assert self._target
        with self._lock:
            head = self._state.head
            try:
                with self._target.write_transaction():
                    yield
            except BaseException:
                if self._state.head != head:  # a request that is merely refused must not cost a fresh start
                    self._start_again()
                raise

    @contextlib.contextmanager
    def _current(self) -> Iterator[LedgerState]:
        with self._lock:
            if self._target:
                try:
                    self._state.refresh()
                except BaseException:
                    self._start_again()
                    raise
            yield self._state

    @contextlib.contextmanager
    def _transaction(self, claim_ids: Iterable[str], group: Sequence[ClaimFacts]) -> Iterator[None]:
        """Lock the ledger, read what these claims need, and afterwards write the entries that were added."""
        ledger = self._target
        with self._lock:
            self._entries = []
            try:
                with (
                    ledger.write_transaction() if ledger else contextlib.nullcontext(),
                    self._current() as state,
                ):
                    self._latest, self._recorded_at = self.latest(claim_ids), timestamp()
                    state.read_related(facts.claim for facts in group)
                    for pool in dict.fromkeys(facts.pool for facts in group if facts.pool):
                        self._check(pool)
                    yield
                    if ledger and self._entries:
                        ledger.append(self._entries, state.snapshots.unsaved)
                        state.snapshots.unsaved.clear()
                        state.save()
            except BaseException:
                if ledger and self._entries:
                    self._start_again()
                raise

    def _lookalike(self, claim_id: str) -> str | None:
        return lookalike_ids([claim_id], self.ids_like([claim_id])).get(claim_id)

    def _start_again(self) -> None:
        """Forget everything, since memory may hold what the ledger does not. The next call reads it."""
        self._state = LedgerState(self.ledger)
        self._snapshot_hashes.clear()

    def _check(self, pool: AdjusterPool) -> None:
        if pool not in self._snapshot_hashes:
            self._state.check_roster(pool)
            self._state.caseloads(pool)  # this refuses a roster that is ahead of the ledger
            self._snapshot_hashes[pool] = None
        self.pool = pool

    def _assign(self, facts: ClaimFacts, retried: Entry | None) -> Entry:
        if previous := self._latest.get(facts.claim.claim_id):
            if not previous.shortfall or retried not in (None, previous):
                return previous  # another process or a manager has dealt with it meanwhile
            earlier = Claim.from_json(previous.claim)
            facts = facts._replace(claim=facts.claim.keeping_place_of(earlier))
            facts = self._carry_over(facts, previous, keep_conflicts=bool(retried) or facts.pool is None)

        claim, pool, screening, failure = facts
        if pool is None:
            self.failed_lookups += 1
            decision = selection.queued(FACTS_UNAVAILABLE, f"facts from {failure}")
        else:
            require_reported(claim, pool.snapshot.on)
            decision = select(pool, self._state.caseloads(pool, claim), claim, screening)
            self.assigned += decision.queue is None
        if (
            previous
            and decision == selection.queued(str(previous.queue), str(previous.shortfall))
            and previous.screening == screening
            and not claim.differences(earlier)
        ):
            self._keep_details(claim, previous)
            return previous  # the same claim stays in the same queue for the same reason
        return self._add_entry(facts, decision, Action.ASSIGN, None)

    def _change(self, change: Change) -> Entry | None:
        action, facts, previous, actor, note, adjuster_id = change
        if self._latest.get(facts.claim.claim_id) != previous:
            return None
        if previous:
            cleared = [str(adjuster_id)] if action == Action.CLEAR_CONFLICT else []
            facts = self._carry_over(facts, previous, keep_conflicts=True, cleared=cleared)
        claim, pool, screening, failure = facts
        if pool is None:
            raise RunError(f"Claim {claim.claim_id} was not moved or changed: a look-up failed ({failure}).")
        require_reported(claim, pool.snapshot.on)
        caseloads = self._state.caseloads(pool, claim)
        if previous and action not in (Action.REASSIGN, Action.IMPORT):
            decision = actions.decide(action, previous, pool, caseloads, claim, screening)
        else:
            decision = actions.by_hand(action, str(adjuster_id), pool, caseloads, claim, screening)
        if previous and action == Action.REROUTE:
            # A claim is better with an owner who may keep it than in a queue, which would hand it back.
            must_move = actions.owner_problems(str(previous.adjuster_id), pool, claim, screening)
            if decision.queue and not must_move:
                return previous
        return self._add_entry(
            facts, decision._replace(rationale=f"{note}; {decision.rationale}"), action, actor
        )

    def _carry_over(
        self, facts: ClaimFacts, previous: Entry, keep_conflicts: bool, cleared: Collection[str] = ()
    ) -> ClaimFacts:
        """Combine a look-up with the ledger's conflicts, since today's file may list only today's claims."""
        claim, pool, (conflicted, unscreened, _), _ = facts
        before = previous.screening
        if claim.details_hash == Claim.from_json(previous.claim).details_hash:  # else the parties may differ
            cleared = {*cleared, *before.cleared}
        barred = {*conflicted, *(before.conflicted if keep_conflicts else ())}.difference(cleared)
        if pool and claim.details_hash and not claim.details:
            # The look-up lacked the further fields, so it cannot clear anyone who was not screened with them.
            if (screened := self._screened_with_details(claim)) is None:
                facts = facts._replace(pool=None, failure=_DETAILS_LOST)
            else:
                unscreened = tuple(sorted({*unscreened, *(pool.index.keys() - screened)} - barred))
        return facts._replace(screening=Screening(tuple(sorted(barred)), unscreened, tuple(sorted(cleared))))

    def _screened_with_details(self, claim: Claim) -> set[str] | None:
        for entry in reversed(self.histories([claim.claim_id]).get(claim.claim_id, [])):
            if entry.snapshot and Claim.from_json(entry.claim).details_hash == claim.details_hash:
                roster = self._state.snapshots.facts(entry.snapshot, "skills")
                return {adjuster.adjuster_id for adjuster in roster}.difference(entry.screening.unscreened)
        return None

    def _add_entry(self, facts: ClaimFacts, decision: Decision, action: Action, actor: str | None) -> Entry:
        """Make the next entry of the chain, and apply it, so that the next claim sees its load."""
        state, (claim, pool, screening, _) = self._state, facts
        snapshot = self._snapshot_hashes[pool] if pool else None
        if pool and not snapshot:
            snapshot = self._snapshot_hashes[pool] = state.snapshots.write(pool.snapshot, state.last_snapshot)
        stored, previous = claim.to_stored(), self._latest.get(claim.claim_id)
        if action not in (Action.ASSIGN, Action.REASSIGN):
            stored["action"] = action
        if screening.cleared:
            stored["cleared"] = screening.cleared
        cells = (
            state.head.entry + 1,
            self._recorded_at,
            claim.claim_id,
            previous.round + 1 if previous else 1,
            decision.adjuster_id,
            decision.queue,
            previous.adjuster_id if previous else None,
            actor,
            decision.rationale,
            to_json(stored, ensure_ascii=True).decode(),
            canonical_json(screening.conflicted) if screening.conflicted else "[]",
            canonical_json(screening.unscreened) if screening.unscreened else "[]",
            snapshot,
        )
        self._latest[claim.claim_id] = entry = Entry(*cells, chain_hash(state.head, cells))
        self._entries.append(entry)
        state.apply(entry)
        if claim.details_hash:
            self._keep_details(claim, entry)
        return entry

    def _keep_details(self, claim: Claim, entry: Entry) -> None:
        if not entry.shortfall:
            self._details.pop(claim.claim_id, None)
        elif claim.details:
            self._details[claim.claim_id] = claim

    def _with_details(self, claim: Claim) -> Claim:
        kept = self._details.get(claim.claim_id)
        return (
            claim._replace(details=kept.details)
            if kept and kept.details_hash == claim.details_hash
            else claim
        )


def _stays(entry: Entry, pool: AdjusterPool, caseloads: Caseloads) -> bool:
    decision = select(pool, caseloads, Claim.from_json(entry.claim), Screening(entry.screening.conflicted))
    return decision == selection.queued(str(entry.queue), str(entry.shortfall))
