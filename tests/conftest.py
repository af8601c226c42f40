import gc
import os
from functools import partial

import pytest

from seriatim.runtime.dask_internals import guard_profiler
from seriatim_kernels.backends.cpu import kernel
from seriatim_kernels.ir import interpreter
from seriatim_kernels.ir.simplify import without_idle_adjustments

# The tests start many clusters of their own, whose profilers run before any valuation does.
guard_profiler()


def pytest_xdist_auto_num_workers():
    # The tests of clusters spend much of their time waiting, so one more worker keeps the cores busy.
    return (os.cpu_count() or 1) + 1


def pytest_collection_finish():
    # Searching the modules and the collected tests for garbage would take nearly a tenth of the time.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted: project with the reference interpreter")
    config.addinivalue_line("markers", "compiled: use kernels, even in a module that is marked interpreted")


@pytest.fixture(autouse=True)
def interpret_if_marked(request):
    """Spare the compiler the many variants of a product that tests of its formulas need.

    The tests of the engine, and those against other models, hold the kernels to the same results.
    """
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("interpreted") and not request.node.get_closest_marker("compiled"):
            for name in ("project", "weighted_sums", "sums_by_policy_year", "trace"):
                patch.setattr(kernel, name, partial(as_a_kernel_would, getattr(interpreter, name)))
        yield


def as_a_kernel_would(function, formulas, rows, *rest):
    try:
        return function(without_idle_adjustments(formulas, rows.shared), rows, *rest)
    except interpreter.NotFiniteError:
        function(formulas, rows, *rest)  # Only the whole formulas have the checks that name the cause.
        raise
