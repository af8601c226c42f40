"""Verify a ledger, or explain a decision. Both make every decision again from its stored facts."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from seriatim.assignment import selection
from seriatim.assignment.facts import Claim, Snapshot
from seriatim.assignment.ledger import Ledger, LedgerState, open_ledger
from seriatim.assignment.schema import EMPTY_HEAD, Entry, Head
from seriatim.assignment.selection import FACTS_UNAVAILABLE, AdjusterPool, apply_rules, count_missing_skills
from seriatim.display import Exhibit
from seriatim.errors import InputError, listed
from seriatim.io.storage import Location

_CACHED_POOLS = 8  # batches that run at the same time interleave their entries


def verify_ledger(ledger: Location, head: str | None = None) -> Head:
    """Check the chain of hashes, replay every decision under its own rules, and return the ledger's head.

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
    state, is_found = LedgerState(), expected == EMPTY_HEAD.hash
    with open_ledger(ledger) as opened:
        for entry, _ in _replay(opened, state):
            is_found |= entry.hash == expected
    if not is_found:
        raise opened.broken(f"no entry has the hash {expected}, so entries were cut off or written again")
    return state.head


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
    state, history, facts = LedgerState(), [], None
    with open_ledger(ledger) as opened:
        for each, pool in _replay(opened, state):
            if each.claim_id == claim_id and (entry is None or each.entry <= entry):
                history.append(each)
                facts = (pool, state.load(pool).copy()) if pool else None
    if not history:
        raise InputError(f"The ledger {opened.name} holds no decision on claim {claim_id}.")
    claim = Claim.from_json(history[-1].claim)
    if facts is None:
        return Explanation(history, claim, None, [], {})

    pool, load = facts
    eligibility = apply_rules(pool, load, claim, history[-1].screening)
    (eligible,) = eligibility.eligible.nonzero()
    ranking = [
        Candidate(pool.ids[index], int(load[index]), int(pool.capacity[index]), int(missing))
        for index, missing in zip(eligible, count_missing_skills(pool, claim, eligible), strict=True)
    ]
    ranking.sort(key=lambda c: (c.load / c.capacity, c.missing_preferred_skills, c.adjuster_id))
    exclusions = {id: reasons for id, index in pool.index.items() if (reasons := eligibility.failures(index))}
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
    """The reasons for the last entry in `history`. `snapshot` is None if a look-up failed.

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
        details = [f"{key} {_as_text(value)}" for key, value in self.claim.to_dict().items() if value]
        notes = [f"The claim has {', '.join(details[1:])}."]  # the title gives its id
        if snapshot := self.snapshot:
            as_of = f", with licences as of {snapshot.licenses_as_of}" if snapshot.licenses_as_of else ""
            notes.append(
                f"It was decided for {snapshot.on} under version {snapshot.rules} of the rules, "
                f"on facts fetched {snapshot.fetched_at}{as_of}."
            )
        last = self.history[-1]
        outcome = f"assigned to {last.adjuster_id}" if last.adjuster_id else f"queued as {last.queue}"
        yield Exhibit(f"Claim {last.claim_id}: {outcome}", history, notes, {"entry": "d"})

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


def _replay(ledger: Ledger, state: LedgerState) -> Iterator[tuple[Entry, AdjusterPool | None]]:
    """Yield each entry with its facts, after it is verified and before it is applied to `state`."""
    pool_of = lru_cache(_CACHED_POOLS)(lambda snapshot_hash: AdjusterPool(ledger.snapshot(snapshot_hash)))
    rounds_and_owners: dict[str, tuple[int, str | None]] = {}
    for entry in ledger.entries():
        last_round, owner = rounds_and_owners.get(entry.claim_id, (0, None))
        is_next = (entry.round, entry.previous_adjuster_id) == (last_round + 1, owner)
        if not is_next or (owner and not entry.actor):  # only a manager can move an owned claim
            raise ledger.broken(f"entry {entry.entry} does not follow from its claim's earlier entries")
        try:
            pool = None if entry.snapshot is None else pool_of(entry.snapshot)
            is_sound = _follows_from_facts(entry, state, pool)
        except (ValueError, TypeError, KeyError):  # its JSON is not what Seriatim writes
            is_sound = False
        if not is_sound:
            raise ledger.broken(f"entry {entry.entry} is not the decision that its facts give")
        yield entry, pool
        state.apply(entry)
        rounds_and_owners[entry.claim_id] = entry.round, entry.adjuster_id
    ledger.published_head()  # this fails if published entries were deleted


def _follows_from_facts(entry: Entry, state: LedgerState, pool: AdjusterPool | None) -> bool:
    """Return whether the rules give this entry's owner or queue. A rationale's wording is not compared."""
    claim = Claim.from_json(entry.claim)
    if claim.claim_id != entry.claim_id:
        return False
    if pool is None:
        return entry.queue == FACTS_UNAVAILABLE
    if not selection.may_decide(pool.snapshot, claim):
        return False
    facts = pool, state.load(pool), claim, entry.screening
    if entry.actor:
        index = pool.index.get(str(entry.adjuster_id))
        return index is not None and bool(apply_rules(*facts).lawful[index])
    decision = selection.select(*facts)
    return (decision.adjuster_id, decision.queue) == (entry.adjuster_id, entry.queue)


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "|".join(value) if isinstance(value, tuple) else str(value)
