"""A valuation from end to end: check, plan, project, reduce, record."""

import asyncio
import contextlib
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from seriatim import storage
from seriatim.errors import RunError, SeriatimError
from seriatim.execution.cluster import connect
from seriatim.execution.coordinator import abandonable, run_sync
from seriatim.execution.crew import Crew
from seriatim.execution.workers import first_workers
from seriatim.inputs.block import Block, check_block
from seriatim.inputs.faults import RejectedRows
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.valuation.checkpoints import Checkpoints
from seriatim.valuation.folder import MANIFEST, REJECTS, SUMMARY, Folder, is_own
from seriatim.valuation.job import CheckpointJob
from seriatim.valuation.lock import locked
from seriatim.valuation.manifest import Manifest
from seriatim.valuation.options import Options
from seriatim.valuation.planning import earlier_run, plan_run, require_disk
from seriatim.valuation.projection import Projection, measures_for
from seriatim.valuation.results import finish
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
    valuation, folder = await abandonable(partial(as_valuation, given)), Folder(out)
    await abandonable(partial(earlier_run, folder))
    with contextlib.ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="seriatim-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        await abandonable(partial(stack.enter_context, locked(folder)))
        block = await abandonable(partial(_checked, valuation, scratch, folder))
        projection = Projection.of(block.basis, block.rates, block.scenarios)
        job = CheckpointJob(projection, block.extracts, projection.identity(), measures_for(options.detail))
        needs, checkpoints = Needs.of(block, options.detail), Checkpoints(folder, job)

        async with connect(options.scheduler, options.workers) as client:
            workers = await first_workers(client, options.patience)
            manifest = await abandonable(
                partial(plan_run, block, job.identity, needs, workers, folder, options)
            )
            names = await asyncio.to_thread(folder.names)
            reusable = await checkpoints.reusable(manifest.chunks, names)
            require_disk(
                needs, len(manifest.chunks) - max(len(reusable), sum("chunk_" in n for n in names)), folder
            )
            await asyncio.to_thread(_begin, folder, names, manifest, reusable)
            slots = partial(needs.slots, chunk_rows=manifest.execution["chunk_rows"])
            crew = Crew(client, job, slots, **options.for_crew())
            try:
                reduction = await checkpoints.reduce(crew, manifest.chunks, reusable, options.progress)
            except RunError as error:
                resume = (
                    ""
                    if folder.is_temporary
                    else f"\nFinished chunks are kept in {folder}; the same command resumes."
                )
                raise RunError(storage.redact(f"{error}{resume}")) from error.__cause__
        return await finish(block, folder, manifest, reduction, len(reusable), options)


def _checked(valuation: Valuation, scratch: Path, folder: Folder) -> Block:
    try:
        return check_block(valuation, scratch)
    except RejectedRows as error:
        if not folder.is_temporary:
            with contextlib.suppress(SeriatimError, OSError):  # the problems matter more than their list
                error.faults.write_rejects(scratch / REJECTS)
                folder.copy_in(REJECTS, scratch / REJECTS)
                error.add_note(f"The rows at fault are listed in {folder}/{REJECTS}")
        raise


def _begin(folder: Folder, names: list[str], manifest: Manifest, reusable: set[int]) -> None:
    """The summary goes first, so that a folder never looks finished with another run's files in it."""
    kept = {MANIFEST, *(chunk.file for chunk in manifest.chunks if chunk.index in reusable)}
    folder.remove(
        sorted(
            (name for name in names if is_own(name) and name not in kept), key=lambda name: name != SUMMARY
        )
    )
    folder.write(MANIFEST, manifest.to_json())
