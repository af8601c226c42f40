"""VM-20's net premium reserves for fixed premiums: term (section 3.B.4), and whole life by CRVM (3.B.6).

Arrays are by policy year from 0 and by policy. `q` and premiums are 0 once cover has ended.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached, reads_scenario
from seriatim_kernels.ir.operations import Family
from seriatim_kernels.ir.treaties import treaties_of, yrt_treaties

EXPENSE_ALLOWANCE = 2.5 / 1000  # section 3.B.4
SHOCK_LAPSE = 0.25  # A lapse rate of this or more is a shock.
POST_SHOCK_LIMIT = 1.35  # Net premiums after a shock are at most this multiple of the benefits.
CAPPING_PLAN_YEARS = 19  # CRVM allows no more than whole life with this many premiums would.

_CONTRACT_CLOCKS = ("policy_month", "policy_year", "age")
_ROW_INPUTS = ("issue_date", "issue_age", "term_years", "policy_count", "quota_share")


@dataclass(frozen=True)
class ValuationBasis:
    """A basis has mortality, interest and lapses. Deaths are spread evenly over a year, and paid at once."""

    q: Floats
    interest: Floats
    lapse_rate: Floats
    """Lapses fall at the end of the year, after its deaths."""

    @classmethod
    def without_lapses(cls, q: Floats, interest: Floats) -> "ValuationBasis":
        return cls(q, interest, np.zeros_like(q))

    @cached_property
    def claims(self) -> Floats:
        """This is each year's cost of insurance per unit of death benefit, at the year's start."""
        return self.q * continuous_annuity(self.interest, 1.0)

    @cached_property
    def pure_endowment(self) -> Floats:
        """This is the value at each year's start of 1 that is paid at its end to a policy still in force."""
        return (1 - self.q) * (1 - self.lapse_rate) / (1 + self.interest)

    def present_values(self, amounts: Floats) -> Floats:
        """Return the value at issue and at each anniversary of amounts that fall at the years' starts."""
        values = np.zeros((len(self.q) + 1, self.q.shape[1]))
        for year in reversed(range(len(self.q))):
            values[year] = amounts[year] + self.pure_endowment[year] * values[year + 1]
        return values

    def at_year_end(self, amounts: Floats) -> Floats:
        """Return the value at each year's start of amounts that are paid to those who survive it."""
        return amounts * (1 - self.q) / (1 + self.interest)

    def value_at(
        self, years: Floats, terminal: Floats, death_benefit: Floats | float = 1, on_lapse: Floats | float = 0
    ) -> Floats:
        """Return a value at a time since issue, from those at anniversaries and the year's benefits."""
        elapsed, q, lapses = years % 1, in_year(self.q, years), in_year(self.lapse_rate, years)
        year_end = (1 - q) * (1 - lapses) * in_year(terminal, years + 1) + (1 - q) * lapses * on_lapse
        claims = death_benefit * q * continuous_annuity(self.interest, 1 - elapsed)
        ahead = claims + year_end * (1 + self.interest) ** -(1 - elapsed)
        return np.where(elapsed > 0, ahead / (1 - elapsed * q), in_year(terminal, years))


@dataclass(frozen=True)
class NetPremiumBasis(ValuationBasis):
    """These are the workings of some policies' reserves, per unit of face amount."""

    gross_premium: Floats
    net_premium: Floats
    terminal_reserve: Floats
    """It is measured at issue and at each anniversary, before that day's premium, endowment and floors."""
    cash_value: Floats
    """A policy that lapses at the end of the year receives this."""

    def reserve(self, years: Floats, paid_to: Floats) -> Floats:
        """Return the reserve at a time since issue. It is at least the cost of insurance until `paid_to`."""
        exact = self.value_at(years, self.terminal_reserve, on_lapse=in_year(self.cash_value, years))
        return np.maximum(exact, in_year(self.q, years) * np.maximum(paid_to - years, 0))


@dataclass(frozen=True)
class CommissionersBasis(NetPremiumBasis):
    """These are CRVM's workings. `net_premium` and `terminal_reserve` allow for any deficiency."""

    modified_net_premium: Floats
    basic_reserve: Floats
    single_premium: Floats
    """This is the value of the benefits, which is also the reserve of a unit of paid-up additions."""


@dataclass(frozen=True)
class Refund:
    """Return-of-premium term pays these benefits at each year's end."""

    on_lapse: Floats
    on_survival: Floats


def net_premium_basis(
    q: Floats,
    gross_premium: Floats,
    interest: Floats,
    refund: Refund | None = None,
    standard_premium: Floats | None = None,
) -> NetPremiumBasis:
    """Return term's net premiums and reserves. The `standard_premium`, without flat extras, sets lapses."""
    level_premium = gross_premium if standard_premium is None else standard_premium
    basis = ValuationBasis(q, interest, prescribed_lapses(level_premium, refund))
    present_values, outgo = basis.present_values, basis.claims
    if refund:
        outgo = outgo + basis.at_year_end(basis.lapse_rate * refund.on_lapse + refund.on_survival)

    years, policy = np.arange(len(q))[:, None], np.arange(q.shape[1])
    adjusted = gross_premium * np.select([years == 0, years < 5], [0, 0.9], 1)
    benefits, premiums = present_values(outgo), present_values(adjusted)
    to_fund = benefits[0] + EXPENSE_ALLOWANCE
    uniform = ratio(to_fund, premiums[0])

    # The limit applies to one shock: that after which net premiums are the highest multiple of benefits.
    coverage = np.where(basis.lapse_rate >= SHOCK_LAPSE, ratio(uniform * premiums[1:], benefits[1:]), 0)
    shock = coverage.argmax(axis=0)
    limited, is_after = coverage[shock, policy] > POST_SHOCK_LIMIT, years > shock
    after = POST_SHOCK_LIMIT * ratio(benefits[shock + 1, policy], premiums[shock + 1, policy])
    funded_after = after * present_values(adjusted * is_after)[0]
    before = ratio(to_fund - funded_after, present_values(adjusted * ~is_after)[0])
    net_premium = adjusted * np.where(limited, np.where(is_after, after, before), uniform)
    reserve, cash_value = benefits - present_values(net_premium), np.zeros_like(q)
    if refund:
        reserve[1:] += refund.on_survival
        cash_value = refund.on_lapse + refund.on_survival
    return NetPremiumBasis(q, interest, basis.lapse_rate, gross_premium, net_premium, reserve, cash_value)


def commissioners_basis(
    q_for_life: Floats, cover: Floats, gross_premium: Floats, interest: Floats, deficiency: Floats | bool
) -> CommissionersBasis:
    """Return CRVM's workings for an endowment after `cover` years (Standard Valuation Law, sections 5 and 8).

    `q_for_life` runs to the table's end, since a whole life plan limits the expense allowance.
    """
    years = np.arange(len(q_for_life))[:, None]
    basis = ValuationBasis.without_lapses(q_for_life * (years < cover), interest)
    endowment = 1.0 * (years == cover - 1)
    benefits = basis.present_values(basis.claims + basis.at_year_end(endowment))
    benefits[1:] += endowment

    for_life = ValuationBasis.without_lapses(q_for_life, interest)
    premiums_of_cap = for_life.present_values(np.where(years <= CAPPING_PLAN_YEARS, 1.0, 0.0))
    cap = ratio(for_life.present_values(for_life.claims)[1], premiums_of_cap[1])
    renewals = basis.present_values(np.sign(gross_premium) * (years > 0))[0]
    level = np.minimum(ratio(benefits[0] - basis.claims[0], renewals), cap)
    allowance = np.maximum(level - basis.claims[0], 0)

    modified = gross_premium * ratio(benefits[0] + allowance, basis.present_values(gross_premium)[0])
    modified[0] -= allowance
    net = np.where(deficiency, np.minimum(modified, gross_premium), modified)
    basic, reserve = (np.maximum(benefits - basis.present_values(each), 0) for each in (modified, net))
    none = basis.lapse_rate
    return CommissionersBasis(
        basis.q, interest, none, gross_premium, net, reserve, none, modified, basic, benefits
    )


def prescribed_lapses(gross_premium: Floats, refund: Refund | None = None) -> Floats:
    """Return the lapse rates of section 3.C.3.b, which go by the lengths of the level premium periods."""
    so_far = _years_level(gross_premium)
    to_come = _years_level(gross_premium[::-1])[::-1]
    period = so_far + to_come - 1
    ordinary = np.where((period < 5) | (period[0] < 5), 0.10, 0.06)
    if refund:
        year = np.arange(1, len(period) + 1)[:, None]
        is_refunded = (in_year(refund.on_survival, period[0] - 1.0) > 0) & (year < period[0])
        ordinary = np.where(is_refunded, np.where(2 * year <= period[0], 0.06, 0.0), ordinary)

    next_premium, next_period = (np.pad(each[1:], ((0, 1), (0, 0))) for each in (gross_premium, period))
    increases = (next_premium > gross_premium) & (period > 1)
    # An increase of exactly 400% must count as one, however the premiums were rounded.
    steep = next_premium >= 5 * gross_premium * (1 - 1e-12)
    after_short = np.where(next_period == 1, 0.5, 0.25)  # The level period that ends is of up to 5 years.
    after_medium = np.where(next_period <= 5, 0.5, 0.25)  # It is of up to 10 years.
    after_long = np.where(next_period <= 5, 0.7, 0.5)
    to_annual = np.where(steep, 0.8, 0.7)
    cases = [period <= 5, next_period == 1, period <= 10]
    shock = np.select(cases, [after_short, to_annual, after_medium], after_long)
    more_to_pay = np.cumsum(next_premium[::-1], axis=0)[::-1] > 0
    return np.where(more_to_pay, np.where(increases, shock, ordinary), 0.0)


def raised_interest(base: Floats) -> Floats:
    """Return the rate for term and secondary guarantees, from the base rate (section 3.C.2.b)."""
    quarter_points = np.round(400 * np.minimum(base + 0.015, 1.25 * base), 9)  # Error must not break a tie.
    return np.asarray(np.floor(quarter_points + 0.5) / 400)


def yrt_credits(
    inputs: Mapping[str, Input],
    value_of: Callable[[str], Floats],
    reserve: Floats,
    at_risk: Floats,
    cost_of_insurance: Floats,
) -> tuple[Floats, Floats]:
    """Return one policy's credit for yearly renewable term, and the part for rates that are not guaranteed.

    Unless it is given, a treaty's credit is half a year's cost of insurance on what it covers (sections 3.B.8
    and 8.B). It is at most the reserve that earlier treaties leave, and later coinsurance shares in it.
    """
    whole = unguaranteed = np.array(0.0)
    for name, key in treaties_of(inputs).items():
        share = value_of(key)
        if name not in yrt_treaties(inputs):
            left = (each * (1 - share) for each in (reserve, at_risk, whole, unguaranteed))
            reserve, at_risk, whole, unguaranteed = left
            continue
        ceded = share * np.clip(at_risk - value_of(f"{name}.retention"), 0, value_of(f"{name}.limit"))
        given = value_of(f"{name}.reserve_credit")
        credit = np.nan_to_num(np.where(np.isnan(given), ceded * cost_of_insurance / 2, given * (share > 0)))
        credit = np.fmin(credit, reserve)
        reserve, at_risk, whole = reserve - credit, at_risk - ceded, whole + credit
        unguaranteed = unguaranteed + credit * (1 - value_of(f"{name}.guaranteed"))
    return whole, unguaranteed


def premium_formulas(formulas: Formulas) -> Formulas:
    """Return formulas that give only the product's gross `premiums`, for one policy that stays in force."""
    nodes = list(formulas.nodes)
    for index, node in enumerate(nodes):
        # A balance that every month resets, such as the arrears, matters only on the valuation date.
        # One that no event uses has a node, but is not in the state.
        at_end = formulas.nodes[formulas.monthly.state.get(node.name, index)] if node.balance else node
        if at_end.constant is not None:
            nodes[index] = at_end
    for index in _policy_counts(formulas):
        nodes[index] = Node("constant", name="1.0")

    flows = [formulas.monthly.measures[name] for name in formulas.with_role("gross premium")]
    graph, moved = Graph(), dict[int, int]()
    for index in needed(replace(formulas, nodes=tuple(nodes)), flows):
        operation, operands, name = nodes[index]
        moved[index] = graph.add(operation, *(moved[each] for each in operands), name=name)
    premiums = reduce(partial(graph.add, "add"), (moved[flow] for flow in flows), graph.constant(0))
    read = {*_ROW_INPUTS, *(node.name for node in graph.nodes)}
    read |= {rule.after_years or key for key, rule in formulas.inputs.items() if key in read}
    return replace(
        formulas,
        inputs={key: rule for key, rule in formulas.inputs.items() if key in read},
        balances=(),
        nodes=tuple(graph.nodes),
        opening=Phase({}, {}),
        monthly=Phase({}, {"premiums": premiums}),
        maturity=None,
        cash_flows={"premiums": formulas.cash_flows["premiums"]},
        outputs=(),
    )


def not_fixed_at_issue(premiums: Formulas) -> str | None:
    """Name something that these premium formulas read and that the contract does not fix, if there is any."""
    for node in premiums.nodes:
        if node.balance:
            return f"the balance state.{node.balance}"
        if reads_scenario(node):
            return "the scenario"
        if node.operation == "clock" and node.name not in _CONTRACT_CLOCKS:
            return f"month.{node.name}"
        if node.operation == "q" and node.name == "mortality_table":
            return "the assumed mortality_table"
    return None


def in_year(by_year: Floats, years: Floats) -> Floats:
    """Return each policy's value for the policy year in which a time since issue falls."""
    return by_year[np.clip(years.astype(np.intp), 0, len(by_year) - 1), np.arange(len(years))]


def continuous_annuity(interest: Floats, years: float | Floats) -> Floats:
    force = np.log1p(interest)
    return np.where(force == 0, years, ratio(-np.expm1(-force * years), force))


def ratio(amount: Floats, base: Floats) -> Floats:
    """Return the amount over the base, or 0 where the base is 0."""
    found: Floats = np.divide(amount, base, out=np.zeros(np.broadcast(amount, base).shape), where=base != 0)
    return found


def _policy_counts(formulas: Formulas) -> set[int]:
    """Return the nodes that `state.policies` passes through during a month, as decrements reduce it."""
    counted, _ = reached(formulas, lambda node: node.balance == "policies")
    counts, pending = set(), [formulas.monthly.state["policies"]]
    while pending:
        if (index := pending.pop()) in counted and index not in counts:
            counts.add(index)
            node = formulas.nodes[index]
            takes_either = node.family in (Family.BRANCH, Family.PRODUCT)
            pending += node.operands[-2:] if takes_either else node.operands[:1]
    return counts


def _years_level(premium: Floats) -> NDArray[np.intp]:
    """Return, for each year, the number of years in a row for which the premium has been the same."""
    counts = np.ones(premium.shape, np.intp)
    for year in range(1, len(premium)):
        counts[year] += counts[year - 1] * (premium[year] == premium[year - 1])
    return counts
