"""The projection of chunks, as a job for a cluster's workers."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from seriatim import storage
from seriatim.errors import RunError
from seriatim.execution.coordinator import retried
from seriatim.execution.environment import arithmetic
from seriatim.execution.task import TransientError, begin_phase, stop_if_cancelled
from seriatim.inputs.inforce.extract import Extract, content_hash
from seriatim.inputs.inforce.policies import Policies
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.projection import Projection
from seriatim.valuation.totals import to_parquet, totals_hash
from seriatim_kernels.engine.rows import Rows

FILES_TRIED = 3
_UNREADABLE = (FileNotFoundError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class ChunkJob(ABC):
    projection: Projection
    extracts: Sequence[Extract]

    @property
    def passes(self) -> int:
        """How many times it projects each row."""
        return 1

    def obstacle(self) -> str | None:
        shared = [extract.part.path for extract in self.extracts if not extract.part.converted]
        for location in shared[:: max(len(shared) // FILES_TRIED, 1)]:
            try:
                retried(partial(_peek, location), storage.may_heal)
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
        except (OverflowError, MemoryError) as error:
            raise RunError(str(error) or "out of memory") from None

    @abstractmethod
    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes: ...

    def name(self, chunk: Chunk) -> str:
        file = storage.redact(self.extracts[chunk.part].part.name)
        return (
            f"Chunk {chunk.index} (policies {chunk.offset + 1:,} to {chunk.offset + chunk.rows:,} of {file})"
        )

    def cells(self, chunk: Chunk) -> pl.DataFrame:
        changed = (
            "the in-force has changed since it was checked, or this worker sees another copy. "
            "Put it back to resume, or overwrite the run"
        )
        try:
            cells = self.extracts[chunk.part].read(chunk.offset, chunk.rows)
        except _UNREADABLE as error:
            cause = str(error).partition("\n")[0]
            raise RunError(f"{changed} ({cause}).") from None
        except Exception as error:  # storage clients have errors of their own
            raise TransientError(f"the in-force could not be read: {error!r}") from None
        if content_hash(cells) != chunk.input_hash:
            raise RunError(f"{changed}.")
        return cells


@dataclass(frozen=True)
class CheckpointJob(ChunkJob):
    identity: str
    measures: Sequence[str]

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        totals = timed(self.projection).totals(cells, self.measures, between_slices)
        begin_phase("checkpoint")
        labels = {
            "projection": self.identity,
            "input_hash": chunk.input_hash,
            "measures": ",".join(self.measures),
            "output_hash": totals_hash(totals),
            "platform": arithmetic(),
        }
        return to_parquet(totals, labels)


def between_slices() -> None:
    """The kernel calls this before each slice of rows, so its first call ends the compiling."""
    begin_phase("kernel")
    stop_if_cancelled()


def timed(projection: Projection) -> Projection:
    return _TimedProjection(**vars(projection))


class _TimedProjection(Projection):
    def groups(self, cells: pl.DataFrame) -> Iterator[Policies]:
        for group in super().groups(cells):
            yield group
            begin_phase("read")

    def rows(self, policies: Policies) -> Rows:
        begin_phase("read")
        rows = super().rows(policies)
        begin_phase("compile")
        return rows


def _peek(location: str) -> None:
    with storage.open_binary(location, cache_type="none") as stream:
        stream.read(4)
