"""Threads that outlast a command, so that memory stays level over many commands in one process.

The C allocator gives each thread an arena, which keeps the memory that the thread has freed. New threads are
dealt the arenas in a new order, so each arena would in time hold as much as the heaviest thread ever used.
"""

import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, PriorityQueue, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_LONGEST_SHUTDOWN = 30  # seconds

# Once glibc has freed a block this large, an arena keeps a chunk's arrays for the next chunk. It would
# otherwise hand them back to the system each time, and faulting them in costs a fifth of term's kernel.
bytes(24 << 20)


class DaemonThreads:
    """Each call goes to the oldest idle thread, or else to a new one. Exit does not wait for any."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        try:
            _, inbox = self._idle.get_nowait()
        except Empty:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(next(self._numbers), inbox), daemon=True).start()
        inbox.put((function, outcome := Future[Result]()))
        return outcome

    def _forget_threads(self) -> None:
        self._idle: PriorityQueue[tuple[int, SimpleQueue[Any]]] = PriorityQueue()

    def _serve(self, number: int, inbox: SimpleQueue[Any]) -> None:
        while True:
            function, outcome = inbox.get()
            result = finish = None
            if outcome.set_running_or_notify_cancel():
                try:
                    result, finish = function(), outcome.set_result
                except BaseException as error:
                    result, finish = error, outcome.set_exception
            self._idle.put((number, inbox))  # This comes first, so that the caller's next call finds it.
            if finish:
                finish(result)
            del function, outcome, result, finish  # They may be large, and the next call may be far off.


CLIENT_THREADS, _WORKER_THREADS = DaemonThreads(), DaemonThreads()


class LastingThreadPoolExecutor(concurrent.futures.Executor):
    """The local worker runs its tasks here. Dask knows an executor of threads by the end of this name."""

    def __init__(self) -> None:
        self._running: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        self._running.add(outcome := _WORKER_THREADS.submit(lambda: function(*arguments, **keywords)))
        outcome.add_done_callback(self._running.discard)
        return outcome

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        concurrent.futures.wait(self._running.copy(), _LONGEST_SHUTDOWN if wait else 0)
