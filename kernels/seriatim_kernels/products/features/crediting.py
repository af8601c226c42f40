"""The inputs and events of an account that is credited at a rate which the insurer declares."""

from seriatim_kernels import Month, balance, group, monthly_growth, rate, treasury, whole
from seriatim_kernels.products.features import account
from seriatim_kernels.products.features.account import AccountPolicy, AccountState


class Crediting:
    reference_yield: str = treasury("the yield that new rates follow")
    spread: float = rate("added to the yield; negative for a margin", low=-0.1, high=0.1, percent_from=0.1)
    speed: float = rate("share of the way to its target that a new rate moves", default=1)
    initial_years: float = whole("policy years before the first new rate", default=1, low=1, high=150)
    renewal_years: float = whole("policy years between later new rates", default=1, low=1, high=150)


class CreditedPolicy(AccountPolicy):
    credited_rate: float = rate("annual effective rate on the valuation date", high=0.2)
    guaranteed_rate: float = rate("annual; the least that is ever credited", high=0.2, percent_from=0.1)
    crediting: Crediting | None = group(Crediting)


class FixedAccount:
    """The credited part of a variable or an indexed account."""

    share: float = rate("share of the account", part_of="account_value")
    credited_rate: float = CreditedPolicy.credited_rate
    guaranteed_rate: float = CreditedPolicy.guaranteed_rate


class FixedAccountPolicy(AccountPolicy):
    fixed_account: FixedAccount | None = group(FixedAccount)
    crediting: Crediting | None = group(Crediting)


class CreditedState(AccountState):
    credited_rate: float = balance("the annual effective rate in force")
    monthly_interest: float = balance("that rate for a month, worked out only when it changes")


def annual_yield(month: Month, treasury: str) -> float:
    """Return a Treasury yield as an annual effective rate. Scenarios give it as a bond-equivalent yield."""
    quoted = month.series(treasury)
    return quoted * (1 + quoted / 4)


def set_rate(terms: CreditedPolicy | FixedAccount, state: CreditedState, rate: float) -> None:
    state.credited_rate = max(rate, terms.guaranteed_rate)
    state.monthly_interest = monthly_growth(state.credited_rate) - 1


def open_rate(policy: CreditedPolicy, month: Month, state: CreditedState) -> None:
    set_rate(policy, state, policy.credited_rate)


def is_renewal(rule: Crediting, month: Month) -> bool:
    since_first = month.policy_month - 12 * rule.initial_years
    return since_first >= 0 and since_first % (12 * rule.renewal_years) == 0


def renewed(rule: Crediting, month: Month, rate: float) -> float:
    target = annual_yield(month, rule.reference_yield) + rule.spread
    return rate + rule.speed * (target - rate)


def declare_rate(policy: CreditedPolicy, month: Month, state: CreditedState) -> None:
    if (rule := policy.crediting) and is_renewal(rule, month):
        set_rate(policy, state, renewed(rule, month, state.credited_rate))


def open_fixed_rate(policy: FixedAccountPolicy, month: Month, state: CreditedState) -> None:
    if fixed := policy.fixed_account:
        set_rate(fixed, state, fixed.credited_rate)
    elif policy.crediting:
        raise ValueError("crediting sets the rate of a fixed account, so the plan needs fixed_account too")


def declare_fixed_rate(policy: FixedAccountPolicy, month: Month, state: CreditedState) -> None:
    if (fixed := policy.fixed_account) and (rule := policy.crediting) and is_renewal(rule, month):
        set_rate(fixed, state, renewed(rule, month, state.credited_rate))


def credit_interest(policy: CreditedPolicy, month: Month, state: CreditedState) -> None:
    account.grow(state, state.monthly_interest)
