"""How the analyses reach an in-force of any size: a batch at a time, with working copies on disk.

Rows that an analysis has matched or sampled are staged in temporary files, which a pass then reads as it
reads the in-force's own.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from seriatim.analysis.results import valuation_date
from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.projection.chunks import Chunk, ResourceEstimate, Workload, make_chunks, plan_chunks
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, sum_pass, totals_of
from seriatim.projection.totals import NET, Totals
from seriatim.runs.run import Run
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor


class InforceMissing(InputError):
    """A run's in-force has been moved, removed or rewritten."""


def extracts_of(run: Run, inforce: storage.Location | None) -> list[Extract]:
    """Return the files of the in-force that a run valued. `inforce` says where they have moved to."""
    with locating_inforce(run):
        return run.record.extracts(inforce)


@contextmanager
def locating_inforce(run: Run, reason: str = "") -> Iterator[None]:
    """Turn a failure to find a run's in-force into an error that names the run and the remedy."""
    try:
        yield
    except (InputError, RunError) as error:
        cause = str(error).partition(" Say where")[0]
        raise InforceMissing(
            f"{reason}{cause} To say where the in-force of {valuation_date(run)} is now, "
            "give inforce= (--inforce), or prior_inforce= (--prior-inforce) for a prior run."
        ) from None


@dataclass(frozen=True)
class StagedRows:
    """A row source in a temporary Parquet file on the client."""

    name: str
    path: Path
    rows: int
    hidden_columns: tuple[str, ...] = ()
    shared_location: None = None

    def read(self, offset: int, length: int) -> pl.DataFrame:
        rows = pl.scan_parquet(self.path, glob=False).slice(offset, length)
        return rows.drop(self.hidden_columns).collect().rechunk()


def stage(batches: Iterable[pl.DataFrame], scratch: Path, name: str = "the in-force") -> list[StagedRows]:
    """Write each batch that has rows to a file in `scratch`. Messages call the rows `name`."""
    staged = []
    for batch in filter(len, batches):
        batch.write_parquet(path := scratch / f"{uuid.uuid4().hex}.parquet", compression="lz4")
        staged.append(StagedRows(name, path, len(batch)))
    return staged


def scan(sources: Sequence[StagedRows]) -> pl.LazyFrame:
    """Return staged files that have the same columns as one lazy frame."""
    return pl.scan_parquet([source.path for source in sources], glob=False)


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


def survey_of(model: Model, sources: Sequence[StagedRows]) -> Survey:
    """Return the horizons, work and content hashes of staged rows, as the check of an in-force does."""
    survey = Survey(model.basis)
    for part, source in enumerate(sources):
        for offset in range(0, source.rows, BATCH_ROWS):
            batch = source.read(offset, BATCH_ROWS)
            for policies in policies_by_product(batch, model.basis, model.rates):
                survey.add(policies, at_fault=np.array(False))
            survey.end_batch(len(batch))
            survey.hashes[part, offset, len(batch)] = content_hash(batch)
    return survey


async def plan_staged(executor: Executor, job: Pass, model: Model, survey: Survey) -> list[Chunk]:
    """Return the chunks of a pass over staged rows, from their survey."""
    workload = Workload(job.sources, *survey.cells_so_far(model.scenarios), survey.hashes)
    layout = plan_chunks(
        workload,
        job.estimate,
        await executor.workers(),
        is_local=executor.is_local,
        max_concurrency=executor.max_concurrency,
    )
    return await to_daemon_thread(make_chunks, layout, workload)


async def total_staged(
    executor: Executor,
    name: str,
    model: Model,
    segments: Mapping[str, SegmentBasis],
    sources: Sequence[StagedRows],
    survey: Survey | None = None,
) -> Totals:
    """Project staged rows in a pass of this name, and return their totals net of reinsurance."""
    if not sources:
        return {}
    survey = survey or await to_daemon_thread(survey_of, model, sources)
    function = partial(totals_of, model, model.measures(detail=False))
    job = Pass(name, function, sources, ResourceEstimate.of(model, segments))
    return (await sum_pass(executor, job, await plan_staged(executor, job, model, survey)))[NET]
