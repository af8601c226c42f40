"""Shocks, and the shocked copies that they make of a run's CTE level, assets, scenarios, plans and rows."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import name_key
from seriatim.inputs.bonds import Bonds
from seriatim.inputs.inforce.extract import Extract, typed_batches
from seriatim.inputs.inforce.policies import Policies, is_projected, policies_by_product
from seriatim.inputs.inforce.rules import input_violations
from seriatim.inputs.other_assets import OTHER_ASSETS
from seriatim.inputs.plans import describe_range, is_share
from seriatim.inputs.scenarios import Scenarios, regenerate
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD, is_yield
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.standard_projection import GAPV_INTEREST
from seriatim.inputs.valuation import Segment
from seriatim.projection.model import Model
from seriatim.projection.passes import Result, totals_of
from seriatim.runs.run import Run
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.state import GENERAL_SHARE
from seriatim_kernels.esg.funds import BLENDS, BOND_FUNDS, EQUITY_FUNDS
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.esg.rates import at_tenors
from seriatim_kernels.ir.graph import Formulas, needed
from seriatim_kernels.ir.measures import equity_exposure
from seriatim_kernels.ir.treaties import treaty_keys

LARGEST_MULTIPLE, LARGEST_YIELD_SHIFT = 10, 0.2
ASSETS = ("starting_assets", "spread", "borrowing_spread", "pimr")
VOLATILITIES = ("fund_volatility", "rate_volatility")
OF_SCENARIOS = ("yields", *VOLATILITIES)
NOT_OF_ROWS = ("cte_level", *OF_SCENARIOS, *ASSETS)
"""A shock to anything else changes the rows of the in-force."""


@dataclass(frozen=True)
class Shock:
    """A change to one input of a run, for `seriatim.sensitivities`. Give one of `times`, `plus` and `to`.

    Args:
        what: Any amount or rate that a product reads, such as "lapse_rate"; "yields"; "equity";
            "fund_volatility" or "rate_volatility"; "spread", "borrowing_spread", "starting_assets" or "pimr";
            or "cte_level".
        times: The number to multiply it by.
        plus: The number to add to it.
        to: The number to set it to.
        only: The plans that the shock applies to; for assets, the segments; for yields, the series.
        funds: For equity, the share of each fund that is in equities. The Academy's funds are known.

    Examples:
        >>> seriatim.Shock("lapse_rate", times=0.5).apply(0.04)
        0.02
    """

    what: str
    _: KW_ONLY
    times: float | None = None
    plus: float | None = None
    to: float | None = None
    only: str | Sequence[str] | None = None
    funds: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        amounts = [amount for amount in (self.times, self.plus, self.to) if amount is not None]
        if len(amounts) != 1 or not isinstance(amounts[0], Real) or not math.isfinite(amounts[0]):
            raise InputError(f"A shock to {self.what} takes one number: times=, plus= or to=.")
        if self.times is not None and not 0 <= self.times <= LARGEST_MULTIPLE:
            raise InputError(f"times is from 0 to {LARGEST_MULTIPLE}, not {self.times:g}: write +10% as 1.1.")
        if self.what == "equity" and self.times is None:
            raise InputError("A shock to equity takes times=: write a fall of 20% as times=0.8.")
        if self.what in VOLATILITIES and (self.times is None or self.only is not None):
            raise InputError(f"A shock to {self.what} takes times=, and no only=: it scales every series.")
        if self.funds is not None and (
            self.what != "equity" or not all(0 <= share <= 1 for share in self.funds.values())
        ):
            raise InputError("funds is for a shock to equity, and gives each fund a share from 0 to 1.")

    def apply(self, value: Any) -> Any:
        """Return a number or an array after this shock."""
        if self.times is not None:
            return value * self.times
        return value + self.plus if self.to is None else value * 0 + self.to  # an array keeps its shape


def check_shocks(run: Run, shocks: Sequence[Shock], extracts: Callable[[], list[Extract]]) -> set[str]:
    """Try some shocks without projecting, and return the segments whose cash flows they change."""
    base = run.record.model
    known = {"equity", *NOT_OF_ROWS}.union(*map(_numbers_read, base.basis.products))
    for name in (shock.what for shock in shocks if shock.what not in known):
        raise InputError(f"No product of this run reads an amount or rate {name}; {suggestion(name, known)}")
    shock_level(run, shocks)  # these two are called for what they refuse
    shock_assets(run, shocks)
    series = Model.of(base.basis, base.rates, shock_scenarios(run.record.scenarios, shocks)).series
    moved_yields = {name for name, path in base.series.items() if (path != series[name]).any()}

    of_rows = [shock for shock in shocks if shock.what not in NOT_OF_ROWS]
    is_read, changed = [False for _ in of_rows], [set[str]() for _ in of_rows]
    stale = set(base.basis.prescribed_segments if GAPV_INTEREST in moved_yields else ()) & run.segments.keys()
    for rows in typed_batches(extracts()) if of_rows or moved_yields else ():
        model = base
        for position, shock in enumerate(of_rows):
            model, rows, reached, segments = _shock_rows(model, rows, shock)
            is_read[position] |= reached
            changed[position] |= segments
            if shock.what != "equity":
                _require_sound(model, rows)
        for policies in model.groups(rows) if moved_yields else ():
            has_funds = any(rule.kind == "fund" for rule in policies.formulas.inputs.values())
            if moved_yields.intersection([*policies.formulas.series, *base.basis.funds * has_funds]):
                stale.add(policies.segment)
    for shock, reached, segments in zip(of_rows, is_read, changed, strict=True):
        _require_effect(shock, reached, bool(segments))
    return stale.union(*changed)


def shocked_totals(model: Model, shocks: Sequence[Shock], segments: set[str], rows: pl.DataFrame) -> Result:
    """Shock a chunk's rows in these segments, and project them. This runs on a worker."""
    model, rows = shock_rows(model, model.in_segments(rows, segments), shocks)
    return totals_of(model, model.measures(detail=False), rows)


def shock_rows(model: Model, rows: pl.DataFrame, shocks: Iterable[Shock]) -> tuple[Model, pl.DataFrame]:
    """Return the model and the rows after those of the shocks that change plans and rows."""
    for shock in shocks:
        if shock.what not in NOT_OF_ROWS:
            model, rows, *_ = _shock_rows(model, rows, shock)
    return model, rows


def shock_level(run: Run, shocks: Iterable[Shock]) -> float:
    level = run.level
    for shock in (shock for shock in shocks if shock.what == "cte_level"):
        if shock.only is not None:
            raise InputError("cte_level is the same for every segment; leave out only=.")
        level = round(shock.apply(level), 12)
        run.tails(level)  # this refuses a level that is out of range
    return level


def shock_assets(run: Run, shocks: Iterable[Shock]) -> dict[str, SegmentBasis]:
    segments = dict(run.manifest.segments)
    for shock in (shock for shock in shocks if shock.what in ASSETS):
        changed = False
        for name in _chosen(shock, segments, "segment"):
            segment = segments[name]
            solved = run.segments[name].starting_assets
            default = solved if shock.what == "starting_assets" else segment.spread
            value = default if (given := getattr(segment, shock.what)) is None else given
            changes: dict[str, Any] = {shock.what: float(shock.apply(value))}
            Segment.parse(changes)  # this refuses a value that is out of range
            if shock.what == "spread" and segment.bonds:
                changes["bonds"] = _shock_ladder(segment.bonds, shock)
            segments[name] = replace(segment, **changes)
            changed |= changes[shock.what] != value or segments[name].bonds != segment.bonds
        _require_effect(shock, True, changed)
    for shock in (shock for shock in shocks if shock.what == "equity"):
        segments = {name: _move_hedges(name, segment, shock) for name, segment in segments.items()}
    return segments


def _move_hedges(name: str, segment: SegmentBasis, shock: Shock) -> SegmentBasis:
    """Return the segment once the indices of the hedges that it holds have moved with equities."""
    if not (segment.hedging and segment.hedging.held):
        return segment
    if shock.only is not None:
        raise InputError(f"Segment {name} holds hedges, which move with the whole market; leave out only=.")
    given = {name_key("fund", fund): share for fund, share in (shock.funds or {}).items()}
    known = _equity_shares((), {})
    shares = {index: given.get(name_key("fund", index), known.get(index, 1)) for index in segment.indices}
    growth = {index: 1 + (shock.apply(1) - 1) * share for index, share in shares.items()}
    return replace(segment, hedging=segment.hedging.after_move(growth))


def shock_scenarios(scenarios: Scenarios, shocks: Sequence[Shock]) -> Scenarios:
    """Return the scenarios with volatilities and yields shocked. For a price, funds and deflators follow."""
    for shock in (shock for shock in shocks if shock.what in VOLATILITIES):  # this would undo a shift
        factors: dict[str, Any] = {shock.what: shock.times}
        scenarios = regenerate(scenarios, **factors)
    for shock in (shock for shock in shocks if shock.what == "yields"):
        if any(name.startswith(OTHER_ASSETS) for name in scenarios.series):
            raise InputError("Yields cannot be shocked under other_assets, which were projected elsewhere.")
        if abs(shock.plus or shock.to or 0) > LARGEST_YIELD_SHIFT:
            raise InputError("Yields are decimals: write -100 bp as plus=-0.01.")
        if scenarios.is_risk_neutral and scenarios.generator:
            curve = at_tenors(tuple(scenarios.generator.curve.rows()))
            scenarios = regenerate(scenarios, curve=_moved_yields(shock, curve))
        else:
            moved = _moved_yields(shock, scenarios.series)
            followers = _following_yields(scenarios, shock) if scenarios.is_risk_neutral else {}
            scenarios = replace(scenarios, series=scenarios.series | moved | followers)
    return scenarios


def _moved_yields(shock: Shock, series: Mapping[str, Any]) -> dict[str, Any]:
    names = _chosen(shock, list(filter(is_yield, series)), "yield in use")
    moved = {name: shock.apply(series[name]) for name in names}
    _require_effect(shock, bool(moved), any(np.any(moved[name] != series[name]) for name in names))
    return moved


def _following_yields(scenarios: Scenarios, shock: Shock) -> dict[str, Floats]:
    """Return funds that earn a parallel shift, and deflators that discount it, so that no arbitrage opens."""
    if shock.plus is None or shock.only is not None:
        raise InputError(
            "A price on given scenarios takes only a shift of every yield, by plus=, since any other shock "
            'would set its yields at odds with its deflators. With generator = "hull_white", any will do.'
        )
    series = scenarios.series
    months = max(len(series[name]) for name in (DEFLATOR, *scenarios.funds))
    opening = series[ONE_YEAR_YIELD].take(np.arange(months) - 1, axis=0, mode="clip")
    extra = bond_equivalent_growth(opening, shock.plus) / bond_equivalent_growth(opening, 0)
    extra[0] = 1  # No month ends on the valuation date.
    funds = {name: (1 + series[name]) * extra[: len(series[name])] - 1 for name in scenarios.funds}
    return funds | {DEFLATOR: series[DEFLATOR] / np.cumprod(extra, axis=0)[: len(series[DEFLATOR])]}


def _shock_rows(model: Model, rows: pl.DataFrame, shock: Shock) -> tuple[Model, pl.DataFrame, bool, set[str]]:
    """Return the shocked model and rows, whether any row reads the input, and the segments that changed.

    Each row's shocked value goes into a column, whether it came from a column, a plan or a default. A value
    that changes over time cannot, so it is shocked in its plan.
    """
    basis, names = model.basis, [plan.name for plan in model.basis.plans]
    plans = [names.index(name) for name in _chosen(shock, names, "plan")]
    shocked_model = _shock_lists(model, shock, plans)
    relisted = [plan for plan in plans if shocked_model.basis.plans[plan] != basis.plans[plan]]
    groups = list(policies_by_product(rows, basis, model.rates))
    columns = {key: _column(groups, key, len(rows)) for key in _held_still(basis.products, shock.what)}
    is_read, segments = False, set[str]()
    for policies in groups:
        plan = policies.values["_plan"].to_numpy()
        chosen = np.isin(plan, plans) & is_projected(policies.numbers)
        for key, moved in _moved_inputs(model, policies, shock).items() if chosen.any() else ():
            given = _given(policies, key)
            before, reached = given.to_numpy(), chosen & given.is_not_null().to_numpy()
            is_listed = np.isnan(before)
            after = np.where(reached & ~is_listed, moved, before)
            changed = reached & np.where(is_listed, np.isin(plan, relisted), after != before)
            if key not in columns:
                columns[key] = _column(groups, key, len(rows))
            columns[key][policies.positions] = after
            is_read |= bool(reached.any())
            segments.update(policies.values["_segment"].filter(changed).unique())
    rows = rows.with_columns(pl.Series(key, column, nan_to_null=True) for key, column in columns.items())
    return shocked_model, rows, is_read, segments


def _require_effect(shock: Shock, is_read: bool, changed: bool) -> None:
    """Refuse a shock that misses, so that a change of 0 always means that the reserve is insensitive."""
    where = f" in {shock.only}" if shock.only is not None else ""
    if not is_read:
        raise InputError(f"Nothing{where} depends on {shock.what}, so the shock reaches nothing.")
    if not changed and shock.to is None and shock.apply(1.0) != 1:
        raise InputError(f"The shock reaches nothing: it leaves {shock.what}{where} as it is, such as at 0.")


def _require_sound(model: Model, rows: pl.DataFrame) -> None:
    """Refuse shocked rows that `value` would refuse. A premium that was 0 now needs its mode, for example."""
    for policies in policies_by_product(rows, model.basis, model.rates):
        for violation in input_violations(policies, model.basis, funds_known=True):
            policy, problem = violation.to_frame(policies.frame).select("policy_id", "_problem").row(0)
            raise InputError(f"After the shock, policy {policy}'s {violation.column} {problem}.")


def _chosen(shock: Shock, names: Collection[str], kind: str) -> list[str]:
    """Return those of the names that the shock's `only` selects, in any letter case."""
    if shock.only is None:
        return list(names)
    known = {name.casefold(): name for name in names}
    wanted = [shock.only] if isinstance(shock.only, str) else shock.only
    for name in wanted:
        if name.casefold() not in known:
            raise InputError(f"There is no {kind} {name}; {suggestion(name, names)}")
    return list(dict.fromkeys(known[name.casefold()] for name in wanted))


def _shock_ladder(bonds: Bonds, shock: Shock) -> Bonds:
    def moved(spread: float | None) -> float | None:
        return None if spread is None else shock.apply(spread)

    ladder = (
        replace(rung, spread=moved(rung.spread), long_term_spread=moved(rung.long_term_spread))
        for rung in bonds.ladder
    )
    return replace(bonds, ladder=tuple(ladder))


def _shock_lists(model: Model, shock: Shock, chosen: Iterable[int]) -> Model:
    """Return the model with the shock applied to the chosen plans' lists, and their tables by time."""
    basis, plans, key = model.basis, list(model.basis.plans), shock.what
    for position in chosen:
        plan = plans[position]
        products = basis.products if plan.product is None else [basis.products[plan.product]]
        rule = next((product.inputs[key] for product in products if key in product.inputs), None)
        if rule and rule.kind == "number" and (table := plan.tables.get(key)) and table.is_by_time:
            shocked = replace(table, rates=_within_range(rule, shock, table.rates))
            plans[position] = replace(plan, values=plan.values | {key: shocked}) if shocked != table else plan
    return replace(model, basis=replace(basis, plans=tuple(plans)))


def _moved_inputs(model: Model, policies: Policies, shock: Shock) -> dict[str, Floats]:
    """Return the new value, on every row, of each input of one product that the shock moves."""
    if shock.what == "equity":
        return _repriced(policies, model.basis.funds, shock)
    if (key := shock.what) not in _numbers_read(policies.formulas):
        return {}
    return {key: _within_range(policies.formulas.inputs[key], shock, policies.values[key].to_numpy())}


def _within_range(rule: Input, shock: Shock, values: Floats) -> Floats:
    """Return shocked values, held within the input's range: a lapse rate of 80%, raised by half, is 100%."""
    too_far = abs(shock.plus or 0) > rule.high - rule.low
    if too_far or (shock.to is not None and not rule.low <= shock.to <= rule.high):
        raise InputError(f"{shock.what} must be {describe_range(rule)}.")
    return np.asarray(np.clip(shock.apply(values), rule.low, rule.high))


def _repriced(policies: Policies, funds: Sequence[str], shock: Shock) -> dict[str, Floats]:
    """Return the inputs that hold the separate account, once equities move on the valuation date."""
    formulas, inputs = policies.formulas, policies.formulas.inputs
    if (exposure := equity_exposure(formulas)) is None:
        raise InputError(
            f"It is not clear what product {formulas.name} holds in each fund. Mark its inputs with "
            "invested_in=, or shock those inputs instead."
        )
    shares = _equity_shares(funds, shock.funds or {})
    held = {funds[int(i)] for key in exposure.values() for i in policies.values[key].drop_nulls().unique()}
    if unknown := sorted(held - shares.keys()):
        raise InputError(f"Give each fund's share in equities, as in funds={dict.fromkeys(unknown, 1)}.")
    by_fund = 1 + (shock.apply(1) - 1) * np.array([shares.get(fund, 0.0) for fund in funds])

    def value_of(key: str) -> Floats:
        return policies.values[key].fill_null(0).to_numpy()

    growth, moved = {key: by_fund[value_of(fund).astype(int)] for key, fund in exposure.items()}, {}
    # What is in the general account stays as it is.
    fixed = [index for name, index in formulas.opening.state.items() if name == GENERAL_SHARE]
    read = (formulas.nodes[index].input for index in needed(formulas, fixed))
    growth |= {key: np.ones(1) for key in read if key and key not in growth}
    for whole in (key for key in exposure if inputs[key].part_of not in exposure):
        account, overall = value_of(whole), growth[whole]
        parts = [key for key in growth if inputs[key].part_of == whole]
        for key in parts:
            share = value_of(key) if is_share(inputs[key]) else _ratio(value_of(key), account, otherwise=0)
            overall = overall + share * (growth[key] - growth[whole])
        moved[whole] = account * overall
        for key in parts:
            # With nothing in the account, shares only say where premiums go.
            drift = np.where(account > 0, _ratio(growth[key], overall, otherwise=1), 1)
            moved[key] = value_of(key) * (drift if is_share(inputs[key]) else growth[key])
    # A guarantee that is the account by default does not fall with it.
    return moved | {key: value_of(key) for key, rule in inputs.items() if rule.same_as in moved}


def _equity_shares(funds: Sequence[str], given: Mapping[str, float]) -> dict[str, float]:
    """Return each fund's share in equities: as given, or else as the Academy's fund of that name has."""
    shares = dict.fromkeys(EQUITY_FUNDS, 1.0) | dict.fromkeys(BOND_FUNDS, 0.0)
    for blend, parts in BLENDS.items():
        shares[blend] = sum(weight * shares[part] for part, weight in parts.items())
    known = {name_key("fund", fund): fund for fund in funds}
    for name, share in given.items():
        if name_key("fund", name) not in known:
            raise InputError(f"No policy holds a fund {name}; {suggestion(name, funds)}")
        shares[known[name_key("fund", name)]] = share
    return shares


def _ratio(top: Floats, bottom: Floats, otherwise: float) -> Floats:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)


def _held_still(products: Iterable[Formulas], key: str) -> list[str]:
    """Return the inputs that default to this one, but must not follow a shock to it.

    A contract's charge stays as it is when the assumption that it was copied from moves. A guarantee that
    is the face amount by default is that same amount, and does move.
    """
    found = {name for product in products for name, rule in product.inputs.items() if rule.same_as == key}
    return [] if key == "face_amount" else sorted(found)


def _column(groups: Iterable[Policies], key: str, rows: int) -> Floats:
    """Return every row's value of an input, since a row takes no default once there is a column."""
    column = np.full(rows, np.nan)
    for policies in groups:
        if key in policies.formulas.inputs:
            column[policies.positions] = _given(policies, key).to_numpy()
    return column


def _given(policies: Policies, key: str) -> pl.Series:
    """Return an input's values. Null marks a row that does without it, and NaN one that takes a list."""
    other = policies.formulas.inputs[key].instead_of
    return policies.values[key].set(policies.values[other] != 0, None) if other else policies.values[key]


def _numbers_read(formulas: Formulas) -> set[str]:
    """Return the inputs that can be shocked. Whole numbers cannot: they set the months that a run keeps."""
    return {
        key
        for key in formulas.inputs_read | treaty_keys(formulas.inputs)
        if formulas.inputs[key].kind == "number"
    }
