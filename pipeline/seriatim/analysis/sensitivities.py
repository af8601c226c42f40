"""What the reserve would be under each of some named shocks, on the run's own scenarios."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Any

import polars as pl

from seriatim.analysis.projecting import total_rows
from seriatim.analysis.results import error_of, influence, on_current_method
from seriatim.analysis.runs import AnyRun, as_run, cells_of, extracts_of, valuation_date
from seriatim.analysis.shocks import Shock, Shocked
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.projection.totals import Totals
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import reserve_segments
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail

if TYPE_CHECKING:
    import altair as alt


@dataclass(frozen=True, repr=False, kw_only=True)
class Sensitivities(Exhibit):
    by_segment: pl.DataFrame
    digest: str
    """Of the run that was shocked."""

    def chart(self) -> "alt.TopLevelMixin":
        """The tornado."""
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
    """The stochastic reserve under each named shock, or list of shocks that happen together.

    Only the segments whose cash flows change are projected again. The options are the cluster's.
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    run = on_current_method(as_run(run))
    cells = cache(lambda: cells_of(extracts_of(run, inforce)))
    cases = _shocked(
        Shocked(run, run.manifest.segments, run.record.model, run.record.scenarios, cells), shocks
    )
    projected = executor.run(_project(executor, cases))

    rows, errors = [], []
    for (name, case), fresh in zip(cases.items(), projected, strict=True):
        totals = {key: sums for key, sums in run.record.totals.items() if key[0] not in case.stale} | fresh
        segments = reserve_segments(case.segments, totals, case.scenarios)
        for segment, found in segments.items():
            base, reserve = run.segments[segment], tail(found.scenario_reserves, case.level).cte
            change = reserve - base.stochastic_reserve
            # A present value of general account cash flows never held the separate account.
            is_pv = case.segments[segment].standard == "pv"
            own = change if is_pv else change - (found.separate_account - base.separate_account)
            rows.append((name, segment, reserve, change, own))
        errors.append(error_of(influence(segments, case.level) - influence(run.segments, RESERVE_LEVEL)))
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
    return Sensitivities(
        f"Sensitivities of the stochastic reserve at {valuation_date(run)}, {run.stochastic_reserve:,.0f}",
        table.fill_nan(None),
        [
            "The general account change leaves out any change in the separate account.",
            *(
                f"The starting assets of {name} are given, so only a shock to them moves them."
                for name, segment in run.manifest.segments.items()
                if segment.starting_assets is not None and segment.standard != "pv"
            ),
        ],
        {"relative_change": SHARE},
        by_segment=by_segment,
        digest=run.digest,
    )


def _shocked(base: Shocked, shocks: Mapping[str, Shock | Sequence[Shock]]) -> dict[str, Shocked]:
    """Every shock is tried before any is projected, so that all mistakes show at once."""
    usage = 'Give each shock a name, as in {"Lapse x 0.8": Shock("lapse_rate", times=0.8)}.'
    if not isinstance(shocks, Mapping) or not shocks:
        raise InputError(usage)
    cases, problems = {}, []
    for name, given in shocks.items():
        together: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not together or not all(isinstance(shock, Shock) for shock in together):
            raise InputError(f"{name} is not a Shock or a list of them. {usage}")
        try:
            cases[str(name)] = reduce(Shocked.by, together, base)
        except InputError as error:
            problems += [f"{name}: {problem}" for problem in error.problems]
    if problems:
        raise InputError(*problems)
    return cases


async def _project(executor: Executor, cases: Mapping[str, Shocked]) -> list[Totals]:
    return [
        await total_rows(
            executor,
            name,
            case.projection,
            case.segments,
            case.projection.in_segments(case.cells(), case.stale),
        )
        if case.stale
        else {}
        for name, case in cases.items()
    ]
