"""A segment's hedges on its scenarios, for the best-efforts and the adjusted run (VM-21 section 9)."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.totals import Totals, floats_of
from seriatim_kernels.assets.accounts import Floats, GeneralAccount
from seriatim_kernels.assets.hedges import Futures, Market
from seriatim_kernels.assets.other_assets import WithOtherAssets
from seriatim_kernels.ir.measures import NET_CASHFLOW, YEAR_END_ACCOUNT

Programme = Mapping[str, Futures]
"""A delta programme has futures for each of its targets. A segment without one has none."""


def without_future_hedging(segment: SegmentBasis) -> SegmentBasis:
    """Return the segment of the adjusted run, whose held hedges run off or are sold (section 9.C.2)."""
    if not (hedging := segment.hedging) or not hedging.targets:
        return segment
    runs_off = hedging.held and hedging.held_in_adjusted == "run_off"
    return replace(segment, hedging=replace(hedging, targets={}) if runs_off else None)


def programme_of(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> Programme:
    """Return the futures that meet the segment's targets, which are netted over all of its policies."""
    if not (hedging := segment.hedging):
        return {}
    market = _market(segment, scenarios)
    return {
        target: Futures(
            np.broadcast_to(floats_of(totals, name, target, segment.months), market.ust_1y.shape),
            market.exposure(position for position in hedging.held if position.index == index),
            market.returns[index],
            market.ust_1y,
            hedging.trading_cost,
            hedging.holding_cost,
        )
        for target, index in hedging.targets.items()
    }


def with_hedges(
    account: GeneralAccount, segment: SegmentBasis, scenarios: Scenarios, programme: Programme
) -> GeneralAccount:
    """Return the account with the hedges that the segment holds, and with any programme's futures."""
    if not segment.hedging:
        return account
    held, value = _market(segment, scenarios).run_off(segment.hedging.held)
    cash = sum((futures.gains - futures.costs for futures in programme.values()), held)
    cash, value = _padded(cash, 12 * segment.years + 1), _padded(value, segment.years + 1)
    # Assets are measured just before a day's cash flow, when what the hedges settle that day is receivable.
    value[0] += held[0]
    value[1:] += cash[12::12]
    return WithOtherAssets(account, cash[:-1], value)


def target_weights(
    programme: Programme, scenarios: NDArray[np.intp], weights: Mapping[str, Floats]
) -> tuple[dict[str, Floats], float]:
    """Return the weights that give each policy the programme's result on its own target, and their total."""
    on_cash, on_targets, total = weights[NET_CASHFLOW].copy(), {}, 0.0
    on_cash[12::12] += weights[YEAR_END_ACCOUNT][1:]
    for target, futures in programme.items():
        on_targets[target] = futures.target_weights(on_cash[: len(futures.target)], scenarios)
        total += float(np.sum(on_targets[target] * futures.target[:, scenarios]))
    return on_targets, total


def hedge_frame(name: str, segment: SegmentBasis, totals: Totals, scenarios: Scenarios) -> pl.DataFrame:
    """Return the cash flows of a hedged segment's best-efforts run, by `scenario` and `month`."""
    held, _ = _market(segment, scenarios).run_off(segment.hedging.held if segment.hedging else ())
    programme, amounts = programme_of(name, segment, totals, scenarios).values(), {"held_cashflow": held}
    for key in ("position", "gains", "costs"):
        amounts[f"futures_{key}"] = sum((getattr(futures, key) for futures in programme), 0 * held)
    scenario, month = np.indices(held.T.shape).reshape(2, -1)
    keys = {"segment": name, "scenario": scenarios.ids[scenario], "month": month}
    return pl.DataFrame(keys | {key: each.T.ravel() for key, each in amounts.items()})


def _market(segment: SegmentBasis, scenarios: Scenarios) -> Market:
    months = np.arange(segment.months)
    ust_1y = scenarios.series[ONE_YEAR_YIELD][np.minimum(months, segment.last_yield_month)]
    ust_1y[0] = ust_1y[0, 0]  # The hedges have one value on the valuation date.
    return Market({index: scenarios.series[index][months] for index in segment.indices}, ust_1y)


def _padded(amounts: Floats, periods: int) -> Floats:
    return np.pad(amounts, ((0, periods - len(amounts)), (0, 0)))
