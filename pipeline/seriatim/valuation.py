"""A valuation from end to end: check the inputs, plan the chunks, project them, reserve, and record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from seriatim.display import Exhibit, Printable, count_of
from seriatim.errors import SeriatimError
from seriatim.events import log_event
from seriatim.inputs.block import Block, defaults_used, files_named, require_unchanged, unread_columns
from seriatim.inputs.inforce.tasks import Runner
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.faults import RejectedRows, rejects_file
from seriatim.io.writing import scratch_folder
from seriatim.projection import chunks
from seriatim.projection.checking import with_runner
from seriatim.projection.chunks import ResourceEstimate, Workload, format_bytes
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim.projection.passes import Pass, valuation_pass
from seriatim.projection.tiles import ChunkSize, Tiling, plan_tiling
from seriatim.projection.totals import NET, TotalsByBasis, to_parquet
from seriatim.runs.checkpoints import Checkpoints, with_measures
from seriatim.runs.destination import Destination, open_destination
from seriatim.runs.folder import open_inbox
from seriatim.runs.record import RunRecord, keep_inputs, new_manifest
from seriatim.runs.run import Run, require_fileable, reserve, warn_about_assets, with_policy_digest
from seriatim.runs.schema import FILED_TOTALS, POLICY_RESERVES, REJECTS, TOTALS, Manifest
from seriatim.runs.text import control_exhibit, disclosures
from seriatim.runtime.cluster import THIS_MACHINE, Scheduler, Worker
from seriatim.runtime.concurrency import gather, to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.runtime.worker import Stopwatch
from seriatim.standards.allocation import allocate
from seriatim.standards.filing import total_for_filing
from seriatim_kernels.ir.measures import hedge_targets


def value(
    valuation: Valuation | storage.Location,
    out: storage.Location | None = None,
    *,
    detail: bool = False,
    overwrite: bool = False,
    chunk_rows: int | None = None,
    chunk_scenarios: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Run:
    """Project a block over its scenarios, and return its reserves.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        out: The run folder. An unfinished run there is resumed. Without it, the folder is temporary.
        detail: Whether to keep every kind of cash flow, by month and scenario.
        overwrite: Whether a run of other inputs in `out` may be replaced.
        chunk_rows: The most rows in a chunk. By default, a chunk is a few seconds of work.
        chunk_scenarios: The most scenarios in a chunk. With `chunk_rows`, the default is all of them.
        workers: The threads of a cluster that starts in this process. By default, each core has one.
        scheduler: A Dask client, cluster or address to use instead. Without this or `workers`, an active
            default Dask client is used.
        max_concurrency: The most chunks in flight. By default, it is as many as memory allows.
        semaphore: A name under which several runs share `max_concurrency`.
        patience: The seconds to wait for a silent worker or scheduler.
        progress: Whether to draw a progress bar in a terminal or notebook.
        device: Where the kernels run: `cpu`, or `cuda` for each worker's NVIDIA GPU.

    Raises:
        InputError: The input is at fault. The message lists every problem.
        RunError: The run failed. The same call resumes it.

    Examples:
        >>> run = seriatim.value("seriatim-demo/valuation.toml")
        >>> run.cte(0.98) > run.stochastic_reserve
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    size = ChunkSize(chunk_rows, chunk_scenarios)
    run = executor.run(value_on(executor, valuation, out, detail, overwrite, size))
    warn_about_assets(run)
    return run


async def value_async(
    valuation: Valuation | storage.Location,
    out: storage.Location | None = None,
    *,
    detail: bool = False,
    overwrite: bool = False,
    chunk_rows: int | None = None,
    chunk_scenarios: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Run:
    """Do what `value` does, as a coroutine. Cancelling it withdraws its tasks from the cluster."""
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    async with executor:
        run = await value_on(
            executor, valuation, out, detail, overwrite, ChunkSize(chunk_rows, chunk_scenarios)
        )
    warn_about_assets(run)
    return run


async def value_on(
    executor: Executor,
    given: Valuation | storage.Location,
    out: storage.Location | None,
    detail: bool,
    overwrite: bool,
    size: ChunkSize,
) -> Run:
    """Value a block on an executor that the caller has opened, and may use for further runs."""
    stopwatch = Stopwatch("checking")
    valuation = await to_daemon_thread(as_valuation, given)
    async with open_destination(out, overwrite) as destination:
        with scratch_folder() as scratch:
            rejects = None if out is None else destination.folder.location_of(REJECTS)
            block = await with_runner(executor, partial(_check, valuation, scratch, rejects))

            stopwatch.begin("planning")
            model = Model.of(block.basis, block.rates, block.scenarios)
            identity = await to_daemon_thread(model.identity, executor.device)
            manifest = await to_daemon_thread(new_manifest, block, identity, detail, executor.device)
            if (run := await to_daemon_thread(destination.finished_run, manifest)) is None:
                estimate = ResourceEstimate.of_valuation(model, block, detail)
                workers = await executor.workers()
                plan = partial(_plan, manifest, block, model, estimate, destination, executor, workers, size)
                manifest, estimate = await with_runner(executor, plan)

                stopwatch.begin("projecting")
                job = valuation_pass("value", model, identity, detail, block.extracts, estimate)
                checkpoints, totals = await _project(executor, job, manifest, destination)

                stopwatch.begin("reserving")
                with destination.explaining_how_to_resume():
                    run = await _reserve(executor, block, manifest, checkpoints, totals, destination)
        seconds = {f"{phase}_seconds": round(spent, 6) for phase, spent in stopwatch.stop().items()}
        log_event("run finished", digest=run.digest, **run.chunks, **seconds)
    return run


def _check(valuation: Valuation, scratch: Path, rejects: storage.Location | None, runner: Runner) -> Block:
    """Return the checked block, or raise every problem and list the rows at fault in `rejects`."""
    try:
        return checked_block(valuation, scratch, runner)
    except RejectedRows as error:
        if rejects is not None:
            try:
                (output := rejects_file(rejects, files_named(valuation))).write(error.faults.write_csv)
                error.add_note(f"The rows at fault are listed in {output}")
            except SeriatimError as failure:  # the problems matter more than their list
                error.add_note(str(failure))
        raise


def _plan(
    manifest: Manifest,
    block: Block,
    model: Model,
    estimate: ResourceEstimate,
    destination: Destination,
    executor: Executor,
    workers: Sequence[Worker],
    size: ChunkSize,
    runner: Runner,
) -> tuple[Manifest, ResourceEstimate]:
    """Return the manifest with its chunks: those of the run in the folder, if its checkpoints may serve."""
    earlier = destination.plan
    tiling = Tiling.of(earlier.chunks if earlier else [])
    is_alike = earlier and earlier.projection == manifest.projection and earlier.detail >= manifest.detail
    may_keep = destination.must_match or (is_alike and size == ChunkSize())
    if not (may_keep and tiling.covers(block.extracts, model.scenarios)):
        tiling = plan_tiling(
            block,
            model,
            estimate,
            workers,
            size,
            is_local=executor.is_local,
            max_concurrency=executor.max_concurrency,
            free_disk=destination.working.free_bytes(),
            device=executor.device,
        )
    estimate = estimate.for_ranges(tiling.ranges)
    memory = estimate.on_worker(tiling.most_rows, executor.is_local)
    chunks.require_memory(estimate, memory, workers)
    slots = [memory.slots(worker) for worker in workers]
    execution = {
        "workers": len(workers),
        "threads": sum(worker.threads for worker in workers),
        "chunk_rows": tiling.most_rows,
        "chunk_scenarios": round(estimate.range_share * model.scenarios),
        "max_concurrency": min(sum(slots), executor.max_concurrency or sum(slots)),
        "slots_per_worker": max(slots),
        "worker_bytes": memory.job + max(slots) * memory.task,
        "client_bytes": estimate.client,
        "chunk_bytes": memory.task,
        "checkpoint_bytes": estimate.checkpoint,
        "disk_bytes": estimate.disk(tiling.count),
    }
    planned = tiling.tiles(chunks.make_chunks(tiling.groups, Workload.of(block), runner), model.scenarios)
    cells = sum(chunk.cells for chunk in planned)
    manifest = replace(manifest, chunks=planned, cells=cells, execution=execution)
    require_unchanged(block)
    destination.require_harmless(manifest, block)
    return manifest, estimate


async def _project(
    executor: Executor, job: Pass, manifest: Manifest, destination: Destination
) -> tuple[Checkpoints, TotalsByBasis]:
    """Project the chunks that have no checkpoint, and return all the checkpoints with their sum."""
    async with open_inbox(destination.folder) as inbox:
        checkpoints = Checkpoints(executor, destination.working, inbox, job, manifest.chunks)
        with destination.explaining_how_to_resume():
            await checkpoints.reuse(destination.sources)
        kept = checkpoints.reused
        await to_daemon_thread(destination.require_disk, job.estimate.disk(len(checkpoints.missing)), kept)
        log_event("run planned", chunks=len(manifest.chunks), reusable=len(kept), **manifest.execution)
        with destination.explaining_how_to_resume():
            return checkpoints, await checkpoints.complete(partial(destination.begin, manifest, kept))


async def _reserve(
    executor: Executor,
    block: Block,
    manifest: Manifest,
    checkpoints: Checkpoints,
    totals: TotalsByBasis,
    destination: Destination,
) -> Run:
    """Work out the reserves from the totals, with any further passes that they need, and write the run."""
    folder = destination.working
    files = await to_daemon_thread(keep_inputs, block, folder) | dict(sorted(checkpoints.files.items()))
    record = RunRecord(folder, replace(manifest, chunks=checkpoints.chunks, files=files))
    record.scenarios = block.scenarios
    record.totals_by_basis = with_measures(hedge_targets(block.basis.products), totals)
    stored = {TOTALS: record.totals_by_basis}
    if filed_totals := await total_for_filing(executor, record, block.extracts):
        record.filed_totals = stored[FILED_TOTALS] = filed_totals

    run: Run
    run, sealed = await gather(
        to_daemon_thread(reserve, record, computed=len(manifest.chunks) - len(checkpoints.reused)),
        to_daemon_thread(lambda: {name: to_parquet(each, {}) for name, each in stored.items()}),
    )
    require_fileable(run)
    if block.valuation.allocates:
        with scratch_folder() as scratch:
            path = scratch / POLICY_RESERVES
            digest = await allocate(executor, record, block.extracts, run.filed, run.gross, path)
            run = with_policy_digest(run, digest)
            await to_daemon_thread(folder.copy_in, POLICY_RESERVES, path)
            files[POLICY_RESERVES] = await to_daemon_thread(storage.sha256, path)

    await to_daemon_thread(destination.finish, run, sealed, totals[NET])
    return run


@dataclass(frozen=True, repr=False)
class Check(Printable):
    """The control totals of sound inputs, and the resources that a run would take on this machine."""

    control_totals: pl.DataFrame
    left_out: dict[str, float]
    """The control totals of the rows that `where` leaves out."""
    scenarios: int
    cells: int
    chunks: int
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int
    notes: list[str]
    """The work that lies ahead, the defaults that are used, and the columns that are not read."""

    def summary(self) -> dict[str, Any]:
        """Return the figures as plain JSON values."""
        return vars(self) | {"control_totals": self.control_totals.to_dicts()}

    def exhibit(self) -> Exhibit:
        exhibit = control_exhibit("The inputs are sound.", self.control_totals, self.left_out)
        return replace(exhibit, notes=self.notes)


def check(
    valuation: Valuation | storage.Location,
    *,
    detail: bool = False,
    rejects: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    patience: float = 60,
) -> Check:
    """Check a valuation without projecting it, and return its control totals and the work ahead.

    The cluster's options are those of `seriatim.value`. Only an in-force of over a million rows uses them.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        detail: Whether to estimate the memory and disk for a run with detail.
        rejects: A CSV file in which to list the rows at fault, if there are any.

    Raises:
        InputError: The input is at fault. The message lists every problem, as that of `value` would.

    Examples:
        >>> seriatim.check("seriatim-demo/valuation.toml").control_totals.columns[:5]
        ['plan', 'rows', 'policies', 'face_amount', 'account_value']
    """
    executor, valuation = Executor(workers, scheduler, patience=patience), as_valuation(valuation)
    if rejects is not None:
        rejects_file(rejects, files_named(valuation)).check()
    with scratch_folder() as scratch:
        block = executor.run(with_runner(executor, partial(_check, valuation, scratch, rejects)))
    workload, model = Workload.of(block), Model.of(block.basis, block.rates, block.scenarios)
    estimate = ResourceEstimate.of_valuation(model, block, detail)
    tiling = plan_tiling(block, model, estimate, [THIS_MACHINE], ChunkSize(), is_local=True)
    estimate = estimate.for_ranges(tiling.ranges)
    use = estimate.on_worker(tiling.most_rows, is_local=True)
    threads = min(max(use.slots(THIS_MACHINE), 1), tiling.count)
    memory, disk = use.job + threads * use.task, estimate.disk(tiling.count)
    totals, scenarios = block.stats.control_totals(), len(block.scenarios.ids)
    cells, seconds = int(workload.cells[-1]), float(workload.seconds[-1])
    months = max(segment.months for segment in block.segments.values())
    cut_short = block.stats.control_totals(cut_short_only=True)
    notes = [
        f"Work: {cells:,} cells over {scenarios:,} scenarios and {months:,} months, "
        f"roughly {seconds:,.0f} CPU seconds in {count_of(tiling.count, 'chunk')}",
        f"Memory: up to about {format_bytes(memory)} on {threads} of this machine's threads. "
        f"Disk: up to {format_bytes(disk)}",
        *disclosures(totals, cut_short, defaults_used(block), unread_columns(block)),
        *block.notes,
    ]
    frame = pl.DataFrame([{"plan": plan, **total} for plan, total in totals.items()])
    return Check(frame, block.left_out, scenarios, cells, tiling.count, seconds, memory, disk, notes)
