"""The parts of the default rule for the target of a delta programme, in which a guarantee is one put.

The rule only sizes the hedge. Where it is wrong, the projection shows that as a hedge that works less well.
"""

import math

from seriatim_kernels import Month, clamp, output, where
from seriatim_kernels.dsl.inputs import number, rate
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import fixed_account, funds, glwb

AGEING = 0.1  # The rule expects the force of mortality to grow at this rate, as in Gompertz's law.
TINY = 1e-9


class DeltaHedge:
    volatility: float = rate("annual volatility of the funds, as the rule assumes it", low=0.01)
    beta: float = number("return of the funds for each unit of return on the index", high=3)
    lapse_rate: float = rate("annual, in the long run, as the rule assumes it", high=0.5)
    withdrawal_rate: float = rate("of a lifetime income that has not begun", default=0.05, high=0.25)
    share: float = rate("share of the guarantees that is hedged", default=1)


class HedgedPolicy(glwb.GlwbPolicy, fixed_account.FixedAccountPolicy):
    delta_hedge: DeltaHedge | None = group(DeltaHedge, adjustment=True)


class HedgedState(glwb.GlwbState, fixed_account.FixedAccountState):
    hedge_target: float = output("the amount of the index to hold; negative if short", role="hedge target")


def put_delta(
    rule: DeltaHedge, policy: HedgedPolicy, month: Month, state: HedgedState, strike: float, years: float
) -> float:
    """Return the Black-Scholes delta, in money, of a put on the account for an owner who may lapse."""
    # A logarithm that differs by scenario is slow, so the yield is made continuous by its series.
    ust_1y, fees = month.series("ust_1y"), 12 * funds.monthly_fee(policy)
    drift = (ust_1y - ust_1y * ust_1y / 4 - fees) * years
    account, deviation = max(state.account, TINY), rule.volatility * math.sqrt(max(years, TINY))
    if policy.fixed_account:
        deviation *= account / (account + state.fixed_value)
        account += state.fixed_value
    d1 = (math.log(account / max(strike, TINY)) + drift) * (1 / deviation) + deviation / 2
    kept: float = math.exp(-fees * years) * (1 - rule.lapse_rate) ** years
    return -state.account * _normal_tail(d1) * kept


def years_left(policy: HedgedPolicy, month: Month) -> float:
    return min(policy.term_years - month.policy_month / 12, 150)


def survival(policy: HedgedPolicy, month: Month) -> float:
    """Return the share of lives that the rule expects to reach the end of the term."""
    return math.exp(-_force(policy, month) * (math.exp(AGEING * years_left(policy, month)) - 1) / AGEING)


def years_until(policy: HedgedPolicy, month: Month, share_alive: float) -> float:
    return math.log(1 - AGEING * math.log(share_alive) / _force(policy, month)) / AGEING


def income_delta(rule: DeltaHedge, policy: HedgedPolicy, month: Month, state: HedgedState) -> float:
    """Take a lifetime income, up to the median age at death, as one payment half way through it."""
    if not (rider := policy.glwb):
        return 0
    start_age = max(rider.start_age, policy.cohorts[0].start_age) if policy.cohorts else rider.start_age
    end = min(years_until(policy, month, 0.5), years_left(policy, month))
    start = where(rider.locked_rate > 0, 0, clamp(start_age - month.age, 0, end))
    income = state.glwb_base * where(state.glwb_rate > 0, state.glwb_rate, rule.withdrawal_rate)
    return put_delta(rule, policy, month, state, income * (end - start), (start + end) / 2)


def _normal_tail(x: float) -> float:
    """Return N(-x) to within 0.00025, which is enough to size a hedge, and much quicker than `normal_cdf`.

    This is formula 26.2.18 of Abramowitz and Stegun.
    """
    z = min(abs(x), 40)
    base = 1 + z * (0.196854 + z * (0.115194 + z * (0.000344 + z * 0.019527)))
    between = 0.5 - 0.5 / ((base * base) * (base * base))
    return 0.5 - clamp(x * 1e9, -1, 1) * between  # Greeks would take a test of the sign for a jump.


def _force(policy: HedgedPolicy, month: Month) -> float:
    return max(month.q(policy.mortality_table) * policy.mortality_multiplier, TINY)
