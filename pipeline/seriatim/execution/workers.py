"""A cluster's workers, as its scheduler sees them."""

import asyncio
import math
import uuid
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future
from distributed.system import MEMORY_LIMIT

from seriatim.errors import RunError
from seriatim.execution.coordinator import awake_timeout

POLL_SECONDS = 0.5
MOST_DEMAND = 1000
_SCHEDULER_LOST = "The connection to the Dask scheduler was lost."


@dataclass(frozen=True)
class Worker:
    address: str
    threads: int
    memory: int
    """In bytes. A worker without a limit is taken to have what this machine or container has."""
    last_seen: float


class Demand:
    """Tasks that no worker can run, standing for those held back. An adaptive cluster grows to meet them."""

    def __init__(self, client: Client, prefix: str) -> None:
        """The scheduler takes them to be as long as other tasks of that `prefix`."""
        self._client, self._prefix = client, prefix
        self._tasks: list[Future[Any]] = []

    def set(self, count: int) -> None:
        count = min(max(count, 0), MOST_DEMAND)
        if keys := [f"{self._prefix}-{uuid.uuid4().hex}" for _ in range(count - len(self._tasks))]:
            self._tasks += self._client.map(int, range(len(keys)), key=keys, resources={"seriatim-demand": 1})
        del self._tasks[count:]


def require_scheduler(client: Client) -> None:
    if client.status != "running":
        raise RunError(_SCHEDULER_LOST) from None


async def workers_of(client: Client, patience: float) -> dict[str, Worker]:
    require_scheduler(client)
    assert client.scheduler is not None
    try:
        async with awake_timeout(patience):
            identity = await client.scheduler.identity(n_workers=-1)
    except TimeoutError:
        raise RunError(f"The Dask scheduler has not answered for {patience:g} s.") from None
    except (OSError, RuntimeError):  # Dask says RuntimeError of connections that it has closed
        raise RunError(_SCHEDULER_LOST) from None
    require_scheduler(client)
    return {
        address: Worker(
            address, worker["nthreads"], worker["memory_limit"] or MEMORY_LIMIT, worker["last_seen"]
        )
        for address, worker in identity["workers"].items()
        if worker["status"] in ("init", "running", "paused")
    }


async def first_workers(client: Client, patience: float) -> list[Worker]:
    """Those there are, once there is one."""
    demand = Demand(client, "worker")
    for _ in range(math.ceil(patience / POLL_SECONDS) + 1):
        if workers := await workers_of(client, patience):
            return list(workers.values())
        demand.set(1)
        await asyncio.sleep(POLL_SECONDS)
    raise RunError(f"No Dask worker joined within {patience:g} s. Start one, or raise the patience.")
