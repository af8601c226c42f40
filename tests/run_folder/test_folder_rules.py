"""What a command may and may not do to the folder that it is given."""

import json
import shutil
import threading
from itertools import groupby

import polars as pl
import pytest
from fsspec.implementations.local import LocalFileSystem

import seriatim
from cluster.rig import CHUNKS, change_policy, contents, summary_of
from seriatim import InputError, RunError
from seriatim.projection.passes import Pass
from seriatim.runs.folder import Folder
from support import one_plan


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


@pytest.mark.parametrize("edit", [{"digest": "0" * 64}, {"minimum_reserve": 5.0}, {"chunks": "all"}])
def test_an_edited_summary_is_not_believed(edit, value, out, digest):
    value()
    (out / "summary.json").write_text(json.dumps(summary_of(out) | edit))
    assert value().digest == summary_of(out)["digest"] == seriatim.verify(out).digest == digest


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


def test_the_same_file_read_in_another_way_is_another_input(out, tmp_path):
    settings = one_plan(plan={"lapse_rate": None})
    for folder in ("policy_count=1", "policy_count=2"):
        (tmp_path / folder / folder).mkdir(parents=True)
        settings.inforce.with_columns(lapse_rate=0.5).write_parquet(tmp_path / folder / folder / "a.parquet")
    settings = settings.replace(inforce=tmp_path / "policy_count=1")
    seriatim.value(settings, out)
    for change in ({"percent_columns": ["lapse_rate"]}, {"inforce": tmp_path / "policy_count=2"}):
        with pytest.raises(InputError, match="holds a run that differs"):
            seriatim.value(settings.replace(**change), out)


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
    monkeypatch.setattr(Pass, "run", lambda *_: 1 / 0)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        value(overwrite=True)
    assert contents(out) == before


def test_two_runs_cannot_write_one_folder(processes, value, valuation, out, events, digest):
    endings = []
    events.at("run planned", 1, lambda: endings.append(processes.value(valuation, out).end()))
    assert value().digest == digest
    assert endings == [(2, f"Another run is writing to {out}. Wait for it, or choose another folder.")]


def fail_when_reserving(monkeypatch):
    def fail(*_):
        raise RunError("Stopped.")

    monkeypatch.setattr("seriatim.runs.destination.Destination.finish", fail)


def test_a_late_failure_leaves_the_old_run_and_the_new_one_resumes(
    value, valuation, out, digest, monkeypatch
):
    value()
    add_settings(valuation, "mortality_multiplier = 1.1")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
        fail_when_reserving(patch)
        value(overwrite=True)
    assert seriatim.open_run(out).digest == seriatim.verify(out, recompute=True).digest == digest

    run = value(overwrite=True)
    assert run.chunks["reused"] == CHUNKS
    assert run.digest == seriatim.verify(out, recompute=True).digest == value(out=None).digest != digest
    assert not (out / ".replacement").exists()


def test_one_run_or_the_other_is_whole_at_every_step_of_an_overwrite(
    value, valuation, out, tmp_path, monkeypatch
):
    old = value(chunk_rows=40, detail=True).digest
    change_policy(valuation, 25)
    snapshots, attempt = [], Folder.attempt

    def photographed(folder, verb, name, action):
        if verb in ("write", "remove"):
            with one_at_a_time:
                snapshots.append(shutil.copytree(out, tmp_path / f"killed{len(snapshots)}"))
                return attempt(folder, verb, name, action)
        return attempt(folder, verb, name, action)

    one_at_a_time = threading.RLock()
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "attempt", photographed)
        new = value(overwrite=True, chunk_rows=None).digest
    digests = [seriatim.verify(snapshot).digest for snapshot in snapshots]
    assert [digest for digest, _ in groupby(digests)] == [old, new]

    halfway = snapshots[digests.index(new) + 3]
    assert value(out=halfway).chunks["computed"] == 0
    assert contents(halfway).keys() == contents(out).keys()


def test_a_run_cannot_replace_its_own_input(value, valuation, out, digest):
    pl.read_parquet(valuation.with_name("inforce.parquet")).write_csv(valuation.with_name("inforce.csv"))
    settings = seriatim.Valuation.read(valuation)
    value(valuation=settings.replace(inforce=valuation.with_name("inforce.csv")))
    before = contents(out)
    (link := valuation.with_name("kept.parquet")).symlink_to(out / "inputs/inforce_000000.parquet")
    with pytest.raises(InputError, match=r"inforce_000000\.parquet is an input of this valuation"):
        value(valuation=settings.replace(inforce=link), overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize(
    "name", ["cashflows.parquet", "policy_reserves.parquet", "rejects.csv", "inputs/inforce_000000.parquet"]
)
def test_a_users_file_with_the_name_of_one_of_ours_is_kept(name, value, valuation, out):
    value(chunk_rows=None)
    (out / name).write_text("mine")
    value()
    add_settings(valuation, "mortality_multiplier = 1.1")
    assert value(overwrite=True).digest == seriatim.verify(out).digest
    assert (out / name).read_text() == "mine"


def test_a_run_that_would_replace_a_users_file_is_refused(value, out):
    value(chunk_rows=None)
    (out / "cashflows.parquet").write_text("mine")
    assert "cashflows.parquet is in the folder, but is no part of the run" in repr(seriatim.verify(out))
    before = contents(out)
    with pytest.raises(InputError, match=r"cashflows\.parquet is not in the manifest of the run there"):
        value(overwrite=True, detail=True)
    assert contents(out) == before


def test_rejects_that_are_open_in_a_spreadsheet_do_not_stop_the_corrected_run(
    value, out, digest, monkeypatch
):
    out.mkdir()
    (out / "rejects.csv").write_text("file,row,id,column,value,problem\n")
    for name in (".~lock.rejects.csv#", "._rejects.csv", "~$rejects.csv"):
        (out / name).write_text("left by another program")
    remove = LocalFileSystem.rm_file

    def as_on_windows(filesystem, path):
        if path.endswith("rejects.csv"):
            raise PermissionError(13, "The file is being used by another process")
        remove(filesystem, path)

    monkeypatch.setattr(LocalFileSystem, "rm_file", as_on_windows)
    assert value(chunk_rows=None).digest == seriatim.verify(out).digest == digest
