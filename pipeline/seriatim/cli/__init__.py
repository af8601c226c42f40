"""The command line: arguments and printing only. Commands import what they need, so that --help is quick."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from typing import NoReturn

from seriatim.cli.console import prepare_streams
from seriatim.errors import SeriatimError
from seriatim.io.storage import redact

INTERRUPTED = 130


def main() -> None:
    prepare_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # how a batch system says Ctrl-C
    warnings.formatwarning = lambda message, *_, **__: f"\nWARNING: {message}\n\n"
    # Dask logs a traceback for each connection that a fault breaks. We say what happened, once.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("seriatim").addHandler(logging.lastResort or logging.NullHandler())
    try:
        from seriatim.cli.app import app

        try:
            app(windows_expand_args=False)  # a quoted pattern is ours to expand
        finally:
            print(end="", flush=True)  # so that a result which cannot be written is reported
    except OSError as error:
        print(redact(f"The system refused an operation: {error}"), file=sys.stderr)
        _leave(1)
    except SeriatimError as error:
        print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        # The thread of a run's event loop outlives the run only if a chunk is still running.
        has_hung_chunk = any(thread.name == "seriatim" for thread in threading.enumerate())
        (_leave if has_hung_chunk else sys.exit)(error.exit_status)
    except (SystemExit, KeyboardInterrupt) as stop:
        if getattr(stop, "code", INTERRUPTED) != INTERRUPTED:
            raise
        print("\nInterrupted. The same command resumes.", file=sys.stderr)
        _leave(INTERRUPTED)


def _leave(status: int) -> NoReturn:
    """Python would wait for every thread, even one that is hung."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
