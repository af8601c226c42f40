"""Who the tail belongs to: each policy's, or each group's, share of the CTE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from seriatim.analysis.results import on_current_method
from seriatim.analysis.runs import AnyRun, as_run, extracts_of, unstored_columns
from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.inforce.extract import Extract
from seriatim.io import storage
from seriatim.io.files import reading
from seriatim.io.headers import column_name
from seriatim.io.parts import ROW
from seriatim.projection.chunks import ResourceEstimate, Span
from seriatim.projection.model import Weights
from seriatim.projection.passes import Pass, figures_of, run_pass
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import reserves_of, share_of_tail
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

Grouping = str | pl.Expr

BY_POLICY = ("policy_id", "plan", "segment")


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
    """Shares that add up to the CTE: by policy, or `by` in-force columns or Polars expressions of them.

    Only the tail's scenarios are projected. The options are the cluster's, as for `value`.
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
    cte, extracts = run.cte(level), extracts_of(run, inforce)
    keys = _keys(BY_POLICY if by is None else by, extracts)
    needed = {name for key in keys for name in key.meta.root_names()} - set(BY_POLICY)
    unstored = unstored_columns(run, extracts, needed - extracts[0].names.keys(), inforce)
    weights, from_assets = _weights(run, level)
    found: list[pl.DataFrame] = []

    model, figures = run.record.model, {"contribution": weights}
    estimate = ResourceEstimate.of(model, run.manifest.segments).by_policy(figures)
    job = Pass("weigh", partial(figures_of, model, figures), extracts, estimate)
    async with run_pass(executor, job, run.manifest.chunks) as results:
        async for result in results:
            rows = result.policies()
            for span in result.chunk.spans:
                found.append(
                    rows[: span.rows].hstack(
                        _columns(extracts[span.part], unstored[span.part], span, sorted(needed))
                    )
                )
                rows = rows[span.rows :]
    policies = pl.concat(found, how="vertical_relaxed")
    amounts = [*policies["contribution"], *from_assets.values()]
    if abs(math.fsum(amounts) - cte) > 1e-6 * math.fsum(map(abs, amounts)):
        raise RunError(f"The contributions add up to {math.fsum(amounts):,.2f}, not to the CTE, {cte:,.2f}.")

    shares = policies.select(*BY_POLICY, "contribution")
    if by is not None:
        try:
            shares = policies.group_by(keys).agg(pl.len().alias("rows"), pl.sum("contribution"))
        except pl.exceptions.PolarsError as error:
            raise InputError(f"by: {str(error).splitlines()[0]}") from None
        shares = shares.sort(shares.columns[:-2], nulls_last=True)
    if not from_assets:
        return shares
    assets = pl.DataFrame({"segment": list(from_assets), "contribution": list(from_assets.values())})
    if "segment" not in shares.columns:
        assets = assets.select(pl.sum("contribution"))
    sources = {"policies": shares, "starting assets": assets}
    return pl.concat(
        [rows.with_columns(source=pl.lit(name)) for name, rows in sources.items()], how="diagonal"
    )


def _weights(run: Run, level: float) -> tuple[dict[str, Weights], dict[str, float]]:
    """By segment; and the part of its CTE that is due to starting assets rather than to any policy."""
    weights, from_assets = {}, {}
    for name, segment in run.manifest.segments.items():
        reserves = reserves_of(name, segment, run.record.totals, run.record.scenarios)
        if level != RESERVE_LEVEL:  # assets are solved for CTE70, so at any other level they are given
            segment = replace(segment, starting_assets=reserves.starting_assets)
        weights[name], amount = share_of_tail(segment, reserves, level)
        if abs(amount) >= 0.005:
            from_assets[name] = amount
    return weights, from_assets


def _keys(by: Grouping | Sequence[Grouping], extracts: Sequence[Extract]) -> list[pl.Expr]:
    known = {
        *BY_POLICY,
        *extracts[0].names,
        *(name for each in extracts for name in (*each.part.columns, *each.part.source_columns)),
    }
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


def _columns(extract: Extract, unstored: pl.DataFrame, span: Span, names: Sequence[str]) -> list[pl.Series]:
    """As the model read them, or else as they are in the file. A file that lacks one has blanks."""
    if not names:
        return []
    with reading(extract.part.name):
        read = extract.read(span.offset, span.rows)
        others = [name for name in names if name not in extract.names and name in extract.part.columns]
        carried = extract.part.scan(span.offset, span.rows).select(others).collect()
    first, last = unstored[ROW].search_sorted(read[ROW].gather([0, -1]))
    fetched = read.select(ROW).join(unstored[first : last + 1], on=ROW, how="left", maintain_order="left")
    columns = {column.name: column for column in (*fetched, *carried, *read)}
    return [columns.get(name, pl.Series(name, [None] * span.rows)) for name in names]
