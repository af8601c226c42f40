"""Sensitivities: the reserve under each of some named shocks, on the run's own scenarios."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import polars as pl

from seriatim.analysis import results
from seriatim.analysis.results import AnyRun, as_run, extracts_of, valuation_date
from seriatim.analysis.shocks import (
    Shock,
    check_shocks,
    shock_assets,
    shock_level,
    shock_scenarios,
    shocked_totals,
)
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import Extract
from seriatim.io import storage
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, sum_pass
from seriatim.projection.totals import NET
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Reserves, reserve_segments

if TYPE_CHECKING:
    import altair as alt

_USAGE = 'Give each shock a name, as in {"Lapse x 0.8": Shock("lapse_rate", times=0.8)}.'


@dataclass(frozen=True, repr=False, kw_only=True)
class Sensitivities(Exhibit):
    """The stochastic reserve under each shock: in `table`, and `by_segment`."""

    by_segment: pl.DataFrame
    digest: str  # of the run that was shocked

    def chart(self) -> "alt.TopLevelMixin":
        """Return a tornado chart of the changes in the general account."""
        from seriatim.analysis.charts import tornado

        return tornado(self.table)


def sensitivities(
    run: AnyRun,
    shocks: Mapping[str, Shock | Sequence[Shock]],
    *,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> Sensitivities:
    """Return the stochastic reserve under each shock. Only the segments that it changes are projected again.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        shocks: Each shock, or list of shocks that happen together, under a name of your choice.
        inforce: Where the run's in-force is now, if it has moved.

    Raises:
        InputError: A shock is unknown or reaches nothing. All are listed before anything is projected.

    Examples:
        >>> shocks = {"CTE90": seriatim.Shock("cte_level", to=0.9)}
        >>> seriatim.sensitivities("seriatim-demo/run", shocks).table["change"].item() > 0
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    if not isinstance(shocks, Mapping) or not shocks:
        raise InputError(_USAGE)
    cases = {}
    for name, given in shocks.items():
        cases[str(name)] = together = list(given) if isinstance(given, Sequence) else [given]
        if not together or not all(isinstance(shock, Shock) for shock in together):
            raise InputError(f"{name} is not a Shock or a list of them. {_USAGE}")
    return executor.run(_sensitivities(executor, results.on_current_method(as_run(run)), cases, inforce))


async def shocked_reserves(
    executor: Executor,
    run: Run,
    shocks: Sequence[Shock],
    stale: set[str],
    extracts: Callable[[], list[Extract]],
) -> Reserves:
    """Return the reserves under some shocks. The `stale` segments, from `check_shocks`, are projected."""
    segments, scenarios = shock_assets(run, shocks), shock_scenarios(run.record.scenarios, shocks)
    totals = {key: sums for key, sums in run.record.totals.items() if key[0] not in stale}
    if stale:
        model = Model.of(run.record.model.basis, run.record.model.rates, scenarios)
        function = partial(shocked_totals, model, shocks, stale)
        job = Pass("shock", function, extracts(), ResourceEstimate.of(model, segments))
        totals |= (await sum_pass(executor, job, run.manifest.chunks))[NET]
    return await to_daemon_thread(reserve_segments, segments, totals, scenarios)


async def _sensitivities(
    executor: Executor, run: Run, cases: Mapping[str, Sequence[Shock]], inforce: storage.Location | None
) -> Sensitivities:
    extracts = cache(partial(extracts_of, run, inforce))  # a shock to assets alone needs no in-force
    stale, problems = {}, []
    for name, shocks in cases.items():
        try:
            stale[name] = await to_daemon_thread(check_shocks, run, shocks, extracts)
        except InputError as error:
            problems += [f"{name}: {problem}" for problem in error.problems]
    if problems:
        raise InputError(*problems)

    rows, errors = [], []
    for name, shocks in cases.items():
        reserves = await shocked_reserves(executor, run, shocks, stale[name], extracts)
        level = shock_level(run, shocks)
        for segment, found in reserves.items():
            base, reserve = run.segments[segment], found.tail(level).cte
            change = reserve - base.stochastic_reserve
            # A present value of general account cash flows never held the separate account.
            separate = found.separate_account - base.separate_account if found.facts.holds_assets else 0
            rows.append((name, segment, reserve, change, change - separate))
        influence = results.influence(reserves, level) - results.influence(run.segments, run.level)
        errors.append(run.sample.standard_error(influence))

    amounts = ["reserve", "change", "general_account_change"]
    by_segment = pl.DataFrame(rows, ["shock", "segment", *amounts], orient="row")
    summed = by_segment.group_by("shock", maintain_order=True).agg(pl.col(amounts).sum())
    relative = (summed["change"] / (abs(run.stochastic_reserve) or math.nan)).alias("relative_change")
    table = summed.insert_column(3, relative).with_columns(standard_error=pl.Series(errors))
    notes = ["The general account change leaves out any change in the separate account."] + [
        f"The starting assets of {name} are given, so only a shock to them moves them."
        for name, segment in run.manifest.segments.items()
        if segment.starting_assets is not None and segment.facts.holds_assets
    ]
    return Sensitivities(
        f"Sensitivities of the {run.figure_name} at {valuation_date(run)}, {run.stochastic_reserve:,.0f}",
        table.fill_nan(None),
        notes,
        {"relative_change": SHARE},
        by_segment=by_segment,
        digest=run.digest,
    )
