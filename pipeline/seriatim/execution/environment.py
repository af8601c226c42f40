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
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
    }


def differences(theirs: dict[str, str]) -> list[str]:
    ours = environment()
    return [
        f"{name} {theirs.get(name, '')[:12]} (here: {ours[name][:12]})".replace("code", "other seriatim code")
        for name in MUST_MATCH
        if theirs.get(name) != ours[name]
    ]


def _code_hash() -> str:
    """SHA-256 of our own source, whatever its line ends."""
    digest = hashlib.sha256()
    for package in ("seriatim", "seriatim_kernels"):
        root = Path(getattr(find_spec(package), "origin")).parent  # noqa: B009
        for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
            digest.update(f"{package}/{name}\0{(root / name).read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()
