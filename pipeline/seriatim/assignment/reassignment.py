"""Moving a claim to an adjuster whom a manager has chosen."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from seriatim.assignment.committer import Committer, require_reported
from seriatim.assignment.facts import Claim, FactSource
from seriatim.assignment.ledger import open_ledger
from seriatim.assignment.lookups import load_source, open_lookups
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import Entry
from seriatim.assignment.settings import Exemption, Settings, day_of_assignment
from seriatim.assignment.state import LedgerState
from seriatim.assignment.tables import MAX_TEXT_LENGTH
from seriatim.errors import InputError
from seriatim.io.format import DateOrder, DecimalMark, FileFormat
from seriatim.io.storage import Location
from seriatim.runtime.concurrency import run_sync

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler


def reassign(
    ledger: Location,
    claim_id: str,
    adjuster_id: str,
    *,
    roster: FactSource | Location,
    by: str,
    reason: str,
    replaces: str | None = None,
    on: date | str | None = None,
    scheduler: "Scheduler | None" = None,
    settings: Settings | Location | None = None,
    exempt_states: Sequence[str | Exemption | Mapping[str, Any]] | None = None,
    max_license_age_days: int | None = None,
    max_concurrency: int | None = None,
    timeout: float | None = None,
    deadline: float | None = None,
    retry_wait: float | None = None,
    semaphore: str | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Entry:
    """Move an owned or queued claim to one adjuster, on fresh facts, and return the entry that records it.

    A manager may override capacity, skills, authority and leave, but not the licence and conflict rules.
    The arguments from `on` onwards are those of `assign`.

    Args:
        ledger: An SQLite file, or a `postgresql://` URL.
        claim_id: A claim that is on the ledger.
        adjuster_id: The new owner. If they own the claim already, nothing is recorded.
        roster: A roster folder, the URL of the services, a `Roster`, or any other `FactSource`.
        by: Who decided the move.
        reason: Why the claim is moved.
        replaces: The adjuster who must still own the claim for it to be moved.

    Raises:
        InputError: The claim or the adjuster is unknown, or a licence or conflict rule forbids the move.
        RunError: A look-up failed, or someone else decided the claim at the same time.

    Examples:
        >>> from seriatim.assignment import reassign
        >>> entry = reassign(
        ...     "assign-demo/ledger.db", "C000001", "A0015", roster="assign-demo/roster",
        ...     by="duty manager", reason="the insured asked", on="2026-09-04",
        ... )
        >>> entry.entry, entry.adjuster_id
        (601, 'A0015')
    """
    return run_sync(reassign_async(**locals()))


async def reassign_async(
    ledger: Location,
    claim_id: str,
    adjuster_id: str,
    *,
    roster: FactSource | Location,
    by: str,
    reason: str,
    replaces: str | None = None,
    on: date | str | None = None,
    scheduler: "Scheduler | None" = None,
    settings: Settings | Location | None = None,
    exempt_states: Sequence[str | Exemption | Mapping[str, Any]] | None = None,
    max_license_age_days: int | None = None,
    max_concurrency: int | None = None,
    timeout: float | None = None,  # noqa: ASYNC109
    deadline: float | None = None,
    retry_wait: float | None = None,
    semaphore: str | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Entry:
    """Do what `reassign` does, as a coroutine."""
    source, config = await asyncio.to_thread(load_source, roster, settings, overrides=dict(locals()))
    by, reason = " ".join(by.split()), " ".join(reason.split())
    if not all(0 < len(text) <= MAX_TEXT_LENGTH and text.isprintable() for text in (by, reason)):
        raise InputError(
            f"Say who reassigns the claim and why, each in up to {MAX_TEXT_LENGTH:,} characters."
        )
    if isinstance(source, Roster):
        await asyncio.to_thread(source.check_claim_ids, [claim_id], ledger)
    with contextlib.ExitStack() as stack:
        opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger))
        state = await asyncio.to_thread(LedgerState.read, opened, [claim_id])
        if (current := state.latest.get(claim_id)) is None:
            raise InputError(f"The ledger {opened.name} holds no claim {claim_id}. Assign it first.")
        if current.adjuster_id == adjuster_id:
            return current
        if replaces is not None and replaces != current.adjuster_id:
            raise InputError(
                f"Claim {claim_id} is with {current.adjuster_id or current.queue}, not {replaces}."
            )
        claim, day = Claim.from_json(current.claim), day_of_assignment(on)
        require_reported(claim, day)
        async with open_lookups(source, day, config, scheduler) as lookups:
            facts = await lookups.fetch(claim)
        return await asyncio.to_thread(
            Committer(opened, state, [claim]).reassign, facts, adjuster_id, by, reason
        )
