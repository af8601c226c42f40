"""Record a router's new claims and closes. Those that arrive during one transaction share the next."""

import asyncio
from typing import NamedTuple

from seriatim.assignment.committer import Committer
from seriatim.assignment.facts import loose_id
from seriatim.assignment.lifecycle import COMMIT_CLAIMS, end_claim
from seriatim.assignment.lookups import ClaimFacts
from seriatim.assignment.schema import Action, Entry
from seriatim.errors import InputError


class Ending(NamedTuple):
    """A request to close or withdraw a claim."""

    action: Action
    claim_id: str
    by: str | None
    reason: str | None


_Requests = dict[asyncio.Future[Entry], ClaimFacts | Ending]


class Writer:
    """A writer uses one thread however many requests wait, so a busy ledger does not hold up its readers."""

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._waiting: _Requests = {}
        self._task: asyncio.Task[None] | None = None

    async def write(self, request: ClaimFacts | Ending) -> Entry:
        """Return the entry that stands for a claim, once the request is committed."""
        self._waiting[answer := asyncio.Future[Entry]()] = request
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())
        return await asyncio.shield(answer)

    async def finish(self) -> None:
        if self._task:
            await self._task

    async def _write_all(self) -> None:
        while answers := list(self._waiting)[:COMMIT_CLAIMS]:
            await self._write_group({answer: self._waiting.pop(answer) for answer in answers})

    async def _write_group(self, group: _Requests) -> None:
        try:
            entries = await asyncio.to_thread(self._commit, group)
        except Exception as error:
            if isinstance(error, InputError) and len(group) > 1:  # halving finds the request that is at fault
                requests = list(group.items())
                await self._write_group(dict(requests[: len(group) // 2]))
                await self._write_group(dict(requests[len(group) // 2 :]))
            else:
                for answer in group:
                    answer.set_exception(error)
        else:
            for answer, entry in entries.items():
                answer.set_result(entry)

    def _commit(self, group: _Requests) -> dict[asyncio.Future[Entry], Entry]:
        """Decide the new claims first, since the room that a close makes is for claims that have waited."""
        committer = self._committer
        new = [(answer, facts) for answer, facts in group.items() if isinstance(facts, ClaimFacts)]
        claims = dict(sorted(new, key=lambda pair: pair[1].claim.priority()))
        ids = [facts.claim.claim_id for facts in claims.values()]
        with committer.together():
            if len(set(map(loose_id, ids))) == len(ids) and not committer.ids_like(ids):
                entries = dict(zip(claims, committer.commit([*claims.values()]) if ids else (), strict=True))
            else:  # another version or spelling of a claim may have come since it was admitted
                entries = {
                    answer: committer.admit(facts.claim) or committer.commit([facts])[0]
                    for answer, facts in claims.items()
                }
            endings = {answer: each for answer, each in group.items() if isinstance(each, Ending)}
            return entries | {answer: end_claim(committer, *ending) for answer, ending in endings.items()}
