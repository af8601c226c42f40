"""What the Valuation Manual asks of the plans and policies behind a filed figure.

An exploratory run may use defaults. A filed figure may not rest on one that lowers it.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.categoricals import Floats
from seriatim.inputs.inforce.policies import LISTED, Policies
from seriatim.inputs.inforce.rules import Violation
from seriatim.inputs.net_premium_rules import NetPremiumRules, is_term, is_whole_life
from seriatim.inputs.plans import Plan
from seriatim.inputs.segments import is_filed
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.products import BUILT_IN

SHOCK_LAPSE_RATE = 0.3
"""Above this annual rate, the reserve depends materially on when in the year the lapses happen."""


_ASSUMPTIONS = {
    "maintenance_expense": "write the fully allocated cost of a policy for a year, or 0",
    "expense_inflation": "write its annual rate, or 0",
    "fund_expense": "write the annual share of the account that the fund's manager takes, or 0",
}

_REQUIRED = "is required for a filed reserve"


class FilingRules:
    def __init__(self, valuation: Valuation, basis: Basis, rates: Rates) -> None:
        self._valuation, self._basis, self._rates = valuation, basis, rates
        self._net_premiums = NetPremiumRules(valuation, basis, rates)
        self._places: dict[str, set[str]] = defaultdict(set)
        """For each problem, the plans or segments that have it."""
        self._has_ulsg = False
        self._without_guarantee: set[str] = set()
        """The plans in the ULSG category whose built-in product has no secondary guarantee."""

    def violations(self, policies: Policies) -> list[Violation]:
        """Return the rules that these rows break, and note what is wrong with their plans and segments."""
        in_force = policies.numbers["policy_count"] > 0
        for member in policies.members.values:
            segment = self._valuation.segments.get(member.segment, Segment())
            if not is_filed(segment):
                continue
            if len(rows := policies.where(in_force & policies.members.where(member.__eq__))):
                own, plan = policies.take(rows), self._basis.plans[member.plan]
                for problem in (*_unwritten(own, plan, segment), *_disallowed(own, self._basis, self._rates)):
                    self._places[problem].add(f"plans.{plan.name}")
                for problem in self._misplaced(own, plan, segment):
                    self._places[problem].add(f"segments.{member.segment}")
        return self._net_premiums.violations(policies)

    def problems(self) -> list[str]:
        """Return what is wrong with the plans and segments, once every row has been seen."""
        problems = [f"{', '.join(sorted(places))}: {problem}" for problem, places in self._places.items()]
        if self._has_ulsg:
            problems += [
                f"plans.{name} has no secondary guarantee, so it cannot be netted with the policies that do; "
                'give it a segment with reserving_category = "other" (VM-20 section 2.A)'
                for name in sorted(self._without_guarantee)
            ]
        return [*problems, *self._net_premiums.problems()]

    def _misplaced(self, policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
        """Yield the problems of a plan whose policies do not belong under their segment's rules."""
        formulas, category = policies.formulas, segment.reserving_category
        is_built_in = formulas.name in BUILT_IN and formulas.has_cover
        if is_built_in and (formulas.standard == "vm20") != bool(category):
            asked = "VM-20's minimum" if category else "VM-21's aggregate"
            yield f"{asked} reserve does not apply to {formulas.name}; move plan {plan.name} out"
            return
        if not category:
            return
        needed = []
        if "shadow" in formulas.features:
            self._has_ulsg, needed = True, ["ulsg"]
        elif is_term(formulas):
            for_life = is_whole_life(policies)
            needed = ["term"] * bool((~for_life).any()) + ["other"] * bool(for_life.any())
        elif is_built_in and category == "ulsg":
            self._without_guarantee.add(plan.name)
        elif is_built_in:
            needed = ["other"]
        kinds = {"term": "term insurance", "ulsg": "a secondary guarantee", "other": "permanent insurance"}
        for right in needed:
            if right != category:
                yield (
                    f"reserving_category must be {right} for plan {plan.name}, which has {kinds[right]}; "
                    "give each category a segment of its own (VM-20 section 2.A)"
                )


def _unwritten(policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
    """Yield a problem for each key that was left out, and whose default could lower the reserve."""
    formulas = policies.formulas
    written = {*plan.values, *plan.features, *plan.declined, *policies.batch.columns}
    required = {key: hint for key, hint in _ASSUMPTIONS.items() if key in formulas.inputs}
    if "mortality_margin" in formulas.left_out:
        required["mortality_margin"] = 'write { table = "..." }, or false to add none'
    if "improvement" in formulas.left_out and ("glwb" in formulas.features or "payment" in formulas.inputs):
        required["improvement"] = "an income costs more as lives lengthen, so write its table, or false"
    for key, rule in formulas.inputs.items():
        if rule.same_as == "mortality_table":
            required[key] = "name the contract's own table, so that it does not follow the assumed mortality"
    if {"npr", "post_level"} <= formulas.features.keys():
        required["post_level.guaranteed_premium_rates"] = "name the table of the contract's highest premiums"
    for rider in ("ratchet", "rollup"):
        if rider in formulas.features and (policies.numbers["_duration"] > 12).any():
            required[f"{rider}.base"] = f"it may have grown since issue, so add the column {rider}_base"
    if segment.reserving_category and "lapse_timing" in formulas.inputs:
        rates = [key for key in formulas.inputs if key.rpartition(".")[2] == "lapse_rate"]
        if any((_highest(policies, plan, key) > SHOCK_LAPSE_RATE).any() for key in rates):
            required["lapse_timing"] = (
                f"a lapse rate is over {SHOCK_LAPSE_RATE:.0%}, so say when in the year lapses happen: "
                '"monthly", "premium_due" or "year_end"'
            )
    for key, hint in required.items():
        if key not in written:
            yield f"{key} {_REQUIRED}; {hint}"


def _disallowed(policies: Policies, basis: Basis, rates: Rates) -> Iterator[str]:
    """Yield a problem for each written value that the Manual does not accept."""
    none = np.array(0.0)
    if (policies.numbers.get("post_level.keep_profit", none) > 0).any():
        yield (
            "post_level.keep_profit must be false for a filed reserve, which counts no profit after the "
            "level period (VM-20 section 9.D.6)"
        )
    if (policies.numbers.get("expense_inflation", none) < 0).any():
        yield "expense_inflation cannot be negative for a filed reserve, which assumes no fall in expenses"
    margins = policies.numbers.get("mortality_margin.table", np.array(np.nan))
    for position, name in enumerate(basis.age_tables):
        is_negative = (rates.get(AGE_TABLES + name, none) < 0).any()
        if policies.formulas.standard == "vm20" and is_negative and (margins == position).any():
            yield (
                f"mortality_margin.table {name} has negative rates, but the margin of life insurance must "
                "raise mortality (VM-20 section 9.C.6)"
            )


def _highest(policies: Policies, plan: Plan, key: str) -> Floats:
    """Return each row's value, which for the plan's list is the highest in it."""
    listed, values = plan.values.get(key), policies.numbers[key]
    return np.where(values == LISTED, max(listed), values) if isinstance(listed, tuple) else values
