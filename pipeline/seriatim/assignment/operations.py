"""The actions in a claim's life as plain functions, each of which opens the ledger, acts and closes it.

They share the arguments of `assign`, and `by` and `reason`, which go on the ledger as who acted and why.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set
from datetime import date
from typing import Any, TypeVar

import polars as pl

from seriatim.assignment import reports
from seriatim.assignment.committer import Committer
from seriatim.assignment.facts import FactSource, lookalike_ids
from seriatim.assignment.intake import Intake
from seriatim.assignment.ledger import open_ledger
from seriatim.assignment.lifecycle import Lifecycle, end_claims
from seriatim.assignment.lookups import LookupFailed, Lookups, load_source, open_lookups
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import Action, Entry, Head
from seriatim.assignment.settings import Settings, day_of_assignment
from seriatim.assignment.state import build_index
from seriatim.errors import InputError, RunError, listed
from seriatim.io.storage import Location
from seriatim.io.tables import Source
from seriatim.runtime.concurrency import run_sync

_Result = TypeVar("_Result")


def amend(
    ledger: Location,
    claim_id: str,
    changes: Mapping[str, Any],
    *,
    roster: FactSource | Location,
    by: str | None = None,
    reason: str | None = None,
    on: date | str | None = None,
    settings: Settings | Location | None = None,
) -> Entry:
    """Change some of an open claim's columns, check its owner again, and reroute it if they are not eligible.

    Examples:
        >>> from seriatim.assignment import amend
        >>> entry = amend(
        ...     "assign-demo/ledger.db", "C000146", {"loss_state": "LA"}, roster="assign-demo/roster",
        ...     on="2026-09-04",
        ... )
        >>> entry.queue, entry.rationale[:31]
        (None, 'Amended loss_state; Lowest load')
    """
    return _run(locals(), lambda claims: claims.amend(claim_id, changes, by=by, reason=reason))


def close(ledger: Location, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
    """Close a claim, which frees its owner's capacity or takes it out of its queue.

    Examples:
        >>> from seriatim.assignment import close
        >>> close("assign-demo/ledger.db", "C000002", reason="paid").rationale
        'Closed: paid'
    """
    return end(ledger, Action.CLOSE, [claim_id], by, reason)[0]


def withdraw(ledger: Location, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
    """End a claim that was dropped or sent in error. It differs from `close` only in what is recorded.

    Examples:
        >>> from seriatim.assignment import withdraw
        >>> withdraw("assign-demo/ledger.db", "C000003", reason="a duplicate").queue
        'withdrawn'
    """
    return end(ledger, Action.WITHDRAW, [claim_id], by, reason)[0]


def end(
    ledger: Location, action: Action, claim_ids: list[str], by: str | None, reason: str | None
) -> list[Entry]:
    """Close or withdraw several claims in one transaction."""
    with open_ledger(ledger) as opened:
        return end_claims(Committer(opened), action, claim_ids, by, reason)


def reopen(
    ledger: Location,
    claim_id: str,
    *,
    roster: FactSource | Location,
    by: str | None = None,
    reason: str | None = None,
    on: date | str | None = None,
    settings: Settings | Location | None = None,
) -> Entry:
    """Open a closed or withdrawn claim again. It returns to its last owner if they are eligible.

    Examples:
        >>> from seriatim.assignment import close, reopen
        >>> closed = close("assign-demo/ledger.db", "C000004")
        >>> entry = reopen("assign-demo/ledger.db", "C000004", roster="assign-demo/roster", on="2026-09-04")
        >>> entry.adjuster_id == closed.previous_adjuster_id
        True
    """
    return _run(locals(), lambda claims: claims.reopen(claim_id, by=by, reason=reason))


def clear_conflict(
    ledger: Location,
    claim_id: str,
    adjuster_id: str,
    *,
    roster: FactSource | Location,
    by: str,
    reason: str,
    on: date | str | None = None,
    settings: Settings | Location | None = None,
) -> Entry:
    """Record that an adjuster's conflict on a claim is false, even if the look-up goes on reporting it.

    Examples:
        >>> from seriatim.assignment import clear_conflict
        >>> claim_id, adjuster_id = pl.read_csv("assign-demo/roster/conflicts.csv").row(0)
        >>> clear_conflict(
        ...     "assign-demo/ledger.db", claim_id, adjuster_id, roster="assign-demo/roster",
        ...     by="compliance", reason="a namesake", on="2026-09-04",
        ... ).screening.conflicted
        ()
    """
    return _run(locals(), lambda claims: claims.clear_conflict(claim_id, adjuster_id, by=by, reason=reason))


def import_owners(
    ledger: Location,
    claims: Source,
    *,
    roster: FactSource | Location,
    by: str | None = None,
    reason: str | None = None,
    on: date | str | None = None,
    create_ledger: bool = False,
    settings: Settings | Location | None = None,
) -> pl.DataFrame:
    """Record open claims under the owners in their `adjuster_id` column, and return the table of decisions.

    An owner is recorded even if they may not keep the claim. The rationale then says so, as `review` does.

    Examples:
        >>> from seriatim.assignment import import_owners
        >>> claim = {"claim_id": "OLD-1", "loss_state": "PR", "reported_at": "2026-03-02"}
        >>> book = pl.DataFrame([claim | {"adjuster_id": "A0007"}])
        >>> import_owners("assign-demo/ledger.db", book, roster="assign-demo/roster")["rationale"].item()
        'Imported; must be rerouted: not licensed'
    """

    async def run() -> pl.DataFrame:
        source, config = await asyncio.to_thread(load_source, roster, settings, {})
        intake = await asyncio.to_thread(Intake, claims, config, day_of_assignment(on), with_owners=True)
        intake.faults.raise_if_any()
        owners = set(intake.owners.values())
        async with open_lifecycle(
            ledger, source, config, on, create=create_ledger, owners=owners
        ) as lifecycle:
            await asyncio.to_thread(check_against_ledger, intake, lifecycle.committer, source)
            intake.faults.raise_if_any()
            entries = await lifecycle.import_owners(intake.claims, intake.owners, by=by, reason=reason)
        return reports.decisions_frame(entries)

    return run_sync(run())


def review(
    ledger: Location,
    *,
    roster: FactSource | Location,
    adjuster_id: str | None = None,
    on: date | str | None = None,
    settings: Settings | Location | None = None,
) -> pl.DataFrame:
    """List the open claims whose owner has left, lost a licence or become conflicted. Nothing is recorded.

    The columns are `claim_id`, `adjuster_id` and `problem`. `adjuster_id` limits the review to one book.

    Examples:
        >>> from seriatim.assignment import review
        >>> review("assign-demo/ledger.db", roster="assign-demo/roster", on="2027-01-01")["problem"][0]
        'not licensed'
    """
    return _run(locals() | {"dry_run": True}, lambda claims: claims.review(adjuster_id))


def reroute(
    ledger: Location,
    *,
    roster: FactSource | Location,
    by: str,
    reason: str,
    adjuster_id: str | None = None,
    dry_run: bool = False,
    on: date | str | None = None,
    settings: Settings | Location | None = None,
) -> pl.DataFrame:
    """Move the claims that `review` lists, or the whole book of `adjuster_id`, to owners chosen by the rules.

    It returns a table of decisions with a `previous_adjuster_id` column. A claim that could not be checked,
    or whose owner may keep it and that nobody else can take, stays where it is, and its row says why.

    Examples:
        >>> from seriatim.assignment import reroute
        >>> moves = reroute(
        ...     "assign-demo/ledger.db", roster="assign-demo/roster", adjuster_id="A0004",
        ...     by="duty manager", reason="secondment", on="2026-09-04", dry_run=True,
        ... )
        >>> moves["previous_adjuster_id"].unique().to_list()
        ['A0004']
    """
    return _run(locals(), lambda claims: claims.reroute(adjuster_id, by=by, reason=reason))


def reindex(ledger: Location) -> Head:
    """Make a ledger's index again from its entries, and return its head. One of format 1 is migrated.

    Examples:
        >>> from seriatim.assignment import reindex, verify_ledger
        >>> reindex("assign-demo/ledger.db") == verify_ledger("assign-demo/ledger.db")
        True
    """
    with open_ledger(ledger) as opened, opened.write_transaction():
        return build_index(opened)


@contextlib.asynccontextmanager
async def open_lifecycle(
    ledger: Location,
    source: FactSource,
    settings: Settings,
    on: date | str | None,
    scheduler: Any = None,
    claim_id: str | None = None,
    dry_run: bool = False,
    create: bool = False,
    owners: Set[str] = frozenset(),
) -> AsyncIterator[Lifecycle]:
    """Yield the actions on a ledger. Unless `owners` are all on the roster, it is not opened or created."""
    async with open_lookups(source, day_of_assignment(on), settings, scheduler) as lookups:
        if owners:
            await _require_on_roster(owners, lookups)
        with contextlib.ExitStack() as stack:
            opened = await asyncio.to_thread(stack.enter_context, open_ledger(ledger, create=create))
            committer = await asyncio.to_thread(Committer, opened, dry_run)
            if isinstance(source, Roster):
                await asyncio.to_thread(_check_conflicts, source, committer, claim_id)
            yield Lifecycle(committer, lookups.fetch, settings, lookups.today)


def check_against_ledger(intake: Intake, committer: Committer, source: FactSource) -> dict[str, list[Entry]]:
    """Reject the rows of a batch that contradict the ledger, and return the entries of its claims."""
    submitted = {claim.claim_id for claim in intake.claims}
    if isinstance(source, Roster) and (misspelt := lookalike_ids(source.conflicted, submitted)):
        source.check_claim_ids(submitted, committer.ids_like(misspelt))
    histories = committer.histories(submitted | intake.closed)
    intake.check_against(histories, committer.ids_like(submitted - histories.keys()).union(histories))
    return histories


async def _require_on_roster(owners: Set[str], lookups: Lookups) -> None:
    try:
        unknown = sorted(owners - (await lookups.pool()).index.keys())
    except LookupFailed as failure:
        raise RunError(f"Nothing was imported: a look-up failed ({failure}).") from None
    if unknown:
        raise InputError(
            f"These owners are not on the roster: {listed(unknown, 10)}. Correct the ids, or list those who "
            "have left with that status and a capacity of 0."
        )


def _check_conflicts(roster: Roster, committer: Committer, claim_id: str | None) -> None:
    """Refuse a conflict that misspells the id of this claim or, without one, of any recorded claim."""
    if claim_id is None:
        recorded = committer.ids_like(roster.conflicted)
        roster.check_claim_ids(recorded, recorded)
    else:
        claim_id = committer.history(claim_id)[-1].claim_id
        roster.check_claim_ids([claim_id], committer.ids_like([claim_id]))


def _run(arguments: dict[str, Any], act: Callable[[Lifecycle], Awaitable[_Result]]) -> _Result:
    async def run() -> _Result:
        source, settings = await asyncio.to_thread(
            load_source, arguments["roster"], arguments["settings"], {}
        )
        options = {name: arguments[name] for name in ("on", "claim_id", "dry_run") if name in arguments}
        async with open_lifecycle(arguments["ledger"], source, settings, **options) as lifecycle:
            return await act(lifecycle)

    return run_sync(run())
