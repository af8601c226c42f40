"""A valuation from end to end: check, plan, project, reduce, record."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from seriatim import storage
from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.events import log
from seriatim.execution.coordinator import abandonable, run_sync
from seriatim.execution.task import Stopwatch
from seriatim.inputs.block import Block
from seriatim.inputs.faults import RejectedRows
from seriatim.inputs.provenance import files_named
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.scratch import scratch_folder
from seriatim.valuation.checkpoints import Checkpoints, Reduction
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.dispatch import dispatcher
from seriatim.valuation.folder import REJECTS, Folder
from seriatim.valuation.job import CheckpointJob
from seriatim.valuation.lock import locked
from seriatim.valuation.manifest import Manifest, describe
from seriatim.valuation.options import Options
from seriatim.valuation.own_products import checked_block
from seriatim.valuation.planning import plan_run, require_disk
from seriatim.valuation.projection import Projection, measures_for
from seriatim.valuation.results import finish
from seriatim.valuation.resuming import Takeover, already_finished, earlier_run, publish, require_same, tidy
from seriatim.valuation.run import Run
from seriatim.valuation.sizing import Needs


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
    projection = Projection.of(block.basis, block.rates, block.scenarios)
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
