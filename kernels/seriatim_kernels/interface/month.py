"""What an event may know of the month that it happens in."""

from typing import Protocol

from seriatim_kernels.interface.inputs import Fund, Table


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

    def q(self, table: Table) -> float:
        """The annual rate at the attained age: select where the table has one, else ultimate."""

    def total_return(self, fund: Fund) -> float:
        """What the fund earns over this month on this scenario."""

    def series(self, name: str) -> float:
        """A scenario column, such as `ust_10y`, as seen at the start of this month."""
