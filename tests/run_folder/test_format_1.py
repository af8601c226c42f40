"""Runs of format 1 open whole, verify, trace and can be analysed.

Commit b75e43c wrote these folders, and later code cannot write them again, so never regenerate them.
stored_run has bonds and a net premium reserve. stored_filed_run has reinsurance, a minimum reserve, reserves
by policy and an in-force of three CSV files.
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import seriatim
from cluster.rig import contents, summary_of
from seriatim import InputError, RunError
from support import one_plan

FILED = Path(__file__).with_name("stored_filed_run")


@pytest.fixture(params=["stored_run", "stored_filed_run"])
def stored(request):
    folder = Path(__file__).with_name(request.param)
    before = contents(folder)
    assert json.loads(before["manifest.json"])["format_version"] == 1
    yield folder
    assert contents(folder) == before


def test_it_opens_with_the_figures_that_it_was_written_with(stored):
    written = summary_of(stored)
    del written["manifest_sha256"]
    defaults = json.loads((stored / "manifest.json").read_text())["defaults_used"]
    untested = {"untested": {"reinvestment_guardrail": ["term"]}} if stored == FILED else {}
    assert seriatim.open_run(stored).summary() == written | {"defaults_used": defaults} | untested


def test_it_verifies_and_is_projected_again(stored):
    verified = seriatim.verify(stored, recompute=True, progress=False)
    assert verified.recomputed == len(list(stored.glob("chunks/*")))
    assert verified.digest == summary_of(stored)["digest"]


@pytest.mark.parametrize(("segment", "ids"), [("term", ["001", "002"]), ("variable_annuity", ["003", "004"])])
def test_its_traces_add_up_to_its_cash_flows(segment, ids, stored):
    traces = pl.concat(seriatim.trace(stored, policy, scenario=2) for policy in ids)
    traced = traces.group_by("month").agg(pl.col("net_cashflow").sum()).sort("month")
    written = pl.read_parquet(stored / "cashflows.parquet").filter(segment=segment, scenario=2)
    assert traced["net_cashflow"].to_list() == pytest.approx(written["net_cashflow"].to_list(), abs=1e-6)


def test_it_is_reserved_again_net_and_gross():
    again, written = seriatim.open_run(FILED).with_assets("term", spread=0.01), summary_of(FILED)
    assert again.filed.minimum_reserve == pytest.approx(written["minimum_reserve"], rel=1e-9)
    assert again.gross.minimum_reserve == pytest.approx(written["gross"]["minimum_reserve"], rel=1e-9)
    assert again.gross.net_premium_reserve == pytest.approx(again.filed.net_premium_reserve / 0.75)
    assert again.policy_reserves["policy_id"].to_list() == ["001", "002", "003", "004"]
    assert "ILLUSTRATIVE: the deterministic scenarios" in repr(again)


def test_it_is_reported(tmp_path):
    seriatim.report(FILED, tmp_path / "report.html")
    assert summary_of(FILED)["digest"] in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_unfinished_one_starts_again_and_keeps_the_users_files(value, out, digest):
    shutil.copytree(FILED, out, ignore=shutil.ignore_patterns("summary.json", "chunk_000001.parquet"))
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps(manifest | {"files": {}, "policy_digest": ""}))
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(RunError, match=r"is unfinished.*earlier release.*--overwrite"):
        seriatim.open_run(out)
    with pytest.raises(InputError, match=r"unfinished run of an earlier version.*--overwrite"):
        value()
    assert contents(out) == before

    assert value(overwrite=True, chunk_rows=None).digest == seriatim.verify(out).digest == digest
    listed = json.loads((out / "manifest.json").read_text())["files"]
    assert contents(out).keys() - listed.keys() == {"manifest.json", "summary.json", "notes.txt"}


def test_valuing_faulty_rows_into_a_finished_one_leaves_it_untouched(out):
    shutil.copytree(FILED, out)
    before, valuation = contents(out), one_plan()
    faulty = valuation.replace(inforce=valuation.inforce.with_columns(issue_age=-1))
    with pytest.raises(InputError, match=r"a finished run of an earlier version.*--overwrite"):
        seriatim.value(faulty, out)
    assert contents(out) == before
