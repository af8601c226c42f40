"""The `ledger` commands: what a claims manager or an auditor asks after a batch."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(no_args_is_help=True, help="Explain, verify, amend and publish claim assignments.")

Ledger = Annotated[str, Argument(metavar="LEDGER", help="An SQLite file, or a postgresql:// URL.")]
ClaimId = Annotated[str, Argument(metavar="CLAIM_ID")]
RosterOption = Annotated[str, Option(metavar="DIR", help="A roster folder, or the URL of the services.")]
Day = Annotated[str | None, Option(metavar="DATE", help="The day of assignment, as 2026-03-31 (today).")]
SettingsFile = Annotated[
    str | None, Option(metavar="FILE.toml", help="The carrier's settings (the roster's settings.toml).")
]
DateOrder = Annotated[str | None, Option(metavar="day-first|month-first", help="How to read 01/02/2026.")]
Decimal = Annotated[str | None, Option(metavar=".|,", help="The decimal mark, where 1,234 leaves doubt.")]


@app.command()
def summary(
    ledger: Ledger,
    as_json: Annotated[bool, Option("--json", help="As JSON, with each adjuster's load.")] = False,
) -> None:
    """Load, queues and shortfalls, and the entry to put in ledger_through."""
    from seriatim import assignment

    standing = assignment.summarize(ledger)
    print(json.dumps(standing.document(), indent=2) if as_json else standing)


@app.command()
def explain(
    ledger: Ledger,
    claim_id: ClaimId,
    entry: Annotated[int | None, Option(help="Explain the decision that stood at this entry.")] = None,
    everyone: Annotated[bool, Option("--all", help="Name every adjuster, not only the first few.")] = False,
) -> None:
    """Verify the ledger, and say who won a claim, who else was eligible, and who was excluded and why."""
    from seriatim import assignment

    explanation = assignment.explain(ledger, claim_id, entry)
    print(explanation.describe(None) if everyone else explanation)


@app.command()
def verify(
    ledger: Ledger,
    head: Annotated[str | None, Option(metavar="HASH", help="A head hash that you kept earlier.")] = None,
) -> None:
    """Check the chain of hashes, and make every decision again from its stored facts."""
    from seriatim import assignment

    end = assignment.verify_ledger(ledger, head)
    print(f"Verified through entry {end.entry}: the chain holds, and every decision replays.")
    print(f"Head hash {end.hash}")
    if head is None:
        print("Keep that hash elsewhere: only --head can show that the end was cut off or written again.")


@app.command()
def reassign(
    ledger: Ledger,
    claim_id: ClaimId,
    to: Annotated[str, Option(metavar="ADJUSTER_ID", help="The new owner.")],
    roster: RosterOption,
    by: Annotated[str, Option(help="Who decided it.")],
    reason: Annotated[str, Option(help="Why.")],
    replaces: Annotated[
        str | None, Option(metavar="ADJUSTER_ID", help="Only if this adjuster still owns the claim.")
    ] = None,
    on: Day = None,
    settings: SettingsFile = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
) -> None:
    """Move a claim by hand. Licence and conflict rules still hold."""
    from seriatim import assignment

    entry = assignment.reassign(
        ledger,
        claim_id,
        to,
        roster=roster,
        by=by,
        reason=reason,
        replaces=replaces,
        on=on,
        settings=settings,
        date_order=date_order,
        decimal=decimal,
    )
    print(f"Claim {claim_id} is with {entry.adjuster_id}, by entry {entry.entry}: {entry.rationale}")


@app.command()
def publish(
    ledger: Ledger,
    to: Annotated[str, Option(metavar="FILE|URL", help="A JSON lines file, or a webhook.")],
) -> None:
    """Send the decisions that no receiver has confirmed yet."""
    from seriatim import assignment

    print(f"Messages published: {assignment.publish(ledger, to):,}")


@app.command()
def export(ledger: Ledger, out: Annotated[str, Option(metavar="FILE.csv", help="Where to write.")]) -> None:
    """Write the owner or queue of every claim on the ledger."""
    from seriatim import assignment

    print(f"Claims written to {out}: {assignment.export(ledger, out).height:,}")
