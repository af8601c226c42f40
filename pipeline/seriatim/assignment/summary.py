"""Where things stand: load, queues and what the roster is short of."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import polars as pl

from seriatim.assignment.book import Book
from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Head
from seriatim.assignment.ledger.store import Ledger, open_ledger
from seriatim.assignment.selection import Pool
from seriatim.assignment.snapshot import Snapshot

SHORTFALLS_SHOWN = 10


class Queue(NamedTuple):
    claims: int
    oldest: datetime


@dataclass(frozen=True)
class Summary:
    head: Head
    owned: int
    queues: dict[str, Queue]
    shortfalls: dict[str, int]  # what is lacking, and how many claims lack it; the most first
    load: pl.DataFrame  # adjuster_id, load, capacity, on the newest facts that the ledger holds
    unpublished: int

    def standing(self) -> list[str]:
        waiting = sum(queue.claims for queue in self.queues.values())
        lines = [f"In all: {counted(self.owned, 'claim')} with an owner, {waiting:,} queued."]
        lines += [
            f"  {name}: {queue.claims:,}, the oldest reported {queue.oldest:%Y-%m-%d %H:%M}"
            for name, queue in self.queues.items()
        ]
        if self.shortfalls:
            lines.append("Shortfalls:")
            for what, claims in list(self.shortfalls.items())[:SHORTFALLS_SHOWN]:
                lines.append(f"  {counted(claims, 'claim')} {'lacks' if claims == 1 else 'lack'} {what}")
            if len(self.shortfalls) > SHORTFALLS_SHOWN:
                lines.append(f"  and {len(self.shortfalls) - SHORTFALLS_SHOWN:,} smaller shortfalls")
        if self.load.height:
            load, capacity = self.load["load"], self.load["capacity"]
            lines.append(
                f"Load: {load.sum():,} of {capacity.sum():,} across {counted(len(load), 'adjuster')}, "
                f"{(load >= capacity).sum():,} at capacity."
            )
        return lines

    def __str__(self) -> str:
        return "\n".join(
            [
                *self.standing(),
                f"Ledger: ends at entry {self.head.entry}; {self.unpublished:,} not yet published.",
                f"  Head hash {self.head.hash}",
                f"  Once open_claims includes these assignments, set ledger_through to {self.head.entry}.",
            ]
        )

    def document(self) -> dict[str, object]:
        return {
            "ledger_through": self.head.entry,
            "head": self.head.hash,
            "owned": self.owned,
            "queues": {
                name: {"claims": n, "oldest": at.isoformat()} for name, (n, at) in self.queues.items()
            },
            "shortfalls": self.shortfalls,
            "unpublished": self.unpublished,
            "load": self.load.to_dicts(),
        }


def summarize(ledger: Location) -> Summary:
    with open_ledger(ledger) as opened:
        book = Book()
        book.read(opened.entries())
        return summary_of(book, opened)


async def summarize_async(ledger: Location) -> Summary:
    return await asyncio.to_thread(summarize, ledger)


def summary_of(book: Book, ledger: Ledger | None, pool: Pool | None = None) -> Summary:
    if pool is None and ledger and book.snapshot:
        pool = Pool(Snapshot.stored(book.snapshot, ledger.document))
    queues: dict[str, Queue] = {}
    shortfalls: Counter[str] = Counter()
    for entry in book.waiting():
        reported = Claim.from_json(entry.claim).reported_at
        claims, oldest = queues.get(str(entry.queue), Queue(0, reported))
        queues[str(entry.queue)] = Queue(claims + 1, min(oldest, reported))
        shortfalls[entry.rationale.removeprefix("Lacks ")] += 1

    load = pl.DataFrame(schema={"adjuster_id": pl.String, "load": pl.Int64, "capacity": pl.Int64})
    if pool:
        load = pl.DataFrame([pool.ids, book.load(pool), pool.capacity], load.schema, orient="col")
        load = load.filter(pool.workload_known)
    return Summary(
        book.head,
        book.owned,
        dict(sorted(queues.items())),
        dict(sorted(shortfalls.items(), key=lambda shortfall: (-shortfall[1], shortfall[0]))),
        load,
        max(book.head.entry - (ledger.published().entry if ledger else 0), 0),
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
