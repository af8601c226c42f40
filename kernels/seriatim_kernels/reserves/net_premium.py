"""VM-20's net premium reserve for term insurance (sections 3.B.4, 3.C and 3.D), and its gross premiums."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached, reads_scenario
from seriatim_kernels.ir.operations import Family

EXPENSE_ALLOWANCE = 2.5 / 1000  # section 3.B.4
SHOCK_LAPSE = 0.25  # A lapse rate of this or more is a shock.
POST_SHOCK_LIMIT = 1.35  # Net premiums after a shock are at most this multiple of the benefits.

_CONTRACT_CLOCKS = ("policy_month", "policy_year", "age")
_ROW_INPUTS = ("issue_date", "issue_age", "term_years", "policy_count", "quota_share")


@dataclass(frozen=True)
class NetPremiumBasis:
    """The workings of some policies' reserves, by policy year from 0 and policy, per unit of face amount."""

    q: Floats
    interest: Floats
    lapse_rate: Floats
    """Lapses fall at the end of the year, after its deaths."""
    gross_premium: Floats
    net_premium: Floats
    terminal_reserve: Floats
    """It is measured at issue and at each anniversary, before that day's premium and before any floor."""

    def reserve(self, years: Floats, paid_to: Floats) -> Floats:
        """Return the reserve at a time since issue, which is at least the cost of insurance until `paid_to`.

        Deaths are spread evenly over the year. On an anniversary, the result is the terminal reserve.
        """
        year = np.clip(np.floor(years).astype(np.intp), 0, len(self.q) - 1)
        policy, elapsed = np.arange(len(years)), years - year
        q, left = self.q[year, policy], 1 - elapsed
        persisting = (1 - q) * (1 - self.lapse_rate[year, policy]) * self.terminal_reserve[year + 1, policy]
        ahead = q * _continuous_annuity(self.interest, left) + persisting * (1 + self.interest) ** -left
        exact = np.where(elapsed > 0, ahead / (1 - elapsed * q), self.terminal_reserve[year, policy])
        return np.maximum(exact, q * np.maximum(paid_to - years, 0))


def net_premium_basis(q: Floats, gross_premium: Floats, interest: Floats) -> NetPremiumBasis:
    """Return the net premiums and terminal reserves. `q` and `gross_premium` are 0 once cover has ended."""
    lapse_rate = prescribed_lapses(gross_premium)
    carried = (1 - q) * (1 - lapse_rate) / (1 + interest)

    def present_values(amounts: Floats) -> Floats:
        values = np.zeros((len(q) + 1, q.shape[1]))
        for year in reversed(range(len(q))):
            values[year] = amounts[year] + carried[year] * values[year + 1]
        return values

    years, policy = np.arange(len(q))[:, None], np.arange(q.shape[1])
    adjusted = gross_premium * np.select([years == 0, years < 5], [0, 0.9], 1)
    benefits, premiums = present_values(q * _continuous_annuity(interest, 1.0)), present_values(adjusted)
    to_fund = benefits[0] + EXPENSE_ALLOWANCE
    uniform = _ratio(to_fund, premiums[0])

    # The limit applies to one shock: that after which net premiums are the highest multiple of benefits.
    coverage = np.where(lapse_rate >= SHOCK_LAPSE, _ratio(uniform * premiums[1:], benefits[1:]), 0)
    shock = coverage.argmax(axis=0)
    limited, is_after = coverage[shock, policy] > POST_SHOCK_LIMIT, years > shock
    after = POST_SHOCK_LIMIT * _ratio(benefits[shock + 1, policy], premiums[shock + 1, policy])
    funded_after = after * present_values(adjusted * is_after)[0]
    before = _ratio(to_fund - funded_after, present_values(adjusted * ~is_after)[0])
    net_premium = adjusted * np.where(limited, np.where(is_after, after, before), uniform)
    terminal_reserve = benefits - present_values(net_premium)
    return NetPremiumBasis(q, interest, lapse_rate, gross_premium, net_premium, terminal_reserve)


def prescribed_lapses(gross_premium: Floats) -> Floats:
    """Return the lapse rates of section 3.C.3.b, which go by the lengths of the level premium periods."""
    so_far = _years_level(gross_premium)
    to_come = _years_level(gross_premium[::-1])[::-1]
    period = so_far + to_come - 1
    ordinary = np.where((period < 5) | (period[0] < 5), 0.10, 0.06)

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


def _continuous_annuity(interest: Floats, years: float | Floats) -> Floats:
    force = np.log1p(interest)
    return np.where(force == 0, years, _ratio(-np.expm1(-force * years), force))


def _ratio(amount: Floats, base: Floats) -> Floats:
    ratio: Floats = np.divide(amount, base, out=np.zeros(np.broadcast(amount, base).shape), where=base != 0)
    return ratio
