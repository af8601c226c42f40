"""The Dask semaphore that caps a run's tasks in flight."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from distributed import Client, Semaphore

from seriatim.execution.cluster import GOODBYE_SECONDS, semaphore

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
            while not await cap.acquire(timeout=1):  # short waits, as one that is cancelled orphans a lease
                pass
        try:
            yield
        finally:
            with contextlib.suppress(TimeoutError):  # the lease then expires by itself
                async with self._releasing, asyncio.timeout(GOODBYE_SECONDS if _cancelling() else None):
                    await cap.release()


def _cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
