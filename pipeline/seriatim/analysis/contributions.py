"""Contributions: the share of the CTE that is due to each policy, or to each group of policies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from seriatim.analysis.grouping import By, Groups, figures_by_policy
from seriatim.analysis.results import AnyRun, as_run, checked_level, marked_as_stochastic, on_current_method
from seriatim.analysis.revaluation import Conditions
from seriatim.errors import RunError
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import Weights
from seriatim.projection.passes import Pass, figures_of
from seriatim.projection.totals import NET
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Reserves, reserves_of, share_of_tail

Others = dict[str, dict[str, float]]
"""The parts of the CTE that are due to no policy, by source and segment."""


def contributions(
    run: AnyRun,
    by: By = None,
    level: float | None = None,
    *,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> pl.DataFrame:
    """Return shares that add up to the CTE, for each policy or each group. Only the tail is projected.

    They are not shares of a statutory reserve, which `run.policy_reserves` holds.
    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        by: In-force columns, or Polars expressions of them, to group by. By default, each policy has a row.
        level: The level of the CTE, such as 0.7 for CTE70. The default is the run's own.
        inforce: Where the run's in-force is now, if it has moved.

    Examples:
        >>> seriatim.contributions("seriatim-demo/run", by="plan").columns[:3]
        ['plan', 'rows', 'contribution']
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    run = as_run(run)
    return marked_as_stochastic(run, executor.run(find_contributions(executor, run, by, level, inforce)))


async def find_contributions(
    executor: Executor,
    run: Run,
    by: By,
    level: float | None,
    inforce: storage.Location | None,
) -> pl.DataFrame:
    run = on_current_method(run)
    level = checked_level(run, level)
    with scratch_folder() as scratch:
        groups = await to_daemon_thread(Groups.of, run, by, inforce, scratch)
        return await share_cte(executor, Conditions.of(run), run.segments, level, groups, groups.extracts)


async def share_cte(
    executor: Executor,
    conditions: Conditions,
    reserves: Reserves,
    level: float,
    groups: Groups,
    inforce: Sequence[RowSource],
) -> pl.DataFrame:
    """Return each group's contribution. The `inforce` is the groups' extracts, perhaps after a shock."""
    weights, others = await to_daemon_thread(_tail_weights, conditions, reserves, level)
    model, figures = conditions.model, {"contribution": weights}
    estimate = ResourceEstimate.of(model, conditions.segments).by_policy(figures)
    job = Pass("weigh", partial(figures_of, model, figures), inforce, estimate)
    policies = await figures_by_policy(executor, job, conditions.chunks, groups)
    cte = sum(each.tail(level).cte for each in reserves.values())
    await to_daemon_thread(_require_total, policies, others, cte)
    shares = await to_daemon_thread(groups.sum, policies, list(figures))

    sources = {"policies": shares}
    for source, amounts in filter(lambda pair: pair[1], others.items()):
        rows = pl.DataFrame({"segment": list(amounts), "contribution": list(amounts.values())})
        sources[source] = rows if "segment" in shares.columns else rows.select(pl.sum("contribution"))
    if len(sources) == 1:
        return shares
    return pl.concat(
        [rows.with_columns(source=pl.lit(name)) for name, rows in sources.items()], how="diagonal"
    )


def _tail_weights(conditions: Conditions, held: Reserves, level: float) -> tuple[dict[str, Weights], Others]:
    """Return each segment's weights, and the parts of its CTE that are due to no policy."""
    weights, others = dict[str, Weights](), Others({"starting assets": {}, "netting": {}})
    for name, segment in conditions.segments.items():
        reserves = reserves_of(name, segment, conditions.totals_by_basis[NET], conditions.scenarios)
        if level != segment.facts.level:  # Assets are solved for CTE70, so at any other level they are given.
            segment = replace(segment, starting_assets=reserves.starting_assets)
        weights[name], from_assets = share_of_tail(segment, reserves, level)
        netting = held[name].tail(level).cte - reserves.tail(level).cte if segment.netting_group else 0
        for source, amount in zip(others, (from_assets, netting), strict=True):
            if abs(amount) >= 0.005:
                others[source][name] = amount
    return weights, others


def _require_total(policies: pl.LazyFrame, others: Others, cte: float) -> None:
    amount, rest = pl.col("contribution"), [each for amounts in others.values() for each in amounts.values()]
    sums = policies.select(total=amount.sum(), size=amount.abs().sum()).collect(engine="streaming")
    total, size = sums["total"][0] + sum(rest), sums["size"][0] + sum(map(abs, rest))
    if abs(total - cte) > 1e-6 * size:
        raise RunError(f"The contributions add up to {total:,.2f}, not to the CTE, {cte:,.2f}.")
