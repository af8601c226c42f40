"""The cap on calls in flight: this router's own, or one that routers share through a Dask scheduler."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from seriatim.assignment.settings import Settings
from seriatim.errors import RunError

if TYPE_CHECKING:
    from distributed import Client, Semaphore

    from seriatim.execution.cluster import Scheduler

Cap = contextlib.AbstractAsyncContextManager[Any]

HAND_BACK_SECONDS = 3
LOST = "The connection to the Dask scheduler was lost. What was recorded stands; the same command goes on."


@contextlib.asynccontextmanager
async def open_cap(settings: Settings, scheduler: "Scheduler | None") -> AsyncIterator[Cap]:
    """Made anew for each batch, because an asyncio semaphore belongs to one event loop."""
    if scheduler is None:
        yield asyncio.Semaphore(settings.max_concurrency)
        return

    from seriatim.execution.cluster import connect, semaphore

    async with (
        connect(scheduler) as client,
        semaphore(client, settings.max_concurrency, settings.semaphore) as leases,
    ):
        shared = _SharedCap(client, leases, settings.max_concurrency)
        try:
            yield shared
        finally:
            if shared.returning:
                await asyncio.wait(shared.returning, timeout=HAND_BACK_SECONDS)
            for task in shared.returning:
                task.cancel()  # its lease will expire by itself


class _SharedCap:
    """Look-ups are cancelled as a matter of course, but a cancelled Dask acquire would orphan its lease."""

    def __init__(self, client: "Client", leases: "Semaphore", size: int) -> None:
        self._client, self._leases = client, leases
        self._asking = asyncio.Semaphore(size)  # each request holds one of the client's connections
        self.returning: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> None:
        if self._client.status != "running":
            raise RunError(LOST)
        await self._asking.acquire()
        request = asyncio.ensure_future(self._leases.acquire())
        try:
            await asyncio.shield(request)
        except OSError:
            raise RunError(LOST) from None
        except asyncio.CancelledError:
            self._hand_back(request)
            raise

    async def __aexit__(self, *failure: object) -> None:
        self._hand_back(None)

    def _hand_back(self, request: asyncio.Future[Any] | None) -> None:
        async def release() -> None:
            with contextlib.suppress(OSError):  # with the scheduler gone, so is the lease
                if request is None or await request:
                    await self._leases.release()
            self._asking.release()

        task = asyncio.create_task(release())
        self.returning.add(task)
        task.add_done_callback(self.returning.discard)
