"""Compress a block to weighted model points, and measure how well they stand for it.

The points are a stratified sample of the rows. Their weights are then calibrated, so that on a few of the
scenarios they give the whole block's own totals.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.analysis.sampling import Population, Positions, Sampler
from seriatim.analysis.staging import (
    KEPT,
    StagedRows,
    as_inforce,
    plan_staged,
    stage,
    stats_of,
    still_kept,
    total_staged,
)
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.basis import MAX_MONTHS
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.columns import COMPRESSION_WEIGHT, column_of
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import NPR_INTEREST, SegmentBasis
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.writing import scratch_folder
from seriatim.projection.checking import with_runner
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model, Weights
from seriatim.projection.own_products import checked_block
from seriatim.projection.passes import Pass, Result, sum_pass
from seriatim.projection.totals import NET, Totals, add_into, floats_of
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth, discount_factors
from seriatim_kernels.esg.funds import BLENDS, BOND_FUNDS
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.reserves.calibration import calibrate

if TYPE_CHECKING:
    import altair as alt

SPREAD = 16  # This many scenarios span every severity.
FALLEN = 40  # A fit to a tail takes this many, most of them severe, with a fall in equities at the start.
FURTHER, FURTHER_SHARE = 96, 0.2  # A fit takes more, up to this number and share. A tail takes the worst.
HELD_OUT = 16  # One scenario in this many is never fitted.
EQUITY_FALL = 0.2
PERIODS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 150)  # Cash flows are matched between these years.
AMOUNTS = ("face_amount", "account_value", "premium", "net_premium_reserve", "formula_reserve")
FIRST_RANK = 1_000  # The totals on the valuation date count this many times as much as one scenario's.
CASH_VALUE_RANK = 30 * FIRST_RANK  # It is most of a reserve, so even a few points must match it.
PILOT_ROWS, LEAST_PILOT = 1_000, 200


def compress(
    valuation: Valuation | storage.Location,
    *,
    rows: int,
    seed: int = 0,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> Valuation:
    """Return the valuation on at most `rows` of its own policies, weighted so that they stand for them all.

    Its in-force is a frame, which can be saved as Parquet. A run of it is marked as illustrative.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file.
        rows: The most model points, which the segments and products share equally.
        seed: The seed of the draw. The same inputs and seed give the same points.

    Examples:
        >>> points = seriatim.compress("seriatim-demo/valuation.toml", rows=1000)
        >>> points.inforce.write_parquet("points.parquet")
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)

    async def work() -> Valuation:
        block = await with_runner(executor, partial(checked_block, as_valuation(valuation), scratch))
        return _on_points(block, await model_points(executor, block, block.segments, rows, seed, scratch))

    with scratch_folder() as scratch:
        return executor.run(work())


async def model_points(
    executor: Executor, block: Block, segments: Collection[str], rows: int, seed: int, scratch: Path
) -> pl.DataFrame:
    """Return the typed cells of these segments' model points, beside the block's kept columns."""
    for name, number in {"rows": rows, "seed": seed}.items():
        if not isinstance(number, int | np.integer) or number < 0:
            raise InputError(f"{name} must be a whole number of 0 or more, not {number!r}.")
    sampler = await to_daemon_thread(Sampler.of, executor, block, scratch)
    sampler = replace(sampler, groups=[group for group in sampler.groups if group.segment in segments])
    if not sampler.groups:
        raise InputError("No row has anything to project, so there is nothing to compress.")
    if not (counts := _shares(sampler.groups, rows)):
        return _marked(sampler.rows({}), np.ones(1))
    pilots = {group: max(PILOT_ROWS // len(counts), LEAST_PILOT) for group in counts}
    draws, pilot = await sampler.stratify(counts, pilots, np.random.default_rng(seed))
    trials = {
        name: Trial.of(block, name, pilot.totals, fitted=True) for name in {each.segment for each in draws}
    }
    totals = await _total_trials(executor, block, trials, sampler.inforce)
    amounts = await to_daemon_thread(_total_amounts, sampler)

    points = await to_daemon_thread(sampler.rows, draws)
    facts = pl.concat(group.described(draws.get(group)) for group in sampler.groups)
    factors, is_drawn = np.ones(len(points)), facts["is_drawn"].to_numpy()
    for name, trial in sorted(trials.items()):
        own, controls = (facts["segment"] == name).to_numpy(), dict(trial.controls(pilot.weights[name]))
        figures = {key: {name: weights} for key, (weights, _) in controls.items()}
        projected = (await sampler.figures(trial.model, points.filter(own), figures)).select(list(controls))
        found = _amounts(sampler.model, points.filter(own)).drop("segment").hstack(projected).to_numpy()
        targets = [*amounts[name], *(trial.total(weights, totals) for weights, _ in controls.values())]
        ranks = [*[FIRST_RANK] * len(amounts[name]), *(rank for _, rank in controls.values())]
        left = np.array(targets) - found[~is_drawn[own]].sum(axis=0)
        sizes = facts["size"].to_numpy()[own & is_drawn]
        factors[own & is_drawn] = calibrate(found[is_drawn[own]], sizes, left, np.array(ranks))
    return _marked(
        points.with_columns(pl.col("policy_count") * factors), facts["weight"].to_numpy() * factors
    )


@dataclass(frozen=True)
class Trial:
    """A few of a segment's scenarios, on which the whole block can be projected for little."""

    segment: str
    positions: Positions  # These are places in the block's own set.
    has_fallen: NDArray[np.bool_]
    model: Model
    discount: Floats  # The axes are month and scenario.

    @classmethod
    def of(cls, block: Block, name: str, sample: Totals, *, fitted: bool) -> Self:
        """Choose scenarios of every severity, as a sample's totals rank them. A CTE needs the worst."""
        scenarios, segment = block.scenarios, block.segments[name]
        discount = _discount(segment, scenarios)
        income = (discount * floats_of(sample, name, NET_CASHFLOW, segment.months)).sum(axis=0)
        worst_first = np.argsort(income, kind="stable")
        if not len(eligible := worst_first[(worst_first % HELD_OUT == 1) != fitted]):
            raise InputError("A fit is tested on scenarios that were not used for it, so give at least two.")

        further = min(FURTHER, int(FURTHER_SHARE * len(eligible))) * fitted
        if fitted and segment.facts.level > 0:
            level = np.concatenate([eligible[:further], _spread(eligible[further:], SPREAD, power=2)])
            fallen = _spread(eligible, FALLEN, power=3)
        else:
            level, fallen = _spread(eligible, further + SPREAD), _spread(eligible, SPREAD)
        chosen = np.concatenate([level, fallen]) if block.basis.funds else level
        has_fallen = np.arange(len(chosen)) >= len(level)
        series = {key: paths[:, chosen] for key, paths in scenarios.series.items()}
        bonds_fall = fitted & (np.arange(len(chosen)) % 2 == 0)  # A fit must not lean on bond funds.
        for fund in block.basis.funds:
            first_month, falling = series[fund][1:2], np.where(bonds_fall, 1, _in_equities(fund))
            first_month -= (1 + first_month) * EQUITY_FALL * falling * has_fallen
        model = Model.of(block.basis, block.rates, Scenarios(scenarios.ids[chosen], series))
        return cls(name, chosen, has_fallen, model, discount[:, chosen])

    def controls(self, excess: Weights) -> Iterator[tuple[str, tuple[Weights, float]]]:
        """Yield the figures whose totals the points are to match, each with its weights and its rank."""
        first, (months, count) = np.zeros(1, np.intp), self.discount.shape
        yield CASH_VALUE, (Weights(first, {CASH_VALUE: np.ones((1, 1))}), CASH_VALUE_RANK)
        # The pilot's weights follow the reserve more closely than present values do, as far as these go.
        theirs, ours = np.nonzero((excess.scenarios[:, None] == self.positions) & ~self.has_fallen)
        if len(ours):
            in_trial = {measure: each[:, theirs] for measure, each in excess.by_measure.items()}
            yield "excess", (Weights(ours, in_trial), FIRST_RANK)
        for at in range(count):
            yield f"scenario {at}", (Weights(first + at, {NET_CASHFLOW: self.discount[:, [at]]}), 1)
        typical = first + np.flatnonzero(~self.has_fallen)[-SPREAD // 4 :][0]
        years = np.arange(months)[:, None] // 12
        for start, stop in pairwise(PERIODS):
            if 12 * start < months:
                within = np.where((start <= years) & (years < stop), 1.0, 0.0)
                yield f"from year {start}", (Weights(typical, {NET_CASHFLOW: within}), 1)
                yield (
                    f"at year {start}",
                    (Weights(typical, {YEAR_END_ACCOUNT: np.where(years[::12] == start, 1.0, 0.0)}), 1),
                )

    def total(self, weights: Weights, totals: Totals) -> float:
        """Return a figure's total over the segment's policies."""
        found = 0.0
        for measure, by_period in weights.by_measure.items():
            amounts = floats_of(totals, self.segment, measure, MAX_MONTHS + 13)[: len(by_period)]
            found += float(np.sum(by_period * amounts.take(weights.scenarios, axis=1, mode="clip")))
        return found

    def outgo(self, totals: Totals) -> Floats:
        """Return the present value of the general account's net outgo on each scenario."""
        flows = floats_of(totals, self.segment, NET_CASHFLOW, len(self.discount))
        return np.asarray(-(self.discount * flows).sum(axis=0))


@dataclass(frozen=True, repr=False, kw_only=True)
class CompressionFit(Exhibit):
    """How near model points come to their block: by segment in `table`, and `by_scenario`."""

    by_scenario: pl.DataFrame

    def chart(self) -> "alt.TopLevelMixin":
        """Return a chart of the points' present values against the block's."""
        from seriatim.analysis.charts import fit_chart

        return fit_chart(self.by_scenario)


def compression_fit(
    valuation: Valuation | storage.Location,
    points: Valuation | storage.Location,
    *,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> CompressionFit:
    """Compare model points with their block, on scenarios that `compress` never fits.

    The cluster's options, from `workers` to `progress`, are those of `seriatim.value`.

    Args:
        valuation: The whole block, with the assumptions and scenarios on which to compare the two.
        points: What `compress` returned, or any valuation of the model points. Only its in-force is used.

    Examples:
        >>> demo = seriatim.Valuation.read("seriatim-demo/valuation.toml")
        >>> annuities = demo.replace(where="plan = 'annuity'")
        >>> fit = seriatim.compression_fit(annuities, seriatim.compress(annuities, rows=1000))
        >>> fit.table["largest_error"].max() < 0.1
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    with scratch_folder() as scratch, scratch_folder() as other:
        return executor.run(_fit(executor, as_valuation(valuation), as_valuation(points), scratch, other))


async def _fit(
    executor: Executor, whole: Valuation, points: Valuation, scratch: Path, other: Path
) -> CompressionFit:
    reading = {key: getattr(points, key) for key in ("inforce", "keep_columns", "format", *_OF_EXTRACT)}
    block = await with_runner(executor, partial(checked_block, whole, scratch))
    small = await with_runner(executor, partial(checked_block, whole.replace(**reading), other))
    inforce, sample = [
        await to_daemon_thread(stage, typed_batches(each.extracts), scratch) for each in (block, small)
    ]
    ranking = await total_staged(
        executor, "estimate", Model.of(block.basis, block.rates, block.scenarios), block.segments, sample
    )
    trials = {name: Trial.of(block, name, ranking, fitted=False) for name in block.segments}
    exact, found = [await _total_trials(executor, block, trials, each) for each in (inforce, sample)]

    frames, cash_values = [], []
    for name, trial in trials.items():
        keys = {
            "segment": name,
            "scenario": block.scenarios.ids[trial.positions],
            "equities_fall": trial.has_fallen,
        }
        frames.append(pl.DataFrame({**keys, "block": trial.outgo(exact), "points": trial.outgo(found)}))
        cash_values.append([name, *(floats_of(each, name, CASH_VALUE, 1)[0, 0] for each in (exact, found))])
    by_scenario = pl.concat(frames).with_columns(error=pl.col("points") - pl.col("block"))
    size, error = pl.col("block").abs().mean(), pl.col("error")
    table = by_scenario.group_by("segment", "equities_fall", maintain_order=True).agg(
        scenarios=pl.len(),
        mean_outgo=pl.mean("block"),
        mean_error=error.mean() / size,
        largest_error=error.abs().max() / size,
    )
    cash = pl.DataFrame(cash_values, ["segment", "block", "points"], orient="row")
    cash = cash.select("segment", cash_value_error=pl.col("points") / pl.col("block") - 1)
    notes = [
        "Outgo is the present value of the general account's net payments, and errors are shares of its mean "
        "size. These scenarios were not fitted, and they count equally.",
        f"Where equities fall, they lose {EQUITY_FALL:.0%} in the first month.",
    ]
    return CompressionFit(
        f"Fit of {small.stats.rows:,} model points to {block.stats.rows:,} rows",
        table.join(cash, "segment", maintain_order="left").fill_nan(None),
        notes,
        dict.fromkeys(["mean_error", "largest_error", "cash_value_error"], SHARE),
        by_scenario=by_scenario,
    )


_OF_EXTRACT = ("where", "columns", "derived", "codes", "percent_columns")
"""These settings say how to read the block's own extract, and so do not apply to its typed cells."""


def _shares(groups: Sequence[Population], rows: int) -> dict[Population, int]:
    """Share the rows equally. A group that has no more than its share is taken whole, and left out here."""
    if rows < (least := sum(min(len(group), 2) for group in groups)):
        raise InputError(f"rows must be at least {least}: two for each product in each segment.")
    counts = {}
    for done, group in enumerate(sorted(groups, key=len)):
        share = max(rows // (len(groups) - done) // 2 * 2, 2)
        if len(group) > max(share, rows // (len(groups) - done)):
            counts[group] = share
        rows -= counts.get(group, len(group))
    return counts


def _spread(ranked: Positions, count: int, power: float = 1) -> Positions:
    """Return up to `count` scenarios, from the first to the last. A higher power favours the first."""
    count = min(count, len(ranked))
    gaps = np.linspace(0, 1, count) ** power * (len(ranked) - count)
    return np.asarray(ranked[gaps.astype(np.intp) + np.arange(count)])


def _discount(segment: SegmentBasis, scenarios: Scenarios) -> Floats:
    """Return the factors, by month and scenario, at which a trial compares cash flows."""
    months = range(segment.months)
    if segment.facts.uses_deflators and months:
        return scenarios.series[DEFLATOR].take(months, axis=0, mode="clip")
    yields = scenarios.series.get(ONE_YEAR_YIELD, np.zeros((1, len(scenarios.ids))))
    growth = bond_equivalent_growth(yields.take(months, axis=0, mode="clip"), segment.spread)
    return discount_factors(growth)[:-1]


def _in_equities(fund: str) -> float:
    if fund in BLENDS:
        return sum(share * _in_equities(part) for part, share in BLENDS[fund].items())
    return float(fund not in BOND_FUNDS)


async def _total_trials(
    executor: Executor, block: Block, trials: Mapping[str, Trial], sources: Sequence[StagedRows]
) -> Totals:
    """Project each segment's rows on its own trial's scenarios."""
    models = {name: trial.model for name, trial in trials.items()}
    widest = max(models.values(), key=lambda model: model.scenarios)
    estimate = ResourceEstimate.of(widest, block.segments)
    job = Pass(
        "fit", partial(_by_segment, models), sources, replace(estimate, shared=len(models) * estimate.shared)
    )
    chunks = await plan_staged(executor, job, widest, await to_daemon_thread(stats_of, widest, sources))
    return (await sum_pass(executor, job, chunks))[NET]


def _by_segment(models: Mapping[str, Model], frame: pl.DataFrame) -> Result:
    totals: Totals = {}
    for name, model in models.items():
        add_into(totals, model.totals(model.in_segments(frame, [name]), model.measures(detail=False))[NET])
    return Result({NET: totals})


def _amounts(model: Model, frame: pl.DataFrame) -> pl.DataFrame:
    """Return each row's segment, its count of policies, and its totals of the AMOUNTS that it has."""
    segments, found = np.full(len(frame), "", object), np.zeros((len(frame), 1 + len(AMOUNTS)))
    for policies in model.whole_groups(frame):
        segments[policies.positions], count = policies.segment, policies.numbers["policy_count"]
        found[policies.positions, 0] = count
        for column, key in enumerate(AMOUNTS, 1):
            if key in policies.numbers:
                found[policies.positions, column] = count * fill_nan(opening_value(policies, key), 0)
    if any(NPR_INTEREST in formulas.inputs for formulas in model.basis.products):
        worked_out = net_premium_reserves(model, frame, ())[NET_PREMIUM_RESERVE].to_numpy()
        column = 1 + AMOUNTS.index(NET_PREMIUM_RESERVE)
        found[:, column] = fill_nan(worked_out, found[:, column])
    return pl.DataFrame(found, orient="row").with_columns(segment=pl.Series(segments, dtype=pl.String))


def _total_amounts(sampler: Sampler) -> dict[str, Floats]:
    totals = dict.fromkeys(sampler.block.segments, np.zeros(1 + len(AMOUNTS)))
    for source in sampler.inforce:
        for (name,), rows in _amounts(sampler.model, source.read(0, source.rows)).group_by("segment"):
            if name in totals:
                totals[name] = totals[name] + rows.drop("segment").to_numpy().sum(axis=0)
    return totals


def _marked(points: pl.DataFrame, weights: Floats) -> pl.DataFrame:
    return points.with_columns(pl.Series(KEPT + COMPRESSION_WEIGHT, np.broadcast_to(weights, len(points))))


def _on_points(block: Block, points: pl.DataFrame) -> Valuation:
    valuation, cells = block.valuation, as_inforce(points)
    # A rate that is large enough to be mistaken for a percent needs its sign again.
    rules = ((column_of(key), rule) for each in block.basis.products for key, rule in each.inputs.items())
    for name in {
        name
        for name, rule in rules
        if name in cells and rule.percent_from and (cells[name].abs() >= rule.percent_from).any()
    }:
        cells = cells.with_columns(pl.format("{}%", (100 * pl.col(name)).round(12)).alias(name))
    return valuation.replace(
        **cast(Any, dict.fromkeys(_OF_EXTRACT)),
        inforce=cells,
        keep_columns=still_kept(valuation.keep_columns, points.columns),
        format=format_without_inforce(block),
    )


def format_without_inforce(block: Block) -> FileFormat:
    """Return the block's format without the maps of its extract's files, for an in-force of typed cells."""
    given, origins = block.valuation.format, [extract.part.origin or "" for extract in block.extracts]
    files = {
        name: own
        for name, own in given.files.items()
        if not (own.columns or own.derived)
        or all(FileFormat(files={name: own}).for_file(each) == DETECT for each in origins)
    }
    return given.model_copy(update={"files": files})
