"""The command line: arguments and printing only. Commands import what they need, so that --help is quick."""

import os
import sys
import warnings

from seriatim.errors import SeriatimError

INTERRUPTED = 130


def main() -> None:
    from seriatim.cli.app import app

    warnings.formatwarning = lambda message, *_, **__: f"\nWARNING: {message}\n\n"
    try:
        app()
    except SeriatimError as error:
        print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(error.exit_status)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print("\nInterrupted. The same command resumes.", file=sys.stderr, flush=True)
            os._exit(INTERRUPTED)  # a thread may still be reading, and must not hold up the exit
        raise
