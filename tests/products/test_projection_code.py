"""A checkpoint depends on all the code that can change its totals, and on no other."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import seriatim
from seriatim.inputs.block import check_block
from seriatim.projection.chunks import Chunk, ResourceEstimate, Span
from seriatim.projection.model import PROJECTION_CODE, Model
from seriatim.projection.passes import valuation_pass
from seriatim.runtime.environment import source_hash
from support import SERIATIM, small_demo

ROOT = Path(__file__).parents[2]

HARMLESS = (
    "seriatim.runtime",  # It times a task, and stops one that was cancelled.
    "seriatim.io.headers",  # It matches the names of funds, and the check refuses a name that matches none.
    "seriatim.projection.chunks",  # A checkpoint is tied to its chunk's rows and scenarios by its labels.
)


def modules_used_by(work):
    """Return our modules whose functions `work` runs, and those whose constants these functions read."""
    names_read = {}

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.partition(".")[0] in ("seriatim", "seriatim_kernels"):
            names_read.setdefault(module, set()).update(frame.f_code.co_names)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)

    used = set(names_read)
    for module in names_read.keys() & sys.modules.keys():
        for node in ast.walk(ast.parse(Path(sys.modules[module].__file__).read_text(encoding="utf-8"))):
            # A module that a function imports only when it is wanted may never have been imported.
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("seriatim")
                and node.module in sys.modules
            ):
                for name in {alias.name for alias in node.names} & names_read[module]:
                    if f"{node.module}.{name}" in sys.modules:
                        used.add(f"{node.module}.{name}")
                    elif not callable(getattr(sys.modules[node.module], name)):
                        used.add(node.module)
    return used


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def test_every_module_that_a_projection_uses_is_listed(tmp_path):
    block = check_block(seriatim.Valuation.read(small_demo(tmp_path / "demo")), tmp_path)
    frame = block.extracts[0].read(0, block.stats.rows)  # The demo has both kinds of treaty.
    span, estimate = Span(0, 0, len(frame)), ResourceEstimate(0, 0, 0)
    chunk = Chunk(0, (span,), 0, "", scenarios=(2, 20))

    def project():
        model = Model.of(block.basis, block.rates, block.scenarios)
        job = valuation_pass("value", model, "", False, [SimpleNamespace(shared_location=None)], estimate)
        job.run(((chunk, {span: frame}), None))

    project()  # Compiling under the profiler would be slow, and the back ends are listed whole.
    used = modules_used_by(project)
    assert {"seriatim.inputs.inforce.policies", "seriatim_kernels.exact"} <= used
    assert {module for module in used if not is_within(module, (*PROJECTION_CODE, *HARMLESS))} == set()


def test_only_an_edit_to_that_code_invalidates_checkpoints(tmp_path):
    valuation, out, copy = small_demo(tmp_path / "demo"), tmp_path / "run", tmp_path / "source"
    digest = seriatim.value(valuation, out).digest
    (out / "summary.json").unlink()  # The run is now as if it had been interrupted.

    for package in (ROOT / "pipeline/seriatim", ROOT / "kernels/seriatim_kernels"):
        shutil.copytree(package, copy / package.name)

    def edit(*patterns):
        for pattern in patterns:
            paths = list(copy.glob(pattern))
            assert paths, pattern
            for path in paths:
                path.write_text(path.read_text(encoding="utf-8") + "\nEDITED = True\n", encoding="utf-8")

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(copy)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    edit("seriatim/assignment/*.py", "seriatim/analysis/*.py", "seriatim/cli/*.py")
    edit("seriatim/errors.py", "seriatim/inputs/inforce/rules.py", "seriatim_kernels/ir/units.py")  # messages
    summary = json.loads(run(*SERIATIM, "value", valuation, "--out", out, "--json"))
    assert summary["digest"] == digest
    assert summary["chunks"]["computed"] == 0 < summary["chunks"]["reused"]

    edit("seriatim_kernels/exact.py")
    script = f"from seriatim.runtime.environment import source_hash; print(source_hash(*{PROJECTION_CODE}))"
    assert run(sys.executable, "-c", script).strip() != source_hash(*PROJECTION_CODE)
