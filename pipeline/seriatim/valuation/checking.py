"""Checking a valuation without projecting it."""

import math
from dataclasses import dataclass

import polars as pl
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from seriatim import storage
from seriatim.execution.workers import Worker
from seriatim.inputs.disclosure import defaults_used, unread_columns
from seriatim.inputs.faults import RejectedRows, rejects_file
from seriatim.inputs.provenance import files_named
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.scratch import scratch_folder
from seriatim.valuation.own_products import checked_block
from seriatim.valuation.printing import control_table, disclosures
from seriatim.valuation.sizing import PROCESS_BYTES, Needs, lay_out, size


@dataclass(frozen=True, repr=False)
class Check:
    """Sound inputs: their control totals, and what a run of them would take on this machine."""

    control_totals: pl.DataFrame
    left_out: dict[str, float]
    """The control totals of the rows that `where` leaves out."""
    scenarios: int
    cells: int
    chunks: int
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int
    text: str

    def __repr__(self) -> str:
        return self.text


def check(
    valuation: Valuation | storage.Location, *, detail: bool = False, rejects: storage.Location | None = None
) -> Check:
    """Raise InputError with every problem, as `value` would, and list the rows at fault in `rejects`."""
    valuation = as_valuation(valuation)
    output = None if rejects is None else rejects_file(rejects, files_named(valuation))
    if output:
        output.check()
    try:
        with scratch_folder() as scratch:
            block = checked_block(valuation, scratch)
    except RejectedRows as error:
        if output:
            output.write(error.faults.write_csv)
            error.add_note(f"The rows at fault are listed in {output}")
        raise
    needs, totals = Needs.of(block, detail), block.survey.control_totals()
    here = Worker("", CPU_COUNT, MEMORY_LIMIT, 0)
    spans = lay_out(block, needs, [here], None, math.inf)
    chunk_rows, scenarios = max(span.rows for span in spans), len(block.scenarios.ids)
    at_once = min(max(needs.slots(here, chunk_rows), 1), len(spans))
    memory = needs.worker_bytes(chunk_rows, at_once) + needs.client_bytes - PROCESS_BYTES
    disk, months = needs.disk_bytes(len(spans)), max(segment.months for segment in block.segments.values())
    lines = [
        "The inputs are sound.",
        "",
        *control_table(totals, block.left_out),
        "",
        f"Work: {needs.cells:,} cells over {scenarios:,} scenarios and {months:,} months, "
        f"roughly {needs.cpu_seconds:,.0f} CPU seconds in {len(spans):,} chunks",
        f"Memory: up to about {size(memory)} on {at_once} of this machine's threads. Disk: up to "
        f"{size(disk)}",
        *disclosures(
            totals,
            block.survey.control_totals(cut_short_only=True),
            defaults_used(block),
            unread_columns(block),
        ),
        *block.notes,
    ]
    frame = pl.DataFrame([{"plan": plan, **total} for plan, total in totals.items()])
    return Check(
        frame,
        block.left_out,
        scenarios,
        needs.cells,
        len(spans),
        needs.cpu_seconds,
        memory,
        disk,
        "\n".join(lines),
    )
