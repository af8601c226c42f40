"""The interface that products are written with, and the built-in products."""

from seriatim_kernels import *  # noqa: F403
from seriatim_kernels.products import *  # noqa: F403
