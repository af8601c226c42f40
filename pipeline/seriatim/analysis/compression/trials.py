"""Trials: the few scenarios on which a whole block is projected, to fit model points or to test them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.analysis.sampling import Positions
from seriatim.analysis.shocks.equity import in_equities
from seriatim.analysis.staging import StagedRows, plan_staged, stats_of
from seriatim.errors import InputError
from seriatim.inputs.basis import MAX_MONTHS
from seriatim.inputs.block import Block
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import CASH_VALUE_TODAY, Model, Weights
from seriatim.projection.passes import Pass, Result, sum_pass
from seriatim.projection.totals import NET, Totals, add_into, floats_of
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth, discount_factors
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT

SPREAD = 16  # This many scenarios span every severity.
FALLEN = 40  # A fit to a tail takes this many, most of them severe, with a fall in equities at the start.
FURTHER, FURTHER_SHARE = 96, 0.2  # A fit takes more, up to this number and share. A tail takes the worst.
HELD_OUT = 16  # One scenario in this many is never fitted.
EQUITY_FALL = 0.2
PERIODS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 150)  # Cash flows are matched between these years.
FIRST_RANK = 1_000  # The totals on the valuation date count this many times as much as one scenario's.
CASH_VALUE_RANK = 30 * FIRST_RANK  # It is most of a reserve, so even a few points must match it.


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
            first_month, falling = series[fund][1:2], np.where(bonds_fall, 1, in_equities(fund))
            first_month -= (1 + first_month) * EQUITY_FALL * falling * has_fallen
        model = Model.of(block.basis, block.rates, Scenarios(scenarios.ids[chosen], series))
        return cls(name, chosen, has_fallen, model, discount[:, chosen])

    def controls(self, excess: Weights) -> Iterator[tuple[str, tuple[Weights, float]]]:
        """Yield the figures whose totals the points are to match, each with its weights and its rank."""
        first, (months, count) = np.zeros(1, np.intp), self.discount.shape
        yield CASH_VALUE, (CASH_VALUE_TODAY, CASH_VALUE_RANK)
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


async def total_trials(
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
