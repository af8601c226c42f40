"""The compile cache, which keeps kernels in memory for this process and on disk for later ones.

Numba's own cache goes stale when a callee changes, and it runs whatever machine code it finds. Here each
entry is named by the hash of all that is compiled into it, and starts with a checksum.
"""

import contextlib
import functools
import gc
import hashlib
import inspect
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps

from seriatim_kernels import exact
from seriatim_kernels.backends import roots
from seriatim_kernels.backends.cpu import arithmetic, compiler
from seriatim_kernels.backends.cpu.codegen import Sink
from seriatim_kernels.ir import operations

_compiled: dict[str, Callable[..., None]] = {}
_loaded: dict[str, Callable[..., None]] = {}
_one_at_a_time = threading.Lock()


def signature(sink: Sink) -> str:
    rows = "i8, i8, f8[::1], i8[:, ::1], f8[::1], f8[:, ::1], b1"
    return f"void({rows}, f8[:, :, ::1], i8, f8[::1], i8[::1], {sink.array_types}, u2[:, ::1])"


def compiled(source: str, sink: Sink, use_cache: bool = True) -> Callable[..., None]:
    """Return the kernel of this source. Without `use_cache`, it is one that this process compiled itself."""
    with _one_at_a_time:
        if source in _compiled:
            return _compiled[source]
        if use_cache and source in _loaded:
            return _loaded[source]
        kernel = _compile(source, signature(sink), use_cache)
        (_loaded if kernel.stats.cache_hits else _compiled)[source] = kernel
        return kernel  # type: ignore[no-any-return]


def _compile(source: str, signature: str, use_cache: bool) -> Any:
    key = hashlib.sha256((_engine() + signature + source).encode()).hexdigest()[:32]
    # The linker goes by name, so a kernel that avoids the cache must not share a name with one from it.
    name = f"seriatim_{'kernel' if use_cache else 'uncached'}_{key}"
    module = sys.modules[name] = ModuleType(name)  # Numba finds a cached function's module by name.
    exec(compile(source, name, "exec"), vars(module))
    kernel: Any = compiler.njit(nogil=True)(module.project)
    if use_cache:
        kernel._cache = _DiskCache(name)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Searching the compiler's objects for garbage would add a fifth to its time.
            gc.disable()
            stack.callback(gc.enable)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel


@functools.cache
def _engine() -> str:
    """Return the source that is compiled into every kernel, and the versions that compile it."""
    modules = arithmetic, compiler, roots, operations, exact, sys.modules[__name__]
    return "".join([*map(inspect.getsource, modules), sys.version, numba.__version__, llvmlite.__version__])


class _DiskCache(NullCache):
    """One kernel's entry. If it cannot be read whole or written, the process compiles for itself."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # Linking needs this, but not the rest of what the compiler loads.
        with contextlib.suppress(OSError, RuntimeError):
            path = self._path(target_context.codegen())
            entry = path.read_bytes()
            if entry[:32] == _checksum(path, entry[32:]):
                return CompileResult._rebuild(target_context, *pickle.loads(entry[32:]))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        content = dumps(cres._reduce())
        with contextlib.suppress(OSError, RuntimeError):
            path = self._path(cres.codegen)
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                partial.write_bytes(_checksum(path, content) + content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, codegen: Any) -> Path:
        # Machines that share a folder need an entry for each kind of processor.
        processor = hashlib.sha256(repr(codegen.magic_tuple()).encode()).hexdigest()[:16]
        folder = os.environ.get("SERIATIM_CACHE_DIR") or (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seriatim"
        )
        return Path(folder) / f"{self._name}_{processor}.bin"


def _checksum(path: Path, content: bytes) -> bytes:
    # The name is covered too, so that one kernel's entry cannot pass for another's.
    return hashlib.sha256(path.name.encode() + content).digest()
