"""Who the tail belongs to: each policy's, or each group's, share of the CTE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from seriatim.analysis.results import on_current_method
from seriatim.analysis.runs import AnyRun, as_run, extracts_of, unstored_columns
from seriatim.errors import InputError, RunError, suggestion
from seriatim.execution.coordinator import run_sync
from seriatim.inputs.inforce.extract import Extract
from seriatim.io import storage
from seriatim.io.files import reading
from seriatim.io.headers import column_name
from seriatim.io.parts import ROW
from seriatim.projection.chunks import Chunk
from seriatim.projection.passes import ClusterOptions, PolicyJob, Weights, share_of_tail, weigh_chunks
from seriatim.runs.run import Run
from seriatim.standards.reserves import reserves_of
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

Grouping = str | pl.Expr

BY_POLICY = ("policy_id", "plan", "segment")


def contributions(
    run: AnyRun,
    by: Grouping | Sequence[Grouping] | None = None,
    level: float = RESERVE_LEVEL,
    *,
    inforce: storage.Location | None = None,
    **options: Any,
) -> pl.DataFrame:
    """Shares that add up to the CTE: by policy, or `by` in-force columns or Polars expressions of them.

    Only the tail's scenarios are projected. The options are the cluster's, as for `value`.
    """
    run, cluster = on_current_method(as_run(run)), ClusterOptions.of(options)
    cte, extracts = run.cte(level), extracts_of(run, inforce)
    keys = _keys(BY_POLICY if by is None else by, extracts)
    needed = {name for key in keys for name in key.meta.root_names()} - set(BY_POLICY)
    unstored = unstored_columns(run, extracts, needed - extracts[0].names.keys(), inforce)
    weights, from_assets = _weights(run, level)
    found: list[pl.DataFrame] = []

    def take(chunk: Chunk, figures: pl.DataFrame) -> None:
        found.append(
            figures.hstack(_columns(extracts[chunk.part], unstored[chunk.part], chunk, sorted(needed)))
        )

    job = PolicyJob(run.record.projection, extracts, {"contribution": weights})
    run_sync(weigh_chunks(job, run.manifest.chunks, take, cluster))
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


def _columns(extract: Extract, unstored: pl.DataFrame, chunk: Chunk, names: Sequence[str]) -> list[pl.Series]:
    """As the model read them, or else as they are in the file. A file that lacks one has blanks."""
    if not names:
        return []
    with reading(extract.part.name):
        read = extract.read(chunk.offset, chunk.rows)
        others = [name for name in names if name not in extract.names and name in extract.part.columns]
        carried = extract.part.scan(chunk.offset, chunk.rows).select(others).collect()
    first, last = unstored[ROW].search_sorted(read[ROW].gather([0, -1]))
    fetched = read.select(ROW).join(unstored[first : last + 1], on=ROW, how="left", maintain_order="left")
    columns = {column.name: column for column in (*fetched, *carried, *read)}
    return [columns.get(name, pl.Series(name, [None] * chunk.rows)) for name in names]
