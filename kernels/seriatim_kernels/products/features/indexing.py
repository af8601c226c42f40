"""The inputs and events of an account that earns index credits, and of the options that hedge them.

Money is held in segments that last a year, and whatever is in none is the fixed account. One segment runs
from each anniversary or, with `segments`, a new one opens in every month. The newest is at position 0.
"""

import math

from seriatim_kernels import Array, Fund, Month, balance, cash_flow, clamp, output
from seriatim_kernels.dsl.inputs import choice, index_series, number, rate, treasury
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import account, crediting, options
from seriatim_kernels.products.features.crediting import CreditedState, Crediting, FixedAccountPolicy

POINT_TO_POINT, MONTHLY_SUM, MONTHLY_AVERAGE = range(3)
METHODS = {"point_to_point": POINT_TO_POINT, "monthly_sum": MONTHLY_SUM, "monthly_average": MONTHLY_AVERAGE}

CAP_LAST, SPREAD_LAST, CAP_FIRST = range(3)
ORDERS = {"cap_last": CAP_LAST, "spread_last": SPREAD_LAST, "cap_first": CAP_FIRST}

CAP, PARTICIPATION = range(2)
NO_CAP = 10

PRESCRIBED_RETURN = "prescribed_option_return"
"""The engine adds this scenario column: what options return on their cost where VM-20 fixes it, or 0."""


class Index:
    series: Fund = index_series("the scenario column of the index's monthly returns")
    dividends_included: float = rate("annual yield to take off a total return", 0, high=0.1, adjustment=True)
    method: float = choice("how the year's gain is measured", METHODS, "point_to_point", adjustment=True)
    cap: float = rate("greatest credit", NO_CAP, high=NO_CAP, by_policy_year=True, percent_from=1.5)
    participation: float = rate("share of the gain", default=1, high=5, by_policy_year=True)
    spread: float = rate("taken off that share", default=0, high=0.2, adjustment=True)
    floor: float = rate("least credit", default=0, high=0.2)
    order: float = choice("of cap, participation and spread", ORDERS, "cap_last", adjustment=True)
    option_budget: float = rate("cost of options, as a share of a segment", 0, high=0.2, by_policy_year=True)
    hedged_share: float = rate("share of each segment for which options are bought", default=1)
    hedge_margin: float = rate("share of the options' payoff that is lost", default=0.2)
    growth: float = number("the index now over at the segment's start", 1, high=5, invested_in="series")
    sum_so_far: float = number("of the segment's monthly gains", default=0, low=-12, high=12)


class Renewal(Crediting):
    """The option budget follows a yield as a credited rate does, and the cap is what it will buy."""

    solve_for: float = choice(
        "the term", {"cap": CAP, "participation": PARTICIPATION}, "cap", adjustment=True
    )
    minimum: float = rate("the least that the contract guarantees for that term", high=5, percent_from=1.5)
    maximum: float = rate(
        "the most that is declared", NO_CAP, high=NO_CAP, not_below="minimum", percent_from=5
    )
    volatility: float = rate("the options' implied volatility", low=0.01)
    dividend_yield: float = rate("annual, continuously compounded", high=0.1)
    risk_free_yield: str = treasury("the yield at which options are priced", default="ust_1y")


def _segments_under_way() -> type:
    """Declare the value, growth and sum of the segments that opened 1 to 12 months ago."""
    inputs = {}
    for age in range(1, 13):
        value = f"value_{age}"
        inputs[value] = number("per policy", needed_with="account_value", part_of="account_value")
        inputs[f"growth_{age}"] = number(
            "as index.growth", high=5, needed_with=value, invested_in="index.series"
        )
        inputs[f"sum_so_far_{age}"] = Index.sum_so_far
    return type("Segments", (), inputs)


class IndexedPolicy(FixedAccountPolicy):
    # These are no inputs of an indexed product, since only its fixed account has such rates.
    credited_rate: float = 0
    guaranteed_rate: float = 0
    index: Index = group(Index, always=True)
    renewal: Renewal | None = group(Renewal)
    segments: object | None = group(_segments_under_way())


class IndexedState(CreditedState):
    segment_value: Array = balance("per policy", size=12)
    index_growth: Array = balance("since the segment opened, or for a monthly sum since last month", size=12)
    index_sum: Array = balance("of the segment's monthly gains", size=12)
    cap: Array = balance(size=12)
    participation: Array = balance(size=12)
    option_price: Array = balance("as a share of the segment", size=12)
    option_budget: float = balance("where it follows a yield")
    options_held: float = balance("the cost of those that were bought before the valuation date")
    payoff_due: float = balance("from the options of the last segment to end")
    credit_rate: float
    """The oldest segment earns this if it ends in the month."""
    option_cost: float = cash_flow("paid for index options", "out")
    option_payoff: float = cash_flow("received from index options", "in")
    index_credits: float = output("added to accounts")


def segment_count(policy: IndexedPolicy) -> int:
    return 12 if policy.segments else 1


def segment_opens(policy: IndexedPolicy, policy_month: float) -> bool:
    return bool(policy.segments) or policy_month % 12 == 0


def indexed_share(policy: IndexedPolicy) -> float:
    return 1 - policy.fixed_account.share if policy.fixed_account else 1


def greatest_credit(index: Index, cap: float, participation: float) -> float:
    scaled = cap * participation if index.order == CAP_FIRST else cap
    return scaled if index.order == CAP_LAST else scaled - index.spread


def set_terms(index: Index, state: IndexedState, at: int) -> None:
    state.cap[at], state.participation[at] = index.cap, index.participation
    state.option_price[at] = index.option_budget


def open_segments(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    index = policy.index
    if policy.renewal and index.option_budget == 0:
        raise ValueError("renewal declares what the budget buys, so give today's index.option_budget")
    if policy.renewal and index.method == MONTHLY_SUM:
        raise ValueError("the options of monthly_sum cannot be priced; remove renewal, and give index.cap")
    if policy.renewal:
        state.option_budget = index.option_budget
    for at in range(segment_count(policy)):
        opening = [indexed_share(policy) * state.account, index.growth, index.sum_so_far]
        if policy.segments:
            opening = [
                getattr(policy.segments, f"{key}_{at + 1}") for key in ("value", "growth", "sum_so_far")
            ]
        state.segment_value[at], state.index_growth[at], state.index_sum[at] = opening
        set_terms(index, state, at)


def settle_opening_segment(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Credit a segment that ends just after the valuation date, unless the in-force shows no change for it.

    Its options are worth their payoff, which is therefore among the starting assets already.
    """
    last = segment_count(policy) - 1
    if segment_opens(policy, month.policy_month):
        if state.index_growth[last] == 1 and state.index_sum[last] == 0:
            state.segment_value[last] = 0
        end_segment(policy, state)
    held = sum(state.segment_value[: last + 1])
    state.options_held = state.policies * held * policy.index.option_budget * policy.index.hedged_share


def settle_options(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Collect the payoff. Options that are already held are among the assets, so month 0 pays their cost."""
    if segment_opens(policy, month.policy_month):
        state.option_payoff = state.payoff_due
    if month.index == 0:
        state.option_cost = state.options_held


def start_segment(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    if segment_opens(policy, month.policy_month):
        if policy.segments:
            terms = state.cap, state.participation, state.option_price
            for by_segment in (state.segment_value, state.index_growth, state.index_sum, *terms):
                by_segment[1:] = by_segment[:-1]
        state.segment_value[0], state.index_growth[0], state.index_sum[0] = 0, 1, 0
        if not policy.renewal or month.policy_year <= policy.renewal.initial_years:
            set_terms(policy.index, state, 0)


def option_market(index: Index, rule: Renewal, month: Month) -> options.Market:
    accumulation = 1 + crediting.annual_yield(month, rule.risk_free_yield)
    forward, volatility = accumulation * math.exp(-rule.dividend_yield), rule.volatility
    if index.method == MONTHLY_AVERAGE:  # This is a lognormal with about the average's mean and variance.
        forward, volatility = forward ** (13 / 24), volatility * math.sqrt(13 * 25 / (6 * 12**2))
    return options.Market(forward, volatility, 1 / accumulation)


def strike_for(index: Index, credit: float, participation: float) -> float:
    """Return the level of the index at which a segment earns this credit."""
    return 1 + (credit + index.spread) / max(participation, 1e-9)


def price_above_floor(index: Index, market: options.Market, cap: float, participation: float) -> float:
    """Return the price of the call spread that pays all of the credit but its floor."""
    credits = index.floor, max(greatest_credit(index, cap, participation), index.floor)
    bought, sold = (options.call_price(market, strike_for(index, each, participation)) for each in credits)
    return participation * (bought - sold)


def renew_budget(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    if (rule := policy.renewal) and crediting.is_renewal(rule, month):
        state.option_budget = max(crediting.renewed(rule, month, state.option_budget), 0)


def renew_terms(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Declare the cap, or the participation, that the budget buys once it has paid for the floor."""
    if (rule := policy.renewal) and crediting.is_renewal(rule, month):
        index, market = policy.index, option_market(policy.index, rule, month)
        budget = state.option_budget - index.floor * market.discount
        cap, share = index.cap, max(index.participation, 1e-9)
        if rule.solve_for == CAP:
            bought = strike_for(index, index.floor, share)
            to_raise = options.call_price(market, bought) - max(budget, 0) / share
            credit = (options.strike_at_price(market, to_raise, bought) - 1) * share - index.spread
            none, whole = greatest_credit(index, 0, share), greatest_credit(index, 1, share)
            cap = (credit - none) / (whole - none) if to_raise > options.LEAST_PRICE else NO_CAP
            cap = clamp(cap, rule.minimum, rule.maximum)
        else:
            share *= budget / max(price_above_floor(index, market, cap, share), options.LEAST_PRICE)
            share = clamp(share, rule.minimum, rule.maximum)
        state.cap[0], state.participation[0] = cap, share


def price_options(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Price the declared terms, which cost more than the budget where the guaranteed minimum binds."""
    if (rule := policy.renewal) and month.policy_month % 12 == 0 and month.policy_year > rule.initial_years:
        index, market = policy.index, option_market(policy.index, rule, month)
        calls = price_above_floor(index, market, state.cap[0], state.participation[0])
        state.option_price[0] = calls + index.floor * market.discount


def reduce_segments(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Take from the segments, in proportion, whatever has left the account beyond the fixed account."""
    if policy.segments:
        held = sum(state.segment_value)
        state.segment_value[:] = state.segment_value * (state.account / held if held > state.account else 1)
    else:
        state.segment_value[0] = min(state.segment_value[0], state.account)


def fund_segment(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Bring the segments up to their share, and buy options. A segment under way takes only premiums."""
    if (opens := segment_opens(policy, month.policy_month)) | (state.premium > 0):
        held = sum(state.segment_value[: segment_count(policy)])
        short = max(indexed_share(policy) * state.account - held, 0)
        added = short if opens or not policy.fixed_account else min(short, state.premium)
        state.segment_value[0] += added
        state.option_cost += state.policies * (added * state.option_price[0] * policy.index.hedged_share)


def credit_fixed_account(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    fixed = state.account - sum(state.segment_value[: segment_count(policy)])
    account.earn(state, fixed * state.monthly_interest if policy.fixed_account else 0)


def follow_index(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    index = policy.index
    change = (1 + month.total_return(index.series)) * (1 - index.dividends_included / 12)
    for at in range(segment_count(policy)):
        growth = state.index_growth[at] * change
        if index.method == MONTHLY_SUM:
            state.index_sum[at] += min(growth - 1, state.cap[at])
        elif index.method == MONTHLY_AVERAGE:
            state.index_sum[at] += growth - 1
        state.index_growth[at] = 1 if index.method == MONTHLY_SUM else growth


def set_credit_rate(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    index, at = policy.index, segment_count(policy) - 1
    gain, greatest = (
        state.index_growth[at] - 1,
        greatest_credit(index, state.cap[at], state.participation[at]),
    )
    if index.method == MONTHLY_SUM:
        gain, greatest = state.index_sum[at], NO_CAP  # Its cap has applied to each month.
    elif index.method == MONTHLY_AVERAGE:
        gain = state.index_sum[at] / 12
    state.credit_rate = max(index.floor, min(greatest, state.participation[at] * gain - index.spread))


def end_segment(policy: IndexedPolicy, state: IndexedState) -> float:
    """Credit the oldest segment, release its money, and return the credit per policy."""
    at = segment_count(policy) - 1
    credit: float = state.segment_value[at] * state.credit_rate
    state.account += credit
    state.segment_value[at] = 0
    return credit


def credit_segment(policy: IndexedPolicy, month: Month, state: IndexedState) -> None:
    """Credit a segment in its last month. Those who leave in that month have the credit, and others none."""
    if segment_opens(policy, month.policy_month + 1):
        credit = end_segment(policy, state)
        state.interest += credit
        state.account_mid_month += credit
        state.index_credits = state.policies * credit
        was_hedged = state.option_price[segment_count(policy) - 1] > 0
        paid_back = policy.index.hedged_share * (1 - policy.index.hedge_margin)
        state.payoff_due = state.index_credits * paid_back * was_hedged


INVESTING = (start_segment, renew_budget, renew_terms, price_options, reduce_segments, fund_segment)
"""These events follow the month's premiums and charges."""
