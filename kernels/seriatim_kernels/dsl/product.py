"""A product: its inputs, its state, and its events in the order in which they happen."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from seriatim_kernels.dsl.inputs import AgeTable, Fund, Policy, Table


class Month(Protocol):
    index: float
    """Months since the valuation date: 0 in the first month of the projection."""
    policy_month: float
    """Whole months since issue: 0 in the month of issue."""
    policy_year: float
    """1 in the first year after issue."""
    age: float
    """Attained age: the issue age plus whole policy years."""
    at_last_age: bool
    """Whether this is the last age of the policy's mortality table, at which cover ends."""
    valuation_time: float
    """The valuation date in calendar years, to the month: 2027.0 on 31 December 2026."""
    anniversary_time: float
    """The start of this policy year, likewise."""

    def q(self, table: Table) -> float:
        """The annual rate at the attained age: select where the table has one, else ultimate."""

    def at_age(self, table: AgeTable) -> float:
        """The table's rate at the attained age. Its last rate carries on."""

    def at_previous_age(self, table: AgeTable) -> float:
        """Its rate in the policy year before, or in this one if it has none so early."""

    def total_return(self, fund: Fund) -> float:
        """What the fund earns over this month on this scenario."""

    def series(self, name: str) -> float:
        """A scenario column, such as `ust_10y`, as seen at the start of this month."""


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


Standard = Literal["vm20", "vm21", "vm22", "pv"]

Event = Callable[[Any, Any, Any], None]
"""A function of (policy, month, state) that sets quantities on the state."""


class ProductError(Exception):
    """A product's definition cannot be run. The message points at the line."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Product:
    name: str
    standard: Standard
    """The reserve standard of a segment that does not name one."""
    policy: type[Policy]
    state: type[State] = State
    separate_account: bool = True
    """False if `state.account` is only a promise, whose money the general account holds."""
    opening: Sequence[Event] = ()
    """Once, at the start of the row's first projected month."""
    monthly: Sequence[Event] = ()
    """In each month of cover."""
    maturity: Sequence[Event] = ()
    """At the start of the month after the term, for the policies left. With none, cover just ends."""

    @property
    def events(self) -> list[Event]:
        return [*self.opening, *self.monthly, *self.maturity]

    def event(self, wanted: Event | str) -> Event:
        """One of its events, by name."""
        for event in self.events:
            if event is wanted or getattr(event, "__name__", None) == wanted:
                return event
        name = wanted if isinstance(wanted, str) else _names([wanted])
        raise ProductError(f"{name} is not an event of {self.name}: {_names(self.events)}.")

    def replace(self, event: Event | str, *, with_: Event | Sequence[Event], **changes: Any) -> "Product":
        """This product with one event, or the one of that name, swapped for another or for several.

        `changes` are other fields.
        """
        event = self.event(event)
        others = [with_] if callable(with_) else list(with_)

        def swapped(events: Sequence[Event]) -> list[Event]:
            return [new for old in events for new in (others if old is event else [old])]

        phases: dict[str, Any] = {
            phase: swapped(getattr(self, phase)) for phase in ("opening", "monthly", "maturity")
        }
        return dataclasses.replace(self, **(phases | changes))

    def __repr__(self) -> str:
        phases = {"opening": self.opening, "monthly": self.monthly, "maturity": self.maturity}
        lines = [f"  {phase}: {_names(events)}" for phase, events in phases.items() if events]
        return "\n".join([f"Product {self.name} ({self.standard})", *lines])


def _names(events: Sequence[Event]) -> str:
    return ", ".join(getattr(event, "__name__", repr(event)) for event in events)
