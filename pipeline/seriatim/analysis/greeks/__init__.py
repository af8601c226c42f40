"""Greeks: the derivatives of the CTE by a run's inputs, for the whole block or by group.

Workers find what moving an input does to the cash flows (`moves`), and weigh that by the derivative of the
CTE by those cash flows (`adjoints`).
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import polars as pl

from seriatim.analysis import results
from seriatim.analysis.greeks.adjoints import SegmentTail
from seriatim.analysis.greeks.moves import FLOWS, NUDGE, REACH, WEIGHTS, Move, Pathwise, Side, Tangent
from seriatim.analysis.grouping import By, Groups
from seriatim.analysis.results import AnyRun, as_run, on_current_method
from seriatim.analysis.shocks import OF_SCENARIOS, Shock, check_shocks, shock_assets, shock_scenarios
from seriatim.analysis.staging import plan_staged, stats_of
from seriatim.errors import InputError
from seriatim.inputs.scenarios import Scenarios
from seriatim.io import storage
from seriatim.io.faults import Faults
from seriatim.io.writing import scratch_folder
from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import Model
from seriatim.projection.passes import Function, Pass, sum_pass
from seriatim.projection.totals import NET, Totals, TotalsByBasis, add_into
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import SegmentReserve, reserve_segments
from seriatim_kernels.ir.derivatives import JUMPS, tangents_among
from seriatim_kernels.ir.rows import Floats

Method = Literal["auto", "pathwise", "differences"]
COLUMNS = ("input", "derivative", "general_account", "standard_error", "method")

INPUTS_AT_ONCE = 6  # A kernel for more would take long to compile, and its totals would leave the cache.
MOST_GROUPS, MOST_VALUES = 10_000, 5_000_000  # Each group holds a value for every scenario and input.


def greeks(
    run: AnyRun,
    inputs: str | Sequence[str] | Mapping[str, str | Shock],
    level: float | None = None,
    by: By = None,
    *,
    method: Method = "auto",
    step: float = 0.01,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> pl.DataFrame:
    """Return the derivative of the CTE by each input. Starting assets that were solved for are solved again.

    On a statutory run too, this is of the stochastic reserve, whichever part governs, as a column `of` says.
    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        inputs: The names of anything that a `Shock` moves, for the derivative by a factor on each, at 1. Or
            else a `Shock` under each of your own names, for the change that it would make, to first order.
        level: The level of the CTE, or 0 for the mean. The default is the run's own: 0.7 for a reserve.
        by: In-force columns, or Polars expressions of them, to group by.
        method: By default, derivatives are pathwise, unless a segment comes near a jump, which only
            differences can see. "pathwise" ignores jumps, and "differences" is for every segment.
        step: Differences move a factor by this much each way, and an added rate by a tenth of it.
        inforce: Where the run's in-force is now, if it has moved.

    Returns:
        A row for each `input` and group, with the `derivative`, its part in the `general_account`, its
        `standard_error` from the scenarios, and the `method` that gave it.

    Examples:
        >>> seriatim.greeks("seriatim-demo/run", "borrowing_spread").columns[:5]
        ['input', 'derivative', 'general_account', 'standard_error', 'method']
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    if method not in get_args(Method):
        raise InputError(f'method is "auto", "pathwise" or "differences", not {method!r}.')
    if not 1e-4 <= step <= 0.1:
        raise InputError(f"step is from 0.0001 to 0.1, such as 0.01 for 1%, not {step:g}.")
    if not isinstance(inputs, Mapping):
        names = [inputs] if isinstance(inputs, str | Shock) else list(inputs)
        inputs = {name: name for name in names} if all(isinstance(name, str) for name in names) else {}
    if not inputs:
        raise InputError('Name the inputs, as in ["equity"] or {"Rho": Shock("yields", plus=0.01)}.')
    run = on_current_method(as_run(run))
    moves = {str(name): Move.of(given, step, run.record.model.basis) for name, given in inputs.items()}
    return executor.run(_greeks(executor, run, moves, level, by, method, inforce))


async def _greeks(
    executor: Executor,
    run: Run,
    moves: Mapping[str, Move],
    level: float | None,
    by: By,
    method: Method,
    inforce: storage.Location | None,
) -> pl.DataFrame:
    level = results.checked_level(run, level)
    with scratch_folder() as scratch:
        groups = await to_daemon_thread(Groups.of, run, by, inforce, scratch)
        stale = await to_daemon_thread(_stale_segments, run, moves, groups)
        block = await to_daemon_thread(_Block, executor, run, level, method, groups)
        names, frames = list(moves), []
        for first in range(0, len(names), INPUTS_AT_ONCE):
            some = names[first : first + INPUTS_AT_ONCE]
            found = await block.derivatives([(moves[name], stale[name]) for name in some])
            frames += [_frame(run, name, block.labels, each) for name, each in zip(some, found, strict=True)]
    return results.marked_as_stochastic(run, pl.concat(frames))


def _stale_segments(run: Run, moves: Mapping[str, Move], groups: Groups) -> dict[str, set[str]]:
    """Return the segments whose cash flows each input moves, or refuse all the inputs that are at fault."""
    stale, faults = {}, Faults()
    for name, move in moves.items():
        with faults.collecting(f"{name}: "):
            stale[name] = check_shocks(run, [move.by(NUDGE)], lambda: list(groups.extracts))
    if faults:
        raise InputError(*faults.problems())
    return stale


class _Derivative(NamedTuple):
    """A segment's derivative by one input has, for each of its groups, the values that `moves` describes."""

    by_group: dict[int, Floats]
    method: str


class _Block:
    """A run's rows, ready for the passes that differentiate its CTE at one level."""

    def __init__(self, executor: Executor, run: Run, level: float, method: Method, groups: Groups) -> None:
        self._executor, self._run, self._level, self._method = executor, run, level, method
        self._extracts = groups.extracts
        self._sources: Sequence[RowSource] = groups.extracts
        self.labels, self._stats = pl.DataFrame(), None
        if groups.keys:
            self.labels, staged = groups.sorted_rows(run.record.model)
            _require_fit(self.labels, len(run.scenario_ids))
            self._sources, self._stats = staged, stats_of(run.record.model, staged)
        self._tails = {name: SegmentTail(run, name, level) for name in run.segments}
        self._adjoints = {name: tail.adjoint() for name, tail in self._tails.items()}

    async def derivatives(self, moves: Sequence[tuple[Move, set[str]]]) -> list[dict[str, _Derivative]]:
        """Return the derivatives by segment for some moves, each with the segments whose rows it moves."""
        prepared = [await to_daemon_thread(self._prepare, *each) for each in moves]
        tangents, totals = [tangent for tangent, _ in prepared], TotalsByBasis()
        if self._stats or any(tangent.segments for tangent in tangents):
            function = Pathwise(self._run.record.model, self._adjoints, tangents, self._method == "auto")
            totals = await self._sum(function, measures=2 * len(moves) + 1)

        return [
            await self._by_segment(*moves[at], direct, tangents_among(totals, at))
            for at, (_, direct) in enumerate(prepared)
        ]

    async def _by_segment(
        self, move: Move, stale: set[str], direct: Mapping[str, Floats], pathwise: TotalsByBasis
    ) -> dict[str, _Derivative]:
        """Return one move's derivatives, from the pathwise pass or, where that fails, by differences."""
        moved, near_jumps = {*stale, *direct}, {name for name, _ in pathwise.get(JUMPS, {})}
        rough = self._with_netted(moved if self._method == "differences" else near_jumps)
        inexact = self._with_netted({name for name in moved if not self._tails[name].is_exact}) - rough
        differences = await self._differences(move, rough, stale)
        differences |= await self._differences(move.slight(), inexact, stale)
        found = {}
        for name in self._tails:
            by_group, whole = _by_group(name, pathwise.get(FLOWS, {})), None
            if name in differences:
                whole, parts = differences[name]
                by_group |= parts
            elif name in direct:
                whole = sum(by_group.values(), np.append(direct[name], 0))
            for group, values in _by_group(name, pathwise.get(WEIGHTS, {})).items():
                by_group[group] = by_group[group] + values
            method = "differences" if name in differences else "pathwise"
            found[name] = _Derivative(_adding_up(by_group, whole), method)
        return found

    def _prepare(self, move: Move, stale: set[str]) -> tuple[Tangent, dict[str, Floats]]:
        """Return what the workers need, and the move's effect on segments other than through their rows."""
        run, nudge = self._run, [move.by(NUDGE)]
        segments, scenarios = shock_assets(run, nudge), shock_scenarios(run.record.scenarios, nudge)
        direct = {
            name: self._tails[name].direct_effect(segment, scenarios, move.per(NUDGE))
            for name, segment in segments.items()
            if segment is not run.manifest.segments[name] or move.shock.what in OF_SCENARIOS
        }
        stale = set() if self._method == "differences" else stale
        models = {}
        if stale:
            far = shock_scenarios(run.record.scenarios, [move.by(REACH)])
            models = {NUDGE: self._model_on(scenarios), REACH: self._model_on(far)}
        weights = {name: parts for name, (_, parts) in direct.items() if self._stats}
        return Tangent(move, stale, models, weights), {name: effect for name, (effect, _) in direct.items()}

    def _with_netted(self, names: set[str]) -> set[str]:
        """Return these segments and those with which they are netted, whose shares move together."""
        netting = {name: each.netting_group for name, each in self._run.manifest.segments.items()}
        return names | {name for name, group in netting.items() if group and group in map(netting.get, names)}

    async def _differences(
        self, move: Move, names: set[str], stale: set[str]
    ) -> dict[str, tuple[Floats, dict[int, Floats]]]:
        """Return each segment's central difference, and its groups' parts under the run's weights."""
        if not names:
            return {}
        run, parts, sides = self._run, Totals(), []
        adjoints = {name: self._adjoints[name] for name in names & stale}
        if adjoints and move.shock.what not in OF_SCENARIOS:
            # A row may land in a gap between a table's bands.
            await to_daemon_thread(check_shocks, run, [move.by(2)], lambda: list(self._extracts))
        for sign in (1, -1):
            scenarios = await to_daemon_thread(shock_scenarios, run.record.scenarios, [move.by(sign)])
            totals = {key: sums for key, sums in run.record.totals.items() if key[0] not in adjoints}
            if adjoints:
                found = await self._sum(Side(self._model_on(scenarios), adjoints, move, sign), measures=1)
                totals |= found[NET]
                add_into(parts, found[FLOWS])
            segments = {
                name: each for name, each in shock_assets(run, [move.by(sign)]).items() if name in names
            }
            sides.append(await to_daemon_thread(reserve_segments, segments, totals, scenarios))

        def values(reserve: SegmentReserve) -> Floats:
            influence = results.influence({"": reserve}, self._level)
            centred = influence - run.sample.mean(influence) + reserve.tail(self._level).cte
            return np.append(centred, reserve.separate_account)

        scale, (up, down) = move.per(2), sides
        return {
            name: (scale * (values(up[name]) - values(down[name])), _by_group(name, parts, scale))
            for name in names
        }

    def _model_on(self, scenarios: Scenarios) -> Model:
        return Model.of(self._run.record.model.basis, self._run.record.model.rates, scenarios)

    async def _sum(self, function: Function, measures: int) -> TotalsByBasis:
        run, model = self._run, self._run.record.model
        estimate = ResourceEstimate.of(model, run.manifest.segments, measures)
        job, chunks = Pass("differentiate", function, self._sources, estimate, measures), run.manifest.chunks
        if self._stats:
            chunks = await plan_staged(self._executor, job, model, self._stats)
        return await sum_pass(self._executor, job, chunks)


def _require_fit(labels: pl.DataFrame, scenarios: int) -> None:
    if len(labels) > (most := min(MOST_GROUPS, MOST_VALUES // scenarios)):
        raise InputError(
            f"by gives {len(labels):,} groups, and the limit on {scenarios:,} scenarios is {most:,}. "
            "Use wider bands, or take some policies at a time, as in pl.when(chosen).then('policy_id')."
        )
    for name in set(COLUMNS).intersection(labels.columns):
        raise InputError(f"The result has a column {name} already; give by that column under an alias.")


def _by_group(segment: str, totals: Totals, scale: float = 1) -> dict[int, Floats]:
    return {int(group): scale * sums.floats()[0] for (name, group), sums in totals.items() if name == segment}


def _adding_up(by_group: dict[int, Floats], whole: Floats | None) -> dict[int, Floats]:
    """Share what the groups leave of the whole among them, by the sizes of their own derivatives."""
    if whole is None:
        return by_group
    by_group = by_group or {0: 0 * whole}
    sizes = np.array([abs(values[:-1].mean()) for values in by_group.values()])
    shares = sizes / sizes.sum() if sizes.any() else np.full(len(sizes), 1 / len(sizes))
    rest = whole - sum(by_group.values())
    return {
        group: values + share * rest for (group, values), share in zip(by_group.items(), shares, strict=True)
    }


def _frame(run: Run, name: str, labels: pl.DataFrame, segments: Mapping[str, _Derivative]) -> pl.DataFrame:
    """Return one input's rows, which add up each group's segments."""
    rows = []
    for group in range(len(labels) or 1):
        own = {segment: each.by_group[group] for segment, each in segments.items() if group in each.by_group}
        values = sum((each[:-1] for each in own.values()), np.zeros(len(run.scenario_ids)))
        # A present value of general account cash flows never held the separate account.
        separate = sum(each[-1] for segment, each in own.items() if run.segments[segment].facts.holds_assets)
        derivative, methods = run.sample.mean(values), {segments[segment].method for segment in own}
        method = "differences" if "differences" in methods else "pathwise"
        rows.append((derivative, derivative - separate, run.sample.standard_error(values), method))
    figures = pl.DataFrame(rows, COLUMNS[1:], orient="row")
    return pl.DataFrame([*labels, *figures]).select(pl.lit(name).alias("input"), pl.all())
