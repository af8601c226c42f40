"""The back ends, which run a product's formulas over rows and scenarios.

To add a back end, define the functions that expressions.py names, write an object with the methods of
`Backend`, and select it in `new_backend`. The tests hold each one against the reference interpreter.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.interpreter import EventError, NotFiniteError, Pause, Weights
from seriatim_kernels.ir.rows import Floats, Indices, Rows

__all__ = ["Backend", "DeviceError", "EventError", "NotFiniteError", "get_backend", "new_backend", "using"]


class Backend(Protocol):
    """`project` and `weighted_sums` raise EventError or NotFiniteError for a row that cannot be summed."""

    def project(
        self, formulas: Formulas, rows: Rows, scenarios: int, measures: Sequence[str], pause: Pause = ...
    ) -> dict[str, ExactSums]:
        """Return exact totals over the rows, by period and scenario.

        The `measures` are by month. The separate account at each year end and the cash value on the
        valuation date are always included. Formulas that read no scenario give a single column.
        """

    def weighted_sums(
        self, formulas: Formulas, rows: Rows, scenarios: Indices, weights: Weights, pause: Pause = ...
    ) -> dict[str, Floats]:
        """Return each row's amounts times their weights, summed over periods and scenarios."""

    def sums_by_policy_year(self, formulas: Formulas, rows: Rows, measure: str) -> Floats:
        """Return one measure's sums by policy year and row, on the first scenario."""

    def trace(self, formulas: Formulas, row: Rows, scenario: int) -> dict[str, Floats]:
        """Return every named quantity of one row on one scenario, by month. It is NaN where it is not set."""


class DeviceError(Exception):
    """A device lacks the memory for a projection, fails during one, or does not agree with the CPU."""


_in_use: ContextVar[Backend | None] = ContextVar("backend", default=None)


def new_backend(device: str = "cpu") -> Backend:
    """Return a back end for `cpu` or `cuda`. It is imported only now, as only projecting needs a compiler."""
    if device == "cuda":
        from seriatim_kernels.backends.cuda.kernel import CudaBackend

        return CudaBackend()
    from seriatim_kernels.backends.cpu import kernel

    return kernel


def get_backend() -> Backend:
    """Return the back end that this thread is `using`, or else the CPU's."""
    return _in_use.get() or new_backend()


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Make this the back end of every projection in the block."""
    token = _in_use.set(backend)
    try:
        yield
    finally:
        _in_use.reset(token)
