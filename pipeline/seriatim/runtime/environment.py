"""The software and processor that a result depends on, here and on each worker."""

import functools
import hashlib
import platform
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ("seriatim", "numba", "llvmlite", "numpy", "polars", "pyarrow", "dask", "distributed", "pymort")
_SAME_ON_WORKERS = ("seriatim", "code", "numba", "llvmlite")


@functools.cache
def environment() -> dict[str, str]:
    """Return the versions and the machine that a manifest records."""
    return {
        "code": source_hash("seriatim", "seriatim_kernels"),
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


def required_versions() -> dict[str, str]:
    """Return what a worker must share with the client, so that it gives the same bits as its neighbours."""
    return {name: environment()[name] for name in _SAME_ON_WORKERS}


def check_versions(client: dict[str, str]) -> str | None:
    """On a worker, return how it differs from the client's `required_versions`, if it does."""
    differences = [
        f"{'other seriatim code' if name == 'code' else name} {ours[:12]} "
        f"(the client has {client[name][:12]})"
        for name, ours in required_versions().items()
        if ours != client[name]
    ]
    return f"has {', '.join(differences)}. Install the same versions there." if differences else None


@functools.cache
def source_hash(*modules: str) -> str:
    """Return the SHA-256 of the source of these modules and packages, whatever its line ends."""
    digest = hashlib.sha256()
    for module in modules:
        file = Path(getattr(find_spec(module), "origin"))  # noqa: B009
        paths = file.parent.rglob("*.py") if file.name == "__init__.py" else [file]
        for name in sorted(path.relative_to(file.parent).as_posix() for path in paths):
            digest.update(f"{module}/{name}\0{(file.parent / name).read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()


def _processor() -> str:
    """Return the processor's name and the features by which NumPy and the C library choose their code."""
    import numpy as np
    from llvmlite.binding import get_host_cpu_name

    features = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return " ".join([get_host_cpu_name(), *features.get("baseline", []), *features.get("found", [])])
