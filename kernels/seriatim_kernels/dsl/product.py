"""A product: its inputs, its state, and its events in the order in which they happen."""

import dataclasses
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, Literal, Protocol

from seriatim_kernels.dsl.inputs import AgeTable, Fund, Input, Table
from seriatim_kernels.dsl.policy import Policy, groups_of, inputs_of, repeats_of
from seriatim_kernels.dsl.state import State, quantities_of

__all__ = ["Month", "Product", "ProductError"]

Standard = Literal["vm20", "vm21", "vm22", "formula", "pv", "market_consistent"]

Event = Callable[[Any, Any, Any], None]
"""An event is a function of the policy, the month and the state. It sets quantities on the state."""

PHASES = ("opening", "monthly", "maturity")


class ProductError(Exception):
    """A product's definition cannot be run. The message points at the line."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Product:
    """An insurance product, written as the events of one policy on one scenario in one month.

    Printing a product shows its events, and `help(product)` also lists its keys and its state.

    Args:
        name: The product's name, which is also the default segment of its plans.
        standard: The reserve standard of a segment that does not name one.
        policy: The class that declares the inputs.
        state: The class that declares the balances, cash flows and outputs.
        separate_account: Whether `state.account` is held in the separate account. If it is not, the
            account is only a promise, and the general account holds the money.
        opening: The events that run once, at the start of a row's first projected month.
        monthly: The events that run in each month of cover.
        maturity: The events that run at the start of the month after the term, for the policies left.
            If there are none, cover just ends.

    Examples:
        >>> def pay_survivors(policy, month, state):
        ...     state.maturity_benefits = state.policies * policy.face_amount
        >>> seriatim.Product(name="bond", standard="pv", policy=seriatim.Policy, maturity=[pay_survivors])
        Product bond (pv)
          maturity: pay_survivors
    """

    name: str
    standard: Standard
    policy: type[Policy]
    state: type[State] = State
    separate_account: bool = True
    opening: Sequence[Event] = ()
    monthly: Sequence[Event] = ()
    maturity: Sequence[Event] = ()

    def __post_init__(self) -> None:
        # `help` shows an instance's own docstring, if it has one, in place of its class's.
        object.__setattr__(self, "__doc__", _help_text(self))

    @property
    def events(self) -> list[Event]:
        return [*self.opening, *self.monthly, *self.maturity]

    def event(self, wanted: Event | str) -> Event:
        """Return the product's event of that name, or raise a ProductError that lists its events.

        Examples:
            >>> from seriatim.products import life, term
            >>> term.event("die") is life.die
            True
        """
        for event in self.events:
            if event is wanted or getattr(event, "__name__", None) == wanted:
                return event
        name = wanted if isinstance(wanted, str) else _names([wanted])
        raise ProductError(f"{name} is not an event of {self.name}: {_names(self.events)}.")

    def replace(
        self,
        event: Event | str,
        *,
        with_: Event | Sequence[Event],
        name: str | None = None,
        standard: Standard | None = None,
        policy: type[Policy] | None = None,
        state: type[State] | None = None,
        separate_account: bool | None = None,
        opening: Sequence[Event] | None = None,
        monthly: Sequence[Event] | None = None,
        maturity: Sequence[Event] | None = None,
    ) -> "Product":
        """Return a copy of the product in which one event is replaced by another, or by a list of any length.

        The event may be given by name. Each further argument that is given replaces that of the product.

        Examples:
            >>> from seriatim.products import term
            >>> def pay_double(policy, month, state):
            ...     state.death_benefits = state.deaths * 2 * policy.face_amount
            >>> term.replace("pay_face_amount", with_=pay_double, name="double").name
            'double'
        """
        given = locals()
        changes = {key: given[key] for key in self.__dataclass_fields__ if given[key] is not None}
        replaced, others = self.event(event), [with_] if callable(with_) else list(with_)
        for phase in PHASES:
            swapped = [new for old in getattr(self, phase) for new in (others if old is replaced else [old])]
            changes.setdefault(phase, swapped)
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        lines = [f"  {phase}: {_names(events)}" for phase in PHASES if (events := getattr(self, phase))]
        return "\n".join([f"Product {self.name} ({self.standard})", *lines])

    def _repr_html_(self) -> str:
        groups = [name for name in groups_of(self.policy) if name not in _repetitions(self)]
        keys = {key: _default(rule) for key, rule in inputs_of(self.policy, groups_of(self.policy)).items()}
        kinds = {name: quantity.kind for name, quantity in quantities_of(self.state).items()}
        contents = {
            **{f"{phase} events": _names(getattr(self, phase)) for phase in PHASES},
            "required keys": ", ".join(key for key in keys if keys[key] == "required"),
            "other keys": ", ".join(key for key in keys if keys[key] != "required"),
            "features": ", ".join(groups),
            "cash flows": ", ".join(name for name in kinds if kinds[name] == "cash flow"),
            "outputs": ", ".join(name for name in kinds if kinds[name] == "output"),
        }
        row = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        rows = "".join(row.format(label, escape(names)) for label, names in contents.items() if names)
        return f"<p><strong>Product {escape(self.name)} ({self.standard})</strong></p><table>{rows}</table>"


class Month(Protocol):
    """What an event can read of the time, the tables and the scenario, through its `month` argument."""

    index: float
    """The months since the valuation date count from 0."""
    policy_month: float
    """The whole months since issue count from 0."""
    policy_year: float
    """The policy year is 1 in the first year after issue."""
    age: float
    """The attained age is the issue age plus the whole policy years since issue."""
    at_last_age: bool
    """This is true at the last age of the policy's mortality table, at which cover ends."""
    valuation_time: float
    """This is the valuation date in calendar years, to the month: 31 December 2026 is 2027.0."""
    anniversary_time: float
    """This is the start of the policy year, in calendar years."""

    def q(self, table: Table) -> float:
        """Return the annual death rate at the attained age: select if there is one, or else ultimate."""

    def at_age(self, table: AgeTable) -> float:
        """Return the table's rate at the attained age. Its last rate applies to every later age."""

    def at_previous_age(self, table: AgeTable) -> float:
        """Return the table's rate in the policy year before, or in this one if it has none so early."""

    def compounded(self, table: AgeTable) -> float:
        """Return the product of 1 - rate, at the attained age, over time up to the middle of the policy year.

        Time runs from the valuation date, for at most the table's `for_years`. For a table with `since`, it
        runs from the middle of that year, and stops at the valuation date. A calendar year's rate applies
        from the middle of the year before to its own middle.
        """

    def total_return(self, fund: Fund) -> float:
        """Return what the fund earns over this month on this scenario."""

    def series(self, name: str) -> float:
        """Return a scenario column, such as `ust_10y`, as it stands at the start of this month."""


def _names(events: Sequence[Event]) -> str:
    return ", ".join(getattr(event, "__name__", repr(event)) for event in events)


def _repetitions(product: Product) -> set[str]:
    """Return the tables of each repeated group but its first, which stands for them all in a listing."""
    return {table for tables in repeats_of(product.policy).values() for table in tables[1:]}


def _help_text(product: Product) -> str:
    # `help` cuts the middle out of a long repr, so the events are listed again.
    lines = ["Events:", *(f"  {line}" for line in repr(product).splitlines()[1:]), ""]
    lines += ["Keys (a dot marks the key of a feature, which a plan writes as a table):"]
    for key, rule in inputs_of(product.policy, without=_repetitions(product)).items():
        facts = " | ".join(rule.choices), "by policy year" * rule.by_policy_year, _default(rule)
        lines.append(f"    {key} ({', '.join(filter(None, facts))}): {rule.meaning}")
    for name, tables in repeats_of(product.policy).items():
        lines.append(f"    The tables {tables[0]} to {tables[-1]} are alike, and events see them as {name}.")
    lines += ["", "State:"]
    for name, quantity in quantities_of(product.state).items():
        kind: str = quantity.kind + " array" * quantity.is_array
        if flow := quantity.cash_flow:
            kind += f" {'in' if flow.sign > 0 else 'out'}, at the {flow.timing} of the month"
        lines.append(f"    {name} ({kind}): {quantity.meaning}".removesuffix(": "))
    return "\n".join(lines)


def _default(rule: Input) -> str:
    """Say what happens when neither the plan nor the in-force gives the input."""
    default = rule.same_as or rule.default
    if default is not None:
        return f"default {str(bool(default)).lower() if rule.kind == 'flag' else default}"
    if rule.needed_with:
        return f"required with {rule.needed_with}"
    if rule.instead_of:
        return f"instead of {rule.instead_of}"
    return "optional" if rule.optional else "required"
