"""Removing a deadlock that Dask's profiler meets on Python 3.11.

There, `sys._current_frames` may collect garbage while it holds the interpreter's list of threads, and garbage
that needs that list then waits for ever (python/cpython#106883). The profiler calls it 100 times a second.
"""

import functools
import gc
import sys
import threading
from types import FrameType


@functools.cache
def guard_profiler() -> None:
    """Hold off the garbage collector while frames are sampled, as later releases of Python do."""
    if sys.version_info >= (3, 12):
        return
    sample, one_at_a_time = sys._current_frames, threading.RLock()

    def current_frames() -> dict[int, FrameType]:
        with one_at_a_time:
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                return sample()
            finally:
                if was_enabled:
                    gc.enable()

    sys._current_frames = current_frames
