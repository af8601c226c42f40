"""A valuation from end to end: check, plan, project, reduce, record."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.events import log
from seriatim.execution.coordinator import abandonable, run_sync
from seriatim.execution.task import Stopwatch
from seriatim.execution.workers import Worker
from seriatim.inputs.block import Block, defaults_used, unread_columns
from seriatim.inputs.provenance import files_named, require_unchanged
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.faults import RejectedRows, rejects_file
from seriatim.io.scratch import scratch_folder
from seriatim.projection.chunks import PROCESS_BYTES, Chunk, Needs, hashed, lay_out, require_memory, size
from seriatim.projection.model import Model, measures_for
from seriatim.projection.own_products import checked_block
from seriatim.projection.passes import CheckpointJob, Options, dispatcher
from seriatim.projection.totals import Totals, to_parquet
from seriatim.runs.checkpoints import Checkpoints, Reduction
from seriatim.runs.folder import (
    CASHFLOWS,
    FILED_TOTALS,
    MANIFEST,
    POLICY_RESERVES,
    REJECTS,
    RESERVES,
    SUMMARY,
    TOTALS,
    Folder,
    locked,
)
from seriatim.runs.manifest import Manifest, as_json, describe, sha256
from seriatim.runs.overwrite import Takeover, already_finished, earlier_run, publish, require_same, tidy
from seriatim.runs.record import Record, keep_inputs, parquet
from seriatim.runs.run import Run
from seriatim.runs.text import control_table, disclosures
from seriatim.standards.allocation import allocate
from seriatim.standards.filing import total_for_filing
from seriatim.standards.reserves import cashflows_frame
from seriatim_kernels.ir.measures import FOR_RESERVES

MOST_CHUNKS = 1_000_000


def plan_run(
    block: Block,
    projection: str,
    needs: Needs,
    workers: Sequence[Worker],
    earlier: Manifest | None,
    folder: Folder,
    options: Options,
) -> Manifest:
    if (
        earlier
        and _covers(earlier, block)
        and not (options.overwrite and _lays_out_afresh(earlier, projection, options))
    ):
        spans = [chunk.span for chunk in earlier.chunks]
    else:
        spans = lay_out(block, needs, workers, options.chunk_rows, folder.free_bytes())
    if len(spans) > MOST_CHUNKS:
        raise InputError(f"{len(spans):,} chunks are over the limit of {MOST_CHUNKS:,}; give each more rows.")

    chunk_rows = max(span.rows for span in spans)
    require_memory(needs, workers, chunk_rows, MEMORY_LIMIT)
    footprint = needs.footprint(chunk_rows)
    slots = [footprint.slots(worker) for worker in workers]
    chunks = hashed(spans, block)
    require_unchanged(block.files)
    execution = {
        "workers": len(workers),
        "threads": sum(worker.threads for worker in workers),
        "chunk_rows": chunk_rows,
        "max_concurrency": min(sum(slots), options.max_concurrency or sum(slots)),
        "slots_per_worker": max(slots),
        "worker_bytes": needs.worker_bytes(chunk_rows, max(slots)),
        "client_bytes": needs.client_bytes,
        "chunk_bytes": footprint.chunk_bytes,
        "checkpoint_bytes": needs.totals_bytes,
        "disk_bytes": needs.disk_bytes(len(chunks)),
    }
    return describe(block, projection, options.detail, chunks, execution)


def require_disk(needs: Needs, chunks_to_write: int, folder: Folder, to_remove: Sequence[str]) -> None:
    if (needed := needs.disk_bytes(chunks_to_write)) > (free := folder.free_bytes(to_remove)):
        raise InputError(
            f"The run needs up to {size(needed)} in {folder}, which has {size(free)} free. "
            "Free some space, give chunks more rows, or leave out the detail."
        )


def _lays_out_afresh(earlier: Manifest, projection: str, options: Options) -> bool:
    """The old layout is worth keeping only for the checkpoints that may still be valid in it."""
    return bool(options.chunk_rows) or earlier.projection != projection or options.detail > earlier.detail


def _covers(earlier: Manifest, block: Block) -> bool:
    """Whether its chunks take every row of this in-force exactly once."""
    reached = [0] * len(block.extracts)
    for part, offset, rows in (chunk.span for chunk in earlier.chunks):
        if not 0 <= part < len(reached) or offset != reached[part] or rows < 1:
            return False
        reached[part] += rows
    return reached == [extract.part.rows for extract in block.extracts]


async def finish(
    block: Block, folder: Folder, manifest: Manifest, reduction: Reduction, reused: int, options: Options
) -> Run:
    """Reserve the block and write its results. The summary comes last, and marks the folder finished."""
    record = await abandonable(partial(_record, block, folder, manifest, reduction))
    if block.deterministic_scenarios or any(segment.has_npr for segment in block.segments.values()):
        record.filed_totals = await total_for_filing(record, block.extracts, options)
    total = len(manifest.chunks)
    chunks = {"total": total, "computed": total - reused, "reused": reused}
    run = (await abandonable(partial(Run.reserved, record.manifest, record, chunks))).accepted()
    if block.valuation.policy_reserves:
        with scratch_folder() as scratch:
            path = scratch / POLICY_RESERVES
            run = run.allocated(await allocate(run, block.extracts, path, options))
            await abandonable(partial(folder.copy_in, POLICY_RESERVES, path))
            run.manifest.files[POLICY_RESERVES] = await abandonable(partial(storage.sha256, str(path)))
    await abandonable(partial(_write, run, reduction.totals))
    return run


def result_tables(run: Run, totals: Totals) -> dict[str, pl.DataFrame]:
    """By file name. `verify` rebuilds each of these, and compares it with the stored one."""
    tables = {RESERVES: run.scenario_reserves}
    if run.manifest.detail:
        tables[CASHFLOWS] = cashflows_frame(run.manifest.segments, totals, run.scenario_ids)
    return tables


def _record(block: Block, folder: Folder, manifest: Manifest, reduction: Reduction) -> Record:
    manifest = replace(manifest, chunks=reduction.chunks, files=keep_inputs(block, folder) | reduction.files)
    record = Record(folder, manifest)
    record.scenarios = block.scenarios
    record.totals = {key: sums for key, sums in reduction.totals.items() if key[1] in FOR_RESERVES}
    return record


def _write(run: Run, totals: Totals) -> None:
    folder, manifest = run.record.folder, run.manifest

    def write(name: str, content: bytes) -> None:
        folder.write(name, content)
        manifest.files[name] = sha256(content)

    write(TOTALS, to_parquet(run.record.totals, {}))
    if run.record.filed_totals:
        write(FILED_TOTALS, to_parquet(run.record.filed_totals, {}))
    for name, table in result_tables(run, totals).items():
        write(name, parquet(table))
    folder.write(MANIFEST, content := manifest.to_json())
    folder.write(SUMMARY, as_json(run.summary() | {"manifest_sha256": sha256(content)}))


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


def value(
    valuation: Valuation | storage.Location, out: storage.Location | None = None, **options: Any
) -> Run:
    """Value a block, and write the run to the folder `out`, resuming whatever of it is there.

    Options: detail, overwrite, chunk_rows, workers, scheduler, max_concurrency, semaphore, patience and
    progress.
    """
    return run_sync(_value(valuation, out, Options.of(options))).warned()


async def value_async(
    valuation: Valuation | storage.Location, out: storage.Location | None = None, **options: Any
) -> Run:
    """`value`, to be awaited."""
    return (await _value(valuation, out, Options.of(options))).warned()


async def _value(given: Valuation | storage.Location, out: storage.Location | None, options: Options) -> Run:
    stopwatch = Stopwatch("checking")
    valuation, folder = await abandonable(partial(as_valuation, given)), Folder(out)
    await abandonable(partial(earlier_run, folder, options.overwrite))  # refused before a lock is left in it
    async with locked(folder):
        if await abandonable(folder.current) is not folder:
            await abandonable(partial(publish, folder))
        earlier = await abandonable(partial(earlier_run, folder, options.overwrite))
        with scratch_folder() as scratch:
            block = await abandonable(partial(_checked, valuation, scratch, folder))
            stopwatch.begin("planning")
            job, run = await abandonable(partial(_job, block, options.detail)), None
            if earlier and not options.overwrite:
                wanted = await abandonable(partial(describe, block, job.identity, options.detail, [], {}))
                require_same(wanted, earlier, folder)
                run = await abandonable(partial(already_finished, wanted, folder))
            if run is None:
                takeover = await abandonable(partial(Takeover, folder, earlier))
                manifest, reduction, reused = await _project(block, job, takeover, options, stopwatch)
                stopwatch.begin("reserving")
                with _resumable(folder):
                    run = await finish(block, takeover.working, manifest, reduction, reused, options)
                    await abandonable(partial(publish, folder))
                run.record.folder = folder
        await abandonable(partial(tidy, folder))
    seconds = {f"{phase}_seconds": round(spent, 6) for phase, spent in stopwatch.stop().items()}
    log.info("run finished", digest=run.digest, **run.chunks, **seconds)
    return run


async def _project(
    block: Block,
    job: CheckpointJob,
    takeover: Takeover,
    options: Options,
    stopwatch: Stopwatch,
) -> tuple[Manifest, Reduction, int]:
    """The plan, the sum of its chunks, and how many of them were already there."""
    needs = Needs.of(block, options.detail, options.scheduler is None, options.max_concurrency)
    folder = takeover.working
    async with dispatcher(options) as cluster:
        manifest = await abandonable(
            partial(plan_run, block, job.identity, needs, cluster.workers, takeover.layout, folder, options)
        )
        footprint, chunks = needs.footprint(manifest.execution["chunk_rows"]), manifest.chunks
        checkpoints = Checkpoints(folder, job, chunks, footprint.transfers)
        await abandonable(partial(takeover.require_harmless, manifest, block))
        await checkpoints.find(takeover.sources)
        kept = checkpoints.reused
        reusable = {chunk.index for chunk in chunks if chunk.file in kept}
        await abandonable(partial(require_disk, needs, len(chunks) - len(kept), folder, takeover.stale(kept)))
        log.info("run planned", chunks=len(chunks), reusable=len(reusable), **manifest.execution)

        def store(chunk: Chunk, content: bytes) -> str:
            takeover.begin(manifest, kept)
            return checkpoints.store(chunk, content)

        stopwatch.begin("projecting")
        with _resumable(folder):
            await cluster.run(
                job,
                chunks,
                footprint,
                store,
                lambda chunk, _: checkpoints.add(chunk),
                event="chunk computed",
                details=lambda output_hash: {"output_hash": output_hash},
                skip=reusable,
            )
            await abandonable(partial(takeover.begin, manifest, kept))
            await abandonable(partial(takeover.gather, kept))
    return manifest, checkpoints.reduction, len(reusable)


def _job(block: Block, detail: bool) -> CheckpointJob:
    projection = Model.of(block.basis, block.rates, block.scenarios)
    return CheckpointJob(projection, block.extracts, projection.identity(), measures_for(detail))


def _checked(valuation: Valuation, scratch: Path, folder: Folder) -> Block:
    try:
        return checked_block(valuation, scratch)
    except RejectedRows as error:
        if not folder.is_temporary:
            with contextlib.suppress(SeriatimError, OSError):  # the problems matter more than their list
                error.faults.write_rejects(folder.location_of(REJECTS), files_named(valuation))
                error.add_note(f"The rows at fault are listed in {folder}/{REJECTS}")
        raise


@contextlib.contextmanager
def _resumable(folder: Folder) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if folder.is_temporary:
            raise
        resume = f"Finished chunks are kept in {folder}; the same command resumes."
        raise RunError(f"{error}\n{resume}") from error.__cause__
    except InputError as error:
        if not folder.is_temporary:
            error.add_note(
                "Correct the input and give --overwrite, which reuses the chunks that are still valid."
            )
        raise
