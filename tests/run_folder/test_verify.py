"""`verify` names whatever was altered, even by someone who mends the hashes."""

import hashlib
import json
import re
import shutil

import polars as pl
import pytest

import seriatim
from cluster.rig import CHUNKS, change_policy, contents, flip_a_bit, summary_of
from seriatim import InputError, RunError
from seriatim.projection.model import Model
from seriatim.runtime.environment import environment
from seriatim_kernels.assets.accounts import CashAccount
from seriatim_kernels.exact import ExactSums
from support import one_plan, run_command


def mend_hashes(out, edit=lambda manifest: None):
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"] = {
        name: hashlib.sha256((out / name).read_bytes()).hexdigest() for name in manifest["files"]
    }
    edit(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))
    seal = hashlib.sha256((out / "manifest.json").read_bytes()).hexdigest()
    (out / "summary.json").write_text(json.dumps(summary_of(out) | {"manifest_sha256": seal}))


def test_a_flipped_bit_or_a_missing_file_is_named(value, out, digest):
    value(detail=True, chunk_rows=60)
    for name, content in contents(out).items():
        flip_a_bit(out / name)
        with pytest.raises(RunError, match=name):
            seriatim.verify(out)
        (out / name).unlink()
        with pytest.raises(RunError, match=name):
            seriatim.verify(out)
        (out / name).write_bytes(content)
    assert seriatim.verify(out).digest == digest
    shutil.copy(out / "chunks/chunk_000000.parquet", out / "chunks/chunk_000002.parquet")
    with pytest.raises(RunError, match=r"chunk_000002\.parquet is not in the manifest"):
        seriatim.verify(out)


def test_an_emptied_manifest_fails_verification(value, out):
    value()
    (out / "manifest.json").write_text("")
    with pytest.raises(RunError, match=r"manifest\.json is damaged"):
        seriatim.verify(out)


def test_every_figure_of_the_summary_is_rebuilt(value, out):
    value(chunk_rows=None)
    summary = summary_of(out)
    segment = summary["segments"]["variable_annuity"]
    for holder, key in [(summary, "stochastic_reserve"), (summary, "policies"), (segment, "standard_error")]:
        original, holder[key] = holder[key], holder[key] + 0.01
        (out / "summary.json").write_text(json.dumps(summary))
        with pytest.raises(RunError, match=rf"summary.json \(.*{key}\)"):
            seriatim.verify(out)
        holder[key] = original


@pytest.mark.parametrize(
    ("name", "column"), [("scenario_reserves", "reserve"), ("cashflows", "death_benefits")]
)
def test_an_edited_table_with_mended_hashes(name, column, value, out):
    value(detail=True, chunk_rows=None)
    table = pl.read_parquet((out / f"{name}.parquet").read_bytes())
    table[3, column] += 0.01
    table.write_parquet(out / f"{name}.parquet")
    mend_hashes(out)
    with pytest.raises(RunError, match=rf"{name}.parquet \({column}\) differs"):
        seriatim.verify(out)
    table[1:].write_parquet(out / f"{name}.parquet")
    mend_hashes(out)
    with pytest.raises(RunError, match=f"{name}.parquet has other rows"):
        seriatim.verify(out)


def value_with_a_faulty_worker(value, monkeypatch, coarse, fine):
    """It adds to the first amount of the chunk that starts with P30."""
    totals = Model.totals

    def faulty(model, frame, *arguments, **options):
        sums, key = totals(model, frame, *arguments, **options), ("variable_annuity", "net_cashflow")
        if frame["policy_id"][0] == "P30":
            error = ExactSums.zeros(1)
            sums["net"][key] += ExactSums(error.coarse + coarse, error.fine + fine)
        return sums

    with monkeypatch.context() as patch:
        patch.setattr(Model, "totals", faulty)
        value()


def as_if_elsewhere(manifest):
    manifest["environment"]["platform"] = "Another processor"


def test_recomputing_finds_the_last_bit_here_and_allows_rounding_elsewhere(value, out, monkeypatch):
    value_with_a_faulty_worker(value, monkeypatch, coarse=0, fine=2**20)
    assert seriatim.verify(out).largest_gap == 0
    with pytest.raises(RunError, match=r"verification:\n- Chunk 3 \(policies 31 to 40[^\n]*$"):
        seriatim.verify(out, recompute=True, progress=False)
    mend_hashes(out, as_if_elsewhere)
    assert "not bit for bit" in repr(seriatim.verify(out, recompute=True, progress=False))


def test_a_cash_flow_that_is_all_rounding_passes_elsewhere(out, monkeypatch):
    """An annuity with next to no fee only pays out its own account."""
    valuation = one_plan("variable_annuity", [{"policy_id": "P30"}], {"account_fee": 1e-14})
    value_with_a_faulty_worker(lambda: seriatim.value(valuation, out), monkeypatch, coarse=0, fine=2**6)
    mend_hashes(out, as_if_elsewhere)
    assert "not bit for bit" in repr(seriatim.verify(out, recompute=True, progress=False))


def test_more_than_rounding_fails_anywhere(value, out, monkeypatch):
    value_with_a_faulty_worker(value, monkeypatch, coarse=1, fine=0)
    mend_hashes(out, as_if_elsewhere)
    with pytest.raises(RunError, match=r"Chunk 3 .*net_cashflow"):
        seriatim.verify(out, recompute=True, progress=False)


def test_a_moved_run_needs_only_its_inforce(value, valuation, out, tmp_path, digest, events):
    value()
    moved, inforce = out.rename(tmp_path / "archive"), tmp_path / "kept.parquet"
    shutil.copy(valuation.with_name("inforce.parquet"), inforce)
    change_policy(valuation, 0)
    with pytest.raises(RunError, match=r"inforce\.parquet differs from the in-force that was valued"):
        seriatim.verify(moved, recompute=True)
    shutil.rmtree(valuation.parent)
    assert seriatim.verify(moved).digest == digest
    with pytest.raises(InputError, match="--inforce"):
        seriatim.verify(moved, recompute=True)
    assert seriatim.verify(moved, sample=3, inforce=inforce, progress=False).recomputed == 3
    assert len(events.named("chunk recomputed")) == 3

    command = run_command("verify", moved, "--recompute", "--inforce", inforce)
    assert command.returncode == 0
    assert re.search(rf"chunks projected again +{CHUNKS}\n", command.stdout)
    assert "agrees bit for bit" in command.stdout


def test_an_inforce_from_csv_is_kept_with_the_run(value, valuation, out, digest):
    pl.read_parquet(valuation.with_name("inforce.parquet")).write_csv(valuation.with_name("inforce.csv"))
    valuation.write_text(valuation.read_text().replace("inforce.parquet", "inforce.csv"))
    value()
    shutil.rmtree(valuation.parent)
    assert seriatim.verify(out, recompute=True, progress=False).digest == digest


@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "elsewhere"])
def test_nothing_can_be_added_to_the_summary_or_changed_in_it(elsewhere, value, out):
    value(chunk_rows=60)
    if elsewhere:
        mend_hashes(out, as_if_elsewhere)
    summary = summary_of(out)
    segments = summary["segments"]
    for edit in [
        {"segments": segments | {"other": segments["variable_annuity"]}},
        {"segments": segments | {"other": {}}},
        {"chunks": {"total": 3, "computed": 3, "reused": 0}},
        {"chunks": {"total": 2, "computed": 2, "reused": 7}},
        {"minimum_reserve": 1.0},
        {"illustrative": True},
        {"digest": "0" * 64},
        {"stochastic_reserve": summary["stochastic_reserve"] * (1 + 1e-12)},
    ]:
        (out / "summary.json").write_text(json.dumps(summary | edit))
        with pytest.raises(RunError, match=rf"summary.json \({next(iter(edit))}"):
            seriatim.verify(out)


@pytest.mark.parametrize("difference", ["processor", "c_library", "numpy"])
def test_the_last_bit_may_differ_on_another_machine_of_the_same_kind(difference, value, out, monkeypatch):
    growth = CashAccount.at
    with monkeypatch.context() as patch:
        patch.setitem(environment(), difference, "another")
        patch.setattr(CashAccount, "at", lambda yields, *spreads: growth(yields + 1e-15, *spreads))
        run = value(chunk_rows=None)
    assert "another" in run.manifest.chunks[0].platform
    assert 0 < seriatim.verify(out, recompute=True).largest_gap < 1e-11
