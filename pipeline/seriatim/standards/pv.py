"""The `pv` standard: the present value of net outgo, for pricing and for comparison with other models.

It is not part of the Valuation Manual. It holds no assets, has no floor and adds no figure to the CTE70 of
the present values. Each policy is allocated the present value of its own cash flows in the tail.
"""

from seriatim.standards.method import Method


class PresentValue(Method):
    """Every step is the default one."""
