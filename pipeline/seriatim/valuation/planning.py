"""Deciding a run's chunks, and whether there is room for it."""

from collections.abc import Sequence

from distributed.system import MEMORY_LIMIT

from seriatim.errors import InputError
from seriatim.execution.workers import Worker
from seriatim.inputs.block import Block
from seriatim.inputs.provenance import require_unchanged
from seriatim.valuation.chunks import hashed
from seriatim.valuation.folder import Folder
from seriatim.valuation.manifest import Manifest, describe
from seriatim.valuation.options import Options
from seriatim.valuation.sizing import Needs, lay_out, require_memory, size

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
