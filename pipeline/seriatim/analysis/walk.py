"""The walk: why the reserve moved between two runs.

The two in-forces are matched by policy id. One ingredient at a time then passes from the prior run's to the
current one's, and the continuing policies are reserved again after each step.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from seriatim.analysis import results
from seriatim.analysis.results import AnyRun, as_run, extracts_of, valuation_date
from seriatim.analysis.staging import StagedRows, partitions, stage, stats_of, total_staged
from seriatim.display import Exhibit
from seriatim.inputs.basis import AGE_TABLES, Basis, Plan, template_fields
from seriatim.inputs.inforce.extract import BATCH_ROWS, typed_batches
from seriatim.inputs.inforce.policies import policies_by_product, with_plan_and_segment
from seriatim.inputs.inforce.rules import coverage_violations, input_violations
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.inforce.violations import rows_at_fault
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.measure import rolled_deflators
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis, with_indices, with_yields
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import SegmentReserve, reserve_segments
from seriatim_kernels import ProductError
from seriatim_kernels.assets.accounts import bond_equivalent_growth
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT
from seriatim_kernels.ir.record import record
from seriatim_kernels.products import BUILT_IN

if TYPE_CHECKING:
    import altair as alt

PRIOR, CURRENT = "prior reserve", "current reserve"
EXITS, CONTINUING, NEW = "exits", "continuing policies", "new business"
STEPS = (EXITS, CONTINUING, "markets", "assumptions", "model", "assets")
"""These steps value the policies that are in both runs. Each takes what it names from the current run."""

Ingredients = Mapping[str, Run]
"""Each step's name maps to the run from which its ingredient is taken."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Walk(Exhibit):
    """The steps from a prior stochastic reserve to the current one: in `table`, and `by_segment`."""

    by_segment: pl.DataFrame

    def chart(self) -> "alt.TopLevelMixin":
        """Return a waterfall chart of the steps."""
        from seriatim.analysis.charts import waterfall

        return waterfall(self.table)

    def style_of(self, row: Sequence[str]) -> str:
        return "total" if row[0] in (PRIOR, CURRENT) else ""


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
    """Explain the change in the stochastic reserve between two runs, in steps that add up to it.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        prior: The earlier run, or its folder.
        current: The later run, or its folder.
        inforce: Where the current run's in-force is now, if it has moved.
        prior_inforce: Where the prior run's in-force is now, if it has moved.

    Examples:
        >>> steps = seriatim.walk("seriatim-demo/run", "seriatim-demo/run").table
        >>> steps.filter(pl.col("amount") != 0)["step"].to_list()
        ['prior reserve', 'current reserve']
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
    results.require_in_order(prior, current)
    steps = {
        step: dict.fromkeys(STEPS, prior) | dict.fromkeys(STEPS[1 : position + 1], current)
        for position, step in enumerate(STEPS)
    }
    with scratch_folder() as scratch:
        inforces = (prior, prior_inforce), (current, inforce)
        rows, rewritten = await to_daemon_thread(_match, steps, inforces, scratch)
        reserves, remarks = await _reserve_steps(executor, steps, rows)

    notes = ["The step for continuing policies holds the passing of time and every change in their columns."]
    if rewritten:
        notes.append(
            f"{rewritten:,} rows that are in both runs count as exits and as new business, as one run lacks "
            "the plan, fund, yield or value that they have in the other."
        )
    start, end = results.on_current_method(prior), results.on_current_method(current)
    first = {} if start is prior else {"method": start.segments}
    last = {} if end is current else {"recorded method": current.segments}
    by_segment = _changes({PRIOR: prior.segments, **first, **reserves, NEW: end.segments, **last})
    exits, stayed, new = (sum(each.rows for each in rows[key]) for key in ("left", EXITS, NEW))
    counts = {PRIOR: exits + stayed, EXITS: -exits, NEW: new, CURRENT: stayed + new}
    table = pl.DataFrame(
        {"step": step, "amount": math.fsum(amounts["amount"]), "rows": counts.get(step)}
        for (step,), amounts in by_segment.partition_by("step", as_dict=True).items()
    )
    title = f"Walk of the {current.figure_name} from {valuation_date(prior)} to {valuation_date(current)}"
    return Walk(title, table, [*notes, *sorted(remarks, reverse=True)], by_segment=by_segment)


def _match(
    steps: Mapping[str, Ingredients], inforces: Sequence[tuple[Run, storage.Location | None]], scratch: Path
) -> tuple[dict[str, list[StagedRows]], int]:
    """Stage the rows that each step values, those that `left`, and the new business.

    Also return how many policies are in both runs, but count as exits because a step cannot value them.
    """
    models = {step: _model_of(steps[step]) for step in STEPS[1:]}
    count = math.ceil(max(run.manifest.policies for run, _ in inforces) / (0.95 * BATCH_ROWS))
    by_id = pl.col("policy_id").hash() % count
    sides = (partitions(_batches(run, location), by_id, count, scratch) for run, location in inforces)
    staged: dict[str, list[StagedRows]] = defaultdict(list)
    rewritten = 0
    for before, after in zip(*sides, strict=True):
        prior_only = [name for name in before.columns if name not in after.columns]
        hidden = {step: _unread(prior_only, steps[step], model) for step, model in models.items()}
        # Sorting gives the same policies the same content hash, whatever their order in the files.
        matched = after.join(before.select("policy_id", *prior_only), on="policy_id").sort("policy_id")
        valued = [_can_value(model, matched.drop(hidden[step])) for step, model in models.items()]
        continuing = matched.filter(np.logical_and.reduce(valued))
        rewritten += len(matched) - len(continuing)

        stays = pl.col("policy_id").is_in(continuing["policy_id"].implode())
        staged["left"] += stage([before.filter(~stays)], scratch, "the exits")
        staged[EXITS] += stage([before.filter(stays).sort("policy_id")], scratch, "the prior in-force")
        staged[NEW] += stage([after.filter(~stays)], scratch, "the new business")
        for source in stage([continuing], scratch, "the continuing policies"):
            for step in models:
                staged[step].append(replace(source, hidden_columns=hidden[step]))
    return staged, rewritten


def _batches(run: Run, inforce: storage.Location | None) -> Iterator[pl.DataFrame]:
    """Yield a run's in-force with each row's plan named, since a run of one plan needs no such column."""
    basis = run.record.model.basis
    names = pl.Series("plan", [plan.name for plan in basis.plans])
    for batch in typed_batches(extracts_of(run, inforce)):
        plans = names.gather(with_plan_and_segment(batch, basis)["_plan"])
        yield batch.with_columns(plans).drop("valuation_date", strict=False)


def _unread(prior_only: Collection[str], runs: Ingredients, model: Model) -> tuple[str, ...]:
    """Return those columns, among the ones that only the prior in-force has, that a step no longer reads."""
    current = runs[CONTINUING]
    if runs["assumptions"] is not current:
        return ()
    basis = current.record.model.basis
    products = [basis.products[plan.product] for plan in basis.plans if plan.product is not None]
    replaced = {key for product in products for key in product.inputs} | {"segment"}
    unread = prior_only if runs["model"] is current else [name for name in prior_only if name in replaced]
    texts = [value for plan in model.basis.plans for value in plan.values.values() if isinstance(value, str)]
    in_table_names = {field for text in texts for field in template_fields(text)}
    in_table_names |= {key.column for key in model.basis.table_keys} - replaced
    return tuple(name for name in unread if name not in in_table_names)


def _can_value(model: Model, rows: pl.DataFrame) -> np.ndarray:
    """Return whether the model has the plan, tables, funds and series of each row."""
    basis, sound = model.basis, np.zeros(len(rows), bool)
    for policies in policies_by_product(rows, basis, model.rates):
        if model.series.keys() >= set(policies.formulas.series):
            violations = input_violations(policies, basis, funds_known=True)
            violations += coverage_violations(policies, basis)
            sound[policies.positions] = ~rows_at_fault(violations)
    return sound


async def _reserve_steps(
    executor: Executor, steps: Mapping[str, Ingredients], rows: Mapping[str, Sequence[StagedRows]]
) -> tuple[dict[str, dict[str, SegmentReserve]], set[str]]:
    """Return each step's reserves, and notes on what had to be approximated.

    Totals are exact, so the last step is the current run less its new business, and the first is the prior
    run less its exits. A step between them is projected only if its cash flows can differ from all others.
    """
    left_out = {"assets": rows[NEW], EXITS: rows["left"]}
    totals: dict[tuple[str, ...], Totals] = {}
    reserves, notes = {}, set()
    for step in dict.fromkeys([*left_out, *STEPS]):
        runs, model = steps[step], _model_of(steps[step])
        stats = await to_daemon_thread(stats_of, model, rows[step])
        segments = _segments_of(runs, stats)
        needs, kept = with_yields(stats.last_months, segments), runs["markets"].record.scenarios
        scenarios = _held_flat(kept, needs, with_indices(model.basis.funds, segments))
        model = Model.of(model.basis, model.rates, scenarios)
        if scenarios is not kept:
            notes.add("Some steps needed more months than a run kept of its scenarios, which were held flat.")
        if segments.keys() & _lacking_yields(runs):
            notes.add("Prior assets need a series that the current run lacks, so they change under markets.")

        read = {name: path[: needs.get(name, -1) + 1] for name, path in model.series.items()}
        identity = (await to_daemon_thread(replace(model, series=read).identity), *stats.hashes.values())
        if identity not in totals and step in left_out:
            whole = runs["assets"].record
            few = await total_staged(executor, "walk", whole.model, whole.manifest.segments, left_out[step])
            totals[identity] = _subtract(whole.totals, few)
        elif identity not in totals:
            totals[identity] = await total_staged(executor, "walk", model, segments, rows[step], stats)
        trimmed = _trim(totals[identity], segments)
        reserves[step] = await to_daemon_thread(reserve_segments, segments, trimmed, scenarios)
    return {step: reserves[step] for step in STEPS}, notes


def _model_of(runs: Ingredients) -> Model:
    """Return the model of one step. It has only the plans that its assumptions and its formulas both have."""
    dated, markets, assumed, modelled = (runs[step].record.model for step in STEPS[1:5])
    rates = dict(assumed.rates)
    names = {name.casefold() for name in rates}
    for other in (dated, modelled):
        rates |= {name: table for name, table in other.rates.items() if name.casefold() not in names}
    products, plans = _merge_plans(assumed.basis, modelled.basis)
    basis = replace(
        assumed.basis,
        valuation_date=dated.basis.valuation_date,
        new_business=dated.basis.new_business,
        products=products,
        plans=plans,
        tables=tuple(name for name in rates if not name.startswith(AGE_TABLES)),
        age_tables=tuple(name.removeprefix(AGE_TABLES) for name in rates if name.startswith(AGE_TABLES)),
        funds=markets.basis.funds,
    )
    return Model.of(basis, rates, runs["markets"].record.scenarios)


def _merge_plans(assumed: Basis, modelled: Basis) -> tuple[tuple[Formulas, ...], tuple[Plan, ...]]:
    """Return products and plans that have the values of one basis and the formulas of the other."""
    others = {plan.name.casefold(): plan for plan in modelled.plans}
    products, plans = list(modelled.products), []
    for plan in assumed.plans:
        if (other := others.get(plan.name.casefold())) is None:
            continue
        own = assumed.products if plan.product is None else [assumed.products[plan.product]]
        has_products = plan.product is not None and other.product is not None
        if has_products and _differ_only_in_features(own[0], products[other.product or 0]):
            if own[0] not in products:
                products.append(own[0])
            plans.append(replace(plan, product=products.index(own[0])))
        else:
            # An input that only the other formulas have is part of the model, and not an assumption.
            declared = {key for product in own for key in product.inputs}
            values = {key: value for key, value in other.values.items() if key not in declared} | plan.values
            plans.append(replace(plan, product=other.product, features=other.features, values=values))
    return tuple(products), tuple(plans)


def _differ_only_in_features(one: Formulas, other: Formulas) -> bool:
    """Return whether both come from one built-in product. A run keeps no code of any other to compare."""
    if one.features == other.features or (product := BUILT_IN.get(one.name)) is None:
        return False
    try:
        return all(record(product, each.features)[0] == each for each in (one, other))
    except ProductError:
        return False


def _segments_of(runs: Ingredients, stats: InforceStats) -> dict[str, SegmentBasis]:
    """Return the settings of each segment that has rows to project, with the horizon of those rows."""
    lacking = _lacking_yields(runs)
    assets = {name: each for name, each in runs["assets"].manifest.segments.items() if name not in lacking}
    known, basis, segments = runs["markets"].manifest.segments | assets, stats.basis, {}
    for name, months in sorted(stats.months.items()):
        if years := math.ceil(months / 12):
            standard = basis.products[min(stats.products[name])].standard
            segment = known.get(name, SegmentBasis(standard, None, 0.0, None, 0, 0))
            years = min(years, basis.projection_years or years)
            segments[name] = replace(segment, months=months, years=years)
    return segments


def _lacking_yields(runs: Ingredients) -> set[str]:
    """Return the segments whose assets need a series that the step's markets did not keep."""
    kept = runs["markets"].record.scenarios.series.keys()
    segments = runs["assets"].manifest.segments
    return {name for name, segment in segments.items() if {*segment.yields, *segment.indices} - kept}


def _held_flat(scenarios: Scenarios, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
    """Extend the scenarios to the months needed, as `extend = "flat"` does, if a run kept too few."""
    longer = {}
    for name, month in needs.items():
        if month >= len(path := scenarios.series[name]):
            last = path[-1]
            if name in funds:
                last = bond_equivalent_growth(scenarios.series[ONE_YEAR_YIELD][-1], 0) - 1
            later = np.broadcast_to(last, (month + 1 - len(path), len(last)))
            if name == DEFLATOR:
                later = later * rolled_deflators(0 * later + scenarios.series[ONE_YEAR_YIELD][-1])[1:]
            longer[name] = np.vstack([path, later])
    return replace(scenarios, series=scenarios.series | longer) if longer else scenarios


def _subtract(whole: Totals, part: Totals) -> Totals:
    return whole | {key: whole[key] + ExactSums(-sums.coarse, -sums.fine) for key, sums in part.items()}


def _trim(totals: Totals, segments: Mapping[str, SegmentBasis]) -> Totals:
    """Return the totals without their later periods, which only rows that were subtracted had reached."""
    trimmed = {}
    for (name, measure), sums in totals.items():
        if segment := segments.get(name):
            periods = {YEAR_END_ACCOUNT: segment.years + 1, CASH_VALUE: 1}.get(measure, segment.months)
            trimmed[name, measure] = ExactSums(sums.coarse[:periods], sums.fine[:periods])
    return trimmed


def _changes(reserves: Mapping[str, Mapping[str, SegmentReserve]]) -> pl.DataFrame:
    """Return the change in each segment's reserve at each step, and then the reserve that it ends at."""
    rows = []
    for name in sorted({name for segments in reserves.values() for name in segments}):
        so_far = 0.0
        for step, segments in reserves.items():
            reserve = segments[name].stochastic_reserve if name in segments else 0.0
            rows.append((step, name, reserve - so_far))
            so_far = reserve
        rows.append((CURRENT, name, so_far))
    return pl.DataFrame(rows, ["step", "segment", "amount"], orient="row")
