"""Sensitivities: the reserve under each of some named shocks, on the run's own scenarios."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import polars as pl

from seriatim.analysis import results
from seriatim.analysis.contributions import share_cte
from seriatim.analysis.grouping import By, Groups
from seriatim.analysis.results import AnyRun, as_run, extracts_of, valuation_date
from seriatim.analysis.revaluation import Conditions, Revaluation
from seriatim.analysis.shocks import Case, Shock
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.faults import Faults
from seriatim.io.writing import scratch_folder
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Reserves, SegmentReserve, reserve_segments
from seriatim_kernels.reserves.cte import cte_name

if TYPE_CHECKING:
    import altair as alt

_USAGE = 'Give each shock a name, as in {"Lapse x 0.8": Shock("lapse_rate", times=0.8)}.'
_COLUMNS = ("shock", "reserve", "change", "relative_change", "general_account_change", "standard_error")


@dataclass(frozen=True, repr=False, kw_only=True)
class Sensitivities(Exhibit):
    """The reserve under each shock is in `table` and `by_segment`. With `by`, `by_group` shares the CTE."""

    by_segment: pl.DataFrame
    by_group: pl.DataFrame | None
    digest: str  # It identifies the run that was shocked.

    def chart(self) -> "alt.TopLevelMixin":
        """Return a tornado chart of the changes in the general account."""
        from seriatim.analysis.charts import tornado

        return tornado(self.table)


def sensitivities(
    run: AnyRun,
    shocks: Mapping[str, Shock | Sequence[Shock]],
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
) -> Sensitivities:
    """Return the reserve under each shock. Only the segments that it changes are projected again.

    The reserve is the statutory one if the run has that, and otherwise the stochastic one.
    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        shocks: Each shock, or list of shocks that happen together, under a name of your choice.
        by: In-force columns, or Polars expressions of them, among which to share each change in the CTE.
        level: The level of the CTE to shock instead of the run's reserve, such as 0.9 for CTE90.
        inforce: Where the run's in-force is now, if it has moved.

    Raises:
        InputError: A shock is unknown or reaches nothing. All are listed before anything is projected.

    Examples:
        >>> shocks = {"CTE90": seriatim.Shock("cte_level", to=0.9)}
        >>> seriatim.sensitivities("seriatim-demo/run", shocks).table["change"].item() > 0
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    if not isinstance(shocks, Mapping) or not shocks:
        raise InputError(_USAGE)
    cases = {}
    for name, given in shocks.items():
        cases[str(name)] = together = list(given) if isinstance(given, Sequence) else [given]
        if not together or not all(isinstance(shock, Shock) for shock in together):
            raise InputError(f"{name} is not a Shock or a list of them. {_USAGE}")
    return executor.run(
        _sensitivities(executor, results.on_current_method(as_run(run)), cases, by, level, inforce)
    )


async def _sensitivities(
    executor: Executor,
    run: Run,
    shocks: Mapping[str, Sequence[Shock]],
    by: By,
    level: float | None,
    inforce: storage.Location | None,
) -> Sensitivities:
    level = results.checked_level(run, level)
    cases = await to_daemon_thread(_checked, run, shocks, level, inforce)
    base = Revaluation(run.segments, run.filed, Conditions.of(run))
    # A run does not store its reserves before the floor, so they are found again.
    floored = {name: each for name, each in run.record.segments.items() if each.facts.cash_value_floor}
    again = await to_daemon_thread(reserve_segments, floored, run.record.totals, run.record.scenarios)
    unfloored = _unfloored({**run.segments, **again}, level)
    rows, errors, shares = [], [], []
    with scratch_folder() as scratch:
        if groups := None if by is None else await to_daemon_thread(Groups.of, run, by, inforce, scratch):
            before = await share_cte(executor, base.conditions, run.segments, level, groups, groups.extracts)
        for name, case in cases.items():
            found, at = await case.revalued(executor), case.level(level)
            for segment, cte in _unfloored(found.reserves, at).items():
                figures = _changes(segment, base, level, found, at, cte - unfloored[segment])
                rows.append({"shock": name, "segment": segment} | figures)
            influence = results.influence(found.reserves, at) - results.influence(run.segments, level)
            errors.append(run.sample.standard_error(influence))
            if groups:
                after = await share_cte(executor, found.conditions, found.reserves, at, groups, case.sources)
                shares.append(_difference(before, after).select(pl.lit(name).alias("shock"), pl.all()))

    is_statutory = base.conditions.is_statutory and level == run.level
    by_segment = pl.DataFrame(rows, schema_overrides={"governing": pl.String})
    if not is_statutory:
        by_segment = by_segment.drop("stochastic_change", "governing")
    if not floored:
        by_segment = by_segment.drop("unfloored_change")
    by_group = pl.concat(shares, how="diagonal") if shares else None
    if by_group is not None and is_statutory:
        by_group = by_group.rename({"reserve": "stochastic_reserve", "change": "stochastic_change"})

    name = "statutory reserve" if is_statutory else run.figure_name if level == run.level else cte_name(level)
    amount = run.filed.headline if is_statutory else run.cte(level)
    return Sensitivities(
        f"Sensitivities of the {name} at {valuation_date(run)}, {amount:,.0f}",
        _summed(by_segment, errors),
        list(_notes(run, by_segment, by_group)),
        {"relative_change": SHARE},
        by_segment=by_segment,
        by_group=by_group,
        digest=run.digest,
    )


def _checked(
    run: Run, shocks: Mapping[str, Sequence[Shock]], level: float, inforce: storage.Location | None
) -> dict[str, Case]:
    """Return each name's case, or refuse all that are at fault."""
    cases, faults, extracts = {}, Faults(), cache(partial(extracts_of, run, inforce))
    for name, together in shocks.items():
        with faults.collecting(f"{name}: "):
            cases[name] = Case.of(run, together, extracts)
            cases[name].level(level)
    if faults:
        raise InputError(*faults.problems())
    return cases


def _changes(
    name: str, base: Revaluation, level: float, found: Revaluation, at: float, unfloored_change: float
) -> dict[str, Any]:
    """Return one segment's figures, from the `base` at one level to what was `found` at another."""
    old, new = base.reserves[name], found.reserves[name]
    before, after, governing = old.tail(level).cte, new.tail(at).cte, None
    stochastic_change = after - before
    if base.conditions.is_statutory and level == at == new.facts.level:  # No other level has such a reserve.
        figures = found.figures.segments[name]
        before, after, governing = base.figures.segments[name].headline, figures.headline, figures.governing
    # A present value of general account cash flows never held the separate account.
    separate = new.separate_account - old.separate_account if new.facts.holds_assets else 0
    return {
        "reserve": after,
        "change": after - before,
        "general_account_change": after - before - separate,
        "unfloored_change": unfloored_change,
        "stochastic_change": stochastic_change,
        "governing": governing,
    }


def _summed(by_segment: pl.DataFrame, errors: Sequence[float]) -> pl.DataFrame:
    """Return a row for each shock. It lists a part if that governs a segment which the shock moves."""
    sums: list[pl.Expr] = [pl.selectors.float().sum()]
    if "governing" in by_segment:
        is_moved = (pl.col("change") != 0) | (pl.col("stochastic_change") != 0)
        sums.append(pl.col("governing").filter(is_moved).unique(maintain_order=True).str.join(", "))
    start = (pl.col("reserve") - pl.col("change")).abs().replace(0, None)
    table = by_segment.group_by("shock", maintain_order=True).agg(sums)
    table = table.with_columns(relative_change=pl.col("change") / start, standard_error=pl.Series(errors))
    return table.select(*_COLUMNS, pl.exclude(_COLUMNS)).fill_nan(None)


def _unfloored(reserves: Reserves, level: float) -> dict[str, float]:
    """Return each segment's CTE as if no scenario were held up by the cash value, on the same assets."""

    def without_floor(each: SegmentReserve) -> SegmentReserve:
        adjusted = each.adjusted and without_floor(each.adjusted)
        return replace(each, scenario_reserves=each.unfloored, adjusted=adjusted)

    return {
        name: (without_floor(each) if each.facts.cash_value_floor else each).tail(level).cte
        for name, each in reserves.items()
    }


def _difference(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """Return each group's contribution after a shock, and its change. Either may have rows for assets."""
    if "source" in (*before.columns, *after.columns):
        before, after = (
            each if "source" in each else each.with_columns(source=pl.lit("policies"))
            for each in (before, after)
        )
    keys, amount = after.drop("contribution").columns, pl.col("contribution").fill_null(0)
    both = after.join(before, keys, "full", nulls_equal=True, coalesce=True, maintain_order="left_right")
    return both.select(*keys, reserve=amount, change=amount - pl.col("contribution_right").fill_null(0))


def _notes(run: Run, by_segment: pl.DataFrame, by_group: pl.DataFrame | None) -> Iterator[str]:
    yield "The general account change leaves out any change in the separate account."
    if "unfloored_change" in by_segment:
        yield "The unfloored change is that in the CTE before the cash value floor."
    for name, segment in run.manifest.segments.items():
        if segment.starting_assets is not None and segment.facts.holds_assets:
            yield f"The starting assets of {name} are given, so only a shock to them moves them."
    if "governing" not in by_segment:
        return
    yield "The standard error is of the stochastic change. Reserves that the inputs give stay as they are."
    if by_group is not None:
        yield "The groups share only the stochastic change; policy_reserves shares the statutory reserve."
    for shock in by_segment.filter(pl.col("governing").is_null())["shock"].unique(maintain_order=True):
        yield f"{shock} is of the stochastic reserve, since no other level has a statutory reserve."
    for shock, name, part in by_segment.select("shock", "segment", "governing").drop_nulls().rows():
        if part != (was := run.filed.segments[name].governing):
            yield f"Under {shock}, the part that governs {name} changes from {was} to {part}."
