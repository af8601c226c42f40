"""The fixed deferred annuity: a credited account, whose owners leave when the market pays more."""

from seriatim_kernels import Month, Product, balance, clamp, monthly, monthly_growth
from seriatim_kernels.dsl.inputs import number, rate, treasury, whole
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import account, crediting, life
from seriatim_kernels.products.features.account import PartialWithdrawals
from seriatim_kernels.products.features.crediting import CreditedPolicy, CreditedState, annual_yield


class RateLapse:
    market_yield: str = treasury("the yield that competitors' rates follow")
    market_spread: float = rate("added to the yield", default=0, low=-0.1, high=0.1, percent_from=0.1)
    threshold: float = rate("lead of the market that has no effect", default=0, high=0.1, percent_from=0.1)
    sensitivity: float = rate(
        "annual lapses added by a lead of one point", high=0.5, by_policy_year=True, percent_from=0.25
    )
    exponent: float = number("power of the lead, in points", default=2, low=0.5, high=5, by_policy_year=True)
    deterrence: float = number("share of the effect lost per unit of surrender charge", default=0, high=100)
    floor: float = rate("least annual lapse rate", default=0, percent_from=0.25)
    cap: float = rate("greatest annual lapse rate", default=0.9, not_below="floor")


class Nonforfeiture:
    value: float = number("least surrender value, per policy, on the valuation date", zero_before_issue=True)
    interest: float = rate("its annual growth", high=0.2, percent_from=0.1)
    premium_share: float = rate("share of premium that it gains", default=0.875)


class MarketValueAdjustment:
    reference_yield: str = treasury("the yield that the contract names")
    initial_yield: float = rate("that yield when the period began, as quoted", low=-0.02, high=0.2)
    years: float = whole("policy years from issue until the period ends", high=150)
    spread: float = rate("added to the current yield", default=0, low=-0.1, high=0.1, percent_from=0.1)
    limit: float = rate("greatest adjustment either way, as a share", default=1, by_policy_year=True)


class FixedAnnuityPolicy(CreditedPolicy):
    face_amount: float = number("used only in control totals", default=0)
    premium: float = number("amount of each premium", default=0)
    free_share: float = rate("share of the account that bears no surrender charge", default=0)
    partial_withdrawals: PartialWithdrawals | None = group(PartialWithdrawals)
    nonforfeiture: Nonforfeiture | None = group(Nonforfeiture)
    mva: MarketValueAdjustment | None = group(MarketValueAdjustment)
    rate_lapse: RateLapse | None = group(RateLapse)


class FixedAnnuityState(CreditedState):
    minimum_value: float = balance("the nonforfeiture value, per policy")
    surrender_value: float
    """A policy that is surrendered in the middle of the month receives this."""


def surrender_value(
    policy: FixedAnnuityPolicy, state: FixedAnnuityState, account: float, adjustment: float | None = None
) -> float:
    charge = policy.surrender_charge if adjustment is None else policy.surrender_charge - adjustment
    value = account * (1 - charge * (1 - policy.free_share))
    return max(value, state.minimum_value) if policy.nonforfeiture else value


def open_account(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    state.account = policy.account_value
    if policy.nonforfeiture:
        state.minimum_value = policy.nonforfeiture.value
    state.cash_value = surrender_value(policy, state, state.account)


def withdraw_in_part(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    if policy.partial_withdrawals:
        state.partial_withdrawal = state.account * monthly(policy.partial_withdrawals.rate)
        account.withdraw(state, state.partial_withdrawal)


def roll_minimum_value(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    if law := policy.nonforfeiture:
        state.minimum_value += state.premium * law.premium_share
        if policy.partial_withdrawals:
            state.minimum_value -= state.partial_withdrawal
        state.minimum_value *= monthly_growth(law.interest)


def pay_death_benefit(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    state.surrender_value = surrender_value(policy, state, state.account_mid_month)
    state.death_benefits = state.deaths * max(state.account_mid_month, state.surrender_value)


def adjust_for_market(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    """Adjust surrenders, but neither deaths nor the reserve's floor, since assets are held at book value."""
    if (mva := policy.mva) and (months_left := 12 * mva.years - month.policy_month - 1) > 0:
        ratio = (1 + mva.initial_yield) / (1 + month.series(mva.reference_yield) + mva.spread)
        adjustment = clamp(ratio ** (months_left / 12) - 1, -mva.limit, mva.limit)
        state.surrender_value = max(surrender_value(policy, state, state.account_mid_month, adjustment), 0)


def annual_lapse_rate(
    policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState, credited_rate: float
) -> float:
    """Raise lapses when the market leads the credited rate, and cut them when it trails."""
    annual = policy.lapse_rate
    if rule := policy.rate_lapse:
        lead = annual_yield(month, rule.market_yield) + rule.market_spread - credited_rate
        points = 100 * max(lead - rule.threshold, -lead, 0)
        effect = (rule.sensitivity if lead > 0 else -rule.sensitivity) * points**rule.exponent
        # A surrender charge damps the effect in both directions.
        charge = 1 - state.surrender_value / state.account_mid_month if state.account_mid_month > 0 else 0
        annual = clamp(annual + effect * max(1 - rule.deterrence * charge, 0), rule.floor, rule.cap)
    return annual


def lapse_with_rates(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    annual = annual_lapse_rate(policy, month, state, state.credited_rate)
    state.lapse_rate = life.lapsing_share(policy, month, annual)


def pay_surrenders(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    state.surrender_benefits += state.lapses * state.surrender_value


def pay_maturity_benefit(policy: FixedAnnuityPolicy, month: Month, state: FixedAnnuityState) -> None:
    benefit = max(state.account, surrender_value(policy, state, state.account))
    state.maturity_benefits = state.policies * benefit


fixed_annuity = Product(
    name="fixed_annuity",
    standard="vm22",
    policy=FixedAnnuityPolicy,
    state=FixedAnnuityState,
    separate_account=False,
    opening=[life.set_price_level, open_account, crediting.open_rate],
    monthly=[
        life.collect_premium,
        life.pay_commissions,
        life.pay_expenses,
        account.invest_premium,
        withdraw_in_part,
        roll_minimum_value,
        crediting.declare_rate,
        crediting.credit_interest,
        life.set_mortality_rate,
        life.die,
        life.pay_claim_expenses,
        pay_death_benefit,
        adjust_for_market,
        lapse_with_rates,
        life.lapse,
        pay_surrenders,
    ],
    maturity=[pay_maturity_benefit],
)
