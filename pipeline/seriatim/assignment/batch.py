"""A batch from end to end: read, look up concurrently, decide in order, record, then tell."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from seriatim.assignment.claim import Claim
from seriatim.assignment.intake import Intake
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.store import NoLedger, open_ledger
from seriatim.assignment.lookups import Findings, Lookups, open_lookups
from seriatim.assignment.outbox import Destination, JsonLines, Receiver, publish_async, receiver_at
from seriatim.assignment.output import COLUMNS, csv_output, decisions_frame, write_csv
from seriatim.assignment.router import Router
from seriatim.assignment.sources.opening import AnyRoster, AnySettings, day_of, open_roster
from seriatim.assignment.sources.roster import Roster
from seriatim.assignment.summary import Summary, counted, summary_of
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.faults import FAULT_SCHEMA
from seriatim.io.files import locate
from seriatim.io.tables import Source
from seriatim.io.writing import Output, file_identity
from seriatim.runtime.concurrency import ordered_map, run_sync

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

# One transaction for each block: enough claims to share its cost, few enough that other routers get a turn.
BLOCK_CLAIMS = 2000
BLOCK_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class Batch:
    decisions: pl.DataFrame  # claim_id, adjuster_id, queue, rationale; most urgent first
    rejects: pl.DataFrame  # the cells at fault in the rows that were set aside
    assigned: int  # given an owner by this batch, as against having one already
    failed_lookups: int
    summary: Summary
    warnings: list[str]
    dry_run: bool

    def __repr__(self) -> str:
        queued = self.decisions["queue"].count()
        line = (
            f"{counted(self.decisions.height, 'claim')}: {self.assigned:,} assigned, {queued:,} queued, "
            f"{self.decisions.height - queued - self.assigned:,} already owned."
        )
        if self.dry_run:
            return "\n".join([line, *self.summary.standing(), "Dry run: nothing was recorded or published."])
        return f"{line}\n{self.summary}"


def assign(claims: Source, roster: AnyRoster, ledger: Location, **options: Any) -> Batch:
    """`assign_async`, from plain code or a notebook."""
    return run_sync(assign_async(claims, roster, ledger, **options))


async def assign_async(
    claims: Source,
    roster: AnyRoster,
    ledger: Location,
    *,
    out: str | PathLike[str] | None = None,
    on: date | str | None = None,
    settings: AnySettings = None,
    create_ledger: bool = False,
    dry_run: bool = False,
    rejects: str | PathLike[str] | None = None,
    publish: Destination | None = None,
    scheduler: "Scheduler | None" = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **changes: Any,
) -> Batch:
    """Give each claim, and each that waits in the ledger's queues, an owner or a queue.

    The ledger must exist, unless `create_ledger` is set: a mistyped name would give claims a second owner.
    A faulty row refuses the whole batch, unless `rejects` names a file to report it in. Other keywords
    override the settings: `max_concurrency`, `timeout`, `exempt_states`, `date_order` and so on.
    """
    day, receiver = day_of(on), None if publish is None else receiver_at(publish)
    source, chosen = await asyncio.to_thread(open_roster, roster, settings, **changes)
    intake = await asyncio.to_thread(Intake, claims, chosen.format, day)
    inputs = [ledger, *(source.files if isinstance(source, Roster) else ())]
    if isinstance(settings, str | PathLike):
        inputs.append(settings)
    output, rejects_output = await asyncio.to_thread(_outputs, claims, inputs, out, rejects, receiver)
    if isinstance(source, Roster):
        await asyncio.to_thread(source.check_claims, {claim.claim_id for claim in intake.claims}, ledger)
    if rejects is None:
        intake.faults.raise_if_any()

    async with contextlib.AsyncExitStack() as stack:
        lookups = await stack.enter_async_context(open_lookups(source, day, chosen, scheduler))
        try:
            opened = await asyncio.to_thread(
                stack.enter_context, open_ledger(ledger, create=create_ledger and not dry_run)
            )
        except NoLedger:
            if not create_ledger:
                raise
            opened = None
        router = await asyncio.to_thread(Router, opened, intake.claims, dry_run)
        await asyncio.to_thread(intake.refuse_changed, router.changes)
        intake.refuse_closed(router.has_owner)
        intake.refuse_respelt(await asyncio.to_thread(router.respelt))
        if rejects_output:
            await asyncio.to_thread(write_csv, intake.rejects(), rejects_output)
        else:
            intake.faults.raise_if_any()
        await _route(router, lookups, router.undecided(intake.claims, day), chosen.max_concurrency, progress)
        summary = await asyncio.to_thread(summary_of, router.book, opened, router.pool)

    decisions = decisions_frame(router.outcomes(intake.claims))
    if output:
        await asyncio.to_thread(write_csv, decisions, output)
    if receiver and not dry_run:
        await publish_async(ledger, receiver)
        summary = replace(summary, unpublished=0)
    warnings = [*(source.warnings if isinstance(source, Roster) else ()), *intake.warnings]
    warnings += [f"set aside: {problem}" for problem in intake.faults.problems()]
    return Batch(
        decisions, intake.rejects(), router.assigned, router.failed_lookups, summary, warnings, dry_run
    )


def _outputs(
    claims: Source,
    inputs: list[Location],
    out: Location | None,
    rejects: Location | None,
    receiver: Receiver | None,
) -> tuple[Output | None, Output | None]:
    """Check every file that the batch writes, before anything is decided."""
    messages = receiver.path if isinstance(receiver, JsonLines) else None
    if isinstance(claims, str | PathLike):
        inputs = [*inputs, *(file.location for file in locate(claims))]
        for written in filter(None, (out, rejects, messages)):
            if file_identity(claims) in map(file_identity, Path(storage.absolute(written)).parents):
                raise InputError(
                    f"The next run would read an output in {claims} as claims. Name another folder."
                )

    def besides(*outputs: Location | None) -> list[Location]:
        return [*inputs, *filter(None, outputs)]

    if isinstance(receiver, JsonLines):
        receiver.check(besides(out, rejects))
    return (
        csv_output(out, "table of decisions", COLUMNS, besides(rejects)),
        csv_output(rejects, "table of rejected rows", FAULT_SCHEMA, inputs),
    )


async def _route(
    router: Router, lookups: Lookups, claims: list[Claim], lanes: int, progress: Callable[[int, int], None]
) -> None:
    block: list[Findings] = []
    done, due = 0, time.monotonic() + BLOCK_SECONDS

    async with ordered_map(lookups.gather, claims, concurrency=lanes) as found:
        async for findings in found:
            block.append(findings)
            done += 1
            if len(block) == BLOCK_CLAIMS or done == len(claims) or time.monotonic() > due:
                await asyncio.to_thread(router.commit, block)  # look-ups go on meanwhile
                block, due = [], time.monotonic() + BLOCK_SECONDS
                progress(done, len(claims))
