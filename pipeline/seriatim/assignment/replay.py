"""Verifying a ledger: the chain of hashes, and then every decision made again from its stored facts."""

import asyncio
from collections.abc import Callable
from functools import lru_cache

from seriatim.assignment.book import Book, screening_of
from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import START, Entry, Head
from seriatim.assignment.ledger.store import Ledger, open_ledger
from seriatim.assignment.selection import FACTS_UNAVAILABLE, Pool, apply_rules, select
from seriatim.assignment.snapshot import Snapshot

ROUTERS = 8  # whose entries can be interleaved before their facts have to be read again


def verify_ledger(ledger: Location, head: str | None = None) -> Head:
    """Return the head, or raise `LedgerBroken` at the first entry that is not as it should be.

    A chain that was cut short, or written again from some entry on, is still a sound chain. Only `head`,
    a hash that was printed earlier and kept elsewhere, can show that.
    """
    with open_ledger(ledger) as opened:
        book, standing, pools = Book(), dict[str, tuple[int, str | None]](), _pools(opened)
        unmet = None if head is None or head == START.hash else head.strip().lower()
        for entry in opened.entries():
            rounds, owner = standing.get(entry.claim_id, (0, None))
            if (entry.round, entry.previous_adjuster_id) != (rounds + 1, owner) or (
                owner and not entry.actor
            ):
                raise opened.broken(f"entry {entry.entry} does not follow from its claim's earlier entries")
            if not _replays(entry, book, pools):
                raise opened.broken(f"entry {entry.entry} is not the decision that its facts give")
            book.note(entry)
            standing[entry.claim_id] = entry.round, entry.adjuster_id
            unmet = None if entry.hash == unmet else unmet
        if unmet is not None:
            raise opened.broken(f"no entry has the hash {unmet}, so entries were cut off or written again")
        opened.published()
        return book.head


async def verify_ledger_async(ledger: Location, head: str | None = None) -> Head:
    return await asyncio.to_thread(verify_ledger, ledger, head)


def _pools(ledger: Ledger) -> Callable[[str], Pool]:
    return lru_cache(ROUTERS)(lambda snapshot: Pool(Snapshot.stored(snapshot, ledger.document)))


def _replays(entry: Entry, book: Book, pools: Callable[[str], Pool]) -> bool:
    """The wording of a rationale may change between releases, so only its hash vouches for it."""
    if entry.snapshot is None:
        return entry.queue == FACTS_UNAVAILABLE
    pool = pools(entry.snapshot)
    facts = pool, book.load(pool), Claim.from_json(entry.claim), screening_of(entry)
    if entry.actor:
        place = pool.place.get(str(entry.adjuster_id))
        return place is not None and bool(apply_rules(*facts).lawful[place])
    return select(*facts)[:2] == (entry.adjuster_id, entry.queue)
