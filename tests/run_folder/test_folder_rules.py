"""What a command may and may not do to the folder that it is given."""

import json

import polars as pl
import pytest

import seriatim
from cluster.rig import CHUNKS, change_policy, contents, summary_of
from seriatim import InputError, RunError
from seriatim.valuation.job import CheckpointJob


def add_settings(valuation, text):
    valuation.write_text(f"{valuation.read_text()}\n{text}\n")


def test_a_run_resumes_in_its_recorded_layout(value, out, digest):
    value()
    (out / "summary.json").unlink()
    (out / "chunks/chunk_000003.parquet").unlink()
    with pytest.raises(RunError, match="is unfinished"):
        seriatim.open_run(out)
    run = value(chunk_rows=50, workers=1)
    assert (run.digest, run.chunks) == (digest, {"total": CHUNKS, "computed": 1, "reused": CHUNKS - 1})


def test_a_finished_run_needs_no_cluster_and_keeps_its_record(value, out, digest):
    value(workers=1)
    before = contents(out)
    run = value(scheduler="nothing is asked of it")
    assert run.chunks == summary_of(out)["chunks"] == {"total": CHUNKS, "computed": 0, "reused": CHUNKS}
    assert {name for name, content in contents(out).items() if content != before[name]} == {"summary.json"}
    assert run.digest == seriatim.verify(out).digest == digest


def test_an_edited_summary_is_not_believed(value, out, digest):
    value()
    (out / "summary.json").write_text(json.dumps(summary_of(out) | {"digest": "0" * 64}))
    assert value().digest == summary_of(out)["digest"] == digest


@pytest.mark.parametrize(
    ("change", "difference", "computed"),
    [
        (lambda path: change_policy(path, 25), "the contents of inforce", 1),
        (lambda path: add_settings(path, "[segments.variable_annuity]\nspread = 0.01"), "segments", 0),
        (lambda path: add_settings(path, "mortality_multiplier = 1.1"), "plans", CHUNKS),
    ],
    ids=["one policy", "assets", "assumptions"],
)
def test_other_inputs_need_overwrite_which_keeps_valid_checkpoints(
    change, difference, computed, value, valuation, out, digest
):
    value()
    before = contents(out)
    change(valuation)
    with pytest.raises(InputError, match=f"differs in .*{difference}.*--overwrite"):
        value()
    assert contents(out) == before
    run = value(overwrite=True)
    assert run.chunks["computed"] == computed
    assert run.digest == seriatim.verify(out).digest == value(out=None, chunk_rows=None).digest != digest


def test_overwrite_removes_only_the_runs_own_files(value, out, digest):
    value(detail=True)
    theirs = {"notes.txt": b"a", "chunks/mine.parquet": b"b", "inputs/inforce.parquet": b"c"}
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    (out / "chunks/chunk_000003.parquet").unlink()
    assert value(overwrite=True).chunks["computed"] == 1
    assert not (out / "cashflows.parquet").exists()
    assert seriatim.verify(out, recompute=True).digest == digest
    value(overwrite=True, chunk_rows=60)
    assert len(list(out.glob("chunks/chunk_*"))) == 2
    assert theirs.items() <= contents(out).items()


@pytest.mark.parametrize(
    "name", ["thesis.docx", "summary.json", "manifest.json", "chunks/chunk_000000.parquet"]
)
def test_a_folder_of_other_things_is_always_refused(name, value, out):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text('{"name": "seriatim-runner"}')
    before = sorted(out.rglob("*")), contents(out)
    with pytest.raises(InputError, match="holds files that are not a run's"):
        value(overwrite=True)
    assert (sorted(out.rglob("*")), contents(out)) == before


def test_a_file_is_no_folder(value, valuation):
    with pytest.raises(InputError, match="is a file, not a folder"):
        value(out=valuation)
    with pytest.raises(InputError, match=r"valuation\.toml/run"):
        value(out=valuation / "run")
    with pytest.raises(InputError, match="is not a folder"):
        seriatim.verify(valuation)


def test_rejects_are_listed_and_then_cleared(value, valuation, out, digest):
    inforce = valuation.with_name("inforce.parquet")
    sound = inforce.read_bytes()
    for _ in ("in an empty folder", "in a finished run"):
        before = contents(out)
        policies = pl.read_parquet(sound)
        policies[4, "account_value"] = None
        policies.write_parquet(inforce)
        with pytest.raises(InputError, match="account_value"):
            value(overwrite=True)
        after = contents(out)
        assert b"P4" in after.pop("rejects.csv")
        assert after == before
        inforce.write_bytes(sound)
        assert value().digest == digest
        assert not (out / "rejects.csv").exists()


def test_an_overwrite_that_projects_nothing_leaves_the_old_run(value, valuation, out, monkeypatch):
    value()
    before = contents(out)
    add_settings(valuation, "mortality_multiplier = 1.1")
    monkeypatch.setattr(CheckpointJob, "result", lambda *_: 1 / 0)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        value(overwrite=True)
    assert contents(out) == before


def test_two_runs_cannot_write_one_folder(processes, value, valuation, out, events, digest):
    endings = []
    events.at("run planned", 1, lambda: endings.append(processes.value(valuation, out).end()))
    assert value().digest == digest
    assert endings == [(2, f"Another run is writing to {out}. Wait for it, or choose another folder.\n")]
