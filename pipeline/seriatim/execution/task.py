"""What a job needs from inside a worker."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from distributed import get_worker
from distributed.core import Status

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.io import storage

_running = threading.local()


class TransientError(Exception):
    """A failure that another try, or another worker, may not meet."""


class Job(Protocol):
    """What a run's tasks share. Tasks and results are bytes, so the scheduler needs none of our code."""

    def obstacle(self) -> str | None:
        """Why this worker cannot do the job, if it cannot."""

    def __call__(self, task: bytes) -> bytes: ...


class Stopwatch:
    """Seconds by phase. Each phase lasts until the next begins, so together they cover all the time."""

    def __init__(self, first: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since = first, time.monotonic()

    def begin(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def stop(self) -> dict[str, float]:
        self.begin(self._phase)
        return dict(self.seconds)


@dataclass(frozen=True, repr=False)
class Performer:
    """A job on a worker. It returns failures, as Dask would log a raised one with the policies in it."""

    job: Job

    def obstacle(self) -> str | None:
        return self.job.obstacle()

    def __call__(self, task: bytes) -> tuple[bytes | Exception, dict[str, float]]:
        _running.stopwatch = stopwatch = Stopwatch("read")
        outcome: bytes | Exception
        try:
            outcome = self.job(task)
        except (TransientError, OSError) as error:
            outcome = TransientError(storage.redact(error))
        except InputError as error:
            outcome = InputError(storage.redact(error))
        except SeriatimError as error:
            outcome = RunError(storage.redact(error))
        except BaseException as error:  # a panic in Polars is no Exception
            outcome = RunError(storage.redact(repr(error)))
        return outcome, stopwatch.stop()


def begin_phase(name: str) -> None:
    """Count the running task's time under this name from now on."""
    _running.stopwatch.begin(name)


def stop_if_cancelled() -> None:
    """Dask cannot interrupt a running task, so a long one calls this every so often."""
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
        raise TransientError("the task was cancelled")
