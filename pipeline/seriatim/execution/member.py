"""One worker's part in a job."""

import asyncio
import importlib
import operator
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dask.delayed import delayed
from distributed import Client, Future, KilledWorker, wait
from distributed.client import FutureCancelledError, FuturesCancelledError

from seriatim.errors import RunError
from seriatim.execution.coordinator import awake_timeout
from seriatim.execution.environment import differences, environment
from seriatim.execution.profiler import guard_profiler
from seriatim.execution.task import Job, Performer, TransientError
from seriatim.execution.workers import Worker

Result = TypeVar("Result")

TASK_PREFIX = "chunk"
_LOST = (FutureCancelledError, FuturesCancelledError, KilledWorker, OSError)


class UnfitError(RunError):
    """A worker that can never do the job."""


class Member:
    def __init__(self, client: Client, worker: Worker, slots: int) -> None:
        self.client, self.worker, self.slots = client, worker, slots
        self.silent_seconds = 0.0
        self.is_briefed = False
        self.busy = 0
        self.unfit: UnfitError | None = None
        self.stuck: dict[Future[Any], float] = {}
        """Overdue tasks, each of which still holds a slot, and when they began."""
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._job: Future[Any] | None = None

    def __str__(self) -> str:
        return f"worker {self.worker.address}"

    @property
    def usable(self) -> bool:
        """Now, or once it has been briefed."""
        return not self.gone.done() and self.unfit is None and len(self.stuck) < self.slots

    @property
    def ready(self) -> bool:
        return self.is_briefed and self.usable

    @property
    def free_slots(self) -> int:
        return self.slots - self.busy - len(self.stuck)

    def dismiss(self, reason: str) -> None:
        if not self.gone.done():
            self.gone.set_result(f"{self} {reason}")
            for future in filter(None, [self._job, *self.stuck]):
                future.release()

    async def vet(self, job: Job) -> None:
        address = self.worker.address
        if self.slots < 1:
            raise UnfitError(f"Worker {address} has too little memory for one chunk.")
        try:
            await self._load(environment.__module__)
            theirs = (await self.client.run(environment, workers=[address]))[address]
            if different := differences(theirs):
                raise UnfitError(
                    f"Worker {address} has {', '.join(different)}. Install the same versions there."
                )
            await self.client.run(guard_profiler, workers=[address])
            await self._load(type(job).__module__)
        except ImportError as error:
            raise UnfitError(f"Worker {address} lacks a package ({error}). Install seriatim there.") from None

    async def brief(self, job: Job) -> None:
        """The one time that the job's data travels to this worker."""
        [self._job] = await self.client.scatter(
            [Performer(job)], workers=[self.worker.address], hash=False, direct=False
        )

    async def try_out(self) -> None:
        if obstacle := await self._submit("obstacle", operator.methodcaller("obstacle")):
            raise UnfitError(f"Worker {self.worker.address} {obstacle}")

    async def finish(self, task: bytes, seconds: float) -> Future[Any]:
        """The task's future, once it has a result."""
        future, began = self._submit(TASK_PREFIX, operator.call, task), time.monotonic()
        try:
            async with awake_timeout(seconds):
                await self.unless_gone(wait(future))
        except TimeoutError:
            self.stuck[future] = began
            raise TransientError(f"{self} did not finish it in {seconds:.0f} s") from None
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
            work.add_done_callback(lambda _: work.cancelled() or work.exception())  # else asyncio logs it
        self.dismiss("was lost, or cannot be reached from the scheduler")
        raise TransientError(self.gone.result())

    async def _load(self, module: str) -> None:
        """Unpickling would import it on the worker's event loop, and silence the worker meanwhile."""
        await self.client.run(
            asyncio.to_thread, importlib.import_module, module, workers=[self.worker.address]
        )

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self.gone.done():
            raise TransientError(self.gone.result())
        # A key is never used twice: Dask would hand back the earlier result.
        key = f"{name}-{uuid.uuid4().hex}"
        task = delayed(function, pure=False)(self._job, *arguments, dask_key_name=key)
        future: Future[Any] = self.client.compute(task, workers=[self.worker.address], optimize_graph=False)
        return future
