import shutil
import sys

import pytest

from cluster.fixtures import before_chunk, digest, events, out, valuation, value  # noqa: F401
from devices.emulator import emulated_cupy
from seriatim.runtime.environment import check_device


@pytest.fixture
def emulate(monkeypatch):
    """A function that puts an emulated GPU in place of CuPy, and returns it."""
    if not shutil.which("g++"):
        pytest.skip("Emulating a GPU needs g++.")

    def install(*arguments, **options):
        monkeypatch.setitem(sys.modules, "cupy", cupy := emulated_cupy(*arguments, **options))
        return cupy

    return install


@pytest.fixture(params=["emulated", "real"])
def gpu(request):
    """The test runs on the emulator, and again on a real GPU if there is one."""
    if request.param == "emulated":
        request.getfixturevalue("emulate")()
    elif problem := check_device("cuda"):
        pytest.skip(f"This machine {problem}")
    return request.param
