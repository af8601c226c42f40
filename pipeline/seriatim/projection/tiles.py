"""Dividing a valuation by scenarios as well as by rows.

A tile is a chunk that projects its rows on one range of the scenarios. Its result is that much smaller, and
its worker needs only that range. No scenario's totals depend on another's, so the bits are the same.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from numbers import Integral
from typing import Self

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.projection.chunks import (
    LONGEST_SECONDS,
    MOST_CHUNKS,
    SECONDS_PER_CELL,
    Chunk,
    ResourceEstimate,
    RowSource,
    ScenarioRange,
    Span,
    Workload,
    chunk_count,
    covers,
    plan_chunks,
    usable_threads,
)
from seriatim.projection.model import Model
from seriatim.projection.totals import TotalsByBasis
from seriatim.runtime.cluster import Worker
from seriatim.runtime.environment import Device
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.rows import LANES, layout_of

REPEATED_SHARE = 0.03
"""Each range reads its rows, and projects those that read no scenario. That may add this much work."""
_VECTOR = 16  # A kernel projects whole vectors of scenarios, so ranges start at multiples of this.
_LAST_WIDTH = 0.3  # After long chunks, the last range is this much as wide, so that threads finish together.


@dataclass(frozen=True)
class ChunkSize:
    """The most rows and scenarios that the user allows in a chunk."""

    rows: int | None = None
    scenarios: int | None = None

    def __post_init__(self) -> None:
        # The totals of one scenario could not be told from those of a product that reads none.
        limits = [("chunk_rows", self.rows, 1), ("chunk_scenarios", self.scenarios, 2)]
        for name, size, least in limits:
            if size is not None and not (isinstance(size, Integral) and size >= least):
                raise InputError(f"{name} must be a whole number of {least} or more, not {size!r}.")


@dataclass(frozen=True)
class Tiling:
    """Each group of rows is projected on each range of scenarios."""

    groups: Sequence[tuple[Span, ...]]
    ranges: Sequence[ScenarioRange]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        groups, ranges = (chunk.spans for chunk in chunks), (chunk.scenarios for chunk in chunks)
        return cls(list(dict.fromkeys(groups)), list(dict.fromkeys(ranges)))

    @property
    def count(self) -> int:
        return len(self.groups) * len(self.ranges)

    @property
    def most_rows(self) -> int:
        return max(sum(span.rows for span in spans) for spans in self.groups)

    def covers(self, sources: Sequence[RowSource], scenarios: int) -> bool:
        """Return whether every row meets every scenario exactly once."""
        return covers(self.groups, sources) and _partitions(self.ranges, scenarios)

    def tiles(self, chunks: Sequence[Chunk], scenarios: int) -> list[Chunk]:
        """Divide each group's chunk. A range's tiles are consecutive, so few ranges are in use at once."""
        tiles = []
        for index, (each, chunk) in enumerate(product(self.ranges, chunks)):
            start, stop = each or (0, scenarios)
            cells = chunk.cells * stop // scenarios - chunk.cells * start // scenarios
            tiles.append(Chunk(index, chunk.spans, cells, chunk.input_hash, scenarios=each))
        return tiles


def plan_tiling(
    block: Block,
    model: Model,
    estimate: ResourceEstimate,
    workers: Sequence[Worker],
    size: ChunkSize,
    *,
    is_local: bool,
    max_concurrency: int | None = None,
    free_disk: float = math.inf,
    device: Device = "cpu",
) -> Tiling:
    """Return the chunks of a valuation: of the given size or, by default, of a few seconds of work."""
    workload, scenarios = Workload.of(block, device), model.scenarios
    if not _is_divisible(model) or (size.rows and not size.scenarios):
        starts: Sequence[int] = [0]
    elif size.scenarios:
        starts = range(0, scenarios, size.scenarios)
    else:
        work = workload.seconds[-1]
        repeated = Workload(block.extracts, *block.stats.cells_so_far(0), device=device).seconds
        most = min(math.ceil(scenarios / LANES), 1 + int(REPEATED_SHARE * work / repeated[-1]))
        threads = usable_threads(workers, max_concurrency)
        chunks = chunk_count(work, estimate.totals // most, threads, free_disk)
        starts = range_starts(scenarios, most, chunks, threads, work)
    ranges: Sequence[ScenarioRange] = list(pairwise([*starts, scenarios])) if len(starts) > 1 else [None]
    groups = plan_chunks(
        workload,
        estimate.for_ranges(ranges),
        workers,
        is_local=is_local,
        chunk_rows=size.rows,
        max_concurrency=max_concurrency,
        free_disk=free_disk,
        ranges=len(ranges),
    )
    if (tiling := Tiling(groups, ranges)).count > MOST_CHUNKS:
        raise InputError(f"A run may have up to {MOST_CHUNKS:,} chunks. Give each more rows or scenarios.")
    return tiling


def range_starts(scenarios: int, most: int, chunks: int, threads: int, work: float) -> list[int]:
    """Return where each range of scenarios starts, if `work` CPU seconds are to make this many chunks."""
    vectors = math.ceil(scenarios / _VECTOR)
    # The most ranges are best, provided that whole groups of rows make about the right number of chunks.
    counts = [count for count in range(most, 0, -1) if chunks % count <= chunks // 32]
    count, last_width = counts[0], 1.0
    if chunks <= threads:
        # All the chunks run at once, so the widest range sets the time.
        nearly_most = (each for each in counts if 2 * each > counts[0])
        count = min(nearly_most, key=lambda each: math.ceil(vectors / each) / (chunks // each))
    elif chunks // count >= threads and work / chunks > 2 * LONGEST_SECONDS:
        last_width = _LAST_WIDTH
    return [_VECTOR * int(vectors * each / (count - 1 + last_width)) for each in range(count)]


def is_complete(chunks: Sequence[Chunk], policies: int, scenarios: int) -> bool:
    """Return whether stored chunks hold this many rows on every scenario, and none of them twice."""
    tiling = Tiling.of(chunks)
    is_grid = len(chunks) == len({(chunk.spans, chunk.scenarios) for chunk in chunks}) == tiling.count
    rows = sum(span.rows for spans in tiling.groups for span in spans)
    return is_grid and rows == policies and _partitions(tiling.ranges, scenarios)


def side_by_side(by_range: Mapping[ScenarioRange, TotalsByBasis]) -> TotalsByBasis:
    """Join the totals of all the ranges. Those that read no scenario keep their single column."""
    if None in by_range:
        return by_range[None]
    ranges = sorted(filter(None, by_range))

    def joined(basis: str, key: tuple[str, str]) -> ExactSums:
        parts = [by_range[each][basis][key] for each in ranges]
        if parts[0].coarse.shape[1] == 1:
            return parts[0]
        return ExactSums(np.hstack([each.coarse for each in parts]), np.hstack([each.fine for each in parts]))

    return {basis: {key: joined(basis, key) for key in keys} for basis, keys in by_range[ranges[0]].items()}


@dataclass(frozen=True, kw_only=True)
class Slice(Chunk):
    """Some of a chunk's rows. Its worker reads the `whole` chunk, since only that has a hash to check."""

    whole: Chunk
    first_row: int


def untiled(tiles: Sequence[Chunk], estimate: ResourceEstimate, threads: int) -> list[Chunk]:
    """Return chunks of the same rows on every scenario, for a pass that cannot be divided by scenarios.

    A policy's own figures are sums of floats, whose bits would depend on the ranges. A group of rows on all
    the scenarios would be a long task, so it is sliced.
    """
    wholes: dict[tuple[Span, ...], Chunk] = {}
    for tile in tiles:
        earlier = wholes[tile.spans].cells if tile.spans in wholes else 0
        wholes[tile.spans] = Chunk(0, tile.spans, earlier + tile.cells, tile.input_hash)
    cells = sum(tile.cells for tile in tiles)
    count = min(chunk_count(cells * SECONDS_PER_CELL, estimate.totals, threads, math.inf), len(tiles))
    slices: list[Chunk] = []
    for whole in wholes.values():
        pieces = min(max(round(count * whole.cells / max(cells, 1)), 1), whole.rows)
        for start, stop in pairwise(whole.rows * each // pieces for each in range(pieces + 1)):
            spans, share = tuple(_rows_between(whole.spans, start, stop)), whole.cells // pieces
            slices.append(Slice(len(slices), spans, share, whole.input_hash, whole=whole, first_row=start))
    return slices


def _rows_between(spans: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    for part, offset, rows in spans:
        if (first := max(start, 0)) < (last := min(stop, rows)):
            yield Span(part, offset + first, last - first)
        start, stop = start - rows, stop - rows


def _is_divisible(model: Model) -> bool:
    """Return whether scenarios are read, and each alone. The test of post-level profit adds them all up."""
    stochastic = [each for each in model.basis.products if layout_of(each).reads_scenarios]
    return bool(stochastic) and not any(each.with_role("keep post-level profit") for each in stochastic)


def _partitions(ranges: Sequence[ScenarioRange], scenarios: int) -> bool:
    starts = sorted({0, *(start for start, _ in filter(None, ranges))})
    return list(ranges) in ([None], list(pairwise([*starts, scenarios])))
