"""A cluster's workers, as its scheduler sees them."""

import asyncio
from dataclasses import dataclass

from distributed import Client
from distributed.system import MEMORY_LIMIT

from seriatim.errors import RunError

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Worker:
    address: str
    threads: int
    memory: int
    """In bytes. A worker without a limit is taken to have what this machine or container has."""
    last_seen: float


async def workers_of(client: Client, patience: float) -> dict[str, Worker]:
    try:
        if client.scheduler is None or client.status != "running":
            raise ConnectionError
        async with asyncio.timeout(patience):
            identity = await client.scheduler.identity(n_workers=-1)
    except TimeoutError:
        raise RunError(f"The Dask scheduler has not answered for {patience:g} s.") from None
    except OSError:
        raise RunError("The connection to the Dask scheduler was lost.") from None
    return {
        address: Worker(
            address, worker["nthreads"], worker["memory_limit"] or MEMORY_LIMIT, worker["last_seen"]
        )
        for address, worker in identity["workers"].items()
        if worker["status"] in ("init", "running", "paused")
    }


async def first_workers(client: Client, patience: float) -> list[Worker]:
    """Those there are, once there is one."""
    give_up = asyncio.get_running_loop().time() + patience
    demand = None
    while not (workers := await workers_of(client, patience)):
        demand = demand or client.submit(int, pure=False)  # an adaptive cluster starts no worker without work
        if asyncio.get_running_loop().time() > give_up:
            raise RunError(f"No Dask worker joined within {patience:g} s. Start one, or raise the patience.")
        await asyncio.sleep(POLL_SECONDS)
    return list(workers.values())
