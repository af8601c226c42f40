"""Shocks to what lies outside the policies: the scenarios, the assets and the level of the CTE."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seriatim.analysis.results import checked_level
from seriatim.analysis.shocks.equity import move_hedges
from seriatim.analysis.shocks.shock import (
    ASSETS,
    LARGEST_YIELD_SHIFT,
    OF_BONDS,
    OF_HEDGING,
    OF_SCENARIOS,
    VOLATILITIES,
    Shock,
    require_effect,
    selected,
)
from seriatim.errors import InputError
from seriatim.inputs.assets.bonds import HIGHEST_COST, Bonds, Reinvestment
from seriatim.inputs.assets.other_assets import OTHER_ASSETS
from seriatim.inputs.deterministic import VALUATION_SCENARIO, prescribe_option_returns
from seriatim.inputs.scenarios import Scenarios, regenerate
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD, is_yield
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Segment
from seriatim.runs.run import Run
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.esg.rates import at_tenors
from seriatim_kernels.products.features.indexing import PRESCRIBED_RETURN


def shock_level(run: Run, shocks: Iterable[Shock], level: float) -> float:
    """Return the level of the CTE after the shocks."""
    for shock in (shock for shock in shocks if shock.what == "cte_level"):
        if shock.only is not None:
            raise InputError("cte_level is the same for every segment; leave out only=.")
        level = checked_level(run, round(shock.apply(level), 12))
    return level


def shock_assets(run: Run, shocks: Iterable[Shock]) -> dict[str, SegmentBasis]:
    """Return the run's segments with their assets, bonds and hedges shocked."""
    segments = dict(run.manifest.segments)
    for shock in (shock for shock in shocks if shock.what in ASSETS):
        changed = False
        for name in selected(shock, segments, "segment"):
            segment = segments[name]
            solved = run.segments[name].starting_assets
            default = solved if shock.what == "starting_assets" else segment.spread
            value = default if (given := getattr(segment, shock.what)) is None else given
            changes: dict[str, Any] = {shock.what: float(shock.apply(value))}
            Segment.parse(changes)  # This refuses a value that is out of range.
            if shock.what == "spread" and segment.bonds:
                changes["bonds"] = _shock_ladder(segment.bonds, shock)
            segments[name] = replace(segment, **changes)
            changed |= changes[shock.what] != value or segments[name].bonds != segment.bonds
        require_effect(shock, True, changed)
    for shock in (shock for shock in shocks if shock.what in (*OF_BONDS, *OF_HEDGING)):
        move = _shock_bond_costs if shock.what in OF_BONDS else _shock_hedging
        moved = {name: move(segments[name], shock) for name in selected(shock, segments, "segment")}
        found = {name: each for name, each in moved.items() if each}
        require_effect(shock, bool(found), any(each != segments[name] for name, each in found.items()))
        segments |= found
    for shock in (shock for shock in shocks if shock.what == "equity"):
        segments = {name: move_hedges(name, segment, shock) for name, segment in segments.items()}
    return segments


def _shock_ladder(bonds: Bonds, shock: Shock) -> Bonds:
    def moved(spread: float | None) -> float | None:
        return None if spread is None else shock.apply(spread)

    ladder = (
        replace(rung, spread=moved(rung.spread), long_term_spread=moved(rung.long_term_spread))
        for rung in bonds.ladder
    )
    return replace(bonds, ladder=tuple(ladder))


def _shock_bond_costs(segment: SegmentBasis, shock: Shock) -> SegmentBasis | None:
    """Return the segment with a cost moved on every bond that it holds or buys, or None if it has none."""
    if not (bonds := segment.bonds):
        return None
    if (expense := bonds.investment_expense) is None:
        raise InputError("This run did not store its default costs apart from its expenses; value it again.")
    book, is_expense = np.array(bonds.portfolio_value), shock.what == "bonds.investment_expense"
    before = expense if is_expense else bonds.costs - expense
    if not 0 <= (after := float(shock.apply(before))) <= HIGHEST_COST:
        raise InputError(f"{shock.what} must stay from 0 to {HIGHEST_COST:g}; write 10 bp as 0.001.")
    bonds = replace(bonds, costs=bonds.costs + (after - before))
    if is_expense:
        charged, bonds = book * (after - before) / 12, replace(bonds, investment_expense=after)
    else:
        # What is added or set goes into the level cost, so the prescribed parts are only scaled.
        level, scale = shock.apply(0.0), 1 if shock.plus is not None else shock.times or 0

        def scaled(rungs: Iterable[Reinvestment]) -> tuple[Reinvestment, ...]:
            parts = "default_cost", "spread_related_factor"
            return tuple(
                replace(rung, **{key: scale * getattr(rung, key) for key in parts}) for rung in rungs
            )

        defaults = np.array(bonds.portfolio_defaults)
        charged = (scale - 1) * defaults + book * level / 12
        ladders: dict[str, Any] = {
            key: scaled(getattr(bonds, key)) for key in ("ladder", "guardrail", "portfolio_curve")
        }
        bonds = replace(bonds, **ladders, portfolio_defaults=tuple(defaults + charged))
    return replace(segment, bonds=replace(bonds, portfolio_income=tuple(bonds.portfolio_income - charged)))


def _shock_hedging(segment: SegmentBasis, shock: Shock) -> SegmentBasis | None:
    """Return the segment with a term of its delta programme moved, or None if it has no programme."""
    if not ((hedging := segment.hedging) and hedging.targets):
        return None
    key = shock.what.removeprefix("hedging.")
    changes: dict[str, Any] = {key: float(shock.apply(getattr(hedging, key)))}
    terms = {"index": hedging.targets, "trading_cost": 0.0} | changes
    Segment.parse({"hedging": terms})  # This refuses a value that is out of range.
    return replace(segment, hedging=replace(hedging, **changes))


def shock_deterministic(scenarios: Scenarios | None, shocks: Sequence[Shock]) -> Scenarios | None:
    """Return the deterministic scenarios with their yields shocked. No volatility reaches them."""
    if scenarios is None or not (of_yields := [shock for shock in shocks if shock.what == "yields"]):
        return scenarios
    series = dict(scenarios.series)
    for shock in of_yields:
        series |= {
            name: shock.apply(series[name]) for name in selected(shock, [*filter(is_yield, series)], "yield")
        }
    scenarios = replace(scenarios, series=series)
    if PRESCRIBED_RETURN in series:
        series[PRESCRIBED_RETURN] = series[PRESCRIBED_RETURN].copy()
        prescribe_option_returns(scenarios, scenarios.ids.tolist().index(VALUATION_SCENARIO))
    return scenarios


def shock_scenarios(scenarios: Scenarios, shocks: Sequence[Shock]) -> Scenarios:
    """Return the scenarios with volatilities and yields shocked. For a price, funds and deflators follow."""
    if any(name.startswith(OTHER_ASSETS) for name in scenarios.series):
        for shock in (shock for shock in shocks if shock.what in OF_SCENARIOS):
            raise InputError(f"{shock.what} cannot be shocked, as other_assets were projected elsewhere.")
    # Volatilities come first, because generating the scenarios again would undo a shift in yields.
    for shock in (shock for shock in shocks if shock.what in VOLATILITIES):
        factors: dict[str, Any] = {shock.what: shock.times}
        scenarios = regenerate(scenarios, **factors)
    for shock in (shock for shock in shocks if shock.what == "yields"):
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
    names = selected(shock, list(filter(is_yield, series)), "yield in use")
    moved = {name: shock.apply(series[name]) for name in names}
    require_effect(shock, bool(moved), any(np.any(moved[name] != series[name]) for name in names))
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
