"""Workers, schedulers and clients that die or freeze, as real processes."""

import os
import random
import signal
import time

import psutil
import pytest
from distributed import Client, Security

import seriatim
from cluster.rig import full_only, summary_of, write_block

PATIENCE = 4


def start_cluster(processes, workers):
    processes.forks = True
    scheduler = processes.scheduler()
    started = [processes.worker() for _ in range(workers)]
    processes.forks = False
    with Client(processes.address, set_as_default=False) as client:
        client.wait_for_workers(workers, timeout=120)
        # Loading the kernel must not use up the short patience of the run that follows.
        seriatim.value(
            write_block(processes.folder / "warm"), scheduler=client, chunk_rows=40, progress=False
        )
    return scheduler, started


def test_workers_are_killed_frozen_and_thawed(processes, value, events, digest):
    _, (killed, frozen, _) = start_cluster(processes, 3)
    events.at("worker ready", 3, killed.kill)
    events.at("chunk computed", 8, lambda: frozen.send_signal(signal.SIGSTOP))
    run = value(scheduler=processes.address, patience=PATIENCE, chunk_rows=3)
    assert run.digest == digest
    assert "did not finish it" in events.warnings or "did not send its result" in events.warnings
    assert max(event.tries for event in events.named("chunk computed")) > 1

    frozen.send_signal(signal.SIGCONT)
    assert value(scheduler=processes.address, out=None).digest == digest


def test_a_frozen_worker_is_given_no_more_chunks(processes, value, events, digest):
    """Under a small cap it is never the busiest, so Dask would go on choosing it."""
    _, (frozen, _) = start_cluster(processes, 2)
    with Client(processes.address, set_as_default=False) as client:
        addresses = {pid: address for address, pid in client.run(os.getpid).items()}
    frozen.send_signal(signal.SIGSTOP)
    time.sleep(PATIENCE)
    assert value(scheduler=processes.address, patience=PATIENCE, max_concurrency=2).digest == digest
    assert addresses[frozen.pid] not in events.warnings


def test_the_only_worker_is_killed_and_another_joins_late(processes, value, events, digest):
    _, [first] = start_cluster(processes, 1)
    processes.forks = True
    events.at("chunk computed", 3, lambda: (first.kill(), processes.worker()))
    assert value(scheduler=processes.address).digest == digest
    assert len({event.worker for event in events.named("chunk computed")}) == 2


@pytest.mark.parametrize(
    ("victim", "fault", "message"),
    [
        ("scheduler", signal.SIGKILL, "The connection to the Dask scheduler was lost."),
        ("scheduler", signal.SIGSTOP, "The Dask scheduler has not answered for 4 s."),
        pytest.param("worker", signal.SIGKILL, "The Dask cluster has had no worker", marks=full_only),
        pytest.param("worker", signal.SIGSTOP, "The Dask cluster has had no worker", marks=full_only),
    ],
)
def test_a_run_that_cannot_go_on_says_so_and_resumes(
    victim, fault, message, processes, valuation, out, value, digest
):
    scheduler, [worker] = start_cluster(processes, 1)
    options = "--scheduler", processes.address, "--patience", PATIENCE
    command = processes.value(valuation, out, *options, chunk_rows=3)
    command.reach("chunk computed", 3)
    (scheduler if victim == "scheduler" else worker).send_signal(fault)
    status, said = command.end()
    assert status == 1
    assert said.startswith(message)
    assert said.splitlines()[1:] == [f"Finished chunks are kept in {out}; the same command resumes."]
    run = value()
    assert (run.digest, run.chunks["total"]) == (digest, 40)
    assert run.chunks["reused"] >= 3


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGINT, pytest.param(signal.SIGTERM, marks=full_only)]
)
def test_the_client_is_stopped_and_resumes(fault, processes, valuation, out, value, digest, tmp_path):
    command = processes.value(valuation, out, chunk_rows=2)
    command.reach("chunk computed", 3)
    listening = [c.laddr.ip for c in psutil.Process(command.process.pid).net_connections() if not c.raddr]
    assert set(listening) == {"127.0.0.1"}
    command.process.send_signal(fault)
    ending = command.end()
    if fault != signal.SIGKILL:
        assert ending == (130, "Interrupted. The same command resumes.")
        assert not list(tmp_path.glob("seriatim-*"))
    assert not (out / "summary.json").exists()

    kept = len(list(out.glob("chunks/chunk_*")))
    assert processes.value(valuation, out).end() == (0, "")
    assert summary_of(out)["digest"] == digest
    assert summary_of(out)["chunks"] == {"total": 60, "computed": 60 - kept, "reused": kept}
    assert 3 <= kept < 60
    assert not list(tmp_path.glob("seriatim-*"))
    assert seriatim.verify(out).digest == digest


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "remote"])
@pytest.mark.parametrize("pause", [2 * PATIENCE, pytest.param(70, marks=full_only)])
def test_a_client_that_is_paused_for_longer_than_its_patience_goes_on(
    pause, is_local, processes, valuation, out, digest
):
    options = "--patience", PATIENCE
    if not is_local:
        start_cluster(processes, 1)
        options += "--scheduler", processes.address
    command = processes.value(valuation, out, *options, chunk_rows=3)
    command.reach("chunk computed", 3)
    command.process.send_signal(signal.SIGSTOP)
    time.sleep(pause)
    command.process.send_signal(signal.SIGCONT)
    assert command.end() == (0, "")
    assert summary_of(out)["digest"] == digest
    assert {event["tries"] for event in command.named("chunk computed")} == {1}


@full_only
@pytest.mark.parametrize("seed", range(12))
def test_ctrl_c_at_any_moment_is_quiet(seed, processes, tmp_path, out):
    command = processes.value(write_block(tmp_path / "long", 20_000), out)
    time.sleep(0.5 + random.Random(seed).uniform(0, 5))
    command.process.send_signal(signal.SIGINT)
    assert command.end() == (130, "Interrupted. The same command resumes.")


@full_only
def test_a_nanny_restarts_its_worker_behind_tls(processes, valuation, out, digest, tmp_path, monkeypatch):
    security = Security.temporary()
    (certificate := tmp_path / "tls.pem").write_text(security.tls_client_key + security.tls_client_cert)
    for setting in ("CA_FILE", "CLIENT__CERT", "WORKER__CERT", "SCHEDULER__CERT"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{setting}", str(certificate))
    processes.scheduler("--protocol", "tls")
    nanny = psutil.Process(processes.worker("--protocol", "tls", nanny=True).pid)
    command = processes.value(valuation, out, "--scheduler", processes.address, chunk_rows=4)
    command.reach("chunk computed", 3)
    max(nanny.children(), key=lambda child: child.memory_info().rss).kill()
    assert command.end() == (0, "")
    assert summary_of(out)["digest"] == digest
    assert [event["worker"][:6] for event in command.named("worker ready")] == ["tls://"] * 2
