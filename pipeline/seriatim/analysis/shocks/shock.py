"""A shock, and the rules that it keeps whatever it moves."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from seriatim.errors import InputError, suggestion

LARGEST_MULTIPLE, LARGEST_YIELD_SHIFT = 10, 0.2
ASSETS = ("starting_assets", "spread", "borrowing_spread", "pimr")
OF_BONDS = ("bonds.default_cost", "bonds.investment_expense")
OF_HEDGING = ("hedging.trading_cost", "hedging.holding_cost", "hedging.error_factor")
VOLATILITIES = ("fund_volatility", "rate_volatility")
OF_SCENARIOS = ("yields", *VOLATILITIES)
NOT_OF_ROWS = ("cte_level", *OF_SCENARIOS, *ASSETS, *OF_BONDS, *OF_HEDGING)
"""A shock to anything else changes the rows of the in-force."""


@dataclass(frozen=True)
class Shock:
    """A change to one input of a run, for `seriatim.sensitivities`. Give one of `times`, `plus` and `to`.

    Args:
        what: Any number or age table that a product reads, such as "lapse_rate"; "yields"; "equity";
            "fund_volatility" or "rate_volatility"; "spread", "borrowing_spread", "starting_assets" or "pimr";
            "bonds.default_cost" or "bonds.investment_expense"; "hedging.trading_cost",
            "hedging.holding_cost" or "hedging.error_factor"; or "cte_level".
        times: The number to multiply it by.
        plus: The number to add to it.
        to: The number to set it to.
        only: The plans or segments that the shock applies to; for assets, segments; for yields, series.
        funds: For equity, the share of each fund that is in equities. The Academy's funds are known.

    Examples:
        >>> seriatim.Shock("lapse_rate", times=0.5).apply(0.04)
        0.02
    """

    what: str
    _: KW_ONLY
    times: float | None = None
    plus: float | None = None
    to: float | None = None
    only: str | Sequence[str] | None = None
    funds: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        amounts = [amount for amount in (self.times, self.plus, self.to) if amount is not None]
        if len(amounts) != 1 or not isinstance(amounts[0], Real) or not math.isfinite(amounts[0]):
            raise InputError(f"A shock to {self.what} takes one number: times=, plus= or to=.")
        if self.times is not None and not 0 <= self.times <= LARGEST_MULTIPLE:
            raise InputError(f"times is from 0 to {LARGEST_MULTIPLE}, not {self.times:g}: write +10% as 1.1.")
        if self.what == "equity" and self.times is None:
            raise InputError("A shock to equity takes times=: write a fall of 20% as times=0.8.")
        if self.what in VOLATILITIES and (self.times is None or self.only is not None):
            raise InputError(f"A shock to {self.what} takes times=, and no only=: it scales every series.")
        if self.funds is not None and (
            self.what != "equity" or not all(0 <= share <= 1 for share in self.funds.values())
        ):
            raise InputError("funds is for a shock to equity, and gives each fund a share from 0 to 1.")

    @property
    def named(self) -> list[str]:
        """Return the names in `only`, as a list."""
        return [self.only] if isinstance(self.only, str) else list(self.only or ())

    def apply(self, value: Any) -> Any:
        """Return a number or an array after this shock."""
        if self.times is not None:
            return value * self.times
        return value + self.plus if self.to is None else value * 0 + self.to  # An array keeps its shape.


def selected(shock: Shock, names: Collection[str], kind: str) -> list[str]:
    """Return those of the names that the shock's `only` selects, in any letter case."""
    if shock.only is None:
        return list(names)
    known = {name.casefold(): name for name in names}
    for name in shock.named:
        if name.casefold() not in known:
            raise InputError(f"There is no {kind} {name}; {suggestion(name, names)}")
    return list(dict.fromkeys(known[name.casefold()] for name in shock.named))


def require_effect(shock: Shock, is_read: bool, changed: bool) -> None:
    """Refuse a shock that misses, so that a change of 0 always means that the reserve is insensitive."""
    where = f" in {shock.only}" if shock.only is not None else ""
    if not is_read:
        raise InputError(f"Nothing{where} depends on {shock.what}, so the shock reaches nothing.")
    if not changed and shock.to is None and shock.apply(1.0) != 1:
        raise InputError(f"The shock reaches nothing: it leaves {shock.what}{where} as it is, such as at 0.")
