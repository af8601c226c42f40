"""Compress a block to weighted model points.

The points are a stratified sample of the rows. Their weights are then calibrated, so that on a few of the
scenarios (`trials`) they give the whole block's own totals. `fit` tests them on other scenarios.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl

from seriatim.analysis.compression.trials import FIRST_RANK, Trial, total_trials
from seriatim.analysis.sampling import Population, Sampler
from seriatim.analysis.staging import KEPT, as_inforce, still_kept
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.columns import COMPRESSION_WEIGHT, column_of
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.writing import scratch_folder
from seriatim.projection.checking import with_runner
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.calibration import calibrate

AMOUNTS = ("face_amount", "account_value", "premium", "net_premium_reserve", "formula_reserve")
PILOT_ROWS, LEAST_PILOT = 1_000, 200
OF_EXTRACT = ("where", "columns", "derived", "codes", "percent_columns")
"""These settings say how to read the block's own extract, and so do not apply to its typed cells."""


def compress(
    valuation: Valuation | storage.Location,
    *,
    rows: int,
    seed: int = 0,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Valuation:
    """Return the valuation on at most `rows` of its own policies, weighted so that they stand for them all.

    Its in-force is a frame, which can be saved as Parquet. A run of it is marked as illustrative.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        rows: The most model points, which the segments and products share equally.
        seed: The seed of the draw. The same inputs and seed give the same points.

    Examples:
        >>> points = seriatim.compress("seriatim-demo/valuation.toml", rows=1000)
        >>> points.inforce.write_parquet("points.parquet")
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)

    async def work() -> Valuation:
        block = await with_runner(executor, partial(checked_block, as_valuation(valuation), scratch))
        return _on_points(block, await model_points(executor, block, block.segments, rows, seed, scratch))

    with scratch_folder() as scratch:
        return executor.run(work())


async def model_points(
    executor: Executor, block: Block, segments: Collection[str], rows: int, seed: int, scratch: Path
) -> pl.DataFrame:
    """Return the typed cells of these segments' model points, beside the block's kept columns."""
    for name, number in {"rows": rows, "seed": seed}.items():
        if not isinstance(number, int | np.integer) or number < 0:
            raise InputError(f"{name} must be a whole number of 0 or more, not {number!r}.")
    sampler = await to_daemon_thread(Sampler.of, executor, block, scratch)
    sampler = replace(sampler, groups=[group for group in sampler.groups if group.segment in segments])
    if not sampler.groups:
        raise InputError("No row has anything to project, so there is nothing to compress.")
    if not (counts := _shares(sampler.groups, rows)):
        return _marked(sampler.rows({}), np.ones(1))
    pilots = {group: max(PILOT_ROWS // len(counts), LEAST_PILOT) for group in counts}
    draws, pilot = await sampler.stratify(counts, pilots, np.random.default_rng(seed))
    trials = {
        name: Trial.of(block, name, pilot.totals, fitted=True) for name in {each.segment for each in draws}
    }
    totals = await total_trials(executor, block, trials, sampler.inforce)
    amounts = await to_daemon_thread(_total_amounts, sampler)

    points = await to_daemon_thread(sampler.rows, draws)
    facts = pl.concat(group.described(draws.get(group)) for group in sampler.groups)
    factors, is_drawn = np.ones(len(points)), facts["is_drawn"].to_numpy()
    for name, trial in sorted(trials.items()):
        own, controls = (facts["segment"] == name).to_numpy(), dict(trial.controls(pilot.weights[name]))
        figures = {key: {name: weights} for key, (weights, _) in controls.items()}
        projected = (await sampler.figures(trial.model, points.filter(own), figures)).select(list(controls))
        found = _amounts(sampler.model, points.filter(own)).drop("segment").hstack(projected).to_numpy()
        targets = [*amounts[name], *(trial.total(weights, totals) for weights, _ in controls.values())]
        ranks = [*[FIRST_RANK] * len(amounts[name]), *(rank for _, rank in controls.values())]
        left = np.array(targets) - found[~is_drawn[own]].sum(axis=0)
        sizes = facts["size"].to_numpy()[own & is_drawn]
        factors[own & is_drawn] = calibrate(found[is_drawn[own]], sizes, left, np.array(ranks))
    return _marked(
        points.with_columns(pl.col("policy_count") * factors), facts["weight"].to_numpy() * factors
    )


def _shares(groups: Sequence[Population], rows: int) -> dict[Population, int]:
    """Share the rows equally. A group that has no more than its share is taken whole, and left out here."""
    if rows < (least := sum(min(len(group), 2) for group in groups)):
        raise InputError(f"rows must be at least {least}: two for each product in each segment.")
    counts = {}
    for done, group in enumerate(sorted(groups, key=len)):
        share = max(rows // (len(groups) - done) // 2 * 2, 2)
        if len(group) > max(share, rows // (len(groups) - done)):
            counts[group] = share
        rows -= counts.get(group, len(group))
    return counts


def _amounts(model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return each row's segment, its count of policies, and its totals of the AMOUNTS that it has."""
    segments, found = np.full(len(frame), "", object), np.zeros((len(frame), 1 + len(AMOUNTS)))
    for policies in model.whole_groups(frame):
        segments[policies.positions], count = policies.segment, policies.numbers["policy_count"]
        found[policies.positions, 0] = count
        for column, key in enumerate(AMOUNTS, 1):
            if key in policies.numbers:
                found[policies.positions, column] = count * fill_nan(opening_value(policies, key), 0)
    if any(NPR_INTEREST in formulas.inputs for formulas in model.basis.products):
        worked_out = net_premium_reserves(model, frame, ())[NET_PREMIUM_RESERVE].to_numpy()
        column = 1 + AMOUNTS.index(NET_PREMIUM_RESERVE)
        found[:, column] = fill_nan(worked_out, found[:, column])
    return pl.DataFrame(found, orient="row").with_columns(segment=pl.Series(segments, dtype=pl.String))


def _total_amounts(sampler: Sampler) -> dict[str, Floats]:
    totals = dict.fromkeys(sampler.block.segments, np.zeros(1 + len(AMOUNTS)))
    for source in sampler.inforce:
        for (name,), rows in _amounts(sampler.model, source.read(0, source.rows)).group_by("segment"):
            if name in totals:
                totals[name] = totals[name] + rows.drop("segment").to_numpy().sum(axis=0)
    return totals


def _marked(points: pl.DataFrame, weights: Floats) -> pl.DataFrame:
    return points.with_columns(pl.Series(KEPT + COMPRESSION_WEIGHT, np.broadcast_to(weights, len(points))))


def _on_points(block: Block, points: pl.DataFrame) -> Valuation:
    valuation, cells = block.valuation, as_inforce(points)
    # A rate that is large enough to be mistaken for a percent needs its sign again.
    rules = ((column_of(key), rule) for each in block.basis.products for key, rule in each.inputs.items())
    for name in {
        name
        for name, rule in rules
        if name in cells and rule.percent_from and (cells[name].abs() >= rule.percent_from).any()
    }:
        cells = cells.with_columns(pl.format("{}%", (100 * pl.col(name)).round(12)).alias(name))
    return valuation.replace(
        **cast(Any, dict.fromkeys(OF_EXTRACT)),
        inforce=cells,
        keep_columns=still_kept(valuation.keep_columns, points.columns),
        format=format_without_inforce(block),
    )


def format_without_inforce(block: Block) -> FileFormat:
    """Return the block's format without the maps of its extract's files, for an in-force of typed cells."""
    given, origins = block.valuation.format, [extract.part.origin or "" for extract in block.extracts]
    files = {
        name: own
        for name, own in given.files.items()
        if not (own.columns or own.derived)
        or all(FileFormat(files={name: own}).for_file(each) == DETECT for each in origins)
    }
    return given.model_copy(update={"files": files})
