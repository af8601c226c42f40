"""What a shock does to a run's inputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from seriatim.analysis.shocks import Shock
from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import name_key
from seriatim.inputs.inforce.cover import is_projected
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.inforce.policies import Policies, policies_by_product
from seriatim.inputs.inforce.rules import input_breaches
from seriatim.inputs.plans import Plan, range_of
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import is_yield
from seriatim.valuation.projection import Projection
from seriatim.valuation.run import Run
from seriatim_kernels.academy.funds import BLENDS, BOND_FUNDS, EQUITY_FUNDS
from seriatim_kernels.cte import RESERVE_LEVEL
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.interface.inputs import Input

ASSETS = ("starting_assets", "spread", "borrowing_spread")
LARGEST_YIELD_SHIFT = 0.2


@dataclass(frozen=True)
class Shocked:
    """A run's inputs after some shocks. The run itself is never changed."""

    run: Run
    """On the shocked assets."""
    projection: Projection
    scenarios: Scenarios
    cells: Callable[[], pl.DataFrame]
    """Read only if a shock needs them."""
    level: float = RESERVE_LEVEL
    stale: frozenset[str] = frozenset()
    """The segments whose cash flows are no longer the run's."""

    def by(self, shock: Shock) -> "Shocked":
        special = {"yields": _yields, "equity": _equity, "cte_level": _level} | dict.fromkeys(ASSETS, _assets)
        inputs = {key for product in self.projection.basis.products for key in _numbers_read(product)}
        if shock.what not in {*special, *inputs}:
            raise InputError(f"{shock.what} cannot be shocked; {suggestion(shock.what, {*special, *inputs})}")
        return special.get(shock.what, _assumption)(self, shock)

    def policies(self) -> Iterable[Policies]:
        members = with_membership(self.cells(), self.projection.basis).with_row_index("_position")
        return policies_by_product(members, self.projection.basis, self.projection.rates)


def _level(before: Shocked, shock: Shock) -> Shocked:
    if shock.only is not None:
        raise InputError("cte_level is the same for every segment; leave out only=")
    before.run.tails(level := round(shock(before.level), 12))
    return replace(before, level=level)


def _assets(before: Shocked, shock: Shock) -> Shocked:
    run, changed = before.run, False
    for name in shock.among(run.segments, "segment"):
        segment = run.manifest.segments[name]
        left_out = run.segments[name].starting_assets if shock.what == "starting_assets" else segment.spread
        value = left_out if (given := getattr(segment, shock.what)) is None else given
        run, changed = (
            run.with_assets(name, **{shock.what: float(shock(value))}),
            changed or shock(value) != value,
        )
    shock.require_effect(True, changed)
    return replace(before, run=run)


def _yields(before: Shocked, shock: Shock) -> Shocked:
    if abs(shock.plus or shock.to or 0) > LARGEST_YIELD_SHIFT:
        raise InputError("yields are decimals: write -100 bp as plus=-0.01")
    series = before.scenarios.series
    moved = {
        name: shock(series[name]) for name in shock.among(list(filter(is_yield, series)), "yield in use")
    }
    shock.require_effect(bool(moved), any((path != series[name]).any() for name, path in moved.items()))
    read = {name: path for name, path in moved.items() if name in before.projection.series}
    stale = {
        segment
        for policies in (before.policies() if read else ())
        if read.keys() & policies.formulas.series
        for segment in policies.values["_segment"].unique()
    }
    return replace(
        before,
        scenarios=replace(before.scenarios, series=series | moved),
        projection=replace(before.projection, series=before.projection.series | read),
        stale=before.stale | stale,
    )


def _assumption(before: Shocked, shock: Shock) -> Shocked:
    """Each row's value becomes a cell, wherever it came from. A list stays in its plan, shocked there."""
    key, basis = shock.what, before.projection.basis
    chosen, plans = _chosen_plans(before, shock), list(basis.plans)
    column, found, stale = _resolved(before, key), False, set[str]()
    for policies in before.policies():
        if (rule := policies.formulas.inputs.get(key)) is None:
            continue
        values = policies.values[key].to_numpy()
        plan = policies.values["_plan"].to_numpy()
        reached = np.isin(plan, chosen) & _projected(policies) & (key in _numbers_read(policies.formulas))
        shocked = np.where(reached, _within(rule, shock, values), values) if reached.any() else values
        changed = ~np.isnan(values) & (shocked != values)
        for position in np.unique(plan[reached & np.isnan(values)]):
            plans[position] = _with_shocked_list(basis.plans[position], rule, shock)
            changed |= reached & (plan == position) & (plans[position] != basis.plans[position])
        column.scatter(policies.cells["_position"], shocked)
        found |= reached.any()
        stale.update(policies.values["_segment"].filter(changed).unique())
    shock.require_effect(found, bool(stale))
    cells = before.cells().with_columns(column.fill_nan(None))
    projection = replace(before.projection, basis=replace(basis, plans=tuple(plans)))
    return _sound(replace(before, projection=projection, cells=lambda: cells, stale=before.stale | stale))


def _sound(after: Shocked) -> Shocked:
    """A shocked row must pass what any row must: a premium that was 0 now needs its mode, for instance."""
    for policies in after.policies():
        for column, rows, problem, _ in input_breaches(policies, after.projection.basis, funds_known=True):
            if rows.any():
                fault = policies.cells.filter(rows).select(
                    "policy_id", problem=pl.lit(problem) if isinstance(problem, str) else problem
                )
                raise InputError(
                    "after the shock, policy {}'s {column} {}".format(*fault.row(0), column=column)
                )
    return after


def _with_shocked_list(plan: Plan, rule: Input, shock: Shock) -> Plan:
    if not isinstance(by_year := plan.values.get(shock.what), tuple):
        return plan
    return replace(
        plan, values=plan.values | {shock.what: tuple(_within(rule, shock, np.array(by_year)).tolist())}
    )


def _within(rule: Input, shock: Shock, values: Any) -> Any:
    """A lapse rate of 80%, raised by half, is 100%."""
    too_far = abs(shock.plus or 0) > rule.high - rule.low
    if too_far or (shock.to is not None and not rule.low <= shock.to <= rule.high):
        raise InputError(f"{shock.what} must be {range_of(rule)}")
    return np.clip(shock(values), rule.low, rule.high)


def _equity(before: Shocked, shock: Shock) -> Shocked:
    """Prices move on the valuation date, so accounts do at once, and later returns stay as they were."""
    chosen, columns, stale = _chosen_plans(before, shock), dict[str, pl.Series](), set[str]()
    shares = _equity_shares(before.projection.basis.funds, shock)
    for policies in before.policies():
        funds = [key for key, rule in policies.formulas.inputs.items() if rule.kind == "fund"]
        reached = np.isin(policies.values["_plan"].to_numpy(), chosen) & _projected(policies)
        if not funds or not reached.any():
            continue
        key = _opening_account(policies.formulas, funds)
        values = policies.values[key].to_numpy()
        fund = policies.values[funds[0]].fill_null(0).cast(pl.Int64).to_numpy()
        shocked = values * (1 + (shock(1) - 1) * shares[fund] * reached)
        stale.update(policies.values["_segment"].filter(shocked != values).unique())
        if key not in columns:
            columns[key] = _resolved(before, key)
        columns[key].scatter(policies.cells["_position"], shocked)
    shock.require_effect(bool(columns), bool(stale))
    cells = before.cells().with_columns(column.fill_nan(None) for column in columns.values())
    return replace(before, cells=lambda: cells, stale=before.stale | stale)


def _resolved(before: Shocked, key: str) -> pl.Series:
    """Every row's value, since a column leaves no row to a default. NaN stands for the plan's list."""
    column = np.full(len(before.cells()), np.nan)
    for policies in before.policies():
        if key in policies.formulas.inputs:
            column[policies.cells["_position"].to_numpy()] = policies.values[key].to_numpy()
    return pl.Series(key, column)


def _equity_shares(funds: Sequence[str], shock: Shock) -> Any:
    shares = dict.fromkeys(EQUITY_FUNDS, 1.0) | dict.fromkeys(BOND_FUNDS, 0.0)
    for blend, parts in BLENDS.items():
        shares[blend] = sum(weight * shares[part] for part, weight in parts.items())
    held = {name_key("fund", fund): fund for fund in funds}
    for name, share in (shock.funds or {}).items():
        if name_key("fund", name) not in held:
            raise InputError(f"no policy holds a fund {name}; {suggestion(name, funds)}")
        shares[held[name_key("fund", name)]] = share
    if unknown := [fund for fund in funds if fund not in shares]:
        raise InputError(
            f"say how much of each fund is in equities, such as funds={dict.fromkeys(unknown, 1)}"
        )
    return np.array([shares[fund] for fund in funds])


def _opening_account(formulas: Formulas, funds: Sequence[str]) -> str:
    opening = formulas.steps[formulas.opening.state["account"]]
    if len(funds) > 1 or opening.operation != "input":
        raise InputError(
            f"product {formulas.name} does not open one account in one fund, so shock its own inputs instead"
        )
    return opening.name


def _chosen_plans(before: Shocked, shock: Shock) -> list[int]:
    names = [plan.name for plan in before.projection.basis.plans]
    return [names.index(name) for name in shock.among(names, "plan")]


def _projected(policies: Policies) -> Any:
    return policies.values.select(is_projected()).to_series().to_numpy()


def _numbers_read(formulas: Formulas) -> set[str]:
    """Whole numbers are left out: they set ages and terms, and so the scenario months that a run keeps."""
    phases = filter(None, (formulas.opening, formulas.monthly, formulas.maturity))
    used = {step for phase in phases for step in phase.state.values()}
    used.update(operand for step in formulas.steps for operand in step.operands)
    read = {formulas.steps[step].name for step in used if formulas.steps[step].operation == "input"}
    return {key for key in read if formulas.inputs[key].kind == "number"}
