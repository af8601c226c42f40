import asyncio
import json
import subprocess
import sys
from importlib.metadata import version

import polars as pl
import pytest

import seriatim
from cluster.rig import write_block
from support import ON, one_plan, run_command, small_demo


@pytest.fixture(scope="module")
def valued(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    small_demo(folder)
    (folder / "statutory.toml").unlink()  # That run needs three times as many kernels.
    return folder, run_command("demo", "--out", folder)


def test_the_demo_values_the_folder_as_it_was_edited(valued):
    folder, done = valued
    summary = json.loads((folder / "run" / "summary.json").read_text())
    assert done.returncode == 0
    assert summary["scenarios"] == 20
    assert f"Stochastic reserve at 2026-12-31: {summary['stochastic_reserve']:,.2f}" in done.stdout
    assert len(done.stdout.splitlines()) <= 40
    assert "cells/s" not in done.stderr


def test_the_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "valuation.toml").write_text("mine")
    with pytest.raises(seriatim.InputError, match="holds other files"):
        seriatim.demo(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_python_gives_what_the_command_gave_even_inside_a_running_loop(valued):
    folder, _ = valued
    stored = seriatim.open_run(folder / "run")

    async def in_a_notebook():
        return seriatim.value(folder / "valuation.toml"), await seriatim.value_async(
            folder / "valuation.toml"
        )

    for run in asyncio.run(in_a_notebook()):
        assert (run.digest, run.stochastic_reserve) == (stored.digest, stored.stochastic_reserve)
        assert run.scenario_reserves.equals(stored.scenario_reserves)
    worst = stored.scenario_reserves.group_by("segment").agg(pl.col("reserve").top_k(2).mean())
    assert stored.cte(0.9) == pytest.approx(worst["reserve"].sum())


def test_check_gives_control_totals_that_tie_out_and_go_in_the_manifest(valued):
    folder, _ = valued
    ledger = pl.read_parquet(folder / "inforce.parquet").group_by("plan")
    ledger = ledger.agg(pl.len().alias("rows"), pl.sum("face_amount", "account_value"))
    done = run_command("check", folder / "valuation.toml")
    recorded = json.loads((folder / "run" / "manifest.json").read_text())["control_totals"]

    assert done.returncode == 0
    assert "Memory:" in done.stdout
    for totals in ledger.to_dicts():
        plan = totals.pop("plan")
        assert {key: recorded[plan][key] for key in totals} == pytest.approx(totals, abs=0.001)
        [line] = [line for line in done.stdout.splitlines() if line.startswith(f"{plan} ")]
        assert f"{totals['face_amount']:,.2f}" in line


def test_the_identity_changes_with_one_cent_or_one_rate():
    def identity(face=1000.0, lapse=0.05):
        return seriatim.value(
            one_plan(rows=[{"face_amount": face}], plan={"lapse_rate": [0.1, lapse]})
        ).manifest.identity

    assert len({identity(), identity(), identity(face=1000.01), identity(lapse=0.050001)}) == 3


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "no such file"),
        ("valuation_date = 31/12/2026", "is not valid TOML"),
        ('inforce = "C:\\data\\inforce.csv"', "single quotes"),
        ("", "valuation_date is required"),
        ("valuation_date = 20261231", "must be a date such as 2026-12-31"),
    ],
)
def test_a_bad_valuation_file_exits_with_2_and_no_traceback(content, problem, tmp_path):
    if content is not None:
        (tmp_path / "v.toml").write_text(content)
    done = run_command("check", tmp_path / "v.toml")
    assert done.returncode == 2
    assert problem in done.stderr
    assert "Traceback" not in done.stderr


def test_the_version_is_that_of_the_distribution():
    assert run_command("--version").stdout.split() == ["seriatim", version("seriatim")]
    assert seriatim.__version__ == version("seriatim")


def test_json_prints_one_document_and_quiet_prints_nothing(valued):
    folder, _ = valued
    value = ("value", folder / "valuation.toml", "--out", folder / "run")
    printed = json.loads(run_command(*value, "--json").stdout)
    stored = json.loads((folder / "run" / "summary.json").read_text())
    del stored["manifest_sha256"]
    assert printed == stored
    assert json.loads(run_command("verify", folder / "run", "--json").stdout)["digest"] == printed["digest"]
    checked = json.loads(run_command("check", folder / "valuation.toml", "--json").stdout)
    assert sum(plan["rows"] for plan in checked["control_totals"]) == printed["policies"]
    done = run_command(*value, "--quiet")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("addition", "status", "level"),
    [
        ("", 0, "info"),
        ("[segments.variable_annuity]\nstarting_assets = 1", 0, "warning"),
        ("x = 1", 2, "error"),
    ],
)
def test_a_json_log_has_nothing_but_json_lines_with_one_run_id(addition, status, level, tmp_path):
    (valuation := write_block(tmp_path)).write_text(f"{valuation.read_text()}\n{addition}")
    done = run_command("value", valuation, "--out", tmp_path / "run", "--log", "json")
    lines = [json.loads(line) for line in (done.stdout + done.stderr).splitlines()]
    assert done.returncode == status
    assert len({line["run_id"] for line in lines}) == 1
    assert level in {line.get("level") for line in lines}


def test_a_json_log_takes_in_what_others_write_to_standard_error():
    done = run_command("bench", "--workers", "one", "--log", "json")
    events = [json.loads(line)["event"] for line in done.stderr.splitlines()]
    assert done.returncode == 2
    assert "is not a list of whole numbers" in "".join(events)


def test_a_check_shows_its_control_totals_in_a_notebook():
    shown = seriatim.check(one_plan(rows=[{"face_amount": 1234.0}] * 2))._repr_html_()
    assert "<table>" in shown
    assert "2,468.00" in shown


def test_help_imports_no_heavy_library():
    code = (
        "import sys, seriatim.cli.app; print({'polars', 'numba', 'numpy', 'distributed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_block(tmp_path):
    def peak(rows):
        ids = pl.LazyFrame({"row": [0]}).select(policy_id=pl.int_range(rows).cast(pl.String))
        ids.with_columns(issue_date=ON, face_amount=1.0).sink_parquet(tmp_path / "inforce.parquet")
        code = (
            "import numpy, seriatim\n"
            "plans = {'all': {'product': 'factor', 'lapse_rate': 0}}\n"
            f"block = seriatim.Valuation(valuation_date='{ON}', inforce='inforce.parquet', "
            "scenarios=numpy.ones(2), plans=plans)\n"
            "print(seriatim.value(block, workers=2).stochastic_reserve)\n"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        reserve, kilobytes = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()
        assert float(reserve) == rows
        return int(kilobytes)

    assert peak(500_000) * 1.3 > peak(5_000_000)
