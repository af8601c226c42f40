"""The fixed sub-account of a variable contract, whose money is in the general account and is credited.

Between `set_aside` and `credit_interest`, `state.account` holds only the funds, so that the events in between
charge and grow the funds alone. At all other times it is the whole account.
"""

from seriatim_kernels import Month, group, number
from seriatim_kernels.products.features import crediting, funds


class FixedAccount(crediting.FixedAccount):
    value: float = number("per policy", instead_of="share", part_of="account_value")


class FixedAccountPolicy(crediting.FixedAccountPolicy, funds.FundPolicy):
    fixed_account: FixedAccount | None = group(FixedAccount)


class FixedAccountState(crediting.CreditedState, funds.FundState):
    fixed_value: float
    """Each policy has this in the fixed account, before the month's interest."""
    fixed_interest: float


def open_fixed_account(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    crediting.open_fixed_rate(policy, month, state)
    if fixed := policy.fixed_account:
        state.general_account_share = min(funds.opening_share(policy, fixed), 1)


def set_aside(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    if policy.fixed_account:
        state.fixed_value = state.account * state.general_account_share
        state.account -= state.fixed_value


def credit_interest(policy: FixedAccountPolicy, month: Month, state: FixedAccountState) -> None:
    """Credit the fixed account, at a new rate if one is due, and add it back to the funds."""
    if policy.fixed_account:
        crediting.declare_fixed_rate(policy, month, state)
        state.fixed_interest = state.fixed_value * state.monthly_interest
        state.account_mid_month += state.fixed_value + state.fixed_interest / 2
        credited = state.fixed_value + state.fixed_interest
        state.account += credited
        if state.account > 0:
            state.general_account_share = credited / state.account
