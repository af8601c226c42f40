"""Check those of the Valuation Manual's rules that can be checked before anything is projected.

An exploratory run may use defaults, but a filed reserve may not rest on a default that lowers it. Each
policy's net premium reserve must have one source: `npr` where term's formula fits, or else a given amount.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np

from seriatim.inputs.basis import EPOCH, Basis, Plan, Rates
from seriatim.inputs.inforce.categoricals import Floats, Mask
from seriatim.inputs.inforce.cohorts import LOCKED_RATE, lacks_locked_rate
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.lookups import RowTables, extreme_value
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.inforce.violations import Violation, list_broken
from seriatim.inputs.segments import NPR_INTEREST, SegmentBasis, filing_standard
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas, Node, Phase
from seriatim_kernels.ir.measures import CASH_VALUE, POLICY_ASSETS
from seriatim_kernels.ir.operations import Family
from seriatim_kernels.ir.treaties import retained_share, shares_ceded
from seriatim_kernels.products import BUILT_IN, return_of_premium_term
from seriatim_kernels.reserves.net_premium import not_fixed_at_issue, premium_formulas
from seriatim_kernels.reserves.standards import STANDARDS

NPR_TABLE, GIVEN = "npr.mortality_table", "net_premium_reserve"
OPERATIVE_DATE = date(2017, 1, 1)  # VM-20 applies to policies issued from this day.
WHOLE_LIFE_AGE, LAST_AGE = 100, 120
LOWEST_RATING = 1.25  # This is Table 1, the mildest substandard rating.
SHOCK_LAPSE_RATE = 0.3  # Above this annual rate, it matters when in the year the lapses happen.

_GIVE_IT = f"give its reserve in the column {GIVEN}"
_NO_YRT_CREDIT = (
    "yearly renewable term earns a credit against the net premium reserve (VM-20 section 8.B), which is not "
    "worked out; remove either the treaty, or npr and reserving_category"
)
_LOANS_BESIDE_PORTFOLIO = (
    "starting_assets is required beside a bond portfolio and policy loans, since solved assets would go to "
    "the bonds first and borrow for the loans; write the portfolio's book value, plus the loans and any cash"
)
_GROSS_BESIDE_PORTFOLIO = (
    "bonds.portfolio cannot stand beside both policy loans and reinsurance, since the gross assets are "
    "solved for and would borrow for the loans; leave out the portfolio, and keep the ladder"
)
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
        self._valuation, self._basis, self._rates = valuation, basis, rates
        self._segments = defaultdict(Segment, valuation.segments)
        self._filed: set[str] = set()
        self._with_loans: set[str] = set()
        self._ceding: set[str] = set()
        self._problems: dict[str, set[str]] = defaultdict(set)  # Each maps to the places that share it.
        self._given_totals: dict[str, float] = defaultdict(float)  # These are net of reinsurance.
        self._given_counts: Counter[str] = Counter()
        self._has_guarantee = False
        self._ulsg_plans_without_guarantee: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the inputs, which `merge` does not read, so that a worker sends back little."""
        inputs = ("_valuation", "_basis", "_rates", "_segments")
        return {name: value for name, value in vars(self).items() if name not in inputs}

    def merge(self, later: "FilingRules") -> None:
        """Add what the rules found in later rows."""
        self._filed |= later._filed
        self._with_loans |= later._with_loans
        self._ceding |= later._ceding
        self._has_guarantee |= later._has_guarantee
        self._ulsg_plans_without_guarantee |= later._ulsg_plans_without_guarantee
        self._given_counts.update(later._given_counts)
        for name, total in later._given_totals.items():
            self._given_totals[name] += total
        for problem, places in later._problems.items():
            self._note(problem, *places)

    @list_broken
    def violations(self, policies: Policies) -> Iterator[Violation]:
        """Return the rules that these rows break, and note what is wrong with their plans and segments."""
        has_npr, in_force = NPR_INTEREST in policies.numbers, policies.numbers["policy_count"] > 0
        cedes = in_force & (sum(shares_ceded(policies.formulas.inputs, policies.numbers).values()) > 0)
        for group in policies.classification.values:
            if cedes.any() and (cedes & policies.classification.where(group.__eq__)).any():
                self._ceding.add(group.segment)
            segment = self._segments[group.segment]
            if policies.formulas.with_role("yrt share") and (has_npr or segment.reserving_category):
                self._note(_NO_YRT_CREDIT, f"plans.{self._basis.plans[group.plan].name}")
            if POLICY_ASSETS in policies.formulas.monthly.measures:
                self._with_loans.add(group.segment)
            if not filing_standard(segment):
                continue
            self._filed.add(group.segment)
            if len(rows := policies.where(in_force & policies.classification.where(group.__eq__))):
                own, plan = policies.take(rows), self._basis.plans[group.plan]
                for problem in (*self._missing_keys(own, plan, segment), *self._disallowed_values(own)):
                    self._note(problem, f"plans.{plan.name}")
                for problem in self._wrong_category(own, plan, segment):
                    self._note(problem, f"segments.{group.segment}")
        if has_npr:
            yield from self._formula_violations(policies, in_force)
        names = policies.classification.map(lambda row: row.segment)
        for name in dict.fromkeys(names.values):
            if has_npr or self._segments[name].reserving_category:
                yield from self._given_violations(policies, in_force & names.where(name.__eq__), name)

    def problems(self) -> Iterator[str]:
        """Yield what is wrong with the plans and segments, once every row has been seen."""
        for problem, places in self._problems.items():
            yield f"{', '.join(sorted(places))}: {problem}" if places else problem
        for name in sorted(self._ulsg_plans_without_guarantee) if self._has_guarantee else ():
            yield (
                f"plans.{name} has no secondary guarantee, so it cannot be netted with the policies that do; "
                'give it a segment with reserving_category = "other" (VM-20 section 2.A)'
            )
        for name in sorted(self._with_loans):
            bonds, assets = self._segments[name].bonds, self._segments[name].starting_assets
            if bonds and bonds.portfolio is not None and name in self._ceding:
                yield f"segments.{name}.{_GROSS_BESIDE_PORTFOLIO}"
            elif bonds and bonds.portfolio is not None and assets is None:
                yield f"segments.{name}.{_LOANS_BESIDE_PORTFOLIO}"
        for name in sorted(self._filed):
            yield from (f"segments.{name}.{each}" for each in self._segment_problems(self._segments[name]))
        for name, total in self._given_totals.items():
            stated = self._segments[name].net_premium_reserve
            # Each policy's amount may have been rounded to the cent, and the total to the dollar.
            rounding = 1 + 0.005 * self._given_counts[name] + 1e-9 * total
            if stated is not None and abs(stated - total) > rounding:
                yield (
                    f"segments.{name}.{GIVEN} is {stated:,.2f}, but its policies' own add up to {total:,.2f} "
                    "after reinsurance; correct one, or remove the segment's"
                )

    def _note(self, problem: str, *places: str) -> None:
        self._problems[problem].update(places)

    def _segment_problems(self, segment: Segment) -> Iterator[str]:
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
        if self._valuation.projection_years and (standard := filing_standard(segment)):
            yield (
                f"{STANDARDS[standard].filing_key} asks for a filed reserve, which is projected until no "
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
        asked = STANDARDS[filing_standard(segment) or formulas.standard]
        if is_built_in and STANDARDS[formulas.standard].insures_lives != asked.insures_lives:
            reserve = str(asked.filed_figure).replace("_", " ")
            yield f"{asked.title}'s {reserve} does not apply to {formulas.name}; move plan {plan.name} out"
            return
        if not category:
            return
        needed = []
        if formulas.with_role("secondary guarantee"):
            self._has_guarantee, needed = True, ["ulsg"]
        elif _is_term(formulas) or formulas.name == return_of_premium_term.name:
            for_life = _is_whole_life(policies)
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

    def _given_violations(self, policies: Policies, rows: Mask, name: str) -> Iterator[Violation]:
        """Require the reserves that a segment's rows give to be in range, and to leave no policy out."""
        values, given, segment = policies.numbers, given_reserves(policies), self._segments[name]
        has_npr, has_total = NPR_INTEREST in values, segment.net_premium_reserve is not None
        has_own, count = (
            rows & ~np.isnan(given),
            values["policy_count"] * retained_share(policies.formulas.inputs, values),
        )
        invalid = (given < 0) | (given * values["policy_count"] > LARGEST_AMOUNT)
        yield Violation(GIVEN, rows & invalid, f"must be from 0 to {LARGEST_AMOUNT:g} for the row", given)
        if len(own := policies.where(has_own & ~invalid)):
            self._given_totals[name] += float(np.broadcast_to(given * count, len(policies))[own].sum())
            self._given_counts[name] += math.ceil(np.nansum(np.broadcast_to(count, len(policies))[own]))

        lacking = rows & ~has_own & (not has_npr) & (self._valuation.policy_reserves or not has_total)
        if GIVEN in policies.batch.columns:
            yield Violation(GIVEN, lacking, f"is blank, but the minimum reserve of segment {name} needs it")
        elif lacking.any() and has_total:
            self._note(
                f"segments.{name}: policy_reserves allocates the minimum reserve by each policy's net "
                f"premium reserve (VM-20 section 2.C), so add the in-force column {GIVEN}"
            )
        elif lacking.any():
            self._note(
                f"segments.{name}.reserving_category needs a net premium reserve for its "
                f"{policies.formulas.name} policies: write npr in each term plan, add the in-force column "
                f"{GIVEN}, or give {GIVEN} for the whole segment"
            )
        if has_npr and has_total:
            self._note(f"segments.{name}.{GIVEN} is given, but its plans have npr; remove one of them")

        if _has_fixed_premiums(policies.formulas) and segment.reserving_category:
            months_apart, not_by_formula = values["premium_mode"], has_own if has_npr else rows
            by_instalments = (months_apart > 0) & (months_apart < 12) & (values["premium"] > 0)
            if segment.due_and_deferred_premium is None and (not_by_formula & by_instalments).any():
                self._note(
                    f"segments.{name}.due_and_deferred_premium is required for a filed reserve, as net "
                    "premium reserves are given for policies that pay by instalments; write the total, or 0"
                )

    def _formula_violations(self, policies: Policies, in_force: Mask) -> Iterator[Violation]:
        """Require a row of a plan with `npr` to give its own reserve just where the formula does not fit."""
        values, given = policies.numbers, given_reserves(policies)
        if departure := _departure_from_term(policies.formulas):
            for group in policies.classification.values:
                self._note(
                    f"plans.{self._basis.plans[group.plan].name}.npr is VM-20's formula for plain term, but "
                    f"product {policies.formulas.name} {departure}; remove npr, and {_GIVE_IT}"
                )
            return
        by_formula, fits = in_force & np.isnan(given), in_force
        for column, rows, reason in self._outside_the_formula(policies):
            yield Violation(column, by_formula & rows, f"{reason}; {_GIVE_IT}", values[column])
            fits = fits & ~rows
        problem = f'is given, but npr works it out; leave it blank, or write keep_columns = ["{GIVEN}"]'
        yield Violation(GIVEN, fits & ~by_formula, problem, given)

        by_formula = by_formula & fits & ~np.isnan(values[NPR_TABLE] + _expiry_age(policies))
        for year in (np.array(0.0), values["term_years"] - 1):
            lacks = np.isnan(self._rate(policies, NPR_TABLE, year))
            problem = f"{NPR_TABLE} has no rate at this age, and the reserve needs every year of cover"
            yield Violation("issue_age", by_formula & lacks, problem, values["issue_age"] + year)
            by_formula = by_formula & ~lacks

    def _outside_the_formula(self, policies: Policies) -> Iterator[tuple[str, Mask, str]]:
        """Yield each kind of row that term's formula does not fit, with its column and the reason."""
        values = policies.numbers
        too_early = f"is before {OPERATIVE_DATE.year}, so VM-20's npr does not apply to the policy"
        yield "issue_date", values["issue_date"] < (OPERATIVE_DATE - EPOCH).days, too_early
        for_life = _is_whole_life(policies) | (_expiry_age(policies) > LAST_AGE)
        yield "term_years", for_life, "is cover for life, but npr is VM-20's formula for term"
        rated = "marks a rated life, but npr values standard lives"
        if "rating" in values:
            yield "rating", values["rating"] > 1, rated
        if "flat_extra" in values:
            yield "flat_extra", extreme_value(policies, "flat_extra", np.fmax) > 0, rated
        if "mortality_multiplier" in values:
            # A multiplier is also an experience assumption, which is a rating only if it is in every year
            # and takes mortality above the valuation table's: section 3.C.1.
            multiplier = extreme_value(policies, "mortality_multiplier", np.fmin)
            year = np.maximum(values["_duration"] - 1, 0) // 12
            assumed, prescribed = (self._rate(policies, key, year) for key in ("mortality_table", NPR_TABLE))
            above = multiplier * assumed > prescribed * (1 + 1e-9)
            yield "mortality_multiplier", (multiplier >= LOWEST_RATING) & above, rated

    def _rate(self, policies: Policies, key: str, year: Floats) -> Floats:
        """Return a table's rate in a policy year counted from 0, or NaN where it has none."""
        values, found = policies.numbers, RowTables.of(policies, key)
        rates = found.values(12 * year - values["_duration"])
        for position, name in enumerate(self._basis.tables):
            if name in self._rates:  # Otherwise it did not load, which has been reported.
                is_past_end = values["issue_age"] + year >= len(self._rates[name])
                rates = np.where((values[key] == position) & is_past_end, math.nan, rates)
        return rates


def borrowing_problems(segment: Segment | SegmentBasis) -> Iterator[str]:
    if segment.borrowing_spread is not None and segment.borrowing_spread < segment.spread:
        yield (
            f"borrowing_spread is {segment.borrowing_spread:g}, but a filed reserve cannot borrow for "
            f"less than it reinvests at (VM-20 section 7.E.2); write at least {segment.spread:g}"
        )


def given_reserves(policies: Policies) -> Floats:
    """Return the net premium reserve that each row gives for one policy, or NaN."""
    return policies.numbers.get(GIVEN, np.array(math.nan))


def _has_fixed_premiums(formulas: Formulas) -> bool:
    """Return whether the product is term, whole life, or another that has term's keys."""
    return "npr" in (*formulas.features, *formulas.left_out)


def _segment_under_way(policies: Policies) -> list[str]:
    """Return the keys that say how the index has moved for the segments in force."""
    inputs, values = policies.formulas.inputs, policies.numbers
    if "index.growth" not in inputs or not (values["_duration"] > 0).any():
        return []
    sums = [key for key in inputs if "sum_so_far" in key] if values["index.method"].any() else []
    return sums[1:] if "segments" in policies.formulas.features else ["index.growth", *sums]


def _is_term(formulas: Formulas) -> bool:
    """Return whether the product is term, or a variation of it that pays nothing at maturity."""
    return _has_fixed_premiums(formulas) and not _paid(formulas, formulas.maturity)


def _is_whole_life(policies: Policies) -> Mask:
    """Return the term product's rows that are permanent insurance: a level premium buys cover to age 100."""
    return (_expiry_age(policies) >= WHOLE_LIFE_AGE) & (not policies.formulas.with_role("level period"))


def _expiry_age(policies: Policies) -> Floats:
    """Return the age at which cover ends, or NaN where the issue age has a fault of its own."""
    age = policies.numbers["issue_age"]
    return np.where((age >= 0) & (age <= LAST_AGE), age + policies.numbers["term_years"], math.nan)


def _departure_from_term(formulas: Formulas) -> str | None:
    """Return how a product differs from the plain term insurance that the formula values, if it does."""
    nodes, state = formulas.nodes, formulas.monthly.state
    if nodes[formulas.opening.state[CASH_VALUE]].constant != 0:
        return "has cash values"
    paid = {name: formulas.cash_flows[name] for name in _paid(formulas, formulas.monthly)}
    if _paid(formulas, formulas.maturity) or any(flow.role == "survival benefit" for flow in paid.values()):
        return "pays benefits on surrender or survival"
    if unmarked := [name for name, flow in paid.items() if flow.sign < 0 and flow.role is None]:
        return f"pays {unmarked[0]}, which has no role and may be a benefit"
    on_death = [nodes[state[name]] for name, flow in paid.items() if flow.role == "death benefit"]
    plain = {nodes[state["deaths"]] if "deaths" in state else None, Node("input", name="face_amount")}
    if [(each.family, {nodes[i] for i in each.operands}) for each in on_death] != [(Family.PRODUCT, plain)]:
        return "has a death benefit other than state.deaths * policy.face_amount"
    if source := not_fixed_at_issue(premium_formulas(formulas)):
        return f"has premiums that depend on {source}, so they are not guaranteed from issue"
    return None


def _paid(formulas: Formulas, phase: Phase | None) -> list[str]:
    """Return the names of the cash flows that a phase's events set."""
    return [name for name in formulas.cash_flows if phase and formulas.nodes[phase.state[name]].constant != 0]
