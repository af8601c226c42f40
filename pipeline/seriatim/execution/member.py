"""One worker's part in a job."""

import asyncio
import operator
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dask.delayed import delayed
from distributed import Client, Future, KilledWorker, wait
from distributed.client import FutureCancelledError, FuturesCancelledError

from seriatim.errors import RunError
from seriatim.execution.environment import differences, environment
from seriatim.execution.task import Job, TransientError
from seriatim.execution.workers import Worker

Result = TypeVar("Result")

_LOST = (FutureCancelledError, FuturesCancelledError, KilledWorker, ConnectionError)


class UnfitError(RunError):
    """A worker that can never do the job."""


class Member:
    def __init__(self, client: Client, worker: Worker, slots: int) -> None:
        self.client, self.worker, self.slots = client, worker, slots
        self.heard = time.monotonic()
        self.unfit: UnfitError | None = None
        self.stuck: list[Future[Any]] = []
        """Overdue tasks, each of which still holds a slot."""
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._job: Future[Any] | None = None

    @property
    def usable(self) -> bool:
        return not self.gone.done() and self.unfit is None and len(self.stuck) < self.slots

    def dismiss(self, reason: str) -> None:
        if not self.gone.done():
            self.gone.set_result(f"worker {self.worker.address} {reason}")

    async def brief(self, job: Job) -> None:
        """Vet the worker, and send it the job: the one time that the job's data travels to it."""
        address = self.worker.address
        try:
            theirs = (await self.client.run(environment, workers=[address]))[address]
        except ImportError as error:
            raise UnfitError(f"Worker {address} lacks a package ({error}). Install seriatim there.") from None
        if different := differences(theirs):
            raise UnfitError(f"Worker {address} has {', '.join(different)}. Install the same versions there.")
        [self._job] = await self.client.scatter([job], workers=[address], hash=False, direct=False)
        if obstacle := await self._submit("obstacle", operator.methodcaller("obstacle")):
            raise UnfitError(f"Worker {address} {obstacle}")

    async def finish(self, name: str, task: bytes, seconds: float) -> Future[Any]:
        """The task's future, once it has a result or an error."""
        future = self._submit(name, operator.call, task)
        try:
            async with asyncio.timeout(seconds):
                await self.unless_gone(wait(future))
        except TimeoutError:
            self.stuck.append(future)
            raise TransientError(
                f"worker {self.worker.address} did not finish it in {seconds:.0f} s"
            ) from None
        except BaseException:
            future.release()
            raise
        return future

    async def unless_gone(self, awaitable: Awaitable[Result]) -> Result:
        """Dask would wait for ever on a worker that has frozen."""
        work = asyncio.ensure_future(awaitable)
        try:
            await asyncio.wait([work, self.gone], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if work.done() and not work.cancelled():
                return work.result()
        except _LOST:
            pass
        finally:
            work.cancel()
        self.dismiss("was lost")
        raise TransientError(self.gone.result())

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # A key is never used twice: Dask would hand back the earlier result.
        key = f"{name}-{uuid.uuid4().hex}"
        task = delayed(function, pure=False)(self._job, *arguments, dask_key_name=key)
        future: Future[Any] = self.client.compute(task, workers=[self.worker.address], optimize_graph=False)
        return future
