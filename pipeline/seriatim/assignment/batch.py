"""Assign and reassign claims: read them, look their facts up, decide in order, record and publish."""

import asyncio
import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from tqdm import tqdm

from seriatim.assignment import reports
from seriatim.assignment.actions import is_superseded
from seriatim.assignment.committer import Backlog, Committer
from seriatim.assignment.facts import Claim, FactSource, in_order_of_decision, require_reported
from seriatim.assignment.intake import Intake
from seriatim.assignment.ledger import LedgerNotFound, open_ledger
from seriatim.assignment.lifecycle import SENT_CLOSED, looked_up
from seriatim.assignment.lookups import LookupFailed, Lookups, load_source, open_lookups
from seriatim.assignment.operations import check_against_ledger, open_lifecycle
from seriatim.assignment.outbox import JsonLines, Receiver, as_receiver, publish_async
from seriatim.assignment.reports import Summary, csv_output, write_csv
from seriatim.assignment.roster import Roster
from seriatim.assignment.routing import Routing
from seriatim.assignment.schema import ENDINGS, Action, Entry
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
from seriatim.runtime.concurrency import run_sync

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

_RARELY = 100_000  # the number of new objects between two searches for garbage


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
        closed = int(self.decisions["queue"].is_in(list(ENDINGS.values())).sum())
        queued = self.decisions["queue"].count() - closed
        return {
            "claims": self.decisions.height,
            "assigned": self.assigned,
            "queued": queued,
            "already_owned": self.decisions.height - queued - closed - self.assigned,
            "closed": closed,
            "failed_lookups": self.failed_lookups,
            "rejected_rows": self.rejects.n_unique(["file", "row"]),
            "dry_run": self.dry_run,
            "warnings": self.warnings,
            "ledger": None if self.dry_run else self.summary.to_dict(),
        }

    def exhibit(self) -> Exhibit:
        counts = self.to_dict()
        text = "{assigned:,} assigned, {queued:,} queued, {already_owned:,} already owned"
        text += ", {closed:,} closed." if counts["closed"] else "."
        title = f"{count_of(self.decisions.height, 'claim')}: {text.format_map(counts)}"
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
    routing: Routing | Mapping[str, Any] | None = None,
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
    routing: Routing | Mapping[str, Any] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Batch:
    """Do what `assign` does, as a coroutine. Cancelling it keeps what has been recorded."""
    source, config = await asyncio.to_thread(load_source, roster, settings, overrides=dict(locals()))
    day, receiver = day_of_assignment(on), None if publish is None else as_receiver(publish)
    with _rare_collections():
        intake = await asyncio.to_thread(Intake, claims, config, day)
    inputs = [ledger, settings, *(source.files if isinstance(source, Roster) else ())]
    out_file, rejects_file = await asyncio.to_thread(_check_outputs, claims, inputs, out, rejects, receiver)
    if rejects is None:
        intake.faults.raise_if_any()

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_rare_collections())
        lookups = await stack.enter_async_context(open_lookups(source, day, config, scheduler))
        try:
            opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger))
        except LedgerNotFound:
            if not create_ledger:
                raise
            opened = None
        committer = await asyncio.to_thread(Committer, opened, dry_run)
        histories = await asyncio.to_thread(check_against_ledger, intake, committer, source)
        if rejects_file:
            await asyncio.to_thread(write_csv, intake.rejects(), rejects_file)
        else:
            intake.faults.raise_if_any()
        if opened is None and not dry_run:  # a batch that is refused leaves no new ledger behind
            opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger, create=True))
            committer = await asyncio.to_thread(Committer, opened)
        outcomes = await _decide_all(intake, histories, lookups, committer, progress)
        summary = await asyncio.to_thread(committer.summary)

    decisions = reports.decisions_frame(outcomes)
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
    routing: Routing | Mapping[str, Any] | None = None,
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
    routing: Routing | Mapping[str, Any] | None = None,
    format: FileFormat | Mapping[str, Any] | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
) -> Entry:
    """Do what `reassign` does, as a coroutine."""
    source, config = await asyncio.to_thread(load_source, roster, settings, overrides=dict(locals()))
    async with open_lifecycle(ledger, source, config, on, scheduler, claim_id) as lifecycle:
        return await lifecycle.reassign(claim_id, adjuster_id, by=by, reason=reason, replaces=replaces)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Collect garbage less often. A batch keeps its claims and entries, so searching them is wasted."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _RARELY:  # the caller, or a batch that overlaps this one, has seen to it
        yield
        return
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        gc.set_threshold(usual)


async def _decide_all(
    intake: Intake, histories: dict[str, list[Entry]], lookups: Lookups, committer: Committer, progress: bool
) -> list[Entry]:
    """Decide a batch and the backlog. Return the entries of the batch, and of others that found an owner."""
    standing = {id: history[-1] for id, history in histories.items()}
    if closing := [id for id in intake.closed if id in standing and standing[id].shortfall]:
        standing |= await asyncio.to_thread(committer.end, Action.CLOSE, closing, None, SENT_CLOSED, True)
    claims = sorted(intake.claims, key=Claim.priority)  # the later sorts then have little to do
    submitted = []
    for claim in claims:
        if (latest := standing.get(claim.claim_id)) is None:
            submitted.append(claim)
        elif latest.shortfall and not is_superseded(claim, histories[claim.claim_id]):
            submitted.append(claim.keeping_place_of(Claim.from_json(latest.claim)))

    backlog = await _read_backlog(lookups, committer)
    passed_over = intake.not_open.union(claim.claim_id for claim in submitted)
    retried = {id: entry for id, entry in backlog.entries.items() if id not in passed_over}
    waiting = [claim for claim in backlog.claims if claim.claim_id in retried]
    pending, decided = in_order_of_decision([*submitted, *waiting]), 0
    for claim in waiting:
        require_reported(claim, lookups.today())

    is_drawn = progress and is_watched()
    with tqdm(total=len(pending), unit=" claims", delay=2, leave=False, disable=not is_drawn) as bar:
        async with looked_up(lookups.fetch, pending, lookups.settings.max_concurrency) as groups:
            async for group in groups:
                entries = await asyncio.to_thread(committer.commit, group, retried)  # the look-ups go on
                standing.update((entry.claim_id, entry) for entry in entries)
                decided += len(group)
                bar.update(len(group))
                log_event("claims decided", decided=decided, total=len(pending))
    cleared = (claim for claim in waiting if standing[claim.claim_id].adjuster_id)
    return [standing[claim.claim_id] for claim in in_order_of_decision([*claims, *cleared])]


async def _read_backlog(lookups: Lookups, committer: Committer) -> Backlog:
    """Return the queued claims that today's facts could move, and those for which they list a conflict."""
    pool, source = None, lookups.source
    if await asyncio.to_thread(committer.has_backlog):
        with contextlib.suppress(LookupFailed):  # every claim is then tried, and records the failure
            pool = await lookups.pool()
    return await asyncio.to_thread(
        committer.backlog, pool, source.conflicted if isinstance(source, Roster) else ()
    )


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
