"""One async pattern for all work: bounded fan-out, retries, and results in a fixed order."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from tenacity import (
    AsyncRetrying,
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    wait_random_exponential,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

TRIES = 4
TIMEOUT_STEPS = 20
CLOSING = "seriatim-closing"
"""The name of a task that tidies up after a result is given, and that must not be cancelled."""


async def map_in_order(
    work: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    deliver: Callable[[Result], Awaitable[None]],
    *,
    lanes: int,
) -> None:
    """Work on `lanes` items at a time, and deliver the results one by one in the items' order.

    A result waits in memory for those before it, so keep results small. The first failure cancels the
    rest and is raised as itself. A task per item, instead of lanes, would deadlock on a Dask semaphore:
    each waiter holds one of the client's pooled connections.
    """
    remaining = iter(items)
    started: asyncio.Queue[asyncio.Future[Result] | None] = asyncio.Queue()

    async def lane() -> None:
        for item in remaining:
            result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
            started.put_nowait(result)
            outcome = await work(item)
            if not result.cancelled():
                result.set_result(outcome)
        started.put_nowait(None)

    async def deliver_all() -> None:
        while (result := await started.get()) is not None:
            await deliver(await result)

    await together(deliver_all(), *(lane() for _ in range(lanes)))


async def together(*coroutines: Coroutine[Any, Any, Any]) -> list[Any]:
    """Run in one TaskGroup, but raise the first failure as itself rather than inside an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


async def abandonable(blocking: Callable[[], Result]) -> Result:
    """Do blocking work in a thread that Ctrl-C does not wait for, as it would for `asyncio.to_thread`."""
    outcome: Future[Result] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@contextlib.asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError after this long, not counting time for which this process was stopped or asleep."""

    async def expire() -> None:
        for _ in range(TIMEOUT_STEPS):  # a pause of any length uses up only one step
            await asyncio.sleep(seconds / TIMEOUT_STEPS)
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = asyncio.create_task(expire())
        try:
            yield
        finally:
            timer.cancel()


def retrying(*transient: type[BaseException], first_wait: float = 0.5) -> AsyncRetrying:
    """Four tries with jittered exponential waits, for the listed errors only: others cannot heal."""
    return AsyncRetrying(retry=retry_if_exception_type(transient), **_patiently(first_wait))


def retried(blocking: Callable[[], Result], is_transient: Callable[[BaseException], bool]) -> Result:
    """The same tries, for a call that blocks."""
    return Retrying(retry=retry_if_exception(is_transient), **_patiently(0.5))(blocking)


def _patiently(first_wait: float) -> dict[str, Any]:
    waits = wait_random_exponential(multiplier=first_wait, min=first_wait / 2, max=30)
    return {"stop": stop_after_attempt(TRIES), "wait": waits, "reraise": True}


def run_sync(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run to the end from plain code, even under Jupyter's running loop. Ctrl-C cancels, then cleans up."""
    running: Future[asyncio.Task[Result]] = Future()
    ended = threading.Event()

    async def main() -> None:
        running.set_result(task := asyncio.create_task(coroutine))
        try:
            await asyncio.wait([task])
        finally:
            ended.set()
        # A Dask cluster that is cancelled while it closes never ends, and leaves errors for asyncio to print.
        if closing := [each for each in asyncio.all_tasks() if each.get_name() == CLOSING]:
            await asyncio.wait(closing)

    def run_loop() -> None:
        # Dask does not work on the Proactor loop, which is the default on Windows.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(main())

    thread = threading.Thread(target=run_loop, name="seriatim", daemon=True)
    thread.start()
    try:
        while not ended.wait(0.2):  # an endless wait is deaf to a signal that another thread took
            pass
    except KeyboardInterrupt:
        task = running.result()
        with contextlib.suppress(RuntimeError):  # the loop has just finished by itself
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    finally:
        thread.join(2)  # closing the loop waits for every thread that it started, even a hung one
    return running.result().result()
