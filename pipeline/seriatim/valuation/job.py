"""The projection of chunks, as a job for a cluster's workers."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from seriatim import storage
from seriatim.errors import RunError, SeriatimError
from seriatim.execution.environment import environment
from seriatim.execution.task import TransientError, stop_if_cancelled
from seriatim.inputs.inforce.extract import Extract, content_hash
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.projection import Projection
from seriatim.valuation.totals import to_parquet, totals_hash

FILES_TRIED = 3


@dataclass(frozen=True)
class ChunkJob(ABC):
    projection: Projection
    extracts: Sequence[Extract]

    def obstacle(self) -> str | None:
        shared = [extract.part.path for extract in self.extracts if not extract.part.converted]
        for location in shared[:FILES_TRIED]:
            try:
                with storage.open_binary(location, cache_type="none") as stream:
                    stream.read(4)
            except Exception as error:
                return storage.redact(
                    f"cannot see the in-force {location} ({error!r}). Put it on storage that every worker "
                    "reaches by the same path or URL, with credentials of its own."
                )
        return None

    def task(self, chunk: Chunk) -> bytes:
        """What we converted to Parquet is only on this machine, so its rows travel with the task."""
        extract = self.extracts[chunk.part]
        return pickle.dumps(
            (chunk, extract.read(chunk.offset, chunk.rows) if extract.part.converted else None)
        )

    def __call__(self, task: bytes) -> bytes:
        chunk, cells = pickle.loads(task)
        try:
            return self.result(chunk, self.cells(chunk) if cells is None else cells)
        except (SeriatimError, OverflowError, MemoryError, pl.exceptions.PanicException) as error:
            raise RunError(f"{self.name(chunk)} failed: {str(error) or 'out of memory'}") from None

    @abstractmethod
    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes: ...

    def name(self, chunk: Chunk) -> str:
        file = storage.redact(self.extracts[chunk.part].part.name)
        return (
            f"Chunk {chunk.index} (policies {chunk.offset + 1:,} to {chunk.offset + chunk.rows:,} of {file})"
        )

    def cells(self, chunk: Chunk) -> pl.DataFrame:
        changed = "the in-force has changed since it was checked. Put it back to resume, or overwrite the run"
        try:
            cells = self.extracts[chunk.part].read(chunk.offset, chunk.rows)
        except (FileNotFoundError, pl.exceptions.PolarsError) as error:
            raise RunError(storage.redact(f"{changed} ({str(error).splitlines()[0]})")) from None
        except Exception as error:  # storage clients have errors of their own
            raise TransientError(storage.redact(f"the in-force could not be read: {error!r}")) from None
        if content_hash(cells) != chunk.input_hash:
            raise RunError(changed)
        return cells


@dataclass(frozen=True)
class CheckpointJob(ChunkJob):
    identity: str
    measures: Sequence[str]

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        totals = self.projection.totals(cells, self.measures, stop_if_cancelled)
        labels = {
            "projection": self.identity,
            "input_hash": chunk.input_hash,
            "measures": ",".join(self.measures),
            "output_hash": totals_hash(totals),
            "platform": environment()["platform"],
        }
        return to_parquet(totals, labels)
