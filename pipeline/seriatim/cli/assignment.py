"""`assign`, its demo and the reference server. The `ledger` commands are in `ledger.py`."""

import os
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from seriatim.cli import ledger as ledger_commands
from seriatim.cli.console import command_line
from seriatim.cli.ledger import DateOrder, Day, Decimal, RosterOption, SettingsFile
from seriatim.errors import InputError, RunError

PROGRESS_SECONDS = 5
WINDOWS_SETTINGS = ["set {}={}", '$env:{} = "{}"']  # for cmd.exe and for PowerShell


def register(app: typer.Typer, demo: typer.Typer) -> None:
    app.command("assign")(assign)
    app.command("serve-roster")(serve_roster)
    app.add_typer(ledger_commands.app, name="ledger")
    demo.command("assign")(demo_assign)


def assign(
    claims: Annotated[str, Argument(metavar="CLAIMS", help="A CSV, TSV, xlsx or Parquet file of claims.")],
    roster: RosterOption,
    ledger: Annotated[
        str, Option(metavar="FILE", envvar="SERIATIM_LEDGER", help="An SQLite file, or a postgresql:// URL.")
    ],
    out: Annotated[str, Option(metavar="FILE.csv", help="Where to write the decisions.")],
    on: Day = None,
    create_ledger: Annotated[
        bool, Option("--create-ledger", help="Start the ledger, if there is none there yet.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Decide, but record and publish nothing.")] = False,
    rejects: Annotated[
        str | None, Option(metavar="FILE.csv", help="List faulty rows here and go on, instead of refusing.")
    ] = None,
    publish: Annotated[
        str | None, Option(metavar="FILE|URL", help="Then publish to a JSON lines file or a webhook.")
    ] = None,
    settings: SettingsFile = None,
    max_concurrency: Annotated[int | None, Option(help="Look-ups in flight at once (64).")] = None,
    timeout: Annotated[float | None, Option(help="Seconds allowed for each call (2).")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Share the cap with other routers on this Dask scheduler.")
    ] = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
) -> None:
    """Give each claim an adjuster or a queue, and record it on the ledger."""
    from seriatim import assignment

    batch = assignment.assign(
        claims,
        roster,
        ledger,
        out=out,
        on=on,
        create_ledger=create_ledger,
        dry_run=dry_run,
        rejects=rejects,
        publish=publish,
        settings=settings,
        max_concurrency=max_concurrency,
        timeout=timeout,
        scheduler=scheduler,
        date_order=date_order,
        decimal=decimal,
        progress=_progress(),
    )
    for warning in batch.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(batch)
    if batch.failed_lookups:
        raise RunError(
            f"Look-ups failed for {batch.failed_lookups:,} of the claims. The next run tries them again."
        )
    if batch.rejects.height:
        raise InputError(f"The rows listed in {rejects} were not assigned. Mend them and send them again.")


def demo_assign(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the example.")] = Path("assign-demo"),
) -> None:
    """Write a synthetic hurricane's claims and a roster, then assign them."""
    from seriatim.assignment.example import DAY, write_example

    write_example(out)
    claims, roster, ledger, decisions = (
        str(out / name) for name in ("claims.csv", "roster", "ledger.db", "assignments.csv")
    )
    options = ["--roster", roster, "--ledger", ledger, "--create-ledger", "--out", decisions, "--on", DAY]
    print(f"Wrote synthetic claims and a roster to {out}.")
    print(f"$ seriatim assign {command_line([claims, *options])}")
    assign(claims, roster, ledger, decisions, str(DAY), create_ledger=True)
    print("Next:")
    for step in ["explain", ledger, "C000001"], ["summary", ledger], ["verify", ledger]:
        print(f"  seriatim ledger {command_line(step)}")
    print("Or serve the roster, and give its URL as --roster:")
    print(f"  seriatim serve-roster {command_line([roster])}")


def serve_roster(
    roster: Annotated[Path, Argument(metavar="DIR", help="A roster folder.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8750,
    delay: Annotated[float, Option(min=0, help="Seconds that each call takes.")] = 0,
) -> None:
    """Serve a roster folder as the four HTTP services, on this machine only."""
    from seriatim.assignment.sources.opening import TOKEN_VARIABLE, open_folder
    from seriatim.assignment.sources.server import ReferenceServer

    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    with ReferenceServer(open_folder(roster), given or secrets.token_urlsafe(), port, delay) as server:
        print(server.url, flush=True)
        if not given:
            for setting in WINDOWS_SETTINGS if sys.platform == "win32" else ["export {}={}"]:
                print(setting.format(TOKEN_VARIABLE, server.token), flush=True)
        print("Serving until Ctrl-C.", file=sys.stderr)
        server.serve_forever()


def _progress() -> Callable[[int, int], None]:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > PROGRESS_SECONDS:
            last = time.monotonic()
            print(f"Decided {done:,} of {total:,} claims", file=sys.stderr)

    return report
