"""Shocks, and the shocked copies that they make of a run's CTE level, assets, scenarios, plans and rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import polars as pl

from seriatim.analysis.revaluation import Conditions, Revaluation, revalue
from seriatim.analysis.shocks.markets import shock_assets, shock_deterministic, shock_level, shock_scenarios
from seriatim.analysis.shocks.rows import numbers_read, shock_rows, try_on_rows
from seriatim.analysis.shocks.shock import NOT_OF_ROWS, OF_SCENARIOS, Shock, require_effect
from seriatim.analysis.staging import stats_of
from seriatim.errors import InputError, suggestion
from seriatim.inputs.inforce.extract import Extract, typed_batches
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.rules import coverage_violations, input_violations
from seriatim.inputs.segments import with_yields
from seriatim.inputs.standard_projection import GAPV_INTEREST
from seriatim.projection.chunks import RowSource
from seriatim.projection.model import Model
from seriatim.projection.passes import ChangedRows
from seriatim.runs.run import Run
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Segments

__all__ = ["OF_SCENARIOS", "Case", "Shock", "check_shocks", "shock_assets", "shock_rows", "shock_scenarios"]

Extracts = Callable[[], list[Extract]]
"""The in-force is asked for only when it is needed, since a shock to assets alone can do without it."""


@dataclass(frozen=True)
class Case:
    """Shocks that happen together, once they have been checked against a run."""

    run: Run
    shocks: Sequence[Shock]
    extracts: Extracts
    stale: set[str]  # The shocks change these segments' cash flows.
    segments: Segments

    @classmethod
    def of(cls, run: Run, shocks: Sequence[Shock], extracts: Extracts) -> Self:
        case = cls(run, shocks, extracts, check_shocks(run, shocks, extracts), shock_assets(run, shocks))
        rules = [
            product.inputs.get(shock.what) for product in run.record.model.basis.products for shock in shocks
        ]
        if case.stale and any(rule and rule.kind == "whole" for rule in rules):
            return replace(case, segments=case._with_horizons())
        return case

    def level(self, given: float) -> float:
        return shock_level(self.run, self.shocks, given)

    @property
    def sources(self) -> list[RowSource]:
        """Return the sources of the shocked rows, in the in-force's own order."""
        if all(shock.what in NOT_OF_ROWS for shock in self.shocks):
            return list(self.extracts())
        change = partial(_shocked_rows, replace(self.run.record.model, series={}), self.shocks)
        return [ChangedRows(each, change) for each in self.extracts()]

    async def revalued(self, executor: Executor, known: Conditions | None = None) -> Revaluation:
        """Project what the shocks have changed, and return the run's figures under them.

        A segment that is not stale keeps its totals from `known`, which by default are the run's own.
        """
        known, base = known or Conditions.of(self.run), self.run.record.model
        scenarios = await to_daemon_thread(shock_scenarios, known.scenarios, self.shocks)
        model, _ = shock_rows(Model.of(base.basis, base.rates, scenarios), pl.DataFrame(), self.shocks)
        conditions = replace(known, model=model, segments=self.segments, scenarios=scenarios)
        refiled = list(self.segments) if known.is_statutory and scenarios is not known.scenarios else []
        if refiled:
            deterministic = shock_deterministic(known.deterministic_scenarios, self.shocks)
            conditions = replace(conditions, deterministic_scenarios=deterministic)
        sources = await to_daemon_thread(lambda: self.sources) if self.stale or refiled else []
        chunks = self.run.manifest.chunks
        return await revalue(executor, conditions, sources, stale=self.stale, refiled=refiled, chunks=chunks)

    def _with_horizons(self) -> Segments:
        """Return the segments with the months of their shocked rows, which the run's scenarios must cover."""
        record, segments = self.run.record, dict(self.segments)
        model, _ = shock_rows(record.model, pl.DataFrame(), self.shocks)
        stats = stats_of(model, self.sources)
        for name in self.stale:
            segments[name] = segments[name].with_horizon(stats.months[name], model.basis.projection_years)
            if segments[name].other_assets and segments[name].years > self.segments[name].years:
                raise InputError(f"Segment {name} would outlast the projection of its other_assets.")
        for series, last in with_yields(stats.last_months, segments).items():
            if last >= (kept := len(record.scenarios.series.get(series, ()))):
                raise InputError(
                    f"The shock needs {series} through month {last}, but the run kept only {kept} months of "
                    "it. Value the block again with the change, and walk between the two runs."
                )
        return segments


def _shocked_rows(model: Model, shocks: Sequence[Shock], rows: pl.DataFrame) -> pl.DataFrame:
    return shock_rows(model, rows, shocks)[1]


def check_shocks(run: Run, shocks: Sequence[Shock], extracts: Extracts) -> set[str]:
    """Try some shocks without projecting, and return the segments whose cash flows they change."""
    base = run.record.model
    rules = {
        key: rule for each in base.basis.products for key, rule in numbers_read(each, base.basis).items()
    }
    known = {"equity", *NOT_OF_ROWS, *rules}
    places = [*(plan.name for plan in base.basis.plans), *run.segments]
    for shock in shocks:
        if shock.what not in known:
            raise InputError(
                f"No product of this run reads a number {shock.what}; {suggestion(shock.what, known)}"
            )
        for name in shock.named if shock.what not in NOT_OF_ROWS else ():
            if name.casefold() not in map(str.casefold, places):
                raise InputError(f"There is no plan {name}, nor such a segment; {suggestion(name, places)}")
    shock_level(run, shocks, run.level)  # These two are called for what they refuse.
    shock_assets(run, shocks)
    series = Model.of(base.basis, base.rates, shock_scenarios(run.record.scenarios, shocks)).series
    moved_yields = {name for name, path in base.series.items() if (path != series[name]).any()}

    of_rows = [shock for shock in shocks if shock.what not in NOT_OF_ROWS]
    kinds = {at: rules[shock.what].kind for at, shock in enumerate(of_rows) if shock.what != "equity"}
    is_read, changed = [False for _ in of_rows], [set[str]() for _ in of_rows]
    stale = set(base.basis.prescribed_segments if GAPV_INTEREST in moved_yields else ()) & run.segments.keys()
    for rows in typed_batches(extracts()) if of_rows or moved_yields else ():
        model = base
        for position, shock in enumerate(of_rows):
            model, rows, reached, segments = try_on_rows(model, rows, shock)
            is_read[position] |= reached
            changed[position] |= segments
            if position == max(kinds, default=None):
                _require_sound(model, rows, may_move_cover=set(kinds.values()) != {"number"})
        for policies in model.groups(rows) if moved_yields else ():
            if moved_yields.intersection(base.basis.series_read(policies.formulas)):
                stale.add(policies.segment)
    for shock, reached, segments in zip(of_rows, is_read, changed, strict=True):
        require_effect(shock, reached, bool(segments))
    return stale.union(*changed)


def _require_sound(model: Model, rows: pl.DataFrame, may_move_cover: bool) -> None:
    """Refuse shocked rows that `value` would refuse. A premium that was 0 now needs its mode, for example."""
    for policies in policies_by_product(rows, model.basis, model.rates):
        violations = input_violations(policies, model.basis, funds_known=True)
        for violation in violations or (coverage_violations(policies, model.basis) if may_move_cover else ()):
            policy, problem = violation.to_frame(policies.frame).select("policy_id", "_problem").row(0)
            raise InputError(f"After the shock, policy {policy}'s {violation.column} {problem}.")
