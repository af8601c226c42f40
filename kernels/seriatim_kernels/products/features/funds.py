"""The inputs and events of a separate account in one fund or several, whose mix drifts with their returns."""

from typing import Protocol

from seriatim_kernels import Array, Fund, Month, balance, fund, group, number, rate, repeated, whole
from seriatim_kernels.products.features import account
from seriatim_kernels.products.features.account import AccountPolicy, AccountState


class Part(Protocol):
    """A part of the account is given as a share or as a value, and the other is 0."""

    share: float
    value: float


class Holding:
    """A further fund, and the part of the account that it holds. The main fund holds the rest."""

    name: Fund = fund("the scenario column that it earns")
    share: float = rate("share of the account", part_of="account_value", invested_in="name")
    value: float = number("per policy", instead_of="share", part_of="account_value", invested_in="name")


class Rebalancing:
    months: float = whole("policy months between returns to the opening mix", low=1, high=120)


class FundPolicy(AccountPolicy):
    account_value: float = number("opening value per policy", zero_before_issue=True, invested_in="fund")
    fund: Fund = fund("the scenario column of the main fund")
    further_funds: tuple[Holding, ...] = repeated(Holding, "fund", first=2)
    rebalancing: Rebalancing | None = group(Rebalancing)
    account_fee: float = rate("annual share of the account", default=0, high=0.5, percent_from=0.05)
    fund_expense: float = rate(
        "annual share of the account that the fund's manager takes",
        default=0,
        high=0.5,
        percent_from=0.05,
        adjustment=True,
        not_below="revenue_sharing",
    )
    revenue_sharing: float = rate(
        "annual share of the account that the manager pays back", 0, percent_from=0.05, adjustment=True
    )
    trail_commission: float = rate(
        "annual share of the account", 0, high=0.1, by_policy_year=True, percent_from=0.05, adjustment=True
    )


class FundState(AccountState):
    # Money that is paid in or taken out is spread in proportion, so it leaves these shares as they are.
    share: Array = balance("of the funds, in each further fund", per="further_funds")


def opening_share(policy: FundPolicy, part: Part) -> float:
    return part.share + (part.value / policy.account_value if policy.account_value > 0 else 0)


def set_opening_mix(policy: FundPolicy, month: Month, state: FundState) -> None:
    for at, holding in enumerate(policy.further_funds):
        state.share[at] = opening_share(policy, holding)
        if fixed := getattr(policy, "fixed_account", None):
            in_funds = 1 - opening_share(policy, fixed)
            state.share[at] = min(state.share[at] / in_funds, 1) if in_funds > 0 else 0


def rebalance(policy: FundPolicy, month: Month, state: FundState) -> None:
    if policy.rebalancing and month.policy_month % policy.rebalancing.months == 0:
        set_opening_mix(policy, month, state)


def monthly_fee(policy: FundPolicy) -> float:
    """Return the share of the account that the insurer and the fund's manager take between them."""
    return (policy.account_fee + policy.fund_expense) / 12


def pay_fund_manager(policy: FundPolicy, state: FundState) -> None:
    """Pay the manager, less the revenue that it shares with the insurer."""
    kept = policy.fund_expense - policy.revenue_sharing
    state.fund_manager_fees = state.policies * (kept / 12) * state.account


def pay_trail_commission(policy: FundPolicy, month: Month, state: FundState) -> None:
    state.commissions += state.policies * (policy.trail_commission / 12) * state.account


def earn_returns(policy: FundPolicy, month: Month, state: FundState) -> None:
    returns = [month.total_return(holding.name) for holding in policy.further_funds]
    overall = first = month.total_return(policy.fund)
    for share, earned in zip(state.share, returns, strict=True):
        overall += share * (earned - first)
    account.grow(state, overall)
    for at, earned in enumerate(returns):
        state.share[at] = state.share[at] * (1 + earned) / (1 + overall) if overall > -1 else 0


def count_fund_income(policy: FundPolicy, month: Month, state: FundState) -> None:
    """Total the funds' earnings. Those who stay earn the month's interest, and those who left earn half."""
    state.fund_income = state.interest * (state.policies + (state.deaths + state.lapses) / 2)
