"""Why the reserve moved between two runs: one thing is changed at a time, and the block reserved again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from seriatim import storage
from seriatim.analysis.bridging import Bridge, Mix
from seriatim.analysis.exhibit import Exhibit
from seriatim.analysis.projecting import Case, project_cases
from seriatim.analysis.results import on_current_method
from seriatim.analysis.runs import AnyRun, as_run, cells_of, extracts_of, valuation_date
from seriatim.errors import InputError
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.plans import fields_in
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.reserving import SegmentReserve, reserve_segments
from seriatim.valuation.run import Run
from seriatim.valuation.totals import Totals
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.formulas.measures import CASH_VALUE, YEAR_END_ACCOUNT

if TYPE_CHECKING:
    import altair as alt

PRIOR, CURRENT = "prior reserve", "current reserve"
INGREDIENTS = ("markets", "assumptions", "model", "assets")
"""Each is a step, in which it passes from the prior run's to the current one's."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Walk(Exhibit):
    by_segment: pl.DataFrame

    def style_of(self, row: Sequence[str]) -> str:
        return "total" if row[0] in (PRIOR, CURRENT) else ""

    def chart(self) -> "alt.TopLevelMixin":
        """The waterfall."""
        from seriatim.analysis.charts import waterfall

        return waterfall(self.table)


def walk(
    prior: AnyRun,
    current: AnyRun,
    *,
    inforce: storage.Location | None = None,
    prior_inforce: storage.Location | None = None,
    **options: Any,
) -> Walk:
    """From the prior stochastic reserve to the current one, in steps that leave nothing unexplained.

    Policies are matched by id. The options are the cluster's, as for `value`.
    """
    prior, current, cluster = as_run(prior), as_run(current), ClusterOptions.of(options)
    require_in_order(prior, current)
    before, after = _cells(prior, prior_inforce), _cells(current, inforce)
    mixes = {"continuing policies": replace(Mix(*[prior] * 5), date=current)}
    for step in INGREDIENTS:
        mixes[step] = replace([*mixes.values()][-1], **{step: current})

    matched = after.filter(pl.col("policy_id").is_in(before["policy_id"].implode()))
    comparable = pl.repeat(True, len(matched), eager=True)
    for mix in mixes.values():
        comparable &= mix.can_value(_as_read_by(mix, matched, before, current))
    continuing = matched.filter(comparable)
    stays = pl.col("policy_id").is_in(continuing["policy_id"].implode())
    exits, new = before.filter(~stays), after.filter(~stays)

    bridges = {"exits": Bridge(Mix(*[prior] * 5), before.filter(stays))}
    for step, mix in mixes.items():
        bridges[step] = Bridge(mix, _as_read_by(mix, continuing, before, current))
    reserves = _reserves(bridges, {"exits": (prior, exits), "assets": (current, new)}, cluster)

    notes = ["Continuing policies holds the passing of time and every change in their in-force columns."]
    if rewritten := len(matched) - len(continuing):
        notes.append(
            f"{rewritten:,} rows that are in both runs count as exits and as new business, as one run lacks "
            "the plan, fund, yield or value that they have in the other."
        )
    if any(bridge.is_extended for bridge in bridges.values()):
        notes.append("Some steps needed more months than a run kept of its scenarios, which were held flat.")
    if any(bridge.has_other_assets for bridge in bridges.values()):
        notes.append("A prior ladder needs a yield that the current run lacks, so it changes under markets.")
    rows = {PRIOR: len(before), "exits": -len(exits), "new business": len(new), CURRENT: len(after)}
    start, end = on_current_method(prior), on_current_method(current)
    reserves = (
        ({} if start is prior else {"method": start.segments}) | reserves | {"new business": end.segments}
    )
    if end is not current:
        reserves["recorded method"] = current.segments
    by_segment = _steps({PRIOR: prior.segments, **reserves})
    return Walk(
        f"Walk of the stochastic reserve from {valuation_date(prior)} to {valuation_date(current)}",
        _summed(by_segment).with_columns(rows=pl.col("step").replace_strict(rows, default=None)),
        notes,
        by_segment=by_segment,
    )


def require_in_order(prior: Run, current: Run) -> None:
    if valuation_date(prior) > valuation_date(current):
        raise InputError(
            f"The prior run, at {valuation_date(prior)}, is later than the current one, at "
            f"{valuation_date(current)}. Swap them."
        )


def _cells(run: Run, inforce: storage.Location | None) -> pl.DataFrame:
    """With each row's plan spelt out, since a run of one plan needs no such column."""
    cells, basis = cells_of(extracts_of(run, inforce)), run.record.projection.basis
    names = pl.Series("plan", [plan.name for plan in basis.plans])
    plans = names.gather(with_membership(cells, basis)["_plan"])
    return cells.with_columns(plans).drop("valuation_date", strict=False)


def _as_read_by(mix: Mix, rows: pl.DataFrame, before: pl.DataFrame, current: Run) -> pl.DataFrame:
    """Current rows, with the columns that only the prior in-force had while the mix still needs them."""
    dropped = [name for name in before.columns if name not in rows.columns]
    if mix.assumptions is current:
        basis = current.record.projection.basis
        planned = [basis.products[plan.product] for plan in basis.plans if plan.product is not None]
        replaced = {key for product in planned for key in product.inputs} | {"segment"}
        words = [
            value for plan in mix.basis().plans for value in plan.values.values() if isinstance(value, str)
        ]
        fields = {field for word in words for field in fields_in(word)}
        dropped = [n for n in dropped if n in fields or (mix.model is not current and n not in replaced)]
    return rows.join(before.select("policy_id", *dropped), on="policy_id", how="left", maintain_order="left")


def _reserves(
    bridges: Mapping[str, Bridge], ends: Mapping[str, tuple[Run, pl.DataFrame]], cluster: ClusterOptions
) -> dict[str, Mapping[str, SegmentReserve]]:
    """Totals are exact, so the bridge at each end is its run less a few rows. Nothing is projected twice."""
    identities = {step: bridge.identity() for step, bridge in bridges.items()}
    cases = {identities[step]: Case(step, run.record.projection, rows) for step, (run, rows) in ends.items()}
    runs = {identities[step]: run for step, (run, _) in ends.items()}
    for step, bridge in bridges.items():
        cases.setdefault(identities[step], Case(step, bridge.projection, bridge.cells))
    totals = dict(zip(cases, project_cases(list(cases.values()), cluster), strict=True))
    totals |= {identity: _less(run.record.totals, totals[identity]) for identity, run in runs.items()}
    return {
        step: reserve_segments(bridge.segments, _trimmed(totals[identities[step]], bridge), bridge.scenarios)
        for step, bridge in bridges.items()
    }


def _less(whole: Totals, part: Totals) -> Totals:
    return whole | {key: whole[key] + ExactSums(-sums.coarse, -sums.fine) for key, sums in part.items()}


def _trimmed(totals: Totals, bridge: Bridge) -> Totals:
    """Without the later periods, which only the rows that were taken out reached."""
    trimmed = {}
    for (name, measure), sums in totals.items():
        if segment := bridge.segments.get(name):
            periods = {YEAR_END_ACCOUNT: segment.years + 1, CASH_VALUE: 1}.get(measure, segment.months)
            trimmed[name, measure] = ExactSums(sums.coarse[:periods], sums.fine[:periods])
    return trimmed


def _steps(reserves: Mapping[str, Mapping[str, SegmentReserve]]) -> pl.DataFrame:
    rows: list[Sequence[Any]] = []
    for name in sorted({name for segments in reserves.values() for name in segments}):
        so_far = 0.0
        for step, segments in reserves.items():
            reserve = segments[name].stochastic_reserve if name in segments else 0.0
            rows.append((step, name, reserve - so_far))
            so_far = reserve
        rows.append((CURRENT, name, so_far))
    return pl.DataFrame(rows, ["step", "segment", "amount"], orient="row")


def _summed(by_segment: pl.DataFrame) -> pl.DataFrame:
    steps = by_segment.partition_by("step", as_dict=True)
    amounts = [math.fsum(rows["amount"]) for rows in steps.values()]
    return pl.DataFrame({"step": [step for (step,) in steps], "amount": amounts})
