"""The numerical core of Seriatim, which takes arrays and returns arrays.

The names that this package exports are the product language. Users import them from `seriatim.products`.
"""

from seriatim_kernels.dsl.arrays import *  # noqa: F403
from seriatim_kernels.dsl.functions import *  # noqa: F403
from seriatim_kernels.dsl.inputs import *  # noqa: F403
from seriatim_kernels.dsl.policy import *  # noqa: F403
from seriatim_kernels.dsl.product import *  # noqa: F403
from seriatim_kernels.dsl.state import *  # noqa: F403
