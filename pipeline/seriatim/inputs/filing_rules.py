"""Check those of the Valuation Manual's rules that can be checked before anything is projected.

An exploratory run may use defaults, but a filed reserve may not rest on a default that lowers it. The
rules on each policy's net premium reserve are in `net_premium_rules`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from seriatim.inputs.basis import Basis, Plan, Rates
from seriatim.inputs.inforce.cohorts import LOCKED_RATE, lacks_locked_rate
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.lookups import extreme_value
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.inforce.violations import Violation, list_broken
from seriatim.inputs.net_premium_rules import NetPremiumRules, given_reserves, is_term, is_whole_life
from seriatim.inputs.segments import NPR_INTEREST, SegmentBasis, filing_key, filing_standard
from seriatim.inputs.statutory_rules import formula_violations
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.products import BUILT_IN, return_of_premium_term
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

SHOCK_LAPSE_RATE = 0.3  # Above this annual rate, it matters when in the year the lapses happen.
LEAST_HEDGE_MARGIN = 0.015

_BUSINESS = {"term": "term insurance", "ulsg": "a secondary guarantee", "other": "permanent insurance"}
_EXPENSES = {
    "maintenance_expense": "write the fully allocated cost of a policy for a year, or 0",
    "expense_inflation": "write its annual rate, or 0",
    "fund_expense": "write the annual share of the account that the fund's manager takes, or 0",
    "index.option_budget": "write the cost of a year's options as a share of the account, or 0",
}


class FilingRules:
    """The rules check the in-force batch by batch, and gather the problems of its plans and segments."""

    def __init__(self, valuation: Valuation, basis: Basis, rates: Rates) -> None:
        self._valuation, self._basis = valuation, basis
        self._segments = defaultdict(Segment, valuation.segments)
        self._filed: set[str] = set()
        self._problems: dict[str, set[str]] = defaultdict(set)  # Each maps to the places that share it.
        self._net_premiums = NetPremiumRules(valuation, basis, rates, self._note)
        self._has_guarantee = False
        self._ulsg_plans_without_guarantee: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the inputs, which `merge` does not read, so that a worker sends back little."""
        inputs = ("_valuation", "_basis", "_segments")
        return {name: value for name, value in vars(self).items() if name not in inputs}

    def merge(self, later: "FilingRules") -> None:
        """Add what the rules found in later rows."""
        self._filed |= later._filed
        self._has_guarantee |= later._has_guarantee
        self._ulsg_plans_without_guarantee |= later._ulsg_plans_without_guarantee
        self._net_premiums.merge(later._net_premiums)
        for problem, places in later._problems.items():
            self._note(problem, *places)

    @list_broken
    def violations(self, policies: Policies) -> Iterator[Violation]:
        """Return the rules that these rows break, and note what is wrong with their plans and segments."""
        in_force = policies.numbers["policy_count"] > 0
        for group in policies.classification.values:
            segment = self._segments[group.segment]
            facts = STANDARDS[segment.standard or policies.formulas.standard]
            if not (filing_standard(segment) or (self._valuation.statutory and facts.filing_keys)):
                continue
            self._filed.add(group.segment)
            if len(rows := policies.where(in_force & policies.classification.where(group.__eq__))):
                own, plan = policies.take(rows), self._basis.plans[group.plan]
                for problem in (*self._missing_keys(own, plan, segment), *self._disallowed_values(own)):
                    self._note(problem, f"plans.{plan.name}")
                for problem in self._wrong_category(own, plan, segment):
                    self._note(problem, f"segments.{group.segment}")
                for problem in self._lacking_parts(own, segment, facts):
                    self._note(problem, f"plans.{plan.name}")
        yield from formula_violations(policies, self._valuation)
        yield from self._net_premiums.violations(policies, in_force)

    def problems(self, ceding: Collection[str]) -> Iterator[str]:
        """Yield what is wrong with the plans and segments, once every row has shown which are `ceding`."""
        for problem, places in self._problems.items():
            yield f"{', '.join(sorted(places))}: {problem}" if places else problem
        for name in sorted(self._ulsg_plans_without_guarantee) if self._has_guarantee else ():
            yield (
                f"plans.{name} has no secondary guarantee, so it cannot be netted with the policies that do; "
                'give it a segment with reserving_category = "other" (VM-20 section 2.A)'
            )
        for name in sorted(ceding) if self._valuation.statutory else ():
            given = self._segments[name].model_dump(exclude_none=True)
            for key in given:
                if (gross := f"gross_{key}") in Segment.model_fields and gross not in given:
                    yield f"segments.{name}.{gross} is required for the statutory reserve, as it has a treaty"
        for name in sorted(self._filed):
            yield from (f"segments.{name}.{each}" for each in self._segment_problems(self._segments[name]))
        yield from self._net_premiums.problems()

    def _note(self, problem: str, *places: str) -> None:
        self._problems[problem].update(places)

    def _segment_problems(self, segment: Segment) -> Iterator[str]:
        if segment.deterministic_exclusion and (category := segment.reserving_category) in ("term", "ulsg"):
            yield f"deterministic_exclusion is not open to {_BUSINESS[category]} (VM-20 section 6.B.1)"
        yield from borrowing_problems(segment)
        if segment.deterministic_exclusion is True and segment.stochastic_exclusion == "documented":
            return  # No modelled reserve counts, so neither do the settings below.
        ladder = segment.bonds.ladder if segment.bonds else ()
        if ladder and self._valuation.statutory and not self._valuation.naic_tables:
            yield (
                "bonds need [naic_tables] for the statutory reserve, which bears the prescribed default "
                "costs and reinvestment guardrail (VM-20 sections 9.F and 7.E.1.g); name the tables, and "
                "give each rung a pbr_rating"
            )
        elif terms := [
            str(rung.years) for rung in ladder if rung.long_term_spread is None and not rung.pbr_rating
        ]:
            yield (
                f"bonds.ladder: long_term_spread is required for a filed reserve, in the rungs of "
                f"{', '.join(terms)} years; write the prescribed spread that today's grades to"
            )
        if self._valuation.projection_years and (key := filing_key(segment) or "statutory"):
            yield (
                f"{key} asks for a filed reserve, which is projected until no "
                'obligations remain: remove projection_years, and give short scenarios extend = "flat"'
            )
        if segment.reserving_category and self._valuation.deterministic_scenarios is None:
            yield (
                "reserving_category asks for the minimum reserve, which needs the deterministic reserve: "
                "give the NAIC's 16 scenarios as path under [deterministic_scenarios]"
            )

    def _missing_keys(self, policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
        """Yield a problem for each key that was left out, and whose default could lower the reserve."""
        formulas = policies.formulas
        required = {key: hint for key, hint in _EXPENSES.items() if key in formulas.inputs}
        if "mortality_margin" in formulas.left_out:
            required["mortality_margin"] = 'write { table = "..." }, or false to add none'
        if "improvement" in formulas.left_out and formulas.with_role("lifetime income"):
            required["improvement"] = "an income costs more as lives lengthen, so write its table, or false"
        if lacks_locked_rate(policies).any():
            required[LOCKED_RATE] = f"withdrawals may have begun, so add the column {column_of(LOCKED_RATE)}"
        for key in _segment_under_way(policies):
            required[key] = f"the year's credit depends on it, so add the column {column_of(key)}"
        if "joint.future_scale" in formulas.inputs and "improvement.future_scale" in plan.values:
            required["joint.future_scale"] = "name the second life's own table"
        for key, rule in formulas.inputs.items():
            if rule.same_as == "mortality_table":
                required[key] = "name the contract's own table, so that it does not follow assumed mortality"
            if rule.issue_age and rule.same_as and not formulas.inputs[rule.same_as].issue_age:
                required[key] = "name the second life's own table"
            if rule.role == "guaranteed premium rates" and NPR_INTEREST in formulas.inputs:
                required[key] = "name the table of the contract's highest premiums"
            if key == "npr.guaranteed_coi_multiplier":
                required[key] = "write the most that the contract may charge, with its other guaranteed terms"
            if rule.role == "benefit base" and (policies.numbers["_duration"] > 12).any():
                required[key] = f"it may have grown since issue, so add the column {column_of(key)}"
        if segment.reserving_category and "lapse_timing" in formulas.inputs:
            rates = (extreme_value(policies, key, np.fmax) for key in formulas.with_role("lapse rate"))
            if any((rate > SHOCK_LAPSE_RATE).any() for rate in rates):
                required["lapse_timing"] = (
                    f"a lapse rate is over {SHOCK_LAPSE_RATE:.0%}, so say when in the year lapses happen: "
                    '"monthly", "premium_due" or "year_end"'
                )
        written = {*plan.values, *plan.features, *plan.declined, *policies.batch.columns}
        for key, hint in required.items():
            if key not in written:
                yield f"{key} is required for a filed reserve; {hint}"

    def _lacking_parts(self, policies: Policies, segment: Segment, facts: StandardFacts) -> Iterator[str]:
        """Yield what the standard needs of a plan, even in a segment that has yet to name its category."""
        if facts.has_deterministic_reserve and not segment.reserving_category:
            has_own = NPR_INTEREST in policies.numbers or not np.isnan(given_reserves(policies)).all()
            if not has_own:
                yield "the minimum reserve needs npr, or else the in-force column net_premium_reserve"
            if self._valuation.deterministic_scenarios is None:
                yield "the minimum reserve needs the NAIC's 16 scenarios, under [deterministic_scenarios]"
        key = "index.hedge_margin"
        is_hedged = facts.excludes_to_formula and key in policies.numbers
        if is_hedged and (extreme_value(policies, key, np.fmin) < LEAST_HEDGE_MARGIN).any():
            yield f"{key} must be at least {LEAST_HEDGE_MARGIN} for a filed reserve (VM-22 section 4.A.4.b)"

    def _disallowed_values(self, policies: Policies) -> Iterator[str]:
        formulas, values = policies.formulas, policies.numbers
        for key in formulas.with_role("keep post-level profit"):
            if (values[key] > 0).any():
                yield (
                    f"{key} must be false for a filed reserve, which counts no profit after the level period "
                    "(VM-20 section 9.D.6)"
                )
        if (
            "expense_inflation" in values
            and (extreme_value(policies, "expense_inflation", np.fmin) < 0).any()
        ):
            yield "expense_inflation cannot be negative for a filed reserve, which assumes no fall in costs"
        if "mortality_margin.table" in values and STANDARDS[formulas.standard].insures_lives:
            is_negative = extreme_value(policies, "mortality_margin.table", np.fmin) < 0
            names = policies.categoricals["mortality_margin.table"].map(
                lambda name: f" {name}" if name else ""
            )
            for name in names.take(policies.where(is_negative)).values if is_negative.any() else ():
                yield (
                    f"mortality_margin.table{name} has negative rates, but the margin of life insurance "
                    "must raise mortality (VM-20 section 9.C.6)"
                )

    def _wrong_category(self, policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
        formulas, category = policies.formulas, segment.reserving_category
        # A user's own product may be any kind of business, unless its formulas show which.
        is_built_in = formulas.name in BUILT_IN and formulas.has_cover
        asked = STANDARDS[filing_standard(segment) or segment.standard or formulas.standard]
        own = STANDARDS[formulas.standard]
        is_variable = asked.excludes_to_formula and not own.excludes_to_formula
        if is_built_in and (own.insures_lives != asked.insures_lives or is_variable):
            reserve = str(asked.filed_figure).replace("_", " ")
            yield f"{asked.title}'s {reserve} does not apply to {formulas.name}; move plan {plan.name} out"
            return
        if not category:
            return
        needed = []
        if formulas.with_role("secondary guarantee"):
            self._has_guarantee, needed = True, ["ulsg"]
        elif is_term(formulas) or formulas.name == return_of_premium_term.name:
            for_life = is_whole_life(policies)
            needed += ["term"] if not for_life.all() else []
            needed += ["other"] if for_life.any() else []
        elif is_built_in and category == "ulsg":
            self._ulsg_plans_without_guarantee.add(plan.name)
        elif is_built_in:
            needed = ["other"]
        for right in needed:
            if right != category:
                yield (
                    f"reserving_category must be {right} for plan {plan.name}, which has {_BUSINESS[right]}; "
                    "give each category a segment of its own (VM-20 section 2.A)"
                )


def borrowing_problems(segment: Segment | SegmentBasis) -> Iterator[str]:
    if segment.borrowing_spread is not None and segment.borrowing_spread < segment.spread:
        yield (
            f"borrowing_spread is {segment.borrowing_spread:g}, but a filed reserve cannot borrow for "
            f"less than it reinvests at (VM-20 section 7.E.2); write at least {segment.spread:g}"
        )


def _segment_under_way(policies: Policies) -> list[str]:
    """Return the keys that say how the index has moved for the segments in force."""
    inputs, values = policies.formulas.inputs, policies.numbers
    if "index.growth" not in inputs or not (values["_duration"] > 0).any():
        return []
    sums = [key for key in inputs if "sum_so_far" in key] if values["index.method"].any() else []
    return sums[1:] if "segments" in policies.formulas.features else ["index.growth", *sums]
