"""Dask's profiler samples every thread's frames, which can deadlock Python 3.11."""

import subprocess
import sys

from distributed import Client

COLLECTS_WHILE_SAMPLING = """
import gc, sys, threading

class Garbage:
    def __init__(self):
        self.cycle, self.needs_the_list_of_threads = self, threading.local()

def sample():
    Garbage()
    return sys._current_frames()

thresholds = gc.get_threshold()
for n in range(2000):
    gc.set_threshold(1 + n % 13)
    (lambda: sample())()
gc.set_threshold(*thresholds)
assert gc.isenabled()
"""


def test_sampling_cannot_deadlock_once_it_is_guarded():
    guard = "from seriatim.runtime.dask_internals import guard_profiler; guard_profiler()"
    assert (
        subprocess.run([sys.executable, "-c", guard + COLLECTS_WHILE_SAMPLING], timeout=120).returncode == 0
    )


def test_a_run_guards_the_users_workers(processes, value, digest):
    processes.scheduler()
    processes.worker(env={"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "True"})
    assert value(scheduler=processes.address, chunk_rows=None).digest == digest
    with Client(processes.address, set_as_default=False) as client:
        assert client.submit(exec, COLLECTS_WHILE_SAMPLING, {}).result(timeout=120) is None
