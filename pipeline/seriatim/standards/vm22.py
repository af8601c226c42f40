"""VM-22, for annuities that are not variable. Only its stochastic reserve is given.

Its scenario reserves are floored and discounted as VM-21's are (sections 4.B.1 to 4.B.3).
"""

import polars as pl

from seriatim.inputs.segments import SegmentBasis
from seriatim.standards.figures import Method
from seriatim.standards.vm21 import VM21


class VM22(Method):
    def base_and_weight(self, segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
        """Allocate as VM-21 does, which is not the rule of VM-22's own section 13."""
        return VM21().base_and_weight(segment)
