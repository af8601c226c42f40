"""Shocks, and the shocked copies that they make of a run's CTE level, assets, scenarios, plans and rows."""

from collections.abc import Callable, Sequence

import polars as pl

from seriatim.analysis.shocks.markets import shock_assets, shock_level, shock_scenarios
from seriatim.analysis.shocks.rows import numbers_read, shock_rows, try_on_rows
from seriatim.analysis.shocks.shock import (
    NOT_OF_ROWS,
    OF_SCENARIOS,
    Shock,
    require_effect,
)
from seriatim.errors import InputError, suggestion
from seriatim.inputs.inforce.extract import Extract, typed_batches
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.inforce.rules import input_violations
from seriatim.inputs.standard_projection import GAPV_INTEREST
from seriatim.projection.model import Model
from seriatim.projection.passes import Result, totals_of
from seriatim.runs.run import Run

__all__ = [
    "OF_SCENARIOS",
    "Shock",
    "check_shocks",
    "shock_assets",
    "shock_level",
    "shock_rows",
    "shock_scenarios",
]


def check_shocks(run: Run, shocks: Sequence[Shock], extracts: Callable[[], list[Extract]]) -> set[str]:
    """Try some shocks without projecting, and return the segments whose cash flows they change."""
    base = run.record.model
    known = {"equity", *NOT_OF_ROWS}.union(*map(numbers_read, base.basis.products))
    for name in (shock.what for shock in shocks if shock.what not in known):
        raise InputError(f"No product of this run reads an amount or rate {name}; {suggestion(name, known)}")
    shock_level(run, shocks)  # these two are called for what they refuse
    shock_assets(run, shocks)
    series = Model.of(base.basis, base.rates, shock_scenarios(run.record.scenarios, shocks)).series
    moved_yields = {name for name, path in base.series.items() if (path != series[name]).any()}

    of_rows = [shock for shock in shocks if shock.what not in NOT_OF_ROWS]
    is_read, changed = [False for _ in of_rows], [set[str]() for _ in of_rows]
    stale = set(base.basis.prescribed_segments if GAPV_INTEREST in moved_yields else ()) & run.segments.keys()
    for rows in typed_batches(extracts()) if of_rows or moved_yields else ():
        model = base
        for position, shock in enumerate(of_rows):
            model, rows, reached, segments = try_on_rows(model, rows, shock)
            is_read[position] |= reached
            changed[position] |= segments
            if shock.what != "equity":
                _require_sound(model, rows)
        for policies in model.groups(rows) if moved_yields else ():
            has_funds = any(rule.kind == "fund" for rule in policies.formulas.inputs.values())
            if moved_yields.intersection([*policies.formulas.series, *base.basis.funds * has_funds]):
                stale.add(policies.segment)
    for shock, reached, segments in zip(of_rows, is_read, changed, strict=True):
        require_effect(shock, reached, bool(segments))
    return stale.union(*changed)


def shocked_totals(model: Model, shocks: Sequence[Shock], segments: set[str], rows: pl.DataFrame) -> Result:
    """Shock a chunk's rows in these segments, and project them. This runs on a worker."""
    model, rows = shock_rows(model, model.in_segments(rows, segments), shocks)
    return totals_of(model, model.measures(detail=False), rows)


def _require_sound(model: Model, rows: pl.DataFrame) -> None:
    """Refuse shocked rows that `value` would refuse. A premium that was 0 now needs its mode, for example."""
    for policies in policies_by_product(rows, model.basis, model.rates):
        for violation in input_violations(policies, model.basis, funds_known=True):
            policy, problem = violation.to_frame(policies.frame).select("policy_id", "_problem").row(0)
            raise InputError(f"After the shock, policy {policy}'s {violation.column} {problem}.")
