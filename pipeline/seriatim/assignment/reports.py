"""Reports of where a ledger stands: a summary of its queues and load, and a table of every decision."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from seriatim.assignment.ledger import Ledger, open_ledger
from seriatim.assignment.schema import Entry, Head
from seriatim.assignment.selection import AdjusterPool
from seriatim.assignment.state import ClaimRow, LedgerState
from seriatim.display import Exhibit, Printable, count_of
from seriatim.errors import InputError
from seriatim.io.faults import spreadsheet_text
from seriatim.io.storage import Location, is_address
from seriatim.io.writing import Output, has_header

DECISION_COLUMNS = ("claim_id", "adjuster_id", "queue", "rationale")
_SHORTFALLS_SHOWN = 10


class Queue(NamedTuple):
    """The number of claims in one queue, and when the oldest of them was reported."""

    claims: int
    oldest: datetime


@dataclass(frozen=True, repr=False)
class Summary(Printable):
    """The state of a whole ledger. The number of its `head` is the next `ledger_through`."""

    head: Head
    owned: int
    queues: dict[str, Queue]
    shortfalls: dict[str, int]
    """What the queued claims lack, and how many lack it, most common first."""
    load: pl.DataFrame
    """Each adjuster's `load` and `capacity`, on the newest facts."""
    unpublished: int

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain JSON values."""
        queues = {name: {"claims": n, "oldest": at.isoformat()} for name, (n, at) in self.queues.items()}
        return {
            "ledger_through": self.head.entry,
            "head": self.head.hash,
            "owned": self.owned,
            "queues": queues,
            "shortfalls": self.shortfalls,
            "unpublished": self.unpublished,
            "load": self.load.to_dicts(),
        }

    def exhibit(self, dry_run: bool = False) -> Exhibit:
        """Return the summary as a short table with notes. After a dry run, there is no head to show."""
        rows = [(name, claims, f"{oldest:%Y-%m-%d %H:%M}") for name, (claims, oldest) in self.queues.items()]
        columns = ["on_the_ledger", "claims", "oldest_reported"]
        table = pl.DataFrame([("with an owner", self.owned, ""), *rows], columns, orient="row")
        notes = [
            f"{count_of(claims, 'claim')} {'lacks' if claims == 1 else 'lack'} {shortfall}."
            for shortfall, claims in list(self.shortfalls.items())[:_SHORTFALLS_SHOWN]
        ]
        if len(self.shortfalls) > _SHORTFALLS_SHOWN:
            notes.append(f"Smaller shortfalls not shown: {len(self.shortfalls) - _SHORTFALLS_SHOWN:,}.")
        if self.load.height:
            load, capacity = self.load["load"], self.load["capacity"]
            notes.append(
                f"The load is {load.sum():,} of {capacity.sum():,} across {count_of(len(load), 'adjuster')}, "
                f"with {(load >= capacity).sum():,} at capacity."
            )
        if dry_run:
            notes.append("This was a dry run: nothing was recorded or published.")
        else:
            notes += [
                f"The ledger ends at entry {self.head.entry}, with {self.unpublished:,} not yet published.",
                f"Head hash {self.head.hash}",
                f"Once open_claims includes these assignments, set ledger_through to {self.head.entry}.",
            ]
        queued = sum(queue.claims for queue in self.queues.values())
        return Exhibit(f"{count_of(self.owned, 'claim')} with an owner, {queued:,} queued.", table, notes)


def summarize(ledger: Location) -> Summary:
    """Return a ledger's queues, shortfalls and load, and the entry to give as `ledger_through`.

    Examples:
        >>> from seriatim.assignment import summarize
        >>> summarize("assign-demo/ledger.db").queues["no_eligible_adjuster"].claims
        10
    """
    with open_ledger(ledger) as opened:
        return summarize_state(LedgerState.read(opened), opened)


async def summarize_async(ledger: Location) -> Summary:
    """Do what `summarize` does, as a coroutine."""
    return await asyncio.to_thread(summarize, ledger)


def export(ledger: Location, out: Location | None = None) -> pl.DataFrame:
    """Return the present owner or queue of every claim on the ledger, with its rationale.

    If `out` names a CSV file, the table is written there as well.

    Examples:
        >>> from seriatim.assignment import export
        >>> export("assign-demo/ledger.db", "owners.csv").shape
        (600, 4)
    """
    output = csv_output(out, "table of decisions", DECISION_COLUMNS, [ledger])
    with open_ledger(ledger) as opened:
        opened.published_head()  # this fails if published entries were deleted
        decisions = decisions_frame(opened.entries())
    if output:
        write_csv(decisions, output)
    return decisions


def summarize_state(state: LedgerState, ledger: Ledger | None, pool: AdjusterPool | None = None) -> Summary:
    """Return the summary of a state. Without `pool`, the load rests on the ledger's newest snapshot."""
    queued = state.queued()
    shortfalls = Counter(sorted(str(row.shortfall) for row in queued))
    if pool is None and state.last_snapshot:
        pool = AdjusterPool(state.snapshots.read(state.last_snapshot))
    load = pl.DataFrame(schema={"adjuster_id": pl.String, "load": pl.Int64, "capacity": pl.Int64})
    if pool:
        load = pl.DataFrame([pool.ids, state.caseloads(pool).open, pool.capacity], load.schema, orient="col")
        load = load.filter(pool.workload_known)
    unpublished = max(state.head.entry - (ledger.published_head().entry if ledger else 0), 0)
    queues = _count_queues(queued)
    return Summary(state.head, state.owned, queues, dict(shortfalls.most_common()), load, unpublished)


def _count_queues(queued: Iterable[ClaimRow]) -> dict[str, Queue]:
    times = defaultdict(list)
    for row in queued:
        times[str(row.queue)].append(str(row.reported_at))
    return {name: Queue(len(times[name]), datetime.fromisoformat(min(times[name]))) for name in sorted(times)}


def decisions_frame(entries: Iterable[Entry]) -> pl.DataFrame:
    """Return a row for the last of each claim's entries."""
    latest = {e.claim_id: (e.claim_id, e.adjuster_id, e.queue, e.rationale) for e in entries}
    return pl.DataFrame(list(latest.values()), dict.fromkeys(DECISION_COLUMNS, pl.String), orient="row")


def csv_output(
    location: Location | None, role: str, columns: Iterable[str], other_files: Collection[Location]
) -> Output | None:
    """Return the CSV file to write, if one is named, after checking that it may be written."""
    if location is None:
        return None
    if is_address(location):
        raise InputError(f"The {role} must be a file on this machine.")
    if Path(location).suffix.lower() in (".xlsx", ".parquet"):
        raise InputError(f"{location}: the {role} is written as text. Name a .csv file.")
    output = Output(location, role, has_header(columns), other_files)
    output.check()
    return output


def write_csv(frame: pl.DataFrame, output: Output) -> None:
    """Write a table whose text a spreadsheet will not run as a formula."""
    text = frame.with_columns(spreadsheet_text(pl.col(pl.String)).name.keep()).write_csv()
    output.write(lambda stream: stream.write(text.encode()))
