"""Projecting the chunks that have no valid checkpoint, and adding up all of them in order."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from seriatim.errors import RunError
from seriatim.events import log
from seriatim.execution.coordinator import map_in_order
from seriatim.execution.crew import TRANSFERS_AT_ONCE, Crew
from seriatim.execution.task import TransientError
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.folder import Folder
from seriatim.valuation.job import CheckpointJob
from seriatim.valuation.manifest import sha256
from seriatim.valuation.progress import progress_bar
from seriatim.valuation.sizing import seconds_for
from seriatim.valuation.totals import Totals, add_into, from_parquet, labels_of


@dataclass
class Reduction:
    """The chunks that have been added so far."""

    totals: Totals
    chunks: list[Chunk]
    files: dict[str, str]


class Checkpoints:
    def __init__(self, folder: Folder, job: CheckpointJob) -> None:
        self.folder, self.job = folder, job

    async def reusable(self, chunks: Sequence[Chunk], names: Sequence[str]) -> set[int]:
        found, present = set(), set(names)

        async def look(chunk: Chunk) -> tuple[Chunk, bool]:
            return chunk, await asyncio.to_thread(
                lambda: self._labels(chunk, self.folder.read(chunk.file)) is not None
            )

        async def note(outcome: tuple[Chunk, bool]) -> None:
            chunk, is_valid = outcome
            if is_valid:
                found.add(chunk.index)
            else:
                log.info("checkpoint is stale or damaged", chunk=chunk.index)

        await map_in_order(
            look, [chunk for chunk in chunks if chunk.file in present], note, lanes=TRANSFERS_AT_ONCE
        )
        return found

    async def reduce(
        self, crew: Crew, chunks: Sequence[Chunk], reusable: set[int], show_progress: bool
    ) -> Reduction:
        reduction = Reduction({}, [], {})
        already = sum(chunk.cells for chunk in chunks if chunk.index in reusable)

        async def project(chunk: Chunk) -> Chunk:
            if chunk.index in reusable:
                log.info("chunk reused", chunk=chunk.index, rows=chunk.rows, input_hash=chunk.input_hash)
                return chunk
            done = await crew.run(
                self.job.name(chunk),
                partial(self.job.task, chunk),
                seconds_for(chunk.rows, chunk.cells),
                lambda content: asyncio.to_thread(self._write, chunk, content),
            )
            bar.update(chunk.cells)
            log.info(
                "chunk computed",
                chunk=chunk.index,
                rows=chunk.rows,
                cells=chunk.cells,
                worker=done.worker,
                tries=done.tries,
                seconds=round(done.seconds, 4),
                input_hash=chunk.input_hash,
                output_hash=done.result["output_hash"],
            )
            return chunk

        with progress_bar(sum(chunk.cells for chunk in chunks), already, show_progress) as bar:
            await crew.map(project, chunks, lambda chunk: asyncio.to_thread(self._add, reduction, chunk))
        return reduction

    def _write(self, chunk: Chunk, content: bytes) -> dict[str, str]:
        if (labels := self._labels(chunk, content)) is None:
            raise TransientError("its result was damaged on the way")
        self.folder.write(chunk.file, content)
        return labels

    def _add(self, reduction: Reduction, chunk: Chunk) -> None:
        """Read back rather than kept: what is reduced is what is stored, and waiting takes no memory."""
        content = self.folder.read(chunk.file)
        if content is None or (labels := self._labels(chunk, content)) is None:
            raise RunError(f"{self.folder}/{chunk.file} was lost or damaged after it was written.")
        try:
            add_into(reduction.totals, from_parquet(content))
        except OverflowError as error:
            raise RunError(f"{self.job.name(chunk)} could not be added: {error}.") from None
        reduction.chunks.append(
            replace(chunk, output_hash=labels["output_hash"], platform=labels["platform"])
        )
        reduction.files[chunk.file] = sha256(content)

    def _labels(self, chunk: Chunk, content: bytes | None) -> dict[str, str] | None:
        """None unless this is a whole checkpoint of these rows, on this basis, with the measures wanted."""
        labels = labels_of(content) if content else None
        if labels is None or (labels.get("projection"), labels.get("input_hash")) != (
            self.job.identity,
            chunk.input_hash,
        ):
            return None
        return labels if set(self.job.measures) <= set(labels["measures"].split(",")) else None
