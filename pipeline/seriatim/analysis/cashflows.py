"""Sums of any named quantity over a run's policies, by group, scenario and month."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from seriatim.analysis.grouping import GROUP, By, Groups
from seriatim.analysis.results import AnyRun, as_run, scenario_positions
from seriatim.analysis.staging import plan_staged, stats_of
from seriatim.errors import InputError, suggestion
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model, project_rows
from seriatim.projection.passes import Pass, Result, run_pass
from seriatim.projection.totals import Totals, add_into, floats_of
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.measures import POLICY_ASSETS, SEPARATE_ACCOUNT
from seriatim_kernels.ir.quantities import AT_END, SUM, WEIGHT, kinds_of, with_sums
from seriatim_kernels.ir.rows import Floats, Indices
from seriatim_kernels.ir.treaties import shares_ceded, treaty_measures, with_treaties

MOST_GROUPS, MOST_VALUES = 10_000, 30_000_000
CONDENSED, PARTIAL = "condensed", "partial"  # A worker condenses a group only if it has all of its rows.


def cashflows(
    run: AnyRun,
    names: str | Sequence[str] = (),
    by: By = None,
    scenarios: Literal["all", "mean"] | int | Iterable[int] = "all",
    *,
    averages: str | Sequence[str] = (),
    period: Literal["month", "year"] = "month",
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> pl.DataFrame:
    """Return the sums of any named quantities over a run's policies, net of reinsurance.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        names: The quantities to sum, as a trace names them. One that is per policy is multiplied by the
            policies in force when it is set, and a rate is refused.
        by: In-force columns, or Polars expressions of them, to group by. By default, the block is one group.
        scenarios: "all", the numbers of some, or "mean" for their mean alone.
        averages: The quantities, such as rates, to average over the policies in force.
        period: Whether each row is a projection "month" or "year".
        inforce: Where the run's in-force is now, if it has moved.

    Returns:
        A row for each group, `scenario` and `month` or `year`, with a column for each name. That of an
        average starts with `average_`.

    Examples:
        >>> seriatim.cashflows("seriatim-demo/run", "death_benefits", "plan", 1).columns  # doctest: +SKIP
        ['plan', 'scenario', 'month', 'death_benefits']
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    run = as_run(run)
    if period not in ("month", "year"):
        raise InputError(f'period is "month" or "year", not {period!r}.')
    if isinstance(scenarios, str) and scenarios not in ("all", "mean"):
        raise InputError(f'scenarios is "all", "mean" or the numbers of some, not {scenarios!r}.')
    ids, model = run.scenario_ids, run.record.model
    positions = np.array(scenario_positions(ids, ids.tolist() if isinstance(scenarios, str) else scenarios))
    names, averages = (
        list(dict.fromkeys([each] if isinstance(each, str) else each)) for each in (names, averages)
    )
    if problems := list(_name_problems(model, names, averages)):
        raise InputError(*problems)
    is_mean = isinstance(scenarios, str) and scenarios == "mean"
    months = max(segment.months for segment in run.manifest.segments.values())
    probabilities = run.sample.probabilities(len(ids)) if is_mean else None
    sums = _Sums(model, names, averages, positions, probabilities, months, period, [run.manifest.policies])
    sums.require_fit()
    return executor.run(_cashflows(executor, run, sums, by, inforce))


@dataclass(frozen=True)
class _Sums:
    """The function of the pass that sums the quantities. Its totals are keyed by group and measure."""

    model: Model
    names: Sequence[str]
    averages: Sequence[str]
    positions: Indices
    probabilities: Floats | None  # These are given if only the mean is wanted.
    months: int
    period: str
    rows: Sequence[int]  # Each group has this many.

    @property
    def shape(self) -> tuple[int, int]:
        """Return the numbers of periods and of scenarios in a group's condensed totals."""
        periods = self.months if self.period == "month" else -(-self.months // 12)
        return periods, len(self.positions) if self.probabilities is None else 1

    @property
    def measures(self) -> dict[str, str]:
        """Return the name of the quantity behind each measure."""
        sums = {SUM + name: name for name in (*self.names, *self.averages)}
        return sums | {WEIGHT + name: name for name in self.averages}

    @property
    def values(self) -> int:
        return len(self.rows) * self.shape[0] * self.shape[1] * len(self.measures)

    def require_fit(self) -> None:
        if len(self.rows) > MOST_GROUPS:
            raise InputError(f"by gives {len(self.rows):,} groups, and the limit is {MOST_GROUPS:,}.")
        if self.values > MOST_VALUES:
            raise InputError(
                f"The result would hold at least {self.values:,} numbers, and the limit is {MOST_VALUES:,}. "
                'Choose some scenarios, or scenarios="mean", period="year", or fewer names or groups.'
            )

    def __call__(self, frame: pl.DataFrame) -> Result:
        found: dict[str, Totals] = {CONDENSED: {}, PARTIAL: {}}
        groups = frame.partition_by(GROUP, as_dict=True) if GROUP in frame.columns else {(0,): frame}
        for (group,), rows in groups.items():
            totals: Totals = {}
            for sums in self._project(rows):
                add_into(totals, {(str(group), measure): each for measure, each in sums.items()})
            is_whole = len(rows) == self.rows[int(str(group))]
            found[CONDENSED if is_whole else PARTIAL] |= self.condensed(totals) if is_whole else totals
        return Result(found)

    def condensed(self, totals: Totals) -> Totals:
        """Return whole groups' totals by year, or as means, if they are wanted so."""
        if self.period == "month" and self.probabilities is None:
            return totals
        found: Totals = {}
        held = {SEPARATE_ACCOUNT, POLICY_ASSETS}.union(*(each.balances for each in self.model.basis.products))
        for group, measure in totals:
            values, name = floats_of(totals, group, measure, self.months), self.measures[measure]
            if self.period == "year":
                by_year = np.pad(values, ((0, -len(values) % 12), (0, 0))).reshape(self.shape[0], 12, -1)
                # A balance is that of the year's first or last day, and all else adds up over the year.
                is_balance = name.removesuffix(AT_END) in held
                values = by_year[:, 0 if name in held else -1] if is_balance else by_year.sum(axis=1)
            if self.probabilities is not None and values.shape[1] > 1:
                values = np.sum(values * self.probabilities, axis=1, keepdims=True)
            found[group, measure] = ExactSums.rounded(values)
        return found

    def _project(self, frame: pl.DataFrame) -> Iterator[dict[str, ExactSums]]:
        for policies in self.model.groups(frame):
            gross = with_sums(policies.basis.formulas(policies.product), set(self.measures.values()))
            formulas = with_treaties(gross, shares_ceded(gross.inputs, policies.numbers))
            # A treaty does more to a cash flow than scale it, so that is read from its own measure.
            own, read = policies.formulas.monthly.measures, {}
            for measure, name in self.measures.items():
                is_divided = name in own and name not in gross.balances and not name.endswith(AT_END)
                read[measure] = name if is_divided and measure.startswith(SUM) else measure
            if read := {key: each for key, each in read.items() if each in formulas.monthly.measures}:
                rows = self.model.rows(policies).on_scenarios(self.positions)
                policies = replace(policies, formulas=formulas)
                sums = project_rows(policies, rows, len(self.positions), list(read.values()))
                yield {key: sums[each] for key, each in read.items()}


def _name_problems(model: Model, names: Sequence[str], averages: Sequence[str]) -> Iterator[str]:
    products = [(product.name, kinds_of(product)) for product in model.basis.products]
    of_products = {name for _, kinds in products for name in kinds}
    known = {*of_products, *treaty_measures(model.basis.treaties)}
    if not (names or averages):
        yield f"Name some quantities to sum, from {', '.join(sorted(known))}."
    for name in dict.fromkeys([*names, *averages]):
        kinds = {own[name]: product for product, own in products if name in own}
        if name not in (of_products if name in averages else known):
            yield f"No product of this run has a quantity {name}; {suggestion(name, known)}"
        elif "neither" in kinds:
            yield f"{name} of product {kinds['neither']} is neither per policy nor a total of policies."
        elif "rate" in kinds and name in names:
            yield (
                f"{name} of product {kinds['rate']} is not an amount of money, so its sum may mean nothing. "
                f'Ask for averages=["{name}"], or declare its total with seriatim.output.'
            )


async def _cashflows(
    executor: Executor, run: Run, sums: _Sums, by: By, inforce: storage.Location | None
) -> pl.DataFrame:
    with scratch_folder() as scratch:
        groups = await to_daemon_thread(Groups.of, run, by, inforce, scratch)
        labels, staged = pl.DataFrame(), None
        if groups.keys:
            labels, staged = await to_daemon_thread(groups.sorted_rows, sums.model)
            sums, labels = replace(sums, rows=labels["rows"].to_list()), labels.drop("rows")
            sums.require_fit()
            for name in {"scenario", sums.period, *sums.names}.intersection(labels.columns):
                raise InputError(
                    f"The result has a column {name} already; give by that column under an alias."
                )
        # A chunk may cut through a group at each of its ends, whose totals it then holds in full.
        estimate = ResourceEstimate.of(sums.model, run.manifest.segments, len(sums.measures))
        uncut = sums.months * len(sums.positions) * len(sums.measures)
        estimate = replace(estimate, totals=16 * (2 * uncut + sums.values), single_columns=0)
        job, chunks = Pass("sum", sums, staged or groups.extracts, estimate), run.manifest.chunks
        if staged:
            stats = await to_daemon_thread(stats_of, sums.model, staged)
            chunks = await plan_staged(executor, job, sums.model, stats)
        totals: Totals = {}
        partial: Totals = {}
        async with run_pass(executor, job, chunks) as results:
            async for result in results:
                found = await to_daemon_thread(result.totals)
                add_into(partial, found.get(PARTIAL, {}))
                # The rows come in order of group, so only the last group can have more to come.
                last = max((group for group, _ in partial), key=int, default="")
                ended = {key: partial.pop(key) for key in list(partial) if key[0] != last}
                totals |= found.get(CONDENSED, {}) | sums.condensed(ended)
    return await to_daemon_thread(_frame, run, sums, labels, totals | sums.condensed(partial))


def _frame(run: Run, sums: _Sums, labels: pl.DataFrame, totals: Totals) -> pl.DataFrame:
    periods, scenarios = sums.shape
    group, scenario, period = np.indices((len(sums.rows), scenarios, periods)).reshape(3, -1)

    def column(measure: str) -> pl.Series:
        own = (floats_of(totals, str(each), measure, periods) for each in range(len(sums.rows)))
        return pl.Series(np.concatenate([np.broadcast_to(each, sums.shape).T.ravel() for each in own]))

    columns = {key.name: key.gather(group) for key in labels}
    if sums.probabilities is None:
        columns["scenario"] = pl.Series(run.scenario_ids[sums.positions][scenario])
    columns[sums.period] = pl.Series(period + (sums.period == "year"))
    columns |= {name: column(SUM + name) for name in sums.names}
    for name in sums.averages:
        weight = column(WEIGHT + name)
        columns[f"average_{name}"] = column(SUM + name) / weight.replace(0, None)
    return pl.DataFrame(columns)
