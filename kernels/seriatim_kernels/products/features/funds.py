"""The inputs and events of a separate account in one fund or several, whose mix drifts with their returns."""

from seriatim_kernels import Array, Fund, Month, balance, fund, group, number, rate, repeated, whole
from seriatim_kernels.products.features import account
from seriatim_kernels.products.features.account import AccountPolicy, AccountState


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
    )


class FundState(AccountState):
    # Money that is paid in or taken out is spread in proportion, so it leaves these shares as they are.
    share: Array = balance("of the account, in each further fund", per="further_funds")


def set_opening_mix(policy: FundPolicy, month: Month, state: FundState) -> None:
    for at, holding in enumerate(policy.further_funds):
        by_value = holding.value / policy.account_value if policy.account_value > 0 else 0
        state.share[at] = holding.share + by_value


def rebalance(policy: FundPolicy, month: Month, state: FundState) -> None:
    if policy.rebalancing and month.policy_month % policy.rebalancing.months == 0:
        set_opening_mix(policy, month, state)


def monthly_fee(policy: FundPolicy) -> float:
    """Return the share of the account that the insurer and the fund's manager take between them."""
    return (policy.account_fee + policy.fund_expense) / 12


def pay_fund_manager(policy: FundPolicy, state: FundState) -> None:
    state.fund_manager_fees = state.policies * (policy.fund_expense / 12) * state.account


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
