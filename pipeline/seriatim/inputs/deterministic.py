"""Load VM-20's deterministic scenarios, and check that they have the prescribed patterns.

Scenario 12 gives the deterministic reserve, and all 16 give the exclusion ratio.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.scenarios import Scenarios, open_scenarios
from seriatim.inputs.scenarios.generated import SixteenScenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD, is_yield
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Valuation
from seriatim_kernels.esg.funds import EQUITY_FUNDS
from seriatim_kernels.products.features.indexing import PRESCRIBED_RETURN

BASELINE_SCENARIO, VALUATION_SCENARIO = 9, 12
SIXTEEN = list(range(1, 17))

SAME_YIELD = 0.0005  # This allows for rounding, and for a curve that was fitted or converted.
MOST_TURNS = 6  # A path of uniform shocks seldom turns, but a random one turns in every other month.

# VM-20 Appendix 1 gives these patterns for both the Academy's generator (1.E, 2024) and GOES (1.F, 2026).
# Each names two scenarios, and the months from and until which it holds, whatever the size of the shocks.
SAME_YIELDS = [
    *((one, other, 0, None) for one, other in [(1, 2), (3, 4), (5, 6), (7, 8), (9, 11), (13, 14), (15, 16)]),
    (9, 13, 0, 120),
    (9, 15, 0, 120),
]
HIGHER_YIELDS = [
    *((higher, lower, 1, 60) for higher, lower in [(1, 9), (9, 3), (5, 9), (9, 7)]),
    (9, 12, 1, 240),
    (13, 9, 121, 240),
    (9, 15, 121, 240),
]
HIGH_EQUITY = (1, 3, 5, 7, 13, 15)  # The next scenario is the same, but with low equity returns.


def load_deterministic(
    valuation: Valuation,
    segments: Mapping[str, SegmentBasis],
    needs: Mapping[str, int],
    funds: Collection[str],
    stochastic: Scenarios | None,
) -> Scenarios | None:
    """Return the deterministic scenarios, if the valuation has any.

    A set without the prescribed patterns is refused for a minimum reserve, and is otherwise illustrative.
    """
    if (settings := valuation.deterministic_scenarios) is None:
        return None
    if not any(each.facts.has_deterministic_reserve or each.takes_vm22_test for each in segments.values()):
        raise InputError("only vm20 segments and VM-22's tests use them, and there is none; remove the table")
    open_source = SixteenScenarios if settings.generator else open_scenarios
    source = open_source(settings, valuation.format, valuation.valuation_date)
    scenarios = source.load(needs, funds)
    ids = scenarios.ids.tolist()
    if ids not in (SIXTEEN, [VALUATION_SCENARIO]):
        raise InputError(
            f"{source.name} has {len(ids):,} numbered from {ids[0]} to {ids[-1]}. Give the NAIC's scenarios "
            f"1 to 16 or, for the deterministic reserve alone, the one numbered {VALUATION_SCENARIO}"
        )
    if PRESCRIBED_RETURN in needs:
        prescribe_option_returns(scenarios, ids.index(VALUATION_SCENARIO))
    for name, segment in segments.items():
        if "ratio_test" in (segment.stochastic_exclusion, segment.single_scenario) and ids != SIXTEEN:
            raise InputError(f"the ratio test of segment {name} needs all 16, but {source.name} has just one")
    departures = [*_curve_departures(scenarios, stochastic)] if stochastic else []
    if not settings.generator:
        departures += [*_yield_departures(scenarios), *_equity_departures(scenarios, funds)]
    if departures:
        problem = f"{source.name} is not the NAIC's set for this valuation: {'; '.join(departures[:3])}."
        if any(segment.reserving_category or segment.takes_vm22_test for segment in segments.values()):
            raise InputError(
                f"{problem} Give the scenarios of VM-20 Appendix 1, in their own numbering, from the same "
                "Treasury curve as [scenarios]."
            )
        scenarios = replace(scenarios, notes=(*scenarios.notes, problem), illustrative=True)
    return replace(scenarios, notes=tuple(f"Deterministic scenarios: {note}" for note in scenarios.notes))


def prescribe_option_returns(scenarios: Scenarios, position: int) -> None:
    """Fill in what index options that expire in each month return on their cost (VM-20 section 7.F.4)."""
    returns, yields = scenarios.series[PRESCRIBED_RETURN], scenarios.series[ONE_YEAR_YIELD][:, position]
    months = np.arange(len(returns))
    when_bought = yields.take(months - 11, mode="clip")
    returns[:, position] = np.where(months < 12 * 20, 1, 1.08) * (1 + when_bought / 2) ** 2


def _curve_departures(scenarios: Scenarios, stochastic: Scenarios) -> Iterator[str]:
    for name in filter(is_yield, scenarios.series):
        expected, opening = np.median(stochastic.series[name][0]), scenarios.series[name][0]
        farthest = opening[abs(opening - expected).argmax()]
        if abs(farthest - expected) > SAME_YIELD:
            yield f"its {name} starts at {farthest:.2%}, and that of the stochastic set at {expected:.2%}"


def _yield_departures(scenarios: Scenarios) -> Iterator[str]:
    """Yield the ways in which the 1-year yield departs from the patterns, in the months that were read."""
    if ONE_YEAR_YIELD not in scenarios.series:
        return
    paths = dict(zip(scenarios.ids.tolist(), scenarios.series[ONE_YEAR_YIELD].T, strict=True))
    moves = np.diff(paths[VALUATION_SCENARIO])
    directions = np.sign(moves[abs(moves) > 0.00015])  # Rounding could cause a smaller move.
    if np.count_nonzero(np.diff(directions)) > MOST_TURNS:
        yield f"yields move at random in scenario {VALUATION_SCENARIO}, whose shocks should be uniform"
    if len(paths) == 1:
        return
    for one, other, start, stop in SAME_YIELDS:
        if abs(paths[one] - paths[other])[start:stop].max() > SAME_YIELD:
            period = f" for {stop // 12} years" if stop else ""
            yield f"scenarios {one} and {other} should have the same yields{period}"
    for higher, lower, start, stop in HIGHER_YIELDS:
        above, below = paths[higher][start:stop], paths[lower][start:stop]
        # A generator's floor can hold both paths at next to nothing.
        if len(above) and above.sum() <= below.sum() and below.max() > SAME_YIELD:
            yield f"yields should be higher in scenario {higher} than in scenario {lower}"
    if len(gap := paths[5] - paths[7]) >= 120 and gap[119] >= gap[59] > SAME_YIELD:
        yield "the yields of scenarios 5 and 7 should turn back after five years"


def _equity_departures(scenarios: Scenarios, funds: Collection[str]) -> Iterator[str]:
    for name in EQUITY_FUNDS:
        if len(scenarios.ids) > 1 and name in funds and len(scenarios.series.get(name, ())) > 1:
            wealth = np.prod(1 + scenarios.series[name], axis=0)
            for high in HIGH_EQUITY:
                if wealth[high - 1] <= wealth[high]:
                    yield f"{name} should earn more in scenario {high} than in scenario {high + 1}"
