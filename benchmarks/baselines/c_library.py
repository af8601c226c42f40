"""Compiling a baseline's C for this processor."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

# Finite maths lets x86 vectorise fmin and fmax. It reorders nothing.
FLAGS = (
    "-O3 -march=native -funroll-loops -ffp-contract=off -ffinite-math-only -fno-trapping-math -shared -fPIC"
)


@functools.cache
def library(source: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "baseline.so")
        subprocess.run(
            ["cc", *FLAGS.split(), Path(__file__).with_name(source), "-o", built, "-lm"], check=True
        )
        return ctypes.CDLL(str(built))
