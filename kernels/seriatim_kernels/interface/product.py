"""A product: its inputs, its state, and its events in the order in which they happen."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from seriatim_kernels.interface.inputs import Policy
from seriatim_kernels.interface.state import State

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
