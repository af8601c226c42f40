"""The software that a result depends on, here and on each worker."""

import functools
import hashlib
import platform
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ("seriatim", "numba", "llvmlite", "numpy", "polars", "pyarrow", "dask", "distributed", "pymort")
MUST_MATCH = ("seriatim", "code", "numba", "llvmlite")
"""A worker that differed in these could give other bits than its neighbours."""


@functools.cache
def environment() -> dict[str, str]:
    return {
        "code": _code_hash(),
        "platform": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "c_library": " ".join(platform.libc_ver()).strip() or platform.platform(),
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
    }


def arithmetic() -> str:
    """Return a description of all that decides the last bit of this machine's results, beside our code."""
    here = environment()
    return f"{here['platform']}; {here['processor']}; {here['c_library']}; NumPy {here['numpy']}"


def differences(theirs: dict[str, str]) -> list[str]:
    ours = environment()
    return [
        f"{name} {theirs.get(name, '')[:12]} (here: {ours[name][:12]})".replace("code", "other seriatim code")
        for name in MUST_MATCH
        if theirs.get(name) != ours[name]
    ]


def _processor() -> str:
    """NumPy and the C library choose their exp, log and pow by these features."""
    import numpy as np
    from llvmlite.binding import get_host_cpu_name

    features = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return " ".join([get_host_cpu_name(), *features.get("baseline", []), *features.get("found", [])])


def _code_hash() -> str:
    """SHA-256 of our own source, whatever its line ends."""
    digest = hashlib.sha256()
    for package in ("seriatim", "seriatim_kernels"):
        root = Path(getattr(find_spec(package), "origin")).parent  # noqa: B009
        for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
            digest.update(f"{package}/{name}\0{(root / name).read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()
