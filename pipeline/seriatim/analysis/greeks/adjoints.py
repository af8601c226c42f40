"""The derivative of a segment's CTE, by its totals and by its assets, from the reserve's own functions.

Each derivative is held as a value for every scenario, whose mean is the derivative and whose spread gives its
standard error. Such values add up over policies, groups and segments.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.model import Weights
from seriatim.runs.run import Run
from seriatim.standards.assets import general_account
from seriatim.standards.reserves import reserves_of, share_of_tail
from seriatim_kernels.assets.other_assets import WithLoans
from seriatim_kernels.ir.measures import YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import Floats, Indices
from seriatim_kernels.reserves.cte import tail_shares
from seriatim_kernels.reserves.scenario_reserves import ScenarioReserves

MORE_ASSETS = 1e-6
"""The effect of starting assets is found by adding this share of the reserve to them."""

SMOOTH = 1e-4
"""A weight that a slight move changes by more than this share has switched, as to another worst year."""


@dataclass(frozen=True)
class TailWeights:
    """Weights on the scenarios of one tail, worst first, with each scenario's share of that tail."""

    weights: Weights
    shares: Floats
    probabilities: Floats  # These are for all the scenarios.

    def applied(self, totals: Mapping[str, Floats], projected: Indices) -> Floats:
        """Return the weighted sum, by scenario, of some totals that are on the `projected` scenarios."""
        terms, columns = np.zeros(len(self.shares)), np.searchsorted(projected, self.weights.scenarios)
        for measure in sorted(self.weights.by_measure.keys() & totals.keys()):
            weights, amounts = self.weights.by_measure[measure], totals[measure]
            amounts = amounts[: len(weights)].take(columns, axis=1, mode="clip")  # One column may fit all.
            terms += np.einsum("ts,ts->s", weights[: len(amounts)], amounts)
        return self.by_scenario(terms)

    def by_scenario(self, terms: Floats) -> Floats:
        """Return values whose mean is the sum of the terms.

        Which scenarios are in the tail is itself random. So, as in the standard error of a CTE, each counts
        by how far it lies from those at the tail's edge (Hong and Liu, 2009).
        """
        edge = slice(-math.isqrt(len(terms)), None)
        at_edge, tail = terms[edge].sum() / self.shares[edge].sum(), self.weights.scenarios
        values = np.full(len(self.probabilities), at_edge)
        values[tail] += (terms - at_edge * self.shares) / self.probabilities[tail]
        return values

    def scaled(self, factor: float, on_opening_account: float = 0) -> "TailWeights":
        """Return the weights times a factor, and with more on the separate account at the valuation date."""
        by_measure = {measure: factor * each for measure, each in self.weights.by_measure.items()}
        by_measure[YEAR_END_ACCOUNT][:1] += on_opening_account * self.shares
        return replace(self, weights=Weights(self.weights.scenarios, by_measure))


Adjoint = Sequence[TailWeights]
"""A figure changes with the totals by the sum of these parts."""


class SegmentTail:
    """One segment's CTE at some level, with the workings of each run that it blends."""

    def __init__(self, run: Run, name: str, level: float) -> None:
        self._record, self._name, self._level = run.record, name, level
        self._segment = run.manifest.segments[name]
        self._reserves = self._reserves_on(self._segment, run.record.scenarios)

    @property
    def is_exact(self) -> bool:
        """Return whether the adjoint and the direct effect are exact. They miss netting, and some loans."""
        segment = self._segment
        if segment.has_loans and segment.facts.holds_assets and not segment.netting_group:
            return not isinstance(general_account(segment, self._record.scenarios), WithLoans)
        return not segment.netting_group

    def adjoint(self) -> Adjoint:
        """Return the derivative of the CTE by the segment's totals, with solved assets solved again.

        It is made of the weights of contributions on given assets, which are exact. To those it adds what
        more assets would do, since contributions only share out the assets that there are.
        """
        parts, segment = [], self._segment
        for share, own in self._reserves.runs(self._level):
            given, carried = replace(segment, starting_assets=own.starting_assets), 0.0
            if segment.starting_assets is None and segment.facts.holds_assets:
                # Solved assets are the reserve less the separate account, and they move the reserve in turn.
                more = MORE_ASSETS * (float(abs(own.by_scenario).max()) or 1)
                richer = replace(segment, starting_assets=own.starting_assets + more)
                other = self._counterpart(own, self._reserves_on(richer, self._record.scenarios))
                effect, on_reserve = (
                    (other.own_tail(level).cte - own.own_tail(level).cte) / more
                    for level in (self._level, segment.facts.level)
                )
                carried = share * effect / (1 - on_reserve) if abs(effect) > 1e-8 else 0.0
            if self._level == segment.facts.level or not carried:
                parts.append(self._weights(given, own, self._level).scaled(share + carried, -carried))
            else:
                parts.append(self._weights(given, own, self._level).scaled(share))
                parts.append(self._weights(given, own, segment.facts.level).scaled(carried, -carried))
        return parts

    def direct_effect(
        self, segment: SegmentBasis, scenarios: Scenarios, scale: float
    ) -> tuple[Floats, Adjoint]:
        """Return `scale` times what a slight move in assets or scenarios does to the CTE on the same totals.

        With it come the changes in the weights of the policies' contributions, which say whose it is.
        """
        effect, parts = np.zeros(len(scenarios.ids)), []
        for share, own, moved in self._runs_beside(self._reserves_on(segment, scenarios)):
            # As for contributions, assets count as given at any level but that for which they were solved.
            is_solved = self._segment.starting_assets is None and self._level == segment.facts.level
            basis = (
                self._segment if is_solved else replace(self._segment, starting_assets=own.starting_assets)
            )
            before = self._weights(basis, own, self._level)
            after = self._weights(basis, replace(moved, by_scenario=own.by_scenario), self._level).weights
            change = (moved.by_scenario - own.by_scenario)[after.scenarios]
            effect += before.by_scenario(share * scale * before.shares * change)

            changes = {}
            for measure, old in before.weights.by_measure.items():
                change = after.by_measure[measure] - old
                changes[measure] = np.where(abs(change) < SMOOTH * abs(old).max(axis=0, initial=0), change, 0)
            # Every scenario has the same opening account, so its weight is shared among them evenly.
            opening = (
                after.by_measure[YEAR_END_ACCOUNT][:1].sum()
                - before.weights.by_measure[YEAR_END_ACCOUNT][:1].sum()
            )
            changes[YEAR_END_ACCOUNT][:1] = opening * before.shares
            parts.append(replace(before, weights=Weights(after.scenarios, changes)).scaled(share * scale))
        return effect, parts

    def _reserves_on(self, segment: SegmentBasis, scenarios: Scenarios) -> ScenarioReserves:
        return reserves_of(self._name, segment, self._record.totals, scenarios)

    def _runs_beside(
        self, moved: ScenarioReserves
    ) -> Iterator[tuple[float, ScenarioReserves, ScenarioReserves]]:
        return (
            (share, own, self._counterpart(own, moved)) for share, own in self._reserves.runs(self._level)
        )

    def _counterpart(self, own: ScenarioReserves, moved: ScenarioReserves) -> ScenarioReserves:
        return moved if own is self._reserves else moved.adjusted or moved

    def _weights(self, segment: SegmentBasis, own: ScenarioReserves, level: float) -> TailWeights:
        weights, _ = share_of_tail(segment, replace(own, adjusted=None), level)
        _, shares = tail_shares(own.by_scenario, level, own.sample)
        return TailWeights(weights, shares, own.sample.probabilities(len(own.by_scenario)))
