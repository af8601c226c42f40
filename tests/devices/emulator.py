"""A stand-in for CuPy, which compiles a kernel's own source as C++ for this processor.

It runs the threads one after another, on NumPy arrays. Memory that CuPy would leave unset is filled with NaN.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-builtin", "-shared", "-fPIC")

PRELUDE = """\
extern "C" {
double fma(double, double, double), pow(double, double), fabs(double), floor(double), rint(double);
double sqrt(double), exp(double), expm1(double), log(double), log1p(double), log10(double);
double tanh(double), erf(double), erfc(double);
}
#define __device__
#define __global__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __double_as_longlong(a) __builtin_bit_cast(long long, a)
#define __longlong_as_double(a) __builtin_bit_cast(double, (long long) (a))
#define atomicAdd(address, amount) (*(address) += (amount))
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""

# As on a GPU, each argument is as many bytes as its parameter, and is passed by its address.
LAUNCHER = """
extern "C" void launch_{name}(unsigned blocks, unsigned threads, void** given) {{
    for (blockDim.x = threads, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {name}({arguments});
}}
"""
C_TYPES = {"int": "i4", "double": "f8", "Index": "i8", "Bits": "i8", "bool": "?"}


class OnDevice(np.ndarray):
    """Only such an array may be given to a kernel."""


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


@functools.cache
def compiled(source):
    """Return the library of this source, with the type of each of its kernels' parameters."""
    kernels = {
        name: re.findall(r"(?:const )?(\w+)(\*?)[^,]*,?", parameters)
        for name, parameters in re.findall(r"__global__ void \w+\(.*?\) (\w+)\(([^)]*)\)", source)
    }
    for name, parameters in kernels.items():
        arguments = (f"*({kind}{star}*) given[{at}]" for at, (kind, star) in enumerate(parameters))
        source += LAUNCHER.format(name=name, arguments=", ".join(arguments))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        subprocess.run(["g++", *FLAGS, "-xc++", "-", "-o", library], input=source.encode(), check=True)
        return ctypes.CDLL(library), kernels


def packed(argument, kind, is_pointer):
    assert argument.dtype == C_TYPES[kind]
    if not is_pointer:
        return np.array(argument)
    assert isinstance(argument, OnDevice) and argument.flags.c_contiguous
    return np.array(argument.ctypes.data, np.uintp)


def emulated_cupy(edit=lambda source: source, name="Emulated GPU", memory=2**32):
    """Return the parts of CuPy that Seriatim uses. `edit` changes the source, as a faulty device would."""

    def on_device(array):
        if array.nbytes > memory:
            raise OutOfMemoryError(f"Out of memory allocating {array.nbytes:,} bytes.")
        return array.view(OnDevice)

    def raw_module(*, code, options):
        library, kernels = compiled(PRELUDE + edit(code))

        def launch(kernel, grid, block, arguments):
            given = [packed(each, *kind) for each, kind in zip(arguments, kernels[kernel], strict=True)]
            addresses = np.array([each.ctypes.data for each in given], np.uintp)
            library[f"launch_{kernel}"](*grid, *block, ctypes.c_void_p(addresses.ctypes.data))
            cupy.launches.append(kernel)

        return types.SimpleNamespace(get_function=lambda kernel: functools.partial(launch, kernel))

    runtime = types.SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13050,
        getDeviceProperties=lambda device: {"name": name.encode(), "major": 9, "minor": 0},
    )
    cupy = types.ModuleType("cupy")
    vars(cupy).update(
        launches=[],
        RawModule=raw_module,
        asarray=lambda array, dtype=None, order=None: on_device(np.array(array, dtype, order=order)),
        asnumpy=np.asarray,
        zeros=lambda shape, dtype: on_device(np.zeros(shape, dtype)),
        empty=lambda shape, dtype: on_device(np.full(shape, np.nan, dtype)),
        cuda=types.SimpleNamespace(
            runtime=runtime,
            nvrtc=types.SimpleNamespace(getVersion=lambda: (13, 5), getSupportedArchs=lambda: (75, 80, 90)),
            memory=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            driver=types.SimpleNamespace(CUDADriverError=CUDARuntimeError),
            compiler=types.SimpleNamespace(CompileException=subprocess.CalledProcessError),
        ),
    )
    return cupy


def with_the_cpus_powers(source):
    """Take every power from the CPU's maths library, so that all the results must be the CPU's bits."""
    return re.sub(r"double power\(.*\{", r"\g<0> return pow(a, b);", source)


def with_rounding_errors(source):
    """Make the maths library wrong by 2 in the last place, as CUDA's `pow` may be even on whole numbers."""
    wrong = """
    static double wrong(double a) {
        const long long bits = __double_as_longlong(a);
        return a == 0 || a * a == 1 || a - a != 0 ? a : __longlong_as_double(bits + (bits % 2 ? 2 : -2));
    }
    """
    names = ("pow", "exp", "expm1", "log", "log1p", "erfc")
    return wrong + "".join(f"#define {name}(...) wrong({name}(__VA_ARGS__))\n" for name in names) + source
