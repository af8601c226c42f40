"""The command line, which only parses and prints. Commands import what they need, to keep --help quick.

A command's parameters are named as those of the function that it calls, so `locals()` passes them on.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from typing import NoReturn

from seriatim.cli.console import prepare_streams, tell
from seriatim.errors import SeriatimError
from seriatim.io.storage import redact

INTERRUPTED = 130


def main() -> None:
    """Run the command in `sys.argv`, and turn each expected failure into a message and an exit status."""
    prepare_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Batch systems stop a job this way.
    warnings.showwarning = lambda message, *_, **__: tell(f"\nWARNING: {message}\n", logging.WARNING)
    # Dask logs a traceback for each connection that a fault breaks. The fault is reported once, below.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("seriatim").addHandler(logging.lastResort or logging.NullHandler())
    try:
        from seriatim.cli.app import app

        try:
            app(windows_expand_args=False)  # Seriatim expands patterns itself.
        finally:
            print(end="", flush=True)  # This raises if the result cannot be written.
    except OSError as error:
        tell(redact(f"The system refused an operation: {error}"), logging.ERROR)
        _leave(1)
    except SeriatimError as error:
        tell("\n".join([str(error), *getattr(error, "__notes__", ())]), logging.ERROR)
        # The thread of a run's event loop outlives the run only if a chunk is still running.
        has_hung_chunk = any(thread.name == "seriatim" for thread in threading.enumerate())
        (_leave if has_hung_chunk else sys.exit)(error.exit_status)
    except (SystemExit, KeyboardInterrupt) as stop:
        if getattr(stop, "code", INTERRUPTED) != INTERRUPTED:
            raise
        tell("\nInterrupted. The same command resumes.", logging.WARNING)
        _leave(INTERRUPTED)


def _leave(status: int) -> NoReturn:
    """Exit at once. Python would otherwise wait for every thread, even one that is hung."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
