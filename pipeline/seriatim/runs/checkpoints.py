"""A run's checkpoints: finding the valid ones, storing new ones, and adding all of them up in order.

Workers that reach the run folder write the checkpoints and add them up, in batches. The client then only
renames files, and adds the batches' sums. It does the rest itself for any worker that cannot.
"""

import contextlib
import math
import pickle
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from logging import WARNING
from typing import NamedTuple

from seriatim.errors import RunError, SeriatimError
from seriatim.events import log_event
from seriatim.projection.chunks import CHECKPOINT_SECONDS_PER_BYTE, SECONDS_PER_FILE, Chunk, ScenarioRange
from seriatim.projection.passes import ChunkResult, Pass, run_pass
from seriatim.projection.tiles import side_by_side
from seriatim.projection.totals import TotalsByBasis, add_bases_into, from_parquet, labels_of
from seriatim.runs.folder import Folder
from seriatim.runtime.concurrency import ordered_map, to_daemon_thread
from seriatim.runtime.executor import Executor, fetches_at_once
from seriatim.runtime.inbox import Inbox
from seriatim.runtime.submitter import Completed
from seriatim.runtime.worker import MemoryUse, stop_if_cancelled
from seriatim_kernels.ir.measures import FOR_RESERVES

Labels = dict[str, str]


class Checkpoints:
    """The checkpoints of a pass. Each is a chunk's totals, in the very bytes that its worker sealed."""

    def __init__(
        self, executor: Executor, folder: Folder, inbox: Inbox, job: Pass, chunks: Sequence[Chunk]
    ) -> None:
        self._executor, self._folder, self._inbox, self._job = executor, folder, inbox, job
        size, measures = job.estimate.checkpoint, job.labels["measures"].split(",")
        self._at_once = fetches_at_once(size)
        memory = MemoryUse(job=0, task=(4 + _reads_at_once(size)) * (size + 1), payload=0, result=size)
        self._adder = Adder(inbox, job.labels["projection"], measures, memory)
        self._totals: dict[ScenarioRange, TotalsByBasis] = defaultdict(dict)
        self.chunks = list(chunks)
        """Each chunk gains its output hash and platform when its checkpoint is found or stored."""
        self.files: dict[str, str] = {}
        self.reused: dict[str, Folder] = {}  # Each file that was there already is in this folder.

    @property
    def missing(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.file not in self.files]

    async def reuse(self, sources: Mapping[Folder, Sequence[str]]) -> None:
        """Add up the valid checkpoints among these folders' files."""
        for folder, names in reversed(list(sources.items())):
            present = set(names)
            stored = [chunk for chunk in self.missing if chunk.file in present]
            found = await self._add(folder, stored)
            for chunk in stored:
                if labels := found.get(chunk.index):
                    self._record(chunk, labels)
                    self.reused[chunk.file] = folder
                    hashes = {"input_hash": chunk.input_hash, "output_hash": labels["output_hash"]}
                    log_event("chunk reused", chunk=chunk.index, rows=chunk.rows, **hashes)
                else:
                    log_event("checkpoint is stale or damaged", chunk=chunk.index)

    async def complete(self, before_storing: Callable[[], None]) -> TotalsByBasis:
        """Project and store the missing chunks, and return the sum of all the checkpoints.

        A run that fails before it has a result never calls `before_storing`, and so changes nothing.
        """
        new = self.missing
        try:
            await self._project(replace(self._job, inbox=self._inbox), before_storing)
        except _DraftMissingError as error:
            log_event(f"{error} The results will come through the client.", WARNING, worker=error.worker)
            await self._project(self._job, lambda: None)
        await self._add(self._folder, new)  # They are read back, so that what is added is what is stored.
        totals, self._totals = self._totals, {}
        return await to_daemon_thread(side_by_side, totals)

    async def _project(self, job: Pass, before_storing: Callable[[], None]) -> None:
        async def to_store() -> AsyncIterator[ChunkResult]:
            if first:
                yield first
            async for result in results:
                yield result

        async def store(result: ChunkResult) -> tuple[ChunkResult, Labels]:
            return result, await to_daemon_thread(self._store, result)

        async with run_pass(self._executor, job, self.missing, logs=False) as results:
            first = await anext(results, None)
            await to_daemon_thread(before_storing)
            at_once = self._at_once
            async with ordered_map(store, to_store(), concurrency=at_once, lookahead=at_once) as stored:
                async for result, labels in stored:
                    self._record(result.chunk, labels)
                    writer = "worker" if result.draft else "client"
                    result.log(job, output_hash=labels["output_hash"], written_by=writer)

    def _store(self, result: ChunkResult) -> Labels:
        began, chunk = time.monotonic(), result.chunk
        if result.draft:
            labels = result.draft.labels
            if not self._folder.move_in(chunk.file, f"{self._inbox.folder}/{result.draft.name}"):
                raise _DraftMissingError(result.worker, self._folder)
        elif labels := self._adder.labels(result.parquet, chunk):
            self._folder.write(chunk.file, result.parquet)
        else:
            raise RunError(f"{self._job.describe(chunk)} was damaged on its way from worker {result.worker}.")
        result.seconds["writing"] = time.monotonic() - began
        return labels

    def _record(self, chunk: Chunk, labels: Labels) -> None:
        self.chunks[chunk.index] = replace(
            chunk, output_hash=labels["output_hash"], platform=labels["platform"]
        )
        self.files[chunk.file] = labels["sha256"]

    async def _add(self, folder: Folder, chunks: Sequence[Chunk]) -> dict[int, Labels]:
        """Add those of these chunks' checkpoints that are valid to the totals, and return their labels."""
        # A worker then spends about as long on one batch as the client does on the sums of all.
        most, batches = math.ceil(math.sqrt(len(chunks))), []
        for _, group in groupby(chunks, lambda chunk: chunk.scenarios):
            same_range = list(group)
            count = math.ceil(len(same_range) / most)
            for each in range(count):
                some = same_range[len(same_range) * each // count : len(same_range) * (each + 1) // count]
                batches.append(Batch(folder.location, some, [self.files.get(chunk.file) for chunk in some]))

        async def from_worker(done: Completed[Batch]) -> tuple[Batch, Sum]:
            return (done.item, pickle.loads(done.result)) if done.result else await here(done.item)

        async def here(batch: Batch) -> tuple[Batch, Sum]:
            return batch, await to_daemon_thread(self._adder.add_up, folder, batch)

        at_once, found = _reads_at_once(self._adder.memory.result), dict[int, Labels]()
        async with contextlib.AsyncExitStack() as stack:
            if self._executor.is_local or not batches:
                sums = ordered_map(here, batches, concurrency=at_once, lookahead=at_once)
            else:
                completed = await stack.enter_async_context(self._executor.map(self._adder, batches))
                sums = ordered_map(from_worker, completed, concurrency=at_once, lookahead=at_once)
            async for batch, (labels, totals) in await stack.enter_async_context(sums):
                await to_daemon_thread(_add_into, self._totals[batch.chunks[0].scenarios], totals, batch)
                found |= labels
        return found


class Batch(NamedTuple):
    """Consecutive checkpoints of one range of scenarios. Those that were just stored have known hashes."""

    folder: str
    chunks: Sequence[Chunk]
    hashes: Sequence[str | None]


class Sum(NamedTuple):
    labels: dict[int, Labels]  # of the valid checkpoints, by chunk index
    totals: TotalsByBasis


@dataclass(frozen=True)
class Adder:
    """The job that checks batches of checkpoints and adds them up."""

    inbox: Inbox
    projection: str
    measures: Sequence[str]
    memory: MemoryUse
    name = "add"

    def describe(self, batch: Batch) -> str:
        return f"Adding up chunks {batch.chunks[0].index} to {batch.chunks[-1].index}"

    def expected_seconds(self, batch: Batch) -> float:
        return len(batch.chunks) * (SECONDS_PER_FILE + CHECKPOINT_SECONDS_PER_BYTE * self.memory.result)

    def payload(self, batch: Batch) -> Batch:
        return batch

    def preflight(self) -> None:
        return None

    def run(self, batch: Batch) -> bytes:
        """Return the pickled sum, or nothing if the client must look for itself."""
        with contextlib.suppress(SeriatimError):
            if self.inbox.is_reachable():
                return pickle.dumps(self.add_up(Folder(batch.folder), batch))
        return b""

    def add_up(self, folder: Folder, batch: Batch) -> Sum:
        """Return the sum of the valid checkpoints. One that has a known hash must still have it."""
        found, at_once = Sum({}, {}), _reads_at_once(self.memory.result)
        contents = folder.read_each([chunk.file for chunk in batch.chunks], at_once)
        for chunk, known, content in zip(batch.chunks, batch.hashes, contents, strict=True):
            stop_if_cancelled()
            labels = self.labels(content, chunk)
            if known and known != labels.get("sha256"):
                raise RunError(f"{folder}/{chunk.file} was lost or damaged after it was written.")
            if labels and content:
                found.labels[chunk.index] = labels
                _add_into(found.totals, with_measures(self.measures, from_parquet(content)), batch)
        return found

    def labels(self, content: bytes | None, chunk: Chunk) -> Labels:
        """Return the labels that a manifest needs, if the checkpoint is valid and has the measures."""
        labels = checkpoint_labels(content, chunk, self.projection)
        if labels is None or not set(self.measures) <= set(labels["measures"].split(",")):
            return {}
        return {name: labels[name] for name in ("output_hash", "platform", "sha256")}


class _DraftMissingError(Exception):
    """A worker sees the client's files, but its own are private, as under a copy-on-write mount."""

    def __init__(self, worker: str, folder: Folder) -> None:
        super().__init__(f"A checkpoint that worker {worker} wrote did not appear in {folder}.")
        self.worker = worker


def checkpoint_labels(content: bytes | None, chunk: Chunk, projection: str) -> Labels | None:
    """Return a checkpoint's labels, or None unless it is whole and is of this chunk on this model."""
    labels = labels_of(content or b"") or {}
    made_from = {name: labels[name] for name in ("input_hash", "scenarios") if name in labels}
    return labels if (labels.get("projection"), made_from) == (projection, chunk.labels) else None


def with_measures(measures: Sequence[str], totals: TotalsByBasis) -> TotalsByBasis:
    """Return the totals of these measures and of those that every run has. A checkpoint may have more."""
    return {
        basis: {key: sums for key, sums in each.items() if key[1] in (*measures, *FOR_RESERVES)}
        for basis, each in totals.items()
    }


def _reads_at_once(checkpoint_bytes: int) -> int:
    return min(fetches_at_once(checkpoint_bytes), 8)


def _add_into(totals: TotalsByBasis, more: TotalsByBasis, batch: Batch) -> None:
    try:
        add_bases_into(totals, more)
    except OverflowError as error:
        raise RunError(f"The chunks up to {batch.chunks[-1].index} could not be added: {error}.") from None
