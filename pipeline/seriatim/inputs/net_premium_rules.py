"""Check that each net premium reserve has one source: `npr` where a formula fits, or a given amount."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from seriatim.inputs.basis import EPOCH, Basis, Rates
from seriatim.inputs.inforce.categoricals import Floats, Mask
from seriatim.inputs.inforce.coverage import last_ages
from seriatim.inputs.inforce.lookups import RowTables, extreme_value, opening_value
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.inforce.violations import Violation
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.inputs.statutory_rules import credit_violations
from seriatim.inputs.valuation import Segment, Valuation
from seriatim_kernels import Product
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.dsl.policy import groups_of, inputs_of
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas, Graph, Node, Phase
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.operations import Family
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import retained_share, yrt_treaties
from seriatim_kernels.products import BUILT_IN, return_of_premium_term, term, universal_life, whole_life
from seriatim_kernels.reserves.net_premium import not_fixed_at_issue, premium_formulas, yrt_credits
from seriatim_kernels.reserves.standards import STANDARDS

NPR_TABLE, GIVEN = "npr.mortality_table", "net_premium_reserve"
WHOLE_LIFE_AGE, LAST_AGE = 100, 120
LOWEST_RATING = 1.25  # This is Table 1, the mildest substandard rating.

_GIVE_IT = f"give its reserve in the column {GIVEN}"
_BY_MARK = {
    "refund_years": return_of_premium_term,
    "cash_value_at_start": whole_life,
    "coi_table": universal_life,
}
"""A product that pays at maturity is valued as the built-in one whose input it has."""
_CONTRACT = (
    *("premiums", "death_benefits", "maturity_benefits", "surrender_value"),
    *("refundable", "account", "shadow_account", "guaranteed"),
)
"""A user's product must work out these quantities as the built-in one that values it does."""


class NetPremiumRules:
    """The rules check the in-force batch by batch, as a part of `FilingRules`, which collects their notes."""

    def __init__(self, valuation: Valuation, basis: Basis, rates: Rates, note: Callable[[str], None]) -> None:
        self._valuation, self._basis, self._rates, self._note = valuation, basis, rates, note
        self._segments = defaultdict(Segment, valuation.segments)
        self._given_totals: dict[str, float] = defaultdict(float)  # These are net of reinsurance.
        self._given_counts: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the inputs, which `merge` does not read, so that a worker sends back little."""
        return {name: vars(self)[name] for name in ("_given_totals", "_given_counts")}

    def merge(self, later: "NetPremiumRules") -> None:
        """Add what the rules found in later rows."""
        self._given_counts.update(later._given_counts)
        for name, total in later._given_totals.items():
            self._given_totals[name] += total

    def violations(self, policies: Policies, in_force: Mask) -> Iterator[Violation]:
        """Yield the rules that these rows break, and note what is wrong with their plans and segments."""
        has_npr = NPR_INTEREST in policies.numbers
        by_formula = has_npr & np.isnan(given_reserves(policies))
        if has_npr:
            yield from self._formula_violations(policies, in_force)
        names = policies.classification.map(lambda row: row.segment)
        for name in dict.fromkeys(names.values):
            rows, segment = in_force & names.where(name.__eq__), self._segments[name]
            if has_npr or segment.reserving_category:
                yield from self._given_violations(policies, rows, name)
                yield from credit_violations(policies, rows, ~by_formula, "net premium reserve")
            is_tested = by_formula & (valued_as(policies.formulas) is whole_life)
            if segment.deterministic_exclusion == "net_premium_test" and (rows & ~is_tested).any():
                self._note(
                    f"segments.{name}.deterministic_exclusion needs every policy's net premiums, which npr "
                    "works out for whole life; move the others out, or write true on your own test"
                )

    def problems(self) -> Iterator[str]:
        """Yield a problem for each segment whose total is not its policies', once every row has been seen."""
        for name, total in self._given_totals.items():
            stated = self._segments[name].net_premium_reserve
            # Each policy's amount may have been rounded to the cent, and the total to the dollar.
            rounding = 1 + 0.005 * self._given_counts[name] + 1e-9 * total
            if stated is not None and abs(stated - total) > rounding:
                yield (
                    f"segments.{name}.{GIVEN} is {stated:,.2f}, but its policies' own add up to {total:,.2f} "
                    "after reinsurance; correct one, or remove the segment's"
                )

    def _given_violations(self, policies: Policies, rows: Mask, name: str) -> Iterator[Violation]:
        """Require the reserves that a segment's rows give to be in range, and to leave no policy out."""
        values, given, segment = policies.numbers, given_reserves(policies), self._segments[name]
        has_npr, has_total = NPR_INTEREST in values, segment.net_premium_reserve is not None
        has_own = rows & ~np.isnan(given)
        count = values["policy_count"] * retained_share(policies.formulas.inputs, values)
        invalid = (given < 0) | (given * values["policy_count"] > LARGEST_AMOUNT)
        yield Violation(GIVEN, rows & invalid, f"must be from 0 to {LARGEST_AMOUNT:g} for the row", given)
        if len(own := policies.where(has_own & ~invalid)):
            net, unknown = given * count, np.array(math.nan)
            if yrt_treaties(policies.formulas.inputs):
                value_of = partial(opening_value, policies)
                credit, _ = yrt_credits(policies.formulas.inputs, value_of, given, unknown, unknown)
                net = net - values["policy_count"] * credit
            self._given_totals[name] += float(np.broadcast_to(net, len(policies))[own].sum())
            self._given_counts[name] += math.ceil(np.nansum(np.broadcast_to(count, len(policies))[own]))

        lacking = rows & ~has_own & (not has_npr) & (self._valuation.allocates or not has_total)
        if GIVEN in policies.batch.columns:
            yield Violation(GIVEN, lacking, f"is blank, but the minimum reserve of segment {name} needs it")
        elif lacking.any() and has_total:
            self._note(
                f"segments.{name}: policy_reserves and statutory allocate the minimum reserve by each "
                f"policy's net premium reserve (VM-20 section 2.C), so add the in-force column {GIVEN}"
            )
        elif lacking.any():
            self._note(
                f"segments.{name}.reserving_category needs a net premium reserve for its "
                f"{policies.formulas.name} policies: write npr in their plans, add the in-force column "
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
        product = valued_as(policies.formulas)
        if departure := _departure(policies.formulas, product):
            for group in policies.classification.values:
                self._note(
                    f"plans.{self._basis.plans[group.plan].name}.npr has no formula for product "
                    f"{policies.formulas.name}, which {departure}; remove npr, and {_GIVE_IT}"
                )
            return
        by_formula, fits = in_force & np.isnan(given), in_force
        for column, rows, reason in self._outside_the_formula(policies, product):
            yield Violation(column, by_formula & rows, f"{reason}; {_GIVE_IT}", values[column])
            fits = fits & ~rows
        problem = f'is given, but npr works it out; leave it blank, or write keep_columns = ["{GIVEN}"]'
        yield Violation(GIVEN, fits & ~by_formula, problem, given)

        by_formula = by_formula & fits & ~np.isnan(values[NPR_TABLE] + _expiry_age(policies))
        last_year = values["term_years"] - 1
        if product in (whole_life, universal_life):
            for_life = last_ages(values[NPR_TABLE], self._basis, self._rates) - values["issue_age"]
            last_year = for_life if product is whole_life else np.minimum(last_year, for_life)
        for year in (np.array(0.0), last_year, np.maximum(values["_duration"] - 1, 0) // 12):
            lacks = np.isnan(self._rate(policies, NPR_TABLE, year))
            problem = f"{NPR_TABLE} has no rate at this age, and the reserve needs every year of cover"
            yield Violation("issue_age", by_formula & lacks, problem, values["issue_age"] + year)
            by_formula = by_formula & ~lacks

    def _outside_the_formula(self, policies: Policies, product: Product) -> Iterator[tuple[str, Mask, str]]:
        """Yield each kind of row that the product's formula does not fit, with its column and the reason."""
        values = policies.numbers
        if product is whole_life:  # CRVM is older than VM-20.
            varies = "changes by year, but npr values whole life with level premiums"
            yield "premium", values["premium"] >= IN_TABLE, varies
        elif operative_date := STANDARDS[product.standard].operative_date:
            too_early = f"is before {operative_date.year}, so VM-20's npr does not apply to the policy"
            yield "issue_date", values["issue_date"] < (operative_date - EPOCH).days, too_early
        if product in (term, return_of_premium_term):
            for_life = is_whole_life(policies) | (_expiry_age(policies) > LAST_AGE)
            yield "term_years", for_life, "is cover for life, which npr values only as product whole_life"
        for key in ("rating", "flat_extra"):
            if key in values and not policies.formulas.inputs[key].adjustment:
                is_rated = extreme_value(policies, key, np.fmax) > (key == "rating")
                yield key, is_rated, "marks a rated life in the product's own way, which npr cannot read"
        if "mortality_multiplier" in values:
            # A multiplier is also an experience assumption, which is a rating only if it is in every year
            # and takes mortality above the valuation table's: section 3.C.1.
            multiplier = extreme_value(policies, "mortality_multiplier", np.fmin)
            year = np.maximum(values["_duration"] - 1, 0) // 12
            assumed, prescribed = (self._rate(policies, key, year) for key in ("mortality_table", NPR_TABLE))
            above = multiplier * assumed > prescribed * (1 + 1e-9)
            rated = "marks a rated life, which npr values only by rating or flat_extra"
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


def given_reserves(policies: Policies) -> Floats:
    """Return the net premium reserve that each row gives for one policy, or NaN."""
    return policies.numbers.get(GIVEN, np.array(math.nan))


def valued_as(formulas: Formulas) -> Product:
    """Return the built-in product whose formula gives the net premium reserve of this one."""
    marked = (product for key, product in _BY_MARK.items() if key in formulas.inputs)
    return next(marked, term) if _paid(formulas, formulas.maturity) else term


def _has_fixed_premiums(formulas: Formulas) -> bool:
    """Return whether the product is term, whole life, or another that has term's keys."""
    return "premiums_paid_to" in formulas.inputs and "npr" in (*formulas.features, *formulas.left_out)


def is_term(formulas: Formulas) -> bool:
    """Return whether the product is term, or a variation of it that pays nothing at maturity."""
    return _has_fixed_premiums(formulas) and not _paid(formulas, formulas.maturity)


def is_whole_life(policies: Policies) -> Mask:
    """Return the term product's rows that are permanent insurance: a level premium buys cover to age 100."""
    return (_expiry_age(policies) >= WHOLE_LIFE_AGE) & (not policies.formulas.with_role("level period"))


def _expiry_age(policies: Policies) -> Floats:
    """Return the age at which cover ends, or NaN where the issue age has a fault of its own."""
    age = policies.numbers["issue_age"]
    return np.where((age >= 0) & (age <= LAST_AGE), age + policies.numbers["term_years"], math.nan)


def _departure(formulas: Formulas, product: Product) -> str | None:
    """Return how a product differs from the built-in one whose formula would value it, if it does."""
    if ROLLED_MONTHS in formulas.inputs:
        return None  # It passed before the roll, which changed only how its balances open.
    if any(name.startswith("rider_") for name in formulas.features):
        return "has riders"
    if product is term:
        return _departure_from_term(formulas)
    if product is universal_life and formulas.with_role("secondary guarantee") != ["shadow.account"]:
        return "has no shadow account as its one secondary guarantee"
    built_in = _recorded(product.name, tuple(formulas.features.items()))
    for name in (*_paid(formulas, formulas.monthly), *_paid(formulas, formulas.maturity)):
        if name not in built_in.cash_flows and formulas.cash_flows[name].role != "expense":
            return f"has the cash flow {name}"
    graph = Graph()  # The same arithmetic is one node in it, whichever product adds it.
    own, usual = (_contract_nodes(each, graph) for each in (formulas, built_in))
    changed = [name for (phase, name), node in usual.items() if own.get((phase, name)) != node]
    return f"does not work out state.{changed[0]} as {product.name} does" if changed else None


@lru_cache(maxsize=64)
def _recorded(name: str, features: tuple[tuple[str, str], ...]) -> Formulas:
    product = BUILT_IN[name]
    known = {*groups_of(product.policy), *inputs_of(product.policy)}
    return Recording(product, {key: value for key, value in features if key in known}).formulas


def _contract_nodes(formulas: Formulas, graph: Graph) -> dict[tuple[int, str], int]:
    """Add the formulas to a graph, and return the nodes of the contract's quantities by phase and name."""
    moved = list[int]()
    for operation, operands, name in formulas.nodes:
        moved.append(graph.add(operation, *(moved[each] for each in operands), name=name))
    states = enumerate(phase.state for phase in formulas.phases)
    return {(at, name): moved[state[name]] for at, state in states for name in _CONTRACT if name in state}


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
