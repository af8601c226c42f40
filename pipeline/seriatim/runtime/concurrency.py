"""The async pattern that valuation and assignment share: bounded fan-out, retries and results in order."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

import tenacity

from seriatim.errors import RunError
from seriatim.runtime.threads import CLIENT_THREADS

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

TRIES = 4
CLEANUP_TASK = "seriatim-cleanup"
"""The name of an asyncio task that `run_sync` lets finish after it has returned the result."""
_SLEEP_STEPS = 20


@contextlib.asynccontextmanager
async def ordered_map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    concurrency: int,
    lookahead: int | None = None,
) -> AsyncIterator[AsyncIterator[Result]]:
    """Apply a coroutine function to `concurrency` items at a time, and stream the results in order.

    A result waits in memory for those before it. With `lookahead`, at most that many items are running or
    waiting. The first failure cancels the other calls and the body of the `async with`, and is raised there.

        async with ordered_map(fetch, urls, concurrency=8) as pages:
            async for page in pages:
                ...
    """
    source = aiter(items) if isinstance(items, AsyncIterable) else _as_async(items)
    started: asyncio.Queue[asyncio.Future[Result] | None] = asyncio.Queue()
    taking, window = asyncio.Lock(), asyncio.Semaphore(lookahead or 2**62)

    async def work() -> None:
        while True:
            await window.acquire()
            async with taking:
                try:
                    item = await anext(source)
                except StopAsyncIteration:
                    return started.put_nowait(None)
                started.put_nowait(result := asyncio.get_running_loop().create_future())
            outcome = await function(item)
            if not result.cancelled():
                result.set_result(outcome)
            del item, outcome, result  # they may be large, and the next turn may be far off

    async def results() -> AsyncIterator[Result]:
        while (result := await started.get()) is not None:
            yield await result
            window.release()

    async with background(*(work() for _ in range(concurrency))), contextlib.aclosing(results()) as stream:  # type: ignore[type-var]
        yield stream


@contextlib.asynccontextmanager
async def background(*coroutines: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Run coroutines while the body lasts. If one fails, the body is cancelled and its error raised."""
    async with _task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        yield
        for task in tasks:
            task.cancel()


async def gather(*coroutines: Coroutine[Any, Any, Any]) -> list[Any]:
    """Return the results of coroutines that run together. The first failure cancels the rest."""
    async with _task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


async def to_daemon_thread(
    function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> Result:
    """Call a blocking function in a thread. Unlike `asyncio.to_thread`, Ctrl-C does not wait for it."""

    def work() -> Result:
        try:
            return function(*arguments, **keywords)
        except KeyboardInterrupt:  # Polars raises it in any thread, and it would stop the event loop
            raise RunError("The work was interrupted.") from None

    return await asyncio.wrap_future(CLIENT_THREADS.submit(partial(contextvars.copy_context().run, work)))


async def awake_sleep(seconds: float) -> None:
    """Sleep for this long, not counting time for which this process was suspended."""
    for _ in range(_SLEEP_STEPS):  # a pause of any length uses up only one step
        await asyncio.sleep(seconds / _SLEEP_STEPS)


@contextlib.asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError after this long, not counting time for which this process was suspended."""

    async def expire() -> None:
        await awake_sleep(seconds)
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = asyncio.create_task(expire())
        try:
            yield
        finally:
            timer.cancel()


def retrying(*transient: type[BaseException], first_wait: float = 0.5) -> tenacity.AsyncRetrying:
    """Return a retry policy of four tries with jittered exponential waits, for the listed errors only."""
    return tenacity.AsyncRetrying(retry=tenacity.retry_if_exception_type(transient), **_backoff(first_wait))


def retry_blocking(function: Callable[[], Result], is_transient: Callable[[BaseException], bool]) -> Result:
    """Call a blocking function under the same policy as `retrying`."""
    return tenacity.Retrying(retry=tenacity.retry_if_exception(is_transient), **_backoff())(function)


def run_sync(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine from plain code, even under Jupyter's running loop. Ctrl-C cancels it and cleans up."""
    running: Future[asyncio.Task[Result]] = Future()
    ended = threading.Event()
    context = contextvars.copy_context()  # it holds the caller's Dask client, annotations and span

    async def main() -> None:
        running.set_result(task := asyncio.create_task(coroutine, context=context))
        try:
            await asyncio.wait([task])
        finally:
            ended.set()
        # A Dask cluster that is cancelled while it closes never ends, and leaves errors for asyncio to print.
        if cleanup := [each for each in asyncio.all_tasks() if each.get_name() == CLEANUP_TASK]:
            await asyncio.wait(cleanup)

    def run_loop() -> None:
        # Dask does not work on the Proactor loop, which is the default on Windows.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(main())

    thread = threading.Thread(target=run_loop, name="seriatim", daemon=True)
    thread.start()
    try:
        while not ended.wait(0.2):  # an endless wait would miss a signal that another thread took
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


@contextlib.asynccontextmanager
async def _task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a TaskGroup that raises its first failure as itself, and not inside an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item


def _backoff(first_wait: float = 0.5) -> dict[str, Any]:
    waits = tenacity.wait_random_exponential(multiplier=first_wait, min=first_wait / 2, max=30)
    return {"stop": tenacity.stop_after_attempt(TRIES), "wait": waits, "reraise": True}
