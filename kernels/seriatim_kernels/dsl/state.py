"""The state of a product: the balances, cash flows and outputs that its events set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from seriatim_kernels.dsl.inputs import require_one_of

__all__ = ["State", "balance", "cash_flow", "output"]

CashFlowRole = Literal["gross premium", "death benefit", "survival benefit", "expense"]
"""A role tells the reserves what a cash flow is, whatever the product calls it."""

OutputRole = Literal["hedge target"]

Direction = Literal["in", "out"]
Timing = Literal["start", "end"]

FUND_FLOWS = ("fund_income", "fund_manager_fees")
GENERAL_SHARE = "general_account_share"

LARGEST_ARRAY = 120
"""Each value of an array is a variable of the kernel, so the time to compile grows with the length."""


@dataclass(frozen=True)
class CashFlow:
    """How a cash flow counts in the reserves. Its sign is 1 if the insurer receives it, and otherwise -1."""

    sign: int
    timing: Timing = "start"
    role: CashFlowRole | None = None


@dataclass(frozen=True)
class Quantity:
    """The declaration of one attribute of a state. A bare annotation declares an intermediate."""

    kind: Literal["balance", "cash flow", "output", "fund flow", "intermediate"]
    meaning: str = ""
    cash_flow: CashFlow | None = None
    size: int | None = None
    per: str | None = None
    is_asset: bool = False
    role: OutputRole | None = None

    @property
    def is_total(self) -> bool:
        """Whether it is a total for the row's policies, which starts each month at 0."""
        return self.kind not in ("balance", "intermediate")

    @property
    def is_array(self) -> bool:
        return bool(self.size or self.per)

    def can_replace(self, inherited: "Quantity") -> bool:
        """Return whether the two differ at most in their wording and timing."""
        if (own := self.cash_flow) and (other := inherited.cash_flow):
            return (own.sign, own.role) == (other.sign, other.role)
        facts = ("kind", "is_array", "is_asset", "role")
        return all(getattr(self, fact) == getattr(inherited, fact) for fact in facts)


def balance(
    meaning: str = "", *, size: int | None = None, per: str | None = None, asset: bool = False
) -> Any:
    """Declare a quantity that carries from month to month. It starts at 0 unless an opening event sets it.

    Args:
        meaning: What the balance is, for `help(product)`.
        size: The length of an `Array` of balances. A trace shows them as `name_0`, `name_1` and so on.
        per: A `repeated` group of the policy. The balance is then an `Array` with a value for each of the
            plan's groups, which a trace shows under the group's number.
        asset: Whether the insurer holds this amount for each policy, as it does a policy loan. It then
            counts among the assets at each year end. Cash flows must pay for it and recover it.

    Examples:
        >>> class LoanState(seriatim.State):
        ...     loan: float = seriatim.balance("the loan outstanding, per policy")
        ...     past_rates: seriatim.Array = seriatim.balance("the last twelve loan rates", size=12)
    """
    if size is not None and (per or not 1 <= size <= LARGEST_ARRAY):
        raise ValueError(f"A balance takes either a size from 1 to {LARGEST_ARRAY}, or per.")
    return Quantity("balance", meaning, size=size, per=per, is_asset=asset)


def cash_flow(
    meaning: str, direction: Direction, *, timing: Timing = "start", role: CashFlowRole | None = None
) -> Any:
    """Declare a cash flow, which counts in `net_cashflow` and so in every reserve.

    It starts each month at 0, and events set it to a positive total for the row's policies. It has a column
    of its own in a run's detail and in traces, and can be charted by name.

    Args:
        meaning: What the cash flow is, for `help(product)`.
        direction: "in" if the insurer receives it, or "out" if the insurer pays it.
        timing: When in the month it falls. The end of a month is the start of the next, so an "end" amount
            is reported in the next month. At the mortality table's last age, where cover stops, and at
            maturity, it falls at once.
        role: What it is to the reserves. The net premium reserve collects each "gross premium", and
            VM-20's exclusion ratio is measured against each "death benefit" and "survival benefit".

    Examples:
        >>> class ParticipatingState(seriatim.State):
        ...     dividends: float = seriatim.cash_flow("paid to owners", "out", role="survival benefit")
    """
    require_one_of(get_args(Direction), direction, "A cash flow's direction")
    require_one_of(get_args(Timing), timing, "A cash flow's timing")
    require_one_of((None, *get_args(CashFlowRole)), role, "A cash flow's role")
    if role and (role == "gross premium") != (direction == "in"):
        raise ValueError(f"A cash flow with the role {role!r} cannot have the direction {direction!r}.")
    return Quantity("cash flow", meaning, CashFlow(1 if direction == "in" else -1, timing, role))


def output(meaning: str, *, role: OutputRole | None = None) -> Any:
    """Declare a total that is reported as a cash flow is, but does not count in `net_cashflow`.

    It starts each month at 0, and events set it to a total for the row's policies. Use it for a count, or
    for a part of a cash flow that you want to see under its own name.

    Args:
        meaning: What the output is, for `help(product)`.
        role: A "hedge target" is the amount of an index that a delta programme holds over the month.

    Examples:
        >>> class CountingState(seriatim.State):
        ...     claim_count: float = seriatim.output("the number of death claims")
    """
    require_one_of((None, *get_args(OutputRole)), role, "An output's role")
    return Quantity("output", meaning, role=role)


class State:
    """The quantities that every product has. A subclass declares those of its own product.

    An attribute is declared with `balance`, `cash_flow` or `output`. One that is only annotated is an
    intermediate result, which an event must set in each month before another reads it.
    """

    policies: float = balance("the number in force, which starts at policy_count")
    account: float = balance("per policy; it is in the separate account unless the product says otherwise")
    general_account_share: float = balance("the share of that account that is not in the separate account")
    cash_value: float
    """An opening event sets this to what a surrender on the valuation date would pay for each policy."""

    premiums: float = cash_flow("gross premiums", "in", role="gross premium")
    death_benefits: float = cash_flow("paid on death", "out", role="death benefit")
    surrender_benefits: float = cash_flow("paid on surrender or withdrawal", "out", role="survival benefit")
    maturity_benefits: float = cash_flow("paid for surviving", "out", role="survival benefit")
    expenses: float = cash_flow("the insurer's own costs", "out", role="expense")
    commissions: float = cash_flow("paid to agents", "out", role="expense")

    fund_income: float = cast(float, Quantity("fund flow", "what the separate account earned"))
    fund_manager_fees: float = cast(float, Quantity("fund flow", "what the fund's manager took from it"))

    @staticmethod
    def derived_totals(start: Mapping[str, Any], end: Mapping[str, Any], matures: bool) -> dict[str, Any]:
        """Return totals that only report on a month, from the quantities before and after its events.

        They follow whichever events a variation has, and a quantity that it declares keeps its name.
        """
        return {}


def quantities_of(declared: type[State]) -> dict[str, Quantity]:
    """Return the quantities of a state by name, inherited ones first."""
    found: dict[str, Quantity] = {}
    for ancestor in reversed(declared.__mro__):
        for name in vars(ancestor).get("__annotations__", {}):
            # An annotation must not count in the reserve just because a feature has that name too.
            old = found.get(name)
            if not old or old.is_asset or (old.cash_flow and name not in vars(State)):
                found[name] = Quantity("intermediate")
        found |= {name: value for name, value in vars(ancestor).items() if isinstance(value, Quantity)}
    return found


def cash_flows_of(declared: type[State]) -> dict[str, CashFlow]:
    return {name: each.cash_flow for name, each in quantities_of(declared).items() if each.cash_flow}
