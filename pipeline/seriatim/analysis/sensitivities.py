"""Sensitivities: the reserve under each of some named shocks, on the run's own scenarios."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import polars as pl

from seriatim.analysis.inforce import extracts_of
from seriatim.analysis.results import (
    AnyRun,
    as_run,
    influence,
    on_current_method,
    standard_error,
    valuation_date,
)
from seriatim.analysis.shocks import (
    NOT_OF_ROWS,
    Shock,
    require_effect,
    require_known,
    require_sound,
    shock_assets,
    shock_level,
    shock_rows,
    shock_yields,
)
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import Extract, batches_of
from seriatim.io import storage
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, Result, sum_pass, totals_of
from seriatim.projection.totals import NET
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import SegmentReserve, reserve_segments
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

if TYPE_CHECKING:
    import altair as alt

_USAGE = 'Give each shock a name, as in {"Lapse x 0.8": Shock("lapse_rate", times=0.8)}.'


@dataclass(frozen=True, repr=False, kw_only=True)
class Sensitivities(Exhibit):
    """The stochastic reserve under each shock: in `table`, and `by_segment`."""

    by_segment: pl.DataFrame
    digest: str
    """This is the digest of the run that was shocked."""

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
    cases = {
        str(name): list(each) if isinstance(each, list | tuple) else [each] for name, each in shocks.items()
    }
    for name, together in cases.items():
        if not together or not all(isinstance(shock, Shock) for shock in together):
            raise InputError(f"{name} is not a Shock or a list of them. {_USAGE}")
    return executor.run(_sensitivities(executor, on_current_method(as_run(run)), cases, inforce))  # type: ignore[arg-type]


async def _sensitivities(
    executor: Executor, run: Run, cases: Mapping[str, Sequence[Shock]], inforce: storage.Location | None
) -> Sensitivities:
    extracts = cache(partial(extracts_of, run, inforce))  # a shock to assets alone needs no in-force
    stale, problems = {}, []
    for name, shocks in cases.items():
        try:
            stale[name] = await to_daemon_thread(_check, run, shocks, extracts)
        except InputError as error:
            problems += [f"{name}: {problem}" for problem in error.problems]
    if problems:
        raise InputError(*problems)

    rows, errors = [], []
    for name, shocks in cases.items():
        reserves, level = (
            await _reserve(executor, run, shocks, stale[name], extracts),
            shock_level(run, shocks),
        )
        for segment, found in reserves.items():
            base, reserve = run.segments[segment], tail(found.scenario_reserves, level).cte
            change = reserve - base.stochastic_reserve
            # A present value of general account cash flows never held the separate account.
            separate = found.separate_account - base.separate_account if found.facts.holds_assets else 0
            rows.append((name, segment, reserve, change, change - separate))
        errors.append(standard_error(influence(reserves, level) - influence(run.segments, RESERVE_LEVEL)))

    amounts = ["reserve", "change", "general_account_change"]
    by_segment = pl.DataFrame(rows, ["shock", "segment", *amounts], orient="row")
    summed = by_segment.group_by("shock", maintain_order=True).agg(pl.col(amounts).sum())
    table = summed.select(
        "shock",
        "reserve",
        "change",
        relative_change=pl.col("change") / (abs(run.stochastic_reserve) or math.nan),
        general_account_change="general_account_change",
        standard_error=pl.Series(errors),
    )
    notes = ["The general account change leaves out any change in the separate account."] + [
        f"The starting assets of {name} are given, so only a shock to them moves them."
        for name, segment in run.manifest.segments.items()
        if segment.starting_assets is not None and segment.facts.holds_assets
    ]
    return Sensitivities(
        f"Sensitivities of the stochastic reserve at {valuation_date(run)}, {run.stochastic_reserve:,.0f}",
        table.fill_nan(None),
        notes,
        {"relative_change": SHARE},
        by_segment=by_segment,
        digest=run.digest,
    )


def _check(run: Run, shocks: Sequence[Shock], extracts: Callable[[], list[Extract]]) -> set[str]:
    """Try some shocks without projecting, and return the segments whose cash flows they change."""
    base = run.record.model
    for shock in shocks:
        require_known(shock, base)
    shock_level(run, shocks)
    shock_assets(run, shocks)
    series = shock_yields(run.record.scenarios, shocks).series
    moved_yields = {name for name, path in base.series.items() if (path != series[name]).any()}

    of_rows = [shock for shock in shocks if shock.what not in NOT_OF_ROWS]
    is_read, changed = [False for _ in of_rows], [set[str]() for _ in of_rows]
    stale: set[str] = set()
    for rows in batches_of(extracts()) if of_rows or moved_yields else ():
        model = base
        for position, shock in enumerate(of_rows):
            model, rows, reach = shock_rows(model, rows, shock)
            is_read[position] |= reach.is_read
            changed[position] |= reach.segments
            if shock.what != "equity":
                require_sound(model, rows)
        for policies in model.groups(rows) if moved_yields else ():
            if moved_yields.intersection(policies.formulas.series):
                stale.add(policies.segment)
    for position, shock in enumerate(of_rows):
        require_effect(shock, is_read[position], bool(changed[position]))
    return stale.union(*changed)


async def _reserve(
    executor: Executor,
    run: Run,
    shocks: Sequence[Shock],
    stale: Collection[str],
    extracts: Callable[[], list[Extract]],
) -> dict[str, SegmentReserve]:
    """Return every segment's reserve under some shocks, after projecting the `stale` segments again."""
    segments, scenarios = shock_assets(run, shocks), shock_yields(run.record.scenarios, shocks)
    totals = {
        (segment, measure): sums
        for (segment, measure), sums in run.record.totals.items()
        if segment not in stale
    }
    if stale:
        model = Model.of(run.record.model.basis, run.record.model.rates, scenarios)
        estimate = ResourceEstimate.of(model, {name: segments[name] for name in stale if name in segments})
        job = Pass("shock", partial(_shocked_totals, model, shocks, stale), extracts(), estimate)
        totals |= (await sum_pass(executor, job, run.manifest.chunks))[NET]
    return await to_daemon_thread(reserve_segments, segments, totals, scenarios)


def _shocked_totals(
    model: Model, shocks: Sequence[Shock], segments: Collection[str], rows: pl.DataFrame
) -> Result:
    """Shock a chunk's rows in these segments, and project them. This runs on a worker."""
    rows = model.in_segments(rows, segments)
    for shock in shocks:
        if shock.what not in NOT_OF_ROWS:
            model, rows, _ = shock_rows(model, rows, shock)
    return totals_of(model, model.measures(detail=False), rows)
