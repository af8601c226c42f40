"""The Valuation Manual's rules for the segments, plans and policies behind a filed reserve.

These are the rules that can be checked before anything is projected. An exploratory run may use defaults,
but a filed reserve may not rest on a default that lowers it.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from seriatim.inputs.basis import AGE_TABLES, Basis, Plan, Rates
from seriatim.inputs.inforce.categoricals import Floats
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.policies import LISTED, Policies
from seriatim.inputs.inforce.rules import Violation
from seriatim.inputs.net_premium_rules import NPR_INTEREST, NetPremiumRules, is_term, is_whole_life
from seriatim.inputs.segments import SegmentBasis, filing_standard
from seriatim.inputs.valuation import Category, Segment, Valuation
from seriatim_kernels.products import BUILT_IN
from seriatim_kernels.reserves.standards import STANDARDS

SHOCK_LAPSE_RATE = 0.3
"""Above this annual rate, the reserve depends materially on when in the year the lapses happen."""

_BUSINESS = {"term": "term insurance", "ulsg": "a secondary guarantee", "other": "permanent insurance"}
_EXPENSES = {
    "maintenance_expense": "write the fully allocated cost of a policy for a year, or 0",
    "expense_inflation": "write its annual rate, or 0",
    "fund_expense": "write the annual share of the account that the fund's manager takes, or 0",
}


class FilingRules:
    """Checks the in-force batch by batch, and gathers the problems of its plans and segments."""

    def __init__(self, valuation: Valuation, basis: Basis, rates: Rates) -> None:
        self._valuation, self._basis, self._rates = valuation, basis, rates
        self._net_premiums = NetPremiumRules(valuation, basis, rates)
        self._filed: dict[str, Segment] = {}
        self._places_by_problem: dict[str, set[str]] = defaultdict(set)
        self._has_guarantee = False
        self._ulsg_plans_without_guarantee: set[str] = set()

    def violations(self, policies: Policies) -> list[Violation]:
        """Return the rules that these rows break, and note what is wrong with their plans and segments."""
        in_force = policies.numbers["policy_count"] > 0
        for member in policies.members.values:
            segment = self._valuation.segments.get(member.segment, Segment())
            if not filing_standard(segment):
                continue
            self._filed[member.segment] = segment
            if len(rows := policies.where(in_force & policies.members.where(member.__eq__))):
                own, plan = policies.take(rows), self._basis.plans[member.plan]
                for problem in (*_missing_keys(own, plan, segment), *self._disallowed_values(own)):
                    self._places_by_problem[problem].add(f"plans.{plan.name}")
                for problem in self._wrong_category(own, plan, segment):
                    self._places_by_problem[problem].add(f"segments.{member.segment}")
        return self._net_premiums.violations(policies)

    def problems(self) -> list[str]:
        """Return what is wrong with the plans and segments, once every row has been seen."""
        problems = [f"{', '.join(sorted(at))}: {problem}" for problem, at in self._places_by_problem.items()]
        if self._has_guarantee:
            problems += [
                f"plans.{name} has no secondary guarantee, so it cannot be netted with the policies that do; "
                'give it a segment with reserving_category = "other" (VM-20 section 2.A)'
                for name in sorted(self._ulsg_plans_without_guarantee)
            ]
        for name, segment in sorted(self._filed.items()):
            problems += [f"segments.{name}.{each}" for each in _segment_problems(segment, self._valuation)]
        return problems + self._net_premiums.problems()

    def _wrong_category(self, policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
        """Yield the problems of a plan whose policies do not belong under their segment's rules."""
        formulas, category = policies.formulas, segment.reserving_category
        # A user's own product may be any kind of business, unless its formulas show which.
        is_built_in = formulas.name in BUILT_IN and formulas.has_cover
        asked = STANDARDS[filing_standard(segment) or formulas.standard]
        if is_built_in and STANDARDS[formulas.standard].insures_lives != asked.insures_lives:
            reserve = str(asked.filed_figure).replace("_", " ")
            yield f"{asked.title}'s {reserve} does not apply to {formulas.name}; move plan {plan.name} out"
            return
        if not category:
            return
        needed: list[Category] = []
        if formulas.with_role("secondary guarantee"):
            self._has_guarantee, needed = True, ["ulsg"]
        elif is_term(formulas):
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

    def _disallowed_values(self, policies: Policies) -> Iterator[str]:
        """Yield a problem for each written value that the Manual does not accept."""
        formulas, values, zero = policies.formulas, policies.numbers, np.array(0.0)
        for key in formulas.with_role("keep post-level profit"):
            if (values[key] > 0).any():
                yield (
                    f"{key} must be false for a filed reserve, which counts no profit after the level period "
                    "(VM-20 section 9.D.6)"
                )
        if (values.get("expense_inflation", zero) < 0).any():
            yield "expense_inflation cannot be negative for a filed reserve, which assumes no fall in costs"
        if "mortality_margin.table" in values and STANDARDS[formulas.standard].insures_lives:
            for position, name in enumerate(self._basis.age_tables):
                is_negative = (self._rates.get(AGE_TABLES + name, zero) < 0).any()
                if is_negative and (values["mortality_margin.table"] == position).any():
                    yield (
                        f"mortality_margin.table {name} has negative rates, but the margin of life insurance "
                        "must raise mortality (VM-20 section 9.C.6)"
                    )


def borrowing_problems(segment: Segment | SegmentBasis) -> Iterator[str]:
    """Yield a problem if a filed segment borrows for less than it earns."""
    if segment.borrowing_spread is not None and segment.borrowing_spread < segment.spread:
        yield (
            f"borrowing_spread is {segment.borrowing_spread:g}, but a filed reserve cannot borrow for "
            f"less than it reinvests at (VM-20 section 7.E.2); write at least {segment.spread:g}"
        )


def _segment_problems(segment: Segment, valuation: Valuation) -> Iterator[str]:
    """Yield a problem for each setting that a filed segment lacks, or may not have."""
    if segment.deterministic_exclusion and (category := segment.reserving_category) in ("term", "ulsg"):
        yield f"deterministic_exclusion is not open to {_BUSINESS[category]} (VM-20 section 6.B.1)"
    yield from borrowing_problems(segment)
    if segment.deterministic_exclusion and segment.stochastic_exclusion == "documented":
        return  # No modelled reserve counts, so neither do the settings below.
    ladder = segment.bonds.ladder if segment.bonds else ()
    if terms := [str(rung.years) for rung in ladder if rung.long_term_spread is None]:
        yield (
            f"bonds.ladder: long_term_spread is required for a filed reserve, in the rungs of "
            f"{', '.join(terms)} years; write the prescribed spread that today's grades to"
        )
    if valuation.projection_years and (standard := filing_standard(segment)):
        yield (
            f"{STANDARDS[standard].filing_key} asks for a filed reserve, which is projected until no "
            'obligations remain: remove projection_years, and give short scenarios extend = "flat"'
        )
    if segment.reserving_category and valuation.deterministic_scenarios is None:
        yield (
            "reserving_category asks for the minimum reserve, which needs the deterministic reserve: "
            "give the NAIC's 16 scenarios as path under [deterministic_scenarios]"
        )


def _missing_keys(policies: Policies, plan: Plan, segment: Segment) -> Iterator[str]:
    """Yield a problem for each key that was left out, and whose default could lower the reserve."""
    formulas = policies.formulas
    required = {key: hint for key, hint in _EXPENSES.items() if key in formulas.inputs}
    if "mortality_margin" in formulas.left_out:
        required["mortality_margin"] = 'write { table = "..." }, or false to add none'
    if "improvement" in formulas.left_out and formulas.with_role("lifetime income"):
        required["improvement"] = "an income costs more as lives lengthen, so write its table, or false"
    for key, rule in formulas.inputs.items():
        if rule.same_as == "mortality_table":
            required[key] = "name the contract's own table, so that it does not follow the assumed mortality"
        if rule.role == "guaranteed premium rates" and NPR_INTEREST in formulas.inputs:
            required[key] = "name the table of the contract's highest premiums"
        if rule.role == "benefit base" and (policies.numbers["_duration"] > 12).any():
            required[key] = f"it may have grown since issue, so add the column {column_of(key)}"
    if segment.reserving_category and "lapse_timing" in formulas.inputs:
        rates = (_highest(policies, plan, key) for key in formulas.with_role("lapse rate"))
        if any((rate > SHOCK_LAPSE_RATE).any() for rate in rates):
            required["lapse_timing"] = (
                f"a lapse rate is over {SHOCK_LAPSE_RATE:.0%}, so say when in the year lapses happen: "
                '"monthly", "premium_due" or "year_end"'
            )
    written = {*plan.values, *plan.features, *plan.declined, *policies.batch.columns}
    for key, hint in required.items():
        if key not in written:
            yield f"{key} is required for a filed reserve; {hint}"


def _highest(policies: Policies, plan: Plan, key: str) -> Floats:
    """Return each row's value of a key, or the highest in its plan's list by policy year."""
    listed, values = plan.values.get(key), policies.numbers[key]
    return np.where(values == LISTED, max(listed), values) if isinstance(listed, tuple) else values
