"""The commands of a claim's life, which stand under `seriatim ledger`."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from seriatim import assignment
from seriatim.cli.assignment import ClaimArgument, DayOption, LedgerArgument, RosterOption, SettingsOption
from seriatim.cli.console import show, tell
from seriatim.errors import InputError, RunError

if TYPE_CHECKING:
    import polars as pl

    from seriatim.io.writing import Output

_BY, _REASON = Option(help="Who decided."), Option(help="Why.")
ByOption = Annotated[str | None, _BY]
ReasonOption = Annotated[str | None, _REASON]
ClaimsArgument = Annotated[list[str], Argument(metavar="CLAIM_ID...", help="Claims that are on the ledger.")]
BookOption = Annotated[
    str | None, Option("--adjuster", metavar="ADJUSTER_ID", help="Take this adjuster's whole book.")
]
TableOption = Annotated[str | None, Option(metavar="FILE.csv", help="Where to write the whole table.")]
_ROWS_SHOWN = 20


def register(ledger: typer.Typer) -> None:
    for command in amend, close, withdraw, reopen, clear_conflict, import_owners, review, reroute, reindex:
        ledger.command()(command)


def amend(
    ledger: LedgerArgument,
    claim_id: ClaimArgument,
    pairs: Annotated[list[str], Argument(metavar="COLUMN=VALUE...", help="A blank value clears the column.")],
    roster: RosterOption,
    by: ByOption = None,
    reason: ReasonOption = None,
    on: DayOption = None,
    settings: SettingsOption = None,
) -> None:
    """Correct an open claim. Its owner is checked again, and the claim is rerouted if need be."""
    options = {name: value for name, value in locals().items() if name != "pairs"}
    changes = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    if len(changes) < len(pairs):
        raise InputError("Write each change once, as COLUMN=VALUE, such as loss_state=LA.")
    _show_entries([assignment.amend(changes=changes, **options)])


def close(
    ledger: LedgerArgument, claim_ids: ClaimsArgument, by: ByOption = None, reason: ReasonOption = None
) -> None:
    """Close claims, which frees their owners' capacity."""
    _end("close", **locals())


def withdraw(
    ledger: LedgerArgument, claim_ids: ClaimsArgument, by: ByOption = None, reason: ReasonOption = None
) -> None:
    """End claims that were dropped or sent in error."""
    _end("withdraw", **locals())


def reopen(
    ledger: LedgerArgument,
    claim_id: ClaimArgument,
    roster: RosterOption,
    by: ByOption = None,
    reason: ReasonOption = None,
    on: DayOption = None,
    settings: SettingsOption = None,
) -> None:
    """Open a claim again. It returns to its last owner if they are eligible."""
    _show_entries([assignment.reopen(**locals())])


def clear_conflict(
    ledger: LedgerArgument,
    claim_id: ClaimArgument,
    adjuster_id: Annotated[str, Option("--adjuster", metavar="ADJUSTER_ID", help="Whose conflict is false.")],
    roster: RosterOption,
    by: Annotated[str, _BY],
    reason: Annotated[str, _REASON],
    on: DayOption = None,
    settings: SettingsOption = None,
) -> None:
    """Record that a conflict of interest is false."""
    _show_entries([assignment.clear_conflict(**locals())])


def import_owners(
    ledger: LedgerArgument,
    claims: Annotated[str, Argument(metavar="CLAIMS", help="A file of claims with an adjuster_id column.")],
    roster: RosterOption,
    by: ByOption = None,
    reason: ReasonOption = None,
    on: DayOption = None,
    create_ledger: Annotated[bool, Option("--create-ledger", help="Start the ledger if it is new.")] = False,
    settings: SettingsOption = None,
) -> None:
    """Record open claims under the owners that they already have."""
    decisions = assignment.import_owners(**locals())
    flagged = decisions["rationale"].str.contains("; must be rerouted: ", literal=True).sum()
    if flagged:
        tell(
            f"Warning: owners may not keep {flagged:,} of these. See `seriatim ledger review`.",
            logging.WARNING,
        )
    summary = assignment.summarize(ledger)
    show(
        f"Claims on the ledger: {decisions.height:,}\nThey add to their owners' load. "
        f"If open_claims includes them already, set ledger_through to {summary.head.entry}.",
        {"claims": decisions.height, "to_reroute": flagged, "ledger_through": summary.head.entry},
    )


def review(
    ledger: LedgerArgument,
    roster: RosterOption,
    adjuster_id: BookOption = None,
    out: TableOption = None,
    on: DayOption = None,
    settings: SettingsOption = None,
) -> None:
    """List the open claims whose owner has left, lost a licence or become conflicted."""
    from seriatim.assignment.lifecycle import REVIEW_COLUMNS
    from seriatim.assignment.reports import csv_output

    output = csv_output(out, "review", REVIEW_COLUMNS, [ledger])
    table = assignment.review(ledger, roster=roster, adjuster_id=adjuster_id, on=on, settings=settings)
    _show_table(f"Open claims that need attention: {table.height:,}", table, "problem", output)


def reroute(
    ledger: LedgerArgument,
    roster: RosterOption,
    by: Annotated[str, _BY],
    reason: Annotated[str, _REASON],
    adjuster_id: BookOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Decide, but record nothing.")] = False,
    out: TableOption = None,
    on: DayOption = None,
    settings: SettingsOption = None,
) -> None:
    """Move the claims that `review` lists, or one adjuster's whole book, by the rules."""
    options = {name: value for name, value in locals().items() if name != "out"}
    from seriatim.assignment.lifecycle import MOVE_COLUMNS
    from seriatim.assignment.reports import csv_output

    output = csv_output(out, "table of moves", MOVE_COLUMNS, [ledger])
    table = assignment.reroute(**options)
    queued, stay = table["queue"].count(), int((table["adjuster_id"] == table["previous_adjuster_id"]).sum())
    title = f"{table.height - queued - stay:,} moved, {queued:,} queued, {stay:,} left with their owner."
    _show_table(title + " This was a dry run: nothing was recorded." * dry_run, table, "rationale", output)


def reindex(ledger: LedgerArgument) -> None:
    """Make the index again from the entries. This also migrates a ledger of format 1."""
    entry, hash = assignment.reindex(ledger)
    show(f"Indexed through entry {entry}.\nHead hash {hash}", {"entry": entry, "head": hash})


def _end(action: str, ledger: str, claim_ids: list[str], by: str | None, reason: str | None) -> None:
    from seriatim.assignment.operations import end
    from seriatim.assignment.schema import Action

    _show_entries(end(ledger, Action(action), claim_ids, by, reason))


def _show_entries(entries: "list[assignment.Entry]") -> None:
    lines = [f"Claim {e.claim_id} is {e.outcome}, by entry {e.entry}: {e.rationale}" for e in entries]
    messages = [entry.to_message() for entry in entries]
    show("\n".join(lines), messages[0] if len(messages) == 1 else {"claims": messages})


def _show_table(title: str, table: "pl.DataFrame", cause: str, output: "Output | None") -> None:
    from seriatim.assignment.lifecycle import UNCHECKED
    from seriatim.assignment.reports import write_csv
    from seriatim.display import Exhibit

    if output:
        write_csv(table, output)
    notes = [f"The first {_ROWS_SHOWN} are shown. --out and --json give them all."] * (
        table.height > _ROWS_SHOWN
    )
    show(
        Exhibit(title, table.head(_ROWS_SHOWN), notes) if table.height else title,
        {"claims": table.to_dicts()},
    )
    if unchecked := table[cause].str.contains(f"^(Stays: )?{UNCHECKED}").sum():
        raise RunError(
            f"{unchecked:,} of the claims {UNCHECKED}. Run the command again when their facts are in."
        )
