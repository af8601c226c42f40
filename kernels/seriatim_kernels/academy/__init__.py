"""The American Academy of Actuaries' generator of Treasury yields and fund returns (AIRG)."""

from seriatim_kernels.academy.funds import FUNDS
from seriatim_kernels.academy.paths import SERIES, generate_paths
from seriatim_kernels.academy.rates import MEAN_REVERSION_POINT, TENORS, YIELD_FLOOR

__all__ = ["FUNDS", "MEAN_REVERSION_POINT", "SERIES", "TENORS", "YIELD_FLOOR", "generate_paths"]
