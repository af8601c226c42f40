"""The GPU benchmark runs on a machine that lacks the pipeline and its dependencies."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# By this emulator's events, each launch takes a second. The check against the CPU would compile two kernels.
ON_THE_EMULATOR = """
import sys

sys.modules.update(dict.fromkeys(["seriatim", "polars", "pandas", "dask", "lifelib", "pymort"]))
from devices.emulator import emulated_cupy

class Event:
    def record(self):
        self.milliseconds = 1000 * len(cupy.launches)

    def synchronize(self):
        pass

cupy = sys.modules["cupy"] = emulated_cupy()
cupy.__version__, cupy.cuda.Event = "14", Event
cupy.cuda.get_elapsed_time = lambda start, end: end.milliseconds - start.milliseconds

import gpu
from seriatim_kernels.backends.cuda import kernel

kernel._require_agreement = lambda *_: None
gpu.TERM_ROWS_AT_ONCE = 400
gpu.main()
"""

pytestmark = pytest.mark.usefixtures("emulate")  # It skips a machine that has no compiler.


def benchmark(*arguments):
    """Run it on 10 annuities and 1,000 term rows, and return a function that finds a label's figures."""
    paths = [ROOT / "kernels", ROOT / "benchmarks", ROOT / "tests", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ON_THE_EMULATOR, "--scale=1e-5", "--scenarios=3", *arguments]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return lambda label: [float(each) for each in re.findall(rf"{label} +(\S+)", printed.replace(",", ""))]


def test_it_times_every_launch_but_those_of_the_sample():
    figures = benchmark("annuities", "term")
    assert figures("Cells projected")[0] == 10 * 3 * 360
    assert figures("Seconds in by_row") == [1, 3]
    assert figures("Seconds in kernels") == [2, 3]
    assert max(figures("NumPy differs by")) < 1e-12


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX comes with the bench extra.")
def test_jax_agrees_with_both_roots():
    by_polynomial, by_power = benchmark("jax", "--batch=4", "--unroll=1")("JAX differs by")
    assert max(by_polynomial, by_power) < 1e-12
