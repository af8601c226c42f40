"""Compiling a kernel once: for this process in memory, and for later ones on disk.

Numba's own cache goes stale when a callee changes, so each kernel gets a file named by the hash of all
that is compiled into it.
"""

import functools
import hashlib
import inspect
import os
import sys
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from seriatim_kernels import exact
from seriatim_kernels.engine import arithmetic, roots, summing, vectors
from seriatim_kernels.engine.sinks import Sink

_compiled: dict[str, Callable[..., None]] = {}
_one_at_a_time = threading.Lock()


def signature(sink: Sink) -> str:
    rows = "i8, i8, f8[::1], i8[:, ::1], f8[:, :, ::1], f8[:, :, ::1]"
    return f"void({rows}, f8[:, :, ::1], i8, f8[::1], i8[::1], {sink.arrays}, u2[:, ::1])"


def compiled(source: str, sink: Sink) -> Callable[..., None]:
    with _one_at_a_time:
        if source not in _compiled:
            _compiled[source] = _compile(source, signature(sink))
        return _compiled[source]


def _compile(source: str, signature: str) -> Callable[..., None]:
    name = "seriatim_kernel_" + hashlib.sha256((_engine() + source).encode()).hexdigest()[:32]
    path = _stored(f"{name}.py", source)
    module = sys.modules[name] = ModuleType(name)  # Numba finds a cached function's module by name
    exec(compile(source, str(path or name), "exec"), vars(module))
    kernel: Callable[..., None] = arithmetic.njit(signature, nogil=True, cache=bool(path))(module.project)
    return kernel


@functools.cache
def _engine() -> str:
    """The source that is compiled into every kernel."""
    modules = arithmetic, roots, summing, vectors, exact, sys.modules[__name__]
    return "".join(map(inspect.getsource, modules))


def _stored(name: str, source: str) -> Path | None:
    """Where nothing can be written, each process compiles for itself."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = Path(os.environ.get("SERIATIM_CACHE_DIR") or home / "seriatim") / name
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not path.exists():
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            partial.write_text(source)
            partial.replace(path)
    except (OSError, RuntimeError):
        return None
    return path if os.access(path.parent, os.W_OK) else None
