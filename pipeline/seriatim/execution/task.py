"""What a job needs from inside a worker."""

from typing import Protocol

from distributed import get_worker
from distributed.core import Status


class TransientError(Exception):
    """A failure that another try, or another worker, may not meet."""


class Job(Protocol):
    """What a run's tasks share. Tasks and results are bytes, so the scheduler needs none of our code."""

    def obstacle(self) -> str | None:
        """Why this worker cannot do the job, if it cannot."""

    def __call__(self, task: bytes) -> bytes: ...


def stop_if_cancelled() -> None:
    """Dask cannot interrupt a running task, so a long one calls this every so often."""
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
        raise TransientError("the task was cancelled")
