"""The fixed sub-account of a variable contract, whose money is in the general account and is credited.

Between `set_aside` and `credit_interest`, `state.account` holds only the funds, so that the events in between
charge and grow the funds alone. At all other times it is the whole account.
"""

from seriatim_kernels import Month, balance, group, monthly_growth, number, rate
from seriatim_kernels.products.features import funds
from seriatim_kernels.products.features.crediting import Crediting, is_renewal, renewed


class FixedAccount:
    share: float = rate("share of the account", part_of="account_value")
    value: float = number("per policy", instead_of="share", part_of="account_value")
    credited_rate: float = rate("annual effective rate on the valuation date", high=0.2)
    guaranteed_rate: float = rate("annual; the least that is ever credited", high=0.2, percent_from=0.1)


class FixedAccountPolicy(funds.FundPolicy):
    fixed_account: FixedAccount | None = group(FixedAccount)
    crediting: Crediting | None = group(Crediting)


class FixedAccountState(funds.FundState):
    fixed_rate: float = balance("the annual effective rate that the fixed account earns")
    fixed_monthly_rate: float = balance("that rate for a month, worked out only when it changes")
    fixed_value: float
    """Each policy has this in the fixed account, before the month's interest."""
    fixed_interest: float


def set_fixed_rate(fixed: FixedAccount, state: FixedAccountState, rate: float) -> None:
    state.fixed_rate = max(rate, fixed.guaranteed_rate)
    state.fixed_monthly_rate = monthly_growth(state.fixed_rate) - 1


def open_fixed_account(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    if fixed := policy.fixed_account:
        state.general_account_share = min(funds.opening_share(policy, fixed), 1)
        set_fixed_rate(fixed, state, fixed.credited_rate)
    elif policy.crediting:
        raise ValueError("crediting sets the rate of a fixed account, so the plan needs fixed_account too")


def set_aside(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    if policy.fixed_account:
        state.fixed_value = state.account * state.general_account_share
        state.account -= state.fixed_value


def credit_interest(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    """Credit the fixed account, at a new rate if one is due, and add it back to the funds."""
    if fixed := policy.fixed_account:
        if (rule := policy.crediting) and is_renewal(rule, month):
            set_fixed_rate(fixed, state, renewed(rule, month, state.fixed_rate))
        state.fixed_interest = state.fixed_value * state.fixed_monthly_rate
        state.account_mid_month += state.fixed_value + state.fixed_interest / 2
        credited = state.fixed_value + state.fixed_interest
        state.account += credited
        if state.account > 0:
            state.general_account_share = credited / state.account
