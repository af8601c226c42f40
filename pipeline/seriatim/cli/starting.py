"""Importing the engine, which is most of a small command's time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules last until the exit, so Python need not search them for garbage, meanwhile or then."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
