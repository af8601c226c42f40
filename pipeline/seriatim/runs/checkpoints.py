"""A run's checkpoints: finding the valid ones, storing new ones, and adding all of them up in order."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from seriatim.errors import RunError
from seriatim.events import log_event
from seriatim.projection.chunks import Chunk
from seriatim.projection.passes import ChunkResult, Pass, describe_chunk
from seriatim.projection.totals import TotalsByBasis, add_bases_into, from_parquet, labels_of
from seriatim.runs.folder import Folder
from seriatim.runs.schema import sha256
from seriatim.runtime.concurrency import ordered_map, to_daemon_thread
from seriatim.runtime.executor import fetches_at_once
from seriatim_kernels.ir.measures import FOR_RESERVES


class Checkpoints:
    """The checkpoints of a pass. Each is a chunk's totals, in the very bytes that its worker sealed."""

    def __init__(self, folder: Folder, job: Pass, chunks: Sequence[Chunk]) -> None:
        self._folder, self._job = folder, job
        self._at_once = fetches_at_once(job.estimate.totals)
        self._measures = job.labels["measures"].split(",")
        self.chunks = list(chunks)
        """Each chunk gains its output hash and platform when its checkpoint is found or stored."""
        self.files: dict[str, str] = {}
        self.reused: dict[str, Folder] = {}  # Each file that was there already is in this folder.

    async def find(self, sources: Mapping[Folder, Sequence[str]]) -> list[Chunk]:
        """Look for valid checkpoints in these folders, and return the chunks that still lack one."""
        for folder, names in reversed(list(sources.items())):
            present = set(names) - self.reused.keys()
            stored = [(folder, chunk) for chunk in self.chunks if chunk.file in present]
            async with ordered_map(self._reuse, stored, concurrency=self._at_once) as checked:
                async for _ in checked:
                    pass
        return [chunk for chunk in self.chunks if chunk.file not in self.reused]

    async def add_up(self, first: ChunkResult | None, rest: AsyncIterator[ChunkResult]) -> TotalsByBasis:
        """Store the missing chunks' results, the `first` and the `rest`, and add up every chunk."""

        async def in_order() -> AsyncIterator[Chunk | ChunkResult]:
            for chunk in list(self.chunks):
                if chunk.file in self.reused:
                    yield chunk
                else:
                    yield first if first and first.chunk is chunk else await anext(rest)

        totals: TotalsByBasis = {}
        storing = ordered_map(self._load, in_order(), concurrency=self._at_once, lookahead=self._at_once)
        async with storing as stored:
            async for chunk, more in stored:
                try:
                    await to_daemon_thread(add_bases_into, totals, more)
                except OverflowError as error:
                    name = describe_chunk(chunk, self._job.sources)
                    raise RunError(f"{name} could not be added: {error}.") from None
        return totals

    async def _reuse(self, found: tuple[Folder, Chunk]) -> None:
        folder, chunk = found
        if await to_daemon_thread(lambda: self._accept(chunk, folder.read(chunk.file))):
            self.reused[chunk.file] = folder
            hashes = {"input_hash": chunk.input_hash, "output_hash": self.chunks[chunk.index].output_hash}
            log_event("chunk reused", chunk=chunk.index, rows=chunk.rows, **hashes)
        else:
            log_event("checkpoint is stale or damaged", chunk=chunk.index)

    async def _load(self, item: Chunk | ChunkResult) -> tuple[Chunk, TotalsByBasis]:
        return await to_daemon_thread(self._totals_of, item)

    def _totals_of(self, item: Chunk | ChunkResult) -> tuple[Chunk, TotalsByBasis]:
        """Return a checkpoint's totals. A new one is read back, so that what is added is what is stored."""
        if isinstance(item, ChunkResult):
            self._store(item)
            chunk, content = item.chunk, self._folder.read(item.chunk.file) or b""
            is_whole = content == item.parquet
        else:
            chunk, content = item, self.reused[item.file].read(item.file) or b""
            is_whole = sha256(content) == self.files[chunk.file]
        if not is_whole:
            raise RunError(f"{self._folder}/{chunk.file} was lost or damaged after it was written.")
        return chunk, with_measures(self._measures, from_parquet(content))

    def _store(self, result: ChunkResult) -> None:
        began = time.monotonic()
        if not self._accept(result.chunk, result.parquet):
            name = describe_chunk(result.chunk, self._job.sources)
            raise RunError(f"{name} was damaged on its way from worker {result.worker}.")
        self._folder.write(result.chunk.file, result.parquet)
        result.seconds["writing"] = time.monotonic() - began
        result.log(self._job, output_hash=str(self.chunks[result.chunk.index].output_hash))

    def _accept(self, chunk: Chunk, content: bytes | None) -> bool:
        """Take a checkpoint if it is whole, is of these rows and this model, and has the measures wanted."""
        labels = checkpoint_labels(content, chunk, self._job.labels["projection"])
        if labels is None or not set(self._measures) <= set(labels["measures"].split(",")):
            return False
        accepted = replace(chunk, output_hash=labels["output_hash"], platform=labels["platform"])
        self.chunks[chunk.index], self.files[chunk.file] = accepted, labels["sha256"]
        return True


def checkpoint_labels(content: bytes | None, chunk: Chunk, projection: str) -> dict[str, str] | None:
    """Return a checkpoint's labels, or None unless it is whole and is of this chunk's rows on this model."""
    labels = labels_of(content or b"") or {}
    made_from = labels.get("projection"), labels.get("input_hash")
    return labels if made_from == (projection, chunk.input_hash) else None


def with_measures(measures: Sequence[str], totals: TotalsByBasis) -> TotalsByBasis:
    """Return the totals of these measures and of those that reserves need. A checkpoint may have more."""
    wanted = {*measures, *FOR_RESERVES}
    return {
        basis: {(segment, measure): sums for (segment, measure), sums in each.items() if measure in wanted}
        for basis, each in totals.items()
    }
