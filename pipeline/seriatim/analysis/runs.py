"""Getting at a finished run, and at the in-force that it valued."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import polars as pl
from distributed.system import MEMORY_LIMIT

from seriatim.errors import InputError, RunError
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, batches_of
from seriatim.inputs.inforce.policies import Policies, policies_by_product
from seriatim.io import storage
from seriatim.io.files import reading
from seriatim.io.format import FileFormat
from seriatim.io.parts import ROW
from seriatim.io.scratch import scratch_folder
from seriatim.io.tables import open_parts
from seriatim.projection.chunks import format_bytes
from seriatim.runs.run import Run, open_run
from seriatim.runtime.worker import MEMORY_SHARE
from seriatim.standards.reserves import liabilities_of

AnyRun = Run | storage.Location
BYTES_PER_ROW = 600
"""With the working copies that an analysis makes."""


class InforceMissing(InputError):
    """A run's in-force has been moved, removed or rewritten."""


def as_run(given: AnyRun) -> Run:
    if isinstance(given, Run):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"This needs a full run, from seriatim.value, or its folder; not {type(given).__name__}."
        )
    return open_run(given)


def valuation_date(run: Run) -> str:
    return str(run.manifest.settings["valuation_date"])


def cash_value(run: Run, segment: str) -> float:
    """What the segment's policies would be paid if all surrendered on the valuation date."""
    return float(liabilities_of(segment, run.manifest.segments[segment], run.record.totals).cash_value[0])


def extracts_of(run: Run, inforce: storage.Location | None = None) -> list[Extract]:
    with _finding_inforce(run):
        return run.record.extracts(inforce)


def unstored_columns(
    run: Run, extracts: Sequence[Extract], names: Collection[str], inforce: storage.Location | None
) -> list[pl.DataFrame]:
    """Return, for each extract, `_row` and those of these columns that only its original file has."""
    parts = [extract.part for extract in extracts]
    wanted = [
        [name for name in names if name in set(part.source_columns) - set(part.columns)] for part in parts
    ]
    frames = [pl.DataFrame(schema={ROW: pl.Int64}) for _ in parts]
    if not (unstored := sorted(set().union(*wanted))):
        return frames
    reason = f"The run does not store {', '.join(unstored)}, since keep_columns did not list it"
    if parts[0].origin is None:
        raise InputError(
            f"{reason}, and its in-force was a frame, which cannot be read again. Value it again with "
            f"keep_columns={unstored}, or join the contributions of each policy to the frame on policy_id."
        )
    with _finding_inforce(run, f"{reason}, so the original is needed. "):
        originals = run.record.originals(inforce)
    format = FileFormat(**run.manifest.settings["format"])
    for position, (part, columns, original) in enumerate(zip(parts, wanted, originals, strict=True)):
        if columns:
            with scratch_folder() as staging, reading(part.name):
                [whole] = open_parts(
                    original,
                    label="inforce",
                    staging=staging,
                    expect=part.source_columns,
                    format=format.for_file(part.origin or part.name),
                    keep=columns,
                )
                frames[position] = whole.scan().collect()
    return frames


@contextmanager
def _finding_inforce(run: Run, reason: str = "") -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        cause = str(error).partition(" Say where")[0]
        raise InforceMissing(
            f"{reason}{cause} To say where the in-force of {valuation_date(run)} is now, "
            "give inforce= (--inforce), or prior_inforce= (--prior-inforce) for a prior run."
        ) from None


def cells_of(extracts: Sequence[Extract]) -> pl.DataFrame:
    rows = sum(extract.part.rows for extract in extracts)
    if rows * BYTES_PER_ROW > MEMORY_SHARE * MEMORY_LIMIT:
        raise InputError(
            f"The in-force takes about {format_bytes(rows * BYTES_PER_ROW)} for {rows:,} rows, "
            f"which is over {MEMORY_SHARE:.0%} of this machine's {format_bytes(MEMORY_LIMIT)}."
        )
    return pl.concat(batches_of(extracts), rechunk=True)


def policies_in(cells: pl.DataFrame, basis: Basis, rates: Rates) -> Iterator[Policies]:
    """A batch at a time, to spare memory. `_position` is a row's among all the cells."""
    for batch in cells.with_row_index("_position").iter_slices(BATCH_ROWS):
        yield from policies_by_product(batch, basis, rates)
