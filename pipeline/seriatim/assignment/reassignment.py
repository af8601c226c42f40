"""A manager's choice of owner. It may override capacity, skills, authority and leave, but not the law."""

import asyncio
import contextlib
from datetime import date
from typing import TYPE_CHECKING, Any

from seriatim.assignment.book import Book, with_earlier_conflicts
from seriatim.assignment.claim import Claim
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry, now
from seriatim.assignment.ledger.store import Ledger, open_ledger
from seriatim.assignment.lookups import Findings, open_lookups
from seriatim.assignment.router import require_reported
from seriatim.assignment.selection import Decision, apply_rules
from seriatim.assignment.sources.opening import AnyRoster, AnySettings, day_of, open_roster
from seriatim.assignment.sources.roster import Roster
from seriatim.assignment.table import LONGEST_TEXT
from seriatim.errors import InputError, RunError
from seriatim.runtime.concurrency import run_sync

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler


def reassign(ledger: Location, claim_id: str, adjuster_id: str, **options: Any) -> Entry:
    """`reassign_async`, from plain code or a notebook."""
    return run_sync(reassign_async(ledger, claim_id, adjuster_id, **options))


async def reassign_async(
    ledger: Location,
    claim_id: str,
    adjuster_id: str,
    *,
    roster: AnyRoster,
    by: str,
    reason: str,
    replaces: str | None = None,
    on: date | str | None = None,
    settings: AnySettings = None,
    scheduler: "Scheduler | None" = None,
    **changes: Any,
) -> Entry:
    """Move an owned or queued claim, on fresh facts. With `replaces`, only if that adjuster still owns it."""
    by, reason = " ".join(by.split()), " ".join(reason.split())
    if not all(0 < len(text) <= LONGEST_TEXT and text.isprintable() for text in (by, reason)):
        raise InputError(f"Say who reassigns the claim and why, each in up to {LONGEST_TEXT:,} characters.")
    source, chosen = await asyncio.to_thread(open_roster, roster, settings, **changes)
    if isinstance(source, Roster):
        await asyncio.to_thread(source.check_claims, [claim_id], ledger)
    with contextlib.ExitStack() as stack:
        opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger))
        await asyncio.to_thread(opened.published)  # this fails if published entries were cut off
        book = Book(claim_id.__eq__)
        await asyncio.to_thread(book.read, opened.entries())
        if (current := book.latest.get(claim_id)) is None:
            raise InputError(f"The ledger {opened.name} holds no claim {claim_id}. Assign it first.")
        if current.adjuster_id == adjuster_id:
            return current
        if replaces is not None and replaces != current.adjuster_id:
            raise InputError(
                f"Claim {claim_id} is with {current.adjuster_id or current.queue}, not {replaces}."
            )
        claim, day = Claim.from_json(current.claim), day_of(on)
        require_reported(claim, day)
        async with open_lookups(source, day, chosen, scheduler) as lookups:
            findings = await lookups.gather(claim)
        return await asyncio.to_thread(_record, opened, book, findings, adjuster_id, by, reason)


def _record(ledger: Ledger, book: Book, findings: Findings, adjuster_id: str, by: str, reason: str) -> Entry:
    claim, pool, screening, failure = findings
    if pool is None:
        raise RunError(f"Claim {claim.claim_id} was not moved, for want of facts from {failure}.")
    if adjuster_id not in pool.place:
        raise InputError(f"{adjuster_id} is not on the roster.")
    book.check_roster(pool, ledger)
    current, place = book.latest[claim.claim_id], pool.place[adjuster_id]
    screening = with_earlier_conflicts(screening, current)
    with ledger.database.writing() as connection:
        book.read(ledger.entries(book.head, connection))
        if book.latest[claim.claim_id] is not current:
            raise RunError(f"Claim {claim.claim_id} was decided by someone else meanwhile. Look at it again.")
        tests = apply_rules(pool, book.load(pool), claim, screening)
        failed = ", ".join(tests.failed_by(place))
        if not tests.lawful[place]:
            raise InputError(
                f"{adjuster_id} cannot have claim {claim.claim_id} ({claim.loss_state}) "
                f"on {pool.snapshot.on}: {failed}. Licence and conflict rules cannot be overridden."
            )
        rationale = (
            f"Moved from {current.adjuster_id or current.queue} by {by}: {reason}; "
            + pool.license_relied_on(claim, adjuster_id)
            + (f"; overrides: {failed}" if failed else "")
        )
        entry = book.add(
            claim, Decision(adjuster_id, None, rationale), screening, pool.snapshot.hash, now(), by
        )
        ledger.append(connection, [entry], pool.snapshot.documents)
    return entry
