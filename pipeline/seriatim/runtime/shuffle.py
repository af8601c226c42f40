"""A shuffle, in which each worker's task makes a piece for every other, and Dask moves the pieces."""

import asyncio
import pickle
import uuid
from collections.abc import Callable, Collection, Sequence
from itertools import cycle
from typing import Any, TypeVar

from dask.base import annotate
from dask.delayed import delayed
from distributed import Client

from seriatim.runtime.concurrency import awake_timeout

Item = TypeVar("Item")
Result = TypeVar("Result")


async def shuffle(
    client: Client,
    name: str,
    split: Callable[[Item], Sequence[Any] | None],
    combine: Callable[[Sequence[Any]], Result],
    items: Sequence[Item],
    workers: Collection[str],
    seconds: float,
) -> list[Result] | None:
    """Split each item into as many pieces as there are items, and combine the pieces that share a position.

    Only the combined results reach the client. Dask prefers these `workers`, and repeats the work of one
    that dies. The result is None if a task fails or returns None, or if this many seconds do not suffice.
    """
    count = len(items)

    # These are local so that they are pickled by value, and the scheduler needs none of Seriatim's code.
    def run_split(function: bytes, item: bytes) -> Sequence[Any]:
        return pickle.loads(function)(pickle.loads(item)) or [None] * count

    def run_combine(function: bytes, *pieces: Any) -> Any:
        return None if any(piece is None for piece in pieces) else pickle.loads(function)(pieces)

    def key(step: str) -> str:
        return f"{name}-{step}-{uuid.uuid4().hex}"

    splitting, combining = (delayed(pickle.dumps(each), name=key("inputs")) for each in (split, combine))
    splitter, combiner = delayed(run_split, name=name, nout=count), delayed(run_combine, name=name)
    pieces = []
    for item, worker in zip(items, cycle(sorted(workers))):
        # Dask would otherwise send every task to the one worker that holds their shared input.
        with annotate(workers=[worker], allow_other_workers=True):
            pieces.append(splitter(splitting, pickle.dumps(item), dask_key_name=key("split")))
    calls = [combiner(combining, *each, dask_key_name=key("combine")) for each in zip(*pieces, strict=True)]
    futures = client.compute(calls, workers=sorted(workers), allow_other_workers=True, optimize_graph=False)
    try:
        async with awake_timeout(seconds):
            results = await asyncio.gather(*(future.result() for future in futures), return_exceptions=True)
    except TimeoutError:
        return None
    finally:
        for future in futures:
            future.release()
    combined = [each for each in results if each is not None and not isinstance(each, BaseException)]
    return combined if len(combined) == count else None
