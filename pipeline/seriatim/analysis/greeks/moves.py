"""The two ways in which a worker finds what moving an input does to a chunk: tangents, and differences.

Both give totals that are keyed by segment and group. Each holds a value for every scenario (see adjoints.py),
and then the change in the separate account on the valuation date.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from seriatim.analysis.greeks.adjoints import Adjoint
from seriatim.analysis.grouping import GROUP
from seriatim.analysis.shocks import Shock, shock_rows
from seriatim.analysis.shocks.rows import numbers_read
from seriatim.errors import InputError, RunError
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.lookups import extreme_value
from seriatim.inputs.inforce.policies import Policies, policies_by_product
from seriatim.projection.model import Model, project_rows
from seriatim.projection.passes import Result
from seriatim.projection.totals import NET, Totals, TotalsByBasis, add_bases_into, add_into
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.derivatives import JUMPS, tangent_name, tangents_among
from seriatim_kernels.ir.measures import CEDED_PREFIX, YEAR_END_ACCOUNT
from seriatim_kernels.ir.rows import Floats, Indices, Rows
from seriatim_kernels.ir.tangents import Direction, with_tangents

NUDGE = 2.0**-13
"""The tangents of the inputs come from a move of this many steps: about a millionth of each, by default."""

REACH = 5
"""A jump counts if it lies within this many steps."""

FLOWS, WEIGHTS = "flows", "weights"
"""An input acts through the cash flows, and through the weights that assets and discounting give them."""


@dataclass(frozen=True)
class Move:
    """An input, which moves up by a factor or by an amount. Its derivative is given per `unit` of that."""

    shock: Shock
    unit: float
    step: float

    @classmethod
    def of(cls, given: str | Shock, step: float, basis: Basis) -> Self:
        if isinstance(given, str):
            given = Shock(given, times=2)
        if not isinstance(given, Shock) or given.to is not None or given.what == "cte_level":
            raise InputError("An input is a name, or a Shock with times= or plus=. For the CTE, give level=.")
        if given.what == "hedging.error_factor":
            raise InputError(
                "The reserve is linear in the error factor, so a sensitivity gives its derivative."
            )
        key, unfiled = given.what, replace(basis, operative_dates=None)
        rules, filed = (
            [rule for product in basis.products if (rule := numbers_read(product, each).get(key))]
            for each in (unfiled, basis)
        )
        if filed and not rules:
            raise InputError(
                f"A Greek is of the stochastic reserve, which does not read {key}. "
                "For the statutory reserve, use seriatim.sensitivities."
            )
        if given.plus is None:
            return cls(given, given.apply(1) - 1, step)
        # A rate keeps its small step even where the derivative is wanted per unit, as by plus=1.
        is_amount = key in ("starting_assets", "pimr") or any(rule.high > 1 for rule in rules)
        return cls(
            given,
            given.plus,
            10 * step * abs(given.plus) if is_amount and abs(given.plus) >= 1 else step / 10,
        )

    def by(self, steps: float) -> Shock:
        if self.shock.plus is None:
            return replace(self.shock, times=1 + steps * self.step)
        return replace(self.shock, plus=steps * self.step)

    def slight(self) -> Self:
        """Return the move with a step so small that its differences are exact, and see no jump."""
        return replace(self, step=NUDGE * self.step)

    def per(self, steps: float) -> float:
        """Return the factor that turns the change over this many steps into the derivative."""
        return self.unit / (steps * self.step)


class Tangent(NamedTuple):
    """A tangent holds what the pathwise pass needs to know of one move."""

    move: Move
    segments: Collection[str]  # The tangents of these segments' cash flows are wanted.
    models: Mapping[float, Model]  # These are on the scenarios after NUDGE and after REACH steps.
    weights: Mapping[str, Adjoint]  # These segments' own cash flows are wanted, under these weights.


class _Moved(NamedTuple):
    """A chunk after a move of some steps. It has no groups of rows if the move has rearranged them."""

    model: Model
    groups: Sequence[Policies]
    steps: float

    @classmethod
    def of(cls, tangent: Tangent, steps: float, frame: pl.DataFrame, before: Sequence[Policies]) -> Self:
        model, rows = shock_rows(tangent.models[steps], frame, [tangent.move.by(steps)])
        groups = list(model.groups(rows))
        is_alike = len(groups) == len(before) and all(
            np.array_equal(one.positions, other.positions) and one.formulas.nodes == other.formulas.nodes
            for one, other in zip(before, groups, strict=True)
        )
        return cls(model, groups if is_alike else [], steps)

    def direction(self, position: int, before: Rows, tail: Indices) -> Direction | None:
        """Return the change in one group's arrays, as if it went on in a straight line to the reach."""
        if not self.groups:
            return None
        policies = self.groups[position]
        after = self.model.rows(policies).on_scenarios(tail)
        return Direction.between(policies.formulas, before, after, REACH / self.steps)


@dataclass(frozen=True)
class Pathwise:
    """The function of a pass that projects the tangents of several moves at once, on the tail alone.

    Its bases are named by `tangent_name`. Under JUMPS are the segments that need differences.
    """

    model: Model
    adjoints: Mapping[str, Adjoint]
    tangents: Sequence[Tangent]
    minds_jumps: bool

    def __call__(self, frame: pl.DataFrame) -> Result:
        totals, groups = TotalsByBasis(), list(self.model.groups(frame))
        moved = {
            at: [_Moved.of(each, steps, frame, groups) for steps in (NUDGE, REACH)]
            for at, each in enumerate(self.tangents)
            if each.segments
        }
        for position, policies in enumerate(groups):
            parts = self.adjoints[policies.segment]
            tail = np.unique(np.concatenate([part.weights.scenarios for part in parts]))
            rows = self.model.rows(policies).on_scenarios(tail)
            directions = dict.fromkeys(range(len(self.tangents)), Direction())
            for at in (at for at in moved if policies.segment in self.tangents[at].segments):
                slight, far = (each.direction(position, rows, tail) for each in moved[at])
                # The model jumps too, as in the test of post-level profit and at a table's bands.
                if slight is None or (self.minds_jumps and (far is None or not slight.is_like(far))):
                    add_bases_into(totals, _jump(at, policies.segment))
                else:
                    directions[at] = slight
            add_bases_into(totals, self._where_finite(policies, rows, tail, directions))
        return Result(totals)

    def _where_finite(
        self, policies: Policies, rows: Rows, tail: Indices, directions: Mapping[int, Direction]
    ) -> TotalsByBasis:
        """Project the tangents. One that is infinite, as that of a square root is at 0, counts as a jump."""
        try:
            return self._project(policies, rows, tail, directions)
        except RunError:
            if len(directions) == 1:
                [at] = directions
                return self._project(policies, rows, tail, {at: Direction()}) | _jump(at, policies.segment)
        alone = (self._where_finite(policies, rows, tail, {at: each}) for at, each in directions.items())
        return {basis: totals for each in alone for basis, totals in each.items()}

    def _project(
        self, policies: Policies, rows: Rows, tail: Indices, directions: Mapping[int, Direction]
    ) -> TotalsByBasis:
        """Return the rows' derivatives by these moves, and any jumps that they came near."""
        segment, measures = policies.segment, self.model.measures(detail=False)
        # The kernel numbers only the directions that move these rows, so that other calls can reuse it.
        numbers = {at: number for number, at in enumerate(filter(directions.get, directions))}
        formulas, rows = with_tangents(policies.formulas, rows, [directions[at] for at in numbers], measures)
        of_each = [*measures, JUMPS] if self.minds_jumps else measures
        wanted = [tangent_name(number, name) for number in numbers.values() for name in of_each]
        if any(segment in self.tangents[at].weights for at in directions):
            wanted += measures
        totals: TotalsByBasis = {tangent_name(at, kind): {} for at in directions for kind in (FLOWS, WEIGHTS)}
        for group, own, own_rows in _by_group(replace(policies, formulas=formulas), rows):
            sums = project_rows(own, own_rows, len(tail), wanted) if wanted else {}
            found, key = {name: each.floats() for name, each in sums.items()}, (segment, str(group))
            for at in directions:
                flows = tangents_among(found, numbers[at]) if at in numbers else {}
                if JUMPS in flows and flows[JUMPS].any():
                    totals |= _jump(at, segment)
                weighed = _weighed(self.adjoints[segment], flows, tail, self.tangents[at].move.per(REACH))
                add_into(totals[tangent_name(at, FLOWS)], {key: weighed})
                if weights := self.tangents[at].weights.get(segment):
                    values = np.append(sum(part.applied(found, tail) for part in weights), 0)
                    add_into(totals[tangent_name(at, WEIGHTS)], {key: ExactSums.rounded(values[None])})
        return totals


@dataclass(frozen=True)
class Side:
    """The function of a pass that projects one side of a central difference, on every scenario.

    It gives the totals under NET, and each group's part of the difference under FLOWS.
    """

    model: Model
    adjoints: Mapping[str, Adjoint]  # Only these segments are projected.
    move: Move
    sign: int

    def __call__(self, frame: pl.DataFrame) -> Result:
        totals: Totals = {}
        flows: Totals = {}
        frame = self.model.in_segments(frame, self.adjoints)
        # A row that cannot move both ways takes both its steps upward.
        one_sided, every = _is_one_sided(self.model, frame, self.move), np.arange(self.model.scenarios)
        for chosen, steps in ((~one_sided, self.sign), (one_sided, self.sign + 1)):
            model, rows = shock_rows(self.model, frame.filter(chosen), [self.move.by(steps)])
            for policies in model.groups(rows):
                for group, own, own_rows in _by_group(policies, model.rows(policies)):
                    sums = project_rows(own, own_rows, model.scenarios, model.measures(detail=False))
                    sums = {name: each for name, each in sums.items() if not name.startswith(CEDED_PREFIX)}
                    add_into(totals, {(own.segment, name): each for name, each in sums.items()})
                    found = {name: each.floats() for name, each in sums.items()}
                    weighed = _weighed(self.adjoints[own.segment], found, every, self.sign)
                    add_into(flows, {(own.segment, str(group)): weighed})
        return Result({NET: totals, FLOWS: flows})


def _is_one_sided(model: Model, frame: pl.DataFrame, move: Move) -> np.ndarray:
    """Return whether each row's input is at an end of its range, or may be at the start of a table's band."""
    key, found = move.shock.what, np.zeros(len(frame), bool)
    banded = {
        each.column for plan in model.basis.plans for table in plan.tables.values() for each in table.keys
    }
    for policies in policies_by_product(frame, model.basis, model.rates):
        if rule := policies.formulas.inputs.get(key):
            least, most = (extreme_value(policies, key, pick) for pick in (np.fmin, np.fmax))
            is_held = (move.by(-1).apply(least) < rule.low) | (move.by(NUDGE).apply(most) > rule.high)
            found[policies.positions] = is_held | (key.replace(".", "_") in banded)
    return found


def _jump(at: int, segment: str) -> TotalsByBasis:
    return {tangent_name(at, JUMPS): {(segment, JUMPS): ExactSums.of(1)}}


def _weighed(adjoint: Adjoint, totals: Mapping[str, Floats], projected: Indices, scale: float) -> ExactSums:
    account = totals[YEAR_END_ACCOUNT][0, 0] if totals else 0
    values = np.append(sum(part.applied(totals, projected) for part in adjoint), account)
    return ExactSums.rounded(scale * values[None])


def _by_group(policies: Policies, rows: Rows) -> Iterator[tuple[int, Policies, Rows]]:
    """Yield each group's position, policies and arrays. The rows of a group lie together."""
    codes = policies.frame[GROUP].to_numpy() if GROUP in policies.batch.columns else np.zeros(rows.count, int)
    for chosen in np.split(np.arange(rows.count), np.flatnonzero(np.diff(codes)) + 1):
        yield codes[chosen[0]], policies.take(chosen), rows.take(chosen)
