"""Cutting the in-force into chunks, each tied to its rows by a hash."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.inputs.reading import reading


class Span(NamedTuple):
    part: int
    """Which of the in-force's files."""
    offset: int
    rows: int


@dataclass(frozen=True)
class Chunk:
    index: int
    part: int
    offset: int
    rows: int
    cells: int
    """Policies times months times scenarios, roughly: for timing and progress."""
    input_hash: str
    output_hash: str | None = None
    platform: str | None = None
    """Where it was projected."""

    @property
    def span(self) -> Span:
        return Span(self.part, self.offset, self.rows)

    @property
    def file(self) -> str:
        return f"chunks/chunk_{self.index:06d}.parquet"


def cut_by_rows(part_rows: Sequence[int], chunk_rows: int) -> list[Span]:
    return [
        Span(part, offset, min(chunk_rows, rows - offset))
        for part, rows in enumerate(part_rows)
        for offset in range(0, rows, chunk_rows)
    ]


def cut_by_work(
    part_rows: Sequence[int],
    rows: NDArray[np.float64],
    work: NDArray[np.float64],
    each: float,
    most_rows: int,
) -> list[Span]:
    """Chunks of about `each` work, given the `work` done by the time each of `rows` is reached."""
    spans = []
    for part, (start, stop) in enumerate(pairwise(np.cumsum([0, *part_rows]))):
        batches = np.diff(np.interp([*range(start, stop, BATCH_ROWS), stop], rows, work))
        if most_rows >= BATCH_ROWS and (batches < 1.5 * each).all():
            # The check has hashed these very rows, which spares reading them once more.
            spans += [span._replace(part=part) for span in cut_by_rows([part_rows[part]], BATCH_ROWS)]
            continue
        before, after = np.interp([start, stop], rows, work)
        shares = np.linspace(before, after, max(1, round((after - before) / each)) + 1)[1:-1]
        cuts = np.unique([start, *np.interp(shares, work, rows).round().astype(int), stop])
        for first, last in pairwise((cuts - start).tolist()):
            even = -(-(last - first) // -(-(last - first) // most_rows))
            spans += [Span(part, offset, min(even, last - offset)) for offset in range(first, last, even)]
    return spans


def hashed(spans: Sequence[Span], block: Block) -> list[Chunk]:
    rows, cells = block.survey.cells_so_far(len(block.scenarios.ids))
    reached = np.interp(np.cumsum([0, *(span.rows for span in spans)]), rows, cells).round()
    unknown = [span for span in spans if span not in block.survey.hashes]
    hashes = dict(zip(unknown, map(content_hash, _cells_of(unknown, block.extracts)), strict=True))
    known = block.survey.hashes | hashes
    return [
        Chunk(index, *span, int(cells), known[span])
        for index, (span, cells) in enumerate(zip(spans, np.diff(reached), strict=True))
    ]


def _cells_of(spans: Sequence[Span], extracts: Sequence[Extract]) -> Iterator[pl.DataFrame]:
    """Small chunks are read several at a time, as each read has a fixed cost."""
    for (part, _), neighbours in groupby(spans, lambda span: (span.part, span.offset // BATCH_ROWS)):
        group = list(neighbours)
        with reading(extracts[part].part.name):
            batch = extracts[part].read(group[0].offset, group[-1].offset + group[-1].rows - group[0].offset)
        yield from (batch.slice(span.offset - group[0].offset, span.rows) for span in group)
