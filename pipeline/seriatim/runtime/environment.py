"""The software and processor that a result depends on, here and on each worker."""

import functools
import hashlib
import platform
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

Device = Literal["cpu", "cuda"]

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


def arithmetic(device: Device = "cpu") -> str:
    """Return a description of all that decides the last bit of this machine's results, beside our code."""
    here = environment()
    parts = [here["platform"], here["processor"], here["c_library"], f"NumPy {here['numpy']}"]
    if device == "cuda":
        import cupy

        gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        parts += [gpu, "NVRTC {}.{}".format(*cupy.cuda.nvrtc.getVersion())]
    return "; ".join(parts)


def check_device(device: Device) -> str | None:
    """Return why this process cannot run kernels on the device, if it cannot."""
    if device == "cpu":
        return None
    try:
        import cupy

        supported = cupy.cuda.nvrtc.getSupportedArchs()  # CuPy loads NVIDIA's compiler only when it is used.
    except (ImportError, RuntimeError, OSError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip(" =")), "")
        return f"lacks a package that device cuda needs ({cause}). Install seriatim with its cuda extra."
    runtime = cupy.cuda.runtime
    driver, needed = runtime.driverGetVersion() // 1000, runtime.runtimeGetVersion() // 1000
    if not driver:
        return "has no NVIDIA driver, so it has no GPU for device cuda."
    if driver < needed:
        return f"has an NVIDIA driver for CUDA {driver}, but CuPy needs CUDA {needed}. Update the driver."
    try:
        gpu = runtime.getDeviceProperties(0)
    except runtime.CUDARuntimeError as error:
        return f"has no GPU that device cuda can use ({error}). See nvidia-smi and CUDA_VISIBLE_DEVICES."
    if 10 * gpu["major"] + gpu["minor"] < min(supported):
        return f"has a {gpu['name'].decode()}, which is too old for CUDA {needed}."
    return None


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
