"""VM-20's net premium reserve for term insurance: sections 3.B.4, 3.C and 3.D.

Arrays are by policy year from 0 and policy, per unit of face amount.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.backends.cpu.kernel import Kernel
from seriatim_kernels.backends.cpu.loops import Sink
from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.ir.rows import Rows

_BY_POLICY_YEAR = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + year) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), {amount}))",
    ),
)

_CONTRACT_CLOCKS = ("policy_month", "policy_year", "age")

_ROW_INPUTS = ("issue_date", "issue_age", "term_years", "policy_count", "quota_share")


def premium_formulas(formulas: Formulas) -> Formulas:
    """Return formulas that give only the product's `premiums`, for one policy that stays in force."""
    steps = list(formulas.steps)
    for number, step in enumerate(steps):
        # A balance that every month resets, such as the arrears, matters only on the valuation date.
        if step.operation == "balance":
            at_end = formulas.steps[formulas.monthly.state[step.name]]
            steps[number] = at_end if at_end.operation == "constant" else step
    for number in _policy_counts(formulas):
        steps[number] = Node("constant", name="1.0")

    premiums, graph, renumbered = formulas.monthly.measures["premiums"], Graph(), dict[int, int]()
    for number in needed(replace(formulas, steps=tuple(steps)), [premiums]):
        operation, operands, name = steps[number]
        renumbered[number] = graph.add(operation, *(renumbered[each] for each in operands), name=name)
    zero = graph.constant(0)
    read = {*_ROW_INPUTS, *(step.name for step in graph.steps)}
    read |= {rule.after_years or key for key, rule in formulas.inputs.items() if key in read}
    return replace(
        formulas,
        inputs={key: rule for key, rule in formulas.inputs.items() if key in read},
        balances=(),
        steps=tuple(graph.steps),
        opening=Phase({}, {CASH_VALUE: zero}),
        monthly=Phase({}, {"premiums": renumbered[premiums], "separate_account": zero}),
        maturity=None,
    )


def not_fixed_at_issue(premiums: Formulas) -> str | None:
    """Name something that these premium formulas read and that the contract does not fix, if there is any."""
    for operation, _, name in premiums.steps:
        if operation == "balance":
            return f"the balance state.{name}"
        if operation in ("series", "total_return"):
            return "the scenario"
        if operation == "clock" and name not in _CONTRACT_CLOCKS:
            return f"month.{name}"
        if operation == "q" and name == "mortality_table":
            return "the assumed mortality_table"
    return None


def annual_premiums(premiums: Formulas, rows: Rows) -> Floats:
    """Return the premiums by policy year and row. The rows are projected from issue."""
    kernel = Kernel(premiums, rows, ["premiums"], _BY_POLICY_YEAR)
    arrangement, years = kernel.arrangement, -(-rows.months // 12)
    found = np.zeros((rows.count + 1, years))  # The last row is for lanes that are left over.
    for _, market in kernel.blocks(np.arange(1)):
        for some in kernel.slices(1, lambda: None):
            units = kernel.positions[some].reshape(-1, arrangement.rows)
            sums = np.zeros((len(units), years, arrangement.width))
            kernel.run(some, market, 1, np.zeros((1, 1)), sums)
            found[units] = sums.swapaxes(1, 2)
    return found[:-1].T


def _policy_counts(formulas: Formulas) -> set[int]:
    """Return the steps that `state.policies` passes through during a month, as decrements reduce it."""
    counted, _ = reached(formulas, lambda step: step == Node("balance", name="policies"))
    counts, pending = set(), [formulas.monthly.state["policies"]]
    while pending:
        if (number := pending.pop()) in counted and number not in counts:
            counts.add(number)
            operation, operands, _ = formulas.steps[number]
            pending += operands[-2:] if operation in ("choose", "multiply") else operands[:1]
    return counts


EXPENSE_ALLOWANCE = 2.5 / 1000

SHOCK_LAPSE = 0.25
"""A lapse rate of this or more is a shock."""

POST_SHOCK_LIMIT = 1.35


@dataclass(frozen=True)
class NetPremiumBasis:
    q: Floats
    """0 once cover has ended."""
    interest: Floats
    lapse_rate: Floats
    """At the end of the year, after its deaths."""
    gross_premium: Floats
    net_premium: Floats
    terminal_reserve: Floats
    """At issue and at each anniversary, before that day's premium and before any floor."""

    def reserve(self, years: Floats, paid_to: Floats) -> Floats:
        """At any time since issue, with deaths spread evenly over the year, and at least the cost of
        insurance until `paid_to`. On an anniversary, it is that of the year that has just ended."""
        year = np.clip(np.floor(years).astype(np.intp), 0, len(self.q) - 1)
        policy, gone = np.arange(len(years)), years - year
        q, left = self.q[year, policy], 1 - gone
        persisting = (1 - q) * (1 - self.lapse_rate[year, policy]) * self.terminal_reserve[year + 1, policy]
        ahead = q * _continuous_annuity(self.interest, left) + persisting * (1 + self.interest) ** -left
        exact = np.where(gone > 0, ahead / (1 - gone * q), self.terminal_reserve[year, policy])
        return np.maximum(exact, q * np.maximum(paid_to - years, 0))


def net_premium_basis(q: Floats, gross_premium: Floats, interest: Floats) -> NetPremiumBasis:
    """From valuation mortality and the guaranteed annual premiums, both 0 once cover has ended."""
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

    # Of the shock lapses, only the one that net premiums most outweigh benefits after is limited.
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
    """Section 3.C.3.b, by the lengths of the periods over which the premium is level."""
    so_far = _years_level(gross_premium)
    to_come = _years_level(gross_premium[::-1])[::-1]
    period = so_far + to_come - 1
    ordinary = np.where((period < 5) | (period[0] < 5), 0.10, 0.06)

    next_premium, next_period = (np.pad(each[1:], ((0, 1), (0, 0))) for each in (gross_premium, period))
    increases = (next_premium > gross_premium) & (period > 1)
    # An increase of exactly 400% must count as one, however the premiums were rounded.
    steep = next_premium >= 5 * gross_premium * (1 - 1e-12)
    shock = np.select(
        [period <= 5, next_period == 1, period <= 10],
        [
            np.where(next_period == 1, 0.5, 0.25),
            np.where(steep, 0.8, 0.7),
            np.where(next_period <= 5, 0.5, 0.25),
        ],
        np.where(next_period <= 5, 0.7, 0.5),
    )
    more_to_pay = np.cumsum(next_premium[::-1], axis=0)[::-1] > 0
    return np.where(more_to_pay, np.where(increases, shock, ordinary), 0.0)


def _years_level(premium: Floats) -> NDArray[np.intp]:
    """For each year, how many years in a row the premium has then been the same."""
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
