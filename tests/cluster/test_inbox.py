"""Workers write and add up checkpoints only where that is safe, and otherwise the client does."""

import shutil
import threading
from collections import Counter
from dataclasses import replace

import pytest
from distributed import get_worker

import seriatim
from cluster.rig import CHUNKS, change_policy, contents, local_cluster, until
from seriatim import RunError
from seriatim.runs.folder import Folder
from seriatim.runtime import inbox
from seriatim.runtime.inbox import Inbox


@pytest.fixture
def cluster():
    with local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client_reads(monkeypatch):
    """The checkpoints that are read outside any task."""
    names, read = [], Folder.read

    def noted(folder, name):
        try:
            get_worker()
        except ValueError:
            names.extend([name] * name.startswith("chunks/"))
        return read(folder, name)

    monkeypatch.setattr(Folder, "read", noted)
    return names


def writers(events):
    return Counter(event.written_by for event in events.named("chunk computed"))


def test_the_client_touches_no_checkpoint_new_or_reused(cluster, value, out, events, digest, client_reads):
    assert value(scheduler=cluster).digest == digest
    (out / "summary.json").unlink()
    (out / "chunks/chunk_000003.parquet").write_bytes(b"damaged")
    run = value(scheduler=cluster)
    assert (run.digest, run.chunks["reused"]) == (digest, CHUNKS - 1)
    assert (writers(events), client_reads) == ({"worker": CHUNKS + 1}, [])
    assert contents(out).keys() == {"manifest.json", "summary.json", *run.manifest.files}


def test_a_copy_at_the_same_path_is_not_taken_for_the_folder(
    cluster, value, out, tmp_path, events, digest, client_reads, monkeypatch
):
    value(scheduler=cluster)
    (out / "summary.json").unlink()
    copy, exists = shutil.copytree(out, tmp_path / "copy"), inbox._exists
    (out / "chunks/chunk_000003.parquet").write_bytes(b"damaged")
    monkeypatch.setattr(inbox, "_exists", lambda location: exists(location.replace(str(out), str(copy))))
    assert value(scheduler=cluster).digest == digest
    assert (writers(events)["client"], len(set(client_reads))) == (1, CHUNKS)
    assert seriatim.verify(out).digest == digest


def test_drafts_that_the_client_cannot_see_are_sent_again(
    cluster, value, tmp_path, events, digest, monkeypatch
):
    deliver = Inbox.deliver

    def privately(inbox, content):
        (tmp_path / inbox.marker).touch()
        return deliver(replace(inbox, folder=str(tmp_path)), content)

    monkeypatch.setattr(Inbox, "deliver", privately)
    assert value(scheduler=cluster).digest == digest
    assert writers(events) == {"client": CHUNKS}
    assert "did not appear in" in events.warnings


def test_a_folder_that_never_answers_a_worker_holds_up_nothing(cluster, value, events, digest, monkeypatch):
    monkeypatch.setattr(inbox, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(inbox, "_exists", lambda _: answered.wait(120))
    answered = threading.Event()
    assert value(scheduler=cluster).digest == digest
    answered.set()
    assert writers(events) == {"client": CHUNKS}


@pytest.mark.parametrize("since", ["overwritten", "deleted"])
def test_a_worker_that_outlives_its_run_changes_nothing(since, cluster, value, valuation, out, monkeypatch):
    deliver, woken, outcomes = Inbox.deliver, threading.Event(), []

    def late(inbox, content):
        assert inbox.is_reachable()
        woken.wait(120)
        outcomes.append(deliver(inbox, content))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="failed 4 times"):
        patch.setattr(Inbox, "deliver", late)
        patch.setattr("seriatim.runtime.submitter.Submitter._deadline", lambda *_: 0.2)
        patch.setattr("seriatim.runtime.concurrency.TRIES", 2)
        value(scheduler=cluster, chunk_rows=None)
    assert contents(out) == {}
    change_policy(valuation, 0)
    value(overwrite=True)
    if since == "deleted":
        shutil.rmtree(out)
    before = out.exists(), contents(out)
    woken.set()
    until(lambda: outcomes and not any(worker.state.executing for worker in cluster.workers.values()))
    assert ((out.exists(), contents(out)), set(outcomes)) == (before, {None})
