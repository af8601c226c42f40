"""A shock to an assumption, a market or the assets."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from seriatim.errors import InputError, suggestion

LARGEST_MULTIPLE = 10


@dataclass(frozen=True)
class Shock:
    """Multiply something (`times`), add to it (`plus`) or set it (`to`).

    `what` is any number that a product reads, such as "lapse_rate"; "yields"; "equity"; "spread",
    "borrowing_spread", "starting_assets" or "pimr"; or "cte_level".
    """

    what: str
    _: KW_ONLY
    times: float | None = None
    plus: float | None = None
    to: float | None = None
    only: str | Sequence[str] | None = None
    """The plans that it applies to; or, for the assets, the segments; or, for yields, the series."""
    funds: Mapping[str, float] | None = None
    """For equity, the share of each fund that is in equities. The Academy's funds are known."""

    def __post_init__(self) -> None:
        amounts = [amount for amount in (self.times, self.plus, self.to) if amount is not None]
        if len(amounts) != 1 or not isinstance(amounts[0], Real) or not math.isfinite(amounts[0]):
            raise InputError(f"A shock to {self.what} takes one number: times=, plus= or to=.")
        if self.times is not None and not 0 <= self.times <= LARGEST_MULTIPLE:
            raise InputError(f"times is from 0 to {LARGEST_MULTIPLE}, not {self.times:g}: write +10% as 1.1.")
        if self.what == "equity" and self.times is None:
            raise InputError("A shock to equity takes times=: write a fall of 20% as times=0.8.")
        if self.funds is not None and (
            self.what != "equity" or not all(0 <= s <= 1 for s in self.funds.values())
        ):
            raise InputError("funds is for a shock to equity, and gives each fund a share from 0 to 1.")

    def __call__(self, value: Any) -> Any:
        if self.times is not None:
            return value * self.times
        return value + self.plus if self.to is None else value * 0 + self.to

    def among(self, names: Collection[str], kind: str) -> list[str]:
        if self.only is None:
            return list(names)
        known = {name.casefold(): name for name in names}
        wanted = [self.only] if isinstance(self.only, str) else self.only
        for name in wanted:
            if name.casefold() not in known:
                raise InputError(f"there is no {kind} {name}; {suggestion(name, names)}")
        return list(dict.fromkeys(known[name.casefold()] for name in wanted))

    def require_effect(self, found: bool, changed: bool) -> None:
        """A result of no change must mean that the reserve is insensitive, not that the shock missed."""
        where = f" in {self.only}" if self.only is not None else ""
        if not found:
            raise InputError(f"nothing{where} depends on {self.what}, so the shock reaches nothing")
        if not changed and self.to is None and self(1.0) != 1:
            raise InputError(
                f"the shock reaches nothing: it leaves {self.what}{where} as it is, such as at 0"
            )
