"""The language that products are written in, the built-in products, and the events that they share."""

from seriatim_kernels import *  # noqa: F403
from seriatim_kernels.products import *  # noqa: F403
