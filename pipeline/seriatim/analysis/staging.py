"""Working copies of an in-force on disk, which spare an analysis from holding the rows in memory.

A pass reads staged rows as it reads the in-force's own files.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from seriatim.inputs.inforce.columns import COMPRESSION_WEIGHT, column_of
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash, typed_batches
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.segments import SegmentBasis
from seriatim.io.headers import column_name
from seriatim.io.parts import ROW
from seriatim.projection.chunks import Chunk, ResourceEstimate, RowSource, Workload, make_chunks, plan_chunks
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, sum_pass, totals_of
from seriatim.projection.totals import NET, Totals
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor

KEPT = "kept:"  # A column that is kept for grouping has this prefix, so that the model cannot read it.


@dataclass(frozen=True)
class StagedRows:
    """A row source in a temporary Arrow file on the client."""

    name: str
    path: Path
    rows: int
    hidden_columns: tuple[str, ...] = ()
    shared_location: None = None

    def read(self, offset: int, length: int) -> pl.DataFrame:
        return scan([self]).slice(offset, length).drop(self.hidden_columns).collect().rechunk()


def stage(
    batches: Iterable[pl.DataFrame],
    scratch: Path,
    name: str = "the in-force",
    compression: Literal["lz4", "uncompressed"] = "lz4",
) -> list[StagedRows]:
    """Write each batch that has rows to a file in `scratch`. Messages call the rows `name`."""
    staged = []
    for batch in filter(len, batches):
        batch.rechunk().write_ipc(path := scratch / uuid.uuid4().hex, compression=compression)
        staged.append(StagedRows(name, path, len(batch)))
    return staged


def restage(
    sources: Sequence[StagedRows], change: Callable[[pl.DataFrame], pl.DataFrame], scratch: Path
) -> list[StagedRows]:
    """Stage the rows again, with a change made to each source's."""
    return stage((change(source.read(0, source.rows)) for source in sources), scratch)


def scan(sources: Sequence[StagedRows]) -> pl.LazyFrame:
    return pl.scan_ipc([source.path for source in sources], glob=False)


def with_kept_columns(extracts: Sequence[Extract], keep_columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield the typed cells of an in-force, and beside them the columns that it keeps for grouping."""
    kept = list(dict.fromkeys([*map(column_name, keep_columns), COMPRESSION_WEIGHT]))
    empty = [each.part.read(kept, 0, 0).drop(ROW) for each in extracts]
    blank = pl.concat(empty, how="diagonal_relaxed")  # The files may differ in their columns.
    for extract in extracts:
        for batch, others in zip(
            typed_batches([extract]), extract.part.batches(kept, BATCH_ROWS), strict=True
        ):
            others = pl.concat([blank, others], how="diagonal_relaxed").drop(ROW)
            yield batch.with_columns(column.alias(KEPT + column.name) for column in others)


def as_inforce(rows: pl.DataFrame) -> pl.DataFrame:
    """Return typed cells and kept columns under the headers of an in-force."""
    cells = rows.drop(ROW, pl.selectors.starts_with(KEPT)).rename(column_of)
    kept = rows.select(pl.selectors.starts_with(KEPT)).rename(lambda name: name.removeprefix(KEPT))
    return cells.with_columns(column for column in kept if column.name not in cells.columns)


def still_kept(keep_columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `keep_columns` for `as_inforce` of these columns, less any whose header the model now reads."""
    read = {column_of(name) for name in names if KEPT + column_of(name) in names}
    return [name for name in keep_columns if column_name(name) not in read]


def partitions(
    batches: Iterable[pl.DataFrame], key: pl.Expr, count: int, scratch: Path
) -> Iterator[pl.DataFrame]:
    """Regroup rows through a file in `scratch`, and yield those whose key is 0, 1 and so on below `count`.

    Only one batch or partition is in memory at a time. Polars' own joins, sorts and partitioned sinks all
    take memory in proportion to the rows.
    """
    pieces, empty = defaultdict(list), pl.DataFrame()
    with (scratch / uuid.uuid4().hex).open("w+b") as file:
        for batch in batches:
            empty = batch.clear()
            for (number,), rows in batch.group_by(key.alias("_partition")):
                content = rows.write_ipc(None, compression="lz4").getvalue()
                pieces[number].append((file.tell(), file.write(content)))

        def read(start: int, length: int) -> pl.DataFrame:
            file.seek(start)
            return pl.read_ipc(file.read(length))

        for number in range(count):
            yield pl.concat([empty, *(read(*piece) for piece in pieces[number])], rechunk=True)


def stats_of(model: Model, sources: Sequence[RowSource]) -> InforceStats:
    """Return the horizons, work and content hashes of staged rows, as the check of an in-force does."""
    stats = InforceStats(model.basis)
    for part, source in enumerate(sources):
        for offset in range(0, source.rows, BATCH_ROWS):
            batch = source.read(offset, BATCH_ROWS)
            for policies in policies_by_product(batch, model.basis, model.rates):
                stats.add(policies, at_fault=np.array(False))
            stats.end_batch(len(batch))
            stats.hashes[part, offset, len(batch)] = content_hash(batch)
    return stats


async def plan_staged(executor: Executor, job: Pass, model: Model, stats: InforceStats) -> list[Chunk]:
    """Return the chunks of a pass over staged rows."""
    workload = Workload(job.sources, *stats.cells_so_far(model.scenarios), stats.hashes)
    workers, cap = await executor.workers(), executor.max_concurrency
    layout = plan_chunks(workload, job.estimate, workers, is_local=executor.is_local, max_concurrency=cap)
    return await to_daemon_thread(make_chunks, layout, workload)


async def total_staged(
    executor: Executor,
    name: str,
    model: Model,
    segments: Mapping[str, SegmentBasis],
    sources: Sequence[StagedRows],
    *,
    detail: bool = False,
) -> Totals:
    """Project staged rows in a pass called `name`, and return their totals net of reinsurance."""
    if not sources:
        return {}
    stats = await to_daemon_thread(stats_of, model, sources)
    measures = model.measures(detail)
    job = Pass(
        name,
        partial(totals_of, model, measures),
        sources,
        ResourceEstimate.of(model, segments, len(measures)),
    )
    return (await sum_pass(executor, job, await plan_staged(executor, job, model, stats)))[NET]
