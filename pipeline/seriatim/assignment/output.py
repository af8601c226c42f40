"""Decisions as a table, and as a CSV file that is safe to open in a spreadsheet."""

import os
import uuid
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import polars as pl

from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry
from seriatim.assignment.ledger.store import open_ledger
from seriatim.errors import InputError, RunError
from seriatim.inputs.faults import spreadsheet_text

COLUMNS = ("claim_id", "adjuster_id", "queue", "rationale")


def decisions_frame(entries: Iterable[Entry]) -> pl.DataFrame:
    latest = {e.claim_id: (e.claim_id, e.adjuster_id, e.queue, e.rationale) for e in entries}
    return pl.DataFrame(list(latest.values()), dict.fromkeys(COLUMNS, pl.String), orient="row")


def export(ledger: Location, out: str | PathLike[str] | None = None) -> pl.DataFrame:
    """Where every claim on the ledger stands now."""
    check_outputs({"output": out}, {"ledger": ledger})
    with open_ledger(ledger) as opened:
        decisions = decisions_frame(opened.entries())
    if out is not None:
        write_csv(decisions, out)
    return decisions


def check_outputs(outputs: Mapping[str, object], inputs: Mapping[str, object]) -> None:
    """Before anything is decided: each output can be written, and is none of the other files."""
    taken = {
        Path(path).expanduser().resolve(): role
        for role, path in inputs.items()
        if isinstance(path, str | Path)
    }
    for role, named in outputs.items():
        if not isinstance(named, str | PathLike):
            continue
        if "://" in str(named):
            raise InputError(f"The {role} must be a file on this machine.")
        path = Path(named).resolve()
        if path in taken:
            raise InputError(f"{named} is named as both the {role} and the {taken[path]}. Name another file.")
        if path.suffix.lower() in (".xlsx", ".parquet"):
            raise InputError(f"{named}: the {role} is written as text. Name a .csv file.")
        nearest = next(place for place in (path, *path.parents) if place.exists())
        if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
            raise InputError(f"{named} cannot be written. Name a file in a folder that you can write to.")
        taken[path] = role


def write_csv(frame: pl.DataFrame, out: str | PathLike[str]) -> None:
    """Whole or not at all, so that nobody imports half a batch."""
    path = draft = Path(out)
    if path.is_file() or not path.exists():  # a pipe or a device must be written to, not replaced
        path = path.resolve()
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    texts = [name for name, dtype in frame.schema.items() if dtype == pl.String]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        safe = frame.with_columns(spreadsheet_text(pl.col(name)).alias(name) for name in texts)
        draft.write_bytes(safe.write_csv().encode())
        if draft != path:
            draft.replace(path)
    except OSError as error:
        if draft != path:
            draft.unlink(missing_ok=True)
        raise RunError(
            f"{out} could not be written: {error.strerror}. The ledger is intact; run again."
        ) from None
