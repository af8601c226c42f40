"""What a shock does to a run's inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from seriatim.analysis.runs import policies_in
from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import name_key
from seriatim.inputs.bonds import Bonds
from seriatim.inputs.inforce.policies import Policies, is_projected
from seriatim.inputs.inforce.rules import input_violations
from seriatim.inputs.plans import Plan, is_share, range_of
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import is_yield
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Segment, problems_in
from seriatim.projection.model import Model
from seriatim.runs.run import Run
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.esg.funds import BLENDS, BOND_FUNDS, EQUITY_FUNDS
from seriatim_kernels.ir.graph import Formulas, Node
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

LARGEST_MULTIPLE = 10


@dataclass(frozen=True)
class Shock:
    """Multiply something (`times`), add to it (`plus`) or set it (`to`).

    `what` is any number that a product reads, such as "lapse_rate"; "yields"; "equity"; "spread",
    "borrowing_spread", "starting_assets" or "pimr"; or "cte_level".
    """

    what: str
    _: KW_ONLY
    times: float | None = None
    plus: float | None = None
    to: float | None = None
    only: str | Sequence[str] | None = None
    """The plans that it applies to; or, for the assets, the segments; or, for yields, the series."""
    funds: Mapping[str, float] | None = None
    """For equity, the share of each fund that is in equities. The Academy's funds are known."""

    def __post_init__(self) -> None:
        amounts = [amount for amount in (self.times, self.plus, self.to) if amount is not None]
        if len(amounts) != 1 or not isinstance(amounts[0], Real) or not math.isfinite(amounts[0]):
            raise InputError(f"A shock to {self.what} takes one number: times=, plus= or to=.")
        if self.times is not None and not 0 <= self.times <= LARGEST_MULTIPLE:
            raise InputError(f"times is from 0 to {LARGEST_MULTIPLE}, not {self.times:g}: write +10% as 1.1.")
        if self.what == "equity" and self.times is None:
            raise InputError("A shock to equity takes times=: write a fall of 20% as times=0.8.")
        if self.funds is not None and (
            self.what != "equity" or not all(0 <= s <= 1 for s in self.funds.values())
        ):
            raise InputError("funds is for a shock to equity, and gives each fund a share from 0 to 1.")

    def __call__(self, value: Any) -> Any:
        if self.times is not None:
            return value * self.times
        return value + self.plus if self.to is None else value * 0 + self.to

    def among(self, names: Collection[str], kind: str) -> list[str]:
        if self.only is None:
            return list(names)
        known = {name.casefold(): name for name in names}
        wanted = [self.only] if isinstance(self.only, str) else self.only
        for name in wanted:
            if name.casefold() not in known:
                raise InputError(f"there is no {kind} {name}; {suggestion(name, names)}")
        return list(dict.fromkeys(known[name.casefold()] for name in wanted))

    def require_effect(self, found: bool, changed: bool) -> None:
        """A result of no change must mean that the reserve is insensitive, not that the shock missed."""
        where = f" in {self.only}" if self.only is not None else ""
        if not found:
            raise InputError(f"nothing{where} depends on {self.what}, so the shock reaches nothing")
        if not changed and self.to is None and self(1.0) != 1:
            raise InputError(
                f"the shock reaches nothing: it leaves {self.what}{where} as it is, such as at 0"
            )


def fund_inputs(formulas: Formulas) -> list[str]:
    """Return the inputs that name the funds of a separate account. An index that is only read is not held."""
    is_empty = formulas.steps[formulas.opening.state["account"]] == Node("constant", name="0.0")
    if is_empty or not formulas.has_separate_account:
        return []
    return [key for key, rule in formulas.inputs.items() if rule.kind == "fund"]


def equity_shares(funds: Sequence[str], given: Mapping[str, float], groups: Iterable[Policies]) -> Floats:
    """Return each fund's share in equities: as given, or else as the Academy's fund of that name has.

    Only the funds that these policies hold must have one.
    """
    shares = dict.fromkeys(EQUITY_FUNDS, 1.0) | dict.fromkeys(BOND_FUNDS, 0.0)
    for blend, parts in BLENDS.items():
        shares[blend] = sum(weight * shares[part] for part, weight in parts.items())
    held = {name_key("fund", fund): fund for fund in funds}
    for name, share in given.items():
        if name_key("fund", name) not in held:
            raise InputError(f"no policy holds a fund {name}; {suggestion(name, funds)}")
        shares[held[name_key("fund", name)]] = share
    in_accounts = {
        funds[int(position)]
        for policies in groups
        for key in fund_inputs(policies.formulas)
        for position in policies.values[key].drop_nulls().unique()
    }
    if unknown := sorted(in_accounts - shares.keys()):
        raise InputError(f"say how much of each fund is in equities, as in funds={dict.fromkeys(unknown, 1)}")
    return np.array([shares.get(fund, 0.0) for fund in funds])


def repriced(policies: Policies, growth: Floats) -> dict[str, Floats]:
    """The inputs that hold the account, once each fund has been multiplied by its `growth`.

    The account is the input that opens it. Its parts are in the fund of their own table, and the rest in the
    one fund that has none.
    """
    formulas, inputs = policies.formulas, policies.formulas.inputs
    values = {key: policies.values[key].fill_null(0).to_numpy() for key in inputs}
    funds = {key: growth[values[key].astype(int)] for key in fund_inputs(formulas)}
    if not funds:
        return {}
    opening = formulas.steps[formulas.opening.state["account"]]
    parts = {
        key: fund
        for key, rule in inputs.items()
        for fund in funds
        if rule.part_of == opening.name and fund.rpartition(".")[0] == key.rpartition(".")[0]
    }
    rest = funds.keys() - parts.values()
    if opening.operation != "input" or len(rest) != 1:
        raise InputError(
            f"it is not clear what product {formulas.name} holds in each fund; shock its own inputs"
        )

    account, main = values[opening.name], funds[rest.pop()]
    overall = main.copy()
    for key, fund in parts.items():
        share = values[key] if is_share(inputs[key]) else _ratio(values[key], account, otherwise=0)
        overall += share * (funds[fund] - main)
    moved = {opening.name: account * overall}
    for key, fund in parts.items():
        # With nothing in the account, shares only say where premiums go.
        drift = np.where(account > 0, _ratio(funds[fund], overall, otherwise=1), 1)
        moved[key] = values[key] * (drift if is_share(inputs[key]) else funds[fund])
    # A guarantee that is the account by default does not fall with it.
    return moved | {key: values[key] for key, rule in inputs.items() if rule.same_as in moved}


def _ratio(top: Floats, bottom: Floats, otherwise: float) -> Floats:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)


ASSETS = ("starting_assets", "spread", "borrowing_spread", "pimr")

LARGEST_YIELD_SHIFT = 0.2


@dataclass(frozen=True)
class Shocked:
    """A run's inputs after some shocks. The run itself is never changed."""

    run: Run
    segments: Mapping[str, SegmentBasis]
    projection: Model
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
            raise InputError(
                f"no product of this run reads an amount or rate {shock.what}; "
                f"{suggestion(shock.what, {*special, *inputs})}"
            )
        return special.get(shock.what, _assumption)(self, shock)

    def policies(self) -> Iterable[Policies]:
        return policies_in(self.cells(), self.projection.basis, self.projection.rates)


def _level(before: Shocked, shock: Shock) -> Shocked:
    if shock.only is not None:
        raise InputError("cte_level is the same for every segment; leave out only=")
    before.run.tails(level := round(shock(before.level), 12))
    return replace(before, level=level)


def _assets(before: Shocked, shock: Shock) -> Shocked:
    segments, changed = dict(before.segments), False
    for name in shock.among(segments, "segment"):
        segment = segments[name]
        taken = (
            before.run.segments[name].starting_assets if shock.what == "starting_assets" else segment.spread
        )
        value = taken if (given := getattr(segment, shock.what)) is None else given
        changes: dict[str, Any] = {shock.what: float(shock(value))}
        try:
            Segment.model_validate(changes)
        except ValidationError as error:
            raise InputError(*problems_in(error)) from None
        if shock.what == "spread" and segment.bonds:
            changes["bonds"] = _with_shocked_ladder(segment.bonds, shock)
        segments[name] = replace(segment, **changes)
        changed |= shock(value) != value or segments[name].bonds != segment.bonds
    shock.require_effect(True, changed)
    return replace(before, segments=segments)


def _with_shocked_ladder(bonds: Bonds, shock: Shock) -> Bonds:
    def moved(spread: float | None) -> float | None:
        return None if spread is None else shock(spread)

    ladder = (
        replace(rung, spread=moved(rung.spread), long_term_spread=moved(rung.long_term_spread))
        for rung in bonds.ladder
    )
    return replace(bonds, ladder=tuple(ladder))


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
        values = _given(policies, key).to_numpy()
        plan = policies.values["_plan"].to_numpy()
        reached = np.isin(plan, chosen) & _projected(policies) & (key in _numbers_read(policies.formulas))
        reached &= _given(policies, key).is_not_null().to_numpy()
        shocked = np.where(reached, _within(rule, shock, values), values) if reached.any() else values
        changed = ~np.isnan(values) & (shocked != values)
        for position in np.unique(plan[reached & np.isnan(values)]):
            plans[position] = _with_shocked_list(basis.plans[position], rule, shock)
            changed |= reached & (plan == position) & (plans[position] != basis.plans[position])
        column.scatter(policies.frame["_position"], shocked)
        found |= reached.any()
        stale.update(policies.values["_segment"].filter(changed).unique())
    shock.require_effect(found, bool(stale))
    held = [_resolved(before, follower) for follower in _followers(basis.products, key)]
    cells = before.cells().with_columns(each.fill_nan(None) for each in (column, *held))
    projection = replace(before.projection, basis=replace(basis, plans=tuple(plans)))
    return _sound(replace(before, projection=projection, cells=lambda: cells, stale=before.stale | stale))


def _followers(products: Iterable[Formulas], key: str) -> list[str]:
    """Return the inputs that default to this one, but must not follow a shock to it.

    A contract's charge stays as it is when the assumption that it was copied from moves. A guarantee that
    is the face amount by default is that same amount, and does move.
    """
    found = {name for product in products for name, rule in product.inputs.items() if rule.same_as == key}
    return [] if key == "face_amount" else sorted(found)


def _sound(after: Shocked) -> Shocked:
    """A shocked row must pass what any row must: a premium that was 0 now needs its mode, for instance."""
    for policies in after.policies():
        for violation in input_violations(policies, after.projection.basis, funds_known=True):
            policy, problem = violation.told(policies.frame).select("policy_id", "_problem").row(0)
            raise InputError(f"after the shock, policy {policy}'s {violation.column} {problem}")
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
    shares = equity_shares(before.projection.basis.funds, shock.funds or {}, before.policies())
    growth = 1 + (shock(1) - 1) * shares
    for policies in before.policies():
        reached = np.isin(policies.values["_plan"].to_numpy(), chosen) & _projected(policies)
        if not reached.any():
            continue
        for key, moved in repriced(policies, growth).items():
            values = _given(policies, key).to_numpy()
            shocked = np.where(reached & ~np.isnan(values), moved, values)
            stale.update(policies.values["_segment"].filter(abs(shocked - values) > 0).unique())
            if key not in columns:
                columns[key] = _resolved(before, key)
            columns[key].scatter(policies.frame["_position"], shocked)
    shock.require_effect(bool(columns), bool(stale))
    cells = before.cells().with_columns(column.fill_nan(None) for column in columns.values())
    return replace(before, cells=lambda: cells, stale=before.stale | stale)


def _resolved(before: Shocked, key: str) -> pl.Series:
    """Every row's value, since a column leaves no row to a default. NaN stands for the plan's list."""
    column = np.full(len(before.cells()), np.nan)
    for policies in before.policies():
        if key in policies.formulas.inputs:
            column[policies.frame["_position"].to_numpy()] = _given(policies, key).to_numpy()
    return pl.Series(key, column)


def _given(policies: Policies, key: str) -> pl.Series:
    """Null where the row does without it."""
    other = policies.formulas.inputs[key].instead_of
    return policies.values[key].set(policies.values[other] != 0, None) if other else policies.values[key]


def _chosen_plans(before: Shocked, shock: Shock) -> list[int]:
    names = [plan.name for plan in before.projection.basis.plans]
    return [names.index(name) for name in shock.among(names, "plan")]


def _projected(policies: Policies) -> Any:
    return np.broadcast_to(is_projected(policies.numbers), len(policies))


def _numbers_read(formulas: Formulas) -> set[str]:
    """Whole numbers are left out: they set ages and terms, and so the scenario months that a run keeps."""
    phases = filter(None, (formulas.opening, formulas.monthly, formulas.maturity))
    used = {step for phase in phases for step in phase.state.values()}
    used.update(operand for step in formulas.steps for operand in step.operands)
    read = {formulas.steps[step].name for step in used if formulas.steps[step].operation == "input"}
    return {key for key in (*read, "quota_share") if formulas.inputs[key].kind == "number"}
