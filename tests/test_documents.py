"""Every notebook runs, and so does every Python example in the manual."""

import doctest
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import polars as pl
import pytest
from nbclient import NotebookClient

import seriatim
from seriatim.assignment.example import write_example
from support import small_demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def few_plans(folder, plans=("term", "annuity", "payout")):
    """Write the small demo with only some plans, since each kind of pass compiles a kernel for each plan."""
    valuation, inforce = small_demo(folder), folder / "inforce.parquet"
    rows = pl.read_parquet(inforce.read_bytes())
    rows.filter(pl.col("plan").is_in(plans)).write_parquet(inforce)
    return valuation


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    write = {"README.md": small_demo, "reinsurance.md": partial(few_plans, plans=["ul"])}
    write.get(page.name, few_plans)(tmp_path / "seriatim-demo")
    write_example(tmp_path / "assign-demo")
    (tmp_path / "examples.py").write_text("\n".join(examples_in(page)), encoding="utf-8")
    done = subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(output.output_type == "execute_result" for output in shown)


def modules_with_examples():
    sources = [(root, path) for root in (ROOT / "pipeline", ROOT / "kernels") for path in root.rglob("*.py")]
    return sorted(
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for root, path in sources
        if ">>> " in path.read_text(encoding="utf-8")
    )


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docstrings")
    seriatim.value(few_plans(folder / "seriatim-demo"), folder / "seriatim-demo/run", detail=True)
    write_example(claims := folder / "assign-demo")
    ledger = claims / "ledger.db"
    seriatim.assign(claims / "claims.csv", claims / "roster", ledger, create_ledger=True, on="2026-09-04")
    return folder


@pytest.mark.parametrize("name", modules_with_examples())
def test_a_modules_docstring_examples_run(name, demo_folder, tmp_path, monkeypatch):
    shutil.copytree(demo_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    names = {"seriatim": seriatim, "pl": pl}
    assert doctest.testmod(importlib.import_module(name), globs=names, optionflags=flags).failed == 0


@pytest.mark.parametrize("name", [name for name in seriatim.__all__ if name[0].islower()])
def test_a_public_function_has_named_parameters_and_an_example(name):
    function = getattr(seriatim, name)
    parameters = inspect.signature(function).parameters.values()
    assert all(each.annotation is not each.empty and each.kind != each.VAR_KEYWORD for each in parameters)
    assert ">>> " in function.__doc__ or name.endswith("_async")
