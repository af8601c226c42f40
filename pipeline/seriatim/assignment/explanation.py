"""Why one claim went where it did. Exclusions are not stored: they are derived again from the facts."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from seriatim.assignment.book import Book, screening_of
from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry
from seriatim.assignment.ledger.store import open_ledger
from seriatim.assignment.replay import replay
from seriatim.assignment.selection import apply_rules, missing_skills
from seriatim.assignment.snapshot import Snapshot
from seriatim.errors import InputError


class Candidate(NamedTuple):
    adjuster_id: str
    load: int
    capacity: int
    missing_preferred_skills: int


@dataclass(frozen=True)
class Explanation:
    history: list[Entry]  # the last is the one explained
    claim: Claim
    snapshot: Snapshot | None  # None if a look-up failed
    ranking: list[Candidate]  # the eligible, best first
    exclusions: dict[str, list[str]]  # every rule that each of the others failed

    def describe(self, most: int | None = 5) -> str:
        entry = self.history[-1]
        told = {field: _plain(value) for field, value in self.claim.document().items() if value}
        lines = [
            f"Claim {told.pop('claim_id')}: {_outcome(entry)}",
            "  " + ", ".join(f"{field} {value}" for field, value in told.items()),
            "History:",
            *(f"  entry {e.entry}, {e.recorded_at}, {_outcome(e)}: {e.rationale}" for e in self.history),
        ]
        if self.snapshot:
            as_of = f", licences as of {self.snapshot.licenses_as_of}" if self.snapshot.licenses_as_of else ""
            lines.append(
                f"Decided for {self.snapshot.on} under version {self.snapshot.rules} of the rules, "
                f"on facts fetched {self.snapshot.fetched_at}{as_of}"
            )
            lines.append(f"Eligible, best first: {len(self.ranking):,}")
            lines += [
                f"  {c.adjuster_id}: load {c.load} of {c.capacity}, "
                f"preferred skills missing {c.missing_preferred_skills}"
                for c in self.ranking[:most]
            ]
            lines.append(f"Excluded: {len(self.exclusions):,}")
            by_reason = defaultdict(list)
            for adjuster_id, reasons in self.exclusions.items():
                for reason in reasons:
                    by_reason[reason].append(adjuster_id)
            for reason, ids in sorted(by_reason.items()):
                more = ", ..." if most and len(ids) > most else ""
                lines.append(f"  {reason} ({len(ids):,}): {', '.join(ids[:most])}{more}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.describe()


def explain(ledger: Location, claim_id: str, entry: int | None = None) -> Explanation:
    """Verify the ledger, and explain the claim's latest decision or the one that stood at `entry`."""
    claim_id = claim_id.encode(errors="replace").decode()  # a shell can pass bytes that are not text
    book, history, facts = Book(), [], None
    with open_ledger(ledger) as opened:
        for each, pool in replay(opened, book):
            if each.claim_id == claim_id and (entry is None or each.entry <= entry):
                history.append(each)
                facts = (pool, book.load(pool).copy()) if pool else None
    if not history:
        raise InputError(f"The ledger {opened.name} holds no decision on claim {claim_id}.")
    last = history[-1]
    claim = Claim.from_json(last.claim)
    if facts is None:
        return Explanation(history, claim, None, [], {})

    pool, load = facts
    tests = apply_rules(pool, load, claim, screening_of(last))
    (eligible,) = tests.eligible.nonzero()
    ranking = [
        Candidate(pool.ids[place], int(load[place]), int(pool.capacity[place]), int(missing))
        for place, missing in zip(eligible, missing_skills(pool, claim, eligible), strict=True)
    ]
    ranking.sort(key=lambda c: (c.load / c.capacity, c.missing_preferred_skills, c.adjuster_id))
    exclusions = {id: reasons for id, place in pool.place.items() if (reasons := tests.failed_by(place))}
    return Explanation(history, claim, pool.snapshot, ranking, exclusions)


async def explain_async(ledger: Location, claim_id: str, entry: int | None = None) -> Explanation:
    return await asyncio.to_thread(explain, ledger, claim_id, entry)


def _outcome(entry: Entry) -> str:
    return f"assigned to {entry.adjuster_id}" if entry.adjuster_id else f"queued as {entry.queue}"


def _plain(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "|".join(value) if isinstance(value, tuple) else str(value)
