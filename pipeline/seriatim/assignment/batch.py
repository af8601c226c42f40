"""Assign and reassign claims: read them, look their facts up, decide in order, record and publish."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from tqdm import tqdm

from seriatim.assignment import reports
from seriatim.assignment.committer import Committer, require_reported
from seriatim.assignment.facts import Claim, FactSource
from seriatim.assignment.intake import MAX_TEXT_LENGTH, Intake
from seriatim.assignment.ledger import LedgerNotFound, LedgerState, open_ledger
from seriatim.assignment.lookups import ClaimFacts, Lookups, load_source, open_lookups
from seriatim.assignment.outbox import JsonLines, Receiver, as_receiver, publish_async
from seriatim.assignment.reports import Summary, csv_output, write_csv
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import Entry
from seriatim.assignment.settings import Exemption, Settings, day_of_assignment
from seriatim.display import Exhibit, Printable, count_of, is_watched
from seriatim.errors import InputError
from seriatim.events import log_event
from seriatim.io.faults import FAULT_SCHEMA
from seriatim.io.files import locate
from seriatim.io.format import DateOrder, DecimalMark, FileFormat
from seriatim.io.storage import Location, absolute
from seriatim.io.tables import Source
from seriatim.io.writing import Output, file_identity
from seriatim.runtime.concurrency import ordered_map, run_sync

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

# A transaction holds enough claims to spread its cost, and few enough that other processes get a turn.
COMMIT_CLAIMS = 2000
COMMIT_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class Batch(Printable):
    """The result of `assign`. Its `summary` describes the whole ledger afterwards."""

    decisions: pl.DataFrame
    """Each claim's `claim_id`, `adjuster_id`, `queue` and `rationale`, in order of decision."""
    rejects: pl.DataFrame
    """The cells at fault in the rows that were set aside."""
    assigned: int
    """The number of claims that had no owner before this batch, and have one now."""
    failed_lookups: int
    summary: Summary
    warnings: list[str]
    dry_run: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the batch's counts and the ledger's summary, as plain JSON values."""
        queued = self.decisions["queue"].count()
        return {
            "claims": self.decisions.height,
            "assigned": self.assigned,
            "queued": queued,
            "already_owned": self.decisions.height - queued - self.assigned,
            "failed_lookups": self.failed_lookups,
            "rejected_rows": self.rejects.n_unique(["file", "row"]),
            "dry_run": self.dry_run,
            "warnings": self.warnings,
            "ledger": None if self.dry_run else self.summary.to_dict(),
        }

    def exhibit(self) -> Exhibit:
        counts = "{assigned:,} assigned, {queued:,} queued, {already_owned:,} already owned."
        title = f"{count_of(self.decisions.height, 'claim')}: {counts.format_map(self.to_dict())}"
        return replace(self.summary.exhibit(self.dry_run), title=title)


def assign(
    claims: Source,
    roster: FactSource | Location,
    ledger: Location,
    *,
    out: Location | None = None,
    on: date | str | None = None,
    create_ledger: bool = False,
    dry_run: bool = False,
    rejects: Location | None = None,
    publish: Receiver | Location | None = None,
    scheduler: "Scheduler | None" = None,
    progress: bool = True,
    settings: Settings | Location | None = None,
    exempt_states: Sequence[str | Exemption | Mapping[str, Any]] | None = None,
    max_license_age_days: int | None = None,
    max_concurrency: int | None = None,
    timeout: float | None = None,
    deadline: float | None = None,
    retry_wait: float | None = None,
    semaphore: str | None = None,
    services: Mapping[str, str] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Batch:
    """Give each claim, and each that waits in the ledger's queues, an adjuster or a queue.

    A failed look-up raises nothing: its claim is queued, and counted in `failed_lookups`. The arguments that
    follow `settings` override its keys, which `Settings` describes.

    Args:
        claims: A file, a folder of files, or a Polars or pandas frame.
        roster: A roster folder, the URL of the services, a `Roster`, or any other `FactSource`.
        ledger: An SQLite file, or a `postgresql://` URL.
        out: A CSV file in which to write the decisions.
        on: The day of assignment, on which licences and leave are judged. By default, it is today.
        create_ledger: Whether to start the ledger if there is none. Without this, a mistyped name is refused.
        dry_run: Whether to decide without recording or publishing anything.
        rejects: A CSV file in which to list faulty rows. Without it, one faulty row refuses the batch.
        publish: A JSON lines file or a webhook to which the decisions are then sent.
        scheduler: A Dask client, cluster or address through which several processes share `max_concurrency`.
        progress: Whether a long batch draws a progress bar in a terminal.
        settings: A `Settings`, or a TOML file. By default, it is the roster folder's `settings.toml`.
        date_order: Whether `01/02/2026` has its day or its month first.
        decimal: The decimal mark, for a file in which `1,234` could mean two things.

    Raises:
        InputError: The input is at fault, and nothing was decided.
        RunError: The ledger, the scheduler or the publishing failed. The same call carries on from there.

    Examples:
        >>> batch = seriatim.assign(
        ...     "assign-demo/claims.csv", "assign-demo/roster", "new.db", create_ledger=True, on="2026-09-04"
        ... )
        >>> batch.assigned, batch.summary.shortfalls
        (590, {'a Puerto Rico licensee': 10})
    """
    return run_sync(assign_async(**locals()))


async def assign_async(
    claims: Source,
    roster: FactSource | Location,
    ledger: Location,
    *,
    out: Location | None = None,
    on: date | str | None = None,
    create_ledger: bool = False,
    dry_run: bool = False,
    rejects: Location | None = None,
    publish: Receiver | Location | None = None,
    scheduler: "Scheduler | None" = None,
    progress: bool = True,
    settings: Settings | Location | None = None,
    exempt_states: Sequence[str | Exemption | Mapping[str, Any]] | None = None,
    max_license_age_days: int | None = None,
    max_concurrency: int | None = None,
    timeout: float | None = None,  # noqa: ASYNC109
    deadline: float | None = None,
    retry_wait: float | None = None,
    semaphore: str | None = None,
    services: Mapping[str, str] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Batch:
    """Do what `assign` does, as a coroutine. Cancelling it keeps what has been recorded."""
    source, config = await asyncio.to_thread(load_source, roster, settings, overrides=dict(locals()))
    day, receiver = day_of_assignment(on), None if publish is None else as_receiver(publish)
    intake = await asyncio.to_thread(Intake, claims, config.format, day)
    claim_ids = {claim.claim_id for claim in intake.claims}
    inputs = [ledger, settings, *(source.files if isinstance(source, Roster) else ())]
    out_file, rejects_file = await asyncio.to_thread(_check_outputs, claims, inputs, out, rejects, receiver)
    if rejects is None:
        intake.faults.raise_if_any()

    async with contextlib.AsyncExitStack() as stack:
        lookups = await stack.enter_async_context(open_lookups(source, day, config, scheduler))
        try:
            opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger))
            state = await asyncio.to_thread(LedgerState.read, opened, claim_ids)
        except LedgerNotFound:
            if not create_ledger:
                raise
            opened, state = None, LedgerState(claim_ids)
        if isinstance(source, Roster):
            await asyncio.to_thread(source.check_claim_ids, claim_ids, state.claim_ids)
        await asyncio.to_thread(intake.check_against, state)
        if rejects_file:
            await asyncio.to_thread(write_csv, intake.rejects(), rejects_file)
        else:
            intake.faults.raise_if_any()
        if opened is None and not dry_run:  # a batch that is refused leaves no new ledger behind
            opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger, create=True))

        committer = Committer(opened, state, intake.claims, dry_run)
        await _decide_all(committer.pending(day), lookups, committer, config.max_concurrency, progress)
        summary = await asyncio.to_thread(reports.summarize_state, state, opened, committer.pool)

    decisions = reports.decisions_frame(committer.outcomes())
    if out_file:
        await asyncio.to_thread(write_csv, decisions, out_file)
    if receiver and not dry_run:
        await publish_async(ledger, receiver)
        summary = replace(summary, unpublished=0)
    warnings = [*(source.warnings if isinstance(source, Roster) else ()), *intake.warnings]
    warnings += [f"set aside: {problem}" for problem in intake.faults.problems()]
    log_event("batch finished", claims=decisions.height, assigned=committer.assigned, dry_run=dry_run)
    counts = committer.assigned, committer.failed_lookups
    return Batch(decisions, intake.rejects(), *counts, summary, warnings, dry_run)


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
    services: Mapping[str, str] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Entry:
    """Move an owned or queued claim to one adjuster, on fresh facts, and return the entry that records it.

    A manager may override capacity, skills, authority and leave, but not the licence and conflict rules.
    The arguments that are not listed here are those of `assign`.

    Args:
        adjuster_id: The new owner. If they own the claim already, nothing is recorded.
        by: Who decided the move.
        reason: Why the claim is moved.
        replaces: The adjuster who must still own the claim for it to be moved.

    Raises:
        InputError: The claim or the adjuster is unknown, or a licence or conflict rule forbids the move.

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
    services: Mapping[str, str] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Entry:
    """Do what `reassign` does, as a coroutine."""
    source, config = await asyncio.to_thread(load_source, roster, settings, overrides=dict(locals()))
    by, reason = " ".join(by.split()), " ".join(reason.split())
    if not all(0 < len(text) <= MAX_TEXT_LENGTH and text.isprintable() for text in (by, reason)):
        raise InputError(f"Say who moves the claim and why, each in up to {MAX_TEXT_LENGTH:,} characters.")
    with contextlib.ExitStack() as stack:
        opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger))
        state = await asyncio.to_thread(LedgerState.read, opened, [claim_id])
        if isinstance(source, Roster):
            await asyncio.to_thread(source.check_claim_ids, [claim_id], state.claim_ids)
        if (current := state.latest.get(claim_id)) is None:
            raise InputError(f"The ledger {opened.name} holds no claim {claim_id}. Assign it first.")
        if current.adjuster_id == adjuster_id:
            return current
        if replaces is not None and replaces != current.adjuster_id:
            holder = current.adjuster_id or current.queue
            raise InputError(f"Claim {claim_id} is with {holder}, not {replaces}.")
        claim, day = Claim.from_json(current.claim), day_of_assignment(on)
        require_reported(claim, day)
        committer = Committer(opened, state, [claim], dry_run=False)
        async with open_lookups(source, day, config, scheduler) as lookups:
            facts = await lookups.fetch(claim)
        return await asyncio.to_thread(committer.reassign, facts, adjuster_id, by, reason)


async def _decide_all(
    claims: list[Claim], lookups: Lookups, committer: Committer, concurrency: int, progress: bool
) -> None:
    """Look the claims' facts up concurrently, and hand them to the committer in the claims' order."""
    group: list[ClaimFacts] = []
    decided, due = 0, time.monotonic() + COMMIT_SECONDS
    is_drawn = progress and is_watched()
    with tqdm(total=len(claims), unit=" claims", delay=2, leave=False, disable=not is_drawn) as bar:
        async with ordered_map(lookups.fetch, claims, concurrency=concurrency) as results:
            async for facts in results:
                group.append(facts)
                is_last = decided + len(group) == len(claims)
                if is_last or len(group) == COMMIT_CLAIMS or time.monotonic() > due:
                    await asyncio.to_thread(committer.commit, group)  # the look-ups go on meanwhile
                    decided += len(group)
                    bar.update(len(group))
                    log_event("claims decided", decided=decided, total=len(claims))
                    group, due = [], time.monotonic() + COMMIT_SECONDS


def _check_outputs(
    claims: Source,
    inputs: list[Any],
    out: Location | None,
    rejects: Location | None,
    receiver: Receiver | None,
) -> tuple[Output | None, Output | None]:
    """Check every file that the batch will write, and return those of the decisions and the rejected rows."""
    files: list[Location] = [each for each in inputs if isinstance(each, str | PathLike)]
    messages = receiver.path if isinstance(receiver, JsonLines) else None
    if isinstance(claims, str | PathLike):
        files += [file.location for file in locate(claims)]
        for output in filter(None, (out, rejects, messages)):
            if file_identity(claims) in map(file_identity, Path(absolute(output)).parents):
                raise InputError(f"An output in {claims} would later be read as claims. Put it elsewhere.")
    if isinstance(receiver, JsonLines):
        receiver.check([*files, *filter(None, (out, rejects))])
    return (
        csv_output(out, "table of decisions", reports.DECISION_COLUMNS, [*files, *filter(None, [rejects])]),
        csv_output(rejects, "table of rejected rows", FAULT_SCHEMA, files),
    )
