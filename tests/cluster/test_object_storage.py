"""In-force, scenarios and the run folder behind the S3 protocol."""

import errno
import itertools

import psutil
import pytest

import seriatim
from cluster.ceph import start_ceph
from cluster.rig import CHUNKS, KEY, SECRET, Processes, full_only, write_block
from seriatim import InputError, RunError
from seriatim.io import storage
from seriatim.projection.passes import Pass
from seriatim.runs import folder as lock


@pytest.fixture(scope="module", params=["moto", pytest.param("ceph", marks=full_only)])
def application(request, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("s3")) as processes:
        yield start_ceph(processes) if request.param == "ceph" else None


@pytest.fixture
def valuation(tmp_path, bucket):
    files = {name: f"{bucket}/{name}.parquet" for name in ("inforce", "scenarios")}
    path = write_block(tmp_path, **files)
    for name, url in files.items():
        storage.resolve(url)[0].put_file(tmp_path / f"{name}.parquet", url)
    return path


@pytest.fixture
def out(bucket):
    return f"{bucket}/run"


def test_a_real_cluster_rides_out_503s(server, processes, valuation, out, tmp_path, digest):
    processes.scheduler()
    processes.worker(threads=2)
    command = processes.value(valuation, out, "--scheduler", processes.address)
    command.reach("worker ready")
    seen, reads = set(), itertools.count()

    def now_and_then(method, path):
        if "inforce" in path:
            return next(reads) in (3, 20)
        is_new = (method, path) not in seen
        seen.add((method, path))
        return is_new and "chunk_" in path

    server.fails = now_and_then
    assert command.end() == (0, "")
    assert server.failures > 2 * CHUNKS
    assert max(event["tries"] for event in command.named("chunk computed")) > 1
    assert "worker" in {event["written_by"] for event in command.named("chunk computed")}
    assert seriatim.open_run(out).digest == seriatim.verify(out, sample=2).digest == digest

    filesystem, root = storage.resolve(out)
    assert not filesystem.exists(f"{root}/.lock")
    written = [*filesystem.cat(filesystem.find(root)).values(), (tmp_path / "processes.log").read_bytes()]
    everything = b"".join(written) + "".join(command.lines).encode()
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


@pytest.mark.parametrize(
    ("down", "message"), [("chunk_", "Could not (write|read) s3://"), ("inforce", "failed 4 times")]
)
def test_lasting_503s_end_in_an_error_and_a_resume(down, message, server, value, events, digest):
    events.at("chunk computed", 3, lambda: setattr(server, "fails", lambda _, path: down in path))
    with pytest.raises(RunError, match=message) as failure:
        value()
    assert "Busy, ***" in str(failure.value) or down == "inforce"  # an answer to HEAD has no text
    assert KEY not in str(failure.value) + events.warnings
    server.fails = lambda *_: False
    run = value()
    assert run.digest == digest
    assert run.chunks["reused"] >= 3


def test_a_second_run_is_refused_while_the_lease_is_renewed(value, events, out, digest, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    refusals, preflight = [], Pass.preflight

    def meanwhile(job):
        with pytest.raises(InputError, match="Another run is writing to s3://") as refusal:
            value()
        refusals.append(refusal)
        return preflight(job)

    monkeypatch.setattr(Pass, "preflight", meanwhile)
    assert value().digest == digest
    assert len(refusals) == 1


def test_a_dead_runs_lease_is_taken_over_and_a_lost_one_stops_the_run(value, events, out, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    filesystem, path = storage.resolve(f"{out}/.lock")
    filesystem.pipe_file(path, b"a run that was killed")
    monkeypatch.setattr(lock._Lease, "_renew", lambda _: None)  # as when the storage is out of reach
    events.at("chunk computed", 2, lambda: filesystem.pipe_file(path, b"a third run"))
    with pytest.raises(RunError, match="Another run took over"):
        value()
    assert filesystem.cat_file(path) == b"a third run"
    assert not filesystem.exists(f"{out}/summary.json")


@pytest.mark.parametrize("url", ["s3://me:hunter2@bucket/run", "s3://bucket/run?X-Amz-Signature=hunter2"])
def test_credentials_in_the_folders_url_are_refused(url, value):
    with pytest.raises(InputError, match=r"^s3://bucket/run: leave credentials out"):
        value(out=url)


@pytest.mark.parametrize(
    "refusal", [errno.EINVAL, errno.ENOSYS], ids=["precondition failed", "not implemented"]
)
@pytest.mark.parametrize("was_killed", [False, True])
def test_a_store_that_refuses_conditional_writes(refusal, was_killed, value, out, digest, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    filesystem, path = storage.resolve(f"{out}/.lock")
    if was_killed:
        filesystem.pipe_file(path, b"a run that was killed")
    pipe = filesystem.pipe_file

    def unconditional(path, content, mode):
        if mode == "create":
            raise OSError(refusal, "At least one of the pre-conditions you specified did not hold")
        pipe(path, content)

    monkeypatch.setattr(filesystem, "pipe_file", unconditional)
    assert value(chunk_rows=None).digest == digest


def test_a_file_is_closed_before_it_is_uploaded_and_a_run_there_can_be_replaced(value, out, monkeypatch):
    filesystem, root = storage.resolve(out)
    put = filesystem.put_file

    def as_on_windows(local, remote):
        assert local not in [file.path for file in psutil.Process().open_files()]
        put(local, remote)

    monkeypatch.setattr(filesystem, "put_file", as_on_windows)
    value(chunk_rows=60, detail=True)
    run = value(chunk_rows=None, overwrite=True)
    assert run.chunks["reused"] == 2
    assert seriatim.verify(out).digest == run.digest
    assert [name for name in filesystem.find(root) if "replacement" in name or "cashflows" in name] == []
