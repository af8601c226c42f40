"""Contributions: the share of the CTE that is due to each policy, or to each group of policies."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from seriatim.analysis.results import AnyRun, as_run, extracts_of, locating_inforce, on_current_method
from seriatim.analysis.staging import scan, stage
from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.inforce.extract import Extract
from seriatim.io import storage
from seriatim.io.files import reading
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.parts import ROW
from seriatim.io.tables import open_parts
from seriatim.io.writing import scratch_folder
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Weights
from seriatim.projection.passes import ChunkResult, Pass, figures_of, run_pass
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import reserves_of, share_of_tail
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

Grouping = str | pl.Expr

BY_POLICY = ("policy_id", "plan", "segment")
_UNITS = 2.0**60  # groups are added in whole units, since a parallel sum of floats varies from run to run


def contributions(
    run: AnyRun,
    by: Grouping | Sequence[Grouping] | None = None,
    level: float = RESERVE_LEVEL,
    *,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> pl.DataFrame:
    """Return shares that add up to the CTE, for each policy or each group. Only the tail is projected.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        by: In-force columns, or Polars expressions of them, to group by. By default, each policy has a row.
        level: The level of the CTE, such as 0.7 for CTE70.
        inforce: Where the run's in-force is now, if it has moved.

    Examples:
        >>> seriatim.contributions("seriatim-demo/run", by="plan").columns[:3]
        ['plan', 'rows', 'contribution']
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    return executor.run(find_contributions(executor, as_run(run), by, level, inforce))


async def find_contributions(
    executor: Executor,
    run: Run,
    by: Grouping | Sequence[Grouping] | None,
    level: float,
    inforce: storage.Location | None,
) -> pl.DataFrame:
    run = on_current_method(run)
    cte, extracts = run.cte(level), await to_daemon_thread(extracts_of, run, inforce)
    keys = [] if by is None else _group_keys(by, extracts)
    needed = sorted({name for key in keys for name in key.meta.root_names()} - set(BY_POLICY))
    weights, from_assets = await to_daemon_thread(_tail_weights, run, level)

    model, figures = run.record.model, {"contribution": weights}
    estimate = ResourceEstimate.of(model, run.manifest.segments).by_policy(figures)
    job = Pass("weigh", partial(figures_of, model, figures), extracts, estimate)
    with scratch_folder() as scratch:
        unstored = await to_daemon_thread(_stage_unstored, run, extracts, needed, inforce, scratch)
        staged = []  # an expression such as a quantile needs every row, so the groups are formed at the end
        async with run_pass(executor, job, run.manifest.chunks) as results:
            async for result in results:
                batches = _with_columns(result, extracts, unstored, needed)
                staged += await to_daemon_thread(stage, batches, scratch)
        policies = pl.concat([scan([source]) for source in staged], how="vertical_relaxed")
        await to_daemon_thread(_require_total, policies, from_assets.values(), cte)
        shares = await to_daemon_thread(_grouped, policies, keys)

    if not from_assets:
        return shares
    assets = pl.DataFrame({"segment": list(from_assets), "contribution": list(from_assets.values())})
    if "segment" not in shares.columns:
        assets = assets.select(pl.sum("contribution"))
    sources = {"policies": shares, "starting assets": assets}.items()
    return pl.concat([rows.with_columns(source=pl.lit(name)) for name, rows in sources], how="diagonal")


def _group_keys(by: Grouping | Sequence[Grouping], extracts: Sequence[Extract]) -> list[pl.Expr]:
    in_files = (name for each in extracts for name in (*each.part.columns, *each.part.source_columns))
    known = {*BY_POLICY, *extracts[0].names, *in_files}
    given = [by] if isinstance(by, Grouping) else by
    if not len(given):
        raise InputError("by names no column; leave it out for a row for each policy.")
    keys = [
        pl.col(key if key in known else column_name(key)) if isinstance(key, str) else key for key in given
    ]
    for name in (name for key in keys for name in key.meta.root_names()):
        if name not in known:
            raise InputError(f"The in-force has no column {name}; {suggestion(name, known)}")
    return keys


def _tail_weights(run: Run, level: float) -> tuple[dict[str, Weights], dict[str, float]]:
    """Return each segment's weights, and the part of its CTE that is due to assets and not to any policy."""
    weights, from_assets = {}, {}
    for name, segment in run.manifest.segments.items():
        reserves = reserves_of(name, segment, run.record.totals, run.record.scenarios)
        if level != RESERVE_LEVEL:  # assets are solved for CTE70, so at any other level they are given
            segment = replace(segment, starting_assets=reserves.starting_assets)
        weights[name], amount = share_of_tail(segment, reserves, level)
        if abs(amount) >= 0.005:
            from_assets[name] = amount
    return weights, from_assets


def _stage_unstored(
    run: Run,
    extracts: Sequence[Extract],
    names: Sequence[str],
    inforce: storage.Location | None,
    scratch: Path,
) -> dict[int, pl.LazyFrame]:
    """Return `_row` and those of these columns that only the original file has, by the extract's position."""
    wanted = {
        position: sorted({*names} & {*each.part.source_columns} - {*each.part.columns, *each.names})
        for position, each in enumerate(extracts)
    }
    if not (unstored := sorted(set().union(*wanted.values()))):
        return {}
    reason = f"The run does not store {', '.join(unstored)}, since keep_columns did not list it"
    if extracts[0].part.origin is None:
        raise InputError(
            f"{reason}, and its in-force was a frame, which cannot be read again. Value it again with "
            f"keep_columns={unstored}, or join the contributions of each policy to the frame on policy_id."
        )
    with locating_inforce(run, f"{reason}, so the original is needed. "):
        originals = run.record.originals(inforce)
    format, staged = FileFormat(**run.manifest.settings["format"]), {}
    for position in filter(wanted.get, wanted):
        part, path = extracts[position].part, scratch / f"original_{position}.parquet"
        with scratch_folder(scratch) as staging, reading(part.name):
            [whole] = open_parts(
                originals[position],
                label="inforce",
                staging=staging,
                expect=part.source_columns,
                format=format.for_file(part.origin or part.name),
                keep=wanted[position],
            )
            whole.scan().sink_parquet(path, compression="lz4")
        staged[position] = pl.scan_parquet(path, glob=False)
    return staged


def _with_columns(
    result: ChunkResult, extracts: Sequence[Extract], unstored: dict[int, pl.LazyFrame], names: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Yield each span's contributions with these columns, as the model read them or else as in the file."""
    remaining = result.policies()
    for position, offset, count in result.chunk.spans:
        extract, shares, remaining = extracts[position], remaining[:count], remaining[count:]
        if names:
            others = [name for name in names if name not in extract.names and name in extract.part.columns]
            with reading(extract.name):
                read = extract.read(offset, count)
                columns = [*extract.part.scan(offset, count).select(others).collect(), *read]
            if position in unstored:
                nearby = unstored[position].filter(pl.col(ROW).is_between(read[ROW][0], read[ROW][-1]))
                columns = [*read[[ROW]].join(nearby.collect(), ROW, "left", maintain_order="left"), *columns]
            found = {column.name: column for column in columns}
            shares = shares.with_columns(found.get(name, pl.lit(None).alias(name)) for name in names)
        yield shares


def _require_total(policies: pl.LazyFrame, from_assets: Collection[float], cte: float) -> None:
    amount = pl.col("contribution")
    sums = policies.select(total=amount.sum(), size=amount.abs().sum()).collect(engine="streaming")
    total, size = sums["total"][0] + sum(from_assets), sums["size"][0] + sum(map(abs, from_assets))
    if abs(total - cte) > 1e-6 * size:
        raise RunError(f"The contributions add up to {total:,.2f}, not to the CTE, {cte:,.2f}.")


def _grouped(policies: pl.LazyFrame, keys: Sequence[pl.Expr]) -> pl.DataFrame:
    if not keys:
        return policies.collect()
    units = (pl.col("contribution") * _UNITS).round().cast(pl.Int128).sum()
    try:
        groups = policies.group_by(keys).agg(units, rows=pl.len()).collect(engine="streaming")
    except pl.exceptions.PolarsError as error:
        raise InputError(f"by: {str(error).splitlines()[0]}") from None
    names = groups.columns[:-2]
    amounts = pl.col("contribution").cast(pl.Float64) / _UNITS
    return groups.select(*names, "rows", amounts).sort(names, nulls_last=True)
