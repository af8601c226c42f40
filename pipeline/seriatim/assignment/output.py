"""Decisions as a table, and as a CSV file that is safe to open in a spreadsheet."""

from collections.abc import Collection, Iterable
from os import PathLike
from pathlib import Path

import polars as pl

from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry
from seriatim.assignment.ledger.store import open_ledger
from seriatim.assignment.spelling import is_address
from seriatim.errors import InputError
from seriatim.io.faults import spreadsheet_text
from seriatim.io.writing import Output, has_header

COLUMNS = ("claim_id", "adjuster_id", "queue", "rationale")


def decisions_frame(entries: Iterable[Entry]) -> pl.DataFrame:
    latest = {e.claim_id: (e.claim_id, e.adjuster_id, e.queue, e.rationale) for e in entries}
    return pl.DataFrame(list(latest.values()), dict.fromkeys(COLUMNS, pl.String), orient="row")


def export(ledger: Location, out: str | PathLike[str] | None = None) -> pl.DataFrame:
    """Where every claim on the ledger stands now."""
    output = csv_output(out, "table of decisions", COLUMNS, [ledger])
    with open_ledger(ledger) as opened:
        opened.published()  # this fails if published entries were cut off
        decisions = decisions_frame(opened.entries())
    if output:
        write_csv(decisions, output)
    return decisions


def csv_output(
    location: Location | None, role: str, columns: Iterable[str], others: Collection[Location]
) -> Output | None:
    """Return the checked output, if one is named. `others` are the command's other files and addresses."""
    if location is None:
        return None
    if is_address(location):
        raise InputError(f"The {role} must be a file on this machine.")
    if Path(location).suffix.lower() in (".xlsx", ".parquet"):
        raise InputError(f"{location}: the {role} is written as text. Name a .csv file.")
    output = Output(location, role, has_header(columns), others)
    output.check()
    return output


def write_csv(frame: pl.DataFrame, output: Output) -> None:
    texts = [name for name, dtype in frame.schema.items() if dtype == pl.String]
    safe = frame.with_columns(spreadsheet_text(pl.col(name)).alias(name) for name in texts)
    output.write(lambda stream: stream.write(safe.write_csv().encode()))
