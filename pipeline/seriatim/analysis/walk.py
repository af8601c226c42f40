"""Why the reserve moved between two runs: one thing is changed at a time, and the block reserved again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from seriatim.analysis.projecting import total_rows
from seriatim.analysis.results import on_current_method
from seriatim.analysis.runs import AnyRun, as_run, cells_of, extracts_of, policies_in, valuation_date
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.extract import content_hash
from seriatim.inputs.inforce.policies import is_projected, with_membership
from seriatim.inputs.inforce.rules import cover_violations, input_violations, rows_at_fault
from seriatim.inputs.plans import Plan, fields_in
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis, with_yields
from seriatim.io import storage
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import SegmentReserve, reserve_segments
from seriatim_kernels import ProductError
from seriatim_kernels.assets.accounts import monthly_growth
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.record import record
from seriatim_kernels.products import BUILT_IN


@dataclass(frozen=True)
class Mix:
    """Which run each ingredient is taken from."""

    date: Run
    markets: Run
    assumptions: Run
    model: Run
    assets: Run

    def basis(self) -> Basis:
        """With only the plans that both the assumptions and the model have."""
        on, assumed, model, markets = (
            run.record.model.basis for run in (self.date, self.assumptions, self.model, self.markets)
        )
        modelled = {plan.name.casefold(): plan for plan in model.plans}
        products = list(model.products)

        def mixed(plan: Plan, other: Plan) -> Plan:
            if plan.product is not None and other.product is not None:
                own = assumed.products[plan.product]
                if _differ_only_in_features(own, model.products[other.product]):
                    products.extend([] if own in products else [own])
                    return replace(plan, product=products.index(own))
            declared = assumed.products if plan.product is None else [assumed.products[plan.product]]
            # An input that only the other model has is part of that model.
            extra = {k: v for k, v in other.values.items() if not any(k in each.inputs for each in declared)}
            return replace(plan, product=other.product, features=other.features, values=extra | plan.values)

        plans = [
            mixed(plan, other) for plan in assumed.plans if (other := modelled.get(plan.name.casefold()))
        ]
        return replace(
            assumed,
            valuation_date=on.valuation_date,
            new_business=on.new_business,
            products=tuple(products),
            plans=tuple(plans),
            tables=tuple(name for name in self.rates() if not name.startswith(AGE_TABLES)),
            age_tables=tuple(
                name.removeprefix(AGE_TABLES) for name in self.rates() if name.startswith(AGE_TABLES)
            ),
            funds=markets.funds,
        )

    def rates(self) -> Rates:
        """The assumptions' tables, and any that only the other run has."""
        rates = dict(self.assumptions.record.model.rates)
        names = {name.casefold() for name in rates}
        for other in (self.date, self.model):
            rates |= {name: q for name, q in other.record.model.rates.items() if name.casefold() not in names}
        return rates

    def can_value(self, cells: pl.DataFrame) -> pl.Series:
        """For each row, whether its plan, tables, funds and series are all here."""
        basis, rates = self.basis(), self.rates()
        sound = np.zeros(len(cells), bool)
        for policies in policies_in(cells, basis, rates):
            if self.markets.record.scenarios.series.keys() >= set(policies.formulas.series):
                violations = [
                    *input_violations(policies, basis, True),
                    *cover_violations(policies, basis, rates),
                ]
                sound[policies.frame["_position"].to_numpy()] = ~rows_at_fault(violations)
        return pl.Series(sound)


class Bridge:
    """Rows on a mix, as `value` would have set them up."""

    def __init__(self, mix: Mix, cells: pl.DataFrame) -> None:
        self.cells, basis, rates = cells, mix.basis(), mix.rates()
        months: dict[str, int] = {}
        needs: dict[str, int] = {}
        kept = mix.markets.record.scenarios
        # A run keeps only the yields that it needed, so assets that need others change with the markets.
        own = {
            name: each
            for name, each in mix.assets.manifest.segments.items()
            if kept.series.keys() >= {*each.yields}
        }
        known = mix.markets.manifest.segments | own
        for policies in policies_in(cells, basis, rates):
            values = policies.values[policies.where(is_projected(policies.numbers))]
            for name, stop in values.group_by("_segment").agg(pl.max("_stop_month")).iter_rows():
                months[name] = max(months.get(name, 0), int(stop))
                known.setdefault(name, SegmentBasis(policies.formulas.standard, None, 0.0, None, 0, 0))
                for series in policies.formulas.series:
                    needs[series] = max(needs.get(series, 0), int(stop) - 1)
            for key in (key for key, rule in policies.formulas.inputs.items() if rule.kind == "fund"):
                for fund, end in values.drop_nulls(key).group_by(key).agg(pl.max("_end_month")).iter_rows():
                    needs[basis.funds[int(fund)]] = max(needs.get(basis.funds[int(fund)], 0), int(end))

        self.segments: dict[str, SegmentBasis] = {}
        for name, count in sorted(months.items()):
            years = -(-count // 12)
            self.segments[name] = replace(
                known[name], months=count, years=min(years, basis.projection_years or years)
            )
        needs = with_yields(needs, self.segments)
        self.has_other_assets = bool(months.keys() & (mix.assets.manifest.segments.keys() - own.keys()))

        short = {name: month for name, month in needs.items() if month >= len(kept.series[name])}
        longer = {name: _held_flat(kept, name, month, name in basis.funds) for name, month in short.items()}
        self.is_extended = bool(short)
        self.scenarios = replace(kept, series=kept.series | longer)
        self.projection = Model.of(basis, rates, self.scenarios)
        self._needs = needs

    def identity(self) -> tuple[str, str]:
        """The same for two bridges whose cash flows must be."""
        read = {name: path[: self._needs.get(name, -1) + 1] for name, path in self.projection.series.items()}
        return replace(self.projection, series=read).identity(), content_hash(self.cells.sort("policy_id"))


def _differ_only_in_features(one: Formulas, other: Formulas) -> bool:
    """A run keeps formulas, not code, so this can be shown only of a product that we can record again."""
    if one.features == other.features or (product := BUILT_IN.get(one.name)) is None:
        return False
    try:
        return all(record(product, each.features)[0] == each for each in (one, other))
    except ProductError:
        return False


def _held_flat(scenarios: Scenarios, name: str, month: int, is_fund: bool) -> np.ndarray:
    """A run keeps only the months that it needed. Later ones are as under `extend = "flat"`."""
    path = scenarios.series[name]
    held = monthly_growth(scenarios.series[ONE_YEAR_YIELD][-1], 0) - 1 if is_fund else path[-1]
    return np.vstack([path, np.broadcast_to(held, (month + 1 - len(path), len(held)))])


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
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> Walk:
    """From the prior stochastic reserve to the current one, in steps that leave nothing unexplained.

    Policies are matched by id. The options are the cluster's, as for `value`.
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    return executor.run(find_walk(executor, as_run(prior), as_run(current), inforce, prior_inforce))


async def find_walk(
    executor: Executor,
    prior: Run,
    current: Run,
    inforce: storage.Location | None,
    prior_inforce: storage.Location | None,
) -> Walk:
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
    reserves = await _reserves(bridges, {"exits": (prior, exits), "assets": (current, new)}, executor)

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
    cells, basis = cells_of(extracts_of(run, inforce)), run.record.model.basis
    names = pl.Series("plan", [plan.name for plan in basis.plans])
    plans = names.gather(with_membership(cells, basis)["_plan"])
    return cells.with_columns(plans).drop("valuation_date", strict=False)


def _as_read_by(mix: Mix, rows: pl.DataFrame, before: pl.DataFrame, current: Run) -> pl.DataFrame:
    """Current rows, with the columns that only the prior in-force had while the mix still needs them."""
    dropped = [name for name in before.columns if name not in rows.columns]
    if mix.assumptions is current:
        basis = current.record.model.basis
        planned = [basis.products[plan.product] for plan in basis.plans if plan.product is not None]
        replaced = {key for product in planned for key in product.inputs} | {"segment"}
        words = [
            value for plan in mix.basis().plans for value in plan.values.values() if isinstance(value, str)
        ]
        fields = {field for word in words for field in fields_in(word)}
        dropped = [n for n in dropped if n in fields or (mix.model is not current and n not in replaced)]
    return rows.join(before.select("policy_id", *dropped), on="policy_id", how="left", maintain_order="left")


async def _reserves(
    bridges: Mapping[str, Bridge], ends: Mapping[str, tuple[Run, pl.DataFrame]], executor: Executor
) -> dict[str, Mapping[str, SegmentReserve]]:
    """Totals are exact, so the bridge at each end is its run less a few rows. Nothing is projected twice."""
    identities = {step: bridge.identity() for step, bridge in bridges.items()}
    cases = {
        identities[step]: (step, run.record.model, run.manifest.segments, rows)
        for step, (run, rows) in ends.items()
    }
    runs = {identities[step]: run for step, (run, _) in ends.items()}
    for step, bridge in bridges.items():
        cases.setdefault(identities[step], (step, bridge.projection, bridge.segments, bridge.cells))
    totals = {identity: await total_rows(executor, *case) for identity, case in cases.items()}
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
