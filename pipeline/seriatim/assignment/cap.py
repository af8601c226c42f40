"""The cap on calls in flight: this router's own, or one that routers share through a Dask scheduler."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from seriatim.assignment.settings import Settings

if TYPE_CHECKING:
    from seriatim.runtime.cluster import Scheduler

Cap = contextlib.AbstractAsyncContextManager[Any]


@contextlib.asynccontextmanager
async def open_cap(settings: Settings, scheduler: "Scheduler | None") -> AsyncIterator[Cap]:
    """Made anew for each batch, because an asyncio semaphore belongs to one event loop."""
    if scheduler is None:
        yield asyncio.Semaphore(settings.max_concurrency)
        return

    from seriatim.runtime.cluster import connect, open_semaphore

    async with (
        connect(scheduler) as client,
        open_semaphore(client, settings.max_concurrency, settings.semaphore) as leases,
    ):
        yield leases
