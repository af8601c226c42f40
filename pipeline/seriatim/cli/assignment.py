"""The commands of claim assignment: `assign`, `serve`, `ledger`, `serve-roster` and `demo assign`."""

import gc
import logging
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from seriatim import assignment  # its modules are imported only when a command uses them
from seriatim.cli.console import command_line, show, tell, wants_progress
from seriatim.errors import InputError, RunError
from seriatim.events import show_events

_LEDGER_HELP = "An SQLite file, or a postgresql:// URL."
LedgerArgument = Annotated[str, Argument(metavar="LEDGER", help=_LEDGER_HELP)]
ClaimArgument = Annotated[str, Argument(metavar="CLAIM_ID", help="A claim that is on the ledger.")]
OutOption = Annotated[str, Option(metavar="FILE.csv", help="Where to write the decisions.")]
RosterOption = Annotated[str, Option(metavar="DIR", help="A roster folder, or the URL of the services.")]
DayOption = Annotated[
    str | None, Option(metavar="DATE", help="The day of assignment, as 2026-03-31.", show_default="today")
]
SettingsOption = Annotated[
    str | None, Option(metavar="FILE.toml", help="Settings to use instead of the roster's.")
]
LedgerOption = Annotated[str, Option(metavar="FILE", envvar="SERIATIM_LEDGER", help=_LEDGER_HELP)]
CreateOption = Annotated[bool, Option("--create-ledger", help="Start the ledger if it is new.")]
PublishOption = Annotated[
    str | None, Option(metavar="FILE|URL", help="Publish to a JSON lines file or a webhook.")
]
ConcurrencyOption = Annotated[int | None, Option(help="Most look-ups in flight.", show_default="64")]
TimeoutOption = Annotated[float | None, Option(help="Seconds allowed for each call.", show_default="2")]
SchedulerOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Share --max-concurrency through this Dask scheduler.")
]
PortOption = Annotated[int, Option(min=0, max=65535, help="The port, or 0 for any free one.")]
DateOrderOption = Annotated[
    Literal["day-first", "month-first"] | None, Option(help="How to read 01/02/2026.")
]
DecimalOption = Annotated[Literal[".", ","] | None, Option(help="The decimal mark, for reading 1,234.")]


def register(app: typer.Typer, demo: typer.Typer) -> None:
    from seriatim.cli import claims  # it shares this module's options

    app.command()(assign)
    app.command()(serve)
    app.command()(serve_roster)
    demo.command("assign")(demo_assign)
    ledger = typer.Typer(no_args_is_help=True, help="Explain, verify, amend and publish claim assignments.")
    for command in summary, explain, verify, reassign, publish, refused, export:
        ledger.command()(command)
    claims.register(ledger)
    app.add_typer(ledger, name="ledger")


def assign(
    claims: Annotated[str, Argument(metavar="CLAIMS", help="A CSV, TSV, xlsx or Parquet file of claims.")],
    roster: RosterOption,
    ledger: LedgerOption,
    out: OutOption,
    on: DayOption = None,
    create_ledger: CreateOption = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Decide, but record and publish nothing.")] = False,
    rejects: Annotated[
        str | None, Option(metavar="FILE.csv", help="List faulty rows here and go on, instead of refusing.")
    ] = None,
    publish: PublishOption = None,
    settings: SettingsOption = None,
    max_concurrency: ConcurrencyOption = None,
    timeout: TimeoutOption = None,
    scheduler: SchedulerOption = None,
    date_order: DateOrderOption = None,
    decimal: DecimalOption = None,
) -> None:
    """Give each claim an adjuster or a queue, and record it on the ledger."""
    batch = assignment.assign(**locals(), progress=wants_progress())
    for warning in batch.warnings:
        tell(f"Warning: {warning}", logging.WARNING)
    show(batch, batch.to_dict())
    if batch.failed_lookups:
        raise RunError(
            f"Look-ups failed for {batch.failed_lookups:,} of the claims. The next run tries them again."
        )
    if batch.rejects.height:
        raise InputError(f"The rows listed in {rejects} were not assigned. Correct them and send them again.")


def serve(
    roster: RosterOption,
    ledger: LedgerOption,
    port: PortOption = 8760,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    certificate: Annotated[
        str | None, Option(metavar="FILE.pem", help="Serve HTTPS with this private key and certificate.")
    ] = None,
    create_ledger: CreateOption = False,
    on: DayOption = None,
    publish: PublishOption = None,
    settings: SettingsOption = None,
    cache_seconds: Annotated[
        float | None, Option(help="The longest that roster-wide facts are kept.", show_default="60")
    ] = None,
    max_concurrency: ConcurrencyOption = None,
    timeout: TimeoutOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Assign claims as they arrive over HTTP. Requests carry the bearer token in SERIATIM_API_TOKEN."""
    options = {name: value for name, value in locals().items() if name not in ("port", "host", "certificate")}
    try:
        from seriatim.assignment import server
    except ModuleNotFoundError as error:
        raise InputError(
            f"Serving needs {error.name}. Install the packages of the serve extra: "
            "pip install fastapi prometheus-client uvicorn"
        ) from None

    def announce(url: str) -> None:
        gc.freeze()  # a full collection of every module's objects would hold up a claim
        show(url, {"url": url})
        print(end="", flush=True)  # a script may be waiting to read the URL

    if wants_progress():  # neither --log nor --quiet was given, and a service always keeps its audit lines
        show_events("json")
    router = assignment.AsyncRouter(**options)
    server.serve(router, host=host, port=port, certificate=certificate, on_ready=announce)


def summary(ledger: LedgerArgument) -> None:
    """Show the load, queues and shortfalls, and the entry to put in ledger_through."""
    result = assignment.summarize(ledger)
    show(result, result.to_dict())


def explain(
    ledger: LedgerArgument,
    claim_id: ClaimArgument,
    entry: Annotated[int | None, Option(help="Explain the decision that stood at this entry.")] = None,
    everyone: Annotated[bool, Option("--all", help="Name every adjuster, not only the first few.")] = False,
) -> None:
    """Verify the ledger, and say who got a claim, who else was eligible, and who was excluded and why."""
    explanation = assignment.explain(ledger, claim_id, entry)
    show(explanation.describe(None) if everyone else explanation, explanation.to_dict())


def verify(
    ledger: LedgerArgument,
    head: Annotated[str | None, Option(metavar="HASH", help="A head hash that you kept earlier.")] = None,
) -> None:
    """Check the chain of hashes, and make every decision again from its stored facts."""
    entry, hash = assignment.verify_ledger(ledger, head)
    text = f"Verified through entry {entry}: the chain holds, and every decision replays.\nHead hash {hash}"
    if head is None:
        text += "\nKeep that hash elsewhere: only --head can show that the end was cut off or written again."
    show(text, {"entry": entry, "head": hash})


def reassign(
    ledger: LedgerArgument,
    claim_id: ClaimArgument,
    adjuster_id: Annotated[str, Option("--to", metavar="ADJUSTER_ID", help="The new owner.")],
    roster: RosterOption,
    by: Annotated[str, Option(help="Who decided the move.")],
    reason: Annotated[str, Option(help="Why the claim is moved.")],
    replaces: Annotated[
        str | None, Option(metavar="ADJUSTER_ID", help="Move it only if this adjuster still owns it.")
    ] = None,
    on: DayOption = None,
    settings: SettingsOption = None,
    date_order: DateOrderOption = None,
    decimal: DecimalOption = None,
) -> None:
    """Move a claim by hand. Licence and conflict rules still hold."""
    entry = assignment.reassign(**locals())
    text = f"Claim {claim_id} is with {entry.adjuster_id}, by entry {entry.entry}: {entry.rationale}"
    show(text, entry.to_message())


def publish(
    ledger: LedgerArgument,
    to: Annotated[str, Option(metavar="FILE|URL", help="A JSON lines file, or a webhook.")],
    resend: Annotated[
        bool, Option("--resend", help="Send the messages that were set aside instead.")
    ] = False,
) -> None:
    """Send the decisions that no receiver has confirmed yet."""
    count = assignment.publish(**locals())
    show(f"Messages published: {count:,}", {"published": count})


def refused(ledger: LedgerArgument) -> None:
    """List the messages that a webhook refused, which `publish --resend` sends again."""
    messages = assignment.refused_messages(ledger)
    lines = ("Entry {entry}, claim {claim_id}: {cause}".format_map(message) for message in messages)
    show("\n".join([f"Messages set aside: {len(messages):,}", *lines]), {"refused": messages})


def export(ledger: LedgerArgument, out: OutOption) -> None:
    """Write the owner or queue of every claim on the ledger."""
    count = assignment.export(ledger, out).height
    show(f"Claims written to {out}: {count:,}", {"claims": count, "out": out})


def serve_roster(
    roster: Annotated[Path, Argument(metavar="DIR", help="A roster folder.")],
    port: PortOption = 8750,
    delay: Annotated[float, Option(min=0, help="Seconds that each call takes.")] = 0,
) -> None:
    """Serve a roster folder as the four HTTP services, on this machine only."""
    from seriatim.assignment.example import ReferenceServer
    from seriatim.assignment.services import TOKEN_VARIABLE
    from seriatim.assignment.settings import load_settings

    settings = load_settings(None, roster, {})
    source = assignment.Roster.from_folder(roster, settings.format).for_routing(settings.routing)
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    with ReferenceServer(source, given or secrets.token_urlsafe(), port, delay) as server:
        # Windows has two shells, cmd.exe and PowerShell.
        forms = ["set {}={}", '$env:{} = "{}"'] if sys.platform == "win32" else ["export {}={}"]
        exports = [] if given else [form.format(TOKEN_VARIABLE, server.token) for form in forms]
        show("\n".join([server.url, *exports]), {"url": server.url, "token": None if given else server.token})
        print(end="", flush=True)  # a script may be waiting to read the URL
        tell("Serving until Ctrl-C.")
        server.serve_forever()


def demo_assign(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the example.")] = Path("assign-demo"),
) -> None:
    """Write a synthetic hurricane's claims and a roster, then assign them."""
    from seriatim.assignment.example import DAY, write_example

    write_example(out)
    names = "claims.csv", "roster", "ledger.db", "assignments.csv"
    claims, roster, ledger, decisions = (str(out / name) for name in names)
    options = ["--roster", roster, "--ledger", ledger, "--create-ledger", "--out", decisions, "--on", DAY]
    tell(f"Wrote synthetic claims and a roster to {out}.")
    tell(f"$ seriatim assign {command_line([claims, *options])}")
    assign(claims, roster, ledger, decisions, str(DAY), create_ledger=True)
    steps = ["ledger", "explain", ledger, "C000001"], ["ledger", "verify", ledger], ["serve-roster", roster]
    tell("\n  ".join(["\nTry these next:", *(f"seriatim {command_line(step)}" for step in steps)]))
