"""What an event may know of the month that it happens in."""

from typing import Protocol

from seriatim_kernels.interface.inputs import AgeTable, Fund, Table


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
