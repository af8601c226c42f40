"""Measure how well model points stand for their block, on scenarios that were not used to fit them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from seriatim.analysis.compression import OF_EXTRACT
from seriatim.analysis.compression.trials import EQUITY_FALL, Trial, total_trials
from seriatim.analysis.staging import stage, total_staged
from seriatim.display import SHARE, Exhibit
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.checking import with_runner
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim.projection.totals import floats_of
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim_kernels.ir.measures import CASH_VALUE

if TYPE_CHECKING:
    import altair as alt


@dataclass(frozen=True, repr=False, kw_only=True)
class CompressionFit(Exhibit):
    """A fit shows how near model points come to their block, by segment in `table`, and `by_scenario`."""

    by_scenario: pl.DataFrame

    def chart(self) -> "alt.TopLevelMixin":
        """Return a chart of the points' present values against the block's."""
        from seriatim.analysis.charts import fit_chart

        return fit_chart(self.by_scenario)


def compression_fit(
    valuation: Valuation | storage.Location,
    points: Valuation | storage.Location,
    *,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> CompressionFit:
    """Compare model points with their block, on scenarios that `compress` never fits.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        valuation: The whole block, with the assumptions and scenarios on which to compare the two.
        points: What `compress` returned, or any valuation of the model points. Only its in-force is used.

    Examples:
        >>> demo = seriatim.Valuation.read("seriatim-demo/valuation.toml")
        >>> annuities = demo.replace(where="plan = 'annuity'")
        >>> fit = seriatim.compression_fit(annuities, seriatim.compress(annuities, rows=1000))
        >>> fit.table["largest_error"].max() < 0.1
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    with scratch_folder() as scratch, scratch_folder() as other:
        return executor.run(_fit(executor, as_valuation(valuation), as_valuation(points), scratch, other))


async def _fit(
    executor: Executor, whole: Valuation, points: Valuation, scratch: Path, other: Path
) -> CompressionFit:
    reading = {key: getattr(points, key) for key in ("inforce", "keep_columns", "format", *OF_EXTRACT)}
    block = await with_runner(executor, partial(checked_block, whole, scratch))
    small = await with_runner(executor, partial(checked_block, whole.replace(**reading), other))
    inforce, sample = [
        await to_daemon_thread(stage, typed_batches(each.extracts), scratch) for each in (block, small)
    ]
    ranking = await total_staged(
        executor, "estimate", Model.of(block.basis, block.rates, block.scenarios), block.segments, sample
    )
    trials = {name: Trial.of(block, name, ranking, fitted=False) for name in block.segments}
    exact, found = [await total_trials(executor, block, trials, each) for each in (inforce, sample)]

    frames, cash_values = [], []
    for name, trial in trials.items():
        keys = {
            "segment": name,
            "scenario": block.scenarios.ids[trial.positions],
            "equities_fall": trial.has_fallen,
        }
        frames.append(pl.DataFrame({**keys, "block": trial.outgo(exact), "points": trial.outgo(found)}))
        cash_values.append([name, *(floats_of(each, name, CASH_VALUE, 1)[0, 0] for each in (exact, found))])
    by_scenario = pl.concat(frames).with_columns(error=pl.col("points") - pl.col("block"))
    size, error = pl.col("block").abs().mean(), pl.col("error")
    table = by_scenario.group_by("segment", "equities_fall", maintain_order=True).agg(
        scenarios=pl.len(),
        mean_outgo=pl.mean("block"),
        mean_error=error.mean() / size,
        largest_error=error.abs().max() / size,
    )
    cash = pl.DataFrame(cash_values, ["segment", "block", "points"], orient="row")
    cash = cash.select("segment", cash_value_error=pl.col("points") / pl.col("block") - 1)
    notes = [
        "Outgo is the present value of the general account's net payments, and errors are shares of its mean "
        "size. These scenarios were not fitted, and they count equally.",
        f"Where equities fall, they lose {EQUITY_FALL:.0%} in the first month.",
    ]
    return CompressionFit(
        f"Fit of {small.stats.rows:,} model points to {block.stats.rows:,} rows",
        table.join(cash, "segment", maintain_order="left").fill_nan(None),
        notes,
        dict.fromkeys(["mean_error", "largest_error", "cash_value_error"], SHARE),
        by_scenario=by_scenario,
    )
