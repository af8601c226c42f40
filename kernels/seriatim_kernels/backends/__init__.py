"""The back ends that run a product's formulas."""

from seriatim_kernels.backends.cpu import kernel
from seriatim_kernels.backends.cpu.kernel import NotFiniteError

__all__ = ["NotFiniteError", "backend"]

backend = kernel
