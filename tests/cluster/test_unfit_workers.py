"""Workers and schedulers that cannot do the job are named at once, and harm nothing."""

import socket

import pytest

import seriatim
from cluster.rig import WITHOUT_SERIATIM, contents, until
from seriatim import InputError, RunError
from seriatim.runtime import cluster


def test_each_kind_of_unfit_worker(processes, tmp_path, valuation, out, value, events, digest):
    value()
    finished = contents(out)
    (tmp_path / "old/seriatim-0.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/seriatim-0.0.1.dist-info/METADATA").write_text("Name: seriatim\nVersion: 0.0.1\n")
    processes.scheduler()
    processes.worker("--preload", WITHOUT_SERIATIM)
    processes.worker("--preload", f"import sys; sys.path.insert(0, {str(tmp_path / 'old')!r})")
    until(lambda: (tmp_path / "processes.log").read_text().count("Registered to") == 2)
    again = {"scheduler": processes.address, "overwrite": True, "chunk_rows": 7}

    with pytest.raises(RunError) as refusal:
        value(**again)
    assert refusal.match(r"Worker tcp://127.0.0.1:\d+ lacks a package .* Install seriatim there")
    assert refusal.match(
        r"Worker tcp://127.0.0.1:\d+ has seriatim 0.0.1 \(the client has .*\). Install the same"
    )
    assert contents(out) == finished

    processes.worker("--memory-limit", "2GB")
    until(lambda: (tmp_path / "processes.log").read_text().count("Registered to") == 3)
    inforce = valuation.with_name("inforce.parquet")
    events.at("run planned", 1, lambda: inforce.rename(tmp_path / "hidden"))
    with pytest.raises(RunError, match=f"cannot see the in-force {inforce}"):
        value(**again)
    assert contents(out) == finished

    (tmp_path / "hidden").rename(inforce)
    assert value(**again).digest == digest
    assert "Install seriatim there. It is left out." in events.warnings
    assert seriatim.verify(out, recompute=True, scheduler=processes.address).recomputed == 18


@pytest.mark.parametrize("listens", [False, True], ids=["absent", "silent"])
def test_a_scheduler_that_does_not_answer(listens, value, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        with pytest.raises(RunError, match=r"No Dask scheduler answered at tcp://127\.0\.0\.1:"):
            value(scheduler=f"tcp://127.0.0.1:{port.getsockname()[1]}")


@pytest.mark.parametrize("scheduler", ["", 8786, "127.0.0.1", "ftp://127.0.0.1:1", "tcp://127.0.0.1:port"])
def test_what_is_no_scheduler_address(scheduler, value):
    with pytest.raises(InputError, match="address"):
        value(scheduler=scheduler)
