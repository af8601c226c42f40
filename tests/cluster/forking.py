"""`python -m ...` in a process that starts with its imports done, as they take longer than a test's run."""

import logging
import multiprocessing
import os
import runpy
import sys
import tempfile

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["seriatim.valuation", "seriatim.cli.app", "dask.cli", "distributed.cli.dask_worker"]
)


class Forked:
    """As much of Popen as the tests use."""

    def __init__(self, arguments, env, log, pipes_stderr):
        reading, writing = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run, args=(arguments, env, log, pipes_stderr and writing))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.stderr = os.fdopen(os.dup(reading.fileno()))

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def _run(arguments, env, log, stderr):
    os.environ.update(env)
    tempfile.tempdir, sys.argv = None, arguments
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(stderr.fileno() if stderr else 1, 2)
    if (
        arguments[0] == "seriatim"
    ):  # the command sets up logging before Dask is imported, and Dask defers to it
        for logger in map(logging.getLogger, list(logging.root.manager.loggerDict)):
            logger.handlers, logger.propagate = [], True
    runpy.run_module(arguments[0], run_name="__main__")
