"""The actions in a claim's life, as coroutines over an open committer and look-ups.

Each reads the claim's latest entry, looks its facts up, and hands a change to the committer. A live router
and the functions in operations.py both call them. Repeating an action records nothing.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import date
from typing import Any

import polars as pl

from seriatim.assignment import actions, notices
from seriatim.assignment.committer import Change, ClaimConflict, Committer
from seriatim.assignment.facts import Claim, in_order_of_decision
from seriatim.assignment.intake import MAX_TEXT_LENGTH
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import ENDINGS, Action, Entry
from seriatim.assignment.selection import EXCLUSIONS
from seriatim.assignment.settings import Settings
from seriatim.errors import InputError, RunError
from seriatim.runtime.concurrency import ordered_map

# A transaction holds enough claims to spread its cost, and few enough that other processes get a turn.
COMMIT_CLAIMS = 5000
COMMIT_SECONDS = 1.0
SENT_CLOSED = "Closed, as its status says"
UNCHECKED = "could not be checked"
_TRIES = 5
REVIEW_COLUMNS = dict.fromkeys(["claim_id", "adjuster_id", "problem"], pl.String)
MOVE_COLUMNS = dict.fromkeys(
    ["claim_id", "adjuster_id", "queue", "rationale", "previous_adjuster_id"], pl.String
)

Fetch = Callable[[Claim], Awaitable[ClaimFacts]]


class Lifecycle:
    """The actions on one ledger. The functions of the same names in operations.py describe them."""

    def __init__(
        self, committer: Committer, fetch: Fetch, settings: Settings, today: Callable[[], date]
    ) -> None:
        self.committer, self.settings = committer, settings
        self._fetch, self._today = fetch, today

    async def amend(
        self, claim_id: str, changes: Mapping[str, Any], *, by: str | None = None, reason: str | None = None
    ) -> Entry:
        def plan(latest: Entry, claim: Claim) -> tuple[Claim, str] | None:
            new = notices.amended(claim, changes, self.settings.routing, self._today())
            changed = [name.replace("details_hash", "further fields") for name in new.differences(claim)]
            return (new, f"Amended {', '.join(changed)}") if changed else None

        return await self._act(Action.AMEND, claim_id, plan, by, reason)

    async def close(self, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
        return await asyncio.to_thread(end_claim, self.committer, Action.CLOSE, claim_id, by, reason)

    async def withdraw(self, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
        return await asyncio.to_thread(end_claim, self.committer, Action.WITHDRAW, claim_id, by, reason)

    async def notice_closed(self, fields: Mapping[str, Any]) -> Entry:
        """Answer a notice whose status is closed as a batch does: a queued claim is closed, and no other."""
        opened = {name: value for name, value in fields.items() if not notices.is_closing({name: value})}
        id = notices.parse_claim(opened, self.settings.routing, self._today()).claim_id
        ended = await asyncio.to_thread(self.committer.end, Action.CLOSE, [id], None, SENT_CLOSED, True)
        if id not in ended:
            raise notices.InvalidClaim({"status": "says that the claim is closed, so it needs no owner"})
        return ended[id]

    async def reopen(self, claim_id: str, *, by: str | None = None, reason: str | None = None) -> Entry:
        def plan(latest: Entry, claim: Claim) -> tuple[Claim, str] | None:
            return (claim, "Reopened") if latest.is_closed else None

        return await self._act(Action.REOPEN, claim_id, plan, by, reason)

    async def clear_conflict(self, claim_id: str, adjuster_id: str, *, by: str, reason: str) -> Entry:
        def plan(latest: Entry, claim: Claim) -> tuple[Claim, str] | None:
            is_cleared = adjuster_id in latest.screening.cleared
            return None if is_cleared else (claim, f"Cleared the conflict of {adjuster_id}")

        return await self._act(Action.CLEAR_CONFLICT, claim_id, plan, by or "", reason or "", adjuster_id)

    async def reassign(
        self, claim_id: str, adjuster_id: str, *, by: str, reason: str, replaces: str | None = None
    ) -> Entry:
        def plan(latest: Entry, claim: Claim) -> tuple[Claim, str] | None:
            holder = latest.adjuster_id or latest.queue
            if latest.adjuster_id == adjuster_id:
                return None
            if replaces not in (None, latest.adjuster_id):
                raise ClaimConflict(f"Claim {claim_id} is with {holder}, not {replaces}.")
            return claim, f"Moved from {holder}"

        return await self._act(Action.REASSIGN, claim_id, plan, by or "", reason or "", adjuster_id)

    async def import_owner(
        self, fields: Mapping[str, Any], adjuster_id: str, *, by: str | None = None, reason: str | None = None
    ) -> Entry:
        claim = notices.parse_claim(fields, self.settings.routing, self._today())
        await asyncio.to_thread(self.committer.admit, claim)
        (entry,) = await self.import_owners([claim], {claim.claim_id: adjuster_id}, by=by, reason=reason)
        return entry

    async def import_owners(
        self, claims: Sequence[Claim], owners: Mapping[str, str], *, by: str | None, reason: str | None
    ) -> list[Entry]:
        """Record the owners that claims already have, and return the entry that stands for each claim."""
        actor, signature = _signature(by, reason)
        histories = await asyncio.to_thread(self.committer.histories, owners)
        standing = {id: history[-1] for id, history in histories.items()}
        pending = [
            claim for claim in claims if not _is_imported(claim, owners, histories.get(claim.claim_id))
        ]
        async with looked_up(self._fetch, pending, self.settings.max_concurrency) as groups:
            async for group in groups:
                ids = [facts.claim.claim_id for facts in group]
                changes = [
                    Change(Action.IMPORT, facts, standing.get(id), actor, f"Imported{signature}", owners[id])
                    for id, facts in zip(ids, group, strict=True)
                ]
                recorded = await asyncio.to_thread(self.committer.change, changes)
                for id, entry in zip(ids, recorded, strict=True):
                    if entry is None:
                        raise ClaimConflict(f"Claim {id} was decided during the import. Run it again.")
                    standing[id] = entry
        return [standing[claim.claim_id] for claim in claims]

    async def review(self, adjuster_id: str | None = None) -> pl.DataFrame:
        rows = []
        async with self._book(adjuster_id) as (entries, groups):
            async for group in groups:
                for facts in group:
                    entry = entries[facts.claim.claim_id]
                    if problem := ", ".join(_problems(facts, entry)) or _doubt(facts, entry):
                        rows.append((entry.claim_id, entry.adjuster_id, problem))
        return pl.DataFrame(rows, REVIEW_COLUMNS, orient="row")

    async def reroute(self, adjuster_id: str | None = None, *, by: str, reason: str) -> pl.DataFrame:
        actor, signature = _signature(by or "", reason or "")
        rows: list[tuple[str | None, ...]] = []
        async with self._book(adjuster_id) as (entries, groups):
            async for group in groups:
                changes = []
                for facts in group:
                    seen = entries[facts.claim.claim_id]
                    if facts.pool and (adjuster_id or _problems(facts, seen)):
                        changes.append(Change(Action.REROUTE, facts, seen, actor, f"Rerouted{signature}"))
                    elif doubt := _doubt(facts, seen):
                        rows.append(
                            (seen.claim_id, seen.adjuster_id, None, f"Stays: {doubt}", seen.adjuster_id)
                        )
                recorded = await asyncio.to_thread(self.committer.change, changes)
                for change, entry in zip(changes, recorded, strict=True):
                    id = change.facts.claim.claim_id
                    owner = entries[id].adjuster_id
                    if entry and entry != change.seen:
                        rows.append((id, entry.adjuster_id, entry.queue, entry.rationale, owner))
                    else:
                        why = "nobody else is eligible" if entry else f"{UNCHECKED} (it changed meanwhile)"
                        rows.append((id, owner, None, f"Stays: {why}", owner))
        return pl.DataFrame(rows, MOVE_COLUMNS, orient="row")

    async def _act(
        self,
        action: Action,
        claim_id: str,
        plan: Callable[[Entry, Claim], tuple[Claim, str] | None],
        by: str | None,
        reason: str | None,
        adjuster_id: str | None = None,
    ) -> Entry:
        """Take one action. `plan` gives the claim and what is done to it, or None if that is done already."""
        actor, signature = _signature(by, reason)
        for _ in range(_TRIES):
            latest = (await asyncio.to_thread(self.committer.history, claim_id))[-1]
            if not (planned := plan(latest, Claim.from_json(latest.claim))):
                return latest
            if actions.stage_of(latest) not in actions.STARTS_FROM[action]:
                raise ClaimConflict(f"Claim {claim_id} is {latest.queue}. Reopen it first.")
            facts = await self._fetch(planned[0])
            conflicted = {*facts.screening.conflicted, *latest.screening.conflicted}
            if action == Action.CLEAR_CONFLICT and facts.pool and adjuster_id not in conflicted:
                raise ClaimConflict(f"{adjuster_id} has no conflict on claim {claim_id}.")
            change = Change(action, facts, latest, actor, planned[1] + signature, adjuster_id)
            if entry := (await asyncio.to_thread(self.committer.change, [change]))[0]:
                return entry
        raise RunError(f"Others keep changing claim {claim_id}. Look at it again.")

    @contextlib.asynccontextmanager
    async def _book(
        self, adjuster_id: str | None
    ) -> AsyncIterator[tuple[dict[str, Entry], AsyncIterator[list[ClaimFacts]]]]:
        """Yield the entries of an adjuster's open claims, or of everyone's, and groups of their facts."""
        if adjuster_id is not None and not (adjuster_id.strip() and adjuster_id.isprintable()):
            raise InputError("The adjuster's id is blank, or holds an unseen character.")
        ids = await asyncio.to_thread(self.committer.book, adjuster_id)
        latest = await asyncio.to_thread(self.committer.latest, ids)
        entries = {
            id: e for id, e in latest.items() if e.adjuster_id and adjuster_id in (None, e.adjuster_id)
        }
        claims = in_order_of_decision(Claim.from_json(entry.claim) for entry in entries.values())
        async with looked_up(self._fetch, claims, self.settings.max_concurrency) as groups:
            yield entries, groups


def end_claim(
    committer: Committer, action: Action, claim_id: str, by: str | None, reason: str | None
) -> Entry:
    return end_claims(committer, action, [claim_id], by, reason)[0]


def end_claims(
    committer: Committer, action: Action, claim_ids: Sequence[str], by: str | None, reason: str | None
) -> list[Entry]:
    """Close or withdraw claims, which takes no facts. If one of them is unknown, none is changed."""
    actor, signature = _signature(by, reason)
    claim_ids = [committer.history(id)[-1].claim_id for id in claim_ids]
    ended = committer.end(action, claim_ids, actor, ENDINGS[action].capitalize() + signature)
    return [ended[id] for id in claim_ids]


@contextlib.asynccontextmanager
async def looked_up(
    fetch: Fetch, claims: Sequence[Claim], concurrency: int
) -> AsyncIterator[AsyncIterator[list[ClaimFacts]]]:
    """Look claims up concurrently, and yield their facts in order, in a group for each transaction."""

    async def groups(results: AsyncIterator[ClaimFacts]) -> AsyncIterator[list[ClaimFacts]]:
        group, due = [], time.monotonic() + COMMIT_SECONDS
        async for facts in results:
            group.append(facts)
            if len(group) == COMMIT_CLAIMS or time.monotonic() > due:
                yield group
                group, due = [], time.monotonic() + COMMIT_SECONDS
        if group:
            yield group

    async with ordered_map(fetch, claims, concurrency=concurrency) as results:
        yield groups(results)


def _signature(by: str | None, reason: str | None) -> tuple[str | None, str]:
    """Return who acts, and the words that say who and why. Either may be None, but not blank."""
    by, reason = (text and " ".join(text.split()) for text in (by, reason))
    if not all(
        text is None or (0 < len(text) <= MAX_TEXT_LENGTH and text.isprintable()) for text in (by, reason)
    ):
        raise InputError(f"Say who acts on the claim and why, each in up to {MAX_TEXT_LENGTH:,} characters.")
    return by, (f" by {by}" if by else "") + (f": {reason}" if reason else "")


def _is_imported(claim: Claim, owners: Mapping[str, str], history: list[Entry] | None) -> bool:
    """Return whether a claim has had this owner on the ledger. Raise ClaimConflict if it has another."""
    owner = owners[claim.claim_id]
    if history and any(entry.adjuster_id == owner for entry in history):
        return True
    if history and not history[-1].shortfall:
        holder = history[-1].adjuster_id or history[-1].queue
        raise ClaimConflict(f"Claim {claim.claim_id} is with {holder}, not {owner}. Reassign it instead.")
    return False


def _problems(facts: ClaimFacts, entry: Entry) -> list[str]:
    if facts.pool is None:
        return []
    conflicted = {*facts.screening.conflicted, *entry.screening.conflicted} - {*entry.screening.cleared}
    screening = facts.screening._replace(conflicted=tuple(conflicted))
    return actions.owner_problems(str(entry.adjuster_id), facts.pool, facts.claim, screening)


def _doubt(facts: ClaimFacts, entry: Entry) -> str | None:
    """Return what is unknown about an owner who has no known problem. A claim is not moved on a doubt."""
    claim, pool, screening, failure = facts
    if (
        pool
        and not pool.licensing(claim.loss_state, claim.catastrophe)[1][pool.index[str(entry.adjuster_id)]]
    ):
        failure = EXCLUSIONS["license_confirmed"]
    elif entry.adjuster_id in screening.unscreened:
        failure = EXCLUSIONS["screened"]
    return f"{UNCHECKED} ({failure})" if failure else None
