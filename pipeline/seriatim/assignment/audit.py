"""Verify a ledger, or explain a decision. Both make every decision again from its stored facts."""

import asyncio
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from seriatim.assignment import actions, selection
from seriatim.assignment.facts import Claim, Snapshot
from seriatim.assignment.ledger import Ledger, open_ledger
from seriatim.assignment.schema import EMPTY_HEAD, ENDINGS, Action, Entry, Head
from seriatim.assignment.selection import (
    FACTS_UNAVAILABLE,
    AdjusterPool,
    Caseloads,
    apply_rules,
    count_missing_skills,
)
from seriatim.assignment.state import LedgerState
from seriatim.display import Exhibit
from seriatim.errors import InputError, listed
from seriatim.io.storage import Location

_CACHED_POOLS = 8  # batches that run at the same time interleave their entries


def verify_ledger(ledger: Location, head: str | None = None) -> Head:
    """Check the chain, replay every decision under its own rules, check the index, and return the head.

    Args:
        ledger: An SQLite file, or a `postgresql://` URL.
        head: A head hash that was printed earlier and kept elsewhere. Only this can show that the chain was
            cut short, or written again from some entry on.

    Raises:
        LedgerBroken: An entry is at fault. The message names the first one.

    Examples:
        >>> from seriatim.assignment import verify_ledger
        >>> verify_ledger("assign-demo/ledger.db").entry
        600
    """
    expected = EMPTY_HEAD.hash if head is None else head.strip().lower()
    last, is_found = EMPTY_HEAD, expected == EMPTY_HEAD.hash
    with open_ledger(ledger) as opened:
        for step in _replay(opened):
            last = step.entry.head
            is_found |= last.hash == expected
    if not is_found:
        raise opened.broken(f"no entry has the hash {expected}, so entries were cut off or written again")
    return last


async def verify_ledger_async(ledger: Location, head: str | None = None) -> Head:
    """Do what `verify_ledger` does, as a coroutine."""
    return await asyncio.to_thread(verify_ledger, ledger, head)


def explain(ledger: Location, claim_id: str, entry: int | None = None) -> "Explanation":
    """Verify the ledger, and return who got a claim, who else was eligible, and why the rest were not.

    Args:
        entry: Explain the decision that stood at this entry. By default, the latest is explained.

    Examples:
        >>> from seriatim.assignment import explain
        >>> why = explain("assign-demo/ledger.db", "C000146")
        >>> why.history[-1].rationale, why.exclusions["A0002"][0]
        ('Lacks a Puerto Rico licensee', 'not licensed')
    """
    claim_id = claim_id.encode(errors="replace").decode()  # a shell can pass bytes that are not text
    history, facts = [], None
    with open_ledger(ledger) as opened:
        for each, pool, caseloads in _replay(opened):
            if each.claim_id == claim_id and (entry is None or each.entry <= entry):
                history.append(each)
                facts = (pool, copy.deepcopy(caseloads)) if pool and caseloads else None
    if not history:
        raise InputError(f"The ledger {opened.name} holds no decision on claim {claim_id}.")
    claim = Claim.from_json(history[-1].claim)
    if facts is None:
        return Explanation(history, claim, None, [], {})

    pool, caseloads = facts
    eligibility = apply_rules(pool, caseloads, claim, history[-1].screening)
    (eligible,) = eligibility.eligible.nonzero()
    load, capacity = caseloads.open[eligible], pool.capacity[eligible]
    missing = count_missing_skills(pool, claim, eligible)
    preferred = [ranks[eligible] for ranks, _ in selection.preferences(pool, caseloads, claim, eligible)]
    order = np.lexsort([eligible, missing, load / capacity, *reversed(preferred)])
    ranking = [
        Candidate(pool.ids[eligible[n]], int(load[n]), int(capacity[n]), int(missing[n])) for n in order
    ]
    exclusions = {id: reasons for id, index in pool.index.items() if (reasons := eligibility.failures(index))}
    if history[-1].adjuster_id == history[-1].previous_adjuster_id:  # an owner needs no room to keep a claim
        exclusions.pop(str(history[-1].adjuster_id), None)
    return Explanation(history, claim, pool.snapshot, ranking, exclusions)


async def explain_async(ledger: Location, claim_id: str, entry: int | None = None) -> "Explanation":
    """Do what `explain` does, as a coroutine."""
    return await asyncio.to_thread(explain, ledger, claim_id, entry)


class Candidate(NamedTuple):
    """An eligible adjuster, with the figures by which they were ranked."""

    adjuster_id: str
    load: int
    capacity: int
    missing_preferred_skills: int


@dataclass(frozen=True, repr=False)
class Explanation:
    """The reasons for the last entry in `history`. `snapshot` is None after a closure or a failed look-up.

    `ranking` lists the eligible adjusters, best first, and `exclusions` the rules that each other one failed.
    """

    history: list[Entry]
    claim: Claim
    snapshot: Snapshot | None
    ranking: list[Candidate]
    exclusions: dict[str, list[str]]

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as plain JSON values."""
        return {
            "claim": self.claim.to_dict(),
            "history": [entry.to_message() | {"actor": entry.actor} for entry in self.history],
            "rules": self.snapshot and self.snapshot.rules,
            "ranking": [candidate._asdict() for candidate in self.ranking],
            "exclusions": self.exclusions,
        }

    def describe(self, limit: int | None = 5) -> str:
        """Return the explanation as text, naming at most `limit` adjusters in each list."""
        return "\n\n".join(map(repr, self._exhibits(limit)))

    def __repr__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        return "".join(exhibit._repr_html_() for exhibit in self._exhibits(5))

    def _exhibits(self, limit: int | None) -> Iterator[Exhibit]:
        rows = [(e.entry, e.recorded_at, e.adjuster_id or e.queue, e.rationale) for e in self.history]
        history = pl.DataFrame(rows, ["entry", "recorded_at", "outcome", "rationale"], orient="row")
        details = [f"{key} {_as_text(key, value)}" for key, value in self.claim.to_dict().items() if value]
        notes = [f"The claim has {', '.join(details[1:])}."]  # the title gives its id
        if snapshot := self.snapshot:
            as_of = f", with licences as of {snapshot.licenses_as_of}" if snapshot.licenses_as_of else ""
            notes.append(
                f"It was decided for {snapshot.on} under version {snapshot.rules} of the rules, "
                f"on facts fetched {snapshot.fetched_at}{as_of}."
            )
        last = self.history[-1]
        yield Exhibit(f"Claim {last.claim_id}: {last.outcome}", history, notes, {"entry": "d"})

        if self.ranking:
            ranking = pl.DataFrame(self.ranking[:limit], Candidate._fields, orient="row")
            yield Exhibit(f"Eligible, best first: {len(self.ranking):,}", ranking)
        if self.exclusions:
            groups = []
            for reason in sorted(set().union(*self.exclusions.values())):
                ids = [id for id, reasons in self.exclusions.items() if reason in reasons]
                groups.append((reason, len(ids), listed(ids, limit or len(ids))))
            excluded = pl.DataFrame(groups, ["reason", "count", "adjusters"], orient="row")
            yield Exhibit(f"Excluded: {len(self.exclusions):,}", excluded)


class _Step(NamedTuple):
    """A verified entry, with what it was decided on. A closure or a failed look-up has no pool."""

    entry: Entry
    pool: AdjusterPool | None = None
    caseloads: Caseloads | None = None


def _replay(ledger: Ledger) -> Iterator[_Step]:
    """Verify each entry and yield it, and then check the index against all of them."""
    state = LedgerState(ledger)
    pool_of = lru_cache(_CACHED_POOLS)(lambda hash: AdjusterPool(state.snapshots.read(hash)))
    for entry in ledger.entries():
        last = state.claims.get(entry.claim_id)
        try:
            # Most entries are a claim's first, so only the others pay for reading the one before.
            previous = last and ledger.entry(last.entry)
            if not _follows_from_history(entry, previous):
                raise ledger.broken(f"entry {entry.entry} does not follow from its claim's earlier entries")
            step = _decide_again(entry, previous, state, pool_of(entry.snapshot) if entry.snapshot else None)
        except (ValueError, TypeError, LookupError, AttributeError):  # its JSON is not what Seriatim writes
            step = None
        if step is None:
            raise ledger.broken(f"entry {entry.entry} is not the decision that its facts give")
        yield step
        state.apply(entry)
    ledger.published_head()  # this fails if published entries were deleted
    if ledger.format > 1:
        state.check_index()


def _follows_from_history(entry: Entry, previous: Entry | None) -> bool:
    action = entry.action
    if actions.stage_of(previous) not in actions.STARTS_FROM[action]:
        return False
    if previous is None:
        return (entry.round, entry.previous_adjuster_id) == (1, None) and not entry.screening.cleared
    may_differ = action in (Action.ASSIGN, Action.AMEND, Action.IMPORT)
    return (
        (entry.round, entry.previous_adjuster_id) == (previous.round + 1, previous.adjuster_id)
        and (may_differ or Claim.from_json(entry.claim) == Claim.from_json(previous.claim))
        and (action == Action.CLEAR_CONFLICT or {*entry.screening.cleared} <= {*previous.screening.cleared})
    )


def _decide_again(
    entry: Entry, previous: Entry | None, state: LedgerState, pool: AdjusterPool | None
) -> _Step | None:
    """Return None unless the rules give this entry's owner or queue. Its rationale is not compared."""
    action, claim, screening = entry.action, Claim.from_json(entry.claim), entry.screening
    if claim.claim_id != entry.claim_id:
        return None
    if pool is None or action in ENDINGS:
        expected = FACTS_UNAVAILABLE if action == Action.ASSIGN else ENDINGS[action]
        return _Step(entry) if entry.queue == expected else None
    caseloads = state.caseloads(pool, claim)
    if action == Action.ASSIGN:
        is_sound = selection.select(pool, caseloads, claim, screening)[:2] == (entry.adjuster_id, entry.queue)
    elif action == Action.IMPORT:
        is_sound = entry.adjuster_id in pool.index
    elif action == Action.REASSIGN:
        is_sound = apply_rules(pool, caseloads, claim, screening).lawful[pool.index[str(entry.adjuster_id)]]
    else:
        assert previous
        decision = actions.decide(action, previous, pool, caseloads, claim, screening)
        is_sound = decision[:2] == (entry.adjuster_id, entry.queue)
        caseloads = actions.caseloads_for(action, previous, caseloads)
    return _Step(entry, pool, caseloads) if is_sound and selection.may_decide(pool.snapshot, claim) else None


def _as_text(key: str, value: object) -> str:
    if key == "estimate":
        return f"{value:,.2f}"
    return "|".join(value) if isinstance(value, tuple) else str(value)
