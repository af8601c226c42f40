"""Verifying a ledger: the chain of hashes, and then every decision made again from its stored facts."""

import asyncio
from collections.abc import Callable, Iterator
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
        book = Book()
        unmet = None if head is None or head == START.hash else head.strip().lower()
        for entry, _ in replay(opened, book):
            unmet = None if entry.hash == unmet else unmet
        if unmet is not None:
            raise opened.broken(f"no entry has the hash {unmet}, so entries were cut off or written again")
        return book.head


async def verify_ledger_async(ledger: Location, head: str | None = None) -> Head:
    return await asyncio.to_thread(verify_ledger, ledger, head)


def replay(ledger: Ledger, book: Book) -> Iterator[tuple[Entry, Pool | None]]:
    """Yield each entry with its facts, once it is verified and while `book` stands as it did before it."""
    standing, pools = dict[str, tuple[int, str | None]](), _pools(ledger)
    for entry in ledger.entries():
        rounds, owner = standing.get(entry.claim_id, (0, None))
        if (entry.round, entry.previous_adjuster_id) != (rounds + 1, owner) or (owner and not entry.actor):
            raise ledger.broken(f"entry {entry.entry} does not follow from its claim's earlier entries")
        try:
            pool = None if entry.snapshot is None else pools(entry.snapshot)
            is_sound = _replays(entry, book, pool)
        except (ValueError, TypeError, KeyError):  # its JSON is not what Seriatim writes
            is_sound = False
        if not is_sound:
            raise ledger.broken(f"entry {entry.entry} is not the decision that its facts give")
        yield entry, pool
        book.note(entry)
        standing[entry.claim_id] = entry.round, entry.adjuster_id
    ledger.published()


def _pools(ledger: Ledger) -> Callable[[str], Pool]:
    return lru_cache(ROUTERS)(lambda snapshot: Pool(Snapshot.stored(snapshot, ledger.document)))


def _replays(entry: Entry, book: Book, pool: Pool | None) -> bool:
    """The wording of a rationale may change between releases, so only its hash vouches for it."""
    claim = Claim.from_json(entry.claim)
    if claim.claim_id != entry.claim_id:
        return False
    if pool is None:
        return entry.queue == FACTS_UNAVAILABLE
    if not pool.snapshot.may_decide(claim):
        return False
    facts = pool, book.load(pool), claim, screening_of(entry)
    if entry.actor:
        place = pool.place.get(str(entry.adjuster_id))
        return place is not None and bool(apply_rules(*facts).lawful[place])
    return select(*facts)[:2] == (entry.adjuster_id, entry.queue)
