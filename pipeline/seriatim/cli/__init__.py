"""The command line: arguments and printing only. Commands import what they need, so that --help is quick."""

import sys

from seriatim.errors import SeriatimError


def main() -> None:
    from seriatim.cli.app import app

    try:
        app()
    except SeriatimError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
