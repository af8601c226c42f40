"""Declaring a product's state: the named quantities of one policy, on one scenario, in one month."""

from typing import Any

_BALANCE = object()

CASH_FLOWS = (
    "premiums",
    "death_benefits",
    "surrender_benefits",
    "maturity_benefits",
    "expenses",
    "commissions",
    "fund_income",
    "fund_manager_fees",
)


def balance() -> Any:
    """A quantity that carries from month to month. It starts at 0 unless an opening event sets it."""
    return _BALANCE


class State:
    """What the engine reads after each month's events.

    Cash flows start each month at 0, and are totals for the row's policies. Subclasses add quantities:
    a `balance()` carries on, and any other must be set in a month before it is read.
    """

    policies: float = balance()
    """In force; starts at `policy_count`."""
    account: float = balance()
    """Per policy; held in the separate account, unless the product says otherwise."""
    cash_value: float
    """Per policy, what a surrender on the valuation date would pay; set by an opening event, or 0."""

    premiums: float
    death_benefits: float
    surrender_benefits: float
    maturity_benefits: float
    expenses: float
    commissions: float
    fund_income: float
    """What the separate account earned."""
    fund_manager_fees: float
    """What left the separate account for the fund's manager, and so never reaches the insurer."""


def quantities_of(declared: type[State]) -> list[str]:
    names = (name for ancestor in reversed(declared.__mro__) for name in _declared_in(ancestor))
    return list(dict.fromkeys(names))


def balances_of(declared: type[State]) -> list[str]:
    return [name for name in quantities_of(declared) if getattr(declared, name, None) is _BALANCE]


def _declared_in(ancestor: type) -> list[str]:
    balances = [name for name, value in vars(ancestor).items() if value is _BALANCE]
    return [*getattr(ancestor, "__annotations__", {}), *balances]
