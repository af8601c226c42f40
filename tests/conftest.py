import gc
import os

from seriatim.runtime.dask_internals import guard_profiler

# The tests start many clusters of their own, whose profilers run before any valuation does.
guard_profiler()


def pytest_xdist_auto_num_workers():
    # The tests of clusters spend much of their time waiting, so one more worker keeps the cores busy.
    return (os.cpu_count() or 1) + 1


def pytest_collection_finish():
    # Searching the modules and the collected tests for garbage would take nearly a tenth of the time.
    gc.freeze()
    gc.set_threshold(20_000)
