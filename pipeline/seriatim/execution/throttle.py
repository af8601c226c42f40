"""The Dask semaphore that caps a run's tasks in flight."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable

from distributed import Client, Semaphore

from seriatim.execution.cluster import GOODBYE_SECONDS, briefly, semaphore

CALLS_AT_ONCE = 32  # each call holds one of the client's 512 pooled connections


class Throttle:
    """`limit` leases, shared by all runs that give the same `name`; without a limit, one for each slot."""

    def __init__(
        self, client: Client, stack: contextlib.AsyncExitStack, limit: int | None, name: str | None
    ) -> None:
        self._client, self._stack, self._limit, self._name = client, stack, limit, name
        self._semaphore: Semaphore | None = None
        self._resizing = asyncio.Lock()
        # Kept apart, so that those who wait for a lease never hold up those who return one.
        self._acquiring, self._releasing = asyncio.Semaphore(CALLS_AT_ONCE), asyncio.Semaphore(CALLS_AT_ONCE)
        self.leases = 0

    async def allow(self, slots: int) -> None:
        """A Dask semaphore cannot grow, so workers who join late bring a new one."""
        async with self._resizing:
            if (leases := self._limit or slots) > self.leases:
                self._semaphore = await self._stack.enter_async_context(
                    semaphore(self._client, leases, self._name)
                )
                self.leases = leases

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[None]:
        cap = self._semaphore
        assert cap is not None, "a slot exists only after allow()"
        async with self._acquiring:
            while not await _acquire(cap):
                pass
        try:
            yield
        finally:
            await _seen_through(self._release(cap))

    async def _release(self, cap: Semaphore) -> None:
        async with self._releasing:
            await cap.release()


async def _acquire(cap: Semaphore) -> bool:
    """The scheduler would grant a cancelled request all the same, and others would wait for it to expire."""
    request = asyncio.ensure_future(cap.acquire(timeout=GOODBYE_SECONDS / 4))
    try:
        return bool(await asyncio.shield(request))
    except asyncio.CancelledError:

        async def give_back() -> None:
            if await request:
                await cap.release()

        await briefly(give_back())
        raise


async def _seen_through(release: Awaitable[None]) -> None:
    """A run that is stopping still returns its leases, unless the scheduler is silent."""
    releasing, task = asyncio.ensure_future(release), asyncio.current_task()
    try:
        if not (task and task.cancelling()):
            await asyncio.shield(releasing)
    finally:
        if not releasing.done():
            await briefly(releasing)
