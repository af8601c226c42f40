"""A run's checkpoints: which are valid, storing new ones, and adding up all of them in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from seriatim.errors import RunError
from seriatim.events import log
from seriatim.execution.coordinator import abandonable, map_in_order
from seriatim.execution.task import TransientError
from seriatim.projection.chunks import Chunk
from seriatim.projection.passes import CheckpointJob
from seriatim.projection.totals import Totals, add_into, from_parquet, labels_of
from seriatim.runs.folder import Folder
from seriatim.runs.manifest import sha256
from seriatim_kernels.ir.measures import MEASURES


@dataclass
class Reduction:
    """The chunks that have been added so far."""

    totals: Totals = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)


class Checkpoints:
    def __init__(self, folder: Folder, job: CheckpointJob, chunks: Sequence[Chunk], at_once: int) -> None:
        self._folder, self._job, self._chunks, self._at_once = folder, job, chunks, at_once
        self._waiting: list[Chunk] = []
        self._valid: dict[int, tuple[Chunk, str]] = {}
        """By index, until they are added: the chunk as it was made, and the hash of its file."""
        self.reused: dict[str, Folder] = {}
        """The checkpoints that were already there, and the folder that holds each."""
        self.reduction = Reduction()

    async def find(self, sources: Mapping[Folder, Sequence[str]]) -> None:
        """Fill `reused` with the valid checkpoints among these folders' files."""

        def look(folder: Folder, chunk: Chunk) -> tuple[Chunk, str | None]:
            if output_hash := self._accept(chunk, folder.read(chunk.file)):
                self.reused[chunk.file] = folder
            return chunk, output_hash

        async def note(outcome: tuple[Chunk, str | None]) -> None:
            chunk, output_hash = outcome
            if output_hash is None:
                log.info("checkpoint is stale or damaged", chunk=chunk.index)
            else:
                hashes = {"input_hash": chunk.input_hash, "output_hash": output_hash}
                log.info("chunk reused", chunk=chunk.index, rows=chunk.rows, **hashes)

        for folder, names in reversed(list(sources.items())):
            present = set(names) - self.reused.keys()
            stored = [partial(look, folder, chunk) for chunk in self._chunks if chunk.file in present]
            await map_in_order(abandonable, stored, note, lanes=self._at_once)

    def store(self, chunk: Chunk, content: bytes) -> str:
        """Gives the hash of its totals."""
        if (output_hash := self._accept(chunk, content)) is None:
            raise TransientError("its result was damaged on the way")
        self._folder.write(chunk.file, content)
        return output_hash

    async def add(self, chunk: Chunk) -> None:
        """Read back rather than kept: what is reduced is what is stored, and waiting takes no memory."""
        self._waiting.append(chunk)
        if len(self._waiting) == self._at_once or chunk is self._chunks[-1]:
            batch, self._waiting = self._waiting, []
            await abandonable(partial(self._add_all, batch))

    def _add_all(self, chunks: Sequence[Chunk]) -> None:
        names = [chunk.file for chunk in chunks]
        contents = self._folder.each(
            lambda name: self.reused.get(name, self._folder).read(name), names, self._at_once
        )
        for chunk, content in zip(chunks, contents, strict=True):
            made, file_hash = self._valid.pop(chunk.index)
            if content is None or sha256(content) != file_hash:
                raise RunError(f"{self._folder}/{chunk.file} was lost or damaged after it was written.")
            try:
                add_into(self.reduction.totals, only(self._job.measures, from_parquet(content)))
            except OverflowError as error:
                raise RunError(f"{self._job.name(chunk)} could not be added: {error}.") from None
            self.reduction.chunks.append(made)
            self.reduction.files[chunk.file] = file_hash

    def _accept(self, chunk: Chunk, content: bytes | None) -> str | None:
        """Its output hash, if it is a whole checkpoint of these rows and basis, with the measures wanted."""
        labels = (labels_of(content) if content else None) or {}
        if (labels.get("projection"), labels.get("input_hash")) != (self._job.identity, chunk.input_hash):
            return None
        if not set(self._job.measures) <= set(labels["measures"].split(",")):
            return None
        made = replace(chunk, output_hash=labels["output_hash"], platform=labels["platform"])
        self._valid[chunk.index] = made, labels["sha256"]
        return made.output_hash


def only(measures: Sequence[str], totals: Totals) -> Totals:
    """A checkpoint kept from a run with detail has monthly measures that its neighbours lack."""
    return {key: sums for key, sums in totals.items() if key[1] in measures or key[1] not in MEASURES}
