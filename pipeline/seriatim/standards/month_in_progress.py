"""The allowance in filed figures for the rest of each policy's month in progress on the valuation date.

The projection starts a policy's next month at once, so it skips the days until then. Those days have claims
and expenses. They also release the reserves of those who die, and put off every later cash flow. For a
policy with a share f of its month to run, the allowance is f of one month of Thiele's equation:

    f * (death benefits + expenses + interest credited - death rate * reserve - earned rate * reserve)

What falls at a month's start has been paid already, and what falls at its end is still owed in full.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import Policies, policies_by_product, with_plan_and_segment
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import filing_key
from seriatim.projection.chunks import RowSource
from seriatim.projection.model import Model, Weights, naming_the_policy
from seriatim.projection.totals import NET, Totals, TotalsByBasis, add_into, sum_policies
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import ProjectedBlock
from seriatim.standards.reinsurance import total_net_and_gross, totals_on
from seriatim.standards.reserves import Reserves, Segments, reserve_segments
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth, discount_factors
from seriatim_kernels.ir.graph import Formulas, Graph, Node, settled_degrees
from seriatim_kernels.ir.interpreter import first_month
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, YEAR_END_ACCOUNT
from seriatim_kernels.ir.treaties import retained_share, shares_ceded, with_treaties

MONTH_IN_PROGRESS = "month_in_progress"
"""This total is the allowance as a net cash flow, so it is negative where it raises the reserve."""
_ACCRUING, _OWED, _DEATHS = "accruing", "owed", "deaths"


async def total_month_in_progress(
    executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
) -> TotalsByBasis:
    """Total the allowance of each segment that has one. A policy's reserve here is that on one scenario."""
    if not (names := [name for name, each in block.segments.items() if each.month_in_progress]):
        return {}
    central = _central_scenario(block.scenarios)
    # There is no spread, since these totals are stored, and must serve the run on any other assets.
    growth = bond_equivalent_growth(block.scenarios.series[ONE_YEAR_YIELD][:, [central]], 0)
    series = {name: paths[:, [central]] for name, paths in block.model.series.items()}
    model = replace(block.model, series=series, scenarios=1)
    return await total_net_and_gross(executor, block, sources, names, partial(_total, model, growth))


def with_month_in_progress(totals: Totals) -> Totals:
    """Return the totals with each allowance that is among them paid on the valuation date."""
    paid = {(name, NET_CASHFLOW): sums for (name, key), sums in totals.items() if key == MONTH_IN_PROGRESS}
    add_into(totals := dict(totals), paid)
    return totals


def added_to_stochastic_reserves(
    segments: Segments, reserves: Reserves, basis: str, block: ProjectedBlock
) -> dict[str, float]:
    """Return what the allowance adds to each filed stochastic reserve. A floor may absorb some or all."""
    filed = {name: each for name, each in segments.items() if each.month_in_progress and filing_key(each)}
    # Only a segment that cedes has totals on both bases.
    stored = block.filed_totals[NET] | block.filed_totals.get(basis, {})
    allowances = {key: sums for key, sums in stored.items() if key[1] == MONTH_IN_PROGRESS}
    if not any(sums.floats().any() for sums in allowances.values()):
        return {}
    totals = totals_on(basis, block.totals_by_basis)
    again = reserve_segments(filed, with_month_in_progress(totals | allowances), block.scenarios)
    return {name: again[name].stochastic_reserve - reserves[name].stochastic_reserve for name in filed}


def unexpired_share(policies: Policies, on: date) -> Floats:
    """Return the share of each row's policy month that is left at the end of the valuation date."""
    rows = policies.values.select("issue_date", "_duration")
    issued, duration = pl.col("issue_date").cast(pl.Int32).cast(pl.Date), pl.col("_duration").cast(pl.Int64)
    start, end = (issued.dt.offset_by(pl.format("{}mo", months)) for months in (duration - 1, duration))
    left, whole = rows.select(left=(end - on).dt.total_days() - 1, whole=(end - start).dt.total_days())
    return np.where(policies.numbers["_duration"] > 0, left.to_numpy() / whole.to_numpy(), 0)


def _central_scenario(scenarios: Scenarios) -> int:
    """Return the position of the scenario whose accumulated series are nearest to the mean of all."""
    distances, weights = np.zeros(len(scenarios.ids)), scenarios.sample.weights
    for paths in (each.cumsum(axis=0)[1::12] for each in scenarios.series.values() if len(each) > 1):
        squares = (paths - np.average(paths, 1, weights, keepdims=True)) ** 2
        variance = np.average(squares, 1, weights, keepdims=True)
        distances += np.sum(squares / np.maximum(variance, 1e-12), axis=0)
    return int(np.argmin(distances.round(6)))  # Rounding keeps a tie from depending on the platform.


def _total(model: Model, growth: Floats, frame: pl.DataFrame) -> Totals:
    """Return the sum of the rows' allowances, on a model of one scenario whose Treasuries grow as given."""
    segments = with_plan_and_segment(frame, model.basis)["_segment"]
    allowances, interest = np.zeros(len(frame)), growth[0, 0] - 1
    for policies in policies_by_product(frame, model.basis, model.rates):
        if not policies.formulas.has_cover:
            continue
        share = unexpired_share(policies, model.basis.valuation_date)
        if len(rows := policies.where((share > 0) & (policies.numbers["policy_count"] > 0))):
            own = policies.take(rows)
            month, reserve = _one_month(model, own), _reserves(model, growth, own)
            released = reserve - _owed_after_death(model, growth, own)
            count, retained = own.numbers["policy_count"], retained_share(own.formulas.inputs, own.numbers)
            credited = month[CASH_VALUE] * count * retained * _credited_rate(own, interest)
            # Like the allowance, the month's measures are net cash flows, in which outgo is negative.
            a_month = month[_ACCRUING] + month[_DEATHS] / count * released + interest * reserve - credited
            allowances[own.positions] = share[rows] * a_month + month[_OWED]
    by_policy = pl.DataFrame({"segment": segments, MONTH_IN_PROGRESS: allowances})
    return sum_policies(by_policy, [MONTH_IN_PROGRESS])


def _reserves(model: Model, growth: Floats, policies: Policies) -> Floats:
    """Return the present value of each row's outgo, with its separate account."""
    by_measure = {NET_CASHFLOW: -discount_factors(growth), YEAR_END_ACCOUNT: np.ones((1, 1))}
    segments = (row.segment for row in policies.classification.values)
    weights = dict.fromkeys(segments, Weights(np.zeros(1, np.intp), by_measure))
    return model.policy_figures(policies.frame, {"reserve": weights})["reserve"].to_numpy()


def _owed_after_death(model: Model, growth: Floats, policies: Policies) -> Floats:
    """Return the part of each row's reserve that no death releases, such as that for payments certain."""
    formulas, products = model.basis.products[policies.product], list(model.basis.products)
    opening, degrees, graph = formulas.opening.state, settled_degrees(formulas), Graph(formulas.nodes)
    if all(degrees[opening[name]] != 1 for name in formulas.balances if name != "policies"):
        return np.array(0.0)  # Every other balance opens as an amount per policy, and so ends with it.
    all_dead = replace(formulas.opening, state=opening | {"policies": graph.constant(0)})
    products[policies.product] = replace(formulas, nodes=tuple(graph.nodes), opening=all_dead)
    return _reserves(replace(model, basis=replace(model.basis, products=tuple(products))), growth, policies)


def _credited_rate(policies: Policies, earned: Floats) -> Floats:
    """Return an account's rate for a month. One without a declared rate earns what the assets do."""
    if not {"credited_rate", "guaranteed_rate"} <= policies.formulas.inputs.keys():
        return earned
    declared = np.maximum(*(opening_value(policies, key) for key in ("credited_rate", "guaranteed_rate")))
    return np.asarray((1 + declared) ** (1 / 12) - 1)


def _one_month(model: Model, policies: Policies) -> Mapping[str, Floats]:
    """Project the month in progress as a whole one, in which markets stand still."""
    month = policies.numbers["_duration"] - 1
    # A policy year's first month has events that are over, such as issue, so its second stands in for it.
    month, zero, one = month + (month % 12 == 0), np.array(0.0), np.array(1.0)
    policies = policies.with_numbers(_duration=month, _first_month=zero, _end_month=one, _stop_month=one)
    policies = replace(policies, formulas=_rest_of_month(policies))
    opening = {name: model.series.get(name, np.zeros((1, 1)))[[0, 0]] for name in policies.formulas.series}
    still = replace(model, series=dict.fromkeys(model.basis.funds, np.zeros((2, 1))) | opening)
    with naming_the_policy(policies):
        rows = still.contract_rows(policies)
        return first_month(policies.formulas, rows, (_ACCRUING, _OWED, _DEATHS, CASH_VALUE))


def _rest_of_month(policies: Policies) -> Formulas:
    """Return formulas for a month with no premium or lapse, whose cash value is one policy's account.

    They measure the deaths, and the net cash flows that accrue day by day or are owed at the month's end.
    """
    formulas, state = policies.formulas, policies.formulas.monthly.state
    nodes, flows = list(formulas.nodes), formulas.cash_flows
    billed = [name for name in formulas.with_role("gross premium") if flows[name].timing == "start"]
    for name in (*billed, "premium", "lapses"):
        if name in state and nodes[state[name]].operands:
            nodes[state[name]] = Node("constant", name="0.0")
    measures = formulas.monthly.measures | {name: state[name] for name in flows}
    monthly = replace(formulas.monthly, measures=measures)
    at_start = {name: replace(flow, timing="start") for name, flow in flows.items()}
    at_once = replace(formulas, nodes=tuple(nodes), monthly=monthly, cash_flows=at_start, maturity=None)
    net = with_treaties(at_once, shares_ceded(formulas.inputs, policies.numbers))
    graph = Graph(net.nodes)

    def total(names: Sequence[str]) -> int:
        node = graph.constant(0)
        for name in names:
            node = graph.add("add" if flows[name].sign > 0 else "subtract", node, net.monthly.measures[name])
        return node

    owed = [name for name, flow in flows.items() if flow.timing == "end" and flow.role != "death benefit"]
    accruing = [
        name for name in flows if flows[name].role in ("death benefit", "expense") and name not in owed
    ]
    measures = {_ACCRUING: total(accruing), _OWED: total(owed), _DEATHS: state.get("deaths", total([]))}
    return replace(
        net,
        nodes=tuple(graph.nodes),
        opening=replace(net.opening, measures={CASH_VALUE: net.opening.state["account"]}),
        monthly=replace(net.monthly, measures=net.monthly.measures | measures),
    )
