"""The walk: why the reserve moved between two runs.

The prior in-force is aged as its run expected, and what really happened replaces that, one cause at a time
(`experience`). Each other ingredient then passes from the prior run's to the current one's (`ingredients`).
The block is reserved again after each step, from totals at hand where they fit (`reuse`).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from seriatim.analysis import results
from seriatim.analysis.results import AnyRun, as_run, extracts_of, valuation_date
from seriatim.analysis.revaluation import Conditions, are_statutory, headline_figures, headline_name
from seriatim.analysis.staging import StagedRows, partitions, restage, stage, stats_of
from seriatim.analysis.walk import experience
from seriatim.analysis.walk.experience import COUNT_NOW, DEATHS, DIED, LAPSED, LAPSES
from seriatim.analysis.walk.ingredients import Ingredients
from seriatim.analysis.walk.reuse import Projected
from seriatim.display import Exhibit, count_of
from seriatim.inputs.inforce.extract import BATCH_ROWS, typed_batches
from seriatim.inputs.inforce.policies import policies_by_product, with_plan_and_segment
from seriatim.inputs.inforce.rules import coverage_violations, input_violations
from seriatim.inputs.inforce.violations import rows_at_fault
from seriatim.io import storage
from seriatim.io.tables import Source
from seriatim.io.writing import scratch_folder
from seriatim.projection.ageing import months_later
from seriatim.projection.model import Model
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Figures
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE

if TYPE_CHECKING:
    import altair as alt

PRIOR, CURRENT, NEW = "prior reserve", "current reserve", "new business"
TIME, EXITS, EQUITY, GIVEN = "time", "exits", "equity markets", "given reserves"
RATES, LAST = "rates", "assets"
ON_CURRENT_ROWS = ("continuing policies", RATES, "assumptions", "model", LAST)
TURNING_POINTS = (TIME, GIVEN, *ON_CURRENT_ROWS)
"""From these steps on, the fields of `Ingredients` are the current run's, in their order."""

Rows = list[StagedRows]


@dataclass(frozen=True, repr=False, kw_only=True)
class Walk(Exhibit):
    """A walk holds the steps from a prior reserve to the current one, in `table` and `by_segment`."""

    by_segment: pl.DataFrame  # For a statutory reserve, it has the part that is `governing` after each step.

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
    exits: Source | None = None,
    inforce: storage.Location | None = None,
    prior_inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Walk:
    """Explain the change in the reserve between two runs, in steps that add up to it.

    A run's reserve is the statutory one if it has that, and otherwise the stochastic one. The cluster's
    options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        prior: The earlier run, or its folder.
        current: The later run, or its folder.
        exits: A file or frame of `policy_id` and `reason`, which gives deaths and lapses steps of their own.
        inforce: Where the current run's in-force is now, if it has moved.
        prior_inforce: Where the prior run's in-force is now, if it has moved.

    Examples:
        >>> steps = seriatim.walk("seriatim-demo/run", "seriatim-demo/run").table
        >>> steps.filter(pl.col("amount") != 0)["step"].to_list()
        ['prior reserve', 'current reserve']
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    return executor.run(find_walk(executor, as_run(prior), as_run(current), exits, inforce, prior_inforce))


async def find_walk(
    executor: Executor,
    prior: Run,
    current: Run,
    exits: Source | None,
    inforce: storage.Location | None,
    prior_inforce: storage.Location | None,
) -> Walk:
    results.require_in_order(prior, current)
    reasons = None if exits is None else await to_daemon_thread(experience.read_exits, exits)
    with scratch_folder() as scratch:
        walker = _Walker(executor, prior, current, scratch)
        await to_daemon_thread(
            walker.match, _batches(prior, prior_inforce), _batches(current, inforce), reasons
        )
        await walker.follow_experience(has_reasons=reasons is not None)
        steps = await walker.reserve_steps()

    def ends(run: Run, method: str) -> dict[str, Figures]:
        """Return the steps from a run's own reserve to the one that is walked."""
        again = results.on_current_method(run)
        found = {"own": headline_figures(run)}
        found |= {} if again is run else {method: headline_figures(again)}
        is_other = run.statutory_reserve is not None and not walker.is_statutory
        return found | ({"statutory basis": headline_figures(again, False)} if is_other else {})

    first, last = ends(prior, "method"), ends(current, "recorded method")
    back = zip([NEW, *reversed(list(last)[1:])], reversed(last.values()), strict=True)
    by_segment = _changes({PRIOR: first.pop("own"), **first, **steps, **dict(back)})
    table = pl.DataFrame(
        {"step": step, "amount": math.fsum(amounts["amount"]), "rows": walker.counts.get(step)}
        for (step,), amounts in by_segment.partition_by("step", as_dict=True).items()
    )
    period = f"from {valuation_date(prior)} to {valuation_date(current)}"
    title = f"Walk of the {headline_name(current)} {period}"
    notes = [*sorted(walker.notes, reverse=True), *(_governing(by_segment) if walker.is_statutory else ())]
    if "statutory basis" in table["step"]:
        notes.append(
            "Only one run is statutory, so the steps but statutory basis move the stochastic reserve."
        )
    return Walk(title, table, notes, by_segment=by_segment.drop(["governing"] * (not walker.is_statutory)))


class _Walker:
    """A walker stages each step's rows in `scratch`, and then reserves them."""

    def __init__(self, executor: Executor, prior: Run, current: Run, scratch: Path) -> None:
        self.executor, self.prior, self.current, self.scratch = executor, prior, current, scratch
        self.is_statutory = are_statutory(prior, current)
        self.rows: dict[str, Rows] = defaultdict(list)
        self.counts, self.notes = Counter[str](), set[str]()
        kinds = len(fields(Ingredients))
        self.ingredients = {
            step: Ingredients(*[current] * turned, *[prior] * (kinds - turned))
            for turned, step in enumerate((PRIOR, *TURNING_POINTS))
        }
        for step in (DEATHS, LAPSES, EXITS, EQUITY):
            self.ingredients[step] = self.ingredients[TIME]
        self.then, self.now = self._on_expected_path(PRIOR), self._on_expected_path(TIME)

        start, end = self.then.basis.valuation_date, self.now.basis.valuation_date
        self.months = round((end - start).days * 12 / 365.25)
        while months_later(months_later(start, self.months), -self.months) != start:
            self.months -= 1  # Policy months would not line up, as only one of the two days ends a month.
        if months_later(start, self.months) != end:
            self.notes.add(f"The step for time ages the policies by {count_of(self.months, 'whole month')}.")

    def match(
        self, then: Iterator[pl.DataFrame], now: Iterator[pl.DataFrame], exits: pl.DataFrame | None
    ) -> None:
        """Stage the prior rows with their outcomes, the continuing rows, and the new business."""
        steps, rewritten, listed = {step: self.ingredients[step] for step in ON_CURRENT_ROWS}, 0, 0
        count = math.ceil(
            max(self.prior.manifest.policies, self.current.manifest.policies) / (0.95 * BATCH_ROWS)
        )
        sides = (
            partitions(each, pl.col("policy_id").hash() % count, count, self.scratch) for each in (then, now)
        )
        for before, after in zip(*sides, strict=True):
            prior_only = [name for name in before.columns if name not in after.columns]
            hidden = {step: each.unread(prior_only) for step, each in steps.items()}
            matched = after.join(before.select("policy_id", *prior_only), on="policy_id")
            valued = [_can_value(each.model, matched.drop(hidden[step])) for step, each in steps.items()]
            continuing = matched.filter(np.logical_and.reduce(valued))
            rewritten += len(matched) - len(continuing)

            told = experience.with_outcomes(before, continuing, self.then, self.now, exits, self.months)
            stays = pl.col("policy_id").is_in(continuing["policy_id"].implode())
            self.rows[PRIOR] += stage([told], self.scratch, "the prior in-force")
            self.rows[NEW] += stage([after.filter(~stays)], self.scratch, "the new business")
            for source in stage([continuing], self.scratch, "the continuing policies"):
                for step in steps:
                    self.rows[step].append(replace(source, hidden_columns=hidden[step]))

            left = told.filter(~stays)
            self.counts.update({PRIOR: len(before), CURRENT: len(after), NEW: len(after) - len(continuing)})
            if exits is not None:
                listed += len(
                    told.filter(pl.col(COUNT_NOW) < pl.col("policy_count")).join(exits, "policy_id", "semi")
                )
                for step, column in {DEATHS: DIED, LAPSES: LAPSED}.items():
                    self.counts[step] -= len(left) - len(left := left.filter(pl.col(column) == 0))
            self.counts[EXITS] -= len(left)
        if rewritten:
            self.notes.add(
                f"{rewritten:,} rows that are in both runs count as exits and as new business, as one run "
                "lacks the plan, fund, yield or value that they have in the other."
            )
        if exits is None:
            self.notes.add(
                "The exits are deaths and lapses, actual less expected. Give exits= to split them."
            )
        elif unused := len(exits) - listed:
            self.notes.add(f"{unused:,} of the {len(exits):,} listed exits did not leave the prior in-force.")

    async def follow_experience(self, has_reasons: bool) -> None:
        """Stage the rows of the steps that start from the prior in-force."""
        rows, path = self.rows, experience.expected_path(self.prior.record.scenarios)

        async def changed(sources: Rows, change: Callable[[pl.DataFrame], pl.DataFrame]) -> Rows:
            return await to_daemon_thread(restage, sources, change, self.scratch)

        aged = await experience.as_expected(
            self.executor, self.then, self.now, path, rows[PRIOR], self.months, self.scratch
        )
        rows[TIME] = await changed(aged, partial(experience.with_expected_lives, self.now))
        for step in (DEATHS, LAPSES) if has_reasons else ():
            rows[step] = await changed(aged, partial(experience.with_actual, self.now, step))
        rows[EXITS] = await changed(aged, partial(experience.with_actual, self.now, None))
        typical = await to_daemon_thread(experience.typical_growth, self.now, rows[EXITS])
        rows[EQUITY] = await changed(rows[EXITS], partial(experience.after_markets, self.now, typical))
        if self.is_statutory:
            rows[GIVEN] = await changed(rows[EQUITY], experience.with_current_reserves)

    async def reserve_steps(self) -> dict[str, Figures]:
        """Return the figures after each step. A segment is projected only if no totals at hand fit it."""
        order = (TIME, DEATHS, LAPSES, EXITS, EQUITY, GIVEN, *ON_CURRENT_ROWS)
        steps, figures = [step for step in order if step in self.rows or step in ON_CURRENT_ROWS], {}
        start = await to_daemon_thread(self._prepare, PRIOR)
        known = start._replace(conditions=Conditions.of(self.prior))
        last = await to_daemon_thread(self._prepare, LAST)
        end = await last.as_run_without(self.executor, self.current, self.rows[NEW])
        # Supplied assets were projected on their run's scenarios, so they must change when those do.
        is_supplied = any(segment.other_assets for segment in self.prior.record.segments.values())
        for step in steps:
            wanted = end if step == LAST else await to_daemon_thread(self._prepare, step)
            found = await wanted.revalued(self.executor, self.rows[step], [known, end])
            name = f"{RATES} and other assets" if step == RATES and is_supplied else step
            figures[name], known = found.figures, wanted._replace(conditions=found.conditions)
        return figures

    def _prepare(self, step: str) -> Projected:
        """Return a step's conditions, as yet without totals."""
        ingredients = self.ingredients[step]
        if self.is_statutory and self._gives_reserves(step):
            following = partial(experience.following_cash_values, self._on_expected_path(step))
            self.rows[step] = restage(self.rows[step], following, self.scratch)
        stats = stats_of(ingredients.model, self.rows[step])
        conditions = ingredients.conditions(stats, self.is_statutory, self.notes)
        return Projected.of(conditions, self.rows[step], stats, ingredients.scenarios)

    def _gives_reserves(self, step: str) -> bool:
        in_plans = (key for plan in self.ingredients[step].model.basis.plans for key in plan.values)
        return NET_PREMIUM_RESERVE in {
            *in_plans,
            *(key for each in self.rows[step][:1] for key in each.read(0, 0).columns),
        }

    def _on_expected_path(self, step: str) -> Model:
        own = self.ingredients[step]
        return experience.on_expected_path(own.model.basis, own.model.rates, own.scenarios.record.scenarios)


def _batches(run: Run, inforce: storage.Location | None) -> Iterator[pl.DataFrame]:
    """Yield a run's in-force with each row's plan named, since a run of one plan needs no such column."""
    basis = run.record.model.basis
    names = pl.Series("plan", [plan.name for plan in basis.plans])
    for batch in typed_batches(extracts_of(run, inforce)):
        plans = names.gather(with_plan_and_segment(batch, basis)["_plan"])
        yield batch.with_columns(plans).drop("valuation_date", strict=False)


def _can_value(model: Model, rows: pl.DataFrame) -> np.ndarray:
    """Return whether the model has the plan, tables, funds and series of each row."""
    basis, sound = model.basis, np.zeros(len(rows), bool)
    for policies in policies_by_product(rows, basis, model.rates):
        if model.series.keys() >= set(policies.formulas.series):
            violations = input_violations(policies, basis, funds_known=True)
            violations += coverage_violations(policies, basis)
            sound[policies.positions] = ~rows_at_fault(violations)
    return sound


def _changes(figures: Mapping[str, Figures]) -> pl.DataFrame:
    """Return the change in each segment's reserve at each step, and then the reserve that it ends at."""
    rows = []
    for name in sorted({name for each in figures.values() for name in each.segments}):
        so_far, governing = 0.0, None
        for step, each in figures.items():
            own = each.segments.get(name)
            reserve, governing = (own.headline, own.governing) if own else (0.0, None)
            rows.append((step, name, reserve - so_far, governing))
            so_far = reserve
        rows.append((CURRENT, name, so_far, governing))
    return pl.DataFrame(rows, {"step": str, "segment": str, "amount": float, "governing": str}, orient="row")


def _governing(by_segment: pl.DataFrame) -> Iterator[str]:
    """Yield the part that governs each modelled segment, with the steps at which it changes."""
    part = pl.col("governing")
    for (name,), steps in by_segment.filter(part != "formula").group_by("segment", maintain_order=True):
        (_, first), *later = steps.filter(part.ne_missing(part.shift())).select("step", part).rows()
        changes = "".join(f", then {each} from the step for {step}" for step, each in later)
        yield f"The part that governs {name} is {first}{changes or ' throughout'}."
